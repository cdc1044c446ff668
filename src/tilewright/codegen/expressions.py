"""Expressions, loads and stores, for one iteration or for all the lanes of the enclosing vectorized loops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce

from tilewright.analysis.interior import interior
from tilewright.analysis.strides import strides_of
from tilewright.codegen import lanes as rearranged
from tilewright.codegen.arithmetic import Arithmetic, memory_type, register_type
from tilewright.codegen.builder import Value, constant, constants
from tilewright.codegen.lanes import Addresses
from tilewright.ir import dtypes
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.expr import (
    ONE,
    Binary,
    Buffer,
    Checked,
    Compound,
    Const,
    Expr,
    Load,
    Select,
    Unary,
    Var,
    cast,
    conjuncts,
    maximum,
    minimum,
    static,
)
from tilewright.ir.interpreter import evaluate
from tilewright.ir.intervals import MAX_SIZE, Interval, interval
from tilewright.ir.linear import Linear, linear, slack
from tilewright.ir.reduction import as_update, identity
from tilewright.ir.rewrite import map_expr, with_operands
from tilewright.ir.stmt import Store, loads, operands, subexpressions, variables
from tilewright.ir.work import is_simple_exponent


@dataclass(frozen=True)
class Memory:
    """Where a buffer is. `private` memory is on this function's stack, where no other thread can see it."""

    pointer: Value
    private: bool = False


def _never_nan(op: str, value: Expr) -> Expr | None:
    """For a float operand of `min` or `max` that cannot be NaN, one that loses every comparison that it loses."""
    if isinstance(value, Const) and dtypes.is_float(value.dtype) and not math.isnan(value.value):
        return value
    is_filter = isinstance(value, Binary) and value.op == f"f{op}" and value.b == identity(op, value.dtype)
    return value.a if isinstance(value, Binary) and is_filter else None


def _unless_negative(index: Expr) -> Expr | None:
    """For an index that wraps as Python's does, what it equals when that is a size."""
    match index:
        case Select(Binary("lt", plain, Const(0)), _, other) if other == plain:
            return plain
        case Unary("cast", Binary("min", Unary("cast", plain, "uint64"), Unary("cast", moved, "uint64"))):
            if plain.dtype == moved.dtype == INDEX:
                low, high = (linear(moved) - linear(plain)).interval({})
                return plain if low >= 0 and high <= MAX_SIZE else None
    return None


class ExpressionEmitter:
    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic
        self.code = arithmetic.code
        self.values: dict[Var, Value] = {}
        self.memory: dict[Buffer, Memory] = {}
        self.ranges: dict[Var, Interval] = {}
        self.axes: dict[Var, int] = {}
        self.mask: Value | None = None
        #: A mask that is known to have a lane set.
        self.occupied: Value | None = None
        #: The results of divisions that were made ahead of the loops around here.
        self.hoisted: dict[Expr, Value] = {}
        self._strides: dict[Buffer, tuple[Expr, ...]] = {}

    @property
    def lanes(self) -> int:
        return math.prod(self.axes.values())

    def fail(self, check: int, index: Value, extent: Value) -> None:
        """Leave the function, reporting a failed bounds check."""
        raise NotImplementedError

    @contextmanager
    def vectorized(self, var: Var, extent: int) -> Iterator[None]:
        self.axes[var], self.ranges[var] = extent, (0, extent - 1)
        self.values[var] = constants(list(range(extent)) * (self.lanes // extent), INDEX)
        yield
        del self.axes[var]

    @contextmanager
    def masked(self, condition: Value) -> Iterator[None]:
        saved = self.mask
        self.mask = condition if saved is None else self.arithmetic.binary("and", saved, condition, BOOL)
        yield
        self.mask = saved

    def expr(self, expr: Expr) -> Value:
        code, arithmetic = self.code, self.arithmetic
        match expr:
            case Var():
                return self.values[expr]
            case Const(value, dtype):
                return constant(value, register_type(dtype))
            case Load():
                return arithmetic.from_memory(self._load(expr), expr.dtype)
            case Binary("and" | "or" as op, a, b, dtypes.BOOL) if loads(b):
                return self.expr(
                    Select(a, b, Const(False, BOOL), BOOL) if op == "and" else Select(a, Const(True, BOOL), b, BOOL)
                )
            case Binary("floordiv" | "floormod") if expr in self.hoisted:
                return self.hoisted[expr]
            case Binary("floordiv" | "floormod" as op, a, b) if (
                interval(a, self.ranges)[0] >= 0 < interval(b, self.ranges)[0]
            ):
                return code.op("udiv" if op == "floordiv" else "urem", *self._alike(self.expr(a), self.expr(b)))
            case Binary("lt" | "le" | "gt" | "ge" | "and", _, _, dtypes.BOOL) if self.axes and (
                mask := self._lane_mask(expr)
            ):
                return mask
            case Binary("min" | "max" as op, a, b) if (rival := _never_nan(op, b)) is not None:
                return arithmetic.first_unless_beaten(op, *self._alike(self.expr(a), self.expr(rival)))
            case Binary("pow", a, Const(exponent), dtype) if is_simple_exponent(exponent):
                return arithmetic.constant_power(self.expr(a), exponent, dtype)
            case Binary(op, a, b):
                return arithmetic.binary(op, self.expr(a), self.expr(b), a.dtype)
            case Unary("opaque", a):
                return self.expr(a) if loads(a) else self._formula(a, {})
            case Unary("cast", a, dtype):
                return arithmetic.cast(self.expr(a), a.dtype, dtype)
            case Unary("reinterpret", a, dtype):
                return arithmetic.reinterpret(self.expr(a), a.dtype, dtype)
            case Unary(op, a, dtype):
                return arithmetic.unary(op, self.expr(a), dtype)
            case Select():
                return self._select(expr)
        assert isinstance(expr, Checked)
        return self._checked(expr)

    def _formula(self, expr: Expr, known: dict[Expr, Var]) -> Value:
        """A long formula that reads no memory, with each repeated part computed once."""

        def named(part: Expr) -> Expr:
            if not isinstance(part, Compound):
                return part
            if part not in known:
                value = self._formula(part, known)
                var = known[part] = Var("part", part.dtype)
                self.values[var] = value
                if part.dtype == INDEX:
                    self.ranges[var] = interval(part, self.ranges)
            return known[part]

        return self.expr(with_operands(expr, list(map(named, operands(expr)))))

    def _alike(self, *values: Value) -> list[Value]:
        return [self.code.spread(value, max(each.lanes for each in values)) for value in values]

    def _select(self, choice: Select) -> Value:
        code, condition, sides = self.code, self.expr(choice.condition), []
        for side, wanted in ((choice.a, condition), (choice.b, code.op("xor", condition, True))):
            with self.masked(wanted):
                sides.append(self.expr(side))
        return code.select(*self._alike(condition, *sides))

    def _checked(self, checked: Checked) -> Value:
        extent = self.expr(maximum(checked.extent, 0))
        if self.axes or self.mask or (plain := _unless_negative(checked.a)) is None:
            return self._within(checked, extent)
        # An index that counts from the end is rare, so one comparison covers both that and the check.
        index = self.expr(plain)
        is_inside = self.code.op("icmp ult", index, extent)
        return self.code.either(is_inside, lambda: index, lambda: self._within(checked, extent))

    def _within(self, checked: Checked, extent: Value) -> Value:
        code, index = self.code, self.expr(checked.a)
        outside = code.op("icmp uge", *self._alike(index, extent))
        if self.mask:
            outside = self.arithmetic.binary("and", outside, self.mask, BOOL)
        with code.leaving_if(code.any(outside)):
            culprits = code.select(outside, code.spread(index, outside.lanes), dtypes.LIMITS[INDEX][0])
            self.fail(
                checked.check, self.arithmetic.reduce("max", culprits, INDEX, [list(range(culprits.lanes))]), extent
            )
        return index

    def _varies(self, expr: Expr) -> bool:
        return any(var in self.axes or self.values[var].lanes > 1 for var in variables(expr))

    def _terms(self, element: Load) -> dict[Expr, Linear]:
        """The element's offset as a sum of `stride * index`, with all constant strides gathered under a stride of 1."""
        if element.buffer not in self._strides:
            self._strides[element.buffer] = strides_of(element.buffer)[1:]
        terms: dict[Expr, Linear] = {ONE: Linear({})}
        for index, stride in zip(element.indices, self._strides[element.buffer], strict=True):
            scale = static(stride)
            key = stride if scale is None else ONE
            terms[key] = terms.get(key, Linear({})) + linear(index, self.ranges) * (1 if scale is None else scale)
        return terms

    def _offset(self, terms: dict[Expr, Linear]) -> Value:
        parts = [form.expr if stride == ONE else form.expr * stride for stride, form in terms.items()]
        return self.expr(sum(parts[1:], parts[0]))

    def pointers(self, element: Load) -> Value:
        """The element's address, or a vector of addresses."""
        return self.code.offset(
            self.memory[element.buffer].pointer, self._offset(self._terms(element)), memory_type(element.dtype)
        )

    def _table(self, form: Linear) -> list[int]:
        """A form of the lane variables, evaluated for each lane."""
        points = [
            dict(zip(self.axes, point, strict=True)) for point in itertools.product(*map(range, self.axes.values()))
        ]
        return [sum(c * (p[a] if a in p else evaluate(a, p)) for a, c in form.terms.items()) for p in points]

    def _is_tabular(self, atoms: Sequence[Expr]) -> bool:
        """Whether each lane's values are known before the kernel runs."""
        return variables(*atoms) <= self.axes.keys() and not any(
            isinstance(n, Load | Checked) for n in subexpressions(*atoms)
        )

    def _lane_mask(self, condition: Expr) -> Value | None:
        """Edge tests as one 32-bit comparison. LLVM would pack the masks of several into bytes, to join them."""
        code, edges = self.code, list(map(self._edge, conjuncts(condition)))
        if not all(edges):
            return None
        sides = [self._alike(self.expr(bound), constants(table, "int32")) for bound, table in filter(None, edges)]
        if len(sides) == 1:
            return code.op("icmp sge", *sides[0])
        return code.op("icmp sge", reduce(partial(code.op, "or"), [code.op("sub", *each) for each in sides]), 0)

    def _edge(self, condition: Expr) -> tuple[Expr, list[int]] | None:
        """A clamped scalar, and for each lane the least value of it at which the condition holds."""
        if (margin := slack(condition, self.ranges)) is None:
            return None
        varying, rest = margin.split(self._varies)
        if not varying.terms or not self._is_tabular(list(varying.terms)):
            return None
        # With its constant in the table, the tests of neighbouring taps share one scalar.
        shift, limit = rest.constant if abs(rest.constant) < 1 << 20 else 0, 1 << 30
        table, rest = [-value - shift for value in self._table(varying)], rest - shift
        if not rest.fits(self.ranges):
            return None
        if max(map(abs, table)) >= limit:
            return None
        return cast(maximum(minimum(rest.expr, limit), -limit), "int32"), table

    def _addresses(self, element: Load) -> Addresses | None:
        """The lanes' places, if their distances from each other are known before the kernel runs."""
        parts = {stride: form.split(self._varies) for stride, form in self._terms(element).items()}
        moving = [atom for varying, _ in parts.values() for atom in varying.terms]
        if not self._is_tabular(moving):
            return None
        tables = [self._table(varying) if moving else [0] for varying, _ in parts.values()]
        rows = [tuple(table[lane] for table in tables[1:]) for lane in range(len(tables[0]))]
        numbers = {row: number for number, row in enumerate(dict.fromkeys(rows))}
        fixed = [rest for _, rest in parts.values()]
        dtype, bases = memory_type(element.dtype), []
        for row in numbers:
            forms = [Linear(fixed[0].terms), *(rest + shift for rest, shift in zip(fixed[1:], row, strict=True))]
            bases.append(
                self.code.offset(
                    self.memory[element.buffer].pointer, self._offset(dict(zip(parts, forms, strict=True))), dtype
                )
            )
        return Addresses(
            bases, [(numbers[row], fixed[0].constant + at) for row, at in zip(rows, tables[0], strict=True)], dtype
        )

    def _always_inside(self, element: Load) -> bool:
        """Whether masked lanes are within the buffer too."""
        for index, size in zip(element.indices, element.buffer.shape, strict=True):
            low, high = interval(index, self.ranges)
            if low < 0 or high >= interval(size, {})[0]:
                return False
        return not any(isinstance(node, Checked) for node in subexpressions(*element.indices))

    def _in_interior(self, element: Load) -> tuple[Load, Value] | None:
        """An element whose lanes lie at known distances, and the test that it is this one in every lane."""
        needed: list[Expr] = []
        plain = Load(element.buffer, tuple(interior(index, self._varies, needed) for index in element.indices))
        margins = [margin for condition in needed if (margin := slack(condition, self.ranges)) is not None]
        parts = [form.split(self._varies) for form in (*margins, *self._terms(plain).values())]
        if not 0 < len(margins) == len(needed) or not self._is_tabular([a for part, _ in parts for a in part.terms]):
            return None
        worst = [rest + min(self._table(moving)) for moving, rest in parts[: len(margins)]]
        if not all(form.fits(self.ranges) for form in worst):
            return None
        tests = [self.expr(form.expr >= 0) for form in worst]
        return plain, reduce(lambda a, b: self.code.op("and", a, b), tests)

    def _load(self, element: Load) -> Value:
        addresses = self._addresses(element)
        if addresses is None and (found := self._in_interior(element)):
            plain, holds = found
            return self.code.either(
                holds, lambda: self.code.spread(self._load(plain), self.lanes), lambda: self._read(element, None)
            )
        return self._read(element, addresses)

    def _read(self, element: Load, addresses: Addresses | None) -> Value:
        code, dtype = self.code, memory_type(element.dtype)
        is_needed = addresses and len(addresses.places) == 1 and self.mask is self.occupied
        mask = None if is_needed or self._always_inside(element) else self.mask
        if addresses and mask is None:
            return rearranged.load(code, addresses)
        if addresses and mask and (mask.lanes == 1 or len(addresses.places) == 1):
            slot, lanes = code.alloca(8 * len(addresses.places)), len(addresses.places)
            code.store(slot, constant(0, dtype, lanes))
            code.branch(code.any(mask), lambda: code.store(slot, rearranged.load(code, addresses)))
            return code.load(slot, dtype, lanes)
        if addresses and mask and (spaced := rearranged.masked_load(code, addresses, code.spread(mask, self.lanes))):
            return spaced
        kind, pointer = self._masked_access(element, addresses, "load", "gather")
        zeros = constant(0, dtype, self.lanes)
        arguments = [
            pointer,
            constant(code.read_alignment(dtype), "int32"),
            code.spread(mask or constant(True, BOOL), self.lanes),
            zeros,
        ]
        return code.call(f"llvm.masked.{kind}.{zeros.suffix}.{pointer.suffix}", arguments, dtype, self.lanes)

    def _masked_access(self, element: Load, addresses: Addresses | None, dense: str, sparse: str) -> tuple[str, Value]:
        if addresses and addresses.is_contiguous and len(addresses.places) > 1:
            return dense, addresses.pointer(self.code, addresses.places[0])
        return sparse, self.code.spread(self.pointers(element), self.lanes)

    def store(self, store: Store) -> None:
        element, addresses = store.target, self._addresses(store.target)
        if addresses is None and (found := self._in_interior(element)):
            plain, holds = found
            value = map_expr(store.value, lambda node: plain if node == element else node)
            inside = replace(store, indices=plain.indices, value=value)
            if as_update(store):
                self.code.branch(holds, lambda: self.store(inside), lambda: self._store(store, None))
                return
            result = self.expr(store.value)
            self.code.branch(holds, lambda: self.assign(plain, result), lambda: self.write(element, None, result))
        else:
            self._store(store, addresses)

    def _store(self, store: Store, addresses: Addresses | None) -> None:
        element = store.target
        distinct = addresses is not None and len(set(addresses.places)) == self.lanes
        if self.lanes > 1 and not distinct and (update := as_update(store)):
            self._accumulate(update.op, element, addresses, self.expr(update.term))
        else:
            self.write(element, addresses, self.expr(store.value))

    def write(self, element: Load, addresses: Addresses | None, value: Value) -> None:
        code = self.code
        value = code.spread(self.arithmetic.to_memory(value, element.dtype), self.lanes)
        mask = self.mask and code.spread(self.mask, self.lanes)
        if addresses and len(set(addresses.places)) == self.lanes:
            if mask and self.memory[element.buffer].private and self._always_inside(element):
                value, mask = self.blend(element.buffer, mask, value, rearranged.load(code, addresses)), None
            if mask is None:
                rearranged.store(code, addresses, value)
                return
        kind, pointer = self._masked_access(element, addresses, "store", "scatter")
        arguments = [
            value,
            pointer,
            constant(dtypes.BYTES[value.dtype], "int32"),
            mask or constant(True, BOOL, self.lanes),
        ]
        code.call(f"llvm.masked.{kind}.{value.suffix}.{pointer.suffix}", arguments, None)

    def blend(self, buffer: Buffer, mask: Value, new: Value, old: Value) -> Value:
        """What a plain store writes in place of a masked one."""
        return self.code.select(mask, new, old)

    def assign(self, element: Load, value: Value) -> None:
        self.write(element, self._addresses(element), value)

    def _accumulate(self, op: str, element: Load, addresses: Addresses | None, term: Value) -> None:
        """An update in which several lanes may meet at one element."""
        code, arithmetic, dtype = self.code, self.arithmetic, element.dtype
        term, mask = code.spread(term, self.lanes), self.mask and code.spread(self.mask, self.lanes)

        def update(target: Addresses, amount: Value) -> None:
            total = arithmetic.binary(op, arithmetic.from_memory(rearranged.load(code, target), dtype), amount, dtype)
            rearranged.store(code, target, arithmetic.to_memory(total, dtype))

        groups: dict[tuple[int, int], list[int]] = {}
        for lane in range(self.lanes if addresses else 0):
            assert addresses
            groups.setdefault(addresses.places[lane % len(addresses.places)], []).append(lane)
        if addresses and len({len(group) for group in groups.values()}) == 1 and (mask is None or len(groups) == 1):
            kept = code.select(mask, term, identity(op, dtype).value) if mask else term
            amount = arithmetic.reduce(op, kept, dtype, list(groups.values()))
            target = Addresses(addresses.bases, list(groups), addresses.dtype)
            code.branch(code.any(mask) if mask else constant(True, BOOL), lambda: update(target, amount))
            return
        pointers = code.spread(self.pointers(element), self.lanes)
        with code.loop(constant(0, INDEX), constant(self.lanes, INDEX)) as number:
            picked: Sequence[Value] = [
                code.emit(f"extractelement {each}, {number}", each.dtype)
                for each in (pointers, term, mask or constant(True, BOOL, self.lanes))
            ]
            code.branch(picked[2], lambda: update(Addresses([picked[0]], [(0, 0)], memory_type(dtype)), picked[1]))
