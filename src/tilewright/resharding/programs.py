"""Compiled plans, and running them on the shards of a JAX array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tilewright.resharding.grids import Grid, quotient
from tilewright.resharding.lowering import AXIS, run_steps
from tilewright.resharding.plan import ReshardPlan
from tilewright.resharding.steps import Step


def _stacked(devices: Sequence[Any], tile: Grid, dtype: Any) -> Any:
    """The type of one tile on each device, end to end. Any array's shards are such an array, without a copy."""
    sharding = NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS))
    return jax.ShapeDtypeStruct((len(devices) * tile[0], *tile[1:]), dtype, sharding=sharding)


def _compiled(function: Any, sharding: Any, *arguments: Any) -> Any:
    # A dimension may be too long for 32-bit offsets.
    with jax.set_mesh(sharding.mesh), jax.enable_x64(True):
        return jax.jit(function, out_shardings=sharding).lower(*arguments).compile()


class Program:
    """Steps compiled for some devices. `cast` happens before sending if it narrows, and afterwards if it widens."""

    def __init__(self, devices: tuple[Any, ...], tile: Grid, dtype: Any, cast: Any, steps: tuple[Step, ...]) -> None:
        def reshard(shard: Any) -> Any:
            return run_steps(shard.astype(cast) if cast.itemsize <= dtype.itemsize else shard, steps).astype(cast)

        self._input = _stacked(devices, tile, dtype)
        self._local = [device for device in devices if device.process_index == jax.process_index()]
        self._tile = tile
        self._fillers: dict[tuple[Any, ...], Any] = {}
        sharding = self._input.sharding
        mapped = jax.shard_map(
            reshard, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec, check_vma=False
        )
        self.executable = _compiled(mapped, sharding, self._input)

    def __call__(self, shards: dict[Any, Any]) -> dict[Any, Any]:
        """From the tile on each local device of the source, the new tile on each local device of the plan."""
        if empty_handed := tuple(device for device in self._local if device not in shards):
            shards = shards | shards_of(self._filler(empty_handed)())
        tiles = [shards[device] for device in self._local]
        stack = jax.make_array_from_single_device_arrays(self._input.shape, self._input.sharding, tiles)
        return shards_of(self.executable(stack))

    def _filler(self, devices: tuple[Any, ...]) -> Any:
        """Every device runs the same program, so those outside the source need a blank tile to run it on."""
        if devices not in self._fillers:
            blank = _stacked(devices, self._tile, self._input.dtype)
            self._fillers[devices] = _compiled(lambda: jnp.zeros(blank.shape, blank.dtype), blank.sharding)
        return self._fillers[devices]


cached_program = lru_cache(maxsize=512)(Program)


def shards_of(array: Any) -> dict[Any, Any]:
    return {shard.device: shard.data for shard in array.addressable_shards}


def program_for(plan: ReshardPlan, source: Any, target: Any, dtype: Any, cast: Any) -> Program | None:
    """The program for a plan between two JAX shardings, or None if this process has nothing to do in it."""
    by_id = {device.id: device for device in source.device_set | target.device_set}
    if not math.prod(plan.shape) or not (source.addressable_devices or target.addressable_devices):
        return None
    tile = quotient(plan.shape, plan.source.grid(plan.shape))
    return cached_program(tuple(by_id[number] for number in plan.devices), tile, dtype, cast, plan.steps)


def execute(program: Program | None, array: Any, target: Any, cast: Any) -> Any:
    """A new array with the target sharding. It shares no memory with the old one."""
    with jax.set_mesh(None):
        if program is None:
            tile = target.shard_shape(array.shape)
            tiles = [jnp.zeros(tile, cast, device=device) for device in target.addressable_devices]
        else:
            # A scalar cannot be stacked, so it travels as a vector.
            moved = program({device: s if s.ndim else s.reshape(1) for device, s in shards_of(array).items()})
            tiles = [moved[d] if array.ndim else moved[d].reshape(()) for d in target.addressable_devices]
    result = jax.make_array_from_single_device_arrays(array.shape, target, tiles, dtype=cast)
    if array.weak_type and cast == array.dtype:
        result = type(result)(result.aval.update(weak_type=True), target, tiles, committed=True)
    return result
