"""The compiler's speed targets. Run `python benchmarks/compiler.py [PART ...]` on a quiet machine."""

import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright import script as T
from tilewright.tuning.timer import interleaved, measure

EXAMPLES = Path(__file__).parent.parent / "examples"
SHAPES = [(256, 256, 256), (1024, 1024, 1024), (2048, 2048, 2048), (128, 3072, 768), (257, 769, 515), (4096, 64, 64)]
OTHER_SHAPES = [
    (64, 64, 64),
    (500, 500, 500),
    (1, 4096, 4096),
    (8, 4096, 4096),
    (48, 2048, 1024),
    (512, 768, 3072),
    (3000, 10, 1000),
    (1500, 1300, 37),
    (96, 96, 8192),
]
RANDOM = np.random.default_rng(0)
# OpenBLAS's threads spin for about a tenth of a second after a call.
PAUSE = 0.15


def product(m, n, k, transposed=True, dtype="float32", total="float32"):
    shape, element = ("(n, k)", "B[j, r]") if transposed else ("(k, n)", "B[r, j]")
    source = f"""
    def product(A: T.Buffer((m, k), dtype), B: T.Buffer({shape}, dtype),
                C: T.Buffer((m, n), total), D: T.Buffer((m, n), total)):
        for i, j in T.grid(m, n):
            s = T.cast(0, total)
            for r in range(k):
                s += T.cast(A[i, r], total) * T.cast({element}, total)
            D[i, j] = s + C[i, j]
    """
    return T.parse(source, locals())


def floats(*shapes):
    return [RANDOM.standard_normal(shape, np.float32) for shape in shapes]


def compare(label, ours, theirs, target=""):
    """Print and return how many times faster `ours` is."""
    times = interleaved({"ours": ours, "theirs": theirs}, rounds=5, seconds=0.08, pause=PAUSE)
    ratio = times["ours"].speedup_over(times["theirs"])
    print(
        f"{label:40} {times['ours'].median * 1e3:9.3f} ms  {ratio.median:5.2f}× ±{ratio.spread:4.0%}  {target}",
        flush=True,
    )
    return ratio.median


def _against_numpy(m, n, k, transposed):
    a, b, c, d = floats((m, k), (n, k) if transposed else (k, n), (m, n), (m, n))
    kernel, right = tw.jit(product(m, n, k, transposed)), b.T if transposed else b
    kernel(a, b, c, d)
    np.testing.assert_allclose(d, a.astype(float) @ right + c, atol=1e-4 * k**0.5)
    return compare(
        f"{'A·Bᵀ' if transposed else 'A·B'} + C, {m}×{n}×{k}", lambda: kernel(a, b, c, d), lambda: a @ right + c
    )


def gemm(shapes=SHAPES):
    for transposed in (True, False):
        ratios = [_against_numpy(*shape, transposed) for shape in shapes]
        print(
            f"geometric mean {statistics.geometric_mean(ratios):.2f}× NumPy (target 1.0), "
            f"least {min(ratios):.2f}× (target 0.85)"
        )


def other_shapes():
    gemm(OTHER_SHAPES)


def int8():
    a, b = RANDOM.integers(-128, 128, (2, 1024, 1024), np.int8)
    c, d = np.zeros((2, 1024, 1024), np.int32)
    x, y, z = floats(*[(1024, 1024)] * 3)
    kernel = tw.jit(product(1024, 1024, 1024, dtype="int8", total="int32"))
    kernel(a, b, c, d)
    np.testing.assert_array_equal(d, a.astype(float) @ b.T.astype(float))
    compare("int8 1024³ against NumPy's float32", lambda: kernel(a, b, c, d), lambda: x @ y.T + z, "target 1.0")


def symbolic():
    for m, n, k in [(8, 4096, 4096), (128, 3072, 768), (257, 769, 515), (1024, 1024, 1024), (4096, 64, 64)]:
        arrays = floats((m, k), (n, k), (m, n), (m, n))
        any_m, fixed = tw.jit(product(T.int64(), n, k)), tw.jit(product(m, n, k))
        compare(
            f"symbolic M against fixed, {m}×{n}×{k}",
            lambda f=any_m, a=arrays: f(*a),
            lambda f=fixed, a=arrays: f(*a),
            "target 0.91",
        )


def _rows_at(kernels, m, n):
    x, y, w = floats((m, n), (m, n), (n,))

    def softmax():
        e = np.exp(x - x.max(1, keepdims=True))
        return e / e.sum(1, keepdims=True)

    def rms_norm():
        return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * w

    for theirs, arguments in ((softmax, (x, y)), (rms_norm, (x, w, y))):
        kernel = tw.jit(kernels[theirs.__name__])
        kernel(*arguments)
        np.testing.assert_allclose(y, theirs(), rtol=1e-4)
        compare(f"{theirs.__name__} {m}×{n}", lambda f=kernel, a=arguments: f(*a), theirs, "target 3.0")


def rows():
    for shape in ((512, 768), (4096, 4096)):
        _rows_at(runpy.run_path(str(EXAMPLES / "rows.py")), *shape)


def beyond_blas():
    kernels = runpy.run_path(str(EXAMPLES / "beyond_blas.py"))
    a, b, c, d = floats(*[(1024, 1024)] * 4)
    ours = tw.jit(product(1024, 1024, 1024))
    for name in ("l2_distance", "min_plus"):
        kernel = tw.jit(kernels[name])
        compare(f"{name} 1024³ against our GEMM", lambda f=kernel: f(a, b, d), lambda: ours(a, b, c, d), "target 0.40")
    packed = RANDOM.integers(0, 256, (4096, 2048), np.uint8)
    scale, x, y = floats((4096, 128), (4096,), (4096,))
    weights = (np.stack([packed & 15, packed >> 4], -1).reshape(4096, 4096) - np.float32(8)) * scale.repeat(32, 1)
    kernel = tw.jit(kernels["int4_matvec"])
    kernel(packed, scale, x, y)
    np.testing.assert_allclose(y, weights.astype(float) @ x, atol=0.01)
    compare(
        "int4 4096×4096 against NumPy's float32", lambda: kernel(packed, scale, x, y), lambda: weights @ x, "target 3.0"
    )


def overheads():
    script = f"""
import runpy, time, tilewright as tw
func = runpy.run_path({str(EXAMPLES / "matmul_bias.py")!r})["matmul_bias"]
start = time.perf_counter(); tw.jit(func); print(time.perf_counter() - start)
"""
    with tempfile.TemporaryDirectory() as folder:
        for label in ("cold jit {:.0f} ms (target 2000)", "jit from the disk cache {:.0f} ms (target 50)"):
            seconds = subprocess.check_output(
                [sys.executable, "-c", script], env={**os.environ, "TILEWRIGHT_CACHE_DIR": folder}
            )
            print(label.format(1e3 * float(seconds)))
    kernel, (a, b, c, d) = tw.jit(product(16, 16, 16)), floats(*[(16, 16)] * 4)
    print(f"call on 16×16 arrays {measure(lambda: kernel(a, b, c, d)).median * 1e6:.2f} µs (target 5)")


def scaling():
    for count in (10, 10, 100):
        lines = ["def chain(X0: T.Buffer((64, 256)), Y: T.Buffer((64, 256))):"]
        for n in range(1, count // 2 + 1):
            target = "Y" if n == count // 2 else f"X{n}"
            lines += [
                f"    S{n} = T.alloc_buffer((64,))",
                f"    X{n} = T.alloc_buffer((64, 256))",
                "    for i, j in T.grid(64, 256):",
            ]
            lines += [
                f"        with T.block('sum{n}'):",
                "            a, b = T.axis.remap('SR', [i, j])",
                "            with T.init():",
            ]
            lines += [
                f"                S{n}[a] = {time.time()}",
                f"            S{n}[a] += X{n - 1}[a, b]",
                "    for i, j in T.grid(64, 256):",
            ]
            lines += [f"        {target}[i, j] = X{n - 1}[i, j] / S{n}[i]"]
        func, start = T.parse("\n".join(lines)), time.perf_counter()
        schedule = tw.auto_schedule(func)
        middle = time.perf_counter()
        tw.compile(schedule)
        print(f"{count} blocks: scheduled in {middle - start:.2f} s, compiled in {time.perf_counter() - middle:.2f} s")


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (gemm, other_shapes, int8, symbolic, rows, beyond_blas, overheads, scaling)
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
