"""How a run is executed. Nothing here changes its mathematics: only its speed and its memory."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

Arrangement = Literal["packed", "padded", "single"]
# In which layers an image's tokens also see its later ones: in none, in those with a window, or in all.
SeeingAhead = Literal["nowhere", "in windows", "everywhere"]
_MEMORY_SETTINGS = (
    "micro_batch_tokens",
    "recomputed_blocks",
    "reshard",
    "sequence",
    "mlp_in_tiles",
    "offloaded_blocks",
)
_KERNELS = ["arrangement", "fused_head", "logit_scale", "logit_cap", "fused_blocks", "reuses_prefixes"]
_KERNELS += ["fp8_products", "compiled_for", "flex", "flash_3", "cudnn", "images_see_ahead"]


@dataclass(frozen=True, kw_only=True)
class ExecutionPlan:
    """With the defaults, a model runs as transformers wrote it, one sequence at a time."""

    # The backend, from the config and the cluster.
    strategy: str = "fsdp"
    precision: str = "fp32"
    shard_count: int = 1  # ranks that hold one copy of the model between them
    offload: bool = False

    # The memory settings, which `rayft.memory` chooses.
    micro_batch_tokens: int = 0
    recomputed_blocks: int = 0
    reshard: bool = True
    sequence: int = 1  # workers that split each micro-batch (sequence parallelism)
    sequence_rounds: int = 8  # at most, in which they exchange a block's keys and values
    mlp_in_tiles: bool = False  # in fused blocks
    offloaded_blocks: int = 0  # of those that are recomputed: their inputs wait on the host
    cache_tokens: int = 0  # of the sampler, on each worker's whole model; 0 if a worker has no room for that

    # The kernels, which the start-up check chooses.
    arrangement: Arrangement = "single"
    fused_head: bool = False  # the head and the loss are one operation, on the targets only
    logit_scale: float = 1.0  # what the model does to its head's output, which the fused head must do too
    logit_cap: float | None = None
    fused_blocks: bool = False
    reuses_prefixes: bool = False
    fp8_products: bool = False
    compiled_for: int = 0  # tokens in a full micro-batch; 0 compiles nothing
    flex: bool = False
    flash_3: bool = False
    cudnn: bool = False  # for attention over examples of one round length
    images_see_ahead: SeeingAhead = "nowhere"  # when packed

    @property
    def itemsize(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @property
    def is_packed(self) -> bool:
        return self.arrangement == "packed"

    @property
    def path(self) -> str:
        return f"{self.arrangement}, {'loss on targets only' if self.fused_head else 'full logits'}"

    def memory_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _MEMORY_SETTINGS}

    def kernels(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _KERNELS}

    def as_logged(self) -> dict[str, Any]:
        """The choices that a run's `workers` event shows."""
        kernels = {"precision": self.precision, "path": self.path, "fused_blocks": self.fused_blocks}
        return {**kernels, **self.memory_settings(), "activation_checkpointing": self.recomputed_blocks > 0}


@dataclass(frozen=True)
class Margin:
    """How far a trial of the start-up check was from the model's own result, as a share of that result."""

    trial: str
    quantity: str  # the loss, or the kind of parameter whose gradient came closest to failing
    difference: float
    tolerance: float

    @property
    def used(self) -> float:
        return self.difference / self.tolerance

    @property
    def passes(self) -> bool:
        return self.difference <= self.tolerance

    def __str__(self) -> str:
        return (
            f"{self.trial}: {self.quantity} differs by {self.difference:.2g} of {self.tolerance:.2g} allowed"
        )


@dataclass(frozen=True)
class CheckResult:
    """What the start-up check found. It holds for any step and any number of workers."""

    kernels: dict[str, Any]  # fields of the plan
    notices: list[str]
    margins: list[Margin]
    most_tokens: int  # in the micro-batches for which steps were compiled; 0 on a CPU
    split_faults: dict[str, str | None] = field(default_factory=dict)  # by `sequence`, for those tried
    is_lasting: bool = True  # false if a compiler failed or a backward trial raised, which may not recur

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "CheckResult":
        return dataclasses.replace(cls(**values), margins=[Margin(**one) for one in values["margins"]])
