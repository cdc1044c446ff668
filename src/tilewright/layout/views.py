"""Tensor views: memory seen through a descriptor, masked element by element."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike

from tilewright.layout.adaptors import (
    IdLists,
    TensorDescriptor,
    make_naive_tensor_descriptor,
    transform_tensor_adaptor,
)
from tilewright.layout.indices import Index, LayoutError, both, brief, integers, is_symbolic, items
from tilewright.layout.transforms import (
    LeftPadTransform,
    PadTransform,
    PassThroughTransform,
    RightPadTransform,
    Transform,
)


def concrete(descriptor: TensorDescriptor) -> TensorDescriptor:
    """The argument, if it is a descriptor of constant lengths."""
    if not isinstance(descriptor, TensorDescriptor):
        raise LayoutError(
            f"descriptor must be a TensorDescriptor, got {type(descriptor).__name__}",
            hint="Start from make_naive_tensor_descriptor.",
        )
    if any(map(is_symbolic, (*descriptor.top_lengths, descriptor.element_space_size))):
        raise LayoutError(f"descriptor must have constant lengths and strides, got {list(descriptor.top_lengths)}")
    if descriptor.element_space_size >= 1 << 58:
        raise LayoutError(f"descriptor spans {brief(descriptor.element_space_size)} elements, more than any memory")
    return descriptor


def locate(descriptor: TensorDescriptor, index: Iterable[Index]) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of an index of arrays, and which of them are real elements. Both have the index's full shape."""
    hidden = descriptor.calculate_hidden_index(index)
    offsets = hidden[descriptor.bottom_ids[0]]
    # A pad that skips its check, or a gather's function, can still point outside the memory.
    valid = both(descriptor.hidden_is_valid(hidden, True), (offsets >= 0) & (offsets < descriptor.element_space_size))
    valid = np.asarray(valid)
    return np.broadcast_to(offsets, valid.shape), valid


def box(origin: Iterable[int], lengths: tuple[int, ...]) -> list[np.ndarray]:
    """The index of every element of a box, as arrays that broadcast."""
    return [axis + start for axis, start in zip(np.indices(lengths, sparse=True), origin, strict=True)]


def checked_origin(origin: Iterable[int], rank: int, field: str = "origin") -> tuple[int, ...]:
    result = integers(field, origin, rank)
    if any(abs(start) >= 1 << 62 for start in result):
        raise LayoutError(f"{field} {brief(list(result))} does not fit in a 64-bit index")
    return result


@dataclass(frozen=True, eq=False)
class TensorView:
    """Flat memory and a descriptor. Outside the lengths or in padding, a read gives `fill` and a write is dropped."""

    memory: np.ndarray
    descriptor: TensorDescriptor
    fill: Any = 0

    def __post_init__(self) -> None:
        if (size := concrete(self.descriptor).element_space_size) > self.memory.size:
            raise LayoutError(
                f"the view reaches element {size - 1}, but its data has {self.memory.size} elements: "
                f"{brief(self.descriptor.stages[0].transform)}"
            )
        try:
            object.__setattr__(self, "fill", self.memory.dtype.type(self.fill))
        except (TypeError, ValueError, OverflowError):
            raise LayoutError(f"fill must be a value of {self.memory.dtype}, got {brief(self.fill)}") from None

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.descriptor.top_lengths

    def get_element(self, index: Iterable[Index]) -> Any:
        """One element, or an array of them for an index of arrays."""
        offsets, valid = locate(self.descriptor, index)
        values = np.asarray(self.memory.take(offsets, mode="clip"))
        np.copyto(values, self.fill, where=~valid)
        return values[()]

    def set_element(self, index: Iterable[Index], value: ArrayLike) -> None:
        offsets, values = self._writes(index, value)
        self.memory[offsets] = values

    def update_element(self, index: Iterable[Index], value: ArrayLike) -> None:
        """Add, as atomics would: an element that is named twice gets both values."""
        np.add.at(self.memory, *self._writes(index, value))

    def _writes(self, index: Iterable[Index], value: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        if not self.memory.flags.writeable:
            raise LayoutError("cannot write through this view: its data is read-only")
        offsets, valid = locate(self.descriptor, index)
        try:
            values = np.broadcast_to(np.asarray(value, self.memory.dtype), valid.shape)
        except (TypeError, ValueError, OverflowError) as error:
            raise LayoutError(f"cannot write {brief(value)} to {self.memory.dtype} of shape {valid.shape}") from error
        return offsets[valid], values[valid]

    @cached_property
    def _solid(self) -> tuple[list[int], np.ndarray] | None:
        """If the valid elements form one strided box: where it starts, and the box as an array."""
        descriptor, rank = self.descriptor, len(self.lengths)
        if not rank or not all(stage.transform.affine for stage in descriptor.stages):
            return None
        at_zero = descriptor.calculate_hidden_index([0] * rank)
        slopes = [dict(descriptor.increments.plan([int(i == d) for i in range(rank)]).changes) for d in range(rank)]
        starts, ends = [0] * rank, list(self.lengths)
        for transform, lower_ids, _ in descriptor.stages:
            if isinstance(transform, PadTransform | LeftPadTransform | RightPadTransform):
                moving = [(d, slope[lower_ids[0]]) for d, slope in enumerate(slopes) if slope.get(lower_ids[0])]
                if transform.skip_check or len(moving) != 1 or moving[0][1] < 0:
                    return None
                (d, slope), first = moving[0], at_zero[lower_ids[0]]
                starts[d] = max(starts[d], -(first // slope))
                ends[d] = min(ends[d], -((first - transform.length) // slope))
            elif type(transform).valid is not Transform.valid:
                return None
        shape = [end - start for start, end in zip(starts, ends, strict=True)]
        strides = [slope.get(descriptor.bottom_ids[0], 0) for slope in slopes]
        offset = descriptor.calculate_offset(starts)
        reach = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
        lowest, highest = offset + sum(min(r, 0) for r in reach), offset + sum(max(r, 0) for r in reach)
        if min(shape) < 1 or lowest < 0 or highest >= self.memory.size:
            return None
        byte_strides = [stride * self.memory.strides[0] for stride in strides]
        return starts, as_strided(self.memory[offset:], shape, byte_strides, writeable=False)

    def read_box(self, origin: tuple[int, ...], lengths: tuple[int, ...]) -> np.ndarray:
        """The elements of a box, in an array that may share the view's memory."""
        if self._solid is None:
            return np.asarray(self.get_element(box(origin, lengths)))
        starts, solid = self._solid
        firsts = [at - start for at, start in zip(origin, starts, strict=True)]
        part: np.ndarray = solid[tuple(slice(max(i, 0), max(i + n, 0)) for i, n in zip(firsts, lengths, strict=True))]
        if part.shape == lengths:
            return part
        whole = np.full(lengths, self.fill, self.memory.dtype)
        whole[tuple(slice(max(-i, 0), max(-i, 0) + n) for i, n in zip(firsts, part.shape, strict=True))] = part
        return whole


def _array(data: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(data)
    except (TypeError, ValueError) as error:
        raise LayoutError(f"data must be an array, got {brief(data)}") from error
    if array.dtype.kind in "OSU":
        raise LayoutError(f"data must be an array of numbers, got {brief(data)}")
    return array


def make_tensor_view(data: ArrayLike, descriptor: TensorDescriptor, *, fill: Any = 0) -> TensorView:
    """A view that shares `data`, whose elements are numbered in row-major order."""
    array = _array(data)
    if array.ndim > 1 and not array.flags.c_contiguous:
        raise LayoutError(
            f"data of shape {array.shape} and byte strides {array.strides} is not C-contiguous, so offsets into it "
            "are ambiguous",
            hint="make_naive_tensor_view(data) uses the array's own strides.",
        )
    return TensorView(array.reshape(-1), descriptor, fill)


def make_naive_tensor_view(
    data: ArrayLike,
    lengths: Iterable[int] | None = None,
    strides: Iterable[int] | None = None,
    *,
    offset: int = 0,
    fill: Any = 0,
) -> TensorView:
    """A view that shares `data`. Strides count elements; without lengths it has the array's own shape and strides."""
    array = _array(data)
    lengths = integers("lengths", array.shape if lengths is None else lengths)
    strides = None if strides is None else integers("strides", strides, len(lengths))
    if not array.flags.c_contiguous and lengths == array.shape and offset == 0:
        own = tuple(stride // array.itemsize for stride in array.strides)
        if strides in (None, own) and not any(stride % array.itemsize for stride in array.strides):
            first = sum((1 - n) * stride for n, stride in zip(lengths, own, strict=True) if stride < 0)
            descriptor = make_naive_tensor_descriptor(lengths, own, first)
            lowest = array[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in own)]
            return TensorView(as_strided(lowest, (descriptor.element_space_size,), (array.itemsize,)), descriptor, fill)
    return make_tensor_view(array, make_naive_tensor_descriptor(lengths, strides, offset), fill=fill)


def transform_tensor_view(
    view: TensorView, transforms: Iterable[Transform], lower_idss: IdLists, upper_idss: IdLists
) -> TensorView:
    """The same memory, under one more stage of transforms."""
    return replace(view, descriptor=transform_tensor_adaptor(view.descriptor, transforms, lower_idss, upper_idss))


def pad_tensor_view(view: TensorView, tile_lengths: Iterable[int], do_pads: Iterable[bool] | None = None) -> TensorView:
    """Pad the chosen dimensions (by default all) on the right, up to a whole number of tiles."""
    rank = len(view.lengths)
    tiles = integers("tile_lengths", tile_lengths, rank, least=1)
    chosen = (True,) * rank if do_pads is None else items("do_pads", do_pads, rank)
    transforms = [
        RightPadTransform(n, -n % tile) if pad else PassThroughTransform(n)
        for n, tile, pad in zip(view.lengths, tiles, chosen, strict=True)
    ]
    each = [[dim] for dim in range(rank)]
    return transform_tensor_view(view, transforms, each, each)
