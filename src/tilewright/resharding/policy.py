"""What a caller asks of a move."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from tilewright.resharding.errors import ReshardError

Method = Literal["auto", "native", "planned"]


@dataclass(frozen=True)
class Policy:
    """`independent` forbids sharing memory with the source. `may_stage` lets "auto" put a CPU array on the host."""

    method: Method
    donate: bool
    independent: bool
    cache: bool = False
    may_stage: bool = True

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise ReshardError(f'expected method "auto", "native" or "planned", got {self.method!r}')
