"""Roughly what a way of fitting into memory costs in time. Only the order of the costs matters."""

import math
import re

from rayft.memory.estimate import Execution

# Gathering and computing both grow with the model, so they take equally long at some number of tokens in a
# pass, whatever its size: about the device's FLOP/s over the link's bytes/s. These are estimates.
_OVER_NVLINK, _BETWEEN_NODES, _OVER_PCIE, _BETWEEN_CPUS = 1500, 4000, 12000, 128
_HAS_NVLINK = re.compile(
    r"\b(V100|[AH][128]00|H20|G?[BH][23]00|MI\d{3}|GiB GPU)(?!.*(PCIe|NVL\b))", re.IGNORECASE
)
_RECOMPUTING = 0.45  # all blocks, as a share of a pass
# On the CPU and off it. Below these, products run under their peak: by an eighth at half as many tokens.
_EFFICIENT_TOKENS = {True: 256, False: 2048}
_TILING, _OFFLOADING, _HOOKS = 0.25, 0.1, 0.03


def tokens_to_hide_gathers(device: str, shard_count: int, workers_on_a_node: int, offload: bool) -> int:
    """`device` is its name, as the driver or `rayft plan` has it."""
    if device == "CPU":
        return _BETWEEN_CPUS * (shard_count > 1)
    if offload or (shard_count > 1 and not _HAS_NVLINK.search(device)):
        return _OVER_PCIE
    return _BETWEEN_NODES if shard_count > workers_on_a_node else _OVER_NVLINK * (shard_count > 1)


def relative_time(run: Execution, blocks: int) -> float:
    """For each token, where 1 is a large pass that recomputes and gathers nothing."""
    too_small = max(0, _EFFICIENT_TOKENS[run.on_cpu] / run.tokens - 1) / 8
    computing = 1 + _RECOMPUTING * run.recomputed_blocks / blocks + too_small
    computing += _TILING * run.mlp_in_tiles + _OFFLOADING * run.offloaded_blocks / blocks
    if not run.reshard:
        return computing
    # Gathers run beside the computing, and are hidden the less the nearer the two are in length.
    return math.hypot(computing, run.tokens_to_hide_gathers / run.tokens) + _HOOKS
