"""What LLVM emits for every element type gives NumPy's results."""

import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from emulator.assembly import elementwise, run

FLOATS = {"half": np.float16, "bfloat": ml_dtypes.bfloat16, "float": np.float32, "double": np.float64}
SHAPES = [(1, "sm_80"), (4, "sm_80"), (2, "sm_90")]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def typed(name, lanes):
    return name if lanes == 1 else f"<{lanes} x {name}>"


def pairs(values, lanes):
    return (np.ascontiguousarray(side).reshape(-1, lanes) for side in np.meshgrid(values, values))


def integers(bits):
    edges = np.array([0, 1, -1, 2, 7, -7, 2 ** (bits - 1) - 1, -(2 ** (bits - 1))], f"i{bits // 8}")
    return np.concatenate([edges, np.frombuffer(np.random.default_rng(bits).bytes(bits), edges.dtype)])


def floats(dtype):
    special = [0.0, -0.0, 1, -1.5, 2.5, 0.5, np.inf, -np.inf, np.nan, 3e9, -3e19, 1e-7, 127.6, -200]
    return np.array([*special, *np.random.default_rng(0).normal(0, 50, 6)]).astype(dtype)


def same(got, want):
    np.testing.assert_array_equal(got.astype(np.float64), want.astype(np.float64))


@pytest.mark.parametrize(("lanes", "architecture"), SHAPES)
@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_integers(bits, lanes, architecture):
    a, b = pairs(integers(bits), lanes)
    kind, unsigned = typed(f"i{bits}", lanes), f"u{bits // 8}"
    u, v, amount = a.view(unsigned), b.view(unsigned), b & bits - 1
    divisor = np.where((b == 0) | (b == -1), 3, b)
    seven = "7" if lanes == 1 else f"splat (i{bits} 7)"
    truncated = lambda x, y: (np.abs(x.astype(object)) // np.abs(y.astype(object))) * np.sign(x) * np.sign(y)  # noqa: E731
    cases = [
        *((f"{op} {kind} %a, %b", b, want) for op, want in {"add": a + b, "sub": a - b, "mul": a * b}.items()),
        *((f"{op} {kind} %a, %b", b, want) for op, want in {"and": a & b, "or": a | b, "xor": a ^ b}.items()),
        (f"sdiv {kind} %a, %b", divisor, truncated(a, divisor)),
        (f"srem {kind} %a, %b", divisor, np.fmod(a, divisor)),
        (f"udiv {kind} %a, %b", divisor, u // divisor.view(unsigned)),
        (f"sdiv {kind} %a, {seven}", b, truncated(a, np.array(7))),
        (f"urem {kind} %a, {seven}", b, u % 7),
        (f"shl {kind} %a, %b", amount, a << amount),
        (f"ashr {kind} %a, %b", amount, a >> amount),
        (f"lshr {kind} %a, %b", amount, u >> amount.view(unsigned)),
        (f"call {kind} @llvm.smax({kind} %a, {kind} %b)", b, np.maximum(a, b)),
        (f"call {kind} @llvm.umin({kind} %a, {kind} %b)", b, np.minimum(u, v)),
        (f"call {kind} @llvm.abs({kind} %a, i1 0)", b, np.abs(a)),
        (f"call {kind} @llvm.ctpop({kind} %a)", b, np.bitwise_count(u)),
        (f"call {kind} @llvm.ctlz({kind} %a, i1 0)", b, np.vectorize(lambda x: bits - int(x).bit_length())(u)),
        (
            f"call {kind} @llvm.bitreverse({kind} %a)",
            b,
            np.vectorize(lambda x: int(f"{x:0{bits}b}"[::-1], 2), [unsigned])(u),
        ),
        (
            f"call {kind} @llvm.fshl({kind} %a, {kind} %a, {kind} %b)",
            amount,
            u << amount.view(unsigned) | u >> (bits - amount).view(unsigned),
        ),
    ]
    for text, second, want in cases:
        got = elementwise(f"%r = {text}", kind, kind, a, second, dtype=a.dtype, architecture=architecture)
        np.testing.assert_array_equal(got, want.astype(a.dtype), text)


@pytest.mark.parametrize(("lanes", "architecture"), SHAPES)
@pytest.mark.parametrize("name", FLOATS)
def test_floats(name, lanes, architecture):
    a, b = pairs(floats(FLOATS[name]), lanes)
    x, y, kind = a.astype(np.float64), b.astype(np.float64), typed(name, lanes)
    unary = {"sqrt": np.sqrt, "fabs": np.abs, "floor": np.floor, "ceil": np.ceil, "rint": np.rint, "trunc": np.trunc}
    binary = {"maximum": np.maximum, "minnum": np.fmin, "copysign": np.copysign}
    orders = {"olt": x < y, "ult": ~(x >= y), "one": (x < y) | (x > y), "une": x != y}
    orders["uno"] = np.isnan(x) | np.isnan(y)
    cases = {
        f"%r = f{op} {kind} %a, %b": v for op, v in {"add": x + y, "sub": x - y, "mul": x * y, "div": x / y}.items()
    }
    cases |= {f"%r = call {kind} @llvm.{op}({kind} %a)": f(x) for op, f in unary.items()}
    cases |= {f"%r = call {kind} @llvm.{op}({kind} %a, {kind} %b)": f(x, y) for op, f in binary.items()}
    for op, holds in orders.items():
        choice = f"%c = fcmp {op} {kind} %a, %b\n%r = select {typed('i1', lanes)} %c, {kind} %a, {kind} %b"
        cases[choice] = np.where(holds, x, y)
    for text, want in cases.items():
        same(elementwise(text, kind, kind, a, b, dtype=a.dtype, architecture=architecture), want.astype(a.dtype))


@pytest.mark.parametrize(("lanes", "architecture"), SHAPES)
def test_conversions(lanes, architecture):
    def convert(text, source, target, values, dtype):
        source, target = typed(source, lanes), typed(target, lanes)
        body = "%r = " + text.format(source=source, target=target)
        rows = values.reshape(-1, lanes)
        return elementwise(body, source, target, rows, dtype=dtype, architecture=architecture).reshape(-1)

    for (name, dtype), bits, sign in itertools.product(FLOATS.items(), (8, 32, 64), "su"):
        whole = np.dtype(f"{'i' if sign == 's' else 'u'}{bits // 8}")
        low, high = int(np.iinfo(whole).min), int(np.iinfo(whole).max)
        got = convert(f"call {{target}} @llvm.fpto{sign}i.sat({{source}} %a)", name, f"i{bits}", floats(dtype), whole)
        assert got.tolist() == [0 if v != v else int(min(max(v, low), high)) for v in map(float, floats(dtype))]
        values = integers(bits).view(whole)
        got = convert(f"{sign}itofp {{source}} %a to {{target}}", f"i{bits}", name, values, dtype)
        same(got, values.astype(np.float64).astype(dtype))
    for (a, narrow), (b, wide) in itertools.combinations(FLOATS.items(), 2):
        if b != "bfloat":
            same(convert("fpext {source} %a to {target}", a, b, floats(narrow), wide), floats(narrow))
            same(convert("fptrunc {source} %a to {target}", b, a, floats(wide), narrow), floats(wide).astype(narrow))
    for narrow, wide in itertools.combinations((8, 16, 32, 64), 2):
        got = convert("sext {source} %a to {target}", f"i{narrow}", f"i{wide}", integers(narrow), f"i{wide // 8}")
        np.testing.assert_array_equal(got, integers(narrow))
        got = convert("trunc {source} %a to {target}", f"i{wide}", f"i{narrow}", integers(wide), f"i{narrow // 8}")
        np.testing.assert_array_equal(got, integers(wide).astype(got.dtype))


def test_float64_reaches_bfloat16_in_one_rounding():
    just_past_a_tie = np.array([1 + 2**-8 + 2**-40])
    body = "%r = fptrunc double %a to bfloat"
    got = elementwise(body, "double", "bfloat", just_past_a_tie, dtype=ml_dtypes.bfloat16, architecture="sm_90")
    assert float(got[0]) == 1 + 2**-7


@pytest.mark.parametrize("name", ["float", "double"])
def test_fma_does_not_round_its_product(name):
    a, b = np.random.default_rng(1).normal(size=(2, 200)).astype(FLOATS[name])
    c = -(a * b)
    got = elementwise(
        f"%r = call {name} @llvm.fma({name} %a, {name} %b, {name} %c)", name, name, a, b, c, dtype=a.dtype
    )
    exact = [
        Fraction(x) * Fraction(y) + Fraction(z) for x, y, z in zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
    ]
    assert got.any()
    assert got.tolist() == [float(value) for value in exact]


def test_a_local_array_and_a_loop_whose_length_differs_by_thread():
    body = """%own = alloca [8 x i32]
br label %start
start:
br label %loop
loop:
%i = phi i32 [0, %start], [%next, %loop]
%cell = getelementptr i32, ptr %own, i32 %i
%square = mul i32 %i, %a
store volatile i32 %square, ptr %cell
%next = add i32 %i, 1
%more = icmp sle i32 %next, %a
br i1 %more, label %loop, label %done
done:
%half = lshr i32 %a, 1
%chosen = getelementptr i32, ptr %own, i32 %half
%r = load volatile i32, ptr %chosen"""
    a = np.array([3, 0, 7, 5, 1], np.int32)
    np.testing.assert_array_equal(elementwise(body, "i32", "i32", a, dtype=np.int32), a // 2 * a)


@pytest.mark.parametrize(
    ("instruction", "want"),
    [
        ("bfe.s32 %r1, 0x00000f50, 8, 4;", -1),
        ("bfe.u32 %r1, 0x80000f50, 28, 9;", 8),
        ("bfi.b32 %r1, 0xab, 0x11111111, 8, 4;", 0x11111B11),
        ("prmt.b32 %r1, 0x03028100, 0x07060504, 0x4971;", 0x04FF0781),
        ("lop3.b32 %r1, 0xf0, 0xcc, 0xaa, 0x1a;", 0x1A),
        ("shl.b32 %r1, 1, 32;", 0),
        ("shr.s32 %r1, -8, 77;", -1),
        ("dp4a.s32.u32 %r1, 0xff020304, 0xff010101, 10;", -255 + 9 + 10),
        ("max.f32 %r1, 0f80000000, 0f00000000;", 0),
        ("add.ftz.f32 %r1, 0f00000001, 0f00000001;", 0),
        ("ex2.approx.ftz.f32 %r1, 0f40000000;", 0x40800000),
        ("mov.u32 %r2, 1;\nL: .branchtargets A, B;\nbrx.idx %r2, L;\nA: trap;\nB: mov.u32 %r1, 5;", 5),
    ],
)
def test_single_instructions(instruction, want):
    assert run(f"{instruction}\nst.global.b32 [%out_t], %r1;", threads=1)[0][0] == want
