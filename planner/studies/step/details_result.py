"""What the figures of a step need beyond its `Result`. `details.py` simulates it."""

from dataclasses import dataclass
from typing import NamedTuple

from planner.engine.record import Span
from planner.sim.lanes import Lane
from planner.sim.result import OptimizerStep


@dataclass(frozen=True)
class StepTimeline:
    """A lane for each simulated rank. A step that is too long to record has none, and `refusal` says why."""

    lanes: list[Lane]
    refusal: str = ""


class AtWidth(NamedTuple):
    """The job at one expert shard width."""

    step: OptimizerStep
    needed_gib: float
    fits: bool


@dataclass(frozen=True)
class OptimizerStudy:
    """The optimizer step alone."""

    spans: list[Span]  # of the rank that finishes last, counted from the start of the update
    by_expert_shard: dict[int, AtWidth]  # by the shard's width in GPUs; empty for a dense model


@dataclass(frozen=True)
class StepDetails:
    """Everything that a full report of one step draws beside the step's `Result`."""

    timeline: StepTimeline
    optimizer: OptimizerStudy
