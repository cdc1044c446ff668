"""Dot products: each 32-bit lane of an accumulator gains the sum of a few narrow products.

Integers are exact: `pmaddubsw` is used only where the operands' ranges keep its 16-bit sums from saturating. The
bfloat16 instructions take subnormal numbers as zero, and Arm's round each sum to odd.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright import script
from tilewright.hardware import CpuTarget
from tilewright.intrinsics.bytes import DEPTH, byte_dot_for
from tilewright.intrinsics.registry import TensorIntrin
from tilewright.ir import dtypes
from tilewright.ir.expr import ZERO, Binary, Expr, Load, Unary, Var, static
from tilewright.ir.linear import simplify
from tilewright.ir.reduction import as_update
from tilewright.ir.stmt import Attribute, Body, For, PrimFunc, Store, variables

Loops = tuple[tuple[Var, int], ...]
_DESCRIPTION = """
def dot(A: T.Buffer((depth,), first or dtype), B: T.Buffer((lanes, depth), dtype), C: T.Buffer((lanes,), total)):
    for j, k in T.grid(lanes, depth):
        C[j] += T.cast(A[k], total) * T.cast(B[j, k], total)
"""
_MATRIX_DESCRIPTION = """
def mmla(A: T.Buffer((rows, depth), dtype), B: T.Buffer((lanes, depth), dtype), C: T.Buffer((rows, lanes), total)):
    for i, j, k in T.grid(rows, lanes, depth):
        C[i, j] += T.cast(A[i, k], total) * T.cast(B[j, k], total)
"""


@dataclass(frozen=True)
class DotProduct:
    """`C[j] += A[k] * B[j, k]` for `lanes` values of j and `depth` of k, on a CPU with `feature`.

    With several `rows`, it is `C[i, j] += A[i, k] * B[j, k]`, and the whole of C is one register.
    """

    lanes: int
    depth: int
    dtype: str
    feature: str
    instruction: str
    rows: int = 1
    total: str = "int32"
    #: The type of A, if it is not that of B.
    first: str | None = None
    #: With it, the instruction sums pairs in 16 bits, and this one sums those in 32.
    widen: str | None = None

    @property
    def name(self) -> str:
        kind = f"mmla_{self.rows}x" if self.rows > 1 else "dot_"
        return f"{kind}{self.lanes}x{self.depth}_{f'{self.first}_' * bool(self.first)}{self.dtype}"

    def operand_type(self, *, of_rows: bool) -> str:
        return self.first if self.first and of_rows else self.dtype

    def describe(self) -> PrimFunc:
        """What the instruction computes, as plain loops."""
        func: PrimFunc = script.parse(_MATRIX_DESCRIPTION if self.rows > 1 else _DESCRIPTION, vars(self))
        return func


# Widest first. With VNNI, LLVM merges `pmaddwd` and the addition into `vpdpwssd`.
_DOT_PRODUCTS = (
    DotProduct(16, 2, "int16", "avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
    DotProduct(8, 2, "int16", "avx2", "llvm.x86.avx2.pmadd.wd"),
    DotProduct(4, 2, "int16", "sse2", "llvm.x86.sse2.pmadd.wd"),
    DotProduct(4, 4, "int8", "dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8"),
)
_MATRIX_PRODUCTS = (
    DotProduct(2, 8, "int8", "i8mm", "llvm.aarch64.neon.smmla.v4i32.v16i8", rows=2),
    DotProduct(2, 4, "bfloat16", "bf16", "llvm.aarch64.neon.bfmmla", rows=2, total="float32"),
)
_BFDOT = DotProduct(4, 2, "bfloat16", "bf16", "llvm.aarch64.neon.bfdot.v4f32.v8bf16", total="float32")
_DPBF16 = DotProduct(16, 2, "bfloat16", "avx512bf16", "llvm.x86.avx512bf16.dpbf16ps.512", total="float32")
_MIXED_NAMES = (DotProduct(lanes, DEPTH, "int8", "", "", first="uint8") for lanes in (4, 8, 16))
_BY_NAME = {each.name: each for each in (*_DOT_PRODUCTS, *_MATRIX_PRODUCTS, _BFDOT, _DPBF16, *_MIXED_NAMES)}
for _each in _BY_NAME.values():
    TensorIntrin.describe_instruction(_each.name, _each.describe)


def dot_product_for(cpu: CpuTarget) -> DotProduct | None:
    """The best dot-product instruction that a CPU has, if any."""
    return next((each for each in _DOT_PRODUCTS if each.feature in cpu.features), None)


def mixed_product_for(
    cpu: CpuTarget, signed: Load, pair_sums: Mapping[str, Attribute], lanes: int | None = None
) -> DotProduct | None:
    """The CPU's instruction for unsigned bytes times these signed ones, if it has one that is exact for them."""
    if not (dot := byte_dot_for(cpu, lanes)) or not dot.unsigned or lanes not in (None, dot.lanes):
        return None
    if dot.widen and pair_sums.get(signed.buffer.name) not in range(dtypes.PAIR_REACH + 1):
        return None
    return DotProduct(dot.lanes, DEPTH, "int8", dot.feature, dot.instruction, first="uint8", widen=dot.widen)


def matrix_product_for(cpu: CpuTarget, dtype: str) -> DotProduct | None:
    """The CPU's instruction that takes several rows of this type at once, if any."""
    return next((each for each in _MATRIX_PRODUCTS if each.feature in cpu.features and each.dtype == dtype), None)


def bfloat_product_for(cpu: CpuTarget) -> DotProduct | None:
    """The CPU's instruction for products of bfloat16. Intel's cores with AMX run it at half the rate of float32."""
    if _DPBF16.feature in cpu.features and "amx-bf16" not in cpu.features:
        return _DPBF16
    return matrix_product_for(cpu, "bfloat16")


def _call_on_bfloats(code: Any, name: str, total: Any, *operands: Any) -> Any:
    """Registers hold bfloat16 as float32, and LLVM cancels this narrowing against the load's widening."""
    kind, texts = f"<{operands[0].lanes} x bfloat>", []
    for each in operands:
        bits = code.convert("trunc", code.op("lshr", code.convert("bitcast", each, "int32"), 16), "int16")
        texts.append(f"{kind} {code.emit(f'bitcast {bits} to {kind}', 'int16', each.lanes).text}")
    code.declarations.setdefault(name, f"declare {total.type} @{name}({total.type}, {kind}, {kind})")
    return code.emit(f"call {total.type} @{name}({total}, {', '.join(texts)})", total.dtype, total.lanes)


@dataclass(frozen=True)
class Match:
    """A lowered loop nest that one instruction computes. Each operand comes with the loops that span its register."""

    product: DotProduct
    loops: Loops
    accumulator: Load
    operands: tuple[tuple[Expr, Loops], ...]

    def emit(self, code: Any, total: Any, a: Any, b: Any) -> Any:
        """The new accumulator, from a code builder and its values for the old one and the operands' lanes."""
        if self.product.dtype == "bfloat16":
            return _call_on_bfloats(code, self.product.instruction, total, a, b)
        if self.product.widen:
            pairs = code.call(self.product.instruction, [a, b], "int16", 2 * total.lanes)
            ones = code.op("add", code.op("and", pairs, 0), 1)
            return code.op("add", total, code.call(self.product.widen, [pairs, ones], "int32", total.lanes))
        if self.product.depth >= 4:
            return code.call(self.product.instruction, [total, a, b], "int32", total.lanes)
        return code.op("add", total, code.call(self.product.instruction, [a, b], "int32", self.product.lanes))


def _reads_pairs(element: Load, depth: Var) -> bool:
    """Whether steps 0 and 1 of a loop, and so on, read an even element of the last axis and the next."""
    *others, last = element.indices or [ZERO]
    start = simplify(last - depth)
    return depth not in variables(start, *others) and static(simplify(start % 2)) == 0


def match_instruction(loop: For, cpu: CpuTarget, pair_sums: Mapping[str, Attribute]) -> Match | None:
    """The instruction for a tensorized loop. Where the CPU lacks it, the loops stay, and compute the same."""
    product = _BY_NAME.get(str(loop.annotations.get("tensorize")))
    if product is None or not (product.first or product.feature in cpu.features):
        return None
    body: Body = (loop,)
    nest = []
    for size in [product.rows] * (product.rows > 1) + [product.lanes, product.depth]:
        if len(body) != 1 or not isinstance(inner := body[0], For) or static(inner.extent) != size:
            return None
        nest.append((inner.var, size))
        body = inner.body
    *spatial, summed = nest
    if len(body) != 1 or not isinstance(store := body[0], Store) or not (update := as_update(store)):
        return None
    if update.op != "add" or variables(*store.indices) & dict(nest).keys() != dict(spatial).keys():
        return None
    match update.term:
        case Binary("mul", Unary("cast", a), Unary("cast", b), "int32") if product.first:
            a, b = (a, b) if a.dtype == product.first else (b, a)
            is_fit = (a.dtype, b.dtype) == (product.first, product.dtype)
            if not is_fit or not isinstance(b, Load):
                return None
            if mixed := mixed_product_for(cpu, b, pair_sums if _reads_pairs(b, summed[0]) else {}, product.lanes):
                return Match(mixed, tuple(spatial), store.target, ((a, tuple(nest)), (b, tuple(nest))))
        case Binary("mul", Unary("cast", a), Unary("cast", b), product.total) if a.dtype == b.dtype == product.dtype:
            if product.rows == 1:
                return Match(product, tuple(spatial), store.target, ((a, tuple(nest)), (b, tuple(nest))))
            row, column = spatial
            for left, right in ((a, b), (b, a)):
                if column[0] not in variables(left) and row[0] not in variables(right):
                    return Match(
                        product, (row, column), store.target, ((left, (row, summed)), (right, (column, summed)))
                    )
    return None
