"""The cheapest sequence of collectives between two tilings of one set of devices.

Every plan has the normal form of Rink et al. (arXiv 2112.01075): slice, all-to-all, at most one permutation, gather.
Slicing only shrinks a tile and gathering only grows it to the target's, which bounds memory. An all-to-all may move
factors between several dimensions at once, so a candidate is just two grids: the one after the slice and the one
before the gather. Candidates are tried in order of a lower bound on their cost. Which device takes which part is free
at each step, and is chosen to leave the permutation as little as possible to do.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.resharding.grids import Grid, divisors, invert, join, meet, parents, places, primes, quotient
from tilewright.resharding.steps import AllToAll, Gather, Groups, Permute, Slice, Step

_MAX_REFINEMENTS = 12
_MAX_CANDIDATES = 32
_MAX_DEVICE_VISITS = 25_000
"""Candidates times devices."""


def _factorings(number: int, room: Grid) -> Iterator[Grid]:
    """Each way to write a number as a product of one divisor of each entry of `room`."""
    if number == 1:
        yield (1,) * len(room)
    elif math.prod(room) % number == 0:
        for first in divisors(math.gcd(number, room[0])):
            for rest in _factorings(number // first, room[1:]):
                yield (first, *rest)


def _refinements(shape: Grid, grid: Grid, other: Grid, tiles: int) -> list[Grid]:
    """Finer grids with this many tiles. If there are too many, those on the way to `other` come first."""
    factor, both = tiles // math.prod(grid), join(grid, other)
    room = tuple(math.gcd(length, factor) for length in quotient(shape, grid))
    # Dimensions that neither grid cuts are interchangeable, so the roomiest stands for them all.
    spare = max((axis for axis, count in enumerate(both) if count == 1), key=room.__getitem__, default=None)
    room = tuple(length if both[axis] > 1 or axis == spare else 1 for axis, length in enumerate(room))
    alone = [tuple(length if each == axis else 1 for each, length in enumerate(room)) for axis in range(len(room))]
    choices = (itertools.islice(_factorings(factor, r), _MAX_REFINEMENTS) for r in (quotient(both, grid), *alone, room))
    return [tuple(map(operator.mul, grid, cut)) for cut in dict.fromkeys(itertools.chain(*choices))]


def _route(start: Grid, end: Grid) -> list[Grid]:
    """Grids from start to end, one all-to-all apart. In one all-to-all a dimension is joined or split, never both."""

    def direct(a: Grid, b: Grid) -> bool:
        return all(x % y == 0 or y % x == 0 for x, y in zip(a, b, strict=True))

    route = [start]
    while not direct(route[-1], end):
        here = reached = route[-1]
        for prime in primes(math.prod(start)):
            power = prime ** math.prod(start).bit_length()
            moved = tuple(a // math.gcd(a, power) * math.gcd(b, power) for a, b in zip(reached, end, strict=True))
            reached = moved if direct(here, moved) else reached
        route.append(reached)
    return route if route[-1] == end else [*route, end]


def _groups(held: Sequence[int], fine: Grid, coarse: Grid) -> Groups:
    """Teams of devices that between them hold each part of one coarse tile once, in order."""
    holders = invert(held)
    cells = invert(parents(fine, coarse)).values()
    return tuple(team for cell in cells for team in zip(*(holders[tile] for tile in cell), strict=True))


def _exchanges(devices: Sequence[int], old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Split devices into groups in which all old tiles differ and all new tiles differ, ordered by old tile.

    Each device is an edge from its old tile to its new one. That graph is regular, so it splits into perfect matchings.
    """
    edges: dict[int, dict[int, list[int]]] = defaultdict(dict)
    for device in reversed(devices):
        edges[old[device]].setdefault(new[device], []).append(device)
    for _ in range(len(devices) // len(edges)):
        partner: dict[int, int] = {}  # the old tile that each new one is matched with
        for start in edges:
            # Breadth first to a free new tile. A path is (new tile, old tile, the path that freed the old tile).
            paths: list[tuple[int, int, Any]] = [(goal, start, None) for goal in edges[start]]
            seen = set()
            for path in paths:
                if (rival := partner.get(path[0])) is None:
                    break
                if rival not in seen:
                    seen.add(rival)
                    paths.extend([(goal, rival, path) for goal in edges[rival]])
            while path:
                partner[path[0]], path = path[1], path[2]
        group = []
        for goal, tile in partner.items():
            group.append(edges[tile][goal].pop())
            if not edges[tile][goal]:
                del edges[tile][goal]
        yield tuple(sorted(group, key=old.__getitem__))


def _deal(teams: Sequence[tuple[Sequence[int], list[int]]], wishes: Sequence[int], grants: Sequence[int]) -> list[int]:
    """Share each team's tiles equally among its devices; where it can, a device gets one that grants its wish."""
    dealt = [0] * len(wishes)
    for devices, tiles in teams:
        spare = defaultdict(list)
        for tile in reversed(tiles * (len(devices) // len(tiles))):
            spare[grants[tile]].append(tile)
        unlucky = []
        for device in devices:
            if pile := spare.get(wishes[device]):
                dealt[device] = pile.pop()
            else:
                unlucky.append(device)
        if unlucky:
            for device, tile in zip(unlucky, sorted(itertools.chain(*spare.values())), strict=True):
                dealt[device] = tile
    return dealt


@dataclass(frozen=True)
class Search:
    """`held` and `wanted` give each device's tile in the grids `source` and `target`."""

    shape: Grid
    itemsize: int
    source: Grid
    target: Grid
    held: Sequence[int]
    wanted: Sequence[int]

    def cheapest(self) -> tuple[Step, ...]:
        """The steps that move the fewest bytes, and of those the fewest collectives."""
        best: tuple[Step, ...] = ()
        lowest = (math.inf, 0)
        bounded = sorted((self._bound(route), route) for route in self._routes())
        for bound, route in bounded[: min(_MAX_CANDIDATES, 1 + _MAX_DEVICE_VISITS // len(self.held))]:
            if bound >= lowest:
                break
            steps = tuple(self._steps(route))
            cost = sum(step.bytes_moved for step in steps), sum(not isinstance(step, Slice) for step in steps)
            if cost < lowest:
                best, lowest = steps, cost
        return best

    def _routes(self) -> Iterator[list[Grid]]:
        fewest = math.lcm(math.prod(self.source), math.prod(self.target))
        for extra in divisors(len(self.held) // fewest):
            starts = _refinements(self.shape, self.source, self.target, fewest * extra)
            ends = _refinements(self.shape, self.target, self.source, fewest * extra)
            yield from itertools.starmap(_route, itertools.product(starts, ends))

    def _tile_bytes(self, grid: Grid) -> int:
        return math.prod(self.shape) * self.itemsize // math.prod(grid)

    def _received(self, before: Grid, after: Grid) -> int:
        """The bytes moved by an all-to-all or a gather: every new tile, less the part that was there already."""
        return len(self.held) * (self._tile_bytes(after) - self._tile_bytes(join(before, after)))

    def _bound(self, route: list[Grid]) -> tuple[int, int]:
        moves = [(a, b) for a, b in itertools.pairwise([*route, self.target]) if a != b]
        return sum(itertools.starmap(self._received, moves)), len(moves)

    def _split(self, teams: dict[int, list[int]], coarse: Grid, fine: Grid) -> tuple[list[int], tuple[int, ...]]:
        """Deal each coarse tile's team its fine tiles. Gives each device's tile, and its place in the coarse one."""
        common = meet(fine, self.target)
        goal, parts, place = parents(self.target, common), invert(parents(fine, coarse)), places(fine, coarse)
        hands = [(team, parts[tile]) for tile, team in teams.items()]
        held = _deal(hands, [goal[tile] for tile in self.wanted], parents(fine, common))
        return held, tuple(place[tile] for tile in held)

    def _steps(self, route: list[Grid]) -> Iterator[Step]:
        held = self.held
        if route[0] != self.source:
            held, kept = self._split(invert(held), self.source, route[0])
            yield Slice(self.source, route[0], 0, kept)
        for before, after in itertools.pairwise(route):
            region = meet(before, after)
            old, teams = held, invert(map(parents(before, region).__getitem__, held))
            held, kept = self._split(teams, region, after)
            groups = tuple(group for team in teams.values() for group in _exchanges(team, old, held))
            yield AllToAll(before, after, self._received(before, after), groups, kept)
        last, ready = route[-1], self.wanted
        if last != self.target:
            parts = invert(parents(last, self.target))
            ready = _deal([(team, parts[tile]) for tile, team in invert(ready).items()], held, range(math.prod(last)))
        if movers := [device for device, tile in enumerate(held) if tile != ready[device]]:
            senders = list(range(len(held)))
            takers, givers = sorted(movers, key=ready.__getitem__), sorted(movers, key=held.__getitem__)
            for taker, giver in zip(takers, givers, strict=True):
                senders[taker] = giver
            yield Permute(last, last, len(movers) * self._tile_bytes(last), tuple(senders))
        if last != self.target:
            yield Gather(last, self.target, self._received(last, self.target), _groups(ready, last, self.target))
