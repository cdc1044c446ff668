"""What can go wrong in a redistribution."""

from __future__ import annotations

import importlib

from tilewright.errors import TilewrightError


class ReshardError(TilewrightError, ValueError):
    """A sharding, a tree or a saved plan is not usable."""


class MissingExtraError(TilewrightError, ImportError):
    """JAX, or another package of the `jax` extra, is not installed."""


def require(package: str, user: str) -> None:
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise MissingExtraError(
            f"{user} needs {package}, which cannot be imported: {error}",
            hint="Install the extra: pip install 'tilewright[jax]'",
        ) from error
