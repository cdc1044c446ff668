"""Sizes and strides that may be symbolic. They are kept expanded, so that equal polynomials compare equal."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import sympy

Size: TypeAlias = Any
"""An int, or a SymPy expression that is not a number."""
Shape: TypeAlias = tuple[Size, ...]


@lru_cache(1 << 14)
def normal(size: Size) -> Size:
    expanded = size if isinstance(size, int) else sympy.expand(size)
    return int(expanded) if isinstance(expanded, int | sympy.Integer) else expanded


def product(sizes: Sequence[Size]) -> Size:
    return reduce(lambda a, b: normal(a * b), sizes, 1)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """The strides of an array with no gaps, whose axes from the outermost in are `order`."""
    order = range(len(shape)) if order is None else order
    strides = {axis: product([shape[inner] for inner in order[place + 1 :]]) for place, axis in enumerate(order)}
    return tuple(strides[axis] for axis in range(len(shape)))


@lru_cache(1 << 12)
def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Runs of old axes, each with the run of new axes that holds the same elements. Axes of size 1 are left out."""
    before, after = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups = []
    while before and after:
        reach = {product([new[axis] for axis in after[:count]]): count for count in range(1, len(after) + 1)}
        totals = ((count, product([old[axis] for axis in before[:count]])) for count in range(1, len(before) + 1))
        taken, made = next(((n, reach[total]) for n, total in totals if total in reach), (len(before), len(after)))
        groups.append((before[:taken], after[:made]))
        before, after = before[taken:], after[made:]
    return groups
