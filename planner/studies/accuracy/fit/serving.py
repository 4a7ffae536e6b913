"""Fitting the serving constants to published runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from planner.files.tree import Tree
from planner.spec.loading.profiles import shipped_table
from planner.studies.accuracy.data.serving_runs import ServingRun, errors, read_serving_runs
from planner.studies.accuracy.fit.curves import rounded
from planner.studies.accuracy.prediction import held_out_serving, predict_serving
from planner.studies.common.workers import each
from planner.studies.serving.step import Constants

REGISTER = "scenarios/measured/serving-constants.toml"
NOISE = 0.15  # assumed: how far a run typically lies from a perfect model, in log terms
NUDGE = 0.05  # of a log constant, to find a slope across the steps that whole tiles and whole experts make


def registered(column: str) -> Constants:
    return Constants(**{name: row[column] for name, row in shipped_table(REGISTER).items()})


def fit(runs: Sequence[ServingRun]) -> Constants:
    """The least log error, with each log constant known to a quarter of its range.

    The runs of one source on one system are near copies, so n of them count as the square root of n.
    """
    start, low, high = (np.log(registered(column)) for column in ("assumed", "low", "high"))
    families = [(run.source, run.scenario.system.like) for run in runs]
    weights = np.array([Counter(families)[family] ** -0.25 for family in families]) / NOISE

    def misses(logs: Any) -> Any:
        constants = Constants(*np.exp(logs).tolist())
        ratios = np.array([1 + predict_serving(run, constants).error for run in runs])
        return np.concatenate([weights * np.log(ratios), (logs - start) / ((high - low) / 4)])

    def slopes(logs: Any) -> Any:
        here = misses(logs)
        return np.transpose([(misses(logs + step) - here) / NUDGE for step in NUDGE * np.eye(len(logs))])

    best = least_squares(misses, start, slopes, (low, high), ftol=1e-3, max_nfev=12)
    return Constants(*map(rounded, np.exp(best.x).tolist()))


def fitted_tree() -> Tree:
    """All of the file of fitted constants: those that ship, those without each publisher, and the error."""
    runs = read_serving_runs()
    publishers = list(dict.fromkeys(run.publisher for run in runs))
    subsets = [[run for run in runs if run.publisher != left_out] for left_out in (None, *publishers)]
    constants, *folds = each(fit, subsets, heavy=True)
    without = dict(zip(publishers, folds, strict=True))
    decoded = [run.scenario.inference for run in runs if run.basis != "input"]
    return {
        "constants": constants._asdict(),
        "error": {key: round(value, 4) for key, value in asdict(errors(held_out_serving(runs, without))).items()},
        "seen": {
            "systems": sorted({run.scenario.system.like for run in runs}),
            "longest_decoded": max(asked.input_len + asked.output_len for asked in decoded),
        },
        "without": {publisher: values._asdict() for publisher, values in without.items()},
    }
