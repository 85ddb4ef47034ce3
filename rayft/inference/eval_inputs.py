"""What `rayft eval` works on: the run's config with the few keys that may change, and the data."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from rayft.config.loading import load_config
from rayft.config.sections import Config
from rayft.data.preparing.corpus import EVAL, TRAIN
from rayft.data.store.prepared import PreparedData
from rayft.errors import ConfigError, DataError
from rayft.objectives.choice import check_objective, objective_of
from rayft.run.inputs.content import Inputs, adapter_of, with_inputs
from rayft.run.inputs.examples import RunExamples
from rayft.run.inputs.resolving import with_absolute_paths
from rayft.run.inputs.vocabulary import vocabulary_for, with_lengths
from rayft.run.record import read_record
from rayft.run.stored_run import StoredRun

_DATA_KEYS = (
    "eval",
    "columns",
    "train_on",
    "max_length",
    "max_target_length",
    "too_long",
    "keep_rows_with",
    "max_left_out",
    "join_text",
    "skip_bad_rows",
)
_KEYS = (
    *(f"data.{key}" for key in _DATA_KEYS),
    *(
        f"parallel.{key}"
        for key in ("workers", "device", "strategy", "micro_batch_tokens", "offload", "in_process")
    ),
    "model.precision",
    "objective.loss",
    "objective.teacher",
    "rewards",
    "sampling",
    "train.eval_prompts",
    "storage",
)


def check_keys(overrides: Iterable[str], keys: Sequence[str], purpose: str) -> None:
    for key, equals, _ in (override.partition("=") for override in overrides):
        if equals and not any(f"{key}.".startswith(f"{allowed}.") for allowed in keys):
            raise ConfigError(f"{key} cannot be set for {purpose}. These can: {', '.join(keys)}.")


def eval_config(run: StoredRun, overrides: Iterable[str]) -> Config:
    """The cluster at hand decides the number of workers, not the one that the run was trained on."""
    overrides = list(overrides)
    check_keys(overrides, _KEYS, "an evaluation")
    fresh = [
        "parallel.workers=auto",
        "parallel.device=auto",
        "parallel.hybrid=false",
        "train.best_metric=null",
    ]
    if "rewards=[]" in overrides:
        fresh.append("train.eval_prompts=null")
    if run.config.model.precision == "fp8":
        fresh.append("model.precision=bf16")  # as the exported model will run
    if any(override.startswith(("data.eval=", "data.eval.path=")) for override in overrides):
        fresh += ["data.eval=null", "data.eval_fraction=null"]
    config = load_config(None, [*fresh, *overrides], defaults=run.config)
    if not config.data.eval and config.data.eval_fraction is None:
        raise ConfigError(f"The run in {run.folder} has no evaluation data. Add data.eval=FILE.")
    if objective_of(config).uses_teacher:  # its loss may be taken on samples
        check_objective(config)
    written = read_record(run.folder) or run.record
    if (adapter := adapter_of(written.config)) and objective_of(config).uses_reference:
        # The reference is the model that the run began as.
        config = with_inputs(config, config.model.name, Inputs(run.folder, written).adapter(adapter))
    return with_absolute_paths(config)


class EvalData:
    """Making one takes a quick look at the sources. Held-out rows need none while their shards are there."""

    def __init__(self, config: Config, run: StoredRun) -> None:
        config, record = with_lengths(config, run.model), read_record(run.folder) or run.record
        earlier = dataclasses.replace(record.config, model=config.model)
        record = dataclasses.replace(record, config=earlier)
        self._contents, self._is_held_out = record.resolved.contents, config.data.eval_fraction is not None
        keys = [TRAIN if self._is_held_out else EVAL]
        self._examples = RunExamples(config, vocabulary_for(run.model), run.folder, record, keys=keys)

    def prepare(self, notice: Callable[[str], None], *, on_cluster: bool) -> PreparedData:
        if self._is_held_out and (own := self._examples.as_begun()):
            return own
        data = self._examples.prepare(on_cluster=on_cluster, notice=notice)
        if self._is_held_out and data.eval_digest != self._contents[EVAL]:
            raise DataError(
                "data.eval_fraction does not give the examples that the run held out, so it may have trained "
                "on these. Use the data and the data settings that it began with, or add data.eval=FILE."
            )
        for text in self._examples.notices:
            notice(text)
        return data
