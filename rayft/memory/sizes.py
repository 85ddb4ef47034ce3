"""The few numbers about a model that decide how much memory it takes, read from its skeleton."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from rayft.execution import ExecutionPlan
from rayft.models.classes import is_wrapper
from rayft.models.experts import fused_experts
from rayft.models.forward.fused.block import can_fuse, has_dropout, has_experts
from rayft.models.forward.fused.mixture import bare_experts
from rayft.models.forward.limits import fastest_arrangement, has_sinks
from rayft.models.names import is_transposed
from rayft.models.quantized import QuantizedWeight
from rayft.models.skeleton import Skeleton, find_blocks
from rayft.models.tower import Tower

_MOST_TRAINED_IN_LANES = 0.05  # of the weights
_SCORE_SETTINGS = ("attn_logit_softcapping", "relative_attention_num_buckets", "alibi")


@dataclass(frozen=True)
class ParameterCounts:
    frozen: int
    trained: int
    quantized: int = 0  # of `frozen`: 4-bit weights count as the 16-bit numbers that fill their bytes

    def frozen_bytes(self, itemsize: int) -> int:
        return (self.frozen - self.quantized) * itemsize + 2 * self.quantized

    def bytes(self, itemsize: int) -> int:
        return self.frozen_bytes(itemsize) + self.trained * itemsize

    @property
    def total(self) -> int:
        return self.frozen + self.trained


@dataclass(frozen=True)
class BlockActivations:
    """Numbers that a block keeps for the backward pass, for each token."""

    working: float  # in the run's precision
    fp32: float  # norms compute in fp32 whatever the precision
    score_rows: float  # rows of attention scores, each as long as the example; none under a fused kernel
    flowing: float  # not kept: the most that its backward pass makes at once
    attention_inputs: int  # of `working`; a CPU keeps them in fp32
    capped: bool = False  # a soft cap keeps the scores once more
    masked: bool = False  # a fused kernel is given a row of a mask
    in_mlp: int = 0  # of `working`, if the MLP can run in tiles

    def bytes(self, itemsize: int, longest: int, on_cpu: bool, flex: bool = False) -> float:
        scores = 0 if flex else self.score_rows * longest * (4 + itemsize * (1 + self.capped))
        if not self.score_rows:
            scores = self.attention_inputs * (4 - itemsize) * on_cpu + self.masked * longest * itemsize
        return self.working * itemsize + self.fp32 * 4 + scores


@dataclass(frozen=True)
class TowerSizes:
    """A vision tower's. Its activations are counted for each token that the language model gets."""

    weights: ParameterCounts
    blocks: int
    stream: float  # numbers between two blocks
    in_a_block: float  # numbers that a block makes, and keeps if it is trained


@dataclass(frozen=True)
class ModelSizes:
    whole: ParameterCounts  # without a vision tower
    block: ParameterCounts  # the largest
    outside_blocks: ParameterCounts  # embeddings and head
    head: ParameterCounts
    hidden: int
    vocabulary: int
    kept_by_kernels: dict[
        tuple[bool, bool], tuple[BlockActivations, ...]
    ]  # for each block, by packed and fused
    share_of_blocks: float  # that a token passes through: half in an encoder-decoder
    gathered: int  # numbers in a token's keys and values, which workers that share a pass send each other
    key_heads: int
    cached: int  # numbers that the sampler keeps of each token in each block
    share_used: float  # of the blocks' weights, by one token: less than all in a mixture
    largest_quantized: int  # weights in a 4-bit layer
    suits_lanes: bool
    can_pack: bool
    has_plain_head: bool
    teacher: "ModelSizes | None" = None
    tower: TowerSizes | None = None

    @property
    def tower_weights(self) -> ParameterCounts:
        return self.tower.weights if self.tower else ParameterCounts(0, 0)

    @property
    def can_split(self) -> bool:
        """Whether workers can share an example."""
        return self.can_pack and not self.tower

    def kept(self, plan: ExecutionPlan) -> tuple[BlockActivations, ...]:
        return self.kept_by_kernels[plan.is_packed, plan.fused_blocks]

    @property
    def block_count(self) -> int:
        return len(self.kept_by_kernels[False, False])

    @property
    def suits_flat_buffers(self) -> bool:
        """So little is trained that one collective for all of it beats one for each block."""
        return self.whole.trained * 4 < self.whole.frozen and not self.tower_weights.trained

    def with_expected_kernels(self, plan: ExecutionPlan) -> ExecutionPlan:
        """The kernels that the model's config promises, until the start-up check has run."""
        return dataclasses.replace(
            plan,
            arrangement="packed" if self.can_pack else "padded",
            fused_blocks=(True, True) in self.kept_by_kernels,
            fused_head=self.has_plain_head,
            flex=self.can_pack,
            compiled_for=1,  # any length: only whether anything is compiled bears on memory
        )


def sizes_of(skeleton: Skeleton, longest: int = 0, teacher: Skeleton | None = None) -> ModelSizes:
    model, blocks = skeleton.model, skeleton.blocks or [skeleton.model]
    head = model.get_output_embeddings()
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    in_blocks = {weight for block in blocks for weight in block.parameters()}
    packed = fastest_arrangement(model, longest)[0] == "packed"
    fused = packed and can_fuse(model, skeleton.blocks)
    in_tower = set(skeleton.tower.module.parameters() if skeleton.tower else ())
    weights = [weight for weight in model.parameters() if weight not in in_tower]
    whole = _counted(weights)
    # Lanes share the modules that hold a pass's dropout, and each has its own gradients.
    suits_lanes = fused and not has_dropout(model) and whole.trained <= _MOST_TRAINED_IN_LANES * whole.total
    if is_wrapper(model):  # a lane runs the base model, and a frozen tower with it
        suits_lanes &= bool(in_tower) and not _counted(in_tower).trained and model.base_model is not model
    kept = {}
    for packs in {packed, False}:
        stores_scores = _stores_scores(model, packs)  # once, since it walks the whole model
        kept[packs, False] = tuple(_kept(block, model, hidden, packs, stores_scores) for block in blocks)
    if fused:
        kept[True, True] = tuple(_kept_when_fused(block, _text_config(model)) for block in blocks)
    layers = (module for module in model.modules() if isinstance(module, QuantizedWeight))
    text = _text_config(model)
    heads = text.num_attention_heads if packed else 1
    key_heads = (packed and getattr(text, "num_key_value_heads", None)) or heads
    return ModelSizes(
        whole=whole,
        block=max((_counted(block.parameters()) for block in blocks), key=lambda size: size.total),
        outside_blocks=_counted(weight for weight in weights if weight not in in_blocks),
        head=_counted(head.parameters() if head else ()),
        hidden=hidden,
        vocabulary=vocabulary,
        kept_by_kernels=kept,
        share_of_blocks=0.5 if model.config.is_encoder_decoder else 1.0,
        gathered=2 * key_heads * (getattr(text, "head_dim", None) or hidden // heads),
        key_heads=key_heads,
        cached=_cached(text, hidden),
        share_used=1 - _in_other_experts(model) / max(1, _counted(in_blocks).total),
        largest_quantized=max((math.prod(layer.dense_shape) for layer in layers), default=0),
        suits_lanes=suits_lanes and not teacher and type(head) is nn.Linear,
        can_pack=packed,
        has_plain_head=type(head) is nn.Linear,
        teacher=sizes_of(teacher, longest) if teacher else None,
        tower=_tower_sizes(skeleton.tower) if skeleton.tower else None,
    )


def _tower_sizes(tower: Tower) -> TowerSizes:
    blocks, patches = find_blocks(tower.module), tower.patches_per_token()
    matrices = list(_matrices(blocks[0] if blocks else tower.module, 1))
    width = min((inputs for inputs, _ in matrices), default=0)
    return TowerSizes(
        _counted(tower.module.parameters()), len(blocks), patches * width, patches * sum(map(sum, matrices))
    )


def _text_config(model: Any) -> Any:
    """Where layers differ, as Gemma 4's heads do, the first stands for all."""
    text = model.config.get_text_config()
    return text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text


def _cached(text: Any, hidden: int) -> int:
    heads = getattr(text, "num_attention_heads", None) or 1
    key_heads, size = (getattr(text, name, None) for name in ("num_key_value_heads", "head_dim"))
    return 2 * (key_heads or heads) * (size or hidden // heads)


def _counted(weights: Iterable[nn.Parameter]) -> ParameterCounts:
    counts, quantized = [0, 0], 0
    for weight in weights:
        if weight.is_floating_point():
            counts[weight.requires_grad] += weight.numel()
        else:
            quantized += weight.nbytes // 2
    return ParameterCounts(counts[False] + quantized, counts[True], quantized)


def _in_other_experts(model: Any) -> float:
    """The weights of the experts that a token is not routed to."""
    chosen = getattr(_text_config(model), "num_experts_per_tok", None)
    return sum(
        _counted(experts.parameters()).total * (1 - chosen / experts.num_experts)
        for experts in fused_experts(model).values()
        if isinstance(chosen, int)
    )


def _stores_scores(model: Any, packed: bool) -> bool:
    """Soft caps, sinks and added position biases take attention off the usual fused kernels."""
    text = _text_config(model)
    if any(getattr(text, setting, None) for setting in _SCORE_SETTINGS) or has_sinks(model):
        return True
    return not packed and text._attn_implementation == "eager"


def _kept_when_fused(block: Any, text: Any) -> BlockActivations:
    """Each norm's input and output, what attention takes and gives, and the gate's two inputs."""
    attention, hidden = block.self_attn, block.self_attn.q_proj.in_features
    query, key = attention.q_proj.out_features, attention.k_proj.out_features
    if has_experts(block):  # a token is copied for each of its experts
        experts, copies = bare_experts(block.mlp), text.num_experts_per_tok
        inner = copies * (experts.intermediate_size if experts.has_bias else experts.intermediate_dim)
        flowing = 2 * inner + copies * hidden + max(2 * inner, copies * hidden)
    else:
        inner = block.mlp.up_proj.out_features
        flowing = 4 * inner
    has_sinks = hasattr(attention, "sinks")
    normed = 2 * hidden + (query + key) * hasattr(attention, "q_norm")
    working: float = normed + 2 * hidden + (2 + has_sinks) * query + 2 * key + 2 * inner
    working += sum(layer.r["default"] for layer in block.modules() if hasattr(layer, "lora_A"))
    return BlockActivations(
        working, 0, text.num_attention_heads * has_sinks, flowing, query + 2 * key, in_mlp=2 * inner
    )


def _kept(block: nn.Module, model: Any, hidden: int, packed: bool, stores_scores: bool) -> BlockActivations:
    """Counted for a transformer block: sublayers that each have a norm and add to the residual stream."""
    text = _text_config(model)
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
    if getattr(text, "swiglu_limit", None):
        working += 4 * inner  # likewise: a gate with clamps
    if getattr(text, "dropout_rate", 0):
        working += 2 * inner + sublayers * hidden
    heads = (sublayers - 1) * getattr(text, "num_attention_heads", 0)
    score_rows, capped = heads * stores_scores, bool(getattr(text, "attn_logit_softcapping", None))
    return BlockActivations(
        working, len(norms) * hidden, score_rows, 3 * max(inner, hidden), 3 * attended, capped, not packed
    )


def _matrices(block: nn.Module, experts_per_token: int) -> Iterator[tuple[int, int]]:
    """How many numbers go into and come out of each weight matrix, for one token."""
    for name, module in block.named_modules():
        if "lora_" in name or isinstance(module, nn.Embedding | nn.Conv1d):
            continue
        quantized = [module.dense_shape] if isinstance(module, QuantizedWeight) else []
        owner = block.get_submodule(name.rpartition(".")[0]) if quantized else module
        is_in_by_out = is_transposed(module) or getattr(owner, "is_transposed", False)
        for shape in [*quantized, *(weight.shape for weight in module.parameters(recurse=False))]:
            if len(shape) in (2, 3):
                uses = experts_per_token if len(shape) == 3 else 1
                outputs, inputs = (uses * size for size in shape[-2:])
                yield (outputs, inputs) if is_in_by_out else (inputs, outputs)


def _adapters(modules: list[Any]) -> int:
    kept = 0
    for layer in (module for module in modules if hasattr(module, "lora_A")):
        for name, rank in layer.r.items():
            dropped = not isinstance(layer.lora_dropout[name], nn.Identity)
            kept += (
                rank + 2 * layer.in_features * dropped + 2 * layer.out_features * layer.use_dora.get(name, 0)
            )
    return kept
