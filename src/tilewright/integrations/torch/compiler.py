"""The `torch.compile` backend."""

from __future__ import annotations

import logging
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from tilewright.caching import cached_property
from tilewright.errors import ArgumentError, TilewrightError
from tilewright.hardware import GpuTarget
from tilewright.integrations.torch.arguments import Roles, in_place_writes, roles_of, sharing_test
from tilewright.integrations.torch.devices import build_for, emulator_of
from tilewright.integrations.torch.floats import keep_floats_constant
from tilewright.integrations.torch.partition import partition
from tilewright.integrations.torch.regions import Declined, Region
from tilewright.integrations.torch.reports import current_report, record_fallback
from tilewright.integrations.torch.translation import Translation, name_of
from tilewright.kernels.panels import stored_type

_NEEDS_GRADIENTS = "it needs gradients; call the model under torch.no_grad() or torch.inference_mode()"
log = logging.getLogger("tilewright")


def _reported(function: Callable[..., Any], name: str, reason: str) -> Callable[..., Any]:
    def fallback(*arguments: Any, **keywords: Any) -> Any:
        start, result = time.perf_counter(), function(*arguments, **keywords)
        if (report := current_report()) is not None:
            record_fallback(report, name, reason, time.perf_counter() - start)
        return result

    return fallback


class _Assembler:
    """Builds the graph that runs: a call for each region, among the operations that PyTorch keeps."""

    def __init__(
        self, module: fx.GraphModule, roles: Roles, weight_dtype: str | None, emulator: GpuTarget | None
    ) -> None:
        arguments = module.graph.find_nodes(op="placeholder")
        self.parts, self.weight_dtype = partition(module.graph, {arguments[at] for at in roles.weights}), weight_dtype
        self.writes, self.emulator = in_place_writes(module.graph, roles), emulator
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, fx.Node] = {}
        for node in module.graph.find_nodes(op="placeholder"):
            self.copy(node)
        self.symbols = tuple(
            self.graph.call_method(method, (self.copy(node), axis)) if method else self.copy(node)
            for node, method, axis in self.parts.symbols.values()
        )
        (output,) = module.graph.find_nodes(op="output")
        wanted = [*output.all_input_nodes]
        for step in self.parts.steps:
            if not isinstance(step, Translation):
                wanted += step.all_input_nodes
                continue
            wanted += self.parts.sources(n for node in step.members for n in node.all_input_nodes) - step.members.keys()
        self.needed = self.parts.sources(wanted)
        for step in self.parts.steps:
            self.region(step) if isinstance(step, Translation) else self.copy(step)
        self.copy(output)

    def copy(self, node: fx.Node) -> fx.Node:
        if node not in self.copies:
            self.copies[node] = self.graph.node_copy(node, self.copy)
            self.copies[node].meta = {"reason": self.parts.reasons.get(node)}
        return self.copies[node]

    def region(self, translation: Translation) -> None:
        outputs = [node for node in translation.members if node in self.needed and node not in self.writes]
        writes = [node for node in translation.members if node in self.writes]
        if not (outputs or writes):
            return
        build = build_for(translation.device, self.emulator)
        try:
            region = Region(translation, outputs, writes, list(self.parts.symbols), self.weight_dtype, build)
        except TilewrightError as error:
            reason = f"its kernel was refused: {str(error).partition(chr(10))[0]}"
            log.warning("Tilewright leaves %d operations to PyTorch, since %s", len(translation.members), reason)
            for node in translation.members:
                self.parts.reasons[node] = reason
                self.copy(node)
            return

        def kernels(*arguments: Any) -> list[torch.Tensor]:
            return region.run(*arguments)

        if written := [self.copies[node.args[0]] for node in writes]:
            # Beforehand, since a later operation may raise.
            self.graph.call_function(torch.autograd.graph.increment_version, (written,))
        call = self.graph.call_function(kernels, (self.symbols, *map(self.copy, region.inputs)))
        for position, node in enumerate(outputs):
            self.copies[node] = self.graph.call_function(operator.getitem, (call, position))
        # PyTorch then copies the argument to itself, which moves nothing.
        self.copies |= {node: self.copies[node.args[0]] for node in writes}


class _Compiled:
    """An ATen graph, called with a list of its arguments."""

    _boxed_call = True

    def __init__(
        self, module: fx.GraphModule, roles: Roles, weight_dtype: str | None, emulator: GpuTarget | None = None
    ) -> None:
        assembler = _Assembler(module, roles, weight_dtype, emulator)
        self._module = fx.GraphModule(module, assembler.graph)
        self._shares = sharing_test(module.graph, roles, assembler.writes) if assembler.writes else None
        self._forward = self._module.forward
        self._original = _reported(module.forward, "whole graph", "the kernels declined its tensors")
        self._differentiated = _reported(module.forward, "whole graph", "forward-mode tangents are being tracked")

    @cached_property
    def _timed(self) -> Callable[..., Any]:
        graph = fx.Graph()
        graph.output(graph.graph_copy(self._module.graph, {}))
        for node in graph.nodes:
            if node.meta.get("reason") and node.target is not operator.getitem:
                node.target = _reported(node.target, name_of(node), node.meta["reason"])
        forward: Callable[..., Any] = fx.GraphModule(self._module, graph).forward
        return forward

    def __call__(self, arguments: list[Any]) -> Any:
        if forward_ad._current_level >= 0:
            return self._differentiated(*arguments)
        if self._shares and self._shares(arguments):
            return self._original(*arguments)
        try:
            return (self._forward if current_report() is None else self._timed)(*arguments)
        except Declined:
            pass
        return self._original(*arguments)


def _weight_dtype(options: Mapping[str, object]) -> str | None:
    if unknown := [name for name in options if name not in ("weights", "activations", "target")]:
        known = 'it has "weights", "activations" and "target"'
        raise ArgumentError(f"the tilewright backend has no option {unknown[0]!r:.40}; {known}")
    return stored_type(options.get("weights"), options.get("activations"))


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, object] | None = None, mode: object = None
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="tilewright")` calls. Every `mode` gives the same code."""
    weight_dtype = _weight_dtype(options or {})
    compiler = partial(_Compiled, emulator=emulator_of((options or {}).get("target")))
    (output,) = module.graph.find_nodes(op="output")
    results = tree_leaves([node.meta.get("example_value") for node in output.all_input_nodes])
    if torch.is_grad_enabled() and any(getattr(result, "requires_grad", False) for result in results):
        log.warning("Tilewright leaves a graph to PyTorch, since %s", _NEEDS_GRADIENTS)
        return _reported(module.forward, "whole graph", _NEEDS_GRADIENTS)

    parameters = {position for position, value in enumerate(inputs) if isinstance(value, torch.nn.Parameter)}

    def for_inference(aten_module: fx.GraphModule, _: object) -> Callable[..., Any]:
        roles = roles_of(aten_module, parameters)
        if torch._functorch.config.bundled_autograd_cache:
            # It imports Inductor, which takes a second.
            from tilewright.integrations.torch.saving import Saved

            return Saved(compiler, aten_module, roles, weight_dtype)
        return compiler(aten_module, roles, weight_dtype)

    def for_training(aten_module: fx.GraphModule, _: object) -> Any:
        return make_boxed_func(_reported(aten_module.forward, "whole graph", _NEEDS_GRADIENTS))

    compiled: Callable[..., Any] = aot_autograd(fw_compiler=for_training, inference_compiler=for_inference)(
        module, inputs
    )
    return compiled


keep_floats_constant(backend)
