"""The back end for x86-64 and AArch64 processors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.backends.base import Artifact, Backend, Emitted, Timer
from tilewright.backends.cpu import builds
from tilewright.backends.cpu.support import host
from tilewright.caching import cached_property
from tilewright.codegen import native
from tilewright.forking import PROCESS_LOCK
from tilewright.hardware import CpuTarget, Target, host_cpu, thread_count
from tilewright.ir.expr import Expr
from tilewright.ir.stmt import PrimFunc
from tilewright.runtime.launcher import CpuLauncher
from tilewright.runtime.launchers import Launcher, Refusal

if TYPE_CHECKING:
    from tilewright.autoschedule.knobs import ContractionShape, Knobs
    from tilewright.backends.library import Library
    from tilewright.lowering.runner import Pass
    from tilewright.runtime.model import Model
    from tilewright.runtime.program import Code, Framework, Hosted, Program
    from tilewright.schedule import Schedule
    from tilewright.store.archive import Contents


class CpuBackend(Backend):
    target: CpuTarget
    exports_to_c = True

    @property
    def _rules(self) -> Any:
        """A hit in the disk cache needs none of the rules, so they load only here."""
        with PROCESS_LOCK:
            from tilewright.backends.cpu import rules

        return rules

    def threads(self, wanted: int | None = None) -> int:
        return wanted or thread_count()

    def schedule(self, func: PrimFunc, threads: int, knobs: Knobs | None = None) -> tuple[Schedule, list[str]]:
        return self._rules.apply_rules(func, self.target, threads, knobs)  # type: ignore[no-any-return]

    def size_classes(self, func: PrimFunc) -> list[Expr]:
        return self._rules.size_classes(func)  # type: ignore[no-any-return]

    def prune_reason(
        self, shapes: Sequence[ContractionShape], point: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> str | None:
        return self._rules.cost.prune_reason_at(shapes, point, defaults, self.target)  # type: ignore[no-any-return]

    def estimate(self, shapes: Sequence[ContractionShape], point: Mapping[str, Any]) -> float:
        return self._rules.cost.cycles_at(shapes, point, self.target)  # type: ignore[no-any-return]

    @property
    def passes(self) -> Sequence[Pass]:
        # An exported model needs this package's pool, and neither its passes nor its emitter, which load isl.
        with PROCESS_LOCK:
            from tilewright.backends.cpu.passes import passes_for

        return passes_for(self.target)

    def emit(self, lowered: PrimFunc, outputs: Sequence[int], symbol: str) -> Emitted:
        with PROCESS_LOCK:
            from tilewright.backends.cpu.emitter.entry import emit_module

        written = tuple(buffer for buffer in lowered.buffers if lowered.params.index(buffer) in outputs)
        return Emitted(emit_module(lowered, written, self.target, symbol))

    def assemble(self, text: str) -> bytes:
        return native.object_code(text, self.target)

    def launcher(self, func: PrimFunc, artifact: Artifact, symbol: str) -> Launcher:
        if reason := self.target.why_not_runnable():
            return Refusal(f"`{func.name}` was compiled for {self.target.name} and cannot run here: {reason}")
        return CpuLauncher(host(), artifact.code, symbol, func, artifact.checks)

    def timer(self, arguments: Any = None) -> tuple[Timer, Any]:
        # Started here, the pool's code is there for each process that is forked to measure.
        host()
        return Timer(), arguments

    def why_not_tunable(self) -> str | None:
        return self.target.why_not_runnable()

    @cached_property
    def library(self) -> Library:
        with PROCESS_LOCK:
            from tilewright.backends.cpu.library import CpuLibrary

        return CpuLibrary(self)

    @property
    def model_type(self) -> type[Model]:
        with PROCESS_LOCK:
            from tilewright.backends.cpu.model import CpuModel

        return CpuModel

    def hosted(self, program: Program, framework: Framework) -> Hosted:
        with PROCESS_LOCK:
            from tilewright.backends.cpu.executable import HostedExecutable

        return HostedExecutable(program, framework)

    @property
    def local_target(self) -> Target:
        """The default targets of the export follow from this machine's."""
        return host_cpu()

    @staticmethod
    def choose_build(path: object, contents: Contents) -> tuple[Target, dict[str, Any]]:
        return builds.choose_build(path, contents)

    def usual_targets(self, *, is_quantised: bool) -> Sequence[Target]:
        return builds.usual_targets(is_quantised=is_quantised)

    def describe_build(self, keep: Callable[[bytes], int]) -> dict[str, Any]:
        return builds.describe_build(self.target, keep)

    def c_object(self, modules: Sequence[str]) -> bytes:
        return builds.c_object(self.target, modules)

    def describe_kernel(self, func: PrimFunc, artifact: Artifact, symbol: str) -> Any:
        return symbol

    def load_kernel(self, code: bytes, described: Any) -> Code:
        return builds.LoadedKernel(code, described)


BACKEND = CpuBackend
