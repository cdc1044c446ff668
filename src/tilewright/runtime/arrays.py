"""Any array on the host as a NumPy view of the same memory."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import ArgumentError
from tilewright.ir import dtypes
from tilewright.runtime import abi
from tilewright.runtime.loader import capsule_pointer

_TYPES = {abi.dl_type(name): name for name in dtypes.ALL}
_DEVICES = {2: "cuda", 4: "opencl", 7: "vulkan", 8: "metal", 10: "rocm", 13: "cuda", 14: "oneapi"}
_HOST_DEVICES = (abi.DL_CPU, 3, 11)
_READ_ONLY = 1


class Exported:
    """Memory lent through DLPack. The capsule stays unconsumed, so dropping it returns the loan."""

    def __init__(self, capsule: Any, name: str) -> None:
        self.capsule = capsule
        versioned = "dltensor_versioned" in repr(capsule)
        address = capsule_pointer(capsule, b"dltensor_versioned" if versioned else b"dltensor")
        read_only = versioned and bool(ctypes.c_uint64.from_address(address + 24).value & _READ_ONLY)
        tensor = abi.DLTensor.from_address(address + 32 * versioned)
        if tensor.dtype not in _TYPES:
            raise ArgumentError(f"parameter `{name}`: got an array whose element type kernels do not have")
        self.dtype = dtypes.NUMPY[_TYPES[tensor.dtype]]
        if not tensor.data and all(tensor.shape[axis] for axis in range(tensor.ndim)):
            raise ArgumentError(f"parameter `{name}`: expected an array with memory behind it, got one without")
        width = self.dtype.itemsize
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "typestr": f"|V{width}",
            "shape": tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else (),
            "strides": tuple(step * width for step in tensor.strides[: tensor.ndim]) if tensor.strides else None,
            "data": ((tensor.data or 64) + tensor.byte_offset, read_only),
        }


def device_name(kind: int) -> str:
    return "cpu" if kind in _HOST_DEVICES else _DEVICES.get(kind, str(kind))


def is_immutable(value: Any) -> bool:
    """JAX arrays are, but their capsules do not say so."""
    return type(value).__module__.startswith("jax")


def lend(value: Any, **options: Any) -> Any:
    """An array's DLPack capsule, of the newest kind that it offers."""
    try:
        return value.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return value.__dlpack__(**options)


def plain_tensor(name: str, value: Any, *, is_output: bool) -> Any:
    """A PyTorch tensor without what DLPack cannot express, and any other array as it is."""
    if not (hasattr(value, "requires_grad") and hasattr(value, "resolve_neg")):
        return value
    if not (value.requires_grad or value.is_neg()):
        return value
    if is_output:
        kind = "that requires gradients" if value.requires_grad else "with a pending negation"
        raise ArgumentError(f"parameter `{name}`: expected a plain tensor to write to, got one {kind}")
    return value.detach().resolve_neg()


def as_numpy(name: str, value: Any, *, is_output: bool) -> NDArray[Any]:
    if isinstance(value, np.ndarray | np.generic):
        view = np.asarray(value)
        if isinstance(value, np.generic):
            view.flags.writeable = False
        return view
    if not hasattr(value, "__dlpack__"):
        try:
            return np.asarray(memoryview(value))
        except (TypeError, ValueError):
            raise ArgumentError(
                f"parameter `{name}`: expected a NumPy or DLPack array, got {type(value).__name__}"
            ) from None
    value = plain_tensor(name, value, is_output=is_output)
    try:
        device = int(value.__dlpack_device__()[0])
        if device not in _HOST_DEVICES:
            raise BufferError(f"it is on device {device_name(device)}")
        capsule = lend(value)
    except (BufferError, RuntimeError, ValueError) as error:
        raise ArgumentError(f"parameter `{name}`: expected a dense array on the cpu, but {error}") from None
    exported = Exported(capsule, name)
    view = np.asarray(exported).view(exported.dtype)
    if is_immutable(value):
        view.flags.writeable = False
    return view
