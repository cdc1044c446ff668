"""Ready-made operators. They take NumPy or PyTorch arrays, and return the kind of their first argument."""

from tilewright.ops.attend import attention
from tilewright.ops.dense import linear, matmul
from tilewright.ops.packing import PackedWeight, pack
from tilewright.ops.rowwise import layer_norm, rms_norm, softmax

__all__ = ["PackedWeight", "attention", "layer_norm", "linear", "matmul", "pack", "rms_norm", "softmax"]
