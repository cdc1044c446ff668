"""Tensor intrinsics: each machine instruction once, with what it computes and how it is emitted."""

from tilewright.intrinsics.dot import DotProduct, dot_product_for, match_instruction
from tilewright.intrinsics.registry import TensorIntrin

__all__ = ["DotProduct", "TensorIntrin", "dot_product_for", "match_instruction"]
