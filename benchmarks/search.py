"""`search` and `size` for Kimi K2.5 on B300 against their targets. Run with `make bench` on an idle machine.

The argument is a Python interpreter that has llm-analysis installed.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measure import run_command, show
from planner.studies.search.candidates import Limits

from planner.studies.search.problem import SearchProblem


def winner_time_s(search_json: bytes) -> float:
    return json.loads(search_json)["best"][0]["step"]["time_s"]


def whole_commands() -> None:
    search_costs = []
    for _ in range(3):
        cost, search_json = run_command("search", "composer-2.5", "--json")
        search_costs.append(cost)
    size, _ = run_command("size", "composer-2.5", "--json")
    deadline, _ = run_command("size", "composer-2.5", "--tokens", "1T", "--days", "30", "--json")
    _, longer_search_json = run_command("search", "composer-2.5", "--budget", "600", "--json")

    search_times_s = sorted(cost.time_s for cost in search_costs)
    screened = json.loads(search_json)["screened"]
    peak_mb = max(cost.peak_mb for cost in (*search_costs, size, deadline))
    gain = winner_time_s(search_json) / winner_time_s(longer_search_json) - 1
    print("three searches:", ", ".join(f"{time_s:.1f} s" for time_s in search_times_s))
    show(f"search, {screened:,} layouts screened: median (s)", statistics.median(search_times_s), at_most=15)
    show("size (s)", size.time_s, at_most=45)
    show("size, with a deadline (s)", deadline.time_s, at_most=45)
    show("the most memory of those (MB)", peak_mb, at_most=1000)
    show("10 times the budget: the winner's gain (%)", 100 * gain, at_most=2)


def screened_per_s() -> float:
    """Nothing is cached, so the time includes pricing the ops. Layouts of pruned branches are not counted."""
    start = time.perf_counter()
    problem = SearchProblem("composer-2.5", None, None)
    screened = problem.solver(512, Limits(problem.memory_gib)).candidates.screened
    return screened / (time.perf_counter() - start)


def rates_on_one_core(llm_analysis_python: str) -> None:
    if hasattr(os, "sched_setaffinity"):
        first_core = min(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {first_core})
    script = Path(__file__).with_name("llm_analysis_rate.py")
    llm_analysis_per_s = float(subprocess.check_output([llm_analysis_python, script]))
    show("layouts screened a second", screened_per_s(), at_least=50_000)
    show("llm-analysis, layouts a second", llm_analysis_per_s)


if __name__ == "__main__":
    whole_commands()
    rates_on_one_core(sys.argv[1])
