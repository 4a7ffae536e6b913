"""How far predictions lie from measured runs."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from planner.studies.accuracy.data.training_runs import MeasuredRun

WORST = 10
COVERAGE = 0.8


class Prediction(NamedTuple):
    run: MeasuredRun
    time_s: float
    time_low_s: float
    time_high_s: float
    memory_gib: dict[str, float]
    fits: bool

    @property
    def time_errors(self) -> list[float]:
        """Signed, and empty where the run's time does not count."""
        measured = self.run.measured.step_time_s
        return [self.time_s / measured - 1] if measured and "time" in self.run.score else []

    @property
    def memory_errors(self) -> list[float]:
        measured = self.run.measured.memory if "memory" in self.run.score else {}
        return [self.memory_gib[key] / size - 1 for key, size in measured.items()]


@dataclass(frozen=True)
class Error:
    """The mean, over families, of each family's mean absolute relative error."""

    error: float
    runs: int
    families: int


@dataclass(frozen=True)
class Fit:
    """The confusion matrix. `missed_oom` is the share of out-of-memory runs that were said to fit."""

    fits_called_fits: int
    fits_called_oom: int
    oom_called_fits: int
    oom_called_oom: int
    accuracy: float | None
    missed_oom: float | None


@dataclass(frozen=True)
class SweepScore:
    """`regret` is the share of measured throughput lost by choosing the layout predicted fastest."""

    runs: int
    regret: float
    rank_correlation: float | None


@dataclass(frozen=True)
class Miss:
    id: str
    family: str
    measured_s: float
    predicted_s: float
    error: float
    source: str


@dataclass(frozen=True)
class Scores:
    """`time` and `memory` have the groups `overall`, `dense`, `moe`, `system NAME` and `stack NAME`."""

    time: dict[str, Error]
    memory: dict[str, Error]
    fit: Fit
    sweeps: dict[str, SweepScore]
    mean_regret: float | None
    interval_coverage: float | None
    worst: list[Miss]


def score(predictions: Sequence[Prediction]) -> Scores:
    sweeps = _sweeps(predictions)
    timed = [(p, p.run.measured.step_time_s or 0) for p in predictions if p.time_errors]
    misses = [Miss(p.run.id, p.run.family, s, p.time_s, p.time_errors[0], p.run.source) for p, s in timed]
    return Scores(
        time=_errors(predictions, lambda p: p.time_errors),
        memory=_errors(predictions, lambda p: p.memory_errors),
        fit=_fit([p for p in predictions if "fit" in p.run.score]),
        sweeps=sweeps,
        mean_regret=_mean(sweep.regret for sweep in sweeps.values()),
        interval_coverage=_mean(p.time_low_s <= measured <= p.time_high_s for p, measured in timed),
        worst=sorted(misses, key=lambda miss: -abs(miss.error))[:WORST],
    )


def half_widths(predictions: Iterable[Prediction]) -> dict[str, float]:
    """For dense and for MoE models, the log error that 80% of the timed runs stay within."""
    misses: dict[str, list[float]] = defaultdict(list)
    for p in predictions:
        misses[p.run.kind] += [abs(math.log1p(error)) for error in p.time_errors]
    return {
        kind: sorted(sizes)[math.ceil(COVERAGE * len(sizes)) - 1] for kind, sizes in sorted(misses.items()) if sizes
    }


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return statistics.fmean(listed) if listed else None


def _errors(predictions: Sequence[Prediction], errors: Callable[[Prediction], list[float]]) -> dict[str, Error]:
    groups: dict[tuple[int, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for p in predictions:
        scenario = p.run.scenario
        names = (
            "overall",
            p.run.kind,
            f"system {scenario.system.like or 'own'}",
            f"stack {scenario.stack.like or 'own'}",
        )
        for group in enumerate(names) if errors(p) else ():
            groups[group][p.run.family].append(statistics.fmean(map(abs, errors(p))))
    return {
        name: Error(
            statistics.fmean(map(statistics.fmean, families.values())), sum(map(len, families.values())), len(families)
        )
        for (_, name), families in sorted(groups.items())
    }


def _fit(predictions: Sequence[Prediction]) -> Fit:
    verdicts = [(p.run.measured.fits, p.fits) for p in predictions]
    counts = [verdicts.count((truth, said)) for truth in (True, False) for said in (True, False)]
    accuracy, missed = (
        _mean(truth == said for truth, said in verdicts),
        _mean(said for truth, said in verdicts if not truth),
    )
    return Fit(counts[0], counts[1], counts[2], counts[3], accuracy, missed)


def _sweeps(predictions: Sequence[Prediction]) -> dict[str, SweepScore]:
    """Every run of a sweep that has a step time counts, whatever its `score`."""
    rates: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for p in predictions:
        if p.run.sweep and p.run.measured.step_time_s:
            tokens = p.run.scenario.training.step_tokens
            rates[p.run.sweep].append((tokens / p.time_s, tokens / p.run.measured.step_time_s))
    return {name: _ranking(*zip(*pairs, strict=True)) for name, pairs in sorted(rates.items()) if len(pairs) > 1}


def _ranking(predicted: Sequence[float], measured: Sequence[float]) -> SweepScore:
    """Layouts that tie for fastest share the choice equally."""
    chosen = statistics.fmean(real for said, real in zip(predicted, measured, strict=True) if said == max(predicted))
    ranks = [[sum(b < a for b in rates) + rates.count(a) / 2 for a in rates] for rates in (predicted, measured)]
    varied = all(len(set(some)) > 1 for some in ranks)
    return SweepScore(
        len(measured), 1 - chosen / max(measured), statistics.correlation(ranks[0], ranks[1]) if varied else None
    )
