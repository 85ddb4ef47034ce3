"""Keeping what the start-up check found, under a key of all that it depends on, for later groups and runs."""

import contextlib
import functools
import hashlib
import json
import math
import os
import platform
from importlib import metadata
from pathlib import Path

import torch

from rayft.engine import device as hardware
from rayft.engine.job import Job
from rayft.engine.learner import Learner
from rayft.engine.ranks import Ranks
from rayft.errors import ModelError, RayftError
from rayft.execution import CheckResult, ExecutionPlan
from rayft.storage.location import open_folder

_FORMAT = 1
_OWN_CODE = Path(__file__).parents[2]
_GPU_DRIVER = Path("/proc/driver/nvidia/version")
# How the environment variables begin by which libraries choose kernels, or how those round.
_SWITCHES = (
    *("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_COMPILE", "TORCH_ALLOW", "TORCH_BLAS", "TORCH_CUDNN"),
    *("TRITON_", "CUBLAS", "CUDNN", "NVIDIA_TF32", "ATEN_", "ONEDNN_", "DNNL_", "USE_HUB_KERNELS"),
)
_INTEGERS = {2: torch.int16, 4: torch.int32}  # by their size


class KeptCheck:
    """Every rank makes one once its weights are loaded, and all get the same `earlier` result, or none.

    It refuses frozen weights that are not those which the same files gave before.
    """

    def __init__(self, job: Job, learner: Learner, own: ExecutionPlan) -> None:
        """`own` is the plan with none of rayft's kernels."""
        self.earlier: CheckResult | None = None
        self._ranks, self._folder = learner.ranks, open_folder(job.checks) if job.checks else None
        if self._folder is None:
            return
        kinds = _of_all_ranks(self._ranks, _digest(_settings(job, learner, own), _machine(learner)))
        self._name, self._weights = f"{_digest(sorted(kinds))}.json", _weights_digest(job, learner)
        text = b""
        with contextlib.suppress(OSError, RayftError):
            text = self._folder.read(self._name)
        found = _parsed(text) if len(_of_all_ranks(self._ranks, _digest(text))) == 1 else None
        are_alike = len(_of_all_ranks(self._ranks, self._weights)) == 1
        if found[0] != self._weights if found else not are_alike:
            other = "the same files gave at an earlier start" if found else "other workers have read"
            raise ModelError(
                f"model.name: the weights that were read from {job.config.model.name} are not those that "
                f"{other}. A node's copy is damaged: fetch or copy the model again there."
                + (f" If the earlier copy was at fault, delete {self._folder}/{self._name}." if found else "")
            )
        self.earlier = found[1] if found and found[1].is_lasting else None

    def keep(self, result: CheckResult) -> None:
        if self._folder is not None and self._ranks.rank == 0 and result != self.earlier:
            record = {"format": _FORMAT, "weights": self._weights, "result": result.to_json()}
            with contextlib.suppress(OSError, RayftError):  # the next group then checks for itself
                self._folder.write(self._name, json.dumps(record).encode() + b"\n")


def _parsed(text: bytes) -> tuple[str, CheckResult] | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        record = json.loads(text)
        if record["format"] == _FORMAT:
            return record["weights"], CheckResult.from_json(record["result"])
    return None


def _settings(job: Job, learner: Learner, own: ExecutionPlan) -> list[object]:
    """Of the layout, only what decides how a pass gets its weights. The check sees to the rest itself."""
    config, placement = job.config, learner.placement
    model = [job.contents, vars(config.model) | {"precision": own.precision}, config.lora, config.seed]
    backend = [own.strategy, type(learner.backend).__name__, placement.holds_frozen_whole, placement.offload]
    objective = [config.objective.name, type(learner.objective).__name__]
    return [*model, *objective, job.longest, job.has_images, *backend, own.recomputed_blocks > 0]


def _machine(learner: Learner) -> list[object]:
    device = learner.placement.device
    facts: list[object] = [hardware.device_name(device), platform.machine(), platform.python_version()]
    if device.type == "cpu":
        facts.append(sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True))
    with contextlib.suppress(OSError):
        facts.append(_GPU_DRIVER.read_text().partition("\n")[0])
    switches = [one for one in os.environ.items() if one[0].startswith(_SWITCHES) and "_DIR" not in one[0]]
    # A forked worker runs some code that was imported before an upgrade, and some that is imported after it.
    return [*facts, sorted(switches), software_at_import(), _software()]


def _software() -> str:
    """Stands for rayft's own source, and for each installed package by the hashes of its files."""
    sources = [path.read_bytes() for path in sorted(_OWN_CODE.rglob("*.py"))]
    packages = {
        one.read_text("RECORD") or one.read_text("METADATA") or one.read_text("PKG-INFO") or ""
        for one in metadata.distributions()
    }
    return _digest(*sources, *(text.encode() for text in sorted(packages)))


software_at_import = functools.cache(_software)


def _weights_digest(job: Job, learner: Learner) -> str:
    """Of the bits of each frozen weight, added up with overflow, which gives the same in any layout.

    Trained weights need none: a checkpoint has checksums.
    """
    placement, ranks, parts = learner.placement, learner.ranks, learner.backend.frozen
    if job.config.model.add_tokens:  # the new rows are computed, and may be rounded differently
        in_blocks = {weight for block in learner.skeleton.blocks for weight in block.parameters()}
        parts = {weight: part for weight, part in parts.items() if weight in in_blocks}
    if not parts:
        return _digest()
    bits = [part.value.view(_INTEGERS.get(part.value.itemsize, torch.uint8)) for part in parts.values()]
    own = torch.stack([one.sum(dtype=one.dtype).long().cpu() for one in bits])  # not all are offloaded
    first = ranks.rank - placement.shard_index
    of_replica = torch.stack(ranks.each(own)[first : first + placement.shard_count]).sum(dim=0)
    # ZeRO-3 empties a parameter, so only the skeleton knows its size.
    names, shapes = learner.skeleton.parameter_names(), learner.skeleton.shapes
    is_whole = [part.value.numel() == math.prod(shapes[names[weight][0]]) for weight, part in parts.items()]
    sums = own.where(torch.tensor(is_whole), of_replica).tolist()
    return _digest([total % 256**one.itemsize for total, one in zip(sums, bits, strict=True)])


def _of_all_ranks(ranks: Ranks, digest: str) -> set[bytes]:
    return set(ranks.each_bytes(digest.encode()))


def _digest(*values: object) -> str:
    parts = (one if isinstance(one, bytes) else repr(one).encode() for one in values)
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:32]
