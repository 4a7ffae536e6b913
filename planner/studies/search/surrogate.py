"""A surrogate model that predicts how far a layout's simulation will lie above its lower bounds.

It is a Gaussian process over the search's axes, fitted to the simulations so far. For each metric it predicts the
*excess*, log(simulated / lower bound). It decides the order in which candidates are simulated, and nothing else.
"""

import math
from typing import Any

import numpy as np

from planner.studies.search.bounds.columns import Array
from planner.studies.search.candidates import AXES, METRICS, Codes

# The correlation between two layouts that are one step apart on an axis. A step is a doubling, or another name.
STEP_CORRELATION = dict.fromkeys(AXES, 0.75) | {
    "schedule": 0.4,
    "vpp": 0.85,
    "dense_shard": 0.99,
    "expert_shard": 0.98,
}

# The kernel is a constant, plus a term for each axis alone, plus the product over all axes, whose variance is 1.
CONSTANT_VARIANCE = 0.3
AXIS_VARIANCE = 0.06
PRIOR_VARIANCE = 1 + CONSTANT_VARIANCE + AXIS_VARIANCE * len(AXES)
NOISE_VARIANCE = 1e-3

# For memory, step time and optimizer step time:
PRIOR_SCALE = np.array([[0.02], [0.05], [0.1]])  # the spread of the excess before anything is simulated
MAX_EXCESS = np.array([0.3, 0.3, 1.5])  # observations are clipped here, since a worse one says no more

MAX_OBSERVATIONS = 150


def _correlation(axis: str, first: object, second: object) -> float:
    if isinstance(first, int) and isinstance(second, int):
        steps = abs(math.log2(first / second))
    else:
        steps = float(first != second)
    return float(STEP_CORRELATION[axis] ** steps)


def _correlation_matrix(axis: str, values: list[Any]) -> Array:
    """The correlation between each two values of an axis, indexed by their codes."""
    rows = []
    for first in values:
        rows.append([_correlation(axis, first, second) for second in values])
    return np.array(rows)


class Surrogate:
    """The Gaussian process for one set of candidates, whose values on each axis are `values`."""

    def __init__(self, values: dict[str, list[Any]]) -> None:
        self._correlations = [_correlation_matrix(axis, values[axis]) for axis in AXES]
        self.observed: list[Codes] = []
        self._observed_excess = np.empty((len(METRICS), 0))
        self._inverse_covariance = np.empty((0, 0))

    def observe(self, layout: Codes, ratios: Array) -> None:
        """Learn from a simulated layout. `ratios` are its metrics over their lower bounds."""
        if len(self.observed) >= MAX_OBSERVATIONS:
            return
        self.observed.append(layout)
        excess = np.minimum(np.log(ratios), MAX_EXCESS)
        self._observed_excess = np.column_stack([self._observed_excess, excess])

        all_observed = np.array(self.observed).T
        covariance = np.array([self.covariance(one, all_observed) for one in self.observed])
        noise = NOISE_VARIANCE * np.eye(len(covariance))
        self._inverse_covariance = np.linalg.inv(covariance + noise)

    def covariance(self, layout: Codes, others: Codes) -> Array:
        """The kernel between one layout and each of `others`."""
        rows = []
        for correlations, code, other_codes in zip(self._correlations, layout, others, strict=True):
            rows.append(correlations[code].take(other_codes))
        by_axis = np.array(rows)
        covariance: Array = CONSTANT_VARIANCE + AXIS_VARIANCE * by_axis.sum(axis=0) + by_axis.prod(axis=0)
        return covariance

    def additive_excess(self, layouts: Codes) -> Array:
        """The predicted excess without the kernel's product term, which makes it cheap enough for every candidate."""
        excess = np.zeros((len(METRICS), layouts.shape[1]))
        if not self.observed:
            return excess
        weights = self._observed_excess @ self._inverse_covariance
        excess += CONSTANT_VARIANCE * weights.sum(axis=1)[:, None]
        all_observed = np.array(self.observed).T
        for correlations, observed_codes, codes in zip(self._correlations, all_observed, layouts, strict=True):
            excess_by_value = AXIS_VARIANCE * weights @ correlations[observed_codes]
            excess += excess_by_value.take(codes, axis=1)
        return np.asarray(np.maximum(excess, 0))

    def optimistic_excess(self, covariances: list[Array]) -> Array:
        """The posterior mean of the excess less one standard deviation: its lower confidence bound.

        `covariances` has, for each observed layout, its `covariance` with the layouts to predict.
        """
        if not covariances:
            return np.zeros((len(METRICS), 1))
        cross_covariance = np.array(covariances)
        weights = self._inverse_covariance @ cross_covariance
        mean = self._observed_excess @ weights
        explained_variance = (weights * cross_covariance).sum(axis=0)
        variance = np.maximum(PRIOR_VARIANCE - explained_variance, 0)
        return np.asarray(np.maximum(mean - PRIOR_SCALE * np.sqrt(variance), 0))
