"""Find the query and key block sizes of someone else's attention kernel, under a limit of on-chip memory."""

from tilewright.tuning.blocks.benchmark import BenchResult, BlockBenchmark, time_callable
from tilewright.tuning.blocks.candidates import (
    MXU_TILE,
    VPU_LANE,
    Padding,
    bkv_candidates,
    block_for_count,
    bq_candidates,
    full_axis_candidates,
    full_grid,
    local_tiled_seq_len,
    padding_of,
    smart_grid,
    vmem_bkv_ceiling,
    vmem_bq_ceiling,
)
from tilewright.tuning.blocks.search import SearchResult, grid_search, search_from_config

__all__ = [
    "MXU_TILE",
    "VPU_LANE",
    "BenchResult",
    "BlockBenchmark",
    "Padding",
    "SearchResult",
    "bkv_candidates",
    "block_for_count",
    "bq_candidates",
    "full_axis_candidates",
    "full_grid",
    "grid_search",
    "local_tiled_seq_len",
    "padding_of",
    "search_from_config",
    "smart_grid",
    "time_callable",
    "vmem_bkv_ceiling",
    "vmem_bq_ceiling",
]
