"""The answers of `planner.search` and `planner.size`."""

from dataclasses import dataclass
from typing import Any

from planner.sim.result import Result
from planner.spec.scenario import FORMAT, Scenario

# The planner cannot order layouts whose step times differ by less. It is about the mean regret on measured sweeps.
TIE_MARGIN = 0.03
PROVEN_GAP = 0.03


def _dict_or_none(result: Result | None) -> dict[str, Any] | None:
    if result is None:
        return None
    return result.to_dict()


@dataclass(frozen=True)
class SearchResult:
    """What `planner.search` returns. `best` is empty if nothing fits, and then there are `closest` and `fixes`."""

    scenario: Scenario
    """The scenario without a layout."""
    limit_gib: float
    """A GPU's capacity less the headroom."""
    screened: int
    results: list[Result]
    """All the layouts that were simulated."""
    best: list[Result]
    tradeoff: list[Result]
    """From the winner on, each slower and smaller than the one before."""
    unexplored: int
    """The layouts that were not simulated, and whose lower bounds do not rule out that they would win."""
    own: Result | None
    """The scenario's own layout."""
    closest: Result | None
    """The layout that needs least memory, if nothing fits."""
    fixes: list[str]
    notes: list[str]
    gap: float = 0.0
    """The most, as a share of the winner's step, by which any layout of the space could be quicker."""

    @property
    def proven(self) -> bool:
        return self.gap <= PROVEN_GAP

    @property
    def simulated(self) -> int:
        return len(self.results)

    @property
    def too_close(self) -> int:
        """How many of `best`, after the first, are too close to it to call."""
        if not self.best:
            return 0
        winner, *others = self.best
        tie_s = winner.step.time_s * (1 + TIE_MARGIN)
        return sum(result.step.time_s <= tie_s for result in others)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "limit_gib": self.limit_gib,
            "screened": self.screened,
            "simulated": self.simulated,
            "unexplored": self.unexplored,
            "gap": self.gap,
            "proven": self.proven,
            "too_close": self.too_close,
            "fixes": self.fixes,
            "notes": self.notes,
            "best": [result.to_dict() for result in self.best],
            "tradeoff": [result.to_dict() for result in self.tradeoff],
            "own": _dict_or_none(self.own),
            "closest": _dict_or_none(self.closest),
        }


@dataclass(frozen=True)
class Sizing:
    """What `planner.size` returns. `result` is None if no GPU count meets the targets."""

    scenario: Scenario
    """The scenario without a layout."""
    days: float | None
    optimizer_time_s: float | None
    result: Result | None
    """The best layout on the fewest GPUs that fit and meet the targets."""
    smallest_mesh: int | None
    """The fewest GPUs for the degrees of the scenario's own layout, or else for those of `smallest_fit`."""
    mesh_degrees: dict[str, int]
    """Those degrees, where they are over 1."""
    smallest_fit: Result | None
    """The best layout on the fewest GPUs that fit, whatever the targets."""
    cheapest: Result | None
    """The layout that meets the targets in the fewest GPU-hours."""
    notes: list[str]

    @property
    def gpus(self) -> int | None:
        if self.result is None:
            return None
        return self.result.scenario.cluster.gpus

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "gpus": self.gpus,
            "days": self.days,
            "optimizer_time_s": self.optimizer_time_s,
            "smallest_mesh": self.smallest_mesh,
            "mesh_degrees": self.mesh_degrees,
            "notes": self.notes,
            "result": _dict_or_none(self.result),
            "smallest_fit": _dict_or_none(self.smallest_fit),
            "cheapest": _dict_or_none(self.cheapest),
        }
