"""Rebuilding expressions and statements. Whatever a rewrite leaves alone stays the same object."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Binary,
    Buffer,
    Checked,
    Expr,
    Load,
    Select,
    Unary,
    Var,
    binary,
    cast,
    select,
)
from tilewright.ir.stmt import (
    Alloc,
    Axis,
    Block,
    Body,
    For,
    If,
    Instruction,
    Let,
    Prefetch,
    Stmt,
    Store,
    leaves,
    operands,
    walk,
)


def _same(old: Sequence[object], new: Sequence[object]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


def _decided(op: str, a: Expr, b: Expr) -> Expr | None:
    """The constant that decides a condition, which the parser would not read back as it stands."""
    deciding = FALSE if op == "and" else TRUE
    return deciding if a == deciding or (b == deciding and not leaves(a)[1]) else None


def with_operands(expr: Expr, parts: Sequence[Expr]) -> Expr:
    """The same operation on other operands, folded if they are all constants."""
    if _same(operands(expr), parts):
        return expr
    match expr:
        case Binary("and" | "or" as op, dtype="bool") if (known := _decided(op, *parts)) is not None:
            return known
        case Binary(op):
            return binary(op, *parts)
        case Load(buffer):
            return Load(buffer, tuple(parts))
        case Unary(op, _, dtype):
            return cast(parts[0], dtype) if op == "cast" else Unary(op, parts[0], dtype)
        case Select():
            return select(*parts)
    assert isinstance(expr, Checked)
    return Checked(parts[0], parts[1], expr.check)


def map_expr(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node, operands first."""
    parts = operands(expr)
    return rule(with_operands(expr, [map_expr(part, rule) for part in parts]) if parts else expr)


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    if isinstance(expr, Var):
        return values.get(expr, expr)
    if not any(var in values for var in leaves(expr)[0]):
        return expr
    return with_operands(expr, [substitute(part, values) for part in operands(expr)])


def with_exprs(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """Change the expressions held by the statement itself. A store's target is changed as if it were a load."""
    old = (stmt.target, stmt.value) if isinstance(stmt, Store) else stmt.exprs
    new = [change(expr) for expr in old]
    if _same(old, new):
        return stmt
    match stmt, new:
        case Store(), [Load(buffer, indices), value]:
            return replace(stmt, buffer=buffer, indices=indices, value=value)
        case Prefetch(element), _:
            return replace(stmt, element=Load(element.buffer, tuple(new)))
        case Instruction(_, outputs, addresses), _:
            first, count = len(outputs), len(outputs) + len(addresses)
            elements = tuple(each for each in new[:count] if isinstance(each, Load))
            return replace(stmt, outputs=elements[:first], addresses=elements[first:], inputs=tuple(new[count:]))
        case Let(), _:
            return replace(stmt, value=new[0])
        case If(), _:
            return replace(stmt, condition=new[0])
        case For(), _:
            return replace(stmt, extent=new[0])
    assert isinstance(stmt, Block)
    axes = tuple(Axis(a.var, a.kind, *parts) for a, *parts in zip(stmt.axes, new[1::2], new[2::2], strict=True))
    return replace(stmt, predicate=new[0], axes=axes)


def map_body(body: Body, rule: Callable[[Stmt], Stmt | Body], enter: Callable[[Stmt], bool] = lambda _: True) -> Body:
    """Replace every statement by what `rule` gives, children first. Subtrees that `enter` refuses are kept."""
    result: list[Stmt] = []
    for stmt in body:
        if not enter(stmt):
            result.append(stmt)
            continue
        bodies = [map_body(inner, rule, enter) for inner in stmt.bodies]
        new = rule(stmt if _same(stmt.bodies, bodies) else stmt.with_bodies(*bodies))
        result.extend(new if isinstance(new, tuple) else (new,))
    return body if _same(body, result) else tuple(result)


def substitute_body(body: Body, values: Mapping[Var, Expr]) -> Body:
    return map_body(
        body,
        lambda stmt: with_exprs(stmt, lambda expr: substitute(expr, values)),
        lambda stmt: not stmt.mentioned.isdisjoint(values),
    )


def redirect(
    body: Body, old: Buffer, new: Buffer, indices: Callable[[tuple[Expr, ...]], Iterable[Expr]] = lambda same: same
) -> Body:
    """Make every access and allocation of `old` refer to `new`, at the given indices."""

    def access(node: Expr) -> Expr:
        return Load(new, tuple(indices(node.indices))) if isinstance(node, Load) and node.buffer is old else node

    def rule(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Alloc):
            return replace(stmt, buffer=new)
        # A hint follows its array into another shape, but not into a copy.
        if isinstance(stmt, Prefetch) and stmt.element.buffer is old and new.name == old.name:
            stmt = replace(stmt, element=Load(new, tuple(indices(stmt.element.indices))))
        if isinstance(stmt, Block) and old in stmt.read_order:
            stmt = replace(stmt, read_order=tuple(new if buffer is old else buffer for buffer in stmt.read_order))
        return with_exprs(stmt, lambda expr: map_expr(expr, access))

    return map_body(body, rule, lambda stmt: old in stmt.buffers or old in stmt.keys)


def clone(body: Body, rename: Callable[[str], str] = lambda name: name) -> Body:
    """A copy that defines its own variables and buffers, with blocks and buffers renamed."""
    fresh: dict[Var, Var] = {}

    def renew(var: Var) -> Var:
        return fresh.setdefault(var, Var(var.name, var.dtype))

    def rule(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For | Let):
            return replace(stmt, var=renew(stmt.var))
        if isinstance(stmt, Block):
            return replace(stmt, name=rename(stmt.name), axes=tuple(replace(a, var=renew(a.var)) for a in stmt.axes))
        return stmt

    copy = substitute_body(map_body(body, rule), fresh)
    for stmt in walk(body):
        if isinstance(stmt, Alloc):
            copy = redirect(copy, stmt.buffer, replace(stmt.buffer, name=rename(stmt.buffer.name)))
    return copy


def nest(loops: Iterable[For], body: Body) -> Body:
    """Wrap a body in copies of the loops, given outermost first."""
    for loop in reversed(list(loops)):
        body = (replace(loop, body=body),)
    return body


def unique_name(name: str, taken: Callable[[str], bool]) -> str:
    candidate, count = name, 0
    while taken(candidate):
        count += 1
        candidate = f"{name}_{count}"
    return candidate


class Namer:
    """`unique_name` for many names in turn, in linear time."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def __call__(self, name: str) -> str:
        candidate = name
        while candidate in self._taken:
            self._counts[name] = self._counts.get(name, 0) + 1
            candidate = f"{name}_{self._counts[name]}"
        self._taken.add(candidate)
        return candidate
