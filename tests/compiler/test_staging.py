"""Staging and inlining where a buffer has several writers, several roles, or is already staged."""

import numpy as np
import pytest
from compiler.kit import check, junk, matmul, operands, schedule, small

import tilewright as tw

ROWS = "def f(A: T.Buffer((7,)), X: T.Buffer((7,))):\n "


@pytest.mark.parametrize(
    ("value", "expected", "copy_is_inside"),
    [
        ("X[i] * 2", lambda x: np.r_[x[0], x[1:] * 2], False),
        ("X[i] + X[T.min(i + 1, 6)]", lambda x: np.r_[x[0], x[1:] + np.r_[x[2:], x[6]]], False),
        ("X[i] + X[i - 1]", np.cumsum, True),
    ],
)
def test_cache_read_of_an_update_in_place(value, expected, copy_is_inside):
    sch = schedule(f"{ROWS}for i in range(1, 7): X[i] = {value}")
    copy = sch.cache_read("X", 0, "local")
    assert (sch.get_loops("X")[0] in sch.get_loops(copy)) == copy_is_inside
    check(sch, small(7), small(7, seed=1), expected=expected(small(7, seed=1)))


def test_the_copy_of_an_update_in_place_moves_into_its_tiles():
    sch = schedule(f"{ROWS}for i in range(7): X[i] = X[i] * A[i]")
    copy = sch.cache_read("X", "X", "local")
    outer, _ = sch.split(sch.get_loops("X")[0], [None, 3])
    sch.compute_at(copy, outer)
    sch.parallel(outer)
    check(sch, small(7), small(7, seed=1), expected=small(7) * small(7, seed=1))


def test_cache_read_cannot_come_between_an_init_and_its_first_step():
    with pytest.raises(tw.ScheduleError, match="just written"):
        tw.Schedule(matmul(2, 2, 2)).cache_read("multiply", "temp", "local")


@pytest.mark.parametrize("order", [("X", "X_1"), ("X_1", "X")])
def test_a_chain_of_updates_in_place_inlines(order):
    steps = ["A[i] * 2", "T.max(X[i], -1)", "X[i] + A[i]"]
    sch = schedule(ROWS + "\n ".join(f"for i in range(7): X[i] = {step}" for step in steps))
    for name in order:
        sch.compute_inline(name)
    assert len(sch.func.body) == 1
    check(sch, small(7), junk(7), expected=np.maximum(small(7) * 2, -1) + small(7))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("range(7): X[i] = X[i] * 2", "range(6): X[i] = X[i] + 1"),
        ("range(6): X[i] = X[i] * 2", "range(7): X[i] = X[i] + 1"),
        ("range(7): X[i] = X[i] * 2", "range(7): X[i] = X[6 - i] + 1"),
        ("range(7): X[i] = X[6 - i] * 2", "range(7): X[i] = X[i] + 1"),
        ("range(7): X[i] = A[6 - i]", "range(7): X[i], A[i] = X[i] + 1, 0"),
    ],
)
def test_an_update_whose_result_is_needed_in_memory_stays(first, second):
    with pytest.raises(tw.ScheduleError):
        schedule(f"{ROWS}for i in {first}\n for i in {second}").compute_inline("X")


def test_inlining_stops_before_the_stack_does():
    value = "T.max(" * 50 + "X{}[i]" + " * 2, 1)" * 50
    lines = [f"X{n} = T.alloc_buffer((2,))\n for i in range(2): X{n}[i] = {value.format(n - 1)}" for n in range(1, 8)]
    sch = schedule("\n ".join(["def f(X0: T.Buffer((2,))):", *lines]))
    with pytest.raises(tw.ScheduleError, match="400 deep"):
        for n in range(1, 7):
            sch.compute_inline(f"X{n}")


@pytest.mark.parametrize("sizes", [(7, 5, 3), ("m", "n", "k")])
def test_reindexing_a_buffer_that_is_already_staged_in_the_loops(sizes):
    sch = tw.Schedule(matmul(*sizes), debug_mask="all")
    i, j, _ = sch.get_loops("multiply")
    outer, _ = sch.split(i, [None, 4])
    sch.compute_at(sch.cache_read("multiply", 0, "global"), outer)
    sch.reverse_compute_at("finish", outer)
    sch.compute_at(sch.reindex_cache_read("multiply", 0, "local", lambda i, j, k: (k, i)), j)
    sch.reverse_compute_at(sch.reindex_cache_write("multiply", 0, "local", lambda i, j, k: (j, i)), j)
    sch.parallel(outer)
    arguments, expected = operands(7, 5, 3)
    check(sch, *arguments, expected=expected)


def test_each_role_of_one_buffer_is_packed_on_its_own():
    sch = schedule("""
    def f(A: T.Buffer((5, 5)), C: T.Buffer((5, 5))):
        for i, j, k in T.grid(5, 5, 5): C[i, j] += A[i, k] * A[k, j]
    """)
    sch.reindex_cache_read("C", 1, "global", lambda i, j, k: (j // 4, k, j % 4))
    sch.reindex("C", "A")
    assert "A_reindex[vi, vk] * A_global[vj // 4, vk, vj % 4]" in sch.func.script()
    check(sch, small(5, 5), junk(5, 5), expected=small(5, 5) @ small(5, 5) + 77)


def test_a_block_laid_out_as_its_buffer_is_indexed_by_its_axes():
    sch = schedule("""
    def f(A: T.Buffer((2, 4, 4)), Y: T.Buffer((2, 4, 4))):
        X = T.alloc_buffer((2, 4, 4))
        for n, y, x in T.grid(2, 4, 4): X[n, y, x] = A[n, y, x] + 1
        for n, y, x in T.grid(2, 4, 4): Y[n, y, x] = X[n, y, x]
    """)
    sch.transform_layout("X", "X", lambda n, y, x: (n * 16 + y * 4 + x,))
    sch.transform_block_layout("X", lambda n, y, x: (n * 16 + y * 4 + x,))
    assert "X[v0] =" in sch.func.script()
    check(sch, small(2, 4, 4), junk(2, 4, 4), expected=small(2, 4, 4) + 1)


def test_a_block_that_never_runs_does_not_vouch_for_a_staged_read():
    sch = schedule("def f(A: T.Buffer((0, 2)), Y: T.Buffer((0, 2))):\n for i, j in T.grid(0, 2): Y[i, j] = A[0, j]")
    with pytest.raises(tw.ScheduleError, match="may be out of bounds"):
        sch.reindex("Y", "A")


def test_a_padded_copy_may_carry_unwritten_elements():
    sch = schedule(f"{ROWS}for i in range(7): X[i] = A[i] + 1")
    sch.reindex_cache_write("X", 0, "local", lambda i: (i // 3, i % 3))
    sch.cache_write("X", 0, "local")
    sch.pad_einsum("X_local_local_in", [2, 2])
    check(sch, small(7), junk(7), expected=small(7) + 1)


def test_nothing_is_inlined_into_a_copy_of_its_padding():
    sch = schedule(f"{ROWS}for i in range(7): X[i] = A[i] + 1")
    sch.reindex_cache_write("X", 0, "local", lambda i: (i // 3, i % 3))
    sch.cache_read("X_local", 0, "local")
    sch.pad_einsum("X_local_local", [3, 3])
    with pytest.raises(tw.ScheduleError, match="also copies elements"):
        sch.compute_inline("X")
