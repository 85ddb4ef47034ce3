"""Whether the MLflow server answers. Nothing is logged to it. It runs isolated."""

import os
from collections.abc import Iterator

from rayft.environment.findings import Finding


def check_mlflow(uri: str) -> Iterator[Finding]:
    if not uri.startswith(("http://", "https://", "databricks", "arn:")):
        # Opening a database would create or migrate it.
        yield Finding("mlflow", "skipped", f"{uri} is not a server, and is opened only by a run.")
        return
    os.environ.update(MLFLOW_HTTP_REQUEST_MAX_RETRIES="0", MLFLOW_HTTP_REQUEST_TIMEOUT="15")
    from mlflow.tracking import MlflowClient

    MlflowClient(uri).search_experiments(max_results=1)
    yield Finding("mlflow", "ok", f"{uri} answers.")
