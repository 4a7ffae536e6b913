"""The best layout that an export target runs as it is, and which layouts to launch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from planner.files.errors import ScenarioError
from planner.sim.result import Result
from planner.studies.frameworks.launchable import targets_that_run
from planner.studies.search import notes
from planner.studies.search.branch_and_bound import BranchAndBound
from planner.studies.search.limits import NO_LIMITS
from planner.studies.search.problem import SearchProblem
from planner.studies.search.result import Launchable, Trial
from planner.studies.step.lead import lead, recommend
from planner.studies.step.trials import MAX_TRIALS
from planner.workload.legality import legal_job

TARGET_BUDGET = 80  # where the user gives none: a layout beside the winner is not worth a long wait
NOTHING_FITS = "No layout that it runs fits."


class Attempt(NamedTuple):
    """The search on one of the stacks that stand for a target."""

    problem: SearchProblem
    solver: BranchAndBound

    @property
    def best_s(self) -> float:
        return self.solver.simulated.time_s(self.problem.limits)


def joint_gap(attempts: list[Attempt]) -> float:
    """The gap of the best layout of them all."""
    best_s = min(attempt.best_s for attempt in attempts)
    least_s = min(solver.frontier.least_time_s(problem.limits) for problem, solver in attempts)
    return max(0.0, 1 - least_s / best_s) if math.isfinite(best_s) else 0.0


def best_for(problem: SearchProblem, to: str, known: Sequence[Result] = ()) -> Launchable:
    """Search only the layouts that the target runs, on the stack that stands for it.

    `known` are results on that stack, which need not be simulated again.
    """
    attempts: list[Attempt] = []
    try:
        for on_its_stack in problem.for_target(to):
            to_beat_s = min((attempt.best_s for attempt in attempts), default=math.inf)
            solver = on_its_stack.solver(on_its_stack.scenario.cluster.gpus, on_its_stack.limits)
            solver.budget = on_its_stack.scenario.search.budget or TARGET_BUDGET
            offload = on_its_stack.scenario.training.offload
            for result in known:
                if result.scenario.training.offload == offload and to in targets_that_run(legal_job(result.scenario)):
                    solver.simulated.add(result)
            on_its_stack.seed(solver)
            solver.find_fastest(on_its_stack.limits, to_beat_s)
            attempts.append(Attempt(on_its_stack, solver))
    except ScenarioError as error:
        return Launchable(None, why_none=str(error))

    problem, solver = min(attempts, key=lambda attempt: attempt.best_s)
    for winner in solver.simulated.ranked(problem.limits):
        return Launchable(winner, joint_gap(attempts), problem.changes)
    unlimited = problem.solver(problem.scenario.cluster.gpus, NO_LIMITS)
    if unlimited.find_feasible(NO_LIMITS):
        return Launchable(None, changes=problem.changes, why_none=NOTHING_FITS)
    return Launchable(None, why_none=str(notes.no_legal_layout(problem, unlimited.tree.space)))


def best_among(results: list[Result], to: str, why_none: str) -> Launchable:
    """Without a search for the target: the first of some results that it runs."""
    for result in results:
        if to in targets_that_run(legal_job(result.scenario)):
            return Launchable(result)
    return Launchable(None, why_none=why_none)


def target_to_use(recommended: Result, targets: dict[str, Launchable]) -> str | None:
    """The scenario's own framework, or else the fastest. Another's lead has to be beyond the doubt to move a user."""
    results = {to: target.result for to, target in targets.items() if target.result}
    if not results:
        return None
    fastest = min(results, key=lambda to: results[to].step.time_s)
    own = recommended.scenario.stack.supports.limits_of
    return own if own in results and lead(results[own], results[fastest]).too_close else fastest


def what_to_launch(fitting: list[Result], targets: dict[str, Launchable]) -> tuple[Result, str, list[Trial]]:
    """The recommended layout, the reason, and the trials. If any layout can be exported as it is, a trial can."""
    advice = recommend(fitting)
    recommended = fitting[advice.index]
    trials = [Trial(fitting[trial.index], trial.settles) for trial in advice.trials]
    to = target_to_use(recommended, targets)
    exportable = targets[to].result if to else None
    if exportable and not any(to in targets_that_run(legal_job(trial.result.scenario)) for trial in trials):
        trials[MAX_TRIALS - 1 :] = [Trial(exportable, f"what {to} does with no code of your own")]
    return recommended, advice.why, trials
