"""Fitting the serving constants to published serving runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
from scipy.optimize import least_squares

from planner.files.tree import Tree
from planner.spec.loading.profiles import shipped_table
from planner.studies.accuracy.data.serving_runs import ServingRun, read_serving_runs
from planner.studies.accuracy.fit.curves import FloatArray, rounded
from planner.studies.accuracy.prediction import held_out_serving, predict_serving
from planner.studies.accuracy.serving_scoring import serving_errors
from planner.studies.common.workers import parallel_map
from planner.studies.serving.pricing import ServingConstants

SERVING_CONSTANTS_FILE = "scenarios/measured/serving-constants.toml"
NOISE = 0.15  # assumed: the typical log error of a run under a perfect model
# The finite-difference step, in the log of a constant. It is wide, to span the jumps that whole tiles and experts make.
LOG_STEP = 0.05


def constants_column(column: str) -> ServingConstants:
    """One column of serving-constants.toml: `assumed`, `low` or `high`."""
    rows = shipped_table(SERVING_CONSTANTS_FILE)
    return ServingConstants(**{name: row[column] for name, row in rows.items()})


def fit(runs: Sequence[ServingRun]) -> ServingConstants:
    """The maximum a posteriori constants, by trust-region Gauss-Newton on the log errors of throughput.

    The prior on a constant's log is a Gaussian about its assumed value, with a standard deviation of a quarter of the
    range between its bounds.
    """
    log_assumed = np.log(constants_column("assumed"))
    log_low = np.log(constants_column("low"))
    log_high = np.log(constants_column("high"))
    prior_std = (log_high - log_low) / 4
    weights = _residual_weights(runs)

    def residuals(log_values: FloatArray) -> FloatArray:
        constants = ServingConstants(*np.exp(log_values).tolist())
        ratios = np.array([1 + predict_serving(run, constants).error for run in runs])
        prior = (log_values - log_assumed) / prior_std
        return np.concatenate([weights * np.log(ratios), prior])

    def jacobian(log_values: FloatArray) -> FloatArray:
        baseline = residuals(log_values)
        steps = LOG_STEP * np.eye(len(log_values))
        columns = [(residuals(log_values + step) - baseline) / LOG_STEP for step in steps]
        return np.transpose(columns)

    log_best = least_squares(
        residuals,
        log_assumed,
        jac=jacobian,
        bounds=(log_low, log_high),
        ftol=1e-3,
        max_nfev=12,
    ).x
    return ServingConstants(*map(rounded, np.exp(log_best).tolist()))


def _residual_weights(runs: Sequence[ServingRun]) -> FloatArray:
    """The runs of one source on one system are near copies, so n of them count as √n in the sum of squares."""
    families = [(run.source, run.scenario.system.like) for run in runs]
    family_sizes = Counter(families)
    return np.array([family_sizes[family] ** -0.25 / NOISE for family in families])


def fitted_tree() -> Tree:
    """The contents of scenarios/fitted/serving.toml.

    `constants` are fitted to every run. `without` has the cross-validation folds, each of which leaves one publisher
    out, and `error` has their error. `seen` says what the runs cover, so that an answer beyond them can warn.
    """
    runs = read_serving_runs()
    publishers = list(dict.fromkeys(run.publisher for run in runs))
    training_sets = [runs]
    for publisher in publishers:
        training_sets.append([run for run in runs if run.publisher != publisher])
    constants, *fold_constants = parallel_map(fit, training_sets, heavy=True)
    folds = dict(zip(publishers, fold_constants, strict=True))

    held_out_errors = serving_errors(held_out_serving(runs, folds))
    decoded = [run.scenario.inference for run in runs if run.includes_decode]
    return {
        "constants": constants._asdict(),
        "error": {name: round(value, 4) for name, value in asdict(held_out_errors).items()},
        "seen": {
            "systems": sorted({run.scenario.system.like for run in runs}),
            "longest_decoded": max(inference.input_len + inference.output_len for inference in decoded),
        },
        "without": {publisher: values._asdict() for publisher, values in folds.items()},
    }
