"""Nests in which each row needs all those before it, as in a triangular solve or a factorisation."""

from __future__ import annotations

from tilewright.analysis.safety import thread_obstacle
from tilewright.autoschedule.planner import Planner, block_names, listed
from tilewright.ir.cursor import Cursor, loops
from tilewright.ir.expr import Var
from tilewright.ir.linear import linear
from tilewright.ir.stmt import For
from tilewright.schedule.common import require, without_allocs

_FEWEST_ROWS, _SIZES = 128, (32, 64, 128, 256)


def tile_triangle(planner: Planner, top: Cursor[For], diagonals: set[Var]) -> None:
    """Cut the rows into tiles, whose rows can take what the earlier tiles give at one time.

    `diagonals` gains the serial loop that then finishes a tile.
    """
    sch, steps = planner.sch, without_allocs(top.stmt.body)
    growing = (each for each in loops(top) if linear(each.stmt.extent).terms.get(top.stmt.var) == 1)
    inner = next((each for each in growing if each.stmt in steps), None)
    count = planner.size(top.stmt.extent)
    require(inner and count >= _FEWEST_ROWS, "it is no triangle")
    assert inner
    dependence = thread_obstacle(top)
    require(dependence and not dependence.commutes, "its rows do not need each other")
    names, handle = block_names(top.stmt), planner.handle(inner)
    # A tile must be worth handing to other threads, and its triangle a small part of the whole.
    usual = _SIZES[0] if loops(inner) else next((n for n in _SIZES if 8 * n >= count), _SIZES[-1])
    size = planner.knobs.choose(f"{names[0]}.rows", usual, _SIZES)
    tiles, rows = sch.split(planner.handle(top), [None, str(size)])
    sch.peel_tiles(handle, tiles, size)
    earlier, diagonal = sch.fission(rows, steps.index(inner.stmt) + 1)
    require(not thread_obstacle(planner.loop(earlier)), "the rows of a tile need each other throughout")
    diagonals.add(planner.loop(diagonal).stmt.var)
    planner.notes.append(f"{listed(names)}: a triangle, in tiles of {size} rows")
