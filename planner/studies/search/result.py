"""The answers of `planner.search` and `planner.size`."""

from dataclasses import dataclass, field
from typing import Any

from planner.sim.result import Result
from planner.spec.scenario import FORMAT, Scenario
from planner.spec.search import PROVEN_GAP
from planner.studies.step.lead import lead


def _dict_or_none(result: Result | None) -> dict[str, Any] | None:
    if result is None:
        return None
    return result.to_dict()


@dataclass(frozen=True)
class Launchable:
    """The best layout that an export target runs as it is, on the stack that stands for that target."""

    result: Result | None
    gap: float | None = None
    """As a search's, among the layouts that the target runs. None if they were not searched."""
    changes: tuple[str, ...] = ()
    """What had to change in the scenario, beside the layout."""
    why_none: str | None = None

    @property
    def proven(self) -> bool:
        return self.gap is not None and self.gap <= PROVEN_GAP

    def to_dict(self) -> dict[str, Any]:
        """Without the result, which the answer has under `launchable`."""
        return {"gap": self.gap, "proven": self.proven, "changes": list(self.changes), "why_none": self.why_none}


@dataclass(frozen=True)
class Trial:
    """A layout that is worth a short real run, and a phrase for what that run would settle."""

    result: Result
    settles: str

    def to_dict(self) -> dict[str, Any]:
        return {"settles": self.settles, "result": self.result.to_dict()}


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
    targets: dict[str, Launchable] = field(default_factory=dict)
    """By export target."""
    runs_on: list[list[str]] = field(default_factory=list)
    """Beside `best`: the export targets that run each as it is."""
    chance_fastest: list[float] = field(default_factory=list)
    """Beside `best`: the chance that each is really the fastest of them."""
    recommended: Result | None = None
    """The winner, unless a layout that is too close to call is better measured."""
    why_recommended: str = ""
    trials: list[Trial] = field(default_factory=list)
    export_to: str | None = None
    """The export target whose layout to launch: the stack's own framework, unless another is clearly faster."""
    to: str | None = None
    """The export target whose layouts alone were searched."""
    changes: tuple[str, ...] = ()
    """What had to change in the scenario for that target, or else for the stack's own framework."""
    interrupted: bool = False

    @property
    def proven(self) -> bool:
        return self.gap <= PROVEN_GAP

    @property
    def launchable(self) -> dict[str, Result | None]:
        """By export target, the best layout that it runs as it is."""
        return {to: target.result for to, target in self.targets.items()}

    @property
    def simulated(self) -> int:
        return len(self.results)

    @property
    def too_close(self) -> int:
        """How many of `best`, after the first, are too close to it to call."""
        if not self.best:
            return 0
        winner, *others = self.best
        return sum(lead(winner, result).too_close for result in others)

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
            "chance_fastest": self.chance_fastest,
            "runs_on": self.runs_on,
            "launchable": {to: _dict_or_none(result) for to, result in self.launchable.items()},
            "targets": {to: target.to_dict() for to, target in self.targets.items()},
            "recommended": _dict_or_none(self.recommended),
            "why_recommended": self.why_recommended,
            "trials": [trial.to_dict() for trial in self.trials],
            "export_to": self.export_to,
            "to": self.to,
            "changes": list(self.changes),
            "interrupted": self.interrupted,
        }


class SearchInterrupted(KeyboardInterrupt):
    """Ctrl-C, once a search had some layout that fits."""

    def __init__(self, found: SearchResult) -> None:
        super().__init__()
        self.found = found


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
    gap: float = 0.0
    """The largest of the gaps of the searches that gave those layouts."""
    unsettled: list[int] = field(default_factory=list)
    """The GPU counts under the answer on which no layout was found, though the bounds leave room for one."""
    interrupted: bool = False

    @property
    def proven(self) -> bool:
        return self.gap <= PROVEN_GAP and not self.unsettled and not self.interrupted

    @property
    def gpus(self) -> int | None:
        if self.result is None:
            return None
        return self.result.scenario.cluster.gpus

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "gpus": self.gpus,
            "gap": self.gap,
            "unsettled": self.unsettled,
            "proven": self.proven,
            "days": self.days,
            "optimizer_time_s": self.optimizer_time_s,
            "smallest_mesh": self.smallest_mesh,
            "mesh_degrees": self.mesh_degrees,
            "notes": self.notes,
            "result": _dict_or_none(self.result),
            "smallest_fit": _dict_or_none(self.smallest_fit),
            "cheapest": _dict_or_none(self.cheapest),
            "interrupted": self.interrupted,
        }


class SizingInterrupted(KeyboardInterrupt):
    """Ctrl-C, once some GPU count fitted."""

    def __init__(self, found: Sizing) -> None:
        super().__init__()
        self.found = found
