"""How a run's step time answers a large change in each constant.

An elasticity cannot see a threshold. Kernel launches that are hidden behind the GPU's work have none, however near they
are to holding it up. That does not matter to a round's small step, but a fold may move a constant severalfold.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from planner.sim.step import Simulation
from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.accuracy.fit.parameters import Constant, free_constants, with_values
from planner.studies.accuracy.fit.sensitivity import KEYS_THAT_CHANGE_OPS
from planner.workload.legality import legal_job

FAR_LOG_STEP = 1.0  # or to the constant's bound, if that is nearer
MIN_LOG_STEP = 0.3  # over less than this, the elasticity is enough


class FarResponse(NamedTuple):
    """The relative `change` in a step time when the log of one constant moves by `log_step`."""

    constant: Constant
    log_step: float
    change: float


def far_responses(run: MeasuredRun) -> list[FarResponse]:
    """Up and down, for each constant that applies. Like elasticities, they are of the slowest stage's steady state."""
    job = legal_job(run.scenario)
    baseline = Simulation(job)
    slowest_stage = max(range(run.scenario.layout.pp), key=baseline.pipeline.pace_s)

    def steady_state_s(simulation: Simulation) -> float:
        return job.microbatches * simulation.pipeline.pace_s(slowest_stage) + simulation.costs.step_overhead_s

    baseline_s = steady_state_s(baseline)
    responses = []
    for constant in free_constants("time"):
        if not constant.applies(run.scenario) or (value := constant.value(run.scenario)) <= 0:
            continue
        for bound in (constant.low, constant.high):
            log_step = max(-FAR_LOG_STEP, min(FAR_LOG_STEP, math.log(bound / value)))
            if abs(log_step) >= MIN_LOG_STEP:
                moved = replace(job, scenario=with_values(run.scenario, {constant: value * math.exp(log_step)}))
                same_ops = constant.key not in KEYS_THAT_CHANGE_OPS
                simulation = Simulation(moved, blocks=baseline.blocks) if same_ops else Simulation(moved)
                responses.append(FarResponse(constant, log_step, steady_state_s(simulation) / baseline_s - 1))
    return responses
