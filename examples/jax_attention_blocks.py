"""Tune the block sizes of a blocked attention written in JAX.

    python examples/jax_attention_blocks.py --length 2000 --out results

It runs on whatever device JAX finds. On a TPU, add --tpu v5e (or the like) to use that chip's figures.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from tilewright.tuning.blocks import BenchResult, BlockBenchmark, grid_search, padding_of, time_callable


@partial(jax.jit, static_argnames=("bq", "bkv"))
def blocked_attention(q, k, v, bq, bkv):
    """Attention over [length, dim] arrays that holds one bq × bkv tile of scores at a time."""

    def blocks(array, size):
        padded = jnp.pad(array, ((0, padding_of(len(array), size).pad), (0, 0)))
        return padded.reshape(-1, size, array.shape[1])

    keys, values = blocks(k, bkv), blocks(v, bkv)
    is_real = (jnp.arange(len(keys) * bkv) < len(k)).reshape(-1, bkv)

    def attend(queries):
        def step(state, block):
            (peak, total, weighted), (key, value, real) = state, block
            scores = jnp.where(real, queries @ key.T, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            return (new_peak, decay * total + weights.sum(1, keepdims=True), decay * weighted + weights @ value), None

        start = jnp.full((bq, 1), -jnp.inf), jnp.zeros((bq, 1)), jnp.zeros((bq, v.shape[1]))
        (_, total, weighted), _ = jax.lax.scan(step, start, (keys, values, is_real))
        return weighted / total

    return jax.lax.map(attend, blocks(q * q.shape[1] ** -0.5, bq)).reshape(-1, v.shape[1])[: len(q)]


class Attention(BlockBenchmark):
    label = "attention"

    def __init__(self, length, dim, memory):
        self.length, self.memory = length, memory
        q, k, v = np.random.default_rng(0).standard_normal((3, length, dim), np.float32)
        # A sample of rows is enough to catch a wrong kernel, and keeps the reference small.
        self.rows = np.unique(np.linspace(0, length - 1, 64).astype(int))
        weights = np.exp(q[self.rows].astype(np.float64) @ k.T / np.sqrt(dim))
        self.expected = weights / weights.sum(1, keepdims=True) @ v
        self.arrays = jax.device_put((q, k, v))

    def tiled_seq_lens(self):
        return self.length, self.length

    def vmem_bytes(self):
        return self.memory

    def run(self, bq, bkv, *, bkv_compute=None, iters=10, warmup=2):
        call = partial(blocked_attention, *self.arrays, bq=bq, bkv=bkv)
        # JAX returns before the work is done. Without the wait, only the dispatch would be timed.
        mean, std, times, compile_ms = time_callable(call, iters=iters, warmup=warmup, sync=jax.block_until_ready)
        if not np.allclose(np.asarray(call())[self.rows], self.expected, atol=2e-2):
            raise ValueError("the result differs from plain attention")
        return BenchResult(bq, bkv, bkv, "ok", mean, std, times, compile_ms)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=2000)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--memory-mib", type=int, default=8, help="room for one tile of scores")
    parser.add_argument("--tpu", help="take that room, and the alignments, from the catalogue")
    parser.add_argument("--mode", default="adaptive", choices=["smart", "adaptive", "full"])
    parser.add_argument("--trials", type=int, help="the most candidates to run")
    parser.add_argument("--out", help="a folder for the CSV")
    options = parser.parse_args()
    bench = Attention(options.length, options.dim, options.memory_mib << 20)
    result = grid_search(bench, mode=options.mode, max_configs=options.trials, out_dir=options.out, tpu=options.tpu)
    raise SystemExit(result.best is None)


if __name__ == "__main__":
    main()
