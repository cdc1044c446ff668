"""Chooses the convolutions and the pooling that a CPU has better kernels for than a product of copied windows."""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.graph import nodes
from tilewright.graph.build import along, dense, move_axis, permute
from tilewright.graph.convolutions import patches_of
from tilewright.graph.nodes import Node, cast, reshape
from tilewright.graph.packing import is_weight
from tilewright.ir import dtypes
from tilewright.ir.sizes import Shape, product
from tilewright.kernels.grouped import grouped_lanes
from tilewright.kernels.panels import WINOGRAD
from tilewright.kernels.stencil import LONGEST_REACH
from tilewright.kernels.winograd_points import TAPS

_FEWEST_CHANNELS = 16
"""With fewer, Winograd's transforms cost more than the products that they save."""
_TILES_PER_READ = 24
"""A transformed weight comes from memory in about the time that it takes to multiply it by so many tiles."""
_USUAL_SIDE = 56
_SHORTEST_ROW, _LARGEST_FILTERS = 24, 1 << 18
"""Windows are read in place if a row of them fills a few register tiles, and the filters stay cached between rows."""


def _are_fixed(*sizes: object) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _suits_stencil(node: nodes.Convolution | nodes.Pool, window: Shape) -> bool:
    if not _are_fixed(node.shape[1], *window, *(n for move in node.moves for n in (*move[:2], move.dilation))):
        return False
    return bool(max((window[1] - 1) * node.moves[1].dilation, node.moves[1].stride) < LONGEST_REACH)


def _winograd(node: nodes.Convolution) -> str | None:
    weight, (batch, _, *space) = node.operands[1], node.shape
    is_plain = all(move.stride == move.dilation == 1 and _are_fixed(move.before) for move in node.moves)
    if not is_plain or weight.shape[2:] != (TAPS, TAPS) or min(weight.shape[:2]) < _FEWEST_CHANNELS:
        return None
    sides, images = [n if _are_fixed(n) else _USUAL_SIDE for n in space], batch if _are_fixed(batch) else 1

    def cost(name: str | None) -> float:
        m = WINOGRAD[name] if name else 1
        return (m + TAPS - 1) ** 2 * math.hypot(images * math.prod(-(-n // m) for n in sides), _TILES_PER_READ)

    return min([None, *WINOGRAD], key=cost)


def _in_place(node: nodes.Convolution) -> Node | None:
    (channels, inputs, *window), width = node.operands[1].shape, node.shape[3]
    if product(window) == 1 and all(move.stride == 1 for move in node.moves):
        return None
    if (_are_fixed(width) and width < _SHORTEST_ROW) or product([channels, inputs, *window]) > _LARGEST_FILTERS:
        return None
    if node.moves[1].dilation != 1 and window[1] != 1:
        return None
    patches, taps = patches_of(node), permute(node.operands[1], (2, 3, 1, 0))
    runs, matrix = reshape(patches, (*patches.shape[:4], window[1] * inputs)), (product([inputs, *window]), channels)
    return move_axis(nodes.WindowMatmul((*runs.shape[:3], channels), node.dtype, (runs, reshape(taps, matrix))), -1, 1)


def _grouped(node: nodes.Convolution, widest: int) -> Node | None:
    x, weight = node.operands
    lanes = grouped_lanes(node.groups, weight.shape[0] // node.groups, widest)
    if not lanes or product(weight.shape[2:]) == 1 or not _suits_stencil(node, weight.shape[2:]):
        return None
    vectors = reshape(cast(weight, "float32"), (weight.shape[0] // lanes, lanes, *weight.shape[1:]))
    filters = permute(dense(permute(vectors, (0, 3, 2, 4, 1))), (0, 4, 2, 1, 3))
    return replace(node, operands=(x, filters), kernel="grouped")


def _planar(node: nodes.Convolution, lanes: int, *, keeps_weights: bool) -> Node | None:
    x, weight = node.operands
    if node.groups == weight.shape[0] == x.shape[1] > 1 and _suits_stencil(node, weight.shape[2:]):
        filters = permute(dense(permute(cast(weight, "float32"), (2, 3, 1, 0))), (3, 2, 0, 1))
        return replace(node, operands=(x, filters), kernel="depthwise")
    if node.groups != 1:
        return _grouped(node, lanes)
    is_held = is_weight(weight) and not isinstance(weight, nodes.View) and _are_fixed(*getattr(weight, "strides", ()))
    if not is_held or not keeps_weights:
        return None
    return replace(node, kernel=kernel) if (kernel := _winograd(node)) else _in_place(node)


def with_own_kernel(node: nodes.Convolution | nodes.Pool, lanes: int, *, keeps_weights: bool) -> Node | None:
    """`lanes` is the number of channels that a vector holds."""
    x = node.operands[0]
    if len(node.shape) != 4 or node.dtype != "float32" or not dtypes.is_float(x.dtype) or 0 in (*x.shape, *node.shape):
        return None
    if isinstance(node, nodes.Pool):
        return node if node.order and node.order[-1] == 1 and _suits_stencil(node, node.window) else None
    _, weight, *bias = node.operands
    if not _are_fixed(*weight.shape, x.shape[1]):
        return None
    result = _planar(replace(node, operands=(x, weight), order=None), lanes, keeps_weights=keeps_weights)
    return result + along(bias[0], 1, 4) if result and bias else result
