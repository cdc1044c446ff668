import copy
import pickle
import random
import re
import subprocess
import sys

import numpy as np
import pytest
from layout.samples import random_stages

import tilewright as tw
from tilewright import layout as L
from tilewright import script as T
from tilewright.ir.expr import Var

MOVES = [L.move_tensor_adaptor_coordinate, L.move_tensor_adaptor_coordinate_efficient]


def alone(transform):
    lower, upper = range(len(transform.lower_lengths)), range(len(transform.upper_lengths))
    return L.make_single_stage_tensor_adaptor([transform], [lower], [upper])


@pytest.mark.parametrize(
    ("transform", "upper_lengths", "upper", "lower"),
    [
        (L.PassThroughTransform(5), (5,), [3], [3]),
        (L.PadTransform(10, 2, 3), (15,), [0], [-2]),
        (L.LeftPadTransform(10, 2), (12,), [5], [3]),
        (L.RightPadTransform(10, 3), (13,), [12], [12]),
        (L.EmbedTransform([3, 4], [1, 10]), (3, 4), [2, 3], [32]),
        (L.UnmergeTransform([3, 4, 5]), (3, 4, 5), [2, 1, 3], [48]),
        (L.MergeTransform([3, 4, 5]), (60,), [48], [2, 1, 3]),
        (L.ReplicateTransform([2, 3]), (2, 3), [1, 2], []),
        (L.InsertTransform(4), (4,), [3], []),
        (L.FreezeTransform(7), (), [], [7]),
        (L.OffsetTransform(8, 16), (8,), [3], [19]),
        (L.SliceTransform(10, 4, 9), (5,), [2], [6]),
        (L.ModuloTransform(4, 16), (16,), [-3], [1]),
        (L.XorTransform([8, 4]), (8, 4), [7, 1], [7, 2]),
        (L.XorTransform([4, 6]), (4, 6), [2, 4], [2, 6]),
        (L.IndexingTransform(3, [5, 0, 2]), (3,), [2], [2]),
        (L.IndexingTransform(3, lambda u: 2 * u, 5), (3,), [2], [4]),
    ],
)
def test_each_transform(transform, upper_lengths, upper, lower):
    assert transform.upper_lengths == upper_lengths
    assert transform.calculate_lower_index(upper).to_list() == lower


@pytest.mark.parametrize(
    ("transform", "valid"),
    [
        (L.PadTransform(10, 2, 3), range(2, 12)),
        (L.LeftPadTransform(10, 2), range(2, 20)),
        (L.RightPadTransform(10, 3), range(-5, 10)),
        (L.PadTransform(10, 2, 3, skip_check=True), range(-5, 20)),
    ],
)
def test_pad_validity(transform, valid):
    assert [u for u in range(-5, 20) if transform.is_valid([u])] == list(valid)
    inside = [
        u for u in range(-5, 20) if L.make_tensor_adaptor_coordinate(alone(transform), [u]).is_valid(check_top=True)
    ]
    assert inside == [u for u in valid if 0 <= u < transform.upper_lengths[0]]


def test_xor_is_its_own_inverse_and_knows_its_reach():
    for rows, columns in np.ndindex(12, 12):
        xor, grid = L.XorTransform([rows + 1, columns + 1]), np.indices((rows + 1, columns + 1))
        lower = xor.calculate_lower_index(grid)
        np.testing.assert_array_equal(xor.calculate_lower_index(lower), grid)
        assert xor.lower_lengths[1] == lower[1].max() + 1


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize(
    ("transform", "start", "step", "end", "change"),
    [
        (L.MergeTransform([4, 8]), 31, 1, [4, 0], [1, -7]),
        (L.MergeTransform([4, 8]), 0, -1, [-1, 7], [-1, 7]),
        (L.ModuloTransform(4, 16), 3, 2, [1], [-2]),
        (L.IndexingTransform(3, [5, 0, 2]), 0, 2, [2], [-3]),
        (L.PadTransform(10, 2, 3), 2, -5, [-5], [-5]),
    ],
)
def test_moves_at_the_edges(move, transform, start, step, end, change):
    adaptor = alone(transform)
    coordinate = L.make_tensor_adaptor_coordinate(adaptor, L.MultiIndex(1, [start]))
    assert move(adaptor, coordinate, [step]).to_list() == change
    assert (coordinate.get_top_index().to_list(), coordinate.get_bottom_index().to_list()) == ([start + step], end)


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("step", [[1], [1, 2, 3], [1, 0.5], 3, [1, [2]]])
def test_a_bad_step_leaves_the_coordinate(move, step):
    adaptor = alone(L.UnmergeTransform([6, 5]))
    coordinate = L.make_tensor_adaptor_coordinate(adaptor, [1, 1])
    with pytest.raises(L.LayoutError, match="the step"):
        move(adaptor, coordinate, step)
    with pytest.raises(L.LayoutError, match="another adaptor"):
        move(alone(L.UnmergeTransform([5, 6])), coordinate, [1, 1])
    assert coordinate.get_bottom_index() == (6,)


def test_the_efficient_move_skips_what_a_step_leaves_alone():
    calls = []
    gather = L.IndexingTransform(4, lambda u: calls.append(u) or 3 - u, 4)
    adaptor = L.make_single_stage_tensor_adaptor([gather, L.PassThroughTransform(4)], [[0], [1]], [[0], [1]])
    coordinate = L.make_tensor_adaptor_coordinate(adaptor, [0, 0])
    for step in ([0, 1], [0, 2], [2, 0]):
        L.move_tensor_adaptor_coordinate_efficient(adaptor, coordinate, step)
    assert (calls, coordinate.get_bottom_index()) == ([0, 2], (1, 3))


@pytest.mark.parametrize("seed", range(150))
def test_random_chains_compose_and_move_alike(seed):
    rng = random.Random(seed)
    stages = random_stages(rng, [8, 6, 4])
    adaptor = L.chain_tensor_adaptors(*stages)
    top = [rng.randrange(n) for n in adaptor.top_lengths]
    slow = L.make_tensor_adaptor_coordinate(adaptor, top)
    fast = copy.copy(slow)
    steps = [[rng.choice([0, 0, 0, 1, -1, 7, -20]) for _ in top] for _ in range(6)]
    for step in rng.choices(steps, k=25):
        assert MOVES[0](adaptor, slow, step) == MOVES[1](adaptor, fast, step)
        assert slow.get_hidden_index() == fast.get_hidden_index()
        index = top = [a + b for a, b in zip(top, step, strict=True)]
        valid = True
        for stage in reversed(stages):
            valid, index = valid and stage.is_valid(index), stage.calculate_bottom_index(index)
        assert (fast.get_bottom_index(), fast.is_valid()) == (index, valid)
    assert pickle.loads(pickle.dumps(adaptor)) == adaptor


def compiled(adaptor, tops):
    """The offset and the validity of each row of `tops`, from a kernel."""
    count, rank = tops.shape

    def offset(top, i):
        return adaptor.calculate_offset([top[i, d] for d in range(rank)])

    def valid(top, i):
        return adaptor.is_valid([top[i, d] for d in range(rank)], check_top=True)

    @T.prim_func
    def evaluate(top: T.Buffer((count, rank), "int32"), out: T.Buffer((2, count), "int64")):
        for i in range(count):
            out[0, i] = offset(top, i)
            out[1, i] = T.cast(valid(top, i), "int64")

    result = np.zeros((2, count), "int64")
    tw.compile(evaluate)(tops.astype("int32"), result)
    return result


@pytest.mark.parametrize("seed", range(40))
def test_ints_arrays_and_compiled_code_agree(seed):
    rng = random.Random(seed)
    memory = L.make_naive_tensor_descriptor([8, 6, 4], [1, 1000, 50])
    memory = rng.choice([L.Swizzle(2, 1, 3), L.Padding(50, 3), L.Padding(1, 0)]).apply(memory)
    descriptor = L.chain_tensor_adaptors(memory, *random_stages(rng, [8, 6, 4]))
    inside = [[rng.randrange(n) for n in descriptor.top_lengths] for _ in range(32)]
    tops = np.array(inside + [[rng.randint(-9, 40) for _ in descriptor.top_lengths] for _ in range(32)], "int16")
    ints = np.array([(descriptor.calculate_offset(t), descriptor.is_valid(t, check_top=True)) for t in tops.tolist()]).T
    np.testing.assert_array_equal(descriptor.calculate_offset(tops.T), ints[0])
    np.testing.assert_array_equal(descriptor.is_valid(tops.T, check_top=True), ints[1])
    np.testing.assert_array_equal(compiled(descriptor, tops), ints)
    assert all(0 <= offset < descriptor.element_space_size for offset in ints[0][ints[1] == 1])


def test_a_gather_reads_a_kernels_buffer():
    def row(table, i):
        return L.IndexingTransform(3, lambda u: table[u], 5).calculate_lower_index([i])[0]

    @T.prim_func
    def gather(table: T.Buffer((3,), "int32"), x: T.Buffer((5,), "float32"), y: T.Buffer((3,), "float32")):
        for i in range(3):
            y[i] = x[row(table, i)]

    result = np.zeros(3, "float32")
    tw.compile(gather)(np.array([4, 0, 2], "int32"), np.arange(10, 15, dtype="float32"), result)
    assert result.tolist() == [14, 10, 12]


@pytest.mark.parametrize(("rows", "depth", "panel", "group"), [(12, 8, 6, 1), (13, 7, 6, 2), (1, 1, 16, 4)])
def test_packed_panels(rows, depth, panel, group):
    matrix = np.arange(1, rows * depth + 1).reshape(rows, depth)
    padded = np.pad(matrix, [(0, -rows % panel), (0, -depth % group)])
    expected = padded.reshape(-1, panel, padded.shape[1] // group, group).swapaxes(1, 2)
    adaptor = L.packed_panels(rows, depth, panel, group)
    packed = np.zeros(adaptor.bottom_lengths, int)
    packed[tuple(adaptor.calculate_bottom_index(np.indices(adaptor.top_lengths)))] = matrix
    np.testing.assert_array_equal(packed, expected if group > 1 else expected[..., 0])


def test_symbolic_lengths():
    m, k, i, j = map(Var, "mkij")
    adaptor = L.packed_panels(m, k, 6, 2)
    assert adaptor.top_lengths == (m, k)
    assert adaptor.bottom_lengths == ((m + 5) // 6, (k + 1) // 2, 6, 2)
    assert adaptor.calculate_bottom_index([i, j]) == (i // 6, j // 2, i % 6, j % 2)
    assert adaptor.is_valid([i, j]) is True
    assert alone(L.RightPadTransform(m, 3)).is_valid([i]) == (i < m)


def test_permuted_upper_ids_transpose():
    keep = [L.PassThroughTransform(3), L.PassThroughTransform(4)]
    turned = L.transform_tensor_descriptor(
        L.make_naive_tensor_descriptor([3, 4], [10, 2]), keep, [[0], [1]], [[1], [0]]
    )
    assert (turned.top_lengths, turned.calculate_offset([3, 1]), turned.element_space_size) == ((4, 3), 16, 27)


def on_memory(lengths, transform):
    return L.chain_tensor_adaptors(L.make_naive_tensor_descriptor(lengths), alone(transform))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.MergeTransform([4, 0]), "MergeTransform lengths[1] must be at least 1, got 0"),
        (lambda: L.PadTransform(4, -1, 0), "PadTransform left must be at least 0, got -1"),
        (lambda: L.PassThroughTransform(2.5), "length must be an integer, got 2.5"),
        (lambda: L.SliceTransform(4, 1, 5), "end must be at most the length, 4, got 5"),
        (lambda: L.EmbedTransform([2, 2], [1]), "strides must have length 2, got 1"),
        (lambda: L.IndexingTransform(3, [0, 1]), "table must have length 3, got 2"),
        (lambda: L.MultiIndex(2, [1]), "must have length 2"),
        (lambda: L.make_tensor_adaptor_coordinate(alone(L.UnmergeTransform([6, 5])), [7]), "must have length 2, got 1"),
        (lambda: alone(L.InsertTransform(2)).calculate_bottom_index([np.ones(2)]), "array of float64"),
        (lambda: L.make_single_stage_tensor_adaptor([L.MergeTransform([2, 2])], [[0]], [[0, 1]]), "lower_idss[0]"),
        (lambda: L.make_single_stage_tensor_adaptor([L.MergeTransform([2, 2])], [[0, 0]], [[0]]), "got [[0, 0]]"),
        (lambda: on_memory([4, 4], L.PassThroughTransform(4)), "1 bottom dimensions"),
        (lambda: on_memory([4], L.OffsetTransform(4, 1)), "reaches index 4 of a dimension of length 4"),
        (lambda: on_memory([4], L.OffsetTransform(4, -1)), "reaches index -1"),
        (lambda: on_memory([4, 6], L.XorTransform([4, 6])), "reaches index 7 of a dimension of length 6"),
    ],
)
def test_bad_input_names_the_field_and_the_value(make, message):
    with pytest.raises(L.LayoutError, match=re.escape(message)):
        make()


def test_every_public_name_exists_and_only_the_algebra_loads_at_once():
    assert all(hasattr(L, name) for name in L.__all__)
    code = "import sys, tilewright.layout; sys.exit('tilewright.layout.views' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
