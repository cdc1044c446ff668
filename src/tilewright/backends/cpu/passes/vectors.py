"""Cuts long vectorized loops into registers' worth of lanes and a tail. A reduction gets a vector of partial sums."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilewright.analysis.byte_sums import ANNOTATION
from tilewright.hardware import CpuTarget
from tilewright.ir import dtypes
from tilewright.ir.expr import ZERO, Binary, Buffer, Checked, Const, Expr, Load, Var, binary, ceildiv, maximum, static
from tilewright.ir.linear import simplify
from tilewright.ir.reduction import as_update, identity
from tilewright.ir.rewrite import clone, map_body, substitute_body
from tilewright.ir.stmt import Alloc, Body, For, If, Let, PrimFunc, Stmt, Store, loads, subexpressions, walk
from tilewright.ir.work import FUNCTION_COST, cost_of
from tilewright.lowering.runner import Findings

MAX_LANES = 256
_MOST_REGISTERS = 8
# A longer body has enough of its own to overlap, and LLVM would take long over several copies.
_LONG_BODY = 150


def natural_lanes(loop: For, cpu: CpuTarget) -> int:
    """How many of the loop's elements fill a register. Half-precision types are computed in float32."""
    counters = {key for key in loop.keys if isinstance(key, Buffer) and key.dtype == dtypes.INDEX and not key.shape}
    sizes = [4 if each.dtype in dtypes.HALVES else dtypes.BYTES[each.dtype] for each in loop.buffers - counters]
    computed = (node.dtype for stmt in walk(loop.body) for node in subexpressions(*stmt.exprs))
    widened = [min(dtypes.BYTES[dtype], 4) for dtype in set(computed) - {dtypes.INDEX}]
    return cpu.lanes(max([*sizes, *widened, 4 * bool(counters)]) if sizes else 4)


def _has_variables(loop: For) -> bool:
    return any(isinstance(key, Buffer) for key in loop.keys)


def _sums_bytes(loop: For) -> bool:
    return any(isinstance(stmt, For) and ANNOTATION in stmt.annotations for stmt in walk(loop.body))


def lanes_per_step(loop: For, cpu: CpuTarget) -> int:
    """Several registers go side by side, and more where each waits for its own last result."""
    if isinstance(given := loop.annotations.get("lanes"), int) and given > 0:
        return min(given, MAX_LANES)
    inner, width = list(walk(loop.body)), natural_lanes(loop, cpu)
    variables = sum(isinstance(stmt, Alloc) for stmt in inner)
    cost = sum(cost_of(*stmt.exprs) for stmt in inner)
    if variables and cost > _LONG_BODY:
        return width
    is_chain = any(isinstance(stmt, For) and stmt.kind == "serial" for stmt in inner) and variables
    has_room = 4 * variables <= cpu.vector_registers * 3 // 4
    is_light_sum = not variables and cost <= FUNCTION_COST and accumulators(loop)
    return min(width * (4 if (is_chain and has_room) or is_light_sum else 2), MAX_LANES)


def is_short(loop: For, cpu: CpuTarget) -> bool:
    """Whether a vectorized loop is one vector as it stands."""
    if (extent := static(loop.extent)) is None or _sums_bytes(loop):
        return False
    if _has_variables(loop) or "lanes" in loop.annotations:
        return extent <= lanes_per_step(loop, cpu) and (extent & (extent - 1) == 0 or not accumulators(loop))
    return extent <= min(_MOST_REGISTERS * natural_lanes(loop, cpu), MAX_LANES)


def _lanes_below(stmt: Stmt) -> int:
    own = (static(stmt.extent) or 1) if isinstance(stmt, For) and stmt.kind == "vectorized" else 1
    return own * max(map(_lanes_below, stmt.children), default=1)


def accumulators(loop: For) -> list[Store]:
    """The updates of elements that all iterations share, in buffers that the loop uses for nothing else."""
    inner = list(walk(loop.body))
    varying = {loop.var, *(stmt.var for stmt in inner if isinstance(stmt, Let | For))}
    found: dict[Store, str] = {}
    for stmt in inner:
        if isinstance(stmt, Store) and stmt.buffer not in loop.keys and (update := as_update(stmt)):
            moves = any(node in varying or isinstance(node, Checked | Load) for node in subexpressions(*stmt.indices))
            found |= {} if moves else {stmt: update.op}
    others = {load.buffer for stmt in inner if stmt not in found for load in loads(*stmt.exprs)}
    others |= {stmt.buffer for stmt in inner if isinstance(stmt, Store) and stmt not in found}
    others |= {load.buffer for stmt in found for load in loads(stmt.value) if load.buffer is not stmt.buffer}
    others |= {a.buffer for a in found for b in found if a.buffer is b.buffer and found[a] != found[b]}
    return [stmt for stmt in found if stmt.buffer not in others]


def _cut(loop: For, cpu: CpuTarget) -> Body:
    shared, step = accumulators(loop), lanes_per_step(loop, cpu)
    lane, before, after, width = Var("lane"), [], [], min(natural_lanes(loop, cpu), step)
    updates: dict[Stmt, Stmt] = {}
    partials: dict[Load, Load] = {}
    for store in shared:
        update = as_update(store)
        assert update is not None
        dtype, neutral = store.buffer.dtype, identity(update.op, store.buffer.dtype)
        if (each := partials.get(store.target)) is None:
            partial = Buffer(f"{store.buffer.name}_lanes", (Const(step),), dtype, "local")
            each = partials[store.target] = partial[lane]
            finish: Stmt = replace(store, value=Binary(update.op, store.target, each, dtype))
            if store not in loop.body and store.indices:
                # If the update never ran, its element may not exist.
                finish = If(binary("ne", each, neutral), (finish,))
            before += [Alloc(partial), For(lane, Const(step), (Store(partial, (lane,), neutral),), "vectorized")]
            after.append(For(lane, Const(step), (finish,), "vectorized"))
        updates[store] = Store(each.buffer, (lane,), Binary(update.op, each, update.term, dtype), span=store.span)
    body = map_body(loop.body, lambda stmt: updates.get(stmt, stmt))

    def vector(start: Expr, lanes: int, *, guarded: bool = False) -> For:
        position = start + lane
        inner = substitute_body(clone(body), {loop.var: position})
        return For(lane, Const(lanes), (If(position < extent, inner),) if guarded else inner, "vectorized")

    extent, outer = simplify(maximum(loop.extent, 0)), Var(loop.var.name)
    whole = simplify(extent // step)
    parts: list[Stmt] = [For(outer, whole, (vector(outer * step, step),), span=loop.span)]
    if _sums_bytes(loop):
        # Bytes are slow to read under a mask, so the tail is narrower vectors.
        widths = [step, *(each for each in (4, 1) if each < step and step % each == 0)]
        for wider, lanes in itertools.pairwise(widths):
            if static(count := simplify(extent % wider // lanes)) != 0:
                parts.append(For(outer, count, (vector(simplify(extent // wider) * wider + outer * lanes, lanes),)))
    elif (rest := static(simplify(extent % step))) is None:
        # A masked store is slow, so a loop that may be short takes whole registers first.
        has_stores = any(buffer.shape for buffer in loop.stored - loop.keys)
        is_brief = not any(isinstance(stmt, For) and stmt.kind == "serial" for stmt in walk(loop.body))
        if step > width and step % width == 0 and has_stores and is_brief:
            parts.append(For(outer, extent % step // width, (vector(whole * step + outer * width, width),)))
            whole, step = simplify(extent // width), width
        tail = vector(whole * step + outer * width, width, guarded=True)
        parts.append(For(outer, ceildiv(extent % step, width), (replace(tail, annotations={"edge": True}),)))
    elif rest:
        parts += _in_registers(vector(whole * step, rest), cpu)
    return (If(extent > ZERO, (*before, *parts, *after)),) if shared else tuple(parts)


def _in_registers(loop: For, cpu: CpuTarget) -> Body:
    """LLVM splits a vector of 2**n lanes into registers cleanly, but takes any other wide one apart lane by lane."""
    extent, width = static(loop.extent) or 0, natural_lanes(loop, cpu)
    if extent <= width or extent & (extent - 1) == 0:
        return (loop,)
    register, whole = Var(loop.var.name), extent // width

    def vector(start: Expr, lanes: int) -> For:
        return replace(loop, extent=Const(lanes), body=substitute_body(clone(loop.body), {loop.var: start + loop.var}))

    rest = (vector(Const(whole * width), extent % width),) if extent % width else ()
    return (For(register, Const(whole), (vector(register * width, width),), "unroll"), *rest)


def fit_vectors(func: PrimFunc, findings: Findings, cpu: CpuTarget) -> PrimFunc:
    def rule(stmt: Stmt) -> Stmt | Body:
        if not isinstance(stmt, For) or stmt.kind != "vectorized":
            return stmt
        short, below = is_short(stmt, cpu), max(map(_lanes_below, stmt.body), default=1)
        if below > 1 and (not short or _lanes_below(stmt) > MAX_LANES):
            reason = f"with the vectorized loops inside it, it needs more than {MAX_LANES} lanes or a constant extent"
            findings.notes.append(f"loop `{stmt.var.name}` is not vectorized: {reason}")
            return replace(stmt, kind="serial")
        return (_in_registers(stmt, cpu) if below == 1 else stmt) if short else _cut(stmt, cpu)

    return replace(func, body=map_body(func.body, rule))
