import dataclasses
import random
import re
import runpy

import numpy as np
import pytest
from layout.samples import EXAMPLES, encoding, holdings

from tilewright import layout as L

memory = L.make_naive_tensor_descriptor
RMSNORM = L.get_preset("rmsnorm")
COLUMN = encoding([[32], [1]], [[(1, 0)]], [(2, 0)])
ROW = encoding([[1], [32]], [[(2, 0)]], [(1, 0)])
EIGHT_ROWS = encoding([[8], [8]], [[(1, 0)]], [(2, 0)])


def swizzled(descriptor, swizzle):
    return L.Swizzle(*swizzle).apply(descriptor) if swizzle else descriptor


@pytest.mark.parametrize(
    ("stride", "swizzle", "degree"),
    [(32, (), 32), (64, (), 32), (16, (), 16), (33, (), 1), (32, (5, 0, 5), 1), (32, (3, 0, 5), 4), (32, (2, 0, 5), 8)],
)
def test_a_column_of_floats(stride, swizzle, degree):
    report = L.analyze_bank_conflicts(swizzled(memory([32, stride]), swizzle), reader=COLUMN, dtype="f32")
    assert report.read.degree == degree
    assert report.fix is None if degree == 1 else report.fix.conflict_free


@pytest.mark.parametrize(
    ("row", "swizzle", "degree"),
    [
        (128, (), 8),
        (128, (3, 3, 3), 2),
        (128, (3, 3, 4), 1),
        (32, (), 4),
        (32, (2, 3, 3), 1),
        (32, (3, 3, 3), 1),
        (64, (), 8),
        (64, (3, 3, 3), 1),
    ],
)
def test_ldmatrix_rows(row, swizzle, degree):
    read = L.analyze_bank_conflicts(swizzled(memory([8, row]), swizzle), reader=EIGHT_ROWS, dtype="float16").read
    assert (read.width, read.degree) == (8, degree)


def test_a_wrong_swizzle_is_replaced():
    fix = L.analyze_bank_conflicts(swizzled(memory([8, 128]), (3, 3, 3)), reader=EIGHT_ROWS, dtype="f16").fix
    assert (fix.steps, fix.replaces) == ((L.Swizzle(3, 3, 4),), L.Swizzle(3, 3, 3))
    assert fix.descriptor == swizzled(memory([8, 128]), (3, 3, 4))


def test_swizzles_on_bytes_and_on_elements():
    assert (L.Swizzle(3, 4, 3)(32), L.Swizzle(3, 4, 3)(128)) == (32, 144)
    assert L.Swizzle.from_bytes(3, 4, 3, "tf32") == L.Swizzle(3, 2, 3)
    assert L.Swizzle(3, 2, 3)(32) == 36


def test_amd_pairs_lanes_for_wide_reads():
    tile = encoding([[16], [4, 8]], [[(2, 0), (1, 0)]], [(2, 1)])
    report = L.analyze_bank_conflicts(memory([16, 64]), writer=tile, reader=tile, dtype="f16", architecture="amd")
    assert (report.write.degree, report.read.degree, report.read.collision.lanes) == (8, 4, (0, 1, 2, 3))
    chunks = L.transform_tensor_descriptor(
        memory([16, 8, 8]), [L.XorTransform([16, 8]), L.PassThroughTransform(8)], [[0, 1], [2]], [[0, 1], [2]]
    )
    merged = [L.PassThroughTransform(16), L.MergeTransform([8, 8])]
    fixed = L.transform_tensor_descriptor(chunks, merged, [[0], [1, 2]], [[0], [1]])
    assert L.analyze_bank_conflicts(fixed, reader=tile, dtype="f16", architecture="amd").read.degree == 1


def test_a_broadcast_is_no_conflict():
    everyone = encoding([[1]], [[(0, 0)]], [(1, 0)], rs=[32])
    assert L.analyze_bank_conflicts(memory([1]), reader=everyone, dtype="f32").conflict_free


def test_the_banks_are_data():
    sixteen = dataclasses.replace(L.get_architecture("nvidia"), banks=16)
    assert L.analyze_bank_conflicts(memory([1, 32]), reader=ROW, dtype="f32", architecture=sixteen).read.degree == 2


def test_padding_is_offered_where_no_swizzle_serves():
    tile = encoding([[16], [2]], [[(1, 0), (2, 0)]], [])
    fix = L.analyze_bank_conflicts(memory([16, 3]), reader=tile, dtype="f32").fix
    (padding,) = fix.steps
    assert fix.conflict_free and (padding.every, fix.extra_bytes) == (3, 15 * padding.extra * 4)
    assert len({(row * (3 + padding.extra) + column) % 32 for row, column in np.ndindex(16, 2)}) == 32


def test_swizzles_combine_where_one_is_not_enough():
    tile = encoding([[2, 4, 2], [8, 4]], [[(1, 0), (1, 2), (2, 0)]], [(1, 1), (2, 1)])
    fix = L.analyze_bank_conflicts(memory([16, 32]), reader=tile, dtype="f32", width=1).fix
    assert (len(fix.steps), fix.extra_bytes) == (2, 0)
    assert (
        len({(register, fix.descriptor.calculate_offset(x) % 32) for (_, register), x in holdings(tile).items()}) == 512
    )


def test_no_fix_splits_the_other_sides_vectors():
    options = {"writer": RMSNORM, "reader": RMSNORM, "dtype": "f32", "width": (4, 1), "architecture": "amd"}
    report = L.analyze_bank_conflicts(memory([256, 256]), **options)
    assert (report.read.degree, report.fix) == (4, None) and "no swizzle or padding helps" in str(report)


def simulate(descriptor, e, size, width, phases):
    """The degree, word by word, for encodings whose registers are already in memory order. Checks the vectors too."""
    held, worst = holdings(e), 1
    for warp in range(e.p_lengths[0]):
        for first in range(0, int(np.prod(e.y_lengths)), width):
            for phase in phases:
                words = set()
                for lane in phase:
                    offsets = [descriptor.calculate_offset(held[(warp, lane), first + i]) for i in range(width)]
                    assert offsets[0] % width == 0 and offsets == list(range(offsets[0], offsets[0] + width))
                    words |= {byte // 4 for offset in offsets for byte in range(offset * size, (offset + 1) * size)}
                worst = max(worst, np.bincount([word % 32 for word in words]).max())
    return worst


@pytest.mark.parametrize("seed", range(40))
def test_random_writers_and_readers_against_a_simulation(seed):
    rng = random.Random(seed)
    banks, size = L.get_architecture(rng.choice(["nvidia", "amd"])), rng.choice([1, 2, 4, 8])
    widths = [rng.choice([n for n in (1, 2, 4, 8) if n * size <= 16]) for _ in "wr"]

    def side(width):
        across = 6 - width.bit_length()
        bits = [(1, i) for i in range(5)] + [(2, i) for i in range(across)]
        rng.shuffle(bits)
        lane = banks.lanes.bit_length() - 1
        return encoding(
            [[2] * 5, [2] * across + [width]], [bits[:1], bits[1 : lane + 1]], [*bits[lane + 1 :], (2, across)]
        )

    writer, reader = map(side, widths)
    shared = memory([32, 32], [rng.choice([32, 32, 40, 48, 64]), 1])
    options = {"writer": writer, "reader": reader, "dtype": f"int{8 * size}", "width": widths, "architecture": banks}
    report = L.analyze_bank_conflicts(shared, **options)
    for descriptor, found in [(shared, report)] + ([(report.fix.descriptor, report.fix)] if report.fix else []):
        assert found.write.degree == simulate(descriptor, writer, size, widths[0], banks.write_phases[widths[0] * size])
        assert found.read.degree == simulate(descriptor, reader, size, widths[1], banks.read_phases[widths[1] * size])
        offsets = descriptor.calculate_offset(np.indices((32, 32)))
        assert len(np.unique(offsets)) == 1024 and offsets.max() < descriptor.element_space_size
    if worst := report.read.collision:
        held = holdings(reader)
        asked = [shared.calculate_offset(held[(worst.warp, lane), worst.register]) for lane in worst.lanes]
        assert tuple(asked) == worst.offsets
        assert {at * size // 4 % 32 for at in asked} == {worst.bank}
        assert len({at * size // 4 for at in asked}) == report.read.degree


def test_the_example(capsys):
    runpy.run_path(str(EXAMPLES / "shared_memory.py"))
    assert "Fix: Swizzle<3,3,3> on element offsets removes every conflict" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("descriptor", "dtype", "origin", "width"),
    [
        (None, "f32", None, 4),
        (None, "bfloat16", None, 4),
        (None, np.float64, None, 2),
        (memory([256, 256], [1, 256]), "f32", None, 4),
        (memory([256, 256], [258, 1]), "f32", None, 2),
        (memory([256, 256], [512, 2]), "f32", None, 1),
        (memory([256, 512]), "f32", [0, 1], 1),
        (memory([256, 250], [256, 1]), "f32", None, 2),
        (L.Swizzle(3, 1, 9).apply(memory([256, 256])), "f32", None, 2),
        # This one reorders a vector in the same way in every thread, which renumbering the registers undoes.
        (L.Swizzle(3, 1, 7).apply(memory([256, 256])), "f32", None, 4),
    ],
)
def test_vector_width(descriptor, dtype, origin, width):
    assert L.max_vector_width(RMSNORM, descriptor, dtype=dtype, origin=origin) == width


def test_coalescing():
    traffic = L.analyze_coalescing(RMSNORM, dtype="f32")
    assert (traffic.width, traffic.sectors, traffic.lines, traffic.efficiency) == (4, 32, 8, 1.0)
    assert L.analyze_coalescing(RMSNORM, dtype="f32", width=1).efficiency == 0.25
    assert L.analyze_coalescing(RMSNORM, dtype="f32", warp_size=32).sectors == 16
    column = L.analyze_coalescing(COLUMN, memory([32, 32]), dtype="f32")
    assert (column.sectors, column.lines, column.efficiency) == (32, 32, 0.125)
    shifted = L.analyze_coalescing(ROW, memory([1, 64]), dtype="f32", origin=[0, 1])
    assert (shifted.sectors, shifted.lines, shifted.efficiency) == (5, 2, 0.8)


def test_coverage():
    assert L.analyze_coverage(RMSNORM).exact
    assert L.analyze_coverage(ROW, memory([1, 50]), origins=[[0, 0], [0, 32]]).masked_accesses == 14
    gaps = L.analyze_coverage(ROW, memory([1, 64]), origins=[[0, 0], [0, 30]])
    assert (gaps.missed, gaps.first_missed, gaps.overlapped, gaps.first_overlapped) == (2, (0, 62), 2, (0, 30))
    assert "62 of 64" in str(gaps)
    assert L.analyze_coverage(ROW, memory([1, 32], [1, 0])).most_holders == 32
    assert L.analyze_coverage(L.make_reduce_tile_distribution_encoding(RMSNORM, [1])).most_holders == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 8, "descriptor": memory([8, 68])}, "widest legal width is 4"),
        ({"width": 16}, "must be in [1, 2, 4, 8], got 16"),
        ({"dtype": "int4"}, "got 'int4'"),
        ({"dtype": "f4"}, "got 'f4'"),
        ({"architecture": "intel"}, "got 'intel'"),
        ({"reader": None}, "a writer, a reader or both"),
        ({"reader": RMSNORM}, "reader's tile [256, 256] does not fit"),
        ({"descriptor": memory([4096, 4096])}, "exceed any shared memory"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(L.LayoutError, match=re.escape(message)):
        L.analyze_bank_conflicts(**{"descriptor": memory([8, 64]), "reader": EIGHT_ROWS, "dtype": "f16"} | options)
