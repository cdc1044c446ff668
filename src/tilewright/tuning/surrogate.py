"""A Gaussian process over the measurements so far, which says where another one is most likely to pay."""

from __future__ import annotations

import itertools
import math
from functools import cache

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

Array = NDArray[np.float64]
_REACHES = (1.0, 2.5, 6.0)
_TRENDS = (0.01, 0.3)
_NOISES = (1e-4, 1e-2, 0.1, 0.5)
_threads = cache(ThreadpoolController)


def _covariance(a: Array, b: Array, reach: float, trend: float) -> Array:
    """A Matérn 3/2 kernel for local shape, plus a linear one that carries trends to where nothing was measured."""
    products = a @ b.T
    squares = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * products
    distance = np.sqrt(3 * np.maximum(squares, 0)) / reach
    return np.asarray((1 + distance) * np.exp(-distance) + trend * products + 1)


def _misfit(seen: Array, costs: Array, reach: float, trend: float, noise: float) -> float:
    """The negative log likelihood of the costs, at the amplitude that suits them best."""
    matrix = _covariance(seen, seen, reach, trend) + noise * np.eye(len(seen))
    energy = costs @ np.linalg.solve(matrix, costs)
    return float(len(seen) * math.log(energy + 1e-12) + np.linalg.slogdet(matrix)[1])


def predict(seen: Array, costs: Array, unseen: Array) -> tuple[Array, Array]:
    """The expected cost of each row of `unseen`, and its standard deviation. A feature's unit is about one doubling."""
    centre, level = seen.mean(0), costs.mean()
    seen, unseen, costs = seen - centre, unseen - centre, costs - level
    # BLAS threads would go on spinning while the next candidate is timed.
    with _threads().limit(limits=1, user_api="blas"):
        reach, trend, noise = min(itertools.product(_REACHES, _TRENDS, _NOISES), key=lambda h: _misfit(seen, costs, *h))
        inverse = np.linalg.inv(_covariance(seen, seen, reach, trend) + noise * np.eye(len(seen)))
        cross = _covariance(unseen, seen, reach, trend)
        weights = cross @ inverse
        amplitude = max(costs @ inverse @ costs / len(seen), 0.01 / len(seen) ** 2)
        variance = 2 + trend * (unseen * unseen).sum(1) - (weights * cross).sum(1)
        return level + weights @ costs, np.sqrt(amplitude * np.maximum(variance, 1e-12))


def expected_improvement(mean: Array, deviation: Array, best: float) -> Array:
    z = (best - mean) / deviation
    below = np.array([math.erfc(-each / math.sqrt(2)) / 2 for each in z])
    return np.asarray(deviation * (z * below + np.exp(-z * z / 2) / math.sqrt(2 * math.pi)))
