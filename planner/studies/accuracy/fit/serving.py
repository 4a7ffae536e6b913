"""Fitting the serving constants to published serving runs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from planner.files.tree import Tree
from planner.spec.loading.profiles import shipped_table
from planner.studies.accuracy.data.serving_runs import ServingRun, read_serving_runs
from planner.studies.accuracy.fit.curves import FloatArray, rounded
from planner.studies.accuracy.prediction import held_out_serving
from planner.studies.accuracy.serving_prediction import predict_serving
from planner.studies.accuracy.serving_scoring import serving_errors
from planner.studies.common.workers import parallel_map
from planner.studies.serving.pricing import ServingConstants

SERVING_CONSTANTS_FILE = "scenarios/measured/serving-constants.toml"
NOISE = 0.15  # assumed: the typical log error of a run under a perfect model
# The finite-difference step, in the log of a constant. It is wide, to span the jumps that whole tiles and experts make.
LOG_STEP = 0.15
OUTLIER = 0.1  # assumed: the log error beyond which a run counts by its size, and not by its square
ROUNDS = 2  # the errors are so nearly linear in the logs that a third moves them little


def constants_column(column: str) -> ServingConstants:
    """One column of serving-constants.toml: `assumed`, `low` or `high`."""
    rows = shipped_table(SERVING_CONSTANTS_FILE)
    return ServingConstants(**{name: row[column] for name, row in rows.items()})


class Response(NamedTuple):
    """A run's log error at some constants, and its slope in the log of each."""

    run: ServingRun
    log_error: float
    slopes: FloatArray


def response(run: ServingRun, log_values: FloatArray) -> Response:
    def log_error(logs: FloatArray) -> float:
        return math.log1p(predict_serving(run, ServingConstants(*np.exp(logs).tolist())).error)

    here = log_error(log_values)
    below = np.array([log_error(log_values - step) for step in LOG_STEP * np.eye(len(log_values))])
    return Response(run, here, (here - below) / LOG_STEP)


def first_response(run: ServingRun) -> Response:
    """At the assumed values, where every fold starts."""
    return response(run, np.log(constants_column("assumed")))


def fit(responses: Sequence[Response]) -> ServingConstants:
    """The maximum a posteriori constants for some runs, by Gauss-Newton from their `first_response`."""
    log_values = _best_if_linear(responses, np.log(constants_column("assumed")))
    for _ in range(ROUNDS - 1):
        log_values = _best_if_linear([response(one.run, log_values) for one in responses], log_values)
    return ServingConstants(*map(rounded, np.exp(log_values).tolist()))


def _best_if_linear(responses: Sequence[Response], log_start: FloatArray) -> FloatArray:
    """The logs of the best constants, if the errors go on changing as they do at `log_start`.

    The prior on a constant's log is a Gaussian about its assumed value, with a standard deviation of a quarter of the
    range between its bounds. The loss on a run is pseudo-Huber, so that an engine in bad shape does not drag the rest.
    """
    log_assumed, log_low, log_high = (np.log(constants_column(column)) for column in ("assumed", "low", "high"))
    prior_std = (log_high - log_low) / 4
    weights = _residual_weights([one.run for one in responses])
    start_errors = np.array([one.log_error for one in responses])
    slopes = np.array([one.slopes for one in responses])

    def residuals(log_values: FloatArray) -> FloatArray:
        errors = start_errors + slopes @ (log_values - log_start)
        softened = errors * np.sqrt(2 / (1 + np.hypot(1, errors / OUTLIER)))
        return np.concatenate([weights * softened, (log_values - log_assumed) / prior_std])

    best: FloatArray = least_squares(residuals, log_start, bounds=(log_low, log_high)).x
    return best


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
    responses = list(parallel_map(first_response, runs))
    training_sets = [responses]
    for publisher in publishers:
        training_sets.append([one for one in responses if one.run.publisher != publisher])
    constants, *fold_constants = parallel_map(fit, training_sets, heavy=True)
    folds = dict(zip(publishers, fold_constants, strict=True))

    held_out_errors = serving_errors(held_out_serving(runs, folds))
    decoded = [run.scenario.inference for run in runs if run.includes_decode]
    return {
        "constants": constants._asdict(),
        "error": {name: round(value, 4) for name, value in asdict(held_out_errors).items()},
        "seen": {
            "systems": sorted({run.scenario.system.like for run in runs}),
            "layers": sorted({name for run in runs for name in run.scenario.model.layer_kinds}),
            "longest_decoded": max(inference.input_len + inference.output_len for inference in decoded),
        },
        "without": {publisher: values._asdict() for publisher, values in folds.items()},
    }
