import random
import re

import numpy as np
import pytest
from layout.samples import encoding, holdings, random_encoding, random_stages

from tilewright import layout as L

M = np.arange(1, 17).reshape(4, 4)
BLOCKS = encoding([[2, 2], [2, 2]], [[(1, 0), (2, 0)]], [(1, 1), (2, 1)])


def window(view, e=BLOCKS, origin=(0, 0), **options):
    return L.make_tile_window(view, [1] * len(origin), origin, e, **options)


@pytest.mark.parametrize(
    ("e", "strides", "origin", "expected"),
    [
        (BLOCKS, [1, 4], [0, 0], [1, 5, 2, 6]),
        (encoding([[2, 2], [2, 2]], [[(1, 0), (2, 0)]], [(2, 1), (1, 1)]), [4, 1], [0, 0], [1, 5, 2, 6]),
        (encoding([[2, 2], [2, 2]], [[(1, 1), (2, 1)]], [(1, 0), (2, 0)]), [4, 1], [0, 0], [1, 3, 9, 11]),
        (BLOCKS, [4, 1], [0, 3], [4, 0, 8, 0]),
        (BLOCKS, [4, 1], [0, -1], [0, 1, 0, 5]),
        (BLOCKS, [0, 1], [1, 1], [2, 3, 2, 3]),
    ],
)
def test_lane_zero(e, strides, origin, expected):
    tile = window(L.make_naive_tensor_view(M, [4, 4], strides), e, origin)
    assert tile.load().thread_buffer.tolist() == tile.load_all()[0].tolist() == expected


def test_padded_columns():
    view = L.make_naive_tensor_view(np.arange(1, 13), [3, 4], [4, 1])
    padded = L.transform_tensor_view(view, [L.PassThroughTransform(3), L.PadTransform(4, 1, 1)], [[0], [1]], [[0], [1]])
    assert [padded.get_element([1, j]) for j in range(6)] == [0, 5, 6, 7, 8, 0]
    assert L.pad_tensor_view(view, [2, 3]).lengths == (4, 6)
    assert L.pad_tensor_view(view, [2, 3], [False, True]).lengths == (3, 6)


@pytest.mark.parametrize("start", range(3))
@pytest.mark.parametrize("stride", range(1, 4))
def test_strided_padding_matches_numpy(start, stride):
    padded = np.pad(M, [(2, 3), (1, 4)], constant_values=-1)[start::stride, start::stride]
    view, each = L.make_naive_tensor_view(M, fill=-1), [[0], [1]]
    view = L.transform_tensor_view(view, [L.PadTransform(4, 2, 3), L.PadTransform(4, 1, 4)], each, each)
    view = L.transform_tensor_view(view, [L.EmbedTransform([len(padded)], [stride], start)] * 2, each, each)
    whole = encoding([[11], [11]], [[(1, 0)]], [(2, 0)])
    expected = np.pad(padded, (1, 10 - len(padded)), constant_values=-1)
    np.testing.assert_array_equal(window(view, whole, [-1, -1]).load_all(), expected)


def test_all_lanes_copy_and_update():
    copied = np.zeros_like(M)
    for lane in range(4):
        L.set_global_thread_position(0, lane)
        tile, target = window(L.make_naive_tensor_view(M)).load(), window(L.make_naive_tensor_view(copied))
        target.store(tile)
        target.update(tile)
    np.testing.assert_array_equal(copied, 2 * M)


def test_an_update_adds_every_element_that_shares_an_address():
    total = np.zeros(4)
    window(L.make_naive_tensor_view(total, [4, 4], [0, 1])).update([1, 2, 30, 40])
    assert total.tolist() == [31, 42, 0, 0]


def test_a_window_keeps_its_thread_until_its_origin_is_set():
    tile = window(L.make_naive_tensor_view(M, fill=-1))
    L.set_global_thread_position(0, 1)
    tile.move([3, 0])
    assert tile.load().thread_buffer.tolist() == [13, 14, -1, -1]
    tile.set_window_origin([0, 0])
    assert tile.load().thread_buffer.tolist() == [3, 4, 7, 8]


def test_rmsnorm_sweep_and_load_all():
    view = L.make_naive_tensor_view(np.arange(65536, dtype="float32"), [256, 256], [256, 1])
    w, t, y0, y1, y2, y3 = np.indices((4, 64, 4, 4, 4, 4))
    expected = 256 * (64 * y0 + 32 * (w // 2) + 4 * (t // 8) + y1) + 64 * y2 + 32 * (w % 2) + 4 * (t % 8) + y3
    L.set_global_thread_position(3, 42)
    tile = window(view, L.get_preset("rmsnorm"))
    loaded, seen = tile.load(), []
    L.sweep_tile(loaded, lambda y: seen.append((y, loaded.get_element(y))))
    assert seen == [(list(y), expected[3, 42][y]) for y in np.ndindex(4, 4, 4, 4)]
    np.testing.assert_array_equal(tile.load_all(), expected.reshape(4, 64, 256))


@pytest.mark.parametrize("seed", range(80))
def test_random_tiles_on_any_strides(seed):
    rng = random.Random(seed)
    e = random_encoding(rng)
    shape = [max(n + rng.choice([-1, 0, 2, 2]), 1) for n in e.x_lengths]
    origin = [rng.choice([-1, 0, 0, 1]) for _ in shape]

    def scattered():
        order = rng.sample(range(len(shape)), len(shape))
        whole = np.zeros([2 * shape[i] for i in order], int).transpose(np.argsort(order))
        return whole, whole[tuple(slice(None, None, rng.choice([2, -2])) for _ in shape)]

    (_, source), (whole, target), (_, at_once) = scattered(), scattered(), scattered()
    source[...] = np.arange(1, source.size + 1).reshape(shape)
    views = [L.make_naive_tensor_view(array, fill=-7) for array in (source, target, at_once)]
    everything, copied = window(views[0], e, origin).load_all(), np.zeros(shape, int)
    for (p, register), x in holdings(e).items():
        at = tuple(np.add(x, origin))
        inside = all(0 <= i < n for i, n in zip(at, shape, strict=True))
        assert everything[p][register] == (source[at] if inside else -7)
        if inside:
            copied[at] = source[at]
    for p in np.ndindex(*e.p_lengths):
        tile = window(views[0], e, origin, partition=p).load()
        np.testing.assert_array_equal(tile, everything[p])
        window(views[1], e, origin, partition=p).store(tile)
    window(views[2], e, origin).store_all(everything)
    np.testing.assert_array_equal([target, at_once], [copied, copied])
    assert whole.sum() == copied.sum()


@pytest.mark.parametrize("seed", range(60))
def test_load_all_through_random_chains(seed):
    rng = random.Random(seed)
    descriptor = L.chain_tensor_adaptors(L.make_naive_tensor_descriptor([8, 6]), *random_stages(rng, [8, 6]))
    lengths = [min(n, rng.randint(1, 3)) for n in descriptor.top_lengths]
    origin = [rng.randint(0, n - k) for n, k in zip(descriptor.top_lengths, lengths, strict=True)]
    origin[0] += rng.choice([0, 0, -1, 1, -4, 50])
    e = encoding([[n] for n in lengths], [], [(d + 1, 0) for d in range(len(lengths))])
    tops = [np.add(x, origin).tolist() for x in np.ndindex(*lengths)]
    expected = [descriptor.calculate_offset(top) + 1 if descriptor.is_valid(top, check_top=True) else 0 for top in tops]
    assert window(L.make_tensor_view(np.arange(1, 49), descriptor), e, origin).load_all().tolist() == expected


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: L.make_naive_tensor_view(M, [4, 4], [5, 1]), "reaches element 18, but its data has 16"),
        (lambda: L.make_naive_tensor_view(M, [4, 4], [-4, 1]), "reach element -12"),
        (lambda: L.make_naive_tensor_view(M, [4, 0]), "lengths[1] must be at least 1, got 0"),
        (lambda: L.make_naive_tensor_view(M, [4, 4], [1]), "strides must have length 2"),
        (lambda: L.make_naive_tensor_view(M.T, [4, 4], [4, 1]), "not C-contiguous"),
        (lambda: L.make_naive_tensor_view(M, fill=np.nan), "fill must be a value of int64"),
        (lambda: L.make_tile_window(L.make_naive_tensor_view(M), [4], [0, 0], BLOCKS), "window_lengths must have"),
        (lambda: L.make_tile_window(L.make_naive_tensor_view(M), [4, 4], [0], BLOCKS), "origin must have length 2"),
        (lambda: window(L.make_naive_tensor_view(M.ravel())), "the tile's lengths"),
        (lambda: window(L.make_naive_tensor_view(M)).store([1, 2]), "must have 4 elements"),
        (lambda: window(L.make_naive_tensor_view(np.broadcast_to(1, (4, 4)))).store([1] * 4), "read-only"),
        (lambda: L.make_static_distributed_tensor(BLOCKS).get_element([0, 2]), "y[1] must be from 0 to 1, got 2"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(L.LayoutError, match=re.escape(message)):
        attempt()
