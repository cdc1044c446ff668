"""Faults that make a function wrong however it is scheduled, and the check of what a loop's kind promises."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tilewright.analysis.accesses import Access, Context, accesses, effects, instances
from tilewright.analysis.allocation import place_all, with_private_buffers
from tilewright.analysis.dependence import Dependence, candidates, carried, distinct, likely_sources, meets, runs_before
from tilewright.analysis.formulas import both, same
from tilewright.analysis.sets import Query, proves
from tilewright.errors import CompileError
from tilewright.ir.cursor import Cursor, blocks, find_loop, loops
from tilewright.ir.expr import Buffer, Const, Expr, Load, Select, Unary, Var
from tilewright.ir.reduction import single_store, spell_out_inits
from tilewright.ir.stmt import CHECKED_AT_RUN_TIME, Block, For, PrimFunc, Stmt, Store, loads, variables

LOCKSTEP = "lockstep"
_MOST_LOCKSTEP_PAIRS = 128


def in_range(index: Expr, size: Expr) -> Expr:
    return (index >= 0) & (index < size)


def is_in_bounds(access: Access) -> bool:
    return all(proves(access.context, in_range(i, n)) for i, n in zip(access.indices, access.buffer.shape, strict=True))


def check_program(func: PrimFunc) -> None:
    """Refuse axes that contradict the accesses, certain out-of-bounds accesses, and reads of unwritten memory."""
    for block in blocks(func):
        if block.stmt.init:
            _check_axes(block)
    if func.attrs.get(CHECKED_AT_RUN_TIME):
        return
    by_buffer: dict[Buffer, list[Access]] = defaultdict(list)
    for access in accesses(spell_out_inits(func)):
        by_buffer[access.buffer].append(access)
    for buffer, found in by_buffer.items():
        for access in distinct(found):
            _check_bounds(access)
        if buffer not in func.buffers:
            writes = [access for access in found if access.is_write]
            for read in found:
                if not read.is_write:
                    _check_written(read, writes, func)


def _check_axes(cursor: Cursor[Block]) -> None:
    block, store = cursor.stmt, single_store(cursor.stmt.body)
    if store is None or store.buffer not in block.init[0].stored:
        return
    indexing = variables(*store.indices)
    context = instances(cursor)
    for axis in block.axes_of("reduce"):
        if axis.var in indexing and not proves(context, axis.var < 1):
            raise CompileError(
                f"axis `{axis.var.name}` of block `{block.name}` is declared a reduction, but indexes its output",
                store.span,
                "Declare it spatial: the init runs only where every reduce axis is 0.",
            )
    private = {var for var, _ in context.loops[: context.depths.get(store.buffer, 0)]}
    for axis in block.axes_of("spatial"):
        feeding = variables(context.expand(axis.var))
        if axis.var not in indexing and feeding and feeding.isdisjoint(private) and not block.axes_of("reduce"):
            raise CompileError(
                f"axis `{axis.var.name}` of block `{block.name}` is declared spatial, but does not index its output",
                store.span,
                "Declare it a reduction: as it is, the init would run again at every step.",
            )


def _check_bounds(access: Access) -> None:
    context: Context = access.context
    for axis, (index, size) in enumerate(zip(access.indices, access.buffer.shape, strict=True)):
        if proves(context, in_range(index, size)):
            continue
        query = Query()
        point = query.point(context)
        if query.for_all_sizes(point, point.holds(in_range(index, size), False)):
            raise CompileError(
                f"`{access.element}` is out of bounds: index {axis} leaves range({size}) of `{access.buffer.name}`",
                access.span,
            )


def _is_copy(value: Expr) -> bool:
    """Whether a value is an element, perhaps converted or with padding."""
    if isinstance(value, Unary) and value.op == "cast":
        return _is_copy(value.a)
    if isinstance(value, Select):
        return not loads(value.condition) and _is_copy(value.a) and _is_copy(value.b)
    return isinstance(value, Load | Const)


def is_staging_copy(stmt: Stmt, func: PrimFunc) -> bool:
    """Whether a statement copies into a local buffer, and so may carry unwritten elements along, unused."""
    return isinstance(stmt, Store) and _is_copy(stmt.value) and stmt.buffer not in func.buffers


def _check_written(read: Access, writes: list[Access], func: PrimFunc) -> None:
    message = f"`{read.element}` is read where nothing has written it"
    hint = "A local buffer starts undefined: store to it first, or give its reduction a T.init."
    if not writes:
        raise CompileError(message, read.span, hint)
    if not is_staging_copy(read.stmt, func) and all(_is_missed(read, each) for each in likely_sources(read, writes)):
        raise CompileError(message, read.span, hint)


def _is_missed(read: Access, writes: Sequence[Access]) -> bool:
    """Whether, at every size, the read meets an element that none of the writes has reached."""
    query = Query(read.context.depths.get(read.buffer, 0))
    point = query.point(read.context)
    element = point.terms(read.indices)
    covers = []
    for write in writes:
        cover = query.point(write.context)
        covers.append(
            (cover, both([same(element, cover.terms(write.indices)), runs_before(write, cover, read, point)]))
        )
    inside = both(f"0 <= {i} < {n}" for i, n in zip(element, point.terms(read.buffer.shape), strict=True))
    return query.for_all_sizes(point, inside, covers)


def _within_one_reduction(pair: Dependence) -> bool:
    """Whether vector lanes can be combined: both are steps of a reduction, or an init and a later step of its block."""
    first, second = pair.first, pair.second
    starts = first.context.in_init and first.is_write and first.context.block is second.context.block
    return pair.commutes or (starts and second.update is not None)


def thread_obstacle(loop: Cursor[For]) -> Dependence | None:
    """A dependence between iterations that a private copy of a buffer would not remove."""
    found = carried(loop)
    return carried(with_private_buffers(loop)) if found and found.first.buffer not in loop.func.buffers else found


def _keeps_its_order(pair: Dependence) -> bool:
    """In lockstep, all lanes read what a statement needs before any of them runs that store or a later one."""
    first, second = pair.first, pair.second
    is_plain = not first.update and not second.update and not first.context.in_init and not second.context.in_init
    return is_plain and not first.is_write and first.order < second.order


def lane_obstacle(loop: Cursor[For]) -> Dependence | None:
    """With the annotation "lockstep", an iteration may read what a later one overwrites, as in `A[i] = A[i + 1]`."""
    found = carried(loop, _within_one_reduction)
    if found is None or LOCKSTEP not in loop.stmt.annotations or loops(loop):
        return found
    touched = distinct(effects(loop, loop.stmt.stored - loop.stmt.keys))
    pairs = [pair for pair in candidates(touched, touched) if not _keeps_its_order(pair) and not pair.commutes]
    depth = len(loop.loops)
    if len(pairs) > _MOST_LOCKSTEP_PAIRS:
        return found
    return next((p for p in pairs if meets(p, depth, lambda a, b: f"{a.loops[depth]} < {b.loops[depth]}")), None)


def broken_promise(loop: Cursor[For]) -> Dependence | None:
    """A dependence that forbids running a parallel, thread-bound or vectorized loop's iterations at once."""
    if loop.stmt.kind == "vectorized":
        return lane_obstacle(loop)
    return carried(loop) if loop.stmt.kind in ("parallel", "thread_binding") else None


def privatised(func: PrimFunc, var: Var) -> tuple[PrimFunc, Dependence | None]:
    """The function with buffers made private to a loop if its kind needs that, and what still breaks its promise."""
    if not broken_promise(loop := find_loop(func, var)):
        return func, None
    func = place_all(func, loop.stmt.stored, lanes=var)
    return func, broken_promise(find_loop(func, var))
