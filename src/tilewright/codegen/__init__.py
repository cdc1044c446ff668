"""Lowered IR to LLVM IR and object code."""
