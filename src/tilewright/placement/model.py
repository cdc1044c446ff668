"""A model as the planner sees it: its tensors, how each may be split, and what each layer caches."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tilewright.placement.formats import BF16, Format, ceil_div

MAX_LAYERS = 1024
Role = Literal["matrix", "table", "head", "other"]


@dataclass(frozen=True)
class Tensor:
    """Only a layer's matrices are quantised. A table is looked up, not multiplied."""

    name: str
    shape: tuple[int, ...]
    role: Role = "other"
    axis: int | None = None
    """The axis that tensor parallelism splits."""
    inputs: int = 0
    """The length of the axis that a product sums over."""
    sections: tuple[int, ...] = ()
    """The lengths of the matrices that are fused along `axis`."""
    kv_length: int = 0
    """How much of `axis` belongs to KV heads, which are copied when there are fewer of them than devices."""
    experts: int = 0
    """There is one for each expert: named by "{expert}" in `name`, or else stacked along a new first axis."""
    stored_bytes: int | None = None

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def parameters(self) -> int:
        return self.values * (self.experts or 1)

    def split_axis(self, degree: int) -> int | None:
        """A vocabulary that `degree` does not divide, such as GPT-2's, is split by width instead."""
        if self.axis is None or self.role not in ("table", "head"):
            return self.axis
        return next((axis for axis, length in enumerate(self.shape) if length % degree == 0), None)


@dataclass(frozen=True, eq=False)
class Layer:
    """Equal layers of a model are one object. Their tensors are named relative to the layer."""

    tensors: tuple[Tensor, ...]
    kv_values: int = 0
    windowed: bool = False


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    architecture: str
    layers: tuple[Layer, ...]
    hidden: int
    heads: int
    kv_heads: int
    """How many parts the KV cache can be cut into: 1 for latent attention."""
    attention_width: int
    """The multiply-adds that one query spends on one cached token, in a layer."""
    before: tuple[Tensor, ...] = ()
    after: tuple[Tensor, ...] = ()
    tied: tuple[str, Tensor] | None = None
    """The name of the output head, and the table that it shares."""
    layer_prefix: str = "layers"
    base_prefix: str = ""
    """What the names in a state dict start with. Checkpoints may leave it out."""
    bare_names: bool = False
    modules: tuple[str, ...] = ()
    """Modules without parameters, which a device map must still place."""
    window: int = 0
    active_experts: int = 0
    max_context: int | None = None
    floats: Format = BF16
    quantized: Format | None = None
    origin: Literal["config", "tensors", "count"] = "config"
    notes: tuple[str, ...] = ()

    @cached_property
    def layer_counts(self) -> Counter[Layer]:
        return Counter(self.layers)

    @cached_property
    def tensor_counts(self) -> list[tuple[Tensor, int]]:
        inner = [(tensor, count) for layer, count in self.layer_counts.items() for tensor in layer.tensors]
        return [(tensor, 1) for tensor in self.before + self.after] + inner

    @cached_property
    def parameters(self) -> int:
        return sum(tensor.parameters * count for tensor, count in self.tensor_counts)

    @cached_property
    def active_parameters(self) -> int:
        return sum(each.values * (self.active_experts if each.experts else 1) * n for each, n in self.tensor_counts)

    @cached_property
    def experts(self) -> int:
        return max((tensor.experts for tensor, _ in self.tensor_counts), default=0)

    @cached_property
    def generates(self) -> bool:
        return any(layer.kv_values for layer in self.layer_counts)

    def kv_bytes(self, kv: Format, context: int) -> int:
        """The cache of one sequence."""
        return sum(
            count * ceil_div(layer.kv_values * kv.bits, 8) * (min(context, self.window) if layer.windowed else context)
            for layer, count in self.layer_counts.items()
        )

    def why_not_split(self, degree: int, whole_experts: bool = False) -> str | None:
        """What rules out a tensor-parallel degree, or None if nothing does."""
        if degree == 1:
            return None
        if not self.heads:
            return "the number of attention heads is unknown"
        if self.heads % degree:
            return f"{degree} does not divide the {self.heads} attention heads"
        if self.kv_heads % degree and degree % self.kv_heads:
            return f"{degree} neither divides the {self.kv_heads} KV heads nor is a multiple of them"
        for tensor, _ in self.tensor_counts if self.origin != "count" else ():
            if tensor.role == "matrix" and tensor.axis is not None and not (whole_experts and tensor.experts):
                for length in tensor.sections or [tensor.shape[tensor.axis]]:
                    if length % degree:
                        return f"{degree} does not divide the width {length} of {tensor.name}"
        return None


# The size from which each shape is usual, then its layers, width, heads and KV heads.
_USUAL_SHAPES = (
    (250e9, 126, 16384, 128, 8),
    (50e9, 80, 8192, 64, 8),
    (20e9, 64, 5120, 40, 8),
    (11e9, 40, 5120, 40, 8),
    (5e9, 32, 4096, 32, 8),
    (2e9, 28, 3072, 24, 8),
    (0.5e9, 16, 2048, 16, 4),
    (0, 12, 768, 12, 12),
)


def usual_model(parameters: int, name: str = "") -> Model:
    """A dense model of the shape that is usual for its size, with the parameters spread evenly over its layers."""
    count, hidden, heads, kv_heads = next(shape for least, *shape in _USUAL_SHAPES if parameters >= least)
    count = max(1, min(count, parameters))
    each, extra = divmod(parameters, count)
    kv_values = 2 * kv_heads * hidden // heads
    small, large = (Layer((Tensor("weights", (n,), "matrix", 0, hidden),), kv_values) for n in (each, each + 1))
    note = (
        f"Only the parameter count is known. The shape is assumed: {count} layers of width {hidden}, {heads} heads "
        f"and {kv_heads} KV heads. Give a config.json for the real layers and KV cache."
    )
    layers = (large,) * extra + (small,) * (count - extra)
    return Model(
        name or f"{parameters:,}", "assumed", layers, hidden, heads, kv_heads, 2 * hidden, origin="count", notes=(note,)
    )
