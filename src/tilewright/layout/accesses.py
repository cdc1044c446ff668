"""What a distribution does to memory: what it covers, the vectors that it can use, and their coalescing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.layout.adaptors import TensorDescriptor, make_naive_tensor_descriptor
from tilewright.layout.distribution import Distributed, TileDistribution, make_static_tile_distribution
from tilewright.layout.indices import LayoutError, brief, check_table, digits, integer, items
from tilewright.layout.memory import MAX_VECTOR_BYTES, element_bytes
from tilewright.layout.views import box, checked_origin, concrete, locate

# The offset of a masked access.
IDLE = -1


class Footprint:
    """The offset of every (tile origin, thread, register) of a distribution on a descriptor."""

    def __init__(
        self, distribution: Distributed, descriptor: TensorDescriptor | None, origins: Iterable[Iterable[int]] | None
    ) -> None:
        self.distribution = make_static_tile_distribution(distribution)
        lengths = self.distribution.x_lengths
        self.descriptor = make_naive_tensor_descriptor(lengths) if descriptor is None else concrete(descriptor)
        items("the tile's lengths, like the descriptor's,", lengths, len(self.descriptor.top_lengths))
        listed = [(0,) * len(lengths)] if origins is None else items("origins", origins)
        table = self.distribution.element_table
        check_table("the set of accesses", len(listed) * table.size)
        self.origins = [checked_origin(origin, len(lengths)) for origin in listed]
        starts = np.array(self.origins, np.int64).reshape(len(listed), len(lengths)).T[..., None, None]
        self.index = [start + x for start, x in zip(starts, digits(table, lengths), strict=True)]
        offsets, valid = locate(self.descriptor, self.index)
        self.offsets = np.broadcast_to(np.where(valid, offsets, IDLE), (len(listed), *table.shape))

    def _register_orders(self) -> Iterator[np.ndarray]:
        """Orders in which neighbours might be adjacent in memory. A compiler may renumber registers at will."""
        threads = self.offsets.reshape(-1, self.distribution.registers)
        yield np.argsort(threads[np.argmax((threads != IDLE).sum(axis=1))], kind="stable")
        x = digits(self.distribution.element_table[0], self.distribution.x_lengths)
        for dim in range(len(x)):
            yield np.lexsort([x[dim], *x[:dim], *x[dim + 1 :]])

    def vectors(self, width: int) -> np.ndarray | None:
        """The registers of each access, if in every thread each is wholly masked, or adjacent and aligned."""
        if self.distribution.registers % width:
            return None
        for order in self._register_orders():
            groups = order.reshape(-1, width)
            offsets = self.offsets[..., groups]
            first = offsets[..., :1]
            expected = np.where(first == IDLE, IDLE, first - first % width + np.arange(width))
            if np.array_equal(offsets, expected):
                return groups[np.argsort(groups[:, 0])]
        return None

    def accesses(self, size: int, width: int | None = None) -> np.ndarray:
        """The registers of each access of `width` elements of `size` bytes. The default is the widest legal one."""
        widths = [n for n in (16, 8, 4, 2, 1) if n * size <= MAX_VECTOR_BYTES]
        if width is None:
            return next(groups for groups in map(self.vectors, widths) if groups is not None)
        if integer("width", width) not in widths:
            raise LayoutError(
                f"width counts elements of {size} bytes and must be in {widths[::-1]}, got {brief(width)}"
            )
        if (groups := self.vectors(width)) is None:
            raise LayoutError(
                f"width {width} is not legal here: a thread's elements do not form adjacent, aligned groups of {width}",
                hint=f"The widest legal width is {self.accesses(size).shape[1]}.",
            )
        return groups

    def by_warp(self, groups: np.ndarray, warp_size: int) -> np.ndarray:
        """The first offset of each (origin, warp, access, lane)."""
        lanes = last_p(self.distribution)
        starts = self.offsets[..., groups[:, 0]].reshape(len(self.origins), -1, lanes, len(groups))
        starts = np.pad(starts, [(0, 0), (0, 0), (0, -lanes % warp_size), (0, 0)], constant_values=IDLE)
        return starts.reshape(len(self.origins), -1, warp_size, len(groups)).swapaxes(2, 3)


def last_p(distribution: TileDistribution) -> int:
    return distribution.p_lengths[-1] if distribution.p_lengths else 1


def lanes_per_warp(distribution: TileDistribution, warp_size: int | None = None) -> int:
    """The last P is the lane. One that is longer than any warp is a thread number, cut into warps of 32."""
    if warp_size is None:
        return last_p(distribution) if last_p(distribution) <= 64 else 32
    if integer("warp_size", warp_size) not in (32, 64):
        raise LayoutError(f"warp_size must be 32 or 64, got {brief(warp_size)}")
    return min(warp_size, last_p(distribution))


def distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows sorted, and a mask that keeps one of each value in a row, leaving out idle lanes."""
    rows = np.sort(rows, axis=-1)
    keep = rows >= 0
    keep[..., 1:] &= rows[..., 1:] != rows[..., :-1]
    return rows, keep


@dataclass(frozen=True)
class Coverage:
    """Counts of the tensor's real `elements`: those that no thread holds, and those whose memory is held repeatedly."""

    elements: int
    missed: int
    overlapped: int
    most_holders: int
    masked_accesses: int
    first_missed: tuple[int, ...] | None
    first_overlapped: tuple[int, ...] | None

    @property
    def exact(self) -> bool:
        """Whether every element is held exactly once."""
        return not self.missed and not self.overlapped

    def __str__(self) -> str:
        parts = [f"{self.elements - self.missed:,} of {self.elements:,} elements are covered"]
        if self.missed:
            parts.append(f"the first one missed is {self.first_missed}")
        if self.overlapped:
            parts.append(f"{self.overlapped:,} are held up to {self.most_holders} times, first {self.first_overlapped}")
        if self.masked_accesses:
            parts.append(f"{self.masked_accesses:,} accesses are masked")
        return "; ".join(parts) + (", each once." if self.exact and not self.masked_accesses else ".")


def analyze_coverage(
    distribution: Distributed,
    descriptor: TensorDescriptor | None = None,
    *,
    origins: Iterable[Iterable[int]] | None = None,
) -> Coverage:
    """How tiles at `origins` (by default one, at zero) cover a tensor (by default a dense one of the tile's size)."""
    footprint = Footprint(distribution, descriptor, origins)
    lengths = footprint.descriptor.top_lengths
    check_table("the tensor", math.prod(lengths))
    offsets, real = locate(footprint.descriptor, box((0,) * len(lengths), lengths))
    active = footprint.offsets != IDLE
    held = np.zeros(lengths, bool)
    held[tuple(index[active] for index in footprint.index)] = True
    touched, holders = np.unique(footprint.offsets[active], return_counts=True)
    missed, overlapped = real & ~held, held & np.isin(offsets, touched[holders > 1])
    first = [digits(int(mask.argmax()), lengths) if mask.any() else None for mask in (missed, overlapped)]
    counts = int(real.sum()), int(missed.sum()), int(overlapped.sum())
    return Coverage(*counts, int(holders.max(initial=0)), int((~active).sum()), first[0], first[1])


def _at(origin: Sequence[int] | None) -> list[Sequence[int]] | None:
    return None if origin is None else [origin]


def max_vector_width(
    distribution: Distributed,
    descriptor: TensorDescriptor | None = None,
    *,
    dtype: Any,
    origin: Sequence[int] | None = None,
) -> int:
    """The most elements, up to 16 bytes, that every thread can move at once: adjacent, aligned and masked together."""
    return int(Footprint(distribution, descriptor, _at(origin)).accesses(element_bytes(dtype)).shape[1])


@dataclass(frozen=True)
class Coalescing:
    """The most `sectors` and `lines` that one access by a warp touches. `efficiency` is bytes used over bytes moved."""

    width: int
    lanes: int
    sectors: int
    lines: int
    efficiency: float
    sector_bytes: int
    line_bytes: int

    def __str__(self) -> str:
        return (
            f"An access by {self.lanes} lanes, {self.width} elements each, touches up to {self.sectors} sectors of "
            f"{self.sector_bytes} bytes in {self.lines} lines of {self.line_bytes}; "
            f"{self.efficiency:.0%} of the bytes moved are used."
        )


def analyze_coalescing(
    distribution: Distributed,
    descriptor: TensorDescriptor | None = None,
    *,
    dtype: Any,
    width: int | None = None,
    origin: Sequence[int] | None = None,
    warp_size: int | None = None,
    sector_bytes: int = 32,
    line_bytes: int = 128,
) -> Coalescing:
    """The global-memory traffic of loading the tile `width` elements at a time. Offset 0 starts a line."""
    for field, value in (("sector_bytes", sector_bytes), ("line_bytes", line_bytes)):
        if integer(field, value, least=MAX_VECTOR_BYTES) % MAX_VECTOR_BYTES:
            raise LayoutError(f"{field} must be a multiple of {MAX_VECTOR_BYTES}, got {value}")
    size, footprint = element_bytes(dtype), Footprint(distribution, descriptor, _at(origin))
    groups, lanes = footprint.accesses(size, width), lanes_per_warp(footprint.distribution, warp_size)
    addresses, width = footprint.by_warp(groups, lanes) * size, int(groups.shape[1])
    vectors, sectors, lines = (distinct(addresses // unit)[1].sum(axis=-1) for unit in (1, sector_bytes, line_bytes))
    efficiency = float(vectors.sum() * width * size / (sectors.sum() * sector_bytes)) if sectors.any() else 1.0
    return Coalescing(width, lanes, int(sectors.max()), int(lines.max()), efficiency, sector_bytes, line_bytes)
