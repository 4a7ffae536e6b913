"""The unit of work of a sweep or a comparison: one question about one scenario."""

import threading
from dataclasses import dataclass
from typing import Literal, assert_never

from planner.files.errors import ScenarioError
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.scenario import Scenario

Question = Literal["run", "search", "size"]
"""Simulate the scenario as it is, find its best layout, or find the fewest GPUs that it fits on."""

Answer = Result | str
"""A result, or the reason why there is none."""

# Held around each query on a Dask worker. Its threads would gain no speed, and would share every cache.
WORKER_LOCK = threading.Lock()


@dataclass(frozen=True)
class Query:
    """A question about a scenario that is already loaded, so that a worker needs none of the user's files."""

    question: Question
    scenario: Scenario


def perform(query: Query) -> Answer:
    """Answer the query. An illegal scenario gives its error message, and does not raise."""
    try:
        match query.question:
            case "run":
                return simulate(query.scenario)
            case "search":
                return _best_layout(query.scenario)
            case "size":
                return _smallest_cluster(query.scenario)
            case _:
                assert_never(query.question)
    except ScenarioError as error:
        return str(error)


def _best_layout(scenario: Scenario) -> Answer:
    """The best layout, or the one that comes closest if none fits."""
    from planner.studies.search.search import search

    found = search(scenario, top=1)
    if found.best:
        return found.best[0]
    return found.closest or "No layout is legal."


def _smallest_cluster(scenario: Scenario) -> Answer:
    from planner.studies.search.size import size

    return size(scenario).result or "It fits on no number of GPUs."
