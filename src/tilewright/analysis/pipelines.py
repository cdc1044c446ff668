"""Which statements of a loop can run some iterations ahead of the rest."""

from __future__ import annotations

from collections.abc import Collection

from tilewright.analysis.threads import is_shared
from tilewright.ir.expr import Buffer
from tilewright.ir.stmt import Alloc, For, Store, walk

STAGES = "stages"
MOST_STAGES = 8


def producers_of(loop: For, changing: Collection[Buffer]) -> tuple[int, list[Buffer]] | str:
    """How many leading statements only fill the loop's own shared buffers, and those buffers; or else why none do.

    They must read nothing in `changing`, and each buffer must have one store, since the copies land in any order.
    """
    stages = loop.annotations.get(STAGES)
    if not isinstance(stages, int) or not 2 <= stages <= MOST_STAGES:
        return f"the number of stages must be from 2 to {MOST_STAGES}, got {stages!r}"
    if loop.kind != "serial":
        return f"it is {loop.kind}"
    stores = [stmt.buffer for stmt in walk(loop.body) if isinstance(stmt, Store)]
    own = {stmt.buffer for stmt in loop.body if isinstance(stmt, Alloc) and is_shared(stmt.buffer)}
    count, filled = 0, list[Buffer]()
    for position, stmt in enumerate(loop.body):
        if isinstance(stmt, Alloc):
            continue
        written = stmt.stored - stmt.keys
        if not written or any(each not in own or stores.count(each) > 1 for each in written):
            break
        if not (stmt.loaded - stmt.keys).isdisjoint(changing):
            break
        count, filled = position + 1, [*filled, *sorted(written, key=lambda each: each.name)]
    if not filled:
        return "its body must start by filling a shared buffer of its own from memory that the launch does not write"
    return count, filled
