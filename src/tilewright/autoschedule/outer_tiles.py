"""Register tiles of outer products, as in BLIS: a row's value is broadcast against vectors of columns.

    parallel for each mc × nc tile of the output:
        for each block of kc along the reduction:
            pack the operands that this tile alone uses
            for each mr × nr register tile: accumulate
        apply the epilogue to the tile

The operands and the accumulator are padded to whole register tiles, so the inner loop has no edges.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.analysis.intervals import interval
from tilewright.autoschedule.knobs import ContractionShape
from tilewright.autoschedule.planner import Planner, cost_of, listed, pattern
from tilewright.autoschedule.problem import Problem, around, attach_epilogues, even_blocks, fold_epilogue, loops_by_axis
from tilewright.autoschedule.vectors import PARALLEL_WORK, vectorize_block
from tilewright.intrinsics import DotProduct, dot_product_for
from tilewright.ir import dtypes
from tilewright.ir.expr import Binary, Expr, Load, Var
from tilewright.ir.index_map import IndexMap
from tilewright.ir.stmt import loads, variables
from tilewright.layout import packed_panels
from tilewright.schedule.common import only_store
from tilewright.schedule.reductions import update_of
from tilewright.schedule.staging import operands_of
from tilewright.schedule.trace import LoopHandle

_PACKINGS = ("none", "tile", "whole")
_LATENCY = 4


@dataclass(frozen=True)
class Tiling:
    mr: int
    nr: int
    mc: int
    nc: int
    kc: int
    order: str
    pack_rows: str
    pack_columns: str
    unroll: int


def _instruction(planner: Planner, problem: Problem) -> DotProduct | None:
    """The dot-product instruction that computes this contraction exactly, if there is one."""
    block, product = planner.block(problem.name).stmt, dot_product_for(planner.cpu)
    update, operands = update_of(block), operands_of(block)
    term = update.term
    if not (product and isinstance(term, Binary) and (update.op, term.op, term.dtype) == ("add", "mul", "int32")):
        return None
    low, high = dtypes.LIMITS[product.dtype]
    narrow = all(low <= interval(each, {})[0] and interval(each, {})[1] <= high for each in operands)
    deep = all(problem.depth in variables(each) for each in operands) and len(block.axes_of("reduce")) == 1
    apart = problem.rows is not None and all(
        not {problem.rows, problem.columns} <= variables(each) for each in operands
    )
    return product if narrow and deep and apart and operands == [term.a, term.b] else None


def _register_tile(planner: Planner, problem: Problem, lanes: int, spare: int) -> tuple[int, int]:
    """The tile that takes the fewest cycles over the whole padded output, at two operations and two loads a cycle."""

    def cycles(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        step = max(rows * vectors / 2, _LATENCY + 1) + 0.15 * (rows + 1.5 * vectors)
        return math.ceil(problem.m / rows) * math.ceil(problem.n / (vectors * lanes)) * step

    free = planner.cpu.vector_registers - 1 - spare
    tiles = [
        (rows, vectors)
        for vectors in range(1, 9)
        for rows in range(1, 15)
        if rows * vectors + vectors * (rows > 1) <= free
    ]
    rows, vectors = min(tiles, key=cycles)
    return rows, vectors * lanes


def _choose(planner: Planner, problem: Problem, instruction: DotProduct | None) -> Tiling:
    block, cpu, name = planner.block(problem.name).stmt, planner.cpu, problem.name
    update, operands, lanes = update_of(block), operands_of(block), planner.lanes(block.stored)
    width = dtypes.BYTES[instruction.dtype] if instruction else cpu.vector_bytes // lanes
    m, n, k = problem.m, problem.n, math.prod(problem.sizes[axis.var] for axis in block.axes_of("reduce"))
    others = math.prod(problem.sizes.values()) // (m * n * k)
    planner.knobs.contractions.append(ContractionShape(name, m, n, k, width))

    def choose(knob: str, default: int, candidates: set[int]) -> int:
        return planner.knobs.choose(f"{name}.{knob}", default, candidates)

    def reads_directly(axis: Var | None, along: Var) -> bool:
        own = [operand for operand in operands if axis in variables(operand)]
        return all(isinstance(operand, Load) and pattern(operand.indices, along) != "scattered" for operand in own)

    is_product = isinstance(update.term, Binary) and (update.op, update.term.op) == ("add", "mul")
    spare = (
        0
        if is_product and cpu.has_fma and dtypes.is_float(update.term.dtype)
        else 1
        if is_product or update.op == "add"
        else 2
    )
    mr, nr = _register_tile(planner, problem, lanes, spare + (cost_of(update.term) > 12) * 3)
    mr = choose("mr", mr, {r for r in (2, 3, 4, 5, 6, 8, 12, 14) if r <= m})
    nr = -(-choose("nr", nr, {v * lanes for v in (1, 2, 3, 4)}) // lanes) * lanes

    # With few rows, each column is used too seldom to pack: the operand streams past a tile in the first-level cache.
    streams = problem.rows is None or (m <= 2 * mr and reads_directly(problem.columns, problem.columns))
    threads = planner.threads if problem.is_worth_threads(planner) else 1
    wanted = choose("tasks", threads, {threads, 2 * threads, 4 * threads})
    shares, inner = math.ceil(wanted / others), k // problem.sizes[problem.depth]
    if streams:
        kc = k if k <= 32 or n * width <= 512 else 16
        mc, nc = even_blocks(m, m, mr), even_blocks(n, max(cpu.l1_bytes // (2 * width * m), nr), nr, shares)
    else:
        kc = k if k * nr * width <= cpu.l1_bytes else cpu.l1_bytes // (nr * width)
        most_rows = max(cpu.l2_bytes // (2 * kc * width), mr)
        by_columns = n >= shares * 4 * nr and m <= 4 * most_rows
        mc = even_blocks(m, m + mr if by_columns else most_rows, mr, 1 if by_columns else shares)
        nc = even_blocks(
            n, cpu.l2_bytes // (2 * kc * width) if by_columns else 1024, nr, math.ceil(shares / math.ceil(m / mc))
        )
    mc, nc = choose("mc", mc, around(mc, mr, m)), choose("nc", nc, around(nc, nr, n))
    group = instruction.depth if instruction else 1
    kc = even_blocks(k, kc, 16 if inner == 1 and kc < k else group * inner)
    kc = choose("kc", kc, around(kc, 16 * inner, k) | {k})

    def packing(axis: Var | None, default: str) -> str:
        knob = "pack_rows" if axis is problem.rows else "pack_columns"
        return planner.knobs.choose(f"{name}.{knob}", default, _PACKINGS[bool(instruction) :])

    def is_reused(axis: Var | None, tiles: int) -> bool:
        outer = [
            a.var
            for a in block.axes_of("spatial")
            if a.var not in (problem.rows, problem.columns) and problem.sizes[a.var] > 1
        ]
        return tiles > 1 or any(
            var not in variables(each) for each in operands if axis in variables(each) for var in outer
        )

    direct_rows = not instruction and reads_directly(problem.rows, block.axes_of("reduce")[-1].var)
    rows = (
        "none"
        if problem.rows is None or direct_rows
        else "whole"
        if is_reused(problem.rows, 1 if nc >= 512 else math.ceil(n / nc))
        else "tile"
    )
    columns = (
        "none" if streams and not instruction else "whole" if is_reused(problem.columns, math.ceil(m / mc)) else "tile"
    )
    order = planner.knobs.choose(
        f"{name}.order", "rows" if nc * kc * width <= cpu.l2_bytes // 2 else "columns", ("rows", "columns")
    )
    unroll = choose("unroll", 1, {1, 2, 4})
    mc, nc, kc = (math.ceil(size / step) * step for size, step in ((mc, mr), (nc, nr), (kc, group * inner)))
    return Tiling(
        mr, nr, mc, nc, kc // inner, order, packing(problem.rows, rows), packing(problem.columns, columns), unroll
    )


def _panel_map(problem: Problem, element: Load, summed: list[Var], panel: int, group: int) -> IndexMap:
    """The layout of a packed operand: other axes first, then panels of columns, or whole rows, along the reduction."""
    inputs = dict(zip(element.indices, (Var(f"i{n}") for n in range(len(element.indices))), strict=True))
    tiled = next((axis for axis in (problem.columns, problem.rows) if axis in inputs), None)
    steps = [inputs[var] for var in summed if var in inputs]
    outputs: list[Expr] = [inputs[var] for var in inputs if var is not tiled and var not in summed]
    if tiled is problem.columns:
        length, depth = (
            element.buffer.shape[element.indices.index(var)]
            for var in (tiled, next(v for v in reversed(summed) if v in inputs))
        )
        first, *rest = packed_panels(length, depth, panel, group).calculate_bottom_index([inputs[tiled], steps.pop()])
        outputs += [first, *steps, *rest]
    else:
        outputs += [*([] if tiled is None else [inputs[tiled]]), *steps]
    return IndexMap(tuple(inputs.values()), tuple(outputs))


def _stage(
    planner: Planner, problem: Problem, tiling: Tiling, instruction: DotProduct | None
) -> tuple[dict[str, str], list[str]]:
    """Pad the block to whole register tiles and pack its operands. Gives each pack's mode, and its readers."""
    sch, name = planner.sch, problem.name
    block = planner.block(name).stmt
    summed, group = [axis.var for axis in block.axes_of("reduce")], instruction.depth if instruction else 1
    staged = [
        sch.stage_operand(name, n, instruction.dtype if instruction else None).name
        for n in range(len(operands_of(block)))
    ]
    sch.pad_einsum(
        name,
        [
            {problem.rows: tiling.mr, problem.columns: tiling.nr, problem.depth: group}.get(var, 1)
            for var in block.bindings
        ],
    )
    for copy in staged:
        if planner.block(copy).stmt.writes[0] not in planner.block(name).stmt.reads:
            sch.compute_inline(copy)
    packs = {}
    for element in dict.fromkeys(loads(update_of(planner.block(name).stmt).term)):
        pack, used = element.buffer.name, variables(element)
        mode = tiling.pack_columns if problem.columns in used else tiling.pack_rows
        if mode == "none" or used.isdisjoint(summed) or {problem.rows, problem.columns} <= used:
            sch.compute_inline(pack)
            continue
        for producer in sch.get_producers(pack):
            if planner.is_open(producer.name) and len(sch.get_consumers(producer)) == 1:
                planner.attempt(sch.compute_inline, producer)
        sch.transform_layout(pack, ("write", 0), _panel_map(problem, element, summed, tiling.nr, group), pad_value=0)
        packs[pack] = mode
    return packs, [handle.name for handle in sch.get_consumers(name)]


def _schedule_pack(planner: Planner, pack: str, problem: Problem, *, grouped: bool, whole: bool) -> None:
    sch, own = planner.sch, planner.own_loops(pack)
    block = planner.block(pack)
    group = int(grouped and len(own) >= 3 and planner.extent(own[-1]) <= 4)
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
        and problem.is_worth_threads(planner)
        and planner.work(planner.loop(serial[0]).stmt) >= PARALLEL_WORK // 2
    ):
        planner.run_in_parallel(serial[:-1] or serial)


def tile_as_outer_products(planner: Planner, problem: Problem) -> None:
    sch, name = planner.sch, problem.name
    instruction = _instruction(planner, problem)
    tiling = _choose(planner, problem, instruction)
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
    i0, i1, i2 = sch.split(
        sch.add_unit_loop(name) if problem.rows is None else loops[problem.rows],
        [None, tiling.mc // tiling.mr, tiling.mr],
    )
    j0, j1, j2 = sch.split(loops[problem.columns], [None, tiling.nc // tiling.nr, tiling.nr])
    blocked: list[LoopHandle] = []
    if tiling.kc < problem.sizes[problem.depth] or variables(planner.loop(steps[0]).stmt.extent):
        blocked, steps[0] = (pair := sch.split(steps[0], [None, tiling.kc]))[:1], pair[1]
    tile, lanes = [i2], [j2]
    if instruction:
        steps[-1], within = sch.split(steps[-1], [None, instruction.depth])
        vector, lane = sch.split(j2, [None, instruction.lanes])
        tile, lanes = [i2, vector], [lane, within]
    if tiling.unroll > 1:
        steps[-1], repeated = sch.split(steps[-1], [None, tiling.unroll])
        tile = [repeated, *tile]
    middle = [i1, j1] if tiling.order == "rows" else [j1, i1]
    sch.reorder(*outer, i0, j0, *blocked, *middle, *steps, *tile, *lanes)
    fused = attach_epilogues(planner, finish, j0 if blocked else middle[-1], unroll=not blocked)
    for pack, mode in packs.items():
        if mode == "tile":
            sch.compute_at(pack, blocked[0] if blocked else j0, preserve_unit_loops=True)
        _schedule_pack(planner, pack, problem, grouped=bool(instruction), whole=mode == "whole")

    init = sch.decompose_reduction(name, (blocked or steps)[0]).name
    update = planner.sch.get(name).name
    *init_tile, init_lanes = planner.own_loops(init)[-2 - bool(instruction) :]
    for loop in (
        *tile,
        *init_tile,
        *(step for step in steps[1:] if planner.extent(step) <= 3 and not variables(planner.loop(step).stmt.extent)),
    ):
        sch.unroll(loop)
    sch.vectorize(init_lanes)
    if instruction:
        sch.tensorize(lanes[0], instruction.name)
    else:
        sch.vectorize(j2)
    if problem.is_worth_threads(planner):
        planner.run_in_parallel([*outer, i0, j0])
    planner.done.update([init, update])
    how = f"{tiling.mr}×{tiling.nr} register tiles" + (f" of {instruction.name}" if instruction else "")
    planner.notes.append(
        f"`{name}`: {'contraction' if problem.rows is not None else 'reduction across vectors'} in {how}, "
        f"{tiling.mc}×{tiling.nc}×{tiling.kc} cache blocks, "
        f"packing {tiling.pack_rows} for rows and {tiling.pack_columns} for columns; "
        + (f"fused {listed(fused)}" if fused else "nothing fused")
    )
