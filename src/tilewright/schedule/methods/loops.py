"""Reshaping loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.ir.cursor import find_loop
from tilewright.ir.expr import Compound, Expr
from tilewright.ir.stmt import loads, variables
from tilewright.schedule import (
    blocking,
    borders,
    hints,
    loops,
)
from tilewright.schedule.common import require
from tilewright.schedule.state import BlockRef, State, primitive, sequence, text, whole_number
from tilewright.schedule.trace import BlockHandle, LoopHandle
from tilewright.script.source import parse_expression


def _factors(factors: Any) -> list[int | None]:
    given = [None if f is None else whole_number(f, "a factor") for f in sequence(factors, "factors")]
    return [None if factor == -1 else factor for factor in given]


class Loops(State):
    def _on_sizes(self, formula: Any, what: str) -> Expr:
        return parse_expression(text(formula, what), {var.name: var for var in self.func.constants})

    @primitive
    def split(
        self,
        loop: LoopHandle,
        factors: Sequence[int | str | Expr | None],
        preserve_unit_iters: bool = True,
        disable_predication: bool = False,
    ) -> list[LoopHandle]:
        """Make nested loops of one, outermost first. One factor may be None, and an uneven split is guarded.

        With `[None, "expression"]`, the inner extent is worked out at each call from sizes and scalar parameters.
        """
        if any(isinstance(factor, str | Compound) for factor in sequence(factors, "factors")):
            require(len(factors) == 2 and factors[0] is None, 'a factor that is an expression stands as [None, "..."]')
            given: Any = factors[1]
            factor = given if isinstance(given, Compound) else self._on_sizes(given, "the factor")
            require(variables(factor) <= self.func.constants and not loads(factor), "the factor must be of sizes alone")
            self._call.spelled["factors"] = [None, str(given)]
            return self._new_loops(*blocking.split_by(self._loop(loop), factor))
        return self._new_loops(*loops.split(self._loop(loop), _factors(factors), predicated=not disable_predication))

    @primitive
    def reorder(self, *ordered_loops: LoopHandle) -> None:
        """Put nested loops in this order. It is refused if a dependence might run backwards."""
        if cursors := [self._loop(loop) for loop in ordered_loops]:
            with hints.suggesting(lambda: hints.for_nest(cursors, loops.reorder)):
                self._edit(loops.reorder(cursors))

    @primitive
    def fuse(self, *fused_loops: LoopHandle, preserve_unit_iters: bool = True) -> LoopHandle:
        """Make one loop of perfectly nested ones."""
        require(fused_loops, "give at least one loop")
        cursors = [self._loop(loop) for loop in fused_loops]
        with hints.suggesting(lambda: hints.for_nest(cursors, lambda nested: loops.fuse(nested)[0])):
            func, var = loops.fuse(cursors)
        return self._new_loops(func, [var])[0]

    @primitive
    def loop_partition(
        self, loop: LoopHandle, factors: Sequence[int | None], preserve_unit_iters: bool = True
    ) -> list[LoopHandle]:
        """Cut a loop into consecutive loops of these lengths. One may be None, for the rest, which else comes last."""
        return self._new_loops(*loops.partition(self._loop(loop), _factors(factors), self._name))

    @primitive
    def peel_pivot(self, loop: LoopHandle) -> list[LoopHandle]:
        """Cut a loop in three around the one iteration that touches what all the others use, as in an elimination."""
        return self._new_loops(*borders.peel_pivot(self._loop(loop), self._name))

    @primitive
    def peel_tiles(self, loop: LoopHandle, tiles: LoopHandle, size: int) -> list[LoopHandle]:
        """Cut a loop in two where the current tile of an outer loop starts, as in a blocked triangular solve."""
        cursors = self._loop(loop), self._loop(tiles)
        return self._new_loops(*borders.peel_tiles(*cursors, whole_number(size, "size"), self._name))

    @primitive
    def merge(self, *merged_loops: LoopHandle) -> LoopHandle:
        """Make one loop of sibling loops of equal extent."""
        cursors = sorted(map(self._loop, merged_loops), key=lambda loop: loop.path)
        require(len({loop.path for loop in cursors}) == len(cursors) > 1, "give at least two different loops")
        func, var = self.func, cursors[0].stmt.var
        for loop in cursors[1:]:
            require(any(loop.stmt.var in stmt.keys for stmt in func.body), "the loops must be at one depth")
            func, var = loops.merge(find_loop(func, var), find_loop(func, loop.stmt.var))
        return self._new_loops(func, [var])[0]

    @primitive
    def fission(self, loop: LoopHandle, index: int) -> list[LoopHandle]:
        """Cut a loop in two before statement number `index` of its body, not counting allocations."""
        return self._new_loops(*loops.fission(self._loop(loop), whole_number(index, "index")))

    @primitive
    def add_unit_loop(self, block_or_loop: BlockRef | LoopHandle) -> LoopHandle:
        """Put a loop of extent 1 around a block or a loop, and give it."""
        func, var = loops.add_unit_loop(self._target(block_or_loop))
        return self._new_loops(func, [var])[0]

    @primitive
    def reorder_block_iter_var(self, block: BlockRef, new_order: Sequence[int]) -> None:
        """Put a block's axes in another order. Its loops stay as they are."""
        cursor, order = (
            self._block(block),
            [whole_number(each, "a position") for each in sequence(new_order, "new_order")],
        )
        require(
            sorted(order) == list(range(len(cursor.stmt.axes))),
            f"new_order must order its {len(cursor.stmt.axes)} axes, got {order}",
        )
        self._edit(cursor.replace(replace(cursor.stmt, axes=tuple(cursor.stmt.axes[n] for n in order))))

    @primitive
    def specialize(self, condition: str) -> list[BlockHandle]:
        """Give the sizes that meet a condition, such as "m <= 4", their own copy of the body. Returns its blocks."""
        return self._new_blocks(*loops.specialize(self.func, self._on_sizes(condition, "condition"), self._name))

    @primitive
    def set_tunable(self, name: str, value: int) -> None:
        """Read the function again, with another value for one of its `T.tunable` sizes. It comes before other steps."""
        tunables = self.func.tunables
        require(tunables and text(name, "name") in tunables.choices, f"the function has no tunable size {name!r}")
        require(all(step.name == "set_tunable" for step in self.trace.insts), "it must come before any other step")
        assert tunables
        require(value in tunables.choices[name], f"`{name}` must be one of {tunables.choices[name]}, got {value!r}")
        func = tunables.instantiate({**tunables.values, name: whole_number(value, "value")})
        self._edit(func)
        self._call.names.update(key if isinstance(key, str) else key.name for stmt in func.body for key in stmt.keys)
