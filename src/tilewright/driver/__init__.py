"""Strings the stages together: `compile`, `jit` and `interpret`."""
