"""`compile_model`: finds the front end for a source."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilewright.backends import backend_for, target_here
from tilewright.errors import ArgumentError
from tilewright.forking import PROCESS_LOCK
from tilewright.graph.models import Imported, build_model, progress_of
from tilewright.graph.narrowing import check_unpacked
from tilewright.hardware import Target
from tilewright.kernels.panels import stored_type
from tilewright.runtime.model import Model
from tilewright.runtime.program import Build
from tilewright.runtime.signature import in_order


def _front_end(name: str) -> Any:
    try:
        with PROCESS_LOCK:
            return importlib.import_module(f"{__package__}.{name}")
    except ModuleNotFoundError as error:
        if error.name != "onnx":
            raise
        raise ArgumentError("reading ONNX needs the onnx package", hint="Install tilewright[onnx].") from None


def _imported(source: Any, examples: Sequence[Any], dynamic_shapes: Any) -> tuple[Imported, Sequence[Any]]:
    """The source as a graph, and the examples as its inputs."""
    torch, onnx = sys.modules.get("torch"), sys.modules.get("onnx")
    if torch and isinstance(source, torch.nn.Module | torch.export.ExportedProgram):
        return _front_end("torch.exported").imported(source, examples, dynamic_shapes)  # type: ignore[no-any-return]
    if not (isinstance(source, str | os.PathLike) or (onnx and isinstance(source, onnx.ModelProto))):
        kinds = "an ONNX file's path, a ModelProto, a torch.nn.Module or an ExportedProgram"
        raise ArgumentError(f"expected {kinds}, got {type(source).__name__}")
    if dynamic_shapes is not None:
        raise ArgumentError("dynamic_shapes is for PyTorch modules; an ONNX model says itself which sizes are symbolic")
    return _front_end("onnx.importer").imported(source, examples), examples


def compile_model(
    source: Any,
    *examples: Any,
    dynamic_shapes: Any = None,
    weights: object = None,
    activations: object = None,
    target: str | Target = "cpu",
) -> Model:
    """Compile a whole model for inference, into one native call that several threads may make at once.

    source: the path of an ONNX file, an `onnx.ModelProto`, a `torch.nn.Module` or a `torch.export.ExportedProgram`.
    examples: inputs, which a module needs. For the others they are checked, and compiled for if shapes depend on them.
    dynamic_shapes: which sizes of a module's inputs are symbolic, as for `torch.export.export`.
    weights: "bfloat16", "float16", "int8", "q8_0" or "q4_0", to store the weights of products smaller.
    activations: "int8", to quantise each row of a product as it arrives, and multiply in integers.
    target: a CPU or a GPU. For a GPU the source and the examples are on the host, and a call's arrays on the device.

    `model(*arrays, **by_name)` gives a tuple of the outputs, as arrays of the first input's kind. `model.explain()`
    describes the kernels and the memory, and with inputs also the time. `export` writes the model to one file.
    """
    stored = stored_type(weights, activations)
    backend = backend_for(target_here(target))
    if not backend.library.panels:
        check_unpacked(stored)
    machine = Build(backend.target, backend.threads())
    with progress_of(Path(source).name if isinstance(source, str | os.PathLike) else "the model") as show:
        show("reading it")
        imported, inputs = _imported(source, examples, dynamic_shapes)
        model = build_model(imported, machine, stored, show)
    if inputs:
        model._plan(model._arrays(in_order(model._names, inputs, {})))
    return model
