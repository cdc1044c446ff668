"""The library functions that a CPU runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from tilewright.backends.base import Backend
from tilewright.backends.library import AttentionSizes, Cases, ImageTiles, Library
from tilewright.hardware import CpuTarget, Target
from tilewright.intrinsics.bytes import byte_dot_for
from tilewright.kernels.attention import Attention
from tilewright.kernels.block_gemm import block_gemm_function
from tilewright.kernels.cpu_attention import attention_cases
from tilewright.kernels.formats import FORMATS
from tilewright.kernels.gemm import Gemm, panel_columns
from tilewright.kernels.integer_gemm import integer_types

_NARROW, _SHALLOW, _NARROW_COST = 192, 128, 0.25


def _fitted_columns(cpu: CpuTarget, dtype: str, n: int) -> int:
    """A register tile's width, or a narrower one if that saves more padding than it costs in loads."""
    usual, lanes = panel_columns(cpu, dtype), cpu.lanes(8 if dtype == "float64" else 4)
    return min(range(usual, 0, -lanes), key=lambda width: -(-n // width) * width * (1 + _NARROW_COST * lanes / width))


@dataclass(frozen=True)
class _Panels:
    cpu: CpuTarget

    @property
    def integer_types(self) -> tuple[str, str]:
        return integer_types(self.cpu)

    def columns(self, dtype: str, n: int | None, siblings: Sequence[Target]) -> int:
        cpus = (self.cpu, *cast(Sequence[CpuTarget], siblings))
        if n is not None and n <= _NARROW and dtype not in FORMATS:
            widths = {_fitted_columns(cpu, dtype, n) for cpu in cpus}
        else:
            widths = {panel_columns(cpu, dtype) for cpu in cpus}
        # Wider tiles read several narrow panels well, provided that a panel's row fills a cache line.
        return min(max(widths), max(min(widths), self.cpu.line_bytes // (8 if dtype == "float64" else 4)))

    def sized(self, spec: Gemm, n: int, k: int) -> Gemm:
        """Most products share a kernel for any sizes. One that is narrow or shallow gets its own."""
        is_narrow = spec.panel != panel_columns(self.cpu, spec.weight_dtype) and n <= _NARROW
        return replace(spec, n=n if is_narrow else "n", k=k if k <= _SHALLOW or is_narrow else "k")


class CpuLibrary(Library):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._cpu = cpu = cast(CpuTarget, backend.target)
        self.panels = _Panels(cpu)
        self.image_tiles = ImageTiles(cpu.lanes(4), 7 if cpu.vector_registers > 16 else 4)

    def gemm(self, spec: Gemm) -> Cases:
        dot = byte_dot_for(self._cpu)
        takes_unsigned = bool(dot and dot.takes_any_unsigned)
        if form := FORMATS.get(spec.weight_dtype):
            return self.by_sizes(block_gemm_function(replace(spec, lift=128 * (form.signed and takes_unsigned))))
        cases = super().gemm(spec)
        if spec.dtype == "int8" and takes_unsigned:
            # Only many rows repay the pass that sums the columns.
            return (*cases[:-1], super().gemm(replace(spec, lift=128))[-1])
        return cases

    def attention(self, spec: Attention, sizes: AttentionSizes, threads: int) -> Cases:
        return attention_cases(spec, self._cpu, threads)
