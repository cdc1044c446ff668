"""Packed copies of parameters. All graphs share one, which lasts until its parameter changes or its memory is freed."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import struct
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tilewright.backends.cpu.support import host
from tilewright.forking import PROCESS_LOCK
from tilewright.graph.calls import Packing
from tilewright.ops.packing import PackedWeight, in_panels
from tilewright.runtime.arrays import as_numpy

_SAMPLES = 4
_VERSION = operator.attrgetter("_version")


@dataclass(frozen=True)
class _Copy:
    """`samples` are some addresses in the parameter, each followed by the eight bytes that were there."""

    stamp: tuple[int, ...]
    samples: bytes
    packed: PackedWeight
    storage: weakref.ref[torch.UntypedStorage]


@dataclass(frozen=True)
class Resolved:
    """The addresses of each packing's panels and scale. They stay valid while this object lives."""

    addresses: list[int]
    stamps: list[int]
    samples: bytes
    copies: list[_Copy]


_NO_WEIGHTS = Resolved([], [], b"", [])
_copies: dict[tuple[object, ...], _Copy] = {}
_holders: weakref.WeakSet[PackedWeights] = weakref.WeakSet()


def _unresolve() -> None:
    with contextlib.suppress(KeyError):
        while True:
            _holders.pop().known = None


def repack() -> None:
    """Drop every packed weight, so that the next call packs the parameters as they are then."""
    with PROCESS_LOCK:
        _copies.clear()
        _unresolve()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A fused step raises no version, and nor does one that writes through `.data`."""
    if not _copies:
        return
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    stepped = {id(each.untyped_storage()) for each in parameters if torch._C._has_storage(each)}
    with PROCESS_LOCK:
        for key, copy in _copies.copy().items():
            if id(copy.storage()) in stepped:
                _forget(key)


register_optimizer_step_post_hook(_after_step)


def _forget(key: tuple[object, ...], _: object = None) -> None:
    if _copies.pop(key, None):
        _unresolve()


def _samples(view: torch.Tensor) -> bytes:
    """Of some addresses, spread over the view, that have eight of its bytes after them."""
    axes, width = list(zip(view.shape, view.stride(), strict=True)), view.element_size()
    last = (sum((size - 1) * step for size, step in axes) + 1) * width - 8
    points = [(2 * n + 1) / (2 * _SAMPLES) for n in range(_SAMPLES if last >= 0 else 0)]
    offsets = [min(sum(int(size * at) * step for size, step in axes) * width, last) for at in points]
    places = [view.data_ptr() + offset for offset in offsets]
    return b"".join(struct.pack("=Q", place) + ctypes.string_at(place, 8) for place in places)


def _copy(tensor: torch.Tensor, stamp: tuple[int, ...], packing: Packing) -> _Copy:
    source = packing.source
    key = (
        id(tensor),
        source.offset,
        source.shape,
        source.strides,
        source.storage.dtype,
        packing.dtype,
        packing.columns,
    )
    if (old := _copies.get(key)) and old.stamp == stamp and host().unchanged(old.samples, len(old.samples)):
        return old

    del old
    _forget(key)
    matrix = tensor.detach().as_strided(source.shape, source.strides, tensor.storage_offset() + source.offset)
    # The address of a dead storage may be given to another. A weak reference to the tensor would block `swap_tensors`.
    storage = weakref.ref(tensor.untyped_storage(), partial(_forget, key))
    packed = in_panels(as_numpy("weight", matrix.flatten(1), is_output=False), packing.dtype, packing.columns)
    _copies[key] = copy = _Copy(stamp, _samples(matrix), packed, storage)
    return copy


class PackedWeights:
    """The packings of one program. Each is of a view of the input that has its number."""

    def __init__(self, packings: Sequence[Packing], numbers: Sequence[int]) -> None:
        self._packings, self._numbers = packings, numbers
        self.known: Resolved | None = None

    def resolve(self, inputs: Sequence[torch.Tensor], input_addresses: Sequence[int]) -> Resolved:
        if not self._packings:
            return _NO_WEIGHTS
        tensors, addresses = [inputs[n] for n in self._numbers], [input_addresses[n] for n in self._numbers]
        try:
            stamps = [*map(id, tensors), *addresses, *map(_VERSION, tensors)]
        except RuntimeError:
            stamps = [*map(id, tensors), *addresses, *(0 if each.is_inference() else each._version for each in tensors)]
        if (known := self.known) and known.stamps == stamps and host().unchanged(known.samples, len(known.samples)):
            return known
        del known
        with PROCESS_LOCK:
            each_stamp = (tuple(stamps[number :: len(tensors)]) for number in range(len(tensors)))
            copies = list(map(_copy, tensors, each_stamp, self._packings))
            arrays = (array for each in copies for array in (each.packed.panels, each.packed.scale))
            panels = [0 if array is None else array.ctypes.data for array in arrays]
            self.known = resolved = Resolved(panels, stamps, b"".join(each.samples for each in copies), copies)
            _holders.add(self)
        return resolved
