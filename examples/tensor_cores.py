"""A bfloat16 product on tensor cores, scheduled by hand. It needs no GPU:

tilewright run examples/tensor_cores.py:schedule --target cuda-emulator
tilewright show examples/tensor_cores.py:schedule --target cuda:sm_90 --stage asm
"""

import tilewright as tw
from tilewright import script as T
from tilewright.layout import TileDistributionEncoding, get_preset, make_embed_tile_distribution_encoding

M, N, K = 128, 128, 256


@T.prim_func
def product(A: T.Buffer((M, K), "bfloat16"), B: T.Buffer((N, K), "bfloat16"), C: T.Buffer((M, N), "float32")):
    for i, j, k in T.grid(M, N, K):
        with T.block("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = 0.0
            C[vi, vj] += T.float32(A[vi, vk]) * T.float32(B[vj, vk])


# A block's 64 × 64 sums: 2 × 2 warps, each with 2 × 4 copies of the instruction's 16 × 8 fragment.
WARPS = TileDistributionEncoding([], [[2, 2], [2, 4]], [[1], [2]], [[0], [0]], [1, 2], [1, 1])
SUMS = make_embed_tile_distribution_encoding(WARPS, get_preset("mma-m16n8k16-c"))


def on_tensor_cores() -> tw.Schedule:
    sch = tw.Schedule(product)
    i, j, k = sch.get_loops("C")
    (i, rows), (j, columns), (k, depth) = sch.split(i, [None, 64]), sch.split(j, [None, 64]), sch.split(k, [None, 32])
    sch.reorder(i, j, k, rows, columns, depth)
    result = sch.cache_write("C", 0, "local")
    sch.reverse_compute_at(result, j)
    start = sch.decompose_reduction("C", k)

    down, rows, m = sch.split(rows, [2, 2, 16])
    across, columns, n = sch.split(columns, [2, 4, 8])
    step, depth = sch.split(depth, [2, 16])
    sch.reorder(down, across, step, rows, columns, m, n, depth)
    for operand in "AB":
        tile = sch.cache_read("C", operand, "shared")
        fragment = sch.cache_read("C", f"{operand}_shared", "local")
        sch.compute_at(fragment, step)
        sch.tensorize(sch.split(sch.get_loops(fragment)[-2], [None, 16])[1], "ldmatrix_bfloat16")
        sch.compute_at(tile, k)
        _, *threads, vector = sch.split(sch.fuse(*sch.get_loops(tile)[-2:]), [None, 2, 2, 32, 8])
        for loop, axis in zip(threads, "zyx", strict=True):
            sch.bind(loop, f"threadIdx.{axis}")
        sch.vectorize(vector)
    sch.tensorize(m, "mma_m16n8k16_bfloat16")
    for block in (start, result):
        sch.vectorize(sch.distribute(sch.get_loops(block)[-2:], SUMS)[-1])
    sch.pipeline(k, stages=3)
    for loop, axis in ((i, "blockIdx.y"), (j, "blockIdx.x"), (down, "threadIdx.z"), (across, "threadIdx.y")):
        sch.bind(loop, axis)
    return sch


schedule = on_tensor_cores()
