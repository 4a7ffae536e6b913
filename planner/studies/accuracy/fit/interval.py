"""Fitting the interval's half-width to the errors of runs that were predicted with their whole source left out."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linprog

from planner.sim.diagnostics.evidence import joint_outline, outline
from planner.sim.diagnostics.interval import WIDER, HalfWidth, least_factor
from planner.studies.accuracy.fit.curves import FloatArray, rounded
from planner.studies.accuracy.fit.thin_support import thin_support
from planner.studies.accuracy.scoring import COVERAGE, Prediction
from planner.studies.accuracy.workloads import without_workloads
from planner.workload.legality import legal_job


class IntervalFit:
    """The half-width that holds 80% of the timed runs, and the same without each source.

    A run that has something which no other source has measured gets the wider interval, as a new user's job would.
    `measured` is the outline of all the timed runs, and `thin` has the traits that only a few of them have.
    """

    def __init__(self, by_source: Sequence[Prediction]) -> None:
        timed = [prediction for prediction in by_source if prediction.time_errors]
        outline_of = {each.run.id: outline(legal_job(each.run.scenario)) for each in by_source}
        outlines = [(prediction.run, outline_of[prediction.run.id]) for prediction in timed]
        self.measured = joint_outline(each for _, each in outlines)

        publishers = {prediction.run.publisher for prediction in timed}
        measured_by_others = {
            publisher: joint_outline(each for run, each in outlines if run.publisher != publisher)
            for publisher in publishers
        }
        self.unmeasured = {
            run.id: outline_of[run.id].beyond(measured_by_others.get(run.publisher, self.measured))
            for run in (prediction.run for prediction in by_source)
        }

        self.thin = thin_support(timed, outline_of)
        thin_in_others = {
            publisher: thin_support([each for each in timed if each.run.publisher != publisher], outline_of)
            for publisher in publishers
        }
        self.least_factor = {}
        for run in (prediction.run for prediction in by_source):
            thin = thin_in_others.get(run.publisher, self.thin)
            traits = outline_of[run.id].traits
            self.least_factor[run.id] = least_factor(thin[trait] for trait in traits if trait in thin)

        # The newer workloads are all thinly measured. Their larger errors set their own floor, and widen no other job.
        usual = without_workloads(timed)
        self.half_width = self._fit(usual)
        self.without = {
            publisher: self._fit([prediction for prediction in usual if prediction.run.publisher != publisher])
            for publisher in publishers
        }

    def held_out(self, prediction: Prediction) -> Prediction:
        """The prediction, with an interval that was fitted without its source."""
        run = prediction.run
        half_width = self.without.get(run.publisher, self.half_width)
        unmeasured = self.unmeasured.get(run.id, [])
        factor = half_width.factor(prediction.reliance, bool(unmeasured))
        leaning = prediction.leaning
        if leaning:
            leaning = leaning._replace(half_width=math.log(factor), unmeasured=frozenset(unmeasured))
        factor = max(factor, self.least_factor.get(run.id, 1))
        time_s = prediction.time_s
        return prediction._replace(time_low_s=time_s / factor, time_high_s=time_s * factor, leaning=leaning)

    def _fit(self, timed: Sequence[Prediction]) -> HalfWidth:
        terms = np.array([(1, *prediction.reliance) for prediction in timed])
        log_errors = np.array([abs(math.log1p(prediction.time_errors[0])) for prediction in timed])
        widening = np.array([WIDER if self.unmeasured[prediction.run.id] else 1 for prediction in timed])
        return HalfWidth(*map(rounded, quantile_regression(terms, log_errors / widening, COVERAGE).tolist()))


def quantile_regression(terms: FloatArray, values: FloatArray, quantile: float) -> FloatArray:
    """The non-negative coefficients of the terms whose sum exceeds that share of the values.

    This solves the dual linear programme, which has a weight for each value and only one constraint for each term. The
    coefficients are the prices of those constraints.
    """
    solution = linprog(-values, A_ub=terms.T, b_ub=np.zeros(terms.shape[1]), bounds=(quantile - 1, quantile))
    return np.array([abs(price) for price in solution["ineqlin"]["marginals"]], dtype=float)
