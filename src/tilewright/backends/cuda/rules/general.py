"""The rule for all but contractions: a thread for each point, or a block of threads for each row."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tilewright.analysis.accesses import Access
from tilewright.analysis.allocation import with_private_buffers
from tilewright.analysis.dependence import Dependence, carried
from tilewright.analysis.reductions import reductions_of
from tilewright.analysis.safety import thread_obstacle
from tilewright.analysis.threads import THREAD_AXES, atomic_buffers, combined
from tilewright.autoschedule.fusion import merge_rows
from tilewright.autoschedule.planner import MAX_DEPTH, block_names, listed
from tilewright.autoschedule.triangles import tile_triangle
from tilewright.backends.cuda.rules.nests import BLOCK, points_of, streaming, width_of
from tilewright.backends.cuda.rules.planner import GpuPlanner, power_of_two
from tilewright.backends.cuda.rules.rows import bind_rows
from tilewright.hardware.gpu import NVIDIA
from tilewright.ir.cursor import Cursor, blocks, find, find_loop, loops
from tilewright.ir.expr import Var, static
from tilewright.ir.stmt import Block, For, Stmt, variables
from tilewright.schedule.common import plain_nest, require, without_allocs
from tilewright.schedule.trace import LoopHandle

_MOST_MERGED = 8
# With less work than this in a step of a serial loop, a launch would cost more than the step.
_WORTH_A_LAUNCH = 1 << 16
# A second launch costs about as much as this much work does in one block.
_BLOCK_WORK = 1 << 20
# A reduction is cut into parts of this many steps when its outputs are too few to fill the GPU.
_PART = 8192


def _open_nests(planner: GpuPlanner) -> list[Var]:
    tops = (block.loops[0].stmt for block in blocks(planner.sch.func) if block.scope_loops and not block.scope)
    return [top.var for top in dict.fromkeys(tops) if planner.done.isdisjoint(block_names(top))]


def schedule_nests(planner: GpuPlanner) -> None:
    for name in planner.open_blocks():
        planner.attempt(_order_loops, planner, name)
    for name in planner.open_blocks():
        planner.attempt(_reduce_in_parts, planner, name)
    previous: str | None = None
    for var in _open_nests(planner):
        second = find_loop(planner.sch.func, var)
        if previous and len(block_names((first := planner.block(previous).loops[0]).stmt)) < _MOST_MERGED:
            planner.attempt(_merge, planner, first, second)
        previous = block_names(second.stmt)[0]
    for var in _open_nests(planner):
        planner.attempt(tile_triangle, planner, find_loop(planner.sch.func, var), planner.diagonals)
    for var in _open_nests(planner):
        _mend(planner, var)
    for var in _open_nests(planner):
        names = block_names(find_loop(planner.sch.func, var).stmt)
        planner.notes.append(f"{listed(names)}: {_schedule(planner, var)}")
        planner.done.update(names)


def _order_loops(planner: GpuPlanner, name: str) -> None:
    """Spatial loops go outside the reduction's. Within each group, the one that streams through memory goes last."""
    block = planner.block(name)
    plain_nest(block)
    own = planner.own_loops(name)
    summed = variables(*(axis.value for axis in block.stmt.axes_of("reduce")))
    require(not block.stmt.axes_of("opaque"), "its loops have an order")
    require(len(own) <= 2 * MAX_DEPTH, "it has too many loops to reorder")
    order = sorted(own, key=lambda loop: loop.var in summed)
    for group in ([each for each in order if (each.var in summed) == kind] for kind in (False, True)):
        if len(group) > 1:
            best = max(reversed(group), key=lambda loop: streaming(block, planner.loop(loop).stmt.var))
            order.remove(best)
            order.insert(max(order.index(each) for each in group if each != best) + 1, best)
    if order != own:
        planner.sch.reorder(*order)


def _reduce_in_parts(planner: GpuPlanner, name: str) -> None:
    """A long reduction with few outputs first gets a partial result from each of many blocks."""
    block, sch = planner.block(name), planner.sch
    require(len(plain_nest(block).loops) == 0 and not block.stmt.axes_of("opaque"), "it shares its loops")
    own, summed = planner.own_loops(name), variables(*(axis.value for axis in block.stmt.axes_of("reduce")))
    spatial, reducing = ([each for each in own if (each.var in summed) == kind] for kind in (False, True))
    require(reducing, "it is no reduction")
    outputs, steps = (math.prod(map(planner.extent, group)) for group in (spatial, reducing))
    by_columns = bool(spatial) and streaming(block, planner.loop(reducing[-1]).stmt.var) <= 0
    unknown = any(planner.count(each) is None for each in reducing) and all(map(planner.count, spatial))
    part = _PART // (BLOCK // 4 if by_columns else 1)
    few = outputs < planner.target.multiprocessors * (BLOCK if by_columns else 1)
    require(few and (steps >= 4 * part or unknown), "one launch is enough")
    rows = max(part * planner.extent(reducing[0]) // max(steps, 1), 1)
    outer = sch.split(reducing[0], [None, rows])[0] if rows > 1 else reducing[0]
    partial = sch.rfactor(outer, 0 if by_columns else -1).name
    if by_columns:
        sch.reorder(outer, *spatial)
    planner.notes.append(f"`{name}`: reduced in parts, by `{partial}`")


def _merge(planner: GpuPlanner, first: Cursor[For], second: Cursor[For]) -> None:
    """Merge two nests, unless that leaves one of them too few independent iterations to fill the GPU."""
    before = max(points_of(planner, _chain(each)) for each in (first, second))
    name = block_names(first.stmt)[0]
    merge_rows(planner, first, second)
    require(after := _chain(merged := planner.block(name).loops[0]), "the merged loop is not plain")
    if (rows := points_of(planner, after)) < before:
        needed = min(planner.work(merged.stmt) / _BLOCK_WORK, planner.target.multiprocessors)
        require(rows >= needed and _row_loops(planner, after[-1]), "too little would run at once")


def _obstacle(loop: Cursor[For], *, atomic: bool) -> Dependence | None:
    if not atomic:
        return thread_obstacle(loop)
    shared = atomic_buffers(loop := with_private_buffers(loop))
    return carried(loop, lambda pair: pair.first.buffer in shared)


def _chain(top: Cursor[For], *, atomic: bool = False) -> list[Cursor[For]]:
    """The perfectly nested, rectangular loops from `top` down whose iterations are independent, but for atomics."""
    chain: list[Cursor[For]] = []
    for loop in (top, *loops(top))[:MAX_DEPTH]:
        ragged = any(each.stmt.var in variables(loop.stmt.extent) for each in chain)
        plain = loop.stmt.kind == "serial" and not loop.stmt.annotations and block_names(loop.stmt) and not loop.scope
        if (
            (chain and without_allocs(chain[-1].stmt.body) != (loop.stmt,))
            or ragged
            or not plain
            or _obstacle(loop, atomic=atomic)
        ):
            break
        chain.append(loop)
    return chain


def _inner_loops(root: Cursor[Stmt]) -> Iterator[Cursor[For]]:
    """The outermost loops below a statement that are outside its blocks."""
    for loop in loops(root, lambda stmt: not isinstance(stmt, Block)):
        if not any(root.contains(each) and each.stmt is not root.stmt for each in loop.loops):
            yield loop


def _is_divisible(loop: Cursor[For]) -> bool:
    """Whether threads can share a loop: its iterations are independent, or steps of a reduction."""
    reduced = combined(loop := with_private_buffers(loop))
    plain = loop.stmt.kind == "serial" and not loop.stmt.annotations and bool(block_names(loop.stmt))
    return plain and not carried(loop, lambda pair: pair.first.buffer in reduced)


def _best_loops(planner: GpuPlanner, loop: Cursor[For]) -> list[Cursor[For]]:
    """The loops, from this one down and none inside another, that a block's threads should share."""
    below = [each for inner in _inner_loops(loop) for each in _best_loops(planner, inner)]
    if not _is_divisible(loop):
        return below

    def merit(each: Cursor[For]) -> tuple[bool, bool, int]:
        size = planner.size(each.stmt.extent)
        return size >= NVIDIA.warp_size // 2, streaming(each, each.stmt.var) > 0, size

    return below if below and max(map(merit, below)) > merit(loop) else [loop]


def _row_loops(planner: GpuPlanner, row: Cursor[For]) -> list[Cursor[For]]:
    return [each for inner in _inner_loops(row) for each in _best_loops(planner, inner)]


def _mend(planner: GpuPlanner, var: Var) -> None:
    """From the outside in, remove the dependences that keep a long loop from being shared."""
    loop, sch = find_loop(planner.sch.func, var), planner.sch
    inner, length = [each.stmt.var for each in _inner_loops(loop)], planner.size(loop.stmt.extent)
    is_plain = loop.stmt.kind == "serial" and not loop.stmt.annotations and block_names(loop.stmt)
    if is_plain and length >= NVIDIA.warp_size and len(loop.loops) < MAX_DEPTH and not _is_divisible(loop):
        found = reductions_of(with_private_buffers(loop))
        if found.obstacle:
            write = found.obstacle.write
            if not inner and planner.attempt(_cache_accumulator, planner, loop, write):
                return
            pieces: list[LoopHandle] = []
            if planner.attempt(_peel_pivot, planner, loop, pieces):
                inner = [each.stmt.var for piece in pieces for each in _inner_loops(planner.loop(piece))]
        elif found.selections and inner:
            parts = min(static(loop.stmt.extent) or 4 * BLOCK, 4 * BLOCK)
            if not loop.loops and planner.attempt(sch.privatize, planner.handle(loop), parts):
                inner = [each for each in inner if find(sch.func, each)]
        elif found.selections and length >= 4 * NVIDIA.warp_size:
            parts = power_of_two(length / 16, NVIDIA.warp_size, BLOCK if loop.loops else 16 * BLOCK)
            planner.attempt(sch.privatize, planner.handle(loop), parts, True)
    for each in inner:
        _mend(planner, each)


def _cache_accumulator(planner: GpuPlanner, loop: Cursor[For], write: Access) -> None:
    planner.sch.cache_accumulator(planner.handle(loop), str(write.block_name), write.buffer.name)
    require(_is_divisible(find_loop(planner.sch.func, loop.stmt.var)), "that is not all")


def _peel_pivot(planner: GpuPlanner, loop: Cursor[For], pieces: list[LoopHandle]) -> None:
    pieces += planner.sch.peel_pivot(planner.handle(loop))
    require(not any(thread_obstacle(planner.loop(each)) for each in pieces[::2]), "that is not all")


def _schedule(planner: GpuPlanner, var: Var) -> str:
    top = find_loop(planner.sch.func, var)
    chain = _chain(top)
    is_scattered = not _is_divisible(top) or planner.work(top.stmt) >= _WORTH_A_LAUNCH
    atomic = not chain and is_scattered and bool(chain := _chain(top, atomic=True))
    planner.atomic, how = atomic, ", with atomic updates" * atomic
    for rows in (chain, chain[:1]) if chain else ():
        shared = _row_loops(planner, rows[-1])
        long = [
            each
            for each in shared
            if planner.size(each.stmt.extent) >= min(NVIDIA.warp_size, 8 * points_of(planner, rows))
        ]
        crowded = points_of(planner, rows) >= NVIDIA.warp_size * planner.target.multiprocessors
        streams = any(streaming(each, each.stmt.var) > 0 for each in long)
        across = streaming(rows[-1], rows[-1].stmt.var) > 0 and points_of(planner, rows) >= BLOCK
        if long and (streams or not (crowded or across)) and planner.attempt(bind_rows, planner, rows, shared):
            return f"a block of threads for each row{how}"
        if planner.attempt(_by_points, planner, rows):
            return f"a thread for each {'row' if loops(rows[-1]) else 'point'}{how}"
    planner.atomic = False
    if not _is_divisible(top) and planner.attempt(_interchange, planner, top):
        return _schedule(planner, planner.block(block_names(top.stmt)[0]).loops[len(top.loops)].stmt.var)
    reason = f"loop `{var.name}` is serial ({carried(top) or planner.refusal})"
    inner = [loop.stmt.var for loop in _inner_loops(top)]
    step = planner.work(top.stmt) // max(planner.size(top.stmt.extent), 1)
    is_worth = (step >= _WORTH_A_LAUNCH and var not in planner.diagonals) or not planner.diagonals.isdisjoint(inner)
    if inner and is_worth and len(top.loops) < MAX_DEPTH and not _is_divisible(top):
        return f"{reason}, and launches {'; '.join(dict.fromkeys(_schedule(planner, each) for each in inner))}"
    if (shared := _best_loops(planner, top)) and planner.attempt(bind_rows, planner, [], shared):
        return "one block of threads" + f", as {reason}" * (shared[0].stmt is not top.stmt)
    return f"one thread, as {reason}"


def _interchange(planner: GpuPlanner, top: Cursor[For]) -> None:
    """Move a serial loop inside the independent ones below it, as for a scan down each column."""
    below = list(_inner_loops(top))
    require(len(below) == len(top.stmt.body) == 1 and not _chain(top), "it holds more than a loop")
    chain = _chain(below[0])
    require(points_of(planner, chain) >= NVIDIA.warp_size, "the loops inside are serial, or short")
    planner.sch.reorder(*map(planner.handle, chain), planner.handle(top))
    require(_chain(find_loop(planner.sch.func, chain[0].stmt.var)), "the steps mix the loops inside")


def _by_points(planner: GpuPlanner, chain: Sequence[Cursor[For]]) -> None:
    sch, name = planner.sch, block_names(chain[0].stmt)[0]
    handles, points = [planner.handle(loop) for loop in chain], points_of(planner, chain)
    width = 1 if planner.atomic else width_of(chain[-1])
    width = planner.knobs.choose(f"{name}.vector", width, [each for each in (1, 2, 4, 8) if each <= width])
    default = power_of_two(points / width / planner.target.multiprocessors, 2 * NVIDIA.warp_size, BLOCK)
    threads = planner.knobs.choose(f"{name}.threads", default, (64, 128, 256, 512))
    # Loops are fused only while that divides by constants, which keeps the indices provably in bounds.
    start = max((n for n, each in enumerate(handles) if planner.count(each) is None), default=0)
    if width > 1:
        handles[-1], lanes = sch.split(handles[-1], [None, width])
    block, thread = sch.split(planner.fused(handles[start:]), [None, threads])
    planner.bind_grid([*handles[:start], block])
    planner.bind(thread, THREAD_AXES[0])
    if width > 1:
        sch.vectorize(lanes)
