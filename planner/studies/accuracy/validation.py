"""`planner validate`: predictions against measured runs, with the shipped constants and cross-validated.

Runs are held out in three ways. By family is the least that is fair, since the runs of a family are near copies. By
source is a new user's position, and by model is that of a new model.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from planner.studies.accuracy.data.training_runs import MeasuredRun, read_runs
from planner.studies.accuracy.fit.interval import IntervalFit
from planner.studies.accuracy.fit.leads import LeadFit
from planner.studies.accuracy.fit.parameters import all_free_constants, run_with_values
from planner.studies.accuracy.folds import FOLD_OF, HoldOut, shipped_folds
from planner.studies.accuracy.prediction import predict_training_runs, validate_serving
from planner.studies.accuracy.result import Validation
from planner.studies.accuracy.rl_prediction import validate_rl
from planner.studies.accuracy.scoring import Prediction, score, timed_steps
from planner.studies.accuracy.site.trials import validate_anchoring
from planner.studies.accuracy.workloads import score_workloads, without_workloads
from planner.studies.common.progress import StatusCallback


class CrossValidation(NamedTuple):
    """Every run's prediction under each split, and the intervals that the errors by source give."""

    predictions: dict[HoldOut, list[Prediction]]
    interval: IntervalFit
    leads: LeadFit


def validate(
    path: Path | None = None, profile: Path | None = None, progress: StatusCallback = lambda _: None
) -> Validation:
    """Score the shipped runs, or those in the file at `path`, under a calibrated `profile` if one is given."""
    runs = read_runs(path, profile=profile)
    fitted = predict_training_runs(runs, progress, "fitted")
    constants = len(all_free_constants())
    if path or profile:
        return Validation(fitted=score(fitted), cross_validated=None, constants=constants, predictions=fitted)

    held_out = cross_validate(runs, progress).predictions
    main = {split: without_workloads(predictions) for split, predictions in held_out.items()}
    return Validation(
        fitted=score(without_workloads(fitted)),
        cross_validated=score(main["family"]),
        constants=constants,
        predictions=held_out["family"],
        serving=validate_serving(),
        by_source=score(main["source"]),
        by_model=score(main["model"]),
        anchored=validate_anchoring(main["source"], main["family"]),
        workloads=score_workloads(held_out["family"]),
        workloads_by_source=score_workloads(held_out["source"]),
        rl=validate_rl(),
    )


def cross_validate(
    runs: Sequence[MeasuredRun], progress: StatusCallback, splits: Iterable[HoldOut] = tuple(FOLD_OF)
) -> CrossValidation:
    """Under every split, the intervals of a run and of its leads are fitted without its source.

    So their coverage is cross-validated too. `splits` has to include "source".
    """
    predictions = {split: _predict_held_out(runs, split, progress) for split in splits}
    interval = IntervalFit(predictions["source"])
    leads = LeadFit(timed_steps(map(interval.held_out, predictions["source"])))

    def held_out(prediction: Prediction) -> Prediction:
        return interval.held_out(prediction)._replace(error_model=leads.without(prediction.run.publisher))

    return CrossValidation({split: list(map(held_out, each)) for split, each in predictions.items()}, interval, leads)


def _predict_held_out(runs: Sequence[MeasuredRun], split: HoldOut, progress: StatusCallback) -> list[Prediction]:
    """A source or a model that was added since the last refit has no fold: the shipped constants have not seen it."""
    folds = shipped_folds(split)
    held_out_runs = [run_with_values(run, folds.get(FOLD_OF[split](run), {})) for run in runs]
    return predict_training_runs(held_out_runs, progress, f"without each {split}")
