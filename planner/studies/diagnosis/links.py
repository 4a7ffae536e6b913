"""How fast the links in nccl-tests logs are, against a system's curves."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from planner.spec.system import System
from planner.studies.accuracy.data.microbench import Bench, Timing
from planner.studies.accuracy.data.nccl_log import CollectiveRow
from planner.studies.accuracy.data.user_measurements import UserMeasurements
from planner.studies.accuracy.fit.user_curves import timings_by_curve
from planner.studies.diagnosis.result import LinkGap

LARGE_MIB = 32  # a smaller message measures latency more than bandwidth


class LinkTests:
    """The timings of large messages, by the slowest kind of link that they cross."""

    def __init__(self, rows: Sequence[CollectiveRow], system: System, notes: list[str]) -> None:
        self.timings: dict[str, list[Timing]] = defaultdict(list)
        large = [row for row in rows if row.bytes >= LARGE_MIB * 2**20]
        if rows and not large:
            notes.append(f"The nccl-tests logs were not used: they have no message of {LARGE_MIB} MiB or more.")
        if large:
            for curve in timings_by_curve(UserMeasurements(collectives=large), system, notes):
                self.timings[curve.name.partition(".")[0]] += curve.timings

    def against(self, system: System) -> list[LinkGap]:
        bench = Bench(system)
        return [
            LinkGap(link, len(timings), median(timing.predict(bench, 0) / timing.seconds for timing in timings))
            for link, timings in self.timings.items()
        ]
