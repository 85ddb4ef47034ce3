"""How much memory a worker needs. `rayft plan` and the `auto` settings both ask here.

Some memory is held throughout. On top of it a step passes through a few moments, each with its own
activations and buffers, and the fullest of them is the peak. benchmarks/plan_accuracy.py measures the error.
"""

import dataclasses
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from rayft.config.sections import ZERO_BUCKET_ELEMENTS
from rayft.memory.sizes import ModelSizes
from rayft.models.forward.head import logits_per_chunk
from rayft.models.forward.long.gathering import rounds_for
from rayft.models.forward.long.recomputing import PINNED_PIECE_BYTES, TILES

_FP32 = 4


@dataclass(frozen=True, kw_only=True)
class Execution:
    strategy: str
    shard_count: int
    itemsize: int
    offload: bool
    on_cpu: bool
    longest: int  # tokens in the longest example
    largest_share: int = sys.maxsize  # the most tokens that a worker can get in a step
    tokens_to_hide_gathers: int = 0
    has_flash: bool = True  # a GPU from Ampere on
    degrees: tuple[int, ...] = (1,)  # how many workers may share a pass
    host_bytes: int = sys.maxsize  # free for each worker, beside a device
    sequence: int = 1
    mlp_in_tiles: bool = False
    offloaded_blocks: int = 0  # of those that are recomputed: their inputs wait on the host
    tokens: int = 0  # one worker's, in the largest forward pass
    recomputed_blocks: int = 0
    reshard: bool = True
    accumulates: bool = True  # a step has several passes, so gradients and activations are there at once

    @property
    def longest_part(self) -> int:
        """One worker's tokens of the longest example, with its padding."""
        return self.longest if self.sequence == 1 else 2 * -(-self.longest // (2 * self.sequence))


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
    return 3 * _FP32 * sizes.whole.trained


def peak_memory(sizes: ModelSizes, run: Execution) -> Memory:
    trained = sizes.whole.trained * _FP32 // run.shard_count
    # ZeRO-3 keeps a working copy beside each master weight, unless that is already what it works with.
    has_copy = run.strategy == "zero3" and (run.itemsize < _FP32 or run.offload)
    working = sizes.whole.bytes(run.itemsize) if has_copy else sizes.whole.frozen_bytes(run.itemsize)
    weights = working // (run.shard_count if run.reshard else 1) + trained
    saving = checkpoint_bytes(sizes) // run.shard_count + _offloaded_bytes(sizes, run)
    candidates = []
    for moment in _zero3_moments(sizes, run) if run.strategy == "zero3" else _fsdp_moments(sizes, run):
        gradients = trained if run.accumulates else int(trained * moment.gradients_made)
        buffers = int(moment.buffers) + sizes.largest_packed * run.itemsize  # which is unpacked for each use
        memory = Memory(weights, 2 * trained, gradients, int(moment.activations), buffers, saving)
        if run.offload and not run.on_cpu:
            host = saving + weights + 3 * trained
            memory = dataclasses.replace(memory, weights=0, optimizer=0, gradients=0, host=host)
        candidates.append(memory)
    return max(candidates, key=lambda memory: memory.total)


def sequence_traffic_bytes(sizes: ModelSizes, run: Execution) -> int:
    """That a worker receives in a pass: keys and values forward and again backward, and their gradients."""
    others = run.tokens * (run.sequence - 1)
    return others * sizes.gathered * len(sizes.kept) * (2 * run.itemsize + _FP32)


def _offloaded_bytes(sizes: ModelSizes, run: Execution) -> int:
    pieces = -(-run.tokens * sizes.hidden * run.itemsize // PINNED_PIECE_BYTES)
    return run.offloaded_blocks * pieces * PINNED_PIECE_BYTES


def needed_bytes(sizes: ModelSizes, run: Execution) -> int:
    """Of the device's memory, which for a CPU is the host's."""
    memory = peak_memory(sizes, run)
    return memory.total + (memory.host if run.on_cpu else 0)


def _uses_flex(sizes: ModelSizes, run: Execution) -> bool:
    return sizes.route.flex and run.has_flash and not run.on_cpu


def _kept(sizes: ModelSizes, run: Execution) -> list[float]:
    """Bytes for each token, by block."""
    flex, itemsize = _uses_flex(sizes, run), run.itemsize
    return [
        block.bytes(itemsize, run.longest, run.on_cpu, flex) - block.in_mlp * itemsize * run.mlp_in_tiles
        for block in sizes.kept
    ]


def _activations(sizes: ModelSizes, run: Execution) -> tuple[float, float, float]:
    """Bytes while the loss is taken, while the last block is differentiated, and while the first is."""
    route, itemsize, blocks = sizes.route, run.itemsize, sizes.kept
    flex, kept = _uses_flex(sizes, run), _kept(sizes, run)
    stream = sizes.hidden * itemsize
    on_device = run.recomputed_blocks - run.offloaded_blocks
    stored = sizes.share_of_blocks * (on_device * stream + sum(kept[run.recomputed_blocks :]))
    widest = max(block.flowing for block in blocks)
    if run.mlp_in_tiles:  # a tile is kept while it is differentiated; attention's gradients then count too
        widest = (widest + blocks[0].in_mlp) / TILES + sizes.hidden
    flowing, again = run.tokens * (widest * itemsize + 2 * stream), run.tokens * max(kept)
    if run.sequence > 1:  # a recomputed block keeps what it gathered, and its output in pieces
        repeats_heads = not run.on_cpu and (itemsize == _FP32 or not run.has_flash)
        gathered = run.tokens * run.sequence * (sizes.gathered + 2 * sizes.hidden * repeats_heads)
        again += (gathered * itemsize * (1 + 0.5 / run.sequence) + run.tokens * stream) * (
            run.recomputed_blocks > 0
        )
        flowing = max(
            flowing, 4 * run.tokens * stream + gathered * (3 * itemsize + _FP32) / rounds_for(sizes.key_heads)
        )
    if not flex:  # the scores' gradients, which packed examples have one at a time
        queries = run.longest_part if route.packed else run.tokens
        scores = max(block.score_rows for block in blocks) * run.longest * queries
        flowing = max(flowing, scores * (2 * _FP32 - itemsize))
    logits = run.tokens * sizes.vocabulary
    logits = logits if route.whole_logits else min(logits, logits_per_chunk(run.on_cpu))
    is_one_kernel = route.compiled and not (run.on_cpu or route.whole_logits)
    logits *= 2 * itemsize if is_one_kernel else 2 * _FP32 + (_FP32 if route.whole_logits else itemsize)
    return (
        run.tokens * (stored + sizes.hidden * _FP32 + 4 * stream) + logits,
        run.tokens * stored
        + (again if run.recomputed_blocks == len(kept) else again - run.tokens * max(kept))
        + flowing,
        again + flowing,
    )


def _head_gradient(sizes: ModelSizes, run: Execution) -> int:
    """Summed in fp32, from or into a copy in the working precision. A CPU may widen the head too."""
    return sizes.head.trained * (_FP32 + (run.itemsize + _FP32 * run.on_cpu if run.itemsize < _FP32 else 0))


def _fsdp_moments(sizes: ModelSizes, run: Execution) -> Iterator[_Moment]:
    at_loss, at_last_block, at_first_block = _activations(sizes, run)
    split = (run.shard_count > 1 and run.reshard) or run.offload
    root, block = (
        part.bytes(run.itemsize) if split else part.trained * run.itemsize
        for part in (sizes.outside_blocks, sizes.block)
    )
    # A gather fills one flat buffer and copies out of it; gloo goes through one more.
    in_flight = (2 if run.on_cpu else 1) * (run.shard_count > 1)

    def reducing(trained: int) -> float:
        copies = 2 if run.on_cpu and run.shard_count > 1 else 1
        return trained * _FP32 * (copies + 1 / run.shard_count)

    backward = root + sizes.head.trained * run.itemsize + block * (1 + in_flight)
    backward += sizes.block.trained * (run.itemsize + _FP32)
    if not run.reshard:  # all that is trained stays gathered, and its whole gradient is summed in fp32
        held = sizes.whole.trained * (run.itemsize + _FP32)
        if sizes.suits_flat_buffers:
            # Alone, a worker's sums are the gradients themselves. A pass's own are added when it ends.
            held -= sizes.whole.trained * _FP32 * (run.shard_count == 1)
            yield _Moment(at_loss, held + _head_gradient(sizes, run))
            yield _Moment(at_last_block, held + (sizes.head.trained + sizes.block.trained) * run.itemsize)
            yield _Moment(at_first_block, held + sizes.whole.trained * run.itemsize)
            yield _Moment(0, held + sizes.whole.trained * _FP32 * in_flight)
            return
        if not run.accumulates:  # each block's is reduced at once
            held = sizes.whole.trained * run.itemsize
        yield _Moment(at_loss, held + _head_gradient(sizes, run), 0)
        yield _Moment(at_last_block, held + sizes.block.trained * run.itemsize, 0)
        yield _Moment(0, held + reducing(max(sizes.block.trained, sizes.outside_blocks.trained)))
        return
    yield _Moment(0, root * (1 + in_flight), 0)
    yield _Moment(at_loss, root + _head_gradient(sizes, run), 0)
    if run.on_cpu:
        yield _Moment(at_last_block, backward, 0)
    else:  # a block's gradients are on their way to being reduced only once its activations are gone
        last = 0 if run.recomputed_blocks == len(sizes.kept) else _kept(sizes, run)[-1] * run.tokens
        backward -= sizes.block.trained * run.itemsize
        yield _Moment(at_last_block, backward - sizes.block.trained * _FP32, 0)
        yield _Moment(at_last_block - last, backward, 0)
    in_blocks = 1 - sizes.outside_blocks.trained / max(1, sizes.whole.trained)
    yield _Moment(at_first_block, backward, in_blocks)
    outside = sizes.outside_blocks.trained
    yield _Moment(
        0, max(root + outside * run.itemsize, outside * run.itemsize + reducing(outside)), in_blocks
    )


def _zero3_moments(sizes: ModelSizes, run: Execution) -> Iterator[_Moment]:
    at_loss, at_last_block, _ = _activations(sizes, run)
    head, block = sizes.head.bytes(run.itemsize), sizes.block.bytes(run.itemsize)
    in_flight = (2 if run.on_cpu else 1) * (run.shard_count > 1)
    bucket = min(sizes.block.total, ZERO_BUCKET_ELEMENTS, sizes.whole.trained) * run.itemsize
    yield _Moment(at_loss, bucket + head + _head_gradient(sizes, run))
    yield _Moment(at_loss, bucket + head * max(1, in_flight))  # a lone weight needs no flat buffer
    yield _Moment(at_last_block, bucket + block * (1 + in_flight) + sizes.block.trained * run.itemsize)
    head_reduced = sizes.head.trained * (run.itemsize + _FP32 * (in_flight + 1 / run.shard_count))
    yield _Moment(at_loss, bucket + head + head_reduced)
    # The optimizer steps on a flat copy of the gradients, a group at a time.
    yield _Moment(0, bucket + _FP32 * min(sizes.whole.trained / run.shard_count, 2 * ZERO_BUCKET_ELEMENTS))
