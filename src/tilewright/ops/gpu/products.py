"""`linear` and `matmul`: plain loops, which the automatic schedule puts on tensor cores if the types allow."""

from __future__ import annotations

from functools import cache
from typing import Any

from tilewright.driver.kernel import Kernel
from tilewright.hardware import GpuTarget
from tilewright.ops.formulas import ACTIVATIONS
from tilewright.ops.gpu.dispatch import GpuLaunch, build
from tilewright.ops.launch import Launch, Shape, Views
from tilewright.ops.product import Product

_TEXT = """
def product({parameters}):
    total = T.alloc_buffer(({batch}m, n), work)
    for {b}i, j, r in T.grid({batch}m, n, k):
        with T.block("total"):
            {vb}vi, vj, vr = T.axis.remap("{kinds}SSR", [{b}i, j, r])
            with T.init():
                total[{vb}vi, vj] = 0
            total[{vb}vi, vj] += T.cast(x[{vb}{x_at}], work) * T.cast(weight[{vb}{weight_at}], work)
    for {b}i, j in T.grid({batch}m, n):
        out[{b}i, j] = {epilogue}
"""


@cache
def _kernel(product: Product, gpu: GpuTarget) -> Kernel:
    """It sees each operand with its axes in the order that they have in memory."""
    batch, b, vb = ("batch, ", "b, ", "vb, ") if product.batched else ("", "", "")
    x_axes, weight_axes = "km" if product.x_transposed else "mk", "nk" if product.runs_along_depth else "kn"

    def matrix(name: str, axes: str, dtype: str) -> str:
        strides = f"'{name}_batch_step', " * product.batched + f"'{name}_step', 1"
        return f"{name}: T.Buffer(({batch}{', '.join(axes)}), '{dtype}', strides=({strides}))"

    def at(axes: str) -> str:
        return ", ".join({"m": "vi", "n": "vj", "k": "vr"}[axis] for axis in axes)

    parameters = [matrix("x", x_axes, product.dtype), matrix("weight", weight_axes, product.dtype)]
    parameters += [f"bias: T.Buffer((n,), '{product.dtype}')"] * product.bias
    parameters += [matrix("residual", "mn", product.dtype)] * product.residual + [matrix("out", "mn", product.result)]
    value = f"activation(total[{b}i, j]{' + T.cast(bias[j], work)' * product.bias})"
    text = _TEXT.format(
        parameters=", ".join(parameters),
        batch=batch,
        b=b,
        vb=vb,
        kinds="S" * product.batched,
        x_at=at(x_axes),
        weight_at=at(weight_axes),
        epilogue=value + f" + T.cast(residual[{b}i, j], work)" * product.residual,
    )
    constants: dict[str, Any] = {"work": product.work, "activation": ACTIVATIONS[product.activation]}
    return build(text, "m n k" + " batch" * product.batched, constants, gpu, automatic=True)


def product_launch(product: Product, gpu: GpuTarget, shape: Shape, views: Views, output_view: Shape | None) -> Launch:
    swaps = (0,) * product.x_transposed + (1,) * product.weight_transposed
    return GpuLaunch(_kernel(product, gpu), shape, product.result, (), views, output_view, swaps)
