"""The kernel for any chain of elementwise operations, broadcasts, look-ups and reductions.

For each point of the outer axes, the reductions run one after another, and then the loops over the inner axes store
the results. They are plain loops: the rules give them threads and lanes.

A value may be computed in several loops, and must be the same in each, or `s - max(s)` would not be 0. So a product
joins an FMA only if a sum is all that reads it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

from tilewright.graph.calls import Call
from tilewright.graph.terms import (
    Apply,
    Axis,
    Read,
    Reduction,
    Term,
    applied,
    read_of,
    reads,
    reductions_in,
    renamed,
    runs,
    varying_axes,
)
from tilewright.ir import dtypes
from tilewright.ir.expr import ONE, TRUE, Buffer, Const, Expr, Var, binary, cast, static
from tilewright.ir.reduction import identity
from tilewright.ir.rewrite import nest as loop_nest
from tilewright.ir.rewrite import substitute_body
from tilewright.ir.sizes import Shape, Size, product
from tilewright.ir.stmt import Alloc, Body, For, Let, PrimFunc, Stmt, Store
from tilewright.kernels.integer_gemm import quantise_row
from tilewright.runtime.program import Tensor
from tilewright.script.blocks import infer_blocks

_LONG, _SHORT, _FEW_ROWS = 4096, 128, 16
# A float32 sum with more terms than this in one lane is kept in float64.
_MOST_TERMS = 256
_ROW_LANES = 32


class _Operand(NamedTuple):
    """A buffer over these axes, then one more for each look-up. `unit` is the position of the one with stride 1."""

    dtype: str
    axes: tuple[int, ...]
    unit: int | None
    lookups: tuple[int, ...]


class _Position(NamedTuple):
    """An offset, then a stride for each axis. Those that are None are parameters."""

    axes: tuple[int, ...]
    factors: tuple[int | None, ...]


class _Reduction(NamedTuple):
    dtype: str
    op: str
    axes: tuple[int, ...]
    term: int


class _Operation(NamedTuple):
    what: Apply
    operands: tuple[int, ...]


_Step = Const | _Operand | _Position | _Reduction | _Operation


class _Nest(NamedTuple):
    """All that a kernel depends on. Steps name earlier steps, and axes, by number; an extent of None is a parameter.

    The `outer` axes come first, and the `inner` ones follow. The output has a leading axis over `results`. With
    `across`, the reductions stride through memory, so that each output will be summed in one lane.
    """

    extents: tuple[int | None, ...]
    outer: int
    inner: int
    across: bool
    steps: tuple[_Step, ...]
    results: tuple[int, ...]
    output: _Operand
    #: The type of integers to which each row of the output is then quantised.
    integers: str | None = None


def _known(size: Size) -> int | None:
    return size if isinstance(size, int) else None


class _Describer:
    """Turns terms into steps, and collects the arguments that go with them."""

    def __init__(self, extents: dict[Axis, Size]) -> None:
        self.extents, self.numbers = extents, {axis: number for number, axis in enumerate(extents)}
        self.found: dict[Term, int] = {}
        self.steps: list[_Step] = []
        self.arguments: list[Tensor | Size] = []

    def number(self, term: Term) -> int:
        if term not in self.found:
            self.steps.append(self.step(term))
            self.found[term] = len(self.steps) - 1
        return self.found[term]

    def step(self, term: Term) -> _Step:
        if isinstance(term, Apply):
            return _Operation(term._replace(operands=()), tuple(map(self.number, term.operands)))
        if isinstance(term, Reduction):
            return _Reduction(term.dtype, term.op, tuple(self.numbers[a] for a in term.axes), self.number(term.term))
        if not isinstance(term, Read):
            return term
        lookups = tuple(self.number(lookup.position) for lookup in term.lookups)
        steps = sorted(term.steps, key=lambda step: self.numbers[step[0]])
        axes, strides = tuple(self.numbers[axis] for axis, _ in steps), [stride for _, stride in steps]
        if term.storage is None:
            self.arguments += [factor for factor in (term.offset, *strides) if _known(factor) is None]
            return _Position(axes, tuple(map(_known, (term.offset, *strides))))
        shape = (*(self.extents[axis] for axis, _ in steps), *(lookup.extent for lookup in term.lookups))
        self.arguments.append(Tensor(term.storage, term.offset, shape, (*strides, *(at.stride for at in term.lookups))))
        return _Operand(term.dtype, axes, max((n for n, s in enumerate(strides) if s == 1), default=None), lookups)


class Quantised(NamedTuple):
    """Where the rows of an array go as integers, in its shape, and the scale and the zero point of each, in pairs."""

    integers: Tensor
    factors: Tensor


def can_quantise(shape: Shape, term: Term) -> bool:
    """Whether one step of the outer loops of the term's kernel gives one whole row."""
    last, reductions = len(shape) - 1, reductions_in(term)
    return shape[last] != 1 and (
        not reductions or varying_axes(*reductions) == {a for a in range(last) if shape[a] != 1}
    )


def fused_call(
    target: Tensor,
    order: Sequence[int],
    terms: Sequence[Term],
    gap: Size,
    origins: tuple[str, ...],
    quantised: Quantised | None = None,
) -> Call:
    """Store each term in a view like `target`, `gap` elements after the one before.

    The reductions must vary along the same axes, and none along an axis of another. With `quantised`, each row along
    the last axis is quantised while it is in the cache. With no terms, that is all that happens.
    """
    reductions, among = reductions_in(*terms), [*map(read_of, (target, *(quantised or ()))), *reads(*terms)]
    axes, bound = [axis for axis in order if target.shape[axis] != 1], varying_axes(*reductions)
    if quantised:
        outer, inner = runs([axis for axis in axes if axis != order[-1]], target.shape, among), [[order[-1]]]
    else:
        outer = runs([axis for axis in axes if axis in bound or not reductions], target.shape, among)
        inner = runs([axis for axis in axes if axis not in bound and reductions], target.shape, among)
    by_rows = bool(reductions or quantised)
    extents: dict[Axis, Size] = {run[-1]: product([target.shape[axis] for axis in run]) for run in outer + inner}
    merged: dict[Axis, Axis | None] = dict.fromkeys(axis for run in outer + inner for axis in run[:-1])
    strides = [target.strides[run[-1]] for run in outer + inner]
    output = Tensor(target.storage, target.offset, (max(len(terms), 1), *extents.values()), (gap, *strides))
    beside = [
        each._replace(shape=(*output.shape[1:-1], last), strides=(*(each.strides[run[-1]] for run in outer), 1))
        for each, last in zip(quantised or (), (output.shape[-1], 2), strict=False)
    ]
    extents |= {axis: axis.extent for each in reductions for axis in each.axes}

    def is_dense_along(axis: Axis) -> bool:
        return any(read.storage and read.strides.get(axis) == 1 for read in reads(*reductions))

    across = bool(outer and reductions) and is_dense_along(outer[-1][-1])
    across &= not any(is_dense_along(each.axes[-1]) for each in reductions)
    describer = _Describer(extents)
    results = tuple(describer.number(renamed(term, merged)) for term in terms)
    known = list(map(_known, extents.values()))
    # Only the sizes that shape the inner loops are compiled in, so that other batches and lengths share the kernel.
    free = len(outer) if by_rows else len(outer) - 1
    if not by_rows and free > 1 and max(known[free] or _LONG, known[free - 1] or _LONG) <= _SHORT:
        free -= 1
    free = max(free, 0)
    rows, is_long = known[:free], bool(known[free:]) and (known[free] or _LONG) >= _LONG
    if not by_rows and is_long:
        known[free] = None
    # A few long rows are too few for the threads, which the rules can tell only from their number.
    if by_rows or not is_long or math.prod(n or _FEW_ROWS for n in rows) >= _FEW_ROWS:
        known[:free] = [None] * free
    unit = max((n + 1 for n, stride in enumerate(strides) if stride == 1), default=None)
    written = _Operand(target.storage.dtype, tuple(range(len(strides))), unit, ())
    nest = _Nest(tuple(known), free, len(strides) - free, across, tuple(describer.steps), results, written)
    nest = nest._replace(integers=quantised.integers.storage.dtype) if quantised else nest
    sizes = [size for size, fixed in zip(extents.values(), known, strict=True) if fixed is None]
    kind = "reduction" if reductions else "elementwise" if terms else "quantise"
    origins = (*origins, "quantise") if quantised and terms else origins
    return Call(((TRUE, _function(nest)),), (*sizes, *describer.arguments, output, *beside), kind, origins)


class _Writer:
    def __init__(self, nest: _Nest) -> None:
        self.nest = nest
        self.extents: list[Expr] = [
            Var(f"n{a}", is_size=True) if n is None else Const(n) for a, n in enumerate(nest.extents)
        ]
        self.params: list[Buffer | Var] = [extent for extent in self.extents if isinstance(extent, Var)]
        self.indices = [Var(f"i{axis}") for axis in range(len(nest.extents))]
        self.buffers: dict[int, Buffer] = {}
        self.factors: dict[int, list[Expr]] = {}
        self.totals: dict[int, Expr] = {}
        self.readers = Counter(nest.results)
        for number, step in enumerate(nest.steps):
            if isinstance(step, _Operation | _Reduction):
                self.readers.update(step.operands if isinstance(step, _Operation) else [step.term])
            elif isinstance(step, _Operand):
                self.buffers[number] = self.buffer(f"x{number}", step)
            elif isinstance(step, _Position):
                self.factors[number] = [Var(f"p{number}") if each is None else Const(each) for each in step.factors]
                self.params += [factor for factor in self.factors[number] if isinstance(factor, Var)]
        self.output = self.buffer("out", nest.output, Const(max(len(nest.results), 1)))

    def buffer(self, name: str, operand: _Operand, *leading: Expr) -> Buffer:
        tables = (Var(f"{name}_size{n}", is_size=True) for n in operand.lookups)
        shape = (*leading, *(self.extents[axis] for axis in operand.axes), *tables)
        strides = (ONE if n == operand.unit else Var(f"{name}_step{n}", is_size=True) for n in range(len(shape)))
        self.params.append(buffer := Buffer(name, shape, operand.dtype, strides=tuple(strides) if shape else None))
        return buffer

    def value(self, number: int, known: dict[int, Expr], body: list[Stmt]) -> Expr:
        if number not in known:
            step = self.nest.steps[number]
            if isinstance(step, _Operand):
                looked_up = [self.value(position, known, body) for position in step.lookups]
                value: Expr = self.buffers[number][(*(self.indices[axis] for axis in step.axes), *looked_up)]
            elif isinstance(step, _Position):
                start, *strides = self.factors[number]
                value = sum((self.indices[axis] * n for axis, n in zip(step.axes, strides, strict=True)), start)
            elif isinstance(step, _Operation):
                value = applied(step.what, [self.value(operand, known, body) for operand in step.operands])
            else:
                value = cast(self.totals[number], step.dtype) if isinstance(step, _Reduction) else step
            if not isinstance(value, Const):
                body.append(Let(var := Var(f"t{number}", value.dtype), value))
                value = var
            known[number] = value
        return known[number]

    def loops(self, axes: Sequence[int], finish: Callable[[Callable[[int], Expr]], list[Stmt]]) -> Body:
        """A nest over the axes around the statements that `finish` makes from the values of steps."""
        known: dict[int, Expr] = {}
        values: list[Stmt] = []
        last = finish(lambda number: self.value(number, known, values))
        return self.around(axes, (*values, *last))

    def around(self, axes: Sequence[int], body: Body) -> Body:
        """Each loop gets a variable of its own, since several may run along one axis."""
        own = {self.indices[axis]: Var(self.indices[axis].name) for axis in axes}
        loops = [For(own[self.indices[axis]], self.extents[axis], ()) for axis in axes]
        return loop_nest(loops, substitute_body(body, own))

    def reduction(self, number: int, step: _Reduction) -> Body:
        count = static(reduce(lambda a, b: a * b, (self.extents[axis] for axis in step.axes)))
        is_long = count is None or count > _MOST_TERMS * (1 if self.nest.across else _ROW_LANES)
        dtype = "float64" if step.op == "add" and dtypes.is_float(step.dtype) and is_long else step.dtype
        running = Buffer(f"total{number}", (), dtype, "local")

        def term(value: Callable[[int], Expr]) -> Expr:
            last = self.nest.steps[step.term]
            if isinstance(last, _Operation) and self.readers[step.term] == 1:
                return cast(applied(last.what, list(map(value, last.operands))), dtype)
            return cast(value(step.term), dtype)

        update = self.loops(step.axes, lambda value: [Store(running, (), binary(step.op, running[()], term(value)))])
        whole = self.totals[number] = Var(f"whole{number}", dtype)
        return (Alloc(running), Store(running, (), identity(step.op, dtype)), *update, Let(whole, running[()]))

    def quantisation(self, dtype: str) -> Body:
        outer, at = self.nest.outer, self.indices[: self.nest.outer + 1]
        integers = self.buffer("integers", _Operand(dtype, tuple(range(outer + 1)), outer, ()))
        steps = (Var(f"factors_step{axis}", is_size=True) for axis in range(outer))
        self.params.append(
            factors := Buffer("factors", (*self.extents[:outer], Const(2)), "float32", strides=(*steps, ONE))
        )
        scale, zero = (factors[(*at[:-1], Const(n))] for n in range(2))
        return quantise_row(
            self.output[(Const(0), *at)], integers[tuple(at)], scale, zero, partial(self.around, [outer])
        )

    def function(self) -> PrimFunc:
        outer, inner, steps = self.nest.outer, self.nest.inner, enumerate(self.nest.steps)
        body = [stmt for number, step in steps if isinstance(step, _Reduction) for stmt in self.reduction(number, step)]
        at, results = self.indices[: outer + inner], list(enumerate(self.nest.results))
        if results:
            body += self.loops(
                range(outer, outer + inner),
                lambda value: [Store(self.output, (Const(n), *at), value(each)) for n, each in results],
            )
        if self.nest.integers:
            body += self.quantisation(self.nest.integers)
        whole = infer_blocks(self.around(range(outer), tuple(body)))
        return PrimFunc("fused", tuple(self.params), whole, {"fma_in_reductions_only": True})


@cache
def _function(nest: _Nest) -> PrimFunc:
    return _Writer(nest).function()
