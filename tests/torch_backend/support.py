import torch
from torch.utils._pytree import tree_leaves

from tilewright.integrations.torch import report


def assert_like_eager(found, expected, tolerance=2e-5):
    found, expected = tree_leaves(found), tree_leaves(expected)
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, torch.Tensor) and theirs.is_floating_point():
            scale = theirs[theirs.isfinite()].abs().max().item() if theirs.isfinite().any() else 0
            margin = max(tolerance, 2 * torch.finfo(theirs.dtype).eps) * max(scale, 1e-3)
            torch.testing.assert_close(ours, theirs, rtol=0, atol=margin, equal_nan=True)
        else:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def check(function, *arguments, fallbacks=(), tolerance=2e-5, **options):
    """Compares with eager mode, and gives the report. Only the named operations may run in PyTorch."""
    torch._dynamo.reset()
    compiled = torch.compile(function, backend="tilewright", fullgraph=True, **options)
    with torch.no_grad(), report() as made:
        found = compiled(*arguments)
    with torch.no_grad():
        assert_like_eager(found, function(*arguments), tolerance)
    assert fallbacks is None or {row.name for row in made.fallbacks} == set(fallbacks), str(made)
    return made


def launches(made):
    return sum(row.calls for row in made.kernels)
