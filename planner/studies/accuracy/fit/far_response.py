"""How a run's step time answers a large change in each constant.

An elasticity cannot see a threshold. Kernel launches that are hidden behind the GPU's work have none, however near they
are to holding it up. That does not matter to a round's small step, but a fold may move a constant severalfold.
"""

import math
from typing import NamedTuple

from planner.studies.accuracy.data.training_runs import MeasuredRun
from planner.studies.accuracy.fit.parameters import Constant, free_constants, with_values
from planner.studies.accuracy.fit.sensitivity import StepTimeProbe

FAR_LOG_STEP = 1.0  # or to the constant's bound, if that is nearer
MIN_LOG_STEP = 0.3  # over less than this, the elasticity is enough


class FarResponse(NamedTuple):
    """The relative `change` in a step time when the log of one constant moves by `log_step`."""

    constant: Constant
    log_step: float
    change: float


def far_responses(run: MeasuredRun) -> list[FarResponse]:
    """Up and down, for each constant that applies."""
    probe = StepTimeProbe(run.scenario)
    responses = []
    for constant in free_constants("time"):
        if not constant.applies(run.scenario) or (value := constant.value(run.scenario)) <= 0:
            continue
        for bound in (constant.low, constant.high):
            log_step = max(-FAR_LOG_STEP, min(FAR_LOG_STEP, math.log(bound / value)))
            if abs(log_step) >= MIN_LOG_STEP:
                moved = with_values(run.scenario, {constant: value * math.exp(log_step)})
                responses.append(FarResponse(constant, log_step, probe.ratio(constant, moved) - 1))
    return responses
