"""The phrases about one result that screens, pages and exports share."""

from planner.sim.result import Result, Step
from planner.spec.scenario import Scenario
from planner.views.format.text import count, figure


def gpus_and_system(scenario: Scenario) -> str:
    return f"{scenario.cluster.gpus:,} × {scenario.cluster.system_name}"


def model_size(result: Result) -> str:
    model = result.model
    active = f", {count(model.active_params)} active" if model.routed_expert_params else ""
    return f"{count(model.total_params)} parameters{active}"


def interval(step: Step) -> str:
    return f"{figure(step.time_low_s)} to {figure(step.time_high_s)} s"


def price(scenario: Scenario) -> str:
    return f"${scenario.system.usd_per_gpu_hour:.2f} a GPU-hour" + " (assumed)" * scenario.price_is_assumed
