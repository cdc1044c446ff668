"""Compiled plans, and running them on the shards of a JAX array."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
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

Shards = dict[Any, Any]
"""The tile on each local device."""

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
    """Steps compiled for some devices, and for `count` arrays of one type, which share each collective.

    `cast` happens before sending if it narrows, and afterwards if it widens.
    """

    def __init__(
        self, devices: tuple[Any, ...], tile: Grid, dtype: Any, cast: Any, steps: tuple[Step, ...], count: int
    ) -> None:
        def reshard(*shards: Any) -> Any:
            sent = [shard.astype(cast) if cast.itemsize <= dtype.itemsize else shard for shard in shards]
            if count == 1:
                moved = [run_steps(sent[0], steps)]
            else:
                lifted = [replace(step, before=(1, *step.before), after=(1, *step.after)) for step in steps]
                moved = list(run_steps(jnp.stack(sent), lifted))
            # The second result is a receipt: it is ready when the program has finished.
            return [each.astype(cast) for each in moved], jnp.zeros(1, np.int8)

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
            self.executable = self._jitted.lower(*[self._input] * count).compile()

    def __call__(self, arrays: Sequence[Shards]) -> list[Shards]:
        """From each array's tiles on the source's local devices, its new tiles on all the plan's local devices."""
        empty_handed = tuple(device for device in self._local if device not in arrays[0])
        blanks = self._blanks(empty_handed) if empty_handed else {}
        tiles = ([shards[d] if d in shards else blanks[d] for d in self._local] for shards in arrays)
        stacks = [jax.make_array_from_single_device_arrays(self._input.shape, self._input.sharding, t) for t in tiles]
        wait(until=_MAX_QUEUED - 1)
        moved, receipt = self._launch(stacks)
        _receipts.append(receipt)
        return list(map(shards_of, moved))

    def _launch(self, stacks: Sequence[Any]) -> Any:
        try:
            return self.executable(*stacks)
        except ValueError:
            if all(stack.format.layout == self.executable.input_formats[0][0].layout for stack in stacks):
                raise
        # The tiles have another memory layout, as 4-bit ones do, and jit compiles for that.
        with _tracing(self._input):
            return self._jitted(*stacks)

    def _blanks(self, devices: tuple[Any, ...]) -> Shards:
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


def shards_of(array: Any) -> Shards:
    return {shard.device: shard.data for shard in array.addressable_shards}


def program_for(plan: ReshardPlan, source: Any, target: Any, dtype: Any, cast: Any, count: int) -> Program | None:
    """The program for a plan between two JAX shardings, or None if this process has nothing to do in it."""
    by_id = {device.id: device for device in source.device_set | target.device_set}
    if not math.prod(plan.shape) or not (source.addressable_devices or target.addressable_devices):
        return None
    tile = quotient(plan.shape, plan.source.grid(plan.shape))
    return cached_program(tuple(by_id[number] for number in plan.devices), tile, dtype, cast, plan.steps, count)


def execute(program: Program | None, arrays: Sequence[Any], target: Any, cast: Any) -> list[Any]:
    """New arrays with the target sharding. They share no memory with the old ones."""
    shape, devices = arrays[0].shape, target.addressable_devices
    with jax.set_mesh(None):
        if program is None:
            moved = [{d: jnp.zeros(target.shard_shape(shape), cast, device=d) for d in devices} for _ in arrays]
        elif shape:
            moved = program(list(map(shards_of, arrays)))
        else:  # A scalar cannot be stacked, so it travels as a vector.
            vectors = program([{d: tile.reshape(1) for d, tile in shards_of(array).items()} for array in arrays])
            moved = [{device: shards[device].reshape(()) for device in devices} for shards in vectors]
    results = []
    for array, shards in zip(arrays, moved, strict=True):
        tiles = [shards[device] for device in devices]
        result = jax.make_array_from_single_device_arrays(shape, target, tiles, dtype=cast)
        if array.weak_type and cast == array.dtype:
            result = type(result)(result.aval.update(weak_type=True), target, tiles, committed=True)
        results.append(result)
    return results
