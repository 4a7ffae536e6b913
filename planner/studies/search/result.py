"""The answers of `planner.search` and `planner.size`."""

from dataclasses import dataclass
from typing import Any

from planner.sim.result import Result
from planner.spec.scenario import FORMAT, Scenario

CLOSE = 0.03  # about the mean regret on measured sweeps: the planner cannot order layouts that are closer


@dataclass(frozen=True)
class SearchResult:
    """What `planner.search` returns. `best` is empty if nothing fits, and then there are `closest` and `fixes`."""

    scenario: Scenario  # without a layout
    limit_gib: float  # capacity less headroom
    screened: int
    results: list[Result]  # all that were simulated
    best: list[Result]
    tradeoff: list[Result]  # from the winner on, each slower and smaller than the last
    unexplored: int  # layouts that were not simulated, and whose bounds do not rule out that they would win
    own: Result | None  # the scenario's own layout
    closest: Result | None
    fixes: list[str]
    notes: list[str]

    @property
    def simulated(self) -> int:
        return len(self.results)

    @property
    def too_close(self) -> int:
        """How many of `best`, after the first, are too close to it to call."""
        return sum(result.step.time_s <= self.best[0].step.time_s * (1 + CLOSE) for result in self.best[1:])

    def to_dict(self) -> dict[str, Any]:
        plain = ("limit_gib", "screened", "simulated", "unexplored", "too_close", "fixes", "notes")
        return {
            "format": FORMAT,
            **{key: getattr(self, key) for key in plain},
            **{key: [result.to_dict() for result in getattr(self, key)] for key in ("best", "tradeoff")},
            **{key: result and result.to_dict() for key, result in (("own", self.own), ("closest", self.closest))},
        }


@dataclass(frozen=True)
class Sizing:
    """What `planner.size` returns. `result` is None if no count meets the targets."""

    scenario: Scenario  # without a layout
    days: float | None
    optimizer_time_s: float | None
    result: Result | None  # on the fewest GPUs that fit and meet the targets
    smallest_mesh: int | None  # for the degrees of the scenario's own layout, or else of `smallest_fit`
    mesh_degrees: dict[str, int]  # those that are over 1
    smallest_fit: Result | None
    cheapest: Result | None  # the fewest GPU-hours, with the targets met
    notes: list[str]

    @property
    def gpus(self) -> int | None:
        return self.result.scenario.cluster.gpus if self.result else None

    def to_dict(self) -> dict[str, Any]:
        results = {key: getattr(self, key) for key in ("result", "smallest_fit", "cheapest")}
        return {
            "format": FORMAT,
            **{
                key: getattr(self, key)
                for key in ("gpus", "days", "optimizer_time_s", "smallest_mesh", "mesh_degrees", "notes")
            },
            **{key: result and result.to_dict() for key, result in results.items()},
        }
