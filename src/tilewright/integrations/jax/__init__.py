"""Kernels and operators as calls inside `jax.jit` and `shard_map`, and placement plans applied to JAX devices."""

from tilewright.resharding.errors import require

require("jax", __name__)

from tilewright.integrations.jax import ops  # noqa: E402
from tilewright.integrations.jax.calls import function  # noqa: E402
from tilewright.integrations.jax.plans import mesh, shardings  # noqa: E402
from tilewright.integrations.jax.weights import load  # noqa: E402

__all__ = ["function", "load", "mesh", "ops", "shardings"]
