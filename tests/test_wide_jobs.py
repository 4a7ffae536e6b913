"""What grows with a job: wide collectives, the slowest rank, the kind of network, the host and the router."""

import math
import random
import statistics
from dataclasses import replace
from functools import cache

import pytest
from jobs import DENSE, MOE, run, small

import planner
from planner.machine.collectives import Placement, transfer
from planner.machine.fabric import fabric_of
from planner.sim.pricing import expected_maximum
from planner.studies.accuracy.data.training_runs import read_runs
from planner.studies.frameworks.limits import unsupported_parts
from planner.workload.imbalance import busiest_rank_load, saved_load
from planner.workload.legality import legal_job

SYSTEM = small().system
FABRIC = fabric_of(SYSTEM, 4096)
MIB = 2**20


def seconds(kind, size_bytes, where, fabric=FABRIC):
    return transfer(SYSTEM.curves, fabric, kind, size_bytes, where).seconds


@cache
def measured_runs():
    return {one.id: one for one in read_runs() if one.measured.step_time_s}


def predicted_and_measured_s(run_id):
    measured = measured_runs()[run_id]
    return planner.simulate(measured.scenario).step.time_s, measured.measured.step_time_s


def test_a_ring_runs_at_half_its_rate_when_its_chunks_are_ring_chunk_kib():
    ranks, channels, chunk_bytes = 64, 8, 64 * MIB  # so large that latency is nothing
    where = Placement(ranks, channels, ranks)
    full, half = (replace(FABRIC, ring_chunk_bytes=size, nvlink_gb_per_s=1e9) for size in (0, chunk_bytes))
    size_bytes = ranks * channels * chunk_bytes
    ratio = seconds("all_gather", size_bytes, where, half) / seconds("all_gather", size_bytes, where, full)
    assert ratio == pytest.approx(2, rel=0.01)


def test_a_small_all_reduce_grows_like_a_tree_and_a_gather_like_a_ring():
    def growth(kind):
        narrow, wide = (seconds(kind, MIB, Placement(ranks, 8, ranks)) for ranks in (64, 512))
        return wide / narrow

    assert growth("all_reduce") < 2
    assert growth("all_gather") > 6


def test_each_hop_of_a_ring_that_spans_units_pays_for_the_spine():
    plain, far = (replace(FABRIC, spine_hop_us=us) for us in (0, 10))
    inside, across = Placement(64, 8, 64), Placement(64, 8, 32)
    assert seconds("all_gather", MIB, inside, far) == seconds("all_gather", MIB, inside, plain)
    added_s = seconds("all_gather", 1, across, far) - seconds("all_gather", 1, across, plain)
    assert added_s == pytest.approx(630e-6, rel=1e-3)


def test_a_network_rings_hops_overlap_with_its_wire_time():
    where = Placement(256, 8, 256)
    no_hops = SYSTEM.curves.network.ring.model_copy(update={"hop_us": 0})
    curves = SYSTEM.curves.model_copy(update={"network": SYSTEM.curves.network.model_copy(update={"ring": no_hops})})
    wire_s = transfer(curves, FABRIC, "all_gather", 256 * MIB, where).seconds
    hops_s = 255 * SYSTEM.curves.network.ring.hop_us * 1e-6
    assert max(wire_s, hops_s) < seconds("all_gather", 256 * MIB, where) < 0.9 * (wire_s + hops_s)


@pytest.mark.parametrize("count", [1, 2, 16, 256])
def test_the_expected_slowest_gpu_is_what_sampling_gives(count):
    rng = random.Random(0)
    sampled = statistics.fmean(max(rng.gauss(0, 1) for _ in range(count)) for _ in range(1500))
    assert expected_maximum(count) == pytest.approx(sampled, abs=0.06)


@pytest.mark.parametrize("tp", [1, 4])
def test_a_step_waits_for_its_slowest_gpu(tp):
    even, uneven = (run(DENSE, layout__tp=tp, cluster__speed_spread=spread).step for spread in (0, 0.1))
    waited_s = 0.1 * expected_maximum(16) * sum(even.kernels_s.values())
    assert uneven.time_s - even.time_s == pytest.approx(waited_s)
    assert uneven.breakdown_s == pytest.approx(even.breakdown_s | {"slowest_gpu": waited_s})


def waited_for_late_ranks_s(model, **job):
    """What a skew of 10 ms adds to a step of one microbatch. It is so long that kernels hide little of it."""
    job |= {"cluster__gpus": 8, "stack__name": "megatron", "stack__cuda_graphs": "full"}
    prompt, late = (run(model, **job, stack__tuning__arrival_skew_us=us).step.time_s for us in (1e4, 2e4))
    return (late - prompt) / (0.01 * math.sqrt(math.log2(8)))


@pytest.mark.parametrize(("sequence_parallel", "overlap"), [(False, False), (True, False), (True, True)])
def test_a_layer_waits_for_late_ranks_once_for_each_half_of_each_pass(sequence_parallel, overlap):
    """However TP cuts up its collectives or runs them beside GEMMs, and it has from four to ten."""
    job = {"layout__tp": 8, "layout__sequence_parallel": sequence_parallel, "stack__tp_overlap": overlap}
    shallow, deep = (
        waited_for_late_ranks_s(DENSE | {"layers": layers}, **job, training__global_batch=1) for layers in (2, 3)
    )
    assert deep - shallow == pytest.approx(4)


@pytest.mark.parametrize("fault", [{"slow_nvlinks": {"3": 0.999}}, {"slow_gpus": {"3": 0.999}}, {"unfolded": True}])
def test_ranks_that_are_simulated_apart_keep_the_wait_for_late_ranks(fault):
    job = {"cluster__gpus": 8, "layout__tp": 8, "stack__name": "megatron", "training__global_batch": 2}
    healthy, faulty = run(DENSE, **job).step, run(DENSE, **job, simulation=fault).step
    assert faulty.time_s == pytest.approx(healthy.time_s, rel=0.003)


PAIRED = {"layout__ep": 16, "stack__name": "megatron", "stack__ep_overlap": True, "model": MOE | {"dense_layers": 0}}


def test_paired_microbatches_send_one_at_a_time():
    """Latency loads no link, so only their one stream keeps two such collectives from running at once."""
    step = run(**PAIRED, stack__cuda_graphs="full", cluster__networks__infiniband__latency=100).step
    assert step.time_s > sum(each.alone_s for name, each in step.communication.items() if name.startswith("ep "))


def test_the_host_pays_for_each_turn_of_a_pair_of_microbatches():
    job = PAIRED | {"training__seq_len": 512, "training__global_batch": 16 * 5}
    quick, slow = (run(**job, stack__tuning__paired_turn_us=us).step.time_s for us in (5000, 6000))
    pairs, collectives = 4, 4 * MOE["layers"]
    assert slow - quick == pytest.approx(pairs * collectives * 0.001, rel=0.02)


@pytest.mark.parametrize("seq_len", [512, 2048, 8192])
@pytest.mark.parametrize("layout", [{"ep": 8}, {"ep": 16}, {"ep": 8, "pp": 2, "vpp": 2}], ids=str)
def test_pairing_that_costs_more_than_it_hides_is_warned_of(seq_len, layout):
    job = {"layout": layout, "stack__name": "megatron", "training__seq_len": seq_len, "training__global_batch": 256}
    off, on = (run(**job, stack__ep_overlap=switch) for switch in (False, True))
    warned = any("switch between two microbatches" in warning for warning in on.warnings)
    assert on.step.time_s > off.step.time_s if warned else on.step.time_s < 1.1 * off.step.time_s


def test_fsdp_slows_with_its_width_as_measured_on_leonardo():
    narrow, wide = (predicted_and_measured_s(f"modalities-leonardo-{number}")[0] for number in (17, 24))
    assert wide > 1.5 * narrow


def test_on_efa_deepep_mostly_wins_or_loses_against_all_to_all_as_measured():
    agree = []
    for run_id in (one for one in measured_runs() if "-uccl-" in one):
        if (twin := run_id.replace("-uccl", "")) in measured_runs():
            deepep, all_to_all = predicted_and_measured_s(run_id), predicted_and_measured_s(twin)
            agree.append((deepep[0] < all_to_all[0]) == (deepep[1] < all_to_all[1]))
    assert len(agree) == 14 and sum(agree) >= 11


def test_deepep_over_tcp_is_warned_of_and_not_exported():
    job = small(layout__ep=16, cluster__network="tcp", stack__dispatcher="deepep")
    assert any("needs RDMA" in warning for warning in planner.simulate(job).warnings)
    for framework in ("megatron", "torchtitan"):
        assert "stack.dispatcher" in [part.key for part in unsupported_parts(legal_job(job), framework)]


@pytest.mark.parametrize("network", ["infiniband", "efa", "tcp"])
@pytest.mark.parametrize("gpus", [64, 1024])
def test_buckets_that_cost_more_than_they_hide_are_warned_of(network, gpus):
    job = {"cluster__gpus": gpus, "cluster__network": network, "training__global_batch": gpus}
    job |= {"layout__sharding": "zero1", "stack__name": "megatron", "training__recompute": "full"}
    off, on = (run("llama-3.1-8b", **job, stack__dp_overlap=switch) for switch in (False, True))
    warned = any("small buckets" in warning for warning in on.warnings)
    assert on.step.time_s > off.step.time_s if warned else on.step.time_s < 1.1 * off.step.time_s


def test_serving_on_another_network_is_said_to_be_unmeasured():
    answer = planner.inference(planner.load("kimi-k2.5-serving", {"inference.gpus": 32, "cluster.network": "efa"}))
    assert any("network of the kind efa" in warning for warning in answer.warnings)


def test_a_stage_that_holds_fewer_layers_evens_out_less_of_a_young_routers_load():
    def excess(pp):
        return (
            saved_load(
                small(layout={"ep": 4, "pp": pp}, training__routing="untrained", model=MOE | {"dense_layers": 0})
            )
            - 1
        )

    assert excess(4) == pytest.approx(2 * excess(1))


def test_full_cuda_graphs_leave_no_host_time():
    job = {"stack__name": "megatron", "training__seq_len": 512, "layout__ep": 8, "stack__dispatcher": "hybridep"}
    eager, graphed = (run(**job, stack__cuda_graphs=graphs).step for graphs in ("none", "full"))
    assert eager.breakdown_s["host"] > 0.2 * eager.time_s
    assert graphed.breakdown_s["host"] < 0.005 * graphed.time_s


def test_a_host_that_never_waits_launches_a_pass_while_the_one_before_runs():
    def host_s(pass_overhead_us):
        tuning = {"pass_overhead_us": pass_overhead_us, "step_overhead_us": 0, "launch_us": 1}
        return run(DENSE, training__global_batch=256, stack__tuning=tuning).step.breakdown_s["host"]

    assert 0 < host_s(1000) - host_s(0) <= 0.001  # of 32 passes, only the first waits


def test_the_busiest_ranks_load_is_near_what_sampling_gives():
    spread, ep, rng = 0.3, 16, random.Random(0)
    scenario = small(MOE | {"experts": 128}, layout__ep=ep, stack__tuning={"routing_spread": spread})
    of_a_rank = spread / math.sqrt(128 / ep)
    sampled = statistics.fmean(max(rng.gauss(1, of_a_rank) for _ in range(ep)) for _ in range(2000))
    assert busiest_rank_load(scenario) == pytest.approx(sampled, abs=0.005)


def test_a_young_router_costs_time_and_memory_and_a_capacity_caps_both():
    job = {"layout__ep": 8, "training__micro_batch": 4}
    balanced, natural, young = (run(**job, training__routing=name) for name in ("balanced", "natural", "untrained"))
    capped = run(**job, training__routing="untrained", training__capacity_factor=1)
    assert balanced.step.time_s < natural.step.time_s < young.step.time_s
    assert balanced.memory.needed_gib < natural.memory.needed_gib < young.memory.needed_gib
    assert any("drops tokens" in warning for warning in capped.warnings)
    assert capped.step.time_s < balanced.step.time_s  # no expert has more than an even share, and most have less
    assert capped.memory.needed_gib < balanced.memory.needed_gib
