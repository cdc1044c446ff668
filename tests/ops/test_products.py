import re

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright import ops
from tilewright.backends import backend_for
from tilewright.driver.variants import select
from tilewright.hardware import cpu_target
from tilewright.kernels.attention import Attention
from tilewright.kernels.cpu_attention import prefill_function
from tilewright.kernels.gemm import Gemm, gemm_function

SIZES = [(1, 70, 45), (1, 1, 1), (3, 130, 64), (16, 17, 530), (17, 1, 3), (22, 49, 513), (67, 300, 1100), (1100, 20, 9)]
SIZES += [(20, 40, 2049)]
EMPTY = [(0, 5, 4), (3, 0, 4), (40, 0, 4), (1, 5, 0), (40, 5, 0)]
rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def wide(array):
    return array.astype(np.float64)


def gelu(x):
    return F.gelu(torch.from_numpy(x)).numpy()


def assert_close(found, expected, tolerance=2e-6):
    assert found.shape == expected.shape
    np.testing.assert_allclose(wide(found), expected, rtol=0, atol=tolerance * (1 + np.abs(expected).max(initial=0)))


@pytest.mark.parametrize("stored", [None, "int8"])
def test_packed_linear_with_its_whole_epilogue(stored):
    for m, n, k in SIZES + EMPTY:
        x, weight, bias, residual = normal(m, k), normal(n, k), normal(n), normal(m, n)
        packed = ops.pack(weight, stored)
        step = np.abs(weight).max(axis=1, keepdims=True, initial=0) / 127 if stored else 0
        assert (np.abs(packed.unpack() - weight) <= 0.501 * step).all()
        found = ops.linear(x, packed, bias, activation="gelu", residual=residual)
        assert_close(found, gelu(wide(x) @ wide(packed.unpack()).T + bias) + residual)


def test_a_bfloat16_weight_is_half_the_size_and_rounds_to_nearest():
    weight = normal(128, 96)
    packed = ops.pack(torch.nn.Parameter(torch.from_numpy(weight)), dtype=torch.bfloat16)
    assert packed.nbytes <= weight.nbytes and packed.panels.itemsize == 2
    for m in (1, 5, 40):
        x = normal(m, 96)
        expected = wide(x) @ wide(weight.astype(ml_dtypes.bfloat16)).T
        assert_close(ops.linear(x, packed, activation="silu"), expected / (1 + np.exp(-expected)))


def test_linear_on_tensors_with_leading_axes_and_in_place():
    for shape in [(40,), (2, 3, 40), (3, 11, 40)]:
        x, weight = torch.from_numpy(normal(*shape)), torch.from_numpy(normal(40, 40))
        expected = (F.gelu(x.double() @ weight.double().T, approximate="tanh") + x).numpy()
        found = ops.linear(x, weight, activation="gelu_tanh", residual=x)
        assert isinstance(found, torch.Tensor)
        assert_close(found.numpy(), expected)
        assert ops.linear(x, weight, activation="gelu_tanh", residual=x, out=x) is x
        assert_close(x.numpy(), expected)


def test_error_is_within_twice_pytorchs():
    for m, n, k in [(1, 256, 4096), (8, 256, 4096), (64, 256, 512), (64, 256, 768), (64, 64, 3072)]:
        x, weight = normal(m, k), normal(n, k)
        exact, zeros = wide(x) @ wide(weight).T, np.zeros((m, n), np.float32)
        theirs = F.gelu(F.linear(torch.from_numpy(x), torch.from_numpy(weight))).numpy()
        ours = ops.linear(x, ops.pack(weight), zeros[0], activation="gelu", residual=zeros)
        assert np.linalg.norm(ours - gelu(exact)) <= 2 * np.linalg.norm(theirs - gelu(exact))


@pytest.mark.parametrize(
    ("dtype", "transposed", "tolerance"),
    [(np.float32, False, 2e-6), (np.float64, True, 1e-14), (np.float16, False, 6e-4), (ml_dtypes.bfloat16, True, 4e-3)],
)
def test_matmul_on_views_writes_only_its_output(dtype, transposed, tolerance):
    for m, n, k in SIZES + EMPTY:
        if transposed:
            a, b = normal(k, m + 2, dtype=dtype)[:, 1:-1].T, normal(n, k + 3, dtype=dtype)[:, 3:].T
        else:
            a, b = normal(m, k + 1, dtype=dtype)[:, 1:], normal(2 * k, n, dtype=dtype)[::2]
        frame = np.full((m + 2, n + 2), 7, dtype)
        assert_close(ops.matmul(a, b, out=frame[1:-1, 1:-1]), wide(a) @ wide(b), tolerance)
        frame[1:-1, 1:-1] = 7
        assert (frame == 7).all()


def test_int8_is_exact_at_the_ends_of_its_range():
    for m, n, k in SIZES + EMPTY:
        a, b = (rng.choice(np.array([-128, -128, 127, 3], np.int8), shape) for shape in ((m, k), (k, n)))
        found = ops.matmul(a, b)
        assert found.dtype == np.int32
        np.testing.assert_array_equal(found, a.astype(np.int64) @ b)


def test_matmul_broadcasts_as_numpy_does():
    pairs = [
        ((3, 20, 9), (3, 9, 18)),
        ((2, 1, 19, 9), (3, 9, 5)),
        ((2, 9), (4, 9, 5)),
        ((9,), (2, 9, 5)),
        ((2, 3, 5, 9), (9, 4)),
        ((9,), (9, 4)),
        ((0, 20, 9), (1, 9, 4)),
        ((5, 30, 9), (9,)),
        ((9,), (9,)),
    ]
    for left, right in pairs:
        a, b = normal(*left), normal(*right)
        expected = np.asarray(wide(a) @ wide(b))
        assert_close(ops.matmul(a, b), expected)
        assert_close(ops.matmul(torch.from_numpy(a), torch.from_numpy(b)).numpy(), expected)
        assert_close(ops.matmul(a, b, out=np.empty(expected.shape[::-1], np.float32).T), expected)
    a, b = normal(20, 18)[::-1, ::2], normal(9, 7)[:, ::-1]
    assert_close(ops.matmul(a, b), wide(a) @ wide(b))


def test_one_row_a_few_and_many_each_compile_once(monkeypatch):
    for m in (1, 2, 25):
        ops.matmul(normal(m, 3), normal(3, 4))
    monkeypatch.setattr("tilewright.driver.variants.tuned_requests", None)
    for m in (1, 7, 99):
        assert ops.matmul(normal(m, m + 1), normal(m + 1, 31)).shape == (m, 31)


@pytest.mark.parametrize(("name", "instruction"), [("cascadelake", "vpdpwssd"), ("neoverse-n1", "sdot")])
def test_int8_uses_the_targets_dot_product(name, instruction):
    cpu = cpu_target(f"cpu:{name}")
    func = select(backend_for(cpu).library.by_sizes(gemm_function(Gemm("int8", "int8", weight_axes="kn"))), m=100)
    assert instruction in tw.jit(func, cpu).source("asm")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.matmul(normal(2, 3), normal(4, 5)), r"`a` has shape \(2, 3\) and `b` has shape \(4, 5\)"),
        (lambda: ops.matmul(normal(2, 1, 3), normal(3, 3, 5)), "do not broadcast"),
        (lambda: ops.matmul(normal(2, 3), wide(normal(3, 5))), "`a` has dtype float32 and `b` has dtype float64"),
        (lambda: ops.matmul(np.eye(2, dtype=int), np.eye(2, dtype=int)), "`a` has dtype int64"),
        (lambda: ops.matmul([[1.0]], normal(1, 1)), "got list"),
        (lambda: ops.matmul(normal(2, 3), normal(3, 5), out=normal(5, 2)), r"\(5, 2\) and `result` has shape \(2, 5\)"),
        (
            lambda: ops.matmul(normal(2, 3), normal(3, 5), out=np.empty((2, 5))),
            "float64 and `result` has dtype float32",
        ),
        (lambda: ops.linear(normal(2, 3), ops.pack(normal(3, 4))), r"\(2, 3\) and `weight` has shape \(3, 4\)"),
        (lambda: ops.linear(normal(2, 3), normal(4, 3), normal(3)), r"`bias` has shape \(3,\)"),
        (lambda: ops.linear(normal(2, 3), normal(4, 3), residual=normal(4)), r"`residual` has shape \(4,\)"),
        (lambda: ops.linear(normal(2, 3), normal(4, 3), activation="tanh"), "relu, gelu, gelu_tanh, silu"),
        (lambda: ops.pack(normal(3)), r"expected \[out, in\]"),
        (lambda: ops.pack(normal(3, 3), "int4"), "int4"),
        (lambda: ops.pack(np.array([[1.0], [np.nan]]), "int8"), "row 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(tw.ArgumentError, match=message):
        call()


@pytest.mark.parametrize("mask", [None, "bool", "float32"])
def test_unrolled_register_tiles_do_not_spill(mask):
    cpu = cpu_target("cpu:znver3")
    assembly = tw.jit(prefill_function(Attention("float32", 32, 32, 1, False, mask), cpu, 2), cpu).source("asm")
    loops = [body for _, body in re.findall(r"(\.LBB\w+):((?:(?!\.LBB).)*)\1\n", assembly, re.S)]
    tiles = [body for body in loops if body.count("vfmadd231") == 48]
    assert len(tiles) == 2 and not any("(%rsp)" in body for body in tiles)
