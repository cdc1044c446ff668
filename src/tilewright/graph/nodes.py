"""The operations of a graph. They are immutable and have no side effects, and say nothing of where results are kept."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, dataclass_transform

from numpy.typing import NDArray

from tilewright.ir import dtypes, scalars
from tilewright.ir.expr import Const, Var, const
from tilewright.ir.sizes import Shape, Size, broadcast_shape, normal
from tilewright.ir.stmt import variables

_ORIGIN = ContextVar("origin", default="")


@contextmanager
def originating(name: str) -> Iterator[None]:
    """The nodes that are made within it have this name in reports."""
    token = _ORIGIN.set(name)
    try:
        yield
    finally:
        _ORIGIN.reset(token)


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def _node(cls: Any) -> Any:
    return dataclass(frozen=True, eq=False, repr=False)(cls)


def _operators(op: str) -> tuple[Callable[[Node, Node | float], Node], Callable[[Node, Node | float], Node]]:
    return (lambda a, b: apply(op, a, b)), (lambda a, b: apply(op, b, a))


@_node
class Node:
    """An array. If it is stored, its axes lie in `order`, from the outermost in."""

    shape: Shape
    dtype: str
    operands: tuple[Node, ...]
    order: tuple[int, ...] | None = field(default=None, kw_only=True)
    origin: str = field(default_factory=_ORIGIN.get, kw_only=True)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")


@_node
class Input(Node):
    """An argument. A weight seldom changes, so it is worth packing."""

    strides: Shape
    is_weight: bool = False


@_node
class Weight(Node):
    """An array that the program holds."""

    data: NDArray[Any]


@_node
class State(Node):
    """An array of a fixed shape that lasts from one call to the next. It starts as zeros."""


@_node
class Constant(Node):
    value: Const


@_node
class Iota(Node):
    """The integers from `start` along one axis, or `start` alone with no axis."""

    start: Size
    step: Size = 1


@_node
class Map(Node):
    """An operation of the IR, "cast" or "select", on operands of the result's shape."""

    op: str


@_node
class Reduce(Node):
    """The reduced axes stay, with size 1."""

    op: str
    axes: tuple[int, ...]


@_node
class Concat(Node):
    axis: int


@_node
class Pad(Node):
    """The first operand, `before` elements along one axis. The second, which has no axes, fills the rest."""

    axis: int
    before: Size


@_node
class Gather(Node):
    """The first operand, which has the result's axes and then one more for each other operand to index."""


@_node
class Scatter(Node):
    """The first operand, with the third's slices along one axis put at the second's indices.

    Each is combined by `op` with what is there. Without one, the last wins.
    """

    axis: int
    op: str | None = None


@_node
class Scan(Node):
    """The running reduction along the middle one of three axes."""

    op: str


@_node
class Ranking(Node):
    """The positions of the best elements in each row of a matrix, best first. NaN is largest; ties keep their order."""

    largest: bool


@_node
class Dense(Node):
    """Its operand, stored in row-major order, so that what reads it neither strides nor computes it again."""


class Sliding(NamedTuple):
    """How a window moves along one spatial axis, and the padding at each end."""

    stride: Size = 1
    before: Size = 0
    after: Size = 0
    dilation: Size = 1

    def positions(self, extent: Size, window: Size) -> Size:
        return normal((extent + self.before + self.after - (window - 1) * self.dilation - 1) // self.stride + 1)


@_node
class Convolution(Node):
    """[batch, channels, *space] with a weight of [out, channels / groups, *window], and perhaps a bias.

    `kernel` is "depthwise", "grouped" or a size of Winograd's, once a pass has chosen one. For "grouped", the weight's
    first axis is split in two: vectors, and their lanes.
    """

    moves: tuple[Sliding, ...]
    groups: int
    kernel: str | None = None


@_node
class Pool(Node):
    """The "add" or the "max" of each window of [batch, channels, *space], without what lies outside."""

    op: str
    window: Shape
    moves: tuple[Sliding, ...]


@_node
class Dequantize(Node):
    """Integers, less the third operand if there is one, times the second. Those have an entry for each `block`."""

    block: int


@_node
class Packed(Node):
    """Its operand, a [..., n] view of a weight, as a [k, n] matrix stored as `stored` in a product's panels.

    Those of a narrow matrix are narrow too, if they are `fitted`.
    """

    stored: str
    fitted: bool = False


@_node
class Matmul(Node):
    """[m, k] × [k, n], or the same with a batch axis in front. The result has the type in which sums are kept."""


@_node
class WindowMatmul(Node):
    """[batch, rows, columns, runs, length] × a `Packed` [runs * length, n]. The first may be windows that overlap."""


@_node
class RoutedMatmul(Node):
    """[m, k] × a `Packed` [k, experts * n]. Each row takes the n columns of the expert that the third operand names.

    All are float32, and n is a multiple of 64, so that each expert starts a panel.
    """


@_node
class PackedRows(Node):
    """[m, k] in float32: the columns of a `Packed` [k, n] at m indices. So an embedding shares a product's panels."""


@_node
class Attention(Node):
    """`tw.ops.attention` on q, k, v and perhaps a mask of the scores' shape.

    Its kernel is compiled for the size of a key and of a value, and for the query heads that share a key head.
    With `spans`, the mask is [queries, 2]: the first key that each query sees, and the one after its last.
    """

    dim: int
    value_dim: int
    group: int
    causal: bool
    scale: float | None
    spans: bool = False


@_node
class View(Node):
    """The operand's elements in other places. By itself it moves none."""


@_node
class Reshape(View):
    pass


@_node
class Expand(View):
    """Repeats axes of size 1."""


@_node
class Permute(View):
    axes: tuple[int, ...]


@_node
class Slice(View):
    axis: int
    start: Size
    step: Size = 1


@_node
class Window(View):
    """Windows that start every `step` elements along an axis. A new last axis runs within one, by `dilation`."""

    axis: int
    step: Size
    dilation: Size


def in_order(roots: Iterable[Node], done: Container[Node] = ()) -> list[Node]:
    """The nodes that the roots depend on, each after its operands. The search stops at those that are `done`."""
    found: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            found[node] = None
        elif node not in found and node not in done:
            stack += [(node, True), *((operand, False) for operand in reversed(node.operands))]
    return list(found)


@dataclass(frozen=True)
class Graph:
    """`updates` overwrites states and inputs. Every node sees the values from before the call."""

    inputs: tuple[Input, ...]
    outputs: tuple[Node, ...]
    updates: tuple[tuple[State | Input, Node], ...] = ()

    @property
    def nodes(self) -> list[Node]:
        return in_order([*self.inputs, *self.outputs, *(node for pair in self.updates for node in pair)])

    @property
    def symbols(self) -> tuple[Var, ...]:
        """The variables in the inputs' shapes."""
        sizes = [size for node in self.inputs for size in node.shape if not isinstance(size, int)]
        return tuple(sorted(variables(*sizes), key=lambda var: var.serial))


def reshape(x: Node, shape: Iterable[Size]) -> Node:
    if (new := tuple(shape)) != x.shape and isinstance(x, Reshape):
        (x,) = x.operands
    return x if new == x.shape else Reshape(new, x.dtype, (x,))


def expand(x: Node, shape: Shape) -> Node:
    """Broadcast as NumPy does."""
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if shape == x.shape else Expand(shape, x.dtype, (x,))


def cast(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else Map(x.shape, dtype, (x,), "cast")


def scalar(value: float | Size, dtype: str) -> Node:
    """A number, or a symbolic size, with no axes."""
    if isinstance(value, int | float):
        return Constant((), dtype, (), const(value, dtype))
    return cast(Iota((), dtypes.INDEX, (), normal(value)), dtype)


def apply(op: str, *operands: Node | float) -> Node:
    """An elementwise operation. Its arrays have one type, but for the condition of a "select". Numbers take it."""
    dtype = next(each.dtype for each in reversed(operands) if isinstance(each, Node))
    arrays = [each if isinstance(each, Node) else scalar(each, dtype) for each in operands]
    shape = broadcast_shape(*(each.shape for each in arrays))
    result = dtypes.BOOL if op in scalars.COMPARISONS else dtype
    return Map(shape, result, tuple(expand(each, shape) for each in arrays), op)
