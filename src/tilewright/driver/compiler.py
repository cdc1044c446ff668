"""`compile`, `jit` and `interpret`."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any, overload

from tilewright.driver.kernel import Kernel
from tilewright.driver.recipes import Recipe, tuned_recipes
from tilewright.driver.sized import SizedKernel
from tilewright.hardware import CpuTarget, cpu_target, thread_count
from tilewright.ir import interpreter
from tilewright.ir.stmt import PrimFunc, function_of
from tilewright.runtime.arguments import in_order, prepared
from tilewright.script import prim_func
from tilewright.store.records import results_for


def plain_function(program: object) -> PrimFunc:
    """As `function_of`, but a Python function needs no `@T.prim_func`."""
    return prim_func(program) if isinstance(program, FunctionType) else function_of(program)


def compile(program: object, target: str | CpuTarget = "cpu") -> Kernel:
    """Compile a function, a module or a schedule exactly as it is scheduled."""
    return Recipe(function_of(program), cpu_target(target)).kernel()


@overload
def jit(program: object, target: str | CpuTarget = "cpu") -> Kernel: ...
@overload
def jit(*, target: str | CpuTarget = "cpu") -> Callable[[object], Kernel]: ...
def jit(program: object = None, target: str | CpuTarget = "cpu") -> Kernel | Callable[[object], Kernel]:
    """Compile a function by its stored tuning result, or else its automatic schedule.

    As a decorator it needs no `@T.prim_func` beneath it.
    """
    if program is None:
        return lambda function: jit(function, target)
    func, cpu, threads = plain_function(program), cpu_target(target), thread_count()
    general, sized = tuned_recipes(func, cpu, threads, results_for(func, cpu, threads))
    if not sized:
        return general.kernel()
    variants = [(recipe.stored[0].key.sizes, recipe.kernel) for recipe in sized]
    return SizedKernel(func, cpu, general.artifact(), general.scheduled, variants)


def interpret(program: object, *arguments: Any, **keywords: Any) -> None:
    """Run a function by the reference semantics, one element at a time. Local buffers start as NaN or 0xA5 bytes."""
    func = function_of(program)
    with prepared(func, in_order(func, arguments, keywords)) as (usable, sizes):
        interpreter.run(func, usable, sizes)
