"""AVX-512's bfloat16 dot product. No emulator at hand has it, so a function from Intel's manual takes its place."""

from dataclasses import replace
from random import Random

import ml_dtypes
import numpy as np
import pytest
from compiler.kit import matmul
from fuzz.irregular import RandomKnobs

import tilewright as tw
from tilewright.backends import backend_for
from tilewright.driver.variants import select
from tilewright.hardware import host_cpu
from tilewright.intrinsics import dot
from tilewright.kernels.gemm import Gemm


def half(name, source, odd):
    """The odd element of a pair is the upper half of its 32 bits."""
    moved = f"and <16 x i32> {source}, splat (i32 -65536)" if odd else f"shl <16 x i32> {source}, splat (i32 16)"
    return f"%{name}.bits = {moved}\n%{name} = bitcast <16 x i32> %{name}.bits to <16 x float>"


STAND_IN = f"""define internal <16 x float> @stand_in(<16 x float> %sum, <32 x bfloat> %a, <32 x bfloat> %b) {{
%x = bitcast <32 x bfloat> %a to <16 x i32>
%y = bitcast <32 x bfloat> %b to <16 x i32>
{half("x1", "%x", 1)}\n{half("y1", "%y", 1)}\n{half("x0", "%x", 0)}\n{half("y0", "%y", 0)}
%odd = fmul <16 x float> %x1, %y1
%even = fmul <16 x float> %x0, %y0
%first = fadd <16 x float> %sum, %odd
%second = fadd <16 x float> %first, %even
ret <16 x float> %second
}}"""


@pytest.fixture
def stand_in(monkeypatch):
    product, call = replace(dot._DPBF16, feature=min(host_cpu().features), instruction="stand_in"), dot._call_on_bfloats

    def defined(code, *arguments):
        code.declarations["stand_in"] = STAND_IN
        return call(code, *arguments)

    monkeypatch.setattr("tilewright.backends.cpu.rules.tiling.bfloat_product_for", lambda cpu: product)
    monkeypatch.setitem(dot._BY_NAME, product.name, product)
    monkeypatch.setattr(dot, "_call_on_bfloats", defined)


def compiled(func, knobs=None):
    sch, notes = backend_for(host_cpu()).schedule(func, 2, knobs)
    assert knobs or "dot_16x2_bfloat16" in notes[1]
    return tw.compile(sch)


def integers(*shape):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(float)


@pytest.mark.parametrize(("seed", "m", "n", "k"), [(0, 67, 53, 1101), (1, 27, 19, 35), (2, 33, 50, 130)])
def test_infinities_stay_in_their_own_rows_and_columns(stand_in, seed, m, n, k):
    kernel = compiled(matmul(m, n, k, dtype="bfloat16", total="float32"), RandomKnobs(Random(seed)) if seed else None)
    a, b, c = integers(m, k), integers(n, k), np.full((m, n), 7, np.float32)
    a[-1, -1], a[3, 0], b[-1, -1] = np.inf, np.nan, -np.inf
    kernel(a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16), c, d := np.empty_like(c))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(d, (a[:, None] * b).sum(axis=2) + c)


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_librarys_product(stand_in, is_packed):
    x, weight = (each.astype(ml_dtypes.bfloat16) for each in (integers(41, 75), integers(90, 75)))
    panels = tw.ops.pack(weight).panels
    spec = Gemm("bfloat16", "bfloat16", panel=panels.shape[-1] * is_packed)
    kernel = compiled(select(backend_for(host_cpu()).library.gemm(spec), m=41))
    kernel(x, panels if is_packed else weight, out := np.empty((41, 90), ml_dtypes.bfloat16))
    np.testing.assert_array_equal(out, (x.astype(float) @ weight.astype(float).T).astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(("name", "is_used"), [("znver4", True), ("cooperlake", True), ("sapphirerapids", False)])
def test_the_instruction_is_used_where_it_is_faster(name, is_used):
    kernel = tw.jit(matmul(96, 128, 256, dtype="bfloat16", total="float32"), f"cpu:{name}")
    assert ("vdpbf16ps" in kernel.source("asm")) == is_used
