"""A program on a GPU: its weights and state in the device's memory, and its calls as one sequence of launches."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Protocol, cast

from numpy.typing import NDArray

from tilewright.errors import ArgumentError, BoundsError
from tilewright.ir import dtypes
from tilewright.ir.expr import Var
from tilewright.ir.interpreter import evaluate
from tilewright.ir.sizes import value_of
from tilewright.runtime.arena import slot_offsets, slot_sizes, temporary_slots
from tilewright.runtime.gpu.copies import copy
from tilewright.runtime.gpu.device import Device, DeviceArray, Held
from tilewright.runtime.gpu.launcher import GpuLauncher
from tilewright.runtime.gpu.plans import ALIGNMENT
from tilewright.runtime.gpu.sequence import FIRST_REGION, LaunchSequence
from tilewright.runtime.program import Argument, Program, Storage, Tensor

_SEQUENCES_KEPT = 128
Places = dict[Storage, tuple[int, int]]
"""The region that holds each storage, and its offset there."""


class _Launched(Protocol):
    """A `Kernel` for a GPU, or one from an export."""

    launcher: GpuLauncher


def _view(tensor: Tensor, places: Places, sizes: Mapping[Var, int]) -> DeviceArray:
    dtype, (region, start) = dtypes.NUMPY[tensor.storage.dtype], places[tensor.storage]
    shape = tuple(value_of(size, sizes) for size in tensor.shape)
    strides = tuple(value_of(step, sizes) * dtype.itemsize for step in tensor.strides)
    address = start + value_of(tensor.offset, sizes) * dtype.itemsize
    return DeviceArray(address, dtype, shape, strides, True, region=region)


class GpuExecutable:
    """Its regions are the weights with the state, then each input, then each output. Each device has its own state."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._slots = temporary_slots(program)
        held = {storage: array.nbytes for storage, array in program.constants.items()}
        held |= {storage: value_of(storage.bytes, {}) for storage in program.state}
        *starts, self._held_bytes = slot_offsets(list(held.values()))
        self._starts = dict(zip(held, starts, strict=True))
        self._held: dict[int, Held] = {}
        self.sequence = lru_cache(_SEQUENCES_KEPT)(self._new_sequence)

    def load(self, device: Device) -> None:
        """Copy the weights to the device, unless they are there. Calls of this must not overlap."""
        if device.ordinal not in self._held:
            parts = {self._starts[storage]: array for storage, array in self.program.constants.items() if array.size}
            self._held[device.ordinal] = device.hold(self._held_bytes, parts) if self._starts else Held(0)

    def _new_sequence(
        self, symbols: tuple[int, ...], layouts: tuple[tuple[int, tuple[int, ...] | None], ...]
    ) -> LaunchSequence:
        """`layouts` has each input's misalignment, and its strides unless they are as declared."""
        program, sequence = self.program, LaunchSequence()
        sizes = dict(zip(program.symbols, symbols, strict=True))
        places: Places = {storage: (FIRST_REGION, start) for storage, start in self._starts.items()}
        for region, tensor in enumerate((*program.inputs, *program.outputs), FIRST_REGION + 1):
            places[tensor.storage] = region, 0

        def allocate(name: str, size: int) -> tuple[int, int]:
            pointer = sequence.allocate(name, size)
            return pointer.region, pointer.address

        moved: dict[Storage, tuple[DeviceArray, DeviceArray]] = {}
        for tensor, (offset, given) in zip(program.inputs, layouts, strict=True):
            wanted = _view(tensor, places, sizes)
            strides = given or wanted.strides
            if offset or any(n > 1 and a != b for n, a, b in zip(wanted.shape, wanted.strides, strides, strict=True)):
                places[tensor.storage] = allocate("an input", wanted.extent()[1])
                moved[tensor.storage] = _view(tensor, places, sizes), replace(wanted, address=offset, strides=strides)
                copy(sequence, "an input", *moved[tensor.storage])
        slots = [allocate("a temporary", max(value_of(n, sizes) for n in each)) for each in slot_sizes(self._slots)]
        places |= {storage: slots[slot] for storage, slot in self._slots.items()}

        def value(argument: Argument) -> object:
            if isinstance(argument, Tensor):
                return _view(argument, places, sizes)
            return argument if isinstance(argument, float) else value_of(argument, sizes)

        written = set()
        for call in program.calls:
            kernel = next((kernel for test, kernel in call.cases[:-1] if evaluate(test, sizes)), call.cases[-1][1])
            (launcher := cast(_Launched, kernel).launcher).add_to(sequence, [*map(value, call.arguments)])
            written |= {cast(Tensor, call.arguments[position]).storage for position in launcher.written}
        for storage, (ours, theirs) in moved.items():
            if storage in written:
                copy(sequence, "an input", theirs, ours)
        return sequence

    def run(self, device: Device, sequence: LaunchSequence, addresses: Sequence[int]) -> None:
        """After `load`. The addresses are the inputs' and then the outputs', which are aligned and as declared."""
        starts = [address - address % ALIGNMENT for address in addresses]
        sequence.run(device, [self._held[device.ordinal].address, *starts])


class HostedGpuExecutable:
    def __init__(self, program: Program, device: Callable[[], Device]) -> None:
        self._executable, self._device, self._lock = GpuExecutable(program), device, threading.Lock()

    def __call__(self, symbols: tuple[int, ...], addresses: Sequence[int], times: NDArray[Any] | None) -> bool:
        executable, device = self._executable, self._device()
        layouts = tuple([(address % ALIGNMENT, None) for address in addresses[: len(executable.program.inputs)]])
        try:
            sequence = executable.sequence(symbols, layouts)
            with device:
                with self._lock:
                    executable.load(device)
                executable.run(device, sequence, addresses)
        except (ArgumentError, BoundsError):
            return False
        return True
