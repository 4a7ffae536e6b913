"""What a framework will run for a plan."""

from dataclasses import dataclass

from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.sim.result import Result
from planner.studies.frameworks.unsupported import Unsupported

NUMERICS = (
    "optimizer.name",
    "training.mtp_layers",
    "training.precision",
    "optimizer.per_head",
    "optimizer.fuse_gate_up",
)


@dataclass(frozen=True)
class Launch:
    """`job` is what the target will run: the plan with `settings` laid over it. `nearest` is its result.

    Another attention kernel can hide the cost of every other change, so `same_attention` is `nearest` with the plan's.
    """

    gaps: tuple[Unsupported, ...]
    job: Job
    settings: Tree
    original: Result
    nearest: Result
    same_attention: Result | None = None
