"""`search` and `size` for Kimi K2.5 on B300 against their targets. Run with `make bench` on an idle machine.

The argument is a Python that has llm-analysis.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from planner.studies.search.problem import SearchProblem
from planner.studies.search.screen import Limits


def command(*words: str) -> tuple[dict, float, float]:
    """The answer, the seconds and the peak megabytes (of its largest process) of a whole command."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "planner", *words, "--json"], stdout=subprocess.PIPE)
    answer = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the command failed")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return json.loads(answer), time.perf_counter() - start, megabytes


def screened_per_s() -> float:
    """From nothing cached, so the time includes pricing the ops. Layouts of pruned branches are not counted."""
    start = time.perf_counter()
    explorer = SearchProblem("composer-2.5", None, None)
    return explorer.hunt(512, Limits(explorer.memory_gib)).all.screened / (time.perf_counter() - start)


def main() -> None:
    searches = sorted((command("search", "composer-2.5") for _ in range(3)), key=lambda run: run[1])
    found, search_s, search_mb = searches[1]
    _, size_s, size_mb = command("size", "composer-2.5")
    _, days_s, days_mb = command("size", "composer-2.5", "--tokens", "1T", "--days", "30")
    longer, _, _ = command("search", "composer-2.5", "--budget", "600")
    gain = found["best"][0]["step"]["time_s"] / longer["best"][0]["step"]["time_s"] - 1
    if hasattr(os, "sched_setaffinity"):  # the two rates are for one core
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    theirs = float(subprocess.check_output([sys.argv[1], Path(__file__).with_name("llm_analysis_rate.py")]))
    ours = screened_per_s()
    print(f"three searches: {', '.join(f'{seconds:.1f} s' for _, seconds, _ in searches)}")
    print(f"{'layouts screened a second':<46}{ours:>10,.0f}  target 50,000 {'' if ours >= 50_000 else 'MISSED'}")
    print(f"{'llm-analysis, layouts a second':<46}{theirs:>10,.0f}")
    for name, value, target in (
        (f"search, {found['screened']:,} layouts screened: median (s)", search_s, 15),
        ("size (s)", size_s, 45),
        ("size, with a deadline (s)", days_s, 45),
        ("the most memory of those (MB)", max(search_mb, size_mb, days_mb), 1000),
        ("10 times the budget: the winner's gain (%)", 100 * gain, 2),
    ):
        print(f"{name:<46}{value:>10.2f}  target {target:<7}{'' if value <= target else 'MISSED'}")


if __name__ == "__main__":
    main()
