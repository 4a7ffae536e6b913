"""The result of a comparison."""

from dataclasses import asdict, dataclass
from typing import Any

from planner.files.tree import Tree
from planner.sim.result import Result
from planner.spec.scenario import FORMAT
from planner.studies.step.difference import Difference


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
class Verdict:
    """The fastest alternative that fits, against the next best. `too_close` says that the planner cannot order them."""

    leader: str
    runner_up: str
    too_close: bool
    difference: Difference


@dataclass(frozen=True)
class Case:
    """The alternatives under one set of conditions. `baseline` names the first that has a result.

    There is a `verdict` if two have results and one fits. A `brief` case is shown by its verdict and layouts alone.
    """

    name: str
    baseline: str | None
    alternatives: list[Alternative]
    verdict: Verdict | None = None
    brief: bool = False

    @property
    def winner(self) -> str | None:
        """The alternative that is clearly the fastest, or the only one that runs."""
        if self.verdict:
            return None if self.verdict.too_close else self.verdict.leader
        return next((one.name for one in self.alternatives if one.result and one.result.fits), None)

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "baseline": self.baseline,
            "alternatives": [alternative.to_dict() for alternative in self.alternatives],
            "winner": self.winner,
            "verdict": asdict(self.verdict) if self.verdict else None,
            "brief": self.brief,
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
