"""Random choices for a tuner to make. Each takes a decision to check, or None to draw one."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence

from tilewright.schedule.common import require


def categorical(draw: random.Random, count: int, weights: Sequence[float], decision: object) -> int:
    usable = all(isinstance(w, int | float) and 0 <= w < math.inf for w in weights) and sum(weights) > 0
    require(count == len(weights) and usable, "give one non-negative probability for each candidate")
    if decision is None:
        return draw.choices(range(count), weights)[0]
    require(
        isinstance(decision, int) and 0 <= decision < count,
        f"the decision must be an index below {count}, got {decision!r}",
    )
    assert isinstance(decision, int)
    return decision


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _factorise(draw: random.Random, number: int, parts: int, innermost: int) -> list[int]:
    factors = []
    for position in range(parts - 1):
        factors.append(draw.choice([d for d in _divisors(number) if position or innermost < 1 or d <= innermost]))
        number //= factors[-1]
    return [number, *reversed(factors)]


def tile(
    draw: random.Random,
    extent: int | None,
    parts: int,
    decision: object,
    *,
    innermost: int = -1,
    inner: tuple[int, int] = (0, 1),
) -> list[int]:
    """Factors that multiply to the extent. Those from position `inner[0]` on multiply to a multiple of `inner[1]`.

    For a symbolic extent the first factor is -1, which `split` reads as None.
    """
    position, multiple = inner
    require(1 <= parts <= 32 and 0 <= position < parts and multiple > 0, f"cannot draw {parts} factors")
    if decision is not None:
        given = list(decision) if isinstance(decision, list | tuple) else []
        valid = len(given) == parts and all(isinstance(f, int) for f in given) and all(f > 0 for f in given[1:])
        require(valid, f"the decision must be {parts} positive factors, got {decision!r}")
        rest = math.prod(given[1:])
        return [-(-extent // rest) if extent else -1, *given[1:]]
    if not extent:
        return [-1, *_factorise(draw, 64 * multiple, parts, innermost)[1:]]
    if position == 0:
        return _factorise(draw, extent, parts, innermost)
    share = draw.choice([d for d in _divisors(extent) if d % multiple == 0] or [multiple])
    return _factorise(draw, -(-extent // share), position, -1) + _factorise(draw, share, parts - position, innermost)
