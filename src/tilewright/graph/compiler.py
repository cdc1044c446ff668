"""From a graph to a program: its passes, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.driver.kernel import Kernel
from tilewright.driver.sizes import size_sources
from tilewright.driver.variants import library_kernels
from tilewright.graph import nodes
from tilewright.graph.calls import Call, Packing
from tilewright.graph.constants import fold_constants
from tilewright.graph.convolutions import absorb_padding
from tilewright.graph.decompose import decompose
from tilewright.graph.fusion import fuse
from tilewright.graph.layouts import choose_layouts
from tilewright.graph.machines import library_of
from tilewright.graph.narrowing import narrow_weights
from tilewright.graph.nodes import Graph
from tilewright.graph.packing import pack_weights
from tilewright.graph.printer import show
from tilewright.graph.verify import verify
from tilewright.hardware import cpu_target, thread_count
from tilewright.ir.expr import FALSE, Expr, Var, all_of, equal
from tilewright.ir.linear import simplify
from tilewright.ir.stmt import PrimFunc
from tilewright.kernels.panels import fill_panels, zeros_for
from tilewright.lowering.runner import debug_options
from tilewright.runtime.program import Build, KernelCall, Program, Storage, Tensor


def _packed(packings: Sequence[Packing], sources: Mapping[Storage, NDArray[Any]]) -> dict[Storage, NDArray[Any]]:
    def fill(packing: Packing, parts: list[NDArray[Any]]) -> None:
        source, data = packing.source, sources[packing.source.storage]
        steps, flat = [stride * data.itemsize for stride in source.strides], data.ravel().view(f"V{data.itemsize}")
        view = np.lib.stride_tricks.as_strided(flat[source.offset :], source.shape, steps).view(data.dtype)
        fill_panels(parts, packing.dtype, 0, view.reshape(len(view), -1))

    _, arrays = zeros_for([each.parts for each in packings])
    with ThreadPoolExecutor(thread_count()) as pool:
        list(pool.map(fill, packings, arrays))
    pairs = zip(packings, arrays, strict=True)
    return {at: array for each, parts in pairs for at, array in zip((each.panels, each.scale), parts, strict=False)}


def _cases(call: Call, kernels: Mapping[PrimFunc, Kernel]) -> tuple[tuple[Expr, Kernel], ...]:
    """The call's kernels, after those that were tuned at sizes which it can have."""
    cases = []
    for func in (func for _, func in call.cases):
        for sizes, make in kernels[func]._variants:
            own = {name: call.arguments[at].shape[axis] for name, (at, axis) in size_sources(func).items()}  # type: ignore[union-attr]
            if (test := simplify(all_of(equal(own[name], size) for name, size in sizes.items()))) != FALSE:
                cases.append((test, make()))
    return (*cases, *((test, kernels[func]) for test, func in call.cases))


def compile_graph(
    graph: Graph,
    weights: str | None = None,
    symbols: Sequence[Var] | None = None,
    build: Build | None = None,
    progress: Callable[[str], None] | None = None,
) -> tuple[Program, list[Packing]]:
    """The program, and the packings of weights that are inputs. It takes their panels and scales after the inputs.

    `weights` is the type in which weights are packed, if not their own. `symbols` are by default the inputs' sizes.
    """
    verify(graph)
    build = build or Build(cpu_target("cpu"), thread_count())
    library = library_of(build)
    lowered = choose_layouts(absorb_padding(graph))
    lowered = decompose(lowered, image_tiles=library.image_tiles, stored=weights)
    if any(isinstance(node, nodes.Weight) for node in lowered.nodes):
        lowered = fold_constants(lowered)
    lowered = (pack_weights if library.panels else narrow_weights)(lowered, weights)
    if "print" in debug_options():
        print(show(lowered))
    fused = fuse(lowered, build)
    kernels = library_kernels(
        [func for call in fused.calls for _, func in call.cases], build.target, build.threads, progress
    )
    calls = tuple(KernelCall(_cases(call, kernels), call.arguments, call.kind, call.origins) for call in fused.calls)
    arrays = {tensor.storage: node.data for node, tensor in fused.leaves.items() if isinstance(node, nodes.Weight)}
    given = [each for each in fused.packings if each.source.storage not in arrays]
    arrays |= _packed([each for each in fused.packings if each not in given], arrays)
    used = {storage for call in calls for storage in call.storages}
    packed = [Tensor.dense(storage, (storage.count,)) for each in given for storage in (each.panels, each.scale)]
    program = Program(
        graph.symbols if symbols is None else tuple(symbols),
        (*(fused.leaves[node] for node in graph.inputs), *packed),
        tuple(fused.outputs),
        calls,
        {storage: data for storage, data in arrays.items() if storage in used},
        tuple(tensor.storage for node, tensor in fused.leaves.items() if isinstance(node, nodes.State)),
    )
    return program, given
