"""The speed and memory of start-up and of one simulation. Run with `make bench` on an idle machine."""

import compileall
import os
import platform
import statistics
import time
import timeit

from measure import median_cost, show

import planner
from planner.studies.accuracy.data.training_runs import read_runs

REFERENCE_LOOP = "sum(i * i for i in range(10**6))"  # its time lets figures from different machines be compared
MILLION_GPUS = {"cluster.gpus": 2**20, "training.global_batch": 2**21}


def warm_time_s(scenario: planner.Scenario, repeats: int = 1) -> float:
    """The median time of a simulation in this process, after one that fills the caches."""
    planner.simulate(scenario)
    times_s = []
    for _ in range(repeats):
        start = time.perf_counter()
        planner.simulate(scenario)
        times_s.append(time.perf_counter() - start)
    return statistics.median(times_s)


def start_up() -> None:
    show("planner --version (s)", median_cost("--version", repeats=11).time_s, at_most=0.15)
    show("planner --help (s)", median_cost("--help", repeats=11).time_s, at_most=0.4)
    show("planner run --help (s)", median_cost("run", "--help", repeats=11).time_s, at_most=0.4)


def cold_command() -> None:
    settings = [f"--set={key}={value}" for key, value in MILLION_GPUS.items()]
    shipped = median_cost("run", "composer-2.5")
    million = median_cost("run", "composer-2.5", *settings)
    show("planner run composer-2.5, cold (s)", shipped.time_s, at_most=1.5)
    show("planner run composer-2.5, peak memory (MB)", shipped.peak_mb, at_most=200)
    show("1,048,576 GPUs: cold time, ratio", million.time_s / shipped.time_s, at_most=2)
    show("1,048,576 GPUs: memory, ratio", million.peak_mb / shipped.peak_mb, at_most=2)


def warm_simulation() -> None:
    shipped_s = warm_time_s(planner.load("composer-2.5"), repeats=21)
    million_s = warm_time_s(planner.load("composer-2.5", MILLION_GPUS), repeats=21)
    show("composer-2.5, warm (ms)", shipped_s * 1000, at_most=60)
    show("1,048,576 GPUs: warm time, ratio", million_s / shipped_s, at_most=2)


def measured_runs() -> None:
    scenarios = [run.scenario for run in read_runs()]
    times_s = [warm_time_s(scenario) for scenario in scenarios]
    show("the median measured run (ms)", statistics.median(times_s) * 1000, at_most=50)
    show("the slowest measured run (s)", slowest_time_s(scenarios, times_s), at_most=1)

    tenfold_times_s = [warm_time_s(with_tenfold_batch(scenario)) for scenario in scenarios]
    ratios = [tenfold_s / time_s for time_s, tenfold_s in zip(times_s, tenfold_times_s, strict=True)]
    show("10 times the microbatches: all runs, ratio", sum(tenfold_times_s) / sum(times_s), at_most=2)
    show("10 times the microbatches: median ratio", statistics.median(ratios), at_most=2)
    over_two = [ratio for ratio in ratios if ratio > 2]
    print(f"10 times the microbatches: {len(over_two)} of {len(ratios)} runs over 2, the worst {max(ratios):.1f}")


def slowest_time_s(scenarios: list[planner.Scenario], times_s: list[float]) -> float:
    """Time the eight slowest again, each as the best of five: the largest of many single timings is mostly noise."""
    fastest_first = sorted(range(len(scenarios)), key=lambda index: times_s[index])
    best_times_s = []
    for index in fastest_first[-8:]:
        best_times_s.append(min(warm_time_s(scenarios[index]) for _ in range(5)))
    return max(best_times_s)


def with_tenfold_batch(scenario: planner.Scenario) -> planner.Scenario:
    return planner.load(scenario.written, {"training.global_batch": 10 * scenario.training.global_batch})


def main() -> None:
    compileall.compile_dir(planner.__path__[0], quiet=1)  # as pip does for a wheel
    loop_s = min(timeit.repeat(REFERENCE_LOOP, number=1))
    print(f"Python {platform.python_version()} on {platform.machine()}, {os.cpu_count()} cores")
    print(f"A plain loop over a million squares: {1000 * loop_s:.0f} ms")
    start_up()
    cold_command()  # before this process grows, since a child's peak memory starts from its parent's
    warm_simulation()
    measured_runs()


if __name__ == "__main__":
    main()
