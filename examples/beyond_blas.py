"""Contractions that BLAS has no routine for. Try `tilewright run examples/beyond_blas.py:min_plus`."""

from tilewright import script as T

N = 1024
ROWS, DEPTH, GROUP = 4096, 4096, 32


@T.prim_func
def l2_distance(X: T.Buffer((N, N)), Y: T.Buffer((N, N)), D: T.Buffer((N, N))):
    """Distances between all pairs of rows, without the cancellation of |x|² + |y|² - 2x·y."""
    for i, j in T.grid(N, N):
        total = 0.0
        for k in range(N):
            difference = X[i, k] - Y[j, k]
            total += difference * difference
        D[i, j] = T.sqrt(total)


@T.prim_func
def min_plus(A: T.Buffer((N, N)), B: T.Buffer((N, N)), C: T.Buffer((N, N))):
    """One step of all-pairs shortest paths."""
    for i, j in T.grid(N, N):
        C[i, j] = T.infinity("float32")
        for k in range(N):
            C[i, j] = T.min(C[i, j], A[i, k] + B[k, j])


@T.prim_func
def int4_matvec(
    W: T.Buffer((ROWS, DEPTH // 2), "uint8"),
    scale: T.Buffer((ROWS, DEPTH // GROUP)),
    x: T.Buffer((DEPTH,)),
    y: T.Buffer((ROWS,)),
):
    """Weights from -8 to 7, two to a byte with the low half first, and a scale for each group."""
    for i in range(ROWS):
        y[i] = 0.0
        for k in range(DEPTH):
            weight = ((W[i, k // 2] >> (4 * (k % 2))) & 15) - 8
            y[i] += T.float32(weight) * scale[i, k // GROUP] * x[k]
