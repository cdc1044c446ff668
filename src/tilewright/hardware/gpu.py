"""Descriptions of NVIDIA GPUs to generate code for. The limits are those of the CUDA programming guide."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.errors import TargetError
from tilewright.hardware.cpu import KIB, CpuTarget, cpu_target

WARP = 32
"""The lanes of a warp."""
VECTOR_BYTES = 16
"""The most that one thread moves in one instruction."""


@dataclass(frozen=True)
class GpuTarget:
    """`shared_bytes` and `threads` limit one block. `multiprocessors` only guides the choice of tiles."""

    name: str
    architecture: str
    shared_bytes: int
    multiprocessors: int
    emulated: bool = False
    triple: str = "nvptx64-nvidia-cuda"
    threads: int = 1024
    registers: int = 65536
    block_limits: tuple[int, int, int] = (1024, 1024, 64)
    grid_limits: tuple[int, int, int] = (2**31 - 1, 65535, 65535)


# The driver translates PTX for sm_80 to any later GPU, so plain "cuda" keeps to the least shared memory among those.
_TARGETS = (
    GpuTarget("cuda", "sm_80", 99 * KIB, 108),
    GpuTarget("cuda-emulator", "sm_80", 99 * KIB, 108, emulated=True),
    GpuTarget("cuda:sm_80", "sm_80", 163 * KIB, 108),
    GpuTarget("cuda:sm_86", "sm_86", 99 * KIB, 84),
    GpuTarget("cuda:sm_89", "sm_89", 99 * KIB, 128),
    GpuTarget("cuda:sm_90", "sm_90", 227 * KIB, 132),
)


def gpu_target(target: str | GpuTarget = "cuda") -> GpuTarget:
    """The GPU that "cuda", "cuda:<architecture>" or "cuda-emulator" stands for."""
    found = target if isinstance(target, GpuTarget) else next((each for each in _TARGETS if each.name == target), None)
    if found is None:
        raise TargetError(f"unknown GPU target {target!r}; expected one of {', '.join(t.name for t in _TARGETS)}")
    return found


def target_of(target: str | CpuTarget | GpuTarget) -> CpuTarget | GpuTarget:
    """The CPU or the GPU that a name stands for."""
    if isinstance(target, CpuTarget | GpuTarget):
        return target
    if str(target).startswith("cuda"):
        return gpu_target(target)
    if not str(target).startswith(("cpu", "llvm")):
        raise TargetError(
            f'unknown target {target!r}; expected "cpu", "cpu:<LLVM cpu name>", "cuda", "cuda:sm_90" or "cuda-emulator"'
        )
    return cpu_target(target)
