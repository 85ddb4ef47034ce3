"""Cutting a rank's share of a step into forward passes."""

import itertools
import math
from collections.abc import Sequence

from rayft.models.forward.collate import Arrangement

_EVEN_ENOUGH = 0.005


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


def cut_for_lanes(
    lengths: Sequence[int], costs: Sequence[int], budget: int, lanes: int
) -> list[list[list[int]]]:
    """Packed groups for each lane. The lanes get even costs, and share the budget."""
    dearest_first = sorted(range(len(costs)), key=lambda index: -costs[index])
    shares = _evened(_dealt(dearest_first, costs, lanes, sum(costs)), costs)
    return [
        _packed(sorted(share, key=lambda index: -lengths[index]), lengths, budget // lanes)
        for share in shares
    ]


def _packed(longest_first: list[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Even groups, since ranks wait for each other at every block."""
    count = math.ceil(sum(min(lengths[index], budget) for index in longest_first) / budget)
    while len(groups := _dealt(longest_first, lengths, count, budget)) > count:
        count = len(groups)
    return groups


def _evened(groups: list[list[int]], costs: Sequence[int]) -> list[list[int]]:
    """Trades between the heaviest group and the lightest, for as long as that narrows their gap."""
    while True:
        loads = [sum(costs[index] for index in group) for group in groups]
        heavy, light = groups[loads.index(max(loads))], groups[loads.index(min(loads))]
        if (gap := max(loads) - min(loads)) <= _EVEN_ENOUGH * max(loads):
            return groups
        trades = itertools.product(range(len(heavy)), range(len(light)))
        left, given, taken = min(
            (abs(gap - 2 * (costs[heavy[a]] - costs[light[b]])), a, b) for a, b in trades
        )
        if left >= gap:
            return groups
        heavy[given], light[taken] = light[taken], heavy[given]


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
