"""GGUF's formats against the gguf package, and the integer products that read them."""

import gguf
import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import script as T
from tilewright.hardware import cpu_target
from tilewright.kernels.formats import FORMATS
from tilewright.kernels.packed_rows import rows_function
from tilewright.kernels.panels import fill_panels, parts_of
from tilewright.ops import PackedWeight

RANDOM = np.random.default_rng(0)


def random_blocks(name, n, k):
    """Any bits at all, but for finite scales. Gives the packed weight, and what the gguf package makes of it."""
    form = FORMATS[name]
    blocks = RANDOM.integers(0, 256, (n, k // form.size, form.bytes), np.uint8)
    blocks[0], blocks[1] = 0xFF, 0x80
    for at in form.halves:
        blocks[..., at : at + 2] = RANDOM.normal(size=(n, k // form.size, 1)).astype(np.float16).view(np.uint8)
    parts = [np.zeros(shape, dtype) for dtype, shape in parts_of(n, k, name, 16)]
    fill_panels(parts, name, 0, blocks.reshape(n, -1))
    expected = gguf.quants.dequantize(blocks.reshape(n, -1), gguf.GGMLQuantizationType[name.upper()])
    return PackedWeight((n, k), name, *parts), expected


def whole_numbers(m, k):
    """Activations that 8 bits hold exactly. The first row makes every sum as large as it can be."""
    x = RANDOM.integers(-127, 128, (m, k)).astype(np.float32)
    x[:, ::16], x[0] = -127, 127
    return x


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_equals_the_gguf_package(name):
    packed, expected = random_blocks(name, 48, 512)
    assert packed.nbytes == 48 * 512 // FORMATS[name].size * FORMATS[name].bytes
    np.testing.assert_array_equal(packed.unpack(), expected)
    order, rows = RANDOM.permutation(48), np.empty((48, 512), np.float32)
    tw.jit(rows_function(name, 16))(packed.panels, packed.scale, order, rows)
    np.testing.assert_array_equal(rows, expected[order])


@pytest.mark.parametrize(("name", "m"), [*((name, 131) for name in FORMATS), ("q4_0", 1), ("q8_0", 1), ("q4_k", 1)])
def test_products_are_exact_for_activations_that_fit(name, m):
    (packed, weight), x = random_blocks(name, 37, 512), whole_numbers(m, 512)
    bound = np.abs(x) @ np.abs(weight.T)
    assert (np.abs(tw.ops.linear(x, packed) - x.astype(np.float64) @ weight.T) <= 1e-5 * bound).all()


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_pack_quantises_as_the_gguf_package_does(name):
    weight, kind = RANDOM.normal(size=(21, 96)).astype(np.float32), gguf.GGMLQuantizationType[name.upper()]
    weight[3], weight[4, :32] = 0, np.arange(-16, 16) + 0.5
    weight[4, 0] = 127
    expected = gguf.quants.dequantize(gguf.quants.quantize(weight, kind), kind)
    np.testing.assert_array_equal(tw.ops.pack(weight, name).unpack(), expected)
    weight[17, 5] = np.inf
    with pytest.raises(tw.ArgumentError, match=f"row 17 .* so {name} cannot hold it"):
        tw.ops.pack(weight, name)


def test_any_sizes_with_an_epilogue():
    for rows, n, k in [((2, 3), 19, 45), ((5,), 1, 1), ((4,), 7, 0), ((3,), 0, 40)]:
        x, weight, bias, residual = (
            RANDOM.normal(size=s).astype(np.float32) for s in [(*rows, k), (n, k), n, (*rows, n)]
        )
        packed = tw.ops.pack(weight, "q4_0")
        result = tw.ops.linear(x, packed, bias, activation="relu", residual=residual)
        np.testing.assert_allclose(result, np.maximum(x @ packed.unpack().T + bias, 0) + residual, atol=0.15)


def test_zeros_stay_zeros_and_what_is_not_finite_spreads_along_its_row():
    x = np.zeros((4, 64), np.float32)
    x[1, 3], x[2, 40], x[3] = np.nan, np.inf, 1e-42
    result = tw.ops.linear(x, tw.ops.pack(np.ones((5, 64), np.float32), "q8_0"))
    assert (result[0] == 0).all() and not np.isfinite(result[1:3]).any() and np.abs(result[3]).max() < 1e-36


def dots(prepare, dtype, rows):
    """A user's own product with a weight in panels of 16."""

    @T.prim_func
    def kernel(W: T.Buffer((2, 3, 8, 64), dtype), X: T.Buffer((rows, 3, 32), "int8"), S: T.Buffer((rows, 32))):
        for i, j in T.grid(*S.shape):
            total = 0.0
            for b in range(3):
                dot = T.int32(0)
                for r in range(32):
                    stored = prepare(W[j // 16, b, r // 4, j % 16 * 4 + r % 4])
                    dot += T.int32(stored) * T.int32(T.max(X[i, b, r], -127))
                total += dot * 0.5
            S[i, j] = total

    return kernel


@pytest.mark.parametrize(
    ("target", "dtype", "mask", "instruction", "rows"),
    [
        ("x86-64-v2", "uint8", 15, "pmaddubsw", 1),
        ("x86-64", "uint8", 15, "", 3),
        ("znver3", "uint8", 63, "vpmaddubsw", "m"),
        ("znver3", "int8", -1, "vpsignb", 3),
        ("znver3", "uint8", 255, "vpmaddubsw", 130),
        ("skylake-avx512", "int8", -1, "vpmaddubsw", 3),
        ("alderlake", "uint8", 255, "vpdpbusd", 1),
        ("cascadelake", "uint8", 255, "vpdpbusd", 3),
        ("neoverse-v2", "uint8", 15, "sdot", 3),
    ],
)
def test_a_kernel_gets_exact_dot_products_of_bytes_in_its_own_panels(target, dtype, mask, instruction, rows):
    kernel = tw.jit(dots(lambda w: w & mask, dtype, rows), f"cpu:{target}")
    assert instruction in kernel.source("asm") and "the weight's own panels" in kernel.explain()
    for count in () if cpu_target(f"cpu:{target}").why_not_runnable() else (1, 5) if rows == "m" else (rows,):
        for x in (np.full((count, 96), 127), np.full((count, 96), -128), RANDOM.integers(-128, 128, (count, 96))):
            w, sums = RANDOM.integers(0, 256, (2, 24, 16, 4), np.uint8), np.zeros((count, 32), np.float32)
            w[:, :, 0], w[:, :, 1] = 0xFF, 0x80
            kernel(w.view(dtype).reshape(2, 3, 8, 64), x.astype(np.int8).reshape(-1, 3, 32), sums)
            expected = np.einsum("psjr,isr->ipj", w.view(dtype).astype(int) & mask, x.clip(-127).reshape(-1, 24, 4))
            assert (2 * sums).tolist() == expected.reshape(-1, 32).tolist()


def test_whole_models_take_the_quantised_types():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 20).requires_grad_(False), whole_numbers(3, 64)
    kind = gguf.GGMLQuantizationType.Q4_0
    weight = gguf.quants.dequantize(gguf.quants.quantize(layer.weight.numpy(), kind), kind)
    expected, x = x @ weight.T + layer.bias.numpy(), torch.from_numpy(x)
    np.testing.assert_allclose(tw.compile_model(layer, x, weights="q4_0")(x)[0], expected, atol=1e-3)
    compiled = torch.compile(layer, backend="tilewright", options={"weights": "q4_0"})
    np.testing.assert_allclose(compiled(x), expected, atol=1e-3)
