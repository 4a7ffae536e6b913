"""The loss that one iteration of the fit to training runs minimises, with its gradient.

It is the sum of four terms:

1. A robust loss on each log error: a smoothed absolute value, so that an outlier has bounded influence. Each family of
   runs has the same total weight.
2. The same loss on each log error less its family's mean. A family shares its cluster and its software, so the
   differences between its runs say the most.
3. A sigmoid penalty for each wrong verdict on whether a run fits in memory.
4. A Gaussian prior on the log of each constant.

The errors come from a surrogate, and not from the simulator. A step time or a memory peak is a sum of terms, each
proportional to a constant or to its inverse, so the elasticities predict it well far from where they were measured.
Where far responses are given, it bends by a term in the square of each step so as to pass through them.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.accuracy.fit.curves import FloatArray
from planner.studies.accuracy.fit.far_response import FarResponse
from planner.studies.accuracy.fit.parameters import Constant, FitTarget
from planner.studies.accuracy.fit.sensitivity import Residual

# The loss is quadratic in log errors below this, and linear above. Step times scatter by about a tenth, and a sharper
# corner would let the few runs that lie near it decide a constant. Many peaks of memory are met almost exactly.
ROBUST_LOSS_SCALES: dict[FitTarget, float] = {"time": 0.1, "memory": 0.02}
VERDICT_WIDTH = 0.03  # of the sigmoid, in the log of the memory needed over capacity
WRONG_VERDICT_COST = 0.5  # in units of a family's typical error
MIN_SURROGATE_SCALE = 0.05  # keeps the surrogate's prediction positive


class Prior(NamedTuple):
    """Independent Gaussians on the logs of some constants."""

    constants: list[Constant]
    log_mean: FloatArray
    log_std: FloatArray


class Objective:
    """The loss, as a function of a step in the logs of the prior's constants.

    `rows` pairs each residual with its run. `log_values` is where the residuals were measured, and so where the step
    starts. `noise` is the typical log error of a family under a perfect model.
    """

    def __init__(
        self,
        rows: Sequence[tuple[MeasuredRun, Residual]],
        log_values: FloatArray,
        prior: Prior,
        noise: float,
        target: FitTarget,
    ) -> None:
        self.loss_scale = ROBUST_LOSS_SCALES[target]
        self.log_values = log_values
        self.prior = prior
        self.log_ratios = np.array([residual.log_ratio for _, residual in rows])
        self.elasticities = np.array([_elasticities(residual, prior.constants) for _, residual in rows])
        self.bends_up = np.zeros_like(self.elasticities)
        self.bends_down = np.zeros_like(self.elasticities)
        self.verdict_signs = np.array([_verdict_sign(run, residual) for run, residual in rows])
        self.weights = _family_weights(rows, noise)

        # A verdict is no measurement, and has no part in its family's mean.
        self.is_measurement = self.weights > 0
        _, self.families = np.unique([run.family for run, _ in rows], return_inverse=True)
        self.family_sizes = np.bincount(self.families, self.is_measurement)[self.families]
        self.centred_weights = self.weights * np.sqrt(self.family_sizes) / 2
        self.noise = noise

    def bend_through(self, responses_by_row: Sequence[Sequence[FarResponse]]) -> None:
        columns = {constant: column for column, constant in enumerate(self.prior.constants)}
        for row, responses in enumerate(responses_by_row):
            for constant, log_step, change in responses:
                elasticity = self.elasticities[row, columns[constant]]
                expected = abs(elasticity) * np.expm1(np.sign(elasticity) * log_step)
                bends = self.bends_up if log_step > 0 else self.bends_down
                bends[row, columns[constant]] = (change - expected) / log_step**2

    def centred(self, values: FloatArray) -> FloatArray:
        """Each measurement's value less its family's mean, and 0 for a verdict. The map is its own transpose."""
        sums = np.bincount(self.families, values * self.is_measurement)[self.families]
        return np.where(self.is_measurement, values - sums / np.maximum(1, self.family_sizes), 0.0)

    def posterior_std(self) -> FloatArray:
        """The standard deviation of each constant's log, with the others free, from the Fisher information."""
        jacobian = self.elasticities
        centred = np.column_stack([self.centred(column) for column in jacobian.T])
        wrong = expit(self.log_ratios / VERDICT_WIDTH)
        verdict_weights = WRONG_VERDICT_COST * np.abs(self.verdict_signs) * wrong * (1 - wrong) / VERDICT_WIDTH**2
        information = (
            (jacobian.T * (self.weights / self.noise + verdict_weights)) @ jacobian
            + (centred.T * (self.centred_weights / self.noise)) @ centred
            + np.diag(self.prior.log_std**-2)
        )
        variances: FloatArray = np.diag(np.linalg.inv(information))
        return np.sqrt(variances)

    def loss_and_gradient(self, step: FloatArray) -> tuple[float, FloatArray]:
        # The surrogate: how much each constant's share of a prediction grows, and so the whole prediction.
        growth = np.exp(np.sign(self.elasticities) * step)
        bends = np.where(step > 0, self.bends_up, self.bends_down)
        scale = 1 + (np.abs(self.elasticities) * (growth - 1) + bends * step**2).sum(axis=1)
        scale = np.maximum(scale, MIN_SURROGATE_SCALE)
        errors = self.log_ratios + np.log(scale)

        error_loss, error_gradient = _robust_loss(errors, self.weights, self.loss_scale)
        centred_loss, centred_gradient = _robust_loss(self.centred(errors), self.centred_weights, self.loss_scale)
        verdict_loss, verdict_gradient = _verdict_loss(errors, self.verdict_signs)
        z_scores = (self.log_values + step - self.prior.log_mean) / self.prior.log_std
        loss = centred_loss + error_loss + verdict_loss + z_scores @ z_scores / 2

        # The chain rule, from the errors back to the step.
        by_error = self.centred(centred_gradient) + error_gradient + verdict_gradient
        by_step = (by_error / scale) @ (self.elasticities * growth + 2 * bends * step)
        return float(loss), by_step + z_scores / self.prior.log_std


def _robust_loss(errors: FloatArray, weights: FloatArray, scale: float) -> tuple[float, FloatArray]:
    """The weighted pseudo-Huber loss, and its gradient by the errors."""
    smoothed = np.hypot(errors, scale)
    return float(weights @ smoothed), weights * errors / smoothed


def _verdict_loss(log_ratios: FloatArray, signs: FloatArray) -> tuple[float, FloatArray]:
    """The cost of a smoothed count of wrong verdicts, and its gradient. A row whose sign is 0 adds a constant."""
    wrong = expit(signs * log_ratios / VERDICT_WIDTH)
    gradient = WRONG_VERDICT_COST * signs * wrong * (1 - wrong) / VERDICT_WIDTH
    return float(WRONG_VERDICT_COST * wrong.sum()), gradient


def _elasticities(residual: Residual, constants: Sequence[Constant]) -> list[float]:
    """One row of the Jacobian. A constant that does not apply to the run has no effect on it."""
    return [residual.elasticities.get(constant, 0.0) for constant in constants]


def _verdict_sign(run: MeasuredRun, residual: Residual) -> int:
    """The sign of the log ratio that would make the verdict wrong, or 0 if the residual is no verdict."""
    if not residual.is_verdict:
        return 0
    if run.measured.fits:
        return 1
    return -1


def _family_weights(rows: Sequence[tuple[MeasuredRun, Residual]], noise: float) -> FloatArray:
    """Weights that sum to 1 / `noise` over each family's measurements. A verdict has none."""
    family_sizes = Counter(run.family for run, residual in rows if not residual.is_verdict)
    weights = np.zeros(len(rows))
    for index, (run, residual) in enumerate(rows):
        if not residual.is_verdict:
            weights[index] = 1 / family_sizes[run.family] / noise
    return weights
