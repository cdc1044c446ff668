"""Which results of a graph are stored, and the calls that store them. All others are computed where they are used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.graph import image_calls, nodes
from tilewright.graph.calls import Call, Packing
from tilewright.graph.loops import fused_call
from tilewright.graph.machines import panels_for
from tilewright.graph.nodes import Graph, Node
from tilewright.graph.products import (
    Pending,
    attention_call,
    float_product,
    indexed_call,
    integer_product,
    is_dense_along,
    packing,
    window_product,
)
from tilewright.graph.quantising import Producer, quantise
from tilewright.graph.scatter import scatter_call
from tilewright.graph.terms import (
    Apply,
    Axis,
    Lookup,
    Read,
    Reduction,
    Summed,
    Term,
    read_of,
    reads,
    reductions_in,
    renamed,
    reshaped,
    rewritten,
    runs,
    sliced,
    subterms,
    tensor_of,
    varying_axes,
    windowed,
)
from tilewright.graph.uses import CALLS, in_place_scatters, stored_nodes
from tilewright.ir import dtypes
from tilewright.ir.expr import TRUE
from tilewright.ir.sizes import Shape, Size, dense_strides, normal, product, reshape_groups, resized
from tilewright.ir.work import COSTS, FUNCTION_COST
from tilewright.kernels.panels import INTEGER_WORDS, WINOGRAD
from tilewright.kernels.scans import ranking_function, scan_function
from tilewright.runtime.program import Build, Storage, Tensor

_LARGEST_TERM = 256
_LARGEST_REPEATED = 24
_MOST_PIECES, _MOST_TOGETHER = 64, 4
"""Of a concatenation: the parts that a formula is applied to one by one, and those that one kernel stores."""
_LONG_COLUMN = 512


@dataclass(frozen=True)
class _Plain:
    shape: Shape
    term: Term
    origins: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Pieces:
    """Arrays side by side along an axis."""

    shape: Shape
    axis: int
    parts: tuple[_Plain | _Pieces, ...]
    origins: tuple[str, ...] = ()

    @property
    def spans(self) -> list[tuple[Size, Size]]:
        lengths = [part.shape[self.axis] for part in self.parts]
        return [(normal(sum(lengths[:number])), length) for number, length in enumerate(lengths)]


_Value = _Plain | _Pieces


@dataclass(frozen=True)
class Fused:
    """The calls that compute the outputs, each dense in its node's order. `leaves` are inputs, weights and state."""

    calls: list[Call]
    leaves: dict[Node, Tensor]
    outputs: list[Tensor]
    packings: list[Packing]


def _size(term: Term) -> int:
    return sum(1 for _ in subterms(term))


def _is_costly(term: Term) -> bool:
    return any(isinstance(each, Apply) and COSTS.get(each.op, 1) >= FUNCTION_COST for each in subterms(term))


def _is_long(term: Term) -> bool:
    lengths = (product([axis.extent for axis in each.axes]) for each in reductions_in(term))
    return any(not isinstance(length, int) or length >= _LONG_COLUMN for length in lengths)


def _is_free(value: _Value) -> bool:
    """Whether computing it again costs less than reading it."""
    if isinstance(value, _Pieces) or _size(value.term) > _LARGEST_REPEATED:
        return False
    term = value.term
    return not (reductions_in(term) or _is_costly(term) or any(read.storage and read.steps for read in reads(term)))


def _order_before(node: nodes.Reshape) -> tuple[int, ...] | None:
    """If a reshape only joins axes, as a shuffle of channels does, the order of those that gives the node its own."""
    groups = reshape_groups(shape := node.operands[0].shape, node.shape)
    if node.order is None or any(len(new) != 1 for _, new in groups):
        return None
    moved = [axis for wanted in node.order for old, new in groups if new[0] == wanted for axis in old]
    return (*(axis for axis in range(len(shape)) if axis not in moved), *moved)


def _joined(*values: _Value) -> tuple[str, ...]:
    return tuple(dict.fromkeys(origin for value in values for origin in value.origins))


def _permuted(target: Tensor, value: _Plain, order: Sequence[int]) -> tuple[Tensor, _Plain]:
    """Both with their axes in this order."""
    target, term = target.permuted(order), renamed(value.term, {old: new for new, old in enumerate(order)})
    return target, replace(value, shape=target.shape, term=term)


class _Fuser:
    def __init__(self, in_place: set[Node], build: Build) -> None:
        self.in_place, self.build = in_place, build
        self.values: dict[Node, _Value] = {}
        self.calls: list[Call] = []
        self.leaves: dict[Node, Tensor] = {}
        self.packings: dict[tuple[Tensor, str], Packing] = {}
        self.quantised: dict[Tensor, list[Tensor]] = {}
        self.producers: dict[Storage, Producer] = {}
        self.pending: dict[Storage, Pending] = {}
        self.allocated: set[Storage] = set()
        #: Those of them that are not outputs.
        self.temporary: set[Storage] = set()
        self.kept: dict[tuple[Shape, Term, tuple[int, ...] | None], Tensor] = {}

    def allocate(self, shape: Shape, dtype: str, order: Sequence[int] | None = None) -> Tensor:
        self.temporary.add(storage := Storage(dtype, product(shape)))
        self.allocated.add(storage)
        return Tensor(storage, 0, shape, dense_strides(shape, order))

    def materialise(self, *terms: Term, but: Storage | None = None) -> None:
        """Call the products that the terms read."""
        for read in reads(*terms):
            if read.storage and read.storage is not but and (waiting := self.pending.pop(read.storage, None)):
                self.calls.append(waiting.call(read_of(waiting.result), waiting.result))

    def copy(self, value: _Value, order: tuple[int, ...] | None = None) -> Tensor:
        part = value
        while isinstance(part, _Pieces):
            part = part.parts[0]
        target = self.allocate(value.shape, part.term.dtype, order)
        self.write(target, range(len(value.shape)) if order is None else order, value)
        return target

    def memory(self, value: _Value, order: tuple[int, ...] | None = None) -> Tensor:
        """Where the value is, after storing it if need be."""
        if isinstance(value, _Pieces):
            return self.copy(value, order)
        if isinstance(value.term, Read) and value.term.storage and not value.term.lookups:
            self.materialise(value.term)
            return tensor_of(value.term, value.shape)
        if (key := (value.shape, value.term, order)) not in self.kept:
            varying = varying_axes(value.term)
            shape = tuple(size if axis in varying else 1 for axis, size in enumerate(value.shape))
            self.kept[key] = tensor_of(read_of(self.copy(replace(value, shape=shape), order)), value.shape)
        return self.kept[key]

    def stored(self, value: _Value, order: tuple[int, ...] | None = None) -> _Plain:
        return _Plain(value.shape, read_of(self.memory(value, order)))

    def plain(self, node: Node) -> _Plain:
        if isinstance(value := self.values[node], _Pieces):
            value = self.values[node] = self.stored(value, node.order)
        return value

    def hoisted(self, value: _Plain, axes: set[int]) -> _Plain:
        """The value, with the reductions stored that do not vary along exactly these axes."""

        def rule(term: Term) -> Term:
            if isinstance(term, Reduction) and varying_axes(term) != axes:
                return read_of(self.memory(replace(value, term=term)))
            return term

        return replace(value, term=rewritten(value.term, rule))

    def write(self, target: Tensor, order: Sequence[int], value: _Value) -> None:
        if 0 in value.shape:
            return
        if isinstance(value, _Pieces):
            stride, parts = target.strides[value.axis], [replace(p, origins=_joined(p, value)) for p in value.parts]
            targets = [
                target._replace(offset=normal(target.offset + start * stride), shape=part.shape)
                for (start, _), part in zip(value.spans, parts, strict=True)
            ]
            terms = [part.term for part in parts if isinstance(part, _Plain) and part.shape == parts[0].shape]
            waiting = (self.pending[read.storage].result for read in reads(*terms) if read.storage in self.pending)
            are_epilogues = any(product(result.shape) == product(parts[0].shape) for result in waiting)
            if len(terms) == len(parts) <= _MOST_TOGETHER and not reductions_in(*terms) and not are_epilogues:
                self.materialise(*terms)
                gap = normal(stride * parts[0].shape[value.axis])
                self.calls.append(fused_call(targets[0], order, terms, gap, _joined(*parts)))
            else:
                for piece, part in zip(targets, parts, strict=True):
                    self.write(piece, order, part)
            return
        if reductions_in(value.term):
            axes = varying_axes(*reductions_in(value.term))
            # Reductions to one number would keep the loops after them on one thread. Those of long columns would have
            # the loops after them walk down columns too.
            is_apart = (not axes or (order[-1] in axes and _is_long(value.term))) and varying_axes(value.term) != axes
            value = self.hoisted(value, {-1} if is_apart else axes)
        if not (self.fuse_epilogue(target, value) or self.fuse_epilogue(*_permuted(target, value, order))):
            self.materialise(value.term)
            self.producers[target.storage] = Producer(len(self.calls), target, value.term, value.origins)
            self.calls.append(fused_call(target, order, [value.term], 0, value.origins))

    def fuse_epilogue(self, target: Tensor, value: _Plain) -> bool:
        """Make the value the epilogue of the last product that it reads, if it can be."""
        storages = {read.storage for read in reads(value.term)}
        for waiting in [each for storage, each in reversed(self.pending.items()) if storage in storages]:
            shape = waiting.result.shape
            if product(shape) != product(value.shape):
                continue
            term, place = (reshaped(each, value.shape, shape) for each in (value.term, read_of(target)))
            if term is not None and isinstance(place, Read) and waiting.can_fuse(term, tensor_of(place, shape)):
                self.materialise(term, but=waiting.result.storage)
                self.calls.append(waiting.call(term, tensor_of(place, shape), value.origins))
                return True
        return False

    def mapped(self, node: nodes.Map, operands: Sequence[_Value]) -> _Value:
        first = next((each for each in operands if isinstance(each, _Pieces) and len(each.parts) <= _MOST_PIECES), None)
        if first is None:
            plain = [each if isinstance(each, _Plain) else self.stored(each) for each in operands]
            while sum(_size(each.term) for each in plain) > _LARGEST_TERM:
                largest = max(plain, key=lambda each: _size(each.term))
                plain = [self.stored(each) if each is largest else each for each in plain]
            term = Apply(node.dtype, node.op, tuple(each.term for each in plain))
            return _Plain(plain[0].shape, term, _joined(*plain))
        axis, spans = first.axis, first.spans

        def cut(value: _Value) -> Sequence[_Value]:
            if isinstance(value, _Pieces) and (value.axis, value.spans) == (axis, spans):
                return value.parts
            whole = value if isinstance(value, _Plain) else self.stored(value)
            return [_Plain(resized(whole.shape, axis, n), sliced(whole.term, axis, at, n)) for at, n in spans]

        parts = tuple(self.mapped(node, group) for group in zip(*map(cut, operands), strict=True))
        return _Pieces(first.shape, axis, parts, _joined(*operands))

    def reduced(self, node: nodes.Reduce) -> _Plain:
        value = self.plain(node.operands[0])
        if not (axes := [axis for axis in node.axes if value.shape[axis] != 1]):
            return value
        value = self.hoisted(value, varying_axes(value.term) - set(axes))
        among = reads(value.term)
        axes.sort(key=lambda axis: any(read.strides.get(axis) == 1 for read in among))
        summed = {
            run[-1]: Summed(product([value.shape[axis] for axis in run])) for run in runs(axes, value.shape, among)
        }
        names: dict[Axis, Axis | None] = {axis: summed.get(axis) for axis in axes}
        term = Reduction(node.dtype, node.op, tuple(summed.values()), renamed(value.term, names))
        return _Plain(node.shape, term, value.origins)

    def viewed(self, node: nodes.View) -> _Value:
        (operand,) = node.operands
        if type(node) is nodes.View:
            return self.values[operand]
        value = self.plain(operand)
        term: Term | None = value.term
        match node:
            case nodes.Permute(axes=axes):
                term = renamed(value.term, {old: new for new, old in enumerate(axes)})
            case nodes.Slice(axis=axis, start=start, step=step):
                term = sliced(value.term, axis, start, node.shape[axis], step)
            case nodes.Window(axis=axis, step=step, dilation=dilation):
                term = windowed(read_of(self.memory(value, operand.order)), axis, node.shape, step, dilation)
            case nodes.Expand() if _is_costly(value.term) and not reductions_in(value.term):
                term = read_of(self.memory(value, operand.order))
            case nodes.Reshape() if (term := reshaped(value.term, value.shape, node.shape)) is None:
                value = _Plain(value.shape, read_of(self.copy(value, _order_before(node))))
                term = reshaped(value.term, value.shape, node.shape)
        assert term is not None
        return _Plain(node.shape, term, value.origins)

    def dense(self, node: Node, *axes: int) -> Tensor:
        """The node in memory, with its neighbours along one of the axes."""
        view = self.memory(self.values[node])
        return (
            view if any(is_dense_along(view, axis) for axis in axes) else self.copy(_Plain(view.shape, read_of(view)))
        )

    def row_major(self, node: Node) -> Tensor:
        value = self.values[node]
        if isinstance(value, _Plain) and isinstance(read := value.term, Read) and read.storage and not read.lookups:
            wanted = Tensor(read.storage, read.offset, value.shape, dense_strides(value.shape))
            if read_of(wanted) == read:
                self.materialise(read)
                return wanted
        return self.copy(value)

    def scanned(self, node: nodes.Scan | nodes.Ranking) -> _Plain:
        source, target = self.row_major(node.operands[0]), self.allocate(node.shape, node.dtype, None)
        if isinstance(node, nodes.Scan):
            func = scan_function(node.op, node.dtype, is_last=node.shape[2] == 1)
        else:
            func = ranking_function(source.storage.dtype, largest=node.largest)
        self.calls.append(Call(((TRUE, func),), (source, target), func.name, (node.origin,)))
        return _Plain(node.shape, read_of(target))

    def packed(self, weight: Tensor, stored: str, *, fitted: bool) -> Packing | None:
        """A view that strides cannot express has been copied, and is no weight any more."""
        if weight.storage in self.allocated or not all(isinstance(n, int) for n in (weight.offset, *weight.strides)):
            return None
        return self.packings.setdefault((weight, stored), packing(weight, stored, self.build, fitted=fitted))

    def wait(self, waiting: Pending, shape: Shape) -> _Plain:
        self.pending[waiting.result.storage] = waiting
        return _Plain(shape, read_of(Tensor.dense(waiting.result.storage, shape)))

    def multiplied(self, node: nodes.Matmul | nodes.WindowMatmul) -> _Plain:
        (left, right), weight = node.operands, None
        if isinstance(right, nodes.Packed):
            weight = self.packed(self.memory(self.values[right]), right.stored, fitted=right.fitted)
        result = self.allocate(node.shape, node.dtype)
        if isinstance(node, nodes.WindowMatmul):
            assert weight
            return self.wait(window_product(self.dense(left, -1), weight, result, node.origin, self.build), node.shape)
        if weight and weight.dtype in INTEGER_WORDS:
            if (x := self.dense(left, -1)) not in self.quantised:
                producer, dtype = self.producers.pop(x.storage, None), panels_for(self.build).integer_types[0]
                self.quantised[x] = quantise(x, dtype, node.origin, producer, self.calls, self.allocate)
            return self.wait(integer_product(self.quantised[x], weight, result, node.origin, self.build), node.shape)
        x = self.dense(left, -1, -2)
        if isinstance(right, nodes.Packed):
            other = weight or Tensor.dense(self.copy(self.values[right]).storage, right.shape)
        else:
            other = self.dense(right, -1, -2)
        return self.wait(float_product(x, other, result, node.origin, self.build), node.shape)

    def convolved(self, node: nodes.Convolution | nodes.Pool) -> _Plain:
        order, kernel = (0, 2, 3, 1), node.kernel if isinstance(node, nodes.Convolution) else None
        x = self.memory(self.values[node.operands[0]], order)
        x = (x if is_dense_along(x, 1) else self.copy(_Plain(x.shape, read_of(x)), order)).permuted(order)
        result = self.allocate(tuple(node.shape[axis] for axis in order), node.dtype)
        weights = [self.memory(self.values[each]) for each in node.operands[1:]]
        if isinstance(node, nodes.Convolution) and kernel in WINOGRAD:
            weight = self.packed(weights[0].permuted((2, 3, 1, 0)), kernel, fitted=True)
            assert weight
            calls, waiting = image_calls.winograd(node, x, weight, result, self.allocate, self.build)
            self.calls += calls
        elif isinstance(node, nodes.Convolution) and kernel == "grouped":
            waiting = image_calls.grouped(node, x, weights[0], result, self.build)
        else:
            filters = [Tensor.dense(w.storage, (*w.shape[2:], w.shape[0]))._replace(offset=w.offset) for w in weights]
            waiting = image_calls.stencil(node, [x, *filters], result, self.build)
        self.wait(waiting, result.shape)
        return _Plain(node.shape, read_of(result.permuted((0, 3, 1, 2))))

    def indexed(self, node: nodes.RoutedMatmul | nodes.PackedRows) -> _Plain:
        *rows, packed, indices = node.operands
        assert isinstance(packed, nodes.Packed)
        source, others = self.memory(self.values[packed]), list(map(self.row_major, (*rows, indices)))
        weight = self.packed(source, packed.stored, fitted=False)
        assert weight
        target = self.allocate(node.shape, node.dtype, None)
        self.calls.append(indexed_call(node, weight, others, target, self.build))
        return _Plain(node.shape, read_of(target))

    def attended(self, node: nodes.Attention) -> _Plain:
        operands = [self.dense(operand, -1) for operand in node.operands[:3]]
        for mask in node.operands[3:]:
            view = self.memory(self.values[mask])
            operands.append(view if view.strides[-1] == 0 else self.dense(mask, -1))
        target = self.allocate(node.shape, node.dtype, node.order if node.order and node.order[-1] == 3 else None)
        self.calls.append(attention_call(node, operands, target, self.build))
        return _Plain(node.shape, read_of(target))

    def gathered(self, node: nodes.Gather) -> _Plain:
        source, rank = self.memory(self.values[node.operands[0]]), len(node.shape)
        indices = [self.plain(index) for index in node.operands[1:]]
        indices = [self.stored(each) if _size(each.term) > _LARGEST_REPEATED else each for each in indices]
        lookups = map(Lookup, (index.term for index in indices), source.shape[rank:], source.strides[rank:])
        read = read_of(source._replace(strides=source.strides[:rank]))
        return _Plain(node.shape, read._replace(lookups=tuple(lookups)), _joined(*indices))

    def scattered(self, node: nodes.Scatter) -> _Plain:
        indices, slices = (self.memory(self.values[each]) for each in node.operands[1:])
        base = node.operands[0]
        target = self.memory(self.values[base]) if node in self.in_place else self.copy(self.values[base], node.order)
        self.producers.pop(target.storage, None)
        self.calls.append(scatter_call(node, target, indices, slices))
        return _Plain(node.shape, read_of(target))

    def value(self, node: Node) -> _Value:
        match node:
            case nodes.Input() | nodes.Weight() | nodes.State():
                strides = node.strides if isinstance(node, nodes.Input) else dense_strides(node.shape)
                self.leaves[node] = Tensor(Storage(node.dtype, product(node.shape)), 0, node.shape, strides)
                return _Plain(node.shape, read_of(self.leaves[node]))
            case nodes.Packed():
                return self.values[node.operands[0]]
            case nodes.Scatter():
                return self.scattered(node)
            case nodes.Scan() | nodes.Ranking():
                return self.scanned(node)
            case nodes.Dense():
                return _Plain(node.shape, read_of(self.row_major(node.operands[0])))
            case nodes.Constant():
                return _Plain(node.shape, node.value)
            case nodes.Iota():
                steps: dict[Axis, Size] = {0: node.step} if node.shape not in ((), (1,)) else {}
                return _Plain(node.shape, Read(dtypes.INDEX, None, node.start, ()).moved(steps))
            case nodes.Map():
                return self.mapped(node, [self.values[operand] for operand in node.operands])
            case nodes.Reduce():
                return self.reduced(node)
            case nodes.Concat():
                return _Pieces(node.shape, node.axis, tuple(self.values[operand] for operand in node.operands))
            case nodes.Gather():
                return self.gathered(node)
            case nodes.Matmul() | nodes.WindowMatmul():
                return self.multiplied(node)
            case nodes.Convolution() | nodes.Pool():
                return self.convolved(node)
            case nodes.RoutedMatmul() | nodes.PackedRows():
                return self.indexed(node)
            case nodes.Attention():
                return self.attended(node)
        assert isinstance(node, nodes.View)
        return self.viewed(node)

    def output(self, node: Node, value: _Value) -> Tensor:
        """Memory that only this output owns. A temporary that holds the value in the right order becomes that."""
        if isinstance(value, _Plain) and isinstance(term := value.term, Read) and term.storage in self.temporary:
            view = Tensor(term.storage, 0, node.shape, dense_strides(node.shape, node.order))
            if read_of(view) == term and view.storage.count == product(node.shape):
                self.materialise(term)
                return view
        return self.copy(value, node.order)

    def is_worth_storing_for_reductions(self, value: _Value) -> bool:
        if isinstance(value, _Pieces) or reductions_in(value.term):
            return False
        return _is_costly(value.term) or any(read.storage in self.pending or read.lookups for read in reads(value.term))


def fuse(graph: Graph, build: Build) -> Fused:
    order, outputs = graph.nodes, set(graph.outputs)
    fuser, results, updates = _Fuser(in_place_scatters(graph, order), build), {}, dict(graph.updates)
    replaces = {new: old for old, new in graph.updates}
    stored, repeated = stored_nodes(order, outputs)
    for node in order:
        value = fuser.value(node)
        if (old := replaces.get(node)) in fuser.leaves and value == _Plain(node.shape, read_of(fuser.leaves[old])):
            del updates[old]
        if node.origin and node not in fuser.leaves and not isinstance(node, nodes.View | nodes.Dense | CALLS):
            value = replace(value, origins=tuple(dict.fromkeys([*value.origins, node.origin])))
        if node in outputs:
            results[node] = fuser.output(node, value)
            fuser.temporary.remove(results[node].storage)
            value = value if node in fuser.leaves else _Plain(node.shape, read_of(results[node]))
        elif (node in stored and not _is_free(value)) or (
            node in repeated and fuser.is_worth_storing_for_reductions(value)
        ):
            value = fuser.stored(value, node.order)
        fuser.values[node] = value
    # An output that is given twice has memory of its own each time.
    tensors = [
        results.pop(node) if node in results else fuser.copy(fuser.values[node], node.order) for node in graph.outputs
    ]
    # All new values are complete before any state changes.
    for state, new in [(state, fuser.copy(fuser.values[new])) for state, new in updates.items()]:
        fuser.write(fuser.leaves[state], range(len(state.shape)), _Plain(state.shape, read_of(new)))
    return Fused(fuser.calls, fuser.leaves, tensors, list(fuser.packings.values()))
