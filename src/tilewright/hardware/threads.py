"""How many threads this process should run."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

from tilewright.errors import TargetError

MAX_THREADS = 256


def cgroup_folders(controller: str, root: Path = Path("/")) -> list[Path]:
    """The folders whose limits apply to this process, under either version of cgroups."""
    mount = root / "sys/fs/cgroup"
    folders = [mount, mount / controller]
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                folders += [mount / controllers / part for part in (own, *own.parents)]
    return list(dict.fromkeys(folders))


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest cgroup limit on processor time, in cores."""
    quotas = []
    for folder in cgroup_folders("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas += [quota / period] * (quota > 0)
    return min(quotas, default=None)


def thread_count() -> int:
    """`TILEWRIGHT_NUM_THREADS` if it is set; else the cores that affinity and the cgroup quota allow."""
    if chosen := os.environ.get("TILEWRIGHT_NUM_THREADS", "").strip():
        if not chosen.isdecimal() or not 1 <= int(chosen) <= MAX_THREADS:
            raise TargetError(f"TILEWRIGHT_NUM_THREADS must be a whole number from 1 to {MAX_THREADS}, got {chosen!r}")
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, math.ceil(cpu_quota() or cores), MAX_THREADS)
