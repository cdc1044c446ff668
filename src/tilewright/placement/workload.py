"""What a model is asked to do, and in which number formats."""

from __future__ import annotations

import numbers
import re
from dataclasses import dataclass

from tilewright.hardware import AcceleratorProfile
from tilewright.hardware.quantities import GIB, parse_bytes
from tilewright.placement.errors import PlanError
from tilewright.placement.formats import BF16, Format, parse_format
from tilewright.placement.model import Model, Tensor

DEFAULT_CONTEXT = 4096
MAX_COUNT = 1 << 30
OBJECTIVES = ("latency", "throughput")
TRAINING_METHODS = ("full", "lora", "sharded")


@dataclass(frozen=True)
class Workload:
    weights: Format
    """The format of the layers' matrices."""
    floats: Format
    """The format of the other weights, and of activations."""
    kv: Format
    as_stored: bool
    context: int
    batch: int
    objective: str = "latency"
    train: str | None = None
    lora_rank: int = 16
    reserve: int | None = None

    @property
    def arithmetic(self) -> str:
        """Integer weights are widened before they are multiplied."""
        return "fp8" if self.weights.name == "fp8" else "fp32" if self.floats.bits == 32 else "bf16"

    def tensor_bytes(self, tensor: Tensor) -> int:
        """For one expert, if there are several."""
        if self.as_stored and tensor.stored_bytes is not None:
            return tensor.stored_bytes
        if tensor.role == "matrix":
            return self.weights.matrix_bytes(tensor.values, tensor.inputs)
        return tensor.values * self.floats.bits // 8

    def weight_bytes(self, model: Model) -> int:
        return sum(self.tensor_bytes(each) * (each.experts or 1) * count for each, count in model.tensor_counts)

    def reserve_on(self, device: AcceleratorProfile) -> int:
        """What is left for the runtime, communication buffers and fragmentation."""
        return min(device.capacity_bytes // 20, 2 * GIB) if self.reserve is None else self.reserve


def whole_number(value: object, what: str) -> int:
    """A count from 1 up. "8k" is 8,192, as is usual for contexts."""
    number = value
    if isinstance(value, str) and (
        found := re.fullmatch(r"(\d{1,3}(?:[,_]\d{3})+|\d{1,12})\s*([km]?)", value.strip().lower())
    ):
        number = int(re.sub("[,_]", "", found[1])) << {"": 0, "k": 10, "m": 20}[found[2]]
    if isinstance(number, bool) or not isinstance(number, numbers.Integral) or not 1 <= int(number) <= MAX_COUNT:
        raise PlanError(f"{what} must be a whole number from 1 to {MAX_COUNT:,}, got {value!r:.40}")
    return int(number)


def floats_beside(weights: Format, model: Model) -> Format:
    """What is not quantised stays in 16 bits."""
    return weights if weights.is_float else model.floats if model.floats.bits == 16 else BF16


def _choice(value: object, choices: tuple[str, ...], what: str) -> str:
    if (word := str(value).strip().lower()) not in choices:
        raise PlanError(f"unknown {what} {value!r:.40}; expected one of {', '.join(choices)}")
    return word


def make_workload(
    model: Model,
    *,
    dtype: object = None,
    kv_dtype: object = None,
    context: int | str | None = None,
    batch: int | str = 1,
    objective: str = "latency",
    train: bool | str | None = None,
    lora_rank: int = 16,
    reserve: int | str | None = None,
) -> Workload:
    stored = model.quantized or model.floats
    weights = stored if dtype is None else parse_format(dtype)
    as_stored = dtype is None or (weights.name == stored.name and model.quantized is not None)
    weights = stored if as_stored else weights
    if not weights.bits:
        hint = "Give the folder with its safetensors files, or choose a dtype."
        raise PlanError(f"the layout of the quantisation method {weights.name!r} is unknown", hint=hint)
    floats = floats_beside(weights, model)
    method = _choice("full" if train is True else train, TRAINING_METHODS, "training method") if train else None
    if method in ("full", "sharded") and not weights.is_float:
        raise PlanError(f"{weights.name} weights cannot be trained; choose the dtype bf16, or train with lora")
    usual_context = min(DEFAULT_CONTEXT, model.max_context or DEFAULT_CONTEXT)
    return Workload(
        weights,
        floats,
        floats if kv_dtype is None else parse_format(kv_dtype, "KV dtype"),
        as_stored,
        usual_context if context is None else whole_number(context, "context"),
        whole_number(batch, "batch"),
        _choice(objective, OBJECTIVES, "objective"),
        method,
        whole_number(lora_rank, "the LoRA rank"),
        None if reserve is None else parse_bytes(reserve, "reserve"),
    )
