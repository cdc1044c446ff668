"""A kernel as a JAX function: arrays in, new arrays out."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilewright.analysis.accesses import Access, Context, accesses
from tilewright.analysis.dependence import is_written_first
from tilewright.driver.kernel import Kernel
from tilewright.errors import ArgumentError
from tilewright.integrations.jax.handler import target_name
from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer, Load, Var
from tilewright.ir.interpreter import evaluate
from tilewright.ir.stmt import PrimFunc, variables
from tilewright.runtime.arguments import checked

Shape = tuple[int, ...]


def function(kernel: Kernel) -> Callable[..., Any]:
    """Wrap a CPU kernel for use in `jax.jit` and `shard_map`. It runs on XLA's own buffers.

    The function takes the parameters that the kernel does not write, and returns those that it does: one array, or a
    tuple. Their shapes follow from the inputs', or else from `out_shape` (a shape, or one for each output). Given
    every parameter, it starts the outputs from those values, and updates them in place when XLA may.
    """
    if not isinstance(kernel, Kernel):
        raise ArgumentError(f"expected a kernel from tw.jit or tw.compile, got {type(kernel).__name__}")
    if not kernel.func.outputs:
        raise ArgumentError(f"`{kernel.func.name}` writes no buffer, so it has nothing to return")
    target_name(kernel)  # a kernel that cannot run here is refused now

    def call(*arguments: Any, out_shape: Shape | Sequence[Shape] | None = None) -> Any:
        return call_kernel(kernel, arguments, out_shape)

    call.__name__ = call.__qualname__ = kernel.func.name
    return call


def call_kernel(kernel: Kernel, arguments: Sequence[Any], out_shape: Any, *, overwrites: bool = False) -> Any:
    """`overwrites` vouches that the kernel needs no first values for its outputs, which saves proving it."""
    func = kernel.func
    inputs = [param for param in func.params if param not in func.outputs]
    if len(arguments) not in (len(inputs), len(func.params)):
        raise ArgumentError(
            f"`{func.name}` expected {len(inputs)} arguments ({', '.join(param.name for param in inputs)}), "
            f"or {len(func.params)} with the first values of its outputs, got {len(arguments)}"
        )
    given = dict(zip(inputs if len(arguments) == len(inputs) else func.params, arguments, strict=True))
    models = {param: _model(param, value) for param, value in given.items()}
    if len(given) == len(inputs):
        for buffer, shape in zip(func.outputs, _output_shapes(func, models, out_shape), strict=True):
            models[buffer] = _hollow(shape, dtypes.NUMPY[buffer.dtype])
    values, _ = checked(func, [models[param] for param in func.params])
    types = [jax.ShapeDtypeStruct(models[buffer].shape, _enabled(buffer)) for buffer in func.outputs]
    operands = [_scalar(p, given[p], values[p]) if isinstance(p, Var) else given[p] for p in inputs]
    aliases = {}
    for number, (buffer, kind) in enumerate(zip(func.outputs, types, strict=True)):
        if buffer in given or not (overwrites or _is_overwritten(func, buffer)):
            aliases[len(operands)] = number
            operands.append(given[buffer] if buffer in given else jnp.zeros(kind.shape, kind.dtype))
    call = jax.ffi.ffi_call(target_name(kernel), types, vmap_method="sequential", input_output_aliases=aliases)
    results = call(*operands)
    return results[0] if len(results) == 1 else tuple(results)


def _enabled(buffer: Buffer) -> Any:
    dtype = dtypes.NUMPY[buffer.dtype]
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ArgumentError(f"parameter `{buffer.name}` is {dtype}, which JAX holds only with jax_enable_x64")
    return dtype


def _hollow(shape: Shape, dtype: Any) -> Any:
    """An array that has a shape and a type, for checking. It has no memory behind it and must not be read."""
    return np.lib.stride_tricks.as_strided(np.empty(1, dtype), shape, [1] * len(shape))


def _model(param: Buffer | Var, value: Any) -> Any:
    """A stand-in for an argument, which the checks of an ordinary call accept or refuse."""
    if isinstance(param, Buffer):
        _enabled(param)
        if not isinstance(value, jax.Array | np.ndarray | np.generic) or jax.dtypes.issubdtype(
            value.dtype, jax.dtypes.extended
        ):
            raise ArgumentError(f"parameter `{param.name}`: expected an array of numbers, got {type(value).__name__}")
        return _hollow(value.shape, value.dtype)
    if not isinstance(value, jax.core.Tracer):
        return value
    wanted = dtypes.NUMPY[param.dtype]
    fits = not jnp.iscomplexobj(value) if dtypes.is_float(param.dtype) else np.can_cast(value.dtype, wanted)
    if value.shape or not fits:
        raise ArgumentError(
            f"parameter `{param.name}`: expected a scalar of type {param.dtype}, got {value.dtype}{list(value.shape)}"
        )
    return _Traced()


class _Traced(int):
    """Zero, in place of a scalar that is known only at run time."""


def _output_shapes(func: PrimFunc, models: dict[Buffer | Var, Any], out_shape: Any) -> list[Shape]:
    if out_shape is not None:
        shapes = [out_shape] if len(func.outputs) == 1 else out_shape
        if not (isinstance(shapes, tuple | list) and len(shapes) == len(func.outputs) and all(map(_is_shape, shapes))):
            names = ", ".join(f"`{buffer.name}`" for buffer in func.outputs)
            raise ArgumentError(f"expected out_shape to give the shape of {names}, got {out_shape!r}")
        return list(map(tuple, shapes))
    known: dict[Var, Any] = {}
    for param, model in models.items():
        if isinstance(param, Var):
            if np.ndim(model) == 0 and np.asarray(model).dtype.kind in "iu" and not isinstance(model, _Traced):
                known[param] = int(model)
        elif model.ndim != len(param.shape):
            raise ArgumentError(f"parameter `{param.name}`: expected shape {param.shape}, got {model.shape}")
        else:
            known = {s: n for s, n in zip(param.shape, model.shape, strict=True) if isinstance(s, Var)} | known
    for buffer in func.outputs:
        if unknown := sorted(var.name for var in variables(*buffer.shape) - known.keys()):
            raise ArgumentError(
                f"the inputs do not give `{unknown[0]}` in the shape of `{buffer.name}`",
                hint="Pass out_shape. A scalar that is a size must not be traced.",
            )
    return [tuple(max(int(evaluate(size, known)), 0) for size in buffer.shape) for buffer in func.outputs]


def _is_shape(shape: Any) -> bool:
    return isinstance(shape, tuple | list) and all(isinstance(n, int | np.integer) and n >= 0 for n in shape)


def _scalar(param: Var, value: Any, number: Any) -> Any:
    """A scalar in one of the forms that `handler.ll` reads."""
    real = dtypes.is_float(param.dtype)
    if not isinstance(value, jax.core.Tracer):
        return np.frombuffer(struct.pack("=d", number) if real else struct.pack("=Q", number % 2**64), np.uint32)
    if real:
        value = value.astype(jax.dtypes.canonicalize_dtype(dtypes.NUMPY[param.dtype]))
    if value.dtype.itemsize == 8:
        return value
    if value.dtype == np.uint32:
        return jnp.stack([value, jnp.zeros_like(value)])
    return value.astype(np.float32 if real else np.int32)


@cache
def _is_overwritten(func: PrimFunc, buffer: Buffer) -> bool:
    """Whether the kernel provably writes every element, and before it reads it. Other outputs start as zeros."""
    found = accesses(func, [buffer])
    indices, everywhere = tuple(Var(f"i{axis}") for axis in range(len(buffer.shape))), Context()
    for index, size in zip(indices, buffer.shape, strict=True):
        everywhere = everywhere.with_loop(index, size)
    afterwards = Access(Load(buffer, indices), False, everywhere, ((0, len(func.body)),), func.body[-1])
    writes = [access for access in found if access.is_write]
    return all(is_written_first(read, writes, 0) for read in (afterwards, *found) if not read.is_write)
