"""A plan for one array: making it, printing it and saving it."""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.errors import printable
from tilewright.resharding.collectives import Search
from tilewright.resharding.errors import ReshardError
from tilewright.resharding.grids import Grid, quotient
from tilewright.resharding.pairwise import missing_elements
from tilewright.resharding.steps import Send, Step
from tilewright.resharding.tiling import Tiling, as_tiling

_VERSION = 1


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _extents(shape: Grid) -> str:
    return "×".join(map(str, shape)) or "scalar"


def _devices(source: Tiling, target: Tiling) -> tuple[int, ...]:
    return tuple(dict.fromkeys(source.devices + target.devices))


@dataclass(frozen=True)
class ReshardPlan:
    """How an array gets from one tiling to another. `plan_reshard` makes it."""

    shape: Grid
    dtype: np.dtype[Any]
    source: Tiling
    target: Tiling
    steps: tuple[Step, ...]
    donate: bool = False

    @property
    def devices(self) -> tuple[int, ...]:
        """The ids of the devices that take part. Steps name a device by its position here."""
        return _devices(self.source, self.target)

    @property
    def bytes_moved(self) -> int:
        """The bytes that devices receive from other devices, summed over all devices and steps."""
        return sum(step.bytes_moved for step in self.steps)

    @property
    def peak_bytes_per_device(self) -> int:
        """The largest tile that a device holds, before or after any step."""
        grids = [self.source.grid(self.shape), *(step.after for step in self.steps)]
        return math.prod(self.shape) * self.dtype.itemsize // min(map(math.prod, grids))

    def __str__(self) -> str:
        lines = [
            f"{self.dtype.name}[{', '.join(map(str, self.shape))}]",
            f"  from {self.source}, tile {_extents(quotient(self.shape, self.source.grid(self.shape)))}",
            f"  to   {self.target}",
        ]
        for number, step in enumerate(self.steps, 1):
            tile = _extents(quotient(self.shape, step.after))
            lines.append(f"  {number}. {step.kind}: {step.describe()}; tile {tile}, moves {_size(step.bytes_moved)}")
        lines.append(f"  moves {_size(self.bytes_moved)} in all; largest tile {_size(self.peak_bytes_per_device)}")
        return printable("\n".join(lines))

    def to_json(self) -> str:
        """The request, and a summary of the steps that answer it."""
        steps = [
            {"kind": step.kind, "tile": quotient(self.shape, step.after), "bytesMoved": step.bytes_moved}
            for step in self.steps
        ]
        request = {
            "donateInput": self.donate,
            "inSharding": [_encoded(self.source)],
            "outSharding": [_encoded(self.target)],
        }
        return json.dumps(
            {
                "version": _VERSION,
                "shape": self.shape,
                "dtype": self.dtype.name,
                "reshardRequest": request,
                "steps": steps,
                "bytesMoved": self.bytes_moved,
                "peakBytesPerDevice": self.peak_bytes_per_device,
            }
        )

    @staticmethod
    def from_json(text: str | bytes) -> ReshardPlan:
        """Plan a saved request again. The saved steps are for readers, so an edited file cannot give a wrong plan."""
        try:
            saved = json.loads(text)
            if saved["version"] != _VERSION:
                raise ReshardError(f"expected a saved plan of version {_VERSION}, got version {saved['version']!r}")
            request = saved["reshardRequest"]
            (source,), (target,) = map(_decoded, request["inSharding"]), map(_decoded, request["outSharding"])
            return plan_reshard(saved["shape"], saved["dtype"], source, target, donate=request["donateInput"] is True)
        except ReshardError:
            raise
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise ReshardError(f"this is not a saved resharding plan: {type(error).__name__}: {error}") from error


def _encoded(tiling: Tiling) -> dict[str, Any]:
    return {"devices": {"device_ids": tiling.devices}, "mesh": tiling.mesh, "spec": tiling.spec}


def _decoded(entry: Any) -> Tiling:
    return Tiling(dict(entry["mesh"]), entry["spec"], entry["devices"]["device_ids"])


def _checked_shape(shape: Any) -> Grid:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        sizes = (-1,)
    if min(sizes, default=0) < 0:
        raise ReshardError(f"expected a shape of non-negative integers, got {shape!r}")
    return sizes


def checked_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype, dtype) if isinstance(dtype, str) else dtype)
    except (TypeError, ValueError):
        found = np.dtype(object)
    if dtype is None or found.kind in "OSUMm" or found.fields or not found.itemsize:
        raise ReshardError(f"expected a numeric dtype, got {dtype!r}")
    return found


def plan_reshard(
    shape: Sequence[int], dtype: Any, source: object, target: object, *, donate: bool = False
) -> ReshardPlan:
    """Plan the redistribution of an array. It needs neither devices nor JAX.

    `source` and `target` are each a `Tiling`, a tile distribution from `tilewright.layout`, or a JAX sharding.
    No device holds a tile larger than the larger of its source and target tiles.
    """
    sizes, kind = _checked_shape(shape), checked_dtype(dtype)
    old, new = as_tiling(source, sizes), as_tiling(target, sizes)
    return ReshardPlan(sizes, kind, old, new, _steps(sizes, kind.itemsize, old, new), bool(donate))


def _steps(shape: Grid, itemsize: int, source: Tiling, target: Tiling) -> tuple[Step, ...]:
    before, after = source.grid(shape), target.grid(shape)
    devices, held, wanted = _devices(source, target), source.tiles, target.tiles

    def send() -> Send:
        have, want = tuple(map(held.get, devices)), tuple(map(wanted.get, devices))
        return Send(before, after, missing_elements(shape, before, after, have, want) * itemsize, have, want)

    if held.keys() != wanted.keys():
        return (send(),)
    steps = Search(shape, itemsize, before, after, [held[d] for d in devices], [wanted[d] for d in devices]).cheapest()
    if (source.mesh, source.devices) == (target.mesh, target.devices):
        return steps
    # Between unrelated meshes the collectives are kept only when they waste nothing: they take fewer rounds.
    direct = send()
    return (direct,) if direct.bytes_moved < sum(step.bytes_moved for step in steps) else steps
