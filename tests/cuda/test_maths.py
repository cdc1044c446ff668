"""The elementary functions of a GPU, against NumPy in a wider type."""

import numpy as np
import pytest
from cuda_kit import built

import tilewright as tw
from tilewright import script as T

FUNCTIONS = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "sin": np.sin, "cos": np.cos, "sqrt": np.sqrt}
SPECIAL = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 2, -2, 3, -3, 0.5, -0.5, 1e-40, 1e30])


@pytest.mark.parametrize(("dtype", "decades"), [("float32", 38), ("float64", 307)])
def test_within_four_ulp_and_right_in_the_special_cases(dtype, decades):
    lines = [f"Out[{n}, i] = T.{name}(X[i])" for n, name in enumerate(FUNCTIONS)] + ["Out[6, i] = T.pow(X[i], Y[i])"]
    head = 'def func(X: T.Buffer(("n",), dtype), Y: T.Buffer(("n",), dtype), Out: T.Buffer((7, "n"), dtype)):'
    text = "\n  ".join([f'{head}\n for i in T.thread_binding(X.shape[0], "blockIdx.x"):', *lines])
    sch = tw.Schedule(T.parse(text, {"dtype": dtype}))
    sch.serialize(loop := sch.get_loops("Out")[0])
    for part, axis in zip(sch.split(loop, [None, 256]), ("blockIdx.x", "threadIdx.x"), strict=True):
        sch.bind(part, axis)
    spread = np.random.default_rng(0).uniform(-1, 1, (8, 500))
    pairs = [
        (np.repeat(SPECIAL, len(SPECIAL)), np.tile(SPECIAL, len(SPECIAL))),
        (spread[0] * decades * 2.8, np.round(spread[1] * 9)),
        (10 ** (spread[2] * decades), spread[3]),
        (1 + spread[4] * 0.4, spread[5] * 4 * decades),
        (np.pi * np.arange(500) * 37.5, spread[6]),
    ]
    x, y = (np.concatenate(side).astype(dtype) for side in zip(*pairs, strict=True))
    out = np.zeros((7, len(x)), dtype)
    built(sch)(x, y, out)
    with np.errstate(all="ignore"):
        wide = x.astype(np.longdouble)
        exact = [*(function(wide) for function in FUNCTIONS.values()), wide ** y.astype(np.longdouble)]
        for name, got, want in zip([*FUNCTIONS, "pow"], out, exact, strict=True):
            rounded = want.astype(dtype)
            finite = np.isfinite(rounded)
            np.testing.assert_array_equal(got[~finite], rounded[~finite], err_msg=name)
            assert (np.signbit(got) == np.signbit(rounded))[finite].all(), name
            assert (abs(got - want)[finite] <= 4 * np.spacing(abs(rounded[finite]))).all(), name


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_a_shift_reads_the_whole_of_its_count(dtype):
    text = "def func(A: T.Buffer((5,), t), B: T.Buffer((2, 5), t)):\n for i in range(5):\n"
    func = T.parse(f"{text}  B[0, i] = 6 << A[i]\n  B[1, i] = 6 >> A[i]", {"t": dtype})
    out = np.ones((2, 5), dtype)
    built(func, tw.jit)(np.array([0, 1, 64, 2**32, 2**62 + 1], dtype), out)
    assert out.tolist() == [[6, 12, 0, 0, 0], [6, 3, 0, 0, 0]]
