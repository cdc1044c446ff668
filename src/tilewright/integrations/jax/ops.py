"""The operators of `tw.ops` as JAX functions. They take the same arguments, but no `out`."""

from __future__ import annotations

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilewright.errors import ArgumentError
from tilewright.integrations.jax.calls import call_kernel
from tilewright.ops import PackedWeight
from tilewright.ops.attend import plan_attention
from tilewright.ops.dense import plan_linear, plan_matmul
from tilewright.ops.formulas import ACTIVATIONS
from tilewright.ops.launch import Launch, Shape
from tilewright.ops.rowwise import plan_rows

__all__ = ["attention", "layer_norm", "linear", "matmul", "rms_norm", "softmax"]

# As a pytree, a packed weight can be an argument of a jitted function, and not a constant compiled into it.
jax.tree_util.register_dataclass(PackedWeight, data_fields=["panels", "scale"], meta_fields=["shape", "dtype"])


def _kind(name: str, value: Any) -> tuple[Shape, object]:
    if not isinstance(value, jax.Array | np.ndarray):
        raise ArgumentError(f"`{name}`: expected a JAX or NumPy array, got {type(value).__name__}")
    return value.shape, value.dtype


def _optional(name: str, value: Any) -> tuple[Shape, object] | None:
    return None if value is None else _kind(name, value)


def _run(launch: Launch, *arrays: Any) -> Any:
    inputs = [array for array in arrays if array is not None]
    for position, broadcast, shape in launch.views:
        whole = inputs[position] if broadcast is None else jnp.broadcast_to(inputs[position], broadcast)
        inputs[position] = whole.reshape(shape)
    seen = launch.shape if launch.output_view is None else launch.output_view
    return call_kernel(launch.kernel, [*inputs, *launch.scalars], seen, overwrites=True).reshape(launch.shape)


def linear(x: Any, weight: Any, bias: Any = None, *, activation: str | None = None, residual: Any = None) -> Any:
    """`activation(x @ weight.T + bias) + residual`, for a weight of [out, in] or one from `tw.ops.pack`."""
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        known = ", ".join(filter(None, ACTIVATIONS))
        raise ArgumentError(f"linear: unknown activation {activation!r:.40}; expected one of {known}")
    packed = isinstance(weight, PackedWeight)
    stored = (weight.shape, weight.dtype) if packed else _kind("weight", weight)
    launch = plan_linear(
        _kind("x", x), stored, _optional("bias", bias), activation, _optional("residual", residual), packed
    )
    return _run(launch, x, *((weight.panels, weight.scale) if packed else (weight,)), bias, residual)


def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, batched and broadcast as in NumPy."""
    return _run(plan_matmul(_kind("a", a), _kind("b", b)), a, b)


def attention(q: Any, k: Any, v: Any, *, causal: bool = False, mask: Any = None, scale: float | None = None) -> Any:
    """`softmax(q @ k.T * scale + mask) @ v` on [batch, heads, length, dim]."""
    if not (scale is None or isinstance(scale, numbers.Real)):
        raise ArgumentError(f"attention: `scale` is {scale!r:.40}; expected a number that is not traced")
    factor = None if scale is None else float(scale)
    launch = plan_attention(_kind("q", q), _kind("k", k), _kind("v", v), bool(causal), _optional("mask", mask), factor)
    return _run(launch, q, k, v, mask)


def softmax(x: Any) -> Any:
    """`exp(x) / sum(exp(x))` along the last axis."""
    return _run(plan_rows("softmax", _kind("x", x)), x)


def _normalise(name: str, x: Any, weight: Any, bias: Any, eps: float) -> Any:
    if not (isinstance(eps, numbers.Real) and eps >= 0):
        raise ArgumentError(f"{name}: `eps` is {eps!r:.40}; expected a number that is not negative or traced")
    launch = plan_rows(name, _kind("x", x), _optional("weight", weight), _optional("bias", bias), float(eps))
    return _run(launch, x, weight, bias)


def rms_norm(x: Any, weight: Any, eps: float = 1e-6) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight` along the last axis."""
    return _normalise("rms_norm", x, weight, None, eps)


def layer_norm(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis."""
    return _normalise("layer_norm", x, weight, bias, eps)
