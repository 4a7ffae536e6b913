"""A step's timeline as data: a lane of spans and memory for each simulated rank."""

from typing import NamedTuple

from planner.engine.record import Record

OPTIMIZER_ACCOUNT = "optimizer"


OPTIMIZER_STREAM = "optimizer"


class Lane(NamedTuple):
    name: str
    record: Record
