"""The step time and the peak memory that a log supports. For each figure that it does not, a note says why."""

from statistics import median, quantiles
from typing import Any

from planner.spec.scenario import Scenario
from planner.studies.importing.log import Log
from planner.studies.importing.result import Timing

MIN_STEPS = 3  # after the first report, which holds the start-up
MIN_LATE_REPORTS = 3
MAX_QUARTILE_SPREAD = 0.25  # of the median


def measure(log: Log, scenario: Scenario, notes: list[str]) -> tuple[dict[str, Any], Timing | None]:
    timing = _timing(log, scenario, notes)
    if log.out_of_memory and not timing:
        notes.append("The run ran out of memory.")
        return {"fits": False}, None
    measured: dict[str, Any] = {"step_time_s": timing.median_s} if timing else {}
    if log.out_of_memory:
        notes.append("No peak memory: the run ran out of memory after these steps.")
        return measured, timing
    return measured | _peak_memory(log, scenario, notes), timing


def _timing(log: Log, scenario: Scenario, notes: list[str]) -> Timing | None:
    """The later half of the reports, since a run drifts while its caches warm and its router balances."""
    if not log.reports:
        notes.append("No step time: the log reports no step.")
        return None
    first, *steps = sorted(log.reports)
    batch = scenario.training.global_batch
    of_this_batch = [step for step in steps if log.reports[step].global_batch in (None, batch)]
    if steps and not of_this_batch:
        notes.append(f"No step time: no step in the log has the global batch of {batch:,}.")
        return None
    steps = [step for step in of_this_batch if not log.reports[step].skipped and log.reports[step].seconds > 1e-6]
    if not steps or steps[-1] - first < MIN_STEPS:
        notes.append(f"No step time: the log has fewer than {MIN_STEPS} whole steps after its first report.")
        return None
    late = steps[-max(MIN_LATE_REPORTS, len(steps) // 2) :]
    times = [log.reports[step].seconds for step in late]
    if len(times) == 1:
        notes.append("The step time is from a single report, which may hold some warm-up or a checkpoint.")
    cuts = quantiles(times * 2 if len(times) == 1 else times, n=20, method="inclusive")
    if cuts[14] - cuts[4] > MAX_QUARTILE_SPREAD * median(times):
        notes.append(f"No step time: the late steps are not steady, and take {min(times):.3g} to {max(times):.3g} s.")
        return None
    return Timing(round(median(times), 6), round(cuts[1], 6), round(cuts[17], 6), len(late), late[0], late[-1])


def _peak_memory(log: Log, scenario: Scenario, notes: list[str]) -> dict[str, float]:
    if not log.peaks:
        return {}
    skipped = [(step, report.skipped) for step, report in log.reports.items() if report.skipped]
    peaks = {
        rank: peak
        for rank, peak in log.peaks.items()
        if peak.reserved_gib > 0.01 and peak.step - sum(count for step, count in skipped if step <= peak.step) >= 2
    }
    most = max(peak.reserved_gib for peak in log.peaks.values())
    if not peaks:
        notes.append(
            f"No peak memory: the log's {most:.2f} GiB reserved is from the first step, before any forward pass has "
            "met the optimizer's state."
        )
        return {}
    pp = scenario.layout.pp
    stages = {rank * pp // scenario.cluster.gpus for rank in peaks}
    if pp > 1 and not stages.issuperset(range(pp)):
        notes.append(f"No peak memory: the log's {most:.2f} GiB reserved covers {len(stages)} of the {pp} stages.")
        return {}
    memory = {
        "allocated_gib": max(peak.allocated_gib or 0 for peak in peaks.values()),
        "reserved_gib": max(peak.reserved_gib for peak in peaks.values()),
    }
    return {key: round(gib, 2) for key, gib in memory.items() if gib > 0.01}
