"""Tensor intrinsics: each machine instruction once, with what it computes and how it is emitted."""

from tilewright.intrinsics.dot import (
    DotProduct,
    bfloat_product_for,
    dot_product_for,
    match_instruction,
    matrix_product_for,
    mixed_product_for,
)
from tilewright.intrinsics.registry import TensorIntrin
from tilewright.intrinsics.warp import WARP_INSTRUCTIONS

__all__ = [
    "WARP_INSTRUCTIONS",
    "DotProduct",
    "TensorIntrin",
    "bfloat_product_for",
    "dot_product_for",
    "match_instruction",
    "matrix_product_for",
    "mixed_product_for",
]
