"""What the planner's own error leaves of the difference between two jobs' costs."""

from dataclasses import replace

from planner.sim.result import Result
from planner.studies.step.lead import Lead
from planner.studies.step.leaning import leaning, shipped_error_model
from planner.studies.step.sure_order import cannot_be_slower


def cost_lead(first: Result, second: Result) -> Lead:
    """The cost of the second's token over the first's. Its `chance_faster` is the chance of being cheaper.

    Where one of the two cannot be the slower, the ratio of their prices is a limit on that of their costs.
    """
    prices = second.scenario.system.usd_per_gpu_hour / first.scenario.system.usd_per_gpu_hour
    gpu_time = first.step.tokens_per_s_per_gpu / second.step.tokens_per_s_per_gpu
    cost = Lead.around(prices * gpu_time, shipped_error_model().half_width(leaning(first), leaning(second)))
    first_is_sure = cannot_be_slower(first.scenario, second.scenario)
    second_is_sure = cannot_be_slower(second.scenario, first.scenario)
    if first_is_sure and not second_is_sure:
        least = min(prices, cost.ratio)
        return replace(cost, low=max(cost.low, least), chance_faster=0.0 if prices >= 1 else cost.chance_faster)
    if second_is_sure and not first_is_sure:
        most = max(prices, cost.ratio)
        return replace(cost, high=min(cost.high, most), chance_faster=1.0 if prices <= 1 else cost.chance_faster)
    return cost
