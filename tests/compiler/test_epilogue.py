import numpy as np
import pytest
from compiler.kit import array, check, junk, matmul, operands, schedule

import tilewright as tw
from tilewright import script as T
from tilewright.testing import assert_structural_equal

TEMP, C = "temp[vi, vj]", "C[vi, vj]"


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1)])
@pytest.mark.parametrize(
    ("epilogue", "start", "terms", "addend", "expected"),
    [
        (f"T.max({TEMP} + {C}, 0)", 0, (-3, 2), 0, 0),
        (f"T.min(T.max({TEMP}, 0), 4)", 0, (7, -4), 0, 3),
        (f"{TEMP} - {C}", 0, (1, 2), 10, -7),
        (f"{C} - {TEMP}", 0, (1, 2), 10, 7),
        (f"T.exp({TEMP})", 0, (0, 0), 0, 1),
        (f"{TEMP} + {C}", 5, (1, 2), 10, 18),
        (f"2 * {TEMP} + {C}", 0, (1, 2), 10, 16),
        (f"{TEMP} + {TEMP}", 0, (1, 2), 10, 6),
    ],
)
def test_the_epilogue_applies_once(epilogue, start, terms, addend, expected, order):
    sch = tw.Schedule(matmul(2, 3, 2, epilogue, start), debug_mask="all")
    loops = sch.get_loops("multiply")
    sch.reorder(*(loops[n] for n in order))
    assert sch.fuse_reduction_epilogue("multiply", "finish") is None
    assert sch.func.script().count("\n    for ") == 1
    arguments = array([terms] * 2), array([[1, 1]] * 3), array([[addend] * 3] * 2), junk(2, 3)
    check(sch, *arguments, expected=np.full((2, 3), expected))


SUM = """
def f(A: T.Buffer((1, 2)), C: T.Buffer((1,)), D: T.Buffer((1,)), E: T.Buffer((1,))):
    temp = T.alloc_buffer((1,))
    late = T.alloc_buffer((1,))
    for i, k in T.grid(1, 2):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                temp[vi] = 0
            temp[vi] += A[vi, vk]
    for i in range(1):
        {}
    for i in range(1):
        {}
"""


@pytest.mark.parametrize(
    ("second", "third", "epilogue"),
    [("D[i] = temp[i] + C[i]", "E[i] = temp[i] + C[i]", "D"), ("late[i] = C[i]", "E[i] = temp[i] + late[i]", "E")],
    ids=["a second reader", "an addend made in between"],
)
def test_other_blocks_still_see_what_they_saw(second, third, epilogue):
    sch = schedule(SUM.format(second, third))
    sch.fuse_reduction_epilogue("sum", epilogue)
    check(sch, array([[1, 2]]), array([10]), junk(1), junk(1), expected=[13])


def test_a_sum_starts_from_its_addend():
    sch = tw.Schedule(matmul(4, 5, 6))
    sch.fuse_reduction_epilogue(sch.get_block("multiply"), "finish")
    expected = """
    def fused(A: T.Buffer((4, 6)), B: T.Buffer((5, 6)), C: T.Buffer((4, 5)), D: T.Buffer((4, 5))):
        for i, j, k in T.grid(4, 5, 6):
            with T.block("multiply"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                T.reads(C[vi, vj], A[vi, vk], B[vj, vk])
                T.writes(D[vi, vj])
                with T.init():
                    D[vi, vj] = C[vi, vj]
                D[vi, vj] = D[vi, vj] + A[vi, vk] * B[vj, vk]
    """
    assert_structural_equal(sch.mod["main"], T.parse(expected))
    assert [buffer.name for buffer in sch.get("multiply").reads] == ["C", "A", "B"]


@pytest.mark.parametrize("k", [0, 3])
def test_an_empty_sum_gives_the_addend(k):
    sch = tw.Schedule(matmul(2, 3, "k"))
    sch.fuse_reduction_epilogue("multiply", "finish")
    arguments, expected = operands(2, 3, k)
    check(sch, *arguments, expected=expected)


def test_blocks_in_the_wrong_roles_are_refused():
    with pytest.raises(tw.ScheduleError, match="`finish` is not a reduction"):
        tw.Schedule(matmul(2, 2, 2)).fuse_reduction_epilogue("finish", "multiply")
