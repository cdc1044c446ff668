"""`linear` and `matmul`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from tilewright.backends import backend_for
from tilewright.driver.kernel import Kernel
from tilewright.driver.variants import library_kernel, operator, select, until_tuned
from tilewright.errors import ArgumentError
from tilewright.hardware import Target, cpu_target
from tilewright.ir import dtypes
from tilewright.kernels.formats import FORMATS
from tilewright.kernels.formulas import ACTIVATIONS
from tilewright.kernels.gemm import Gemm, panel_columns
from tilewright.ops.devices import device_for, emulation, run_on_device
from tilewright.ops.launch import Array, Launch, Shape, array, is_transposed, mismatch, run, type_name
from tilewright.ops.packing import PackedWeight
from tilewright.runtime.recycling import LEAST_BYTES
from tilewright.runtime.tracing import custom_ops, is_traced


def check_activation(operator: str, activation: object) -> None:
    if not (isinstance(activation, str | None) and activation in ACTIVATIONS):
        known = ", ".join(filter(None, ACTIVATIONS))
        raise ArgumentError(f"{operator}: unknown activation {activation!r:.40}; expected one of {known}")


def _kernel(spec: Gemm, target: Target, m: int) -> Kernel:
    return library_kernel(select(backend_for(target).library.gemm(spec), m=m), target)


@until_tuned
def plan_linear(
    x: tuple[Shape, object],
    weight: tuple[Shape, object],
    bias: tuple[Shape, object] | None = None,
    activation: str | None = None,
    residual: tuple[Shape, object] | None = None,
    packed: bool = False,
    x_transposed: bool = False,
    weight_transposed: bool = False,
    device: Target | None = None,
) -> Launch:
    """Each array is given as (shape, dtype). The inputs are x, the weight or its panels and scale, bias, residual."""
    if packed and device and not backend_for(device).library.panels:
        raise ArgumentError("linear: a packed weight is laid out for the CPU; on a GPU, pass the weight as it is")
    dtype = type_name("linear", "x", x[1])
    stored = type_name("linear", "weight", weight[1], (*dtypes.ALL, *FORMATS) if packed else dtypes.ALL)
    if len(weight[0]) != 2 or not x[0] or x[0][-1] != weight[0][1]:
        raise mismatch("linear", "shape", "expected [..., in] and [out, in]", x=x[0], weight=weight[0])
    if (dtype == "float64") != (stored == "float64") if packed else dtype != stored:
        rule = "float64 goes only with float64" if packed else "they must be equal, unless the weight is packed"
        raise mismatch("linear", "dtype", rule, x=dtype, weight=stored)
    (n, k), m, shape = weight[0], math.prod(x[0][:-1]), (*x[0][:-1], weight[0][0])
    if bias and bias[0] != (n,):
        raise mismatch("linear", "shape", "expected [out] and [out, in]", bias=bias[0], weight=weight[0])
    if residual and residual[0] != shape:
        raise mismatch("linear", "shape", "they must be equal", residual=residual[0], result=shape)
    for name, given in (("bias", bias), ("residual", residual)):
        if given and (found := type_name("linear", name, given[1], dtypes.ALL)) != dtype:
            raise mismatch("linear", "dtype", "they must be equal", x=dtype, **{name: found})
    x_transposed &= len(shape) == 2
    spec = Gemm(
        dtype,
        stored,
        "km" if x_transposed else "mk",
        "kn" if weight_transposed else "nk",
        panel=panel_columns(cpu_target("cpu"), stored) if packed else 0,
        bias=bias is not None,
        activation=activation,
        residual=residual is not None,
    )
    views = [(0, None, (m, k))] + [
        (2 + (spec.is_scaled or stored in FORMATS) + spec.bias, None, (m, n))
    ] * spec.residual
    swaps = (0,) * x_transposed + (1,) * weight_transposed
    launch = Launch(_kernel(spec, device or cpu_target("cpu"), m), shape, dtype, swaps=swaps)
    return launch if len(shape) == 2 else replace(launch, views=tuple(views), output_view=(m, n))


@operator
def linear(
    x: Array,
    weight: Array | PackedWeight,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    residual: Array | None = None,
    out: Array | None = None,
) -> Array:
    """`activation(x @ weight.T + bias) + residual`, for `x` of [..., in] and a weight of [out, in], packed or not.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu".
    """
    if is_traced():
        return custom_ops().trace_operator(linear, x, weight, bias, activation=activation, residual=residual, out=out)
    if activation is not None:
        check_activation("linear", activation)
    x = array("x", x)
    if packed := type(weight) is PackedWeight:
        inputs = [x, weight.panels] if weight.scale is None else [x, weight.panels, weight.scale]
    else:
        inputs = [x, weight := array("weight", weight)]
    if bias is not None:
        inputs.append(bias := array("bias", bias))
    if residual is not None:
        inputs.append(residual := array("residual", residual))
    launch = plan_linear(
        (x.shape, x.dtype),
        (weight.shape, weight.dtype),
        None if bias is None else (bias.shape, bias.dtype),
        activation,
        None if residual is None else (residual.shape, residual.dtype),
        packed,
        is_transposed(x),
        not packed and is_transposed(weight),
        device := device_for(x),
    )
    return (run_on_device if device else run)("linear", launch, inputs, out)


@until_tuned
def plan_matmul(
    a: tuple[Shape, object],
    b: tuple[Shape, object],
    a_transposed: bool = False,
    b_transposed: bool = False,
    device: Target | None = None,
) -> Launch:
    """Each array is given as (shape, dtype)."""
    dtype, other = (type_name("matmul", name, each[1], (*dtypes.FLOATS, "int8")) for name, each in (("a", a), ("b", b)))
    if dtype != other:
        raise mismatch("matmul", "dtype", "they must be equal", a=dtype, b=other)
    left, right = tuple(a[0]), tuple(b[0])
    if not left or not right or left[-1] != right[-2:][0]:
        raise mismatch("matmul", "shape", "expected [..., m, k] and [..., k, n]", a=left, b=right)
    try:
        leading = np.broadcast_shapes(left[:-2], right[:-2])
    except ValueError:
        raise mismatch("matmul", "shape", "their leading axes do not broadcast", a=left, b=right) from None
    rows, columns, k = left[-2:-1], right[1:][-1:], left[-1]
    shape, batch, m, n = (*leading, *rows, *columns), math.prod(leading), math.prod(rows), math.prod(columns)
    seen: tuple[Shape, Shape, Shape]
    if batched := len(right) > 2:
        seen = (batch, m, k), (batch, k, n), (batch, m, n)
    else:
        batch, m, a_transposed = 1, batch * m, a_transposed and len(left) == 2
        seen = (m, k), (k, n), (m, n)
    if not columns:
        seen = seen[0], (1, k), seen[2]
    weight_axes: Literal["nk", "kn"] = "nk" if b_transposed or not columns else "kn"
    spec = Gemm(dtype, dtype, "km" if a_transposed else "mk", weight_axes, batched=batched)
    views = tuple(
        (position, (*leading, *own[-2:]) if batched and own[:-2] != leading else None, seen[position])
        for position, own in enumerate((left, right))
        if own != seen[position]
    )
    output_view = None if shape == seen[2] else seen[2]
    swaps = (0,) * a_transposed + (1,) * b_transposed
    return Launch(_kernel(spec, device or cpu_target("cpu"), m), shape, spec.result, (), views, output_view, swaps)


@until_tuned
def _direct_matmul(*layouts: Any) -> tuple[Callable[..., object] | None, Shape, np.dtype[Any]]:
    """By each operand's shape, strides and dtype: the kernel's entry, for a small result with no views."""
    a, b = (SimpleNamespace(shape=s, strides=t, itemsize=d.itemsize) for s, t, d in (layouts[:3], layouts[3:]))
    launch = plan_matmul((a.shape, layouts[2]), (b.shape, layouts[5]), is_transposed(a), is_transposed(b), None)
    dtype = dtypes.NUMPY[launch.dtype]
    is_plain = not (launch.views or launch.swaps) and launch.output_view is None
    is_small = math.prod(launch.shape) * dtype.itemsize < LEAST_BYTES
    return launch.kernel.fast if is_plain and is_small else None, launch.shape, dtype


@operator
def matmul(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a @ b`, batched and broadcast as in NumPy. Half precision is summed in float32; int8 gives exact int32."""
    if is_traced():
        return custom_ops().trace_operator(matmul, a, b, out=out)
    if out is None and type(a) is type(b) is np.ndarray and emulation() is None:
        # A small product takes a few microseconds, so the usual call passes through as little Python as it can.
        entry, shape, dtype = _direct_matmul(a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype)
        if entry and not entry(a, b, result := np.empty(shape, dtype)):
            return result
    a, b = array("a", a), array("b", b)
    device = device_for(a)
    launch = plan_matmul((a.shape, a.dtype), (b.shape, b.dtype), is_transposed(a), is_transposed(b), device)
    return (run_on_device if device else run)("matmul", launch, [a, b], out)
