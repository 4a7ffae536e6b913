"""Pairs of measured runs, and how well the interval and the chance of a lead hold on them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise, permutations
from typing import NamedTuple

from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.step.difference import SAME_SPEED
from planner.studies.step.lead import Lead
from planner.studies.step.leaning import ErrorModel, Leaning, Setting
from planner.studies.step.measured_changes import PublishedPair, single_change
from planner.studies.step.settings import step_settings

MAX_PAIRED_RUNS = 200  # of a sweep or a source. A longer one is thinned evenly, since pairs grow as the square
CHANCE_EDGES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


class TimedStep(NamedTuple):
    """A timed run, the log of its predicted and its measured time for a token, and what judges its leads.

    `half_width` is that of the interval which its own answer shows, in log.
    """

    run: MeasuredRun
    log_predicted: float
    log_measured: float
    half_width: float
    leaning: Leaning
    error_model: ErrorModel


class Pair(NamedTuple):
    """Two runs from one source. `group` is their sweep, or else the field of `Setting` in which they differ."""

    group: str
    first: TimedStep
    second: TimedStep

    @property
    def log_predicted(self) -> float:
        return self.second.log_predicted - self.first.log_predicted

    @property
    def log_measured(self) -> float:
        return self.second.log_measured - self.first.log_measured


def sweep_pairs(steps: Iterable[TimedStep]) -> Iterator[Pair]:
    """Every two layouts of one job."""
    sweeps: dict[str, list[TimedStep]] = defaultdict(list)
    for step in steps:
        if step.run.sweep:
            sweeps[step.run.sweep].append(step)
    for name, layouts in sweeps.items():
        for first, second in combinations(_thinned(layouts), 2):
            yield Pair(name, first, second)


def single_change_pairs(runs: Iterable[MeasuredRun]) -> Iterator[PublishedPair]:
    """Every two timed runs of one experiment that differ in one key, both ways round."""
    timed = [run for run in runs if "time" in run.score]
    settings = {run.id: step_settings(run.scenario) for run in timed}
    for first, second in permutations(timed, 2):
        if _are_one_experiment(first, second) and (change := single_change(settings[first.id], settings[second.id])):
            gain = _tokens_per_s_per_gpu(second) / _tokens_per_s_per_gpu(first) - 1
            yield PublishedPair(change, first.id, second.id, first.scenario.stack.dispatcher, round(gain, 4))


def _are_one_experiment(first: MeasuredRun, second: MeasuredRun) -> bool:
    """Between two pages of a source, or two releases, more may have changed than the scenarios say."""
    if first.sweep and first.sweep == second.sweep:
        return True
    return (first.source, first.software, first.date) == (second.source, second.software, second.date)


def _tokens_per_s_per_gpu(run: MeasuredRun) -> float:
    assert run.measured.step_time_s
    return run.tokens_per_gpu / run.measured.step_time_s


def setting_pairs(steps: Iterable[TimedStep]) -> Iterator[Pair]:
    """Every two runs of one source that differ in one of the GPU, the precision, the stack, the model and the size."""
    sources: dict[str, list[TimedStep]] = defaultdict(list)
    for step in steps:
        sources[step.run.publisher].append(step)
    for runs in sources.values():
        for first, second in combinations(_thinned(runs), 2):
            fields = zip(Setting._fields, first.leaning.setting, second.leaning.setting, strict=True)
            differing = [name for name, ours, theirs in fields if ours != theirs]
            if len(differing) == 1:
                yield Pair(differing[0], first, second)


def _thinned(steps: list[TimedStep]) -> list[TimedStep]:
    return steps[:: math.ceil(len(steps) / MAX_PAIRED_RUNS)]


@dataclass(frozen=True)
class ChanceBand:
    """The pairs in which the one predicted faster was given a chance from `low` to `high`.

    `stated` is the mean of those chances, and `right` the share of the pairs in which it was measured faster.
    """

    low: float
    high: float
    pairs: int
    stated: float
    right: float


@dataclass(frozen=True)
class LeadScores:
    """How the 80% interval of a ratio of two step times holds.

    `coverage` is the mean over groups of the share of their pairs inside it, and `coverage_pooled` the share of all
    pairs. A pair's width is its interval's over the mean of its two steps' own, in log. `width` is the mean over groups
    of their median pair's, and `width_pooled` that of the median of all pairs.
    """

    pairs: int
    coverage: float
    coverage_pooled: float
    width: float
    width_pooled: float
    chances: list[ChanceBand]


def score_leads(pairs: Iterable[Pair]) -> LeadScores | None:
    inside: dict[str, list[bool]] = defaultdict(list)
    widths: dict[str, list[float]] = defaultdict(list)
    calls = []
    for pair in pairs:
        first, second = pair.first.leaning, pair.second.leaning
        half_width = pair.first.error_model.half_width(first, second)
        inside[pair.group].append(abs(pair.log_predicted - pair.log_measured) <= half_width)
        widths[pair.group].append(half_width / statistics.fmean([pair.first.half_width, pair.second.half_width]))
        if abs(pair.log_predicted) > SAME_SPEED:
            chance = Lead.around(math.exp(-abs(pair.log_predicted)), half_width).chance_faster
            calls.append((chance, pair.log_predicted * pair.log_measured > 0))
    if not inside:
        return None
    return LeadScores(
        pairs=sum(map(len, inside.values())),
        coverage=statistics.fmean(map(statistics.fmean, inside.values())),
        coverage_pooled=statistics.fmean(each for group in inside.values() for each in group),
        width=statistics.fmean(map(statistics.median, widths.values())),
        width_pooled=statistics.median(each for group in widths.values() for each in group),
        chances=list(_chance_bands(calls)),
    )


def _chance_bands(calls: Sequence[tuple[float, bool]]) -> Iterator[ChanceBand]:
    for low, high in pairwise(CHANCE_EDGES):
        band = [(chance, is_right) for chance, is_right in calls if low < chance <= high]
        if band:
            chances, are_right = zip(*band, strict=True)
            yield ChanceBand(low, high, len(band), statistics.fmean(chances), statistics.fmean(are_right))
