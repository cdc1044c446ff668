"""Tilewright inside other frameworks. Each module needs its extra; this package imports none of them."""
