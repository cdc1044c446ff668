import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from resharding.support import host_devices

import tilewright as tw
from tilewright import script as T
from tilewright.integrations.jax import function

pytestmark = pytest.mark.usefixtures("devices")


@pytest.fixture(scope="module")
def devices():
    return host_devices()


def wrapped(text):
    return function(tw.compile(T.parse(f"@T.prim_func\n{text}")))


@pytest.fixture(scope="module")
def matmul():
    return wrapped("""
def matmul(a: T.handle, b: T.handle, c: T.handle):
    m, n, k = T.int64(), T.int64(), T.int64()
    A = T.match_buffer(a, (m, k))
    B = T.match_buffer(b, (k, n))
    C = T.match_buffer(c, (m, n))
    for i in T.parallel(m):
        for j in range(n):
            C[i, j] = T.float32(0)
            for r in range(k):
                C[i, j] = C[i, j] + A[i, r] * B[r, j]
""")


@pytest.fixture(scope="module")
def axpy():
    return wrapped("""
def axpy(Y: T.Buffer((8,), "float32"), alpha: T.float32, X: T.Buffer((8,), "float32")):
    for i in range(8):
        Y[i] = Y[i] + alpha * X[i]
""")


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_inside_jit_it_is_one_call_with_no_copies(matmul):
    a, b = random(33, 17), random(17, 5)
    compiled = jax.jit(matmul).lower(a, b).compile()
    np.testing.assert_allclose(compiled(a, b), a @ b, atol=1e-5)
    assert re.findall(r" ([a-z-]+)\(", compiled.as_text().split("ENTRY")[1]) == ["parameter"] * 2 + ["custom-call"]
    assert compiled.memory_analysis().temp_size_in_bytes == 0


def test_eagerly_between_other_operations_and_under_vmap(matmul):
    a, b = random(3, 4, 6), random(6, 2)
    np.testing.assert_allclose(matmul(a[0], b), a[0] @ b, atol=1e-5)
    np.testing.assert_allclose(jax.jit(lambda x, y: matmul(y.T, x.T).T + 1)(a[0], b), a[0] @ b + 1, atol=1e-5)
    np.testing.assert_allclose(jax.vmap(matmul, (0, None))(a, b), a @ b, atol=1e-5)
    assert matmul(a[0, :0], b).shape == (0, 2)
    np.testing.assert_array_equal(matmul(a[0, :, :0], b[:0]), np.zeros((4, 2)))


def test_inside_shard_map(matmul, axpy, devices):
    mesh = jax.sharding.Mesh(np.array(devices[:8]), ("k",))
    a, b = random(16, 64), random(64, 24)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(jax.P(None, "k"), jax.P("k")), out_specs=jax.P())
    def product(a, b):
        return jax.lax.psum(matmul(a, b), "k")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("k"), out_specs=jax.P("k"))
    def scaled(x):
        return axpy(jax.lax.axis_index("k"), x) + axpy(2.0, x)

    np.testing.assert_allclose(product(a, b), a @ b, atol=1e-4)
    np.testing.assert_allclose(scaled(a[0]), a[0] * (np.arange(64) // 8 + 2), atol=1e-5)


def test_an_output_that_is_read_starts_from_its_argument_or_from_zero(axpy):
    x, y = jnp.asarray(random(8)), jnp.arange(8.0)
    np.testing.assert_allclose(axpy(y, 2.0, x), np.arange(8) + 2 * random(8), atol=1e-6)
    np.testing.assert_array_equal(y, np.arange(8))
    np.testing.assert_array_equal(axpy(2.0, x), 2 * random(8))
    np.testing.assert_allclose(jax.jit(lambda v: axpy(v + 1, 2.0, v + 1))(x), 3 * (random(8) + 1), atol=1e-6)
    donated = y + 0
    address = donated.unsafe_buffer_pointer()
    assert jax.jit(axpy, donate_argnums=0)(donated, 2.0, x).unsafe_buffer_pointer() == address


def test_elements_that_a_kernel_skips_are_zero():
    evens = wrapped("""
def evens(X: T.Buffer((4096,), "int32"), Y: T.Buffer((4096,), "int32")):
    for i in range(2048):
        Y[2 * i] = X[i]
""")
    x = np.arange(4096, dtype=np.int32)
    assert "output_operand_aliases" in jax.jit(evens).lower(x).as_text()
    np.testing.assert_array_equal(evens(x), np.where(x % 2, 0, x // 2))


def test_scalars_and_several_outputs():
    echo = wrapped("""
def echo(a: T.int32, b: T.uint32, c: T.float64, d: T.bool, I: T.Buffer((3,), "int32"), F: T.Buffer((), "bfloat16")):
    I[0] = a
    I[1] = T.cast(b // T.uint32(2), "int32")
    I[2] = T.if_then_else(d, T.cast((c - T.float64(1)) * T.float64(2**40), "int32"), 0)
    F[()] = T.cast(c, "bfloat16")
""")
    ints, real = echo(-7, 2**32 - 2, 1 + 2**-38, True)
    assert (ints.tolist(), real.dtype, float(real)) == ([-7, 2**31 - 1, 4], jnp.bfloat16, 1.0)
    ints, real = jax.jit(echo)(np.int8(-7), np.uint32(2**32 - 2), 1 + 2**-20, True)
    assert ints.tolist() == [-7, 2**31 - 1, 2**20]
    with jax.enable_x64(True):
        assert jax.jit(echo)(np.int32(1), np.uint32(2), 1 + 2**-38, True)[0].tolist() == [1, 1, 4]
    with pytest.raises(tw.ArgumentError, match="`a`: expected a scalar of type int32"):
        jax.jit(echo)(1.5, np.uint32(2), 1.0, True)


def test_an_output_shape_that_the_inputs_do_not_give():
    iota = wrapped("""
def iota(y: T.handle):
    n = T.int64()
    Y = T.match_buffer(y, (n,), "int32")
    for i in range(n):
        Y[i] = T.cast(i, "int32")
""")
    assert iota(out_shape=(5,)).tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(tw.ArgumentError, match="do not give `n`"):
        iota()
    with pytest.raises(tw.ArgumentError, match="out_shape"):
        iota(out_shape=5)


def test_a_failed_bounds_check_is_an_error_with_its_line():
    take = wrapped("""
def take(X: T.Buffer((4,), "float32"), I: T.Buffer((2,), "int32"), Y: T.Buffer((2,), "float32")):
    for i in range(2):
        Y[i] = X[I[i]]
""")
    x = jnp.arange(4.0)
    with pytest.raises(Exception, match=r"(?s)INVALID_ARGUMENT.*9.*`X`.*Y\[i\] = X\[I\[i\]\]"):
        take(x, jnp.array([1, 9])).block_until_ready()
    assert take(x, jnp.array([1, 3])).tolist() == [1, 3]


def test_bad_arguments_are_refused_while_tracing(matmul):
    a = random(4, 4)
    for arguments, message in [
        ((a,), r"expected 2 arguments \(A, B\)"),
        ((a, random(5, 4)), r"`B`: expected shape \(4, 4\)"),
        ((a, a[0]), "`B`: expected shape"),
        ((a, a.astype(np.int32)), "`B`: expected dtype float32, got int32"),
        ((a, [1.0]), "`B`: expected an array"),
    ]:
        with pytest.raises(tw.ArgumentError, match=message):
            jax.eval_shape(matmul, *arguments)
    with pytest.raises(tw.ArgumentError, match="expected a kernel"):
        function(len)
    wide = wrapped('def wide(X: T.Buffer((1,), "float64"), Y: T.Buffer((1,), "float64")):\n    Y[0] = X[0]')
    with pytest.raises(tw.ArgumentError, match="jax_enable_x64"):
        wide(np.ones(1))
