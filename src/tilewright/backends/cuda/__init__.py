"""The back end for NVIDIA GPUs, and for their emulator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.backends.base import Artifact, Backend, Emitted, Timer
from tilewright.backends.cuda import builds
from tilewright.backends.cuda.timer import device_timer
from tilewright.caching import cached_property
from tilewright.codegen import native
from tilewright.forking import PROCESS_LOCK
from tilewright.hardware import GpuTarget, Target
from tilewright.ir.stmt import PrimFunc
from tilewright.runtime.gpu.emulated import EmulatedDevice
from tilewright.runtime.gpu.launcher import GpuLauncher
from tilewright.runtime.launchers import Launcher

if TYPE_CHECKING:
    from tilewright.autoschedule.knobs import Knobs
    from tilewright.backends.library import Library
    from tilewright.lowering.runner import Pass
    from tilewright.runtime.model import Model
    from tilewright.runtime.program import Code, Framework, Hosted, Program
    from tilewright.schedule import Schedule
    from tilewright.store.archive import Contents


class CudaBackend(Backend):
    target: GpuTarget
    embeds_lines = has_warps = True

    def threads(self, wanted: int | None = None) -> int:
        return 1

    def schedule(self, func: PrimFunc, threads: int, knobs: Knobs | None = None) -> tuple[Schedule, list[str]]:
        with PROCESS_LOCK:
            from tilewright.backends.cuda.rules import apply_rules

        return apply_rules(func, self.target, knobs)

    @property
    def passes(self) -> Sequence[Pass]:
        # An exported model needs neither the passes nor the emitter, which load isl.
        with PROCESS_LOCK:
            from tilewright.backends.cuda.passes import passes_for

        return passes_for(self.target)

    def emit(self, lowered: PrimFunc, outputs: Sequence[int], symbol: str) -> Emitted:
        with PROCESS_LOCK:
            from tilewright.backends.cuda import plans
            from tilewright.backends.cuda.emitter import emit_kernels

        text, entries = emit_kernels(lowered, self.target, symbol)
        notes = []
        for number, entry in enumerate(entries.values()):
            grid = " × ".join(str(size) for size in entry.grid if str(size) != "1") or "1"
            block = " × ".join(str(size) for size in entry.block if size != 1) or "1"
            shape = f"{grid} blocks of {block} threads, {entry.shared_bytes:,} bytes of shared memory"
            notes.append(f"launch {number}: {shape}")
        return Emitted(text, plans.describe(lowered, entries), tuple(notes))

    def assemble(self, text: str) -> bytes:
        return native.assembly(text, self.target).encode()

    def launcher(self, func: PrimFunc, artifact: Artifact, symbol: str) -> Launcher:
        return GpuLauncher(func, artifact.code.decode(), artifact.host, artifact.checks, emulated=self.target.emulated)

    def timer(self, arguments: Any = None) -> tuple[Timer, Any]:
        return (Timer(), arguments) if self.target.emulated else device_timer(arguments)

    def why_not_tunable(self) -> str | None:
        return "its times say nothing of a GPU's" if self.target.emulated else None

    @cached_property
    def library(self) -> Library:
        with PROCESS_LOCK:
            from tilewright.backends.cuda.library import CudaLibrary

        return CudaLibrary(self)

    @property
    def model_type(self) -> type[Model]:
        with PROCESS_LOCK:
            from tilewright.backends.cuda.model import GpuModel

        return GpuModel

    def hosted(self, program: Program, framework: Framework) -> Hosted:
        with PROCESS_LOCK:
            from tilewright.backends.cuda.executable import HostedGpuExecutable

        return HostedGpuExecutable(program, EmulatedDevice if self.target.emulated else framework.device)

    @staticmethod
    def choose_build(path: object, contents: Contents) -> tuple[Target, dict[str, Any]]:
        return builds.choose_build(path, contents)

    @property
    def arrays(self) -> str:
        return "emulated" if self.target.emulated else "cuda"

    def describe_build(self, keep: Callable[[bytes], int]) -> dict[str, Any]:
        return {"backend": self.target.backend, "gpu": vars(self.target)}

    def describe_kernel(self, func: PrimFunc, artifact: Artifact, symbol: str) -> Any:
        return builds.describe_interface(func, artifact)

    def load_kernel(self, code: bytes, described: Any) -> Code:
        return builds.LoadedGpuKernel(code, described, self.target)


BACKEND = CudaBackend
