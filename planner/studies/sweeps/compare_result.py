"""The result of a comparison."""

from dataclasses import dataclass
from typing import Any

from planner.files.tree import Tree
from planner.sim.result import Result
from planner.spec.scenario import FORMAT


@dataclass(frozen=True)
class Alternative:
    """One column of a comparison: a `result`, or the `error` that says why it has none.

    `settings` holds its values of the keys that differ within the case. `figures` holds its headline metrics, and
    `ratios` each of them divided by the baseline's.
    """

    name: str
    result: Result | None
    error: str | None
    settings: Tree
    figures: dict[str, float]
    ratios: dict[str, float]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, without the result, which the comparison lists separately."""
        return {
            "name": self.name,
            "error": self.error,
            "settings": self.settings,
            "figures": self.figures,
            "ratios": self.ratios,
        }


@dataclass(frozen=True)
class Case:
    """The alternatives under one set of conditions. `baseline` names the first that has a result."""

    name: str
    baseline: str | None
    alternatives: list[Alternative]

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "baseline": self.baseline,
            "alternatives": [alternative.to_dict() for alternative in self.alternatives],
        }


@dataclass(frozen=True)
class Comparison:
    """What `planner.compare` returns. `assumed` lists the keys whose values the scenarios mark as assumptions."""

    description: str
    search: bool
    size: bool
    cases: list[Case]
    assumed: list[str]
    notes: list[str]

    @property
    def results(self) -> list[Result | None]:
        """Every alternative's result, case by case."""
        return [alternative.result for case in self.cases for alternative in case.alternatives]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `planner compare --json` prints them."""
        return {
            "format": FORMAT,
            "description": self.description,
            "search": self.search,
            "size": self.size,
            "cases": [case.to_dict() for case in self.cases],
            "assumed": self.assumed,
            "notes": self.notes,
            "results": [result.to_dict() if result else None for result in self.results],
        }
