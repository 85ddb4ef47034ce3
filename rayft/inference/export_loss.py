"""`rayft export --check-loss`: the evaluation loss of the files that were written, beside the run's own."""

import dataclasses
from collections.abc import Callable

from rayft.config.sections import ModelConfig
from rayft.data.feeding.feed import LocalFeed
from rayft.errors import ConfigError
from rayft.inference.eval_inputs import EvalData, eval_config
from rayft.inference.local_model import LocalModel
from rayft.models.opened import OpenedModel
from rayft.objectives.choice import objective_of
from rayft.run.stored_run import Location, StoredRun, open_run
from rayft.tracking.console.quiet import quiet_libraries


class ExportLoss:
    """Making one reads the evaluation data, so that a fault there comes before the export."""

    def __init__(self, run: Location, merge: bool, notice: Callable[[str], None]) -> None:
        self._run, self._notice = open_run(run), notice
        if self._run.config.lora and not merge:
            raise ConfigError("--check-loss is for whole models: an adapter is not rounded. Add --merge.")
        if objective_of(self._run.config).examples != "sequences" or self._run.config.objective.loss:
            raise ConfigError(
                "--check-loss is for supervised runs with the usual loss, and this is none. Leave it out."
            )
        config = eval_config(self._run, ())
        with quiet_libraries():
            data = EvalData(config, self._run).prepare(notice, on_cluster=False)
        batches = LocalFeed(data, config, 0, 1).eval_batches()
        self._examples = [example for batch in batches for example in batch.examples]
        self._has_images = data.has_images

    def of_the_run(self, step: int) -> float:
        with quiet_libraries():
            model = LocalModel(self._run, with_tower=self._has_images)
            model.take(self._run.snapshot(step, self._notice))
            return model.loss(self._examples)

    def of_the_model_in(self, out: str) -> float:
        """Computed in the run's precision too, so that only the weights differ."""
        run = self._run
        own = run.config.model
        model = ModelConfig(name=out, precision=own.precision, max_image_pixels=own.max_image_pixels)
        record = dataclasses.replace(
            run.record, config=dataclasses.replace(run.config, model=model, lora=None)
        )
        with quiet_libraries():
            written = StoredRun(run.folder, record, OpenedModel(model))
            return LocalModel(written, with_tower=self._has_images).loss(self._examples)
