"""`compile`, `jit` and `interpret`."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any, overload

from tilewright.analysis.allocation import place_all
from tilewright.analysis.safety import broken_promise, check_program
from tilewright.codegen import native
from tilewright.codegen.cpu import emit_module
from tilewright.driver.kernel import Artifact, Kernel, symbol_of
from tilewright.errors import CompileError
from tilewright.hardware import CpuTarget, cpu_target, thread_count
from tilewright.ir import interpreter
from tilewright.ir.cursor import loops
from tilewright.ir.stmt import Alloc, PrimFunc, function_of, walk
from tilewright.lowering import lower
from tilewright.runtime.arguments import in_order, prepared
from tilewright.script import prim_func
from tilewright.store import cache as disk


def _checked(func: PrimFunc) -> PrimFunc:
    """The function with its local buffers in place, once its accesses and its loops' kinds have passed."""
    check_program(func)
    func = place_all(func, [stmt.buffer for stmt in walk(func.body) if isinstance(stmt, Alloc)])
    for loop in loops(func):
        if dependence := broken_promise(loop):
            raise CompileError(
                f"loop `{loop.stmt.var.name}` cannot be {loop.stmt.kind}: {dependence}", dependence.write.span
            )
    return func


def _build(func: PrimFunc, cpu: CpuTarget, mode: object, schedule: Callable[[], tuple[PrimFunc, str]]) -> Kernel:
    """The kernel from the disk cache, or else from `schedule`, which gives the function to compile and its origin."""
    # The cache names a source line by its place in this list, so that moving a function in its file keeps the entry.
    spans = [None, *(stmt.span for stmt in walk(func.body))]
    key = disk.key_of(cpu, mode, func.script())
    if (entry := disk.read(key)) is None:
        scheduled, explanation = schedule()
        lowered = lower(scheduled, cpu)
        code = native.object_code(emit_module(lowered.func, func.outputs, cpu, symbol_of(func)), cpu)
        checks = [(c.buffer, c.axis, spans.index(c.span) if c.span in spans else 0) for c in lowered.checks]
        entry = {"checks": checks, "explanation": explanation}, code
        disk.write(key, *entry)
    description, code = entry
    located = tuple((buffer, axis, spans[line]) for buffer, axis, line in description["checks"])
    return Kernel(func, cpu, Artifact(code, located, description["explanation"]), lambda: schedule()[0])


def compile(program: object, target: str | CpuTarget = "cpu") -> Kernel:
    """Compile a function, a module or a schedule exactly as it is scheduled."""
    func = function_of(program)
    return _build(func, cpu_target(target), "as scheduled", lambda: (_checked(func), "compiled exactly as scheduled"))


@overload
def jit(program: object, target: str | CpuTarget = "cpu") -> Kernel: ...
@overload
def jit(*, target: str | CpuTarget = "cpu") -> Callable[[object], Kernel]: ...
def jit(program: object = None, target: str | CpuTarget = "cpu") -> Kernel | Callable[[object], Kernel]:
    """Schedule a function automatically and compile it. As a decorator it needs no `@T.prim_func` beneath it."""
    from tilewright.autoschedule import plan_schedule

    if program is None:
        return lambda function: jit(function, target)
    func = prim_func(program) if isinstance(program, FunctionType) else function_of(program)
    cpu, threads = cpu_target(target), thread_count()

    def schedule() -> tuple[PrimFunc, str]:
        _checked(func)
        scheduled, notes = plan_schedule(func, cpu, threads)
        return scheduled.func, "\n".join(notes)

    return _build(func, cpu, ("automatic", threads), schedule)


def interpret(program: object, *arguments: Any, **keywords: Any) -> None:
    """Run a function by the reference semantics, one element at a time. Local buffers start as NaN or 0xA5 bytes."""
    func = function_of(program)
    with prepared(func, in_order(func, arguments, keywords)) as (usable, sizes):
        interpreter.run(func, usable, sizes)
