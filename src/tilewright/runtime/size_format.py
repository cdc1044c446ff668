"""Sizes and conditions on them, as JSON.

A size is a number, or a list of an operation, a type and the operands. A symbol is ["symbol", its position].
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.ir.expr import Binary, Const, Select, Unary, Var
from tilewright.ir.sizes import Size
from tilewright.ir.stmt import operands


def describe_size(size: Size, symbols: Sequence[Var]) -> Any:
    if isinstance(size, int | float):
        return size
    if isinstance(size, Var):
        return ["symbol", symbols.index(size)]
    if isinstance(size, Const):
        return ["constant", size.dtype, size.value]
    return [getattr(size, "op", "select"), size.dtype, *(describe_size(part, symbols) for part in operands(size))]


def read_size(size: Any, symbols: Sequence[Var] | Mapping[int, Const]) -> Size:
    match size:
        case ["symbol", position]:
            return symbols[position]
        case ["constant", dtype, value]:
            return Const(value, dtype)
        case ["select", dtype, condition, a, b]:
            return Select(read_size(condition, symbols), read_size(a, symbols), read_size(b, symbols), dtype)
        case [op, dtype, a, b]:
            return Binary(op, read_size(a, symbols), read_size(b, symbols), dtype)
        case [op, dtype, a]:
            return Unary(op, read_size(a, symbols), dtype)
    return size
