"""The workers of `rayft generate --data`: Ray Data's actors, which take over a lost one's work."""

import time
from collections.abc import Callable, Generator, Iterator

import ray
from ray.data.exceptions import ExecutionTimeoutError

from rayft.config.sections import Config
from rayft.data.ray_data import packed, through_actors
from rayft.errors import TrainingError
from rayft.inference.answer_file import Answers
from rayft.inference.answerer import Answerer, Numbered, in_batches, usual_batch_size
from rayft.launch.cluster.connection import Connection
from rayft.launch.private_ray.core import keep_ray_datas_statistics_here
from rayft.launch.private_ray.data import watched
from rayft.launch.train.ray_cluster import supply_for
from rayft.ray_nodes import live_nodes
from rayft.run.snapshot import Snapshot
from rayft.run.stored_run import StoredRun
from rayft.text import counted, in_one_line

# Prompts wait in Ray's object store, so many tokens for each worker. For the next wave, it loads anew.
_WAVE_TOKENS, _BYTES_AS_A_TOKEN = 2**24, 16
_START_S = 60.0  # allowed for a worker's process to start, before that counts as waiting
_LONGEST_STALL_S = 7200.0  # without an answer: a large model may have to be fetched


def on_workers(
    run: StoredRun,
    snapshot: Snapshot | None,
    has_images: bool,
    unanswered: Callable[[], Iterator[Numbered]],
    count: int,
    batch_size: int | None,
    cluster: Connection,
    notice: Callable[[str], None],
) -> Generator[Answers, None, None]:
    """Ray restarts a lost actor, up to a limit. Beyond it, a pool that made progress is replaced."""
    cluster.open()
    keep_ray_datas_statistics_here()
    config = run.config
    resource = supply_for(config, is_one_machine=cluster.is_one_machine).resource
    wait = _Wait(resource, config.parallel.max_wait_s, notice)
    stall_s = _LONGEST_STALL_S + config.parallel.max_wait_s
    if ray.available_resources().get(resource, 0) < 1:
        wait.announce()
    while (before := count) > 0:
        present, most, threads = _pool_size(config, resource, count)
        wait.begin(f"Answering on {counted(present, f'{resource} worker')}.")
        # Ray hands a worker two batches at a time, so a small file is cut into two for each.
        share = count if most == 1 else -(-count // (2 * present))
        size = batch_size or min(usual_batch_size(config, on_cpu=resource == "CPU"), share)
        wave = list(map(packed, _up_to(_WAVE_TOKENS * present, in_batches(unanswered(), size))))
        answerer = Answerer(run, snapshot, has_images, resource.lower(), threads)
        sizes = min(present, len(wave)), min(most, len(wave))
        try:
            with watched(wait.observe) as watch:
                restarts = config.parallel.max_failures
                for answers in through_actors(wave, answerer, resource, *sizes, restarts, stall_s, watch):
                    count -= len(answers)
                    yield answers
        except (ray.exceptions.RayError, ExecutionTimeoutError) as error:
            if wait.is_over:
                raise TrainingError(
                    f"Gave up after waiting {config.parallel.max_wait_s:g} s (parallel.max_wait_s) for a "
                    f"free {resource}. Add or free one, and run the same command again."
                ) from None
            cause = in_one_line(getattr(error, "cause", None) or error)
            if count == before or not config.parallel.max_failures:
                raise TrainingError(
                    f"The workers keep failing ({cause}). If they run out of memory, lower "
                    "sampling.cache_tokens or parallel.workers."
                ) from None
            notice(f"The workers have failed ({cause}). Starting new ones.")


class _Wait:
    """Tells of a time without any worker, at the start or after losing them all, and limits it."""

    def __init__(self, resource: str, limit_s: float, notice: Callable[[str], None]) -> None:
        self._resource, self._limit_s, self._notice = resource, limit_s, notice
        self._since, self._is_announced, self._once_started = 0.0, False, ""
        self.is_over = False

    def begin(self, once_started: str) -> None:
        self._since, self._once_started = time.monotonic(), once_started

    def announce(self) -> None:
        if not self._is_announced:
            self._is_announced, self._once_started = True, self._once_started or "Answering again."
            self._notice(f"Waiting up to {self._limit_s:g} s for a free {self._resource}.")

    def observe(self, has_worker: bool) -> None:
        if has_worker:
            if self._once_started:
                self._notice(self._once_started)
            self._since, self._is_announced, self._once_started = time.monotonic(), False, ""
        elif (waited_s := time.monotonic() - self._since - _START_S) > 0:
            self.announce()
            if waited_s > self._limit_s:
                self.is_over = True
                raise ExecutionTimeoutError  # Ray prints a traceback for any other


def _pool_size(config: Config, resource: str, prompts: int) -> tuple[int, int, int]:
    """How many workers the cluster has room for now, how many there may be, and the threads of each."""
    wanted, nodes = config.parallel.workers, live_nodes()
    slots = [int(node.resources.get(resource, 0)) for node in nodes]
    if wanted != "auto":
        most = wanted if isinstance(wanted, int) else wanted[1]
    else:  # on one machine threads beat processes, and the model is loaded once
        most = max(sum(map(bool, slots)), 1) if resource == "CPU" else prompts
    present = max(min(most, sum(slots), prompts), 1)
    return present, most, max(int(sum(node.cpus for node in nodes)) // present, 1)


def _up_to(tokens: int, batches: Iterator[list[Numbered]]) -> Iterator[list[Numbered]]:
    """An image that lay inside its row has no file to refer to, so its bytes count too."""
    for batch in batches:
        yield batch
        held = sum(len(image.content or b"") for *_, images in batch for image in images)
        if (tokens := tokens - sum(len(ids) for _, ids, _ in batch) - held // _BYTES_AS_A_TOKEN) <= 0:
            return
