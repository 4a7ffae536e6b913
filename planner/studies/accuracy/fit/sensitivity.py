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
    "tuning.untrained_routing_spread",
    "tuning.router_launches",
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


class StepTimeProbe:
    """How one run's step time moves with a constant.

    The same ops are priced again, and only where some price moves is anything simulated again.
    """

    def __init__(self, scenario: Scenario) -> None:
        self._job = legal_job(scenario)
        self._baseline = Simulation(self._job)
        self._slowest_stage = max(range(scenario.layout.pp), key=self._baseline.pipeline.pace_s)
        self._update_s = self._baseline.slowest_update.end_s
        self._baseline_s = _passes_s(self._baseline, self._slowest_stage) + self._update_s

    @property
    def predicted_s(self) -> float:
        """This alone simulates a whole pipeline."""
        return step_time_s(self._baseline)

    def ratio(self, constant: Constant, changed: Scenario) -> float:
        """The step time of the scenario in which `constant` is changed, over the run's own."""
        job = replace(self._job, scenario=changed)
        if constant.key in KEYS_THAT_CHANGE_OPS:
            simulation = Simulation(job)
            matters = _has_other_ops(simulation, self._baseline)
        else:
            simulation = Simulation(job, blocks=self._baseline.blocks)
            matters = simulation.costs.differs_from(self._baseline.costs)
        if not matters:
            return 1.0
        return (_passes_s(simulation, self._slowest_stage) + self._update_s) / self._baseline_s


def time_residuals(run: MeasuredRun) -> list[Residual]:
    """The residual of the step time."""
    measured_s = run.measured.step_time_s
    if measured_s is None:
        raise ValueError(f"{run.id} has no measured step time.")
    probe = StepTimeProbe(run.scenario)
    elasticities = {}
    for constant, scenario in _perturbed_scenarios(run.scenario, "time").items():
        if (ratio := probe.ratio(constant, scenario)) != 1:
            elasticities[constant] = _elasticity(1.0, ratio)
    return [Residual(math.log(probe.predicted_s / measured_s), elasticities)]


def _has_other_ops(one: Simulation, other: Simulation) -> bool:
    if not one.job.scenario.model.experts:  # those keys are all about experts
        return False
    chunks = zip(one.blocks.chunks, other.blocks.chunks, strict=True)
    pairs = {pair for ours, theirs in chunks for pair in zip(ours, theirs, strict=True)}
    return any(ours.passes != theirs.passes for ours, theirs in pairs)


def _passes_s(simulation: Simulation, slowest_stage: int) -> float:
    """The microbatches' time, or for a pipeline, which is slow to simulate, a stand-in that moves as it does."""
    job, pipeline, costs = simulation.job, simulation.pipeline, simulation.costs
    schedule = job.schedule
    if schedule.pp == 1:
        return simulation.microbatches.seconds
    fill = (schedule.pp - 1) / schedule.vpp  # in microbatches
    passes_s = (job.microbatches + fill) * pipeline.pace_s(slowest_stage) * (1 + costs.slowest_replica_excess)
    exposed_sends = 2 * (schedule.pp - 1)
    if pipeline.stages.blocks_on_sends:
        exposed_sends += 2 * job.microbatches
    send = costs.send(pipeline.stages.boundary, 0, 1)
    return passes_s + exposed_sends * (send.seconds if send else 0) + costs.step_overhead_s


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
    return ["tuning.fused_loss_bytes" if stack.loss == "fused" else "tuning.full_loss_bytes"]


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
