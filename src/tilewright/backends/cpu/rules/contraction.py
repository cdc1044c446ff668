"""Gives each reduction that gains from register tiles the one of the two rules that suits it."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.autoschedule.contraction import is_contraction, problem_of, tile_axes
from tilewright.autoschedule.planner import specialize
from tilewright.backends.cpu.rules.dot_tiles import tile_as_dots
from tilewright.backends.cpu.rules.outer_tiles import tile_as_outer_products
from tilewright.backends.cpu.rules.planner import CpuPlanner
from tilewright.ir.expr import Expr, Var
from tilewright.ir.stmt import Block, PrimFunc, variables, walk
from tilewright.schedule.common import extents_of, plain_nest

_STREAMED_ROWS = 16


def _row_classes(func: PrimFunc, blocks: Iterable[Block]) -> list[Expr]:
    found = list(filter(is_contraction, blocks))
    sizes = []
    for block in found:
        extents, pairs = extents_of(block.axes), tile_axes(block)
        # With several symbolic axes of rows, as in a convolution, no one size says that the rows are few.
        if sum(bool(variables(extents[a])) for a, b in pairs if b is pairs[0][1]) <= 1:
            sizes += [extents[var] for var in pairs[0]]
    size = next((each for each in sizes if isinstance(each, Var)), None)
    # Each variant is compiled in full, which takes longest for several contractions of several symbolic sizes.
    is_costly = len(found) > (2 if len(variables(*(axis.extent for each in found for axis in each.axes))) == 1 else 1)
    # A size of two axes, as of a sequence in attention, is few rows only where there is little work in all.
    is_costly |= any(sum(axis.extent is size for axis in block.axes) > 1 for block in found)
    if size is None or is_costly or sum(var.name == size.name for var in func.constants) > 1:
        return []
    return [] if size in variables(*func.assumptions) else [size <= 1, size <= _STREAMED_ROWS]


def size_classes(func: PrimFunc) -> list[Expr]:
    """The best schedule for a contraction depends on whether it has one row, a few or many."""
    return _row_classes(func, (stmt for stmt in walk(func.body) if isinstance(stmt, Block)))


def specialize_sizes(planner: CpuPlanner) -> None:
    found = map(planner.block, planner.open_blocks())
    blocks = (block.stmt for block in found if is_contraction(block.stmt) and planner.attempt(plain_nest, block))
    specialize(planner, [] if planner.done else _row_classes(planner.sch.func, blocks))


def schedule_contractions(planner: CpuPlanner) -> None:
    for name in planner.open_blocks():
        if planner.is_open(name) and (problem := problem_of(planner, planner.block(name).stmt)):
            rule = tile_as_dots if problem.form == "dot" else tile_as_outer_products
            if planner.attempt(plain_nest, planner.block(name)) and not planner.attempt(rule, planner, problem):
                planner.notes.append(f"`{name}` has no register tiles: {planner.refusal}")
