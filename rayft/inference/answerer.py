"""One worker of `rayft generate --data`: it loads the model once, and answers batches of prompts."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import torch

from rayft.batch import Image
from rayft.config.sections import Config
from rayft.errors import SetupError, damage_explained, storage_errors
from rayft.host import usable_cores
from rayft.inference.answer_file import Answers
from rayft.inference.local_model import LocalModel
from rayft.run.inputs.content import Inputs
from rayft.run.snapshot import Snapshot
from rayft.run.stored_run import StoredRun

_REPORTS = 16  # for each batch

Numbered = tuple[int, np.ndarray, tuple[Image, ...]]  # a row's number, and its prompt's ids and images


def usual_batch_size(config: Config, *, on_cpu: bool) -> int:
    """Several times what the sampler runs at once, so that little time goes to the last, longest answers."""
    return max((512 if on_cpu else 4096) // (config.sampling.per_prompt or 1), 1)


def in_batches(prompts: Iterator[Numbered], size: int) -> Iterator[list[Numbered]]:
    return iter(lambda: list(itertools.islice(prompts, size)), [])


class Answerer:
    """It can be sent to a worker until it is first called. Without a snapshot, the base model answers."""

    def __init__(
        self, run: StoredRun, snapshot: Snapshot | None, has_images: bool, device: str, threads: int | None
    ) -> None:
        self._folder, self._record, self._snapshot = run.folder, run.record, snapshot
        self._has_images, self._device, self._threads = has_images, device, threads

    def __call__(self, batch: list[Numbered]) -> Iterator[Answers]:
        """The pieces are always the same ones, since Ray skips those that it has when it calls again."""
        size, found = -(-len(batch) // _REPORTS), Answers()
        pieces = [[number for number, *_ in batch[at : at + size]] for at in range(0, len(batch), size)]
        try:
            model = self._model
            requests = [model.request(ids.tolist(), number, images) for number, ids, images in batch]
            for at, samples in model.sampler.sample(requests):
                found[batch[at][0]] = [
                    (model.text(requests[at].prompt, one.token_ids), one.finish_reason, len(one.token_ids))
                    for one in samples
                ]
                while pieces and all(number in found for number in pieces[0]):
                    yield {number: found.pop(number) for number in pieces.pop(0)}
        except torch.OutOfMemoryError:
            raise SetupError("A worker ran out of memory. Lower sampling.cache_tokens.") from None

    @functools.cached_property
    def _model(self) -> LocalModel:
        if self._threads:
            torch.set_num_threads(min(self._threads, usable_cores()))
        config, inputs = self._record.config, Inputs(self._folder, self._record)
        with storage_errors(f"read {self._folder} on a worker"), damage_explained():
            inputs.check(config)  # each node may have its own copy of the model
            run = StoredRun(self._folder, self._record, inputs.opened_model(config.model))
            model = LocalModel(run, self._device, with_tower=self._has_images)
            if self._snapshot:
                model.take(self._snapshot)
        return model
