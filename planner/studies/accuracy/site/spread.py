"""Fitting the spread between sites, and the interval near a measured run, to the published runs.

Each family stands for a site. Its runs are predicted with constants that have not seen it, as a new user's are.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp

from planner.sim.diagnostics.anchors import Narrowing
from planner.studies.accuracy.fit.curves import FloatArray, rounded
from planner.studies.accuracy.scoring import COVERAGE
from planner.studies.accuracy.site.posterior import SitePrior, draws, log_likelihood
from planner.studies.accuracy.site.trials import SAME_FAMILY, Family, SiteFit, Trials, trials
from planner.studies.common.workers import parallel_map

DRAWS = 2**10
# Assumed: where each fit starts, and the centre of a wide prior, at which a value stays if no run informs it.
ASSUMED_PRIOR = SitePrior(kernels=0.1, host=0.3, network=0.3, routing=0.5, run=0.05, run_network=0.1, run_host=0.1)
ASSUMED_NARROWING = Narrowing(near=0.5, miss=1.0, reach=5.0)
PRIOR_LOG_STD = 1.0


def fit_sites(sites: Sequence[Family]) -> tuple[SiteFit, dict[str, SiteFit]]:
    """The fit to all the families, and for each family's fold, the fit without any family that shares a source."""
    folds = {family.fold: family.sources for family in sites}
    whole, *without = parallel_map(partial(_fit_without, sites), [frozenset(), *folds.values()], heavy=True)
    return whole, dict(zip(folds, without, strict=True))


def _fit_without(sites: Sequence[Family], sources: frozenset[str]) -> SiteFit:
    return _fit([family for family in sites if not family.sources & sources])


def _fit(sites: Sequence[Family]) -> SiteFit:
    prior = fit_prior(sites)
    cases = [trials(family._replace(neighbours=[]), prior) for family in sites]
    near = [each for by_case in cases for (_, predicting), each in by_case.items() if predicting == SAME_FAMILY]
    return SiteFit(prior, fit_narrowing(near))


def fit_prior(sites: Sequence[Family]) -> SitePrior:
    """The scales under which the families' step times are likeliest. A family of n runs counts as √n."""
    points = draws(DRAWS)
    runs = [seen for family in sites for seen in family.runs]
    log_errors = np.array([seen.log_errors(points.log_factors) for seen in runs])
    sizes = np.array([len(family.runs) for family in sites])
    starts = np.cumsum(sizes) - sizes

    def loss(values: list[float]) -> float:
        prior = SitePrior(*values)
        scales = np.array([[prior.run_scale(seen.prediction.reliance)] for seen in runs])
        by_family = np.add.reduceat(log_likelihood(log_errors, scales), starts)
        return -float(logsumexp(by_family + points.log_prior(prior), axis=1) @ sizes**-0.5)

    return SitePrior(*_minimum(loss, ASSUMED_PRIOR, is_smooth=True))


def fit_narrowing(cases: Sequence[Trials]) -> Narrowing:
    """A quantile regression of the errors, as shares of the usual half-width, in which each case counts the same."""
    joined = Trials(*map(np.concatenate, zip(*cases, strict=True)))
    weights = np.concatenate([np.full(len(each.after), 1 / len(each.after)) for each in cases])

    def loss(values: list[float]) -> float:
        outside = (np.abs(joined.after) - joined.half_widths(Narrowing(*values))) / joined.usual
        # This is the log likelihood of an asymmetric Laplace distribution, at its likeliest scale.
        return len(cases) * float(np.log(weights @ np.maximum(COVERAGE * outside, (COVERAGE - 1) * outside)))

    return Narrowing(*_minimum(loss, ASSUMED_NARROWING, is_smooth=False))


def _minimum(loss: Callable[[list[float]], float], assumed: Sequence[float], is_smooth: bool) -> list[float]:
    """The positive values that minimise a negative log likelihood, under a log-normal prior about the assumed ones."""

    def with_prior(steps: FloatArray) -> float:
        return loss((np.exp(steps) * assumed).tolist()) + float(steps @ steps) / PRIOR_LOG_STD**2 / 2

    start = np.zeros(len(assumed))
    if is_smooth:
        steps = minimize(with_prior, start, method="L-BFGS-B", options={"ftol": 1e-6}).x
    else:
        simplex = np.eye(len(assumed) + 1, len(assumed)) / 2
        steps = minimize(with_prior, start, method="Nelder-Mead", options={"initial_simplex": simplex}).x
    return [rounded(value) for value in np.exp(steps) * assumed]
