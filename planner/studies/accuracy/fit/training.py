"""Fitting the free constants to measured training runs: a maximum a posteriori estimate, with a robust loss.

The iteration is like Gauss-Newton with a trust region. Each round simulates every run, to find its residuals and their
sensitivity to each constant (`sensitivity.py`). Those define a cheap surrogate of the loss (`objective.py`), which
L-BFGS-B minimises within the constants' bounds and a trust region that shrinks from round to round.

Step time and memory are fitted separately, each with its own constants.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.accuracy.fit.curves import FloatArray, rounded
from planner.studies.accuracy.fit.objective import Objective, Prior
from planner.studies.accuracy.fit.parameters import Constant, FitTarget, Values, free_constants, run_with_values
from planner.studies.accuracy.fit.sensitivity import Residual, memory_residuals, time_residuals
from planner.studies.common.progress import StatusCallback
from planner.studies.common.workers import parallel_map

# For each round, the largest step in the log of any constant.
TRUST_RADII: dict[FitTarget, tuple[float, ...]] = {
    "time": (1.0, 0.7, 0.3, 0.1),
    "memory": (2.0, 0.3),
}
RESIDUAL_FUNCTIONS = {"time": time_residuals, "memory": memory_residuals}


class Fitter:
    """Fits the free constants to sets of runs.

    `noise` is the typical log error of a family of runs under a perfect model. The prior on a constant's log is a
    Gaussian about its starting value. Its standard deviation is a quarter of the range between the bounds, or
    `max_prior_std` if that is less.

    The residuals at the starting values are cached by run id, so that cross-validation folds share them.
    """

    def __init__(
        self, noise: float, progress: StatusCallback = lambda _: None, max_prior_std: float = math.inf
    ) -> None:
        self.noise = noise
        self.progress = progress
        self.max_prior_std = max_prior_std
        self._starting_residuals: dict[tuple[FitTarget, str], list[Residual]] = {}

    def fit(self, runs: Sequence[MeasuredRun]) -> dict[Constant, float]:
        """The new value of each constant that the runs move, starting from the values in their own scenarios."""
        time_runs = [run for run in runs if "time" in run.score]
        memory_runs = [run for run in runs if "memory" in run.score or "fit" in run.score]
        return self._fit_target(time_runs, "time") | self._fit_target(memory_runs, "memory")

    def _fit_target(self, runs: Sequence[MeasuredRun], target: FitTarget) -> dict[Constant, float]:
        start = _starting_values(runs, target)
        if not start:
            return {}
        prior = self._prior(start)
        radii = TRUST_RADII[target]

        values = start
        for number, radius in enumerate(radii, 1):
            self.progress(f"{target}, round {number} of {len(radii)}")
            if number == 1:
                residuals_by_run = self._residuals_at_start(runs, target)
            else:
                residuals_by_run = _residuals_at(values, runs, target)

            rows = []
            informative_runs = []
            for run, residuals in zip(runs, residuals_by_run, strict=True):
                rows += [(run, residual) for residual in residuals]
                if residuals:
                    informative_runs.append(run)
            if rows:
                values = self._step(rows, values, prior, radius)
            runs = informative_runs  # the rest have only a verdict, and are far from capacity

        return {constant: rounded(value) for constant, value in values.items() if rounded(value) != start[constant]}

    def _prior(self, start: Values) -> Prior:
        constants = list(start)
        log_low, log_high = _log_bounds(constants)
        return Prior(
            constants=constants,
            log_mean=np.log(list(start.values())),
            log_std=np.minimum((log_high - log_low) / 4, self.max_prior_std),
        )

    def _residuals_at_start(self, runs: Sequence[MeasuredRun], target: FitTarget) -> list[list[Residual]]:
        cache = self._starting_residuals
        new_runs = [run for run in runs if (target, run.id) not in cache]
        for run, residuals in zip(new_runs, parallel_map(RESIDUAL_FUNCTIONS[target], new_runs), strict=True):
            cache[target, run.id] = residuals
        return [cache[target, run.id] for run in runs]

    def _step(
        self, rows: Sequence[tuple[MeasuredRun, Residual]], values: Values, prior: Prior, radius: float
    ) -> dict[Constant, float]:
        """The values that minimise the surrogate loss, within the bounds and within `radius` of `values` in log."""
        log_values = np.log([values[constant] for constant in prior.constants])
        objective = Objective(rows, log_values, prior, self.noise)

        # A step of zero is always allowed, even for a constant that starts outside its bounds.
        log_low, log_high = _log_bounds(prior.constants)
        min_step = np.clip(log_low - log_values, -radius, 0)
        max_step = np.clip(log_high - log_values, 0, radius)
        step = minimize(
            objective.loss_and_gradient,
            np.zeros(len(log_values)),
            jac=True,
            bounds=list(zip(min_step, max_step, strict=True)),
            method="L-BFGS-B",
        ).x
        return dict(zip(prior.constants, np.exp(log_values + step).tolist(), strict=True))


def _starting_values(runs: Sequence[MeasuredRun], target: FitTarget) -> dict[Constant, float]:
    """The value of each constant that applies to some run. One that is zero has no log, and is not fitted."""
    values = {}
    for run in runs:
        for constant in free_constants(target):
            if constant.applies(run.scenario):
                values[constant] = constant.value(run.scenario)
    return {constant: value for constant, value in values.items() if value > 0}


def _residuals_at(values: Values, runs: Sequence[MeasuredRun], target: FitTarget) -> list[list[Residual]]:
    changed_runs = [run_with_values(run, values) for run in runs]
    return list(parallel_map(RESIDUAL_FUNCTIONS[target], changed_runs))


def _log_bounds(constants: Sequence[Constant]) -> tuple[FloatArray, FloatArray]:
    log_low, log_high = np.log([(constant.low, constant.high) for constant in constants]).T
    return log_low, log_high
