"""The one pipeline: a function, its schedule, its passes, its code."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.analysis.allocation import place_all
from tilewright.analysis.safety import check_program
from tilewright.analysis.threads import kept_promise
from tilewright.backends import backend_for
from tilewright.backends.base import Artifact, Emitted
from tilewright.caching import cached_property
from tilewright.driver.kernel import Kernel, output_positions, symbol_of
from tilewright.driver.sizes import at_sizes
from tilewright.errors import CompileError, Span, printable
from tilewright.hardware import Target
from tilewright.ir.cursor import find_loop, loops
from tilewright.ir.stmt import Alloc, PrimFunc, walk
from tilewright.ir.verify import verify
from tilewright.lowering.runner import Lowered, debug_options, run_passes, stage
from tilewright.schedule import Schedule, Trace
from tilewright.store import cache as disk
from tilewright.store.records import Record

AS_SCHEDULED = "compiled exactly as scheduled"


def checked(func: PrimFunc) -> PrimFunc:
    """The function with its local buffers in place, once its accesses and its loops' kinds have passed."""
    verify(func)
    check_program(func)
    func = place_all(func, [stmt.buffer for stmt in func.body if isinstance(stmt, Alloc)])
    for var in [loop.stmt.var for loop in loops(func) if loop.stmt.kind != "serial"]:
        func, dependence = kept_promise(func, var)
        if dependence:
            loop = find_loop(func, var)
            raise CompileError(
                f"loop `{loop.stmt.var.name}` cannot be {loop.stmt.thread or loop.stmt.kind}: {dependence}",
                dependence.write.span,
            )
    return func


def _provenance(record: Record) -> str:
    search = "search" if record.budget else "interrupted search"
    machine = f"{record.key.target.rpartition('/')[2]}, {record.key.threads} thread{'s' * (record.key.threads > 1)}"
    return printable(f"the {search} of {record.date} ({record.origin}; {machine})")


@dataclass(frozen=True)
class CompileResult:
    scheduled: PrimFunc
    lowered: Lowered
    remarks: list[str]


def _lowered(scheduled: PrimFunc, target: Target, remarks: list[str]) -> CompileResult:
    return CompileResult(scheduled, run_passes(scheduled, backend_for(target).passes), remarks)


def _emitted(func: PrimFunc, result: CompileResult, target: Target, symbol: str) -> Emitted:
    return stage("emit", func, lambda: backend_for(target).emit(result.lowered.func, output_positions(func), symbol))


def _assembled(func: PrimFunc, result: CompileResult, target: Target) -> Artifact:
    emitted = _emitted(func, result, target, symbol_of(func))
    code = stage("assemble", func, lambda: backend_for(target).assemble(emitted.text))
    checks = tuple((check.buffer, check.axis, check.span) for check in result.lowered.checks)
    return Artifact(code, checks, "\n".join([*result.remarks, *emitted.notes, *result.lowered.notes]), emitted.host)


def compile_schedule(func: PrimFunc, scheduled: PrimFunc, target: Target, explanation: str) -> Artifact:
    """The code for what primitives have made of a checked function. It is not cached."""
    return _assembled(func, _lowered(scheduled, target, [explanation]), target)


@dataclass(frozen=True, eq=False)
class CompileRequest:
    """Without `threads`, the function as it stands. With them, the best of `stored` that replays, else the rules."""

    func: PrimFunc
    target: Target
    threads: int | None = None
    stored: Sequence[Record] = ()

    def _replayed(self, remarks: list[str]) -> CompileResult | None:
        for record in self.stored:
            if record.speedup <= 1:
                remarks.append(f"{_provenance(record)} found nothing faster than the automatic schedule")
                break
            try:
                Trace.apply_json_to_schedule(record.trace, schedule := Schedule(self.func))
                origin = f"tuned: stored by {_provenance(record)}, {record.speedup:.2f}× the automatic schedule"
                return _lowered(schedule.func, self.target, [origin, *remarks])
            # The store is outside our control, and nothing in it may keep a function from compiling.
            except Exception as error:
                cause = printable(str(error).partition("\n")[0])
                remarks.append(f"the trace from {_provenance(record)} no longer replays: {cause}")
        return None

    @cached_property
    def result(self) -> CompileResult:
        func, threads, remarks = self.func, self.threads, list[str]()
        placed = stage("check", func, lambda: checked(func))
        if threads is None:
            return _lowered(placed, self.target, [AS_SCHEDULED])
        if replayed := self._replayed(remarks):
            return replayed

        def by_rules() -> PrimFunc:
            schedule, notes = backend_for(self.target).schedule(func, threads)
            remarks[:0] = notes
            return placed if schedule.func is func else schedule.func

        return _lowered(stage("rules", func, by_rules), self.target, remarks)

    def module(self, symbol: str) -> str:
        return _emitted(self.func, self.result, self.target, symbol).text

    @cached_property
    def _spans(self) -> list[Span | None]:
        """The cache names a source line by its place in this list, so a function can move in its file."""
        return [None, *(stmt.span for stmt in walk(self.func.body))]

    @cached_property
    def _key(self) -> str:
        embedded = backend_for(self.target).embeds_lines
        lines = [span and (span.file, span.line) for span in self._spans] if embedded else None
        records = json.dumps([record.as_json() for record in self.stored])
        return disk.key_of(self.target, self.threads, records, self.func.script(), lines)

    def cached(self) -> Artifact | None:
        if debug_options() or (entry := disk.read(self._key)) is None:
            return None
        description, code = entry
        checks = tuple((buffer, axis, self._spans[line]) for buffer, axis, line in description["checks"])
        parts = description["explanation"]
        explanation = "".join(part if isinstance(part, str) else str(self._spans[part]) for part in parts)
        return Artifact(code, checks, explanation, description["host"])

    def artifact(self) -> Artifact:
        if (artifact := self.cached()) is None:
            artifact, spans = _assembled(self.func, self.result, self.target), self._spans
            checks = [(buffer, axis, spans.index(at) if at in spans else 0) for buffer, axis, at in artifact.checks]
            lines = {f"at {span}": number for number, span in enumerate(spans) if span}
            parts: list[str | int] = []
            for line in artifact.explanation.splitlines(keepends=True):
                number = lines.get(text := line.strip())
                start, _, end = line.partition(text[3:]) if number else (line, "", "")
                parts += [start, number, end] if number else [line]
            description = {"checks": checks, "explanation": parts, "host": artifact.host}
            disk.write(self._key, description, artifact.code)
        return artifact

    def scheduled(self) -> PrimFunc:
        return self.result.scheduled

    def kernel(self, artifact: Artifact | None = None, sized: Sequence[CompileRequest] = ()) -> Kernel:
        variants = [(request.stored[0].key.sizes, request.kernel) for request in sized]
        return Kernel(self.func, self.target, artifact or self.artifact(), self.scheduled, variants)


def tuned_requests(
    func: PrimFunc, target: Target, threads: int, stored: Sequence[Record]
) -> tuple[CompileRequest, list[CompileRequest]]:
    """The request for any sizes, and one for each set of symbolic sizes at which tuning gained something."""
    by_sizes: dict[tuple[object, ...], list[Record]] = {}
    for record in stored:
        by_sizes.setdefault(tuple(sorted(record.key.sizes.items())), []).append(record)
    general = CompileRequest(func, target, threads, by_sizes.pop((), ()))
    gains = [records for records in by_sizes.values() if records[0].speedup > 1]
    return general, [CompileRequest(at_sizes(func, each[0].key.sizes), target, threads, each) for each in gains]
