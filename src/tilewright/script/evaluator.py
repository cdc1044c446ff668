"""Evaluates the expressions of a kernel's source to IR, or to Python values where they are constant.

Nothing is passed to `eval`. Text reaches only the names in `T.__all__` and a few built-ins; a decorated function may
also use the objects that it captures, so that a Python helper can build an expression.
"""

from __future__ import annotations

import ast
import operator
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from types import ModuleType
from typing import Any

import numpy as np

from tilewright.errors import ScriptError, TilewrightError
from tilewright.ir import expr
from tilewright.ir.expr import Buffer, Expr, Load, Var
from tilewright.ir.rewrite import substitute
from tilewright.ir.stmt import subexpressions
from tilewright.script import language

_MAX_CONSTANT_BITS = 4096
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.LShift: operator.lshift,
    ast.RShift: operator.rshift, ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
}  # fmt: skip
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_PREFIXES: dict[type, Callable[[Any], Any]] = {
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.UAdd: lambda value: value,
}


def _either(constant: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: (symbolic if any(isinstance(v, Expr) for v in values) else constant)(*values)


BUILTINS: dict[str, Any] = {
    "range": language.loops_of("serial"),
    "min": _either(min, language.chain("min")),
    "max": _either(max, language.chain("max")),
    "abs": abs,
    "float": _either(float, lambda value: expr.cast(value, expr.common_type(value, 0.0))),
    "int": _either(int, language.ScalarType("int64")),
    "len": lambda value: value.shape[0] if isinstance(value, Buffer | View) else len(value),
}


@dataclass(frozen=True)
class Region:
    """A subscript with slices in it: `stops` is None on each axis that is a single index."""

    buffer: Buffer
    starts: tuple[Expr, ...]
    stops: tuple[Expr | None, ...]


@dataclass(frozen=True)
class View:
    """A buffer laid over a region of another: its own axes add to `starts` at the positions in `axes`."""

    buffer: Buffer
    starts: tuple[Expr, ...]
    axes: tuple[int, ...]
    shape: tuple[Expr, ...]

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    def __getitem__(self, indices: tuple[Any, ...]) -> Load:
        if len(indices) != len(self.axes):
            raise ScriptError(f"this view has {len(self.axes)} dimensions, but got {len(indices)} indices")
        offsets = dict(zip(self.axes, indices, strict=True))
        return self.buffer[tuple(s + offsets[axis] if axis in offsets else s for axis, s in enumerate(self.starts))]


@dataclass(frozen=True)
class Cell:
    """A local name that a nested statement assigns again, kept in a buffer with no dimensions.

    `definition` is set while only a Python number has given it a type, which a later assignment may then widen.
    """

    buffer: Buffer
    definition: ast.AST | None


def arithmetic(op: ast.operator, a: Any, b: Any) -> Any:
    if type(op) not in _ARITHMETIC:
        raise ScriptError("this operator is not in the kernel language")
    if isinstance(op, ast.Add) and isinstance(a, tuple | str) and type(a) is type(b) and len(a) + len(b) < 1024:
        return operator.add(a, b)
    for operand in (a, b):
        if not isinstance(operand, Expr | int | float):
            raise ScriptError(f"expected a number or an expression, got {describe(operand)}")
    if isinstance(a, int) and isinstance(b, int):
        growth = a.bit_length() * b if isinstance(op, ast.Pow) else b if isinstance(op, ast.LShift) else b.bit_length()
        if a.bit_length() + growth > _MAX_CONSTANT_BITS:
            raise ScriptError("this constant is too large")
    return _ARITHMETIC[type(op)](a, b)


def describe(value: object) -> str:
    if isinstance(value, Buffer):
        return f"the whole buffer `{value.name}`; index it to get an element"
    return "a slice; write a loop over its elements" if isinstance(value, Region) else type(value).__name__


class Evaluator:
    def __init__(self, captured: Mapping[str, Any], *, trusted: bool) -> None:
        self.captured = captured
        self.trusted = trusted
        self.names: ChainMap[str, Any] = ChainMap()
        self._sizes: dict[object, Var] = {}

    def size(self, key: object, name: str) -> Var:
        """This function's own variable for a symbolic size, named as it was first written."""
        if key not in self._sizes:
            self._sizes[key] = self._sizes.get(name) or Var(name, is_size=True)
            self._sizes.setdefault(name, self._sizes[key])
        return self._sizes[key]

    def lookup(self, name: str) -> Any:
        if name in self.names:
            value = self.names[name]
            return value.buffer[()] if isinstance(value, Cell) else value
        if name in self.captured:
            return self._imported(self.captured[name], name)
        if name in self._sizes:
            return self._sizes[name]
        if name in BUILTINS:
            return BUILTINS[name]
        raise ScriptError(f"`{name}` is not defined here", hint="A name lasts until the end of the body that binds it.")

    def _imported(self, value: Any, name: str) -> Any:
        """A value from Python, with the symbolic sizes in it replaced by this function's own."""
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, list | tuple) and any(isinstance(item, Expr) for item in value):
            return tuple(self._imported(item, f"{name}{position}") for position, item in enumerate(value))
        if isinstance(value, language.Buffer):
            return language.Buffer(**{key: self._imported(item, "n") for key, item in vars(value).items()})
        if isinstance(value, Expr):
            foreign = [node for node in subexpressions(value) if isinstance(node, Var) and not node.name]
            for var in foreign:
                if var not in self._sizes:
                    self._sizes[var] = Var(name, is_size=True)
            return substitute(value, {var: self._sizes[var] for var in foreign})
        return value

    def __call__(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.lookup(name)
            case ast.Tuple(items) | ast.List(items):
                return self._items(items)
            case ast.Dict(keys, values) if None not in keys:
                return {self(key): self(value) for key, value in zip(keys, values, strict=True) if key}
            case ast.BinOp(left, op, right):
                return arithmetic(op, self(left), self(right))
            case ast.UnaryOp(ast.Not(), operand):
                return _either(operator.not_, language.logical_not)(self(operand))
            case ast.UnaryOp(op, operand):
                return _PREFIXES[type(op)](self(operand))
            case ast.BoolOp(op, values):
                return self._logical(isinstance(op, ast.And), values)
            case ast.Compare(left, ops, rights):
                return self._compare([self(side) for side in (left, *rights)], ops)
            case ast.IfExp(test, body, otherwise):
                if isinstance(condition := self(test), Expr):
                    return expr.select(condition, self(body), self(otherwise))
                return self(body if self.constant_truth(condition) else otherwise)
            case ast.Attribute(value, name):
                return self._attribute(self(value), name)
            case ast.Subscript(value, indices):
                return self._subscript(self(value), self(indices))
            case ast.Slice(lower, upper, None):
                return slice(lower and self(lower), upper and self(upper))
            case ast.Call():
                return self._call(node)
        raise ScriptError(f"this kind of expression ({type(node).__name__}) is not in the kernel language")

    @staticmethod
    def constant_truth(value: object) -> bool:
        if isinstance(value, Buffer | Region | View):
            raise ScriptError(f"expected a condition, got {describe(value)}")
        return bool(value)

    def _items(self, nodes: list[ast.expr]) -> tuple[Any, ...]:
        items: list[Any] = []
        for node in nodes:
            items.extend(tuple.__iter__(self(node.value)) if isinstance(node, ast.Starred) else [self(node)])
            if len(items) > 1024:
                raise ScriptError("a sequence holds at most 1,024 items")
        return tuple(items)

    def _logical(self, is_and: bool, nodes: list[ast.expr]) -> Any:
        terms = []
        for node in nodes:
            if isinstance(value := self(node), Expr):
                if value.dtype != "bool":
                    raise ScriptError(
                        f"`and` and `or` take conditions, but `{value}` is {value.dtype}", hint="Compare it with 0."
                    )
                terms.append(value)
            elif self.constant_truth(value) != is_and:
                return not is_and
        return language.logical("and" if is_and else "or")(*terms) if terms else is_and

    def _compare(self, sides: list[Any], ops: list[ast.cmpop]) -> Any:
        results: list[Any] = []
        for a, op, b in zip(sides, ops, sides[1:], strict=False):
            symbolic = isinstance(a, Expr) or isinstance(b, Expr)
            if isinstance(op, ast.Is | ast.IsNot):
                results.append((a is b) == isinstance(op, ast.Is))
            elif isinstance(op, ast.In | ast.NotIn) and not symbolic:
                results.append((a in b) == isinstance(op, ast.In))
            elif (name := _COMPARISONS.get(type(op))) is None:
                raise ScriptError("`in` works on constants only")
            else:
                results.append(expr.binary(name, a, b) if symbolic else getattr(operator, name)(a, b))
        return reduce(operator.and_, results)

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Buffer | View) and name == "shape":
            return tuple(size.value if isinstance(size, expr.Const) else size for size in owner.shape)
        if isinstance(owner, Buffer | View | Expr):
            allowed = name in ("dtype", "astype")
        elif isinstance(owner, ModuleType) and owner.__name__ == "tilewright.script":
            allowed = name in owner.__all__ and name not in ("parse", "prim_func", "ir_module")
            if not allowed:
                raise ScriptError(f"`T.{name}` is not in the kernel language")
        else:
            allowed = self.trusted or (isinstance(owner, language.Axes) and not name.startswith("_"))
        if not allowed or not hasattr(owner, name):
            raise ScriptError(f"{type(owner).__name__} has no attribute `{name}` in the kernel language")
        return self._imported(getattr(owner, name), name)

    def _subscript(self, owner: Any, key: Any) -> Any:
        indices = key if isinstance(key, tuple) else (key,)
        if isinstance(owner, Buffer | View) and any(isinstance(item, slice) for item in indices):
            pairs = list(zip(indices, owner.shape, strict=True))
            starts = [(0 if i.start is None else i.start) if isinstance(i, slice) else i for i, _ in pairs]
            stops = [expr.index(n if i.stop is None else i.stop) if isinstance(i, slice) else None for i, n in pairs]
            first = owner[tuple(starts)]
            if isinstance(owner, View):
                own = dict(zip(owner.axes, stops, strict=True))
                stops = [
                    None if (stop := own.get(axis)) is None else start + stop for axis, start in enumerate(owner.starts)
                ]
            return Region(first.buffer, first.indices, tuple(stops))
        if isinstance(owner, Buffer | View):
            return owner[indices]
        if isinstance(owner, Expr) or (any(isinstance(item, Expr) for item in indices) and not callable(owner)):
            raise ScriptError("only a buffer can be indexed here", hint="Pass arrays to the kernel as parameters.")
        return self._imported(owner[key], "n")

    def _call(self, node: ast.Call) -> Any:
        function, arguments = self(node.func), self._items(node.args)
        if any(keyword.arg is None for keyword in node.keywords):
            raise ScriptError("`**` arguments are not in the kernel language")
        keywords = {str(keyword.arg): self(keyword.value) for keyword in node.keywords}
        try:
            result = function(*arguments, **keywords)
        except TilewrightError:
            raise
        except Exception as error:
            reason = str(error).rpartition("<lambda>() ")[2]
            raise ScriptError(f"cannot call `{ast.unparse(node.func)}` here: {reason}") from error
        return result.item() if isinstance(result, np.generic) else result
