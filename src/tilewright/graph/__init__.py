"""A graph of array operations, fused into few kernels that run one after another with no Python between them."""
