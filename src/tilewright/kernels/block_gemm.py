"""Products with a weight in a quantised format, as plain loops. The activations go to 8 bits by groups, and each
group's products are summed in integers.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Annotated, Any

from tilewright import script as T
from tilewright.ir.stmt import PrimFunc
from tilewright.kernels.formats import FORMATS, PANEL, WORD, BlockFormat
from tilewright.kernels.formulas import ACTIVATIONS, ROUNDER
from tilewright.kernels.gemm import Gemm

_LEAST_PEAK = 1e-36


def block_types(form: BlockFormat) -> tuple[T.Buffer, T.Buffer]:
    """Of a weight's bytes, and of its float16 fields."""
    blocks = "panels", "blocks"
    return T.Buffer((*blocks, form.panel_bytes), "uint8"), T.Buffer((*blocks, len(form.halves), PANEL), "float16")


def integer_at(form: BlockFormat, weight: Any, p: Any, b: Any, j: Any, g: Any, s: Any, r: Any) -> Any:
    """In row `j` of panel `p` and block `b`: integer `r` of step `s` of group `g`."""

    def bits(word: Any, shift: Any, count: int) -> Any:
        return weight[p, b, (word * PANEL + j) * WORD + r] >> T.cast(shift, "uint8") & (1 << count) - 1

    return T.cast(form.integer(bits, g, s), "int8" if form.signed else "uint8")


def factors_at(form: BlockFormat, weight: Any, halves: Any, p: Any, b: Any, j: Any, g: Any) -> tuple[Any, Any]:
    return form.factors(
        lambda number: T.cast(halves[p, b, number, j], "float32"),
        lambda number: T.cast(weight[p, b, (len(form.words) + number) * PANEL + j], "int32"),
        g,
    )


@lru_cache(maxsize=1024)
def block_gemm_function(spec: Gemm) -> PrimFunc:
    """Here `spec.lift` is added to the weight's integers, and the sum of each group of `x` makes up for it."""
    form, types = FORMATS[spec.weight_dtype], spec.signature
    group, groups, (weight_type, halves_type) = form.group, form.size // form.group, block_types(form)

    def activation(x: Any, i: Any, at: Any) -> Any:
        value, k = (x[i, at], x.shape[1]) if spec.x_axes == "mk" else (x[at, i], x.shape[0])
        return T.if_then_else(at < k, T.cast(value, "float32"), T.float32(0))

    def row_of(experts: Any, n: Any, i: Any, j: Any, b: Any) -> tuple[Any, Any, Any]:
        """The panel, the block and the row in the panel."""
        return j // PANEL + (0 if experts is None else experts[i] * T.ceildiv(n, PANEL)), b, j % PANEL

    def integer(weight: Any, place: tuple[Any, Any, Any], g: Any, r: Any) -> Any:
        stored = integer_at(form, weight, *place, g, r // WORD, r % WORD)
        return T.cast(stored, "uint8") ^ spec.lift if spec.lift else stored

    @T.prim_func
    def block_gemm(
        x: Annotated[Any, types.x],
        weight: Annotated[Any, weight_type],
        halves: Annotated[Any, halves_type],
        experts: Annotated[Any, types.experts],
        bias: Annotated[Any, types.bias],
        residual: Annotated[Any, types.residual],
        operands: Annotated[Any, types.operands],
        out: Annotated[Any, types.out],
    ) -> None:
        (m, n), blocks = out.shape, weight.shape[1]
        T.assume(n <= weight.shape[0] * PANEL)
        T.assume(x.shape[1 if spec.x_axes == "mk" else 0] <= blocks * form.size)
        xq = T.alloc_buffer((blocks, groups, m, group), "int8")
        # A group's scale, and what its sum adds to a product: as the bits of an integer, if it is one.
        xs = T.alloc_buffer((blocks, groups, m, 2), "float32")
        for i, b, g in T.grid(m, blocks, groups):
            # Magnitudes are ordered as their bits are, and NaN is the largest.
            values, peak, total = T.alloc_buffer((group,), "float32"), T.int32(0), T.int32(0)
            for r in range(group):
                values[r] = activation(x, i, b * form.size + g * group + r)
            for r in range(group):
                peak = T.max(peak, T.reinterpret("int32", values[r]) & 0x7FFFFFFF)
            largest = max(T.reinterpret("float32", peak), _LEAST_PEAK)
            factor, step = 127.0 / largest, largest * (1 / 127)
            for r in range(group):
                rounded = T.reinterpret("int32", values[r] * factor + ROUNDER) - 0x4B400000
                xq[b, g, i, r] = T.max(T.cast(rounded, "int8"), -127)
                total += rounded
            xs[b, g, i, 0] = step
            if form.zero is None:
                xs[b, g, i, 1] = step * T.cast(total, "float32")
            else:
                xs[b, g, i, 1] = T.reinterpret("float32", total * -(form.zero + spec.lift))
        for i, j in T.grid(m, T.ceildiv(n, PANEL) * PANEL):
            sums = T.float32(0)
            for b, g in T.grid(blocks, groups):
                dot = T.int32(0) if form.zero is None else T.reinterpret("int32", xs[b, g, i, 1])
                for r in range(group):
                    dot += T.int32(integer(weight, row_of(experts, n, i, j, b), g, r)) * T.int32(xq[b, g, i, r])
                factors = factors_at(form, weight, halves, *row_of(experts, n, i, j, b), g)
                if form.zero is None:
                    sums += factors[1] * xs[b, g, i, 1]
                sums += T.cast(dot, "float32") * factors[0] * xs[b, g, i, 0]
            if j < n:
                active = ACTIVATIONS[spec.activation](sums + T.cast(bias[j], "float32") if spec.bias else sums)
                value = active + T.cast(residual[i, j], "float32") if spec.residual else active
                out[i, j] = spec.fused(value, operands, i, j)

    return block_gemm.with_attr("fma_in_reductions_only", True) if spec.epilogue else block_gemm
