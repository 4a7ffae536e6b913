"""Bayes' rule over the explanations of a gap: our own error, each suspect at each size, or something else."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from planner.studies.diagnosis import likelihood
from planner.studies.diagnosis.responses import Array, Response
from planner.studies.diagnosis.result import LinkGap, Parts, RunGap, Verdict
from planner.studies.diagnosis.suspects import Suspect
from planner.studies.diagnosis.trace import predicted_parts

# Assumed weights, beside those of the suspects, which add up to about 1.
PRIOR_OWN_ERROR = 0.7
PRIOR_OTHER = 0.03
OTHER_SCALE = 0.5  # of the log of each run's gap, when something else is wrong
KNOWN_FAULT_ODDS = 20  # for a cause of which a log has a sign
MIN_SLOWDOWN = 1.08  # a fault that slows no run by this much is no explanation
MAX_CHANCE_OWN_ERROR = 1 / 3  # below this, the gap is taken to be real
MIN_ODDS_OF_OTHER = 0.2  # against the likeliest fault of a cause: a less likely one is not named
MIN_SHARE = 0.02  # of the chance of all causes: a less likely one is not listed


@dataclass(frozen=True)
class Evidence:
    """`traces` has the parts of each traced rank, by the index of its run. A log has a sign of each of `signs`."""

    runs: Sequence[RunGap]
    links: Sequence[LinkGap] = ()
    traces: Mapping[int, Sequence[Parts]] = field(default_factory=dict)
    signs: frozenset[str] = frozenset()


class Fit(NamedTuple):
    """A cause's chance, with its likeliest suspect at the size that fits best, and the others that fit too."""

    chance: float
    suspect: Suspect
    size: float
    others: tuple[tuple[Suspect, float], ...] = ()


class Weighed(NamedTuple):
    """`fits` are likeliest first. There are none unless some run is slower than our own error explains."""

    verdict: Verdict
    chance_own_error: float
    chance_other: float
    fits: list[Fit]


class _Scales:
    """The log likelihood of all the evidence, under each kind of explanation."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.own_error = likelihood.OwnError([run.result for run in evidence.runs])
        self.measured_s = np.array([run.measured_s for run in evidence.runs])
        self.steps_s = np.array([[run.predicted_s for run in evidence.runs]])
        self.parts_s = np.array([[predicted_parts(run.result) for run in evidence.runs]])
        self.link_speeds = np.array([[link.speed for link in evidence.links]])

    def healthy(self) -> float:
        return float((self._steps(self.steps_s) + self._links(self.link_speeds) + self._traces(self.parts_s))[0])

    def other(self) -> float:
        steps = likelihood.independent_t(np.log(self.measured_s / self.steps_s), OTHER_SCALE)
        return float((steps + self._links(self.link_speeds) + self._traces(self.parts_s))[0])

    def at_each_size(self, response: Response) -> Array:
        total = self._steps(response.steps_s) + self._links(response.link_speeds)
        total += self._traces(response.parts_s, response.suspect.spares_most_ranks)
        matters = (response.steps_s / self.steps_s).max(axis=1) >= MIN_SLOWDOWN
        return np.where(matters, total, -np.inf)

    def _steps(self, steps_s: Array) -> Array:
        return self.own_error.density(np.log(self.measured_s / steps_s))

    def _links(self, speeds: Array) -> Array:
        return likelihood.of_links(speeds, self.link_speeds)

    def _traces(self, parts_s: Array, spares_most_ranks: bool = False) -> Array:
        """The ranks of one run share our errors, so their traces count as one."""
        total = np.zeros(len(parts_s))
        for index, traces in self.evidence.traces.items():
            views = [parts_s[:, index]]
            if spares_most_ranks:
                views.append(_waiting(self.parts_s[0, index], views[0].sum(axis=1)))
            for measured_s in traces:
                in_each_view = [likelihood.of_trace(measured_s, view) for view in views]
                total += logsumexp(in_each_view, axis=0, b=1 / len(views)) / len(traces)
        return total


def _waiting(healthy_s: Array, steps_s: Array) -> Array:
    """The parts of a healthy rank, which spends the rest of a longer step in collectives."""
    parts_s = np.tile(healthy_s, (len(steps_s), 1))
    parts_s[:, Parts._fields.index("communication")] += np.maximum(0, steps_s - healthy_s.sum())
    return parts_s


def weigh(evidence: Evidence, responses: Sequence[Response]) -> Weighed:
    scales = _Scales(evidence)
    weights = [math.log(PRIOR_OWN_ERROR) + scales.healthy(), math.log(PRIOR_OTHER) + scales.other()]
    best_sizes = []
    for response in responses:
        suspect = response.suspect
        prior = suspect.prior * (KNOWN_FAULT_ODDS if suspect.cause in evidence.signs else 1)
        by_size = scales.at_each_size(response)
        weights.append(math.log(prior / len(by_size)) + float(np.logaddexp.reduce(by_size)))
        best_sizes.append(float(response.sizes[by_size.argmax()]))
    own_error, other, *chances = softmax(weights).tolist()

    verdict = _verdict(evidence.runs, own_error)
    fits = [Fit(*fit) for fit in zip(chances, (one.suspect for one in responses), best_sizes, strict=True)]
    return Weighed(verdict, own_error, other, _by_cause(fits) if verdict in ("slower", "mixed") else [])


def _verdict(runs: Sequence[RunGap], chance_own_error: float) -> Verdict:
    """No suspect makes a run faster, so that is judged by the intervals alone."""
    outside = [run.ratio for run in runs if not run.inside_interval]
    if len(outside) == len(runs) and max(outside) < 1:
        return "faster"
    if chance_own_error >= MAX_CHANCE_OWN_ERROR:
        return "as predicted"
    if max(run.ratio for run in runs) < MIN_SLOWDOWN:
        return "faster" if outside else "as predicted"
    return "mixed" if min(outside, default=1) < 1 else "slower"


def _by_cause(fits: Sequence[Fit]) -> list[Fit]:
    grouped = defaultdict(list)
    for fit in fits:
        grouped[fit.suspect.cause].append(fit)
    causes = []
    for group in grouped.values():
        best, *rest = sorted(group, key=lambda fit: -fit.chance)
        others = tuple((fit.suspect, fit.size) for fit in rest if fit.chance > MIN_ODDS_OF_OTHER * best.chance)
        causes.append(Fit(sum(fit.chance for fit in group), best.suspect, best.size, others))
    least = MIN_SHARE * sum(fit.chance for fit in causes)
    return sorted((fit for fit in causes if fit.chance > least), key=lambda fit: -fit.chance)
