"""A program in this process, as one table of words that native code walks: kernels, arguments and DLPack tensors.

Each word is a constant plus one variable, such as a size or an address, so a call only passes the variables.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import struct
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.cpu.support import host
from tilewright.errors import ArgumentError, BoundsError
from tilewright.hardware import thread_count
from tilewright.hardware.threads import MAX_THREADS
from tilewright.ir import dtypes
from tilewright.ir.expr import Expr, select
from tilewright.ir.sizes import bind_sizes, evaluator, normal, value_of
from tilewright.runtime import abi
from tilewright.runtime.arena import arena, slot_offsets, slot_sizes, temporary_slots
from tilewright.runtime.memory import release_kept
from tilewright.runtime.program import Argument, Framework, KernelCall, Program, Storage, Tensor

_BINDINGS_KEPT = 32
_CONTEXT_WORDS = len(abi.Context._fields_)
Word = tuple[int, Hashable]


def _entry_point(call: KernelCall) -> Expr | int:
    *others, (_, last) = call.cases
    address: Expr | int = last.native().packed
    for test, kernel in reversed(others):
        address = select(test, kernel.native().packed, address)
    return address


class _Table:
    """The words, as (constant, variable). A variable is None for zero, a name, an expression or a storage."""

    def __init__(self, calls: Sequence[KernelCall]) -> None:
        self.words: list[Word] = [(0, None)] * (_CONTEXT_WORDS + 2 * len(calls))
        self.words[:3] = [(0, "parallel_for"), (host().library.address("tw_scratch"), None), (0, "threads")]
        self._placed: dict[tuple[Word, ...], Word] = {}
        for number, call in enumerate(calls):
            pair = [self._argument(_entry_point(call)), self._place([*map(self._argument, call.arguments)])]
            self.words[_CONTEXT_WORDS + 2 * number : _CONTEXT_WORDS + 2 * number + 2] = pair

    def _place(self, words: Sequence[Word]) -> Word:
        """A pointer to the words."""
        if (key := tuple(words)) not in self._placed:
            self._placed[key] = 8 * len(self.words), "table"
            self.words += words
        return self._placed[key]

    def _argument(self, value: Argument) -> Word:
        if isinstance(value, float):
            return struct.unpack("=q", struct.pack("=d", value))[0], None
        if not isinstance(value, Tensor):
            return (value, None) if isinstance(value, int) else (0, value)
        dtype = value.storage.dtype
        shape, strides = (self._place([*map(self._argument, sizes)]) for sizes in (value.shape, value.strides))
        kind, offset = len(value.shape) | abi.dl_type(dtype) << 32, normal(value.offset * dtypes.BYTES[dtype])
        return self._place(
            [(0, value.storage), (abi.DL_CPU, None), (kind, None), shape, strides, self._argument(offset)]
        )


def _untouched_zeros(storage: Storage) -> NDArray[Any]:
    """Memory that is taken a page at a time, as it is written. NumPy would ask for huge pages."""
    memory = mmap.mmap(-1, max(storage.bytes, 1), access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtypes.NUMPY[storage.dtype], storage.count)


class Executable:
    """It owns the program's state, so calls of one that has any must not overlap."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.state = {storage: _untouched_zeros(storage) for storage in program.state}
        held = {**program.constants, **self.state}
        given = [tensor.storage for tensor in (*program.inputs, *program.outputs)]
        slots = temporary_slots(program)
        addresses: dict[Hashable, int] = {storage: array.ctypes.data for storage, array in held.items()}
        words = [(addresses[key], None) if key in addresses else (n, key) for n, key in _Table(program.calls).words]
        buffers = slot_sizes(slots)
        needed = (*(key for _, key in words if isinstance(key, Expr)), *itertools.chain(*buffers))
        sizes = {size: number for number, size in enumerate(dict.fromkeys(needed))}
        self._evaluate = evaluator(program.symbols, list(sizes))
        self._buffers = [[sizes[size] for size in each] for each in buffers]
        keys = ["table", None, *sizes, "threads", "parallel_for", *given]
        numbers = {key: len(buffers) + n for n, key in enumerate(keys)} | slots
        plan = [len(program.calls), len(buffers) + 1, len(words), *(x for n, key in words for x in (n, numbers[key]))]
        self._plan, self._table_bytes = np.array(plan, np.int64).tobytes(), 8 * len(words)
        self._pack, self._run = struct.Struct(f"={2 + len(given)}q").pack, host().run
        self._bind = lru_cache(_BINDINGS_KEPT)(self._binding)

    def _binding(self, symbols: tuple[int, ...]) -> tuple[bytes, int]:
        """The variables that follow from the symbols, and the size of the arena: the table, then the slots."""
        sizes = self._evaluate(*symbols)
        slots = (max(sizes[number] for number in each) for each in self._buffers)
        _, *starts, size = slot_offsets([self._table_bytes, *slots])
        return np.array([*starts, 0, 0, *sizes], np.int64).tobytes(), size

    def run(
        self,
        symbols: tuple[int, ...],
        addresses: Sequence[int],
        parallel_for: int,
        threads: int,
        times: NDArray[np.int64] | None = None,
        fault: list[int] | None = None,
    ) -> int:
        """Give the addresses of the inputs and of the outputs. Returns a status.

        `times` gets the clock in nanoseconds before each call and after the last. `fault` gets an index that was out
        of bounds, and the size that it was for.
        """
        bound, size = self._bind(symbols)
        _memory, base = arena(size)
        variables = bound + self._pack(threads, parallel_for, *addresses)
        clock = None if times is None else times.ctypes.data
        status: int = self._run(self._plan, variables, base, clock)
        if status == abi.NO_SCRATCH and not self.state:
            release_kept()
            status = self._run(self._plan, variables, base, clock)
        if status and fault is not None:
            context = abi.Context.from_address(base)
            fault += [context.index, context.extent]
        return status

    def __call__(self, *arrays: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        """For a program whose symbols are all sizes of its inputs."""
        program = self.program
        known = bind_sizes([tensor.shape for tensor in program.inputs], [array.shape for array in arrays], {})

        def empty(tensor: Tensor) -> NDArray[Any]:
            shape, strides = ([value_of(size, known) for size in each] for each in (tensor.shape, tensor.strides))
            count = max(1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)), 0)
            flat = np.empty(count, dtypes.NUMPY[tensor.storage.dtype])
            return np.ndarray(shape, flat.dtype, flat, strides=[step * flat.itemsize for step in strides])

        inputs = []
        for number, (tensor, array) in enumerate(zip(program.inputs, arrays, strict=True)):
            if array.dtype != dtypes.NUMPY[tensor.storage.dtype]:
                raise ArgumentError(f"input {number} has dtype {array.dtype}; expected {tensor.storage.dtype}")
            if (laid_out := empty(tensor)).strides != array.strides:
                laid_out[...] = array
            inputs.append(array if laid_out.strides == array.strides else laid_out)
        outputs = tuple(map(empty, program.outputs))
        symbols, addresses = tuple(known[var] for var in program.symbols), [a.ctypes.data for a in (*inputs, *outputs)]
        if status := self.run(symbols, addresses, host().torch_parallel_for(), thread_count()):
            raise MemoryError if status == abi.NO_SCRATCH else BoundsError("an index or a size is out of bounds")
        return outputs


class HostedExecutable:
    def __init__(self, program: Program, framework: Framework) -> None:
        self._run, self._threads = Executable(program).run, framework.threads
        host().adopt_torch()

    def __call__(self, symbols: tuple[int, ...], addresses: Sequence[int], times: NDArray[Any] | None) -> bool:
        return not self._run(symbols, addresses, host().torch_parallel_for(), min(self._threads(), MAX_THREADS), times)
