"""The box of elements that accesses touch during one iteration of their outer loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.analysis.accesses import Access, Context
from tilewright.analysis.sets import Query
from tilewright.ir.expr import ZERO, Binary, Const, Expr, Select, Var, binary
from tilewright.ir.intervals import MAX_SIZE, interval
from tilewright.ir.linear import Linear, linear
from tilewright.ir.stmt import loads, variables

Bounds = tuple[Linear, Linear]
INVALID = Const(-1)
"""An index that chooses this fails its check, and touches nothing."""


@dataclass(frozen=True)
class Range:
    """`extent` consecutive indices from `start`. It may reach outside the buffer."""

    start: Expr
    extent: Expr


def bounds(expr: Expr, context: Context, depth: int) -> Bounds | None:
    """The least and greatest values over the loops below the first `depth`, in terms of those first ones."""
    form = linear(expr, context.ranges)
    if not form.fits(context.ranges):
        return None
    low = high = Linear({}, form.constant)
    for atom, coefficient in form.terms.items():
        if (ends := _atom_bounds(atom, context, depth)) is None:
            return None
        low, high = low + ends[coefficient < 0] * coefficient, high + ends[coefficient > 0] * coefficient
    return low, high


def _atom_bounds(atom: Expr, context: Context, depth: int) -> Bounds | None:
    if not loads(atom) and all(
        context.depths.get(var, 0) <= depth and _is_index(var, context) for var in variables(atom)
    ):
        return Linear({atom: 1}), Linear({atom: 1})
    if isinstance(atom, Var) and atom in (extents := dict(context.loops)):
        ends = bounds(extents[atom], context, depth)
        return (Linear({}), ends[1] - 1) if ends else None
    if isinstance(atom, Binary) and atom.op in ("floordiv", "min", "max"):
        a, b = bounds(atom.a, context, depth), bounds(atom.b, context, depth)
        if a and b and (atom.op != "floordiv" or (isinstance(atom.b, Const) and atom.b.value > 0)):
            first, last = (linear(binary(atom.op, x.expr, y.expr), context.ranges) for x, y in zip(a, b, strict=True))
            return first, last
    low, high = interval(atom, context.ranges)
    return (Linear({}, low), Linear({}, high)) if high - low < MAX_SIZE >> 8 else None


def _is_index(var: Var, context: Context) -> bool:
    """Whether a variable is in scope at the start of a loop's body: a binding made in that body is not."""
    return var not in context.depths or any(var is loop for loop, _ in context.loops)


def _hull(ends: Sequence[Bounds | None]) -> Bounds | None:
    known = [each for each in ends if each]
    if len(known) < len(ends) or any((each[0] - known[0][0]).terms for each in known):
        return None
    low = min((each[0] for each in known), key=lambda form: form.constant)
    if any((each[1] - known[0][1]).terms for each in known):
        return None
    return low, max((each[1] for each in known), key=lambda form: form.constant)


def _offsets(points: Sequence[tuple[Context, Expr]], start: Linear) -> tuple[int, int] | None:
    """The exact range of `index - start`, which respects guards, if it is bounded by constants."""
    found = []
    for context, index in points:
        query = Query()
        point = query.point(context)
        if (ends := query.extremes(point, point.term(index - start.expr))) is None:
            return None
        found.append(ends)
    low, high = min(ends[0] for ends in found), max(ends[1] for ends in found)
    return (low, high) if high - low < MAX_SIZE >> 12 else None


def span_of(points: Sequence[tuple[Context, Expr]], depth: int, size: Expr, *, tight: bool = True) -> Range:
    """A range that holds every value of the indices, within a dimension of the given size.

    With `tight`, guards narrow it too, at the price of a call to the solver.
    """
    points = [(context, i.a if isinstance(i, Select) and i.b == INVALID else i) for context, i in points]
    ends = [bounds(index, context, depth) for context, index in points]
    hull = _hull(ends)
    first = hull or next((each for each in ends if each), None)
    if first is None:
        return Range(ZERO, size)
    width = hull[1] - hull[0] if hull else None
    if width is not None and width.constant >= MAX_SIZE >> 12 and not isinstance(size, Const):
        # Such a bound is only the limit on all sizes, and a loop that long would never end.
        width = None
    if tight and hull and width is not None and any(getattr(atom, "op", "") == "min" for atom in width.terms):
        # A loop whose last piece is cut short needs no more than that piece.
        return Range(hull[0].expr, (width + 1).expr)
    uneven = width is None or bool(width.terms)
    if (uneven or (tight and any(context.conditions for context, _ in points))) and (
        exact := _offsets(points, first[0])
    ):
        return Range((first[0] + exact[0]).expr, Const(exact[1] - exact[0] + 1))
    if hull is None or width is None or not variables(width.expr).isdisjoint(points[0][0].depths):
        return Range(ZERO, size)
    return Range(hull[0].expr, (width + 1).expr if width.terms or width.constant >= 0 else ZERO)


def box(found: Sequence[Access], depth: int, *, tight: bool = True) -> list[Range]:
    """For each dimension of one buffer, the range that the accesses touch."""
    return [
        span_of([(access.context, access.indices[axis]) for access in found], depth, size, tight=tight)
        for axis, size in enumerate(found[0].buffer.shape)
    ]
