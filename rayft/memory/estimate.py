"""How much memory a worker needs. `rayft plan` and the `auto` settings both ask here.

Some memory is held throughout. On top of it a step passes through a few moments, each with its own
activations and buffers, and the fullest of them is the peak. benchmarks/plan_accuracy.py measures the error.
"""

import dataclasses
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from rayft.config.sections import ZERO_BUCKET_ELEMENTS
from rayft.execution import ExecutionPlan
from rayft.memory.sizes import ModelSizes, TowerSizes
from rayft.models.forward.head import logits_per_chunk
from rayft.models.forward.recomputing import PINNED_PIECE_BYTES, TILES
from rayft.models.forward.sequence_parallel import rounds_for
from rayft.models.tower import CACHE_BYTES
from rayft.sampling.continuous import samples_at_once, tokens_at_once

_FP32 = 4
SAMPLES_WHILE_SHARDED = 8  # at once on each worker


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The data and the hardware that a plan has to suit."""

    on_cpu: bool
    longest: int  # tokens in the longest example
    largest_batch: int = sys.maxsize  # the most tokens that a worker can get in a step
    tokens_to_hide_gathers: int = 0
    has_flash: bool = True  # a GPU from Ampere on
    degrees: tuple[int, ...] = (1,)  # how many workers may split a micro-batch
    host_bytes: int = sys.maxsize  # free for each worker, beside a device
    keeps_start: bool = False  # the trained weights of step 0 wait on the host, as a reference for samples
    accumulates: bool = True  # a step has several passes, so gradients and activations are there at once

    def longest_part(self, degree: int) -> int:
        """One worker's tokens of the longest example, with its padding."""
        return self.longest if degree == 1 else 2 * -(-self.longest // (2 * degree))

    def tokens(self, plan: ExecutionPlan) -> int:
        """One worker's tokens in the largest micro-batch. The longest example goes alone if need be."""
        return max(plan.micro_batch_tokens, self.longest_part(plan.sequence))


@dataclass(frozen=True)
class Memory:
    """Bytes for one worker, at its peak."""

    weights: int
    optimizer: int
    gradients: int
    activations: int
    buffers: int  # gathered weights, and gradients on their way to being reduced
    host: int  # beside the device: what is offloaded, and the copy that a save writes from

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.gradients + self.activations + self.buffers


@dataclass(frozen=True)
class _Moment:
    activations: float
    buffers: float
    gradients_made: float = 1.0  # the share of them that exists by then, in a step's first pass


def checkpoint_bytes(sizes: ModelSizes) -> int:
    """Each trained value and Adam's two moments."""
    return 3 * _FP32 * (sizes.whole.trained + sizes.tower_weights.trained)


def peak_memory(sizes: ModelSizes, plan: ExecutionPlan, load: Workload) -> Memory:
    trained = sizes.whole.trained * _FP32 // plan.shard_count
    # ZeRO-3 keeps a working copy beside each master weight, unless that is already what it works with.
    has_copy = plan.strategy == "zero3" and (plan.itemsize < _FP32 or plan.offload)
    working = sizes.whole.bytes(plan.itemsize) if has_copy else sizes.whole.frozen_bytes(plan.itemsize)
    weights = working // (plan.shard_count if plan.reshard else 1) + trained
    saving = checkpoint_bytes(sizes) // plan.shard_count + _offloaded_bytes(sizes, plan, load)
    saving += trained * load.keeps_start
    moments = list((_zero3_moments if plan.strategy == "zero3" else _fsdp_moments)(sizes, plan, load))
    if sizes.teacher:
        weights += sizes.teacher.whole.bytes(plan.itemsize) // (plan.shard_count if plan.reshard else 1)
        moments = _with_teacher(moments, sizes.teacher, plan, load)
    # Every worker holds a tower whole, on its device, and the sum of its gradients too.
    towers = [one.tower for one in (sizes, sizes.teacher) if one and one.tower]
    in_towers = sum(tower.weights.bytes(plan.itemsize) for tower in towers)
    for tower in towers:
        moments = _with_tower(moments, tower, plan, load)
    trained += (sums := sizes.tower_weights.trained * _FP32) // plan.shard_count
    weights += sums // plan.shard_count
    candidates = []
    for moment in moments:
        gradients = trained if load.accumulates else int(trained * moment.gradients_made)
        gradients += sums * (plan.shard_count > 1)
        buffers = int(moment.buffers) + sizes.largest_quantized * plan.itemsize  # dequantized for each use
        memory = Memory(weights, 2 * trained, gradients, int(moment.activations), buffers, saving)
        if plan.offload and not load.on_cpu:
            host = saving + weights + 3 * trained
            memory = dataclasses.replace(memory, weights=0, optimizer=0, gradients=0, host=host)
        candidates.append(dataclasses.replace(memory, weights=memory.weights + in_towers))
    return max(candidates, key=lambda memory: memory.total)


def sampling_bytes(sizes: ModelSizes, plan: ExecutionPlan, load: Workload, longest: int) -> int:
    """What a worker needs while it samples, for a prompt and an answer of up to `longest` tokens in all."""
    memory, itemsize, whole = peak_memory(sizes, plan, load), plan.itemsize, sizes.whole
    held = memory.total - memory.activations
    if load.on_cpu:  # what training has freed stays with the process
        held += memory.activations + memory.host
    if plan.cache_tokens:
        rows, cached, fed = samples_at_once(load.on_cpu), plan.cache_tokens, tokens_at_once(load.on_cpu)
        fed = fed if plan.is_packed else cached  # `generate` reads a batch's prompts in one pass
        has_frozen = (plan.shard_count == 1 or not plan.reshard) and not plan.offload
        held += whole.trained * itemsize if has_frozen else whole.bytes(itemsize)
    else:
        rows, cached, fed = SAMPLES_WHILE_SHARDED, *[SAMPLES_WHILE_SHARDED * longest] * 2
    cache = cached * sizes.cached * (sizes.block_count + 1)  # a block's part is copied to be read
    flowing = fed * (max(block.flowing for block in sizes.kept(plan)) + 4 * sizes.hidden)
    return int(held + (cache + flowing) * itemsize + rows * sizes.vocabulary * 4 * _FP32)


def sequence_traffic_bytes(sizes: ModelSizes, plan: ExecutionPlan, load: Workload) -> int:
    """That a worker receives in a pass: keys and values forward and again backward, and their gradients."""
    others = load.tokens(plan) * (plan.sequence - 1)
    return others * sizes.gathered * sizes.block_count * (2 * plan.itemsize + _FP32)


def _offloaded_bytes(sizes: ModelSizes, plan: ExecutionPlan, load: Workload) -> int:
    pieces = -(-load.tokens(plan) * sizes.hidden * plan.itemsize // PINNED_PIECE_BYTES)
    return plan.offloaded_blocks * pieces * PINNED_PIECE_BYTES


def needed_bytes(sizes: ModelSizes, plan: ExecutionPlan, load: Workload) -> int:
    """Of the device's memory, which for a CPU is the host's."""
    memory = peak_memory(sizes, plan, load)
    return memory.total + (memory.host if load.on_cpu else 0)


def _uses_flex(plan: ExecutionPlan, load: Workload) -> bool:
    return plan.flex and load.has_flash and not load.on_cpu


def _kept(sizes: ModelSizes, plan: ExecutionPlan, load: Workload) -> list[float]:
    """Bytes for each token, by block."""
    flex, itemsize = _uses_flex(plan, load), plan.itemsize
    return [
        block.bytes(itemsize, load.longest, load.on_cpu, flex) - block.in_mlp * itemsize * plan.mlp_in_tiles
        for block in sizes.kept(plan)
    ]


def _activations(sizes: ModelSizes, plan: ExecutionPlan, load: Workload) -> tuple[float, float, float]:
    """Bytes while the loss is taken, while the last block is differentiated, and while the first is."""
    tokens, itemsize, blocks = load.tokens(plan), plan.itemsize, sizes.kept(plan)
    flex, kept = _uses_flex(plan, load), _kept(sizes, plan, load)
    stream = sizes.hidden * itemsize
    on_device = plan.recomputed_blocks - plan.offloaded_blocks
    stored = sizes.share_of_blocks * (on_device * stream + sum(kept[plan.recomputed_blocks :]))
    widest = max(block.flowing for block in blocks)
    if plan.mlp_in_tiles:  # a tile is kept while it is differentiated; attention's gradients then count too
        widest = (widest + blocks[0].in_mlp) / TILES + sizes.hidden
    flowing, again = tokens * (widest * itemsize + 2 * stream), tokens * max(kept)
    if plan.sequence > 1:  # a recomputed block keeps what it gathered, and its output in pieces
        repeats_heads = not load.on_cpu and (itemsize == _FP32 or not load.has_flash)
        gathered = tokens * plan.sequence * (sizes.gathered + 2 * sizes.hidden * repeats_heads)
        again += (gathered * itemsize * (1 + 0.5 / plan.sequence) + tokens * stream) * (
            plan.recomputed_blocks > 0
        )
        rounds = rounds_for(sizes.key_heads, plan.sequence_rounds)
        # A round's gradients leave in fp32. If no keys were kept, it gathers its own and the next round's.
        in_a_round = _FP32 + 2 * itemsize * (plan.recomputed_blocks < len(kept))
        flowing = max(flowing, 2 * tokens * stream + gathered * in_a_round / rounds)
    if not flex:  # the scores' gradients, which packed examples have one at a time
        queries = load.longest_part(plan.sequence) if plan.is_packed else tokens
        scores = max(block.score_rows for block in blocks) * load.longest * queries
        flowing = max(flowing, scores * (2 * _FP32 - itemsize))
    logits = tokens * sizes.vocabulary
    logits = min(logits, logits_per_chunk(load.on_cpu)) if plan.fused_head else logits
    is_one_kernel = plan.compiled_for and plan.fused_head and not load.on_cpu
    logits *= 2 * itemsize if is_one_kernel else 2 * _FP32 + (itemsize if plan.fused_head else _FP32)
    return (
        tokens * (stored + sizes.hidden * _FP32 + 4 * stream) + logits,
        tokens * stored
        + (again if plan.recomputed_blocks == len(kept) else again - tokens * max(kept))
        + flowing,
        again + flowing,
    )


def _head_gradient(sizes: ModelSizes, plan: ExecutionPlan, load: Workload) -> int:
    """Summed in fp32, from or into a copy in the working precision. A CPU may widen the head too."""
    return sizes.head.trained * (
        _FP32 + (plan.itemsize + _FP32 * load.on_cpu if plan.itemsize < _FP32 else 0)
    )


def _fsdp_moments(sizes: ModelSizes, plan: ExecutionPlan, load: Workload) -> Iterator[_Moment]:
    at_loss, at_last_block, at_first_block = _activations(sizes, plan, load)
    split = (plan.shard_count > 1 and plan.reshard) or plan.offload
    root, block = (
        part.bytes(plan.itemsize) if split else part.trained * plan.itemsize
        for part in (sizes.outside_blocks, sizes.block)
    )
    # A gather fills one flat buffer and copies out of it; gloo goes through one more.
    in_flight = (2 if load.on_cpu else 1) * (plan.shard_count > 1)

    def reducing(trained: int) -> float:
        copies = 2 if load.on_cpu and plan.shard_count > 1 else 1
        return trained * _FP32 * (copies + 1 / plan.shard_count)

    backward = root + sizes.head.trained * plan.itemsize + block * (1 + in_flight)
    backward += sizes.block.trained * (plan.itemsize + _FP32)
    if not plan.reshard:  # all that is trained stays gathered, and its whole gradient is summed in fp32
        held = sizes.whole.trained * (plan.itemsize + _FP32)
        if sizes.suits_flat_buffers:
            # Alone, a worker's sums are the gradients themselves. A pass's own are added when it ends.
            held -= sizes.whole.trained * _FP32 * (plan.shard_count == 1)
            yield _Moment(at_loss, held + _head_gradient(sizes, plan, load))
            yield _Moment(at_last_block, held + (sizes.head.trained + sizes.block.trained) * plan.itemsize)
            yield _Moment(at_first_block, held + sizes.whole.trained * plan.itemsize)
            yield _Moment(0, held + sizes.whole.trained * _FP32 * in_flight)
            return
        if not load.accumulates:  # each block's is reduced at once
            held = sizes.whole.trained * plan.itemsize
        yield _Moment(at_loss, held + _head_gradient(sizes, plan, load), 0)
        yield _Moment(at_last_block, held + sizes.block.trained * plan.itemsize, 0)
        yield _Moment(0, held + reducing(max(sizes.block.trained, sizes.outside_blocks.trained)))
        return
    yield _Moment(0, root * (1 + in_flight), 0)
    yield _Moment(at_loss, root + _head_gradient(sizes, plan, load), 0)
    if load.on_cpu:
        yield _Moment(at_last_block, backward, 0)
    else:  # a block's gradients are on their way to being reduced only once its activations are gone
        last = (
            0
            if plan.recomputed_blocks == sizes.block_count
            else _kept(sizes, plan, load)[-1] * load.tokens(plan)
        )
        backward -= sizes.block.trained * plan.itemsize
        yield _Moment(at_last_block, backward - sizes.block.trained * _FP32, 0)
        yield _Moment(at_last_block - last, backward, 0)
    in_blocks = 1 - sizes.outside_blocks.trained / max(1, sizes.whole.trained)
    yield _Moment(at_first_block, backward, in_blocks)
    outside = sizes.outside_blocks.trained
    yield _Moment(
        0, max(root + outside * plan.itemsize, outside * plan.itemsize + reducing(outside)), in_blocks
    )


def _with_teacher(
    student: list[_Moment], teacher: ModelSizes, plan: ExecutionPlan, load: Workload
) -> list[_Moment]:
    """Its head and that head's inputs are held throughout. Its own pass runs between two of the student's."""
    tokens, itemsize = load.tokens(plan) * plan.sequence, plan.itemsize
    is_split = (plan.shard_count > 1 and plan.reshard) or plan.offload
    head_inputs = tokens * teacher.hidden * itemsize
    root, block = (part.bytes(itemsize) * is_split for part in (teacher.outside_blocks, teacher.block))
    widest = max(one.flowing for one in teacher.kept_by_kernels[teacher.can_pack, False])
    own = _Moment(
        tokens * (widest * itemsize + 4 * teacher.hidden * _FP32), block * (3 if load.on_cpu else 2)
    )
    return [
        dataclasses.replace(one, activations=one.activations + head_inputs, buffers=one.buffers + root)
        for one in (*student, own)
    ]


def _with_tower(
    language: list[_Moment], tower: TowerSizes, plan: ExecutionPlan, load: Workload
) -> list[_Moment]:
    """At most, one image is all of the longest example, and images are all of a pass."""
    one_block, held = load.longest * tower.in_a_block * plan.itemsize, float(CACHE_BYTES)
    if tower.weights.trained:
        kept = tower.stream if plan.recomputed_blocks else tower.in_a_block
        held = load.tokens(plan) * tower.blocks * kept * plan.itemsize
    own = _Moment(
        one_block * (2 if tower.weights.trained else 1), tower.weights.trained * (plan.itemsize + _FP32)
    )
    return [dataclasses.replace(one, activations=one.activations + held) for one in (*language, own)]


def _zero3_moments(sizes: ModelSizes, plan: ExecutionPlan, load: Workload) -> Iterator[_Moment]:
    at_loss, at_last_block, _ = _activations(sizes, plan, load)
    head, block = sizes.head.bytes(plan.itemsize), sizes.block.bytes(plan.itemsize)
    in_flight = (2 if load.on_cpu else 1) * (plan.shard_count > 1)
    bucket = min(sizes.block.total, ZERO_BUCKET_ELEMENTS, sizes.whole.trained) * plan.itemsize
    yield _Moment(at_loss, bucket + head + _head_gradient(sizes, plan, load))
    yield _Moment(at_loss, bucket + head * max(1, in_flight))  # a lone weight needs no flat buffer
    yield _Moment(at_last_block, bucket + block * (1 + in_flight) + sizes.block.trained * plan.itemsize)
    head_reduced = sizes.head.trained * (plan.itemsize + _FP32 * (in_flight + 1 / plan.shard_count))
    yield _Moment(at_loss, bucket + head + head_reduced)
    # The optimizer steps on a flat copy of the gradients, a group at a time.
    yield _Moment(0, bucket + _FP32 * min(sizes.whole.trained / plan.shard_count, 2 * ZERO_BUCKET_ELEMENTS))
