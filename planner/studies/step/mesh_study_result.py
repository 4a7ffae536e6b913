"""Independent meshes against one shared mesh, by cluster size and micro-batch. `mesh_study.py` simulates it."""

from dataclasses import dataclass
from typing import NamedTuple

from planner.sim.result import Result
from planner.studies.step.difference import Difference
from planner.studies.step.lead import Lead, lead


class GridPoint(NamedTuple):
    gpus: int
    micro_batch: int
    global_batch: int


@dataclass(frozen=True)
class BestWidths:
    """One kind of mesh at its fastest shard widths that fit. If there are none, `problem` says why."""

    result: Result | None
    problem: str = ""
    too_large: Result | None = None  # at widths that would be faster, but need too much memory


@dataclass(frozen=True)
class MeshCell:
    """Both kinds of mesh at one point. `difference` is the faster against the slower, if both have a result.

    `width_speedup` is what independent meshes gain from two replica counts: their best against their best with one.
    The rest of their gain, or loss, comes from which GPUs form the groups.
    """

    point: GridPoint
    independent: BestWidths
    shared: BestWidths
    difference: Difference | None
    width_speedup: float | None

    @property
    def speedup(self) -> float | None:
        """Of independent meshes over the shared one."""
        if self.independent.result is None or self.shared.result is None:
            return None
        return self.shared.result.step.time_s / self.independent.result.step.time_s

    @property
    def lead(self) -> Lead | None:
        """The step time of independent meshes over that of the shared one."""
        if self.independent.result is None or self.shared.result is None:
            return None
        return lead(self.shared.result, self.independent.result)


@dataclass(frozen=True)
class MeshGrid:
    """`points` starts with the scenario's own, and `cells` has those of them that have been simulated so far."""

    points: list[GridPoint]
    cells: list[MeshCell]
    limit_gib: float

    @property
    def is_complete(self) -> bool:
        return len(self.cells) == len(self.points)
