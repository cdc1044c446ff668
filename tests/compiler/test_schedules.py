import json
from pathlib import Path

import numpy as np
import pytest
from compiler.kit import array, check, junk, matmul, operands, schedule, small

import tilewright as tw
from tilewright import script as T
from tilewright.layout import packed_panels


def blis(sch):
    """Packed panels, three levels of tiles and a local accumulator, by hand."""
    sch.fuse_reduction_epilogue("multiply", "finish")
    panels = sch.reindex_cache_read("multiply", 2, "global", lambda i, j, k: (j // 8, k, j % 8))
    rows = sch.cache_read("multiply", 1, "global")
    local = sch.cache_write("multiply", 0, "local")
    i, j, k = sch.get_loops("multiply")
    (i0, i1, i2), (j0, j1), (k0, k1) = sch.split(i, [None, 2, 3]), sch.split(j, [None, 8]), sch.split(k, [None, 4])
    sch.reorder(i0, j0, i1, k0, k1, i2, j1)
    sch.reverse_compute_at(local, i1)
    sch.compute_at(rows, i0)
    sch.compute_at(panels, j0)
    sch.transform_layout(rows, ("write", 0), lambda i, k: (i // 3, k, i % 3), pad_value=0)
    sch.decompose_reduction("multiply", k0)
    sch.unroll(i2)
    sch.vectorize(j1)
    sch.prefetch(k0, "multiply", 2, distance=2)
    sch.parallel(i0)
    return sch


@pytest.mark.parametrize("shape", [(12, 16, 8), (13, 19, 7), (1, 1, 1)])
def test_a_gemm_scheduled_by_hand(shape):
    arguments, expected = operands(*shape)
    check(blis(tw.Schedule(matmul(*shape), debug_mask="all")), *arguments, expected=expected)


def test_a_stored_trace_of_version_1_replays():
    sch = tw.Schedule(matmul(13, 19, 7))
    tw.Trace.apply_json_to_schedule((Path(__file__).parent / "data/trace_v1.json").read_text(), sch)
    arguments, expected = operands(13, 19, 7)
    check(sch, *arguments, expected=expected)
    assert "T.parallel" in sch.func.script()


@pytest.mark.parametrize(
    ("trace", "message"),
    [
        ("{", "not valid JSON"),
        ([], "an object"),
        ({"version": 9, "steps": []}, "version 9"),
        ({"version": 1, "steps": [{"call": "split"}]}, "step 1"),
        ({"version": 1, "steps": [{"call": "seed", "args": [], "kwargs": {}, "result": None}]}, "no primitive"),
        ({"version": 1, "steps": [{"call": "parallel", "args": [{"ref": "l9"}], "kwargs": {}, "result": None}]}, "l9"),
        ({"version": 1, "steps": [{"call": "split", "args": [1], "kwargs": {}, "result": None}]}, "factors"),
    ],
)
def test_a_malformed_trace_is_refused(trace, message):
    with pytest.raises(tw.ScheduleError, match=message):
        tw.Trace.apply_json_to_schedule(trace, tw.Schedule(matmul(2, 2, 2)))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            lambda s, i, j, k: s.parallel(k),
            r"(?s)parallel\(loop `r`\).*all update `temp\[vi, vj\]`.*<text>:10.*rfactor",
        ),
        (lambda s, i, j, k: s.split(i, [2, 2]), "multiply to 4"),
        (lambda s, i, j, k: s.split(i, [None, 0]), "positive"),
        (lambda s, i, j, k: s.split(i, [None, 4], disable_predication=True), "may not divide"),
        (lambda s, i, j, k: s.fuse(i, k), "consecutive"),
        (lambda s, i, j, k: s.reverse_compute_at("finish", k), "more than once"),
        (lambda s, i, j, k: s.compute_inline("multiply"), "is a reduction"),
        (lambda s, i, j, k: s.compute_at("finish", i), "writes the output"),
        (lambda s, i, j, k: s.cache_read("multiply", 5, "local"), "no index 5"),
        (lambda s, i, j, k: s.transform_layout("multiply", "A", lambda a, b: (b, a)), "is a parameter"),
        (lambda s, i, j, k: s.transform_layout("multiply", "temp", lambda a, b: (a + b,)), "not one-to-one"),
        (lambda s, i, j, k: s.tensorize(j, "dot_8x2_int16"), "does not match"),
        (lambda s, i, j, k: s.get_block("multipyl"), "Blocks: multiply"),
        (lambda s, i, j, k: s.vectorize("multiply"), "expected a loop"),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(step, message):
    sch = tw.Schedule(matmul(6, 6, 6))
    loops, before, trace = sch.get_loops("multiply"), sch.func, str(sch.trace)
    with pytest.raises(tw.ScheduleError, match=message):
        step(sch, *loops)
    assert sch.func is before and str(sch.trace) == trace


def test_dependences_are_exact():
    text = "def f(A: T.Buffer((9, 9))):\n for i, j in T.grid(8, 8): A[i + 1, j] = A[i, j + shift] + 1"
    sch = schedule(text, shift=0)
    sch.reorder(*sch.get_loops("A")[::-1])
    sch.parallel(sch.get_loops("A")[0])
    sch = schedule(text, shift=1)
    with pytest.raises(tw.ScheduleError, match="reverse a dependence"):
        sch.reorder(*sch.get_loops("A")[::-1])


def test_unrolling_a_million_iterations_is_refused():
    sch = schedule("def f(A: T.Buffer((1000000,))):\n for i in range(1000000): A[i] = 0")
    with pytest.raises(tw.ScheduleError, match="1,000,000 copies"):
        sch.unroll(sch.get_loops("A")[0])


def test_handles_follow_rewrites_or_name_what_removed_them():
    sch = tw.Schedule(matmul(4, 4, 4))
    block, (i, j, k) = sch.get_sblock("multiply"), sch.get_loops("multiply")
    sch.split(i, [None, 2])
    sch.decompose_reduction(block, j)
    assert sch.get(block).name == "multiply_update" and sch.get_loops(block)[-2:] == [j, k]
    assert [sch.get(each).name for each in sch.get_producers("finish")] == ["multiply_init", "multiply_update"]
    assert sch.get_output_blocks("root") == sch.get_child_blocks("root")[-1:] == sch.get_consumers(block)
    with pytest.raises(tw.ScheduleError, match="split removed it in step 3"):
        sch.parallel(i)


@pytest.mark.parametrize("shape", [(0, 3), (5, 7), (33, 1)])
def test_symbolic_loops_fuse_split_and_run_in_parallel(shape):
    sch = schedule(
        "def f(A: T.Buffer(('m', 'n')), B: T.Buffer(('m', 'n'))):\n for i, j in T.grid(m, n): B[i, j] += A[i, j]"
    )
    outer, inner = sch.split(sch.fuse(*sch.get_loops("B")), [None, 4])
    sch.parallel(outer)
    sch.vectorize(inner)
    check(sch, small(*shape), junk(*shape), expected=small(*shape) + 77)
    assert "checked" not in tw.compile(sch).explain()


@pytest.mark.parametrize("layout", [packed_panels(13, 8, 4), lambda i, j: (i, j ^ (i % 8))], ids=["adaptor", "swizzle"])
def test_layouts_from_adaptors_and_swizzles(layout):
    sch = tw.Schedule(matmul(13, 8, 5))
    sch.transform_layout("multiply", ("write", 0), layout)
    sch.parallel(sch.get_loops("multiply")[0])
    arguments, expected = operands(13, 8, 5)
    check(sch, *arguments, expected=expected)


TILE = """
def desc(A: T.Buffer((2, 2)), B: T.Buffer((2, 2)), C: T.Buffer((2, 2))):
    for i, j, k in T.grid(2, 2, 2): C[i, j] += A[i, k] * B[j, k]
def impl(A: T.Buffer((2, 2)), B: T.Buffer((2, 2)), C: T.Buffer((2, 2))):
    for k in T.unroll(2):
        for i, j in T.grid(2, 2): C[i, j] += A[i, k] * B[{}]
"""


def test_a_users_intrinsic_is_checked_then_used():
    with pytest.raises(tw.ScheduleError, match="does not compute"):
        tw.TensorIntrin.register("wrong", **T.parse(TILE.format("k, j")))
    tw.TensorIntrin.register("tile", **T.parse(TILE.format("j, k")), override=True)
    sch = tw.Schedule(matmul(5, 4, 7), debug_mask="all")
    sch.pad_einsum("multiply", [2, 2, 2])
    outer, inner = zip(*(sch.split(loop, [None, 2]) for loop in sch.get_loops("multiply")), strict=True)
    sch.reorder(*outer, *inner)
    sch.tensorize(sch.blockize(inner[0]), "tile")
    assert "T.unroll(2)" in sch.func.script()
    arguments, expected = operands(5, 4, 7)
    check(sch, *arguments, expected=expected)


def test_sampling_is_seeded_recorded_and_can_be_forced():
    def sampled(**options):
        sch = tw.Schedule(matmul(24, 4, 4), **options)
        loop = sch.get_loops("multiply")[0]
        sch.split(loop, sch.sample_perfect_tile(loop, 3, max_innermost_factor=4))
        return sch

    (factors,) = sampled(seed=1).trace.decisions
    assert np.prod(factors) == 24 and factors[-1] <= 4 and sampled(seed=1).trace.decisions == [factors]
    assert "T.grid(2, 4, 3, 4, 4)" in sampled(decisions=[[2, 4, 3]]).func.script()
    trace, replayed = sampled().trace, tw.Schedule(matmul(24, 4, 4))
    trace.with_decision(trace.insts[1], [4, 3, 2]).apply_to_schedule(replayed)
    assert "T.grid(4, 3, 2, 4, 4)" in replayed.func.script() and json.dumps(trace.as_json())


def test_names_stay_text_in_printed_code():
    sch = schedule(
        "def f(A: T.Buffer((2,))):\n for i in range(2):\n  with T.block(name): A[i] = 1", name='"); exit()\n\x1b#'
    )
    sch.unroll(sch.get_loops(sch.get_child_blocks("root")[0])[0])
    check(sch, array([0, 0]), expected=[1, 1])


def test_rfactor_keeps_an_init_ahead_of_the_terms_that_read_it():
    sch = schedule("""
    def f(W: T.Buffer((1,)), S: T.Buffer((1,))):
        for k in range(4):
            with T.block("S"):
                vk = T.axis.reduce(4, k)
                with T.init():
                    S[0], W[0] = 0, 2
                S[0] += W[0]
    """)
    with pytest.raises(tw.ScheduleError, match="init writes what its terms read"):
        sch.rfactor(sch.get_loops("S")[0], 0)


@pytest.mark.parametrize("moved", ["B", "C"])
def test_blockized_blocks_move(moved):
    sch = schedule("""
    def f(A: T.Buffer((8, 8)), C: T.Buffer((8, 8))):
        B = T.alloc_buffer((8, 8))
        for i, j in T.grid(8, 8): B[i, j] = A[i, j] * 2
        for i, j in T.grid(8, 8): C[i, j] = B[i, j] + 1
    """)
    rows = {name: sch.split(sch.get_loops(name)[0], [None, 4]) for name in "BC"}
    move, other = (sch.compute_at, "C") if moved == "B" else (sch.reverse_compute_at, "B")
    move(sch.blockize(rows[moved][1]), rows[other][0])
    assert sch.func.script().count("\n    for ") == 1
    check(sch, small(8, 8), junk(8, 8), expected=small(8, 8) * 2 + 1)


def test_inlining_cannot_explode():
    lines = [
        f"X{n} = T.alloc_buffer((2,))\n for i in range(2): X{n}[i] = X{n - 1}[i] * X{n - 1}[i]" for n in range(1, 40)
    ]
    sch = schedule("\n ".join(["def f(X0: T.Buffer((2,))):", *lines]))
    with pytest.raises(tw.ScheduleError, match="the limit is 2,000"):
        for n in range(1, 39):
            sch.compute_inline(f"X{n}")


def test_a_buffer_allocated_between_a_producer_and_its_inlined_consumer():
    sch = schedule("""
    def f(A: T.Buffer((4,)), D: T.Buffer((4,))):
        for i in range(4):
            B = T.alloc_buffer((4,))
            with T.block("B"): B[i] = A[i] * 2
            C = T.alloc_buffer((4,))
            with T.block("C"):
                vi = T.axis.spatial(4, i)
                C[vi] = B[vi] + 1
            D[i] = C[i]
    """)
    sch.reverse_compute_inline("C")
    check(sch, small(4), junk(4), expected=small(4) * 2 + 1)


def test_a_consumer_moves_into_fused_symbolic_loops():
    sch = tw.Schedule(matmul("m", "n", 3), debug_mask="all")
    loop = sch.fuse(*sch.get_loops("multiply")[:2])
    sch.reverse_compute_at("finish", loop)
    for shape in [(3, 5, 3), (2, 0, 3)]:
        arguments, expected = operands(*shape)
        check(sch, *arguments, expected=expected)


def test_a_consumer_stays_out_of_part_of_a_fused_symbolic_loop():
    sch = tw.Schedule(matmul("m", "n", 3))
    for part in sch.loop_partition(sch.fuse(*sch.get_loops("multiply")[:2]), [2, None]):
        with pytest.raises(tw.ScheduleError):
            sch.reverse_compute_at("finish", part)


def test_a_symbolic_sum_splits_into_a_fixed_number_of_parts():
    sch = tw.Schedule(matmul(3, 2, "k"), debug_mask="all")
    parts, _ = sch.split(sch.get_loops("multiply")[2], [3, None])
    sch.rfactor(parts, 0)
    sch.parallel(parts)
    for k in (0, 1, 7):
        arguments, expected = operands(3, 2, k)
        check(sch, *arguments, expected=expected)
