"""The training loop: the same for every backend, objective, model family and way of tuning."""

import contextlib
import dataclasses
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from rayft.batch import Feed, RankBatch, Sequence
from rayft.best_metric import USUAL_METRIC, cost_of
from rayft.config.sections import keeps_best
from rayft.engine.device import peak_memory_bytes, runs_behind_the_host
from rayft.engine.evaluation import evaluate
from rayft.engine.job import Heartbeat, Job, Loaded, Outcome, Reporter, StepDone, reason_to_finish_early
from rayft.engine.keeping import Keeper
from rayft.engine.learner import Learner
from rayft.engine.loading import load
from rayft.engine.micro_batches import StepBatch
from rayft.engine.ranks import Ranks
from rayft.engine.reference import ReferenceLogprobs
from rayft.engine.rollouts import Rollouts
from rayft.engine.saving import Saver
from rayft.objectives.choice import best_metric, keeps_start, objective_of, trains_on_samples

_REFERENCE_STORED_EVERY_S = 20.0
_REMEMBERED_STEPS = 50  # fewer than the driver remembers the times of
_FAR_LONGER = 2  # attention then takes four times as long, and the driver allows ten
_WITH_A_TOWER = 5  # times as long for a token, in a small model


def run(job: Job, feed: Feed, reporter: Reporter) -> Outcome:
    """Train on this rank from `job.resume_step`. The default process group must exist."""
    heartbeat = Heartbeat(reporter)
    with _closing(job.batches_from(job.resume_step + 1, feed)) as batches:  # fetched while the model loads
        if (learner := _start(job, feed, reporter, heartbeat)) is None:
            return "stopped"
        with Saver(job, learner, reporter) as saver:
            rollouts = Rollouts(job, learner, saver, heartbeat) if trains_on_samples(job.config) else None
            upcoming = _Upcoming(batches, learner, rollouts, heartbeat)
            return _train(job, learner, upcoming, feed, saver, reporter, heartbeat)


def _train(
    job: Job,
    learner: Learner,
    upcoming: "_Upcoming",
    feed: Feed,
    saver: Saver,
    reporter: Reporter,
    heartbeat: Heartbeat,
) -> Outcome:
    keeper, pace = Keeper(job, learner, reporter), Pace()

    def own_votes() -> _Votes:
        memory = peak_memory_bytes(learner.placement.device)
        return _Votes(reporter.stop.is_set(), not saver.is_due(step), memory, data_wait_s)

    for step in range(job.resume_step + 1, job.last_step + 1):
        began, best_cost = time.monotonic(), learner.progress.best_cost
        batch, data_wait_s = upcoming.take(step)
        activity, measured = pace.activity(batch.own), None
        while measured is None:  # only an overflow in fp16 repeats it
            heartbeat.begin(step, activity)
            sums = learner.forward_backward(batch)
            if step < job.last_step:
                upcoming.look_ahead(step)
            own = own_votes()
            heartbeat.begin(step, activity)  # the device may still have all of the passes to run
            measured, votes = learner.all_reduce(sums, batch, own)

        with saver.changing(slowly=job.evaluates(step)):
            learner.optim_step(job.learning_rate(step), measured["grad_norm"])
            train_s = time.monotonic() - began
            evaluation = _evaluate(job, learner, feed, heartbeat) if job.evaluates(step) else {}
            saver.progress = learner.progress
            keeper.keep(learner.progress, train_s)  # before the driver hears of the step
            if evaluation:  # much may have happened meanwhile
                votes = learner.ranks.gather(*own_votes()).amax(dim=1).tolist()
            agreed = _Votes(*votes)
            if learner.ranks.rank == 0:
                counts = _counts(job, learner, batch, train_s, time.monotonic() - began, agreed)
                reporter.send(_step_done(step, measured | counts, evaluation))

        outcome = _outcome(job, learner, reporter, agreed)
        is_best = learner.progress.best_cost != best_cost  # of equal steps, the earliest is
        if cause := outcome or _reason_to_save(job, reporter, is_best, is_due=not agreed.save_can_wait):
            heartbeat.begin(step, "save")
            saver.save(cause)
        if outcome:
            return outcome
    return "paused"


class _Votes(NamedTuple):
    """What the ranks tell each other at each step. The highest of each counts."""

    stop: float
    save_can_wait: float
    peak_memory_bytes: float
    data_wait_s: float


def _evaluate(job: Job, learner: Learner, feed: Feed, heartbeat: Heartbeat) -> dict[str, Any]:
    heartbeat.begin(learner.progress.step, "evaluation")
    measured = evaluate(job, learner, feed, heartbeat)
    metrics = {name if name == "samples" else f"eval_{name}": value for name, value in measured.items()}
    if (metric := best_metric(job.config)) != USUAL_METRIC:
        metrics["best_metric"] = metric
    learner.progress = progress = learner.progress.evaluated(measured.get("loss"), cost_of(metrics))
    metrics["evals_since_best"] = progress.evals_since_best
    return metrics | ({"eval_data": progress.eval_data} if progress.eval_data else {})


def _counts(
    job: Job, learner: Learner, batch: StepBatch, train_s: float, step_s: float, votes: _Votes
) -> dict[str, Any]:
    return {
        "lr": job.learning_rate(learner.progress.step),
        "examples": batch.own.batch_size,
        "tokens": batch.tokens,
        "target_tokens": batch.target_tokens,
        "tokens_per_s": batch.tokens / train_s,
        "workers": learner.ranks.count,
        "batch_digest": batch.digest,
        "epoch": job.epoch(learner.progress.step),
        **({"loss_scale": learner.progress.loss_scale} if learner.scales_loss else {}),
        "step_s": step_s,
        "data_wait_s": votes.data_wait_s,
        "peak_memory_bytes": int(votes.peak_memory_bytes),
        **batch.metrics,
    }


def _step_done(step: int, training: dict[str, Any], evaluation: dict[str, Any]) -> StepDone:
    metrics = {"step": step, "time": time.time(), **training, **evaluation}
    if "samples" in training and "samples" in evaluation:
        metrics["samples"] = [*training["samples"], *evaluation["samples"]]
    return StepDone(metrics)


def _outcome(job: Job, learner: Learner, reporter: Reporter, votes: _Votes) -> Outcome | None:
    # A lone rank needs no vote, so it can stop at the very step that it has just reported.
    stop = votes.stop or (learner.ranks.count == 1 and reporter.stop.is_set())
    if learner.progress.step == job.total_steps or reason_to_finish_early(job.config, learner.progress):
        return "finished"
    return "paused" if learner.progress.step == job.last_step else "stopped" if stop else None


def _reason_to_save(job: Job, reporter: Reporter, is_best: bool, is_due: bool) -> str | None:
    if reporter.hurry.is_set():
        return "stop"  # another rank's hurried save may have caught this step
    return "best" if is_best and keeps_best(job.config) else "interval" if is_due else None


def _start(job: Job, feed: Feed, reporter: Reporter, heartbeat: Heartbeat) -> Learner | None:
    """The learner at the job's step, with the reference that it needs. None if it was told to stop first."""
    ranks, uses_reference = Ranks(), objective_of(job.config).uses_reference and not keeps_start(job.config)
    stored = (
        ReferenceLogprobs.of(job, job.config.model.precision) if uses_reference and job.resume_step else None
    )
    # A branch, or a run that has grown, was paused or has other evaluation data, needs step 0 once more.
    goes_back = stored is not None and not ranks.all(stored.next_step > job.last_step)
    learner, notices = load(
        dataclasses.replace(job, resume_step=0) if goes_back else job, ranks, heartbeat, reporter.send
    )
    first = job.last_step + 1  # that has no reference yet
    if uses_reference:
        learner.reference = stored or ReferenceLogprobs.of(job, learner.plan.precision)
        learner.reference.next_step = first = int(ranks.gather(learner.reference.next_step).min())
    if first <= job.last_step:
        steps = f"steps {max(first, job.resume_step + 1):,} to {job.last_step:,}"
        notices.append(f"The model first scores the answers of {steps} as it began, for a reference.")
    if ranks.rank == 0:
        reporter.send(Loaded(learner.plan, notices, learner.checked))
    if first <= job.last_step and not _score_reference(job, learner, feed, reporter, heartbeat):
        return None
    if goes_back:
        with learner.overwriting():
            learner.read_checkpoint(job.resume_step)
    return learner


def _score_reference(
    job: Job, learner: Learner, feed: Feed, reporter: Reporter, heartbeat: Heartbeat
) -> bool:
    """Whether it got to the last step."""
    heartbeat.begin(job.resume_step, "evaluation")
    reference, ranks, stored_at = learner.reference, learner.ranks, time.monotonic()
    first = reference.next_step
    for batch in feed.eval_batches() if first == 0 and job.has_eval else ():
        learner.add_to_reference(batch)
    if first == 0 and job.resume_step:  # a file names the steps that it has, and the next ones are left out
        reference.share(ranks, 0)
    first = max(first, job.resume_step + 1)
    with _closing(job.batches_from(first, feed)) as batches:
        for step, batch in enumerate(batches, first):
            heartbeat()
            learner.add_to_reference(batch)
            votes = ranks.gather(
                reporter.stop.is_set(), time.monotonic() - stored_at > _REFERENCE_STORED_EVERY_S
            )
            stop, is_due = votes.any(dim=1).tolist()
            if stop or is_due or step == job.last_step:
                reference.share(ranks, step)
                stored_at = time.monotonic()
            if stop:
                return False
    return True


@contextlib.contextmanager
def _closing(batches: Iterator[RankBatch]) -> Iterator[Iterator[RankBatch]]:
    try:
        yield batches
    finally:
        getattr(batches, "close", lambda: None)()


class _Upcoming:
    """Makes the next step's batch ready while the device is still busy with this one's."""

    def __init__(
        self, batches: Iterator[RankBatch], learner: Learner, rollouts: Rollouts | None, heartbeat: Heartbeat
    ) -> None:
        self._batches, self._learner, self._rollouts, self._heartbeat = batches, learner, rollouts, heartbeat
        self._ready: tuple[StepBatch, float] | None = None

    def look_ahead(self, step: int) -> None:
        """Not for samples, which need the updated weights."""
        if runs_behind_the_host(self._learner.placement.device) and not (self._ready or self._rollouts):
            self._ready = self.take(step)

    def take(self, step: int) -> tuple[StepBatch, float]:
        """The next batch, and the seconds for which its data was awaited."""
        self._heartbeat.begin(step, "data")
        ready, self._ready = self._ready, None
        if ready:
            return ready
        began = time.monotonic()
        batch = next(self._batches)
        waited_s = time.monotonic() - began
        return self._rollouts.step_batch(batch) if self._rollouts else self._learner.split(batch), waited_s


class Pace:
    """Tells the driver that a step may take far longer than those before it. One rank's word is enough."""

    def __init__(self) -> None:
        self._lengths: deque[int] = deque(maxlen=_REMEMBERED_STEPS)

    def activity(self, batch: RankBatch) -> str:
        """Call it once for each step."""
        lengths = (sum(map(_work, example)) for example in batch.examples)
        longest = max(lengths, default=0)
        is_long = longest > _FAR_LONGER * max(self._lengths, default=longest)
        self._lengths.append(longest)
        return "long step" if is_long else "step"


def _work(sequence: Sequence) -> int:
    return max(len(sequence.input_ids), len(sequence.labels)) * (_WITH_A_TOWER if sequence.images else 1)
