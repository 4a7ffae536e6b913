"""The unit of work of a sweep or a comparison: one question about one scenario."""

import threading
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, assert_never

from planner.files.errors import ScenarioError
from planner.files.tree import Tree
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.scenario import Scenario
from planner.studies.programme.result import Plan
from planner.studies.serving.result import Serving
from planner.studies.sweeps.grid import leaf_keys
from planner.studies.sweeps.questions import Of

Question = Literal["run", "search", "size", "plan", "inference", "inference --search"]
"""Each is named as the command that asks it."""

Answer = Result | Plan | Serving | str
"""A result, or the reason why there is none."""

# Held around each query on a Dask worker. Its threads would gain no speed, and would share every cache.
WORKER_LOCK = threading.Lock()


@dataclass(frozen=True)
class Query:
    """A question about a scenario that is already loaded, so that a worker needs none of the user's files."""

    question: Question
    scenario: Scenario
    overrides: Tree = field(default_factory=dict)
    """Those that the scenario was read with. A plan warns of any that miss a phase, and a serving search holds them."""


class Reply(NamedTuple):
    """An answer, and how sure the search for it is. Without a search, or if no layout fits, both are None."""

    answer: Answer
    gap: float | None = None
    """Of the search for the best layout."""
    proven: bool | None = None
    """That the layout is the best, or that the GPUs are the fewest."""


def question_for(of: Of, search: bool) -> Question:
    if not search:
        return of
    return "inference --search" if of == "inference" else "search"


def perform(query: Query) -> Reply:
    """Answer the query. An illegal scenario gives its error message, and does not raise."""
    try:
        match query.question:
            case "run":
                return Reply(simulate(query.scenario))
            case "search":
                return _best_layout(query.scenario)
            case "size":
                return _smallest_cluster(query.scenario)
            case "plan":
                return _plan(query)
            case "inference":
                return _serving(query)
            case "inference --search":
                return _cheapest_serving(query)
            case _:
                assert_never(query.question)
    except ScenarioError as error:
        return Reply(str(error))


def _plan(query: Query) -> Reply:
    from planner.studies.programme.plan import plan_scenario

    return Reply(plan_scenario(query.scenario, query.overrides))


def _serving(query: Query) -> Reply:
    from planner.studies.serving.inference import serve

    return Reply(serve(query.scenario))


def _cheapest_serving(query: Query) -> Reply:
    """A key that was overridden is held, as in `planner inference --search`."""
    from planner.studies.serving.search import search_scenario

    return Reply(search_scenario(query.scenario, leaf_keys(query.overrides), top=1).featured)


def _best_layout(scenario: Scenario) -> Reply:
    """The best layout, or the one that comes closest if none fits."""
    from planner.studies.search.search import best_layout

    found = best_layout(scenario)
    if found.best:
        return Reply(found.best[0], found.gap, found.proven)
    return Reply(found.closest or "No layout is legal.")


def _smallest_cluster(scenario: Scenario) -> Reply:
    """Only the count is asked for, so the gaps of its layouts do not matter."""
    from planner.studies.search.size import size

    sizing = size(scenario)
    return Reply(sizing.result or "It fits on no number of GPUs.", proven=not sizing.unsettled)
