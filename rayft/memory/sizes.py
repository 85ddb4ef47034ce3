"""The few numbers about a model that decide how much memory it takes, read from its skeleton."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from rayft.models.classes import is_wrapper
from rayft.models.forward.fused.block import can_fuse, has_dropout
from rayft.models.names import is_transposed
from rayft.models.packed import PackedWeight
from rayft.models.skeleton import Skeleton

_MOST_TRAINED_IN_LANES = 0.05  # of the weights


@dataclass(frozen=True)
class Parameters:
    frozen: int
    trained: int

    @property
    def total(self) -> int:
        return self.frozen + self.trained


@dataclass(frozen=True)
class Kept:
    """Numbers that a block keeps for the backward pass, for each token."""

    working: float  # in the run's precision
    fp32: float  # norms compute in fp32 whatever the precision
    score_rows: float  # rows of attention scores, each as long as the example; none under a fused kernel
    widest: int  # its largest single activation
    attention_inputs: int  # of `working`; a CPU keeps them in fp32

    def bytes(self, itemsize: int, longest: int, on_cpu: bool) -> float:
        scores = self.score_rows * longest * (4 + itemsize)
        if on_cpu and not self.score_rows:
            scores = self.attention_inputs * (4 - itemsize)
        return self.working * itemsize + self.fp32 * 4 + scores


@dataclass(frozen=True)
class ModelSizes:
    whole: Parameters
    block: Parameters  # the largest
    outside_blocks: Parameters  # embeddings and head
    head: Parameters
    hidden: int
    vocabulary: int
    kept: tuple[Kept, ...]  # for each block
    share_of_blocks: float  # that a token passes through: half in an encoder-decoder
    whole_logits: bool  # the head is adapted, so the loss cannot be taken in chunks
    suits_lanes: bool


def sizes_of(skeleton: Skeleton) -> ModelSizes:
    model, blocks = skeleton.model, skeleton.blocks or [skeleton.model]
    text, head = model.config.get_text_config(), model.get_output_embeddings()
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    in_blocks = {weight for block in blocks for weight in block.parameters()}
    fused = can_fuse(model, skeleton.blocks)
    whole = _counted(model.parameters())
    # Lanes would draw their dropout from one generator in no fixed order, and each has its own gradients.
    suits_lanes = (
        fused
        and not is_wrapper(model)
        and not has_dropout(model)
        and whole.trained <= _MOST_TRAINED_IN_LANES * whole.total
    )
    return ModelSizes(
        whole=whole,
        block=max((_counted(block.parameters()) for block in blocks), key=lambda size: size.total),
        outside_blocks=_counted(weight for weight in model.parameters() if weight not in in_blocks),
        head=_counted(head.parameters() if head else ()),
        hidden=hidden,
        vocabulary=vocabulary,
        kept=tuple(
            _kept_when_fused(block) if fused else _kept(block, text, hidden, _stores_scores(model))
            for block in blocks
        ),
        share_of_blocks=0.5 if model.config.is_encoder_decoder else 1.0,
        whole_logits=type(head) is not nn.Linear,
        suits_lanes=suits_lanes and type(head) is nn.Linear,
    )


def _counted(weights: Iterable[nn.Parameter]) -> Parameters:
    counts = [0, 0]
    for weight in weights:
        # Packed weights count as the half-precision numbers that would fill their bytes.
        counts[weight.requires_grad] += weight.numel() if weight.is_floating_point() else weight.nbytes // 2
    return Parameters(*counts)


def _stores_scores(model: Any) -> bool:
    """Capped scores and added position biases take attention off the fused kernels."""
    text = model.config.get_text_config()
    settings = ("attn_logit_softcapping", "relative_attention_num_buckets", "alibi")
    return any(getattr(text, setting, None) for setting in settings) or text.model_type in ("bloom", "mpt")


def _kept_when_fused(block: Any) -> Kept:
    """Each norm's input and output, what attention takes and gives, and the gate's two inputs."""
    attention, inner = block.self_attn, block.mlp.up_proj.out_features
    query, key = attention.q_proj.out_features, attention.k_proj.out_features
    normed = 2 * attention.q_proj.in_features + (query + key) * hasattr(attention, "q_norm")
    working: float = normed + 2 * attention.q_proj.in_features + 2 * query + 2 * key + 2 * inner
    for layer in (module for module in block.modules() if hasattr(module, "lora_A")):
        has_mask = not isinstance(layer.lora_dropout["default"], nn.Identity)
        working += layer.r["default"] + has_mask * layer.in_features / 2
    return Kept(working, 0, 0, inner, query + 2 * key)


def _kept(block: nn.Module, text: Any, hidden: int, stores_scores: bool) -> Kept:
    """Counted for a transformer block: sublayers that each have a norm and add to the residual stream."""
    matrices = list(_matrices(block, getattr(text, "num_experts_per_tok", None) or 1))
    modules = list(block.modules())
    norms = [module for module in modules if "Norm" in type(module).__name__]
    sublayers = 3 if any("Cross" in type(module).__name__ for module in modules) else 2
    inner = max((inputs for inputs, _ in matrices), default=hidden)
    attended = (sublayers - 1) * hidden

    outputs = max(0, sum(outputs for _, outputs in matrices) - sublayers * hidden) + attended + inner
    inputs = sublayers * hidden + attended + inner
    working: float = outputs + inputs + _adapters(modules)
    working += hidden * sum(any(weight.requires_grad for weight in norm.parameters()) for norm in norms)
    if any(type(module).__name__ == "NewGELUActivation" for module in modules):
        working += 3 * inner  # written as separate operations, each of which keeps its input
    if getattr(text, "dropout_rate", 0):
        working += 2 * inner + sublayers * hidden
    heads = (sublayers - 1) * getattr(text, "num_attention_heads", 0)
    return Kept(working, len(norms) * hidden, heads * stores_scores, max(inner, hidden), 3 * attended)


def _matrices(block: nn.Module, experts_per_token: int) -> Iterator[tuple[int, int]]:
    """How many numbers go into and come out of each weight matrix, for one token."""
    for name, module in block.named_modules():
        if "lora_" in name or isinstance(module, nn.Embedding | nn.Conv1d):
            continue
        packed = [module.dense_shape] if isinstance(module, PackedWeight) else []
        for shape in [*packed, *(weight.shape for weight in module.parameters(recurse=False))]:
            if len(shape) in (2, 3):
                uses = experts_per_token if len(shape) == 3 else 1
                outputs, inputs = (uses * size for size in shape[-2:])
                yield (outputs, inputs) if is_transposed(module) else (inputs, outputs)


def _adapters(modules: list[Any]) -> int:
    kept = 0
    for layer in (module for module in modules if hasattr(module, "lora_A")):
        for name, rank in layer.r.items():
            dropped = not isinstance(layer.lora_dropout[name], nn.Identity)
            kept += (
                rank + 2 * layer.in_features * dropped + 2 * layer.out_features * layer.use_dora.get(name, 0)
            )
    return kept
