"""The phrases about one result that screens, pages and exports share."""

from planner.sim.result import Memory, Result, Step
from planner.spec.scenario import Scenario
from planner.views.format.text import count, figure


def gpus_and_system(scenario: Scenario) -> str:
    return f"{scenario.cluster.gpus:,} × {scenario.cluster.system_name}"


def model_size(result: Result) -> str:
    """The parameter count and, for a mixture of experts, how many are active for a token."""
    model = result.model
    text = f"{count(model.total_params)} parameters"
    if model.routed_expert_params:
        text += f", {count(model.active_params)} active"
    return text


def interval(step: Step) -> str:
    """The 80% interval of the step time."""
    return f"{figure(step.time_low_s)} to {figure(step.time_high_s)} s"


def only_host_is_full(memory: Memory) -> bool:
    return memory.fits_gpu and not memory.fits_host


def needed_memory(memory: Memory) -> str:
    """On a GPU and, if it offloads, in the host."""
    text = f"{memory.needed_gib:,.1f} GiB"
    if memory.host_gib:
        text += f" and {memory.host_gib:,.1f} in the host"
    return text


def price(scenario: Scenario) -> str:
    text = f"${scenario.system.usd_per_gpu_hour:.2f} a GPU-hour"
    if scenario.price_is_assumed:
        text += " (assumed)"
    return text
