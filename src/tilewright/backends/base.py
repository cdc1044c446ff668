"""What a back end supplies: rules, passes, an emitter, a launcher, a timer, a library, models and exports.

Its intrinsics register on import.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from tilewright.errors import Span, TargetError
from tilewright.hardware import Target
from tilewright.ir.expr import Expr
from tilewright.ir.stmt import PrimFunc
from tilewright.runtime.launchers import Launcher

if TYPE_CHECKING:
    from tilewright.autoschedule.knobs import ContractionShape, Knobs
    from tilewright.backends.library import Library
    from tilewright.lowering.runner import Pass
    from tilewright.runtime.model import Model
    from tilewright.runtime.program import Code, Framework, Hosted, Program
    from tilewright.schedule import Schedule
    from tilewright.store.archive import Contents


@dataclass(frozen=True)
class Emitted:
    """LLVM IR; as JSON data, whatever else the launcher needs; and lines for `explain`."""

    text: str
    host: Any = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Artifact:
    """What compiling leaves: code, what each bounds check guards, where the schedule came from, and `Emitted.host`."""

    code: bytes
    checks: tuple[tuple[str, int, Span | None], ...]
    explanation: str
    host: Any = None

    def portable_checks(self) -> list[Any]:
        """The checks as JSON data for an export, whose source lines name no folder."""
        return [(name, axis, at and (PurePath(at.file).name, at.line, at.text)) for name, axis, at in self.checks]


class Timer:
    """Runs kernels on arrays that the host holds. This one serves a target that works on them in place."""

    #: Makes one call, and gives the seconds that it took on the device. None means that the host's clock does.
    clock: Callable[[Callable[[], object]], float] | None = None
    #: Whether a forked process can measure, so that a kernel which crashes or hangs costs only that process.
    survives_fork = True

    def active(self) -> AbstractContextManager[Any]:
        """The other methods, and the kernels, are called within this."""
        return nullcontext()

    def is_lost(self) -> bool:
        """Whether a kernel's fault has left the device unusable for the rest of the process."""
        return False

    def upload(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return arguments

    def download(self, func: PrimFunc, resident: Sequence[Any], arguments: Sequence[Any]) -> None:
        """Bring the outputs back into `arguments`."""

    def run(self, kernel: Callable[..., object], func: PrimFunc, arguments: Sequence[Any]) -> None:
        with self.active():
            kernel(*(resident := self.upload(arguments)))
            self.download(func, resident, arguments)


def no_usable_build(path: object, reasons: Mapping[str, str | None]) -> TargetError:
    lines = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
    return TargetError(f"{path} has no build that this machine can run{lines}")


class Backend(ABC):
    #: Whether the code names source lines, so that it cannot be reused for a function that has moved in its file.
    embeds_lines = False
    #: Whether a kernel spreads its tiles over the lanes of warps and the banks of shared memory.
    has_warps = False
    #: Whether its code can be exported with a C header.
    exports_to_c = False

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def threads(self, wanted: int | None = None) -> int:
        """The number of host threads that a schedule is planned for."""

    @abstractmethod
    def schedule(self, func: PrimFunc, threads: int, knobs: Knobs | None = None) -> tuple[Schedule, list[str]]:
        """Apply the rules. Gives a line for each that applied or could not."""

    def size_classes(self, func: PrimFunc) -> list[Expr]:
        """Conditions on sizes under which the rules would choose another schedule. The first that holds counts."""
        return []

    def prune_reason(
        self, shapes: Sequence[ContractionShape], point: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> str | None:
        """Why these values of the rules' knobs are not worth building."""
        return None

    def estimate(self, shapes: Sequence[ContractionShape], point: Mapping[str, Any]) -> float:
        """The modelled time at these values of the knobs, in any fixed unit."""
        return 1.0

    @property
    @abstractmethod
    def passes(self) -> Sequence[Pass]: ...

    @abstractmethod
    def emit(self, lowered: PrimFunc, outputs: Sequence[int], symbol: str) -> Emitted:
        """`outputs` are the positions of the parameters that the function wrote before it was lowered."""

    @abstractmethod
    def assemble(self, text: str) -> bytes:
        """The code that the launcher loads."""

    @abstractmethod
    def launcher(self, func: PrimFunc, artifact: Artifact, symbol: str) -> Launcher: ...

    @abstractmethod
    def timer(self, arguments: Any = None) -> tuple[Timer, Any]:
        """A timer for the device that holds the example arguments, and those arguments on the host."""

    def why_not_tunable(self) -> str | None:
        return None

    @property
    @abstractmethod
    def library(self) -> Library: ...

    @property
    @abstractmethod
    def model_type(self) -> type[Model]: ...

    @abstractmethod
    def hosted(self, program: Program, framework: Framework) -> Hosted:
        """Load a program to run on a framework's own threads or stream."""

    @property
    def arrays(self) -> str:
        """Targets that agree in this take the same arrays, so their builds can share an exported file."""
        return self.target.backend

    @property
    def local_target(self) -> Target:
        """What a model is first compiled for, when it is to be exported for this target."""
        return self.target

    def usual_targets(self, *, is_quantised: bool) -> Sequence[Target]:
        """What code for this target is exported for by default."""
        return [self.target]

    @abstractmethod
    def describe_build(self, keep: Callable[[bytes], int]) -> dict[str, Any]:
        """What a build in an exported file says of itself. `keep` stores object code, and gives its number."""

    def c_object(self, modules: Sequence[str]) -> bytes:
        """With `exports_to_c`, one object file of what `emit` gave and all that it calls."""
        raise NotImplementedError

    @staticmethod
    @abstractmethod
    def choose_build(path: object, contents: Contents) -> tuple[Target, dict[str, Any]]:
        """The build that makes the most of this machine."""

    @abstractmethod
    def describe_kernel(self, func: PrimFunc, artifact: Artifact, symbol: str) -> Any:
        """As JSON data, what `load_kernel` needs beside the code of a model's kernel."""

    @abstractmethod
    def load_kernel(self, code: bytes, described: Any) -> Code:
        """It imports none of the compiler."""
