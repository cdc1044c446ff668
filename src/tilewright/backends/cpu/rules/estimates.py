"""About how many cycles a nest takes, with each choice of the loops that run in vector lanes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Literal

from tilewright.analysis.accesses import Access, accesses, context_at
from tilewright.analysis.interior import interior
from tilewright.analysis.safety import LOCKSTEP
from tilewright.analysis.strides import strides_of
from tilewright.analysis.threads import influenced, reads_any
from tilewright.autoschedule.planner import WHILE_TRIPS, block_names, in_memory_order, pattern
from tilewright.backends.cpu.rules.planner import CpuPlanner
from tilewright.ir import dtypes
from tilewright.ir.cursor import Cursor, Path, search
from tilewright.ir.exits import is_while
from tilewright.ir.expr import Binary, Buffer, Const, Expr, Var, static
from tilewright.ir.interpreter import evaluate
from tilewright.ir.linear import linear
from tilewright.ir.stmt import Block, For, If, Stmt, loads, subexpressions, variables, walk
from tilewright.ir.work import cost_of

Reach = Literal["fixed", "contiguous", "interleaved", "strided", "gathered"]
FEWEST_LANES = 4
_DATA_TRIPS = 16
_OPERATION, _LOAD, _LATENCY, _MISPREDICTION, _HORIZONTAL = 0.5, 0.5, 4.0, 3.0, 16.0
_LONGEST_INTERLEAVING = 4
_MOST_STAGED = 512


def inner_loops(root: Cursor[Stmt]) -> Iterator[Cursor[For]]:
    """The outermost loops below a statement that are outside its blocks."""
    for child in root.children():
        if isinstance(child.stmt, For):
            yield child  # type: ignore[misc]
        elif not isinstance(child.stmt, Block):
            yield from inner_loops(child)


class Lanes:
    """How a loop's accesses lie across its iterations."""

    def __init__(self, loop: Cursor[For], found: list[Access]) -> None:
        self.loop, self.found = loop, found
        # An inner loop counts alike in every lane, even where its extent differs.
        counters = {key for key in loop.stmt.keys if isinstance(key, Var) and key is not loop.stmt.var}
        self.varying = influenced(loop.stmt.body, [loop.stmt.var], buffers=True) - counters
        rewritten = (a for a in found if a.is_write and not a.update and self.reach(a) == "fixed")
        #: What each lane has a copy of.
        self.private = {a.buffer for a in rewritten if a.buffer not in loop.func.buffers}
        self.private |= {key for key in loop.stmt.keys if isinstance(key, Buffer)}

    def moves(self, expr: Expr) -> bool:
        return not self.varying.isdisjoint(variables(expr)) or any(
            not load.indices and load.buffer in self.varying for load in loads(expr)
        )

    def reach(self, access: Access) -> Reach:
        var, indices = self.loop.stmt.var, [interior(index, self.moves, []) for index in access.indices]
        moving = [linear(index).split(self.moves)[0].terms for index in indices]
        atoms = [atom for terms in moving for atom in terms]
        if not atoms:
            return "fixed"
        if any(atom is not var for atom in atoms):
            is_known = not loads(*atoms) and variables(*atoms) & self.varying == {var}
            return "interleaved" if is_known and pattern(indices, var) == "contiguous" else "gathered"
        strides = [static(stride) for terms, stride in zip(moving, strides_of(access.buffer)[1:], strict=True) if terms]
        if None in strides:
            return "strided"
        step = abs(sum(terms[var] * (stride or 0) for terms, stride in zip(filter(None, moving), strides, strict=True)))
        return "contiguous" if step == 1 else "interleaved" if step <= _LONGEST_INTERLEAVING else "strided"

    def is_transposed(self, access: Access) -> bool:
        """Whether the loop holds one plain block, whose squares can be turned in registers."""
        body = self.loop.stmt.body
        if len(body) != 1 or not isinstance(body[0], Block) or body[0].axes_of("reduce"):
            return False
        own = itertools.takewhile(lambda each: len(each.stmt.body) == 1, reversed(self.loop.loops))
        indices = in_memory_order(access.buffer, access.indices)
        return any(each.stmt.kind == "serial" and pattern(indices, each.stmt.var) == "contiguous" for each in own)

    def loops_within(self, access: Access, *, indexing: bool) -> list[Var]:
        """The loops between this one and the access that its indices use, or those that they do not."""
        used, inner = variables(*access.indices), access.context.loops[len(self.loop.loops) + 1 :]
        return [var for var, _ in inner if (var in used) == indexing]


class Estimates:
    """For the loops of one nest."""

    def __init__(self, planner: CpuPlanner, top: Cursor[For]) -> None:
        self.planner, self.found = planner, accesses(top)
        #: A block of the nest, which says what sizes to plan for.
        self._name = next(iter(block_names(top.stmt)), "")
        self._at: dict[Path, list[Access]] = defaultdict(list)
        for access in self.found:
            self._at[access.path].append(access)
        self.trips: dict[Var, int] = {}
        self._whiles = {each.key for each in walk((top.stmt,)) if is_while(each)}
        self._vector: dict[Var, float] = {}
        for loop in (*top.loops, top, *(each for each in search(top) if isinstance(each.stmt, For))):
            assert isinstance(loop.stmt, For)
            self.trips[loop.stmt.var] = self._trips(loop, loop.stmt)

    def _trips(self, loop: Cursor[Stmt], stmt: For) -> int:
        if is_while(stmt):
            return WHILE_TRIPS
        if (count := static(stmt.extent)) is not None:
            return max(count, 0)
        context = context_at(loop)
        extent = context.expand(stmt.extent)
        used = variables(extent)
        if any(var not in self.trips and context.depths.get(var) for var in used):
            return _DATA_TRIPS
        sizes = {var: self.planner.size(var, self._name) for var in used - self.trips.keys()}
        middle, first = (
            int(evaluate(extent, {**sizes, **{var: int(self.trips[var] * at) for var in used - sizes.keys()}}))
            for at in (0.5, 0)
        )
        # Two sizes that are guessed alike say nothing of their difference.
        return middle if middle > 1 else max(first, 256 * (len(sizes) > 1), 1)

    def lanes(self, loop: Cursor[For]) -> Lanes:
        return Lanes(loop, [access for access in self.found if access.is_under(loop)])

    def width(self, loop: Cursor[For]) -> int:
        return self.planner.lanes(each for each in loop.stmt.buffers if each.shape or dtypes.is_float(each.dtype))

    def work(self, root: Cursor[Stmt]) -> float:
        """In scalar operations."""
        stmt, inner = root.stmt, sum(map(self.work, root.children()))
        if isinstance(stmt, For):
            return inner * self.trips[stmt.var]
        return inner + (0 if stmt.children else 2 + cost_of(*stmt.exprs))

    def staged(self, lanes: Lanes) -> list[Access]:
        """The scattered reads that inner loops repeat, of which each lane had better keep a copy."""

        def is_repeated(access: Access) -> bool:
            repeats, count = (
                math.prod(self.trips[var] for var in lanes.loops_within(access, indexing=kind))
                for kind in (False, True)
            )
            return lanes.reach(access) == "strided" and repeats >= 4 and 1 < count <= _MOST_STAGED

        groups: dict[tuple[str | None, Buffer], list[Access]] = defaultdict(list)
        for access in lanes.found:
            if access.block_name and access.buffer not in lanes.loop.stmt.stored:
                groups[access.block_name, access.buffer].append(access)
        return [access for group in groups.values() if all(map(is_repeated, group)) for access in group]

    def accumulators(self, lanes: Lanes) -> list[tuple[Var, str, Buffer]]:
        """Each lane's own elements that an inner loop keeps updating, with that loop and the block that does."""
        found = {}
        for access in lanes.found:
            if access.is_write and access.block_name and (around := self._unmoved_by(access, lanes)):
                found[around[0], access.buffer, access.indices] = (around[0], access.block_name, access.buffer)
        return list(found.values())

    def _unmoved_by(self, access: Access, lanes: Lanes) -> list[Var]:
        """The innermost loops around an element of a lane's own, through which it is both read and written."""
        if access.buffer in lanes.private or lanes.reach(access) in ("fixed", "gathered"):
            return []
        inner = [var for var, _ in access.context.loops[len(lanes.loop.loops) + 1 :]]
        used = variables(*access.indices)
        around = list(itertools.takewhile(lambda var: var not in used, reversed(inner)))[::-1]
        twins = (each for each in lanes.found if each.buffer is access.buffer and each.indices == access.indices)
        is_both = any(each.is_write != access.is_write and each.context.loops == access.context.loops for each in twins)
        is_repeated = math.prod(self.trips[var] for var in around) >= 4
        return around if is_both and is_repeated and self._whiles.isdisjoint(around[:1]) else []

    def best(self, root: Cursor[Stmt], banned: Collection[Var]) -> tuple[float, list[Cursor[For]]]:
        """The least time, and the loops that are vectorized for it."""
        stmt, parts = root.stmt, [self.best(child, banned) for child in root.children()]
        inner, chosen = sum(cost for cost, _ in parts), [loop for _, loops in parts for loop in loops]
        if not isinstance(stmt, For):
            return inner + self._scalar(root), chosen
        loop: Cursor[For] = root  # type: ignore[assignment]
        trips = self.trips[stmt.var]
        is_chain = trips > 8 and any(not b.shape and dtypes.is_float(b.dtype) for b in stmt.stored - stmt.keys)
        scalar = trips * max(inner + 0.3 * (trips > 8), _LATENCY * is_chain)
        is_open = (
            stmt.kind == "serial" and set(stmt.annotations) <= {LOCKSTEP} and stmt.var not in banned and not root.scope
        )
        if is_open and trips >= FEWEST_LANES and (vector := self.vector(loop)) < 0.9 * scalar:
            return vector, [loop]
        return scalar, chosen

    def _scalar(self, root: Cursor[Stmt]) -> float:
        stmt = root.stmt
        if isinstance(stmt, Block):
            return 0.0
        memory = sum(_LOAD * (1 + access.is_write) for access in self._at[root.path] if access.indices)
        is_uncertain = isinstance(stmt, If) and bool(loads(stmt.condition))
        return _OPERATION * cost_of(*stmt.exprs) + memory + _MISPREDICTION * is_uncertain

    def vector(self, loop: Cursor[For]) -> float:
        if (var := loop.stmt.var) not in self._vector:
            lanes, width, target = self.lanes(loop), self.width(loop), self.planner.target
            staged, trips = self.staged(lanes), self.trips[var]
            step = sum(self._in_lanes(child, lanes, width, staged) for child in loop.children())
            sizes = (self.planner.size(strides_of(b)[0], self._name) * dtypes.BYTES[b.dtype] for b in lanes.private)
            held = 2 * width * sum(sizes)
            step *= 1 + (held > target.l1_bytes) + 1000 * (held > target.l2_bytes)
            sums = {a.element for a in lanes.found if a.update and a.buffer not in lanes.private}
            sums = {each for each in sums if not any(map(lanes.moves, each.indices))}
            # A length that is not known leaves a masked tail.
            count = math.ceil(trips / width) + 0.5 * (static(loop.stmt.extent) is None)
            self._vector[var] = count * max(step, 1) + _HORIZONTAL * len(sums)
        return self._vector[var]

    def _in_lanes(self, root: Cursor[Stmt], lanes: Lanes, width: int, staged: list[Access]) -> float:
        stmt = root.stmt
        inner = sum(self._in_lanes(child, lanes, width, staged) for child in root.children())
        if isinstance(stmt, For):
            if stmt.kind in ("parallel", "vectorized"):
                return math.inf
            # The lanes wait for the slowest of them.
            is_ragged = reads_any(stmt, lanes.varying) or is_while(stmt)
            is_data = is_while(stmt) or not variables(stmt.extent) <= self.trips.keys() | root.func.constants
            return self.trips[stmt.var] * (inner + 0.3) * (1 + is_ragged * (1.0 if is_data else 0.3))
        if isinstance(stmt, Block):
            return inner
        own = {(access.element, access.is_write): access for access in self._at[root.path]}
        memory = sum(self._access(access, lanes, width, access in staged) for access in own.values())
        return inner + memory + _OPERATION * cost_of(*stmt.exprs) + width * _divisions(stmt, lanes)

    def _access(self, access: Access, lanes: Lanes, width: int, is_staged: bool) -> float:
        reach, is_write = lanes.reach(access), access.is_write
        if reach == "fixed":
            is_shared = is_write and access.buffer not in lanes.private
            return (
                _HORIZONTAL if is_shared and lanes.loops_within(access, indexing=True) else _LOAD * bool(access.indices)
            )
        if is_write and access.update and reach == "gathered":
            return 8.0 * width
        if reach == "strided" and lanes.is_transposed(access):
            reach = "interleaved"
        cost = {"contiguous": 1, "interleaved": 2.5, "strided": 1.5 * width, "gathered": 2.0 * width}[reach]
        cost *= 1 + is_write * (0.5 if cost < width else 0.75)
        repeats = math.prod(self.trips[var] for var in lanes.loops_within(access, indexing=False)) or 1
        is_hoisted = access.buffer not in lanes.loop.stmt.stored and not lanes.loops_within(access, indexing=True)
        is_hoisted = (is_hoisted and reach != "gathered") or bool(self._unmoved_by(access, lanes))
        return cost / repeats + _LOAD if is_staged or is_hoisted else cost


def _divisions(stmt: Stmt, lanes: Lanes) -> float:
    """No vector instruction divides integers by a value that is not a constant."""
    nodes = [node for node in subexpressions(*stmt.exprs) if isinstance(node, Binary) and not isinstance(node.b, Const)]
    return sum(node.op in ("floordiv", "floormod") and lanes.moves(node) for node in nodes) / 2
