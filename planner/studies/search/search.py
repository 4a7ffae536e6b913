"""The best layouts for a fixed model, cluster, precision and global batch."""

from collections.abc import Mapping
from typing import Any

from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.loading.scenario import Source
from planner.spec.scenario import Scenario
from planner.spec.values import check, whole
from planner.studies.common.progress import StatusCallback
from planner.studies.frameworks.support import is_supported
from planner.studies.search import notes
from planner.studies.search.branch_and_bound import BranchAndBound
from planner.studies.search.candidates import TIME, Limits, needs, time_then_memory, within
from planner.studies.search.problem import SearchProblem
from planner.studies.search.result import SearchResult
from planner.workload.legality import legal_job

MAX_TOP = 100
# To trade speed for memory, the search also runs under each of these shares of the winner's memory.
TRADEOFF_MEMORY_SHARES = (0.8, 0.6, 0.45)
TRADEOFF_BUDGET_SHARE = 0.07  # for each of them
TRADEOFF_STEP = 0.9  # a row of the trade-off needs at most this share of the memory of the row before
CLOSEST_BUDGET_SHARE = 0.25  # spent beyond the budget if nothing fits, to find the layout that needs least memory


def search(
    source: Source | Scenario,
    overrides: Mapping[str, Any] | None = None,
    *,
    top: int = 5,
    budget: int | None = None,
    progress: StatusCallback | None = None,
    parallel: bool = False,
) -> SearchResult:
    """Choose `[layout]`, `micro_batch` and `recompute`, within the pins and limits of `[search]`.

    An override of one of those keys pins it. `budget` overrides `search.budget`. `progress` is given lines of text.
    `parallel` screens in worker processes, for the same answer.
    """
    top = check("top", top, whole(1, MAX_TOP))
    overrides = {**(overrides or {})}
    if budget is not None:
        overrides["search.budget"] = budget
    problem = SearchProblem(source, overrides, progress)
    scenario = problem.scenario
    limits = Limits(problem.memory_gib)

    solver = problem.solver(scenario.cluster.gpus, limits, keep_near_misses=True, parallel=parallel)
    if not solver.candidates.screened:
        raise notes.no_legal_layout(problem)
    best = _find_best(solver, limits, scenario.search.budget, top)
    closest = None
    if not best:
        closest = solver.find_smallest(max(1, scenario.search.budget * CLOSEST_BUDGET_SHARE))
        if closest is None:
            raise notes.no_legal_layout(problem)
    results = list(solver.results.values())

    # The scenario's own layout competes too, since it may use keys that were not searched.
    own = None
    if problem.own_scenario:
        own = simulate(problem.own_scenario)
    if own and not problem.pins and is_supported(legal_job(own.scenario)):
        if closest:
            closest = min(closest, own, key=needs)
        elif within(own, limits) and own.step.time_s < best[0].step.time_s:
            best = [own, *best][:top]
            results.append(own)
    if closest and within(closest, limits):
        best = [closest]
        closest = None

    fixes = []
    if closest:
        fixes = list(notes.fixes(problem, closest))
    return SearchResult(
        scenario=scenario,
        limit_gib=limits.memory_gib,
        screened=solver.candidates.screened,
        results=results,
        best=best,
        tradeoff=_tradeoff(results, limits),
        unexplored=_count_unexplored(solver, limits, best),
        own=own,
        closest=closest,
        fixes=fixes,
        notes=notes.answer_notes(problem, closest or best[0]),
        gap=_gap(solver, limits, best),
    )


def _gap(solver: BranchAndBound, limits: Limits, best: list[Result]) -> float:
    if not best:
        return 0.0
    open_s = solver.candidates.bounds[TIME, solver.open_candidates(limits)]
    least_s = open_s.min(initial=solver.candidates.best_dropped_s)
    return max(0.0, 1 - float(least_s) / best[0].step.time_s)


def _find_best(solver: BranchAndBound, limits: Limits, budget: int, top: int) -> list[Result]:
    """Spend most of the budget on the fastest layouts, some on smaller ones, and what is left on the fastest again."""
    main_budget = budget * (1 - TRADEOFF_BUDGET_SHARE * len(TRADEOFF_MEMORY_SHARES))
    if not solver.find_fastest(limits, main_budget, top):
        solver.find_feasible(limits, budget - solver.spent)

    incumbents = solver.incumbents(limits)
    if incumbents:
        winner_gib = incumbents[0].memory.needed_gib
        for share in TRADEOFF_MEMORY_SHARES:
            tradeoff_budget = min(budget * TRADEOFF_BUDGET_SHARE, budget - solver.spent)
            solver.find_fastest(Limits(share * winner_gib), tradeoff_budget)

    return solver.find_fastest(limits, budget - solver.spent, top)


def _count_unexplored(solver: BranchAndBound, limits: Limits, best: list[Result]) -> int:
    """The layouts that might still win. Those that the screen had no room to keep count as one."""
    count = len(solver.open_candidates(limits))
    if best and solver.candidates.best_dropped_s < best[0].step.time_s:
        count += 1
    return count


def _tradeoff(results: list[Result], limits: Limits) -> list[Result]:
    """The Pareto front of step time and memory, fastest first, without the points that save little."""
    front = []
    max_gib = limits.memory_gib
    for result in sorted(results, key=time_then_memory):
        if result.memory.needed_gib <= max_gib:
            front.append(result)
            max_gib = TRADEOFF_STEP * result.memory.needed_gib
    return front
