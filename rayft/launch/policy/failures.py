"""From what each rank went through to one cause, with advice."""

import errno
import re
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from rayft import errors
from rayft.launch.messages import DeadWorker

# In order of blame: a failure of a later kind is usually the echo of one of an earlier kind.
Kind = Literal[
    "input",
    "damaged",
    "disk",
    "not finite",
    "memory",
    "storage",
    "node lost",
    "error",
    "killed",
    "frozen",
    "stalled",
    "collective",
]
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can(no|')t allocate memory|low on memory|bad_alloc|STATUS_ALLOC_FAILED", re.IGNORECASE
)
_OUT_OF_DEVICE_MEMORY = re.compile(r"OutOfMemoryError|error: out of memory|STATUS_ALLOC_FAILED")
_COLLECTIVE = re.compile(r"\b(gloo|nccl|hccl)|connection (reset|closed) by", re.IGNORECASE)
_ABORTED_BY_WATCHDOG = re.compile(r"watchdog|collective operation timeout|ncclRemoteError", re.IGNORECASE)
_CRASHED = re.compile(r"SIGSEGV|SIGABRT|SIGBUS|SIGILL|Fatal Python error.*")
_DISK_TROUBLE = (errno.EIO, errno.ESTALE, errno.EBUSY, errno.EACCES, errno.EROFS, errno.ETIMEDOUT)
_LONGEST_TEXT = 2000
_ADVICE: dict[Kind, str] = {
    "disk": "Free some space, or lower checkpoint.keep. "
    "The last checkpoint is whole, and the same command continues from it.",
    "not finite": "No checkpoint holds its effects. Look at those rows, lower optimizer.lr, or leave fp16 "
    "for bf16; each makes it a new run, which needs another name.",
    "memory": "Leave parallel.micro_batch_tokens and parallel.activation_checkpointing at auto, set "
    "parallel.offload=true, or use more or larger devices, and continue. A lower data.max_length makes it "
    "a new run. `rayft plan` shows what fits.",
    "storage": "Check the storage. The same command continues from the last checkpoint.",
    "killed": "Most often the kernel killed it for lack of host memory: see `dmesg` or the pod's last state. "
    "Use fewer workers on a node, or a node with more memory.",
    "node lost": "Use steadier nodes, or raise parallel.max_failures.",
    "frozen": "Check that node for swapping, a stuck disk or a faulty device.",
    "stalled": "Check the network between the nodes with `rayft doctor`.",
    "collective": "The ranks could not reach each other in time. Check the network with `rayft doctor`, "
    "and set NCCL_DEBUG=INFO to see which link fails.",
}


@dataclass(frozen=True)
class Failure:
    rank: int | None  # None: the group as a whole
    kind: Kind
    text: str
    step: int = 0
    details: str = ""
    error_name: str = ""
    piece: errors.Piece | None = None


@dataclass(frozen=True)
class Cause:
    first: Failure
    ranks: list[int]
    nodes: list[str]

    def headline(self) -> str:
        places = [_listed("rank", _spans(self.ranks)), _listed("node", self.nodes)]
        return f"{self.first.text}\nOn {', '.join(places)}." if self.ranks else self.first.text

    def as_error(self, *notes: str) -> errors.RayftError:
        kind = self.first.kind
        named = getattr(errors, self.first.error_name, errors.InputError)
        error_class = (
            named if kind == "input" else errors.SetupError if kind == "disk" else errors.TrainingError
        )
        error: errors.RayftError = error_class(
            "\n".join(filter(None, [self.headline(), *notes, _ADVICE.get(kind)]))
        )
        return error


def smaller_passes_could_help(failure: Failure, resource: str) -> bool:
    """Activations live on the device, so they are not what fills the host of a GPU."""
    return failure.kind == "memory" and (
        resource == "CPU" or bool(_OUT_OF_DEVICE_MEMORY.search(failure.text))
    )


def failure_from(error: BaseException, rank: int | None, step: int) -> Failure:
    name, kind = type(error).__name__, _kind_of(error)
    text = str(error).strip() if isinstance(error, errors.RayftError) else f"{name}: {str(error).strip()}"
    text = "\n".join(text.splitlines()[:12])[:_LONGEST_TEXT]
    text = f"The disk is full ({text})." if kind == "disk" else text
    step = error.step if isinstance(error, errors.NotFiniteError) else step
    return Failure(
        rank,
        kind,
        text,
        step,
        "".join(traceback.format_exception(error)),
        name,
        getattr(error, "piece", None),
    )


def failure_of_dead_worker(rank: int, step: int, dead: DeadWorker, ray_report: str) -> Failure:
    """NCCL's watchdog aborts the process rather than raising, so only its error output tells."""
    last_words = dead.last_words
    details = f"{last_words}\n{ray_report}"
    if _OUT_OF_MEMORY.search(ray_report):
        return Failure(rank, "memory", "Ray ended a worker: its node ran out of memory.", step, details)
    if _ABORTED_BY_WATCHDOG.search(last_words):
        return Failure(
            rank, "collective", "NCCL ended a worker: a collective timed out or failed.", step, details
        )
    if crash := _CRASHED.search(last_words):
        if "std::bad_alloc" in last_words:
            return Failure(rank, "memory", "A worker aborted: it could not allocate memory.", step, details)
        return Failure(rank, "error", f"A worker's process crashed ({crash[0]}).", step, details)
    if dead.kernel_killed_for_memory:
        return Failure(rank, "memory", "The kernel killed a worker for lack of host memory.", step, details)
    return Failure(rank, "killed", "A worker's process was killed.", step, details)


def first_cause(failures: Iterable[Failure], node_of_rank: Mapping[int, str]) -> Cause:
    """`failures` in the order in which they became known."""
    failures = list(failures)
    first = min(failures, key=lambda failure: get_args(Kind).index(failure.kind))
    alike = [failure for failure in failures if signature(failure) == signature(first)]
    ranks = sorted({failure.rank for failure in alike if failure.rank is not None})
    return Cause(
        first, ranks, list(dict.fromkeys(node_of_rank[rank] for rank in ranks if rank in node_of_rank))
    )


def signature(failure: Failure) -> tuple[str, str]:
    """Equal for the same fault, whichever sizes, addresses and ranks its text names."""
    return failure.kind, re.sub(r"0x[0-9a-f]+|\d+", "", failure.text)


def _kind_of(error: BaseException) -> Kind:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "disk"
    if isinstance(error, errors.InputError):
        return "input"
    if isinstance(error, errors.DamagedCheckpointError):
        return "damaged"
    if isinstance(error, errors.NotFiniteError):
        return "not finite"
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return "memory"
    if isinstance(error, errors.StorageOutageError) or (
        isinstance(error, OSError) and error.errno in _DISK_TROUBLE
    ):
        return "storage"
    from_elsewhere = type(error).__module__.startswith(("torch.distributed", "ray.exceptions"))
    return "collective" if from_elsewhere or _COLLECTIVE.search(str(error)) else "error"


def _spans(ranks: list[int]) -> list[str]:
    starts = [rank for rank in ranks if rank - 1 not in ranks]
    ends = [rank for rank in ranks if rank + 1 not in ranks]
    return [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]


def _listed(noun: str, items: list[str]) -> str:
    plural = "s" if len(items) > 1 or (noun == "rank" and "-" in "".join(items)) else ""
    return f"{noun}{plural} {', '.join(items[:8])}{' and others' if items[8:] else ''}"
