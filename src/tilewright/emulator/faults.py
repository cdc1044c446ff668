"""What the emulator raises."""

from __future__ import annotations

from typing import Literal

from tilewright.errors import Span, TilewrightError

FaultKind = Literal["race", "unwritten", "bounds", "misaligned", "divergence", "trap"]


class UnsupportedPtx(TilewrightError, ValueError):
    """The text is not PTX, or has an instruction that the emulator does not know. Nothing was run."""


class KernelFault(TilewrightError, RuntimeError):
    """A running kernel did something whose result on a GPU is undefined. `other` is the earlier line of a race."""

    def __init__(
        self, kind: FaultKind, message: str, span: Span | None = None, other: Span | None = None, hint: str = ""
    ) -> None:
        super().__init__(message, span, "\n  ".join(str(part) for part in (other, hint) if part))
        self.kind = kind
        self.other = other
