import mpmath
import numpy as np
import pytest
from compiler.kit import BASELINE

import tilewright as tw
from tilewright import script as T

INF, NAN = np.inf, np.nan
# Each function exactly, and its values at 0, infinity, minus infinity and NaN.
FUNCTIONS = {
    "exp": (mpmath.exp, [1, INF, 0, NAN]),
    "log": (mpmath.log, [-INF, INF, NAN, NAN]),
    "tanh": (mpmath.tanh, [0, 1, -1, NAN]),
    "erf": (mpmath.erf, [0, 1, -1, NAN]),
    "sigmoid": (lambda x: 1 / (1 + mpmath.exp(-x)), [0.5, 1, 0, NAN]),
    "sqrt": (mpmath.sqrt, [0, INF, NAN, NAN]),
    "rsqrt": (lambda x: 1 / mpmath.sqrt(x), [INF, 0, NAN, NAN]),
}


def kernel(name, dtype, target):
    text = "def f(X: T.Buffer(('n',), dtype), Y: T.Buffer(('n',), dtype)):\n"
    text += f" for i in T.vectorized(n): Y[i] = T.{name}(X[i])"
    return tw.compile(T.parse(text, {"dtype": dtype}), target)


def points(name, dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = 2.0 ** random.uniform(np.log2(float(info.smallest_subnormal)), info.maxexp - 1, 400)
    if name in ("log", "sqrt", "rsqrt"):
        return np.concatenate([sizes, random.uniform(0.5, 2, 1500)]).astype(dtype)
    wide = random.uniform(np.log(float(info.smallest_subnormal)), np.log(float(info.max)) - 0.01, 500)
    return np.concatenate([sizes[sizes < 1], wide, random.uniform(-6, 6, 700), random.uniform(-1.3, 1.3, 700)]).astype(
        dtype
    )


@pytest.mark.parametrize("target", ["cpu", BASELINE])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_four_ulp_with_the_right_limits(name, dtype, target):
    exact, limits = FUNCTIONS[name]
    x = np.concatenate([points(name, dtype), np.array([0, INF, -INF, NAN], dtype)])
    y = np.empty_like(x)
    kernel(name, dtype, target)(x, y)
    np.testing.assert_array_equal(y[-4:], limits)
    with mpmath.workprec(100):
        for argument, got in zip(x[:-4].tolist(), y.tolist(), strict=False):
            want = exact(mpmath.mpf(argument))
            assert abs(got - want) <= 4 * mpmath.mpf(float(np.spacing(np.array(abs(float(want)), dtype)))), argument


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_stays_in_vector_registers(name):
    assembly = kernel(name, "float32", "cpu:haswell").source("asm")
    assert "%ymm" in assembly
    assert not [line for line in assembly.splitlines() if "call" in line and "tw" not in line]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gelu_is_within_four_ulp_of_its_argument(dtype):
    array = f"T.Buffer(('n',), '{dtype}')"
    text = f"def f(A: {array}, B: {array}):\n for i in range(A.shape[0]):\n  B[i] = T.gelu(A[i])"
    x = np.r_[np.linspace(-12, 12, 4001), np.geomspace(1e-30, 1e30, 99), -np.geomspace(1e-30, 1e30, 99)].astype(dtype)
    kernel, found = tw.jit(T.parse(text)), np.empty_like(x)
    kernel(x, found)
    expected = np.array([float(mpmath.mpf(float(value)) * mpmath.ncdf(max(min(float(value), 99), -99))) for value in x])
    assert (np.abs(found - expected) <= 4 * np.spacing(np.abs(x))).all()
    kernel(np.array([np.inf, -np.inf, np.nan, -50], dtype), found[:4])
    np.testing.assert_array_equal(found[:4], [np.inf, 0, np.nan, 0])
