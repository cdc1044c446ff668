"""Row operations of any size. Try `tilewright run examples/rows.py:softmax --size m=512 --size n=768`."""

from tilewright import script as T

m, n = T.int64(), T.int64()


@T.prim_func
def softmax(X: T.Buffer((m, n)), Y: T.Buffer((m, n))):
    for i in range(m):
        peak = -T.infinity("float32")
        for j in range(n):
            peak = T.max(peak, X[i, j])
        total = 0.0
        for j in range(n):
            Y[i, j] = T.exp(X[i, j] - peak)
            total += Y[i, j]
        scale = 1 / total
        for j in range(n):
            Y[i, j] *= scale


@T.prim_func
def rms_norm(X: T.Buffer((m, n)), weight: T.Buffer((n,)), Y: T.Buffer((m, n))):
    for i in range(m):
        squares = 0.0
        for j in range(n):
            squares += X[i, j] * X[i, j]
        scale = T.rsqrt(squares / n + 1e-6)
        for j in range(n):
            Y[i, j] = X[i, j] * scale * weight[j]
