"""Tests of the run log, MLflow, the console and `rayft status`."""
