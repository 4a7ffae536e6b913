"""Logs of nccl-tests that were run with NCCL_TESTS_SPLIT, in which several groups run side by side."""

import pytest

import planner
from planner.studies.accuracy.data.microbench import Bench
from planner.studies.accuracy.data.user_measurements import read_measurements
from planner.studies.accuracy.fit import curves
from planner.studies.accuracy.fit.user_curves import USER_SYSTEM, timings_by_curve


def log(ranks, per_host, group_of, algbw_gb_per_s=60.0):
    lines = ["# Collective test starting: all_gather_perf"]
    for rank in range(ranks):
        host, device = divmod(rank, per_host)
        lines.append(
            f"#  Rank {rank:2} Group {group_of(rank):2} Pid 7 on node{host} device {device} [0x1b] NVIDIA H100"
        )
    for size in (2**28, 2**30, 2**32, 2**33):
        timing = f"{size / algbw_gb_per_s / 1000:.1f} {algbw_gb_per_s:.2f} 1.00 0"
        lines.append(f"{size} {size // 16} float none -1 {timing} {timing}")
    return "\n".join(lines) + "\n"


def read(tmp_path, text):
    path = tmp_path / "split.log"
    path.write_text(text)
    return read_measurements([path])


def system_named(name):
    return planner.load("one-node", {"cluster.system": name}).system


@pytest.mark.parametrize(
    ("group_of", "gpus", "per_host", "curve"),
    [
        (lambda rank: 0, 32, 8, "network.ring"),
        (lambda rank: rank % 8, 4, 1, "network.ring"),
        (lambda rank: rank % 2, 16, 4, "network.ring"),
        (lambda rank: rank // 8, 8, 8, "nvlink.ring"),
    ],
)
def test_a_row_is_that_of_one_group(tmp_path, group_of, gpus, per_host, curve):
    measurements = read(tmp_path, log(32, 8, group_of))
    assert {(row.gpus, row.per_host) for row in measurements.collectives} == {(gpus, per_host)}
    assert [found.name for found in timings_by_curve(measurements, system_named("h100"), [])] == [curve]
    assert any("side by side" in note for note in measurements.notes) == (gpus < 32)


def test_a_group_on_each_rail_fits_its_bus_bandwidth_over_the_line_rate(tmp_path):
    bus_gb_per_s, line_gb_per_s = 45, 50
    measurements = read(tmp_path, log(32, 8, lambda rank: rank % 8, algbw_gb_per_s=bus_gb_per_s * 4 / 3))
    system = system_named("h100")
    (ring,) = timings_by_curve(measurements, system, [])
    fit = curves.fit({USER_SYSTEM: system}, ring.keys, ring.timings)
    assert fit.values["network.ring.efficiency"] == pytest.approx(bus_gb_per_s / line_gb_per_s, abs=0.03)


def test_a_group_that_skips_hosts_has_fewer_ranks_in_a_rack(tmp_path):
    """Every eighth GPU of two racks is 16 ranks with 8 in each rack, though 16 hosts would fit in one."""
    system = system_named("gb200")
    (ring,) = timings_by_curve(read(tmp_path, log(128, 4, lambda rank: rank % 8)), system, [])
    assert ring.name == "network.ring"
    assert ring.timings[-1].predict(Bench(system), 0) > 2**33 * 15 / 16 / 8 / 50e9


@pytest.mark.parametrize(
    ("group_of", "message"), [(lambda rank: rank % 3, "3 groups that differ"), (lambda rank: rank, "on 1 GPUs")]
)
def test_unequal_groups_and_groups_of_one_are_left_out(tmp_path, group_of, message):
    with pytest.raises(planner.ScenarioError, match=message):
        read(tmp_path, log(16, 8, group_of))
