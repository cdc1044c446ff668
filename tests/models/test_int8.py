import numpy as np
import pytest
from models.kit import kinds, noise, parsed, reference

import tilewright as tw
from tilewright import script as T

FIXED = "linear (float[30, 40] x) => (float[30, 24] y) { y = MatMul(x, w) }"


def linear(weight, **options):
    k, n = weight.shape
    text = f"linear (float[m, {k}] x) => (float[m, {n}] y) {{ y = MatMul(x, w) }}"
    return tw.compile_model(parsed(text, w=weight), activations="int8", **options)


@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64-v3"])
def test_rows_that_fit_in_bytes_do_not_saturate(target):
    if tw.hardware.cpu_target(target).why_not_runnable():
        pytest.skip("this CPU cannot run it")
    signs = np.sign(noise(1001, 70))
    signs[:, :2] = [1, -1]
    model = linear(signs * np.float32(3), target=target)
    assert kinds(model) == ["quantise", "linear int8"]
    levels = np.array([0, 1, -1, 1e30, -1e-30, 255], np.float32)[:, None]
    for m in (1, 6, 41):
        x = np.resize(levels, (m, 1)) * (noise(m, 1001) > -1)
        np.testing.assert_allclose(model(x)[0], x.astype(float) @ signs * 3, rtol=1e-4)


def test_each_row_has_its_own_scale_and_keeps_its_own_nan():
    weight, x = noise(150, 300), noise(40, 150) * np.logspace(-20, 20, 40, dtype=np.float32)[:, None]
    x[3, 7], x[4, 149], x[5, 0], x[6, 1] = np.nan, np.inf, -np.inf, -np.nan
    (found,), is_finite = linear(weight)(x), np.isfinite(x).all(axis=1)
    assert np.isnan(found[~is_finite]).all()
    expected = x[is_finite].astype(float) @ weight
    assert (np.linalg.norm(found[is_finite] - expected, axis=1) < 0.025 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize(
    ("producer", "k", "expected"),
    [
        ("h = LayerNormalization(x, gain, gain)", 37, ["reduction"]),
        ("h = Softmax(x)", 37, ["reduction"]),
        ("s = Sigmoid(x)  h = Mul(s, x)", 37, ["elementwise"]),
        ("t = Transpose<perm = [1, 0, 2]>(x)  h = Add(t, gain)", 37, None),
        ("h = Softmax<axis = 1>(x)", 37, None),
        ("r = Relu(x)  h = Concat<axis = 2>(r, x)", 74, None),
        ("r = Relu(x)  h = Slice(r, starts, ends, last)", 30, None),
    ],
)
def test_the_kernel_that_makes_whole_rows_quantises_them(producer, k, expected):
    text = f"g (float[a, b, 37] x) => (float[c, d, {k}] h, float[c, d, 50] y) {{ {producer}  y = MatMul(h, w) }}"
    source = parsed(text, w=(weight := noise(k, 50)), gain=noise(37), starts=[3], ends=[33], last=[2])
    model, alone = tw.compile_model(source, activations="int8"), linear(weight)
    assert expected is None or kinds(model) == [*expected, "linear int8"]
    assert not any("stays scalar" in call.cases[-1][1].explain() for call in alone._variants[0].program.calls)
    for rows in [(1, 1), (3, 11)]:
        made, found = model(x := noise(*rows, 37))
        np.testing.assert_allclose(made, reference(source, x)[0], atol=1e-5)
        np.testing.assert_allclose(found.reshape(-1, 50), alone(np.array(made).reshape(-1, k))[0], atol=1e-5)


def test_an_export_has_a_build_for_vnni_and_gives_the_same_results(tmp_path):
    model, x = tw.compile_model(parsed(FIXED, w=noise(40, 24)), activations="int8"), noise(30, 40)
    tw.export(model, tmp_path / "linear.twk")
    np.testing.assert_allclose(tw.load(tmp_path / "linear.twk")(x)[0], model(x)[0], rtol=1e-5, atol=1e-5)


def test_plain_loops_over_unsigned_and_signed_bytes_are_exact_with_vnni():
    @T.prim_func
    def product(A: T.Buffer((37, 70), "uint8"), B: T.Buffer((70, 50), "int8"), C: T.Buffer((37, 50), "int32")):
        for i, j in T.grid(37, 50):
            C[i, j] = 0
            for k in range(70):
                C[i, j] += T.int32(A[i, k]) * T.int32(B[k, j])

    assert "vpdpbusd" in tw.jit(product, target="cpu:icelake-server").source("asm")
    assert "vpmaddubsw" not in tw.jit(product, target="cpu:haswell").source("asm")
    random = np.random.default_rng(0)
    a, b = random.choice([0, 1, 255], (37, 70)).astype(np.uint8), random.choice([-128, 127], (70, 50)).astype(np.int8)
    tw.jit(product)(a, b, c := np.empty((37, 50), np.int32))
    np.testing.assert_array_equal(c, a.astype(int) @ b)


@pytest.mark.parametrize("start", [0, 1])
def test_a_promise_about_pairs_counts_only_for_those_pairs(start):
    @T.prim_func
    def product(A: T.Buffer((4,), "uint8"), B: T.Buffer((8, 6), "int8"), C: T.Buffer((8,), "int32")):
        T.func_attr({"pair_sums": {"B": 128}})
        for j, k in T.grid(8, 4):
            C[j] += T.int32(A[k]) * T.int32(B[j, start + k])

    sch = tw.Schedule(product)
    sch.tensorize(sch.get_loops(sch.get_block("C"))[0], "dot_8x4_uint8_int8")
    assert ("vpmaddubsw" in tw.compile(sch, "cpu:haswell").source("asm")) == (start == 0)
    a, b = np.full(4, 255, np.uint8), np.tile(np.array([1, 127, 127, -128, -128, 0], np.int8), (8, 1))
    tw.compile(sch)(a, b, c := np.zeros(8, np.int32))
    np.testing.assert_array_equal(c, b[:, start : start + 4] @ a.astype(int))


def test_a_lone_large_weight_keeps_eight_bits_without_vnni():
    if tw.hardware.cpu_target("cpu:x86-64-v3").why_not_runnable():
        pytest.skip("this CPU cannot run it")
    weight = np.random.default_rng(0).integers(-63, 64, (41, 24)).astype(np.float32)
    weight[6], weight[7], weight[40] = 127, -127, 127
    x = (noise(30, 41) > 0).astype(np.float32)
    np.testing.assert_allclose(linear(weight, target="cpu:x86-64-v3")(x)[0], x @ weight, rtol=1e-4, atol=1e-3)


def test_its_products_are_tuned_on_weights_within_their_range():
    if tw.hardware.cpu_target("cpu:x86-64-v3").why_not_runnable():
        pytest.skip("this CPU cannot run it")
    model, x = linear(noise(40, 24), target="cpu:x86-64-v3"), noise(30, 40)
    (before,) = model(x)
    (result,) = tw.tune(model, 1, args=(x,), max_trials=1)
    assert result.sizes["m"] == 30
    np.testing.assert_array_equal(model(x)[0], before)
