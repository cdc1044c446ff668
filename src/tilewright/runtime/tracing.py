"""Calls made while `torch.compile` traces the caller. It must see one custom operator, and none of our own code."""

from __future__ import annotations

import sys
from types import ModuleType


def is_traced() -> bool:
    return "torch._dynamo" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def custom_ops() -> ModuleType:
    # Dynamo runs an import statement for real, and so the operators are registered when they are first needed.
    from tilewright.integrations.torch import custom_ops

    return custom_ops
