"""Which of the functions in `kernels` a target runs for each operator. Operators and graphs both ask here."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Protocol

from tilewright.backends.base import Backend
from tilewright.hardware import Target
from tilewright.ir.expr import TRUE, Expr
from tilewright.ir.stmt import PrimFunc, variables
from tilewright.kernels.attention import Attention
from tilewright.kernels.gemm import Gemm, gemm_function
from tilewright.kernels.rows import Rows, rows_function

Cases = tuple[tuple[Expr, PrimFunc], ...]
"""Conditions on sizes, each with a function of the same parameters. The first that holds counts, as the last does."""


class AttentionSizes(NamedTuple):
    """What is known of a call. With `aligned`, the strides of the keys and the values are multiples of 16 bytes."""

    batch: int | None
    heads: int | None
    queries: int | None
    aligned: bool = False


@lru_cache(4096)
def _size_cases(func: PrimFunc, backend: Backend) -> Cases:
    def assuming(*conditions: Expr) -> PrimFunc:
        return replace(func, assumptions=(*func.assumptions, *conditions))

    classes = backend.size_classes(func)
    # The rules make no variants of their own for a size that an assumption names.
    last = assuming(*(size >= 0 for size in variables(*classes)))
    return (*((condition, assuming(condition)) for condition in classes), (TRUE, last))


class Panels(Protocol):
    """How a target's products want their weights packed."""

    @property
    def integer_types(self) -> tuple[str, str]:
        """Of the activations and of the weights, in a product of 8-bit integers."""

    def columns(self, dtype: str, n: int | None, siblings: Sequence[Target]) -> int:
        """The width of a panel that suits the `siblings` too. With `n`, it is fitted to so many columns."""

    def sized(self, spec: Gemm, n: int, k: int) -> Gemm:
        """With those of the sizes fixed that are worth a kernel of their own."""


class ImageTiles(NamedTuple):
    """The channels that a vector holds, and the pixels whose sums stay in registers."""

    lanes: int
    pixels: int


class Library(ABC):
    #: Without it, products read their weights in place, and never quantised.
    panels: Panels | None = None
    #: Without it, convolutions and pooling have no kernels of their own, and become products and reductions.
    image_tiles: ImageTiles | None = None

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def by_sizes(self, func: PrimFunc) -> Cases:
        """The function once for each class of sizes that the rules tell apart. Each takes smaller sizes too."""
        return _size_cases(func, self.backend)

    def gemm(self, spec: Gemm) -> Cases:
        """The conditions are on `m`."""
        return self.by_sizes(gemm_function(spec))

    def rows(self, spec: Rows, length: int) -> PrimFunc:
        """Softmax or a norm, for rows of this length among others."""
        return rows_function(spec)

    @abstractmethod
    def attention(self, spec: Attention, sizes: AttentionSizes, threads: int) -> Cases:
        """The conditions are on `queries`."""
