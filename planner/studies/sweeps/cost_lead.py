"""How sure the difference between the costs of two plans, or of two deployments, is.

Two training steps share a part of their error, and `step/lead.py` has measured how much. Nothing has measured that for
RL or for serving, so their errors are taken as independent, which gives the wider interval. The phases of a plan err
together, as in its own interval.
"""

import math

from planner.studies.programme.result import Phase, Plan
from planner.studies.serving.result import Serving
from planner.studies.step.difference import SAME_SPEED
from planner.studies.step.lead import Lead, lead_per_token


def plan_cost_lead(baseline: Plan, other: Plan) -> Lead | None:
    """The median cost of `other` over that of `baseline`, if both have one. `chance_faster` is that of costing less."""
    if not (baseline.cost_usd and other.cost_usd):
        return None
    ours, theirs = ({phase.name: phase for phase in plan.phases} for plan in (baseline, other))
    half_width = 0.0
    for name in ours | theirs:
        first, second = ours.get(name), theirs.get(name)
        errors = _error(first, baseline.cost_usd), _error(second, other.cost_usd)
        half_width += _difference(*errors, _correlation(first, second) if first and second else 0.0)
    return Lead.around(other.cost_usd / baseline.cost_usd, half_width)


def serving_cost_lead(baseline: Serving, other: Serving) -> Lead | None:
    """The same for the cost of a token, input and output together."""
    first, second = (
        one.cost.usd_per_request / (one.settings["input_len"] + one.settings["output_len"]) for one in (baseline, other)
    )
    if not (first and second):
        return None
    errors = [
        _half_width(one.total_low_tokens_per_s_per_gpu, one.total_high_tokens_per_s_per_gpu)
        for one in (baseline, other)
    ]
    is_same_work = _is_same(baseline.total_tokens_per_s_per_gpu, other.total_tokens_per_s_per_gpu)
    return Lead.around(second / first, _difference(errors[0], errors[1], correlation=float(is_same_work)))


def _half_width(low: float | None, high: float | None) -> float:
    """Of an interval, in log."""
    return math.log(high / low) / 2 if low and high else 0.0


def _error(phase: Phase | None, plan_usd: float) -> float:
    """What a phase adds to the half-width of its plan's cost."""
    if phase is None or not phase.cost_usd:
        return 0.0
    if phase.rl and phase.cost_low_usd:  # its high end allows for slower software, which would slow both alike
        half_width = math.log(phase.cost_usd / phase.cost_low_usd)
    else:
        half_width = _half_width(phase.cost_low_usd, phase.cost_high_usd)
    return half_width * phase.cost_usd / plan_usd


def _correlation(first: Phase, second: Phase) -> float:
    if _is_same(first.step_s, second.step_s):
        return 1.0
    ours, theirs = (_half_width(phase.days_low, phase.days_high) for phase in (first, second))
    if first.rl or second.rl or not (ours and theirs):
        return 0.0
    lead = lead_per_token(first.result, second.result)
    unshared = max(math.log(lead.high / lead.ratio), math.log(lead.ratio / lead.low))
    return min(1.0, (ours**2 + theirs**2 - unshared**2) / (2 * ours * theirs))


def _difference(first: float, second: float, correlation: float) -> float:
    """The half-width of the difference of two errors."""
    return math.sqrt(max(0.0, first**2 + second**2 - 2 * correlation * first * second))


def _is_same(first: float, second: float) -> bool:
    return abs(first / second - 1) < SAME_SPEED
