"""Compiled plans, and running them on the shards of a JAX array."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tilewright.resharding.grids import Grid, quotient
from tilewright.resharding.lowering import AXIS, run_steps
from tilewright.resharding.plan import ReshardPlan
from tilewright.resharding.steps import Step

_KEPT_BLANK_BYTES = 64 << 10
_MAX_QUEUED = 8
"""XLA's CPU runtime can deadlock when collectives fill its queue, which holds 32 programs for each device."""
_receipts: deque[Any] = deque()
_waiting = threading.Lock()


def wait(*, until: int = 0) -> None:
    """Block until at most this many programs are unfinished here. A process that only sends has no result to await."""
    with _waiting:
        while len(_receipts) > until:
            _receipts.popleft().block_until_ready()


def _stacked(devices: Sequence[Any], tile: Grid, dtype: Any) -> Any:
    """The type of one tile on each device, end to end. Any array's shards are such an array, without a copy."""
    sharding = NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS))
    return jax.ShapeDtypeStruct((len(devices) * tile[0], *tile[1:]), dtype, sharding=sharding)


@contextmanager
def _tracing(stack: Any) -> Iterator[None]:
    """Set the caller's mesh aside, and allow offsets past 32 bits."""
    with jax.set_mesh(stack.sharding.mesh), jax.enable_x64(True):
        yield


class Program:
    """Steps compiled for some devices. `cast` happens before sending if it narrows, and afterwards if it widens."""

    def __init__(self, devices: tuple[Any, ...], tile: Grid, dtype: Any, cast: Any, steps: tuple[Step, ...]) -> None:
        def reshard(shard: Any) -> Any:
            moved = run_steps(shard.astype(cast) if cast.itemsize <= dtype.itemsize else shard, steps)
            return moved.astype(cast), jnp.zeros(1, np.int8)  # a receipt: it is ready when the program has finished

        self._input = _stacked(devices, tile, dtype)
        self._local = [device for device in devices if device.process_index == jax.process_index()]
        self._tile = tile
        self._fillers: dict[tuple[Any, ...], Any] = {}
        sharding = self._input.sharding
        mapped = jax.shard_map(
            reshard, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec, check_vma=False
        )
        self._jitted = jax.jit(mapped, out_shardings=sharding)
        with _tracing(self._input):
            self.executable = self._jitted.lower(self._input).compile()

    def __call__(self, shards: dict[Any, Any]) -> dict[Any, Any]:
        """From the tile on each local device of the source, the new tile on each local device of the plan."""
        if empty_handed := tuple(device for device in self._local if device not in shards):
            shards = shards | self._blanks(empty_handed)
        tiles = [shards[device] for device in self._local]
        stack = jax.make_array_from_single_device_arrays(self._input.shape, self._input.sharding, tiles)
        wait(until=_MAX_QUEUED - 1)
        moved, receipt = self._launch(stack)
        _receipts.append(receipt)
        return shards_of(moved)

    def _launch(self, stack: Any) -> Any:
        try:
            return self.executable(stack)
        except ValueError:
            if stack.format.layout == self.executable.input_formats[0][0].layout:
                raise
        # The tiles have another memory layout, as 4-bit ones do, and jit compiles for that.
        with _tracing(stack):
            return self._jitted(stack)

    def _blanks(self, devices: tuple[Any, ...]) -> dict[Any, Any]:
        """Every device runs the same program, so those outside the source need a blank tile to run it on."""
        if devices not in self._fillers:
            blank = _stacked(devices, self._tile, self._input.dtype)
            zeros = jax.jit(lambda: jnp.zeros(blank.shape, blank.dtype), out_shardings=blank.sharding)
            with _tracing(blank):
                fill = zeros.lower().compile()
            small = math.prod(self._tile) * blank.dtype.itemsize <= _KEPT_BLANK_BYTES
            self._fillers[devices] = cache(fill.__call__) if small else fill
        return shards_of(self._fillers[devices]())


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
