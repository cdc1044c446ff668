"""Tile windows: a distribution placed on a view, and the registers that it loads and stores."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, DTypeLike

from tilewright.layout.distribution import Distributed, TileDistribution, make_static_tile_distribution
from tilewright.layout.indices import (
    Index,
    LayoutError,
    brief,
    check_table,
    digits,
    integers,
    items,
    position,
    within,
)
from tilewright.layout.threads import get_global_thread_position
from tilewright.layout.views import TensorView, checked_origin


@lru_cache(8)
def _offsets(distribution: TileDistribution, strides: tuple[int, ...]) -> tuple[np.ndarray, int]:
    """Where each thread's registers lie in a tile of these strides, and how far the tile reaches."""
    places = np.unravel_index(distribution.element_table, distribution.x_lengths)
    reach = sum((length - 1) * stride for length, stride in zip(distribution.x_lengths, strides, strict=True))
    return np.tensordot(strides, places, 1), reach + 1


@dataclass(frozen=True, eq=False)
class StaticDistributedTensor:
    """One thread's part of a tile. `thread_buffer` holds it in register order, which is row-major over Y."""

    tile_distribution: TileDistribution
    thread_buffer: np.ndarray

    def _register(self, y: Iterable[int]) -> int:
        lengths = self.tile_distribution.y_lengths
        return position(within("y", y, lengths), lengths)

    def get_element(self, y: Iterable[int]) -> Any:
        return self.thread_buffer[self._register(y)]

    def set_element(self, y: Iterable[int], value: Any) -> None:
        self.thread_buffer[self._register(y)] = value

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.thread_buffer, dtype=dtype, copy=copy)


def make_static_distributed_tensor(distribution: Distributed, dtype: DTypeLike = "float32") -> StaticDistributedTensor:
    """One thread's registers, holding zeros."""
    distribution = make_static_tile_distribution(distribution)
    check_table("one thread's part", distribution.registers)
    return StaticDistributedTensor(distribution, np.zeros(distribution.registers, dtype))


def sweep_tile(tile: StaticDistributedTensor | Distributed, function: Callable[[list[int]], object]) -> None:
    """Call `function` with each list of Y indices, in register order."""
    distribution = tile.tile_distribution if isinstance(tile, StaticDistributedTensor) else tile
    for y in itertools.product(*map(range, distribution.y_lengths)):
        function(list(y))


class TileWindow:
    """A tile at `origin` in a view, seen by the thread that was current when the origin was last set."""

    def __init__(
        self,
        tensor_view: TensorView,
        window_lengths: Iterable[int],
        origin: Iterable[int],
        tile_distribution: Distributed,
        partition: Iterable[int] | None = None,
    ) -> None:
        if not isinstance(tensor_view, TensorView):
            raise LayoutError(f"tensor_view must be a TensorView, got {type(tensor_view).__name__}")
        if not tensor_view.lengths:
            raise LayoutError("tensor_view must have at least one dimension, got lengths []")
        self.tensor_view = tensor_view
        self.tile_distribution = distribution = make_static_tile_distribution(tile_distribution)
        items("the tile's lengths, like the view's,", distribution.x_lengths, len(tensor_view.lengths))
        self.window_lengths = integers("window_lengths", window_lengths, len(tensor_view.lengths), least=1)
        self._partition = None if partition is None else within("partition", partition, distribution.p_lengths)
        self.set_window_origin(origin)

    def set_window_origin(self, origin: Iterable[int]) -> None:
        self.origin = checked_origin(origin, len(self.window_lengths))
        self._position = get_global_thread_position()

    def move(self, step: Iterable[int]) -> None:
        """Add `step` to the origin. The window stays with its thread."""
        moved = map(sum, zip(self.origin, integers("step", step, len(self.origin)), strict=True))
        self.origin = checked_origin(moved, len(self.origin))

    def load(self) -> StaticDistributedTensor:
        values = self.tensor_view.get_element(self._thread_index())
        return StaticDistributedTensor(self.tile_distribution, np.resize(values, self.tile_distribution.registers))

    def store(self, tile: StaticDistributedTensor | ArrayLike) -> None:
        """Write this thread's registers."""
        self.tensor_view.set_element(self._thread_index(), self._registers(tile))

    def update(self, tile: StaticDistributedTensor | ArrayLike) -> None:
        """Add this thread's registers to memory."""
        self.tensor_view.update_element(self._thread_index(), self._registers(tile))

    def load_all(self) -> np.ndarray:
        """Every thread's registers, in an array with an axis for each P and a last one for the register."""
        tile = self.tensor_view.read_box(self.origin, self.tile_distribution.x_lengths)
        if tile.flags.c_contiguous or any(stride < 0 or stride % tile.itemsize for stride in tile.strides):
            return np.reshape(tile.ravel()[self.tile_distribution.element_table], self._all_shape)
        table, span = _offsets(self.tile_distribution, tuple(stride // tile.itemsize for stride in tile.strides))
        return np.reshape(as_strided(tile, (span,), (tile.itemsize,))[table], self._all_shape)

    def store_all(self, values: ArrayLike) -> None:
        """The inverse of `load_all`. Of an element's replicas, the last thread's is kept."""
        table = self.tile_distribution.element_table
        if np.shape(values) != self._all_shape:
            raise LayoutError(f"values must have shape {self._all_shape}, got {np.shape(values)}")
        index = self._shifted(digits(table, self.tile_distribution.x_lengths))
        self.tensor_view.set_element(index, np.reshape(values, table.shape))

    @property
    def _all_shape(self) -> tuple[int, ...]:
        return (*self.tile_distribution.p_lengths, self.tile_distribution.registers)

    def _shifted(self, x: Iterable[Index]) -> list[Index]:
        return [start + index for start, index in zip(self.origin, x, strict=True)]

    def _thread_index(self) -> list[Index]:
        distribution = self.tile_distribution
        check_table("one thread's part", distribution.registers)
        partition = distribution.partition_at(self._position) if self._partition is None else self._partition
        x = distribution.calculate_index(partition, digits(np.arange(distribution.registers), distribution.y_lengths))
        return [np.broadcast_to(index, distribution.registers) for index in self._shifted(x)]

    def _registers(self, tile: StaticDistributedTensor | ArrayLike) -> np.ndarray:
        distribution = self.tile_distribution
        if isinstance(tile, StaticDistributedTensor) and tile.tile_distribution != distribution:
            raise LayoutError(
                "the tile has another distribution than the window",
                hint="To reinterpret its registers, pass its thread_buffer.",
            )
        values = np.asarray(tile)
        if math.prod(values.shape) != distribution.registers:
            raise LayoutError(f"the tile must have {distribution.registers} elements, got shape {brief(values.shape)}")
        return values.ravel()


def make_tile_window(
    tensor_view: TensorView,
    window_lengths: Iterable[int],
    origin: Iterable[int],
    tile_distribution: Distributed,
    *,
    partition: Iterable[int] | None = None,
) -> TileWindow:
    """A window for the current thread, or for `partition`. As in CK Tile, `window_lengths` limits no access."""
    return TileWindow(tensor_view, window_lengths, origin, tile_distribution, partition)
