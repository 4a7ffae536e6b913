"""AMD's full mesh against RCCL's measurements, what AMD lacks, and GPUs that do not ship."""

import json
import re

import numpy as np
import pytest
from jobs import DENSE, keys, run, small
from search_trees import random_layouts, shares_of_simulated, solver_for

import planner
from planner.machine.collectives import Placement, transfer
from planner.machine.fabric import fabric_of
from planner.machine.kernels import Kernels
from planner.spec.loading import catalog
from planner.studies.search.limits import TIME
from planner.studies.step.no_effect import why_no_effect
from planner.views.figures.step import links_panel
from planner.views.terminal.catalog import item
from planner.workload.ops import Routing

LARGE = 2**34


def timed(name, kind, ranks, **changes):
    system = small(cluster__system=name, **changes).system
    routing = Routing(64, 4) if kind == "dispatch" else None
    return transfer(system.curves, fabric_of(system, 64), kind, LARGE, Placement(ranks, min(ranks, 8), ranks), routing)


def bus_gb_per_s(name, kind, ranks, **changes):
    cost = timed(name, kind, ranks, **changes)
    return cost.sent_bytes / cost.seconds / 1e9


@pytest.mark.parametrize(
    ("name", "kind", "ranks", "measured", "tolerance"),
    [
        ("mi300x", "all_reduce", 2, 47.7, 0.07),  # stas00/ml-engineering
        ("mi300x", "all_reduce", 8, 313, 0.07),
        ("mi300x", "all_reduce", 8, 330, 0.07),  # oracle-quickstart/oci-gpu-quickstarts, from here on
        ("mi300x", "all_reduce", 16, 375, 0.07),
        ("mi355x", "all_reduce", 8, 409, 0.07),
        ("mi355x", "all_reduce", 16, 370, 0.07),
        ("mi355x", "all_reduce", 32, 371, 0.07),
        ("mi355x", "all_to_all", 8, 361, 0.07),
        ("mi355x", "all_to_all", 16, 87, 0.13),
        ("mi355x", "all_to_all", 32, 51, 0.07),
    ],
)
def test_rccl_bus_bandwidth(name, kind, ranks, measured, tolerance):
    assert bus_gb_per_s(name, kind, ranks) == pytest.approx(measured, rel=tolerance)


@pytest.mark.parametrize("kind", ["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "dispatch", "send"])
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_a_group_in_a_mesh_has_a_link_to_each_peer_and_a_send_has_one(kind, ranks):
    links = 1 if kind == "send" else ranks - 1
    switch = bus_gb_per_s("mi300x", kind, ranks, cluster__scale_up="switch", cluster__nvlink_gb_per_s=64 * links)
    assert bus_gb_per_s("mi300x", kind, ranks) == pytest.approx(switch)


@pytest.mark.parametrize(("name", "tflops"), [("mi300x", 668), ("mi325x", 785), ("mi355x", 1565)])
def test_a_large_gemm_comes_close_to_the_best_measured(name, tflops):
    seconds = Kernels(small(cluster__system=name).system, sustained=False).gemm_s(16384, 16384, 16384, "bf16")
    assert 0.97 * tflops < 2 * 16384**3 / seconds / 1e12 <= tflops


def test_every_rank_on_a_mesh_gives_the_folded_step():
    job = {"cluster": {"system": "mi300x", "gpus": 8}, "training": {"seq_len": 32768, "global_batch": 4}}
    job |= {"layout__tp": 2, "layout__cp": 2, "layout__cp_mode": "ring", "layout__pp": 2}
    folded, unfolded = run(DENSE, **job), run(DENSE, **job, simulation__unfolded=True)
    assert unfolded.step.time_s == pytest.approx(folded.step.time_s, rel=0.05)
    assert run(DENSE, **job, cluster__scale_up="switch").step.time_s < 0.95 * folded.step.time_s


@pytest.mark.thorough
def test_the_searchs_bounds_hold_on_a_mesh_and_follow_it():
    scenario = small(cluster={"system": "mi300x", "gpus": 8}, training={"seq_len": 16384, "global_batch": 8})
    solver = solver_for(scenario)
    shares = shares_of_simulated(solver, random_layouts(solver, 10))
    assert np.median(shares[:, TIME]) > 0.9


def test_no_answer_on_amd_says_nvlink():
    wide = run(
        cluster__system="mi300x", cluster__network="tcp", layout__tp=16, layout__ep=2, stack__dispatcher="deepep"
    )
    one_node = {"cluster": {"system": "mi300x", "gpus": 8}, "training__seq_len": 32768}
    before = run(DENSE, **one_node, cluster__network="efa")
    reasons = [
        why_no_effect(before, run(DENSE, **one_node, cluster__network="efa", **change))
        for change in ({"cluster__nic_gbps": 100}, {"cluster__nvlink_gb_per_s": 449})
    ]
    for text in (json.dumps(wide.to_dict()), json.dumps(before.to_dict()), str(links_panel(wide)), str(reasons)):
        assert "xGMI" in text
        assert "NVLink" not in text


@pytest.mark.parametrize(
    "change",
    [
        keys(stack__dispatcher="hybridep"),
        keys(stack__attention="flash3"),
        keys(stack__fp8_attention=True),
        keys(training__precision="nvfp4"),
        keys(training__expert_forward_precision="nvfp4"),
    ],
    ids=str,
)
def test_what_only_nvidia_has_is_refused_on_amd(change):
    with pytest.raises(planner.ScenarioError, match=f"{next(iter(change))} = .*mi355x"):
        planner.load(small(cluster__system="mi355x", layout__ep=8).written, change)


@pytest.mark.parametrize("name", ["h20", "a800", "a100-40gb"])
def test_a_gpu_without_measurements_says_so(name):
    assert name.upper() in run(DENSE, cluster__system=name).evidence.unmeasured


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("h-100", "h100"),
        ("AMD Instinct MI300X", "mi300x"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A800-SXM4-80GB", "a800"),
        ("NVIDIA H20", "h20"),
    ],
)
def test_a_gpu_goes_by_its_devices_name(written, name):
    assert catalog.shipped_name("system", written) == name


@pytest.mark.parametrize("name", ["b100", "gh200", "mi350x", "a10", "h100-pcie", "H20-3e"])
def test_a_gpu_that_we_lack_is_answered_with_how_to_add_it(name):
    for ask in (lambda: small(cluster__system=name), lambda: item(name)):
        with pytest.raises(planner.ScenarioError, match="To add a GPU") as refusal:
            ask()
        assert not re.search("did you mean", str(refusal.value), re.IGNORECASE)
        assert f'base = "{"mi300x" if name == "mi350x" else "h100"}"' in str(refusal.value)


def test_a_name_that_lacks_its_memory_is_asked_for_it():
    with pytest.raises(planner.ScenarioError, match="Say which: a100-40gb or a100-80gb"):
        small(cluster__system="A100")


def test_collectives_leave_a_small_gpu_most_of_its_sms():
    small_gpu, usual = (run(DENSE, cluster__sms=sms, training__seq_len=16384).step for sms in (20, 64))
    assert small_gpu.time_s == pytest.approx(usual.time_s, rel=0.1)


def test_a_new_gpu_that_keeps_its_bases_fp8_peak_is_warned_of():
    def warnings(**changes):
        result = planner.simulate(small(cluster__bf16_tflops=362, **changes))
        return [text for text in result.warnings if "is still h100's" in text]

    assert warnings(training__precision="fp8")[0].endswith("In proportion it would be 724.")
    assert not warnings() and not warnings(training__precision="fp8", cluster__fp8_tflops=733)


@pytest.mark.parametrize(("name", "shape", "tflops"), [("mi300x", (7168, 2048), 726), ("mi355x", (8192, 8192), 1542)])
def test_amds_block_scaled_gemms_run_at_aiters_rate(name, shape, tflops):
    n, k = shape
    seconds = Kernels(small(cluster__system=name).system, sustained=False).gemm_s(16384, n, k, "fp8-block")
    assert 2 * 16384 * n * k / seconds / 1e12 == pytest.approx(tflops, rel=0.15)
