"""The `torch.compile` backend, and kernels as PyTorch custom operators."""

from tilewright.integrations.torch.compiler import backend
from tilewright.integrations.torch.reports import Report, report
from tilewright.integrations.torch.weights import repack

__all__ = ["Report", "backend", "repack", "report"]
