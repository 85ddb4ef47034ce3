"""Settings under which a run that does not fit would."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rayft.config.sections import Config
from rayft.framing import Framing
from rayft.memory.choice import longest_example
from rayft.memory.sizes import ModelSizes
from rayft.objectives.choice import trains_on_samples
from rayft.plan.layouts import Scenario
from rayft.text import shown_size

_MOST_REMEDIES = 5
_MOST_WORKERS = 4096
_SHORTEST_LENGTH = 256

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
