"""What the GPU's rules share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tilewright.analysis.threads import ATOMIC, BLOCK_AXES, is_shared
from tilewright.autoschedule.planner import Planner, listed
from tilewright.hardware import GpuTarget
from tilewright.hardware.gpu import NVIDIA
from tilewright.ir import dtypes
from tilewright.ir.cursor import blocks, find_loop, loops
from tilewright.ir.expr import Buffer, Var, static
from tilewright.ir.stmt import Block, For, walk
from tilewright.schedule.trace import LoopHandle


@dataclass
class GpuPlanner(Planner):
    target: GpuTarget
    atomic: bool = False
    """Whether the loops that are being bound may update the same elements."""
    unaligned: set[str] = field(default_factory=set)
    """The blocks of the variant for rows that start at no multiple of 16 bytes."""
    diagonals: set[Var] = field(default_factory=set)
    """The loops over the rows of one tile of a triangle, which are too short to launch one by one."""

    def leave_scheduled_nests(self) -> None:
        """Keep the nests that are bound to threads, and take back what the others were told about a CPU."""
        for stmt in self.sch.func.body:
            inner = list(walk((stmt,)))
            if any(isinstance(each, For) and each.thread for each in inner):
                self.done.update(names := [each.name for each in inner if isinstance(each, Block)])
                self.notes.append(f"{listed(names)}: kept as written, because the loops are already bound")
        for var in [loop.stmt.var for loop in loops(self.sch.func) if loop.stmt.kind in ("parallel", "vectorized")]:
            if (loop := find_loop(self.sch.func, var)).stmt.keys.isdisjoint(self.done):
                self.attempt(lambda each: self.sch.serialize(self.handle(each)), loop)
        for block in [each.stmt for each in blocks(self.sch.func) if each.stmt.name not in self.done]:
            for number in (n for n, buffer in enumerate(block.writes) if is_shared(buffer)):
                self.attempt(self.sch.set_scope, block.name, number, "global")

    def count(self, loop: LoopHandle) -> int | None:
        return static(self.loop(loop).stmt.extent)

    def fused(self, handles: Sequence[LoopHandle]) -> LoopHandle:
        return self.sch.fuse(*handles) if len(handles) > 1 else handles[0]

    def bind_grid(self, handles: Sequence[LoopHandle]) -> None:
        """Give perfectly nested loops to the blocks. The innermost varies fastest."""
        kept = list(handles[-2:])
        kept[:0] = [self.fused(handles[:-2])] if len(handles) > 2 else []
        for handle, axis in zip(reversed(kept), BLOCK_AXES, strict=False):
            self.bind(handle, axis)

    def bind(self, loop: LoopHandle, axis: str) -> None:
        if self.atomic:
            self.sch.annotate(loop, ATOMIC, True)
        self.sch.bind(loop, axis)


def vector_width(buffers: Iterable[Buffer], length: int | None) -> int:
    """How many elements a thread takes at once, so that each run starts at a multiple of its size."""
    width = NVIDIA.vector_bytes // max([2, *(dtypes.BYTES[buffer.dtype] for buffer in buffers if buffer.shape)])
    return math.gcd(width, length or width)


def power_of_two(count: float, low: int, high: int) -> int:
    """The least power of two that reaches `count`, within limits."""
    return min(max(1 << (max(math.ceil(count), 1) - 1).bit_length(), low), high)
