"""The result of a comparison."""

from dataclasses import asdict, dataclass, field
from typing import Any

from planner.files.tree import Tree
from planner.sim.result import Result
from planner.spec.scenario import FORMAT
from planner.studies.step.difference import Difference
from planner.studies.step.lead import Lead


@dataclass(frozen=True)
class Alternative:
    """One column of a comparison: a `result`, or the `error` that says why it has none.

    `settings` holds its values of the keys that differ within the case. `figures` holds its headline metrics, and
    `ratios` each of them divided by the baseline's. `lead` has the doubt about the ratio of their step times. `gap`
    and `proven` are those of the search for its layout, if there was one, and `size_proven` says that every count
    under its fewest GPUs was ruled out.
    """

    name: str
    result: Result | None
    error: str | None
    settings: Tree
    figures: dict[str, float]
    ratios: dict[str, float]
    lead: Lead | None = None
    gap: float | None = None
    proven: bool | None = None
    size_proven: bool | None = None

    @property
    def time_ratio_low(self) -> float | None:
        return self.lead.low if self.lead else None

    @property
    def time_ratio_high(self) -> float | None:
        return self.lead.high if self.lead else None

    @property
    def chance_faster(self) -> float | None:
        """That its step is shorter than the baseline's."""
        return self.lead.chance_faster if self.lead else None

    def to_dict(self) -> dict[str, Any]:
        """Plain values, without the result, which the comparison lists separately."""
        return {
            "name": self.name,
            "error": self.error,
            "settings": self.settings,
            "figures": self.figures,
            "ratios": self.ratios,
            "time_ratio_low": self.time_ratio_low,
            "time_ratio_high": self.time_ratio_high,
            "chance_faster": self.chance_faster,
            "gap": self.gap,
            "proven": self.proven,
            "size_proven": self.size_proven,
        }


@dataclass(frozen=True)
class Verdict:
    """The fastest alternative that fits, against the next best. `lead` is its GPU time for a token over that one's.

    `too_close` says that the planner cannot name a winner. Then some others are `within_doubt` of the leader, or
    `within_gap`: they would be, in the quickest layouts that their searches did not rule out.
    """

    leader: str
    runner_up: str
    too_close: bool
    difference: Difference
    lead: Lead
    within_doubt: list[str] = field(default_factory=list)
    within_gap: list[str] = field(default_factory=list)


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
    def unproven(self) -> list[Alternative]:
        """Those whose searches ended before they had proven a layout."""
        return [alternative for alternative in self.alternatives if alternative.proven is False]

    @property
    def unproven_sizes(self) -> list[Alternative]:
        """Those that might fit on fewer GPUs than were found."""
        return [alternative for alternative in self.alternatives if alternative.size_proven is False]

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
    def proven(self) -> bool | None:
        """Whether every search proved its layout or its count of GPUs. None if there were no searches."""
        if not (self.search or self.size):
            return None
        return not any(case.unproven or case.unproven_sizes for case in self.cases)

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
            "proven": self.proven,
            "size": self.size,
            "cases": [case.to_dict() for case in self.cases],
            "assumed": self.assumed,
            "notes": self.notes,
            "results": [result.to_dict() if result else None for result in self.results],
        }
