"""Chooses the loops of a nest that threads share: independent ones, or the parts of a reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.analysis.accesses import accesses
from tilewright.analysis.allocation import with_private_buffers
from tilewright.analysis.reductions import is_fixed, reductions_of
from tilewright.analysis.safety import thread_obstacle
from tilewright.autoschedule.planner import MAX_DEPTH
from tilewright.backends.cpu.rules.estimates import Estimates, inner_loops
from tilewright.backends.cpu.rules.lanes import chosen_loops, label
from tilewright.backends.cpu.rules.planner import PARALLEL_WORK, CpuPlanner
from tilewright.ir.cursor import Cursor, blocks, find, find_loop, loops
from tilewright.ir.exits import is_while
from tilewright.ir.expr import Var, static
from tilewright.ir.intervals import interval
from tilewright.ir.stmt import For, variables, walk
from tilewright.schedule.common import require, without_allocs

_CHUNK = 4096
_MOST_SYMBOLIC_FUSED = 2


def _is_plain(loop: Cursor[For]) -> bool:
    return loop.stmt.kind == "serial" and not loop.stmt.annotations and not loop.scope and bool(blocks(loop))


def _is_unbounded(loop: Cursor[For]) -> bool:
    """Whether only a call can tell how much work there is. The compiled code then decides for itself."""
    extents = (each.extent for each in walk((loop.stmt,)) if isinstance(each, For) and not is_while(each))
    sizes = loop.func.constants
    return any(not sizes.isdisjoint(variables(each)) and interval(each, {})[1] > 1 << 20 for each in extents)


def _chain(top: Cursor[For], lanes: set[Var]) -> list[Cursor[For]]:
    """From an independent loop down, the perfectly nested ones that are independent too, as far as that for lanes."""
    chain = [top]
    while len(chain) < MAX_DEPTH and chain[-1].stmt.var not in lanes:
        inner = list(inner_loops(chain[-1]))
        if not inner or without_allocs(chain[-1].stmt.body) != (inner[0].stmt,) or not _is_plain(inner[0]):
            break
        is_ragged = any(each.stmt.var in variables(inner[0].stmt.extent) for each in chain)
        if is_ragged or thread_obstacle(inner[0]):
            break
        chain.append(inner[0])
    return chain


def _share(planner: CpuPlanner, loop: Cursor[For], estimates: Estimates, others: int) -> int:
    """How many iterations of a loop for lanes make one task. A task has whole vectors, and enough work."""
    trips, width = estimates.trips[loop.stmt.var], estimates.width(loop)
    each = max(estimates.work(loop) / max(trips, 1), 1)
    most = max(4 * _CHUNK / each, 4 * width)
    if static(loop.stmt.extent) is not None:
        most = min(most, trips * others / (4 * planner.threads), trips)
    usual = min(max(1 << int(math.log2(max(most, 1))), width * (1 + (trips >= 4 * width * planner.threads))), _CHUNK)
    return planner.knobs.choose(f"{label(loop)}.chunk", usual, (max(usual // 4, width), usual * 4))


def _spread(planner: CpuPlanner, chain: Sequence[Cursor[For]], lanes: set[Var], estimates: Estimates) -> None:
    handles, last = [planner.handle(loop) for loop in chain], chain[-1]
    if last.stmt.var in lanes or not loops(last):
        handle, others = handles.pop(), math.prod(estimates.trips[each.stmt.var] for each in chain[:-1])
        if others < 4 * planner.threads:
            share = _share(planner, last, estimates, others)
            if share < estimates.trips[last.stmt.var] or static(last.stmt.extent) is None:
                is_even = (static(last.stmt.extent) or 1) % share == 0
                outer, inner = planner.sch.split(handle, [None, share if is_even else str(share)])
                planner.inherit(last.stmt.var, inner)
                handles.append(outer)
    require(handles, "it is too short to share")
    symbolic = [n for n, each in enumerate(handles) if static(planner.loop(each).stmt.extent) is None]
    planner.run_in_parallel(handles[: symbolic[_MOST_SYMBOLIC_FUSED]] if symbolic[_MOST_SYMBOLIC_FUSED:] else handles)


def _privatize(planner: CpuPlanner, loop: Cursor[For], estimates: Estimates) -> None:
    """Each part has a copy of what the loop reduces, which must be small beside the work."""
    placed = with_private_buffers(loop)
    found = reductions_of(placed)
    require(not found.obstacle, "it is no reduction")
    copied = sum(
        math.prod(
            1 if is_fixed(index, access, placed) else static(size) or 1
            for index, size in zip(access.indices, access.buffer.shape, strict=True)
        )
        for access in accesses(placed, found.updated)
        if access.is_write
    )
    is_long = static(loop.stmt.extent) is not None and estimates.work(loop) >= 16 * PARALLEL_WORK
    usual = planner.threads * (4 if copied <= 64 and is_long else 1)
    parts = planner.knobs.choose(f"{label(loop)}.parts", usual, (planner.threads * n for n in (1, 2, 4, 8)))
    parts = min(parts, static(loop.stmt.extent) or parts)
    require(parts > 1 and (16 * parts * copied <= estimates.work(loop) or _is_unbounded(loop)), "its copies cost more")
    part, inner = planner.sch.privatize(planner.handle(loop), parts)
    planner.inherit(loop.stmt.var, inner)
    planner.sch.parallel(part)


def _factor(planner: CpuPlanner, loop: Cursor[For], estimates: Estimates) -> None:
    """As `_privatize`, for a block that has an init."""
    require(any(block.stmt.init for block in blocks(loop)), "it has no init")
    length = estimates.trips[loop.stmt.var]
    share = max(-(-length // (8 * planner.threads)), int(_CHUNK * length / max(estimates.work(loop), 1)), 1)
    require(share < length or static(loop.stmt.extent) is None, "too short to share")
    outer, _ = planner.sch.split(
        planner.handle(loop), [None, share if loops(loop) else -(-max(share, _CHUNK) // 64) * 64]
    )
    planner.sch.rfactor(outer, 0)
    planner.sch.parallel(outer)


def _interchange(planner: CpuPlanner, loop: Cursor[For], estimates: Estimates) -> None:
    """For a recurrence down each column: a thread takes some columns through all the steps."""
    inner = list(inner_loops(loop))
    require(inner and without_allocs(loop.stmt.body) == (inner[0].stmt,) and _is_plain(inner[0]), "it holds more")
    count, width = static(inner[0].stmt.extent), estimates.width(inner[0])
    require(variables(inner[0].stmt.extent) <= loop.func.constants and not thread_obstacle(inner[0]), "it is serial")
    require(count is None or count >= 2 * width, "the columns are too few")
    share = "256" if count is None else str(-(-count // (planner.threads * width)) * width)
    outer, columns = planner.sch.split(planner.handle(inner[0]), [None, share])
    planner.inherit(inner[0].stmt.var, columns)
    planner.sch.reorder(outer, planner.handle(find_loop(planner.sch.func, loop.stmt.var)))
    planner.sch.parallel(outer)


def _peel(planner: CpuPlanner, loop: Cursor[For], estimates: Estimates) -> None:
    require(estimates.work(loop) >= 4 * PARALLEL_WORK, "it is too short to share twice")
    before, _, after = planner.sch.peel_pivot(planner.handle(loop))
    planner.sch.parallel(before)
    planner.sch.parallel(after)


def use_threads(planner: CpuPlanner, var: Var) -> None:
    top = find_loop(planner.sch.func, var)
    if planner.threads == 1:
        return
    estimates, is_asked = Estimates(planner, top), not planner.marked.isdisjoint(top.stmt.keys)
    usual = "all" if is_asked or estimates.work(top) >= PARALLEL_WORK or _is_unbounded(top) else "one"
    if planner.knobs.choose(f"{planner.label(top)}.threads", usual, ("all", "one")) == "one":
        return
    lanes = {each.stmt.var for each in chosen_loops(planner, top, estimates)}

    def visit(loop: Cursor[For], least: float) -> None:
        """The cursors are those of the function as it was, and serve to look at loops that have not changed since."""
        if (estimates.work(loop) < least and not _is_unbounded(loop)) or len(loop.loops) >= MAX_DEPTH:
            return
        if _is_plain(loop) and estimates.trips[loop.stmt.var] > 1 and find(planner.sch.func, loop.stmt.var):
            if (dependence := thread_obstacle(loop)) is None:
                chain = _chain(loop, lanes)
                if any(planner.attempt(_spread, planner, each, lanes, estimates) for each in (chain, chain[:1])):
                    return
            else:
                ways = (_privatize, _interchange, _factor, _peel) if loops(loop) else (_privatize, _factor)
                if any(planner.attempt(way, planner, loop, estimates) for way in ways):
                    return
                planner.serial[loop.stmt.var] = dependence
        for inner in inner_loops(loop) if loop.stmt.var not in lanes else ():
            visit(inner, 0 if is_asked else 2 * PARALLEL_WORK)

    visit(top, 0)
