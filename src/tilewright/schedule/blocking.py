"""Primitives that block loops for the caches and the threads, by sizes that may be known only at the call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.accesses import accesses, context_at
from tilewright.analysis.dependence import is_injective
from tilewright.ir import dtypes
from tilewright.ir.cursor import Cursor, blocks, find_loop
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import (
    ZERO,
    Binary,
    Buffer,
    Const,
    Expr,
    Load,
    Var,
    ceildiv,
    maximum,
    minimum,
    opaque,
    select,
    static,
)
from tilewright.ir.intervals import interval
from tilewright.ir.linear import simplify
from tilewright.ir.reduction import as_update, identity
from tilewright.ir.rewrite import clone, map_body, substitute
from tilewright.ir.stmt import Alloc, Block, For, If, Let, Prefetch, PrimFunc, Stmt, Store, loads, variables, walk
from tilewright.schedule.common import Namer, only_store, own_nest, require, without_allocs
from tilewright.schedule.loops import rebind, require_plain

MAX_FACTOR = 1 << 20
_HINT_BYTES, _CHUNK_STEP = 64, 16


def _pieces(loop: Cursor[For], length: Expr, count: Expr) -> tuple[For, For]:
    """A loop over `count` pieces, and the loop over one of them. The last piece is cut short, so it needs no guard."""
    stmt, context = loop.stmt, context_at(loop)
    outer = For(Var(f"{stmt.var.name}_0"), count, (), span=stmt.span)
    context = context.with_loop(outer.var, count)
    extent = simplify(minimum(length, stmt.extent - outer.var * length), context.ranges)
    inner = For(Var(f"{stmt.var.name}_1"), extent, (), span=stmt.span)
    ranges = dict(context.with_loop(inner.var, extent).ranges)
    return outer, replace(inner, body=rebind(stmt.body, {stmt.var: outer.var * length + inner.var}, ranges))


def _named_ahead(loop: Cursor[For], length: Expr, fewest: int) -> tuple[Cursor[For], Expr, Expr]:
    """The length of a loop's pieces and their number, as opaque names that are bound before its nest."""
    stmt, lets = loop.stmt, list[Stmt]()

    def bound(name: str, value: Expr) -> Expr:
        if isinstance(value, Const):
            return value
        lets.append(Let(var := Var(f"{stmt.var.name}_{name}"), opaque(value), span=stmt.span))
        return var

    length = bound("factor", length)
    count = bound("count", simplify((maximum(stmt.extent, fewest) + length - 1) // length))
    top = next(iter(loop.loops), loop)
    return find_loop(top.replace(*lets, top.stmt), stmt.var), length, count


def split_by(loop: Cursor[For], factor: Expr) -> tuple[PrimFunc, list[Var]]:
    stmt, constants = loop.stmt, loop.func.constants
    require_plain(stmt)
    require(factor.dtype == INDEX, f"the factor must be an integer, but `{factor}` is {factor.dtype}")
    length = simplify(minimum(maximum(factor, 1), MAX_FACTOR))
    is_size = interval(stmt.extent, context_at(loop).ranges)[1] < 1 << 62
    require(is_size, f"could not prove that its extent {stmt.extent} is a size", stmt)
    if not variables(stmt.extent) <= constants:
        require(isinstance(length, Const), "its extent varies, so its factors must be numbers", stmt)
        outer, inner = _pieces(loop, length, simplify((maximum(stmt.extent, 0) + length - 1) // length))
        return loop.replace(replace(outer, body=(inner,))), [outer.var, inner.var]
    loop, length, count = _named_ahead(loop, length, 0)
    outer, inner = _pieces(loop, length, count)
    return loop.replace(replace(outer, body=(inner,))), [outer.var, inner.var]


def _like_init(init: Stmt, name: Namer, label: str, store: Store) -> Stmt:
    """The init's loops and block, around another store."""

    def rule(stmt: Stmt) -> Stmt:
        return replace(stmt, body=(store,), read_order=()) if isinstance(stmt, Block) else stmt

    return clone(map_body((init,), rule), lambda _: name(label))[0]


def chunk_reduction(
    loop: Cursor[For], factor: int, name: Namer, *, even: bool
) -> tuple[PrimFunc, list[Var], list[str]]:
    """The function, the loops over the chunks and within one, and the blocks that add and that keep the carry."""
    stmt = loop.stmt
    require_plain(stmt)
    require(0 < factor <= MAX_FACTOR, f"the factor must be from 1 to {MAX_FACTOR}, got {factor}")
    require(variables(stmt.extent) <= loop.func.constants, "its extent varies", stmt)
    require(interval(stmt.extent, {})[1] < 1 << 62, f"could not prove that its extent {stmt.extent} is a size", stmt)
    length: Expr = Const(factor)
    count = simplify(maximum(ceildiv(stmt.extent, factor), 1))
    if even:
        step = math.gcd(factor, _CHUNK_STEP)
        shared = (maximum(stmt.extent, 1) + count * step - 1) // (count * step) * step
        loop, length, count = _named_ahead(loop, simplify(minimum(maximum(shared, 1), factor)), 1)
    found = blocks(loop)
    update = as_update(only_store(found[0].stmt)) if len(found) == 1 and not found[0].stmt.init else None
    hint = "Use decompose_reduction at this loop first."
    require(
        update and own_nest(found[0]).contains(loop), "it must hold one update, with no init, and no more", stmt, hint
    )
    assert update
    total, siblings = update.target.buffer, loop.siblings
    before, after = siblings[: loop.index], siblings[loop.index + 1 :]
    require(
        any(each.key is total for each in before),
        f"`{total.name}` must be allocated beside the loop",
        stmt,
        "Move its consumers there with reverse_compute_at.",
    )
    starts = [each for each in walk(before) if isinstance(each, Block)]
    is_nest = len(without_allocs(before)) == len(starts) == 1 and isinstance(
        init := without_allocs(before)[0], For | Block
    )
    first = only_store(starts[0]) if is_nest and not starts[0].init else None
    require(
        first and first.buffer is total and first.value == identity(update.op, total.dtype) and not init.loaded,
        "all that stands before it must be an init with the reduction's identity",
        stmt,
        "Use isolate_reduction, then decompose_reduction.",
    )
    assert first
    require(
        not any(isinstance(each, If | Let) for each in walk((init,)))
        and _is_one_to_one(loop.sibling(siblings.index(init))),
        "could not prove that the init writes each element once",
        stmt,
    )
    carry = Buffer(name(f"{total.name}_carry"), total.shape, total.dtype)
    kept = carry[first.indices]
    add = _like_init(
        init, name, f"{total.name}_resume", replace(first, value=Binary(update.op, first.target, kept, total.dtype))
    )
    keep = _like_init(init, name, f"{total.name}_suspend", Store(carry, first.indices, first.target, span=first.span))
    outer, inner = _pieces(loop, length, count)
    is_last = outer.var + 1 >= count if even else (outer.var + 1) * factor >= stmt.extent
    steps = (If(outer.var > 0, (add,), span=stmt.span), If(is_last, after, (keep,), span=stmt.span))
    func = loop.with_siblings((Alloc(carry, span=stmt.span), replace(outer, body=(*before, inner, *steps))))
    names = [next(each.name for each in walk((nest,)) if isinstance(each, Block)) for nest in (add, keep)]
    return func, [outer.var, inner.var], names


def _is_one_to_one(init: Cursor[Stmt]) -> bool:
    (write,) = accesses(init)
    return is_injective(write.context, write.indices, len(init.loops))


def _spread(
    element: Load, values: dict[Var, Expr], steps: For, moving: Sequence[For], turns: For, parts: int | None
) -> list[tuple[dict[Var, Expr], Expr]]:
    """Where each panel starts, and how far into it a hint lies. The rows that the steps read lie end to end."""
    after = max((axis + 1 for axis, index in enumerate(element.indices) if steps.var in variables(index)), default=0)
    row = math.prod(static(size) or 1 for size in element.buffer.shape[after:])
    panels = max(math.prod(static(each.extent) or 1 for each in moving) // row, 1)
    share: Expr
    if parts:
        # The first turns take the first panel, and so on.
        each, last = max(parts // panels, 1), minimum(turns.var, max(parts // panels, 1) * panels - 1)
        turn, chosen, share, hints = last % each, [last // each], Const(-(-row // each)), 1
    else:
        count = maximum(turns.extent, 1)
        turn, chosen, share = turns.var, list(map(Const, range(panels))), (row + count - 1) // count
        hints = max(row * dtypes.BYTES[element.dtype] // _HINT_BYTES, 1)
    starts = [{loop.var: simplify(loop.extent // panels * n) for loop in moving[:1]} for n in chosen]
    offsets = [(turn * steps.extent + steps.var) * share + share * n // hints for n in range(hints)]
    return [(values | start | {steps.var: ZERO}, offset) for start in starts for offset in offsets]


def prefetch_next(
    loop: Cursor[For],
    block: Cursor[Block],
    buffer: Buffer,
    outer: Sequence[Cursor[For]],
    spread: Cursor[For] | None,
    parts: int | None,
) -> PrimFunc:
    stmt = loop.stmt
    require(buffer in loop.func.buffers, f"`{buffer.name}` is not a parameter", stmt)
    require(buffer.shape, f"`{buffer.name}` has one element, so there is no next part of it", stmt)
    around = [each.stmt for each in loop.loops]
    nested = all(each.stmt in around for each in (*outer, *[spread] * bool(spread)) if each)
    require(
        outer and nested and loop.contains(block), "the loops must be around the loop, and that around the block", stmt
    )
    read = next(access for access in accesses(block, {buffer}) if not access.is_write)
    inner = [each.stmt for each in block.loops[len(loop.loops) + 1 :]]
    values: dict[Var, Expr] = {each.var: ZERO for each in inner}
    carries: Expr = Const(True, "bool")
    for position, each in enumerate(cursor.stmt for cursor in reversed(outer)):
        # After the very last there is nothing to fetch, and a hint for a page that is not mapped is slow.
        wraps, after = each.var + 1 >= each.extent, ZERO if position < len(outer) - 1 else each.var
        values[each.var] = select(carries, select(wraps, after, each.var + 1), each.var)
        carries = carries & wraps
    moving = [each for each in inner if each.var in variables(*read.indices)]
    places = (
        _spread(Load(buffer, read.indices), values, stmt, moving, spread.stmt, parts) if spread else [(values, ZERO)]
    )
    elements = [
        Load(buffer, (*(substitute(index, at) for index in read.indices[:-1]), substitute(read.indices[-1], at) + more))
        for at, more in places
    ]
    # A constant below zero would read back as counting from the end.
    elements = [
        Load(buffer, tuple(maximum(at, 0) if isinstance(at, Const) else at for at in each.indices)) for each in elements
    ]
    known = {each.var for each in (*around, stmt)} | loop.func.constants
    known |= {
        each.var for each in walk(loop.func.body) if isinstance(each, Let) and each.var not in read.context.depths
    }
    indices = [index for element in elements for index in element.indices]
    require(not loads(*indices) and variables(*indices) <= known, "its place depends on more than loops", stmt)
    return loop.replace(replace(stmt, body=(*(Prefetch(each, span=stmt.span) for each in elements), *stmt.body)))
