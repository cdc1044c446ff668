import csv
import json
import os
import runpy
import socket
import subprocess
import sys
import types
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.tuning import blocks, timer
from tilewright.tuning.blocks import BenchResult, BlockBenchmark, grid_search

MIB = 1 << 20


class Bench(BlockBenchmark):
    def __init__(self, outcome=lambda bq, bkv: bq + bkv / 1e4, length=9450):
        self.outcome, self.length = outcome, length

    def tiled_seq_lens(self):
        return self.length, self.length

    def vmem_bytes(self):
        return 64 * MIB

    def run(self, bq, bkv, *, bkv_compute=None, iters=10, warmup=2):
        assert bkv_compute == bkv
        return BenchResult(bq, bkv, bkv, "ok", self.outcome(bq, bkv))


def quiet(bench, **options):
    return grid_search(bench, log=lambda line: None, **options)


def test_padding_and_ceilings():
    assert blocks.padding_of(9450, 1024) == blocks.Padding(9450, 1024, 10, 10240, 790, 100 * 790 / 9450)
    assert [blocks.block_for_count(9450, n) for n in (1, 2, 3, 11)] == [9472, 4864, 3328, None]
    assert blocks.vmem_bkv_ceiling(9472, vmem_bytes=64 * MIB) == 1024
    assert blocks.vmem_bq_ceiling(1024, vmem_bytes=64 * MIB) == 10624
    assert blocks.vmem_bq_ceiling(1024, vmem_bytes=1) == 128
    assert blocks.full_axis_candidates(700) == [256, 512, 768]
    assert len(blocks.full_grid(9450, 9450)) == 1369
    assert blocks.full_grid(9450, 300, max_configs=3) == [(256, 256), (256, 512), (512, 256)]


@pytest.mark.parametrize(
    ("length", "memory", "ladder"),
    [
        (9450, 64, [9472, 4736, 3200, 1408, 768]),
        (9450, 8, [1280, 1152, 1024, 512, 256]),
        (37800, 64, [9472, 7680, 6400, 3200, 1536]),
        (100, 64, [128]),
    ],
)
def test_ladders(length, memory, ladder):
    assert list(dict(blocks.smart_grid(length, length, vmem_bytes=memory * MIB))) == ladder


def test_smart_grid():
    tops = {9472: 1024, 4736: 2048, 3200: 3328, 1408: 7680, 768: 9472}
    expected = [(bq, top - 128 * step) for bq, top in tops.items() for step in range(3)]
    assert blocks.smart_grid(9450, 9450, vmem_bytes=64 * MIB) == expected
    assert blocks.smart_grid(100, 100, vmem_bytes=64 * MIB) == [(128, 128)]


def test_a_named_tpu_gives_memory_and_matrix_unit():
    # v5p has 64 MiB and a 128-wide matrix unit, so 2176 is not rounded down to 2048.
    assert blocks.smart_grid(9450, 9450, tpu="v5p")[3] == (4736, 2176)
    assert blocks.smart_grid(9450, 9450, tpu="v6e") == blocks.smart_grid(9450, 9450, vmem_bytes=128 * MIB)
    assert quiet(Bench(), tpu="v4").results[0].bq == 2432
    with pytest.raises(tw.TilewrightError, match="not one"):
        quiet(Bench(), tpu="h100")


def test_local_lengths():
    assert blocks.local_tiled_seq_len(75601, "tokamax_ring", 8, 0) == 9451
    assert blocks.local_tiled_seq_len(75600, "ulysses_ring_custom_bidir", 8, 2) == 18900
    assert blocks.local_tiled_seq_len(75600, "flash", 8, 2) == 75600


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: blocks.padding_of(0, 128), "seq_len"),
        (lambda: blocks.full_axis_candidates(1000, step=100), "multiple of 128"),
        (lambda: blocks.local_tiled_seq_len(100, "ulysses_ring", 8, 3), "must divide"),
        (lambda: blocks.time_callable(int, iters=0), "iters"),
        (lambda: quiet(Bench(), mode="clever"), "unknown mode"),
        (lambda: quiet(Bench(), iters=-1), "iters"),
        (lambda: quiet(Bench(length=0)), "q_seq"),
        (lambda: quiet(Bench(), search_compute=True), "adaptive"),
        (lambda: quiet(Bench(), out_dir=__file__), "out_dir"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        call()
    assert isinstance(caught.value, tw.TilewrightError)


def test_time_callable_keeps_compilation_apart_and_times_the_wait(monkeypatch):
    now, costs = [0.0], iter([9.0, 5.0, 0.001, 0.003])
    monkeypatch.setattr(timer, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    mean, std, times, first = blocks.time_callable(
        lambda: next(costs), iters=2, warmup=2, sync=lambda pending: now.append(now.pop() + pending)
    )
    assert [mean, std, *times, first] == pytest.approx([2, 1, 1, 3, 9000])


def test_exceptions_are_recorded_and_the_csv_is_ordered(tmp_path):
    def outcome(bq, bkv):
        if bq == 9472:
            raise RuntimeError("RESOURCE_EXHAUSTED: scoped vmem")
        if bq == 4736:
            raise RuntimeError("Mosaic failed to compile a VMEM load\x1b[2J")
        return float("nan") if bq == 3200 else 1e4 - bq + bkv / 1e4

    result = quiet(Bench(outcome), out_dir=tmp_path / "new")
    assert {r.bq: r.status for r in result.results} == {
        9472: "oom",
        4736: "error",
        3200: "error",
        1408: "ok",
        768: "ok",
    }
    assert result.best.blocks == (1408, 7424, 7424)
    text = (tmp_path / "new" / "tile_size_grid_search.csv").read_text()
    rows = list(csv.reader(text.splitlines()))
    assert rows[0] == ["bq", "bkv", "bkv_compute", "status", "mean_ms", "std_ms", "compile_ms", "detail"]
    assert rows[1][:2] == ["1408", "7424"]
    assert [row[3] == "ok" for row in rows[1:]] == [True] * 6 + [False] * 9
    assert "\x1b" not in text


def test_full_mode_warns_and_logs_a_table():
    lines = []
    assert len(grid_search(Bench(length=600), mode="full", log=lines.append).results) == 9
    assert "Warning" in lines[0]
    assert "mean_ms" in lines[-2]
    assert "winner: bq=256 bkv=256" in lines[-1]


def test_ctrl_c_keeps_the_best_so_far():
    def outcome(bq, bkv):
        if bq == 3200:
            raise KeyboardInterrupt
        return bq + bkv / 1e4

    result = quiet(Bench(outcome))
    assert (result.interrupted, len(result.results), result.best.bq) == (True, 6, 4736)


def test_search_from_config():
    assert blocks.search_from_config(Bench(), {}) is None
    config = types.SimpleNamespace(enable_tile_search=True, tile_search_mode="full", tile_search_out="")
    assert blocks.search_from_config(Bench(length=256), config, log=len).mode == "full"


def test_the_module_prints_candidates(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["blocks", "9450"])
    runpy.run_module("tilewright.tuning.blocks", run_name="__main__")
    assert "15 candidates; the full grid has 1369" in capsys.readouterr().out


HOST = """
import json, sys, jax
from tilewright.tuning.blocks import *
index = int(sys.argv[2])
jax.distributed.initialize(sys.argv[1], 2, index, coordinator_bind_address=sys.argv[1])

class Bench(BlockBenchmark):
    def tiled_seq_lens(self): return 600, 256
    def vmem_bytes(self): return 1 << 26
    def run(self, bq, bkv, **options):
        if bq == 640 and index:
            raise ValueError("only here")
        if bq == 640 or (bq == 384 and not index):
            raise MemoryError
        return BenchResult(bq, bkv, bkv, "ok", bkv / 1000 + ({256: 1, 128: 3}, {256: 9, 128: 2.1})[index].get(bq, 0))

result = grid_search(Bench(), mode="adaptive", out_dir=sys.argv[3] + sys.argv[2], log=len)
print(json.dumps([result.best.csv_row(), [r.csv_row() for r in result.results]]))
"""


def test_two_hosts_agree(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()} | {"JAX_PLATFORMS": "cpu"}
    commands = [[sys.executable, "-c", HOST, address, index, tmp_path / "out"] for index in "01"]
    hosts = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in commands]
    try:
        first, second = (json.loads(host.communicate(timeout=120)[0].splitlines()[-1]) for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert first == second
    best, results = first
    assert (best["bq"], best["bkv"], best["mean_ms"]) == (128, 128, 3.128)
    assert {(row["bq"], row["status"]) for row in results} == {(640, "error"), (384, "oom"), (256, "ok"), (128, "ok")}
    assert [path.name for path in tmp_path.iterdir()] == ["out0"]


def test_the_jax_example_checks_and_ranks_real_kernels():
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "jax_attention_blocks.py")
    result = quiet(example["Attention"](200, 16, MIB), iters=1, max_configs=2)
    assert [r.status for r in result.results] == ["ok", "ok"]
    assert result.best.compile_ms > 0
