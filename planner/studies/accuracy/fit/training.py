"""Fitting constants to measured runs.

Each round simulates every run, and finds how its answer leans on each constant. A time or a size is a sum of terms,
each in proportion to a constant or to its inverse, so those slopes predict well far from where they were taken. The
round then minimises the predicted error, plus a pull of each constant toward where it began.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from planner.mesh.job import legal_job
from planner.sim.memory import peak_memory
from planner.sim.step import Simulation
from planner.sim.summary import step_time_s
from planner.spec.scenario import Scenario
from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.accuracy.fit.curves import rounded
from planner.studies.accuracy.fit.parameters import Constant, FitTarget, register, with_values
from planner.studies.common.workers import each

ROUNDS: dict[FitTarget, tuple[float, ...]] = {"time": (1.0, 0.7, 0.3, 0.1), "memory": (2.0, 0.3)}  # longest log steps
NUDGE = 0.1  # of a log constant, to find a slope
SMOOTH = 0.02  # errors under this count by their square, and larger ones by their size
EDGE = 0.03  # how sharply a run near capacity turns from fitting to not
FAR = 0.4  # a run this far from capacity, in log terms, says nothing about where the edge lies
MISLABEL = 0.5  # what one wrong fit verdict costs, in units of a family's typical error
SHAPES_OPS = ("tuning.routing_spread", "tuning.router_launches", "tuning.in_flight_sort_share")


class Probe(NamedTuple):
    """The log of each prediction over its measurement, or of peak over capacity, and its slope on each constant."""

    levels: dict[str, float]
    slopes: dict[str, dict[Constant, float]]


def _slope(before: float, after: float) -> float:
    change = after / before - 1
    return change / math.expm1(NUDGE) if change > 0 else change / -math.expm1(-NUDGE)


def _nudged(scenario: Scenario, target: FitTarget) -> dict[Constant, Scenario]:
    free = (constant for constant in register(target) if constant.applies(scenario))
    return {c: with_values(scenario, {c: c.value(scenario) * math.exp(NUDGE)}) for c in free}


def _probe_time(run: MeasuredRun) -> Probe:
    """Slopes come from the slowest stage's steady state, with the same ops priced again."""
    simulation = Simulation(job := legal_job(run.scenario))
    stage = max(range(run.scenario.layout.pp), key=simulation.pipeline.pace_s)

    def pace(other: Simulation) -> float:
        return job.microbatches * other.pipeline.pace_s(stage) + other.costs.step_overhead_s

    slopes, before = {}, pace(simulation)
    for constant, scenario in _nudged(run.scenario, "time").items():
        blocks = None if constant.key in SHAPES_OPS else simulation.blocks
        slopes[constant] = _slope(before, pace(Simulation(replace(job, scenario=scenario), blocks=blocks)))
    return Probe({"time": math.log(step_time_s(simulation) / (run.measured.step_time_s or 1))}, {"time": slopes})


def _probe_memory(run: MeasuredRun) -> Probe:
    simulation, stack = Simulation(legal_job(run.scenario)), run.scenario.stack
    loss = "tuning.fused_loss_bytes" if stack.loss == "fused" else "tuning.full_loss_bytes"
    on_the_ledger = (loss, "tuning.score_bytes") if stack.attention == "unfused" else (loss,)

    def sizes(scenario: Scenario, key: str = "") -> dict[str, float]:
        again = Simulation(legal_job(scenario)) if key in on_the_ledger else simulation.reweighed(scenario)
        memory = peak_memory(again if key else simulation)
        measured = run.measured.memory if "memory" in run.score else {}
        ratios = {key: getattr(memory, key) / value for key, value in measured.items()}
        return ratios | ({"fit": memory.needed_gib / memory.capacity_gib} if "fit" in run.score else {})

    before = {key: ratio for key, ratio in sizes(run.scenario).items() if key != "fit" or abs(math.log(ratio)) < FAR}
    after = {c: sizes(scenario, c.key) for c, scenario in _nudged(run.scenario, "memory").items()} if before else {}
    slopes = {key: {c: _slope(ratio, ratios[key]) for c, ratios in after.items()} for key, ratio in before.items()}
    return Probe({key: math.log(ratio) for key, ratio in before.items()}, slopes)


class Fitter:
    """`noise` is how far a family of runs typically lies from a perfect model. Probes are kept between fits.

    A log constant is known to a quarter of its range, or to `doubt` if that is less.
    """

    def __init__(self, noise: float, progress: Callable[[str], None] = lambda _: None, doubt: float = math.inf) -> None:
        self.noise, self.progress, self.doubt = noise, progress, doubt
        self._first_probes: dict[tuple[FitTarget, str], Probe] = {}

    def fit(self, runs: Sequence[MeasuredRun]) -> dict[Constant, float]:
        """New values for the constants that the runs lean on, starting from those in the runs' own scenarios."""
        timed = [run for run in runs if "time" in run.score]
        sized = [run for run in runs if "memory" in run.score or "fit" in run.score]
        return self._fit(timed, "time") | self._fit(sized, "memory")

    def _probes(self, runs: Sequence[MeasuredRun], target: FitTarget, values: dict[Constant, float]) -> list[Probe]:
        probe = _probe_time if target == "time" else _probe_memory
        if values:
            return list(each(probe, [replace(run, scenario=with_values(run.scenario, values)) for run in runs]))
        new = [run for run in runs if (target, run.id) not in self._first_probes]
        self._first_probes.update(zip(((target, run.id) for run in new), each(probe, new), strict=True))
        return [self._first_probes[target, run.id] for run in runs]

    def _fit(self, runs: Sequence[MeasuredRun], target: FitTarget) -> dict[Constant, float]:
        start = {c: c.value(run.scenario) for run in runs for c in register(target) if c.applies(run.scenario)}
        start = {constant: value for constant, value in start.items() if value > 0}
        values: dict[Constant, float] = {}
        for number, reach in enumerate(ROUNDS[target] if start else (), 1):
            self.progress(f"{target}, round {number} of {len(ROUNDS[target])}")
            probes = self._probes(runs, target, values)
            values = self._round(runs, probes, start, start | values, reach)
            runs = [run for run, probe in zip(runs, probes, strict=True) if probe.levels]
        return {constant: rounded(value) for constant, value in values.items() if rounded(value) != start[constant]}

    def _round(
        self,
        runs: Sequence[MeasuredRun],
        probes: list[Probe],
        start: dict[Constant, float],
        now: dict[Constant, float],
        reach: float,
    ) -> dict[Constant, float]:
        rows = [(run, key, probe) for run, probe in zip(runs, probes, strict=True) for key in probe.levels]
        if not rows:
            return now
        levels = np.array([probe.levels[key] for _, key, probe in rows])
        slopes = np.array([[probe.slopes[key].get(c, 0.0) for c in start] for _, key, probe in rows])
        family_size = Counter(run.family for run, key, _ in rows if key != "fit")
        weights = np.array([0 if key == "fit" else 1 / family_size[run.family] / self.noise for run, key, _ in rows])
        sides = np.array([(1 if run.measured.fits else -1) * (key == "fit") for run, key, _ in rows])
        # Within a family the cluster and the software are the same, so differences between its runs say the most.
        families = np.array([run.family for run, _, _ in rows])
        same = (families[:, None] == families) * (weights > 0)
        contrast = (np.eye(len(rows)) - same / np.maximum(1, same.sum(axis=1))[:, None]) * (weights > 0)[:, None]
        within = weights * np.sqrt(same.sum(axis=1)) / 2
        origin, here = np.log(list(start.values())), np.log([now[c] for c in start])
        low, high = np.log([(c.low, c.high) for c in start]).T
        spread = np.minimum((high - low) / 4, self.doubt)

        def loss(step: Any) -> tuple[float, Any]:
            grown = np.exp(np.sign(slopes) * step)
            scale = np.maximum(1 + (np.abs(slopes) * (grown - 1)).sum(axis=1), 0.05)
            miss = levels + np.log(scale)
            size, wrong, drift = np.hypot(miss, SMOOTH), expit(sides * miss / EDGE), (here + step - origin) / spread
            apart = contrast @ miss
            gap = np.hypot(apart, SMOOTH)
            leaning = (
                contrast.T @ (within * apart / gap)
                + weights * miss / size
                + MISLABEL * sides * wrong * (1 - wrong) / EDGE
            )
            total = within @ gap + weights @ size + MISLABEL * wrong.sum() + drift @ drift / 2
            return float(total), (leaning / scale) @ (slopes * grown) + drift / spread

        limits = [(max(min(a, 0), -reach), min(max(b, 0), reach)) for a, b in zip(low - here, high - here, strict=True)]
        step = minimize(loss, np.zeros(len(start)), jac=True, bounds=limits, method="L-BFGS-B").x
        return dict(zip(start, np.exp(here + step).tolist(), strict=True))
