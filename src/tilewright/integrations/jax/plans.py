"""A placement plan on JAX devices: its mesh, and a sharding for each tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tilewright.placement import Plan, PlanError


def mesh(plan: Plan, devices: Sequence[Any] | None = None) -> Any:
    """The mesh, with the axes "data", "pipeline" and "tensor".

    `devices` stand for `plan.devices`, in that order. By default they are the first of `jax.devices()`.
    """
    if not isinstance(plan, Plan):
        raise PlanError(f"expected a plan from tw.plan, got {type(plan).__name__}")
    count = math.prod(plan.mesh_shape.values())
    chosen = jax.devices()[:count] if devices is None else list(devices)
    if not all(isinstance(device, jax.Device) for device in chosen):
        raise PlanError("expected a list of JAX devices")
    if not len(chosen) == len(set(chosen)) == count:
        hint = f'For host devices, call jax.config.update("jax_num_cpu_devices", {count}) before using JAX.'
        raise PlanError(
            f"the plan needs {count} distinct devices, got {len(set(chosen))} in a list of {len(chosen)}",
            hint=hint if devices is None else None,
        )
    return jax.sharding.Mesh(np.array(chosen).reshape(list(plan.mesh_shape.values())), tuple(plan.mesh_shape))


def shardings(plan: Plan, devices: Sequence[Any] | None = None) -> dict[str, Any]:
    """A `NamedSharding` for each of `plan.tensors()`, on the part of the mesh that is its pipeline stage."""
    whole, found = mesh(plan, devices), {}
    for name, tensor in plan.tensors().items():
        home = whole.devices[:, tensor.stage : tensor.stage + 1]
        if tensor.expert_rank is not None:
            home = home.ravel()[tensor.expert_rank : tensor.expert_rank + 1].reshape(1, 1, 1)
        found[name] = jax.NamedSharding(jax.sharding.Mesh(home, whole.axis_names), jax.P(*tensor.spec))
    return found
