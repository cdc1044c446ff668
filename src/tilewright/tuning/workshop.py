"""Building, checking and timing candidates in worker processes. Nothing is built while something is being timed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.codegen import native
from tilewright.codegen.cpu import emit_module
from tilewright.driver.kernel import Artifact, Kernel, host, symbol_of
from tilewright.hardware import CpuTarget
from tilewright.ir.stmt import PrimFunc
from tilewright.lowering import lower
from tilewright.tuning.checking import Reference
from tilewright.tuning.results import Point, identity
from tilewright.tuning.spaces import Draw, Space
from tilewright.tuning.timer import Timing, interleaved
from tilewright.tuning.worker import Failure, Worker

_MOST_BUILDERS = 8
_SLOW_SECONDS = 0.1
"""One call this long says enough for a first ranking."""
_GLANCE_SECONDS, _SCREEN_SECONDS, _SCREEN_ROUNDS = 0.004, 0.008, 3


@dataclass(frozen=True)
class Candidate:
    draw: Draw
    trace: Any
    artifact: Artifact


def time_kernels(kernels: Sequence[Kernel], arguments: Sequence[Any], rounds: int, seconds: float) -> list[Timing]:
    calls = {index: partial(kernel, *arguments) for index, kernel in enumerate(kernels)}
    return list(interleaved(calls, rounds=rounds, seconds=seconds).values())


class _Runner:
    """The part that lives in the measuring process."""

    def __init__(self, func: PrimFunc, cpu: CpuTarget, arguments: Sequence[Any], rtol: float | None) -> None:
        self.func, self.cpu, self.arguments, self.rtol = func, cpu, arguments, rtol

    def __call__(self, job: str, *request: Any) -> Any:
        return getattr(self, job)(*request)

    def _load(self, artifact: Artifact) -> Kernel:
        return Kernel(self.func, self.cpu, artifact, lambda: self.func)

    def prepare(self) -> None:
        self.reference = Reference(self.func, self.arguments)
        # The first check computes the expected results, which no candidate's time limit should pay for.
        self.reference.check(lambda *_: None)

    def screen(self, default: Artifact, candidate: Artifact, least: float) -> tuple[Timing, Timing]:
        kernels = [self._load(default), self._load(candidate)]
        if not (verdict := self.reference.check(kernels[1], rtol=self.rtol)).ok:
            raise Failure("wrong", verdict.message)
        if candidate == default:
            [alone] = time_kernels(kernels[:1], self.arguments, 1, _SCREEN_SECONDS)
            return alone, alone
        base, own = time_kernels(kernels, self.arguments, 1, _GLANCE_SECONDS)
        if own.speedup_over(base).median < least or own.median > _SLOW_SECONDS:
            return base, own
        more = time_kernels(kernels, self.arguments, _SCREEN_ROUNDS, _SCREEN_SECONDS)
        return Timing(base.samples + more[0].samples), Timing(own.samples + more[1].samples)

    def compare(self, artifacts: Sequence[Artifact], rounds: int, seconds: float) -> list[Timing]:
        return time_kernels([self._load(artifact) for artifact in artifacts], self.arguments, rounds, seconds)


class Workshop:
    """Its methods give a `Failure` in place of what could not be had."""

    def __init__(
        self,
        func: PrimFunc,
        cpu: CpuTarget,
        threads: int,
        spaces: Sequence[Space],
        arguments: Sequence[Any],
        rtol: float | None,
    ) -> None:
        def build(space: int, request: Point) -> Candidate:
            schedule, draw = spaces[space].schedule(request)
            lowered = lower(schedule.func, cpu)
            code = native.object_code(emit_module(lowered.func, func.outputs, cpu, symbol_of(func)), cpu)
            checks = tuple((check.buffer, check.axis, check.span) for check in lowered.checks)
            return Candidate(draw, schedule.trace.as_json(), Artifact(code, checks, identity(draw.parameters)))

        host()
        self.width = min(threads, _MOST_BUILDERS)
        self._spaces = spaces
        self._builders = [Worker(build) for _ in range(self.width)]
        self._runner = Worker(_Runner(func, cpu, arguments, rtol))

    def build(self, requests: Sequence[tuple[Space, Point]], limit: Callable[[], float]) -> list[Candidate | Failure]:
        built = []
        for first in range(0, len(requests), self.width):
            batch = list(zip(self._builders, requests[first : first + self.width], strict=False))
            for builder, (space, request) in batch:
                builder.send(self._spaces.index(space), request, limit=limit())
            built += [builder.receive() for builder, _ in batch]
        return built

    def _run(self, *request: Any, limit: float) -> Any:
        self._runner.send(*request, limit=limit)
        return self._runner.receive()

    def prepare(self, limit: float) -> Failure | None:
        """Have a process ready with the reference results. Call it before each `screen`; it is quick if one is."""
        if self._runner.is_running or (failure := self._run("prepare", limit=limit)) is None:
            return None
        self._runner.stop()
        return Failure(failure.status, f"the reference could not be computed: {failure.detail}")

    def screen(
        self, default: Candidate, other: Candidate, least: float, limit: float
    ) -> tuple[Timing, Timing] | Failure:
        """Check a candidate, then time the default and it: for one round only, if its speedup is below `least`."""
        answer: tuple[Timing, Timing] | Failure = self._run(
            "screen", default.artifact, other.artifact, least, limit=limit
        )
        if isinstance(answer, Failure):
            # A kernel that went wrong may have written anywhere.
            self._runner.stop()
        return answer

    def compare(self, all_of: Sequence[Candidate], rounds: int, seconds: float, limit: float) -> list[Timing] | Failure:
        artifacts = [candidate.artifact for candidate in all_of]
        answer: list[Timing] | Failure = self._run("compare", artifacts, rounds, seconds, limit=limit)
        return answer

    def close(self) -> None:
        for worker in (*self._builders, self._runner):
            worker.stop()
