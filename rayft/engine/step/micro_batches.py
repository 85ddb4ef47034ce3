"""Cutting a rank's share of a step into forward passes."""

import math
from collections.abc import Sequence

from rayft.models.forward.collate import Arrangement


def cut(lengths: Sequence[int], arrangement: Arrangement, budget: int) -> list[list[int]]:
    """Groups of indices whose tokens, padding included, fit the budget. A longer example goes alone."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    if arrangement == "packed":
        return _packed(longest_first, lengths, budget)
    groups: list[list[int]] = []
    for index in longest_first:
        if arrangement == "padded" and groups and lengths[groups[-1][0]] * (len(groups[-1]) + 1) <= budget:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def dealt_to_groups(lengths: Sequence[int], count: int) -> list[list[int]]:
    """Indices for each of that many groups of workers, with about equally many tokens."""
    return _dealt(
        sorted(range(len(lengths)), key=lambda index: -lengths[index]), lengths, count, sum(lengths)
    )


def cut_for_lanes(lengths: Sequence[int], budget: int, lanes: int) -> list[list[list[int]]]:
    """Packed groups for each lane. The lanes get about equally many tokens, and share the budget."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    shares = _dealt(longest_first, lengths, lanes, sum(lengths))
    return [_packed(share, lengths, budget // lanes) for share in shares]


def _packed(longest_first: list[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Even groups, since ranks wait for each other at every block."""
    count = math.ceil(sum(min(lengths[index], budget) for index in longest_first) / budget)
    while len(groups := _dealt(longest_first, lengths, count, budget)) > count:
        count = len(groups)
    return groups


def _dealt(longest_first: list[int], lengths: Sequence[int], count: int, budget: int) -> list[list[int]]:
    """Each goes to the lightest of `count` groups, or to a new one if that would exceed the budget."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for index in longest_first:
        lightest = loads.index(min(loads))
        if groups[lightest] and loads[lightest] + lengths[index] > budget:
            lightest = len(groups)
            groups.append([])
            loads.append(0)
        groups[lightest].append(index)
        loads[lightest] += lengths[index]
    return groups
