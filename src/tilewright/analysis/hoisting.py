"""Whether a reduction's init can run on its own, ahead of a loop."""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.accesses import accesses, context_at, instances
from tilewright.analysis.dependence import candidates, in_order, is_subset
from tilewright.ir.cursor import Cursor, blocks
from tilewright.ir.expr import ZERO, all_of, equal
from tilewright.ir.reduction import init_nest, may_be_empty, reduction_loops
from tilewright.ir.rewrite import substitute
from tilewright.ir.stmt import Block, For, PrimFunc


def hoist_init(block: Cursor[Block], loop: Cursor[For], name: str, update_name: str) -> PrimFunc | str:
    """The function with the init as a block `name` before the loop, or the reason why that would change the result."""
    if outer := [each for each in reduction_loops(block) if len(each.path) < len(loop.path)]:
        return f"the reduction loop `{outer[0].stmt.var.name}` lies outside it"
    inits = init_nest(block, loop, name)
    if inits is None:
        return "the loops below it do not separate into spatial loops and reduction loops"
    depth, init = len(loop.loops), block.stmt.init
    found = accesses(loop, frozenset().union(*(stmt.buffers for stmt in init)) & loop.stmt.stored)
    own = [access for access in found if access.context.in_init and access.context.block is block.stmt]
    for pair in candidates(found, own):
        first, second = pair.first, pair.second
        if first in own and first.path != second.path:
            continue
        if in_order(pair, depth):
            return f"`{first.element}` is used inside it before the init reaches that element"

    update = replace(block.stmt, name=update_name, init=(), read_order=())
    updated = block.replace(update)
    position = next(c for c in blocks(updated, lambda stmt: update_name in stmt.keys) if c.stmt is update)
    same_loop = position.ancestors[len(loop.path) - 1]
    func = same_loop.replace(*inits, same_loop.stmt)
    hoisted = next(c for c in blocks(func, lambda stmt: name in stmt.keys) if c.stmt.name == name)
    old = context_at(block).inside(block.stmt, 0)
    new = instances(hoisted).given(all_of(size > 0 for size in may_be_empty(block.stmt)))
    axes = [axis.var for axis in block.stmt.axes if axis.kind != "reduce"]
    # Where the reduction loops start, a product with one of them is 0, which isl could not otherwise tell.
    zeros = {each.stmt.var: ZERO for each in reduction_loops(block)}
    starts = tuple(old.expand(substitute(condition, zeros)) for condition in old.conditions)
    start = replace(old, conditions=(*starts, *(equal(var, 0) for var in zeros)))
    if not any(is_subset((new, list(hoisted.stmt.bindings)), (each, axes), depth) for each in (old, start)):
        return "it cannot be shown that the reduction takes a first step for every element"
    return func
