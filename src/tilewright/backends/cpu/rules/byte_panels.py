"""Sums of byte products whose weight lies in panels already, with four bytes of each row side by side.

    parallel for each tile of rows, and each panel:
        for each group of the reduction, and each register of the panel's columns:
            for each row: add the group's dot products to the row's sums
        for each row: finish its sums

What unpacks a group is the same for every row, so it is done once, and the rows stream past the registers that hold it.
A lone row, or one that chooses its own weight, keeps its sums in registers instead. Neighbours that choose the same
then find its panel in the cache.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright.analysis.accesses import context_at
from tilewright.analysis.byte_sums import ByteSum
from tilewright.autoschedule.planner import free_sizes
from tilewright.backends.cpu.rules.planner import CpuPlanner
from tilewright.ir import dtypes
from tilewright.ir.cursor import Cursor
from tilewright.ir.expr import Binary, Buffer, Const, Expr, static
from tilewright.ir.intervals import interval, within
from tilewright.ir.stmt import For, subexpressions, variables
from tilewright.schedule.common import without_allocs
from tilewright.schedule.trace import LoopHandle

_ROWS_PER_TASK, _FEW_ROUTED = 128, 16
_PREFETCH_BYTES = 4096


class PanelProduct(NamedTuple):
    """`steps` are the loops of the reduction around a sum. The weight is `shared` if every row reads the same."""

    rows: Cursor[For]
    columns: Cursor[For]
    steps: tuple[Cursor[For], ...]
    weight: Buffer
    width: int
    shared: bool
    #: Whether its integers have fewer than 8 bits. Whole bytes need registers for their signs.
    is_narrow: bool

    @property
    def few_rows(self) -> int:
        """Up to so many, each row goes through its weight from end to end."""
        return 1 if self.shared else _FEW_ROUTED


def panel_product(loop: Cursor[For], found: ByteSum) -> PanelProduct | None:
    if len(loop.loops) < 3 or without_allocs(loop.loops[0].stmt.body) != (loop.loops[1].stmt,):
        return None
    rows, columns, *steps = loop.loops
    operands = (part for products in found.terms.values() for each in products for part in (each.a, each.b))
    is_narrow = any(within(interval(each, {}), (0, 127)) for each in operands)
    for load in (each for each in found.loads if dtypes.BYTES[each.dtype] == 1):
        indices = list(map(context_at(loop).expand, load.indices))
        for part in subexpressions(indices[-1]):
            match part:
                case Binary("floormod", inner, Const(width)) if inner is columns.stmt.var and width > 1:
                    shared = rows.stmt.var not in variables(*indices)
                    return PanelProduct(rows, columns, tuple(steps), load.buffer, width, shared, is_narrow)
    return None


def row_classes(product: PanelProduct) -> list[Expr]:
    count, func = product.rows.stmt.extent, product.rows.func
    return [count <= product.few_rows] if count in free_sizes(func) else []


def _apart(planner: CpuPlanner, loop: LoopHandle, position: int) -> tuple[LoopHandle, list[LoopHandle]]:
    """A copy of the loop that holds only the statement at this position, and the copies that hold the others."""
    before = after = list[LoopHandle]()
    if position:
        *before, loop = planner.sch.fission(loop, position)
    if len(without_allocs(planner.loop(loop).stmt.body)) > 1:
        loop, *after = planner.sch.fission(loop, 1)
    return loop, [*before, *after]


def _vectorize(planner: CpuPlanner, loop: LoopHandle) -> None:
    planner.sch.annotate(loop, "lanes", planner.extent(loop))
    planner.sch.vectorize(loop)


def tile_panels(planner: CpuPlanner, product: PanelProduct) -> str:
    """Gives what it did, for the notes."""
    sch, name, lanes = planner.sch, planner.label(product.rows), planner.target.lanes(4)
    row, column, *steps = map(planner.handle, (product.rows, product.columns, *product.steps))
    position = without_allocs(product.columns.stmt.body).index(product.steps[0].stmt)
    panels, lane = sch.split(column, [None, product.width])
    tasks, is_tiled = row, planner.size(product.rows.stmt.extent, name) > product.few_rows
    streams = is_tiled and product.shared
    if is_tiled:
        tasks, row = sch.split(row, [None, planner.knobs.choose(f"{name}.rows", _ROWS_PER_TASK, (32, 64, 256))])
        sch.reorder(tasks, panels, row)
    lane, others = _apart(planner, lane, position)
    inside: list[LoopHandle] = []
    if product.width > lanes and product.width % lanes == 0:
        part, lane = sch.split(lane, [None, lanes])
        inside.append(part)
    if streams:
        inside.append(row := _apart(planner, row, int(position > 0))[0])
    sch.reorder(*steps, *inside, lane)
    for each in inside[: len(inside) - streams]:
        sch.unroll(each)
    if streams and (copies := planner.knobs.choose(f"{name}.unroll", 2 if product.is_narrow else 1, (1, 2, 4))) > 1:
        sch.annotate(row, "unroll_count", copies)
    elif not streams and len(steps) > 1 and (count := static(planner.loop(steps[-1]).stmt.extent)):
        # LLVM keeps what unrolled groups share, which few registers cannot hold.
        is_cut = planner.target.vector_registers <= 16 and count > 2 and count % 2 == 0
        sch.unroll(sch.split(steps[-1], [None, 2])[1] if is_cut else steps[-1])
    for each in (*others, lane):
        _vectorize(planner, each)
    if size := static(product.weight.shape[-1]):
        sch.annotate(steps[0], "prefetch", ((product.weight.name, -(-_PREFETCH_BYTES // size)),))
    if planner.threads > 1:
        planner.run_in_parallel([tasks, panels])
    return f"lanes across the weight's own panels of {product.width}" + ", which the rows stream past" * streams
