"""The planner's own speed and memory against their targets. Run with `make bench` on an idle machine."""

import compileall
import os
import platform
import statistics
import subprocess
import sys
import time
import timeit

import planner
from planner.studies.accuracy.data.training_runs import read_runs

LOOP = "sum(i * i for i in range(10**6))"  # says how fast the machine is just now
MILLION = {"cluster.gpus": 2**20, "training.global_batch": 2**21}


def warm_s(scenario: planner.Scenario, repeats: int) -> float:
    planner.simulate(scenario)
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        planner.simulate(scenario)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def best_s(scenario: planner.Scenario) -> float:
    """The best of five, since the slowest of many single timings mostly measures the machine's worst moment."""
    return min(warm_s(scenario, 1) for _ in range(5))


def cold(overrides: dict[str, int]) -> tuple[float, float]:
    settings = [word for key, value in overrides.items() for word in ("--set", f"{key}={value}")]
    return command_cost("run", "composer-2.5", *settings)


def command_cost(*words: str) -> tuple[float, float]:
    """The median seconds and peak megabytes of the whole command, each time in a new process."""
    runs = []
    for _ in range(5):
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "planner", *words], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("the command failed")
        runs.append((time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)))
    return statistics.median(seconds for seconds, _ in runs), statistics.median(size for _, size in runs)


def main() -> None:
    compileall.compile_dir(planner.__path__[0], quiet=1)  # as pip does for a wheel
    (cold_s, cold_mb), (million_s, million_mb) = cold({}), cold(MILLION)  # first, while this process is still small
    composer_s = warm_s(planner.load("composer-2.5"), 21)
    scenarios = [run.scenario for run in read_runs()]
    times = [warm_s(scenario, 1) for scenario in scenarios]
    slowest = max(best_s(scenarios[i]) for i in sorted(range(len(times)), key=times.__getitem__)[-8:])
    tenfold = [planner.load(s.written, {"training.global_batch": 10 * s.training.global_batch}) for s in scenarios]
    longer = [warm_s(scenario, 1) for scenario in tenfold]
    ratios = sorted(long / short for short, long in zip(times, longer, strict=True))
    rows = [
        ("composer-2.5, warm (ms)", composer_s * 1000, 100),
        ("the command, cold (s)", cold_s, 1.5),
        ("the command, peak memory (MB)", cold_mb, 200),
        ("1,048,576 GPUs: warm time, ratio", warm_s(planner.load("composer-2.5", MILLION), 21) / composer_s, 2),
        ("1,048,576 GPUs: cold time, ratio", million_s / cold_s, 2),
        ("1,048,576 GPUs: memory, ratio", million_mb / cold_mb, 2),
        ("the median measured run (ms)", statistics.median(times) * 1000, 50),
        ("the slowest measured run (s)", slowest, 1),
        ("10 times the microbatches: all runs, ratio", sum(longer) / sum(times), 2),
        ("10 times the microbatches: median ratio", statistics.median(ratios), 2),
    ]
    print(f"Python {platform.python_version()} on {platform.machine()}, {os.cpu_count()} cores")
    print(f"A plain loop over a million squares: {1000 * min(timeit.repeat(LOOP, number=1)):.0f} ms")
    for name, value, target in rows:
        print(f"{name:<46}{value:>8.2f}  target {target:<5}{'' if value <= target else 'MISSED'}")
    over = sum(ratio > 2 for ratio in ratios)
    print(f"10 times the microbatches: {over} of {len(ratios)} runs over 2, the worst {ratios[-1]:.1f}")


if __name__ == "__main__":
    main()
