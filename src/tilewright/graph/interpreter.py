"""The meaning of a graph, in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import BoundsError
from tilewright.graph import nodes
from tilewright.graph.nodes import Graph, Node
from tilewright.ir import dtypes, scalars
from tilewright.ir.expr import Var
from tilewright.ir.reduction import identity
from tilewright.ir.sizes import Size, bind_sizes, value_of
from tilewright.kernels.formats import FORMATS, PANEL, QUANTISERS
from tilewright.ops.packing import in_panels

Array = NDArray[Any]
_UFUNCS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "select": np.where,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x.astype(np.float64)),
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
}


def _mapped(node: nodes.Map, operands: Sequence[Array]) -> Any:
    """What NumPy lacks, or defines otherwise, follows the scalar IR one element at a time."""
    if node.op in _UFUNCS:
        return _UFUNCS[node.op](*operands)
    source = node.operands[0].dtype
    if node.op == "cast" and not (dtypes.is_float(source) and dtypes.is_integer(node.dtype)):
        is_rounded_twice = node.dtype == "bfloat16" or (node.dtype == "float16" and source != "float64")
        return operands[0].astype(np.float32) if is_rounded_twice else operands[0]
    function = scalars.cast(source, node.dtype) if node.op == "cast" else scalars.operation(node.op, source)
    plain = (each.astype(np.float64) if dtypes.is_float(source) else each for each in operands)
    return np.frompyfunc(function, len(operands), 1)(*plain)


def _checked(indices: Array, size: int) -> Array:
    if (outside := indices[(indices < 0) | (indices >= size)]).size:
        raise BoundsError(f"index {outside[0]} is out of bounds for an axis of size {size}")
    return indices


def _attention(node: nodes.Attention, q: Array, k: Array, v: Array, mask: Array | None = None) -> Any:
    k, v = (np.repeat(each.astype(np.float64), node.group, 1) for each in (k, v))
    scores = q.astype(np.float64) @ k.swapaxes(2, 3) * (node.dim**-0.5 if node.scale is None else node.scale)
    if mask is not None and node.spans:
        mask = (mask[:, :1] <= np.arange(k.shape[2])) & (np.arange(k.shape[2]) < mask[:, 1:])
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if node.causal:
        scores = np.where(np.tril(np.ones(scores.shape[2:], bool)), scores, -np.inf)
    exps = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min))
    return exps @ v / np.maximum(exps.sum(-1, keepdims=True), 1)


def _as_packed(matrix: Array, stored: str) -> Any:
    if stored in FORMATS:
        return in_panels(matrix.T, stored, PANEL).unpack().T if stored in QUANTISERS else matrix
    if stored != "int8":
        return matrix.astype(dtypes.NUMPY[stored])
    scale = np.abs(matrix := matrix.astype(np.float32)).max(axis=0, initial=0) / np.float32(127)
    return np.rint(matrix / np.where(scale > 0, scale, 1)) * scale


def _convolution(node: nodes.Convolution, shape: Sequence[int], size: Callable[[Size], int], *arrays: Array) -> Any:
    x, weight, *bias = (each.astype(np.float64) for each in arrays)
    weight = np.concatenate(weight) if node.kernel == "grouped" else weight
    moves = [nodes.Sliding(*map(size, move)) for move in node.moves]
    x = np.pad(x, [(0, 0), (0, 0), *((move.before, move.after) for move in moves)])
    x, weight = (
        x.reshape(len(x), node.groups, *weight.shape[1:2], *x.shape[2:]),
        np.stack(np.split(weight, node.groups)),
    )
    total = np.zeros(shape)
    for tap in np.ndindex(weight.shape[3:]):
        starts = (t * move.dilation for t, move in zip(tap, moves, strict=True))
        picks = (
            slice(at, at + (n - 1) * m.stride + 1, m.stride) for at, n, m in zip(starts, shape[2:], moves, strict=True)
        )
        own, filters = x[(*[slice(None)] * 3, *picks)], weight[(*[slice(None)] * 3, *tap)]
        total += np.einsum("bgc...,goc->bgo...", own, filters).reshape(shape)
    return total + (bias[0].reshape(-1, *[1] * len(moves)) if bias else 0)


def _pool(node: nodes.Pool, shape: Sequence[int], size: Callable[[Size], int], x: Array) -> Any:
    x, empty = x.astype(np.float64) if dtypes.is_float(node.dtype) else x, identity(node.op, node.dtype).value
    for axis, (taps, move) in enumerate(zip(node.window, node.moves, strict=True), 2):
        stride, before, _, dilation = map(size, move)
        places = np.arange(shape[axis])[:, None] * stride + np.arange(size(taps)) * dilation - before
        is_inside = (places >= 0) & (places < x.shape[axis])
        each = np.moveaxis(x, axis, -1)[..., places * is_inside]
        x = np.moveaxis(_UFUNCS[node.op].reduce(each, -1, initial=empty, where=is_inside), -1, axis)
    return x


def _ranking(x: Array, count: int, *, largest: bool) -> Any:
    if not largest:
        return np.argsort(x, kind="stable")[:, :count]
    return x.shape[1] - 1 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1][:, :count]


def _viewed(node: nodes.View, x: Array, shape: tuple[int, ...], size: Callable[[Size], int]) -> Any:
    match node:
        case nodes.Expand():
            return np.broadcast_to(x, shape)
        case nodes.Permute(axes=axes):
            return x.transpose(axes)
        case nodes.Slice(axis=axis):
            return x.take(size(node.start) + np.arange(shape[axis]) * size(node.step), axis)
        case nodes.Window(axis=axis):
            places = np.arange(shape[axis])[:, None] * size(node.step) + np.arange(shape[-1]) * size(node.dilation)
            return np.moveaxis(x.take(places, axis), axis + 1, -1)
    return x.reshape(shape)


def value(node: Node, operands: Sequence[Array], size: Callable[[Size], int]) -> Any:
    """One node's value, which may have a wider type than the node. `size` gives the value of a symbolic size."""
    shape = tuple(map(size, node.shape))
    match node, operands:
        case nodes.Weight(data=data), _:
            return data
        case nodes.Constant(value=constant), _:
            return constant.value
        case nodes.Iota(), _:
            return size(node.start) + (np.arange(shape[0]) * size(node.step) if shape else 0)
        case nodes.Map(), _:
            return _mapped(node, operands)
        case nodes.Reduce(op=op, axes=axes), [x]:
            wide = x.astype(np.float64) if dtypes.is_float(node.dtype) else x
            return _UFUNCS[op].reduce(wide, axes, keepdims=True, initial=identity(op, node.dtype).value)
        case nodes.Scan(op=op), [x]:
            return _UFUNCS[op].accumulate(x.astype(np.float64) if dtypes.is_float(node.dtype) else x, 1)
        case nodes.Ranking(largest=largest), [x]:
            return _ranking(x, shape[1], largest=largest)
        case nodes.Convolution(), _:
            return _convolution(node, shape, size, *operands)
        case nodes.Pool(), [x]:
            return _pool(node, shape, size, x)
        case nodes.Dense(), [x]:
            return x
        case nodes.Concat(axis=axis), _:
            return np.concatenate(operands, axis)
        case nodes.Pad(axis=axis), [x, fill]:
            result = np.full(shape, fill)
            np.moveaxis(result, axis, 0)[size(node.before) :][: x.shape[axis]] = np.moveaxis(x, axis, 0)
            return result
        case nodes.Gather(), [x, *indices]:
            return x[(*np.indices(shape, sparse=True), *map(_checked, indices, x.shape[len(shape) :]))]
        case nodes.Scatter(axis=axis, op=combine), [x, indices, slices]:
            put = _UFUNCS[combine].at if combine else np.ndarray.__setitem__
            put(np.moveaxis(result := x.copy(), axis, 0), _checked(indices, shape[axis]), np.moveaxis(slices, axis, 0))
            return result
        case nodes.Dequantize(block=block), [x, scale, *zero]:
            offsets = x.astype(scale.dtype) - (zero[0].repeat(block, -1).astype(scale.dtype) if zero else 0)
            return offsets * scale.repeat(block, -1)
        case nodes.Packed(stored=stored), [x]:
            return _as_packed(x.reshape(shape), stored)
        case nodes.Matmul(), [a, b]:
            sums = np.float64 if dtypes.is_float(node.dtype) else np.int64
            return a.astype(sums) @ b.astype(sums)
        case nodes.WindowMatmul(), [a, b]:
            return a.reshape(*shape[:3], len(b)).astype(np.float64) @ b.astype(np.float64)
        case nodes.RoutedMatmul(), [a, b, experts]:
            stack = b.reshape(len(b), -1, shape[1]).astype(np.float64)
            return np.einsum("mk,kmn->mn", a, stack[:, _checked(experts, stack.shape[1])])
        case nodes.PackedRows(), [b, indices]:
            return b.T[_checked(indices, b.shape[1])]
        case nodes.Attention(), _:
            return _attention(node, *operands)
    assert isinstance(node, nodes.View)
    return _viewed(node, operands[0], shape, size)


def typed_value(node: Node, operands: Sequence[Array], size: Callable[[Size], int]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(value(node, operands, size)).astype(dtypes.NUMPY[node.dtype], copy=False)


def interpret(
    graph: Graph,
    *arrays: Array,
    state: MutableMapping[Node, Array] | None = None,
    sizes: Mapping[Var, int] | None = None,
) -> tuple[Array, ...]:
    """The outputs. `state` is read and updated. `sizes` gives the symbols that no input's shape does."""
    known = bind_sizes([node.shape for node in graph.inputs], [each.shape for each in arrays], sizes or {})
    state = {} if state is None else state
    values: dict[Node, Array] = dict(zip(graph.inputs, arrays, strict=True))
    for node in graph.nodes:
        if isinstance(node, nodes.State):
            values[node] = state.get(node, np.zeros(node.shape, dtypes.NUMPY[node.dtype]))
        elif node not in values:
            values[node] = typed_value(node, [values[each] for each in node.operands], lambda n: value_of(n, known))
    state.update({node: values[new] for node, new in graph.updates})
    return tuple(values[node] for node in graph.outputs)
