"""Checks that each node's shape and type follow from its operands'."""

from __future__ import annotations

from tilewright.errors import CompileError
from tilewright.graph import nodes
from tilewright.graph.nodes import Graph, Node
from tilewright.graph.printer import line, numbered
from tilewright.ir import dtypes, scalars
from tilewright.ir.sizes import Shape, Size, normal, product, resized
from tilewright.kernels.formulas import working_type

Rule = tuple[object, str]


def _may_hold(excess: Size) -> bool:
    """Whether a size may be at least 0. A symbolic one is known only at the call."""
    return not isinstance(size := normal(excess), int) or size >= 0


def _agree(*shapes: Shape) -> bool:
    """Whether the shapes may be equal. A front end may know two symbolic sizes to be the same."""
    columns = zip(*shapes, strict=False)
    return len(set(map(len, shapes))) < 2 and all(len({n for n in each if isinstance(n, int)}) < 2 for each in columns)


def _view_rules(node: nodes.View, x: Node) -> list[Rule]:
    match node:
        case nodes.Reshape():
            return [(_agree((product(node.shape),), (product(x.shape),)), "it must keep the number of elements")]
        case nodes.Expand():
            kept = tuple(new if old == 1 else old for old, new in zip(x.shape, node.shape, strict=False))
            return [(len(x.shape) == len(node.shape) and _agree(kept, node.shape), "only an axis of size 1 can grow")]
        case nodes.Permute(axes=axes):
            is_order = sorted(axes) == list(range(len(x.shape)))
            return [(is_order and node.shape == tuple(x.shape[a] for a in axes), "it must take each axis once")]
        case nodes.Slice(axis=axis, start=start, step=step):
            last = start + (node.shape[axis] - 1) * step
            return [(_may_hold(start) and _may_hold(x.shape[axis] - 1 - last), "it must lie within its operand")]
        case nodes.Window(axis=axis, step=step, dilation=dilation):
            last = (node.shape[axis] - 1) * step + (node.shape[-1] - 1) * dilation
            return [(_may_hold(node.shape[axis] - 1) and _may_hold(x.shape[axis] - 1 - last), "a window must fit")]
    return [(node.shape == x.shape, "it must keep the shape")]


def _rules(node: Node) -> list[Rule]:
    shapes, types = [each.shape for each in node.operands], [each.dtype for each in node.operands]
    same_type: Rule = set(types) == {node.dtype}, "its operands must have its type"
    match node:
        case nodes.Input(strides=strides):
            return [(len(strides) == len(node.shape), "it needs a stride for each axis")]
        case nodes.State():
            return [(all(isinstance(size, int) for size in node.shape), "a state's shape must be fixed")]
        case nodes.Map(op=op):
            values = set(types[op == "select" :])
            result = {node.dtype} if op == "cast" else {dtypes.BOOL} if op in scalars.COMPARISONS else values
            return [
                (_agree(node.shape, *shapes), "its operands must have its shape"),
                (len(values) == 1 and result == {node.dtype}, "its operands must have one type"),
            ]
        case nodes.Reduce(axes=axes):
            kept = tuple(1 if axis in axes else size for axis, size in enumerate(shapes[0]))
            return [same_type, (kept == node.shape and all(0 <= a < len(kept) for a in axes), "an axis is wrong")]
        case nodes.Concat(axis=axis):
            others = (resized(shape, axis, 1) for shape in (node.shape, *shapes))
            total = normal(sum(shape[axis] for shape in shapes))
            return [same_type, (_agree(*others) and _agree((total,), (node.shape[axis],)), "its parts must fill it")]
        case nodes.Pad(axis=axis, before=before):
            after = node.shape[axis] - shapes[0][axis] - before
            return [same_type, (_may_hold(before) and _may_hold(after), "padding cannot be negative")]
        case nodes.Gather():
            fits = _agree(node.shape, shapes[0][: len(shapes[0]) - len(shapes) + 1], *shapes[1:])
            return [(fits and set(types[1:]) == {dtypes.INDEX}, "its indices must be int64, and have its shape")]
        case nodes.Scatter(axis=axis):
            fits = len(shapes[1]) == 1 and _agree(resized(node.shape, axis, shapes[1][0]), shapes[2])
            return [(fits and types == [node.dtype, dtypes.INDEX, node.dtype], "it needs one slice for each index")]
        case nodes.Dequantize(block=block):
            blocks = resized(node.shape, len(node.shape) - 1, normal(node.shape[-1] // block))
            fits = _agree(blocks, *shapes[1:]) and _agree((normal(blocks[-1] * block),), node.shape[-1:])
            return [(fits and dtypes.is_integer(types[0]), "it needs integers in whole blocks, and a scale for each")]
        case nodes.Matmul():
            a, b = shapes
            fits = len(a) == len(b) in (2, 3) and _agree((*a[:-2], a[-1]), b[:-1])
            return [
                (fits and node.shape == (*a[:-1], b[-1]), "expected [..., m, k] and [..., k, n]"),
                (types[0] == types[1] and node.dtype == working_type(types[0]), "its operands must have one type"),
            ]
        case nodes.Convolution(moves=moves, groups=groups):
            x, weight, *bias = shapes
            weight = (normal(weight[0] * weight[1]), *weight[2:]) if node.kernel == "grouped" else weight
            fits = len(x) == len(weight) == len(moves) + 2 and _agree(x[1:2], (normal(weight[1] * groups),))
            return [
                (fits and _agree((normal(weight[0] % groups),), (0,)), "its weight does not match its channels"),
                (_agree(weight[:1], *bias) and types[0] == types[1], "its bias or its weight's type is wrong"),
                (all(_may_hold(size - 1) for size in node.shape[2:]), "a window must fit"),
            ]
        case nodes.Pool():
            return [same_type, (all(_may_hold(size - 1) for size in node.shape[2:]), "a window must fit")]
        case nodes.Scan():
            return [same_type, (len(node.shape) == 3 and node.shape == shapes[0], "it must keep its three axes")]
        case nodes.Ranking():
            return [(len(shapes[0]) == 2 and _may_hold(shapes[0][1] - node.shape[1]), "its rows are too short")]
        case nodes.RoutedMatmul() | nodes.PackedRows():
            *rows, stack, indices = node.operands
            width = rows[0].shape if rows else node.shape
            return [
                (isinstance(stack, nodes.Packed), "its weight must be packed"),
                (_agree(width, (*indices.shape, stack.shape[0])), "it needs an index for each row"),
                (set(types[:-1]) == {node.dtype} == {"float32"}, "its operands must be float32"),
                (not rows or node.shape[1] % 64 == 0, "an expert's columns must be a multiple of 64"),
            ]
        case nodes.Attention(dim=dim, value_dim=value_dim, group=group):
            q, k, v = shapes[:3]
            fits = _agree(k[:3], v[:3]) and _agree((q[0], q[1], dim, dim), (k[0], normal(k[1] * group), q[3], k[3]))
            return [(fits and _agree((value_dim,), v[3:]), "expected [batch, heads, length, dim] that match")]
        case nodes.View():
            return [same_type, *_view_rules(node, node.operands[0])]
    return []


def verify(graph: Graph) -> None:
    """Raises `CompileError` for the first node that is malformed."""
    inputs, updates = set(graph.inputs), dict(graph.updates)
    for node in graph.nodes:
        rules = _rules(node)
        rules.append((node in inputs or not isinstance(node, nodes.Input), "it is not among the graph's inputs"))
        if isinstance(node, nodes.State | nodes.Input) and (new := updates.get(node)):
            rules.append(
                ((new.shape, new.dtype) == (node.shape, node.dtype), "its update must have its shape and type")
            )
        if reason := next((reason for holds, reason in rules if not holds), None):
            raise CompileError(f"in the graph, {line(node, numbered(graph))}: {reason}")
