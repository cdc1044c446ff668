"""Primitives that take the irregular parts out of a nest: a pivot, a guard, a triangle."""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.analysis.accesses import context_at, instances
from tilewright.analysis.dependence import carried
from tilewright.analysis.inverse import box_context
from tilewright.analysis.reductions import is_fixed
from tilewright.analysis.safety import in_range
from tilewright.analysis.sets import proves
from tilewright.ir import dtypes
from tilewright.ir.cursor import Cursor, find_block
from tilewright.ir.expr import (
    ONE,
    TRUE,
    Binary,
    Buffer,
    Expr,
    Load,
    Unary,
    Var,
    all_of,
    const,
    maximum,
    minimum,
    select,
)
from tilewright.ir.intervals import MAX_SIZE
from tilewright.ir.linear import linear, simplify
from tilewright.ir.reduction import as_update, identity, single_store
from tilewright.ir.rewrite import clone, nest, substitute, substitute_body
from tilewright.ir.stmt import Alloc, Axis, Block, Body, For, If, Let, PrimFunc, Store, loads, variables, walk
from tilewright.schedule.common import Namer, only_store, own_nest, require
from tilewright.schedule.loops import rebind, require_plain


def pivot_of(loop: Cursor[For]) -> Expr | None:
    """The iteration at which an access that moves with the loop meets one that stays in place."""
    if (dependence := carried(loop, lambda pair: pair.commutes)) is None:
        return None
    var, first, second = loop.stmt.var, dependence.first, dependence.second
    for a, b in zip(first.indices, second.indices, strict=True):
        for (moving, at), (still, other) in (((a, first), (b, second)), ((b, second), (a, first))):
            own, rest = linear(moving).split(lambda atom: atom is var)
            if own.terms == {var: 1} and is_fixed(rest.expr, at, loop) and is_fixed(still, other, loop):
                return simplify(still - rest.expr)
    return None


def peel_pivot(loop: Cursor[For], name: Namer) -> tuple[PrimFunc, list[Var]]:
    stmt, context, pivot = loop.stmt, context_at(loop), pivot_of(loop)
    require_plain(stmt)
    require(pivot is not None, "no access that moves with it meets one that stays in place", stmt)
    assert pivot is not None
    require(proves(context, abs(pivot) < 1 << 62), f"could not prove that `{pivot}` does not wrap", stmt)
    return _cut(loop, [pivot, pivot + 1], name, is_inside=proves(context, in_range(pivot, stmt.extent)))


def peel_tiles(loop: Cursor[For], tiles: Cursor[For], size: int, name: Namer) -> tuple[PrimFunc, list[Var]]:
    require(0 < size <= MAX_SIZE, f"the size must be from 1 to {MAX_SIZE}, got {size}")
    stmt, context, cut = loop.stmt, context_at(loop), tiles.stmt.var * size
    require_plain(stmt)
    require(tiles.contains(loop) and tiles.stmt is not stmt, f"it is not inside loop `{tiles.stmt.var.name}`", stmt)
    require(not loop.scope, "it lies inside a block", stmt)
    require(proves(context, cut < 1 << 62), f"could not prove that `{cut}` is a size", stmt)
    return _cut(loop, [cut], name, is_inside=proves(context, cut <= stmt.extent))


def _cut(loop: Cursor[For], cuts: list[Expr], name: Namer, *, is_inside: bool) -> tuple[PrimFunc, list[Var]]:
    stmt = loop.stmt
    if not is_inside:
        is_size = proves(context_at(loop), stmt.extent >= 0)
        require(is_size, f"could not prove that its extent {stmt.extent} is a size", stmt)
        cuts = [minimum(maximum(cut, 0), stmt.extent) for cut in cuts]
    pieces = []
    for number, (start, stop) in enumerate(zip([None, *cuts], [*cuts, stmt.extent], strict=True)):
        var, body = Var(stmt.var.name), clone(stmt.body, name) if number else stmt.body
        extent = simplify(stop if start is None else stop - start)
        pieces.append(For(var, extent, rebind(body, {stmt.var: var if start is None else var + start}, {})))
    return loop.replace(*(replace(each, span=stmt.span) for each in pieces)), [each.var for each in pieces]


def guarded_update(block: Block) -> tuple[Expr, Store] | None:
    """The condition and the store of a block that adds to a sum only where a test of its indices holds."""
    values: dict[Var, Expr] = {}
    for let in block.body[:-1]:
        if not isinstance(let, Let) or loads(let.value):
            return None
        values[let.var] = substitute(let.value, values)
    match substitute_body(block.body[-1:], values):
        case (If(condition, then, ()),) if not loads(condition) and not block.init:
            inner = guarded_update(replace(block, body=then))
            store = inner[1] if inner else single_store(then)
            if store and (update := as_update(store)) and update.op == "add":
                return all_of([condition, inner[0] if inner else TRUE]), store
    return None


def _is_safe(value: Expr, extents: dict[Var, Expr]) -> bool:
    """Whether a value can be read at every point of a box."""
    box = box_context(extents)
    return all(
        proves(box, in_range(i, n))
        for load in loads(value)
        for i, n in zip(load.indices, load.buffer.shape, strict=True)
    )


def _finite_test(buffer: Buffer, name: Namer) -> tuple[Body, Var]:
    flag = Buffer(name(f"{buffer.name}_finite"), (), "uint32", "local")[()]
    loops = [For(Var(f"ax{n}"), size, ()) for n, size in enumerate(buffer.shape)]
    axes = tuple(Axis(Var(f"v{n}"), "reduce", loop.extent, loop.var) for n, loop in enumerate(loops))
    is_finite = (abs(buffer[tuple(axis.var for axis in axes)]) < math.inf).astype(flag.dtype)
    start = Block(flag.buffer.name, (), (Store(flag.buffer, (), const(1, flag.dtype)),))
    scan = Block(name(f"{flag.buffer.name}_scan"), axes, (Store(flag.buffer, (), flag & is_finite),))
    holds = Var("is_finite", dtypes.BOOL)
    return (Alloc(flag.buffer), start, *nest(loops, (scan,)), Let(holds, flag > 0)), holds


def absorb_guard(block: Cursor[Block], name: Namer) -> tuple[PrimFunc, list[str]]:
    """The function, and the blocks of the copy that runs when the other factor is not finite."""
    stmt, found = block.stmt, guarded_update(block.stmt)
    require(found and block.loops, f"block `{stmt.name}` is not a sum under a condition on its indices", stmt)
    assert found
    condition, store = found
    update, extents = as_update(store), {axis.var: axis.extent for axis in stmt.axes}
    assert update
    require(isinstance(update.term, Binary) and update.term.op == "mul", "its term is not a product", store)
    assert isinstance(update.term, Binary)
    factors, tested = [update.term.a, update.term.b], variables(condition) & extents.keys()
    padded = max(range(2), key=lambda n: len(tested & variables(factors[n])))
    other, top = factors[1 - padded], block.ancestors[0]
    is_boxed = variables(other, update.target, *extents.values()) <= block.func.constants.union(extents)
    is_exact = all(proves(instances(block), in_range(var, extent)) for var, extent in extents.items())
    require(
        is_boxed and is_exact and _is_safe(other, extents) and _is_safe(update.target, extents),
        f"could not prove that `{other}` and `{update.target}` exist where the condition fails",
        store,
    )
    factors[padded] = select(condition, factors[padded], const(0, store.buffer.dtype))
    value = update.target + factors[0] * factors[1]
    func = block.replace(replace(stmt, body=(replace(store, value=value),), read_order=()))
    source = other.a if isinstance(other, Unary) and other.op == "cast" else other
    is_widened = source is other or other.dtype == dtypes.promote(source.dtype, other.dtype)
    if not dtypes.is_float(source.dtype) and other.dtype != "float16":
        return func, []
    # Zero times an infinity is NaN, where the loops added nothing. So the loops stay, for when there is one.
    require(
        isinstance(source, Load)
        and is_widened
        and dtypes.is_float(source.dtype)
        and source.buffer in func.buffers
        and source.buffer not in func.outputs,
        f"`{other}` must be an element of an input, which can be tested for infinities",
        store,
    )
    assert isinstance(source, Load)
    (test, holds), fast = _finite_test(source.buffer, name), find_block(func, stmt.name).ancestors[0]
    slow = clone((top.stmt,), name)
    names = [each.name for each in walk(slow) if isinstance(each, Block)]
    return fast.replace(*test, If(holds, (fast.stmt,), slow, span=stmt.span)), names


def _rectangle(term: Expr, loops: dict[Var, Expr], constants: frozenset[Var]) -> dict[Var, tuple[Expr, Expr]] | None:
    """For each loop that the term uses, the position that it stands for and the length of that axis."""
    found = {}
    indices = [pair for load in loads(term) for pair in zip(load.indices, load.buffer.shape, strict=True)]
    for var, extent in loops.items():
        if variables(extent) <= constants:
            found[var] = (var + 0, extent)
        elif own := [(index, size) for index, size in indices if linear(index).terms.get(var) == 1]:
            found[var] = own[0]
        elif var in variables(term):
            return None
    return found


def hoist_contraction(block: Cursor[Block], name: Namer) -> tuple[PrimFunc, str]:
    stmt, context, top = block.stmt, instances(block), next(iter(block.loops), None)
    store = only_store(stmt)
    update, own = as_update(store), own_nest(block)
    require(update and top and not stmt.init and stmt.predicate == TRUE, "it is not a plain update", stmt)
    assert update and top
    term, constants = context.expand(update.term), block.func.constants
    private = [var for var, _ in context.loops[: context.depths.get(store.buffer, 0)]]
    indexing = variables(*map(context.expand, store.indices)).union(private)
    summed = [loop.stmt for loop in block.loops if own.contains(loop) and loop.stmt.var not in indexing]
    inner = [loop.stmt for loop in block.loops if own.contains(loop) and loop.stmt not in summed]
    steps = {loop.var for loop in summed}
    require(
        summed and all(variables(loop.extent) <= constants and loop.kind == "serial" for loop in summed),
        "it must be alone in reduction loops whose extents do not vary",
        stmt,
    )
    require(steps.isdisjoint(variables(*(loop.extent for loop in inner))), "its loops are entangled", stmt)
    require(top.stmt.stored.isdisjoint(load.buffer for load in loads(term)), "its nest changes what it reads", stmt)
    require(top.stmt.keys.isdisjoint(load.buffer for load in loads(term)), "its nest allocates what it reads", stmt)
    require(not loads(*store.indices), "its output's index reads memory", stmt)
    rectangle = _rectangle(term, dict(context.loops), constants)
    require(rectangle is not None, "could not find the rectangle that holds its iterations", stmt)
    assert rectangle is not None
    axes, values = dict[Var, Var](), dict[Var, Expr]()
    for var, (position, _) in rectangle.items():
        axes[var] = Var(f"v{var.name}")
        values[var] = simplify(axes[var] - substitute(simplify(position - var), values))
    boxed = simplify(substitute(term, values))
    kept = [var for var in rectangle if var not in steps and axes[var] in variables(boxed)]
    order = [*kept, *(loop.var for loop in summed)]
    extents = {axes[var]: rectangle[var][1] for var in order}
    require(
        variables(boxed) <= constants.union(extents)
        and not any(loads(rectangle[var][0]) or steps & variables(rectangle[var][0]) for var in kept)
        and _is_safe(boxed, extents)
        and all(proves(context, in_range(*rectangle[var])) for var in kept),
        "could not prove that what it reads exists throughout the rectangle",
        stmt,
    )
    sums = Buffer(name(f"{store.buffer.name}_sums"), tuple(extents[axes[var]] for var in kept), store.buffer.dtype)
    element = sums[tuple(axes[var] for var in kept)]
    loops = [For(Var(var.name), extents[axes[var]], (), span=stmt.span) for var in order]
    whole = Block(
        sums.name,
        tuple(
            Axis(axes[var], "reduce" if var in steps else "spatial", loop.extent, loop.var)
            for var, loop in zip(order, loops, strict=True)
        ),
        (Store(sums, element.indices, Binary(update.op, element, boxed, sums.dtype), span=store.span),),
        (Store(sums, element.indices, identity(update.op, sums.dtype), span=store.span),),
        span=stmt.span,
    )
    target = Load(store.buffer, tuple(map(context.expand, store.indices)))
    total = Binary(update.op, target, sums[tuple(simplify(rectangle[var][0]) for var in kept)], sums.dtype)
    left = tuple(axis for axis in stmt.axes if steps.isdisjoint(variables(axis.value, axis.extent)))
    renamed = {axis.value: axis.var for axis in left if isinstance(axis.value, Var)}
    body = substitute_body((Store(store.buffer, target.indices, total, span=store.span),), renamed)
    rest = nest(inner, (replace(stmt, axes=left, body=body, read_order=()),))
    runs = all_of(loop.extent >= ONE for loop in summed)
    is_certain = not store.indices or proves(context_at(own), runs)
    func = own.replace(*(rest if is_certain else (If(runs, rest, span=stmt.span),)))
    first = find_block(func, stmt.name)
    at = (*first.ancestors, first)[len(top.path) - 1]
    return at.replace(Alloc(sums, span=stmt.span), *nest(loops, (whole,)), at.stmt), sums.name
