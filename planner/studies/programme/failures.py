"""Monte Carlo estimates from the failure simulation: the distribution of a run's length, and goodput against size."""

import math
import random
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri  # the standard normal's quantile function

from planner.mesh.shards import ceil_div
from planner.studies.programme.exposure import Exposure
from planner.studies.programme.failure_model import FailureModel, failure_model
from planner.studies.programme.failure_sim import ACCOUNTS, SimulatedRun, simulate_run

FAILURE_BUDGET = 20_000  # the most failures that are simulated for one answer
MIN_RUNS_FOR_QUANTILES = 20  # with fewer, the run's length is taken to be normal
MIN_RUNS_FOR_DEVIATION = 5  # with fewer, its standard deviation comes from windows of one run
WINDOWS = 40
MIN_GOODPUT = 0.001  # below which a job is said never to finish
QUANTILE_LEVELS = (np.arange(1001) + 0.5) / 1001

CURVE_MAX_GPUS = 2**20
CURVE_POINTS = 7
CURVE_MIN_GAP = 0.3  # between the job's own size and another point, as a share of its own


class RunDistribution(NamedTuple):
    """How a job fares over many runs."""

    time_shares: dict[str, float]  # of the mean run, by account
    stops_per_s: float
    quantiles_s: NDArray[np.float64] | None  # the run's length at each of `QUANTILE_LEVELS`; None if it never ends

    @property
    def goodput(self) -> float:
        return self.time_shares["training"]


def run_distribution(model: FailureModel, work_s: float, trials: int, seed: int) -> RunDistribution:
    """Simulate up to `trials` runs of `work_s` seconds of training, as many as the failure budget allows.

    If that is only a few, each has so many failures that its length is close to normal.
    """
    runs = _sample_runs(model, work_s, trials, seed)
    simulated_s = sum(run.seconds for run in runs)
    stops_per_s = sum(run.stops for run in runs) / simulated_s
    simulated_shares = _time_shares([run.spent_s for run in runs], simulated_s)
    never_ends = RunDistribution(simulated_shares, stops_per_s, quantiles_s=None)
    if never_ends.goodput < MIN_GOODPUT:
        return never_ends

    whole_runs = []
    for run in runs:
        spent_s = _extrapolate_to_end(run, work_s)
        if spent_s is None:
            return never_ends
        whole_runs.append(spent_s)

    lengths_s = np.array([sum(spent_s.values()) for spent_s in whole_runs])
    shares = _time_shares(whole_runs, float(lengths_s.sum()))
    if len(runs) >= min(trials, MIN_RUNS_FOR_QUANTILES):
        quantiles_s = np.quantile(lengths_s, QUANTILE_LEVELS)
    else:
        normal_s = _normal_quantiles_s(runs, lengths_s, shares["training"])
        quantiles_s = np.maximum(work_s, normal_s)
    return RunDistribution(shares, stops_per_s, quantiles_s)


def _sample_runs(model: FailureModel, work_s: float, trials: int, seed: int) -> list[SimulatedRun]:
    """At least one run, and then more for as long as another like the last would stay within the budget."""
    rng = random.Random(seed)
    runs = []
    budget_used = 0.0
    while True:
        run = simulate_run(model, work_s, FAILURE_BUDGET, rng)
        runs.append(run)
        budget_used += run.budget_used
        if len(runs) >= trials or budget_used + run.budget_used > FAILURE_BUDGET:
            return runs


def _time_shares(runs_spent_s: list[dict[str, float]], total_s: float) -> dict[str, float]:
    shares = {}
    for account in ACCOUNTS:
        account_s = sum(spent_s[account] for spent_s in runs_spent_s)
        shares[account] = max(0.0, account_s / total_s)
    return shares


def _extrapolate_to_end(run: SimulatedRun, work_s: float) -> dict[str, float] | None:
    """The time by account that the whole run would take, or None if it would never finish.

    A run that the budget cut short goes on as its second half did, by when its pool of spares had settled.
    """
    if run.finished:
        return run.spent_s
    second_half_s = {account: run.spent_s[account] - run.spent_at_half_budget_s[account] for account in ACCOUNTS}
    if second_half_s["training"] < MIN_GOODPUT * sum(second_half_s.values()):
        return None
    work_left_s = work_s - run.spent_s["training"]
    repeats = work_left_s / second_half_s["training"]
    return {account: run.spent_s[account] + repeats * second_half_s[account] for account in ACCOUNTS}


def _normal_quantiles_s(
    runs: list[SimulatedRun], lengths_s: NDArray[np.float64], goodput: float
) -> NDArray[np.float64]:
    """The quantiles of a normal distribution fitted to a few runs, widened because their mean is itself uncertain."""
    mean_s = float(lengths_s.mean())
    if len(runs) >= MIN_RUNS_FOR_DEVIATION:
        deviation_s = float(lengths_s.std(ddof=1))
    else:
        longest = max(runs, key=lambda run: run.stops)
        deviation_s = _work_deviation_s(longest, mean_s) / goodput
    simulated_s = sum(run.seconds for run in runs)
    widening = math.sqrt(1 + mean_s / simulated_s)
    return mean_s + deviation_s * widening * ndtri(QUANTILE_LEVELS)


def _work_deviation_s(run: SimulatedRun, duration_s: float) -> float:
    """The standard deviation of the work done in `duration_s`, by the method of batch means on one run.

    The variance comes from the differences between neighbouring windows, so that a slow drift does not count.
    """
    end = (run.seconds, run.spent_s["training"])
    times_s, done_s = np.array([*run.progress_at_stops, end]).T
    edges_s = np.linspace(0, run.seconds, WINDOWS + 1)
    window_work_s = np.diff(np.interp(edges_s, times_s, done_s))
    window_variance = np.mean(np.diff(window_work_s) ** 2) / 2
    return math.sqrt(window_variance * duration_s * WINDOWS / run.seconds)


def steady_goodput(model: FailureModel, seed: int, failure_budget: int) -> float:
    """The share of wall-clock time that becomes training, in a run without an end."""
    if model.never_fails:
        return model.interval_s / (model.interval_s + model.stall_s)
    run = simulate_run(model, math.inf, failure_budget, random.Random(seed))
    return _time_shares([run.spent_s], run.seconds)["training"]


def goodput_by_size(exposure: Exposure) -> dict[str, dict[int, float]]:
    """Goodput by way of recovery and by GPUs, for the job with fewer or more replicas at the same step time."""
    seed = exposure.scenario.failures.seed
    curves: dict[str, dict[int, float]] = {"restart": {}, "replica": {}}
    for recovery, curve in curves.items():
        for gpus in _curve_gpus(exposure):
            model = failure_model(_resized(exposure, gpus, recovery))
            curve[gpus] = steady_goodput(model, seed, FAILURE_BUDGET // 10)
    return curves


def _curve_gpus(exposure: Exposure) -> list[int]:
    """The job's own size, and sizes in whole replicas on a log scale from one node up."""
    replica_gpus = exposure.replica_gpus
    own = exposure.gpus // replica_gpus
    fewest = ceil_div(exposure.scenario.system.node_gpus, replica_gpus)
    most = max(CURVE_MAX_GPUS / replica_gpus, own)
    replica_counts = {own}
    for point in np.geomspace(fewest, most, CURVE_POINTS):
        replicas = round(point)
        if abs(replicas / own - 1) > CURVE_MIN_GAP:
            replica_counts.add(replicas)
    return [replicas * replica_gpus for replicas in sorted(replica_counts)]


def _resized(exposure: Exposure, gpus: int, recovery: str) -> Exposure:
    """The same job on `gpus`, without an end. Spares that the scenario gives are scaled with it."""
    failures = exposure.scenario.failures
    spare_nodes = failures.spare_nodes
    if spare_nodes:
        spare_nodes = round(spare_nodes * gpus / exposure.gpus)
    failures = failures.model_copy(update={"recovery": recovery, "spare_nodes": spare_nodes})
    scenario = replace(exposure.scenario, failures=failures)
    return replace(exposure, scenario=scenario, gpus=gpus, work_s=math.inf)
