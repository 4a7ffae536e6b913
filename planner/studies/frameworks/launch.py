"""What a framework will run for a plan. `nearest_plan.py` works it out, and `views/export.py` writes it."""

from dataclasses import dataclass

from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.sim.result import Result
from planner.studies.frameworks.unsupported import Unsupported

# These keys change what the model learns, and not only how fast, so the nearest plan keeps them if it can.
# The most important comes first.
NUMERICS_KEYS = (
    "optimizer.name",
    "training.mtp_layers",
    "training.lora_targets",
    "training.indexer_loss",
    "training.precision",
    "training.capacity_factor",
    "optimizer.per_head",
    "optimizer.fuse_gate_up",
)


@dataclass(frozen=True)
class Launch:
    """The user's plan beside the nearest one that a framework can express. They may be the same."""

    to: str
    """The framework's name."""
    unsupported: tuple[Unsupported, ...]
    """The parts of the user's plan that it cannot express."""
    job: Job
    """What it will run: the user's plan with `settings` laid over it."""
    settings: Tree
    original: Result
    """The result of the user's plan."""
    nearest: Result
    """The result of `job`."""
    same_attention: Result | None = None
    """`nearest` with the user's attention kernel, if that had to change: its cost can hide that of all the rest."""

    @property
    def slowdown(self) -> float:
        """How much longer the file's step is than the plan's, as a share of the plan's."""
        return self.nearest.step.time_s / self.original.step.time_s - 1
