"""`rayft.generate_file`: a run's answers to every row of a file, on as many workers as there are."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayft.config.data import DataConfig, Source, listed
from rayft.config.loading import load_config
from rayft.config.sections import Config
from rayft.errors import ConfigError, storage_errors
from rayft.inference.answer_file import AnswerFile, Answers
from rayft.inference.answerer import Answerer, Numbered, in_batches, usual_batch_size
from rayft.inference.generation import with_settings
from rayft.inference.prompt_file import PromptFile
from rayft.launch.cluster.connection import connection
from rayft.process import Signals
from rayft.run.inputs.resolving import with_absolute_paths
from rayft.run.results import RESULT_MANIFEST
from rayft.run.snapshot import Snapshot, StepChoice
from rayft.run.stored_run import Location, StoredRun, open_run
from rayft.storage.location import open_folder
from rayft.text import counted
from rayft.tracking.console.quiet import quiet_libraries

_KEYS = (
    *("sampling", "seed", "model.precision"),
    *(f"data.{key}" for key in ("columns", "skip_bad_rows", "keep_rows_with", "too_long", "max_length")),
    *(f"parallel.{key}" for key in ("workers", "device", "in_process", "max_failures", "max_wait_s")),
)
_PACE_S = 3.0  # answers come in bursts, so a shorter time tells nothing


@dataclass(frozen=True, kw_only=True)
class GeneratedFile:
    out: str
    step: int | None
    """None for the base model."""
    rows: int
    skipped: int
    """Rows that could not be answered, under `data.skip_bad_rows`."""
    truncated: int
    """Answers that reached `sampling.max_tokens` or the end of the model's context."""
    tokens: int


def generate_file(
    run: Location,
    data: Any,
    out: Location,
    overrides: Iterable[str] = (),
    *,
    system: str | None = None,
    base: bool = False,
    step: StepChoice = None,
    batch_size: int | None = None,
    on_progress: Callable[[int, int, float | None], None] = lambda done, total, seconds_left: None,
    on_notice: Callable[[str], None] = lambda text: None,
) -> GeneratedFile:
    """Write each row of `data`, which is whatever `data.train` takes, to `out` with a list `completions`.

    If it is stopped, the same call continues. `system` goes before rows that have no system message.
    """
    if base and step is not None:
        raise ConfigError("--base answers with the base model, which has no step. Leave out one of the two.")
    if batch_size is not None and batch_size < 1:
        raise ConfigError(f"batch_size is {batch_size}, but must be at least 1.")
    stored = with_settings(open_run(run), overrides, _KEYS)
    sources, output, signals = _sources(stored.config, data), AnswerFile(os.fspath(out)), Signals()
    with signals.handled(), quiet_libraries(), contextlib.ExitStack() as stack:
        snapshot = None if base else stack.enter_context(stored.held_snapshot(step, on_notice))
        cluster = stack.enter_context(connection(stored.config, signals))
        stored.check_base()
        with storage_errors("keep the prompts in a temporary file"):
            prompts = PromptFile(stored, system, stack)
            prompts.read(sources, on_notice, cluster.open if cluster else None)
        is_done = output.begin(_command(stored, snapshot, prompts), prompts.rows)
        total, done = prompts.rows - prompts.skipped, int(is_done.sum())
        if done:
            on_notice(f"Continuing: {done:,} of {counted(total, 'row')} are answered already.")
        if done < total:
            waiting = functools.partial(prompts.unanswered, is_done)
            model = stored, snapshot, prompts.has_images
            if cluster:
                from rayft.launch.answer_pool import on_workers  # Ray Data takes seconds to import

                answers = on_workers(*model, waiting, total - done, batch_size, cluster, on_notice)
            else:
                answers = _here(*model, waiting(), batch_size)
            _collect(answers, output, is_done, total, on_progress, on_notice)
        counts = collections.Counter[str]()
        output.finish(_with_answers(prompts, output, counts))
    return GeneratedFile(
        out=os.fspath(out),
        step=snapshot.step if snapshot else None,
        rows=prompts.rows,
        skipped=prompts.skipped,
        truncated=counts["length"],
        tokens=counts["tokens"],
    )


def _sources(config: Config, data: Any) -> list[Source]:
    data = os.fspath(data) if isinstance(data, os.PathLike) else data
    if isinstance(data, str) and data.startswith(("{", "[")) and not os.path.lexists(data):
        data = load_config(None, ["model.name=unused", f"data.train={data}"]).data.train
    located = with_absolute_paths(dataclasses.replace(config, data=DataConfig(train=data)))
    return listed(located.data.train)


def _command(run: StoredRun, snapshot: Snapshot | None, prompts: PromptFile) -> dict[str, Any]:
    """All that decides the answers. The cluster and the size of a batch do not."""
    config, resolved = run.config, run.record.resolved
    weights = hashlib.sha256(repr((resolved.run_id, resolved.contents.get("model.name"))).encode())
    if snapshot and snapshot.manifest:
        weights.update(snapshot.manifest.encode())
    elif snapshot and open_folder(snapshot.uri).exists(RESULT_MANIFEST):
        weights.update(open_folder(snapshot.uri).read(RESULT_MANIFEST))
    return {
        "the model": f"of step {snapshot.step}" if snapshot else "of --base",
        "weights": weights.hexdigest(),
        "rows or prompts": prompts.digest,
        **{
            f"sampling.{key}": getattr(config.sampling, key)
            for key in ("per_prompt", "max_tokens", "temperature")
        },
        "seed": config.seed,
        "model.precision": config.model.precision,
    }


def _here(
    run: StoredRun,
    snapshot: Snapshot | None,
    has_images: bool,
    prompts: Iterator[Numbered],
    batch_size: int | None,
) -> Generator[Answers, None, None]:
    answerer = Answerer(run, snapshot, has_images, run.config.parallel.device, None)
    for batch in in_batches(prompts, batch_size or usual_batch_size(run.config, on_cpu=True)):
        yield from answerer(batch)


def _collect(
    found: Generator[Answers, None, None],
    output: AnswerFile,
    is_done: np.ndarray,
    total: int,
    progress: Callable[[int, int, float | None], None],
    notice: Callable[[str], None],
) -> None:
    """The pace is taken from the first answers on, when loading is over."""
    first: tuple[float, int] | None = None
    progress(done := int(is_done.sum()), total, None)
    try:
        with contextlib.closing(found):
            for answers in found:
                output.add(answers)
                is_done[list(answers)] = True
                done, now = int(is_done.sum()), time.monotonic()
                first = first or (now, done)
                is_known = now - first[0] > _PACE_S and done > first[1]
                progress(
                    done, total, (total - done) * (now - first[0]) / (done - first[1]) if is_known else None
                )
    finally:
        output.flush()
        if 0 < done < total:
            notice(
                f"{done:,} of {counted(total, 'row')} are answered. The same command continues from there."
            )


def _with_answers(
    prompts: PromptFile, output: AnswerFile, counts: collections.Counter[str]
) -> Iterator[dict[str, Any]]:
    for number, (columns, ids, _) in enumerate(prompts):
        answers = [] if isinstance(ids, str) else output.answers_to(number)
        reasons = [reason for _, reason, _ in answers]
        counts.update(reasons, tokens=sum(tokens for *_, tokens in answers))
        texts = [text for text, *_ in answers]
        skip = {"skip_reason": ids} if isinstance(ids, str) else {}
        yield columns | {"completions": texts, "finish_reasons": reasons} | skip
