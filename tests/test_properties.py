"""What must hold for every legal scenario."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import DENSE, MLA, changed, faster, run, scenarios, small

import planner
from planner.sim.step import Options, Simulation
from planner.sim.summary import summarise
from planner.spec.values import divisors
from planner.workload.legality import legal_job


@settings(max_examples=120)
@given(scenarios())
def test_breakdowns_sum_to_their_totals_and_the_echo_gives_the_same_result(scenario):
    result = planner.simulate(scenario)
    step, memory, optimizer = result.step, result.memory, result.optimizer
    assert sum(step.breakdown_s.values()) == pytest.approx(step.time_s, rel=1e-8)
    assert sum(memory.breakdown_gib.values()) == pytest.approx(memory.peak_gib, rel=1e-12)
    assert min(*step.breakdown_s.values(), *memory.breakdown_gib.values()) >= 0
    assert memory.allocated_gib <= memory.reserved_gib < memory.peak_gib
    assert step.time_low_s < step.time_s < step.time_high_s
    busy = optimizer.compute_s, optimizer.communication_s
    assert max(busy) * (1 - 1e-9) <= optimizer.time_s <= sum(busy) * (1 + 1e-9)
    stored = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert planner.simulate(planner.load(stored["scenario"])).to_dict() == stored


@settings(max_examples=80)
@given(scenarios())
def test_no_step_beats_its_flop_or_byte_floor(scenario):
    step, system = planner.simulate(scenario).step, scenario.system
    peak = system.peak_flops(scenario.training.precision)
    assert step.model_tflops_per_gpu * 1e12 < peak
    assert step.time_s > step.executed_flops_per_gpu / peak
    for traffic in step.communication.values():
        fastest = system.nvlink_gb_per_s * 1.25 * ("nvlink" in traffic.links) + system.nic_gbps / 8 * (
            "nic" in traffic.links
        )
        assert traffic.time_s * (1 + 1e-6) >= traffic.alone_s >= traffic.sent_bytes_per_gpu / (fastest * 1e9)
    assert step.time_s >= max(step.link_busy_s.values())


@settings(max_examples=80)
@given(scenarios())
def test_every_activation_and_buffer_is_freed_by_the_end_of_the_step(scenario):
    for tally in Simulation(legal_job(scenario)).microbatches.tallies:
        assert [tally["end", name] for name in ("activations", "gathered", "buffers")] == pytest.approx(
            [0] * 3, abs=100
        )


@settings(max_examples=50)
@given(scenarios(), st.sampled_from([0.5, 2, 3]))
def test_speeding_every_rate_and_latency_by_k_divides_the_time_by_k(scenario, k):
    assert changed(scenario, faster(scenario, k)).step.time_s * k == pytest.approx(
        planner.simulate(scenario).step.time_s, rel=1e-6
    )


@pytest.mark.thorough
@settings(max_examples=100)
@given(scenarios(), st.data())
def test_speeding_one_rate_or_latency_never_costs_more_than_two_percent(scenario, data):
    options = faster(scenario, data.draw(st.sampled_from([1.1, 2, 10])))
    rates = [key for key in options if not key.endswith("_us")]
    key = data.draw(st.sampled_from(rates) | st.sampled_from(sorted(options)))
    assert changed(scenario, {key: options[key]}).step.time_s <= 1.02 * planner.simulate(scenario).step.time_s


@settings(max_examples=40)
@given(scenarios(), st.sampled_from([2, 4, 8]))
def test_oversubscribing_the_spine_never_saves_more_than_a_percent(scenario, ratio):
    one_node_a_unit = {"cluster.gpus_per_domain": 4, "cluster.gpus_per_node": 4, "cluster.domains_per_unit": 1}
    full, thin = (changed(scenario, one_node_a_unit | {"cluster.oversubscription": one}) for one in (1, ratio))
    assert thin.step.time_s >= 0.99 * full.step.time_s


@settings(max_examples=30)
@given(scenarios())
def test_no_network_beats_infiniband_and_tcp_is_the_slowest(scenario):
    kinds = ("infiniband", "roce", "efa", "tcp")
    seconds = {kind: changed(scenario, {"cluster.network": kind}).step.time_s for kind in kinds}
    assert seconds["infiniband"] <= 1.02 * min(seconds.values())
    assert seconds["tcp"] >= max(seconds.values()) / 1.02


@settings(max_examples=40)
@given(scenarios())
def test_a_per_op_policy_that_needs_more_memory_than_none_is_warned_of(scenario):
    none, per_op = (changed(scenario, {"training.recompute": policy}) for policy in ("none", "per-op"))
    if per_op.memory.needed_gib > 1.02 * none.memory.needed_gib:
        assert any("per-op" in warning for warning in per_op.warnings)


OVERLAPS = ["ep_overlap", "dp_overlap", "tp_overlap"]


@settings(max_examples=60)
@given(scenarios(), st.sampled_from(OVERLAPS), st.sampled_from(["infiniband", "efa"]))
def test_an_overlap_switch_that_costs_a_tenth_of_the_step_is_warned_of(scenario, switch, network):
    off, on = (changed(scenario, {f"stack.{switch}": value, "cluster.network": network}) for value in (False, True))
    if on.step.time_s > 1.1 * off.step.time_s:
        assert any(f"stack.{switch}" in warning for warning in on.warnings)


@pytest.mark.parametrize("sharding", ["fsdp", "zero1"])
@pytest.mark.parametrize("split", ["auto", "experts", "rows"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_sharding_wider_never_raises_stored_state(sharding, split, optimizer):
    common = {"cluster__gpus": 240, "training__global_batch": 240, "optimizer__name": optimizer}
    common |= {"layout": {"ep": 2, "sharding": sharding, "expert_split": split}}
    for key, ranks in (("layout__dense_shard", 240), ("layout__expert_shard", 120)):
        memories = [run(MLA, **common, **{key: width}).memory.breakdown_gib for width in divisors(ranks)]
        stored = [memory["weights"] + memory["optimizer"] for memory in memories]
        assert stored == sorted(stored, reverse=True)
        assert stored[-1] < stored[0]


@pytest.mark.thorough
@settings(max_examples=80)
@given(scenarios())
def test_skipping_periods_gives_what_simulating_them_does(scenario):
    job = legal_job(
        planner.load(
            scenario.written, {"model.layers": 24, "training.global_batch": scenario.training.global_batch * 3}
        )
    )
    short, full = (summarise(Simulation(job, Options(shortcuts=shortcuts))) for shortcuts in (True, False))
    exact = scenario.layout.pp == 1
    assert short.step.time_s == pytest.approx(full.step.time_s, rel=1e-6 if exact else 0.005)
    assert short.memory.peak_gib == pytest.approx(full.memory.peak_gib, rel=1e-6)
    for name, traffic in full.step.communication.items():
        assert math.isclose(short.step.communication[name].sent_bytes_per_gpu, traffic.sent_bytes_per_gpu, rel_tol=1e-6)


def test_a_pipeline_that_settles_late_is_not_extrapolated_early():
    job = {
        "model": "llama-3.1-405b",
        "cluster": {"system": "b300", "gpus": 256},
        "training": {"seq_len": 4096, "global_batch": 4096},
        "layout": {"tp": 8, "pp": 4, "vpp": 2, "sharding": "zero1"},
        "stack": {"name": "megatron"},
    }
    job = legal_job(planner.load(job))
    short, full = (summarise(Simulation(job, Options(shortcuts=shortcuts))).step for shortcuts in (True, False))
    assert short.time_s == pytest.approx(full.time_s, rel=0.002)
    assert sum(short.breakdown_s.values()) == pytest.approx(short.time_s)


@pytest.mark.parametrize("launch_us", [60, 100, 140])
@pytest.mark.parametrize("schedule", ["interleaved", "dualpipe"])
def test_a_host_that_got_ahead_during_the_first_gathers_is_not_taken_to_stay_ahead(schedule, launch_us):
    layout = {"pp": 4, "vpp": 2 if schedule == "interleaved" else 1, "schedule": schedule, "sharding": "fsdp"}
    batch = {"training__seq_len": 2048, "training__global_batch": 2048}
    slow = {"cluster__gpus": 64, "cluster__nic_gbps": 25, "stack__tuning__launch_us": launch_us}
    job = legal_job(small(DENSE | {"layers": 32}, layout=layout, **batch, **slow))
    short, full = (summarise(Simulation(job, Options(shortcuts=shortcuts))).step for shortcuts in (True, False))
    assert short.time_s == pytest.approx(full.time_s, rel=0.005)


@settings(max_examples=40)
@given(scenarios(most_gpus=16))
def test_simulating_every_rank_agrees_with_folding_within_one_percent(scenario):
    folded, unfolded = planner.simulate(scenario), changed(scenario, {"simulation.unfolded": True})
    assert unfolded.step.time_s == pytest.approx(folded.step.time_s, rel=0.01)
    assert unfolded.memory.peak_gib == pytest.approx(folded.memory.peak_gib, rel=0.01)


def test_keys_that_change_nothing_leave_the_interval_and_the_recompute_alone():
    plain = run(training__mtp_layers=1).step
    idle = run(training__mtp_layers=1, training__document_len=8192, cluster__oversubscription=4).step
    none = run(training__mtp_layers=1, training__recompute="full", training__recompute_layers=0).step
    assert idle.time_high_s == plain.time_high_s
    assert none.breakdown_s["recompute"] == 0


@settings(max_examples=40)
@given(scenarios(), st.booleans())
def test_a_larger_micro_batch_never_needs_less_memory(scenario, same_batch):
    """With the same global batch, the microbatches that are left must still fill the pipeline twice."""
    training = scenario.training
    microbatches = legal_job(scenario).microbatches
    same_batch &= microbatches % (4 * scenario.layout.pp) == 0
    batch = training.global_batch * (1 if same_batch else 2)
    larger = changed(scenario, {"training.micro_batch": 2 * training.micro_batch, "training.global_batch": batch})
    assert larger.memory.needed_gib >= planner.simulate(scenario).memory.needed_gib * (1 - 1e-9)


def test_memory_grows_with_the_micro_batch_when_the_peak_moves_to_another_stage():
    job = {
        "model": "mixtral-8x7b",
        "cluster": {"system": "h100", "gpus": 64},
        "training": {"seq_len": 2048, "recompute": "full", "global_batch": 64},
        "layout": {"pp": 4, "tp": 4, "ep": 4},
        "optimizer": {"name": "adamw"},
        "stack": {"name": "custom"},
    }
    needed = [planner.simulate(planner.load(job, {"training.micro_batch": n})).memory.needed_gib for n in (1, 2, 4)]
    assert needed == sorted(needed)


@settings(max_examples=12)
@given(st.sampled_from([16, 40, 96]), st.sampled_from([128, 512, 2048]), st.sampled_from(["custom", "megatron"]))
def test_gpipes_peak_is_not_extrapolated_before_the_activations_decide_it(microbatches, seq_len, stack):
    layout = {"pp": 2, "schedule": "gpipe", "sharding": "fsdp"}
    batch = {"training__seq_len": seq_len, "training__global_batch": 8 * microbatches, "training__recompute": "full"}
    job = legal_job(small(MLA, layout=layout, stack__name=stack, **batch))
    short, full = (summarise(Simulation(job, Options(shortcuts=shortcuts))).memory for shortcuts in (True, False))
    assert short.breakdown_gib == pytest.approx(full.breakdown_gib, abs=1e-6)
