"""Elementary functions as straight-line vector code, within 4 ulp in float32 and float64, with or without FMA."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from tilewright.codegen import coefficients
from tilewright.codegen.builder import Builder, Value, constant

# The integer type of the same width, the bits of the fraction, and the exponent's bias.
_FORMATS = {"float32": ("int32", 23, 127), "float64": ("int64", 52, 1023)}
# log(2) in two parts; the first has so few bits that its product with an exponent is exact.
_LOG2 = {"float32": (0.693359375, -2.1219444005469057e-04), "float64": (0.6931471803691238, 1.9082149292705877e-10)}


def _like(x: Value, number: Value | float) -> Value:
    return number if isinstance(number, Value) else constant(number, x.dtype, x.lanes)


def _fma(code: Builder, a: Value, b: Value | float, c: Value | float) -> Value:
    return code.intrinsic("fmuladd", a, _like(a, b), _like(a, c))


def _polynomial(code: Builder, x: Value, table: Mapping[str, Sequence[float]]) -> Value:
    first, *rest = table[x.dtype]
    result = _like(x, first)
    for coefficient in rest:
        result = _fma(code, result, x, coefficient)
    return result


def _limit(code: Builder, x: Value, comparison: str, bound: float) -> Value:
    """`bound` where x compares so with it; NaN passes through."""
    return code.select(code.op(f"fcmp {comparison}", x, bound), _like(x, bound), x)


def _exp_parts(code: Builder, x: Value) -> tuple[Value, Value]:
    """(m, n) with `exp(x) == m * 2**n`."""
    integer, fraction, _ = _FORMATS[x.dtype]
    magic = _like(x, 1.5 * 2**fraction)  # Adding it rounds to a whole number, left in the low bits.
    shifted = _fma(code, x, 1 / math.log(2), magic)
    n = code.op("fsub", shifted, magic)
    r = _fma(code, n, -_LOG2[x.dtype][1], _fma(code, n, -_LOG2[x.dtype][0], x))
    m = _fma(code, _fma(code, _polynomial(code, r, coefficients.EXP), r, 1.0), r, 1.0)
    return m, code.op("sub", code.convert("bitcast", shifted, integer), code.convert("bitcast", magic, integer))


def _power_of_two(code: Builder, n: Value, dtype: str) -> Value:
    _, fraction, bias = _FORMATS[dtype]
    return code.convert("bitcast", code.op("shl", code.op("add", n, bias), fraction), dtype)


def _exp_normal(code: Builder, x: Value) -> Value:
    """exp(x), where that is known to be a normal number."""
    m, n = _exp_parts(code, x)
    return code.op("fmul", m, _power_of_two(code, n, x.dtype))


def exp(code: Builder, x: Value) -> Value:
    _, fraction, bias = _FORMATS[x.dtype]
    reach = (bias + fraction + 2) * math.log(2)
    m, n = _exp_parts(code, _limit(code, _limit(code, x, "olt", -reach), "ogt", reach))
    # Two factors reach the subnormal numbers, zero and infinity with one rounding.
    half = code.op("ashr", n, 1)
    scaled = code.op("fmul", m, _power_of_two(code, half, x.dtype))
    return code.op("fmul", scaled, _power_of_two(code, code.op("sub", n, half), x.dtype))


def log(code: Builder, x: Value) -> Value:
    integer, fraction, bias = _FORMATS[x.dtype]
    tiny = code.op("fcmp olt", x, 2.0 ** (1 - bias))
    bits = code.convert("bitcast", code.select(tiny, code.op("fmul", x, 2.0**fraction), x), integer)
    power = code.op("ashr", code.op("sub", bits, code.convert("bitcast", _like(x, math.sqrt(0.5)), integer)), fraction)
    f = code.op("fsub", code.convert("bitcast", code.op("sub", bits, code.op("shl", power, fraction)), x.dtype), 1.0)
    n = code.convert("sitofp", code.convert("trunc", power, "int32"), x.dtype)
    n = code.select(tiny, code.op("fsub", n, float(fraction)), n)
    s = code.op("fdiv", f, code.op("fadd", f, 2.0))
    square = code.op("fmul", s, s)
    # log(1 + f) = 2 atanh(s) = f - s * (f - square * LOG(square))
    correction = code.op(
        "fmul", s, code.op("fsub", f, code.op("fmul", square, _polynomial(code, square, coefficients.LOG)))
    )
    result = _fma(code, n, _LOG2[x.dtype][0], _fma(code, n, _LOG2[x.dtype][1], code.op("fsub", f, correction)))
    result = code.select(code.op("fcmp olt", x, math.inf), result, x)
    undefined = code.select(code.op("fcmp oeq", x, 0.0), _like(x, -math.inf), math.nan)
    return code.select(code.op("fcmp ogt", x, 0.0), result, undefined)


def tanh(code: Builder, x: Value) -> Value:
    size, square = code.intrinsic("fabs", x), code.op("fmul", x, x)
    near = _fma(code, code.op("fmul", size, square), _polynomial(code, square, coefficients.TANH), size)
    grown = _exp_normal(code, code.op("fmul", _limit(code, size, "ogt", 20.0), 2.0))
    far = code.op("fsub", _like(x, 1.0), code.op("fdiv", _like(x, 2.0), code.op("fadd", grown, 1.0)))
    return code.intrinsic("copysign", code.select(code.op("fcmp oge", size, 0.625), far, near), x)


def erf(code: Builder, x: Value) -> Value:
    size = code.intrinsic("fabs", x)
    near = _fma(code, size, _polynomial(code, code.op("fmul", x, x), coefficients.ERF_NEAR), size)
    t = code.op("fsub", _limit(code, size, "ogt", coefficients.ERF_END[x.dtype]), coefficients.ERF_CENTRE[x.dtype])
    far = code.op("fsub", _like(x, 1.0), _exp_normal(code, _polynomial(code, t, coefficients.ERF_FAR)))
    return code.intrinsic("copysign", code.select(code.op("fcmp oge", size, 1.0), far, near), x)


def gelu(code: Builder, x: Value) -> Value:
    """x times the normal distribution function. In float32 that is max(x, 0) less |x| times the tail beyond |x|."""
    if x.dtype != "float32":
        share = _fma(code, erf(code, code.op("fmul", x, math.sqrt(0.5))), 0.5, 0.5)
        return code.op("fmul", _limit(code, x, "olt", -40.0), share)
    size = _limit(code, code.intrinsic("fabs", x), "ogt", coefficients.TAIL_END)
    exponent = _polynomial(code, size, coefficients.TAIL)
    # The sum's low bits are the biased whole part. At TAIL_END they are zero, and so is the tail.
    magic = _like(x, 1.5 * 2**23 + 127)
    shifted = code.op("fadd", exponent, magic)
    rest = _polynomial(code, code.op("fsub", exponent, code.op("fsub", shifted, magic)), coefficients.EXP2)
    power = code.convert("bitcast", code.op("shl", code.convert("bitcast", shifted, "int32"), 23), x.dtype)
    negated = code.emit(f"fneg {size}", x.dtype, x.lanes)
    return _fma(code, code.op("fmul", negated, power), rest, _limit(code, x, "olt", 0.0))


def sigmoid(code: Builder, x: Value) -> Value:
    small = exp(code, code.emit(f"fneg {code.intrinsic('fabs', x)}", x.dtype, x.lanes))
    return code.op("fdiv", code.select(code.op("fcmp olt", x, 0.0), small, 1.0), code.op("fadd", small, 1.0))


def rsqrt(code: Builder, x: Value) -> Value:
    return code.op("fdiv", _like(x, 1.0), code.intrinsic("sqrt", x))


FUNCTIONS: dict[str, Callable[[Builder, Value], Value]] = {
    function.__name__: function for function in (exp, log, tanh, erf, gelu, sigmoid, rsqrt)
}
