"""The most arithmetic and the most memory traffic that this machine delivers, measured with kernels of our own."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from tilewright import script
from tilewright.driver.compiler import compile
from tilewright.driver.kernel import Kernel
from tilewright.errors import ArgumentError
from tilewright.hardware import cpu_target, thread_count
from tilewright.ir import dtypes
from tilewright.tuning.timer import measure

_STEPS = 100_000
_STREAMS = 4
_LEAST_TRAFFIC = 16 << 20
_LARGEST_WORKING_SET = 512 << 20

_FMA = """
def fma(state: T.Buffer(("tasks", chains, lanes), dtype), factor: T.Buffer((lanes,), dtype), steps: T.int64):
    for task in T.parallel(tasks):
        chain = T.alloc_buffer((chains, lanes), dtype)
        for c in T.unroll(chains):
            for lane in T.vectorized(lanes):
                chain[c, lane] = state[task, c, lane]
        for step in range(steps):
            for c in T.unroll(chains):
                for lane in T.vectorized(lanes):
                    chain[c, lane] = chain[c, lane] * factor[lane] + factor[lane]
        for c in T.unroll(chains):
            for lane in T.vectorized(lanes):
                state[task, c, lane] = chain[c, lane]
"""
_TRAFFIC = """
def traffic(data: T.Buffer(("tasks", streams, "n", lanes), "int32"), sums: T.Buffer(("tasks", streams, lanes), "int32"),
            passes: T.int64):
    for task in T.parallel(tasks):
        total = T.alloc_buffer((streams, lanes), "int32")
        for s in T.unroll(streams):
            for lane in T.vectorized(lanes):
                total[s, lane] = 0
        for repeat, i in T.grid(passes, n):
            for s in T.unroll(streams // 2 if writes else streams):
                for lane in T.vectorized(lanes):
                    if writes:
                        data[task, s + streams // 2, i, lane] = data[task, s, i, lane] + T.int32(repeat)
                    else:
                        total[s, lane] += data[task, s, i, lane]
        for s in T.unroll(streams):
            for lane in T.vectorized(lanes):
                sums[task, s, lane] = total[s, lane]
"""


@cache
def _kernel(text: str, **constants: object) -> Kernel:
    return compile(script.parse(text, constants))


def _best_seconds(function: Callable[[], object], seconds: float) -> float:
    return min(measure(function, rounds=5, seconds=seconds / 5).samples)


def fma_loop(dtype: str = "float32") -> tuple[Callable[[], object], int]:
    """A call that does nothing but multiply-adds on all threads, and its operations, counting each as two."""
    dtype = "float64" if dtypes.named(dtype) == "float64" else "float32"
    cpu, tasks = cpu_target("cpu"), thread_count()
    lanes, chains = cpu.lanes(dtypes.BYTES[dtype]), cpu.vector_registers * 3 // 4
    kernel = _kernel(_FMA, dtype=dtype, lanes=lanes, chains=chains)
    state, factor = np.ones((tasks, chains, lanes), dtype), np.full(lanes, 0.5, dtype)
    return lambda: kernel(state, factor, _STEPS), 2 * state.size * _STEPS


def fma_ceiling(dtype: str = "float32") -> float:
    """Operations a second on all threads. Types other than float64 use float32's."""
    call, operations = fma_loop(dtype)
    return operations / _best_seconds(call, 0.2)


def bandwidth_ceiling(working_set_bytes: int) -> float:
    """Bytes a second on all threads over data of this size: the better of reading it all and copying half of it."""
    if working_set_bytes < 0:
        raise ArgumentError(f"expected a working set of 0 bytes or more, got {working_set_bytes}")
    line, tasks = cpu_target("cpu").line_bytes, thread_count()
    # An odd number of lines keeps the streams out of each other's cache sets.
    lines = int(min(working_set_bytes, _LARGEST_WORKING_SET)) // (tasks * _STREAMS * line) | 1
    memory = np.ones((tasks * _STREAMS * lines + 1) * line // 4, np.int32)
    data = memory[-memory.ctypes.data % line // 4 :][: -line // 4 + memory.size].reshape(tasks, _STREAMS, lines, -1)
    sums, passes = np.empty_like(data[:, :, 0]), max(_LEAST_TRAFFIC // data.nbytes, 1)

    def seconds(*, writes: bool) -> float:
        kernel = _kernel(_TRAFFIC, streams=_STREAMS, lanes=line // 4, writes=writes)
        return _best_seconds(lambda: kernel(data, sums, passes), 0.08)

    return data.nbytes * passes / min(seconds(writes=False), seconds(writes=True))
