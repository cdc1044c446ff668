"""Arithmetic on grids of tiles. A grid is the number of tiles along each dimension; tiles are numbered row-major."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

Grid = tuple[int, ...]


def quotient(whole: Grid, part: Grid) -> Grid:
    return tuple(a // b for a, b in zip(whole, part, strict=True))


def meet(a: Grid, b: Grid) -> Grid:
    """The finest grid that both refine."""
    return tuple(map(math.gcd, a, b))


def join(a: Grid, b: Grid) -> Grid:
    """The coarsest grid that refines both."""
    return tuple(map(math.lcm, a, b))


def parents(fine: Grid, coarse: Grid) -> list[int]:
    """For each tile of the fine grid, the coarse tile that contains it."""
    table = [0]
    for many, few in zip(fine, coarse, strict=True):
        if many > 1:
            table = [outer * few + index * few // many for outer in table for index in range(many)]
    return table


def places(fine: Grid, coarse: Grid) -> list[int]:
    """For each tile of the fine grid, its row-major place inside the coarse tile that contains it."""
    table = [0]
    for many, parts in zip(fine, quotient(fine, coarse), strict=True):
        if many > 1:
            table = [outer * parts + index % parts for outer in table for index in range(many)]
    return table


def invert(table: Iterable[int]) -> dict[int, list[int]]:
    """For each value, the indices that have it, in order."""
    indices = defaultdict(list)
    for index, value in enumerate(table):
        indices[value].append(index)
    return indices


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def primes(number: int) -> list[int]:
    found: list[int] = []
    for divisor in divisors(number)[1:]:
        if all(divisor % prime for prime in found):
            found.append(divisor)
    return found
