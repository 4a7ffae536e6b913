"""Predictions against measured runs: with the shipped constants, and with those fitted without each run's family."""

from collections.abc import Sequence
from dataclasses import replace
from math import exp
from pathlib import Path

from planner.spec.loading.profiles import shipped_table
from planner.studies.accuracy.data.training_runs import FOLDS, MeasuredRun, fold_of, read_runs
from planner.studies.accuracy.fit.parameters import Values, from_tree, register, with_values
from planner.studies.accuracy.prediction import predict_training, validate_serving
from planner.studies.accuracy.result import Validation
from planner.studies.accuracy.scoring import Prediction, half_widths, score
from planner.studies.common.progress import StatusCallback
from planner.studies.common.workers import each

FOLDS_FILE = "scenarios/fitted/folds.toml"


def predictions(runs: Sequence[MeasuredRun], progress: StatusCallback, label: str) -> list[Prediction]:
    done = []
    for prediction in each(predict_training, runs):
        done.append(prediction)
        progress(f"{label}: run {len(done)} of {len(runs)}")
    return done


def held_out(runs: Sequence[MeasuredRun], folds: Sequence[Values], progress: StatusCallback) -> list[Prediction]:
    """Each run under its fold's constants, with the interval that the other folds' errors give."""
    unseen = [replace(run, scenario=with_values(run.scenario, folds[fold_of(run.family)])) for run in runs]
    made = predictions(unseen, progress, "cross-validated")
    widths = [half_widths(p for p in made if fold_of(p.run.family) != fold) for fold in range(FOLDS)]
    factors = [exp(widths[fold_of(p.run.family)][p.run.kind]) for p in made]
    return [p._replace(time_low_s=p.time_s / f, time_high_s=p.time_s * f) for p, f in zip(made, factors, strict=True)]


def shipped_folds() -> list[Values]:
    return [from_tree(fold) for fold in shipped_table(FOLDS_FILE)["fold"]]


def validate(
    path: Path | None = None, profile: Path | None = None, progress: StatusCallback = lambda _: None
) -> Validation:
    """The shipped runs, or those in the file at `path`, under a calibrated `profile` if one is given."""
    runs = read_runs(path, profile=profile)
    fitted = predictions(runs, progress, "fitted")
    constants = len(register("time")) + len(register("memory"))
    if path or profile:
        return Validation(score(fitted), None, constants, fitted)
    unseen = held_out(runs, shipped_folds(), progress)
    return Validation(score(fitted), score(unseen), constants, unseen, validate_serving())
