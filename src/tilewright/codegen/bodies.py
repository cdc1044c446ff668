"""The statements that every target emits alike: stores, bindings, conditions, and serial and unrolled loops.

Within a vectorized loop, a condition that differs between lanes becomes a mask, and a loop runs while any lane does.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tilewright.codegen.builder import Value, constant
from tilewright.codegen.expressions import ExpressionEmitter
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.exits import exit_test, is_while
from tilewright.ir.expr import Binary, Checked, Const, Expr, Load, static
from tilewright.ir.intervals import interval, loop_range
from tilewright.ir.stmt import Body, For, If, Let, Stmt, Store, subexpressions, variables, walk
from tilewright.ir.work import cost_of

_MOST_COPIES = 16
# A cheaper side of a condition runs even when no lane needs it: a mispredicted branch would cost more.
_WORTH_SKIPPING = 40


def _is_worth_skipping(body: Body, lanes: int) -> bool:
    inner = list(walk(body))
    has_loop = any(isinstance(stmt, For) and stmt.kind in ("serial", "parallel") for stmt in inner)
    return has_loop or sum(cost_of(*stmt.exprs) for stmt in inner) * max(lanes // 16, 1) >= _WORTH_SKIPPING


def _is_long_division(expr: Expr) -> bool:
    is_division = isinstance(expr, Binary) and expr.op in ("floordiv", "floormod") and not isinstance(expr.b, Const)
    return is_division and not any(isinstance(each, Load | Checked) for each in subexpressions(expr))


class BodyEmitter(ExpressionEmitter):
    def body(self, body: Body) -> None:
        for stmt in body:
            self.statement(stmt)

    def statement(self, stmt: Stmt) -> None:
        code = self.code
        match stmt:
            case Store():
                self.store(stmt)
            case Let(var, value):
                self.values[var] = self.expr(value)
                if var.dtype == INDEX and self.mask is None:
                    self.ranges[var] = interval(value, self.ranges)
            case If(condition, then, otherwise):
                test = self.expr(condition)
                if test.lanes == 1:
                    code.branch(test, lambda: self.body(then), lambda: self.body(otherwise))
                    return
                self._side(then, test)
                self._side(otherwise, code.op("xor", test, True))
            case For():
                self.loop(stmt)

    def _side(self, body: Body, lanes: Value) -> None:
        with self.masked(lanes):
            if self.mask and _is_worth_skipping(body, self.lanes):
                self.code.branch(self.code.any(self.mask), lambda: self.body(body))
            else:
                self.body(body)

    def loop(self, loop: For) -> None:
        if loop.kind == "unroll" and (count := static(loop.extent)) is not None:
            for position in range(count):
                self.values[loop.var], self.ranges[loop.var] = constant(position, INDEX), (position, position)
                self.unrolled(loop.body)
            return
        start, stop = constant(0, INDEX), self.expr(loop.extent)
        if stop.lanes > 1 and self.mask is None and not exit_test(loop):
            # The steps that every lane takes need no mask.
            shortest = self.arithmetic.reduce("min", stop, INDEX, [list(range(stop.lanes))])
            self._iterate(loop, start, shortest)
            start = self.arithmetic.binary("max", shortest, start, INDEX)
        self._iterate(loop, start, stop)

    def unrolled(self, body: Body) -> None:
        """One copy of an unrolled loop's body, which the next follows with no branch between."""
        self.body(body)

    def end_step(self, loop: For) -> None:
        """After the body of a serial loop."""

    def poll(self) -> None:
        """At each step of a loop that may never end: leave if the call has been stopped."""

    def _longest(self, extents: Value) -> Value:
        if self.mask:
            lanes, extents = self._alike(self.mask, extents)
            extents = self.code.select(lanes, extents, 0)
        return self.arithmetic.reduce("max", extents, INDEX, [list(range(extents.lanes))])

    @contextmanager
    def _dividing_ahead(self, loop: For) -> Iterator[None]:
        """LLVM moves no division by a variable out of a loop, since it might trap. Ours never do."""
        inner, outside = list(walk((loop,))), self.hoisted
        defined, self.hoisted = {stmt.var for stmt in inner if isinstance(stmt, For | Let)}, dict(outside)
        found = filter(_is_long_division, subexpressions(*(expr for stmt in inner for expr in stmt.exprs)))
        for each in dict.fromkeys(found):
            if defined.isdisjoint(variables(each)) and not self._varies(each):
                self.hoisted[each] = self.expr(each)
        yield
        self.hoisted = outside

    def _iterate(self, loop: For, start: Value, stop: Value) -> None:
        code, copies, body = self.code, loop.annotations.get("unroll_count"), loop.body
        longest = stop if stop.lanes == 1 else self._longest(stop)
        with (
            self._dividing_ahead(loop),
            code.loop(start, longest, min(copies, _MOST_COPIES) if isinstance(copies, int) else 1) as index,
            ExitStack() as masks,
        ):
            self.values[loop.var], self.ranges[loop.var] = index, loop_range(loop.extent, self.ranges)
            if stop.lanes > 1:
                masks.enter_context(self.masked(self.arithmetic.binary("lt", index, stop, INDEX)))
            if is_while(loop):
                self.poll()
            if (test := exit_test(loop)) and (test.loaded or is_while(loop)):
                self.body(tuple(stmt for stmt in body if stmt is not test))
                going, body = self.expr(test.condition), test.then
                code.stay_if(code.any(self.arithmetic.binary("and", going, self.mask, BOOL) if self.mask else going))
                if going.lanes > 1:
                    masks.enter_context(self.masked(going))
            self.body(body)
            self.end_step(loop)
