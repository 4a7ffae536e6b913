"""A measured run's residuals, and their sensitivity to each free constant, by finite differences."""

import math
from dataclasses import replace
from typing import NamedTuple

from planner.sim.memory import peak_memory
from planner.sim.step import Simulation
from planner.sim.summary import step_time_s
from planner.spec.scenario import Scenario
from planner.spec.stack import Stack
from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.accuracy.fit.parameters import Constant, FitTarget, free_constants, with_values
from planner.workload.legality import legal_job

LOG_STEP = 0.1  # the finite-difference step, in the log of a constant
# A run whose memory is further than this from capacity, in log terms, says nothing about where the limit lies.
NEAR_CAPACITY = 0.4
# These change which ops a block has, or their sizes. The other time constants change only what an op costs.
KEYS_THAT_CHANGE_OPS = (
    "tuning.routing_spread",
    "tuning.router_launches",
    "tuning.in_flight_sort_share",
)


class Residual(NamedTuple):
    """One comparison of a prediction with a run.

    `log_ratio` is the log of predicted over measured. For a verdict, which is whether the run fitted in memory, it is
    the log of the memory needed over capacity.

    An elasticity is the share of the prediction that is proportional to a constant. If it is negative, its size is the
    share that is inversely proportional.
    """

    log_ratio: float
    elasticities: dict[Constant, float]
    is_verdict: bool = False


def time_residuals(run: MeasuredRun) -> list[Residual]:
    """The residual of the step time.

    Simulating the step again for each constant would be slow. So the elasticities are those of the slowest pipeline
    stage's steady state, with the same ops costed again where they can be.
    """
    measured_s = run.measured.step_time_s
    if measured_s is None:
        raise ValueError(f"{run.id} has no measured step time.")
    job = legal_job(run.scenario)
    baseline = Simulation(job)
    slowest_stage = max(range(run.scenario.layout.pp), key=baseline.pipeline.pace_s)

    def steady_state_s(simulation: Simulation) -> float:
        microbatch_s = simulation.pipeline.pace_s(slowest_stage)
        return job.microbatches * microbatch_s + simulation.costs.step_overhead_s

    baseline_s = steady_state_s(baseline)
    elasticities = {}
    for constant, scenario in _perturbed_scenarios(run.scenario, "time").items():
        perturbed_job = replace(job, scenario=scenario)
        if constant.key in KEYS_THAT_CHANGE_OPS:
            perturbed = Simulation(perturbed_job)
        else:
            perturbed = Simulation(perturbed_job, blocks=baseline.blocks)
        elasticities[constant] = _elasticity(baseline_s, steady_state_s(perturbed))
    return [Residual(math.log(step_time_s(baseline) / measured_s), elasticities)]


def memory_residuals(run: MeasuredRun) -> list[Residual]:
    """The residual of each scored peak, and that of the verdict if the run is near capacity."""
    baseline = Simulation(legal_job(run.scenario))
    ratios = _memory_ratios(run, baseline)
    if "fit" in ratios and abs(math.log(ratios["fit"])) >= NEAR_CAPACITY:
        del ratios["fit"]
    if not ratios:
        return []

    elasticities: dict[str, dict[Constant, float]] = {name: {} for name in ratios}
    for constant, scenario in _perturbed_scenarios(run.scenario, "memory").items():
        if constant.key in keys_that_change_allocations(run.scenario.stack):
            perturbed = Simulation(legal_job(scenario))
        else:
            perturbed = baseline.with_memory_constants(scenario)
        perturbed_ratios = _memory_ratios(run, perturbed)
        for name, ratio in ratios.items():
            elasticities[name][constant] = _elasticity(ratio, perturbed_ratios[name])
    return [Residual(math.log(ratio), elasticities[name], is_verdict=name == "fit") for name, ratio in ratios.items()]


def keys_that_change_allocations(stack: Stack) -> list[str]:
    """The memory constants that size a tensor on the timeline, and so need a new simulation.

    The others are added to the simulated peak afterwards.
    """
    keys = ["tuning.fused_loss_bytes" if stack.loss == "fused" else "tuning.full_loss_bytes"]
    if stack.attention == "unfused":
        keys.append("tuning.score_bytes")
    return keys


def _memory_ratios(run: MeasuredRun, simulation: Simulation) -> dict[str, float]:
    """Predicted over measured for each scored peak and, under `fit`, the memory needed over capacity."""
    memory = peak_memory(simulation)
    ratios = {name: getattr(memory, name) / measured_gib for name, measured_gib in run.scored_memory_gib.items()}
    if "fit" in run.score:
        ratios["fit"] = memory.needed_gib / memory.capacity_gib
    return ratios


def _perturbed_scenarios(scenario: Scenario, target: FitTarget) -> dict[Constant, Scenario]:
    """For each constant that applies to the scenario, a copy in which that constant is one step larger."""
    perturbed = {}
    for constant in free_constants(target):
        if constant.applies(scenario):
            larger = constant.value(scenario) * math.exp(LOG_STEP)
            perturbed[constant] = with_values(scenario, {constant: larger})
    return perturbed


def _elasticity(before: float, after: float) -> float:
    """The elasticity of a prediction that went from `before` to `after` when a constant grew by one step."""
    change = after / before - 1
    if change > 0:
        return change / math.expm1(LOG_STEP)
    return change / -math.expm1(-LOG_STEP)
