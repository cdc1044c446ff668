"""Keeping the processes of a `jax.distributed` job in step, so that all of them run and choose the same blocks."""

from __future__ import annotations

import importlib
import json
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.tuning.blocks.benchmark import STATUSES, BenchResult

_MESSAGE_BYTES = 4096
_TIMINGS = ("mean_ms", "std_ms", "compile_ms")


class Hosts:
    """The processes of this job. Without `jax.distributed` there is one, and JAX is not touched."""

    def __init__(self) -> None:
        jax = sys.modules.get("jax")
        self.count, self.index = 1, 0
        if jax is not None and jax.distributed.is_initialized():
            self.count, self.index = jax.process_count(), jax.process_index()

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, by index. None returns before all have called, so this is also a barrier."""
        if self.count == 1:
            return [value]
        # As bytes, because JAX would round times to float32.
        message = np.frombuffer(json.dumps(value).encode().ljust(_MESSAGE_BYTES), np.uint8)
        rows = importlib.import_module("jax.experimental.multihost_utils").process_allgather(message)
        return [json.loads(row.tobytes()) for row in np.asarray(rows)]

    def agree(self, result: BenchResult) -> BenchResult:
        """The worst status and the longest times on any host."""
        if self.count == 1:
            return result
        own = {name: None if (value := getattr(result, name)) is None else float(value) for name in _TIMINGS}
        reports = self.gather({"status": result.status, "detail": str(result.detail)[:300], **own})
        index, worst = max(enumerate(reports), key=lambda each: STATUSES.index(each[1]["status"]))
        if worst["status"] != "ok":
            return BenchResult(*result.blocks, worst["status"], detail=f"host {index}: {worst['detail']}".rstrip(": "))
        mean, std, first = (max((r[name] for r in reports if r[name] is not None), default=None) for name in _TIMINGS)
        return replace(result, mean_ms=mean, std_ms=std, compile_ms=first)
