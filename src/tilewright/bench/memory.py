"""How much memory attention needs beside its arrays."""

from __future__ import annotations

import ctypes
import subprocess
import sys
from pathlib import Path

from tilewright import ops
from tilewright.bench.cases import Case


def _resident_bytes() -> int:
    return int(Path("/proc/self/smaps_rollup").read_text().partition("Anonymous:")[2].split()[0]) * 1024


def attention_memory(length: int) -> int | None:
    """For one head, in a new process, which has no scratch memory yet. None where the system cannot say."""
    run = subprocess.run([sys.executable, "-m", __name__, str(length)], capture_output=True, text=True, check=False)
    return None if run.returncode else int(run.stdout)


if __name__ == "__main__":
    q, k, v = Case("attention", (1, int(sys.argv[1]), 64)).inputs()
    out = q.copy()
    ops.attention(q[:, :, :1], k[:, :, :1], v[:, :, :1])
    # Freed memory that is still resident would hide what the call takes.
    ctypes.CDLL(None).malloc_trim(0)
    before = _resident_bytes()
    # A thread keeps its scratch memory after the call.
    ops.attention(q, k, v, out=out)
    print(max(_resident_bytes() - before, 0))
