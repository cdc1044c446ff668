"""Lowered IR to LLVM IR for NVIDIA GPUs: a kernel for each launch."""

from tilewright.codegen.cuda.kernels import Entry, emit_kernels

__all__ = ["Entry", "emit_kernels"]
