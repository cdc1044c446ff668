"""Primitives that take reductions apart and put them together."""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.accesses import instances
from tilewright.analysis.allocation import place_all
from tilewright.analysis.dependence import is_injective
from tilewright.analysis.hoisting import hoist_init
from tilewright.errors import ScheduleError
from tilewright.ir.cursor import Cursor, blocks, find_block
from tilewright.ir.expr import ZERO, Binary, Buffer, Expr, Load, Var, all_of, conjuncts, select
from tilewright.ir.reduction import Update, as_update, identity, reduction_loops
from tilewright.ir.rewrite import clone, nest, substitute, substitute_body, with_exprs
from tilewright.ir.stmt import Alloc, Axis, Block, For, PrimFunc, Store, loads, variables
from tilewright.schedule.common import (
    Namer,
    extents_of,
    independent,
    init_value,
    new_nest,
    only_store,
    own_nest,
    plain_nest,
    require,
    require_any_order,
    require_in_scope,
)


def update_of(block: Block) -> Update:
    store = only_store(block)
    update = as_update(store)
    require(
        update and block.axes_of("reduce"),
        f"block `{block.name}` is not a reduction: it must update its output with +, *, min, max, &, | or ^",
        store,
    )
    assert update
    return update


def combine(update: Update, target: Load, term: Expr, like: Block) -> Store:
    return Store(
        target.buffer, target.indices, Binary(update.op, target, term, target.dtype), span=only_store(like).span
    )


def decompose(block: Cursor[Block], loop: Cursor[For], name: Namer) -> tuple[PrimFunc, str, str]:
    """The function, and the names of the init block and the update block."""
    stmt = block.stmt
    require(stmt.init, f"block `{stmt.name}` has no init", stmt)
    require(
        any(each.stmt is loop.stmt for each in block.scope_loops),
        f"loop `{loop.stmt.var.name}` is not around block `{stmt.name}`",
        stmt,
    )
    names = name(f"{stmt.name}_init"), name(f"{stmt.name}_update")
    result = hoist_init(block, loop, *names)
    if isinstance(result, str):
        raise ScheduleError(f"the init cannot move above loop `{loop.stmt.var.name}`: {result}", stmt.init[0].span)
    return result, *names


def compose(start: Cursor[Block], block: Cursor[Block]) -> PrimFunc:
    stmt, update, store = block.stmt, update_of(block.stmt), only_store(start.stmt)
    first, second = plain_nest(start), plain_nest(block)
    require(not stmt.init and not start.stmt.init, "a block already has an init", stmt)
    beside = first.path[:-1] == second.path[:-1] and first.branch == second.branch and first.index < second.index
    require(
        beside and store.buffer is update.target.buffer,
        f"block `{start.stmt.name}` does not start the reduction of `{stmt.name}`",
        start.stmt,
    )
    pairs = {
        a: b
        for a, b in zip(store.indices, update.target.indices, strict=True)
        if isinstance(a, Var) and a in start.stmt.bindings
    }
    extents = extents_of(stmt.axes_of("spatial"))
    alike = len(set(pairs.values())) == len(extents) == len(start.stmt.axes) and all(
        isinstance(twin := pairs.get(axis.var), Var) and extents.get(twin) == axis.extent for axis in start.stmt.axes
    )
    init = with_exprs(store, lambda expr: substitute(expr, pairs))
    require(
        alike and isinstance(init, Store) and init.target == update.target,
        "the two blocks do not write the same elements",
        start.stmt,
    )
    require(
        all(independent(first.stmt, each) for each in first.siblings[first.index + 1 : second.index]),
        "a statement between them depends on the first",
        start.stmt,
    )
    require_any_order(start)
    func = find_block(first.replace(), stmt.name).replace(replace(stmt, init=(init,), read_order=()))
    require_any_order(find_block(func, stmt.name))
    return func


def isolate(block: Cursor[Block], name: Namer) -> tuple[PrimFunc, str]:
    stmt, update, top = block.stmt, update_of(block.stmt), plain_nest(block)
    start, extents = init_value(stmt), extents_of(stmt.axes_of("spatial"))
    require(
        not stmt.axes_of("opaque")
        and variables(*update.target.indices).isdisjoint(a.var for a in stmt.axes_of("reduce")),
        "its axes do not match its output",
        stmt,
    )
    require(variables(*extents.values()) <= block.func.constants, "its extents vary", stmt)
    require_any_order(block)
    total = Buffer(name(f"{update.target.buffer.name}_total"), tuple(extents.values()), update.target.dtype)
    element = total[tuple(extents)]
    init = Store(total, element.indices, identity(update.op, total.dtype), span=stmt.span)
    value: Expr = Binary(update.op, update.target if start is None else start, element, total.dtype)
    finish = replace(combine(update, update.target, element, stmt), value=element if start == init.value else value)
    func = block.replace(
        replace(stmt, init=(init,), body=(combine(update, element, update.term, stmt),), read_order=())
    )
    top = find_block(func, stmt.name).ancestors[len(top.path) - 1]
    return top.replace(Alloc(total, span=stmt.span), top.stmt, new_nest(total.name, extents, finish)), total.name


def rfactor(loop: Cursor[For], factor_axis: int, name: Namer) -> tuple[PrimFunc, str]:
    found = blocks(loop)
    require(len(found) == 1, f"loop `{loop.stmt.var.name}` must hold exactly one block", loop.stmt)
    block = found[0]
    stmt, update, top = block.stmt, update_of(block.stmt), own_nest(block)
    set_first = frozenset().union(*(each.stored for each in stmt.init))
    require(
        all(load.buffer not in set_first for load in loads(update.term)), "its init writes what its terms read", stmt
    )
    reducing = [each.stmt for each in reduction_loops(block)]
    require(loop.stmt in reducing, f"loop `{loop.stmt.var.name}` is not a reduction loop", stmt)
    require(top.contains(reduction_loops(block)[0]), f"block `{stmt.name}` must be alone in its reduction loops", stmt)
    summed = {each.var for each in reducing}
    spatial = [each.stmt for each in block.loops if top.contains(each) and each.stmt not in reducing]
    kept = [axis for axis in stmt.axes if axis.kind != "reduce"]
    rest = variables(*(axis.value for axis in kept), *(each.extent for each in spatial), *update.target.indices)
    separate = rest.isdisjoint(summed | {axis.var for axis in stmt.axes_of("reduce")})
    require(
        separate and variables(*(each.extent for each in reducing)) <= block.func.constants,
        "its spatial and reduction loops are entangled",
        stmt,
    )
    if stmt.init and isinstance(
        reason := hoist_init(block, reduction_loops(block)[0], f"{stmt.name}.init", stmt.name), str
    ):
        raise ScheduleError(f"the init cannot be separated: {reason}", stmt.span)
    output, rank = update.target.buffer, len(update.target.indices)
    require(-rank - 1 <= factor_axis <= rank, f"factor_axis must be from {-rank - 1} to {rank}, got {factor_axis}")
    require(not loads(stmt.predicate, *update.target.indices), "its predicate or its output's index reads memory", stmt)
    position = factor_axis % (rank + 1)
    partial = Buffer(
        name(f"{output.name}_rf"), (*output.shape[:position], loop.stmt.extent, *output.shape[position:]), output.dtype
    )

    axes = {
        each.var: Axis(Var(f"v{each.var.name}"), "spatial" if each is loop.stmt else "reduce", each.extent, each.var)
        for each in reducing
    }
    renamed = {var: axis.var for var, axis in axes.items()}
    element = partial[(*update.target.indices[:position], renamed[loop.stmt.var], *update.target.indices[position:])]
    guard = all_of(term for term in conjuncts(stmt.predicate) if not summed.isdisjoint(variables(term)))
    predicate = all_of(term for term in conjuncts(stmt.predicate) if summed.isdisjoint(variables(term)))
    neutral = identity(update.op, output.dtype)
    term = substitute(update.term, {axis.var: axis.value for axis in stmt.axes_of("reduce")})
    term = substitute(select(guard, term, neutral), renamed)
    first = Store(partial, element.indices, neutral if len(reducing) > 1 else term, span=stmt.span)
    bodies = ((combine(update, element, term, stmt),), (first,)) if len(reducing) > 1 else ((first,), ())
    factored = Block(partial.name, (*kept, *axes.values()), bodies[0], bodies[1], predicate, span=stmt.span)

    init = substitute_body(stmt.init, {axis.var: ZERO for axis in stmt.axes_of("reduce")})
    gather = replace(
        stmt,
        axes=(*kept, replace(axes[loop.stmt.var], kind="reduce")),
        init=init,
        predicate=predicate,
        read_order=(),
        body=(combine(update, update.target, element, stmt),),
    )
    plain = [For(each.var, each.extent, (), span=each.span) for each in (*spatial, loop.stmt)]
    func = block.replace(factored)
    top = find_block(func, partial.name).ancestors[len(top.path) - 1]
    func = top.replace(Alloc(partial, span=stmt.span), top.stmt, *clone(nest(plain, (gather,))))
    final = find_block(func, stmt.name)
    require_in_scope(own_nest(final))
    distinct = is_injective(
        instances(final), [*final.stmt.body[0].exprs[:rank], final.stmt.axes[-1].var], len(top.loops)
    )
    require(distinct, "several of its spatial iterations update one element", stmt)
    return place_all(func, [partial], sink=False), partial.name
