"""Random chains of views, broadcasts, reductions, concatenations and products, against eager mode."""

import os
import random

import pytest
import torch
from torch_backend.support import assert_like_eager, check


def random_step(rng, values):
    """A function of the values so far."""
    i = rng.choice([-1, -1, -1, rng.randrange(len(values))])
    x, j = values[i], rng.randrange(len(values))
    axis, other = (rng.randrange(max(x.dim(), 1)) for _ in "ab")
    order, keep = rng.sample(range(x.dim()), x.dim()), rng.random() < 0.7
    start, step, width = rng.choice([0, 1, -1, -2]), rng.choice([1, 1, 2]), rng.choice([2, 3])
    return rng.choice(
        [
            lambda v: v[i].tanh(),
            lambda v: v[i] * 0.5 + 1,
            lambda v: v[i] + v[j],
            lambda v: v[i] * v[j],
            lambda v: torch.where(v[i] > 0.1234, v[i], v[j]),
            lambda v: v[i].mean(axis, keepdim=keep),
            lambda v: v[i] - v[i].amax(axis, keepdim=True),
            lambda v: v[i] * v[i].sum((axis, other), keepdim=True).sigmoid(),
            lambda v: v[i].softmax(axis),
            lambda v: v[i].permute(order),
            lambda v: v[i].contiguous(),
            lambda v: v[i].clone(),
            lambda v: v[i].flatten(axis, other),
            lambda v: v[i].unflatten(axis, (width, -1)),
            lambda v: v[i].reshape(-1, width),
            lambda v: v[i].unsqueeze(axis),
            lambda v: v[i].expand(width, *v[i].shape),
            lambda v: v[i][(slice(None),) * axis + (slice(start, None, step),)],
            lambda v: v[i].select(axis, start),
            lambda v: torch.cat([v[i], v[j]], axis),
            lambda v: torch.cat(v[i].chunk(2, axis)[::-1], axis) * v[i],
            lambda v: v[i].index_select(axis, torch.arange(v[i].shape[axis] - 1, -1, -1)),
            lambda v: v[i].cumsum(axis),
            lambda v: v[i].tril(),
            lambda v: v[i] @ v[j].mT * 0.1,
        ]
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHS", 16))))
def test_a_random_graph(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [rng.choice([1, 2, 3, 4, 6, 18, 35]) for _ in range(rng.randint(1, 3))]

    def pair(shape):
        transposed = torch.randn(shape[::-1], generator=generator).permute(*range(len(shape))[::-1])
        return torch.randn(shape, generator=generator), transposed

    inputs = pair(shape)
    values, steps = list(inputs), []
    while len(steps) < 12:
        try:
            value = (step := random_step(rng, values))(values)
        except (RuntimeError, IndexError):
            continue
        if 0 < value.numel() < 100_000:
            values.append(value)
            steps.append(step)
    wanted = [-1, *rng.sample(range(len(values)), 2)]

    def function(*inputs):
        values = list(inputs)
        for step in steps:
            values.append(step(values))
        return [values[n] for n in wanted]

    made = check(function, *inputs, fallbacks=None, tolerance=1e-4, dynamic=seed % 2 == 1)
    assert "whole graph" not in [row.name for row in made.fallbacks]
    assert "refused" not in str(made)
    if seed % 2:
        # Other sizes that may pass the same guards.
        larger = pair([size + 2 * (size > 1) for size in shape])
        try:
            expected = function(*larger)
        except (RuntimeError, IndexError):
            return
        assert_like_eager(
            torch.no_grad()(torch.compile(function, backend="tilewright", dynamic=True))(*larger), expected, 1e-4
        )
