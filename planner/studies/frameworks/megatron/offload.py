"""What Megatron-Core 0.21.0 can offload. In each reason, "it" is Megatron."""

import math

from planner.mesh.job import Job
from planner.spec.scenario import Scenario
from planner.studies.frameworks.megatron.layers import is_hybrid
from planner.studies.frameworks.unsupported import UnsupportedParts, require, unsupported
from planner.studies.frameworks.ways_out import ZERO1, with_degrees, without_offload


def offloaded_layers(scenario: Scenario) -> int:
    """The count for `--cpu-offloading-num-layers` that is nearest to the plan's share. One layer has to stay."""
    layers = scenario.model.layers
    return min(layers - 1, max(1, round(scenario.training.offload_fraction * layers)))


def setting_limits(scenario: Scenario) -> UnsupportedParts:
    offload = scenario.training.offload
    if "weights" in offload:
        yield unsupported(scenario, "training.offload", "it offloads no weights", without_offload(scenario, "weights"))
    if "optimizer" in offload:
        yield from require(scenario, "optimizer.state_dtype", "fp32", reason="its Adam on the CPU has FP32 moments")
    if "activations" in offload:
        yield from _activations(scenario)


def _activations(scenario: Scenario) -> UnsupportedParts:
    model, layers = scenario.model, offloaded_layers(scenario)
    without = without_offload(scenario, "activations")
    if is_hybrid(model) or not layers:
        yield unsupported(scenario, "training.offload", "it cannot offload this model's layers whole", without)
        return
    if not math.isclose(layers / model.layers, scenario.training.offload_fraction):
        reason = "it offloads the activations of whole layers, and never of all"
        yield unsupported(scenario, "training.offload_fraction", reason, layers / model.layers)
    graphs = scenario.stack.cuda_graphs
    if graphs == "partial" or (graphs == "full" and model.residual_streams > 1):
        yield unsupported(scenario, "stack.cuda_graphs", "it cannot capture offloaded layers", "none")
    yield from require(scenario, "stack.paged_stash", False, reason="it cannot offload layers beside a paged stash")


def layout_limits(job: Job) -> UnsupportedParts:
    """Its offload of single modules has fewer limits, but is not what the estimate counts."""
    training, layout = job.scenario.training, job.scenario.layout
    if "optimizer" in training.offload and layout.sharding != "zero1":
        ways = [ZERO1, without_offload(job.scenario, "optimizer", "weights")]
        yield unsupported(job, "layout.sharding", "only its distributed optimizer runs on the CPU", *ways)
    if "activations" not in training.offload:
        return
    without = without_offload(job.scenario, "activations")
    if layout.pp > 1:
        reason = "it offloads whole layers only without PP"
        yield unsupported(job, "layout.pp", reason, without, with_degrees(job, pp=1))
    if training.recompute != "none":
        none = {"training.recompute": "none", "training.recompute_layers": "auto"}
        yield unsupported(job, "training.recompute", "it offloads whole layers only without it", without, none)
