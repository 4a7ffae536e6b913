"""The three figures by which a search judges a layout, and limits on them."""

import math
from typing import NamedTuple

from planner.sim.result import Result


class Limits(NamedTuple):
    """The three metrics of a layout: memory on a GPU, step time and optimizer step time. Or a limit on each."""

    memory_gib: float
    time_s: float = math.inf
    update_s: float = math.inf


NO_LIMITS = Limits(math.inf)

# The rows of an array that has a value for each metric.
MEMORY, TIME, UPDATE = range(len(Limits._fields))


def needs(result: Result) -> Limits:
    """The tightest limits that a simulated layout meets."""
    return Limits(result.memory.judged_gib, result.step.time_s, result.optimizer.time_s)


def within(result: Result, limits: Limits) -> bool:
    return all(need <= limit for need, limit in zip(needs(result), limits, strict=True))


def time_then_memory(result: Result) -> tuple[float, float]:
    """The key that sorts layouts fastest first, and the smaller first of two that are as fast."""
    return result.step.time_s, result.memory.needed_gib
