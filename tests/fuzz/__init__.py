"""A differential fuzzer: random programs, random schedules and awkward sizes, against the interpreter."""
