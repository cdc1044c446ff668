"""PyTorch's devices: the target for each, and the threads, streams and memory that PyTorch lends there."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from tilewright.backends import backend_for
from tilewright.errors import ArgumentError
from tilewright.hardware import GpuTarget, gpu_target, host_cpu
from tilewright.integrations.torch.tensors import require
from tilewright.ir import dtypes
from tilewright.runtime.gpu.bindings import device_target, driver, why_no_gpu
from tilewright.runtime.gpu.cuda import CudaDevice
from tilewright.runtime.gpu.libraries import TORCH
from tilewright.runtime.program import Build, Framework
from tilewright.runtime.recycling import LEAST_BYTES
from tilewright.runtime.storages import empty_tensor


def emulator_of(target: object) -> GpuTarget | None:
    """What the backend's option "target" names."""
    if target is None:
        return None
    if not str(target).startswith("cuda-emulator"):
        raise ArgumentError(
            f'the option "target" is {target!r:.40}; expected "cuda-emulator" or None',
            hint="Without it, each operation runs on the device of its tensors.",
        )
    return gpu_target(str(target))


def device_of(node: fx.Node, default: torch.device) -> torch.device:
    """Where an operation gives its result. Raises `Unsupported` if we cannot run there."""
    results = (each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor))
    if (device := next((each.device for each in results), default)).type != "cpu":
        require(device.type == "cuda", f"it runs on {device.type}")
        require(not (reason := why_no_gpu()), f"it runs on cuda, and {reason}")
        capability = driver().capability(device.index)
        require(device_target(device.index).runs_on(capability), f"it runs on sm_{capability}, which is too old")
    return device


class _TorchDevice(CudaDevice):
    """While a CUDA graph is captured, PyTorch's allocator gives memory that the graph keeps."""

    def __init__(self, place: torch.device) -> None:
        super().__init__(None, place.index, TORCH)
        self._place, self._tensors = place, list[torch.Tensor]()

    def _new_memory(self, size: int) -> int:
        self._tensors.append(memory := torch.empty(size, dtype=torch.uint8, device=self._place))
        return int(memory.data_ptr())


def build_for(place: torch.device, emulator: GpuTarget | None) -> Build:
    """What operations on a device are compiled for. The emulator works on the host's tensors."""
    target = device_target(place.index) if place.type == "cuda" else emulator or host_cpu()
    return Build(target, backend_for(target).threads())


def lent_by_torch(place: torch.device) -> Framework:
    return Framework(torch.get_num_threads, partial(_TorchDevice, place))


def allocator(
    place: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str
) -> Callable[[], torch.Tensor]:
    if place.type != "cpu":
        return partial(torch.empty_strided, shape, strides, dtype=getattr(torch, dtype), device=place)
    if math.prod(shape) * dtypes.BYTES[dtype] >= LEAST_BYTES:
        return partial(empty_tensor, shape, strides, dtype)
    # Inductor's own call, which goes past the dispatcher.
    return partial(torch._C._dynamo.guards._empty_strided_cpu, shape, strides, getattr(torch, dtype))
