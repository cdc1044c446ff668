"""Where a function's schedule comes from, and the object code that follows from it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.analysis.allocation import place_all
from tilewright.analysis.safety import check_program, privatised
from tilewright.codegen import native
from tilewright.codegen.cpu import emit_module
from tilewright.driver.kernel import Artifact, Kernel, symbol_of
from tilewright.driver.sized import at_sizes
from tilewright.errors import CompileError, printable
from tilewright.hardware import CpuTarget
from tilewright.ir.cursor import find_loop, loops
from tilewright.ir.stmt import Alloc, PrimFunc, walk
from tilewright.lowering import Lowered, lower
from tilewright.schedule import Schedule, Trace
from tilewright.store import cache as disk
from tilewright.store.records import Record

AS_SCHEDULED = "compiled exactly as scheduled"


def checked(func: PrimFunc) -> PrimFunc:
    """The function with its local buffers in place, once its accesses and its loops' kinds have passed."""
    check_program(func)
    func = place_all(func, [stmt.buffer for stmt in func.body if isinstance(stmt, Alloc)])
    for var in [loop.stmt.var for loop in loops(func) if loop.stmt.kind != "serial"]:
        func, dependence = privatised(func, var)
        if dependence:
            loop = find_loop(func, var)
            raise CompileError(
                f"loop `{loop.stmt.var.name}` cannot be {loop.stmt.kind}: {dependence}", dependence.write.span
            )
    return func


@dataclass(frozen=True)
class Outcome:
    scheduled: PrimFunc
    lowered: Lowered
    explanation: str


def _provenance(record: Record) -> str:
    search = "search" if record.budget else "interrupted search"
    machine = f"{record.key.target.rpartition('/')[2]}, {record.key.threads} thread{'s' * (record.key.threads > 1)}"
    return printable(f"the {search} of {record.date} ({record.origin}; {machine})")


@dataclass(frozen=True, eq=False)
class Recipe:
    """Without `threads`, the function as it stands. With them, the best of `stored` that replays, else the rules."""

    func: PrimFunc
    cpu: CpuTarget
    threads: int | None = None
    stored: Sequence[Record] = ()

    @cached_property
    def outcome(self) -> Outcome:
        placed = checked(self.func)
        if self.threads is None:
            return Outcome(placed, lower(placed, self.cpu), AS_SCHEDULED)
        # A hit in the disk cache needs none of the rules, so they load only here.
        from tilewright.autoschedule import plan_schedule

        remarks = []
        for record in self.stored:
            if record.speedup <= 1:
                remarks.append(f"{_provenance(record)} found nothing faster than the automatic schedule")
                break
            try:
                Trace.apply_json_to_schedule(record.trace, schedule := Schedule(self.func))
                origin = f"tuned: stored by {_provenance(record)}, {record.speedup:.2f}× the automatic schedule"
                return Outcome(schedule.func, lower(schedule.func, self.cpu), "\n".join([origin, *remarks]))
            # The store is outside our control, and nothing in it may keep a function from compiling.
            except Exception as error:
                cause = printable(str(error).partition("\n")[0])
                remarks.append(f"the trace from {_provenance(record)} no longer replays: {cause}")
        schedule, notes = plan_schedule(self.func, self.cpu, self.threads)
        return Outcome(schedule.func, lower(schedule.func, self.cpu), "\n".join([*notes, *remarks]))

    def module(self, symbol: str) -> str:
        return emit_module(self.outcome.lowered.func, self.func.outputs, self.cpu, symbol)

    def artifact(self) -> Artifact:
        """From the disk cache, if it is there."""
        # The cache names a source line by its place in this list, so a function can move in its file.
        spans = [None, *(stmt.span for stmt in walk(self.func.body))]
        stored = json.dumps([record.as_json() for record in self.stored])
        key = disk.key_of(self.cpu, self.threads, stored, self.func.script())
        if (entry := disk.read(key)) is None:
            code = native.object_code(self.module(symbol_of(self.func)), self.cpu)
            found = self.outcome.lowered.checks
            checks = [(c.buffer, c.axis, spans.index(c.span) if c.span in spans else 0) for c in found]
            entry = {"checks": checks, "explanation": self.outcome.explanation}, code
            disk.write(key, *entry)
        description, code = entry
        located = tuple((buffer, axis, spans[line]) for buffer, axis, line in description["checks"])
        return Artifact(code, located, description["explanation"])

    def scheduled(self) -> PrimFunc:
        return self.outcome.scheduled

    def kernel(self) -> Kernel:
        return Kernel(self.func, self.cpu, self.artifact(), self.scheduled)


def tuned_recipes(
    func: PrimFunc, cpu: CpuTarget, threads: int, stored: Sequence[Record]
) -> tuple[Recipe, list[Recipe]]:
    """The recipe for any sizes, and one for each set of symbolic sizes at which tuning gained something."""
    by_sizes: dict[tuple[object, ...], list[Record]] = {}
    for record in stored:
        by_sizes.setdefault(tuple(sorted(record.key.sizes.items())), []).append(record)
    general = Recipe(func, cpu, threads, by_sizes.pop((), ()))
    gains = [records for records in by_sizes.values() if records[0].speedup > 1]
    return general, [Recipe(at_sizes(func, records[0].key.sizes), cpu, threads, records) for records in gains]
