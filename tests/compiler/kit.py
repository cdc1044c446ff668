"""What the compiler's tests share."""

import numpy as np

import tilewright as tw
from tilewright import script as T
from tilewright.hardware import host_cpu
from tilewright.ir import dtypes
from tilewright.testing import assert_structural_equal, verify_trace_roundtrip

BASELINE = "cpu:x86-64" if host_cpu().architecture == "x86_64" else "cpu:generic"


def array(values, dtype="float32"):
    return np.array(values, dtypes.NUMPY[dtype])


def small(*shape, dtype="float32", seed=0):
    """Small whole numbers, on which every order of summation is exact."""
    return array(np.random.default_rng([seed, *shape]).integers(-4, 5, shape), dtype)


def junk(*shape, dtype="float32"):
    return np.full(shape, 77, dtypes.NUMPY[dtype])


def run(program, *arguments, how=tw.compile):
    """The last argument after a call, once the bytes around every array have been seen to be intact."""
    blocks = [np.full(np.asarray(each).nbytes + 256, 0x5A, np.uint8) for each in arguments]
    placed = list(arguments)
    for position, (block, each) in enumerate(zip(blocks, arguments, strict=True)):
        if isinstance(each, np.ndarray):
            placed[position] = block[128:-128].view(each.dtype).reshape(each.shape)
            placed[position][...] = each
    how(program)(*placed)
    assert all((block[:128] == 0x5A).all() and (block[-128:] == 0x5A).all() for block in blocks)
    return placed[-1]


def interpreted(func):
    return lambda *arguments: tw.interpret(func, *arguments)


def check(sch, *arguments, expected):
    """Native code and the interpreter both give the expected last argument, and the schedule round-trips."""
    for how in (tw.compile, interpreted):
        np.testing.assert_array_equal(run(sch, *arguments, how=how), expected)
    verify_trace_roundtrip(sch, sch.initial)
    assert_structural_equal(T.parse(sch.func.script()), sch.func)


def schedule(text, **constants):
    return tw.Schedule(T.parse(text, constants), debug_mask="all")


def matmul(m, n, k, epilogue="temp[vi, vj] + C[vi, vj]", start=0, dtype="float32", total="float32"):
    """D = epilogue(A·Bᵀ) in blocks named "multiply" and "finish". A size can be the name of a symbolic one."""
    m, n, k = (T.int64() if isinstance(size, str) else size for size in (m, n, k))
    text = f"""
    def matmul(A: T.Buffer((m, k), dtype), B: T.Buffer((n, k), dtype),
               C: T.Buffer((m, n), total), D: T.Buffer((m, n), total)):
        temp = T.alloc_buffer((m, n), total)
        for i, j, r in T.grid(m, n, k):
            with T.block("multiply"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, r])
                with T.init():
                    temp[vi, vj] = start
                temp[vi, vj] = temp[vi, vj] + T.cast(A[vi, vk], total) * T.cast(B[vj, vk], total)
        for i, j in T.grid(m, n):
            with T.block("finish"):
                vi, vj = T.axis.remap("SS", [i, j])
                D[vi, vj] = {epilogue}
    """
    return T.parse(text, {"m": m, "n": n, "k": k, "start": start, "dtype": dtype, "total": total})


def operands(m, n, k):
    """A, B, C and an output for `matmul`, and A·Bᵀ + C in float64."""
    a, b, c = small(m, k), small(n, k, seed=1), small(m, n, seed=2)
    return (a, b, c, junk(m, n)), a.astype(float) @ b.T + c
