"""The run's logs, MLflow and the console."""
