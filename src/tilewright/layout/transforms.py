"""The fifteen coordinate transforms of CK Tile.

Each maps an upper index (what the user holds) to a lower one (nearer memory), using only operators that ints, NumPy
arrays and IR expressions share. Indices are signed and never range-checked; division rounds down.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from tilewright.layout.indices import (
    Index,
    LayoutError,
    MultiIndex,
    indices,
    integers,
    is_constant,
    is_symbolic,
    items,
    multi_index,
    plus,
    product,
    scalar,
    scalars,
    times,
)

Indices = Sequence[Index]
# A constant table becomes one comparison for each entry when it meets an IR index.
MAX_INLINE_TABLE = 1024


class Transform(ABC):
    """A map from an upper index to a lower index."""

    # Whether a step in the upper index moves the lower one by the same amount wherever it starts.
    affine: ClassVar[bool] = True

    @property
    @abstractmethod
    def upper_lengths(self) -> tuple[Index, ...]: ...

    @property
    @abstractmethod
    def lower_lengths(self) -> tuple[Index, ...]:
        """One more than the largest lower index that a valid upper index reaches."""

    @property
    def least_lower(self) -> Index:
        """Negative only if a valid upper index reaches below zero."""
        return 0

    @abstractmethod
    def lower(self, upper: Indices) -> Indices:
        """`calculate_lower_index` without the check of its argument."""

    def valid(self, upper: Indices) -> Index:
        """`is_valid` without the check of its argument."""
        return True

    def calculate_lower_index(self, upper: Iterable[Index]) -> MultiIndex:
        return multi_index(self.lower(indices("the upper index", upper, len(self.upper_lengths))))

    def is_valid(self, upper: Iterable[Index]) -> Index:
        """False in padding: a bool, an array of them or an IR condition."""
        return self.valid(indices("the upper index", upper, len(self.upper_lengths)))

    def _check(self, check: Callable[..., Any], **least: int | None) -> None:
        """Replace each named field by its checked form."""
        for name, bound in least.items():
            object.__setattr__(self, name, check(f"{type(self).__name__} {name}", getattr(self, name), least=bound))


@dataclass(frozen=True)
class PassThroughTransform(Transform):
    """Keeps a dimension as it is."""

    length: Index

    def __post_init__(self) -> None:
        self._check(scalar, length=1)

    upper_lengths = lower_lengths = property(lambda self: (self.length,))

    def lower(self, upper: Indices) -> Indices:
        return upper


@dataclass(frozen=True)
class PadTransform(Transform):
    """Adds invalid positions on both sides of `length` valid ones."""

    length: Index
    left: Index
    right: Index
    skip_check: bool = False

    def __post_init__(self) -> None:
        self._check(scalar, length=1, left=0, right=0)

    upper_lengths = property(lambda self: (plus(plus(self.left, self.length), self.right),))
    lower_lengths = property(lambda self: (self.length,))

    def lower(self, upper: Indices) -> Indices:
        return (upper[0] - self.left,)

    def valid(self, upper: Indices) -> Index:
        return True if self.skip_check else (upper[0] >= self.left) & (upper[0] < plus(self.left, self.length))


@dataclass(frozen=True)
class LeftPadTransform(Transform):
    """Adds invalid positions before a dimension. Its far end is not tested."""

    length: Index
    left: Index
    skip_check: bool = False

    def __post_init__(self) -> None:
        self._check(scalar, length=1, left=0)

    upper_lengths = property(lambda self: (plus(self.left, self.length),))
    lower_lengths = property(lambda self: (self.length,))

    def lower(self, upper: Indices) -> Indices:
        return (upper[0] - self.left,)

    def valid(self, upper: Indices) -> Index:
        return True if self.skip_check else upper[0] >= self.left


@dataclass(frozen=True)
class RightPadTransform(Transform):
    """Adds invalid positions after a dimension. Negative indices are not tested."""

    length: Index
    right: Index
    skip_check: bool = False

    def __post_init__(self) -> None:
        self._check(scalar, length=1, right=0)

    upper_lengths = property(lambda self: (plus(self.length, self.right),))
    lower_lengths = property(lambda self: (self.length,))

    def lower(self, upper: Indices) -> Indices:
        return upper

    def valid(self, upper: Indices) -> Index:
        return True if self.skip_check else upper[0] < self.length


@dataclass(frozen=True)
class EmbedTransform(Transform):
    """`offset` plus the sum of each upper index times its stride. Strides may be zero or negative."""

    lengths: Indices
    strides: Indices
    offset: Index = 0

    def __post_init__(self) -> None:
        self._check(scalars, lengths=1, strides=None)
        self._check(scalar, offset=None)
        items("EmbedTransform strides", self.strides, len(self.lengths))

    upper_lengths = property(lambda self: self.lengths)
    lower_lengths = property(lambda self: (self._corner(descending=False) + 1,))
    least_lower = property(lambda self: self._corner(descending=True))

    def _corner(self, descending: bool) -> Index:
        backward = [type(stride) is int and stride < 0 for stride in self.strides]
        return self.lower([n - 1 if b == descending else 0 for n, b in zip(self.lengths, backward, strict=True)])[0]

    def lower(self, upper: Indices) -> Indices:
        total = self.offset
        for index, stride in zip(upper, self.strides, strict=True):
            total = plus(total, times(index, stride))
        return (total,)


@dataclass(frozen=True)
class _Radix(Transform):
    lengths: Indices

    def __post_init__(self) -> None:
        self._check(scalars, lengths=1)
        if not self.lengths:
            raise LayoutError(f"{type(self).__name__} lengths must not be empty")


class UnmergeTransform(_Radix):
    """Many upper indices are the row-major digits of one lower index."""

    upper_lengths = property(lambda self: self.lengths)
    lower_lengths = property(lambda self: (product(self.lengths),))

    def lower(self, upper: Indices) -> Indices:
        total, lengths = upper[0], self.lengths
        for i in range(1, len(lengths)):
            total = total * lengths[i] + upper[i]
        return (total,)


class MergeTransform(_Radix):
    """One upper index is cut into row-major digits. The first digit does not wrap."""

    affine = False
    upper_lengths = property(lambda self: (product(self.lengths),))
    lower_lengths = property(lambda self: self.lengths)

    def lower(self, upper: Indices) -> Indices:
        rest = upper[0]
        result: tuple[Index, ...] = ()
        for length in self.lengths[:0:-1]:
            result = (rest % length, *result)
            rest = rest // length
        return (rest, *result)


@dataclass(frozen=True)
class ReplicateTransform(Transform):
    """Upper dimensions that lead nowhere: all their positions see the same data."""

    lengths: Indices

    def __post_init__(self) -> None:
        self._check(scalars, lengths=1)

    upper_lengths = property(lambda self: self.lengths)
    lower_lengths = property(lambda self: ())

    def lower(self, upper: Indices) -> Indices:
        return ()


@dataclass(frozen=True)
class InsertTransform(Transform):
    """One upper dimension that leads nowhere."""

    length: Index

    def __post_init__(self) -> None:
        self._check(scalar, length=1)

    upper_lengths = property(lambda self: (self.length,))
    lower_lengths = property(lambda self: ())

    def lower(self, upper: Indices) -> Indices:
        return ()


@dataclass(frozen=True)
class FreezeTransform(Transform):
    """Holds a lower dimension at one index."""

    index: Index

    def __post_init__(self) -> None:
        self._check(scalar, index=0)

    upper_lengths = property(lambda self: ())
    lower_lengths = property(lambda self: (self.index + 1,))

    def lower(self, upper: Indices) -> Indices:
        return (self.index,)


@dataclass(frozen=True)
class OffsetTransform(Transform):
    """`length` positions that start at `offset`."""

    length: Index
    offset: Index

    def __post_init__(self) -> None:
        self._check(scalar, length=1, offset=None)

    upper_lengths = property(lambda self: (self.length,))
    lower_lengths = property(lambda self: (plus(self.length, self.offset),))
    least_lower = property(lambda self: self.offset)

    def lower(self, upper: Indices) -> Indices:
        return (plus(upper[0], self.offset),)


@dataclass(frozen=True)
class SliceTransform(Transform):
    """The part from `begin` to before `end` of a dimension of `length`."""

    length: Index
    begin: Index
    end: Index

    def __post_init__(self) -> None:
        self._check(scalar, length=1, begin=0)
        self._check(scalar, end=self.begin + 1 if type(self.begin) is int else 1)
        if type(self.end) is int and type(self.length) is int and self.end > self.length:
            raise LayoutError(f"SliceTransform end must be at most the length, {self.length}, got {self.end}")

    upper_lengths = property(lambda self: (self.end if is_constant(self.begin, 0) else self.end - self.begin,))
    lower_lengths = property(lambda self: (self.length,))

    def lower(self, upper: Indices) -> Indices:
        return (plus(upper[0], self.begin),)


@dataclass(frozen=True)
class ModuloTransform(Transform):
    """Wraps `length` positions around `modulus`."""

    modulus: Index
    length: Index
    affine = False

    def __post_init__(self) -> None:
        self._check(scalar, modulus=1, length=1)

    upper_lengths = property(lambda self: (self.length,))
    lower_lengths = property(lambda self: (self.modulus,))

    def lower(self, upper: Indices) -> Indices:
        return (upper[0] % self.modulus,)


@dataclass(frozen=True)
class XorTransform(Transform):
    """(row, column) to (row, column XOR (row mod columns)). It is its own inverse."""

    lengths: Indices
    affine = False

    def __post_init__(self) -> None:
        self._check(scalars, lengths=1)
        items("XorTransform lengths", self.lengths, 2)

    upper_lengths = property(lambda self: self.lengths)

    @property
    def lower_lengths(self) -> tuple[Index, ...]:
        rows, columns = self.lengths
        if is_symbolic(columns):
            return rows, columns
        # Unless the columns are a power of two, XOR can leave them. This is the largest value that it makes.
        a, b = (columns if is_symbolic(rows) else min(rows, columns)) - 1, columns - 1
        return rows, (a | b | ((1 << (a & b).bit_length()) - 1)) + 1

    def lower(self, upper: Indices) -> Indices:
        return upper[0], upper[1] ^ (upper[0] % self.lengths[1])


@dataclass(frozen=True)
class IndexingTransform(Transform):
    """A gather: the lower index is `table[upper]`.

    The table is a sequence of ints, whose first and last entries stand for the indices beyond them. It may instead be a
    function of the index, such as one that reads a kernel's buffer; `lower_length` is then required.
    """

    length: Index
    table: Sequence[int] | Callable[[Index], Index]
    lower_length: Index = None
    affine = False

    def __post_init__(self) -> None:
        self._check(scalar, length=1)
        if callable(self.table):
            self._check(scalar, lower_length=1)
            return
        self._check(lambda field, table, least: integers(field, table, self.length, least), table=0)
        if self.lower_length is None:
            object.__setattr__(self, "lower_length", max(self.table) + 1)
        self._check(scalar, lower_length=max(self.table) + 1)

    upper_lengths = property(lambda self: (self.length,))
    lower_lengths = property(lambda self: (self.lower_length,))

    @cached_property
    def _array(self) -> np.ndarray:
        return np.array(self.table, np.int64)

    def lower(self, upper: Indices) -> Indices:
        index, table = upper[0], self.table
        if callable(table):
            return indices("what the table returned", [table(index)], 1)
        if type(index) is int:
            return (table[min(max(index, 0), len(table) - 1)],)
        return (_staircase(table, index) if is_symbolic(index) else self._array.take(index, mode="clip"),)


def _staircase(table: Sequence[int], index: Index) -> Index:
    """`table[index]` from comparisons alone, summed as a balanced tree."""
    if len(table) > MAX_INLINE_TABLE:
        raise LayoutError(
            f"IndexingTransform table has {len(table)} entries, and compiled code holds at most {MAX_INLINE_TABLE}",
            hint="Give a function that reads the table from one of the kernel's buffers.",
        )
    terms = [table[0], *((index >= i).astype("int64") * (table[i] - table[i - 1]) for i in range(1, len(table)))]
    while len(terms) > 1:
        terms = [plus(terms[i], terms[i + 1] if i + 1 < len(terms) else 0) for i in range(0, len(terms), 2)]
    return terms[0]
