"""The registry of rules, each of which builds graph nodes for an ATen operation or raises `Unsupported`.

A rule takes the traced result, and then the operation's arguments with nodes in place of tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tilewright.graph import nodes
from tilewright.graph.nodes import Node
from tilewright.integrations.torch.tensors import dtype_of, require, size_of
from tilewright.ir import dtypes

Rule = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Rule)
RULES: dict[str, Rule] = {}
"""By the name of an overload, such as "aten::add.Tensor", or of them all, such as "aten::add"."""
VIEWS: set[Rule] = set()
"""The rules whose results share the memory of their first argument in PyTorch."""


def rule(*names: str, is_view: bool = False) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys((name if "::" in name else f"aten::{name}" for name in names), function))
        VIEWS.update([function] * is_view)
        return function

    return register


def rule_for(target: object) -> Rule | None:
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    name = target._schema.name
    return RULES.get(f"{name}.{target._overloadname}") or RULES.get(name)


def working(dtype: str | torch.dtype) -> str:
    """The type in which PyTorch computes values of this type."""
    name = dtype if isinstance(dtype, str) else dtype_of(dtype)
    return "float32" if name in dtypes.HALVES else name


def typed(value: object, dtype: str) -> Node:
    """A tensor, a number or a symbolic size, converted as PyTorch converts it."""
    if isinstance(value, Node):
        return nodes.cast(value, dtype)
    if isinstance(value, torch.SymInt):
        return nodes.scalar(size_of(value), dtype)
    require(isinstance(value, int | float), "a scalar is complex or computed from a size")
    return nodes.scalar(value != 0 if dtype == dtypes.BOOL else value, dtype)


def widened(x: Node) -> Node:
    return nodes.cast(x, working(x.dtype))
