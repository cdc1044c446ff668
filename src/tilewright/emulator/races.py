"""Who last wrote and read each piece of a memory. Races are found from this, whatever order threads ran in."""

from __future__ import annotations

import numpy as np

from tilewright.emulator.faults import KernelFault
from tilewright.emulator.formats import Lanes
from tilewright.emulator.threads import Threads
from tilewright.errors import Span

_NOBODY = -1
_IN_FLIGHT = _LAST = np.iinfo(np.int32).max
_WIDEST = 16


class History:
    """A cell is as wide as the narrowest access so far.

    Of the readers that no barrier has yet ordered, it keeps the lowest and the highest. If both are in a thread's
    warp, or in its block, then so are all the others.
    """

    def __init__(self, name: str, size: int, *, shared_bytes: int = 0) -> None:
        self.name, self.size, self.shared_bytes = name, size, shared_bytes
        self.cell = _WIDEST
        self.spans: dict[Span, int] = {}
        start = np.array([_NOBODY, 0, 0, _LAST, _NOBODY, 0, 0], np.int32)
        self._keep(start[:, None].repeat(-(-size // _WIDEST), axis=1))
        self.was_written = self.was_read = False

    def _keep(self, table: Lanes) -> None:
        self.table = table
        self.writer, self.written_at, self.written_on, self.lowest, self.highest, self.read_at, self.read_on = table

    def _cells(self, lanes: Lanes, offsets: Lanes, width: int) -> tuple[Lanes, Lanes]:
        if width < self.cell:
            self._keep(self.table.repeat(self.cell // width, axis=1))
            self.cell = width
        cells, count = offsets // self.cell, width // self.cell
        return (lanes, cells) if count == 1 else (lanes.repeat(count), (cells[:, None] + np.arange(count)).reshape(-1))

    def _ordered(self, t: Threads, lanes: Lanes, others: Lanes, times: Lanes) -> Lanes:
        """Whether what `others` did at `times` is sure to be over."""
        result: Lanes = times < t.block_met[lanes]
        mine = lanes + t.first
        if not self.shared_bytes:
            result &= others // t.stride == mine // t.stride
        if not result.all():
            result |= (others == mine) & (times != _IN_FLIGHT)
            result |= (others >> 5 == mine >> 5) & (times < t.warp_met[lanes])
        return result

    def _place(self, cell: int) -> str:
        offset = cell * self.cell
        return f"byte {offset % self.shared_bytes if self.shared_bytes else offset} of {self.name}"

    def _race(self, t: Threads, lane: int, verb: str, cell: int, other: int, did: str, span: Span) -> KernelFault:
        line = list(self.spans)[(self.read_on if did == "read" else self.written_on)[cell]]
        start = f"race: {t.describe(lane)} {verb} {self._place(cell)}"
        if did == "wrote" and self.written_at[cell] == _IN_FLIGHT:
            message = f"{start} while a cp.async of {t.geometry.describe(other)} to it has not been waited for"
        elif other // t.stride != (t.first + lane) // t.stride:
            message = f"{start}, which {t.geometry.describe(other)} {did}; nothing orders the blocks of a launch"
        else:
            message = f"{start}, which {t.geometry.describe(other)} {did} with no barrier in between"
        return KernelFault("race", message, span, line)

    def _after_writes(self, t: Threads, lanes: Lanes, cells: Lanes, verb: str, span: Span) -> None:
        writers = self.writer[cells]
        unwritten = writers == _NOBODY
        if verb == "reads" and self.shared_bytes and unwritten.any():
            at = int(unwritten.argmax())
            message = f"{t.describe(lanes[at])} reads {self._place(cells[at])}, which nothing has written"
            raise KernelFault("unwritten", message, span)
        if not unwritten.all():
            safe = unwritten | self._ordered(t, lanes, writers, self.written_at[cells])
            if not safe.all():
                at = int(safe.argmin())
                raise self._race(t, lanes[at], verb, cells[at], writers[at], "wrote", span)

    def read(self, t: Threads, lanes: Lanes, offsets: Lanes, width: int, span: Span) -> None:
        lanes, cells = self._cells(lanes, offsets, width)
        if self.was_written or self.shared_bytes:
            self._after_writes(t, lanes, cells, "reads", span)
        if self.was_read and t.clock:
            times = self.read_at[cells]
            if (times < t.clock).any():
                over = self._ordered(t, lanes, self.lowest[cells], times)
                over = cells[over & self._ordered(t, lanes, self.highest[cells], times)]
                self.lowest[over], self.highest[over] = _LAST, _NOBODY
        mine = (lanes + t.first).astype(np.int32)
        np.minimum.at(self.lowest, cells, mine)
        np.maximum.at(self.highest, cells, mine)
        self.read_at[cells], self.read_on[cells] = t.clock, self.spans.setdefault(span, len(self.spans))
        self.was_read = True

    def write(self, t: Threads, lanes: Lanes, offsets: Lanes, width: int, span: Span, *, later: bool = False) -> None:
        """With `later`, the cells may not be touched until `land`."""
        lanes, cells = self._cells(lanes, offsets, width)
        if self.was_written:
            self._after_writes(t, lanes, cells, "writes", span)
        if self.was_read and not (unread := self.highest[cells] == _NOBODY).all():
            times = self.read_at[cells]
            for readers in (self.lowest[cells], self.highest[cells]):
                if not (safe := unread | self._ordered(t, lanes, readers, times)).all():
                    at = int(safe.argmin())
                    raise self._race(t, lanes[at], "writes", cells[at], readers[at], "read", span)
            self.lowest[cells], self.highest[cells] = _LAST, _NOBODY
        self.writer[cells] = mine = lanes + t.first
        self.written_at[cells], self.written_on[cells] = t.clock, self.spans.setdefault(span, len(self.spans))
        self.was_written = True
        if (lost := self.writer[cells] != mine).any():
            at = int(lost.argmax())
            raise self._race(t, lanes[at], "writes", cells[at], self.writer[cells[at]], "wrote", span)
        if later:
            self.written_at[cells] = _IN_FLIGHT

    def land(self, t: Threads, lanes: Lanes, offsets: Lanes, width: int) -> None:
        cells = self._cells(lanes, offsets, width)[1]
        self.written_at[cells] = t.clock
