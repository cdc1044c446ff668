"""The operators' kernels for NVIDIA GPUs, and the choice of device."""
