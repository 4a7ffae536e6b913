"""A step's timeline as data: a lane of spans and memory for each simulated rank."""

from typing import NamedTuple

from planner.engine.record import Record

OPTIMIZER_ACCOUNT = "optimizer"
OPTIMIZER_STREAM = "optimizer"
PASS_STREAM = "schedule"  # it has one span for each forward or backward pass
LAYER_STREAM = "layers"  # and this one for each block of a pass whose ops are recorded


class Lane(NamedTuple):
    name: str
    record: Record
    stage: int
