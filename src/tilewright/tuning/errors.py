"""The error of the searches, and checks of their numeric settings."""

from __future__ import annotations

import math
import numbers

from tilewright.errors import TilewrightError


class TuningError(TilewrightError, ValueError):
    """A search was given a setting that it cannot use."""


def require_counts(*, least: int = 1, **values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            wanted = "a positive whole number" if least == 1 else f"a whole number of at least {least}"
            raise TuningError(f"{name} must be {wanted}, got {value!r}")


def require_amounts(**values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
            raise TuningError(f"{name} must be a positive, finite number, got {value!r}")
