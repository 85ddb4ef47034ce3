"""What the engine is given, and what it says back."""

import math
import queue
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

from rayft.batch import Feed, Prompt, RankBatch
from rayft.checkpoint.manifest import Progress, ShardWritten
from rayft.config.sections import Config, OptimizerConfig, total_steps
from rayft.execution import CheckResult, ExecutionPlan
from rayft.rewards.scoring import Rewards
from rayft.text import counted

if TYPE_CHECKING:  # it needs cloudpickle, which the engine otherwise does without
    from rayft.user_code import UserFunction

Outcome = Literal["finished", "paused", "stopped"]


@dataclass(frozen=True)
class TeacherSource:
    """What `objective.teacher` was found to stand for."""

    config: Config  # with the teacher as its `model`, and any adapter as `lora.init_from`
    vocabulary: int  # tokens that it shares with the student. Either embedding may have more rows, as padding
    digest: str  # of its files


@dataclass(frozen=True)
class Job:
    config: Config
    run_uri: str
    steps_per_epoch: int
    longest: int  # tokens in the longest sequence
    has_eval: bool
    resume_step: int  # 0 starts afresh
    group_id: str  # goes into file names, so that two groups never write the same file
    node_sizes: tuple[int, ...]  # ranks on each node, in rank order
    memory_backoffs: int = 0  # times that memory ran out; each makes `auto` choose a smaller budget
    weight_cache: str | None = None  # names the folder in which a node keeps weights that were slow to make
    checks: str | None = None  # the folder in which the start-up check's results are kept
    contents: str = ""  # stands for what the model's, the adapter's and the data's files hold
    reference: str | None = None  # the folder of the reference's scores, if it is not named for `contents`
    end_ids: tuple[int, ...] = ()  # the tokens that end the trained answers
    steps_on_other_data: int = 0  # before a branch: the data's first step is the one after them
    eval_data: str = ""  # as in Progress
    prompts: tuple[Prompt, ...] = ()  # to answer at each evaluation
    rewards: Rewards | None = None
    loss: "UserFunction | None" = None  # `objective.loss`
    teacher: TeacherSource | None = None
    has_images: bool = False

    @property
    def total_steps(self) -> int:
        return total_steps(self.config, self.steps_per_epoch, self.steps_on_other_data)

    @property
    def last_step(self) -> int:
        pause = self.config.train.stop_after_step
        return self.total_steps if pause is None else min(pause, self.total_steps)

    def epoch(self, step: int) -> int:
        return (step - self.steps_on_other_data - 1) // self.steps_per_epoch + 1

    def learning_rate(self, step: int) -> float:
        return learning_rate(self.config.optimizer, step, self.total_steps, self.epoch(step))

    def evaluates(self, step: int) -> bool:
        train, done = self.config.train, step - self.steps_on_other_data
        if train.evals_per_epoch:  # when the step completes another part of the epoch
            is_due = done * train.evals_per_epoch % self.steps_per_epoch < train.evals_per_epoch
        else:
            is_due = train.eval_every is not None and step % train.eval_every == 0
        return self.has_eval and (is_due or step == self.total_steps)

    def batches_from(self, step: int, feed: Feed) -> Iterator[RankBatch]:
        """Up to the last step."""
        return feed.train_batches(step - self.steps_on_other_data, self.last_step - self.steps_on_other_data)


def learning_rate(settings: OptimizerConfig, step: int, total_steps: int, epoch: int) -> float:
    """As transformers' schedulers give it: step 1 sees none done, so a warm-up begins at zero."""
    assert settings.lr is not None, "a run settles its rate when it opens"
    done, warmup = step - 1, settings.warmup_steps
    if settings.warmup_fraction:
        warmup = math.ceil(total_steps * settings.warmup_fraction)
    if done < warmup:
        return settings.lr * done / warmup
    progress = (done - warmup) / max(1, total_steps - warmup)
    floor = settings.min_lr_fraction
    match settings.schedule:
        case "constant":
            return settings.lr
        case "linear":
            return settings.lr * (floor + (1 - floor) * (1 - progress))
        case "cosine":
            return settings.lr * (floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2)
        case "step":
            return settings.lr * max(floor, settings.step_decay ** (epoch - 1))


def reaches_target(config: Config, eval_loss: float | None) -> bool:
    target = config.train.target_eval_loss
    return target is not None and eval_loss is not None and eval_loss <= target


def is_out_of_patience(config: Config, progress: Progress) -> bool:
    return config.train.patience is not None and progress.evals_since_best >= config.train.patience


def reason_to_finish_early(config: Config, progress: Progress) -> str | None:
    if reaches_target(config, progress.eval_loss):
        return "reached train.target_eval_loss"
    if is_out_of_patience(config, progress):
        return f"{counted(progress.evals_since_best, 'evaluation')} without a new best (train.patience)"
    return None


@dataclass(frozen=True)
class Planned:
    """The memory settings, told before loading, since memory may run out there."""

    micro_batch_tokens: int
    recomputed_blocks: int
    can_back_off: bool  # smaller ones are left


@dataclass(frozen=True)
class Loaded:
    """The model is ready to step."""

    plan: ExecutionPlan
    notices: list[str]
    checked: CheckResult | None = None


@dataclass(frozen=True)
class StepDone:
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Keeping:
    """Whether this rank holds the whole trained state. It gives up if that costs too much of each step."""

    rank: int
    keeps: bool


@dataclass(frozen=True)
class NotKept:
    """This rank cannot save the step that it was asked for."""

    rank: int
    step: int


Message = Planned | Loaded | StepDone | ShardWritten | Keeping | NotKept


class Reporter(Protocol):
    stop: threading.Event  # finish the step, save and return
    hurry: threading.Event  # there may be no time for that: save the last finished step now
    rescues: queue.SimpleQueue[int]  # the group has failed: save this step, if this rank has kept all of it

    def send(self, message: Message) -> None:
        """Never blocks. Messages from one rank arrive in order."""

    def advance(self, step: int, activity: str) -> None:
        """Called whenever work moves on, so that a hang can be told from slow work."""


class Heartbeat:
    """Calling it tells the reporter that the present activity has moved on."""

    def __init__(self, reporter: Reporter | None = None) -> None:
        self._reporter, self._step, self._activity = reporter, 0, "evaluation"

    def begin(self, step: int, activity: str) -> None:
        self._step, self._activity = step, activity
        self()

    def __call__(self) -> None:
        if self._reporter:
            self._reporter.advance(self._step, self._activity)
