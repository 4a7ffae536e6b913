"""Fitting the RL constants: those of the weight sync to measured syncs, and then the slowdown to whole steps.

Each fit minimises the absolute errors in log, and every publisher has the same weight.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from planner.files.tree import Tree
from planner.studies.accuracy.data.rl_runs import RlRun, read_rl_runs
from planner.studies.accuracy.rl_prediction import predict_rl, rl_of, served_weight_bytes
from planner.studies.accuracy.rl_scoring import rl_errors
from planner.studies.accuracy.scoring import percentile_80
from planner.studies.common.workers import parallel_map
from planner.studies.programme.rl.constants import RlConstants
from planner.studies.programme.rl.weight_sync import sends_whole_weights

START = RlConstants(sync_exponent=1.0, tuned_sync_s=5.0, stock_sync_s=5.0, stock_slowdown=1.0)
SLOWDOWNS = (1.0, 2.0)  # at which each step is simulated. It is nearly linear in the slowdown
SMOOTH_BELOW = 0.1  # errors in log that are smaller than this count as their squares


def fitted_rl_tree() -> Tree:
    """The contents of the fitted file: the constants, the same without each publisher, and the errors of those."""
    runs = read_rl_runs()
    syncs = [run for run in runs if "weight_sync_s" in run.measured and sends_whole_weights(rl_of(run))]
    steps = [run for run in runs if "step_s" in run.measured]
    gb = {run.id: served_weight_bytes(run) / 1e9 for run in syncs}

    publishers = [None, *dict.fromkeys(run.publisher for run in runs)]
    folds = {left_out: _fit_sync([run for run in syncs if run.publisher != left_out], gb) for left_out in publishers}
    # Leaving out a publisher that has no steps changes only the sync: its fold's slowdown predicts nothing.
    refitted = [None, *dict.fromkeys(run.publisher for run in steps)]
    trials = [folds[left_out]._replace(stock_slowdown=each) for left_out in refitted for each in SLOWDOWNS]
    steps_s = dict(zip((run.id for run in steps), parallel_map(partial(_steps_s, trials), steps), strict=True))
    for index, left_out in enumerate(refitted):
        ends_s = {name: seconds[2 * index : 2 * index + 2] for name, seconds in steps_s.items()}
        slowdown = _fit_slowdown([run for run in steps if run.publisher != left_out], ends_s)
        folds[left_out] = folds[left_out]._replace(stock_slowdown=slowdown)
    for left_out in set(publishers) - set(refitted):
        folds[left_out] = folds[left_out]._replace(stock_slowdown=folds[None].stock_slowdown)

    held_out = [predict_rl(run, [(rl_of(run), folds[run.publisher])])[0] for run in steps]
    errors = rl_errors(held_out, "step_s")
    ratio_p80 = math.exp(percentile_80([abs(math.log1p(each.error("step_s"))) for each in held_out]))
    return {
        "constants": folds[None]._asdict(),
        "error": {"runs": errors.runs, "median": _rounded(errors.median), "ratio_p80": _rounded(ratio_p80)},
        "without": {publisher: constants._asdict() for publisher, constants in folds.items() if publisher},
    }


def _steps_s(trials: Sequence[RlConstants], run: RlRun) -> list[float]:
    return [each.seconds["step_s"] for each in predict_rl(run, [(rl_of(run), trial) for trial in trials])]


def _fit_sync(runs: Sequence[RlRun], gb: dict[str, float]) -> RlConstants:
    def predicted_s(run: RlRun, values: Sequence[float]) -> float:
        return RlConstants(values[0], values[1], values[2], 1.0).whole_sync_s(rl_of(run), gb[run.id])

    exponent, tuned_s, stock_s = _fit(runs, "weight_sync_s", predicted_s, START[:3])
    return RlConstants(exponent, tuned_s, stock_s, START.stock_slowdown)


def _fit_slowdown(runs: Sequence[RlRun], ends_s: dict[str, list[float]]) -> float:
    def predicted_s(run: RlRun, values: Sequence[float]) -> float:
        (low, high), (low_s, high_s) = SLOWDOWNS, ends_s[run.id]
        return low_s + (high_s - low_s) * (values[0] - low) / (high - low)

    return _fit(runs, "step_s", predicted_s, [START.stock_slowdown])[0]


def _fit(
    runs: Sequence[RlRun], stage: str, predicted_s: Callable[[RlRun, Sequence[float]], float], start: Sequence[float]
) -> list[float]:
    """The positive values with which `predicted_s` best matches this stage of the runs."""
    rows_of = Counter(run.publisher for run in runs)

    def loss(logs: NDArray[np.float64]) -> float:
        values = [math.exp(each) for each in logs]
        errors = (math.log(max(predicted_s(run, values), 1e-9) / run.measured[stage]) for run in runs)
        return sum(math.hypot(e, SMOOTH_BELOW) / rows_of[run.publisher] for run, e in zip(runs, errors, strict=True))

    return [_rounded(math.exp(each)) for each in minimize(loss, np.log(start), method="Powell").x]


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
