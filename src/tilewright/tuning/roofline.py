"""A kernel's speed as a share of the ceiling that binds it: arithmetic, or memory bandwidth."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ir import dtypes
from tilewright.ir.expr import Binary, Expr, Load, Unary, Var
from tilewright.ir.interpreter import evaluate
from tilewright.ir.stmt import Block, For, PrimFunc, Stmt, operands, variables
from tilewright.runtime.arguments import checked
from tilewright.tuning.ceilings import bandwidth_ceiling, fma_ceiling


@dataclass(frozen=True)
class Rate:
    operations: int
    bytes: int
    unit: str
    achieved: float
    ceiling: float
    share: float


def _arithmetic(expr: Expr) -> int:
    """Operations on data. Conversions and address arithmetic do not count."""
    own = isinstance(expr, Binary | Unary) and expr.op not in ("cast", "reinterpret") and expr.dtype != dtypes.INDEX
    return 0 if isinstance(expr, Load) else own + sum(map(_arithmetic, operands(expr)))


def count_operations(stmt: Stmt, known: Mapping[Var, Any]) -> int:
    """A loop whose extent depends on an outer index counts at that index's middle; one that depends on data, once."""
    if isinstance(stmt, For):
        extent = max(evaluate(stmt.extent, known), 0) if variables(stmt.extent) <= known.keys() else 1
        return int(extent) * sum(count_operations(child, {**known, stmt.var: extent // 2}) for child in stmt.body)
    if isinstance(stmt, Block):
        return sum(count_operations(child, known) for child in stmt.body)
    return max(
        (sum(count_operations(child, known) for child in body) for body in stmt.bodies),
        default=sum(map(_arithmetic, stmt.exprs)),
    )


def roofline(func: PrimFunc, arguments: Sequence[Any], seconds: float) -> Rate:
    values, known = checked(func, arguments)
    operations = sum(count_operations(stmt, known) for stmt in func.body)
    size = sum(values[buffer].nbytes for buffer in func.buffers)
    types = {buffer.dtype for stmt in func.body for buffer in stmt.stored}
    unit = "GFLOP/s" if any(map(dtypes.is_float, types)) else "GOP/s"
    bounds = [
        (unit, operations, fma_ceiling("float64" if "float64" in types else "float32")),
        ("GB/s", size, bandwidth_ceiling(max(size, 1))),
    ]
    unit, amount, ceiling = max(bounds, key=lambda bound: bound[1] / bound[2])
    return Rate(operations, size, unit, amount / seconds / 1e9, ceiling / 1e9, amount / seconds / ceiling)
