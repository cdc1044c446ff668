"""What a traced PyTorch value says of itself, in the graph's terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from tilewright.graph.sizes import Shape, Size, dense_strides, normal
from tilewright.ir import dtypes

_DTYPES = {getattr(torch, name): name for name in (dtypes.BOOL, "uint8", *dtypes.SIGNED, *dtypes.FLOATS)}
_MOST_AXES = 16


class Unsupported(Exception):
    """Why an operation stays in PyTorch."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def dtype_of(dtype: torch.dtype) -> str:
    require(dtype in _DTYPES, f"its type is {dtype}")
    return _DTYPES[dtype]


def size_of(value: int | torch.SymInt) -> Size:
    return value if isinstance(value, int) else normal(value.node.expr)


def hint_of(value: int | torch.SymInt) -> int:
    """The size in the call that was traced. Asking adds no guard."""
    hint = value if isinstance(value, int) else value.node.hint
    require(hint is not None, "a size depends on the data")
    return int(hint)


@lru_cache(1 << 12)
def _unclamped(stride: Size) -> Size:
    """PyTorch counts an empty axis as 1 in a stride. An empty tensor has no use for its strides."""

    def is_clamp(part: Any) -> bool:
        return type(part).__name__ == "Max" and len(part.args) == 2 and 1 in part.args

    if isinstance(stride, int):
        return stride
    return normal(stride.replace(is_clamp, lambda part: sympy.Mul(*part.args)))


def shape_of(tensor: torch.Tensor) -> Shape:
    """A symbolic size that is 0 or 1 in the traced call is fixed by a guard, as PyTorch fixes its own: 1 broadcasts."""
    return tuple(hint if (hint := hint_of(size)) < 2 and size == hint else size_of(size) for size in tensor.shape)


def strides_of(tensor: torch.Tensor) -> Shape:
    return tuple(_unclamped(size_of(stride)) for stride in tensor.stride())


def order_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes from the outermost in."""
    shape, strides, hints = shape_of(tensor), strides_of(tensor), list(map(hint_of, tensor.stride()))
    moving = iter(sorted((axis for axis, size in enumerate(shape) if size != 1), key=lambda axis: -hints[axis]))
    order = tuple(axis if size == 1 else next(moving) for axis, size in enumerate(shape))
    found = zip(shape, strides, dense_strides(shape, order), strict=True)
    require(all(size == 1 or stride == dense for size, stride, dense in found), "its result has gaps or overlaps")
    return order


def check_tensor(value: object) -> None:
    require(isinstance(value, torch.Tensor), "it works on something other than a tensor")
    tensor: torch.Tensor = value
    require(tensor.device.type == "cpu", f"it runs on {tensor.device.type}")
    require(tensor.layout == torch.strided and not tensor.is_neg(), "a tensor is not plain and strided")
    require(tensor.dim() <= _MOST_AXES, "a tensor has too many axes")
    dtype_of(tensor.dtype)
    require(0 not in shape_of(tensor), "a tensor is empty")


def evaluator(symbols: Sequence[sympy.Symbol], sizes: Sequence[Size]) -> Callable[..., list[int]]:
    """A function from the symbols' values to the sizes'."""
    printer = PythonPrinter()
    values = (str(size) if isinstance(size, int) else f"int({printer.doprint(size)})" for size in sizes)
    # The text holds only arithmetic on the symbols that PyTorch named, and is how PyTorch evaluates its own guards.
    function: Callable[..., list[int]] = eval(
        f"lambda {', '.join(map(str, symbols))}: [{', '.join(values)}]", dict(SYMPY_INTERP)
    )
    return function
