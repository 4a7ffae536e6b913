"""Trying the update on the published runs: given one or two runs of a family, the error on the others."""

import itertools
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from planner.files.read import read_text
from planner.sim.diagnostics.anchors import SITES_FILE, Narrowing, anchor, distance
from planner.spec.loading.catalog import data_path
from planner.spec.loading.profiles import shipped_table
from planner.studies.accuracy.fit.curves import FloatArray
from planner.studies.accuracy.result import AnchoredScore
from planner.studies.accuracy.scoring import Prediction
from planner.studies.accuracy.site.factors import Response, response
from planner.studies.accuracy.site.posterior import Observation, SitePrior, draws
from planner.workload.legality import legal_job

RESPONSES_FILE = "scenarios/fitted/site-responses.json"
DRAWS = 2**12
RUNS_GIVEN = (1, 2)
SAME_FAMILY, OTHER_FAMILIES = "same family", "other families"


class Family(NamedTuple):
    """A family's timed runs, and those of other families that have its source, system and stack."""

    runs: list[Observation]
    neighbours: list[Observation]

    @property
    def sources(self) -> frozenset[str]:
        return frozenset(seen.prediction.run.publisher for seen in self.runs)

    @property
    def fold(self) -> str:
        """The name of the fit that leaves out all of its sources."""
        return " and ".join(sorted(self.sources))


class Trials(NamedTuple):
    """An entry for each choice of the runs given and each run that is then predicted. Errors are in log.

    The last three are the arguments of `Narrowing.half_width`.
    """

    before: FloatArray
    after: FloatArray
    usual: FloatArray
    distance: FloatArray
    missed_by: FloatArray

    def half_widths(self, narrowing: Narrowing) -> FloatArray:
        widths: FloatArray = narrowing.half_width(self.usual, self.distance, self.missed_by)
        return widths


def unseen_predictions(by_source: Sequence[Prediction], by_family: Sequence[Prediction]) -> list[Prediction]:
    """Each timed run's prediction without its source, or without its family if another source has some of that."""
    timed = [prediction for prediction in by_source if prediction.time_errors]
    sources = defaultdict(set)
    for prediction in timed:
        sources[prediction.run.family].add(prediction.run.publisher)
    without_family = {prediction.run.id: prediction for prediction in by_family}
    return [each if len(sources[each.run.family]) == 1 else without_family[each.run.id] for each in timed]


def families(observations: Sequence[Observation]) -> list[Family]:
    by_family, by_site = defaultdict(list), defaultdict(list)
    for seen in observations:
        by_family[seen.prediction.run.family].append(seen)
        by_site[_site(seen)].append(seen)
    return [
        Family(runs, [seen for seen in by_site[_site(runs[0])] if seen.prediction.run.family != name])
        for name, runs in by_family.items()
    ]


def _site(seen: Observation) -> tuple[str, str, str]:
    run = seen.prediction.run
    return run.publisher, run.scenario.system.like, run.scenario.stack.like


def trials(family: Family, prior: SitePrior) -> dict[tuple[int, str], Trials]:
    """By the number of runs given and what is predicted. A case with no run to predict is left out."""
    points = draws(DRAWS)
    log_prior = points.log_prior(prior)
    likelihoods = np.array([points.log_likelihood(seen, prior) for seen in family.runs])
    everyone = [*family.runs, *family.neighbours]
    jobs = [anchor(legal_job(seen.prediction.run.scenario)) for seen in everyone]
    distances = np.array([[distance(job, run) for job in jobs] for run in jobs[: len(family.runs)]])
    before = np.array([-seen.log_gap for seen in everyone])
    usual = np.array([math.log(seen.prediction.time_high_s / seen.prediction.time_s) for seen in everyone])
    in_family = np.arange(len(everyone)) < len(family.runs)

    found = {}
    for count in RUNS_GIVEN[: len(family.runs)]:
        # The arrays have a row for each choice of the runs given, and a column for each run.
        given = np.array(list(itertools.combinations(range(len(family.runs)), count)))
        learnt = points.mean(log_prior + likelihoods[given].sum(axis=1))
        after = np.column_stack([seen.log_errors(learnt) for seen in everyone])
        missed_by = np.abs(np.take_along_axis(after, given, axis=1)).mean(axis=1, keepdims=True)
        columns = np.broadcast_arrays(before, after, usual, distances[given].min(axis=1), missed_by)
        is_given = (given[:, :, None] == np.arange(len(everyone))).any(axis=1)
        for predicting, chosen in ((SAME_FAMILY, in_family & ~is_given), (OTHER_FAMILIES, ~in_family & ~is_given)):
            if chosen.any():
                found[count, predicting] = Trials(*(column[chosen] for column in columns))
    return found


class SiteFit(NamedTuple):
    """All that is fitted about sites."""

    prior: SitePrior
    narrowing: Narrowing


def anchored_scores(tried: Sequence[Family], folds: Mapping[str, SiteFit]) -> list[AnchoredScore]:
    """Each family is judged by the fit in `folds` that has not seen its sources."""
    by_case = defaultdict(list)
    for family in tried:
        prior, narrowing = folds[family.fold]
        for case, each in trials(family, prior).items():
            by_case[case].append((each, narrowing))
    cases = [(count, predicting) for predicting in (SAME_FAMILY, OTHER_FAMILIES) for count in RUNS_GIVEN]
    return [_score(*case, by_case[case]) for case in cases if case in by_case]


def _score(runs_given: int, predicting: str, by_family: Sequence[tuple[Trials, Narrowing]]) -> AnchoredScore:
    before = [float(np.abs(np.expm1(each.before)).mean()) for each, _ in by_family]
    after = [float(np.abs(np.expm1(each.after)).mean()) for each, _ in by_family]
    widths = [(each, each.half_widths(narrowing)) for each, narrowing in by_family]
    return AnchoredScore(
        runs_given=runs_given,
        predicting=predicting,
        families=len(by_family),
        median=statistics.median(after),
        mean=statistics.fmean(after),
        median_before=statistics.median(before),
        mean_before=statistics.fmean(before),
        interval_coverage=statistics.fmean((np.abs(each.after) <= width).mean() for each, width in widths),
        width=statistics.median(float((width / each.usual).mean()) for each, width in widths),
    )


def validate_anchoring(by_source: Sequence[Prediction], by_family: Sequence[Prediction]) -> list[AnchoredScore]:
    """The scores with the stored responses and folds. A source that is newer than those has had no part in the fit."""
    tried = families(list(_observations(unseen_predictions(by_source, by_family))))
    table = shipped_table(SITES_FILE)
    folds = {}
    for family in tried:
        fit = table["without"].get(family.fold, table)
        folds[family.fold] = SiteFit(SitePrior(**fit["prior"]), Narrowing(**fit["narrowing"]))
    return anchored_scores(tried, folds)


def _observations(predictions: Sequence[Prediction]) -> Iterator[Observation]:
    stored = shipped_responses()
    for prediction in predictions:
        run = prediction.run
        yield Observation(prediction, stored[run.id] if run.id in stored else response(run.scenario))


def shipped_responses() -> dict[str, Response]:
    return dict(json.loads(read_text(data_path(RESPONSES_FILE)))["runs"])


def responses_json(observations: Sequence[Observation]) -> str:
    """The contents of `RESPONSES_FILE`, with a line for each run."""
    about = "Each timed run's step time at each probe of each site factor. Written by `make refit`; do not edit."
    lines = [
        f"{json.dumps(seen.prediction.run.id)}:{json.dumps(seen.response, separators=(',', ':'))}"
        for seen in observations
    ]
    rows = ",\n".join(lines)
    return f'{{"about": "{about}",\n"runs": {{\n{rows}\n}}}}\n'
