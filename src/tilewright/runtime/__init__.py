"""Loads object code, binds arguments and launches kernels."""
