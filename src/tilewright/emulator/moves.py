"""Instructions that each thread executes alone: moves, comparisons, loads, stores, atomics and asynchronous copies."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.emulator.faults import KernelFault
from tilewright.emulator.floats import comparison
from tilewright.emulator.formats import TYPES, Lanes, packed, split, storage
from tilewright.emulator.memory import GENERIC_BASE, PendingCopy, require_aligned
from tilewright.emulator.operands import Malformed, Operands, Table, elements
from tilewright.emulator.parser import Address, Instruction, Register
from tilewright.emulator.threads import Action, Threads
from tilewright.errors import Span

ACTIONS: Table[Callable[[re.Match[str], Instruction, Operands], Action]] = Table()
_DATA = r"(?P<type>[bsu](?:8|16|32|64)|f32|f64)"
_VECTOR = r"(?:\.v(?P<count>2|4))?"
_SPACE = r"(?:\.(?P<space>global|shared|local|const)(?:::cta)?)?"
_CACHING = r"(?:\.(?:nc|ca|cg|cs|lu|cv|wb|wt|L1::\w+|L2::\d+B))*"


@ACTIONS.rule(r"mov\.(pred|[bsu](?:16|32|64)|f32|f64)")
def _move(m: re.Match[str], instruction: Instruction, operands: Operands) -> Action:
    target, source = instruction.operands
    if not isinstance(target, list) and not isinstance(source, list):
        write, read = operands.writer(target, m[1]), operands.reader(source, m[1])
        return lambda t: write(t, read(t))
    part = f"b{8 * TYPES[m[1]].itemsize // max(len(elements(target)), len(elements(source)))}"
    if isinstance(source, list):
        write, readers = operands.writer(target, m[1]), [operands.reader(each, part) for each in source]
        return lambda t: write(t, packed([read(t) for read in readers]))
    read, writers = operands.reader(source, m[1]), [operands.writer(each, part) for each in elements(target)]

    def action(t: Threads) -> None:
        for write, values in zip(writers, split(read(t), part), strict=True):
            write(t, values)

    return action


@ACTIONS.rule(r"cvta(\.to)?\.(global|shared|local|const)(?:::cta)?\.u64")
def _convert_address(m: re.Match[str], instruction: Instruction, operands: Operands) -> Action:
    target, source = instruction.operands
    write, read = operands.writer(target, "s64"), operands.reader(source, "s64")
    shift = -GENERIC_BASE[m[2]] if m[1] else GENERIC_BASE[m[2]]
    return lambda t: write(t, read(t) + shift)


@ACTIONS.rule(
    r"setp\.(?P<op>(?:eq|ne|lt|le|gt|ge)u?|lo|ls|hi|hs|num|nan)"
    r"\.(?P<type>[bsuf](?:16|32|64)|bf16)(?P<pair>(?<=f16)x2)?"
)
def _compare(m: re.Match[str], instruction: Instruction, operands: Operands) -> Action:
    target, *sources = instruction.operands
    name, test = m["type"], comparison(m["op"], m["type"])
    a, b = (operands.reader(source, "b32" if m["pair"] else name) for source in sources)
    writers = [operands.writer(each, "pred") for each in elements(target, 2 if m["pair"] else 1)]
    if not m["pair"]:
        return lambda t: writers[0](t, test(a(t), b(t)))

    def action(t: Threads) -> None:
        for write, x, y in zip(writers, split(a(t), name), split(b(t), name), strict=True):
            write(t, test(x, y))

    return action


@ACTIONS.rule(rf"ld\.param(?:::entry)?{_VECTOR}\.{_DATA}")
def _load_parameter(m: re.Match[str], instruction: Instruction, operands: Operands) -> Action:
    target, source = instruction.operands
    if not isinstance(source, Address) or not isinstance(name := source.base, str):
        raise Malformed
    writers = [operands.writer(each, m["type"]) for each in elements(target, int(m["count"] or 1))]
    if source.offset + len(writers) * TYPES[m["type"]].itemsize > operands.parameters[name]:
        raise Malformed

    def action(t: Threads) -> None:
        values = np.frombuffer(t.memory.parameters[name], TYPES[m["type"]], len(writers), source.offset)
        for i, write in enumerate(writers):
            write(t, values[i : i + 1])

    return action


@ACTIONS.rule(rf"ld(?:\.volatile|\.weak)?{_SPACE}{_CACHING}{_VECTOR}\.{_DATA}")
def _load(m: re.Match[str], instruction: Instruction, operands: Operands) -> Action:
    target, source = instruction.operands
    writers = [operands.writer(each, m["type"]) for each in elements(target, int(m["count"] or 1))]
    address, space, size = operands.address(source), m["space"] or "generic", TYPES[m["type"]].itemsize
    if size * len(writers) > 16:
        raise Malformed

    def action(t: Threads) -> None:
        rows = t.memory.load(t, space, t.lanes, address(t), size, len(writers), instruction.span)
        for write, values in zip(writers, rows.T, strict=True):
            write(t, t.spread(values))

    return action


@ACTIONS.rule(rf"st(?:\.volatile|\.weak)?{_SPACE}{_CACHING}{_VECTOR}\.{_DATA}")
def _store(m: re.Match[str], instruction: Instruction, operands: Operands) -> Action:
    target, source = instruction.operands
    readers = [operands.reader(each, m["type"]) for each in elements(source, int(m["count"] or 1))]
    address, space, bits = operands.address(target), m["space"] or "generic", storage(m["type"])
    if bits.itemsize * len(readers) > 16:
        raise Malformed

    def action(t: Threads) -> None:
        rows = np.empty((len(t.lanes), len(readers)), bits)
        for i, read in enumerate(readers):
            rows[:, i] = t.pick(read(t)).view(bits)
        t.memory.store(t, space, t.lanes, address(t), rows, instruction.span)

    return action


_UPDATES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda _, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
}


@ACTIONS.rule(
    rf"(?P<form>atom|red)(?:\.(?:relaxed|acquire|release|acq_rel))?(?:\.(?:cta|gpu|sys))?{_SPACE}"
    rf"\.(?P<op>{'|'.join(_UPDATES)})\.{_DATA}"
)
def _atomic(m: re.Match[str], instruction: Instruction, operands: Operands) -> Action:
    """Threads take turns in order. Atomics race with plain stores, but not with each other."""
    target, place, *sources = instruction.operands if m["form"] == "atom" else ("_", *instruction.operands)
    write, address = operands.writer(target, m["type"]), operands.address(place)
    readers = [operands.reader(each, m["type"]) for each in elements(sources, 2 if m["op"] == "cas" else 1)]
    dtype, update, span = TYPES[m["type"]], _UPDATES[m["op"]], instruction.span

    def action(t: Threads) -> None:
        values, old = [t.pick(read(t)) for read in readers], np.empty(len(t.lanes), dtype)
        for region, part, offsets in t.memory.resolve(t, m["space"] or "generic", t.lanes, address(t), span):
            positions = region.locate(t, t.lanes[part], offsets, dtype.itemsize, "writes", span)
            if region.history:
                region.history.read(t, t.lanes[part], positions, dtype.itemsize, span)
            t.memory.count(region, t.lanes[part], offsets, dtype.itemsize, span)
            cells = region.rows(dtype.itemsize, 1).view(dtype)[:, 0]
            for i, cell in zip(np.arange(len(old))[part], positions // dtype.itemsize, strict=True):
                old[i] = cells[cell]
                cells[cell] = update(old[i], *(each[i] for each in values))
        write(t, t.spread(old))

    return action


@ACTIONS.rule(r"membar\.(?:cta|gl|sys)|fence(?:\.(?:sc|acq_rel))?\.(?:cta|gpu|sys)|prefetch(?:\.global)?\.L[12]")
def _no_effect(*_: object) -> Action:
    return lambda _: None


def _fetch(t: Threads, addresses: Lanes, sizes: Lanes, width: int, span: Span) -> Lanes:
    """The first `sizes` of `width` bytes at each address, and zeros for the rest."""
    lanes, words = t.lanes, np.zeros((len(sizes), width // 4), np.uint32)
    if (complete := sizes == width).any():
        words[complete] = t.memory.load(t, "global", lanes[complete], addresses[complete], 4, width // 4, span)
    if (partial := ~complete & (sizes > 0)).any():
        require_aligned(t, lanes[partial], addresses[partial] % 256, width, f"copies {width} bytes", span)
        for byte in range(int(sizes[partial].max())):
            some = partial & (sizes > byte)
            loaded = t.memory.load(t, "global", lanes[some], addresses[some] + byte, 1, 1, span)
            words.view(np.uint8)[some, byte] = loaded[:, 0]
    return words


@ACTIONS.rule(r"cp\.async\.(ca|cg)\.shared(?:::cta)?\.global(?:\.L2::\d+B)?")
def _copy_later(m: re.Match[str], instruction: Instruction, operands: Operands) -> Action:
    target, source, size, *rest = instruction.operands
    if size not in (("16",) if m[1] == "cg" else ("4", "8", "16")) or not isinstance(size, str):
        raise Malformed
    (limit,) = rest or [size]
    ignores = isinstance(limit, Register) and limit.type == "pred"
    to, origin, width, span = operands.address(target), operands.address(source), int(size), instruction.span
    wanted = operands.reader(limit, "pred" if ignores else "u32")

    def action(t: Threads) -> None:
        memory, lanes, offsets = t.memory, t.lanes, to(t)
        sizes = t.pick(~wanted(t) * width if ignores else wanted(t))
        if sizes.max() > width:
            raise KernelFault("bounds", f"a cp.async of {width} bytes is asked to read {sizes.max()}", span)
        words = _fetch(t, origin(t), sizes, width, span)
        positions = memory.shared.locate(t, lanes, offsets, width, "writes", span)
        assert memory.shared.history
        memory.shared.history.write(t, lanes, positions, width, span, later=True)
        memory.count(memory.shared, lanes, offsets, width, span)
        memory.pending.append(PendingCopy(lanes, positions, words, memory.committed[lanes]))

    return action


def _commit(t: Threads) -> None:
    t.memory.committed += t.mask


def _wait(t: Threads, allowed: int) -> None:
    """Deliver each active thread's copies, but for its newest `allowed` groups and those not yet committed."""
    memory, waiting = t.memory, []
    assert memory.shared.history
    for copy in memory.pending:
        due = t.mask[copy.lanes] & (copy.groups < memory.committed[copy.lanes] - allowed)
        if due.any():
            count = copy.words.shape[1]
            memory.shared.rows(4, count)[copy.positions[due] // (4 * count)] = copy.words[due]
            memory.shared.history.land(t, copy.lanes[due], copy.positions[due], 4 * count)
        if not due.all():
            waiting.append(PendingCopy(copy.lanes[~due], copy.positions[~due], copy.words[~due], copy.groups[~due]))
    memory.pending = waiting


@ACTIONS.rule(r"cp\.async\.(commit_group|wait_group|wait_all)")
def _copy_groups(m: re.Match[str], instruction: Instruction, _: Operands) -> Action:
    if m[1] == "wait_group":
        allowed = int(str(*instruction.operands))
        return lambda t: _wait(t, allowed)

    def wait_all(t: Threads) -> None:
        _commit(t)
        _wait(t, 0)

    return _commit if m[1] == "commit_group" else wait_all


@ACTIONS.rule(r"trap")
def _trap(_: re.Match[str], instruction: Instruction, __: Operands) -> Action:
    def action(t: Threads) -> None:
        raise KernelFault("trap", f"{t.describe(t.lanes[0])} reached a trap", instruction.span)

    return action
