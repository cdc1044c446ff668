"""A reduction to be tiled, and the steps that both ways of tiling it share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tilewright.analysis.accesses import accesses
from tilewright.autoschedule.planner import Planner, cost_of
from tilewright.autoschedule.vectors import PARALLEL_WORK, order_for_vectors, vectorize_block
from tilewright.ir.expr import Var
from tilewright.ir.reduction import single_store
from tilewright.schedule.common import only_store
from tilewright.schedule.trace import LoopHandle


@dataclass(frozen=True)
class Problem:
    """Register tiles span `rows` and `columns`. Vectors run along `columns` ("outer") or `depth` ("dot")."""

    name: str
    sizes: Mapping[Var, int]
    rows: Var | None
    columns: Var
    depth: Var
    form: Literal["outer", "dot"]

    @property
    def m(self) -> int:
        return self.sizes[self.rows] if self.rows is not None else 1

    @property
    def n(self) -> int:
        return self.sizes[self.columns]

    def is_worth_threads(self, planner: Planner) -> bool:
        return planner.threads > 1 and math.prod(self.sizes.values()) >= (4 if self.m > 4 else 1) * PARALLEL_WORK


def loops_by_axis(planner: Planner, name: str) -> dict[Var, LoopHandle]:
    """The loop of each axis of an unscheduled block. An axis of extent 1 that has none gets one."""
    handles = {handle.var: handle for handle in planner.sch.get_loops(name)}
    axes = planner.block(name).stmt.axes
    return {
        axis.var: handles[axis.value] if axis.value in handles else planner.sch.add_unit_loop(name) for axis in axes
    }


def _elementwise_readers(planner: Planner, name: str) -> tuple[list[str], bool]:
    """The open blocks that read one element of what a block writes in each step, and whether nothing else reads it."""
    block = planner.block(name)
    reads = [
        a
        for a in accesses(block.func, block.stmt.stored)
        if not a.is_write and a.path > block.path and not a.is_under(block)
    ]
    found = []
    for reader in dict.fromkeys(read.context.block for read in reads):
        if reader and planner.is_open(reader.name) and not reader.axes_of("reduce") and single_store(reader.body):
            elements = {read.element for read in reads if read.context.block is reader}
            if len(elements) == 1 and set(elements.pop().indices) >= set(reader.bindings):
                found.append(reader.name)
    return found, len(found) == 1 and all(read.block_name == found[0] for read in reads)


def fold_epilogue(planner: Planner, name: str) -> str:
    """Inline a block into the chain of elementwise blocks that follows it. Gives the last of them."""
    while True:
        readers, alone = _elementwise_readers(planner, name)
        if not alone or not planner.attempt(planner.sch.compute_inline, name):
            return name
        name = readers[0]


def attach_epilogues(planner: Planner, first: str, loop: LoopHandle, *, unroll: bool) -> list[str]:
    """Run a block, and the elementwise blocks that follow from it, on each tile as the loop finishes it."""
    attached, waiting = [], [first]
    while waiting:
        name = waiting.pop(0)
        if planner.is_open(name) and planner.attempt(planner.sch.reverse_compute_at, name, loop):
            attached.append(name)
            planner.done.add(name)
            waiting += _elementwise_readers(planner, name)[0]
    for name in attached:
        planner.attempt(order_for_vectors, planner, name)
        vectorize_block(planner, name)
        own = planner.own_loops(name)
        if (
            unroll
            and len(own) == 2
            and cost_of(only_store(planner.block(name).stmt).value) <= 8
            and planner.loop(own[0]).stmt.kind == "serial"
        ):
            planner.attempt(planner.sch.unroll, own[0])
    return attached


def even_blocks(size: int, limit: int, step: int, multiple: int = 1) -> int:
    """The block length, a multiple of `step` up to about `limit`, that cuts `size` into equal parts.

    The number of parts is a multiple of `multiple` where the size allows.
    """
    steps = math.ceil(size / step)
    parts = math.ceil(math.ceil(steps / max(limit // step, 1)) / multiple) * multiple
    return math.ceil(steps / parts) * step


def around(default: int, step: int, size: int, scales: Sequence[float] = (0.25, 0.5, 0.75, 1.5, 2, 4)) -> set[int]:
    return {even_blocks(size, int(default * scale), step) for scale in scales}
