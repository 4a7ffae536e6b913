"""The error of predictions against measured training runs."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from planner.sim.diagnostics.interval import Reliance
from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.accuracy.pairs import LeadScores, TimedStep, score_leads, setting_pairs, sweep_pairs
from planner.studies.step.leaning import ErrorModel, Leaning, Setting, shipped_error_model

WORST_RUNS_LISTED = 10
COVERAGE = 0.8  # the share of runs that a prediction interval should contain
MIN_PAIR_RATIO = 1.05  # two layouts whose measured throughputs are closer than this have no order to get right
FIELD_RUNS = "field runs"


class Prediction(NamedTuple):
    """What the simulator predicts for a measured run. `memory_gib` has `allocated_gib` and `reserved_gib`.

    Its leads over other runs are judged by `error_model`, or else by the one that ships.
    """

    run: MeasuredRun
    time_s: float
    time_low_s: float
    time_high_s: float
    memory_gib: dict[str, float]
    fits: bool
    reliance: Reliance = Reliance()
    leaning: Leaning | None = None
    error_model: ErrorModel | None = None

    @property
    def time_errors(self) -> list[float]:
        """The signed relative error of the step time, or nothing if the run's time is not scored."""
        measured_s = self.run.measured.step_time_s
        if measured_s and "time" in self.run.score:
            return [self.time_s / measured_s - 1]
        return []

    @property
    def memory_errors(self) -> list[float]:
        """The signed relative error of each peak that is scored."""
        return [self.memory_gib[key] / gib - 1 for key, gib in self.run.scored_memory_gib.items()]


@dataclass(frozen=True)
class MeanError:
    """The mean, over families, of each family's mean absolute relative error, and the median of the same."""

    error: float
    runs: int
    families: int
    median: float


@dataclass(frozen=True)
class ConfusionMatrix:
    """Whether runs fitted in memory, against whether they were predicted to.

    `missed_oom` is the share of out-of-memory runs that were predicted to fit. A share of no runs is None.
    """

    fits_called_fits: int
    fits_called_oom: int
    oom_called_fits: int
    oom_called_oom: int
    accuracy: float | None
    missed_oom: float | None


@dataclass(frozen=True)
class SweepScore:
    """How well the layouts of one job are ranked.

    `regret` is the share of measured throughput lost by choosing the layout predicted fastest. `rank_correlation` is
    Spearman's, and is None if the predicted or the measured throughputs are all equal. `pairs` counts the pairs of
    layouts that were measured over 5% apart, and `misordered` those of them that are predicted tied or the other way.
    """

    runs: int
    regret: float
    rank_correlation: float | None
    pairs: int
    misordered: int


@dataclass(frozen=True)
class Miss:
    """One run's measured and predicted step time, with the signed relative error."""

    id: str
    family: str
    measured_s: float
    predicted_s: float
    error: float
    source: str


@dataclass(frozen=True)
class Scores:
    """Every accuracy figure for a set of runs.

    `time` and `memory` have the groups `overall`, `dense`, `moe`, `field runs`, `system NAME` and `stack NAME`.
    `misordered_pairs` is the mean over sweeps of the share of their pairs that are misordered, so that a long sweep
    counts no more than a short one. `misordered_pairs_pooled` is the share of all pairs. `leads` scores the interval
    of a lead on the sweeps' pairs, and `other_leads` on the pairs that differ in their GPU, their precision and so on.
    """

    time: dict[str, MeanError]
    memory: dict[str, MeanError]
    fit: ConfusionMatrix
    sweeps: dict[str, SweepScore]
    mean_regret: float | None
    interval_coverage: float | None
    worst: list[Miss]
    misordered_pairs: float | None
    misordered_pairs_pooled: float | None
    leads: LeadScores | None
    other_leads: dict[str, LeadScores]


def score(predictions: Sequence[Prediction]) -> Scores:
    """Score step time, peak memory and fit verdicts, each on the runs whose `score` lists it."""
    misses = []
    inside_interval = []
    for prediction in predictions:
        run = prediction.run
        measured_s = run.measured.step_time_s
        if measured_s and "time" in run.score:
            (error,) = prediction.time_errors
            misses.append(Miss(run.id, run.family, measured_s, prediction.time_s, error, run.source))
            inside_interval.append(prediction.time_low_s <= measured_s <= prediction.time_high_s)
    misses.sort(key=lambda miss: abs(miss.error), reverse=True)

    sweeps = _sweep_scores(predictions)
    ordered = [sweep for sweep in sweeps.values() if sweep.pairs]
    pairs = sum(sweep.pairs for sweep in ordered)
    steps = timed_steps(predictions)
    return Scores(
        time=_errors_by_group(predictions, lambda prediction: prediction.time_errors),
        memory=_errors_by_group(predictions, lambda prediction: prediction.memory_errors),
        fit=_confusion_matrix(predictions),
        sweeps=sweeps,
        mean_regret=_mean_or_none([sweep.regret for sweep in sweeps.values()]),
        interval_coverage=_mean_or_none(inside_interval),
        worst=misses[:WORST_RUNS_LISTED],
        misordered_pairs=_mean_or_none([sweep.misordered / sweep.pairs for sweep in ordered]),
        misordered_pairs_pooled=sum(sweep.misordered for sweep in ordered) / pairs if pairs else None,
        leads=score_leads(sweep_pairs(steps)),
        other_leads=_leads_by_setting(steps),
    )


def timed_steps(predictions: Iterable[Prediction]) -> list[TimedStep]:
    """The runs that can be paired. Every run that has a step time counts, whatever its `score`."""
    steps = []
    for prediction in predictions:
        run = prediction.run
        if run.measured.step_time_s and prediction.leaning:
            tokens = run.tokens_per_gpu
            log_times = math.log(prediction.time_s / tokens), math.log(run.measured.step_time_s / tokens)
            half_width = math.log(prediction.time_high_s / prediction.time_s)
            error_model = prediction.error_model or shipped_error_model()
            steps.append(TimedStep(run, *log_times, half_width, prediction.leaning, error_model))
    return steps


def _leads_by_setting(steps: Sequence[TimedStep]) -> dict[str, LeadScores]:
    """Within each kind of difference, a source is a group."""
    pairs = list(setting_pairs(steps))
    by_setting = {}
    for name in Setting._fields:
        by_source = [pair._replace(group=pair.first.run.publisher) for pair in pairs if pair.group == name]
        if scores := score_leads(by_source):
            by_setting[name] = scores
    return by_setting


def main_figures(scores: Scores) -> dict[str, float]:
    """The shares by which the planner is judged, by their names in the manual. Those of no runs are left out."""
    time, memory, accuracy, leads = scores.time, scores.memory, scores.fit.accuracy, scores.leads
    figures = {
        "Step time": time["overall"].error if time else None,
        "Step time, median family": time["overall"].median if time else None,
        "Step time, dense": time["dense"].error if "dense" in time else None,
        "Step time, MoE": time["moe"].error if "moe" in time else None,
        "Step time, field runs": time[FIELD_RUNS].error if FIELD_RUNS in time else None,
        "Peak memory": memory["overall"].error if memory else None,
        "Wrong fit verdicts": None if accuracy is None else 1 - accuracy,
        "Out-of-memory runs called fits": scores.fit.missed_oom,
        "Mean regret": scores.mean_regret,
        "Misordered pairs": scores.misordered_pairs,
        "Misordered pairs, pooled": scores.misordered_pairs_pooled,
        "Runs inside the 80% interval": scores.interval_coverage,
        "Leads inside the 80% interval": leads.coverage if leads else None,
        "Leads inside, pooled": leads.coverage_pooled if leads else None,
        "A lead's width over a step's": leads.width if leads else None,
        "A lead's width, pooled": leads.width_pooled if leads else None,
    }
    return {name: share for name, share in figures.items() if share is not None}


def percentile_80(values: Sequence[float]) -> float:
    """The least of the values that 80% of them do not exceed: the nearest rank, without interpolation."""
    rank = math.ceil(COVERAGE * len(values))
    return sorted(values)[rank - 1]


def rank_correlation(predicted: Sequence[float], measured: Sequence[float]) -> float | None:
    """Spearman's correlation, in which ties share their mean rank. It is undefined if either side is constant."""
    from scipy.stats import spearmanr  # slow to import, and the views import this module only for its types

    if len(set(predicted)) == 1 or len(set(measured)) == 1:
        return None
    return float(spearmanr(predicted, measured).statistic)


def _mean_or_none(values: Sequence[float]) -> float | None:
    if not values:
        return None
    return statistics.fmean(values)


def _groups_of(run: MeasuredRun) -> list[tuple[int, str]]:
    """The groups that a run is reported in, each with its place in the report."""
    system = run.scenario.system.like or "own"
    stack = run.scenario.stack.like or "own"
    groups = [(0, "overall"), (1, run.kind), (3, f"system {system}"), (4, f"stack {stack}")]
    if run.is_field_run:
        groups.append((2, FIELD_RUNS))
    return groups


def _errors_by_group(
    predictions: Sequence[Prediction], errors_of: Callable[[Prediction], list[float]]
) -> dict[str, MeanError]:
    groups: dict[tuple[int, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for prediction in predictions:
        errors = errors_of(prediction)
        if not errors:
            continue
        run_error = statistics.fmean(map(abs, errors))
        for position, name in _groups_of(prediction.run):
            groups[position, name][prediction.run.family].append(run_error)
    return {name: mean_over_families(families) for (_, name), families in sorted(groups.items())}


def mean_over_families(errors_by_family: dict[str, list[float]]) -> MeanError:
    family_means = [statistics.fmean(errors) for errors in errors_by_family.values()]
    return MeanError(
        error=statistics.fmean(family_means),
        runs=sum(len(errors) for errors in errors_by_family.values()),
        families=len(errors_by_family),
        median=statistics.median(family_means),
    )


def _confusion_matrix(predictions: Sequence[Prediction]) -> ConfusionMatrix:
    verdicts = [(each.run.measured.fits, each.fits) for each in predictions if "fit" in each.run.score]
    counts = Counter(verdicts)
    return ConfusionMatrix(
        fits_called_fits=counts[True, True],
        fits_called_oom=counts[True, False],
        oom_called_fits=counts[False, True],
        oom_called_oom=counts[False, False],
        accuracy=_mean_or_none([measured == predicted for measured, predicted in verdicts]),
        missed_oom=_mean_or_none([predicted for measured, predicted in verdicts if not measured]),
    )


class _Throughput(NamedTuple):
    """One layout's tokens per second."""

    predicted: float
    measured: float


def _sweep_scores(predictions: Sequence[Prediction]) -> dict[str, SweepScore]:
    """Score each sweep of two or more timed runs. Every run that has a step time counts, whatever its `score`."""
    sweeps: dict[str, list[_Throughput]] = defaultdict(list)
    for prediction in predictions:
        run = prediction.run
        if run.sweep and run.measured.step_time_s:
            tokens = run.scenario.training.step_tokens
            sweeps[run.sweep].append(_Throughput(tokens / prediction.time_s, tokens / run.measured.step_time_s))
    return {name: _sweep_score(layouts) for name, layouts in sorted(sweeps.items()) if len(layouts) > 1}


def _sweep_score(layouts: Sequence[_Throughput]) -> SweepScore:
    """If several layouts tie as predicted fastest, the regret is that of choosing among them at random."""
    predicted = [layout.predicted for layout in layouts]
    measured = [layout.measured for layout in layouts]
    fastest = max(predicted)
    chosen = statistics.fmean(layout.measured for layout in layouts if layout.predicted == fastest)
    slowest_first = sorted(layouts, key=lambda layout: layout.measured)
    pairs = [
        (slow, fast) for slow, fast in combinations(slowest_first, 2) if fast.measured > MIN_PAIR_RATIO * slow.measured
    ]
    return SweepScore(
        runs=len(layouts),
        regret=1 - chosen / max(measured),
        rank_correlation=rank_correlation(predicted, measured),
        pairs=len(pairs),
        misordered=sum(fast.predicted <= slow.predicted for slow, fast in pairs),
    )
