"""A compiled run of operations, as a function from tensors to new tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import fx

from tilewright.backends import backend_for
from tilewright.graph import nodes
from tilewright.graph.compiler import compile_graph
from tilewright.integrations.torch.devices import allocator, lent_by_torch
from tilewright.integrations.torch.reports import current_report, record_kernel
from tilewright.integrations.torch.tensors import dtype_of, shape_of, size_of, strides_of
from tilewright.integrations.torch.translation import Translation
from tilewright.integrations.torch.weights import PackedWeights
from tilewright.ir.expr import Var
from tilewright.ir.sizes import evaluator
from tilewright.runtime.memory import with_room
from tilewright.runtime.program import Build

_LAYOUTS_KEPT = 32
_Promise = tuple[int, tuple[int, ...], tuple[int, ...]]
_ADDRESS = torch.Tensor.data_ptr


class Declined(Exception):
    """The kernels cannot take these tensors, or met a bad index. PyTorch then gives the result, or its own error."""


def as_promised(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor, or a copy of it, with this layout."""
    if tensor.shape != shape:
        raise Declined
    found = tensor.stride()
    if found == strides or all(n == 1 or a == b for n, a, b in zip(shape, found, strides, strict=True)):
        return tensor
    copy = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    if torch._debug_has_internal_overlap(copy):
        raise Declined
    return copy.copy_(tensor)


class Region:
    """`run` takes the values of the symbols, then those of `inputs`, and gives those of `outputs`.

    Each of the `writes` is an operation that overwrites its first argument.
    """

    def __init__(
        self,
        translation: Translation,
        outputs: Sequence[fx.Node],
        writes: Sequence[fx.Node],
        symbols: Sequence[Var],
        weights: str | None,
        build: Build,
    ) -> None:
        values = tuple(translation.values[node] for node in outputs)
        updates = tuple((translation.values[node.args[0]], translation.values[node]) for node in writes)
        used = nodes.in_order([*values, *(new for _, new in updates)])
        inputs = tuple(node for node in used if isinstance(node, nodes.Input))
        backend, graph = backend_for(build.target), nodes.Graph(inputs, values, updates)
        # Weights that are read in place stay as PyTorch holds them.
        program, packings = compile_graph(graph, weights if backend.library.panels else None, symbols, build)
        self.inputs = [translation.inputs[node] for node in inputs]
        results = [node.meta["val"] for node in outputs]
        self._dtypes = [dtype_of(result.dtype) for result in results]
        # Dynamo guards the layout of a graph's arguments. That of an operation's result is only what tracing predicted.
        self._unguarded = [number for number, node in enumerate(self.inputs) if node.op != "placeholder"]
        self._tuples = [part for each in results for part in (shape_of(each), tuple(map(size_of, each.stride())))]
        for number in self._unguarded:
            self._tuples += [shape_of(traced := self.inputs[number].meta["val"]), strides_of(traced)]
        self._evaluate = evaluator(symbols, list(itertools.chain(*self._tuples)))
        self._layouts = lru_cache(_LAYOUTS_KEPT)(self._layouts_at)
        self._place, self._calls = translation.device, program.calls
        self._program = backend.hosted(program, lent_by_torch(self._place))
        numbers = {tensor.storage: number for number, tensor in enumerate(program.inputs)}
        self._weights = PackedWeights(packings, [numbers[each.source.storage] for each in packings])

    def _layouts_at(self, symbols: tuple[int, ...]) -> tuple[list[Callable[[], torch.Tensor]], list[_Promise]]:
        """What allocates each output, and the number, shape and strides of each unguarded input."""
        values = iter(self._evaluate(*symbols))
        tuples = [tuple(itertools.islice(values, len(each))) for each in self._tuples]
        layouts = zip(tuples[::2], tuples[1::2], strict=True)
        allocators = [allocator(self._place, *next(layouts), dtype) for dtype in self._dtypes]
        return allocators, [(number, *layout) for number, layout in zip(self._unguarded, layouts, strict=True)]

    def run(self, symbols: tuple[int, ...], *given: torch.Tensor) -> list[torch.Tensor]:
        inputs, (allocators, promised) = list(given), self._layouts(symbols)
        for number, shape, strides in promised:
            inputs[number] = as_promised(inputs[number], shape, strides)
        addresses = list(map(_ADDRESS, inputs))
        weights = self._weights.resolve(inputs, addresses)
        outputs = list(map(with_room, allocators))
        addresses += weights.addresses
        addresses += map(_ADDRESS, outputs)
        report = current_report()
        times = None if report is None else np.zeros(len(self._calls) + 1, np.int64)
        if not self._program(symbols, addresses, times):
            raise Declined
        if report is not None and times is not None:
            for call, nanoseconds in zip(self._calls, np.diff(times).tolist(), strict=True):
                record_kernel(report, call.kind, call.origins, nanoseconds / 1e9)
        return outputs
