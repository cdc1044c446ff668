"""The sizes and packing of a tiling by outer products, from the problem and the machine."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright.autoschedule.contraction import FEW_ROWS
from tilewright.autoschedule.knobs import ContractionShape
from tilewright.autoschedule.planner import group_width, panel_width, pattern
from tilewright.autoschedule.problem import Problem
from tilewright.backends.cpu.rules.cost import step_cycles
from tilewright.backends.cpu.rules.planner import PARALLEL_WORK, CpuPlanner
from tilewright.intrinsics import DotProduct, bfloat_product_for, dot_product_for, matrix_product_for, mixed_product_for
from tilewright.ir import dtypes
from tilewright.ir.expr import (
    ONE,
    TRUE,
    Binary,
    Const,
    Expr,
    Load,
    Unary,
    Var,
    cast,
    ceildiv,
    equal,
    maximum,
    minimum,
    select,
    static,
)
from tilewright.ir.intervals import interval
from tilewright.ir.linear import simplify
from tilewright.ir.reduction import Update
from tilewright.ir.stmt import Block, loads, variables
from tilewright.ir.work import cost_of
from tilewright.schedule.common import extents_of
from tilewright.schedule.reductions import update_of
from tilewright.schedule.staging import operands_of

_PACKINGS = ("none", "tile", "whole")
_FEW_REGISTERS = 16
_TALLEST_BLOCK, _TALLEST_IN_PLACE, _WIDEST_BLOCK = 1056, 288, 1024
_TALLEST_SHARED = 64
_STREAMED_STEPS = 64
"""Later strips of rows read a panel again. After so few steps, memory has no time to go idle."""
_LONGEST_CHAIN, _GEMV_CHAIN = 512, 128
"""Rounding error grows with the number of terms that one register adds up."""


@dataclass(frozen=True)
class GemmTiling:
    """A task has `height` × `width` register tiles of mr × nr, and takes `kc` steps of the outermost reduce axis.

    With `streams`, there are so few rows that the columns' operand passes by once.
    """

    mr: int
    nr: int
    height: Expr
    width: Expr
    kc: int
    order: str
    pack_rows: str
    pack_columns: str
    unroll: int
    streams: bool


def even_blocks(size: int, limit: int, step: int, multiple: int = 1) -> int:
    """The block length, a multiple of `step` up to about `limit`, that cuts `size` into equal parts.

    The number of parts is a multiple of `multiple` where the size allows.
    """
    steps = math.ceil(size / step)
    parts = math.ceil(math.ceil(steps / max(limit // step, 1)) / multiple) * multiple
    return math.ceil(steps / parts) * step


def around(default: int, step: int, size: int, scales: Sequence[float] = (0.25, 0.5, 0.75, 1.5, 2, 4)) -> set[int]:
    return {even_blocks(size, int(default * scale), step) for scale in scales}


def _least_work(problem: Problem) -> int:
    return (2 if problem.m > 4 else 1) * PARALLEL_WORK


def is_worth_threads(planner: CpuPlanner, problem: Problem) -> bool:
    return planner.threads > 1 and math.prod(problem.sizes.values()) >= _least_work(problem)


def _fits(operand: Expr, dtype: str) -> bool:
    if dtypes.is_float(dtype):
        return isinstance(operand, Unary) and operand.op == "cast" and operand.a.dtype == dtype
    (low, high), (least, most) = interval(operand, {}), dtypes.LIMITS[dtype]
    return least <= low and high <= most


def _mixed_product(planner: CpuPlanner, problem: Problem, operands: Sequence[Expr]) -> DotProduct | None:
    """For rows of unsigned bytes, and columns of signed ones."""
    rows, columns = ([each for each in operands if axis in variables(each)] for axis in (problem.rows, problem.columns))
    match rows, columns:
        case [row], [Unary("cast", Load() as signed)] if _fits(row, "uint8") and signed.dtype == "int8":
            return mixed_product_for(planner.target, signed, planner.sch.func.pair_sums)
    return None


def lies_in_groups(block: Block, problem: Problem, instruction: DotProduct) -> bool:
    """Whether the operands are stored as the instruction takes them, in whole groups."""
    depth, group = problem.depth, Const(instruction.depth)
    for element in map(plain_element, operands_of(block)):
        if element is None or element.indices[-1] != Binary("floormod", depth, group, dtypes.INDEX):
            return False
        if element.dtype != instruction.operand_type(of_rows=problem.rows in variables(element)):
            return False
    whole = simplify(extents_of(block.axes)[depth] % group) == Const(0)
    return whole and instruction.rows == 1 and _panel(block, problem.columns) % instruction.lanes == 0


def instruction_for(planner: CpuPlanner, problem: Problem) -> DotProduct | None:
    """The dot-product instruction that computes this contraction, if there is one."""
    block, cpu = planner.block(problem.name).stmt, planner.target
    update, operands = update_of(block), operands_of(block)
    term = update.term
    if dtypes.is_float(term.dtype):
        # Few rows do better to stream the other operand past, as it lies.
        product = bfloat_product_for(cpu) if problem.m > FEW_ROWS else None
    else:
        grouped = {group_width(each.indices) for each in loads(*operands)} - {0}
        matrix = matrix_product_for(cpu, "int8") if problem.m > (FEW_ROWS if grouped else 1) else None
        product = _mixed_product(planner, problem, operands) or matrix or dot_product_for(cpu)
    if not (product and isinstance(term, Binary) and (update.op, term.op, term.dtype) == ("add", "mul", product.total)):
        return None
    narrow = bool(product.first) or all(_fits(each, product.dtype) for each in operands)
    deep = all(problem.depth in variables(each) for each in operands) and len(block.axes_of("reduce")) == 1
    apart = problem.rows is not None and all(
        not {problem.rows, problem.columns} <= variables(each) for each in operands
    )
    return product if narrow and deep and apart and operands == [term.a, term.b] else None


def _register_tile(
    planner: CpuPlanner, problem: Problem, lanes: int, spare: int, panel: int, step: int
) -> tuple[int, int]:
    """The tile that takes the fewest cycles over the whole padded output. Its rows are a multiple of `step`."""
    block = planner.block(problem.name).stmt
    # A number of rows that is not known yet is, on average, half a tile short of whole tiles. A few are mostly a batch,
    # whose size is a power of two, as the guess is.
    is_open = problem.m > FEW_ROWS and any(axis.var is problem.rows and variables(axis.extent) for axis in block.axes)

    def cycles(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        strips = problem.m / rows + 0.5 if is_open else math.ceil(problem.m / rows)
        return strips * math.ceil(problem.n / (vectors * lanes)) * step_cycles(rows, vectors)

    free = planner.target.vector_registers - 1 - spare
    widest = 8 if problem.m == 1 or problem.n <= 8 * lanes else 4
    tiles = [
        (rows, vectors)
        for vectors in range(1, widest + 1)
        for rows in range(step, min(problem.m, 14) + step, step)
        # LLVM loads all the operands of a matrix instruction's step before it uses any.
        if rows * vectors + (rows // step + vectors * step - 1 - spare if step > 1 else vectors * (rows > 1)) <= free
    ]
    aligned = [tile for tile in tiles if panel and (tile[1] * lanes % panel == 0 or panel % (tile[1] * lanes) == 0)]
    # Panels come in fours, so any other number of them might reach past the last.
    is_fixed = not variables(extents_of(block.axes)[problem.columns])
    whole = [
        (rows, vectors)
        for rows, vectors in aligned
        if vectors * lanes % panel == 0
        and (vectors.bit_count() == 1 or (is_fixed and problem.n % (vectors * lanes) == 0))
    ]
    rows, vectors = min(whole or aligned or tiles, key=cycles)
    return rows, vectors * lanes


def _spare_registers(planner: CpuPlanner, update: Update) -> int:
    """What a step needs beside its accumulators and operands."""
    is_product = isinstance(update.term, Binary) and (update.op, update.term.op) == ("add", "mul")
    if is_product and planner.target.has_fma and dtypes.is_float(update.term.dtype):
        return 0
    return 1 + (update.op != "add") + 3 * (cost_of(update.term) > 12)


def plain_element(operand: Expr) -> Load | None:
    """The element that an operand is, perhaps converted."""
    while isinstance(operand, Unary) and operand.op == "cast":
        operand = operand.a
    return operand if isinstance(operand, Load) and not loads(*operand.indices) else None


def _reads_directly(block: Block, axis: Var | None, along: Var, *, converted: bool = False) -> bool:
    """Whether the operands that move with `axis` are elements, or on request `converted` ones, contiguous `along`."""
    own = [operand for operand in operands_of(block) if axis in variables(operand)]
    elements = [plain_element(each) if converted or isinstance(each, Load) else None for each in own]
    return all(element is not None and pattern(element.indices, along) != "scattered" for element in elements)


def _panel(block: Block, columns: Var) -> int:
    """The width of the panels in which the columns' operands are packed already, or 0."""
    elements = [plain_element(operand) for operand in operands_of(block) if columns in variables(operand)]
    widths = {0 if element is None else panel_width(element.indices, columns) for element in elements}
    return widths.pop() if len(widths) == 1 else 0


def _is_shared_by_batches(block: Block, problem: Problem, axis: Var | None) -> bool:
    batch = [a.var for a in block.axes_of("spatial") if a.var not in (problem.rows, problem.columns)]
    own = [variables(operand) for operand in operands_of(block) if axis in variables(operand)]
    return any(var not in used for used in own for var in batch if problem.sizes[var] > 1)


def _round_up(count: Expr, multiple: Expr) -> Expr:
    return _quotient(count, multiple) * multiple


def _quotient(count: Expr, divisor: Expr | int) -> Expr:
    return simplify((count + divisor - 1) // divisor)


def _task_shape(
    tiles: tuple[Expr, Expr], most: tuple[int, int], shares: Expr, is_wide: Expr | None
) -> tuple[Expr, Expr]:
    """The register tiles of a task, down and across: equal tasks of at most `most`, in a multiple of `shares`.

    The columns are shared out if that comes out about as even as the rows would, as each thread fetches only its own,
    provided that the product `is_wide`. With None they always are.
    """
    rows, columns = (maximum(count, 1) for count in tiles)
    down, across = _quotient(rows, most[0]), _quotient(columns, most[1])
    width = _quotient(columns, _round_up(across, shares))
    busiest = _quotient(_quotient(columns, width), shares) * width
    is_even = busiest * rows <= (_quotient(rows, shares) + 1) * columns
    by_columns = TRUE if is_wide is None else is_even & is_wide
    down = select(by_columns | equal(across % shares, 0), down, _round_up(down, shares))
    across = select(by_columns, _round_up(across, shares), across)
    return simplify(minimum(_quotient(rows, down), most[0])), simplify(minimum(_quotient(columns, across), most[1]))


def _shares(planner: CpuPlanner, problem: Problem, tasks: int) -> tuple[Expr, Expr]:
    """How many tasks each product of a batch should come in a multiple of, and whether it is large enough."""
    extents = extents_of(planner.block(problem.name).stmt.axes)
    spatial = [axis.var for axis in planner.block(problem.name).stmt.axes_of("spatial")]
    batch = math.prod((extents[var] for var in spatial if var not in (problem.rows, problem.columns)), start=ONE)
    shares = _quotient(Const(tasks), maximum(batch, 1))
    work = math.prod((cast(extent, "float32") for extent in extents.values()), start=cast(1, "float32"))
    return shares, simplify(work >= _least_work(problem))


def choose_tiling(planner: CpuPlanner, problem: Problem, instruction: DotProduct | None) -> GemmTiling:
    block, cpu = planner.block(problem.name).stmt, planner.target
    lanes, group = planner.lanes(block.stored), instruction.depth if instruction else 1
    m, n, k = problem.m, problem.n, math.prod(problem.sizes[axis.var] for axis in block.axes_of("reduce"))
    width = dtypes.BYTES[instruction.dtype] if instruction else cpu.vector_bytes // lanes
    inner, extents = k // problem.sizes[problem.depth], extents_of(block.axes)
    is_fixed = not variables(*extents.values())
    planner.knobs.contractions.append(ContractionShape(problem.name, m, n, k, width))

    def size(knob: str, default: int, candidates: Iterable[int], step: int = 1) -> int:
        return math.ceil(planner.knobs.choose(f"{problem.name}.{knob}", default, candidates) / step) * step

    # Panels that the instruction cannot read in place are copied, which is quick if no tile straddles two.
    stored = _panel(block, problem.columns)
    panel = stored if not instruction or lies_in_groups(block, problem, instruction) else 0
    spare = _spare_registers(planner, update_of(block)) + bool(instruction and instruction.widen)
    together = instruction.rows if instruction else 1
    mr, nr = _register_tile(planner, problem, lanes, spare, stored, together)
    mr = size("mr", mr, (rows for rows in (2, 3, 4, 5, 6, 8, 12, 14) if rows <= m and rows % together == 0), together)
    nr = size("nr", nr, (vectors * lanes for vectors in (1, 2, 3, 4)), lanes)
    is_packed = bool(panel) and (nr % panel == 0 or panel % nr == 0)
    # With few rows, each column is used too seldom to be worth packing.
    is_thin = m <= (FEW_ROWS if is_packed else max(2 * mr, FEW_ROWS // 2)) and (is_packed or not instruction)
    is_thin &= not _is_shared_by_batches(block, problem, problem.columns)
    streams = problem.rows is None or (
        is_thin and _reads_directly(block, problem.columns, problem.columns, converted=True)
    )

    if streams and is_packed:
        kc, most = group * (_GEMV_CHAIN if m <= mr else _STREAMED_STEPS), (_TALLEST_BLOCK, nr)
    elif streams:
        # A few rows of the large operand at a time stream past sums that stay in the second-level cache.
        kc = 16 if m > 1 else 8
        kc = _GEMV_CHAIN if static(extents[problem.columns]) and n * width <= 512 else 32 if k <= 32 else kc
        most = _TALLEST_BLOCK, max(min(cpu.l2_bytes // (4 * width * m), 4 * _WIDEST_BLOCK), nr)
    else:
        # Strips of rows pass over a block of packed columns. It fills half of the second-level cache, together with the
        # next block if that is being prefetched.
        kc = 2 * cpu.l1_bytes // (nr * width)
        kc = min(2 * kc, _LONGEST_CHAIN) if dtypes.is_float(update_of(block).term.dtype) else kc
        kc = even_blocks(k, kc, 1) if is_fixed else kc
        # Where a task packs nothing, it can be short, so that the sums which wait between chunks stay cached.
        tallest = _TALLEST_IN_PLACE if is_packed else _TALLEST_BLOCK
        most = tallest, min(max(cpu.l2_bytes // ((4 if is_packed else 2) * kc * width), nr), _WIDEST_BLOCK)
    step = min(kc, 16) if inner == 1 and kc < k else group * inner
    kc = even_blocks(k, kc + step - 1, step) if is_fixed else kc
    kc = size("kc", kc, around(kc, 16 * inner, k) | {k}, group * inner)

    threads = planner.threads if is_worth_threads(planner, problem) else 1
    shares, is_large = _shares(planner, problem, size("tasks", threads, (threads, 2 * threads, 4 * threads)))
    tiles = ceildiv(ONE if problem.rows is None else extents[problem.rows], mr), ceildiv(extents[problem.columns], nr)
    depth = math.prod(
        (cast(extents[axis.var], "float32") for axis in block.axes_of("reduce")), start=cast(1, "float32")
    )
    height = cast(tiles[0], "float32") * mr
    # Threads that share the rows keep their own results at hand, but each reads all the columns, and may pack them too.
    is_deep = depth >= height
    is_wide = is_deep & (tiles[1] * nr >= tiles[0] * mr) if is_packed else tiles[1] * _TALLEST_SHARED >= tiles[0]
    shared, alone = (
        _task_shape(tiles, (most[0] // mr, most[1] // nr), n, None if streams else is_wide) for n in (shares, ONE)
    )
    shape = simplify(select(is_large, shared[0], alone[0])), simplify(select(is_large, shared[1], alone[1]))
    if is_packed and not streams:
        # Nothing fetches a task's first block ahead, so it is small if the rows stay cached from one task to the next.
        is_cached = is_deep & (height * depth <= cpu.l2_bytes // (2 * width))
        shape = shape[0], simplify(select(is_cached, 1, shape[1]))
    mc, nc = (planner.size(each, problem.name) * tile for each, tile in zip(shape, (mr, nr), strict=True))
    if is_fixed:
        mc, nc = size("mc", mc, around(mc, mr, m), mr), size("nc", nc, around(nc, nr, n), nr)
        shape = Const(mc // mr), Const(nc // nr)

    def packing(knob: str, axis: Var | None, *, direct: bool, reused: bool) -> str:
        default = "whole" if reused or _is_shared_by_batches(block, problem, axis) else "tile"
        if instruction and is_packed:
            return "none"
        if instruction:
            return planner.knobs.choose(f"{problem.name}.{knob}", default, _PACKINGS[1:])
        return planner.knobs.choose(f"{problem.name}.{knob}", "none" if direct else default, _PACKINGS)

    direct = problem.rows is None or _reads_directly(block, problem.rows, block.axes_of("reduce")[-1].var)
    is_narrow = (is_fixed or bool(instruction)) and nc < min(n, 512)
    rows = packing("pack_rows", problem.rows, direct=direct, reused=streams or is_narrow)
    direct = streams or (is_packed and _reads_directly(block, problem.columns, problem.columns))
    columns = packing(
        "pack_columns", problem.columns, direct=direct, reused=is_fixed and mc < min(m, _TALLEST_BLOCK // 2)
    )
    order = "rows" if nc * kc * width <= cpu.l2_bytes * 0.6 and not streams else "columns"
    order = planner.knobs.choose(f"{problem.name}.order", order, ("rows", "columns"))
    # Unrolling pays for a tile with a register to spare, on a CPU with FMA. Otherwise it makes LLVM spill.
    is_roomy = cpu.has_fma and (mr + 1) * (nr // lanes) + 1 + spare < cpu.vector_registers and not instruction
    copies = 4 if cpu.vector_registers <= _FEW_REGISTERS else 2
    unroll = size("unroll", copies if is_roomy and not streams else 1, (1, 2, 4))
    return GemmTiling(mr, nr, *shape, max(kc // inner, 1), order, rows, columns, unroll, streams)
