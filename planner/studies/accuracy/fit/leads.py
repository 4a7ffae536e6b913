"""Fitting the interval of a lead to the errors on measured pairs, each predicted with its whole source left out."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from scipy.optimize import minimize

from planner.spec.loading.profiles import shipped_table
from planner.studies.accuracy.fit.curves import FloatArray, rounded
from planner.studies.accuracy.fit.parameters import free_constants
from planner.studies.accuracy.pairs import Pair, TimedStep, setting_pairs, sweep_pairs
from planner.studies.accuracy.scoring import COVERAGE
from planner.studies.step.lead import DEGREES_OF_FREEDOM, HALF_WIDTH_IN_T
from planner.studies.step.leaning import ConstantSpreads, Contrast, ErrorModel, Setting, Weights, contrast

SUPPORT_FILE = "scenarios/fitted/support.toml"
# Assumed: where the fit starts, and the centre of a wide prior, at which a weight stays if no pair informs it.
ASSUMED_WEIGHTS = Weights(
    host=0.3, traffic=0.1, kernels=30, choices=0.1, gpu=1, precision=0.3, stack=1, model=0.3, size=0.3
)
PRIOR_LOG_STD = 1.5
LAYOUT_WEIGHTS = ("host", "traffic", "kernels", "choices")
TIMING_NOISE = 0.002  # assumed, in log: two runs of one plan are not measured exactly alike


def constant_spreads() -> ConstantSpreads:
    """From the posteriors of the last fit. Where several profiles each have the constant, their root mean square."""
    support = shipped_table(SUPPORT_FILE)
    spreads = {}
    for name in ConstantSpreads._fields:
        stds = [
            support[constant.name]["std_ratio"] * math.log(constant.high / constant.low) / 4
            for constant in free_constants("time")
            if constant.key.rpartition(".")[2] == name
        ]
        variance = statistics.fmean(std**2 for std in stds) if stds else 0.0
        spreads[name] = rounded(NormalDist().inv_cdf(0.9) * math.sqrt(variance))
    return ConstantSpreads(**spreads)


class _Errors:
    """The errors on some pairs, and the weight of each pair in a fit.

    A group of n runs has n - 1 independent differences, and counts as that many. A source then counts as the square
    root of its total, since its groups share a cluster and its faults.
    """

    def __init__(self, pairs: Sequence[Pair], spreads: ConstantSpreads) -> None:
        self.sources = np.array([pair.first.run.publisher for pair in pairs])
        self.log_errors = np.array([pair.log_predicted - pair.log_measured for pair in pairs])
        contrasts = [contrast(pair.first.leaning, pair.second.leaning, spreads) for pair in pairs]
        self.contrasts = np.array(contrasts, dtype=float).reshape(len(pairs), len(Contrast._fields))

        groups = [(pair.first.run.publisher, pair.group) for pair in pairs]
        runs: dict[tuple[str, str], set[str]] = {}
        for group, pair in zip(groups, pairs, strict=True):
            runs.setdefault(group, set()).update((pair.first.run.id, pair.second.run.id))
        pair_counts = Counter(groups)
        self.counts = np.array([(len(runs[group]) - 1) / pair_counts[group] for group in groups])
        for source in set(self.sources):
            self.counts[self.sources == source] /= math.sqrt(self.counts[self.sources == source].sum())

    def fit(self, start: Weights, names: Sequence[str], without: str | None) -> Weights:
        """The likeliest values of the named weights, under Student's t and the prior. The others are `start`'s."""
        contrasts, squared_errors, counts = self._without(without)
        log_start = np.log([getattr(start, name) for name in names])

        def with_logs(log_values: FloatArray) -> Weights:
            return start._replace(**dict(zip(names, np.exp(log_values).tolist(), strict=True)))

        def loss(log_values: FloatArray) -> float:
            squared_scale = with_logs(log_values).squared_half_width(contrasts) / HALF_WIDTH_IN_T**2 + TIMING_NOISE**2
            tails = (DEGREES_OF_FREEDOM + 1) * np.log1p(squared_errors / squared_scale / DEGREES_OF_FREEDOM)
            z_scores = (log_values - log_start) / PRIOR_LOG_STD
            return float(counts @ (np.log(squared_scale) + tails) + z_scores @ z_scores) / 2

        return Weights(*map(rounded, with_logs(minimize(loss, log_start, method="L-BFGS-B").x)))

    def scaled(self, weights: Weights, without: str | None) -> Weights:
        """The weights with the scale at which the interval holds 80% of the pairs, as they are counted here."""
        contrasts, squared_errors, counts = self._without(without)
        if not len(counts):
            return weights
        needed = np.sqrt(squared_errors / (weights.squared_half_width(contrasts) + TIMING_NOISE**2))
        order = np.argsort(needed)
        held = np.cumsum(counts[order]) / counts.sum()
        return weights._replace(scale=rounded(weights.scale * needed[order][np.searchsorted(held, COVERAGE)]))

    def _without(self, source: str | None) -> tuple[Contrast, FloatArray, FloatArray]:
        """The contrasts, the squared errors and the counts of every other source's pairs."""
        kept = np.array([each != source for each in self.sources], dtype=bool)
        return Contrast(*self.contrasts[kept].T.copy()), self.log_errors[kept] ** 2, self.counts[kept]


class LeadFit:
    """The error model that the pairs give, and the same without each source.

    The weights of what differs between layouts, and the scale, come from the sweeps alone. Then the others come from
    the pairs that differ in their setting.
    """

    def __init__(self, by_source: Sequence[TimedStep]) -> None:
        self._spreads = constant_spreads()
        self._in_sweeps = _Errors(list(sweep_pairs(by_source)), self._spreads)
        self._across_settings = _Errors(list(setting_pairs(by_source)), self._spreads)
        self.error_model = self._fit(without=None)
        paired = {*self._in_sweeps.sources.tolist(), *self._across_settings.sources.tolist()}
        self._without = {source: self._fit(source) for source in paired}

    def without(self, source: str) -> ErrorModel:
        return self._without.get(source, self.error_model)

    def _fit(self, without: str | None) -> ErrorModel:
        weights = self._in_sweeps.fit(ASSUMED_WEIGHTS, LAYOUT_WEIGHTS, without)
        weights = self._in_sweeps.scaled(weights, without)
        return ErrorModel(self._spreads, self._across_settings.fit(weights, Setting._fields, without))
