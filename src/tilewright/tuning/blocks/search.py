"""`grid_search`: run candidates, agree between hosts, and report."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.errors import printable
from tilewright.tuning.blocks.adaptive import AdaptiveSearch, memory_bounds
from tilewright.tuning.blocks.benchmark import COLUMNS, BenchResult, BlockBenchmark, Blocks, attempt, cost
from tilewright.tuning.blocks.candidates import MXU_TILE, Chip, full_grid, smart_grid
from tilewright.tuning.blocks.hosts import Hosts
from tilewright.tuning.errors import TuningError, require_amounts, require_counts
from tilewright.tuning.tables import write_csv

MODES = ("smart", "full", "adaptive")
CSV_NAME = "tile_size_grid_search.csv"
_ADAPTIVE_TRIALS, _TRIALS_WITH_COMPUTE = 40, 64


@dataclass
class SearchResult:
    """`results` holds each candidate once, in the order tried. When `best` is None, `reason` says why."""

    best: BenchResult | None
    results: list[BenchResult]
    q_seq: int
    kv_seq: int
    mode: str
    reason: str = ""
    interrupted: bool = False

    @property
    def memory_bounds(self) -> tuple[int | None, int | None]:
        """The bytes of the largest score tile that ran, and of the smallest beyond it that ran out of memory."""
        return memory_bounds(self.results)


def grid_search(
    bench: BlockBenchmark,
    *,
    mode: str = "smart",
    out_dir: str | os.PathLike[str] | None = None,
    iters: int = 10,
    warmup: int = 2,
    k: int = 3,
    step: int = MXU_TILE,
    max_configs: int | None = None,
    log: Callable[[str], object] = print,
    search_compute: bool = False,
    tpu: str | None = None,
) -> SearchResult:
    """Find the blocks with the lowest mean time. Under `jax.distributed`, call it in every process.

    "smart" tries about 15 likely pairs, and "full" every multiple of `step`. "adaptive" starts as "smart" does, then
    follows the measurements; with `search_compute` it also tries each divisor of bkv as bkv_compute. `max_configs`
    limits the calls of `bench.run`. Naming a `tpu` takes the chip's figures from the catalogue, not from `bench`.
    Ctrl-C ends the search with the best so far.
    """
    if mode not in MODES:
        raise TuningError(f"unknown mode {mode!r}; expected one of {', '.join(MODES)}")
    if search_compute and mode != "adaptive":
        raise TuningError(f'search_compute needs mode="adaptive", got {mode!r}')
    q_seq, kv_seq = bench.tiled_seq_lens()
    require_counts(q_seq=q_seq, kv_seq=kv_seq, iters=iters, k=k, max_configs=1 if max_configs is None else max_configs)
    require_counts(least=0, warmup=warmup)
    results: dict[Blocks, BenchResult] = {}
    plan: Iterator[Blocks]
    if mode == "full":
        pairs = full_grid(q_seq, kv_seq, step=step, max_configs=max_configs)
        log(f'Warning: mode "full" compiles and times {len(pairs)} candidates; "adaptive" needs at most 40.')
        plan = ((bq, bkv, bkv) for bq, bkv in pairs)
    else:
        memory = bench.vmem_bytes() if tpu is None else Chip.named(tpu).vmem_bytes
        require_amounts(vmem_bytes=memory)
        tpu = tpu or getattr(bench, "tpu", None)
        pairs = smart_grid(q_seq, kv_seq, vmem_bytes=memory, k_bq=k, k_bkv=k, tpu=tpu)
        start = [(bq, bkv, bkv) for bq, bkv in pairs]
        plan = iter(start)
        if mode == "adaptive":
            named = Chip.named(tpu) if tpu else Chip(memory)
            usual = _TRIALS_WITH_COMPUTE if search_compute else _ADAPTIVE_TRIALS
            max_configs = max_configs or usual + max(len(start) - 15, 0)
            chip = Chip(memory, named.lane, named.matrix_tile)
            plan = iter(AdaptiveSearch((q_seq, kv_seq), chip, start, results, max_configs, search_compute))
    hosts = Hosts()
    folder = Path(out_dir) if out_dir else None
    # A folder that cannot be made should stop every host now, not one host after hours of compiling.
    if problem := hosts.gather(_prepare(folder) if hosts.index == 0 else None)[0]:
        raise TuningError(problem)

    def say(text: str) -> None:
        if hosts.index == 0:
            log(printable(f"[{bench.label}] {text}"))

    interrupted = False
    plan = itertools.islice(plan, max_configs)
    try:
        # Every host runs process 0's choice. Gathering is the barrier before a candidate, and agreeing the one after.
        while choice := hosts.gather(next(plan, None) if hosts.index == 0 else None)[0]:
            blocks = (choice[0], choice[1], choice[2])
            result = hosts.agree(attempt(bench, blocks, iters, warmup))
            say(_describe(result) + " (again)" * (blocks in results))
            results[blocks] = max(result, results.get(blocks, result), key=cost)
    except KeyboardInterrupt:
        interrupted = True
        say("interrupted")
    # The hosts hold the same figures in the same order, so they pick the same winner.
    ranked = sorted(results.values(), key=cost)
    best = ranked[0] if ranked and ranked[0].status == "ok" else None
    reason = "" if best else _why_none(ranked)
    if folder is None:
        say("results, fastest first:\n" + _table(ranked))
    elif hosts.index == 0:
        write_csv(folder / CSV_NAME, COLUMNS, (result.csv_row() for result in ranked))
        say(f"wrote {folder / CSV_NAME}")
    say(f"winner: {_describe(best)}" if best else f"no winner: {reason}")
    return SearchResult(best, list(results.values()), q_seq, kv_seq, mode, reason, interrupted)


def search_from_config(
    bench: BlockBenchmark, config: object, *, log: Callable[[str], object] = print
) -> SearchResult | None:
    """Search as a mapping or an object with MaxDiffusion's `tile_search_*` keys says, if `enable_tile_search`."""

    def get(key: str, default: Any) -> Any:
        return config.get(key, default) if isinstance(config, Mapping) else getattr(config, key, default)

    if not get("enable_tile_search", False):
        return None
    mode, iters, out_dir = get("tile_search_mode", "smart"), get("tile_search_iters", 10), get("tile_search_out", None)
    return grid_search(bench, mode=mode, iters=iters, out_dir=out_dir, log=log)


def _prepare(folder: Path | None) -> str | None:
    try:
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / CSV_NAME).open("a").close()
    except OSError as error:
        return f"cannot write {CSV_NAME} in out_dir: {error}"[:300]
    return None


def _describe(result: BenchResult) -> str:
    outcome = f"{result.mean_ms:.4g} ms" if result.status == "ok" else f"{result.status} {result.detail}".strip()
    return f"bq={result.bq} bkv={result.bkv} bkv_compute={result.bkv_compute}: {outcome}"


def _table(results: list[BenchResult]) -> str:
    def cell(value: object) -> str:
        return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)

    rows = [list(COLUMNS), *([cell(value) for value in result.csv_row().values()] for result in results)]
    return "\n".join(f"{''.join(text.rjust(12) for text in row[:-1])}  {row[-1]}".rstrip() for row in rows)


def _why_none(results: list[BenchResult]) -> str:
    if not results:
        return "the search was interrupted before any candidate finished"
    counts = Counter(result.status for result in results)
    smallest = min(results, key=lambda result: result.bq * result.bkv_compute)
    return (
        f"of {len(results)} candidates, {counts['oom']} ran out of memory and {counts['error']} failed with an error; "
        f"the smallest was {_describe(smallest)}"
    )
