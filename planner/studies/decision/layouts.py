"""The best launchable layout of each phase, and the export target that a candidate's programme runs on."""

from collections.abc import Mapping

from planner.spec.scenario import Scenario
from planner.studies.decision.result import OWN_CODE, Framework, Layout
from planner.studies.frameworks.limits import FRAMEWORKS
from planner.studies.search import launchable
from planner.studies.search.problem import SearchProblem
from planner.studies.search.result import Launchable
from planner.studies.search.search import best_layout
from planner.studies.step.lead import lead


def first_layout(scenario: Scenario) -> tuple[Layout, dict[str, Framework]]:
    """Search for every target. That of the scenario's stack is kept, unless another is clearly faster."""
    problem = SearchProblem(scenario, None, None)
    found = {to: launchable.best_for(problem, to) for to in FRAMEWORKS}
    frameworks = {
        to: Framework(one.result.step.time_s if one.result else None, one.proven, one.why_none)
        for to, one in found.items()
    }
    to = _target_to_use(scenario.stack.supports.limits_of or OWN_CODE, found)
    return (_layout(found[to], to) if to else _any_layout(scenario)), frameworks


def later_layout(scenario: Scenario, preferred: str | None) -> Layout:
    """On the target of the first layout, or else on the first other one that runs the phase."""
    problem = SearchProblem(scenario, None, None)
    for to in sorted(FRAMEWORKS, key=lambda to: to != preferred):
        found = launchable.best_for(problem, to)
        if found.result:
            return _layout(found, to)
    return _any_layout(scenario)


def _target_to_use(own: str, found: Mapping[str, Launchable]) -> str | None:
    results = {to: one.result for to, one in found.items() if one.result}
    if not results:
        return None
    fastest = min(results, key=lambda to: results[to].step.time_s)
    return own if own in results and lead(results[own], results[fastest]).too_close else fastest


def _layout(found: Launchable, to: str) -> Layout:
    assert found.result
    return Layout(found.result, to, found.gap, found.proven, found.changes)


def _any_layout(scenario: Scenario) -> Layout:
    """The best whether or not a target runs it, or else the one that comes closest to fitting."""
    found = best_layout(scenario)
    if found.best:
        return Layout(found.best[0], None, found.gap, found.proven, found.changes)
    assert found.closest, "a search raises if no layout is legal"
    return Layout(found.closest, None, gap=None, proven=False, changes=found.changes)
