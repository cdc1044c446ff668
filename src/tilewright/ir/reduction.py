"""What a reduction is, and when a block's init runs.

An init runs just before the body, in those instances of the block whose reduce axes are all 0. If a reduce axis is
empty there is no such instance: the init then runs for every spatial point, in place of the outermost reduction loop.
So a sum over nothing is 0.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilewright.ir import dtypes
from tilewright.ir.cursor import Cursor, blocks, find_block, find_loop
from tilewright.ir.expr import (
    ZERO,
    Binary,
    Buffer,
    Const,
    Expr,
    Load,
    Var,
    all_of,
    conjuncts,
    const,
    equal,
    select,
    static,
)
from tilewright.ir.rewrite import clone, nest, substitute, substitute_body
from tilewright.ir.stmt import Block, Body, For, If, Let, PrimFunc, Store, loads, subexpressions, variables

REDUCERS = ("add", "mul", "min", "max", "and", "or", "xor")
MAX_INLINED_NODES = 600


@dataclass(frozen=True)
class Update:
    """A store of the form `target = target <op> term`, where the term does not read the target's buffer."""

    op: str
    target: Load
    term: Expr


def term_of(value: Expr, target: Load, op: str) -> Expr | None:
    """`t` such that `value` is `target <op> t`, regrouping a chain such as `(target + a) - b`."""
    if not isinstance(value, Binary) or ("add" if value.op == "sub" else value.op) != op:
        return None
    if value.a == target:
        return -value.b if value.op == "sub" else value.b
    if (rest := term_of(value.a, target, op)) is not None:
        return Binary(value.op, rest, value.b, value.dtype)
    return value.a if value.b == target and value.op == op else None


def as_update(store: Store) -> Update | None:
    value = store.value
    if not isinstance(value, Binary) or (op := "add" if value.op == "sub" else value.op) not in REDUCERS:
        return None
    term = term_of(value, store.target, op)
    if term is None or any(load.buffer is store.buffer for load in loads(term, *store.indices)):
        return None
    if value.dtype == dtypes.BOOL and op in ("and", "or") and not _reads_plainly(term):
        return None
    return Update(op, store.target, term)


def _reads_plainly(term: Expr) -> bool:
    """Whether skipping the term, as a short circuit does, cannot be what keeps a gather in bounds."""
    return not any(loads(*load.indices) for load in loads(term))


def identity(op: str, dtype: str) -> Const:
    if op in ("min", "max"):
        low, high = dtypes.LIMITS.get(dtype, (-math.inf, math.inf))
        return const(high if op == "min" else low, dtype)
    if op == "and":
        return const(-1 if dtype in dtypes.SIGNED else dtypes.LIMITS[dtype][1], dtype)
    return const(1 if op == "mul" else 0, dtype)


def single_store(body: Body) -> Store | None:
    """The body as one store, if it is bindings followed by a store, or by a choice between stores to one element."""
    values: dict[Var, Expr] = {}
    for stmt in body[:-1]:
        if not isinstance(stmt, Let):
            return None
        values[stmt.var] = substitute(stmt.value, values)
        if sum(1 for _ in subexpressions(values[stmt.var])) > MAX_INLINED_NODES:
            return None
    match substitute_body(body[-1:], values):
        case (Store() as store,):
            return store
        case (If(condition, then, otherwise),):
            a, b = single_store(then), single_store(otherwise)
            if a and b and a.target == b.target:
                return replace(a, value=select(condition, a.value, b.value))
    return None


def reduction_loops(block: Cursor[Block]) -> list[Cursor[For]]:
    """The enclosing loops that feed a reduce axis, outermost first."""
    feeding = variables(*(axis.value for axis in block.stmt.axes_of("reduce")))
    return [loop for loop in block.scope_loops if loop.stmt.var in feeding]


def is_first_step(block: Block) -> Expr:
    return all_of(equal(axis.var, ZERO) for axis in block.axes_of("reduce"))


def init_nest(block: Cursor[Block], loop: Cursor[For], name: str) -> Body | None:
    """A block that does the init's work for one run of `loop`, to stand just before it.

    None if the loops from there down do not separate into spatial ones and reduction ones.
    """
    stmt = block.stmt
    between = [cursor.stmt for cursor in block.ancestors[len(loop.path) - 1 :]]
    reducing = {cursor.stmt.var for cursor in reduction_loops(block)}
    kept = [each for each in between if isinstance(each, For) and each.var not in reducing]
    axes = tuple(axis for axis in stmt.axes if axis.kind != "reduce")
    predicate = all_of(term for term in conjuncts(stmt.predicate) if variables(term).isdisjoint(reducing))
    init = substitute_body(stmt.init, {axis.var: ZERO for axis in stmt.axes_of("reduce")})
    plain = [replace(each, annotations={}) for each in kept]
    result = nest(plain, (Block(name, axes, init, predicate=predicate, span=stmt.init[0].span),))
    bound_inside = {child.var for each in between for child in each.children if isinstance(child, Let)}
    allocated_inside = {child.key for each in between for child in each.children}
    if any(not isinstance(each, For) for each in between) or not result[0].buffers.isdisjoint(allocated_inside):
        return None
    return clone(result) if result[0].mentioned.isdisjoint(reducing | bound_inside) else None


def may_be_empty(block: Block) -> list[Expr]:
    """The extents of the reduce axes that are not known to be positive."""
    return [axis.extent for axis in block.axes_of("reduce") if (static(axis.extent) or 0) <= 0]


def spell_out_init(func: PrimFunc, name: str) -> PrimFunc:
    """Replace a block's init by plain conditions that mean the same."""
    block = find_block(func, name)
    stmt, outermost = block.stmt, reduction_loops(block)[:1]
    func = block.replace(replace(stmt, init=(), body=(If(is_first_step(stmt), stmt.init, span=stmt.span), *stmt.body)))
    extents = may_be_empty(stmt)
    if extents and outermost and (inits := init_nest(block, outermost[0], f"{name}.empty")):
        loop = find_loop(func, outermost[0].stmt.var)
        known = [extent for extent in extents if variables(extent).isdisjoint(loop.stmt.keys)]
        func = loop.replace(If(~all_of(extent > 0 for extent in known), inits), loop.stmt)
    return func


def spell_out_inits(func: PrimFunc) -> PrimFunc:
    for name in reversed([block.stmt.name for block in blocks(func) if block.stmt.init]):
        func = spell_out_init(func, name)
    return func


def with_empty_inits(func: PrimFunc, buffer: Buffer) -> PrimFunc:
    """The function with what an empty reduction writes to the buffer spelled out, for an analysis to see."""
    writers = blocks(func, lambda stmt: buffer in stmt.stored)
    for name in reversed([block.stmt.name for block in writers if block.stmt.init and may_be_empty(block.stmt)]):
        func = spell_out_init(func, name)
    return func
