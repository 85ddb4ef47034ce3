"""What a run needs on a given number of devices, and which settings would make it fit."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rayft.config.sections import Config
from rayft.execution import ExecutionPlan
from rayft.framing import Framing
from rayft.memory.choice import (
    FITTING_SHARE,
    fastest_that_fits,
    lacks_its_sampler,
    longest_example,
    longest_sample,
    sequence_degrees,
    tokens_to_hide_gathers,
    with_sampler,
)
from rayft.memory.estimate import (
    Memory,
    Workload,
    needed_bytes,
    peak_memory,
    sampling_bytes,
    sequence_traffic_bytes,
)
from rayft.memory.sizes import ModelSizes
from rayft.models.precision import resolved_precision
from rayft.objectives.choice import keeps_start, samples_answers, samples_per_prompt, trains_on_samples
from rayft.plan.hardware import Hardware
from rayft.text import shown_size

_MOST_REMEDIES = 5
_MOST_WORKERS = 4096
_SHORTEST_LENGTH = 256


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
    sampling_bytes: int = 0  # in all, while it samples; 0 for a run that never does
    cache_tokens: int = 0  # of the sampler; 0 if the model stays sharded for it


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
        examples = config.train.batch_size * samples_per_prompt(config)
        largest_batch = math.ceil(examples / self.workers) * self.longest
        degrees = sequence_degrees(
            parallel, self.workers, in_one_copy, config.train.batch_size, self.longest, hardware.on_cpu
        )
        load = Workload(
            on_cpu=hardware.on_cpu,
            longest=self.longest,
            largest_batch=largest_batch,
            tokens_to_hide_gathers=tokens_to_hide_gathers(
                hardware.device, shard_count, per_node, parallel.offload
            ),
            keeps_start=keeps_start(config),
            has_flash=hardware.bf16,
            degrees=degrees,
            host_bytes=hardware.host_bytes // min(per_node, self.workers),
        )
        start = ExecutionPlan(
            strategy=parallel.strategy, precision=precision, shard_count=shard_count, offload=parallel.offload
        )
        free = hardware.free_for_each(self.workers)
        plan = fastest_that_fits(parallel, self.sizes, self.sizes.with_expected_kernels(start), load, free)
        tokens, longest = load.tokens(plan), load.longest_part(plan.sequence)
        tokens -= tokens % longest * self.all_alike
        largest_batch = math.ceil(examples * plan.sequence / self.workers) * longest
        used = dataclasses.replace(plan, micro_batch_tokens=min(tokens, largest_batch))
        chosen_for, load = load, dataclasses.replace(load, accumulates=largest_batch > tokens)
        memory = peak_memory(self.sizes, used, load)
        fits_the_host = memory.host <= load.host_bytes
        sampling = 0
        if samples_answers(config):
            cache_tokens = with_sampler(config, self.sizes, plan, chosen_for, free).cache_tokens
            used = dataclasses.replace(used, cache_tokens=cache_tokens)
            sampling = sampling_bytes(self.sizes, used, load, longest_sample(config, self.longest))
        return Layout(
            workers=self.workers,
            precision=precision,
            activation_checkpointing=plan.recomputed_blocks > 0,
            memory=memory,
            available_bytes=free,
            fits=max(needed_bytes(self.sizes, used, load), sampling) <= free * FITTING_SHARE
            and fits_the_host
            and not lacks_its_sampler(config, used),
            sequence_traffic_bytes=sequence_traffic_bytes(self.sizes, used, load),
            fits_the_host=fits_the_host,
            sampling_bytes=sampling,
            cache_tokens=used.cache_tokens,
            **plan.memory_settings(),
        )


# An override as a user types it, and what it does.
_Change = tuple[str, Callable[[Scenario], Scenario]]


def remedies(scenario: Scenario, framing: Framing, lighter: Callable[[], dict[str, ModelSizes]]) -> list[str]:
    """Sets of overrides that each suffice and hold nothing needless, the smallest first."""
    ladders = list(_ladders(scenario, framing, lighter))
    found: dict[frozenset[int], str] = {}
    for count in range(1, len(ladders) + 1):
        for chosen in itertools.combinations(range(len(ladders)), count):
            needless = any(earlier <= set(chosen) for earlier in found)
            if not needless and (changes := _mildest(scenario, [ladders[index] for index in chosen])):
                found[frozenset(chosen)] = _described(scenario, changes)
            if len(found) == _MOST_REMEDIES:
                return list(found.values())
    return list(found.values())


def _mildest(scenario: Scenario, ladders: Sequence[list[_Change]]) -> tuple[_Change, ...] | None:
    def fits(changes: Sequence[_Change]) -> bool:
        return _changed(scenario, changes).layout().fits

    if not fits([ladder[-1] for ladder in ladders]):
        return None
    return next(filter(fits, itertools.product(*ladders)))


def _changed(scenario: Scenario, changes: Sequence[_Change]) -> Scenario:
    return functools.reduce(lambda state, change: change[1](state), changes, scenario)


def _described(scenario: Scenario, changes: Sequence[_Change]) -> str:
    overrides, result = " ".join(text for text, _ in changes), _changed(scenario, changes)
    if result.config.sampling.cache_tokens != scenario.config.sampling.cache_tokens:
        return f"{overrides}  # far slower: the model is gathered for each sampled token"
    if not result.config.parallel.offload:
        return overrides
    return f"{overrides}  # with {shown_size(result.layout().memory.host)} of host memory for each worker"


def _ladders(
    scenario: Scenario, framing: Framing, lighter: Callable[[], dict[str, ModelSizes]]
) -> Iterator[list[_Change]]:
    """For each setting that could help, its values from mild to drastic. Those that keep the result lead."""
    config, parallel, hardware = scenario.config, scenario.config.parallel, scenario.hardware
    if parallel.activation_checkpointing is False:
        yield [_setting("parallel", "activation_checkpointing", True)]
    if parallel.micro_batch_tokens != "auto":
        yield [_setting("parallel", "micro_batch_tokens", "auto")]
    if parallel.reshard is False:
        yield [_setting("parallel", "reshard", True)]
    if parallel.sequence != "auto":
        yield [_setting("parallel", "sequence", "auto")]
    if parallel.hybrid:
        yield [_setting("parallel", "hybrid", False)]
    if parallel.strategy == "zero3":
        yield [_setting("parallel", "strategy", "fsdp")]
    if not hardware.on_cpu:
        counts = {hardware.count, *(2**power for power in range(_MOST_WORKERS.bit_length()))}
        if more := sorted(count for count in counts if count > scenario.workers):
            yield [(f"parallel.workers={count}", _replacing(workers=count)) for count in more]
        if not (parallel.offload or config.model.train_vision):
            yield [_setting("parallel", "offload", True)]
    if scenario.layout().precision == "fp32":
        yield [_setting("model", "precision", "bf16" if hardware.bf16 or hardware.on_cpu else "fp16")]
    lengths = [2**power for power in reversed(range(scenario.longest.bit_length()))]
    if shorter := [
        (_limits(config, framing, length), _replacing(longest=longest))
        for length in lengths
        if length >= _SHORTEST_LENGTH
        and (longest := longest_example(config, framing, length)) < scenario.longest
    ]:
        yield shorter
    if ways := lighter():
        yield [(text, _replacing(sizes=sizes)) for text, sizes in ways.items()]
    if trains_on_samples(config) and config.sampling.cache_tokens != 0:
        yield [_setting("sampling", "cache_tokens", 0)]


def _limits(config: Config, framing: Framing, length: int) -> str:
    """The overrides under which no sequence is longer."""
    keys = ("max_length",) if framing.is_causal else ("max_length", "max_target_length")
    return " ".join(
        f"data.{key}={length}" for key in keys if (getattr(config.data, key) or math.inf) > length
    )


def _replacing(**fields: Any) -> Callable[[Scenario], Scenario]:
    return lambda scenario: dataclasses.replace(scenario, **fields)


def _setting(section: str, key: str, value: Any) -> _Change:
    def change(scenario: Scenario) -> Scenario:
        changed = dataclasses.replace(getattr(scenario.config, section), **{key: value})
        return dataclasses.replace(
            scenario, config=dataclasses.replace(scenario.config, **{section: changed})
        )

    return f"{section}.{key}={str(value).lower()}", change
