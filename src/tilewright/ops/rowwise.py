"""`softmax`, `rms_norm` and `layer_norm`: a row comes from memory once, and its later passes find it in the cache."""

from __future__ import annotations

import math
import numbers
from functools import cache, lru_cache

from tilewright.driver.kernel import Kernel
from tilewright.errors import ArgumentError
from tilewright.hardware import GpuTarget, cpu_target
from tilewright.ir import dtypes
from tilewright.ops.formulas import decay
from tilewright.ops.gpu.dispatch import gpu_for, run_on_gpu
from tilewright.ops.gpu.rows import rows_launch
from tilewright.ops.launch import (
    PLANS_KEPT,
    Array,
    Launch,
    Shape,
    array,
    build,
    mismatch,
    run,
    type_name,
    working_type,
)
from tilewright.runtime.tracing import custom_ops, is_traced

_HEADER = """
def {name}(x: T.Buffer((m, n), dtype, strides=("x_step", 1)), {vectors}
        out: T.Buffer((m, n), dtype, strides=("out_step", 1)){scalars}):
    T.func_attr({{"stream_outputs": streams}})
    for i in T.parallel(m):"""
_BODIES = {
    "softmax": """
        peaks = T.alloc_buffer((span,), work)
        for c in T.vectorized(span):
            peaks[c] = T.min_value(work)
        for part in range(n // span):
            for c in T.vectorized(span):
                # One instruction, where T.max takes three. A NaN reaches the result through its share.
                candidate, best = T.cast(x[i, part * span + c], work), peaks[c]
                peaks[c] = candidate if candidate > best else best
        largest = T.min_value(work)
        for c in T.vectorized(span):
            largest = T.max(largest, peaks[c])
        for j in T.vectorized(n % span):
            largest = T.max(largest, T.cast(x[i, n // span * span + j], work))
        shift = largest
        total = T.cast(0, work)
        wide = out if in_place else T.alloc_buffer((n,), work)
        for j in T.vectorized(n):
            T.prefetch(x[i + 1, j])
            share = decay(T.cast(x[i, j], work) - shift)
            wide[(i, j) if in_place else j] = share
            total += share
        factor = 1 / total
        for j in T.vectorized(n):
            out[i, j] = wide[(i, j) if in_place else j] * factor
""",
    "rms_norm": """
        squares = T.cast(0, work)
        for j in T.vectorized(n):
            squares += T.cast(x[i, j], work) * T.cast(x[i, j], work)
        factor = T.cast(T.rsqrt(T.float64(squares) / T.float64(n) + eps), work)
        for j in T.vectorized(n):
            T.prefetch(x[i + 1, j])
            scaled = T.cast(x[i, j], work) * factor
            out[i, j] = scaled * T.cast(weight[j], work) if has_weight else scaled
""",
    # The second pass also sums what rounding left of the mean, so a mean far above the spread costs no accuracy.
    "layer_norm": """
        inverse = 1 / T.float64(n)
        total = T.cast(0, work)
        for j in T.vectorized(n):
            total += T.cast(x[i, j], work)
        mean = T.cast(total * inverse, work)
        offsets = T.cast(0, work)
        squares = T.cast(0, work)
        for j in T.vectorized(n):
            offset = T.cast(x[i, j], work) - mean
            offsets += offset
            squares += offset * offset
        rest = offsets * inverse
        factor = T.cast(T.rsqrt(T.max(squares * inverse - rest * rest, 0.0) + eps), work)
        correction = T.cast(-rest * factor, work)
        for j in T.vectorized(n):
            T.prefetch(x[i + 1, j])
            normal = (T.cast(x[i, j], work) - mean) * factor + correction
            scaled = normal * T.cast(weight[j], work) if has_weight else normal
            out[i, j] = scaled + T.cast(bias[j], work) if has_bias else scaled
""",
}


@cache
def row_kernel(name: str, dtype: str, weight: str | None, bias: str | None, *, streams: bool) -> Kernel:
    """With `streams`, the result goes past the caches, which saves reading its memory first."""
    vectors = "".join(f"{v}: T.Buffer((n,), '{kind}'), " for v, kind in (("weight", weight), ("bias", bias)) if kind)
    header = _HEADER.format(name=name, vectors=vectors, scalars="" if name == "softmax" else ", eps: T.float64")
    cpu, work = cpu_target("cpu"), working_type(dtype)
    constants = {"dtype": dtype, "work": work, "has_weight": weight, "has_bias": bias, "decay": decay}
    shape = {"span": 4 * cpu.lanes(dtypes.BYTES[work]), "streams": streams, "in_place": dtype == work and not streams}
    return build(header + _BODIES[name], "m n", constants | shape, cpu)


@lru_cache(PLANS_KEPT)
def plan_rows(
    name: str,
    x: tuple[Shape, object],
    weight: tuple[Shape, object] | None = None,
    bias: tuple[Shape, object] | None = None,
    eps: float = 0.0,
    gpu: GpuTarget | None = None,
) -> Launch:
    """`name` is the operator's. Each array is given as (shape, dtype)."""
    shape, dtype = tuple(x[0]), type_name(name, "x", x[1])
    if not shape:
        raise ArgumentError(f"{name}: `x` has shape (); expected at least one axis")
    kinds = []
    for label, vector in (("weight", weight), ("bias", bias)):
        kinds.append(kind := type_name(name, label, vector[1]) if vector else None)
        if vector and vector[0] != shape[-1:]:
            raise mismatch(name, "shape", "expected [..., n] and [n]", x=shape, **{label: vector[0]})
        if kind not in (None, dtype, working_type(dtype)):
            raise mismatch(name, "dtype", "they must be equal, or half precision and float32", x=dtype, **{label: kind})
    scalars = () if name == "softmax" else (eps,)
    if gpu:
        return rows_launch(name, shape, dtype, tuple(kinds), scalars, gpu)
    # Both are compiled at once, so that no later size waits.
    cached, streamed = (row_kernel(name, dtype, *kinds, streams=streams) for streams in (False, True))
    kernel = streamed if math.prod(shape) * dtypes.BYTES[dtype] > cpu_target("cpu").l3_bytes else cached
    if len(shape) == 2:
        return Launch(kernel, shape, dtype, scalars)
    matrix = math.prod(shape[:-1]), shape[-1]
    return Launch(kernel, shape, dtype, scalars, ((0, None, matrix),), matrix)


def _normalise(name: str, x: Array, weight: Array | None, bias: Array | None, eps: float, out: Array | None) -> Array:
    if not ((type(eps) is float or isinstance(eps, numbers.Real)) and eps >= 0):
        raise ArgumentError(f"{name}: `eps` is {eps!r:.40}; expected a number that is not negative")
    inputs = [x := array("x", x)]
    if weight is not None:
        inputs.append(weight := array("weight", weight))
    if bias is not None:
        inputs.append(bias := array("bias", bias))
    launch = plan_rows(
        name,
        (x.shape, x.dtype),
        None if weight is None else (weight.shape, weight.dtype),
        None if bias is None else (bias.shape, bias.dtype),
        float(eps),
        gpu := gpu_for(x),
    )
    return (run_on_gpu if gpu else run)(name, launch, inputs, out)


def softmax(x: Array, *, out: Array | None = None) -> Array:
    """`exp(x) / sum(exp(x))` along the last axis."""
    if is_traced():
        return custom_ops().trace_operator(softmax, x, out=out)
    x = array("x", x)
    if gpu := gpu_for(x):
        return run_on_gpu("softmax", plan_rows("softmax", (x.shape, x.dtype), gpu=gpu), [x], out)
    return run("softmax", plan_rows("softmax", (x.shape, x.dtype)), [x], out)


def rms_norm(x: Array, weight: Array | None, eps: float = 1e-6, *, out: Array | None = None) -> Array:
    """`x / sqrt(mean(x**2) + eps) * weight` along the last axis."""
    if is_traced():
        return custom_ops().trace_operator(rms_norm, x, weight, eps, out=out)
    return _normalise("rms_norm", x, weight, None, eps, out)


def layer_norm(
    x: Array, weight: Array | None, bias: Array | None, eps: float = 1e-5, *, out: Array | None = None
) -> Array:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis."""
    if is_traced():
        return custom_ops().trace_operator(layer_norm, x, weight, bias, eps, out=out)
    return _normalise("layer_norm", x, weight, bias, eps, out)
