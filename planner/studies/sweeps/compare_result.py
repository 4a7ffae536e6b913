"""The result of a comparison."""

from dataclasses import asdict, dataclass, field
from typing import Any

from planner.files.tree import Tree
from planner.sim.result import Result
from planner.spec.scenario import FORMAT
from planner.studies.programme.result import Plan
from planner.studies.serving.result import Serving
from planner.studies.step.difference import Difference
from planner.studies.step.lead import Lead
from planner.studies.sweeps.questions import Of


@dataclass(frozen=True)
class Alternative:
    """One column of a comparison: a `result`, or the `error` that says why it has none.

    `settings` holds its values of the keys that differ within the case. `figures` holds its headline metrics, and
    `ratios` each of them divided by the baseline's. `lead` has the doubt about the ratio of their step times. `gap`
    and `proven` are those of the search for its layout, if there was one, and `size_proven` says that every count
    under its fewest GPUs was ruled out. `why_no_effect` says why it is as fast as the baseline, if it is.

    A comparison of plans or of serving has an `answer` in place of the `result`, with any `obstacle` that keeps it from
    winning, and a `cost_lead` in place of the `lead`.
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
    why_no_effect: str | None = None
    answer: Plan | Serving | None = None
    obstacle: str | None = None
    cost_lead: Lead | None = None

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
            "why_no_effect": self.why_no_effect,
            "obstacle": self.obstacle,
            "cost_ratio_low": self.cost_lead.low if self.cost_lead else None,
            "cost_ratio_high": self.cost_lead.high if self.cost_lead else None,
            "chance_cheaper": self.cost_lead.chance_faster if self.cost_lead else None,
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
class CostVerdict:
    """The cheapest feasible plan or deployment. `lead` is its cost over the runner-up's, if there is one."""

    leader: str
    runner_up: str | None
    too_close: bool
    lead: Lead | None
    within_doubt: list[str]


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
    cost_verdict: CostVerdict | None = None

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
        """The alternative that is clearly the fastest or the cheapest, or the only one that runs."""
        if verdict := self.verdict or self.cost_verdict:
            return None if verdict.too_close else verdict.leader
        return next((one.name for one in self.alternatives if one.result and one.result.fits), None)

    def to_dict(self) -> dict[str, Any]:
        verdict = self.verdict or self.cost_verdict
        return {
            "name": self.name,
            "baseline": self.baseline,
            "alternatives": [alternative.to_dict() for alternative in self.alternatives],
            "winner": self.winner,
            "verdict": asdict(verdict) if verdict else None,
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
    of: Of = "run"

    @property
    def proven(self) -> bool | None:
        """Whether every search proved its layout or its count of GPUs. None if there were no searches."""
        if not (self.search or self.size):
            return None
        return not any(case.unproven or case.unproven_sizes for case in self.cases)

    @property
    def results(self) -> list[Result | Plan | Serving | None]:
        """Every alternative's result or answer, case by case."""
        return [one.result or one.answer for case in self.cases for one in case.alternatives]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `planner compare --json` prints them."""
        return {
            "format": FORMAT,
            "of": self.of,
            "description": self.description,
            "search": self.search,
            "proven": self.proven,
            "size": self.size,
            "cases": [case.to_dict() for case in self.cases],
            "assumed": self.assumed,
            "notes": self.notes,
            "results": [result.to_dict() if result else None for result in self.results],
        }
