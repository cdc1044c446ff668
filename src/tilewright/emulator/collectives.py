"""Instructions that threads execute together: barriers, shuffles, votes, `ldmatrix` and `mma`.

The fragment layouts are the formulas of the PTX ISA, and owe nothing to the encodings that the compiler uses.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.emulator.faults import KernelFault
from tilewright.emulator.formats import TYPES, Lanes
from tilewright.emulator.operands import Malformed, Operands, Reader, Table, elements
from tilewright.emulator.parser import Instruction
from tilewright.emulator.threads import WARP, Action, Gate, Threads

COLLECTIVES: Table[Callable[[re.Match[str], Instruction, Operands], tuple[Gate, Action]]] = Table()
_LANE = np.arange(WARP)


def _ballot(t: Threads, flags: Lanes) -> Lanes:
    """For each thread, a bit for each lane of its warp."""
    return np.packbits(t.full(flags), bitorder="little").view(np.uint32).repeat(WARP)


def _whole_block(t: Threads) -> Lanes:
    """Threads that have exited count as arrived."""
    if t.whole:
        return t.mask
    late: Any = (t.alive & ~t.mask).reshape(t.blocks, -1).any(axis=1)
    ready: Lanes = t.mask & ~late[t.block_of]
    return ready


def _whole_warp(t: Threads) -> Lanes:
    if t.whole and t.living == t.count:
        return t.mask
    ready: Lanes = _ballot(t, t.mask) == 0xFFFFFFFF
    return ready


def _named_lanes(members: Reader, instruction: Instruction) -> Gate:
    def gate(t: Threads) -> Lanes:
        named = members(t)
        if (outside := t.mask & (named >> t.special["%laneid"] & 1 == 0)).any():
            message = f"{t.describe(int(outside.argmax()))} executes `{instruction.opcode}` but is not in its mask"
            raise KernelFault("divergence", message, instruction.span)
        return t.mask if t.whole else t.mask & (_ballot(t, t.alive & ~t.mask) & named == 0)

    return gate


@COLLECTIVES.rule(r"bar(?:\.cta)?\.sync|barrier(?:\.cta)?\.sync(?:\.aligned)?")
def _barrier(_: re.Match[str], instruction: Instruction, __: Operands) -> tuple[Gate, Action]:
    if len(instruction.operands) != 1:
        raise Malformed

    def action(t: Threads) -> None:
        t.clock += 1
        t.block_met[t.mask] = t.clock

    return _whole_block, action


@COLLECTIVES.rule(r"bar\.warp\.sync")
def _warp_barrier(_: re.Match[str], instruction: Instruction, operands: Operands) -> tuple[Gate, Action]:
    (members,) = instruction.operands

    def action(t: Threads) -> None:
        t.clock += 1
        t.warp_met[t.mask] = t.clock

    return _named_lanes(operands.reader(members, "b32"), instruction), action


@COLLECTIVES.rule(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def _shuffle(m: re.Match[str], instruction: Instruction, operands: Operands) -> tuple[Gate, Action]:
    """A lane that takes no part gives all ones, which is a NaN."""
    target, *sources = instruction.operands
    value, amount, control, members = (operands.reader(source, "b32") for source in sources)
    result, within, *_ = (*elements(target), "_")
    write, write_within = operands.writer(result, "b32"), operands.writer(within, "pred")

    def action(t: Threads) -> None:
        lane, b, c = t.all % WARP, amount(t) & 31, control(t)
        segment = c >> 8 & 31
        bound = lane & segment | c & 31 & ~segment
        if m[1] == "idx":
            source = lane & segment | b & ~segment
        else:
            source = lane - b if m[1] == "up" else lane + b if m[1] == "down" else lane ^ b
        valid = source >= bound if m[1] == "up" else source <= bound
        source = np.where(valid, source, lane)
        partner = t.all - lane + source
        present = t.mask[partner] & (members(t) >> source & 1 == 1)
        write(t, np.where(present, t.full(value(t))[partner], np.uint32(0xFFFFFFFF)))
        write_within(t, valid)

    return _named_lanes(members, instruction), action


@COLLECTIVES.rule(r"vote\.sync\.(?:(all|any|uni)\.pred|ballot\.b32)")
def _vote(m: re.Match[str], instruction: Instruction, operands: Operands) -> tuple[Gate, Action]:
    target, source, mask = instruction.operands
    write = operands.writer(target, "pred" if m[1] else "b32")
    flag, members = operands.reader(source, "pred"), operands.reader(mask, "b32")

    def action(t: Threads) -> None:
        yes, no = (_ballot(t, t.mask & side) & members(t) for side in (flag(t), ~flag(t)))
        write(t, {"all": no == 0, "any": yes != 0, "uni": (no == 0) | (yes == 0)}.get(m[1], yes))

    return _named_lanes(members, instruction), action


@COLLECTIVES.rule(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?(\.shared(?:::cta)?)?\.b16")
def _load_matrices(m: re.Match[str], instruction: Instruction, operands: Operands) -> tuple[Gate, Action]:
    """Lanes 8i to 8i+7 give the rows of matrix i. Lane l gets elements 2(l % 4) and the next of row l // 4."""
    target, source = instruction.operands
    count, address = int(m[1]), operands.address(source)
    writers = [operands.writer(each, "b32") for each in elements(target, count)]

    def action(t: Threads) -> None:
        giving = t.lanes % WARP < 8 * count
        space = "shared" if m[3] else "generic"
        rows = t.memory.load(t, space, t.lanes[giving], address(t)[giving], 2, 8, instruction.span)
        matrices = rows.reshape(-1, count, 8, 8).transpose((1, 0, 3, 2) if m[2] else (1, 0, 2, 3))
        for write, matrix in zip(writers, np.ascontiguousarray(matrices), strict=True):
            write(t, t.spread(matrix.reshape(-1).view(np.uint32)))

    return _whole_warp, action


def _fragment(rows: int, columns: int, place: Callable[[Lanes, Lanes, Lanes], tuple[Any, Any]]) -> Lanes:
    """The position in a row-major matrix of each lane's elements, from (groupID, threadID_in_group, i)."""
    row, column = place(_LANE[:, None] >> 2, _LANE[:, None] % 4, np.arange(rows * columns // WARP))
    positions: Lanes = (row * columns + column).reshape(-1)
    assert sorted(positions) == list(range(rows * columns))
    return positions


_ACCUMULATOR = _fragment(16, 8, lambda group, thread, i: (group + 8 * (i >= 2), thread * 2 + (i & 1)))
_MULTIPLICANDS = {
    (16, 8): (
        _ACCUMULATOR,
        _fragment(8, 8, lambda group, thread, i: (thread * 2 + i, group)),
    ),
    (16, 16): (
        _fragment(16, 16, lambda group, thread, i: (group + 8 * (i % 4 >= 2), thread * 2 + (i & 1) + 8 * (i >= 4))),
        _fragment(16, 8, lambda group, thread, i: (thread * 2 + (i & 1) + 8 * (i >= 2), group)),
    ),
    (8, 16): (
        _fragment(16, 16, lambda group, thread, i: (group + 8 * (i >= 4), thread * 4 + (i & 3))),
        _fragment(16, 8, lambda group, thread, i: (thread * 4 + i, group)),
    ),
    (8, 32): (
        _fragment(16, 32, lambda group, thread, i: (group + 8 * (i % 8 >= 4), thread * 4 + (i & 3) + 16 * (i >= 8))),
        _fragment(32, 8, lambda group, thread, i: (thread * 4 + (i & 3) + 16 * (i >= 4), group)),
    ),
}
"""The fragments of A and B, by the bits of an element and by K."""


@COLLECTIVES.rule(r"mma\.sync\.aligned\.m16n8k(?P<k>8|16)\.row\.col\.(?P<c>f32)\.(?P<a>b?f16)\.(?P<b>(?P=a))\.f32")
@COLLECTIVES.rule(r"mma\.sync\.aligned\.m16n8k(?P<k>8|16)\.row\.col\.(?P<c>f16)\.(?P<a>f16)\.(?P<b>f16)\.f16")
@COLLECTIVES.rule(r"mma\.sync\.aligned\.m16n8k(?P<k>16|32)\.row\.col\.(?P<c>s32)\.(?P<a>[su]8)\.(?P<b>[su]8)\.s32")
def _multiply_matrices(m: re.Match[str], instruction: Instruction, operands: Operands) -> tuple[Gate, Action]:
    """The ISA leaves the order and rounding of the sum open. Here it is made in float64 and rounded once."""
    target, *sources = instruction.operands
    depth, result = int(m["k"]), TYPES[m["c"]]
    layouts = (*_MULTIPLICANDS[8 * TYPES[m["a"]].itemsize, depth], _ACCUMULATOR)

    def matrix_reader(source: Any, name: str, positions: Lanes, columns: int) -> Reader:
        dtype, order = TYPES[name], np.argsort(positions)
        readers = [operands.reader(each, "b32") for each in elements(source, len(order) * dtype.itemsize // (4 * WARP))]

        def read(t: Threads) -> Lanes:
            words = np.empty((len(t.lanes), len(readers)), np.uint32)
            for i, reader in enumerate(readers):
                words[:, i] = t.pick(reader(t))
            held = words.view(dtype).reshape(-1, len(order)).take(order, axis=1)
            return held.astype(np.float64).reshape(len(held), -1, columns)

        return read

    parts = zip(sources, (m["a"], m["b"], m["c"]), layouts, (depth, 8, 8), strict=True)
    a, b, c = (matrix_reader(*part) for part in parts)
    writers = [operands.writer(each, "b32") for each in elements(target, result.itemsize)]

    def action(t: Threads) -> None:
        total = (a(t) @ b(t) + c(t)).reshape(-1, len(_ACCUMULATOR)).take(_ACCUMULATOR, axis=1)
        total = total.astype(np.int64) if m["c"] == "s32" else total
        words = total.astype(result).view(np.uint32).reshape(-1, len(writers))
        for write, values in zip(writers, words.T, strict=True):
            write(t, t.spread(values))

    return _whole_warp, action
