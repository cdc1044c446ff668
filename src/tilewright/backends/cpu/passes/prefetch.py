"""Turns a loop's "prefetch" annotation into hints for the cache lines that a later iteration touches."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from tilewright.analysis.accesses import accesses
from tilewright.analysis.regions import box
from tilewright.ir import dtypes
from tilewright.ir.cursor import find_loop, loops
from tilewright.ir.expr import Buffer, Const, Load, static
from tilewright.ir.linear import simplify
from tilewright.ir.rewrite import substitute
from tilewright.ir.stmt import For, Prefetch, PrimFunc

_MOST_LINES, _LONGEST_BURST = 64, 4


def _line_steps(buffer: Buffer, line_bytes: int) -> list[int]:
    """Along each axis, how many elements share a cache line."""
    room, steps = line_bytes // dtypes.BYTES[buffer.dtype], list[int]()
    for size in reversed(buffer.shape):
        steps.insert(0, max(room, 1))
        room = room // (static(size) or room + 1) if buffer.strides is None else 0
    return steps


def _with_hints(loop: For, hints: list[Prefetch]) -> For:
    """A long run of lines is spread over the steps of an inner loop, since a burst would stall the loads after it."""
    match loop.body:
        case (For(var, Const(count), kind="serial" | "unroll") as inner,) if count > 1 and len(hints) > _LONGEST_BURST:
            rows = {(each.element.buffer, each.element.indices[:-1]) for each in hints}
            places = [each.element.indices[-1] for each in hints]
            steps = {simplify(b - a) for a, b in itertools.pairwise(places)}
            if len(rows) == len(steps) == 1:
                (buffer, row), share, step = rows.pop(), math.ceil(len(hints) / count), steps.pop()
                moved = [Prefetch(Load(buffer, (*row, place + var * share * step))) for place in places[:share]]
                return replace(loop, body=(_with_hints(inner, moved),))
    return replace(loop, body=(*hints, *loop.body))


def insert_prefetches(func: PrimFunc, line_bytes: int) -> PrimFunc:
    for var in [loop.stmt.var for loop in loops(func) if "prefetch" in loop.stmt.annotations]:
        loop, hints = find_loop(func, var), []
        requests = loop.stmt.annotations["prefetch"]
        pairs = (
            [each for each in requests if isinstance(each, tuple) and len(each) == 2]
            if isinstance(requests, tuple)
            else []
        )
        for buffer in sorted(loop.stmt.buffers - loop.stmt.keys, key=lambda buffer: buffer.name):
            for distance in (d for name, d in pairs if name == buffer.name and isinstance(d, int) and buffer.shape):
                ranges = box(accesses(loop, {buffer}), len(loop.loops) + 1, tight=False)
                steps = _line_steps(buffer, line_bytes)
                offsets = [range(0, static(each.extent) or 1, step) for each, step in zip(ranges, steps, strict=True)]
                starts = [substitute(each.start, {var: var + distance}) for each in ranges]
                for point in itertools.islice(
                    itertools.product(*(o[:_MOST_LINES] for o in offsets)),
                    min(math.prod(map(len, offsets)), _MOST_LINES),
                ):
                    hints.append(Prefetch(Load(buffer, tuple(s + o for s, o in zip(starts, point, strict=True)))))
        func = loop.replace(_with_hints(loop.stmt, hints))
    return func
