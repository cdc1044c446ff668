"""Products of block-quantised operands: short integer sums of byte products, which a loop over blocks scales and adds.

With few rows, the lanes run across the blocks, and the operands are read in place. With many, they run across a panel
of the weight's rows, which is first copied so that four bytes of each lie side by side.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import partial

from tilewright.analysis.accesses import accesses, context_at
from tilewright.analysis.byte_sums import ANNOTATION, ByteSum, byte_sum, is_evenly_spaced
from tilewright.autoschedule.planner import free_sizes, listed, specialize
from tilewright.backends.cpu.rules.byte_panels import panel_product, row_classes, tile_panels
from tilewright.backends.cpu.rules.planner import PARALLEL_WORK, CpuPlanner
from tilewright.backends.cpu.rules.threads import use_threads
from tilewright.backends.cpu.rules.vectors import vectorize_block
from tilewright.intrinsics.bytes import DEPTH, byte_dot_for
from tilewright.ir import dtypes
from tilewright.ir.cursor import Cursor, blocks, find_loop, loops
from tilewright.ir.expr import Expr, Var, static
from tilewright.ir.stmt import For, PrimFunc, variables
from tilewright.schedule.common import require, without_allocs

_FEW_ROWS = 7
_SQUARE = 8
_PANEL_REGISTERS = 2


def _is_scaled(loop: Cursor[For], found: ByteSum) -> bool:
    """Whether the loop around it makes the sums afresh for each block, and adds them to something longer-lived."""
    around = loop.loops[-1]
    outlasting = (each for each in accesses(around, around.stmt.stored - around.stmt.keys) if each.is_write)
    return around.stmt.keys >= {target.buffer for target in found.terms} and any(
        around.stmt.var not in variables(*each.indices) for each in outlasting
    )


def _sums(func: PrimFunc, done: Collection[str]) -> dict[Var, list[tuple[Cursor[For], ByteSum]]]:
    """By the loop of their nest."""
    nests: dict[Var, list[tuple[Cursor[For], ByteSum]]] = {}
    has_bytes = any(dtypes.BYTES[each.dtype] == 1 for stmt in func.body for each in stmt.loaded)
    for loop in loops(func) if has_bytes else ():
        if not loop.loops or loop.scope or loops(loop) or not loop.loops[0].stmt.keys.isdisjoint(done):
            continue
        found = byte_sum(loop.stmt, context_at(loop).ranges)
        if found and _is_scaled(loop, found) and found.regular(DEPTH):
            nests.setdefault(loop.loops[0].stmt.var, []).append((loop, found))
    return nests


def _rows_and_columns(loop: Cursor[For], found: ByteSum) -> tuple[Cursor[For], Cursor[For]] | None:
    """Two loops around the blocks, of which each moves one operand. The result is contiguous along the second."""
    moving = [variables(*load.indices) for load in found.loads if found.var in variables(*load.indices)]
    for outer, inner in zip(loop.loops[:-2], loop.loops[1:-1], strict=True):
        pair = {outer.stmt.var, inner.stmt.var}
        is_apart = {frozenset(each & pair) for each in moving} == {frozenset([var]) for var in pair}
        if is_apart and without_allocs(outer.stmt.body) == (inner.stmt,):
            results = (each for each in accesses(outer) if each.is_write and pair <= variables(*each.indices))
            is_turned = any(outer.stmt.var in variables(each.indices[-1]) for each in results)
            return (inner, outer) if is_turned else (outer, inner)
    return None


def _interleaved(axis: int, group: int, *indices: Expr) -> list[Expr]:
    *others, last = (*indices[:axis], *indices[axis + 1 :])
    return [*others, last // group, indices[axis], last % group] if group > 1 else [*others, last, indices[axis]]


def _copy_in_squares(planner: CpuPlanner, copy: str, axis: int) -> None:
    """Transpose groups of four bytes in registers."""
    sch, own = planner.sch, planner.own_loops(copy)
    moving = variables(planner.block(copy).stmt.axes[axis].value)
    column = next(each for each in own if each.var in moving)
    height, length = (static(planner.loop(each).stmt.extent) or 1 for each in (column, own[-1]))
    side = math.gcd(length // DEPTH, _SQUARE)
    require(height % _SQUARE == 0 and length % DEPTH == 0, "its edges would need masks")
    (a, b), (c, d, e) = sch.split(column, [None, _SQUARE]), sch.split(own[-1], [None, side, DEPTH])
    sch.reorder(a, *(each for each in own[:-1] if each != column), c, d, b, e)
    for each in (d, b, e):
        sch.vectorize(each)


def _across_columns(planner: CpuPlanner, rows: Cursor[For], columns: Cursor[For], summed: list[Var]) -> None:
    sch, var, name = planner.sch, columns.stmt.var, planner.label(rows.loops[0] if rows.loops else rows)
    require(planner.size(rows.stmt.extent) > _FEW_ROWS, "a copy would be read too few times")
    width = planner.target.lanes(4)
    panel = planner.knobs.choose(f"{name}.lanes", _PANEL_REGISTERS * width, (width, 2 * width, 4 * width))
    require(planner.size(columns.stmt.extent) >= panel, "the weight has few rows")
    staged = {}
    for access in accesses(columns, columns.stmt.loaded - columns.stmt.stored):
        axes = [axis for axis, index in enumerate(access.indices) if var in variables(index)]
        if axes and axes != [len(access.indices) - 1] and rows.stmt.var not in variables(*access.indices):
            require(len(axes) == 1 and access.block_name, "a weight cannot be copied")
            is_summed = dtypes.BYTES[access.buffer.dtype] == 1 and variables(access.indices[-1]) & {*summed}
            staged[str(access.block_name), access.buffer.name] = axes[0], DEPTH if is_summed else 1
    row, is_even = planner.handle(rows), (static(columns.stmt.extent) or 1) % panel == 0
    panels, lane = sch.split(planner.handle(columns), [None, panel if is_even else str(panel)])
    sch.reorder(panels, row, lane)
    for (reader, buffer), (axis, group) in staged.items():
        copy = sch.read_at(panels, reader, buffer, "local").name
        sch.transform_layout(copy, ("write", 0), partial(_interleaved, axis, group))
        if group == 1 or not planner.attempt(_copy_in_squares, planner, copy, axis):
            if group > 1:
                sch.split(planner.own_loops(copy)[-1], [None, group])
            vectorize_block(planner, copy, group=int(group > 1))
    sch.annotate(lane, "lanes", panel)
    sch.vectorize(lane)
    if planner.threads > 1 and planner.work(columns.stmt) * planner.size(rows.stmt.extent) >= PARALLEL_WORK:
        planner.attempt(sch.parallel, panels)


def _across_blocks(planner: CpuPlanner, loop: Cursor[For], found: ByteSum) -> None:
    around = find_loop(planner.sch.func, loop.loops[-1].stmt.var)
    read = (found.regular(DEPTH) or found).loads
    require(all(is_evenly_spaced(load, around.stmt.var) for load in read), "its blocks are scattered")
    handle, width = planner.handle(around), planner.target.lanes(4)
    if around.stmt.kind == "serial":
        planner.sch.annotate(handle, "lanes", width)
        planner.sch.vectorize(handle)


def _schedule(planner: CpuPlanner, top: Var, sums: list[tuple[Cursor[For], ByteSum]], few: set[str]) -> None:
    names = [block.stmt.name for block in blocks(sums[0][0].loops[0])]
    before = {block.stmt.name for block in blocks(planner.sch.func)}
    for loop, _ in sums:
        planner.sch.annotate(planner.handle(loop), ANNOTATION, True)
    pair, summed = _rows_and_columns(*sums[0]), [loop.stmt.var for loop, _ in sums]
    orders = (pair, pair[::-1]) if pair and few.isdisjoint(names) else ()
    notes, product = list[str](), panel_product(*sums[0]) if len(sums) == 1 else None
    if product and planner.attempt(lambda: notes.append(tile_panels(planner, product))):
        (lanes,) = notes
    elif chosen := next((each for each in orders if planner.attempt(_across_columns, planner, *each, summed)), None):
        lanes = f"lanes across a copied panel of loop `{chosen[1].stmt.var.name}`"
    else:
        is_across = all([planner.attempt(_across_blocks, planner, *each) for each in sums])  # noqa: C419
        around = sums[0][0].loops[-1].stmt.var.name
        lanes = f"lanes across loop `{around}`" if is_across else f"one block at a time, because {planner.refusal}"
        use_threads(planner, top)
    planner.done.update(names, {block.stmt.name for block in blocks(planner.sch.func)} - before)
    planner.notes.append(f"{listed(names)}: sums of byte products by dot-product instructions, with {lanes}")


def _specialize(planner: CpuPlanner, rows: Cursor[For], columns: Cursor[For]) -> set[str]:
    """Give the calls in which either operand has few rows a copy of the function. Gives that copy's blocks."""
    func, most = planner.sch.func, {columns: _PANEL_REGISTERS * planner.target.lanes(4) - 1, rows: _FEW_ROWS}
    free = free_sizes(func)
    tests = [loop.stmt.extent <= limit for loop, limit in most.items() if loop.stmt.extent in free]
    names, condition = set[str](), " or ".join(map(str, tests))
    if tests and planner.attempt(lambda: names.update(each.name for each in planner.sch.specialize(condition))):
        planner.notes.append(f"variants for {condition}, and the rest")
    return names


def size_classes(func: PrimFunc) -> list[Expr]:
    """A weight in panels has another schedule for one row."""
    products = [panel_product(*sums[0]) for sums in _sums(func, ()).values()]
    return row_classes(products[0]) if len(products) == 1 and products[0] else []


def schedule_byte_sums(planner: CpuPlanner) -> None:
    def nests() -> dict[Var, list[tuple[Cursor[For], ByteSum]]]:
        found = _sums(planner.sch.func, planner.done)
        # Without the instructions, only a weight in panels needs more than the general rule.
        return {top: sums for top, sums in found.items() if byte_dot_for(planner.target) or panel_product(*sums[0])}

    if not (found := nests()):
        return
    pairs = [pair for sums in found.values() if not panel_product(*sums[0]) and (pair := _rows_and_columns(*sums[0]))]
    few = _specialize(planner, *pairs[0]) if len(pairs) == 1 and not planner.done else set()
    if not pairs and not planner.done:
        planner.attempt(specialize, planner, size_classes(planner.sch.func))
    for top in nests():
        planner.attempt(_schedule, planner, top, nests()[top], few)
