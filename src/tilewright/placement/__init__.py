"""Whether a model fits on some hardware, and how to split it."""

from tilewright.placement.errors import ModelError, PlanError
from tilewright.placement.exports import TensorPlacement
from tilewright.placement.formats import QuantizationLevel
from tilewright.placement.planner import plan
from tilewright.placement.plans import DevicePlan, Plan
from tilewright.placement.quick import (
    DataParallel,
    ModelShard,
    PipelineParallel,
    ShardingPlan,
    SingleDevice,
    TensorParallel,
    plan_sharding,
)
from tilewright.placement.recommendations import Recommendation, recommend

__all__ = [
    "DataParallel",
    "DevicePlan",
    "ModelError",
    "ModelShard",
    "PipelineParallel",
    "Plan",
    "PlanError",
    "QuantizationLevel",
    "Recommendation",
    "ShardingPlan",
    "SingleDevice",
    "TensorParallel",
    "TensorPlacement",
    "plan",
    "plan_sharding",
    "recommend",
]
