"""Simulating measured training and serving runs, to compare with what was measured."""

from collections.abc import Mapping, Sequence

from planner.sim.diagnostics.interval import reliance
from planner.sim.simulate import simulate
from planner.spec.loading.profiles import shipped_table
from planner.studies.accuracy.data import serving_runs
from planner.studies.accuracy.data.serving_runs import ServingRun
from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.accuracy.scoring import Prediction
from planner.studies.accuracy.serving_prediction import predict_serving
from planner.studies.accuracy.serving_scoring import ServingPrediction, ServingValidation
from planner.studies.common.progress import StatusCallback
from planner.studies.common.workers import parallel_map
from planner.studies.serving.pricing import FITTED_FILE, ServingConstants, shipped_constants
from planner.studies.step.leaning import leaning


def predict_training(run: MeasuredRun) -> Prediction:
    result = simulate(run.scenario)
    return Prediction(
        run=run,
        time_s=result.step.time_s,
        time_low_s=result.step.time_low_s,
        time_high_s=result.step.time_high_s,
        memory_gib={
            "allocated_gib": result.memory.allocated_gib,
            "reserved_gib": result.memory.reserved_gib,
        },
        fits=result.fits,
        reliance=reliance(result.step.time_s, result.step.breakdown_s, result.step.link_busy_s),
        leaning=leaning(result),
    )


def predict_training_runs(runs: Sequence[MeasuredRun], progress: StatusCallback, label: str) -> list[Prediction]:
    """Predict the runs on every core, in order. `label` starts each progress message."""
    predictions = []
    for prediction in parallel_map(predict_training, runs):
        predictions.append(prediction)
        progress(f"{label}: run {len(predictions)} of {len(runs)}")
    return predictions


def held_out_serving(runs: Sequence[ServingRun], folds: Mapping[str, ServingConstants]) -> list[ServingPrediction]:
    """Predict each run with the constants that were fitted without its publisher."""
    return [predict_serving(run, folds[run.publisher]) for run in runs]


def shipped_serving_folds() -> dict[str, ServingConstants]:
    """The cross-validation folds: for each publisher, the constants that were fitted without its runs."""
    folds = shipped_table(FITTED_FILE)["without"]
    return {publisher: ServingConstants(**values) for publisher, values in folds.items()}


def validate_serving() -> ServingValidation:
    """Predict the published serving runs, cross-validated and with the shipped constants."""
    runs = serving_runs.read_serving_runs()
    return ServingValidation(
        cross_validated=held_out_serving(runs, shipped_serving_folds()),
        fitted=[predict_serving(run, shipped_constants()) for run in runs],
        constants=len(ServingConstants._fields),
    )
