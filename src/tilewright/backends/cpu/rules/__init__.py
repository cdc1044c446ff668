"""Automatic schedules for a CPU. This file lists the rules."""

from __future__ import annotations

from tilewright.autoschedule.borders import expose_contractions
from tilewright.autoschedule.fusion import inline_producers, separate_reductions
from tilewright.autoschedule.knobs import Knobs
from tilewright.backends.cpu.rules import byte_sums, contraction, cost
from tilewright.backends.cpu.rules.general import schedule_nests
from tilewright.backends.cpu.rules.planner import CpuPlanner
from tilewright.hardware import CpuTarget
from tilewright.ir.expr import Expr
from tilewright.ir.stmt import PrimFunc
from tilewright.schedule import Schedule

__all__ = ["apply_rules", "cost", "size_classes"]


def size_classes(func: PrimFunc) -> list[Expr]:
    return byte_sums.size_classes(func) or contraction.size_classes(func)


def apply_rules(func: PrimFunc, cpu: CpuTarget, threads: int, knobs: Knobs | None) -> tuple[Schedule, list[str]]:
    planner = CpuPlanner(Schedule(func), cpu, threads, knobs or Knobs())
    planner.choose_tunables()
    planner.leave_scheduled_nests()
    planner.leave_excess_nests()
    byte_sums.schedule_byte_sums(planner)
    expose_contractions(planner)
    separate_reductions(planner)
    inline_producers(planner)
    contraction.specialize_sizes(planner)
    contraction.schedule_contractions(planner)
    schedule_nests(planner)
    return planner.result()
