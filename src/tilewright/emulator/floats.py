"""Floating-point instructions and conversions, as functions of NumPy arrays."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.emulator.formats import HALVES, TYPES, Lanes, flushed, is_float, packed, rounded
from tilewright.emulator.integers import FORMULAS, Formula, on_pairs
from tilewright.emulator.operands import Malformed

__all__ = ["FORMULAS", "comparison"]

_FLOAT = r"(?P<ftz>\.ftz)?\.(?P<type>f16|bf16|f32|f64)(?P<pair>(?<=16)x2)?"
_ANY = r"[su](?:8|16|32|64)|f16|bf16|f32|f64"


def _widened(values: Lanes) -> Lanes:
    return values.astype(np.float32) if values.itemsize == 2 else values


def _formula(m: re.Match[str], arity: int, exact: Callable[..., Any]) -> Formula:
    """Half types are computed in float32, which has the digits to round them correctly."""
    name = m["type"]

    def function(*sources: Lanes) -> Lanes:
        if m["ftz"] and name != "bf16":
            return flushed(rounded(exact(*(_widened(flushed(source)) for source in sources)), name))
        return rounded(exact(*map(_widened, sources)), name)

    formula = Formula(name, (name,) * arity, function)
    return on_pairs(formula, name) if m["pair"] else formula


@FORMULAS.rule(rf"(?P<op>add|sub|mul)(?:\.rn)?{_FLOAT}")
@FORMULAS.rule(rf"(?P<op>div)\.(?:rn|full|approx){_FLOAT}")
def _binary(m: re.Match[str]) -> Formula:
    return _formula(m, 2, {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}[m["op"]])


def _two_sum(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _fused(a: Lanes, b: Lanes, c: Lanes) -> Any:
    """The product is exact: in float64 for the narrower types, and as two float64 (Dekker's method) for float64."""
    if a.itemsize < 8:
        return np.multiply(a, b, dtype=np.float64) + c
    (x, x_power), (y, y_power) = np.frexp(a), np.frexp(b)
    x_high, y_high = (v * 134217729.0 - (v * 134217729.0 - v) for v in (x, y))
    x_low, y_low = x - x_high, y - y_high
    lost = ((x_high * y_high - x * y) + x_high * y_low + x_low * y_high) + x_low * y_low
    total, carry = _two_sum(a * b, c)
    rest = carry + np.ldexp(lost, x_power + y_power)
    plain = (a.astype(np.longdouble) * b + c).astype(np.float64)
    return np.where(np.isfinite(rest) & (rest != 0), total + rest, np.where(np.isfinite(total), total, plain))


@FORMULAS.rule(rf"(?:fma|mad)\.rn{_FLOAT}")
def _fused_multiply_add(m: re.Match[str]) -> Formula:
    return _formula(m, 3, _fused)


@FORMULAS.rule(r"(?P<op>min|max)(?P<ftz>\.ftz)?(?P<nan>\.NaN)?\.(?P<type>f16|bf16|f32|f64)(?P<pair>(?<=16)x2)?")
def _extreme(m: re.Match[str]) -> Formula:
    """A NaN loses, unless `.NaN` is asked for. Minus zero is below zero."""
    least = m["op"] == "min"
    choose = (np.minimum if least else np.maximum) if m["nan"] else np.fmin if least else np.fmax
    return _formula(m, 2, lambda a, b: np.where(a == b, np.where(np.signbit(a) == least, a, b), choose(a, b)))


_UNARY: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


@FORMULAS.rule(rf"(?P<op>neg|abs){_FLOAT}")
@FORMULAS.rule(rf"(?P<op>sqrt|rcp)\.rn{_FLOAT}")
@FORMULAS.rule(rf"(?P<op>sqrt|rcp|rsqrt|ex2|lg2|sin|cos|tanh)\.approx{_FLOAT}")
def _unary(m: re.Match[str]) -> Formula:
    return _formula(m, 1, _UNARY[m["op"]])


@FORMULAS.rule(r"copysign\.(f32|f64)")
def _copy_sign(m: re.Match[str]) -> Formula:
    return Formula(m[1], (m[1], m[1]), lambda sign, magnitude: np.copysign(magnitude, sign))


@FORMULAS.rule(r"testp\.(finite|infinite|number|notanumber)\.(f32|f64)")
def _classify(m: re.Match[str]) -> Formula:
    tests: dict[str, Callable[..., Any]] = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}
    return Formula("pred", (m[2],), tests.get(m[1], lambda a: a == a))


_ORDERS: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}


def comparison(op: str, name: str) -> Callable[..., Any]:
    """With a NaN, the comparisons that end in "u" hold and the others do not."""
    if op in _ORDERS and not (op == "ne" and is_float(name)):
        order = _ORDERS[op]
        return (lambda a, b: order(_widened(a), _widened(b))) if name in HALVES else order
    if not is_float(name):
        raise Malformed

    def function(a: Lanes, b: Lanes) -> Any:
        a, b = _widened(a), _widened(b)
        unordered = np.isnan(a) | np.isnan(b)
        if op in ("nan", "num"):
            return unordered == (op == "nan")
        return (a != b) & ~unordered if op == "ne" else _ORDERS[op[:2]](a, b) | unordered

    return function


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _saturated(values: Lanes, name: str) -> Lanes:
    """A NaN gives zero, but only its top bit set where either type has 64 bits."""
    dtype, wide = TYPES[name], values.astype(np.float64)
    limits = np.iinfo(dtype)
    high, low, nan = wide >= float(limits.max), wide <= float(limits.min), np.isnan(wide)
    result: Lanes = np.where(high | low | nan, 0, wide).astype(dtype)
    result[high], result[low] = limits.max, limits.min
    if 8 in (values.itemsize, dtype.itemsize):
        result[nan] = np.array(1 << limits.bits - 1, np.uint64).astype(dtype)
    return result


@FORMULAS.rule(rf"cvt(?:\.(?P<mode>rn|r[nzmp]i))?(?P<ftz>\.ftz)?\.(?P<to>{_ANY})\.(?P<source>{_ANY})")
def _convert(m: re.Match[str]) -> Formula:
    to, source, whole = m["to"], m["source"], _TO_WHOLE.get(m["mode"])
    if is_float(source) and not is_float(to) and whole is None:
        raise Malformed

    def function(values: Lanes) -> Lanes:
        if is_float(source):
            values = flushed(values) if m["ftz"] and source == "f32" else _widened(values)
            values = whole(values) if whole else values
        if not is_float(to):
            return _saturated(values, to) if is_float(source) else values.astype(TYPES[to])
        return flushed(rounded(values, to)) if m["ftz"] and to == "f32" else rounded(values, to)

    return Formula(to, (source,), function)


@FORMULAS.rule(r"cvt\.rn\.(f16|bf16)x2\.f32")
def _convert_pair(m: re.Match[str]) -> Formula:
    return Formula("b32", ("f32", "f32"), lambda high, low: packed([rounded(low, m[1]), rounded(high, m[1])]))
