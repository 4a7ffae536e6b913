"""Newton-Schulz and whole Muon steps, held against published timings."""

import re
import statistics
from functools import partial
from pathlib import Path

import pytest

import planner
from planner.machine.kernels import Kernels
from planner.spec.loading.profiles import shipped_table
from planner.studies.accuracy.data.microbench import Bench, Timing
from planner.studies.accuracy.data.muon_timings import kernel_timings, ratio_timings
from planner.workload.muon import ns_flops

MANUAL = Path(__file__).parent.parent / "docs/hardware.md"


def system_named(name):
    return planner.load("one-node", {"cluster.system": name}).system


def both_variants(source):
    return kernel_timings(source, "standard") + kernel_timings(source, "symmetric")


# By the label of its row in the manual: the timings, and the largest mean error that is acceptable.


def step_timings():
    data = shipped_table("hardware/microbench/muon-steps.toml")

    def predict(overrides, *_):
        return planner.simulate(planner.load(data["scenario"], overrides)).optimizer.time_s

    system = data["scenario"]["cluster"]["system"]
    return [Timing(system, step["time_ms"] / 1000, partial(predict, step["set"])) for step in data["step"]]


COMPARISONS = {
    "H100, standard": (kernel_timings("dao", "standard"), 0.08),
    "H800 and A100, one product: ratio": (ratio_timings("flash-muon"), 0.12),
    "H800 and A100, one product: times": (both_variants("flash-muon"), 0.25),
    "GB300: times": (both_variants("megatron"), 0.1),
    "GB300: ratio": (ratio_timings("megatron"), 0.05),
    "Paddle: ratio": (ratio_timings("paddle"), 0.08),
    "Paddle: times, if on a B200": (both_variants("paddle"), 0.08),
    "torchtitan: ratio": (ratio_timings("torchtitan"), 0.15),
    "whole steps on 8 H200": (step_timings(), 0.2),
}


@pytest.mark.parametrize("label", COMPARISONS)
def test_the_published_timings_are_met_as_the_manual_says(label):
    timings, limit = COMPARISONS[label]
    errors = [timing.predict(Bench(system_named(timing.system)), 0) / timing.seconds - 1 for timing in timings]
    mean, worst = statistics.fmean(map(abs, errors)), max(errors, key=abs)
    assert mean < limit

    (row,) = (line for line in MANUAL.read_text().splitlines() if line.startswith(f"| {label} |"))
    assert f"| {len(timings)} |" in row
    documented = [float(number) / 100 for number in re.findall(r"([-+]?[\d.]+)%", row)]
    assert documented == pytest.approx([mean, worst], abs=0.015)


def test_a_large_symmetric_iteration_on_a_square_matrix_takes_two_thirds_of_the_time():
    """Two of its three equal products are halved."""
    system = system_named("b300")
    equal_rates = system.curves.model_copy(update={"ns_standard": 1.0, "ns_symmetric": 1.0})
    kernels, n = Kernels(system.model_copy(update={"curves": equal_rates})), 2**17
    standard_s = kernels.newton_schulz_s(n, n, 1, ns_flops(n, n, 1, "standard"), symmetric=False)
    symmetric_s = kernels.newton_schulz_s(n, n, 1, ns_flops(n, n, 1, "symmetric"), symmetric=True)
    assert symmetric_s / standard_s == pytest.approx(2 / 3, rel=0.01)
