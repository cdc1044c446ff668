"""Grouped convolution of channels-last images. A vector holds part of one group's outputs, or several whole groups."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any

from tilewright import script as T
from tilewright.ir.stmt import PrimFunc
from tilewright.kernels.channels import load_pixel, store_pixel
from tilewright.kernels.stencil import Stencil
from tilewright.kernels.tiles import fill

GROUPED_TILE = 7
"""So many pixels have about as many sums under way as the multipliers can take."""
_FEWEST_LANES = 4
_ROWS_PER_TASK, _CHANNELS_PER_TASK = 7, 64
"""A task's filters stay cached from row to row."""


def grouped_lanes(groups: int, outputs: int, widest: int) -> int | None:
    """The most lanes that no group straddles, for groups of so many outputs. None if they are too few to pay."""
    lanes = math.gcd(outputs * (groups if widest % outputs == 0 else 1), widest)
    return lanes if lanes >= _FEWEST_LANES else None


@lru_cache(maxsize=1024)
def grouped_function(spec: Stencil, groups: int) -> PrimFunc:
    channels, lanes, (rows, taps), (top, left) = spec.channels, spec.channels.lanes, spec.window, spec.padding
    (down, across), (row_gap, gap) = spec.stride, spec.dilation
    inputs, outputs = spec.source.count // groups, channels.count // groups
    # What one vector of results needs of a pixel.
    source = replace(spec.source, lanes=inputs * max(lanes // outputs, 1))
    together = math.gcd(channels.vectors, max(_CHANNELS_PER_TASK // lanes, 1))

    @T.inline
    def add_row(totals: Any, x: Any, filters: Any, b: Any, row: Any, first: Any, v: Any) -> None:
        reach = (totals.shape[0] - 1) * across + (taps - 1) * gap + 1
        line = T.alloc_buffer((reach, source.lanes), "float32")
        for at in T.unroll(reach):
            load_pixel(source, line[at, :], x, b, row, first * across + at - left, v // max(outputs // lanes, 1), 0)
        for k in range(inputs):
            for s in T.unroll(taps):
                for t in T.unroll(totals.shape[0]):
                    for c in T.vectorized(lanes):
                        totals[t, c] += line[t * across + s * gap, c // outputs * inputs + k] * filters[k, s, c]

    @T.prim_func
    def grouped(
        x: Annotated[Any, spec.source.image("x", spec.dtype)],
        filters: Annotated[Any, T.Buffer((channels.vectors, rows, inputs, taps, lanes), "float32")],
        operands: Annotated[Any, spec.epilogue.types(channels.shape("out"))],
        out: Annotated[Any, channels.image("out", spec.epilogue.dtype)],
    ) -> None:
        tile, (batch, height, width, _) = T.tunable("columns_per_tile", spec.tile, [4, 7, 8]), out.shape
        bands, parts = T.ceildiv(height, _ROWS_PER_TASK), channels.vectors // together
        for task in T.parallel(batch * bands * parts):
            b, start = task // parts // bands, task // parts % bands * _ROWS_PER_TASK
            for i, j, own in T.grid(T.min(_ROWS_PER_TASK, height - start), T.ceildiv(width, tile), together):
                v, totals = task % parts * together + own, T.alloc_buffer((tile, lanes), "float32")
                for t in T.unroll(tile):
                    fill(totals[t, :], 0)
                for r in range(rows):
                    add_row(totals, x, filters[v, r, :, :, :], b, (start + i) * down + r * row_gap - top, j * tile, v)
                for t in T.unroll(tile):
                    store_pixel(channels, totals[t, :], out, b, start + i, j * tile + t, v, spec.epilogue, operands)

    return grouped.with_attr("fma_in_reductions_only", True)
