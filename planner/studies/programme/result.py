"""The answer of `planner plan`. docs/programmes.md gives the meaning of each key."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from planner.sim.result import Result
from planner.spec.scenario import FORMAT, Scenario
from planner.studies.programme.exposure import Exposure
from planner.studies.programme.rl.result import RlPhase


@dataclass(frozen=True, kw_only=True)
class Totals:
    """The figures that a phase and a whole plan both have.

    Hours, cost and energy are those of the median run; `goodput` and `stops` are means. The percentiles are over
    the failures, and `_low` and `_high` are the median at each end of the step time's 80% interval. A run that never
    finishes has None for all that depends on its length.
    """

    fits: bool
    finishes: bool
    days_ideal: float
    days_p10: float | None
    days_p50: float | None
    days_p90: float | None
    days_low: float | None
    days_high: float | None
    goodput: float
    stops: float | None
    gpu_hours: float | None
    cost_usd: float | None
    cost_p90_usd: float | None
    cost_low_usd: float | None
    cost_high_usd: float | None
    energy_mwh: float | None
    peak_power_kw: float
    gpus: int
    nodes: int
    racks: int
    spare_nodes: int

    def figures(self) -> dict[str, Any]:
        """The fields above by name, without those that a subclass adds."""
        return {figure.name: getattr(self, figure.name) for figure in fields(Totals)}


@dataclass(frozen=True)
class Recovery:
    """How often a phase fails, and how it recovers."""

    mode: str  # what really happens: a job of one replica restarts whatever was asked
    replica_gpus: int
    stops_per_day: float
    restart_s: float  # with the loading of the state


@dataclass(frozen=True)
class Checkpointing:
    """The size of a phase's checkpoints, how often they are saved, and how long a save takes."""

    bytes: int
    storage_gb_per_s: float
    interval_s: float
    stall_s: float  # for which a save stops training
    write_s: float  # for which its write goes on in the background


@dataclass(frozen=True, kw_only=True)
class Phase(Totals):
    """One phase of a plan."""

    name: str
    steps: int
    step_s: float
    tokens: int
    time_shares: dict[str, float]
    recovery: Recovery
    checkpoint: Checkpointing
    assumed: list[str]
    warnings: list[str]
    scenario: Scenario = field(repr=False)
    result: Result = field(repr=False)
    rl: RlPhase | None = field(repr=False)
    exposure: Exposure = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        tree = {
            "name": self.name,
            **self.figures(),
            "steps": self.steps,
            "step_s": self.step_s,
            "tokens": self.tokens,
            "time_shares": self.time_shares,
            "recovery": asdict(self.recovery),
            "checkpoint": asdict(self.checkpoint),
            "assumed": self.assumed,
            "warnings": self.warnings,
        }
        if self.rl:
            tree["rl"] = self.rl.to_dict()
        tree["result"] = self.result.to_dict()
        return tree


@dataclass(frozen=True, kw_only=True)
class Plan(Totals):
    """What `planner.plan` returns. The phases run one after another, so the sizes are those of the largest."""

    phases: list[Phase]
    warnings: list[str]
    scenario: Scenario = field(repr=False)
    ends_days: list[tuple[float, float, float]] = field(repr=False)
    """The 10th, 50th and 90th percentile of when each phase ends, up to the first that does not."""

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `planner plan --json` prints them."""
        written = {section: table for section, table in self.scenario.written.items() if table}
        return {
            "format": FORMAT,
            **self.figures(),
            "warnings": self.warnings,
            "phases": [phase.to_dict() for phase in self.phases],
            "scenario": written,
        }
