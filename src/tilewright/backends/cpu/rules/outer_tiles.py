"""Register tiles of outer products, as in BLIS: a row's value is broadcast against vectors of columns.

    parallel for each task of height × width register tiles:
        for each chunk of kc along the reduction:
            pack the operands that this task alone uses
            for each mr × nr register tile: sum the chunk, add the carry, and after the last apply the epilogue

The sums are padded to whole register tiles, and so are the operands that are packed, so the inner loop has no edges.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from tilewright.analysis.inverse import box_context
from tilewright.analysis.safety import in_range
from tilewright.analysis.sets import proves
from tilewright.autoschedule.planner import listed, panel_width
from tilewright.autoschedule.problem import Problem, fold_epilogue, loops_by_axis
from tilewright.backends.cpu.rules.epilogues import place_epilogues, vectorize_epilogues
from tilewright.backends.cpu.rules.planner import PARALLEL_WORK, CpuPlanner
from tilewright.backends.cpu.rules.tiling import (
    GemmTiling,
    choose_tiling,
    instruction_for,
    is_worth_threads,
    plain_element,
)
from tilewright.backends.cpu.rules.vectors import vectorize_block
from tilewright.intrinsics import DotProduct
from tilewright.ir import dtypes
from tilewright.ir.expr import Compound, Expr, Load, Var, ceildiv
from tilewright.ir.index_map import IndexMap
from tilewright.ir.intervals import interval
from tilewright.ir.stmt import loads, variables
from tilewright.layout import packed_panels
from tilewright.schedule.common import only_store
from tilewright.schedule.reductions import update_of
from tilewright.schedule.staging import operands_of
from tilewright.schedule.trace import LoopHandle

_PREFETCH_PARTS = 8


def _panel_map(
    problem: Problem, element: Load, summed: list[Var], panel: int, instruction: DotProduct | None
) -> IndexMap:
    """The layout of a packed operand: other axes first, then panels of columns, or whole rows, along the reduction."""
    inputs = dict(zip(element.indices, (Var(f"i{n}") for n in range(len(element.indices))), strict=True))
    tiled = next((axis for axis in (problem.columns, problem.rows) if axis in inputs), None)
    steps = [inputs[var] for var in summed if var in inputs]
    outputs: list[Expr] = [inputs[var] for var in inputs if var is not tiled and var not in summed]
    group, rows = (instruction.depth, instruction.rows) if instruction else (1, 1)
    if tiled is problem.columns or (tiled is not None and rows > 1):
        panel = panel if tiled is problem.columns else rows
        length, depth = (
            element.buffer.shape[element.indices.index(var)]
            for var in (tiled, next(v for v in reversed(summed) if v in inputs))
        )
        first, *rest = packed_panels(length, depth, panel, group).calculate_bottom_index([inputs[tiled], steps.pop()])
        outputs += [first, *steps, *rest]
    else:
        outputs += [*([] if tiled is None else [inputs[tiled]]), *steps]
    return IndexMap(tuple(inputs.values()), tuple(outputs))


def _by_tiles(tiling: GemmTiling, *indices: Any) -> list[Any]:
    *others, i, j = indices
    return [*others, i // tiling.mr, j // tiling.nr, i % tiling.mr, j % tiling.nr]


def _by_registers(instruction: DotProduct, *indices: Any) -> list[Any]:
    *others, i, j = indices
    return [*others, i // instruction.rows, j // instruction.lanes, i % instruction.rows, j % instruction.lanes]


def _lies_well(planner: CpuPlanner, element: Load, problem: Problem, modes: dict[Var | None, str], nr: int) -> bool:
    """Whether an operand can be read in place with no test for the edge of its tile."""
    used = variables(element) & modes.keys()
    if len(used) != 1 or modes[axis := used.pop()] != "none":
        return False
    if axis is problem.rows:
        return True
    block = planner.block(problem.name).stmt
    context = box_context(
        {each.var: ceildiv(each.extent, nr) * nr if each.var is axis else each.extent for each in block.axes}
    )
    return all(proves(context, in_range(i, n)) for i, n in zip(element.indices, element.buffer.shape, strict=True))


def _stage(
    planner: CpuPlanner, problem: Problem, tiling: GemmTiling, instruction: DotProduct | None
) -> tuple[dict[str, str], list[str]]:
    """Pad the block to whole register tiles and pack its operands. Gives each pack's mode, and its readers."""
    sch, name = planner.sch, problem.name
    block = planner.block(name).stmt
    summed, group = [axis.var for axis in block.axes_of("reduce")], instruction.depth if instruction else 1
    # A row that is not packed is read where it lies, and so is a panel that the caller has packed.
    modes = {problem.rows: tiling.pack_rows, problem.columns: tiling.pack_columns}
    elements = [plain_element(operand) for operand in operands_of(block)]
    in_place = [each for each in elements if each is not None and _lies_well(planner, each, problem, modes, tiling.nr)]
    narrow = [
        instruction.operand_type(of_rows=problem.rows in variables(each)) if instruction else None
        for each in operands_of(block)
    ]
    staged = [
        sch.stage_operand(name, n, narrow[n]).name for n, element in enumerate(elements) if element not in in_place
    ]
    multiples = {problem.rows: tiling.mr, problem.columns: tiling.nr, problem.depth: group}
    kept = [element.buffer.name for element in in_place]
    sch.pad_einsum(name, [multiples.get(var, 1) for var in block.bindings], *[kept] * bool(kept))
    for copy in staged:
        if planner.block(copy).stmt.writes[0] not in planner.block(name).stmt.reads:
            sch.compute_inline(copy)
    packs = {}
    for element in dict.fromkeys(loads(update_of(planner.block(name).stmt).term)):
        pack, used = element.buffer.name, variables(element)
        if pack in kept:
            continue
        mode = tiling.pack_columns if problem.columns in used else tiling.pack_rows
        if mode == "none" or used.isdisjoint(summed) or {problem.rows, problem.columns} <= used:
            sch.compute_inline(pack)
            continue
        for producer in sch.get_producers(pack):
            if planner.is_open(producer.name) and len(sch.get_consumers(producer)) == 1:
                planner.attempt(sch.compute_inline, producer)
        sch.transform_layout(
            pack, ("write", 0), _panel_map(problem, element, summed, tiling.nr, instruction), pad_value=0
        )
        packs[pack] = mode
    return packs, [handle.name for handle in sch.get_consumers(name)]


def _schedule_pack(planner: CpuPlanner, pack: str, problem: Problem, *, grouped: bool, whole: bool) -> None:
    sch, own = planner.sch, planner.own_loops(pack)
    block = planner.block(pack)
    group = int(grouped and len(own) >= 3 and planner.extent(own[-1]) <= 8)
    main = own[: len(own) - group]
    if (
        len(main) >= 3
        and ("contiguous", False) in planner.patterns(block, planner.loop(main[-1]).stmt.var)
        and not whole
    ):
        # The source's rows cross the panels, so read each row through.
        sch.reorder(main[-2], main[-3])
    vectorize_block(planner, pack, group)
    planner.done.add(pack)
    serial = [loop for loop in planner.own_loops(pack) if planner.loop(loop).stmt.kind == "serial"]
    if (
        whole
        and serial
        and is_worth_threads(planner, problem)
        and planner.work(planner.loop(serial[0]).stmt) >= PARALLEL_WORK // 2
    ):
        planner.run_in_parallel(serial[:-1] or serial)


def _element(planner: CpuPlanner, update: str, buffer: str) -> Load:
    return next(load for load in loads(only_store(planner.block(update).stmt).value) if load.buffer.name == buffer)


def _prefetch(
    planner: CpuPlanner,
    problem: Problem,
    tiling: GemmTiling,
    update: str,
    step: LoopHandle,
    blocks: list[LoopHandle],
    strip: LoopHandle,
) -> None:
    """Panels that the caller has packed come from memory, so fetch them ahead of the arithmetic."""
    block = planner.block(update)
    for element in dict.fromkeys(loads(only_store(block.stmt).value)):
        buffer = element.buffer
        if buffer not in block.func.buffers or not panel_width(element.indices, problem.columns) or problem.m == 1:
            continue
        if tiling.streams or tiling.order == "rows":
            parts = None if tiling.streams else _PREFETCH_PARTS
            planner.attempt(planner.sch.prefetch_next, step, update, buffer.name, blocks, strip, parts)


def _split(planner: CpuPlanner, loop: LoopHandle, factor: Expr) -> list[LoopHandle]:
    return planner.sch.split(loop, [None, factor if isinstance(factor, Compound) else str(factor)])


def tile_as_outer_products(planner: CpuPlanner, problem: Problem) -> None:
    sch, name = planner.sch, problem.name
    instruction = instruction_for(planner, problem)
    tiling = choose_tiling(planner, problem, instruction)
    finish = sch.isolate_reduction(name).name
    packs, readers = _stage(planner, problem, tiling, instruction)
    if readers != [finish]:
        sch.compute_inline(readers[0])
    finish = fold_epilogue(planner, finish)
    block = planner.block(name).stmt
    order = sorted(only_store(block).indices, key=lambda var: (var is problem.columns, var is problem.rows))
    if tuple(order) != only_store(block).indices:
        positions = [only_store(block).indices.index(var) for var in order]
        sch.transform_layout(name, ("write", 0), lambda *indices: [indices[position] for position in positions])

    loops = loops_by_axis(planner, name)
    outer = [loops[axis.var] for axis in block.axes_of("spatial") if axis.var not in (problem.rows, problem.columns)]
    steps = [loops[axis.var] for axis in block.axes_of("reduce")]
    strips, i2 = sch.split(sch.add_unit_loop(name) if problem.rows is None else loops[problem.rows], [None, tiling.mr])
    panels, j2 = sch.split(loops[problem.columns], [None, tiling.nr])
    is_chunked = tiling.kc < problem.sizes[problem.depth] or bool(variables(planner.loop(steps[0]).stmt.extent))
    tile, lanes, kc = [i2], [j2], tiling.kc
    if instruction:
        steps[-1], within = sch.split(steps[-1], [None, instruction.depth])
        vector, lane = sch.split(j2, [None, instruction.lanes])
        tile, lanes, kc = [i2, vector], [lane, within], kc // instruction.depth
        if instruction.rows > 1:
            tile[0], row = sch.split(i2, [None, instruction.rows])
            lanes.insert(0, row)
    elif any(dtypes.BYTES[buffer.dtype] == 1 for buffer in block.reads):
        # LLVM widens a register's worth of bytes as it loads them, but takes a longer vector apart by shuffles.
        vector, lane = sch.split(j2, [None, planner.lanes(block.stored)])
        tile, lanes = [i2, vector], [lane]
    sch.reorder(*outer, strips, panels, *steps, *tile, *lanes)
    fused = place_epilogues(planner, finish, panels)
    starts = [sch.decompose_reduction(name, steps[0]).name]
    update, chunks = sch.get(name).name, []
    if is_chunked:
        # A short last chunk would leave no time to fetch the next block of a packed weight.
        is_even = not (packs or tiling.streams or instruction) and bool(variables(planner.loop(steps[0]).stmt.extent))
        chunk, steps[0], *carrying = sch.chunk_reduction(steps[0], kc, *[True] * is_even)
        chunks, starts = [chunk], [*starts, *(each.name for each in carrying)]
        if problem.rows is not None:
            sch.transform_layout(carrying[1], ("write", 0), partial(_by_tiles, tiling))
    is_matrix = instruction is not None and instruction.rows > 1
    if instruction and is_matrix:
        sch.transform_layout(update, ("write", 0), partial(_by_registers, instruction))
    (i0, i1), (j0, j1) = (_split(planner, *each) for each in ((strips, tiling.height), (panels, tiling.width)))
    middle = [i1, j1] if tiling.order == "rows" else [j1, i1]
    sch.reorder(*outer, i0, j0, *chunks, *middle)
    for pack, mode in packs.items():
        is_strip = problem.rows in variables(_element(planner, update, pack)) and tiling.order == "rows"
        if mode == "tile":
            sch.compute_at(pack, i1 if is_strip else (chunks or [j0])[0], preserve_unit_loops=True)
        _schedule_pack(planner, pack, problem, grouped=bool(instruction), whole=mode == "whole")
    _prefetch(planner, problem, tiling, update, steps[-1], [j0, *chunks], i1)
    if is_worth_threads(planner, problem):
        planner.run_in_parallel([*outer, i0, j0])

    vectorize_epilogues(planner, fused, unroll=not is_chunked)
    for start in starts:
        *rows, columns = planner.own_loops(start)[-len(tile) - 1 - is_matrix :]
        if is_matrix:
            sch.vectorize(rows.pop())
        for loop in rows:
            sch.unroll(loop)
        sch.vectorize(columns)
    short = [step for step in steps[1:] if planner.extent(step) <= 3 and not variables(planner.loop(step).stmt.extent)]
    for loop in (*tile, *short):
        sch.unroll(loop)
    if tiling.unroll > 1 and interval(planner.loop(steps[-1]).stmt.extent, {})[1] >= 4 * tiling.unroll:
        sch.annotate(steps[-1], "unroll_count", tiling.unroll)
    if instruction:
        sch.tensorize(lanes[0], instruction.name)
    else:
        sch.vectorize(lanes[0])
    planner.done.update([*starts, update])
    how = f"{tiling.mr}×{tiling.nr} register tiles" + (f" of {instruction.name}" if instruction else "")
    sides = [(tiling.height, tiling.mr), (tiling.width, tiling.nr)]
    mc, nc = (interval(count, {})[1] * side for count, side in sides)
    planner.notes.append(
        f"`{name}`: {'contraction' if problem.rows is not None else 'reduction across vectors'} in {how}, "
        f"{'up to ' * bool(variables(tiling.height, tiling.width))}{mc}×{nc}×{tiling.kc} cache blocks, "
        f"packing {tiling.pack_rows} for rows and {tiling.pack_columns} for columns; "
        + (f"fused {listed(fused)}" if fused else "nothing fused")
    )
