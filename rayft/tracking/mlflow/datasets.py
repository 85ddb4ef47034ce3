"""A run's training and evaluation data as MLflow's dataset inputs."""

import json

from mlflow.entities import Dataset, DatasetInput, InputTag

_CONTEXTS = {"data.train": "training", "data.eval": "evaluation"}
_LONGEST_DIGEST, _LONGEST_SETTING = 36, 1000


def dataset_inputs(parameters: dict[str, str]) -> list[DatasetInput]:
    """From the run's parameters, which hold no secrets, and in which null reads "None"."""
    known = {key: value for key, value in parameters.items() if value != "None"}
    inputs = []
    for name, context in _CONTEXTS.items():
        if digest := known.get(f"resolved.contents.{name}"):
            # A prefix, to take in the keys of a source with settings, and `data.eval_fraction`.
            source = {key: value[:_LONGEST_SETTING] for key, value in known.items() if key.startswith(name)}
            source.pop("data.train_on", None)
            dataset = Dataset(name, digest[:_LONGEST_DIGEST], "rayft", json.dumps(source))
            inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", context)]))
    return inputs
