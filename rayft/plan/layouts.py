"""What a run needs on a given number of devices, and which settings would make it fit."""

import dataclasses
import math
from dataclasses import dataclass

from rayft.config.sections import Config
from rayft.memory.budget import FITTING_SHARE, budget_for, under
from rayft.memory.estimate import Execution, Memory, needed_bytes, peak_memory, sequence_traffic_bytes
from rayft.memory.sharing import sequence_degrees
from rayft.memory.sizes import ModelSizes
from rayft.memory.speed import tokens_to_hide_gathers
from rayft.models.precision import DTYPES, resolved_precision
from rayft.plan.hardware import Hardware


@dataclass(frozen=True)
class Layout:
    workers: int
    precision: str
    micro_batch_tokens: int
    activation_checkpointing: bool
    recomputed_blocks: int
    reshard: bool
    memory: Memory
    available_bytes: int
    fits: bool
    sequence: int = 1
    sequence_traffic_bytes: int = 0  # that each worker receives in a pass
    mlp_in_tiles: bool = False
    offloaded_blocks: int = 0
    fits_the_host: bool = True


@dataclass(frozen=True)
class Scenario:
    config: Config
    sizes: ModelSizes
    hardware: Hardware
    workers: int
    longest: int
    suits_fp16: bool = False
    all_alike: bool = False  # every example is the longest, so a pass holds a whole number of those

    def layout(self) -> Layout:
        config, parallel, hardware = self.config, self.config.parallel, self.hardware
        precision = resolved_precision(
            config.model.precision, hardware.bf16, self.suits_fp16 and not hardware.on_cpu
        )
        per_node = math.ceil(self.workers / hardware.count) if hardware.on_cpu else hardware.per_node
        in_one_copy = self.workers if self.workers <= per_node else math.gcd(self.workers, per_node)
        shard_count = in_one_copy if parallel.hybrid else self.workers
        largest_share = math.ceil(config.train.batch_size / self.workers) * self.longest
        degrees = sequence_degrees(
            parallel, self.workers, in_one_copy, config.train.batch_size, self.longest, hardware.on_cpu
        )
        run = Execution(
            strategy=parallel.strategy,
            shard_count=shard_count,
            itemsize=DTYPES[precision].itemsize,
            offload=parallel.offload,
            on_cpu=hardware.on_cpu,
            longest=self.longest,
            largest_share=largest_share,
            tokens_to_hide_gathers=tokens_to_hide_gathers(
                hardware.device, shard_count, per_node, parallel.offload
            ),
            has_flash=hardware.bf16,
            degrees=degrees if self.sizes.route.packed else (1,),
            host_bytes=hardware.host_bytes // min(per_node, self.workers),
        )
        free = hardware.free_for_each(self.workers)
        budget = budget_for(parallel, self.sizes, run, free)
        run = under(run, budget)
        largest_pass = run.tokens - run.tokens % run.longest_part * self.all_alike
        largest_share = math.ceil(config.train.batch_size * run.sequence / self.workers) * run.longest_part
        run = dataclasses.replace(
            run, tokens=min(largest_pass, largest_share), accumulates=largest_share > largest_pass
        )
        fits = needed_bytes(self.sizes, run) <= free * FITTING_SHARE
        memory = peak_memory(self.sizes, run)
        fits_the_host = memory.host <= run.host_bytes
        return Layout(
            self.workers,
            precision,
            budget.micro_batch_tokens,
            budget.recomputed_blocks > 0,
            budget.recomputed_blocks,
            budget.reshard,
            memory,
            free,
            fits and fits_the_host,
            budget.sequence,
            sequence_traffic_bytes(self.sizes, run),
            budget.mlp_in_tiles,
            budget.offloaded_blocks,
            fits_the_host,
        )
