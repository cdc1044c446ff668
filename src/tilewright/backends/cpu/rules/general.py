"""The rule for all but tiled reductions: fuse the nests, then give each its threads and its lanes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilewright.autoschedule.contraction import is_window
from tilewright.autoschedule.fusion import merge_rows
from tilewright.autoschedule.planner import block_names, free_sizes, specialize, typical_sizes
from tilewright.autoschedule.triangles import tile_triangle
from tilewright.backends.cpu.rules.estimates import Estimates
from tilewright.backends.cpu.rules.lanes import clear_obstacles, offer_lane_loops, unroll_scalar_loops, use_lanes
from tilewright.backends.cpu.rules.memory import prefetch_next_rows, stream_results
from tilewright.backends.cpu.rules.planner import PARALLEL_WORK, CpuPlanner
from tilewright.backends.cpu.rules.reports import report
from tilewright.backends.cpu.rules.stencils import fuse_stages
from tilewright.backends.cpu.rules.threads import use_threads
from tilewright.backends.cpu.rules.vectors import order_for_vectors
from tilewright.ir.cursor import Cursor, blocks, find, find_loop
from tilewright.ir.expr import Buffer, Var
from tilewright.ir.stmt import For, variables

_MOST_MERGED, _MOST_COPIED, _SHORT_ROW = 8, 4, 128


def _open_nests(planner: CpuPlanner) -> list[Var]:
    tops = (block.loops[0].stmt for block in blocks(planner.sch.func) if block.loops)
    return [top.var for top in dict.fromkeys(tops) if planner.done.isdisjoint(block_names(top))]


def _merge_nests(planner: CpuPlanner) -> None:
    previous: str | None = None
    for var in _open_nests(planner):
        second = find_loop(planner.sch.func, var)
        if previous and len(block_names((first := planner.block(previous).loops[0]).stmt)) < _MOST_MERGED:
            planner.attempt(merge_rows, planner, first, second)
        previous = block_names(second.stmt)[0]


def _has_local_rows(top: Cursor[For]) -> bool:
    return any(isinstance(key, Buffer) and variables(*key.shape) for key in top.stmt.keys)


def _specialize_short_rows(planner: CpuPlanner) -> None:
    """A size that may be short gets a variant, if that would take the lanes from a loop over it to an outer one."""
    func = planner.sch.func
    tops = [find_loop(func, var) for var in _open_nests(planner)]
    if planner.done or planner.assumed or len(tops) > _MOST_COPIED:
        return
    for top in filter(_has_local_rows, tops):
        usual = Estimates(planner, top).best(top, ())[1]
        for size in dict.fromkeys(loop.stmt.extent for loop in usual if loop.loops):
            if not isinstance(size, Var) or size not in free_sizes(func):
                continue
            guess = typical_sizes([condition := size <= _SHORT_ROW])
            trial = replace(planner, assumed=dict.fromkeys(block_names(top.stmt), guess))
            outer = [loop for loop in Estimates(trial, top).best(top, ())[1] if loop.stmt.extent is not size]
            if any(loop.contains(each) for loop in outer for each in usual if each.stmt.extent is size):
                planner.attempt(specialize, planner, [condition])
                return


def schedule_nests(planner: CpuPlanner) -> None:
    _specialize_short_rows(planner)
    for var in _open_nests(planner) if planner.threads > 1 else ():
        if planner.work((top := find_loop(planner.sch.func, var)).stmt) >= 32 * PARALLEL_WORK:
            planner.attempt(tile_triangle, planner, top, set())
    written = planner.open_blocks()
    for name in written:
        if not is_window(planner, planner.block(name).stmt):
            planner.attempt(partial(order_for_vectors, keep_channels=True), planner, name)
    _merge_nests(planner)
    fuse_stages(planner, _open_nests(planner))
    for var in _open_nests(planner):
        top = find_loop(planner.sch.func, var)
        planner.labels |= dict.fromkeys(block_names(top.stmt), block_names(top.stmt)[-1])
        offer_lane_loops(planner, top)
    # Mending a loop can replace it with several.
    seen: set[Var] = set()
    while fresh := [var for var in _open_nests(planner) if var not in seen]:
        seen.update(fresh)
        for var in fresh:
            clear_obstacles(planner, var)
    for step in (use_threads, use_lanes):
        for var in _open_nests(planner):
            step(planner, var)
    for var in _open_nests(planner):
        unroll_scalar_loops(planner, find_loop(planner.sch.func, var))
        names = block_names(find_loop(planner.sch.func, var).stmt)
        prefetch_next_rows(planner, names)
        stream_results(planner, names)
        if (own := [name for name in names if name in written]) and find(planner.sch.func, var):
            planner.notes.append(report(planner, find_loop(planner.sch.func, var), own))
