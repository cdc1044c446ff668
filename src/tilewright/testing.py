"""Assertions for tests of kernels and schedules."""

from __future__ import annotations

import json

from tilewright.ir.equality import first_difference
from tilewright.ir.stmt import Module, function_of
from tilewright.schedule import Schedule, Trace

__all__ = ["assert_structural_equal", "verify_trace_roundtrip"]


def assert_structural_equal(a: object, b: object) -> None:
    """Assert that two functions or modules are the same program, or point at their first difference."""
    if isinstance(a, Module) and isinstance(b, Module):
        if set(a) != set(b):
            raise AssertionError(f"the modules have different functions: {list(a)} against {list(b)}")
        for name in a:
            assert_structural_equal(a[name], b[name])
    elif (difference := first_difference(function_of(a), function_of(b))) is not None:
        raise AssertionError(f"the functions differ in {difference}")


def verify_trace_roundtrip(sch: Schedule, mod: object, *, debug_mask: str | int = "all") -> Schedule:
    """Assert that the trace, replayed on `mod` from JSON and from its Python text, gives the same IR and trace."""
    from_json, from_python = (Schedule(mod, debug_mask=debug_mask) for _ in range(2))
    Trace.apply_json_to_schedule(json.dumps(sch.trace.as_json()), from_json)
    exec(str(sch.trace), {"sch": from_python})
    for replayed in (from_json, from_python):
        assert_structural_equal(sch.mod, replayed.mod)
        if str(replayed.trace) != str(sch.trace):
            raise AssertionError(f"the replayed trace differs:\n{sch.trace}\nagainst\n{replayed.trace}")
    return from_json
