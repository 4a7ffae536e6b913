"""The best layouts for a fixed model, cluster, precision and global batch."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from planner.sim.result import Result
from planner.spec.loading.scenario import Source
from planner.spec.scenario import Scenario
from planner.spec.values import check, whole
from planner.studies.common.progress import StatusCallback
from planner.studies.common.workers import cores, worker_pool
from planner.studies.frameworks.launchable import targets_that_run
from planner.studies.frameworks.limits import FRAMEWORKS
from planner.studies.search import launchable, notes
from planner.studies.search.launchable import Attempt, what_to_launch
from planner.studies.search.limits import NO_LIMITS, Limits, needs, time_then_memory, within
from planner.studies.search.problem import SearchProblem
from planner.studies.search.result import Launchable, SearchInterrupted, SearchResult
from planner.studies.step.lead import chances_fastest
from planner.workload.legality import legal_job

MAX_TOP = 100
# To trade speed for memory, the search also looks under each of these shares of the winner's memory.
TRADEOFF_MEMORY_SHARES = (0.8, 0.6, 0.45)
TRADEOFF_SLOWDOWN = 2  # the most, as a factor, that is worth looking for
TRADEOFF_STEP = 0.9  # a row of the trade-off needs at most this share of the memory of the row before

StartSearch = Callable[[str, list[Result]], Callable[[], Launchable]]
"""From an export target and the results known on its stack, to a function that gives the target's answer."""


def search(
    source: Source | Scenario,
    overrides: Mapping[str, Any] | None = None,
    *,
    top: int = 5,
    budget: int | None = None,
    progress: StatusCallback | None = None,
    parallel: bool = False,
    to: str | None = None,
) -> SearchResult:
    """Choose `[layout]`, `micro_batch` and `recompute`, within the pins and limits of `[search]`.

    An override of one of those keys pins it. `budget` overrides `search.budget`. With `to`, only the layouts that this
    export target runs are searched. `progress` is given lines of text. `parallel` searches for the export targets in
    worker processes, for the same answer. Ctrl-C raises a `KeyboardInterrupt` whose `found` is the answer so far.
    """
    top = check("top", top, whole(1, MAX_TOP))
    overrides = {**(overrides or {})}
    if budget is not None:
        overrides["search.budget"] = budget
    problem = SearchProblem(source, overrides, progress)
    run = _Search(problem, top, to)
    targets = [] if to else [target for target in FRAMEWORKS if not problem.is_a_search_for(target)]
    included = [target for target in targets if problem.includes_search_for(target)]
    try:
        with _target_searches(problem, len(targets) if parallel else 0) as start:
            answers = {target: start(target, []) for target in targets if target not in included}
            run.find_winner()
            known = run.results()
            answers |= {target: start(target, known) for target in included if not run.winner_for(target)}
            run.find_alternatives()
            for target in sorted(targets, key=lambda target: target not in included):
                winner = run.proven_winner_for(target) if target in included else None
                run.add_target(target, winner or (answers.get(target) or start(target, known))())
        return run.answer()
    except KeyboardInterrupt:
        if not run.best():
            raise
        raise SearchInterrupted(run.answer(interrupted=True)) from None


def best_layout(scenario: Scenario) -> SearchResult:
    """The winner alone, for a study that searches many scenarios."""
    run = _Search(SearchProblem(scenario, None, None), top=1)
    run.find_winner()
    return run.answer(with_fixes=False)


@contextmanager
def _target_searches(problem: SearchProblem, most_at_once: int) -> Iterator[StartSearch]:
    """In worker processes, a search starts at once. Without them, it runs when its answer is asked for."""
    if not most_at_once or cores() == 1:
        yield lambda target, known: partial(launchable.best_for, problem, target, known)
        return
    with worker_pool(partial(_in_worker, problem.given), min(cores(), most_at_once)) as submit:

        def wait_for(target: str, future: Future[Launchable]) -> Launchable:
            problem.progress(f"finding the best layout for {target}")
            return future.result()

        yield lambda target, known: partial(wait_for, target, submit(target, known))


def _in_worker(given: Scenario, target: str, known: list[Result]) -> Launchable:
    return launchable.best_for(SearchProblem(given, None, None), target, known)


class _Search:
    """One search, which can give its answer at any moment. It has an attempt for each stack and offload."""

    def __init__(self, problem: SearchProblem, top: int, to: str | None = None) -> None:
        problems = problem.for_target(to) if to else problem.with_each_offload
        self.problem = problem
        self.top = top
        self.attempts = [Attempt(one, one.solver(one.scenario.cluster.gpus, one.limits)) for one in problems]
        self.launchable: dict[str, Launchable] = {}
        self.closest: Result | None = None
        self._with_closest: Attempt | None = None

    @property
    def leading(self) -> Attempt:
        """The one with the winner, or with the layout that comes closest."""
        return min(self.attempts, key=lambda attempt: (attempt.best_s, attempt is not self._with_closest))

    def best(self) -> list[Result]:
        problem, solver = self.leading
        return solver.simulated.ranked(problem.limits)[: self.top]

    def find_winner(self) -> None:
        """Or, if nothing fits, the layout that comes closest."""
        for problem, solver in self.attempts:
            problem.seed(solver)
            solver.prove(problem.limits, to_beat_s=self.leading.best_s)
            solver.improve(problem.limits, top=1)
        if self.best():
            return
        spaces = []
        for attempt in self.attempts:
            problem, solver = attempt
            unlimited = problem.solver(problem.scenario.cluster.gpus, NO_LIMITS)
            unlimited.find_smallest()
            solver.adopt(unlimited)
            spaces.append(unlimited.tree.space)
            smallest = min(solver.simulated.results, key=needs, default=None)
            if smallest and (self.closest is None or needs(smallest) < needs(self.closest)):
                self.closest, self._with_closest = smallest, attempt
        if self.closest is None:
            raise notes.no_legal_layout(self.attempts[0].problem, spaces[0])

    def find_alternatives(self) -> None:
        """The runners-up, a layout that is better measured, and some that need less memory."""
        if self.closest:
            return
        problem, solver = self.leading
        solver.improve(problem.limits, self.top)
        solver.dive_for_evidence(problem.limits)
        winner = needs(self.best()[0])
        for share in TRADEOFF_MEMORY_SHARES:
            solver.dive(Limits(share * winner.memory_gib, TRADEOFF_SLOWDOWN * winner.time_s))

    def results(self) -> list[Result]:
        return [result for _, solver in self.attempts for result in solver.simulated.results]

    def winner_for(self, to: str) -> Result | None:
        """The best so far, if an export target runs it."""
        return next((one for one in self.best()[:1] if to in targets_that_run(legal_job(one.scenario))), None)

    def proven_winner_for(self, to: str) -> Launchable | None:
        """For a target whose layouts are among this search's. If it does not run the winner, it needs its own."""
        problem, solver = self.leading
        solver.spend_the_rest(problem.limits)
        winner = self.winner_for(to)
        return Launchable(winner, launchable.joint_gap(self.attempts)) if winner else None

    def add_target(self, to: str, found: Launchable) -> None:
        """A target that needed no other change has searched a part of the same space, so its layout competes."""
        self.launchable[to] = found
        for problem, solver in self.attempts:
            if (
                found.result
                and found.changes == problem.changes
                and found.result.scenario.training.offload == problem.scenario.training.offload
                and solver.tree.space.supports(legal_job(found.result.scenario))
            ):
                solver.simulated.add(found.result)

    def answer(self, interrupted: bool = False, with_fixes: bool = True) -> SearchResult:
        for problem, solver in [] if interrupted else self.attempts:
            solver.spend_the_rest(problem.limits, to_beat_s=self.leading.best_s)
        problem, solver = self.leading
        problems = [attempt.problem for attempt in self.attempts]
        best = self.best()
        closest = None if best else self.closest
        shown = best[0] if best else closest
        gap = launchable.joint_gap(self.attempts)
        fitting = solver.simulated.ranked(problem.limits)
        targets = {
            to: self.launchable.get(to) or _unsearched(problem, fitting, to, gap, interrupted) for to in FRAMEWORKS
        }
        targets = {to: _or_a_faster(found, problem, fitting, to) for to, found in targets.items()}
        recommended, why_recommended, trials = what_to_launch(fitting, targets) if fitting else (None, "", [])
        return SearchResult(
            scenario=problem.scenario,
            limit_gib=problem.limits.memory_gib,
            screened=solver.tree.screened,
            results=solver.simulated.results,
            best=best,
            tradeoff=_tradeoff(solver.simulated.results, problem.limits),
            unexplored=solver.unexplored(problem.limits),
            own=self.problem.own_result,
            closest=closest,
            fixes=list(notes.fixes(problem, closest)) if closest and with_fixes else [],
            notes=[*notes.offload_notes(problems), *notes.answer_notes(problem, shown)],
            gap=gap,
            targets=targets,
            runs_on=[targets_that_run(legal_job(result.scenario)) for result in best],
            chance_fastest=chances_fastest(best),
            recommended=recommended,
            why_recommended=why_recommended,
            trials=trials,
            export_to=launchable.target_to_use(recommended, targets) if recommended else None,
            to=problem.to,
            changes=problem.changes,
            interrupted=interrupted,
        )


def _unsearched(problem: SearchProblem, fitting: list[Result], to: str, gap: float, interrupted: bool) -> Launchable:
    """For a target without a search of its own, which is most often because this one was for it."""
    if not problem.is_a_search_for(to):
        why_none = "The search was stopped before its turn." if interrupted else "It was not searched for."
        return launchable.best_among(fitting, to, why_none)
    if not fitting:
        return Launchable(None, why_none=launchable.NOTHING_FITS)
    return Launchable(fitting[0], gap, problem.changes)


def _or_a_faster(found: Launchable, problem: SearchProblem, fitting: list[Result], to: str) -> Launchable:
    """A target's own search stops at its gap, so the main one may have a faster layout that the target runs."""
    known = launchable.best_among(fitting, to, why_none="").result
    if known is None or (found.result and found.result.step.time_s <= known.step.time_s):
        return found
    return Launchable(known, found.gap, problem.changes)


def _tradeoff(results: list[Result], limits: Limits) -> list[Result]:
    """The Pareto front of step time and memory, fastest first, without the points that save little."""
    front = []
    for result in sorted(results, key=time_then_memory):
        if within(result, limits):
            front.append(result)
            limits = Limits(TRADEOFF_STEP * result.memory.needed_gib)
    return front
