"""Primitives that stage what a block reads or writes in a buffer that its axes index."""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.accesses import accesses, context_at, guards, instances
from tilewright.analysis.dependence import is_injective, is_subset, is_written_first
from tilewright.analysis.inverse import box_context
from tilewright.analysis.regions import span_of
from tilewright.analysis.safety import in_range
from tilewright.analysis.sets import proves
from tilewright.ir import dtypes
from tilewright.ir.cursor import Cursor, find_block
from tilewright.ir.expr import FALSE, Buffer, Expr, Load, Unary, Var, all_of, cast, select
from tilewright.ir.index_map import IndexMap
from tilewright.ir.intervals import interval
from tilewright.ir.reduction import as_update, may_be_empty, with_empty_inits
from tilewright.ir.rewrite import map_body, map_expr, with_exprs
from tilewright.ir.stmt import Alloc, Block, PrimFunc, Stmt, Store, loads, operands, subexpressions, variables, walk
from tilewright.schedule.caches import around, outside_changes, sole_user
from tilewright.schedule.common import (
    Namer,
    extents_of,
    new_nest,
    only_store,
    outermost,
    partial_nest,
    require,
    require_axes_in_range,
)
from tilewright.schedule.layouts import mapped_shape


def operands_of(block: Block) -> list[Expr]:
    """The largest parts of what a block computes that read memory and leave out one of its spatial axes."""
    store = only_store(block)
    update, spatial = as_update(store), {axis.var for axis in block.axes_of("spatial")}

    def parts(expr: Expr) -> list[Expr]:
        if not loads(expr):
            return []
        if isinstance(expr, Load) or any(guard is not None for guard in guards(expr)) or not spatial <= variables(expr):
            return [expr]
        return [part for operand in operands(expr) for part in parts(operand)]

    return list(dict.fromkeys(parts(update.term if update else store.value)))


def _single_element(block: Block, buffer: Buffer, index_map: IndexMap | None) -> Load:
    """Of several elements on different axes, as in `A @ A`, the one that the map lays out, or else the first."""
    inner = list(walk(block.children))
    used = [load for stmt in inner for load in loads(*stmt.exprs)] + [s.target for s in inner if isinstance(s, Store)]
    elements = list(dict.fromkeys(load for load in used if load.buffer is buffer))
    if len(elements) > 1 and buffer not in block.stored:
        mapped = index_map(list(block.bindings)) if index_map and len(index_map.inputs) == len(block.axes) else None
        axes = block.bindings.keys() & variables(*(mapped or elements[:1]))
        elements = [load for load in elements if block.bindings.keys() & variables(load) == axes]
    require(len(elements) == 1, f"block `{block.name}` must use one element of `{buffer.name}` at a time", block)
    return elements[0]


def _staged(
    block: Cursor[Block], value: Expr, index_map: IndexMap | None, label: str, dtype: str, scope: str
) -> tuple[dict[Var, Expr], Load]:
    """The axes that a staged value ranges over, and its element in a new buffer."""
    stmt = block.stmt
    require_axes_in_range(block)
    require(
        index_map is None or len(index_map.inputs) == len(stmt.axes),
        f"the index map must take the {len(stmt.axes)} axes of `{stmt.name}`",
        stmt,
    )
    indices = index_map(list(stmt.bindings)) if index_map else None
    extents = extents_of(axis for axis in stmt.axes if axis.var in variables(value, *(indices or ())))
    require(
        variables(value, *extents.values()) <= block.func.constants.union(extents),
        f"`{value}` depends on more than the block's axes",
        stmt,
    )
    indices = tuple(extents) if indices is None else indices
    return extents, Buffer(label, mapped_shape(extents, indices), dtype, scope)[indices]


def _covers(block: Cursor[Block], extents: dict[Var, Expr], top: Cursor[Stmt]) -> bool:
    """Whether the block can run, and if it runs at all, runs at every value of these axes within `top`."""
    context = context_at(top).given(all_of(axis.extent > 0 for axis in block.stmt.axes))
    if proves(context, FALSE):
        return False
    twins = [Var(var.name) for var in extents]
    for twin, extent in zip(twins, extents.values(), strict=True):
        context = context.with_loop(twin, extent)
    return is_subset((context, twins), (instances(block), list(extents)), len(top.loops))


def _nest_beside(block: Cursor[Block], top: Cursor[Stmt], extents: dict[Var, Expr], store: Store, label: str) -> Stmt:
    """A nest to stand beside `top`, which does the store at the values that the block's axes take within it."""
    if top.stmt is outermost(block).stmt:
        return new_nest(label, extents, store)
    context = instances(block)
    ranges = {var: span_of([(context, context.expand(var))], len(top.loops), size) for var, size in extents.items()}
    return partial_nest(label, extents, store, ranges, context_at(top))


def _replaced(block: Cursor[Block], old: Expr, new: Expr) -> PrimFunc:
    def rule(stmt: Stmt) -> Stmt:
        return with_exprs(stmt, lambda expr: map_expr(expr, lambda node: new if node == old else node))

    return block.replace(
        replace(block.stmt, read_order=()).with_bodies(*(map_body(body, rule) for body in block.stmt.bodies))
    )


def stage(
    block: Cursor[Block], value: Expr, index_map: IndexMap | None, label: str, scope: str, dtype: str | None = None
) -> PrimFunc:
    """Compute a value that a block uses ahead of its loops, in a buffer indexed by the axes that it depends on."""
    stmt, top = block.stmt, outside_changes(block, {load.buffer for load in loads(value)})
    held = value if dtype is None else _narrowed(value, dtype)
    extents, element = _staged(block, value, index_map, label, held.dtype, scope)
    # Only a plain copy may run past what the loops around it have produced so far.
    require(
        isinstance(value, Load) or top.stmt is outermost(block).stmt,
        f"what `{value}` reads changes inside the loops of `{stmt.name}`",
        stmt,
    )
    starts = any(value in subexpressions(*each.exprs) for each in walk(stmt.init))
    require(
        not starts or all(a.var not in extents or a.extent not in may_be_empty(stmt) for a in stmt.axes_of("reduce")),
        f"the init needs `{value}` even when a reduce axis that would index it is empty",
        stmt,
    )
    conditional = any(
        a.element in loads(value) and a.context.conditions != instances(block).conditions for a in accesses(block)
    )
    safe = all(
        proves(box_context(extents), in_range(i, n))
        for load in loads(value)
        for i, n in zip(load.indices, load.buffer.shape, strict=True)
    )
    if not _covers(block, extents, top) or (starts and may_be_empty(stmt)) or (conditional and isinstance(value, Load)):
        require(safe, f"`{value}` may be out of bounds where the block does not use it", stmt)
    if not safe:
        # If another axis is empty the block reads nothing, and so fails no check.
        others = (axis.extent for axis in stmt.axes if axis.var not in extents)
        runs = all_of(extent > 0 for extent in others if variables(extent) <= block.func.constants)
        held = select(runs, held, cast(0, held.dtype))
    fill = _nest_beside(
        block, top, extents, Store(element.buffer, element.indices, held, span=stmt.body[-1].span), label
    )
    at = around(_replaced(block, value, cast(element, value.dtype)), stmt.name, len(top.path))
    return at.replace(Alloc(element.buffer, span=stmt.span), fill, at.stmt)


def stage_operand(block: Cursor[Block], index: int, dtype: str | None, name: Namer) -> tuple[PrimFunc, str]:
    found = operands_of(block.stmt)
    require(
        0 <= index < len(found),
        f"block `{block.stmt.name}` has {len(found)} operands, so there is no number {index}",
        block.stmt,
    )
    label = name(f"{loads(found[index])[0].buffer.name}_staged")
    # The operands were found with the block's bindings and branches folded into one store.
    func = block.replace(replace(block.stmt, body=(only_store(block.stmt),)))
    return stage(find_block(func, block.stmt.name), found[index], None, label, "global", dtype), label


def _narrowed(value: Expr, dtype: str) -> Expr:
    if dtype == value.dtype:
        return value
    low, high = interval(value, {}) if dtypes.is_integer(value.dtype) else (1, 0)
    require(
        dtypes.is_integer(dtype) and dtypes.LIMITS[dtype][0] <= low <= high <= dtypes.LIMITS[dtype][1],
        f"{dtype} cannot hold every value of `{value}`",
    )
    return cast(
        value.a
        if isinstance(value, Unary)
        and value.op == "cast"
        and dtypes.is_integer(value.a.dtype)
        and interval(value.a, {}) == (low, high)
        else value,
        dtype,
    )


def reindex_read(block: Cursor[Block], buffer: Buffer, index_map: IndexMap | None, label: str, scope: str) -> PrimFunc:
    return stage(block, _single_element(block.stmt, buffer, index_map), index_map, label, scope)


def reindex_write(block: Cursor[Block], buffer: Buffer, index_map: IndexMap | None, label: str, scope: str) -> PrimFunc:
    stmt, top, store = block.stmt, sole_user(block, buffer), only_store(block.stmt)
    old = _single_element(stmt, buffer, index_map)
    extents, element = _staged(block, old, index_map, label, buffer.dtype, scope)
    require(
        extents.keys().isdisjoint(a.var for a in stmt.axes_of("reduce")),
        "its output cannot be indexed by a reduce axis",
        stmt,
    )
    require(store.buffer is buffer, f"only the init of `{stmt.name}` writes `{buffer.name}`", stmt)
    require(
        not loads(*old.indices) and is_injective(box_context(extents), old.indices, 0),
        f"`{old}` does not tell the block's axes",
        stmt,
    )
    at = around(_replaced(block, old, element), stmt.name, len(top.path))
    back = _nest_beside(block, top, extents, Store(buffer, old.indices, element, span=store.span), label)
    func = at.replace(Alloc(element.buffer, span=stmt.span), at.stmt, back)
    found = accesses(with_empty_inits(func, element.buffer), {element.buffer})
    writes = [access for access in found if access.is_write]
    complete = all(access.is_write or is_written_first(access, writes, len(top.loops)) for access in found)
    require(
        complete, f"block `{stmt.name}` keeps some of the old contents of `{buffer.name}`", stmt, "Use cache_write."
    )
    return func
