"""Kernels that choose parts of a packed weight as they run: the rows of an embedding, and a row's expert."""

from __future__ import annotations

from functools import cache
from typing import Annotated, Any

from tilewright import script as T
from tilewright.ir.expr import TRUE, Expr, Var
from tilewright.ir.stmt import PrimFunc
from tilewright.kernels.block_gemm import block_types, factors_at, integer_at
from tilewright.kernels.formats import FORMATS, PANEL, WORD
from tilewright.kernels.formulas import strided
from tilewright.kernels.tiles import fill

_CHAINS = 4


def _float_types(stored: str, panel: int) -> tuple[T.Buffer, T.Buffer | None]:
    return T.Buffer(("panels", "depth", panel), stored), T.Buffer(("rows",), "float32") if stored == "int8" else None


@cache
def rows_function(stored: str, panel: int) -> PrimFunc:
    """`out[i] = weight[indices[i]]`, in float32."""
    form = FORMATS.get(stored)
    weight_type, scale_type = block_types(form) if form else _float_types(stored, panel)

    def value(weight: Any, scale: Any, row: Any, at: Any) -> Any:
        if form is None:
            plain = T.cast(weight[row // panel, at, row % panel], "float32")
            return plain if scale is None else plain * scale[row]
        place = row // PANEL, at // form.size, row % PANEL, at % form.size // form.group
        factor, offset = factors_at(form, weight, scale, *place)
        scaled = T.cast(integer_at(form, weight, *place, at % form.group // WORD, at % WORD), "float32") * factor
        return scaled if offset is None else scaled + offset

    @T.prim_func
    def packed_rows(
        weight: Annotated[Any, weight_type],
        scale: Annotated[Any, scale_type],
        indices: Annotated[Any, T.Buffer(("m",), "int64")],
        out: Annotated[Any, T.Buffer(("m", "k"), "float32")],
    ) -> None:
        for i in T.parallel(out.shape[0]):
            for at in T.serial(out.shape[1], annotations={"unroll_count": 1}):
                out[i, at] = value(weight, scale, indices[i], at)

    return packed_rows


@cache
def routed_function(stored: str, panel: int, height: int) -> PrimFunc:
    """`out[i] = x[i] @ weight[experts[i]].T`, for weights in floats. Each expert's rows start a panel.

    A task has `height` rows. Those of them that share an expert find its panel in the cache.
    """
    weight_type, scale_type = _float_types(stored, panel)

    @T.prim_func
    def routed_gemm(
        x: Annotated[Any, strided("x", "mk", "float32")],
        weight: Annotated[Any, weight_type],
        scale: Annotated[Any, scale_type],
        experts: Annotated[Any, T.Buffer(("m",), "int64")],
        out: Annotated[Any, strided("out", "mn", "float32")],
    ) -> None:
        (m, n), k = out.shape, x.shape[1]
        T.assume(k <= weight.shape[1])
        panels = T.ceildiv(n, panel)
        for task in T.parallel(T.ceildiv(m, height) * panels):
            top, own = task // panels * height, task % panels
            for i in range(top, T.min(top + height, m)):
                p = experts[i] * panels + own
                sums = T.alloc_buffer((_CHAINS, panel), "float32")
                for c in T.unroll(_CHAINS):
                    fill(sums[c, :], 0)
                for r in range(T.ceildiv(k, _CHAINS)):
                    for c in T.unroll(_CHAINS):
                        at = r * _CHAINS + c
                        if at < k:
                            for j in T.vectorized(panel):
                                sums[c, j] += x[i, at] * T.cast(weight[p, at, j], "float32")
                for j in T.vectorized(panel):
                    if own * panel + j < n:
                        total = sums[0, j] + sums[1, j] + (sums[2, j] + sums[3, j])
                        out[i, own * panel + j] = total if scale is None else total * scale[p * panel + j]

    return routed_gemm


def routed_cases(stored: str, panel: int) -> tuple[tuple[Expr, PrimFunc], ...]:
    """A few rows share few experts, so each goes through its own from end to end."""
    return (Var("m") <= 16, routed_function(stored, panel, 1)), (TRUE, routed_function(stored, panel, 128))
