"""The instructions that sum products of four neighbouring bytes into each 32-bit lane."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.hardware import CpuTarget

DEPTH = 4


@dataclass(frozen=True)
class ByteDot:
    """With `widen`, the instruction sums pairs in 16 bits, and that second one sums those in 32."""

    lanes: int
    feature: str
    instruction: str
    widen: str | None = None
    #: Without it, the first operand is signed too.
    unsigned: bool = True

    @property
    def takes_any_unsigned(self) -> bool:
        return self.unsigned and not self.widen


# Best first.
_INSTRUCTIONS = (
    ByteDot(16, "avx512vnni", "llvm.x86.avx512.vpdpbusd.512"),
    ByteDot(16, "avx512bw", "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    ByteDot(8, "avxvnni", "llvm.x86.avx512.vpdpbusd.256"),
    ByteDot(8, "avx2", "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    ByteDot(4, "ssse3", "llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.sse2.pmadd.wd"),
    ByteDot(4, "dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8", unsigned=False),
)
SIGN_INSTRUCTIONS = {8: "llvm.x86.avx2.psign.b", 4: "llvm.x86.ssse3.psign.b.128"}
"""By the lanes of a dot product: what gives some bytes the signs of others."""


def byte_dot_for(cpu: CpuTarget, lanes: int | None = None) -> ByteDot | None:
    """The best instruction that a CPU has, of those that divide this many lanes."""
    usable = (each for each in _INSTRUCTIONS if each.feature in cpu.features)
    return next((each for each in usable if lanes is None or lanes % each.lanes == 0), None)
