"""The GPU thread that the calling Python thread plays."""

from __future__ import annotations

import threading

from tilewright.layout.indices import LayoutError, brief, integer

MAX_WARPS, MAX_LANES = 32, 64


class _Position(threading.local):
    value = (0, 0)


_position = _Position()


def set_global_thread_position(warp: int, lane: int) -> None:
    """Choose whose elements the windows made from now on hold. Each Python thread has its own position."""
    warp, lane = integer("warp", warp), integer("lane", lane)
    for field, value, limit in (("warp", warp, MAX_WARPS), ("lane", lane, MAX_LANES)):
        if not 0 <= value < limit:
            raise LayoutError(f"{field} must be from 0 to {limit - 1}, got {brief(value)}")
    _position.value = (warp, lane)


def get_global_thread_position() -> tuple[int, int]:
    return _position.value
