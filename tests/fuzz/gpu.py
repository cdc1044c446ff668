"""Random programs under random GPU schedules, run in the emulator against the interpreter.

A schedule may be refused, by a primitive or when it is compiled. One that compiles must give the right result, with no
race. The long run is `python -m fuzz.gpu COUNT [FIRST_SEED]`, from the tests folder.
"""

import contextlib
import os
import sys
import tempfile
import traceback
from collections import Counter
from random import Random

import numpy as np

import tilewright as tw
from fuzz.programs import Program
from fuzz.steps import Steps
from fuzz.trial import GUARD, guarded_arguments
from tilewright import script as T
from tilewright.ir.cursor import blocks
from tilewright.testing import verify_trace_roundtrip

TARGET = "cuda-emulator"
MARKS = {"barrier": "bar.sync", "shuffle": "shfl.sync", "cp.async": "cp.async", "mma": "mma.sync", "vector": ".v4."}


class GpuSteps(Steps):
    def _attempt(self, step, *arguments):
        with contextlib.suppress(tw.ScheduleError):
            step(*arguments)

    def bind(self):
        self._sch.bind(self._loop(), self._pick(("blockIdx.x", "blockIdx.y", "threadIdx.x", "threadIdx.y")))

    def set_scope(self):
        self._sch.set_scope(self._block(self._is_local), 0, self._pick(("local", "shared")))

    def pipeline(self):
        self._sch.pipeline(self._loop(), self._pick((2, 3, 4)))

    def _spread(self, block, depth, threads):
        """All the block's threads share the loops below `depth`."""
        sch = self._sch
        if not (loops := sch.get_loops(block)[depth:]):
            return
        _, lanes, run = sch.split(sch.fuse(*loops) if loops[1:] else loops[0], [None, threads, self._pick((1, 2, 4))])
        sch.bind(lanes, "threadIdx.x")
        self._attempt(sch.vectorize, run)

    def _stage(self, block, loop, threads):
        sch = self._sch
        copy = sch.cache_read(block, self._read(block), "shared")
        sch.compute_at(copy, loop)
        self._spread(copy, [sch.get(each).var for each in sch.get_loops(block)].index(sch.get(loop).var) + 1, threads)

    def _bring_near(self, block, loop, threads):
        producer = self._pick(self._sch.get_producers(block))
        self._sch.compute_at(producer, loop)
        self._sch.set_scope(producer, 0, self._pick(("shared", "local")))
        self._spread(producer, 1, threads)

    def _distribute(self, loops):
        sch, lengths = self._sch, [[self._pick((1, 2)), self._pick((2, 3, 4))] for _ in loops]
        pairs = [sch.split(loop, [None, a * b]) for loop, (a, b) in zip(loops, lengths, strict=True)]
        sch.reorder(*(outer for outer, _ in pairs), *(inner for _, inner in pairs))
        sch.bind(pairs[0][0], "blockIdx.x")
        majors, minors = list(range(1, len(loops) + 1)), [self._pick((0, 1)) for _ in loops]
        encoding = [[], lengths, [majors], [minors], majors, [1 - minor for minor in minors]]
        sch.distribute([inner for _, inner in pairs], encoding)

    def launch(self, block):
        """One of the usual ways to put a block on a grid, with random sizes and staging."""
        sch, random = self._sch, self._random
        loops, threads = sch.get_loops(block), self._pick((2, 3, 4, 8, 32, 40, 64))
        count = len(loops) - len(sch.get(block).axes_of("reduce"))
        spatial, reduced = loops[:count], loops[count:]
        if not spatial:
            spatial = [sch.add_unit_loop(self._pick(loops[:1]))]
        if reduced and random.random() < 0.35:
            sch.bind(spatial[0], "blockIdx.x")
            sch.bind(sch.split(reduced[-1], [None, threads])[1], "threadIdx.x")
            return
        if random.random() < 0.2:
            self._distribute(spatial[:2])
            return
        outer, lanes = sch.split(spatial[0], [None, threads])
        sch.bind(outer, "blockIdx.x")
        if reduced and random.random() < 0.8:
            step, _ = sch.split(reduced[0], [None, self._pick((1, 2, 4, 8))])
            sch.reorder(step, lanes, *spatial[1:])
            sch.bind(lanes, "threadIdx.x")
            for _ in range(random.randint(1, 2)):
                self._attempt(self._stage, block, step, threads)
            if random.random() < 0.7:
                self._attempt(sch.pipeline, step, self._pick((2, 3)))
            return
        sch.bind(lanes, "threadIdx.x")
        self._attempt(self._pick((self._stage, self._bring_near)), block, outer, threads)
        if spatial[1:]:
            self._attempt(lambda: sch.vectorize(sch.split(spatial[-1], [None, 4])[1]))

    def launch_all(self):
        for name in [cursor.stmt.name for cursor in blocks(self._sch.func)][::-1]:
            with contextlib.suppress(tw.ScheduleError):
                if not any(self._sch.get(loop).thread for loop in self._sch.get_loops(name)):
                    self.launch(name)


class TensorProgram:
    """A product for the tensor cores, in any orientation and with any epilogue."""

    def __init__(self, random):
        self.dtype, work = random.choice([("float16", "float32"), ("bfloat16", "float32"), ("int8", "int32")])
        self.sizes = {name: random.choice((1, 7, 8, 16, 24, 33, 48)) for name in "mnp"}
        a, b = (random.sample(axes, 2) for axes in ("mp", "np"))
        self.params = {"A": (a, self.dtype), "B": (b, self.dtype), "D": ("n", work), "C": ("mn", work)}
        head = [f"{name} = {'T.int64()' if random.random() < 0.3 else size}" for name, size in self.sizes.items()]
        params = ", ".join(f"{name}: T.Buffer(({', '.join(d)},), '{t}')" for name, (d, t) in self.params.items())
        left, right = (", ".join(f"v{axis}" for axis in axes) for axes in (a, b))
        self._text = (
            "\n".join(head)
            + f"""
def fuzzed({params}):
    S = T.alloc_buffer((m, n), "{work}")
    for i, j, k in T.grid(m, n, p):
        with T.block("S"):
            vm, vn, vp = T.axis.remap("SSR", [i, j, k])
            with T.init():
                S[vm, vn] = 0
            S[vm, vn] += T.cast(A[{left}], "{work}") * T.cast(B[{right}], "{work}")
    for i, j in T.grid(m, n):
        C[i, j] = {random.choice(("S[i, j]", "T.max(S[i, j] + D[j], 0)", "C[i, j] + S[i, j] * D[j]"))}
"""
        )

    def text(self):
        return self._text


_BEFORE = ["split", "reorder", "fuse", "compute_inline", "cache_write", "rfactor", "fuse_reduction_epilogue"]
_AFTER = ["bind", "set_scope", "pipeline", "unroll", "vectorize", "split", "reorder", "compute_at"]
_AFTER += ["reverse_compute_at", "decompose_reduction", "cache_read", "storage_align", "transform_layout"]


def run_trial(seed):
    """Raise on any fault. Gives the primitives that were accepted, and what the PTX has."""
    random = Random(seed)
    program = (TensorProgram if seed % 20 == 19 else Program)(random)
    func = T.parse(program.text())
    sch = tw.Schedule(func, debug_mask="all", seed=seed)
    try:
        automatic = isinstance(program, TensorProgram) or random.random() < 0.2
        if automatic:
            sch = tw.auto_schedule(func, TARGET)
        else:
            steps = GpuSteps(random, sch, program.dtype)
            before, after = (random.choices(names, k=random.choice((0, 0, 1, 3))) for names in (_BEFORE, _AFTER))
            for name in [*before, "launch_all", *after]:
                with contextlib.suppress(tw.ScheduleError):
                    getattr(steps, name)()
        try:
            kernel = tw.compile(sch, TARGET)
        except tw.CompileError:
            if automatic:
                raise
            return Counter(refused=1)
        _, expected = guarded_arguments(program, seed)
        tw.interpret(func, *expected)
        memory, arrays = guarded_arguments(program, seed)
        kernel(*arrays)
        for name, block, got, want in zip(program.params, memory, arrays, expected, strict=True):
            np.testing.assert_array_equal(got, want, err_msg=name)
            assert (block[:GUARD] == 0x5A).all() and (block[-GUARD:] == 0x5A).all(), f"wrote outside {name}"
        verify_trace_roundtrip(sch, func, debug_mask="none")
    except Exception as error:
        error.add_note(f"seed {seed}, sizes {program.sizes}\n{program.text()}\n{sch.trace.simplified()}")
        raise
    found = {name for name, mark in MARKS.items() if mark in kernel.source("asm")}
    return Counter({"ran", *found, *(inst.name for inst in sch.trace.insts)})


def main(count=2000, first=0):
    seen = Counter()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE_DIR"] = folder
        for seed in range(first, first + count):
            try:
                seen += run_trial(seed)
            except Exception:
                seen["failed"] += 1
                print(f"=== seed {seed}\n{traceback.format_exc(limit=-3)}", flush=True)
    print(", ".join(f"{name} {number}" for name, number in seen.most_common()))
    return bool(seen["failed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
