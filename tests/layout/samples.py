"""Random layouts, and a definition of an encoding's meaning that shares no code with the package."""

import itertools
import math
from pathlib import Path

import numpy as np

from tilewright import layout as L

EXAMPLES = Path(__file__).parents[2] / "examples" / "layouts"


def encoding(hs, ps, ys, rs=()):
    majors, minors = ([[factor[i] for factor in p] for p in ps] for i in (0, 1))
    return L.TileDistributionEncoding(rs, hs, majors, minors, [y[0] for y in ys], [y[1] for y in ys])


def random_encoding(rng, lengths=(1, 2, 2, 3, 4), ps=None):
    while True:
        hs = [[rng.choice(lengths) for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 3))]
        rs = [rng.choice(lengths) for _ in range(rng.randint(0, 2))]
        if math.prod(itertools.chain(rs, *hs)) <= 512:
            break
    factors = [(major, minor) for major, row in enumerate([rs, *hs]) for minor in range(len(row))]
    rng.shuffle(factors)
    owners, ys = [[] for _ in range(ps or rng.randint(1, 3))], []
    for factor in factors:
        (ys if factor[0] and rng.random() < 0.5 else rng.choice(owners)).append(factor)
    return encoding(hs, owners, ys, rs)


def holdings(e):
    """{(partition, register): x}, by trying every value of every factor."""
    rows = [e.rs_lengths, *e.hs_lengthss]

    def number(values, majors, minors):
        total = 0
        for major, minor in zip(majors, minors, strict=True):
            total = total * rows[major][minor] + values[major][minor]
        return total

    result = {}
    for values in itertools.product(*(list(np.ndindex(*row)) for row in rows)):
        p = tuple(number(values, *ids) for ids in zip(e.ps_to_rhss_major, e.ps_to_rhss_minor, strict=True))
        x = tuple(number(values, [m] * len(rows[m]), range(len(rows[m]))) for m in range(1, len(rows)))
        result[p, number(values, e.ys_to_rhs_major, e.ys_to_rhs_minor)] = x
    return result


def _random_transform(rng, lengths):
    """A transform that consumes the first zero, one or two of `lengths`."""
    n, a, b = lengths[0], rng.randint(0, 3), rng.randint(0, 3)
    factor = rng.choice([d for d in range(1, n + 1) if n % d == 0])
    begin = rng.randrange(n)
    choices = [
        L.PassThroughTransform(n),
        L.PadTransform(n, a, b),
        L.LeftPadTransform(n, a),
        L.RightPadTransform(n, b),
        L.EmbedTransform([n // factor, factor], [1, n // factor]),
        L.UnmergeTransform([factor, n // factor]),
        L.ReplicateTransform([2, 2]),
        L.InsertTransform(3),
        L.FreezeTransform(begin),
        L.OffsetTransform(n - begin, begin),
        L.SliceTransform(n, begin, rng.randint(begin + 1, n)),
        L.ModuloTransform(n, n + a),
        L.IndexingTransform(5, [rng.randrange(n) for _ in range(5)]),
    ]
    if len(lengths) > 1:
        choices += [L.MergeTransform(lengths[:2])] * 4
        choices += [L.XorTransform(lengths[:2])] * 4 * (lengths[1].bit_count() == 1)
    return rng.choice(choices)


def random_stages(rng, lengths):
    """One to three adaptors, each made to sit on the one before."""
    stages = []
    for _ in range(rng.randint(1, 3)):
        left, transforms, lowers = rng.sample(range(len(lengths)), len(lengths)), [], []
        while left or not any(t.upper_lengths for t in transforms):
            transforms.append(_random_transform(rng, [lengths[i] for i in left]) if left else L.InsertTransform(2))
            lowers.append([left.pop(0) for _ in transforms[-1].lower_lengths])
        rank = sum(len(t.upper_lengths) for t in transforms)
        order = rng.sample(range(rank), rank)
        uppers = [[order.pop() for _ in t.upper_lengths] for t in transforms]
        stages.append(L.make_single_stage_tensor_adaptor(transforms, lowers, uppers))
        lengths = stages[-1].top_lengths
    return stages
