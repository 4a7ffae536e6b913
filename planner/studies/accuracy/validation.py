"""`planner validate`: predictions against measured runs, with the shipped constants and cross-validated.

A cross-validation fold holds out whole families, since the runs of a family are near copies of each other.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from planner.studies.accuracy.data.training_runs import FOLDS, MeasuredRun, read_runs
from planner.studies.accuracy.fit.parameters import Values, all_free_constants, run_with_values
from planner.studies.accuracy.folds import shipped_folds
from planner.studies.accuracy.prediction import predict_training_runs, validate_serving
from planner.studies.accuracy.result import Validation
from planner.studies.accuracy.scoring import Prediction, half_widths, score
from planner.studies.common.progress import StatusCallback


def validate(
    path: Path | None = None, profile: Path | None = None, progress: StatusCallback = lambda _: None
) -> Validation:
    """Score the shipped runs, or those in the file at `path`, under a calibrated `profile` if one is given."""
    runs = read_runs(path, profile=profile)
    fitted = predict_training_runs(runs, progress, "fitted")
    constants = len(all_free_constants())
    if path or profile:
        return Validation(fitted=score(fitted), cross_validated=None, constants=constants, predictions=fitted)

    held_out = cross_validate(runs, list(shipped_folds("family").values()), progress)
    return Validation(
        fitted=score(fitted),
        cross_validated=score(held_out),
        constants=constants,
        predictions=held_out,
        serving=validate_serving(),
    )


def cross_validate(runs: Sequence[MeasuredRun], folds: Sequence[Values], progress: StatusCallback) -> list[Prediction]:
    """Predict each run with the constants that were fitted without its fold.

    Its interval comes from the errors of the other folds, so the interval's coverage is cross-validated too.
    """
    held_out_runs = [run_with_values(run, folds[run.fold]) for run in runs]
    predictions = predict_training_runs(held_out_runs, progress, "cross-validated")

    fold_widths = []
    for fold in range(FOLDS):
        other_folds = [prediction for prediction in predictions if prediction.run.fold != fold]
        fold_widths.append(half_widths(other_folds))
    return [_with_interval(prediction, fold_widths[prediction.run.fold]) for prediction in predictions]


def _with_interval(prediction: Prediction, half_width_by_kind: dict[str, float]) -> Prediction:
    factor = math.exp(half_width_by_kind[prediction.run.kind])
    return prediction._replace(
        time_low_s=prediction.time_s / factor,
        time_high_s=prediction.time_s * factor,
    )
