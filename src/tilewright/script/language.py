"""The functions behind `T.*`. Each builds an expression, or a record that the parser turns into a statement."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from tilewright.errors import ScriptError
from tilewright.ir import dtypes, expr
from tilewright.ir.expr import Expr, Var
from tilewright.ir.stmt import AxisKind, LoopKind


@dataclass(frozen=True)
class ScalarType:
    """`T.float32` is a type, `T.float32(x)` a conversion, and `T.int64()` a new symbolic size."""

    name: str

    def __call__(self, value: Any = None, *, is_size_var: bool = True) -> Any:
        if value is None:
            if not dtypes.is_integer(self.name):
                raise ScriptError(f"a symbolic size must be an integer, not {self.name}")
            return Var("", is_size=True)
        if isinstance(value, str):
            value = float(value)
        return expr.cast(value, self.name)


class Handle:
    """The type of a parameter that `T.match_buffer` describes in the body."""


@dataclass(frozen=True)
class Buffer:
    """The type of an array parameter. A size is a number, a symbolic size, or a string that names one."""

    shape: Any
    dtype: Any = "float32"
    strides: Any = None
    scope: str = "global"
    alignment: Any = ()
    align: int = 0
    offset_factor: int = 0
    elem_offset: Any = 0

    def __class_getitem__(cls, arguments: tuple[Any, ...]) -> Buffer:
        return cls(*arguments)

    def __getitem__(self, indices: Any) -> Any:
        raise ScriptError("a buffer can be indexed only inside a @T.prim_func")


@dataclass(frozen=True)
class Declaration:
    """A buffer to allocate or, with a `source`, to lay over a handle or a region of another buffer."""

    buffer: Buffer
    source: object = None


def alloc_buffer(shape: Any, dtype: Any = "float32", **options: Any) -> Any:
    return Declaration(Buffer(shape, dtype, **options))


def match_buffer(source: Any, shape: Any, dtype: Any = None, **options: Any) -> Any:
    return Declaration(Buffer(shape, dtype, **options), source)


@dataclass(frozen=True)
class Loops:
    """What a `for` runs over: (start, stop, step) for each variable."""

    ranges: tuple[tuple[Any, Any, Any], ...]
    kind: LoopKind = "serial"
    thread: str | None = None
    annotations: Mapping[str, Any] = field(default_factory=dict)


def grid(*extents: Any) -> Any:
    return Loops(tuple((0, extent, 1) for extent in extents))


def loops_of(kind: LoopKind) -> Callable[..., Any]:
    def loop(start: Any, stop: Any = None, step: Any = 1, *, annotations: Any = None) -> Any:
        return Loops(((0, start, step) if stop is None else (start, stop, step),), kind, None, annotations or {})

    return loop


def thread_binding(start: Any, stop: Any = None, thread: Any = None, *, annotations: Any = None) -> Any:
    if isinstance(stop, str):
        stop, thread = None, stop
    if not isinstance(thread, str):
        raise ScriptError('T.thread_binding needs a thread, such as thread="threadIdx.x"')
    return Loops(((0, start, 1) if stop is None else (start, stop, 1),), "thread_binding", thread, annotations or {})


@dataclass(frozen=True)
class AxisBinding:
    """A block axis. Without a domain it takes the extent of the loop that it is bound to."""

    kind: AxisKind
    domain: Any
    value: Any


def _axis(kind: AxisKind) -> Callable[..., Any]:
    return lambda dom, binding, dtype=None: AxisBinding(kind, dom, binding)


class Axes:
    """`T.axis`."""

    spatial = S = staticmethod(_axis("spatial"))
    reduce = R = staticmethod(_axis("reduce"))
    opaque = scan = staticmethod(_axis("opaque"))

    @staticmethod
    def remap(kinds: str, bindings: Sequence[Any], dtype: Any = None) -> Any:
        if len(kinds) != len(bindings) or set(kinds) - set("SR"):
            raise ScriptError(
                f"T.axis.remap needs one letter, S or R, for each of {len(bindings)} loops; got {kinds!r}"
            )
        axes = [AxisBinding("spatial" if k == "S" else "reduce", None, b) for k, b in zip(kinds, bindings, strict=True)]
        return axes[0] if len(axes) == 1 else tuple(axes)


@dataclass(frozen=True)
class Directive:
    """A call that speaks to the parser, such as `T.where(...)` or `T.block(...)`."""

    name: str
    arguments: tuple[Any, ...]


def directive(name: str) -> Callable[..., Any]:
    return lambda *arguments: Directive(name, arguments)


def block(name: str = "", no_realize: bool = False) -> Any:
    return Directive("block", (name,))


class LetType:
    """`T.let[dtype]` annotates a local binding."""

    def __getitem__(self, dtype: Any) -> ScalarType:
        return ScalarType(dtypes.named(dtype))


def cast(value: Any, dtype: Any) -> Expr:
    return expr.cast(value, dtypes.named(dtype))


def cast_to(dtype: Any, value: Any) -> Expr:
    return cast(value, dtype)


def reinterpret(dtype: Any, value: Any) -> Expr:
    """The same bits as another type of the same width. The arguments may come in either order."""
    if isinstance(dtype, Expr):
        dtype, value = value, dtype
    return expr.reinterpret(value, dtypes.named(dtype))


def if_then_else(condition: Any, true_value: Any, false_value: Any, dtype: Any = None) -> Expr:
    return expr.select(condition, true_value, false_value)


def unary(op: str) -> Callable[..., Expr]:
    return lambda x, dtype=None: expr.unary(op, x)


def chain(op: str) -> Callable[..., Expr]:
    return lambda a, b, *more, dtype=None: reduce(lambda x, y: expr.binary(op, x, y), more, expr.binary(op, a, b))


def logical(op: str) -> Callable[..., Expr]:
    return lambda *terms: reduce(lambda x, y: expr.binary(op, x, y), map(expr.truth, terms))


def logical_not(x: Any) -> Expr:
    return ~expr.truth(x)


def truncdiv(a: Any, b: Any) -> Expr:
    """Division that rounds towards zero, as C's does."""
    quotient = expr.binary("floordiv", a, b)
    return quotient + (expr.binary("ne", expr.binary("floormod", a, b), 0) & (quotient < 0))


def truncmod(a: Any, b: Any) -> Expr:
    return expr.select(expr.equal(b, 0), 0, expr.binary("sub", a, truncdiv(a, b) * b))


def isnan(x: Any) -> Expr:
    return expr.binary("ne", x, x)


def max_value(dtype: Any) -> Expr:
    name = dtypes.named(dtype)
    return expr.const(dtypes.LIMITS[name][1] if name in dtypes.LIMITS else float(dtypes.float_limits(name).max), name)


def min_value(dtype: Any) -> Expr:
    name = dtypes.named(dtype)
    return expr.const(dtypes.LIMITS[name][0], name) if name in dtypes.LIMITS else -max_value(name)


def infinity(dtype: Any) -> Expr:
    return cast(math.inf, dtype)


def unchanged(value: Any, dtype: Any = None) -> Any:
    return value
