"""Attention with an online softmax: one kernel for many queries, and one for the few of decoding.

The first works on transposed tiles, with a query in each vector lane. Both products then broadcast one element of a
key or a value against vectors of queries, and the softmax needs no sum across lanes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

from tilewright import script as T
from tilewright.driver.kernel import Kernel
from tilewright.hardware import CpuTarget, thread_count
from tilewright.ir import dtypes
from tilewright.ops.formulas import decay
from tilewright.ops.launch import build, working_type
from tilewright.ops.product import register_tile
from tilewright.tuning.blocks.candidates import tiles, up, vmem_bkv_ceiling, vmem_bq_ceiling

FEW_QUERIES = 3

_BLOCKED = """
def attention({parameters}):
    query_blocks = T.ceildiv(queries, bq)
    for task in T.parallel(batch * heads * query_blocks):
        b, h = task // query_blocks // heads, task // query_blocks % heads
        start = (query_blocks - 1 - task % query_blocks) * bq
        # Bounds that pass through memory are plain unknowns to the compiler, whose proofs then take far less time.
        bounds = T.alloc_buffer((2,), "int32")
        scaled = T.alloc_buffer((bq // nr, dim, nr), work)
        result = T.alloc_buffer((bq // nr, value_tiles * mr, nr), work)
        largest = T.alloc_buffer((bq // nr, nr), work)
        total = T.alloc_buffer((bq // nr, nr), work)
        for p, u in T.grid(bq // nr, nr // lanes):
            if start + p * nr < queries:
                for square in range(T.ceildiv(dim, lanes)):
                    for e in T.vectorized(lanes):
                        for c in T.vectorized(lanes):
                            query, d = start + p * nr + u * lanes + c, square * lanes + e
                            if d < dim:
                                element = T.cast(q[b, h, query, d], work) if query < queries else zero
                                scaled[p, d, u * lanes + c] = element * T.cast(scale, work)
                for c in T.vectorized(lanes):
                    largest[p, u * lanes + c] = lowest
                    total[p, u * lanes + c] = 0
                for d in range(value_tiles * mr):
                    for c in T.vectorized(lanes):
                        result[p, d, u * lanes + c] = 0
        reach = T.min(keys, start + bq, queries) if causal else keys
        bounds[0] = T.ceildiv(reach, bkv)
        for block in range(bounds[0]):
            first = block * bkv
            near_keys = T.alloc_buffer((bkv, dim), work)
            near_values = T.alloc_buffer((value_tiles, bkv, mr), work)
            for j in range(bkv):
                if first + j < keys:
                    for d in T.vectorized(dim):
                        near_keys[j, d] = k[b, h // group, first + j, d]
                    for t in T.unroll(value_dim // mr):
                        for r in T.vectorized(mr):
                            near_values[t, j, r] = v[b, h // group, first + j, t * mr + r]
                    for r in T.vectorized(value_dim % mr):
                        near_values[value_tiles - 1, j, r] = v[b, h // group, first + j, value_dim // mr * mr + r]
                elif first + j < keys + mr:
                    for d in T.vectorized(dim):
                        near_keys[j, d] = 0
            for p in range(bq // nr):
                top = start + p * nr
                bounds[1] = T.min(bkv, (T.min(reach, top + nr) if causal else reach) - first)
                if mask_hides:
                    # The block ends with the last key that one of these queries sees.
                    last = T.alloc_buffer((lanes,), "int32")
                    for e in T.vectorized(lanes):
                        last[e] = 0
                    for square, c in T.grid(T.ceildiv(T.min(bkv, keys - first), lanes), T.min(nr, queries - top)):
                        for e in T.vectorized(lanes):
                            j = square * lanes + e
                            if first + j < keys:
                                is_seen = masked(zero, mask, b, h, top + c, first + j) != -T.infinity(work)
                                last[e] = T.max(last[e], T.int32(j + 1) if is_seen else 0)
                    furthest = T.int32(0)
                    for e in T.vectorized(lanes):
                        furthest = T.max(furthest, last[e])
                    bounds[1] = T.min(bounds[1], furthest)
                visible = bounds[1]
                count = int(visible)
                if 0 < count <= bkv and top < queries:
                    scores = T.alloc_buffer((bkv, nr), work)
                    for t in range(T.ceildiv(count, mr)):
                        sums = T.alloc_buffer((mr, nr), work)
                        for r in T.unroll(mr):
                            for c in T.vectorized(nr):
                                sums[r, c] = 0
                        for d in T.serial(dim, annotations=by_four):
                            for r in T.unroll(mr):
                                for c in T.vectorized(nr):
                                    sums[r, c] += near_keys[t * mr + r, d] * scaled[p, d, c]
                        for r in T.unroll(mr):
                            for c in T.vectorized(nr):
                                scores[t * mr + r, c] = sums[r, c]
                    if has_mask:
                        for u, square in T.grid(nr // lanes, T.ceildiv(count, lanes)):
                            for e in T.vectorized(lanes):
                                for c in T.vectorized(lanes):
                                    j, lane = square * lanes + e, u * lanes + c
                                    if j < bkv and first + j < keys and top + lane < queries:
                                        scores[j, lane] = masked(scores[j, lane], mask, b, h, top + lane, first + j)
                    if causal and first + count > top:
                        for j in range(count):
                            hidden = T.int32(first + j - top)
                            if hidden > 0:
                                for c in T.vectorized(nr):
                                    score = scores[j, c]
                                    scores[j, c] = -T.infinity(work) if T.int32(c) < hidden else score
                    peak = T.alloc_buffer((nr,), work)
                    added = T.alloc_buffer((nr,), work)
                    for c in T.vectorized(nr):
                        peak[c] = largest[p, c]
                        added[c] = 0
                    for j in T.serial(count, annotations=by_four):
                        for c in T.vectorized(nr):
                            # One instruction, where T.max takes three. A NaN reaches the result through its share.
                            candidate, best = scores[j, c], peak[c]
                            peak[c] = candidate if candidate > best else best
                    for j in T.serial(count, annotations=by_two):
                        for c in T.vectorized(nr):
                            share = decay(scores[j, c] - peak[c])
                            scores[j, c] = share
                            added[c] += share
                    kept = T.alloc_buffer((nr,), work)
                    for c in T.vectorized(nr):
                        kept[c] = decay(largest[p, c] - peak[c])
                        total[p, c] = total[p, c] * kept[c] + added[c]
                        largest[p, c] = peak[c]
                    for t in range(value_dim // mr):
{whole_tile}
                    for t in range(value_dim // mr, value_tiles):
{last_tile}
        for p, u, square in T.grid(bq // nr, nr // lanes, T.ceildiv(value_dim, lanes)):
            if start + p * nr + u * lanes < queries:
                for c in T.vectorized(lanes):
                    for e in T.vectorized(lanes):
                        query, d = start + p * nr + u * lanes + c, square * lanes + e
                        if query < queries and d < value_dim:
                            out[b, h, query, d] = result[p, d, u * lanes + c] / T.max(total[p, u * lanes + c], 1.0)
"""
_VALUE_TILE = """
                        mixed = T.alloc_buffer(({rows}, nr), work)
                        for r in T.unroll({rows}):
                            for c in T.vectorized(nr):
                                mixed[r, c] = 0
                        for j in T.serial(count, annotations=by_four):
                            for r in T.unroll({rows}):
                                for c in T.vectorized(nr):
                                    mixed[r, c] += near_values[t, j, r] * scores[j, c]
                        for r in T.unroll({rows}):
                            for c in T.vectorized(nr):
                                result[p, t * mr + r, c] = result[p, t * mr + r, c] * kept[c] + mixed[r, c]
"""
_DECODING = """
def decoding({parameters}):
    teams = heads // team
    for task in T.parallel(batch * teams * queries):
        b, h, query = task // queries // teams, task // queries % teams * team, task % queries
        scaled = T.alloc_buffer((team, dim), work)
        result = T.alloc_buffer((team, value_dim), work)
        largest = T.alloc_buffer((team,), work)
        total = T.alloc_buffer((team,), work)
        for g in range(team):
            largest[g] = lowest
            total[g] = 0
            for d in T.vectorized(dim):
                scaled[g, d] = T.cast(q[b, h + g, query, d], work) * T.cast(scale, work)
            for d in T.vectorized(value_dim):
                result[g, d] = 0
        reach = T.min(keys, query + 1) if causal else keys
        for block, g in T.grid(T.ceildiv(reach, run), team):
            first = block * run
            count = T.min(run, reach - first)
            scores = T.alloc_buffer((run,), work)
            for j in T.vectorized(run):
                scores[j] = -T.infinity(work)
            for j in range(count):
                dot = zero
                for d in T.vectorized(dim):
                    dot += scaled[g, d] * T.cast(k[b, h // group, first + j, d], work)
                scores[j] = masked(dot, mask, b, h + g, query, first + j) if has_mask else dot
            peak = largest[g]
            for j in T.vectorized(run):
                peak = T.max(peak, scores[j])
            added = zero
            for j in T.vectorized(run):
                share = decay(scores[j] - peak)
                scores[j] = share
                added += share
            kept = decay(largest[g] - peak)
            total[g] = total[g] * kept + added
            largest[g] = peak
            for part in T.unroll(T.ceildiv(value_dim, span)):
                mixed = T.alloc_buffer((span,), work)
                for e in T.vectorized(span):
                    mixed[e] = 0
                for j in range(count):
                    for e in T.vectorized(span):
                        if part * span + e < value_dim:
                            mixed[e] += scores[j] * T.cast(v[b, h // group, first + j, part * span + e], work)
                for e in T.vectorized(span):
                    if part * span + e < value_dim:
                        result[g, part * span + e] = result[g, part * span + e] * kept + mixed[e]
        for g in range(team):
            for d in T.vectorized(value_dim):
                out[b, h + g, query, d] = result[g, d] / T.max(total[g], 1.0)
"""


@dataclass(frozen=True)
class Attention:
    """What an attention kernel is compiled for. `group` query heads share each head of keys and values.

    A mask has four axes. It is the same for all queries, or for all keys, unless it is said to vary along them.
    """

    dtype: str
    dim: int
    value_dim: int
    group: int
    causal: bool
    mask_dtype: str | None = None
    mask_varies: tuple[bool, bool] = (True, True)

    def parameters(self) -> str:
        def buffer(name: str, shape: str, dtype: str) -> str:
            steps = ", ".join(f"'{name}_step{axis}'" for axis in range(3))
            return f"{name}: T.Buffer(({shape}), '{dtype}', strides=({steps}, 1)), "

        rows, columns = (name if v else "1" for name, v in zip(("queries", "keys"), self.mask_varies, strict=True))
        mask = self.mask_dtype and buffer("mask", f"'mask_batch', 'mask_heads', {rows}, {columns}", self.mask_dtype)
        return (
            buffer("q", "batch, heads, queries, dim", self.dtype)
            + buffer("k", "batch, T.ceildiv(heads, group), keys, dim", self.dtype)
            + buffer("v", "batch, T.ceildiv(heads, group), keys, value_dim", self.dtype)
            + (mask or "")
            + buffer("out", "batch, heads, queries, value_dim", self.dtype)
            + "scale: T.float64"
        )

    def masked(self, score: Any, mask: Any, b: Any, h: Any, query: Any, key: Any) -> Any:
        b, h = (T.min(index, size - 1) for index, size in zip((b, h), mask.shape, strict=False))
        entry = mask[b, h, query if self.mask_varies[0] else 0, key if self.mask_varies[1] else 0]
        if self.mask_dtype == "bool":
            entry = T.if_then_else(entry, T.cast(0, score.dtype), -T.infinity(score.dtype))
        return score + T.cast(entry, score.dtype)


def attention_blocks(attention: Attention, cpu: CpuTarget) -> dict[str, int]:
    """The queries of a task and the keys of a block, by the block search's ceilings; and the sizes for decoding."""
    mr, nr = register_tile(cpu, attention.dtype)
    width = dtypes.BYTES[working_type(attention.dtype)]
    # A panel's scores stay in the first-level cache; a task's queries and results stay in the second.
    bkv = vmem_bkv_ceiling(nr, vmem_bytes=cpu.l1_bytes, dtype_bytes=width, score_fraction=0.5, align=mr)
    row = attention.dim + attention.value_dim
    bq = vmem_bq_ceiling(row, vmem_bytes=cpu.l2_bytes, dtype_bytes=width, score_fraction=0.5, align=nr)
    team = max(size for size in range(1, 5) if attention.group % size == 0)
    span = min(attention.value_dim, 8 * cpu.lanes(width))
    # Each task copies the keys and values, which favours large ones; more threads need smaller ones.
    bq = min(bq, up(max(1024 // thread_count(), 128), nr), 512)
    return {"bq": bq, "bkv": max(bkv, 8 * mr), "team": team, "run": 4 * cpu.lanes(width), "span": span}


@cache
def attention_kernel(attention: Attention, cpu: CpuTarget, *, decoding: bool) -> Kernel:
    (mr, nr), work = register_tile(cpu, attention.dtype), working_type(attention.dtype)
    text = (_DECODING if decoding else _BLOCKED).format(
        parameters=attention.parameters(),
        whole_tile=_VALUE_TILE.format(rows=mr),
        last_tile=_VALUE_TILE.format(rows=attention.value_dim % mr or mr),
    )
    constants = {
        "mr": mr,
        "nr": nr,
        "lanes": cpu.lanes(dtypes.BYTES[work]),
        "value_tiles": tiles(attention.value_dim, mr),
        "work": work,
        "zero": T.cast(0, work),
        "lowest": T.min_value(work),
        "has_mask": attention.mask_dtype is not None,
        "mask_hides": attention.mask_dtype is not None and attention.mask_varies[1],
        "masked": attention.masked,
        "decay": decay,
    }
    return build(text, "batch heads queries keys", vars(attention) | attention_blocks(attention, cpu) | constants, cpu)
