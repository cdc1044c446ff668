"""Compiles a kernel for the emulator, runs it, and has ptxas assemble it."""

import ml_dtypes
import numpy as np
from emulator.assembler import assemble_without_spills

import tilewright as tw

TYPES = {"bfloat16": ml_dtypes.bfloat16}


def integers(shape, dtype, seed=0, reach=3):
    """Small whole numbers, so that every order of summation is exact."""
    return np.random.default_rng(seed).integers(-reach, reach + 1, shape).astype(TYPES.get(dtype, dtype))


def built(program, how=tw.compile):
    kernel = how(program, "cuda-emulator")
    assemble_without_spills(kernel.source("asm"))
    return kernel


def agrees(kernel, func, **sizes):
    """Whether a kernel leaves in random arrays exactly what the interpreter does."""

    def arrays():
        return [
            integers([sizes.get(getattr(n, "name", ""), getattr(n, "value", 0)) for n in each.shape], each.dtype, seed)
            for seed, each in enumerate(func.buffers)
        ]

    got, want = arrays(), arrays()
    kernel(*got)
    tw.interpret(func, *want)
    for buffer, a, b in zip(func.buffers, got, want, strict=True):
        np.testing.assert_array_equal(a.astype(float), b.astype(float), err_msg=buffer.name)
    return True
