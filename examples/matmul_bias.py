"""D = A·Bᵀ + C as plain loops. Try it with `tilewright run examples/matmul_bias.py`."""

from tilewright import script as T

M, N, K = 1024, 1024, 1024


@T.prim_func
def matmul_bias(
    A: T.Buffer((M, K), "float32"),
    B: T.Buffer((N, K), "float32"),
    C: T.Buffer((M, N), "float32"),
    D: T.Buffer((M, N), "float32"),
):
    for i, j in T.grid(M, N):
        total = 0.0
        for k in range(K):
            total += A[i, k] * B[j, k]
        D[i, j] = total + C[i, j]
