"""The Bayesian update of a site's factors by its measured step times.

A run's own log error has heavy tails, so one run that is far off is mostly put down to the run. The log of each factor
has a normal prior, but for that of the kernels: its heavy tails let a few runs that agree show a site that is unlike
any published one. The posterior may have a peak for each cause that could explain a gap, so it is taken over a fixed,
even spread of draws, and not from one peak.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import logsumexp, softmax

from planner.sim.diagnostics.anchors import SITES_FILE
from planner.sim.diagnostics.interval import Reliance
from planner.spec.loading.profiles import shipped_table
from planner.studies.accuracy.fit.curves import FloatArray
from planner.studies.accuracy.scoring import COVERAGE, Prediction
from planner.studies.accuracy.site.factors import FACTORS, Response, log_time_ratios

# The degrees of freedom of Student's t.
KERNEL_TAILS = 4
RUN_TAILS = 3
DRAW_TAILS = 4
DRAW_SCALES = (0.12, 0.35, 0.45, 0.9)  # wider than any prior, so that its tails get draws too
MAX_LOG_FACTOR = 3.0


class SitePrior(NamedTuple):
    """The scale of each factor's log between sites, and that of a run's own log error at its site.

    The latter is `run`, plus the next two times the step's reliance on the network and on the host.
    """

    kernels: float
    host: float
    network: float
    routing: float
    run: float
    run_network: float
    run_host: float

    def run_scale(self, reliance: Reliance) -> float:
        return self.run + self.run_network * reliance.network + self.run_host * reliance.host


def shipped_prior() -> SitePrior:
    return SitePrior(**shipped_table(SITES_FILE)["prior"])


class Observation(NamedTuple):
    """A timed run's prediction before the update, and how that answers the factors."""

    prediction: Prediction
    response: Response

    @property
    def log_gap(self) -> float:
        """The log of the measured step time over the predicted."""
        (error,) = self.prediction.time_errors
        return -math.log1p(error)

    def log_errors(self, log_factors: FloatArray) -> FloatArray:
        """The log of the predicted step time over the measured, at each row of factors."""
        return log_time_ratios(self.response, log_factors) - self.log_gap


def _log_t(values: FloatArray, scale: float | FloatArray, tails: int) -> FloatArray:
    """The log density of Student's t, less a constant."""
    density: FloatArray = -(tails + 1) / 2 * np.log1p((values / scale) ** 2 / tails) - np.log(scale)
    return density


def log_likelihood(log_errors: FloatArray, scale: float | FloatArray) -> FloatArray:
    return _log_t(log_errors, scale, RUN_TAILS)


class Draws:
    """Values of the factors' logs, a row each: Sobol points and their mirror images, so the prior's mean is 0."""

    def __init__(self, count: int) -> None:
        shares = stats.qmc.Sobol(len(FACTORS), seed=0).random(count // 2)
        half = stats.t.ppf(shares, DRAW_TAILS) * DRAW_SCALES
        half = half[np.abs(half).max(axis=1) < MAX_LOG_FACTOR]
        self.log_factors: FloatArray = np.concatenate([half, -half])
        self._log_density = _log_t(self.log_factors, np.array(DRAW_SCALES), DRAW_TAILS).sum(axis=1)

    def log_prior(self, prior: SitePrior) -> FloatArray:
        """The log of each draw's weight before any run. The weights sum to 1."""
        log_weights = -self._log_density
        for name, values in zip(FACTORS, self.log_factors.T, strict=True):
            scale = getattr(prior, name)
            log_weights += _log_t(values, scale, KERNEL_TAILS) if name == "kernels" else -((values / scale) ** 2) / 2
        normalised: FloatArray = log_weights - logsumexp(log_weights)
        return normalised

    def log_likelihood(self, seen: Observation, prior: SitePrior) -> FloatArray:
        return log_likelihood(seen.log_errors(self.log_factors), prior.run_scale(seen.prediction.reliance))

    def mean(self, log_weights: FloatArray) -> FloatArray:
        """The mean of the factors' logs. With a row of weights for each of several posteriors, a row for each."""
        means: FloatArray = softmax(log_weights, axis=-1) @ self.log_factors
        return means

    def interval(self, log_weights: FloatArray, name: str) -> tuple[float, float]:
        """The 80% interval of one factor's log."""
        values = self.log_factors[:, list(FACTORS).index(name)]
        order = np.argsort(values)
        ends = np.searchsorted(np.cumsum(softmax(log_weights)[order]), [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2])
        low, high = values[order][ends]
        return float(low), float(high)


@cache
def draws(count: int) -> Draws:
    return Draws(count)


def log_posterior(points: Draws, prior: SitePrior, observations: Sequence[Observation]) -> FloatArray:
    """The log of each draw's weight after the runs, less a constant."""
    log_weights = points.log_prior(prior)
    for seen, weight in zip(observations, _run_weights(observations), strict=True):
        log_weights = log_weights + weight * points.log_likelihood(seen, prior)
    return log_weights


def _run_weights(observations: Iterable[Observation]) -> list[float]:
    """A family's runs share some of their own errors, so n of them count as √(2n) where that is less."""
    families = [seen.prediction.run.family for seen in observations]
    sizes = Counter(families)
    return [min(1.0, math.sqrt(2 / sizes[family])) for family in families]
