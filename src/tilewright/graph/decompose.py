"""The pass that spells padding, dequantisation, pooling and convolution in the operations that fusion knows."""

from __future__ import annotations

from tilewright.backends.library import ImageTiles
from tilewright.graph import nodes
from tilewright.graph.build import concat
from tilewright.graph.convolutions import as_products
from tilewright.graph.image_kernels import with_own_kernel
from tilewright.graph.images import as_reduction
from tilewright.graph.nodes import Graph, Node, cast, expand, reshape
from tilewright.graph.rewrite import rewritten
from tilewright.ir.sizes import normal, resized


def _decomposed(node: Node) -> Node:
    match node:
        case nodes.Pad(operands=(x, fill), axis=axis, before=before):
            after = normal(node.shape[axis] - x.shape[axis] - before)
            left, right = ([expand(fill, resized(x.shape, axis, n))] * (n != 0) for n in (before, after))
            return concat([*left, x, *right], axis)
        case nodes.Dequantize(operands=(x, scale, *zero), block=block):
            blocks = cast(reshape(x, (*scale.shape, block)), node.dtype)
            for each in zero:
                blocks -= cast(reshape(each, (*scale.shape, 1)), node.dtype)
            return reshape(blocks * reshape(scale, (*scale.shape, 1)), node.shape)
    return node


def decompose(graph: Graph, *, image_tiles: ImageTiles | None = None, stored: str | None = None) -> Graph:
    """`stored` is the type in which weights will be packed, if not their own."""

    def rule(node: Node) -> Node:
        if not isinstance(node, nodes.Convolution | nodes.Pool):
            return node
        if image_tiles and (own := with_own_kernel(node, image_tiles.lanes, keeps_weights=stored is None)):
            return own
        return as_reduction(node) if isinstance(node, nodes.Pool) else as_products(node)

    return rewritten(rewritten(graph, rule), _decomposed)
