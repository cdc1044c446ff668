"""Automatic schedules for a GPU, against NumPy or the interpreter."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cuda_kit import agrees, built, integers
from emulator.assembler import assemble_without_spills

import tilewright as tw
from tilewright import script as T
from tilewright.autoschedule.knobs import Knobs
from tilewright.backends.cuda.rules import apply_rules
from tilewright.hardware import gpu_target
from tilewright.intrinsics.warp import TENSOR_CORES
from tilewright.layout import TileDistribution
from tilewright.testing import verify_trace_roundtrip

EXAMPLES = Path(__file__).parents[2] / "examples"
LINEAR = """
def linear(A: T.Buffer(a, dtype), B: T.Buffer(b, dtype), bias: T.Buffer((n,), total), D: T.Buffer((m, n), total)):
    for i, j in T.grid(D.shape[0], D.shape[1]):
        s = T.cast(0, total)
        for r in range(A.shape[0 if ta else 1]):
            s += T.cast(A[r, i] if ta else A[i, r], total) * T.cast(B[j, r] if tb else B[r, j], total)
        D[i, j] = T.max(s + bias[j], 0)
"""


def linear(m, n, k, dtype, ta=False, tb=True):
    total = {"int8": "int32", "float64": "float64"}.get(dtype, "float32")
    shapes = {"a": (k, m) if ta else (m, k), "b": (n, k) if tb else (k, n)}
    return T.parse(LINEAR, {"m": m, "n": n, "dtype": dtype, "total": total, "ta": ta, "tb": tb, **shapes})


def multiplies(kernel, m, n, k, ta=False, tb=True):
    dtype, total = kernel.func.buffers[0].dtype, kernel.func.buffers[-1].dtype
    a, b = (integers(shape, dtype, seed, 127 if dtype == "int8" else 3) for seed, shape in enumerate([(m, k), (k, n)]))
    bias, d = integers(n, total), np.full((m, n), -1, total)
    kernel(a.T.copy() if ta else a, b.T.copy() if tb else b, bias, d)
    np.testing.assert_array_equal(d, np.maximum(a.astype(float) @ b.astype(float) + bias, 0))
    return True


@pytest.mark.parametrize("dtype", TENSOR_CORES)
def test_the_fragments_are_those_of_the_ptx_isa(dtype):
    core = TENSOR_CORES[dtype]
    run, depth = (4, 32) if dtype == "int8" else (2, 16)
    for lane in range(32):
        group, member = lane >> 2, lane % 4
        a = [(group + 8 * (i // run % 2), member * run + i % run + depth // 2 * (i >= 2 * run)) for i in range(4 * run)]
        b = [(group, member * run + i % run + depth // 2 * (i >= run)) for i in range(2 * run)]
        c = [(group + 8 * (i >= 2), member * 2 + i % 2) for i in range(4)]
        for encoding, want, columns in ((core.a, a, depth), (core.b, b, depth), (core.c, c, 8)):
            assert [divmod(int(at), columns) for at in TileDistribution(encoding).element_table[lane]] == want


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "ta", "tb"),
    [
        (70, 40, 200, "float16", False, True),
        (40, 72, 77, "bfloat16", True, False),
        (33, 41, 35, "bfloat16", False, False),
        (50, 48, 272, "int8", False, False),
        (70, 48, 50, "float32", False, True),
        (20, 33, 19, "float64", True, False),
    ],
)
def test_products_of_uneven_sizes_with_an_epilogue(m, n, k, dtype, ta, tb):
    kernel = built(linear(m, n, k, dtype, ta, tb), tw.jit)
    assert multiplies(kernel, m, n, k, ta, tb)
    assert kernel.source("asm").count(".entry") == 1 and "fused `D`" in kernel.explain()
    assert ("mma.sync" in kernel.source("asm")) == (dtype in TENSOR_CORES)
    assert kernel.report.bank_conflicts == 0 or dtype == "float64"


@pytest.mark.parametrize(("dtype", "k"), [("int8", 48), ("float16", 35)])
def test_an_operand_that_cp_async_cannot_read_is_packed_first(dtype, k):
    kernel = built(linear(256, 21, k, dtype, tb=False), tw.jit)
    assert kernel.source("asm").count(".entry") == 2 and multiplies(kernel, 256, 21, k, tb=False)


def test_a_long_product_with_few_tiles_is_cut_along_its_reduction():
    kernel = built(linear(16, 24, 2048, "float16"), tw.jit)
    assert "reduced in 2 parts" in kernel.explain() and "mma.sync" in kernel.source("asm")
    assert multiplies(kernel, 16, 24, 2048)


def test_a_product_of_symbolic_sizes():
    kernel = built(linear("m", "n", "k", "float16"), tw.jit)
    assert all(multiplies(kernel, *sizes) for sizes in ((70, 24, 200), (3, 17, 33), (65, 8, 0), (0, 8, 8)))
    assert "checked at run time" not in kernel.explain()


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "float32"])
def test_the_largest_tiles_have_no_spill_and_no_bank_conflict(dtype):
    large = tw.jit(linear(4096, 4096, 4096, dtype), "cuda:sm_90")
    tiles = re.search(r"128×128×(\d+) tiles", large.explain())
    assemble_without_spills(tw.jit(large.func, "cuda-emulator").source("asm"))
    ptx = large.source("asm")
    wanted = ["ld.shared.v4", "cp.async.ca"] if dtype == "float32" else ["mma.sync", "ldmatrix", "cp.async.cg"]
    assert tiles and all(word in ptx for word in wanted) and not re.search(r"(ld|st)\.local|ld\.shared\.[bu]", ptx)
    assert ptx.count("bar.sync") == 1

    func, knobs = linear(128, 128, 4 * int(tiles[1]), dtype), Knobs({"s_1.tile_m": 128, "s_1.tile_n": 128})
    kernel = tw.compile(apply_rules(func, gpu_target(), knobs)[0], "cuda-emulator")
    assert "1 blocks" in kernel.explain() and {"s_1.stages", "s_1.tile_k"} < knobs.space.keys()
    assert multiplies(kernel, 128, 128, 4 * int(tiles[1])) and kernel.report.bank_conflicts == 0


def test_the_trace_replays_and_runs_on_a_cpu():
    func = linear(24, 16, 48, "float16")
    sch = tw.auto_schedule(func, "cuda-emulator")
    verify_trace_roundtrip(sch, func, debug_mask="none")
    assert multiplies(tw.compile(sch, "cpu"), 24, 16, 48)


RULES = {
    "a thread for each point": "for i, j in T.grid(m, n):\n Y[i, j] = X[i, j] * 2 + V[j]",
    "transposed in 32×32 tiles": "for i, j in T.grid(m, n):\n Z[j, i] = X[i, j] + V[j]",
    "a block of threads for each row": (
        "for i in T.parallel(m):\n top = -9.0\n for j in T.vectorized(n):\n  top = T.max(top, X[i, j])\n"
        " for j in range(n):\n  Y[i, j] = X[i, j] - top"
    ),
    "a thread for each row": "for i, j in T.grid(m - 1, n):\n Y[i + 1, j] = Y[i, j] + X[i, j]",
    "is serial": "for i in range(m - 1):\n for j in range(n):\n  Y[i + 1, j] = Y[i, n - 1 - j] + X[i, j]",
    "one thread": "for j in range(n - 1):\n V[j + 1] = V[j + 1] - V[j]",
}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_the_general_rules(rule, symbolic):
    sizes = "m = T.int64()\nn = T.int64()" if symbolic else "m = 19\nn = 132"
    head = "def func(X: T.Buffer((m, n)), V: T.Buffer((n,)), Y: T.Buffer((m, n)), Z: T.Buffer((n, m))):"
    func = T.parse("\n".join([sizes, head, *(f" {line}" for line in RULES[rule].splitlines())]))
    kernel = built(func, tw.jit)
    assert rule in kernel.explain() and "checked at run time" not in kernel.explain()
    assert agrees(kernel, func, m=19, n=132) and (not symbolic or agrees(kernel, func, m=2, n=7))


def test_nests_stay_apart_when_merging_would_leave_one_block():
    @T.prim_func
    def func(A: T.Buffer((2, 4096)), B: T.Buffer((1, 4096, 4096)), C: T.Buffer((4096, 2, 1))):
        for b, i, j in T.grid(1, 2, 4096):
            s = 0.0
            for k in range(4096):
                s += A[i, k] * B[b, j, k]
            C[j, i, b] = s

    grids = re.findall(r"launch \d: (.*) blocks", tw.jit(func, "cuda-emulator").explain())
    assert grids and "1" not in grids


def test_a_long_sum_is_shared_among_blocks():
    @T.prim_func
    def func(X: T.Buffer((70001,), "int32"), Y: T.Buffer((), "int32")):
        for i in range(70001):
            Y[()] += X[i]

    kernel, x, y = built(func, tw.jit), integers(70001, "int32"), np.array(5, "int32")
    kernel(x, y)
    assert y == x.sum() + 5 and "reduced in parts" in kernel.explain()


def test_a_convolution_runs_on_tensor_cores():
    @T.prim_func
    def func(X: T.Buffer((5, 10, 16), "float16"), W: T.Buffer((2, 3, 16, 8), "float16"), Y: T.Buffer((4, 8, 8))):
        for y, x, o, r, s, c in T.grid(4, 8, 8, 2, 3, 16):
            Y[y, x, o] += T.float32(X[y + r, x + s, c]) * T.float32(W[r, s, c, o])

    kernel = built(func, tw.jit)
    assert agrees(kernel, func) and "mma.sync" in kernel.source("asm")


def test_the_command_line_checks_the_example_in_the_emulator():
    source = f"{EXAMPLES / 'tensor_cores.py'}:schedule"
    command = [sys.executable, "-m", "tilewright", "run", source, "--target", "cuda-emulator", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert (report["correct"], report["bank_conflicts"], report["target"]) == (True, 0, "cuda-emulator")


@pytest.mark.parametrize("n", [96, 1000, 4096])
def test_a_row_that_several_loops_read_is_loaded_once(n):
    @T.prim_func
    def standardise(x: T.Buffer((600, n), "float32"), out: T.Buffer((600, n), "float32")):
        for i in range(600):
            total = T.float32(0)
            for j in range(n):
                total += x[i, j]
            mean = total / n
            for j in range(n):
                out[i, j] = x[i, j] - mean

    kernel, x = tw.jit(standardise, target="cuda-emulator"), np.random.default_rng(0).random((600, n), np.float32)
    kernel(x, out := np.empty_like(x))
    np.testing.assert_allclose(out, x - x.mean(1, np.float64, keepdims=True), atol=1e-6)
    assert kernel.report.sectors * 32 == 2 * x.nbytes


@pytest.mark.parametrize("size", [133, "n"])
def test_a_triangular_solve_and_a_factorisation_use_many_blocks(size):
    @T.prim_func
    def solve(L: T.Buffer((size, size)), b: T.Buffer((size,)), x: T.Buffer((size,))):
        for i in range(L.shape[0]):
            x[i] = b[i]
            for j in range(i):
                x[i] -= L[i, j] * x[j]
            x[i] = x[i] / L[i, i]

    @T.prim_func
    def factor(A: T.Buffer((size, size)), L: T.Buffer((size, size))):
        for i in range(A.shape[0]):
            for j in range(i + 1):
                acc = A[i, j]
                for k in range(j):
                    acc -= L[i, k] * L[j, k]
                L[i, j] = T.sqrt(acc) if i == j else acc / L[j, j]

    random = np.random.default_rng(0)
    a, b = random.standard_normal((133, 133)) / 12, random.standard_normal(133).astype(np.float32)
    lower = np.linalg.cholesky(a := a @ a.T + np.eye(133))
    solver, factoriser = (tw.jit(func, "cuda-emulator") for func in (solve, factor))
    for kernel in (solver, factoriser):
        assert "a triangle" in kernel.explain() and "launches a block of threads for each row" in kernel.explain()
    solver(lower.astype(np.float32), b, x := np.zeros(133, np.float32))
    np.testing.assert_allclose(x, np.linalg.solve(lower, b), atol=1e-5)
    if size == "n":
        factoriser(a[:35, :35].astype(np.float32), found := np.zeros((35, 35), np.float32))
        np.testing.assert_allclose(found, lower[:35, :35], atol=1e-5)
