"""Simulating a published serving run, and counting the tokens that its source counted."""

from planner.studies.accuracy.data.serving_runs import Fleet, ServingRun
from planner.studies.accuracy.serving_scoring import ServingPrediction
from planner.studies.serving.deployment import Deployment
from planner.studies.serving.operating_point import OperatingPoint, most_sequences_per_group, operating_point
from planner.studies.serving.pricing import ServingConstants


def predict_serving(run: ServingRun, constants: ServingConstants) -> ServingPrediction:
    """Predict tokens per second per GPU, counting the tokens that the run's `basis` counts."""
    deployment = Deployment(run.scenario, constants)
    settings = deployment.settings
    if run.fleet:
        rate = _fleet_rate(deployment, run.fleet)
    elif run.basis == "input":
        rate = deployment.prefill_rate() * settings.input_len / settings.computed_len
    elif run.basis == "output":
        rate = deployment.decode_rate(settings.batch or deployment.decode.largest_batch)
    else:
        rate = operating_point(deployment).total_tokens_per_s_per_gpu
    return ServingPrediction(run, rate)


def _fleet_rate(deployment: Deployment, fleet: Fleet) -> float:
    """Input and output tokens a second for each GPU of both pools. The slower pool sets the pace."""
    settings, instance = deployment.settings, deployment.decode.instance
    offered = fleet.requests * instance.gpus // fleet.decode_gpus
    point = OperatingPoint(deployment, min(offered, most_sequences_per_group(deployment) * instance.dp))
    requests_per_s = min(fleet.prefill_gpus / point.prefill_gpu_s, fleet.decode_gpus / point.decode_gpu_s)
    return requests_per_s * (settings.input_len + settings.output_len) / (fleet.prefill_gpus + fleet.decode_gpus)
