"""The question turned round: the smallest hardware in the catalogue that serves a model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tilewright.hardware import AcceleratorProfile, AcceleratorRegistry, DeviceSpec, device_catalogue
from tilewright.hardware.descriptions import NODE_DEVICES, connect
from tilewright.placement.errors import PlanError
from tilewright.placement.planner import estimates, plan_workload
from tilewright.placement.plans import Plan
from tilewright.placement.readers import ModelSource, read_model
from tilewright.placement.search import Candidate, Fixed, candidates, ranked
from tilewright.placement.workload import make_workload, whole_number

_COUNTS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256, 512, 1024)
_WORTHWHILE_GAIN = 1.05


@dataclass(frozen=True)
class Recommendation:
    hardware: str
    """As `plan` takes it, such as "2xh100"."""
    memory_bytes: int
    tokens_per_second: float
    plan: Plan


def _most_devices(spec: DeviceSpec) -> int:
    """Only devices with a fast link are built into clusters."""
    return 1 if spec.unified or spec.kind == "cpu" else _COUNTS[-1] if spec.link_devices > 2 else NODE_DEVICES


def _speed(chosen: Candidate) -> float:
    if chosen.share.workload.train or chosen.share.workload.objective == "throughput":
        return chosen.throughput
    speeds = estimates(chosen)
    return speeds.decode_tokens_per_second or speeds.prefill_tokens_per_second or 0.0


def recommend(
    model: ModelSource, *, tokens_per_second: float | None = None, limit: int = 8, **options: Any
) -> list[Recommendation]:
    """Up to `limit` configurations, those with the fewest devices and then the least memory first.

    `options` are the workload arguments of `plan`. `tokens_per_second` is what each sequence must decode at; when
    training, or with the throughput objective, it is the total.
    """
    target = 0 if tokens_per_second is None else tokens_per_second
    if not isinstance(target, int | float) or not 0 <= target < math.inf:
        raise PlanError(f"tokens per second must be a number that is not negative, got {tokens_per_second!r:.40}")
    described, limit = read_model(model), whole_number(limit, "limit")
    workload = make_workload(described, **options)
    weights = workload.weight_bytes(described)
    specs = sorted(device_catalogue().values(), key=lambda spec: (spec.memory_bytes, -spec.bandwidth))
    speeds = {spec.name: 0.0 for spec in specs}  # The best so far, of the devices still worth trying.
    found: list[Recommendation] = []
    for count in _COUNTS:
        for spec in specs:
            if spec.name not in speeds or count > _most_devices(spec) or count * spec.memory_bytes < weights:
                continue
            devices = connect([AcceleratorProfile.from_spec(spec)] * count)
            if not (order := ranked(list(candidates(described, workload, devices, Fixed())))):
                continue
            speed, before = _speed(order[0]), speeds.pop(spec.name)
            if speed >= target:
                answer = plan_workload(described, workload, AcceleratorRegistry(devices), Fixed())
                found.append(Recommendation(f"{count}x{spec.name}", count * spec.memory_bytes, speed, answer))
                if len(found) == limit:
                    return found
            elif count <= NODE_DEVICES or speed > _WORTHWHILE_GAIN * before:
                speeds[spec.name] = speed
    return found
