"""Simulating measured runs."""

from collections.abc import Mapping, Sequence

from planner.sim.simulate import simulate
from planner.spec.loading.profiles import shipped_table
from planner.studies.accuracy.data.serving_runs import Predicted, ServingRun, ServingValidation, read_serving_runs
from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.accuracy.scoring import Prediction
from planner.studies.serving.deployment import Deployment
from planner.studies.serving.step import FITTED_FILE, Constants, shipped_constants


def predict_training(run: MeasuredRun) -> Prediction:
    result = simulate(run.scenario)
    step, memory = (
        result.step,
        {"allocated_gib": result.memory.allocated_gib, "reserved_gib": result.memory.reserved_gib},
    )
    return Prediction(run, step.time_s, step.time_low_s, step.time_high_s, memory, result.fits)


def predict_serving(run: ServingRun, constants: Constants) -> Predicted:
    """The rate as the source counts it."""
    deployment, asked = Deployment(run.scenario, constants), run.scenario.inference
    tokens = gpu_s = 0.0
    if run.basis != "output":
        tokens, gpu_s = asked.input_len, asked.computed_len / deployment.prefill_rate()
    if run.basis != "input":
        tokens += asked.output_len
        gpu_s += asked.output_len / deployment.decode_rate(asked.batch or deployment.decode.largest_batch)
    return Predicted(run, tokens / gpu_s)


def held_out_serving(runs: Sequence[ServingRun], without: Mapping[str, Constants]) -> list[Predicted]:
    return [predict_serving(run, without[run.publisher]) for run in runs]


def shipped_serving_folds() -> dict[str, Constants]:
    return {publisher: Constants(**values) for publisher, values in shipped_table(FITTED_FILE)["without"].items()}


def validate_serving() -> ServingValidation:
    runs = read_serving_runs()
    return ServingValidation(
        held_out_serving(runs, shipped_serving_folds()), [predict_serving(run, shipped_constants()) for run in runs]
    )
