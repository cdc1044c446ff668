"""Loops that are no tidy contraction: what the rules make of each, and that it still means what CPython means."""

import re
import textwrap

import numpy as np
import pytest
from compiler.kit import small
from fuzz.oracle import run_in_python

import tilewright as tw
from tilewright import script as T
from tilewright.autoschedule.knobs import Knobs
from tilewright.backends import backend_for
from tilewright.hardware import target_of

M, N = 130, 530
HEAD = f"""def f(A: T.Buffer(({M}, {N})), B: T.Buffer(({M}, {N})), K: T.Buffer(({M}, {N}), "int32"),
      Y: T.Buffer(({M}, {N})), S: T.Buffer(({M}, {M})), H: T.Buffer((9,), "int64")):
"""
POINTS = f"for i in range({M}):\n for j in range({N}):\n"
# The loops, and what explain() must say.
CASES = {
    "window": (
        f"for i, j in T.grid({M - 2}, {N - 2}):\n a, b = 0.0, 0.0\n for r, s in T.grid(3, 3):\n"
        "  v = A[i + r, j + s]\n  a += v\n  b += v * v\n Y[i, j] = b - a",
        "loop `i` on all threads; loop `j` vectorized",
    ),
    "while": (
        f"{POINTS}  x, c = K[i, j], 0\n  while x > 1:\n   x = x // 2\n   c += 1\n  Y[i, j] = c",
        "loop `i` on all threads; loop `j` vectorized",
    ),
    "clamp": (f"{POINTS}  Y[i, j] = A[i, max(j - 1, 0)] + A[i, (j + 1) % {N}]", "loop `j` vectorized"),
    "argmax": (
        f"best, at = -9.0, 0\n{POINTS}  if A[i, j] >= best:\n   best, at = A[i, j], i * {N} + j\nH[0] = at",
        "loop `i_part` on all threads; loop `j_part` vectorized",
    ),
    "index of a choice": (
        f"for i in range({M}):\n best, at, seen = -9.0, -1, 0.0\n for j in range(2, {N}):\n  if A[i, j] > best:\n"
        "   best, at, seen = A[i, j], 3 * j - i, B[i, j]\n Y[i, 0] = at\n Y[i, 1] = seen",
        "loop `j_part` vectorized",
    ),
    "lanes of different lengths": (
        f"for i in range({M}):\n row = T.alloc_buffer((20,))\n top = 0.0\n for d in range(20):\n  row[d] = 0.0\n"
        " for j in range(i - 3):\n  top = T.max(top - 1, A[0, j] - B[0, i])\n  for d in range(20):\n"
        "   row[d] = T.max(row[d] - top, B[j, d] * top)\n for d in range(20):\n  Y[d, i] = row[d]",
        "loop `i_1` vectorized",
    ),
    "arms": (
        f"{POINTS}  if A[i, j] > 0:\n   Y[i, j] += 1\n  elif B[i, j] > 0:\n   Y[i, j] = 7\n   Y[i, j] = B[i, j]",
        "loop `j` vectorized",
    ),
    "arms that read back": (
        f"{POINTS}  Y[i, j] = 2\n  if A[i, j] > 0:\n   Y[i, j] = B[i, j]\n  if B[i, j] > 0:\n   Y[i, j] += 1\n"
        "   Y[i, j] *= Y[i, j]\n  else:\n   Y[i, j] -= 1",
        "loop `j` vectorized",
    ),
    "arms of a sum": (f"{POINTS}  if A[i, j] > 0:\n   H[1] += 2\n  else:\n   H[1] += K[i, j]", "loop `j` vectorized"),
    "histogram": (f"{POINTS}  H[K[i, j]] += 1", "loop `i_part` on all threads"),
    "conditional sum": (f"{POINTS}  if A[i, j] > 0:\n   H[1] += K[i, j]", "on all threads; loop `j` vectorized"),
    "substitution": (
        f"for i in range({M}):\n for j in range(i):\n  Y[0, i] = T.max(Y[0, i], Y[0, j] + A[i, j])",
        "loop `j` vectorized",
    ),
    "pivot": (
        f"for k, i, j in T.grid(4, {M}, {M}):\n S[i, j] = T.min(S[i, j], S[i, k] + S[k, j])",
        "loop `j` vectorized",
    ),
    "reading ahead": (f"for i, j in T.grid({M}, {N - 1}):\n Y[0, j] = Y[0, j + 1] - A[i, j]", "loop `j` vectorized"),
    "triangle": (
        f"for i in range({M}):\n for j in range(i, {M}):\n  for k in range(20):\n   S[i, j] += A[i, k] * B[j, k]",
        "contraction in",
    ),
    "padding": (
        "for o, j in T.grid(20, 50):\n t = 0.0\n for c, r in T.grid(8, 3):\n  if 0 <= j + r - 1 < 50:\n"
        "   t += A[c, j + r - 1] * B[o, 3 * c + r]\n Y[o, j] = t",
        "contraction in",
    ),
    "columns": (f"for i in range(1, {M}):\n for j in range({N}):\n  Y[i, j] = Y[i - 1, j] + A[i, j]", "on all threads"),
    "marked": (
        f"for i in T.parallel({M}):\n for j in range({N}):\n  Y[i, j] = A[i, j]",
        "threads; loop `j` vectorized",
    ),
}


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "2")


def arrays():
    numbers = [small(M, N, seed=n) for n in range(3)]
    return [*numbers[:2], small(M, N, dtype="int32") + 4, numbers[2], small(M, M), np.zeros(9, np.int64)]


def source(body):
    return HEAD + textwrap.indent(body, " ")


def agrees(body, kernel, given):
    expected = [each.copy() for each in given]
    run_in_python(source(body).replace("T.parallel", "range"), "f", *expected)
    kernel(*given)
    for got, wanted in zip(given, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("name", CASES)
def test_the_rules_find_threads_and_lanes(name):
    body, said = CASES[name]
    kernel = tw.jit(T.parse(source(body)))
    assert said in kernel.explain()
    assert "T.vectorized" in kernel.source("lowered")
    agrees(body, kernel, arrays())


def test_padding_adds_nothing_even_beside_an_infinite_weight():
    body, given = CASES["padding"][0], arrays()
    given[0][...], given[1][3, 0] = 1, np.inf
    agrees(body, tw.jit(T.parse(source(body))), given)
    assert np.isfinite(given[3][3, 0]) and np.isinf(given[3][3, 1])


def test_stages_run_strip_by_strip_in_a_small_buffer():
    text = """
    def blur(X: T.Buffer((1000, 2048)), Y: T.Buffer((1000, 2048))):
        across = T.alloc_buffer((1000, 2048))
        for y, x in T.grid(1000, 2048):
            across[y, x] = 0.0
            for k in range(3):
                across[y, x] += X[y, min(x + k, 2047)]
        for y, x in T.grid(1000, 2048):
            Y[y, x] = across[max(y - 1, 0), x] - across[min(y + 1, 999), x]
    """
    kernel, x = tw.jit(T.parse(text)), small(1000, 2048)
    kernel(x, y := np.empty_like(x))
    across = np.pad(
        sum(np.pad(x, [(0, 0), (0, 2)], "edge")[:, k : k + 2048] for k in range(3)), [(1, 1), (0, 0)], "edge"
    )
    np.testing.assert_array_equal(y, across[:-2] - across[2:])
    assert "for each strip" in kernel.explain() and "alloc_buffer((1000" not in kernel.source("lowered")


def test_a_scalar_loop_is_explained_at_its_line_wherever_the_function_moves():
    text = source(f"t = 0.0\nfor j in range({N}):\n t = t * 0.5 + A[0, j]\n Y[0, j] = t")
    for blank in (0, 7):
        said = tw.jit(T.parse("\n" * blank + text)).explain()
        assert "loop `j` is not vectorized" in said and "independent series" in said
        assert f":{5 + blank}    t = t * 0.5 + A[0, j]" in said


def test_an_explicit_vectorize_gives_each_lane_its_own_variables():
    body = CASES["while"][0]
    sch = tw.Schedule(T.parse(source(body)))
    sch.vectorize(sch.split(sch.get_loops("Y")[1], [None, 8])[1])
    kernel = tw.compile(sch)
    assert "T.vectorized(8)" in kernel.source("lowered")
    agrees(body, kernel, arrays())


def test_an_explicit_vectorize_may_not_read_ahead():
    sch = tw.Schedule(T.parse(source(CASES["reading ahead"][0])))
    with pytest.raises(tw.ScheduleError, match="a later one writes"):
        sch.vectorize(sch.get_loops("Y")[1])


@pytest.mark.parametrize("name", ["window", "histogram", "substitution"])
def test_every_nest_has_parameters(name):
    func, knobs, backend = T.parse(source(CASES[name][0])), Knobs(), backend_for(target_of("cpu"))
    usual = backend.schedule(func, 2, knobs)[0].func.script()
    changes = [{key: value} for key, knob in knobs.space.items() for value in knob.candidates if value != knob.default]
    assert len({backend.schedule(func, 2, Knobs(each))[0].func.script() for each in changes} - {usual}) >= 3


def test_a_checked_index_is_still_checked_in_lanes_and_in_parts():
    for name in ("histogram", "gather"):
        body = CASES["histogram"][0] if name == "histogram" else f"{POINTS}  Y[i, j] = T.exp(A[i, j + K[i, 0]])"
        given = arrays()
        given[2][...] = 0
        given[2][77, 0] = 9
        with pytest.raises(tw.BoundsError, match=r"out of bounds for axis (0 of `H`|1 of `A`)"):
            tw.jit(T.parse(source(body)))(*given)


@pytest.mark.parametrize("name", ["histogram", "conditional sum", "argmax", "while"])
def test_a_gpu_gets_many_blocks(name):
    body = CASES[name][0]
    kernel = tw.jit(T.parse(source(body)), "cuda-emulator")
    assert max(map(int, re.findall(r"(\d+) blocks of", kernel.explain()))) > 1
    assert bool(re.search(r"\b(atom|red)\.", kernel.source("asm"))) == (name in ("histogram", "conditional sum"))
    agrees(body, kernel, arrays())


def test_a_store_on_every_path_needs_no_mask():
    body = f"for i, j in T.grid({M}, 512):\n if A[i, j] > 0:\n  Y[i, j] = 1\n"
    body += " elif B[i, j] > 0:\n  Y[i, j] = 2\n else:\n  Y[i, j] = 3"
    assert "masked.store" not in tw.jit(T.parse(source(body)), "cpu:x86-64-v3").source("llvm")


def test_threads_share_the_rows_of_a_triangular_solve():
    @T.prim_func
    def solve(L: T.Buffer(("n", "n")), b: T.Buffer(("n",)), x: T.Buffer(("n",))):
        for i in range(L.shape[0]):
            x[i] = b[i]
            for j in range(i):
                x[i] -= L[i, j] * x[j]
            x[i] = x[i] / L[i, i]

    sch, notes = backend_for(target_of("cpu")).schedule(solve, 3)
    assert "a triangle" in notes[1] and "on all threads" in notes[2]
    kernel, random = tw.compile(sch), np.random.default_rng(0)
    for n in (0, 1, 128, 129, 700):
        lower = (np.tril(random.standard_normal((n, n))) / 40 + np.eye(n)).astype(np.float32)
        kernel(lower, b := random.standard_normal(n).astype(np.float32), x := np.empty_like(b))
        np.testing.assert_allclose(x, np.linalg.solve(lower.astype(float), b), atol=1e-4)


def test_a_local_row_that_may_be_short_gets_lanes_across_the_rows():
    @tw.jit
    def mix(Q: T.Buffer(("s", "d")), K: T.Buffer(("s", "d")), Y: T.Buffer(("s", "d"))):
        for i in range(Q.shape[0]):
            row = T.alloc_buffer((Q.shape[1],))
            for c in range(Q.shape[1]):
                row[c] = 0.0
            for j in range(i + 1):
                score = 0.0
                for c in range(Q.shape[1]):
                    score += Q[i, c] * K[j, c]
                share = T.exp(-abs(score))
                for c in range(Q.shape[1]):
                    row[c] = row[c] * 0.5 + share * K[j, c]
            for c in range(Q.shape[1]):
                Y[i, c] = row[c]

    assert "variants for d <= 128" in mix.explain()
    for shape in [(37, 5), (20, 128), (9, 129)]:
        q, k = np.random.default_rng(0).standard_normal((2, *shape)).astype(np.float32) / 4
        mix(q, k, y := np.empty_like(q))
        ages = np.subtract.outer(*[np.arange(shape[0])] * 2)
        np.testing.assert_allclose(y, np.tril(np.exp(-abs(q @ k.T.astype(float))) * 0.5**ages) @ k, atol=1e-5)
