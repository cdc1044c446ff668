"""Faults that users of TVM, Halide, Exo, Triton and TileLang have reported, each with its right value."""

import contextlib
import mmap

import numpy as np
import pytest
from compiler.kit import array, check, interpreted, junk, matmul, run, schedule

import tilewright as tw
from tilewright import script as T

COPY = "def f(A: T.Buffer(shape), B: T.Buffer(shape)):\n for {0} in T.grid(*shape): B[{0}] = A[{0}]"


def test_nested_uneven_splits_run_each_point_once():
    sch = schedule("def f(B: T.Buffer((10,))):\n for i in range(10): B[i] += 1")
    sch.split(sch.split(sch.get_loops("B")[0], [None, 5])[1], [None, 3])
    check(sch, array([0] * 10), expected=[1] * 10)


def test_an_init_under_an_uneven_split_is_guarded():
    sch = tw.Schedule(matmul(5, 1, 5))
    sch.compute_at("multiply", sch.split(sch.get_loops("finish")[0], [None, 4])[0])
    check(sch, array(np.ones((5, 5))), array(np.ones((1, 5))), array([[0]] * 5), junk(5, 1), expected=[[5]] * 5)


@pytest.mark.parametrize(("first", "second"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_second_rfactor_keeps_the_right_guard(first, second):
    sch = schedule("def f(A: T.Buffer((9,)), S: T.Buffer(())):\n for k in range(9): S[()] += A[k]")
    loops = sch.split(sch.get_loops("S")[0], [None, 4])
    sch.rfactor(loops[first], 0)
    sch.rfactor(sch.split(loops[1 - first], [None, 2])[second], 0)
    check(sch, array(range(1, 10)), array(0), expected=45)


def test_a_transpose_inlines_into_a_reduction_but_not_the_reverse():
    sch = schedule("""
    def f(A: T.Buffer((2, 2)), B: T.Buffer((2, 2)), C: T.Buffer((2, 2))):
        At = T.alloc_buffer((2, 2))
        for i, j in T.grid(2, 2): At[i, j] = A[j, i]
        for i, j, k in T.grid(2, 2, 2): C[i, j] += At[i, k] * B[k, j]
    """)
    with pytest.raises(tw.ScheduleError, match="is a reduction"):
        sch.reverse_compute_inline("C")
    sch.compute_inline("At")
    check(sch, array([[1, 2], [3, 4]]), array(np.eye(2)), array(np.zeros((2, 2))), expected=[[1, 3], [2, 4]])


def test_division_and_remainder_simplify_rightly():
    sch = schedule("def f(B: T.Buffer((4,), 'int64')):\n for i in range(4): B[i] = ((i % 20) // 2 * 2) % 4")
    check(sch, junk(4, dtype="int64"), expected=[0, 0, 2, 2])


@pytest.mark.parametrize("how", [tw.compile, tw.jit, interpreted])
@pytest.mark.parametrize("op", ["max", "min"])
def test_nan_survives_max_and_min_on_either_side(op, how):
    for pair in ("A[i], 2", "2, A[i]", "A[i], A[1 - i]"):
        func = T.parse(f"def f(A: T.Buffer((2,)), B: T.Buffer((2,))):\n for i in range(2): B[i] = T.{op}({pair})")
        assert np.isnan(run(func, array([np.nan, 2]), junk(2), how=how)).tolist() == [True, "1 - i" in pair]


@pytest.mark.parametrize("length", [3, 77])
def test_a_max_reduction_finds_nan_anywhere(length):
    func = T.parse("def f(A: T.Buffer(('n',)), S: T.Buffer(())):\n for k in range(n): S[()] = T.max(S[()], A[k])")
    kernel = tw.jit(func)
    for position in range(length):
        values, peak = array(range(length)), array(-np.inf)
        values[position] = np.nan
        kernel(values, peak)
        assert np.isnan(peak)


def test_compute_at_inside_a_vectorized_loop():
    sch = schedule("""
    def f(A: T.Buffer((9,)), D: T.Buffer((9,))):
        B, C = T.alloc_buffer((9,)), T.alloc_buffer((9,))
        for i in range(9): B[i] = A[i] + 1
        for i in range(9): C[i] = B[i] + 1
        for i in range(9): D[i] = C[i] + 1
    """)
    _, lane = sch.split(sch.get_loops("D")[0], [None, 4])
    sch.vectorize(lane)
    sch.compute_at("C", lane)
    sch.compute_at("B", lane)
    check(sch, array(range(9)), junk(9), expected=range(3, 12))


def test_rfactor_refuses_a_plain_assignment():
    sch = schedule("def f(G: T.Buffer((4,))):\n for r in range(2): G[r] = r + 1")
    with pytest.raises(tw.ScheduleError, match="not a reduction"):
        sch.rfactor(sch.get_loops("G")[0], 0)
    check(sch, array([9] * 4), expected=[1, 2, 9, 9])


def test_a_masked_store_keeps_the_live_lanes():
    sch = schedule("def f(B: T.Buffer((5,))):\n for i in range(5): B[i] = 2 * i")
    sch.vectorize(sch.split(sch.get_loops("B")[0], [None, 4])[1])
    check(sch, junk(5), expected=[0, 2, 4, 6, 8])


@pytest.mark.parametrize("how", [tw.compile, interpreted])
def test_an_input_that_is_also_the_output_is_read_first(how):
    values = array([1, 2, 3, 4])
    how(T.parse("def f(A: T.Buffer((4,)), B: T.Buffer((4,))):\n for i in range(4): B[i] = A[3 - i]"))(values, values)
    assert values.tolist() == [4, 3, 2, 1]


def test_a_loop_cannot_rise_above_the_variable_of_its_bound():
    sch = schedule("def f(S: T.Buffer(())):\n for i in range(3):\n  for j in range(i + 1): S[()] += 1")
    with pytest.raises(tw.ScheduleError, match="extent of `j` depends on `i`"):
        sch.reorder(*sch.get_loops("S")[::-1])
    check(sch, array(0), expected=6)


def test_offsets_are_64_bit():
    func = T.parse("""
    def f(A: T.Buffer((40001, 65536), "uint8"), rows: T.Buffer((1,), "int32"), B: T.Buffer((2,), "int64")):
        B[0] = A[rows[0], 0]
        for i in range(40000, 40001): B[1] = i * 65536
    """)
    untouched = np.frombuffer(mmap.mmap(-1, 40001 * 65536), np.uint8).reshape(40001, 65536)
    untouched[40000, 0], result = 7, junk(2, dtype="int64")
    tw.compile(func)(untouched, array([40000], "int32"), result)
    assert result.tolist() == [7, 2621440000]


def test_division_rounds_down():
    sch = schedule("""
    def f(A: T.Buffer((2,), "int32"), B: T.Buffer((3,), "int32")):
        B[0], B[1], B[2] = A[0] // A[1], A[0] % A[1], T.ceildiv(A[0], A[1])
    """)
    check(sch, array([-7, 2], "int32"), junk(3, dtype="int32"), expected=[-4, 1, -3])


def test_a_transposed_view_is_not_taken_for_dense():
    result = junk(2, 2)
    tw.jit(T.parse(COPY.format("i, j"), {"shape": (2, 2)}))(array([[1, 2], [3, 4]]).T, result)
    assert result.tolist() == [[1, 3], [2, 4]]


def test_the_tail_of_a_reduction_counts():
    sch = tw.Schedule(matmul(1, 1, 24))
    sch.vectorize(sch.split(sch.get_loops("multiply")[2], [None, 16])[1])
    check(sch, array([[1] * 24]), array([[1] * 24]), array([[0]]), junk(1, 1), expected=[[24]])


def test_workers_that_do_not_divide_the_range(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "4")
    for factors in ([4, None], [None, 1]):
        sch = schedule("def f(B: T.Buffer((10,))):\n for i in range(10): B[i] = 1")
        sch.parallel(sch.split(sch.get_loops("B")[0], factors)[0])
        check(sch, junk(10), expected=[1] * 10)


def test_vectors_need_no_alignment():
    result = junk(9)
    tw.jit(T.parse(COPY.format("i"), {"shape": (8,)}))(array(range(9))[1:], result[1:])
    assert result.tolist() == [77, *range(1, 9)]


@pytest.mark.parametrize("k", [0, "k"])
def test_the_init_of_an_empty_reduction_keeps_its_guards(k):
    sch = tw.Schedule(matmul(5, 1, k))
    sch.compute_at("multiply", sch.split(sch.get_loops("finish")[0], [None, 4])[0])
    _, i, r = sch.get_loops("multiply")
    sch.reorder(r, i)
    sch.split(i, [None, 3])
    check(sch, junk(5, 0), junk(1, 0), junk(5, 1), junk(5, 1), expected=[[77]] * 5)


def test_an_index_map_cannot_hide_that_a_reduction_is_empty():
    sch = schedule("""
    def f(Sizes: T.Buffer(("n",)), S: T.Buffer(())):
        for a, b in T.grid(n, 6):
            with T.block("S"):
                va, vb = T.axis.remap("RR", [a, b])
                with T.init():
                    S[()] = 0
                S[()] += 1
    """)
    with pytest.raises(tw.ScheduleError, match="may be empty"):
        sch.transform_block_layout("S", lambda a, b: (a + b, b))
    check(sch, junk(0), junk(), expected=0)


EMPTY_SUM = """
def f(A: T.Buffer((4, 0)), Y: T.Buffer((4,))):
    X = T.alloc_buffer((4,))
    for i, k in T.grid(4, 0):
        with T.block("X"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init(): X[vi] = vi + 1
            X[vi] += A[vi, vk]
    for i in range(4): Y[i] = X[3 - i]
    for i in range(4): Y[i] += X[i] * 10
"""


@pytest.mark.parametrize(
    "step",
    [
        lambda s: s.merge(s.get_loops("X")[0], s.get_loops("Y")[0]),
        lambda s: s.compute_at("X", s.get_loops("Y_1")[0]),
    ],
)
def test_the_init_of_an_empty_reduction_stays_ahead_of_its_readers(step):
    with pytest.raises(tw.ScheduleError):
        step(schedule(EMPTY_SUM))


def test_a_guard_that_never_holds_spares_the_init_of_an_empty_reduction():
    sch = schedule(EMPTY_SUM)
    sch.split(sch.split(sch.get_loops("X")[1], [2, 5])[1], [4, None])
    check(sch, junk(4, 0), junk(4), expected=[14, 23, 32, 41])


def test_no_index_map_is_vouched_for_by_an_empty_reduction():
    with pytest.raises(tw.ScheduleError, match="always empty"):
        schedule(EMPTY_SUM).transform_block_layout("X", lambda i, k: (k, i * 2 + 1))


@pytest.mark.parametrize("k", [0, "k"])
def test_what_an_init_reads_is_not_staged_along_an_empty_axis(k):
    sch = tw.Schedule(matmul(3, 2, k))
    sch.fuse_reduction_epilogue("multiply", "finish")
    with pytest.raises(tw.ScheduleError, match="the init needs"):
        sch.reindex_cache_read("multiply", 0, "local", lambda i, j, k: (i, j, k))


def test_an_empty_sum_does_not_start_from_an_addend_that_is_never_added():
    text = EMPTY_SUM.split("    for i in")[0] + "    for i, k in T.grid(4, 0): A[i, k] = X[i] + Y[k]"
    sch = schedule(text)
    with contextlib.suppress(tw.ScheduleError):
        sch.fuse_reduction_epilogue("X", "A")
    check(sch, junk(4, 0), junk(4), expected=junk(4))


def test_an_empty_reduction_loop_does_not_fuse_with_the_loops_of_its_init():
    sch = schedule(EMPTY_SUM)
    i, k = sch.get_loops("X")
    with pytest.raises(tw.ScheduleError, match="may be empty"):
        sch.fuse(i, *sch.split(k, [None, 2]))


def test_an_argmax_over_nothing_keeps_its_init():
    text = """
    def f(A: T.Buffer((3, 0)), X: T.Buffer((3,))):
        Top = T.alloc_buffer((3,))
        for i, j in T.grid(3, 0):
            with T.block("best"):
                vi, vj = T.axis.remap("SR", [i, j])
                with T.init():
                    Top[vi], X[vi] = 0, -1
                if A[vi, vj] >= Top[vi]:
                    Top[vi], X[vi] = A[vi, vj], vj
    """
    check(schedule(text), junk(3, 0), junk(3), expected=[-1] * 3)


def test_an_operand_is_not_read_for_a_product_with_no_rows():
    @T.prim_func
    def f(A: T.Buffer(("m", 4)), B: T.Buffer(("v", 4)), at: T.Buffer((2,), "int32"), Y: T.Buffer(("m", 2))):
        for i, j, k in T.grid(*Y.shape, 4):
            Y[i, j] += A[i, k] * B[at[j], k]

    (sch := tw.Schedule(f)).stage_operand("Y", 1)
    kernel, at = tw.compile(sch), np.array([0, 1], np.int32)
    kernel(junk(0, 4), junk(0, 4), at, junk(0, 2))
    with pytest.raises(tw.BoundsError):
        kernel(junk(1, 4), junk(0, 4), at, junk(1, 2))
