"""Paths through the fabric, and transfers that share them."""

import networkx as nx
import pytest
import simpy
from jobs import DENSE, composer, run, small

from planner.engine.contention import fair_speeds
from planner.engine.rank import Rank, Task
from planner.machine.collectives import Placement, link_bytes
from planner.machine.fabric import fabric_of
from planner.workload.ops import Routing


def fabric(gpus, **cluster):
    return fabric_of(small(cluster={"system": "b300"} | cluster).system, gpus)


def slowdowns(result):
    return {name: traffic.time_s / traffic.alone_s for name, traffic in result.step.communication.items()}


def test_ranks_fill_nodes_racks_and_units_in_order():
    assert tuple(fabric(2048).place(555)) == (1, 17, 69, 69, 3)
    assert tuple(fabric(2048, system="gb300").place(555)) == (1, 8, 8, 138, 3)


def test_the_graph_counts_every_gpu_but_does_not_grow_with_them():
    graphs = {gpus: fabric(gpus).graph for gpus in (8, 64, 2048, 2**20)}
    for gpus, graph in graphs.items():
        assert sum(nx.get_node_attributes(graph, "count").values()) == gpus
    assert len(graphs[2**20]) == len(graphs[2048])


def test_traffic_changes_rail_over_nvlink_and_unit_over_the_spine():
    routes = {peer: set(fabric(2048).route(peer)) for peer in (1, 8, 9, 512)}
    assert routes == {1: {"nvlink"}, 8: {"nic"}, 9: {"nvlink", "nic"}, 512: {"nic", "spine"}}


def test_rings_spread_over_a_nodes_nics_and_an_all_to_all_cannot():
    where = Placement(32, 8, 32)
    assert link_bytes(fabric(32), "all_gather", 3200, where) == (3100, {"nvlink": 3100 * 7 / 8, "nic": 3100 / 8})
    sent, carried = link_bytes(fabric(32), "all_to_all", 3200, where)
    assert (sent, carried["nic"]) == (3100, 2400)


@pytest.mark.parametrize(("groups", "top_groups"), [(1, 1), (8, 4), (4, 1)])
def test_the_chance_of_reaching_a_rank_is_what_sampling_gives(groups, top_groups):
    import random

    rng, size = random.Random(0), 64 // groups
    pools = ([g * size + e for g in rng.sample(range(groups), top_groups) for e in range(size)] for _ in range(8000))
    firsts = [min(rng.sample(pool, 6)) for pool in pools]
    for ranks in (2, 8, 32):
        sampled = sum(first < 64 // ranks for first in firsts) / len(firsts)
        assert Routing(64, 6, groups, top_groups).reaches(1 / ranks) == pytest.approx(sampled, abs=0.02)


def test_fair_shares():
    assert fair_speeds([(("nic", 1.0),), (("nic", 1.0),), (("nvlink", 1.0),)]) == [0.5, 0.5, 1]
    assert fair_speeds([(("nic", 1.0),), (("nic", 0.25),)]) == [0.75, 1]
    assert fair_speeds([(("a", 1.0), ("b", 1.0)), (("a", 1.0),), (("a", 1.0),), (("b", 1.0),)]) == pytest.approx(
        [1 / 3] * 3 + [2 / 3]
    )


def test_a_transfer_slows_its_rival_and_takes_sms_only_while_it_runs():
    env = simpy.Environment()
    rank = Rank(env)
    short = rank.launch("a", Task("short", "dp", 1, (("nic", 1.0),), sms=0.25))
    long = rank.launch("b", Task("long", "dp", 3, (("nic", 1.0),)))
    env.run(env.process(rank.run(Task("kernel", "compute", 6))))
    assert (short.value, long.value, env.now) == (2, 4, 6.5)


def test_ep_across_nodes_and_fsdp_slow_each_other_on_the_nic():
    layout = {"ep": 16, "expert_shard": 16}
    short = {"seq_len": 8192}  # at 32k, most of FSDP's traffic is over before attention is
    across = composer(layout=layout, training=short)
    inside = composer(layout=layout, training=short, cluster={"nvlink_gpus": 16, "gpus_per_domain": 16})
    assert [r.step.communication["ep dispatch"].links for r in (across, inside)] == [["nvlink", "nic"], ["nvlink"]]
    narrow = layout | {"expert_shard": 1, "dense_shard": 8}
    unsharded = composer(layout=narrow, training=short | {"global_batch": 32768})
    assert slowdowns(across)["ep dispatch"] > 1.1 * slowdowns(unsharded)["ep dispatch"]
    fsdp = [[r.step.communication[f"expert {name}"] for name in ("gather", "reduce-scatter")] for r in (across, inside)]
    assert [traffic.alone_s for traffic in fsdp[0]] == pytest.approx([traffic.alone_s for traffic in fsdp[1]])
    assert sum(traffic.time_s for traffic in fsdp[0]) > 1.03 * sum(traffic.time_s for traffic in fsdp[1])


def test_oversubscription_slows_only_the_groups_that_cross_the_spine():
    large = {"cluster__gpus": 2048, "training__global_batch": 4096}
    free, thin = (composer(**large, cluster__oversubscription=ratio) for ratio in (1, 32))
    crossing = {name for name, traffic in free.step.communication.items() if "spine" in traffic.links}
    assert crossing == {"dense all-reduce", "expert all-reduce", "gradient norm"}
    for name, traffic in free.step.communication.items():
        ratio = thin.step.communication[name].alone_s / traffic.alone_s
        assert ratio > 1.1 if name.endswith("all-reduce") else ratio == pytest.approx(1, rel=1e-3)
    assert thin.step.time_s > free.step.time_s
    assert composer(cluster__oversubscription=32).step.time_s == composer().step.time_s


def test_tokens_in_a_microbatch_decide_whether_fsdp_hides():
    large, little = (composer(training__micro_batch=size, cluster__speed_spread=0) for size in (4, 1))
    sent = [
        sum(r.step.communication[f"expert {n}"].sent_bytes_per_gpu for n in ("gather", "reduce-scatter"))
        for r in (large, little)
    ]
    assert sent == pytest.approx([0.983e12, 4 * 0.983e12], rel=0.001)
    assert large.step.breakdown_s["dp"] < 0.02 * large.step.time_s
    assert little.step.breakdown_s["dp"] > 0.2 * little.step.time_s


@pytest.mark.parametrize("layout", [{"pp": 16}, {"cp": 16, "cp_mode": "ring", "sharding": "ddp"}])
def test_a_slow_link_delays_only_the_sends_that_cross_it(layout):
    def exposed_s(**slow):
        changes = {f"simulation__{link}": {rank: 0.01} for link, rank in slow.items()}
        job = {"layout": layout, "training__global_batch": 2, "stack__dp_overlap": False, "simulation__unfolded": True}
        traffic = run(DENSE | {"layers": 16}, **job, **changes).step
        return traffic.time_s if "pp" in layout else traffic.communication["cp ring"].time_s

    healthy = exposed_s()
    assert exposed_s(slow_nics=3) == pytest.approx(healthy, rel=0.02)  # both its neighbours are in its node
    assert min(exposed_s(slow_nics=7), exposed_s(slow_nvlinks=3)) > 1.05 * healthy


def test_overlapped_zero1_pays_latency_by_the_bucket_and_not_by_the_layer():
    def step_s(overlap):
        job = {"cluster__gpus": 4096, "training": {"seq_len": 8192, "global_batch": 4096}}
        return run("llama-3.1-8b", **job, layout__sharding="zero1", stack__dp_overlap=overlap).step.time_s

    assert step_s(True) < step_s(False)
