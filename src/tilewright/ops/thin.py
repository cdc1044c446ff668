"""Products with one row or few, whose time goes in reading the weight: it is read once, in place, and widened there."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from tilewright.driver.kernel import Kernel
from tilewright.hardware import CpuTarget
from tilewright.ir import dtypes
from tilewright.ops.product import DEPTH_STEP, PANEL_STEP, Product, register_tile

FEW_ROWS = 16

_KERNEL = """
def thin_product({parameters}):
    strips = T.ceildiv(m, height)
    chunks = T.ceildiv(k, chunk)
    column_blocks = T.ceildiv(n, width)
    rows = T.alloc_buffer((batch, strips, chunks, height, chunk), work)
    for b in T.parallel(batch):
        for i, r, part in T.grid(strips, height, chunks):
            for s in T.vectorized(chunk):
                row, step = i * height + r, part * chunk + s
                rows[b, i, part, r, s] = x[at(b, row, step)] if row < m and step < k else 0
    for task in T.parallel(batch * column_blocks):
        b, first = task // column_blocks, task % column_blocks * width
        own_tiles = T.min(width // span, T.ceildiv(n - first, span))
        totals = T.alloc_buffer((strips, height, width), work)
        for i, r in T.grid(strips, height):
            for c in T.vectorized(width):
                totals[i, r, c] = 0
        if along_depth:
            for j, i in T.grid(own_tiles, strips):
                sums = T.alloc_buffer((height, span, chunk), work)
                for r in T.unroll(height):
                    for c in T.unroll(span):
                        for s in T.vectorized(chunk):
                            sums[r, c, s] = 0
                for part in range(chunks):
                    for r in T.unroll(height):
                        for c in T.unroll(span):
                            for s in T.vectorized(chunk):
                                column, step = T.min(first + j * span + c, n - 1), part * chunk + s
                                right = T.cast(weight[weight_at(b, column, step)], work) if step < k else zero
                                sums[r, c, s] += rows[b, i, part, r, s] * right
                for r in T.unroll(height):
                    for c in T.unroll(span):
                        for s in T.vectorized(chunk):
                            totals[i, r, j * span + c] += sums[r, c, s]
        else:
            for part, j, i in T.grid(chunks, own_tiles, strips):
                sums = T.alloc_buffer((height, span), work)
                for r in T.unroll(height):
                    for c in T.vectorized(span):
                        sums[r, c] = 0
                for s in T.serial(chunk if packed else T.min(chunk, k - part * chunk), annotations=prefetch):
                    for v in T.unroll(span // lanes):
                        for c in T.vectorized(lanes):
                            column, step = first + j * span + v * lanes + c, part * chunk + s
                            right = T.cast(weight[weight_at(b, column, step)], work) if packed or column < n else zero
                            for r in T.unroll(height):
                                sums[r, v * lanes + c] += rows[b, i, part, r, s] * right
                for r in T.unroll(height):
                    for c in T.vectorized(span):
                        totals[i, r, j * span + c] += sums[r, c]
        for row, v in T.grid(m, T.ceildiv(T.min(width, n - first), lanes)):
            for c in T.vectorized(lanes):
                column = first + v * lanes + c
                if column < n:
                    total = totals[row // height, row % height, v * lanes + c]
                    out[at(b, row, column)] = {epilogue}
"""


@dataclass(frozen=True)
class ThinTiles:
    """A register tile is `height` × `span`, and takes `chunk` steps at once. A task has `width` columns."""

    height: int
    span: int
    chunk: int
    width: int
    prefetch_steps: int = 0


def thin_tiles(product: Product, cpu: CpuTarget, *, one_row: bool) -> ThinTiles:
    lanes, (mr, nr) = cpu.lanes(dtypes.BYTES[product.work]), register_tile(cpu, product.dtype)
    height = 1 if one_row else min(4, mr)
    if product.runs_along_depth:
        span = 4 if one_row else (cpu.vector_registers - 1) // (height + 1)
        return ThinTiles(height, span, 2 * lanes if one_row else lanes, span * lanes)
    span = min(8 * lanes, PANEL_STEP * nr) if one_row else nr
    if product.axes != "panels":
        return ThinTiles(height, span, 8 if one_row else 16, span * max(512 // span, 1))
    ahead = 0 if one_row else 2048 // (nr * dtypes.BYTES[product.weight_dtype])
    return ThinTiles(height, span, DEPTH_STEP, span, ahead)


@cache
def thin_kernel(product: Product, cpu: CpuTarget, *, one_row: bool) -> Kernel:
    tiles = thin_tiles(product, cpu, one_row=one_row)
    prefetch = {"prefetch": (("weight", tiles.prefetch_steps),)} if tiles.prefetch_steps else {}
    return product.build(_KERNEL, cpu, prefetch=prefetch, **vars(tiles))
