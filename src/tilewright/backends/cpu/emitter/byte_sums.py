"""A loop of sums of byte products, as dot-product instructions, for one iteration or the lanes of the loop around it.

Each lane's bytes sit side by side in a register. Where a lane has more than four, neighbouring sums are then added,
two registers at a time, so that no lane needs a horizontal sum of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial, reduce

from tilewright.analysis.byte_contents import bounds_of
from tilewright.analysis.byte_sums import SIGNED, UNSIGNED, ByteSum, Product, low_byte
from tilewright.codegen import lanes as rearranged
from tilewright.codegen.builder import Builder, Value, constant
from tilewright.codegen.expressions import ExpressionEmitter
from tilewright.hardware import CpuTarget
from tilewright.intrinsics.bytes import DEPTH, SIGN_INSTRUCTIONS, ByteDot, byte_dot_for
from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer, Const, Expr, Load, Var, cast
from tilewright.ir.intervals import Interval, interval, within
from tilewright.ir.rewrite import with_operands
from tilewright.ir.stmt import Store, loads, operands, variables

_GROUP = 4
"""The 32-bit lanes among which x86 shuffles cheaply."""


def _in_range(operand: Expr, allowed: Interval, *, halves: bool = False) -> list[tuple[int, Expr]]:
    """A byte as a sum of signed parts that an instruction takes. With `halves`, none is above 128."""
    low, high = bounds = interval(operand, {})
    byte = low_byte(operand)
    if within(bounds, (0, 128) if halves else allowed):
        return [(1, byte)]
    if halves and high - min(low, 0) > 128:
        return [(1, byte & 127), (-1 if low < 0 else 1, byte & 128)]
    offset = -low if allowed == UNSIGNED else 128
    return [(1, byte + offset), (-1, Const(offset, "uint8"))]


@dataclass(frozen=True)
class _Pieces:
    """Products that an instruction takes, whose total over two neighbouring bytes has these bounds."""

    products: list[Product]
    bounds: Interval = (0, 0)

    def sign(self) -> int:
        """The factor under which the total fits in 16 bits, or 0."""
        (low, high), limits = self.bounds, dtypes.LIMITS["int16"]
        return 1 if within((low, high), limits) else -1 if within((-high, -low), limits) else 0


@dataclass(frozen=True)
class _SignMoved(Product):
    """A product of signed bytes, as `abs(a)` times `b` with the sign of `a`. So `b` is not -128."""


def _pieces(
    product: Product, dot: ByteDot, varies: Callable[[Expr], bool], contents: Mapping[Buffer, Interval]
) -> list[_Pieces]:
    def expand(a: Expr, b: Expr) -> list[Product]:
        firsts = _in_range(a, UNSIGNED if dot.unsigned else SIGNED, halves=bool(dot.widen))
        return [Product(product.sign * s * t, x, y) for s, x in firsts for t, y in _in_range(b, SIGNED)]

    def cost(found: list[Product]) -> int:
        return sum(1 + (varies(each.a) or varies(each.b)) + bool(loads(each.a) and loads(each.b)) for each in found)

    # An offset such as the 8 of a nibble cancels if that operand is the unsigned one.
    a, b = sorted((product.a, product.b), key=lambda each: interval(each, {})[1] - interval(each, {})[0])
    found = min(expand(a, b), expand(b, a), key=cost)
    if len(found) > 1 and dot.widen:
        for first, second in sorted(((a, b), (b, a)), key=lambda pair: not varies(pair[0])):
            if within(interval(first, {}), SIGNED) and within(bounds_of(second, contents), (-127, 127)):
                return [_Pieces([_SignMoved(product.sign, low_byte(first), low_byte(second))], (-32512, 32512))]
    corners = [2 * product.sign * x * y for x in interval(product.a, {}) for y in interval(product.b, {})]
    if (whole := _Pieces(found, (min(corners), max(corners)))).sign():
        return [whole]
    return [_Pieces([each], (-32768, 32512) if each.sign > 0 else (-32512, 32768)) for each in found]


def _runs(pieces: list[_Pieces]) -> Iterator[_Pieces]:
    """Joins neighbours for as long as their total fits in 16 bits. Its partial sums may wrap."""
    run = pieces[0]
    for each in pieces[1:]:
        bounds = run.bounds[0] + each.bounds[0], run.bounds[1] + each.bounds[1]
        if (joined := _Pieces(run.products + each.products, bounds)).sign():
            run = joined
        else:
            yield run
            run = each
    yield run


def _operands(code: Builder, dot: ByteDot, product: Product, value: Callable[[Expr], Value]) -> list[Value]:
    a, b = value(product.a), value(product.b)
    if not isinstance(product, _SignMoved):
        return [a, b]
    is_negative, instruction = code.op("icmp slt", a, 0), SIGN_INSTRUCTIONS.get(dot.lanes)

    def flipped(bytes_: Value) -> Value:
        return code.select(is_negative, code.op("mul", bytes_, -1), bytes_)

    return [flipped(a), code.call(instruction, [b, a], b.dtype, b.lanes) if instruction else flipped(b)]


def _register(code: Builder, dot: ByteDot, pieces: list[_Pieces], value: Callable[[Expr], Value]) -> Value:
    totals = dict.fromkeys((1, -1), constant(0, "int32", dot.lanes))
    if not dot.widen:
        for each in (product for piece in pieces for product in piece.products):
            arguments = [totals[each.sign], value(each.a), value(each.b)]
            totals[each.sign] = code.call(dot.instruction, arguments, "int32", dot.lanes)
        return code.op("sub", totals[1], totals[-1])
    for run in _runs(pieces):
        pairs, sign = constant(0, "int16", 2 * dot.lanes), run.sign()
        for each in run.products:
            term = code.call(dot.instruction, _operands(code, dot, each, value), "int16", pairs.lanes)
            pairs = code.op("add" if each.sign == sign else "sub", pairs, term)
        widened = code.call(dot.widen, [pairs, constant(sign, "int16", pairs.lanes)], "int32", dot.lanes)
        totals[1] = code.op("add", totals[1], widened)
    return totals[1]


def _add_neighbours(code: Builder, registers: list[Value], count: int) -> Value:
    """One sum for each `count` consecutive lanes of all the registers."""
    width = registers[0].lanes
    owners = [[(number * width + lane) // count for lane in range(width)] for number in range(len(registers))]
    for level in range(count.bit_length() - 1):
        if len(registers) == 1:
            width //= 2
            registers = [code.shuffle(registers[0], range(at, at + width)) for at in (0, width)]
            owners = [owners[0][:width], owners[0][width:]]
        if level < 2 and width >= _GROUP:
            unit, picks = 1, [at + side + n for at in range(0, width, _GROUP) for side in (0, width) for n in (0, 2)]
        else:
            # The same owners recur at this distance.
            joined = owners[0] + owners[1]
            unit = joined.index(joined[0], 1)
            picks = [lane for lane in range(2 * width) if not lane & unit]

        def picked(a: Value, b: Value, lanes: list[int]) -> Value:
            return code.shuffle(code.concatenate([a, b]), lanes)

        registers = [
            code.op("add", picked(a, b, picks), picked(a, b, [lane + unit for lane in picks]))
            for a, b in zip(registers[::2], registers[1::2], strict=True)
        ]
        owners = [[(a + b)[lane] for lane in picks] for a, b in zip(owners[::2], owners[1::2], strict=True)]
    order = list(itertools.chain(*owners))
    return code.shuffle(code.concatenate(registers), sorted(range(len(order)), key=order.__getitem__))


def _is_interleaved(emitter: ExpressionEmitter, found: ByteSum) -> bool:
    """Whether the lanes' bytes alternate in memory, four at a time."""
    with emitter.vectorized(found.var, found.length):
        places = (emitter._addresses(load) for load in found.loads if dtypes.BYTES[load.dtype] == 1)
        return any(each and each.is_contiguous and len(each.places) == emitter.lanes for each in places)


def _read(emitter: ExpressionEmitter, elements: Mapping[Load, Load]) -> dict[Expr, Expr]:
    """Loads that leave gaps which the others fill, as `x[2 * k]` and `x[2 * k + 1]` do, are read as one."""

    def origin(load: Load) -> object:
        forms = list(emitter._terms(load).values())
        return load.buffer, forms[0].terms, forms[1:]

    code, names = emitter.code, dict[Expr, Expr]()
    found = [(load, origin(plain), emitter._addresses(plain)) for load, plain in elements.items()]
    for load, own, addresses in found:
        assert addresses
        if len(addresses.runs(0)) == 1:
            names[load] = elements[load]
            continue
        places = sorted({place for _, key, each in found if each and key == own for place in each.places})
        whole = rearranged.load(code, replace(addresses, places=places))
        value = code.shuffle(whole, [places.index(place) for place in addresses.places])
        names[load] = var = Var("element", load.dtype)
        emitter.values[var] = emitter.arithmetic.from_memory(value, load.dtype)
    return names


def _add(
    emitter: ExpressionEmitter,
    found: ByteSum,
    dot: ByteDot,
    elements: Mapping[Load, Load],
    contents: Mapping[Buffer, Interval],
) -> None:
    code, size = emitter.code, DEPTH * dot.lanes

    def varies(operand: Expr) -> bool:
        return not variables(operand).isdisjoint(emitter.axes)

    pieces = {
        target: [piece for each in products for piece in _pieces(each, dot, varies, contents)]
        for target, products in found.terms.items()
    }
    with emitter.vectorized(found.var, found.length):
        names, count = _read(emitter, elements), emitter.lanes

        @cache
        def whole(operand: Expr) -> Value:
            """Each is read just before its first use, so that few are held at once."""
            return code.spread(emitter.expr(_named(operand, names)), count)

        def part(first: int, operand: Expr) -> Value:
            return code.shuffle(whole(operand), range(first, first + size))

        sums = {
            target: [_register(code, dot, own, partial(part, first)) for first in range(0, count, size)]
            for target, own in pieces.items()
        }
    for target, registers in sums.items():
        emitter.values[total := Var("total", "int32")] = _add_neighbours(code, registers, found.length // DEPTH)
        emitter.store(Store(target.buffer, target.indices, target + cast(total, target.dtype)))


def _named(expr: Expr, names: Mapping[Expr, Expr]) -> Expr:
    return names[expr] if expr in names else with_operands(expr, [_named(part, names) for part in operands(expr)])


def emit_byte_sum(
    emitter: ExpressionEmitter,
    whole: ByteSum,
    cpu: CpuTarget,
    contents: Mapping[Buffer, Interval],
    plainly: Callable[[], None],
) -> None:
    """`plainly` emits the loop as it is written, for what the instructions cannot do and for indices out of range."""
    lanes, best = emitter.lanes, byte_dot_for(cpu)
    found = whole.regular(DEPTH) if lanes >= _GROUP else None
    if best and not (found and _is_interleaved(emitter, found)):
        found = whole.regular(DEPTH * best.lanes)
    if (
        not found
        or emitter.mask
        or lanes & (lanes - 1)
        or not (dot := byte_dot_for(cpu, lanes * found.length // DEPTH))
    ):
        plainly()
        return
    elements, tests = dict[Load, Load](), list[Value]()
    with emitter.vectorized(found.var, found.length):
        for load in found.loads:
            if emitter._addresses(load):
                elements[load] = load
            elif inside := emitter._in_interior(load):
                elements[load] = inside[0]
                tests.append(inside[1])
    if len(elements) < len(found.loads):
        plainly()
    elif tests:
        holds = emitter.code.intrinsic("expect", reduce(partial(emitter.code.op, "and"), tests), constant(True, "bool"))
        emitter.code.branch(holds, lambda: _add(emitter, found, dot, elements, contents), plainly)
    else:
        _add(emitter, found, dot, elements, contents)
