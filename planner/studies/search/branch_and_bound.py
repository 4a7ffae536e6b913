"""Branch and bound: simulate candidates until the budget is spent, or no lower bound beats the incumbents.

The incumbents are the best layouts simulated so far. A candidate is *open* until it is simulated or ruled out.
The next one to simulate is the open candidate with the lowest acquisition score, which comes from the surrogate.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.loading.scenario import changed
from planner.spec.scenario import Scenario
from planner.spec.search import KEYS
from planner.studies.common.budget import simulation_cost
from planner.studies.common.progress import StatusCallback
from planner.studies.frameworks.support import unsupported_layout_parts
from planner.studies.search.bounds.columns import Array
from planner.studies.search.candidates import (
    AXES,
    MEMORY,
    PIPELINE_AXES,
    SHARD_AXES,
    TIME,
    UPDATE,
    Candidates,
    Indices,
    Limits,
    columns_within,
    needs,
    time_then_memory,
    within,
)
from planner.studies.search.surrogate import Surrogate
from planner.workload.legality import legal_job

# The full surrogate scores only a shortlist: the best overall, and the best for each pp, sharding and schedule.
SHORTLIST_OVERALL = 3000
SHORTLIST_PER_KIND = 60
MIN_PICKS_PER_SHORTLIST = 8

# The acquisition score is a logarithm, so a penalty of 0.05 counts as about 5% more time or memory.
OVER_LIMIT_PENALTY = 0.05  # if the layout is predicted to exceed a limit
OVER_LIMIT_WEIGHT = 20  # on the logarithm of how far
DEPTH_PENALTY = 0.01  # for each doubling of a pipeline's chunks, which make it dearer to simulate
KNOWN_FAMILY_PENALTY = 0.05  # if its family has an incumbent, and it is not predicted to be a new winner
MIN_IMPROVEMENT = 0.003  # of the winner's step time, for a layout to count as a new winner


class _Goal(NamedTuple):
    """What one round of simulations looks for."""

    limits: Limits
    objective: int
    """The metric to minimise."""
    still_open: Callable[[Indices], Indices]
    """Those of some candidates that are still worth simulating."""
    extra_budget: float = 0
    """Spent beyond the budget while some layout is predicted to be within the limits. It favours shallow pipelines."""


def _acquisition_scores(bounds: Array, excess: Array, goal: _Goal) -> Array:
    """The log of each layout's predicted objective, plus penalties for exceeding a limit. Lower is better."""
    log_predicted = np.log(bounds) + excess
    memory_overshoot = np.maximum(log_predicted[MEMORY] - math.log(goal.limits.memory_gib), 0)
    update_overshoot = np.maximum(log_predicted[UPDATE] - math.log(goal.limits.update_s), 0)
    overshoot = memory_overshoot + update_overshoot
    scores: Array = log_predicted[goal.objective] + OVER_LIMIT_WEIGHT * overshoot
    scores[overshoot > 0] += OVER_LIMIT_PENALTY
    return scores


class BranchAndBound:
    """The simulations of one set of candidates, which several queries may share.

    A *family* is the layouts that differ only in their shard widths. An answer has at most one layout of each.
    Budgets are in simulations, as `simulation_cost` counts them.
    """

    def __init__(self, scenario: Scenario, candidates: Candidates, progress: StatusCallback) -> None:
        self.scenario = scenario
        self.candidates = candidates
        self.results: dict[int, Result] = {}
        self.spent = 0
        self._progress = progress
        self._surrogate = Surrogate(candidates.values)
        self._closed = np.zeros(len(candidates), bool)  # simulated, or found to be beyond the framework
        self._log2_chunks = candidates.log2_of("pp") + candidates.log2_of("vpp")
        self._families = candidates.group_ids(tuple(axis for axis in AXES if axis not in SHARD_AXES))
        self._kinds = candidates.group_ids(("pp", "sharding", "schedule"))

    # Queries

    def find_fastest(self, limits: Limits, budget: float, top: int = 1) -> list[Result]:
        """Search for the `top` fastest layouts within the limits, and return the best that are known."""
        still_open = partial(self.open_candidates, limits, top)
        self._spend(budget, _Goal(limits, TIME, still_open))
        return self.incumbents(limits, top)

    def find_feasible(self, limits: Limits, budget: float, extra_budget: float = 0) -> bool:
        """Search until some layout is within the limits, and say whether one is."""

        def still_open(among: Indices) -> Indices:
            if self.incumbents(limits):
                return among[:0]
            return self._not_ruled_out(among, limits)

        if math.isfinite(limits.time_s):
            objective = TIME
        elif math.isfinite(limits.update_s):
            objective = UPDATE
        else:
            objective = MEMORY
        self._spend(budget, _Goal(limits, objective, still_open, extra_budget))
        return bool(self.incumbents(limits))

    def find_smallest(self, budget: float) -> Result | None:
        """Search for the layout that needs least memory, whether or not it fits."""

        def still_open(among: Indices) -> Indices:
            needed_gib = [result.memory.needed_gib for result in self.results.values()]
            return self._not_ruled_out(among, Limits(min(needed_gib, default=math.inf)))

        self._spend(budget, _Goal(Limits(math.inf), MEMORY, still_open))
        return min(self.results.values(), key=needs, default=None)

    # What is known so far

    def incumbents(self, limits: Limits, top: int = 1) -> list[Result]:
        """The `top` fastest layouts within the limits that have been simulated."""
        return [self.results[index] for index in self._incumbent_indices(limits)[:top]]

    def _incumbent_indices(self, limits: Limits) -> list[int]:
        """The fastest of each family that is within the limits, best first."""
        feasible = [index for index, result in self.results.items() if within(result, limits)]
        feasible.sort(key=lambda index: time_then_memory(self.results[index]))
        best_of_family: dict[int, int] = {}
        for index in feasible:
            best_of_family.setdefault(self._families[index], index)
        return list(best_of_family.values())

    def open_candidates(self, limits: Limits, top: int = 1, among: Indices | None = None) -> Indices:
        """The candidates whose lower bounds leave room for them to be among the `top` fastest."""
        incumbents = self.incumbents(limits, top)
        if len(incumbents) == top:
            limits = limits._replace(time_s=incumbents[-1].step.time_s)
        if among is None:
            among = np.arange(len(self.candidates))
        return self._not_ruled_out(among, limits)

    def _not_ruled_out(self, among: Indices, limits: Limits) -> Indices:
        among = among[columns_within(self.candidates.bounds[:, among], limits)]
        return among[~self._closed[among]]

    # Choosing what to simulate

    def _spend(self, budget: float, goal: _Goal) -> None:
        stop_at = self.spent + budget + goal.extra_budget
        remaining = np.arange(len(self.candidates))
        while self.spent < stop_at:
            remaining = goal.still_open(remaining)
            if not len(remaining):
                return
            keep_going = self._simulate_from(self._shortlist(remaining, goal), goal, stop_at)
            if not keep_going:
                return

    def _shortlist(self, among: Indices, goal: _Goal) -> Indices:
        """The candidates that score best by the surrogate's cheap prediction, overall and within their kind."""
        excess = self._surrogate.additive_excess(self.candidates.codes[:, among])
        ranking = np.argsort(_acquisition_scores(self.candidates.bounds[:, among], excess, goal))

        kinds = self._kinds[among[ranking]]
        by_kind = np.argsort(kinds, kind="stable")
        sorted_kinds = kinds[by_kind]
        rank_in_kind = np.arange(len(ranking)) - np.searchsorted(sorted_kinds, sorted_kinds)
        best_of_kinds = ranking[by_kind[rank_in_kind < SHORTLIST_PER_KIND]]
        return among[np.union1d(ranking[:SHORTLIST_OVERALL], best_of_kinds)]

    def _simulate_from(self, shortlist: Indices, goal: _Goal, stop_at: float) -> bool:
        """Simulate the best few of a shortlist, rescoring after each. False if the extra budget is not worth using."""
        codes = self.candidates.codes[:, shortlist]
        bounds = self.candidates.bounds[:, shortlist]
        covariances: list[Array] = []
        picks = max(MIN_PICKS_PER_SHORTLIST, len(self.results) // 8)
        for _ in range(picks):
            eligible = np.isin(shortlist, goal.still_open(shortlist))
            if self.spent >= stop_at or not eligible.any():
                break
            for observed in self._surrogate.observed[len(covariances) :]:
                covariances.append(self._surrogate.covariance(observed, codes))
            excess = self._surrogate.optimistic_excess(covariances)

            on_extra_budget = self.spent >= stop_at - goal.extra_budget
            if on_extra_budget:
                eligible &= columns_within(bounds * np.exp(excess), goal.limits)
                if not eligible.any():
                    return False

            scores = _acquisition_scores(bounds, excess, goal)
            if goal.extra_budget:
                scores += DEPTH_PENALTY * self._log2_chunks[shortlist]
            if goal.objective == TIME:
                self._penalise_known_families(scores, shortlist, goal.limits)
            best = np.where(eligible, scores, np.inf).argmin()
            self._simulate_if_supported(int(shortlist[best]))
        return True

    def _penalise_known_families(self, scores: Array, shortlist: Indices, limits: Limits) -> None:
        """Another layout of an incumbent's family adds nothing to the answer, unless it is a new winner."""
        incumbents = self._incumbent_indices(limits)
        if not incumbents:
            return
        score_to_win = math.log(self.results[incumbents[0]].step.time_s) - MIN_IMPROVEMENT
        known_family = np.isin(self._families[shortlist], self._families[incumbents])
        scores[known_family & (scores > score_to_win)] += KNOWN_FAMILY_PENALTY

    # Simulating

    def scenario_of(self, index: int) -> Scenario:
        settings = self.candidates.settings(index)
        return changed(self.scenario, {KEYS[axis]: value for axis, value in settings.items()})

    def simulate(self, index: int) -> Result:
        """Simulate one candidate, charge the budget for it, and teach the surrogate."""
        result = simulate(self.scenario_of(index))
        self.results[index] = result
        self._closed[index] = True
        self.spent += simulation_cost(result)
        ratios = np.array(needs(result)) / self.candidates.bounds[:, index]
        self._surrogate.observe(self.candidates.codes[:, index], ratios)
        self._progress(f"{self.scenario.cluster.gpus:,} GPUs: {len(self.results):,} layouts simulated")
        return result

    def _simulate_if_supported(self, index: int) -> None:
        """If the framework cannot run the layout, close it and all the others that have the same obstacle."""
        found = []
        if self.scenario.stack.supports.limits_of:
            found = unsupported_layout_parts(legal_job(self.scenario_of(index)))
        if not found:
            self.simulate(index)
            return
        if found[0].key.endswith("_shard"):
            irrelevant_axes: tuple[str, ...] = (*PIPELINE_AXES, "micro_batch", "recompute")
        else:
            irrelevant_axes = (*SHARD_AXES, "recompute")
        self._closed |= self.candidates.same_as(index, except_on=irrelevant_axes)
