"""Runs the host's part of a GPU kernel, which the compiler left as JSON, to list the launches for given sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.errors import ArgumentError, ScratchError
from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer, Const, Var, expression
from tilewright.ir.interpreter import evaluate
from tilewright.ir.stmt import PrimFunc
from tilewright.runtime.gpu.plans import ALIGNMENT, ErrorSlot, Plan, Scalar, Scratch, Step, TiledTensor, Tiles
from tilewright.runtime.size_format import read_size

_MOST_TILED = 2**31 - 1024
_MOST_SCRATCH_BYTES = 1 << 46


def constants_of(func: PrimFunc) -> list[Var]:
    """The variables that a call binds, in the order in which the JSON numbers them."""
    return [*func.sizes, *(param for param in func.params if isinstance(param, Var))]


class _Host:
    def __init__(self, func: PrimFunc, values: Mapping[Var, Any]) -> None:
        self.func = func
        self.values = {number: Const(values[var], var.dtype) for number, var in enumerate(constants_of(func))}
        self.steps: list[Step] = []
        self.scratch: dict[int, int] = {}
        self.sizes: list[tuple[str, int]] = []

    def constant(self, described: Any) -> Const:
        expr = expression(read_size(described, self.values))
        return Const(evaluate(expr, {}), expr.dtype)

    def value(self, described: Any) -> Any:
        return self.constant(described).value

    def buffer(self, described: Any) -> Buffer | Scratch:
        if isinstance(described, int):
            return self.func.buffers[described]
        key, name, width, count, *shape = described
        # The count may have wrapped, which the product of Python's integers cannot.
        least = width
        for size in shape:
            least *= self.value(size)
        if least > _MOST_SCRATCH_BYTES:
            raise ScratchError(f"the local buffer `{name}` needs {least / 2**30:,.0f} GiB of device memory")
        if (number := self.scratch.setdefault(key, len(self.sizes))) == len(self.sizes):
            self.sizes.append((name, 0))
        self.sizes[number] = (name, max(self.sizes[number][1], self.value(count) * width))
        return Scratch(number)

    def tiled(self, described: Sequence[Any]) -> TiledTensor:
        buffer, dtype, sizes, steps, box, swizzle = described
        shape, width = tuple(map(self.value, sizes)), dtypes.BYTES[dtype]
        strides = tuple(self.value(step) * width for step in steps)
        if min(shape) <= 0:
            shape, strides = (1,) * len(shape), (*[ALIGNMENT] * (len(shape) - 1), width)
        if max(shape) > _MOST_TILED:
            raise ArgumentError(f"a bulk copy takes axes of up to {_MOST_TILED:,} elements, got the shape {shape}")
        return TiledTensor(self.buffer(buffer), Tiles(shape, strides, tuple(box), swizzle))

    def run(self, steps: Sequence[Any]) -> None:
        for kind, *parts in steps:
            if kind == "launch":
                (entry,) = parts
                scalars = (Scalar(each.dtype, each.value) for each in map(self.constant, entry["scalars"]))
                maps = map(self.tiled, entry.get("maps", ()))
                arguments = (*map(self.buffer, entry["buffers"]), *scalars, *maps, *[ErrorSlot()] * entry["checks"])
                x, y, z = map(self.value, entry["grid"])
                self.steps.append(
                    Step(entry["name"], (x, y, z), tuple(entry["block"]), entry["shared_bytes"], arguments)
                )
            elif kind == "for":
                for position in range(self.value(parts[1])):
                    self.values[parts[0]] = Const(position)
                    self.run(parts[2])
            elif kind == "let":
                self.values[parts[0]] = self.constant(parts[1])
            else:
                self.run(parts[1] if self.value(parts[0]) else parts[2])


def plan_launches(func: PrimFunc, description: Sequence[Any], values: Mapping[Var, Any]) -> Plan:
    host = _Host(func, values)
    host.run(description)
    return Plan(tuple(host.steps), tuple(host.sizes))
