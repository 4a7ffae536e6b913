"""The 80% interval of a step time. It widens with the step's reliance on the network and on the host."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from planner.sim.result import ThinSupport
from planner.spec.loading.profiles import shipped_table

INTERVALS_FILE = "scenarios/fitted/intervals.toml"
WIDER = 1.5  # assumed: no run can say how wrong the planner is where there are no runs
COMMUNICATION_ACCOUNTS = ("tp", "cp", "ep", "pp", "dp")


class Reliance(NamedTuple):
    """The shares of a step that rest on communication and on the host, each from 0 to 1."""

    network: float = 0.0
    host: float = 0.0


class HalfWidth(NamedTuple):
    """The interval's half-width in log: a base, and what a step that rests wholly on each of the two adds to it."""

    base: float
    network: float
    host: float

    def factor(self, reliance: Reliance, is_unmeasured: bool) -> float:
        """The interval runs from the estimate divided by this, to the estimate times this."""
        half_width = self.base + self.network * reliance.network + self.host * reliance.host
        if is_unmeasured:
            half_width *= WIDER
        return math.exp(half_width)


def shipped_half_width() -> HalfWidth:
    return HalfWidth(**shipped_table(INTERVALS_FILE)["half_width"])


def least_factor(thin: Iterable[ThinSupport]) -> float:
    """The half-width is fitted to all runs, so it would hide large errors on the few that are like this job."""
    return max((each.factor_80 for each in thin), default=1.0)


def reliance(time_s: float, breakdown_s: Mapping[str, float], link_busy_s: Mapping[str, float]) -> Reliance:
    """Exposed communication counts in full. Hidden communication counts by how full its link is.

    A link that is idle for most of the step can be much slower than predicted at no cost. One that is nearly always
    busy cannot.
    """
    exposed = sum(breakdown_s[account] for account in COMMUNICATION_ACCOUNTS) / time_s
    busy = min(1.0, max(link_busy_s.values()) / time_s)
    hidden = max(0.0, busy - exposed)
    return Reliance(network=exposed + hidden * busy, host=breakdown_s["host"] / time_s)


def warnings(unmeasured: Sequence[str]) -> Iterator[str]:
    if unmeasured:
        yield f"No published run has {', or '.join(unmeasured)}, so the interval is {WIDER} times as wide."
