"""The least and greatest values that a function's local buffers of bytes ever hold."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.ir.expr import Buffer, Expr, Load, Var
from tilewright.ir.intervals import Interval, interval
from tilewright.ir.rewrite import map_expr
from tilewright.ir.stmt import Alloc, Body, Let, Store, walk

_BYTES = ("int8", "uint8")


def bounds_of(value: Expr, buffers: Mapping[Buffer, Interval]) -> Interval:
    ranges: dict[Var, Interval] = {}

    def named(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer not in buffers:
            return node
        ranges[var := Var("element", node.dtype)] = buffers[node.buffer]
        return var

    return interval(map_expr(value, named), ranges)


def byte_contents(body: Body) -> dict[Buffer, Interval]:
    """For each local buffer of bytes, bounds on all that is ever stored in it."""
    statements, names, found = list(walk(body)), dict[Var, Interval](), dict[Buffer, Interval]()
    local = {stmt.buffer for stmt in statements if isinstance(stmt, Alloc) and stmt.buffer.dtype in _BYTES}
    for stmt in statements if local else ():
        if isinstance(stmt, Let) and stmt.var.dtype in _BYTES:
            names[stmt.var] = _union(names.get(stmt.var), interval(stmt.value, names))
        elif isinstance(stmt, Store) and stmt.buffer in local:
            found[stmt.buffer] = _union(found.get(stmt.buffer), interval(stmt.value, names))
    return found


def _union(a: Interval | None, b: Interval) -> Interval:
    return (min(a[0], b[0]), max(a[1], b[1])) if a else b
