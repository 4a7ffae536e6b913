"""The answer of a comparison."""

from dataclasses import dataclass
from typing import Any

from planner.files.tree import Tree
from planner.sim.result import Result
from planner.spec.scenario import FORMAT


@dataclass(frozen=True)
class Alternative:
    """One column: a `result`, or the `error` that says why it has none.

    `settings` holds its values of the keys that differ within the case. `ratios` holds its `figures` over those of
    the case's baseline.
    """

    name: str
    result: Result | None
    error: str | None
    settings: Tree
    figures: dict[str, float]
    ratios: dict[str, float]

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "result"}


@dataclass(frozen=True)
class Case:
    """The alternatives under one set of conditions. `baseline` names the first that has a result."""

    name: str
    baseline: str | None
    alternatives: list[Alternative]


@dataclass(frozen=True)
class Comparison:
    """What `planner.compare` returns."""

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
        cases = [vars(case) | {"alternatives": [one.to_dict() for one in case.alternatives]} for case in self.cases]
        results = [result.to_dict() if result else None for result in self.results]
        return {"format": FORMAT, **vars(self), "cases": cases, "results": results}
