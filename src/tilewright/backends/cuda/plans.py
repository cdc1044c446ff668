"""The host's part of a GPU kernel, as JSON for the cache and for exports. `runtime/gpu/host.py` runs it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright.analysis.strides import strides_of
from tilewright.backends.cuda.emitter import Entry
from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer, Expr, Var, maximum
from tilewright.ir.stmt import Body, For, If, Let, PrimFunc
from tilewright.runtime.gpu.host import constants_of
from tilewright.runtime.size_format import describe_size


def describe(lowered: PrimFunc, entries: Mapping[Var, Entry]) -> list[Any]:
    symbols, scratch = constants_of(lowered), dict[Buffer, int]()

    def expr(node: Expr) -> Any:
        return describe_size(node, symbols)

    def bound(var: Var) -> int:
        symbols.append(var)
        return symbols.index(var)

    def argument(buffer: Buffer) -> Any:
        if buffer in lowered.buffers:
            return lowered.buffers.index(buffer)
        extents = [expr(maximum(size, 0)) for size in (strides_of(buffer)[0], *buffer.shape)]
        return [scratch.setdefault(buffer, len(scratch)), buffer.name, dtypes.BYTES[buffer.dtype], *extents]

    def sizes(buffer: Buffer) -> list[Any]:
        return [list(map(expr, buffer.shape)), list(map(expr, strides_of(buffer)[1:]))]

    def launch(entry: Entry) -> dict[str, Any]:
        described = {"grid": list(map(expr, entry.grid)), "scalars": list(map(expr, entry.scalars))}
        described["maps"] = [
            [argument(each.tensor), each.tensor.dtype, *sizes(each.tensor), each.box, each.swizzle]
            for each in entry.maps
        ]
        return {**vars(entry), **described, "buffers": list(map(argument, entry.buffers))}

    def steps(body: Body) -> list[Any]:
        result: list[Any] = []
        for stmt in body:
            match stmt:
                case For(var) if var in entries:
                    result.append(["launch", launch(entries[var])])
                case For(var, extent, inner):
                    result.append(["for", bound(var), expr(extent), steps(inner)])
                case Let(var, value):
                    result.append(["let", bound(var), expr(value)])
                case If(condition, then, otherwise):
                    result.append(["if", expr(condition), steps(then), steps(otherwise)])
        return result

    return steps(lowered.body)
