"""A CUDA graph has fixed shapes, so the experts that it captures have room for a fixed number of tokens."""

from planner.spec.scenario import Scenario
from planner.workload.imbalance import busiest_rank_load, max_imbalance, saved_load


def graphs_experts(scenario: Scenario) -> bool:
    """Whether a graph captures experts whose load the router decides. Without EP, a rank's load is fixed anyway."""
    return scenario.stack.cuda_graphs == "full" and scenario.layout.ep > 1


def rank_capacity(scenario: Scenario) -> float:
    """The rows that a rank's graphed experts have room for, over the mean load. Exports write this same figure."""
    habits, worst_case = scenario.stack.habits, max_imbalance(scenario)
    if scenario.training.capacity_factor:
        return min(scenario.training.capacity_factor, worst_case)
    if habits.graphs_hold_worst_case:
        return worst_case
    return min(max(habits.graph_capacity_factor, busiest_rank_load(scenario)), worst_case)


def allocated_load(scenario: Scenario) -> float:
    """The load, over the mean, for which the experts' saved activations are allocated."""
    if not graphs_experts(scenario):
        return saved_load(scenario)
    if scenario.stack.paged_stash:
        return scenario.stack.habits.paged_stash_factor * saved_load(scenario)
    return rank_capacity(scenario)
