"""Refuses, before any code is generated, what would take too long to compile or too much memory to run."""

from __future__ import annotations

import math

from tilewright.errors import CompileError
from tilewright.ir import dtypes
from tilewright.ir.expr import static
from tilewright.ir.stmt import MAX_UNROLLED, Alloc, PrimFunc, unrolled_size, walk

MAX_BUFFER_BYTES = 64 << 30


def check_limits(func: PrimFunc) -> None:
    for stmt in func.body:
        if (copies := unrolled_size(stmt)) > MAX_UNROLLED:
            raise CompileError(
                f"unrolling makes {copies:,} copies of a statement; the limit is {MAX_UNROLLED:,}", stmt.span
            )
    for stmt in walk(func.body):
        if isinstance(stmt, Alloc):
            size = (
                math.prod(1 if (n := static(each)) is None else n for each in stmt.buffer.shape)
                * dtypes.BYTES[stmt.buffer.dtype]
            )
            if size > MAX_BUFFER_BYTES:
                raise CompileError(
                    f"the local buffer `{stmt.buffer.name}` needs {size / 2**30:,.0f} GiB of scratch memory; "
                    f"the limit is {MAX_BUFFER_BYTES >> 30} GiB",
                    stmt.span,
                )
