from tests.support.services import kubectl, mlflow_server, s3, s3_server

__all__ = ["kubectl", "mlflow_server", "s3", "s3_server"]
