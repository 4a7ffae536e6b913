"""What the benchmarks share: timing a whole command, and printing a figure beside its target."""

import os
import statistics
import subprocess
import sys
import time
from typing import NamedTuple


class CommandCost(NamedTuple):
    """The wall-clock time of a command, and the peak memory of its largest process."""

    time_s: float
    peak_mb: float


def run_command(*words: str) -> tuple[CommandCost, bytes]:
    """Run `planner WORDS` in a new process. Returns its cost and its standard output."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "planner", *words], stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    time_s = time.perf_counter() - start
    if status:
        sys.exit(f"`planner {' '.join(words)}` failed")
    peak_bytes = usage.ru_maxrss
    if sys.platform != "darwin":  # macOS counts bytes, and Linux KiB
        peak_bytes *= 1024
    return CommandCost(time_s, peak_bytes / 1e6), output


def median_cost(*words: str, repeats: int = 5) -> CommandCost:
    """The median time and the median memory of several runs of `planner WORDS`."""
    costs = [run_command(*words)[0] for _ in range(repeats)]
    return CommandCost(
        time_s=statistics.median(cost.time_s for cost in costs),
        peak_mb=statistics.median(cost.peak_mb for cost in costs),
    )


def show(label: str, value: float, at_most: float | None = None, at_least: float | None = None) -> None:
    """Print a figure with its target, if it has one, and MISSED if it is on the wrong side of it."""
    line = f"{label:<52}{value:>14,.2f}"
    if at_most is not None:
        line += _verdict(f"at most {at_most:,}", met=value <= at_most)
    if at_least is not None:
        line += _verdict(f"at least {at_least:,}", met=value >= at_least)
    print(line, flush=True)


def _verdict(target: str, met: bool) -> str:
    if met:
        return f"  target: {target}"
    return f"  target: {target}  MISSED"
