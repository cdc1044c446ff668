"""Loading safetensors straight into the shards of a plan."""

from __future__ import annotations

import contextlib
import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from tilewright.integrations.jax.plans import shardings
from tilewright.placement import ModelError, Plan, PlanError
from tilewright.placement.readers.safetensors import indexed_shards, sibling_shards
from tilewright.resharding.errors import require

_FLOATS: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_PLANNED = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}


def load(plan: Plan, checkpoint: str | os.PathLike[str], devices: Sequence[Any] | None = None) -> dict[str, Any]:
    """The weights in a safetensors file, index or folder, named and placed as `shardings(plan, devices)` says.

    Each process reads only its own shards, one at a time. If the plan is for another dtype, they are cast to it.
    """
    require("safetensors", "load")
    targets = shardings(plan, devices)
    if plan.dtype not in _PLANNED:
        raise PlanError(f"only fp32, fp16 and bf16 weights can be loaded, and the plan is for {plan.dtype}")
    with contextlib.ExitStack() as files:
        stored = _find_tensors(plan, _files(Path(checkpoint).expanduser()), files)
        sizes: Counter[str] = Counter()
        for tensor in stored.values():
            sizes[tensor.get_dtype()] += math.prod(tensor.get_shape())
        # A checkpoint that is mostly in the plan's dtype keeps its exceptions, such as float32 norms.
        cast = None if sizes.most_common(1)[0][0] == _PLANNED[plan.dtype] else _PLANNED[plan.dtype]
        arrays: dict[str, Any] = {}
        for name, placement in plan.tensors().items():
            source = placement.tied_to or name
            if source in arrays and targets[source] == targets[name]:
                arrays[name] = arrays[source]
            else:
                arrays[name] = _read(stored[source], targets[name], _FLOATS[cast or stored[source].get_dtype()])
        return arrays


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        patterns = ("model.safetensors.index.json", "model.safetensors", "*.safetensors.index.json")
        main = next((found for pattern in patterns for found in sorted(path.glob(pattern))), None)
        if files := _files(main) if main else sorted(path.glob("*.safetensors")):
            return files
        raise ModelError(f"{path} holds no safetensors files")
    if not path.is_file():
        raise ModelError(f"{path} does not exist", hint="huggingface_hub.snapshot_download fetches a model's folder.")
    return indexed_shards(path) if path.name.endswith(".index.json") else sibling_shards(path)


def _find_tensors(plan: Plan, paths: list[Path], files: contextlib.ExitStack) -> dict[str, Any]:
    """A lazy, checked handle for each tensor of the plan. The checkpoint's other entries are buffers, such as masks."""
    import safetensors

    stored = {}
    for path in paths:
        try:
            file = files.enter_context(safetensors.safe_open(path, framework="numpy"))
        except (OSError, safetensors.SafetensorError) as error:
            raise ModelError(f"cannot read {path} as safetensors: {error}") from error
        for key in file.keys():  # noqa: SIM118 (it is not a mapping)
            try:
                placement = plan.tensor(key)
            except PlanError:
                continue
            if placement.name in stored:
                raise ModelError(f"{path.name} holds {key!r} again, so the files are not one checkpoint; name one")
            stored[placement.name] = tensor = file.get_slice(key)
            if tuple(tensor.get_shape()) != placement.shape or tensor.get_dtype() not in _FLOATS:
                raise ModelError(
                    f"{path.name}: expected {key!r} to be F32, F16 or BF16 of shape {list(placement.shape)}, "
                    f"got {tensor.get_dtype()} of shape {tensor.get_shape()}"
                )
    for name, placement in plan.tensors().items():
        if placement.tied_to and name in stored:
            stored.setdefault(placement.tied_to, stored[name])  # a checkpoint may keep either name of a tied pair
    if missing := [name for name, placement in plan.tensors().items() if (placement.tied_to or name) not in stored]:
        others = f" and {len(missing) - 1} more of the plan's tensors" if missing[1:] else ""
        raise ModelError(f"the checkpoint lacks {missing[0]!r}{others}")
    return stored


def _read(tensor: Any, sharding: Any, dtype: Any) -> Any:
    shape = tuple(tensor.get_shape())
    replicas: dict[tuple[tuple[int, int, int], ...], list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        replicas.setdefault(tuple(map(slice.indices, index, shape)), []).append(device)
    shards = []
    for bounds, holders in replicas.items():
        tile = tensor[tuple(slice(start, stop) for start, stop, _ in bounds)].astype(dtype, copy=False)
        shards += jax.block_until_ready([jax.device_put(tile, device) for device in holders])
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=dtype)
