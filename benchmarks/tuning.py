"""The tuner's targets. Run it on a quiet machine; it uses a store of its own.

python benchmarks/tuning.py                      # budget=10 against tw.jit on three shapes: 40 s
python benchmarks/tuning.py --long --shape odd   # against a 200 s search: 215 s for each shape
python benchmarks/tuning.py --bad-start          # 35 s
python benchmarks/tuning.py --gains              # skinny, odd and convolution shapes: 12 s for each
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from functools import partial

import tilewright as tw
from tilewright import script as T
from tilewright.tuning.checking import example_arguments
from tilewright.tuning.timer import interleaved


def matmul(m, n, k):
    @T.prim_func
    def matmul(A: T.Buffer((m, k), "float32"), B: T.Buffer((k, n), "float32"), C: T.Buffer((m, n), "float32")):
        for i, j, r in T.grid(m, n, k):
            with T.block("C"):
                vi, vj, vr = T.axis.remap("SSR", [i, j, r])
                with T.init():
                    C[vi, vj] = 0.0
                C[vi, vj] = C[vi, vj] + A[vi, vr] * B[vr, vj]

    return matmul


def convolution(side, channels, filters):
    @T.prim_func
    def convolution(
        X: T.Buffer((side + 2, side + 2, channels), "float32"),
        W: T.Buffer((3, 3, channels, filters), "float32"),
        Y: T.Buffer((side, side, filters), "float32"),
    ):
        for h, w, f, r, s, c in T.grid(side, side, filters, 3, 3, channels):
            with T.block("C"):
                vh, vw, vf, vr, vs, vc = T.axis.remap("SSSRRR", [h, w, f, r, s, c])
                with T.init():
                    Y[vh, vw, vf] = 0.0
                Y[vh, vw, vf] = Y[vh, vw, vf] + X[vh + vr, vw + vs, vc] * W[vr, vs, vc, vf]

    return convolution


SHAPES = {
    "square": partial(matmul, 1024, 1024, 1024),
    "skinny": partial(matmul, 8, 4096, 1024),
    "odd": partial(matmul, 509, 383, 771),
    "tall": partial(matmul, 4096, 24, 512),
    "small": partial(matmul, 100, 100, 100),
    "convolution": partial(convolution, 56, 64, 64),
    "deep-convolution": partial(convolution, 14, 256, 256),
}
BAD_START = {"C.mr": 1, "C.nr": 8, "C.mc": 8, "C.nc": 16, "C.kc": 16}


def empty_store(folder):
    os.environ["XDG_DATA_HOME"] = tempfile.mkdtemp(dir=folder)


def search(func, folder, budget, **options):
    empty_store(folder)
    began = time.perf_counter()
    result = tw.tune(func, budget, **options)
    took, usual = time.perf_counter() - began, result.default.parameters
    changes = {
        k: f"{usual.get(k)}->{v}" for k, v in (result.winner or result.default).parameters.items() if usual.get(k) != v
    }
    print(f"  budget {budget:g}: returned in {took:.1f} s (target: {budget + 2:g}); {result.reason}")
    print(f"    {dict(Counter(trial.status for trial in result.trials))}; changes: {changes}")
    return result


def speed(func, ours, theirs):
    arguments = example_arguments(func)
    timings = interleaved(
        {"ours": partial(ours, *arguments), "theirs": partial(theirs, *arguments)}, rounds=15, seconds=0.02
    )
    ratios = timings["ours"].speedup_over(timings["theirs"])
    return f"{ratios.median:.3f}× ± {ratios.spread:.1%} ({1e3 * timings['ours'].median:.3f} ms)"


def against_jit(func, folder, options):
    empty_store(folder)
    automatic = tw.jit(func)
    quick = search(func, folder, options.budget)
    print(f"  tuned against tw.jit: {speed(func, quick.kernel, automatic)} (target: at least 1, within noise)")
    tw.jit(func)
    began = time.perf_counter()
    tw.jit(func)
    print(f"  tw.jit from the store and the disk cache: {1e3 * (time.perf_counter() - began):.1f} ms (target: 50)")
    if options.long:
        thorough = search(func, folder, options.long_budget, seed=1)
        print(f"  short search against long: {speed(func, quick.kernel, thorough.kernel)} (target: at least 0.95)")


def from_bad_start(func, folder, options):
    result = search(func, folder, 3 * options.budget, start=BAD_START)
    # The automatic schedule is the yardstick here, so it does not count as something that the search found.
    found = [t.speedup for t in result.trials if t.speedup and t.parameters != result.default.parameters]
    reached = result.speedup if result.winner else max(found, default=0)
    first = result.trials[0].speedup if result.trials else None
    print(f"  against tw.jit: started at {first or 0:.3f}×, reached {reached:.3f}× (target: 0.9)")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--long", action="store_true", help="also compare with a long search")
    parser.add_argument("--bad-start", action="store_true", help="start from bad parameters, with 3 times the budget")
    parser.add_argument("--gains", action="store_true", help="use every shape but the square one")
    parser.add_argument("--shape", action="append", choices=SHAPES, help="use only these shapes")
    parser.add_argument("--budget", type=float, default=10)
    parser.add_argument("--long-budget", type=float, default=200)
    options = parser.parse_args()
    usual = list(SHAPES)[1:] if options.gains else list(SHAPES)[: 1 if options.bad_start else 3]
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.shape or usual:
            print(name, SHAPES[name].args)
            (from_bad_start if options.bad_start else against_jit)(SHAPES[name](), folder, options)


if __name__ == "__main__":
    main()
