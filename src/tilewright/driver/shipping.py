"""`export`: kernels or a model, compiled ahead of time for several CPUs or GPUs, in one file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tilewright.backends import backend_for
from tilewright.backends.base import Artifact
from tilewright.driver import c_export
from tilewright.driver.compiler import plain_function
from tilewright.driver.kernel import Kernel
from tilewright.driver.model_export import export_model
from tilewright.driver.pipeline import AS_SCHEDULED, CompileRequest, tuned_requests
from tilewright.driver.sizes import at_sizes
from tilewright.errors import ArgumentError, Span, TargetError
from tilewright.hardware import Target, host_cpu, target_of, thread_count
from tilewright.hardware.threads import MAX_THREADS
from tilewright.ir.stmt import Module, PrimFunc
from tilewright.runtime.model import Model
from tilewright.schedule import Schedule
from tilewright.script import parse
from tilewright.store import archive
from tilewright.store.files import replace_file
from tilewright.store.records import results_for
from tilewright.version import __version__


def _named(funcs: object) -> Iterable[tuple[object, object]]:
    if isinstance(funcs, Mapping | Module):
        return funcs.items()
    return [(None, each) for each in (funcs if isinstance(funcs, list | tuple) else [funcs])]


def _programs(funcs: object) -> dict[str, tuple[PrimFunc, bool]]:
    """Each function by name, and whether it already has its schedule."""
    programs = {}
    for given, program in _named(funcs):
        func = plain_function(program)
        name = func.name if given is None else given
        if not isinstance(name, str):
            raise ArgumentError(f"expected a string as a kernel's name, got {name!r}")
        if name in programs:
            raise ArgumentError(f"two kernels are named `{name}`", hint="Pass a dictionary to give each its own name.")
        exact = (
            program._artifact.explanation == AS_SCHEDULED
            if isinstance(program, Kernel)
            else isinstance(program, Schedule)
        )
        programs[name] = func, exact
    if not programs:
        raise ArgumentError("there is nothing to export")
    return programs


def _holds_bytes(funcs: Any) -> bool:
    """Whether it is a model with quantised weights."""
    model = funcs._cache.model if hasattr(funcs, "_exported") else funcs
    variants = model._variants if isinstance(model, Model) else ()
    return any(storage.dtype in ("int8", "uint8") for each in variants for storage in each.program.constants)


def _usual_targets(funcs: object) -> Sequence[str | Target]:
    """For a GPU's code that GPU, and otherwise CPUs that cover this machine's architecture."""
    own = [each._target if isinstance(each, Model) else getattr(each, "target", None) for _, each in _named(funcs)]
    backends = [backend_for(target) for target in own if isinstance(target, Target)] or [backend_for(host_cpu())]
    is_quantised = _holds_bytes(funcs)
    return [target for each in backends for target in each.usual_targets(is_quantised=is_quantised)]


def export_targets(names: str | Sequence[str | Target]) -> list[Target]:
    """They are all CPUs, all GPUs or all emulators, so what is loaded takes the same arrays on every machine."""
    targets = list(dict.fromkeys(map(target_of, [names] if isinstance(names, str) else names)))
    if not targets:
        raise TargetError("expected at least one target to export for")
    kinds = {backend_for(each).arrays: each.name for each in targets}
    if len(kinds) > 1:
        raise TargetError(
            f"{' and '.join(kinds.values())} cannot share a file", hint="Export each kind of target by itself."
        )
    return targets


def export(
    funcs: object,
    path: str | os.PathLike[str],
    targets: str | Sequence[str | Target] | None = None,
    *,
    threads: int | None = None,
    c: bool = False,
) -> list[Path]:
    """Compile kernels or a model for each target into one file for `tw.load`, and return the paths written.

    `funcs` is a function, a schedule or a kernel; a list of them; a module or dictionary of them by name; or a model
    from `compile_model` or `LanguageModel`. A plain function gets its stored tuning result, or else the automatic
    schedule for `threads`. The default targets cover this machine's architecture, or are the GPU that `funcs` were
    compiled for. Here the target "cuda" is code for any GPU. With `c`, a C header, an object file for each CPU and, for
    a model, a C file that calls its kernels are written beside `path`.
    """
    machines, path = export_targets(_usual_targets(funcs) if targets is None else targets), Path(path)
    threads = thread_count() if threads is None else threads
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise ArgumentError(f"threads must be a whole number from 1 to {MAX_THREADS}, got {threads!r}")
    if not path.name or not path.parent.is_dir():
        raise ArgumentError(f"cannot write {path}: expected a file's name in a folder that exists")
    backend = backend_for(machines[0])
    if c and not backend.exports_to_c:
        raise ArgumentError(f"only code for a CPU can be exported to C, and the target is {machines[0].name}")
    threads = backend.threads(threads)
    if isinstance(funcs, Model):
        return export_model(funcs, path, machines, threads, c=c)
    if exported := getattr(funcs, "_exported", None):
        if c or not backend.library.panels:
            raise ArgumentError(f"a language model cannot be exported {'to C' if c else 'for a GPU'}")
        model, extra = exported()
        return export_model(model, path, machines, threads, c=False, extra=extra)
    programs = _programs(funcs)
    sources = {name: func.script() for name, (func, _) in programs.items()}
    for text in sources.values():
        # Whatever `load` would refuse should fail here, not where the file is deployed.
        parse(text)
    extras: dict[Path, bytes] = {}
    if c:
        extras[path.with_suffix(".h")] = c_export.header(path.stem, {n: f for n, (f, _) in programs.items()}).encode()
    objects: list[bytes] = []

    def keep(code: bytes) -> int:
        objects.append(code)
        return len(objects) - 1

    def entry(request: CompileRequest) -> dict[str, Any]:
        artifact = request.artifact()
        return {
            "sizes": request.stored[0].key.sizes if request.stored else {},
            "code": keep(artifact.code),
            "checks": artifact.portable_checks(),
            "host": artifact.host,
            "explanation": artifact.explanation,
            "scheduled": request.scheduled().script(),
        }

    builds = []
    for target in machines:
        kernels, general = {}, {}
        for name, (func, exact) in programs.items():
            stored = () if exact else results_for(func, target, threads, borrow=True)
            general[name], sized = (
                (CompileRequest(func, target), []) if exact else tuned_requests(func, target, threads, stored)
            )
            kernels[name] = [entry(request) for request in (general[name], *sized)]
        builds.append(backend_for(target).describe_build(keep) | {"kernels": kernels})
        if c:
            object_path = path.with_suffix(f".{target.name}.o" if len(machines) > 1 else ".o")
            if path in (object_path, *extras) or object_path in extras:
                raise ArgumentError(f"two files of this export would share the name {object_path.name} or {path.name}")
            extras[object_path] = c_export.object_code(path.stem, general, target)
    archive.write(path, {"tilewright": __version__, "functions": sources, "builds": builds}, objects)
    for extra, data in extras.items():
        replace_file(extra, data)
    return [path, *extras]


class Kernels(Mapping[str, Kernel]):
    """The kernels of an exported file, by key or as attributes. `target` is the machine that was chosen from it."""

    def __init__(self, kernels: Mapping[str, Kernel], target: Target) -> None:
        self._kernels, self.target = kernels, target

    def __getitem__(self, name: str) -> Kernel:
        return self._kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        if name not in (kernels := vars(self).get("_kernels", {})):
            raise AttributeError(f"the file has no kernel {name!r}; it has {', '.join(kernels)}")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def __repr__(self) -> str:
        return f"<Kernels {', '.join(self)} for {self.target.name}>"


def load_kernels(path: str | os.PathLike[str], contents: archive.Contents, target: Target, build: Any) -> Kernels:
    manifest, objects, _ = contents

    def parts(func: PrimFunc, entry: dict[str, Any]) -> tuple[PrimFunc, Target, Artifact, partial[PrimFunc]]:
        checks = tuple((buffer, axis, span and Span(*span)) for buffer, axis, span in entry["checks"])
        explanation = f"loaded from {Path(path).name}\n{entry['explanation']}"
        artifact = Artifact(objects[entry["code"]], checks, explanation, entry.get("host"))
        return func, target, artifact, partial(parse, entry["scheduled"])

    kernels = {}
    for name, (general, *sized) in build["kernels"].items():
        func = parse(manifest["functions"][name])
        variants = [(entry["sizes"], partial(Kernel, *parts(at_sizes(func, entry["sizes"]), entry))) for entry in sized]
        kernels[name] = Kernel(*parts(func, general), variants)
    return Kernels(kernels, target)
