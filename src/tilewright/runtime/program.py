"""A model: kernels in order, over arguments, constants, state and one arena. It holds no address of a process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from tilewright.hardware import Target
from tilewright.ir import dtypes
from tilewright.ir.expr import Expr, Var
from tilewright.ir.sizes import Shape, Size, dense_strides, normal

if TYPE_CHECKING:
    from tilewright.runtime.gpu.device import Device


class Build(NamedTuple):
    """What a program is compiled for. It lays out its weights as it would for each of the `siblings`."""

    target: Target
    threads: int
    siblings: tuple[Target, ...] = ()


class _Entry(Protocol):
    @property
    def packed(self) -> int: ...


class Code(Protocol):
    """A `Kernel`, or its machine code alone."""

    def native(self) -> _Entry: ...


@dataclass(frozen=True, eq=False)
class Storage:
    """Memory for `count` elements."""

    dtype: str
    count: Size

    @property
    def bytes(self) -> Size:
        return normal(self.count * dtypes.BYTES[self.dtype])


class Tensor(NamedTuple):
    """An array in a storage. The offset and the strides count elements."""

    storage: Storage
    offset: Size
    shape: Shape
    strides: Shape

    @staticmethod
    def dense(storage: Storage, shape: Shape, order: tuple[int, ...] | None = None) -> Tensor:
        return Tensor(storage, 0, shape, dense_strides(shape, order))

    def permuted(self, order: Sequence[int]) -> Tensor:
        shape, strides = (tuple(each[axis] for axis in order) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)


Argument: TypeAlias = Tensor | Size | float


@dataclass(frozen=True)
class KernelCall:
    """The first kernel whose condition holds is called. `kind` and `origins` describe it in reports."""

    cases: tuple[tuple[Expr, Code], ...]
    arguments: tuple[Argument, ...]
    kind: str
    origins: tuple[str, ...]

    @property
    def storages(self) -> list[Storage]:
        return [argument.storage for argument in self.arguments if isinstance(argument, Tensor)]


@dataclass(frozen=True, eq=False)
class Program:
    """Every size is an expression of `symbols`. A storage that is named nowhere else is a temporary, in the arena."""

    symbols: tuple[Var, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    calls: tuple[KernelCall, ...]
    constants: Mapping[Storage, NDArray[Any]] = field(default_factory=dict)
    state: tuple[Storage, ...] = ()


class Framework(NamedTuple):
    """What a framework lends to each call: its number of threads, or its device with the current stream."""

    threads: Callable[[], int]
    device: Callable[[], Device]


class Hosted(Protocol):
    """A loaded program, whose inputs and outputs are a framework's arrays."""

    def __call__(self, symbols: tuple[int, ...], addresses: Sequence[int], times: NDArray[Any] | None) -> bool:
        """Whether it took the arguments, and every index was in range.

        Where the host can tell, `times` gets the clock in nanoseconds before each call and after the last.
        """
