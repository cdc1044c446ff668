"""Primitives that fold one elementwise block into another."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tilewright.analysis.accesses import accesses
from tilewright.analysis.allocation import place_all
from tilewright.analysis.dependence import Dependence, candidates, meets, runs_before
from tilewright.analysis.inverse import invert
from tilewright.analysis.linear import simplify
from tilewright.errors import ScheduleError
from tilewright.ir.cursor import Cursor, find, find_block
from tilewright.ir.expr import Buffer, Expr, Load
from tilewright.ir.rewrite import map_body, map_expr, substitute, with_exprs
from tilewright.ir.stmt import Block, PrimFunc, Stmt, loads, subexpressions, variables
from tilewright.schedule.common import (
    extents_of,
    only_store,
    own_nest,
    require,
    require_any_order,
    require_axes_in_range,
    require_in_bounds,
    visible,
)
from tilewright.schedule.placement import axes_at, element_read, follow, pure_producer

_LARGEST_INLINED = 2000


def _without_block(func: PrimFunc, name: str, buffer: Buffer) -> PrimFunc:
    """Remove a block's nest, and the allocation of the buffer that it made dead."""
    func = own_nest(find_block(func, name)).replace()
    alloc = find(func, buffer)
    return alloc.replace() if alloc else func


def compute_inline(block: Cursor[Block]) -> PrimFunc:
    stmt = block.stmt
    require(not stmt.init and not stmt.axes_of("reduce"), f"block `{stmt.name}` is a reduction", stmt)
    store, reads = pure_producer(block)
    _require_modest(store.value, max(Counter(read.stmt for read in reads).values(), default=0), stmt)
    for read in reads:
        require_in_bounds(read)
    require_axes_in_range(block)
    alloc = find(block.func, store.buffer)
    assert alloc
    known = visible(alloc).union(stmt.bindings)
    require(
        variables(*store.exprs) <= known, f"block `{stmt.name}` uses a variable that its consumers cannot see", stmt
    )
    depth, inputs = len(alloc.loops), frozenset(load.buffer for load in loads(store.value))
    found = accesses(block.func, inputs)
    for pair in candidates([a for a in found if a.is_under(block)], [a for a in found if a.is_write]):
        inside = pair.first.context.shared_loops(pair.second.context) >= depth
        if inside and _may_overwrite(pair, depth):
            raise ScheduleError(
                f"its input `{pair.first.element}` is overwritten later, by block `{pair.second.block_name}`",
                pair.second.span,
            )
    axes_at(stmt, store, store.indices)

    def inlined(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer is not store.buffer:
            return node
        return substitute(
            store.value, {var: simplify(value) for var, value in axes_at(stmt, store, node.indices).items()}
        )

    func = _without_block(block.func, stmt.name, store.buffer)
    body = map_body(
        func.body,
        lambda each: with_exprs(each, lambda e: map_expr(e, inlined)),
        lambda each: store.buffer in each.loaded,
    )
    return place_all(replace(func, body=body), inputs, sink=False)


def _may_overwrite(pair: Dependence, depth: int) -> bool:
    return meets(pair, depth, lambda a, b: runs_before(pair.first, a, pair.second, b))


def _require_modest(value: Expr, uses: int, at: Stmt) -> None:
    size = uses * sum(1 for _ in subexpressions(value))
    require(
        size <= _LARGEST_INLINED, f"inlining would write {size:,} operations; the limit is {_LARGEST_INLINED:,}", at
    )


def reverse_compute_inline(block: Cursor[Block]) -> PrimFunc:
    stmt, store = block.stmt, only_store(block.stmt)
    require(not stmt.init and not stmt.axes_of("reduce"), f"block `{stmt.name}` is a reduction", stmt)
    earlier = [a for a in accesses(block.func, stmt.loaded) if a.is_write and a.path < block.path]
    names = {a.block_name for a in earlier}
    require(
        len(names) == 1 and None not in names,
        f"block `{stmt.name}` must have exactly one producer, but has {len(names)}",
        stmt,
    )
    producer = find_block(block.func, str(names.pop()))
    source = producer.stmt
    require(
        not source.init and not source.axes_of("reduce"),
        f"its producer `{source.name}` is a reduction",
        source,
        "Use fuse_reduction_epilogue, or reverse_compute_at.",
    )
    made, reads = pure_producer(producer)
    for read in reads:
        require(read.is_under(block), f"block `{read.block_name}` also reads `{made.buffer.name}`", read.stmt)
    _require_modest(made.value, len(reads), stmt)
    require_any_order(producer)
    func = follow(producer, block)
    moved, element = find_block(func, stmt.name), element_read(stmt, made.buffer)
    axes = invert(extents_of(stmt.axes), element.indices, made.indices) or {}
    values = {var: simplify(value) for var, value in axes.items()}
    fused = with_exprs(
        store, lambda e: substitute(map_expr(e, lambda node: made.value if node == element else node), values)
    )
    func = find_block(func, source.name).replace(
        replace(source, body=(fused,), predicate=moved.stmt.predicate, read_order=())
    )
    func = find_block(func, stmt.name).replace()
    alloc = find(func, made.buffer)
    return place_all(alloc.replace() if alloc else func, stmt.buffers, sink=False)
