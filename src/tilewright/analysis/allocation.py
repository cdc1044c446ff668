"""Where a local buffer is allocated: in the deepest loop whose iterations pass no values through it."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.analysis.accesses import accesses
from tilewright.analysis.dependence import distinct, is_written_first
from tilewright.ir.cursor import Cursor, blocks, find, find_loop, search
from tilewright.ir.exits import is_while
from tilewright.ir.expr import Buffer, Var
from tilewright.ir.reduction import may_be_empty, reduction_loops, with_empty_inits
from tilewright.ir.stmt import Alloc, Block, For, PrimFunc, Stmt


def _enclosing(func: PrimFunc, buffer: Buffer) -> list[Cursor[Stmt]]:
    """The statements with one body that holds every use of the buffer, outermost first."""
    chain: list[Cursor[Stmt]] = []
    users = [Cursor(func, stmt, None, 0, i) for i, stmt in enumerate(func.body) if buffer in stmt.buffers]
    while len(users) == 1:
        inner = [cursor for cursor in users[0].children() if buffer in cursor.stmt.buffers]
        itself = users[0].stmt.with_bodies(*(() for _ in users[0].stmt.bodies))
        if len({cursor.branch for cursor in inner}) != 1 or buffer in itself.buffers:
            break
        chain.append(inner[0])
        users = inner
    return chain


def place(func: PrimFunc, buffer: Buffer, *, sink: bool = True, lanes: Var | None = None) -> PrimFunc:
    """Move a buffer's allocation to where it covers all its uses, and with `sink` as deep as is provably safe.

    In a vectorized loop it costs a copy for each lane, so it enters none but the loop `lanes`.
    """
    alloc = find(func, buffer)
    if alloc is None or not any(buffer in stmt.buffers for stmt in func.body):
        return func
    # Each entry is the first user in a body that holds all the users.
    chain = _enclosing(func, buffer)
    homes = [next(search(func, lambda stmt: buffer in stmt.buffers)), *chain]
    current = max(
        level
        for level, home in enumerate(homes)
        if home.path[:-1] == alloc.path[:level] and level < len(alloc.path) and home.branch == alloc.path[level][0]
    )
    level = _deepest(func, buffer, homes, current, lanes) if sink else current
    home = homes[level]
    if level == len(alloc.path) - 1 == current and alloc.index < home.index:
        return func
    marker = Alloc(Buffer("", (), buffer.dtype))
    func = home.replace(marker, home.stmt)
    for key, replacement in ((buffer, ()), (marker.buffer, (alloc.stmt,))):
        cursor = find(func, key)
        assert cursor is not None
        func = cursor.replace(*replacement)
    return func


def _deepest(func: PrimFunc, buffer: Buffer, homes: list[Cursor[Stmt]], current: int, lanes: Var | None) -> int:
    # An init runs even if its reduction is empty, so what it uses must outlast that loop.
    starters = (each for each in blocks(func, lambda stmt: buffer in stmt.buffers) if may_be_empty(each.stmt))
    starters = (each for each in starters if any(buffer in stmt.buffers for stmt in each.stmt.init))
    reducing, levels = {loop.stmt for each in starters for loop in reduction_loops(each)}, []
    for level in range(current + 1, len(homes)):
        parent = homes[level - 1].stmt
        is_vector = isinstance(parent, For) and parent.kind == "vectorized" and parent.var is not lanes
        if isinstance(parent, Block) or is_vector or parent in reducing:
            break
        if (
            isinstance(parent, For)
            and buffer.scope.startswith("shared")
            and (parent.thread or "").startswith("threadIdx")
        ):
            break
        levels += [level] * (isinstance(parent, For) and not is_while(parent))
    found = accesses(with_empty_inits(func, buffer), {buffer}) if levels else []
    writes = [access for access in found if access.is_write]
    reads = distinct(a for a in found if not a.is_write) + [a for a in found if a.update and not a.is_write]
    for level in reversed(levels):
        if all(is_written_first(read, writes, len(homes[level].loops)) for read in reads):
            return level
    return current


def with_private_buffers(loop: Cursor[For]) -> Cursor[For]:
    """The loop as it would be with each buffer that it writes allocated as deep as it can be."""
    return find_loop(place_all(loop.func, loop.stmt.stored - loop.stmt.keys), loop.stmt.var)


def place_all(func: PrimFunc, buffers: Iterable[Buffer], *, sink: bool = True, lanes: Var | None = None) -> PrimFunc:
    for buffer in sorted(set(buffers).difference(func.buffers), key=lambda buffer: buffer.name):
        func = place(func, buffer, sink=sink, lanes=lanes)
    return func
