"""The final model in MLflow: linked, never copied, and registered if asked."""

import mlflow
from mlflow import MlflowClient, MlflowException
from mlflow.entities import LoggedModelOutput, LoggedModelStatus, Run

from rayft.tracking.mlflow.address import is_database
from rayft.tracking.mlflow.backlog import Target

_STEP_TAG = "rayft.step"


def link_model(client: MlflowClient, run: Run, uri: str, step: int) -> str:
    """The id of the external model that stands for the result at that step."""
    model_id, run_id = _find_or_create_model(client, run, uri, step), run.info.run_id
    # A run's page lists only its outputs. Logging one twice breaks a primary key.
    outputs = client.get_run(run_id).outputs
    if not (outputs and any(output.model_id == model_id for output in outputs.model_outputs)):
        client.log_outputs(run_id, [LoggedModelOutput(model_id, step)])
    return model_id


def _find_or_create_model(client: MlflowClient, run: Run, uri: str, step: int) -> str:
    experiment_id, run_id = run.info.experiment_id, run.info.run_id
    for model in client.search_logged_models([experiment_id], f"source_run_id = '{run_id}'"):
        if model.tags.get(_STEP_TAG) == str(step):
            if model.status == LoggedModelStatus.READY:
                return model.model_id
            client.delete_logged_model(model.model_id)  # left half made by an outage
    tags = {"rayft.uri": uri, _STEP_TAG: str(step)}
    return mlflow.create_external_model("final", run_id, tags, experiment_id=experiment_id).model_id


def register_model(
    client: MlflowClient, run: Run, target: Target, uri: str, step: int, model_id: str | None
) -> None:
    """One version for each step at which the run finished, however often this is called."""
    name, run_id = target.register_as, run.info.run_id
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    versions = client.search_model_versions(f"run_id = '{run_id}'")
    if any(version.name == name and version.tags.get(_STEP_TAG) == str(step) for version in versions):
        return
    if "://" in uri or is_database(target.uri):
        source, model_id = uri, None
    else:  # a server refuses a path as a version's source, and MLflow 2 has no linked models
        source = f"models:/{model_id}" if model_id else f"runs:/{run_id}"
    tags = {"rayft.uri": uri, _STEP_TAG: str(step)}
    client.create_model_version(name, source, run_id, tags, await_creation_for=0, model_id=model_id)
