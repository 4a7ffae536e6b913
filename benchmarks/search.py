"""`search` and `size` against their targets. Run with `make bench` on an idle machine.

The argument, if there is one, is a Python interpreter that has llm-analysis installed.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measure import run_command, show
from searched_jobs import search_measured_jobs

from planner.spec.loading.scenario import read_scenario
from planner.studies.search.search import best_layout


def whole_commands() -> None:
    searches = [run_command("search", "composer-2.5", "--json") for _ in range(3)]
    size, size_json = run_command("size", "composer-2.5", "--json")
    deadline, deadline_json = run_command("size", "composer-2.5", "--tokens", "1T", "--days", "30", "--json")

    search_times_s = sorted(cost.time_s for cost, _ in searches)
    found = json.loads(searches[0][1])
    gaps = [answer["gap"] for answer in (found, json.loads(size_json), json.loads(deadline_json))]
    print("three searches:", ", ".join(f"{time_s:.1f} s" for time_s in search_times_s))
    show(f"search, {found['screened']:,} layouts: median (s)", statistics.median(search_times_s), at_most=5)
    show("size (s)", size.time_s, at_most=8)
    show("size, with a deadline (s)", deadline.time_s)
    show("the largest gap of those (%)", 100 * max(gaps), at_most=3)
    show("the most memory of those (MB)", max(searches[0][0].peak_mb, size.peak_mb, deadline.peak_mb), at_most=500)


def rates_on_one_core(llm_analysis_python: str | None) -> None:
    """Nothing is cached, so the time includes pricing the ops. Layouts of pruned branches are not counted."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    start = time.perf_counter()
    found = best_layout(read_scenario("composer-2.5"))
    time_s = time.perf_counter() - start
    show("the proven winner alone, on one core (s)", time_s)
    show("layouts bounded a second", found.screened / time_s, at_least=50_000)
    if llm_analysis_python:
        script = Path(__file__).with_name("llm_analysis_rate.py")
        show("llm-analysis, layouts a second", float(subprocess.check_output([llm_analysis_python, script])))


if __name__ == "__main__":
    whole_commands()
    search_measured_jobs()
    rates_on_one_core(sys.argv[1] if len(sys.argv) > 1 else None)
