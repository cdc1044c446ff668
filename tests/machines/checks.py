"""Tests that need `plugin.py`. `slice.txt` adds ordinary tests to them."""

import re
from collections import Counter
from random import Random

import ml_dtypes
import numpy as np
import pytest
import torch
from compiler.kit import matmul
from compiler.test_maths import table
from fuzz import irregular, trial
from maths_kit import FORMULAS, arguments, errors
from models.kit import parsed
from models.tiny import convolutional
from tuning.test_shipping import PROGRAM, gather, parallel_double
from tuning.test_shipping import matmul as shipped_matmul

import tilewright as tw
from machines.emulators import Qemu
from tilewright import script as T
from tilewright.backends import backend_for
from tilewright.hardware import cpu_target

INT8_INSTRUCTIONS = {"cortex-a72": "mla", "neoverse-n1": "sdot", "neoverse-v2": "smmla", "tigerlake": "vpdpwssd"}


def products(dtype, total):
    """Uneven sizes: under the rules' own choices, with a reduction in several chunks, and under random choices."""
    for seed, (m, n, k) in enumerate([(67, 53, 1100), (27, 19, 35), (33, 50, 130)]):
        knobs = irregular.RandomKnobs(Random(seed)) if seed else None
        sch, _ = backend_for(cpu_target()).schedule(matmul(m, n, k, dtype=dtype, total=total), 3, knobs)
        yield tw.compile(sch), seed == 0, (m, k), (n, k), np.full((m, n), 7, total)


def test_int8_products_are_exact_with_this_cpus_instruction():
    random = np.random.default_rng(0)
    for kernel, is_default, *shapes, c in products("int8", "int32"):
        a, b = (random.choice(np.array([-128, -128, 127, 3, -77], np.int8), shape) for shape in shapes)
        kernel(a, b, c, d := np.empty_like(c))
        np.testing.assert_array_equal(d, a.astype(np.int64) @ b.T + c)
        assert not is_default or INT8_INSTRUCTIONS[cpu_target().name] in kernel.source("asm")


def test_many_quantised_rows_use_this_cpus_instruction():
    cpu, random = cpu_target(), np.random.default_rng(0)
    weight, x = random.integers(-1, 2, (70, 37)).astype(np.float32), random.integers(0, 2, (45, 70)).astype(np.float32)
    model = tw.compile_model(
        parsed("f (float[45, 70] x) => (float[45, 37] y) { y = MatMul(x, w) }", w=weight), activations="int8"
    )
    np.testing.assert_allclose(model(x)[0], x @ weight, atol=2e-3)
    ((_, kernel),) = model._variants[0].program.calls[-1].cases
    assert {**INT8_INSTRUCTIONS, "tigerlake": "vpdpbusd"}[cpu.name] in kernel.source("asm")


def test_bfloat16_products_keep_infinities_to_their_own_rows_and_columns():
    random = np.random.default_rng(0)
    for kernel, is_default, *shapes, c in products("bfloat16", "float32"):
        a, b = (random.integers(-9, 10, shape).astype(float) for shape in shapes)
        a[-1, -1], a[3, 0], b[-1, -1] = np.inf, np.nan, -np.inf
        kernel(a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16), c, d := np.empty_like(c))
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(d, (a[:, None] * b).sum(axis=2) + c)
        assert not is_default or ("bfmmla" in kernel.source("asm")) == ("bf16" in cpu_target().features)


def test_a_bfloat16_dot_product_placed_by_hand():
    @T.prim_func
    def dots(A: T.Buffer((2,), "bfloat16"), B: T.Buffer((4, 2), "bfloat16"), C: T.Buffer((4,), "float32")):
        for j, k in T.grid(4, 2):
            C[j] += T.float32(A[k]) * T.float32(B[j, k])

    sch = tw.Schedule(dots)
    sch.tensorize(sch.get_loops("C")[0], "dot_4x2_bfloat16")
    a, b, c = np.array([3, -0.5]), np.arange(8.0).reshape(4, 2), np.ones(4, np.float32)
    (kernel := tw.compile(sch))(a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16), c)
    np.testing.assert_array_equal(c, 1 + b @ a)
    assert ("bfdot" in kernel.source("asm")) == ("bf16" in cpu_target().features)


def test_every_elementary_function_is_within_four_ulp(emulator):
    # Bochs 2.7's `vrsqrt14ps` is wrong at odd powers of two.
    formulas = [each for each in FORMULAS if isinstance(emulator, Qemu) or not re.fullmatch(r"x \*\* -\d+\.5", each)]
    x, y = arguments("float32", 60)
    results = np.empty((len(formulas), len(x) // 12, 12), np.float32)
    tw.compile(table(formulas, "float32", 12))(x.reshape(-1, 12), y.reshape(-1, 12), results)
    for formula, got in zip(formulas, results, strict=True):
        assert errors(formula, x, y, got.ravel()).max() <= 4, formula


def test_a_failed_index_check_comes_back():
    @tw.jit
    def lookup(A: T.Buffer((8,)), Index: T.Buffer((40,), "int32"), B: T.Buffer((40,))):
        for i in range(40):
            B[i] = A[Index[i]]

    index = np.arange(40, dtype=np.int32) % 8
    index[37] = 99
    with pytest.raises(tw.BoundsError, match="99"):
        lookup(np.ones(8, np.float32), index, np.empty(40, np.float32))


def test_random_schedules():
    assert sum((trial.run_trial(seed, "cpu") for seed in range(1000, 1025)), Counter())["vectorize"]


def test_irregular_loops():
    assert sum((irregular.run_trial(seed, "cpu") for seed in range(1000, 1030)), Counter())["vectorize"]


def test_an_exported_model_is_loaded_and_run(tmp_path):
    module, x = convolutional()
    tw.export(tw.compile_model(module, x), tmp_path / "net.twk", [cpu_target()])
    torch.testing.assert_close(tw.load(tmp_path / "net.twk")(x)[0], module(x), rtol=1e-4, atol=1e-4)


def test_a_cross_built_export_runs_from_c_on_its_own_threads(emulator):
    if not isinstance(emulator, Qemu):
        pytest.skip("threads need an operating system")
    tw.export([shipped_matmul, gather], emulator.folder / "model.twk", [cpu_target()], threads=2, c=True)
    tw.export(parallel_double(), emulator.folder / "other.twk", [cpu_target()], threads=2, c=True)
    (emulator.folder / "main.c").write_text(PROGRAM)
    printed = emulator.run_program(emulator.build_program("main", "main.c", "model.o", "other.o")).stdout
    a, b = np.arange(48 * 64).reshape(48, 64) % 7, np.arange(64 * 80).reshape(64, 80) % 5
    np.testing.assert_array_equal(np.array(printed.split(), float), np.append(a @ b, 2 * a[0]))
