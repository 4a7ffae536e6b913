"""Fitting the free constants to measured training runs: a maximum a posteriori estimate, with a robust loss.

The iteration is like Gauss-Newton with a trust region. Each round simulates every run, to find its residuals and their
sensitivity to each constant (`sensitivity.py`). Those define a cheap surrogate of the loss (`objective.py`), which
L-BFGS-B minimises within the constants' bounds and a trust region that shrinks from round to round.

Step time and memory are fitted separately, each with its own constants.

Only the rounds are slow. A cross-validation fold therefore has none of its own: it minimises the last round's
surrogate, less the rows that it holds out, under the same prior and with no trust region. Since a fold may move
far, that surrogate is first bent through each run's response to large changes (`far_response.py`).
A fold is thus an approximation, which has seen its held-out runs only in where the surrogate was built. Those runs
are then predicted by real simulations.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.accuracy.fit.curves import FloatArray, rounded
from planner.studies.accuracy.fit.far_response import FarResponse, far_responses
from planner.studies.accuracy.fit.objective import Objective, Prior
from planner.studies.accuracy.fit.parameters import Constant, FitTarget, Values, free_constants, run_with_values
from planner.studies.accuracy.fit.sensitivity import Residual, memory_residuals, time_residuals
from planner.studies.common.progress import StatusCallback
from planner.studies.common.workers import parallel_map

# For each round, the largest step in the log of any constant. Their sum limits how far a constant can move.
TRUST_RADII: dict[FitTarget, tuple[float, ...]] = {
    "time": (1.5, 0.8, 0.4, 0.15),
    "memory": (2.0, 0.3),
}
RESIDUAL_FUNCTIONS = {"time": time_residuals, "memory": memory_residuals}
MIN_ELASTICITY = 0.005  # a run informs a constant that accounts for this share of its prediction


class Support(NamedTuple):
    """How far the runs determine a constant.

    `std_ratio` is the posterior's standard deviation over the prior's: 1 if they say nothing. `models` and `sources`
    count those with a run that informs it.
    """

    std_ratio: float
    models: int
    sources: int


@dataclass(frozen=True)
class LossSurrogate:
    """One round's residuals, each with its run, and the `values` of the constants at which they were simulated."""

    rows: Sequence[tuple[MeasuredRun, Residual]]
    values: Values
    prior: Prior
    noise: float
    target: FitTarget
    far_by_run_id: Mapping[str, Sequence[FarResponse]] = field(default_factory=dict)

    def minimum(self, radius: float = math.inf) -> dict[Constant, float]:
        """The values that minimise the loss, within the bounds and within `radius` of `values` in log."""
        if not self.rows:
            return dict(zip(self.prior.constants, np.exp(self.prior.log_mean).tolist(), strict=True))
        objective = self._objective()
        log_values = objective.log_values

        # A step of zero is always allowed, even for a constant that starts outside its bounds.
        log_low, log_high = _log_bounds(self.prior.constants)
        min_step = np.clip(log_low - log_values, -radius, 0)
        max_step = np.clip(log_high - log_values, 0, radius)
        step = minimize(
            objective.loss_and_gradient,
            np.zeros(len(log_values)),
            jac=True,
            bounds=list(zip(min_step, max_step, strict=True)),
            method="L-BFGS-B",
        ).x
        return dict(zip(self.prior.constants, np.exp(log_values + step).tolist(), strict=True))

    def without(self, is_held_out: Callable[[MeasuredRun], bool]) -> "LossSurrogate":
        rows = [(run, residual) for run, residual in self.rows if not is_held_out(run)]
        return replace(self, rows=rows)

    def with_far_responses(self) -> "LossSurrogate":
        """Memory needs none: it is a plain sum of its terms."""
        if self.target == "memory":
            return self
        runs = [run_with_values(run, self.values) for run, _ in self.rows]
        responses = parallel_map(far_responses, runs)
        return replace(self, far_by_run_id={run.id: each for run, each in zip(runs, responses, strict=True)})

    def support(self) -> dict[Constant, Support]:
        std_ratios = self._objective().posterior_std() / self.prior.log_std
        support = {}
        for constant, std_ratio in zip(self.prior.constants, std_ratios.tolist(), strict=True):
            runs = [run for run, row in self.rows if abs(row.elasticities.get(constant, 0)) >= MIN_ELASTICITY]
            models = {run.model_shape for run in runs}
            sources = {run.publisher for run in runs}
            support[constant] = Support(round(std_ratio, 2), len(models), len(sources))
        return support

    def _objective(self) -> Objective:
        log_values = np.log([self.values[constant] for constant in self.prior.constants])
        objective = Objective(self.rows, log_values, self.prior, self.noise, self.target)
        objective.bend_through([self.far_by_run_id.get(run.id, ()) for run, _ in self.rows])
        return objective


@dataclass(frozen=True)
class Solution:
    """The new value of each constant that the runs move, and the last surrogates, of step time and of memory."""

    values: dict[Constant, float]
    surrogates: list[LossSurrogate]

    def ready_for_folds(self) -> "Solution":
        return Solution(self.values, [surrogate.with_far_responses() for surrogate in self.surrogates])

    def without(self, is_held_out: Callable[[MeasuredRun], bool]) -> dict[Constant, float]:
        """A cross-validation fold. A constant that only the held-out runs inform goes back to its starting value."""
        values: dict[Constant, float] = {}
        for surrogate in self.surrogates:
            values |= surrogate.without(is_held_out).minimum()
        return {constant: rounded(value) for constant, value in values.items()}

    def support(self) -> dict[Constant, Support]:
        return {constant: each for surrogate in self.surrogates for constant, each in surrogate.support().items()}


class Fitter:
    """Fits the free constants to sets of runs.

    `noise` is the typical log error of a family of runs under a perfect model. The prior on a constant's log is a
    Gaussian about its starting value. Its standard deviation is a quarter of the range between the bounds, or
    `max_prior_std` if that is less.
    """

    def __init__(
        self, noise: float, progress: StatusCallback = lambda _: None, max_prior_std: float = math.inf
    ) -> None:
        self.noise = noise
        self.progress = progress
        self.max_prior_std = max_prior_std

    def fit(self, runs: Sequence[MeasuredRun]) -> Solution:
        """Fit the constants that apply to the runs, starting from the values in their own scenarios."""
        time = self._fit_target([run for run in runs if "time" in run.score], "time")
        memory = self._fit_target([run for run in runs if "memory" in run.score or "fit" in run.score], "memory")
        return Solution(time.values | memory.values, time.surrogates + memory.surrogates)

    def _fit_target(self, runs: Sequence[MeasuredRun], target: FitTarget) -> Solution:
        start = _starting_values(runs, target)
        if not start:
            return Solution({}, [])
        prior = self._prior(start)
        radii = TRUST_RADII[target]

        values = start
        last_round = []
        for number, radius in enumerate(radii, 1):
            self.progress(f"{target}, round {number} of {len(radii)}")
            changed_runs = runs if number == 1 else [run_with_values(run, values) for run in runs]
            residuals_by_run = list(zip(runs, parallel_map(RESIDUAL_FUNCTIONS[target], changed_runs), strict=True))
            rows = [(run, residual) for run, residuals in residuals_by_run for residual in residuals]
            if not rows:
                break
            surrogate = LossSurrogate(rows, values, prior, self.noise, target)
            values = surrogate.minimum(radius)
            last_round = [surrogate]
            # A run with no residual has only a verdict, and is far from capacity.
            runs = [run for run, residuals in residuals_by_run if residuals]

        moved = {constant: rounded(value) for constant, value in values.items() if rounded(value) != start[constant]}
        return Solution(moved, last_round)

    def _prior(self, start: Values) -> Prior:
        constants = list(start)
        log_low, log_high = _log_bounds(constants)
        return Prior(
            constants=constants,
            log_mean=np.log(list(start.values())),
            log_std=np.minimum((log_high - log_low) / 4, self.max_prior_std),
        )


def _starting_values(runs: Sequence[MeasuredRun], target: FitTarget) -> dict[Constant, float]:
    """The value of each constant that applies to some run. One that is zero has no log, and is not fitted."""
    values = {}
    for run in runs:
        for constant in free_constants(target):
            if constant.applies(run.scenario):
                values[constant] = constant.value(run.scenario)
    return {constant: value for constant, value in values.items() if value > 0}


def _log_bounds(constants: Sequence[Constant]) -> tuple[FloatArray, FloatArray]:
    log_low, log_high = np.log([(constant.low, constant.high) for constant in constants]).T
    return log_low, log_high
