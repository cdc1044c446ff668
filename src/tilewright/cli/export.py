"""`tilewright export`: compile kernels or a model ahead of time into one file."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.backends import backend_for
from tilewright.cli.inputs import load_program, load_programs
from tilewright.cli.models import is_model, load_model, model_inputs
from tilewright.driver.shipping import export, export_targets
from tilewright.errors import ArgumentError, printable
from tilewright.llm.model import LanguageModel


def _is_language_model(source: str) -> bool:
    """A GGUF file, a folder, or what reads as a Hugging Face name and is no file."""
    path = Path(source)
    is_name = not path.exists() and not path.parent.exists() and path.suffix != ".py" and not is_model(source)
    return path.suffix == ".gguf" or path.is_dir() or (is_name and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)))


def command(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE[:KERNEL]...", help="A whole file, one kernel of it, or a model.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write. [default: FILE.twk]")
    ] = None,
    targets: Annotated[
        list[str] | None, typer.Option("--target", help="Such as cpu:x86-64-v3 or cuda:sm_80. Repeatable.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(help="The thread count to schedule for. [default: this machine's]")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(help="Store a model's weights as bfloat16, float16, int8, q8_0 or q4_0.")
    ] = None,
    activations: Annotated[str | None, typer.Option(help="With int8, a model multiplies in integers.")] = None,
    context: Annotated[int | None, typer.Option(help="The most tokens of a language model. [default: 4096]")] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME=FILE.npy", help="An input that decides a model's shapes."),
    ] = None,
    sizes: Annotated[
        list[str] | None, typer.Option("--size", metavar="NAME=N", help="A size that decides a model's shapes.")
    ] = None,
    c: Annotated[bool, typer.Option("--c", help="Also write a C header and an object file for each target.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Report as JSON.")] = False,
) -> None:
    """Compile kernels or a model, with their stored tuning results, into one file for tw.load."""
    kernels: dict[str, Any] = {}
    sources, has_model = [], any(is_model(file) or _is_language_model(file) for file in files)
    if context is not None and not _is_language_model(files[0]):
        raise ArgumentError("--context is for language models")
    if has_model and len(files) > 1:
        raise ArgumentError("a model is exported by itself, with no other file")
    if not has_model and (weights or activations or inputs or sizes):
        raise ArgumentError("--weights, --activations, --input and --size are for models")
    compiled_for = backend_for(export_targets(targets or "cpu")[0]).local_target
    for file in files:
        if _is_language_model(file):
            if activations or inputs or sizes or c:
                raise ArgumentError("a language model takes none of --activations, --input, --size and --c")
            source = Path(os.path.abspath(file))
            sources += [source] * source.exists()
            output = output or Path(f"{source.name.removesuffix('.gguf')}.twk")
            kernels[source.name] = LanguageModel(file, weights=weights, context=4096 if context is None else context)
            continue
        if has_model:
            sources.append(Path(file))
            kernels[Path(file).name] = model = load_model(file, weights, compiled_for, activations)
            if inputs or sizes:
                model._plan(model_inputs(model, inputs, sizes))
            continue
        path, _, name = (file, "", "") if Path(file).exists() or ":" not in file else file.rpartition(":")
        sources.append(Path(path))
        for key, func in ({name: load_program(file)} if name else load_programs(path)).items():
            if key in kernels:
                raise ArgumentError(f"two kernels are named `{key}`")
            kernels[key] = func
    output = output or Path(f"{sources[0].stem}.twk")
    if output.exists() and any(map(output.samefile, sources)):
        raise ArgumentError(f"the output would replace the source file {output}")
    written = export(
        next(iter(kernels.values())) if has_model else kernels, output, targets or None, threads=threads, c=c
    )
    if as_json:
        print(json.dumps({"version": 1, "kernels": list(kernels), "files": list(map(str, written))}))
        return
    print(printable(f"Exported {', '.join(kernels)}:"))
    for each in written:
        print(printable(f"  {each} ({each.stat().st_size:,} bytes)"))
