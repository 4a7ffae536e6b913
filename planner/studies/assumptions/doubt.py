"""What the planner's own error leaves of the difference between two jobs' costs."""

import math
from dataclasses import replace

from planner.sim.result import Result
from planner.spec.scenario import Scenario
from planner.studies.step.lead import Lead, lead_per_token
from planner.studies.step.no_effect import PRICE
from planner.studies.step.settings import differing_keys, step_settings

# Whether a larger value of each key makes its link faster.
LARGER_IS_FASTER = {"cluster.nic_gbps": True, "cluster.nvlink_gb_per_s": True, "cluster.oversubscription": False}


def cost_lead(first: Result, second: Result) -> Lead:
    """The cost of the second's token over the first's. Its `chance_faster` is the chance of being cheaper.

    The error of a lead is as likely to go either way, but a job that only has slower links cannot be the faster.
    """
    gpu_time = lead_per_token(first, second)
    prices = second.scenario.system.usd_per_gpu_hour / first.scenario.system.usd_per_gpu_hour
    cost = Lead.around(prices * gpu_time.ratio, math.log(gpu_time.high / gpu_time.ratio))
    if _only_has_slower_links(second.scenario, than=first.scenario):
        least = min(prices, cost.ratio)
        return replace(cost, low=max(cost.low, least), chance_faster=0.0 if prices >= 1 else cost.chance_faster)
    if _only_has_slower_links(first.scenario, than=second.scenario):
        most = max(prices, cost.ratio)
        return replace(cost, high=min(cost.high, most), chance_faster=1.0 if prices <= 1 else cost.chance_faster)
    return cost


def _only_has_slower_links(scenario: Scenario, than: Scenario) -> bool:
    """Whether, prices apart, the two differ in the speeds of links alone, and none of this one's is the faster."""
    keys = [key for key in differing_keys(scenario, than) if key != PRICE]
    ours, theirs = step_settings(scenario), step_settings(than)
    if not keys or not all(key in LARGER_IS_FASTER for key in keys):
        return False
    return all((ours[key] < theirs[key]) == LARGER_IS_FASTER[key] for key in keys)
