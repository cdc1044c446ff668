from functools import partial

import jax
import numpy as np
import pytest
from resharding.support import host_devices

import tilewright as tw
from tilewright.integrations.jax import ops
from tilewright.ops import pack

close = partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-5)


@pytest.fixture(autouse=True)
def devices():
    return host_devices()


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("rows", [(), (3,), (2, 40)])
def test_linear_with_a_packed_weight_as_an_argument(rows):
    x, weight, bias, residual = random(*rows, 24), random(37, 24), random(37), random(*rows, 37)
    layer = jax.jit(lambda x, weight: ops.linear(x, weight, bias, activation="relu", residual=residual))
    close(layer(x, jax.device_put(pack(weight))), np.maximum(x @ weight.T + bias, 0) + residual)


def test_linear_inside_shard_map(devices):
    x, weight = random(5, 64), random(20, 64)
    mesh = jax.sharding.Mesh(np.array(devices[:4]), ("k",))
    layer = jax.shard_map(
        lambda x, w: jax.lax.psum(ops.linear(x, w), "k"), mesh=mesh, in_specs=jax.P(None, "k"), out_specs=jax.P()
    )
    close(jax.jit(layer)(x, weight), x @ weight.T)


def test_matmul_broadcasts():
    a, b = random(2, 1, 5, 7), random(3, 7, 9)
    close(jax.jit(ops.matmul)(a, b), a @ b)


def test_row_operators():
    x, weight, bias = random(2, 3, 50), random(50), random(51)[:50]
    close(jax.jit(ops.softmax)(x), jax.nn.softmax(x))
    close(jax.jit(ops.rms_norm)(x, weight), x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weight)
    close(jax.jit(ops.layer_norm)(x, weight, bias), jax.nn.standardize(x, epsilon=1e-5) * weight + bias)
    assert jax.jit(ops.softmax).lower(x).compile().memory_analysis().temp_size_in_bytes == 0


def test_attention():
    q, (k, v), mask = random(1, 4, 20, 16), random(2, 1, 2, 20, 16), (random(20, 20) > 0) | np.eye(20, dtype=bool)
    expected = jax.nn.dot_product_attention(*(a.swapaxes(1, 2) for a in (q, k, v)), mask=mask, is_causal=True)
    close(jax.jit(partial(ops.attention, causal=True))(q, k, v, mask=mask), expected.swapaxes(1, 2))


def test_bad_arguments():
    x = random(2, 4)
    for call, message in [
        (lambda: ops.linear(x, random(4, 5)), "shape"),
        (lambda: ops.linear(x, x, activation="swish"), "unknown activation"),
        (lambda: ops.softmax([1.0]), "expected a JAX or NumPy array"),
        (lambda: jax.jit(ops.rms_norm)(x, x[0], 1e-6), "eps"),
    ]:
        with pytest.raises(tw.ArgumentError, match=message):
            call()
