"""The errors of planning."""

from tilewright.errors import TilewrightError


class ModelError(TilewrightError, ValueError):
    """A model cannot be read, or its architecture is unknown."""


class PlanError(TilewrightError, ValueError):
    """A request cannot be planned, or a plan cannot be exported. A model that does not fit is not an error."""
