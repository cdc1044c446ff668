"""The calls for convolutions and pooling that have kernels of their own. All arrays here are channels-last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.backends.library import Cases
from tilewright.driver.variants import cases_at
from tilewright.graph import nodes
from tilewright.graph.calls import Call, Packing
from tilewright.graph.machines import image_tiles_for, library_of, panels_for
from tilewright.graph.products import Pending, panels_of
from tilewright.ir.expr import TRUE
from tilewright.ir.sizes import Shape, normal, product
from tilewright.kernels.channels import Channels
from tilewright.kernels.convolution import Pair
from tilewright.kernels.epilogues import Epilogue
from tilewright.kernels.gemm import Gemm
from tilewright.kernels.grouped import GROUPED_TILE, grouped_function
from tilewright.kernels.panels import WINOGRAD
from tilewright.kernels.stencil import Stencil, stencil_function
from tilewright.kernels.winograd import input_function, output_function
from tilewright.kernels.winograd_points import TAPS
from tilewright.runtime.program import Build, Tensor


def _channels(image: Tensor, build: Build) -> Channels:
    step = image.strides[2]
    is_known = isinstance(step, int) and image.shape[2] != 1
    return Channels(image.shape[3], image_tiles_for(build).lanes, step if is_known else None)


def _pairs(moves: Sequence[nodes.Sliding]) -> tuple[Pair, Pair, Pair]:
    """The stride, the dilation and the padding at the start."""
    down, across = moves
    return (down.stride, across.stride), (down.dilation, across.dilation), (down.before, across.before)


def stencil(node: nodes.Convolution | nodes.Pool, arrays: Sequence[Tensor], result: Tensor, build: Build) -> Pending:
    """The arrays are the image, and a convolution's filters."""
    op, window = (node.op, node.window) if isinstance(node, nodes.Pool) else ("add", arrays[1].shape)
    fixed = op, len(arrays) > 1, arrays[0].storage.dtype, (window[0], window[1]), *_pairs(node.moves)
    tile, source = image_tiles_for(build).pixels, _channels(arrays[0], build)

    def cases(epilogue: Epilogue, target: Tensor) -> Cases:
        return ((TRUE, stencil_function(Stencil(*fixed, tile, source, _channels(target, build), epilogue))),)

    return Pending(result, arrays, cases, "pooling" if isinstance(node, nodes.Pool) else "depthwise", (node.origin,))


def grouped(node: nodes.Convolution, x: Tensor, weight: Tensor, result: Tensor, build: Build) -> Pending:
    vectors, lanes, inputs, rows, taps = weight.shape
    filters = Tensor.dense(weight.storage, (vectors, rows, inputs, taps, lanes))._replace(offset=weight.offset)
    fixed = "add", True, x.storage.dtype, (rows, taps), *_pairs(node.moves), GROUPED_TILE, _channels(x, build)

    def cases(epilogue: Epilogue, target: Tensor) -> Cases:
        spec = Stencil(*fixed, replace(_channels(target, build), lanes=lanes), epilogue)
        return ((TRUE, grouped_function(spec, node.groups)),)

    return Pending(result, [x, filters], cases, "grouped", (node.origin,))


def winograd(
    node: nodes.Convolution,
    x: Tensor,
    weight: Packing,
    result: Tensor,
    allocate: Callable[[Shape, str], Tensor],
    build: Build,
) -> tuple[list[Call], Pending]:
    m, (batch, *space, outputs), inputs = WINOGRAD[weight.dtype], result.shape, x.shape[3]
    tiles, side = (batch, *(normal((n + m - 1) // m) for n in space)), m + TAPS - 1
    count, origins = product(tiles), (node.origin,)
    spread, sums = (allocate((*tiles, side, side, channels), "float32") for channels in (inputs, outputs))

    def by_points(array: Tensor) -> Tensor:
        return Tensor.dense(array.storage, (count, side * side, array.shape[-1])).permuted((1, 0, 2))

    before = input_function(m, x.storage.dtype, _pairs(node.moves)[2], _channels(x, build))
    spec = panels_for(build).sized(Gemm("float32", "float32", panel=weight.columns, batched=True), outputs, inputs)
    products = cases_at(library_of(build).gemm(spec), m=count)
    calls = [
        Call(((TRUE, before),), (x, spread), "winograd in", origins),
        Call(products, (by_points(spread), *panels_of(weight), by_points(sums)), "winograd", origins),
    ]

    def after(epilogue: Epilogue, target: Tensor) -> Cases:
        return ((TRUE, output_function(m, _channels(target, build), epilogue)),)

    return calls, Pending(result, [sums], after, "winograd out", origins)
