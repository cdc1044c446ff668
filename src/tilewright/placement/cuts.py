"""Cutting a run of layers into stages, and searching for the largest number that passes a test."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise


def packed_cuts(cumulative: Sequence[int], rooms: Sequence[int]) -> list[int] | None:
    """Stage boundaries that fill the later stages first and leave none empty, or None if the layers do not fit."""
    cuts = [len(cumulative) - 1]
    for stage in reversed(range(len(rooms))):
        start = max(stage, bisect_left(cumulative, cumulative[cuts[-1]] - rooms[stage]))
        if start >= cuts[-1]:
            return None
        cuts.append(start)
    return cuts[::-1] if cuts[-1] == 0 else None


def proportional_cuts(cumulative: Sequence[int], rooms: Sequence[int], packed: list[int] | None = None) -> list[int]:
    """Boundaries that give each stage bytes in proportion to its room. Given `packed`, none is overfilled."""
    weights = [max(1, room) for room in rooms]
    count, remaining, cuts = len(cumulative) - 1, sum(weights), [0]
    for stage, room in enumerate(rooms[:-1]):
        held = cumulative[cuts[-1]]
        target = held + (cumulative[-1] - held) * weights[stage] // remaining
        remaining -= weights[stage]
        stop = bisect_left(cumulative, target)
        stop -= stop > 0 and target - cumulative[stop - 1] < cumulative[stop] - target
        if packed:
            stop = max(packed[stage + 1], min(stop, bisect_right(cumulative, held + room) - 1))
        cuts.append(min(max(stop, cuts[-1] + 1), count - (len(rooms) - 1 - stage)))
    cuts.append(count)
    return packed if packed and overflow(cumulative, rooms, cuts) else cuts


def overflow(cumulative: Sequence[int], rooms: Sequence[int], cuts: Sequence[int]) -> int:
    sizes = (cumulative[stop] - cumulative[start] for start, stop in pairwise(cuts))
    return sum(max(0, size - room) for size, room in zip(sizes, rooms, strict=True))


def largest(passes: Callable[[int], bool], known: int, limit: int) -> int:
    """The largest number up to `limit` that passes, given that `known` does and that failures only follow passes."""
    step = 1
    while known < limit and passes(min(known + step, limit)):
        known, step = min(known + step, limit), step * 8
    beyond = min(known + step, limit + 1)
    while beyond - known > 1:
        middle = (known + beyond) // 2
        known, beyond = (middle, beyond) if passes(middle) else (known, middle)
    return known
