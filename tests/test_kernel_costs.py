"""Costs that the curves do not show: padded heads, sliced GEMMs, unvectorised kernels, and the allocator's cache."""

import statistics

import pytest
from jobs import DENSE, MLA, MOE, run, small

from planner.sim.result import GIB
from planner.workload.ops import Routing
from planner.workload.recompute_cost import kept_bytes

TOKENS, HIDDEN, LAYERS = 4096, DENSE["hidden"], DENSE["layers"]
BALANCED = {"layout__ep": 8, "training__routing": "balanced"}


@pytest.mark.parametrize(("kernel", "qk", "v"), [("flex", 256, 128), ("flash2", 192, 192), ("flash3", 192, 128)])
def test_a_kernel_that_pads_mlas_heads_does_the_padded_work(kernel, qk, v):
    def step(name):
        at_cudnns_rate = {f"cluster__curves__attention_kernels__{name}": 1.0}
        return run(MLA, stack__attention=name, cluster__curves__attention_latency_us=0, **at_cudnns_rate).step

    padded, plain = step(kernel), step("cudnn")
    work = (4 * qk + 3 * v) / (4 * 192 + 3 * 128)
    assert padded.kernels_s["attention"] / plain.kernels_s["attention"] == pytest.approx(work, rel=0.01)
    assert padded.executed_flops_per_gpu == plain.executed_flops_per_gpu


def test_slicing_a_gemm_for_tp_overlap_costs_more_the_fewer_tokens_it_has():
    def slowdown(micro_batch):
        job = {"layout__tp": 8, "training__micro_batch": micro_batch}
        sliced, whole = (run(DENSE, stack__tp_overlap=on, **job).step.kernels_s["gemm"] for on in (True, False))
        return sliced / whole

    assert slowdown(1) > slowdown(8) > 1


@pytest.mark.parametrize(("stack", "hidden"), [("megatron", True), ("torchtitan", False)])
def test_without_sequence_parallelism_only_megatron_hides_the_backward_all_reduce(stack, hidden):
    job = {"layout__tp": 2, "layout__sequence_parallel": False, "training__micro_batch": 8}
    step = run(DENSE, stack__name=stack, stack__tuning__arrival_skew_us=0, **job).step
    exposed_share = step.breakdown_s["tp"] / step.communication["tp all-reduce"].alone_s
    assert exposed_share == pytest.approx(0.5 if hidden else 1, abs=0.1)


@pytest.mark.parametrize(("compiled", "gain"), [(False, 1), (True, 2)])
def test_faster_memory_speeds_up_the_experts_biases_only_if_they_are_compiled(compiled, gain):
    def biases_s(hbm_tb_per_s):
        job = {"stack__compile": compiled, "cluster__hbm_tb_per_s": hbm_tb_per_s, "training__micro_batch": 4}
        steps = [run(MOE | {"expert_bias": bias}, **job, **BALANCED).step for bias in (True, False)]
        return steps[0].kernels_s["memory_bound"] - steps[1].kernels_s["memory_bound"]

    assert biases_s(4) / biases_s(8) == pytest.approx(gain, rel=0.05)


def test_fused_experts_quantise_only_tokens_that_arrive_in_bf16():
    def memory_bound_s(in_fp8):
        job = {"stack__fused_moe": True, "stack__dispatcher": "deepep", "training__precision": "fp8"}
        return run(stack__habits__quantises_dispatch=in_fp8, **job, **BALANCED).step.kernels_s["memory_bound"]

    assert memory_bound_s(False) > memory_bound_s(True)


@pytest.mark.parametrize(("dispatcher", "saved"), [("all-to-all", True), ("deepep", False)])
def test_an_unpermute_that_applies_the_routing_weights_saves_the_experts_output(dispatcher, saved):
    def kept(applies):
        job = {"stack__dispatcher": dispatcher, "stack__habits__unpermute_applies_weights": applies}
        return kept_bytes(small(**job, **BALANCED), "none")

    assert kept(True) - kept(False) == saved * (LAYERS - 1) * TOKENS * MOE["top_k"] * HIDDEN * 2


def test_a_rank_with_one_expert_sorts_its_rows_once_and_runs_plain_gemms():
    def kernels_s(experts, efficiency):
        job = {"stack__name": "megatron", "stack__tuning__expert_efficiency": efficiency}
        return run(MOE | {"experts": experts}, **job, **BALANCED).step.kernels_s

    assert kernels_s(8, 0.5)["experts"] == kernels_s(8, 1)["experts"]
    assert kernels_s(16, 0.5)["experts"] > 1.5 * kernels_s(16, 1)["experts"]
    assert kernels_s(8, 1)["memory_bound"] < 0.95 * kernels_s(16, 1)["memory_bound"]


@pytest.mark.parametrize(("experts", "top_k", "ep"), [(256, 8, 8), (256, 8, 64), (64, 6, 8), (128, 4, 16), (12, 8, 4)])
def test_round_robin_routing_reaches_the_ranks_that_dealing_the_experts_out_does(experts, top_k, ep):
    dealt = [[(token * top_k + pick) % experts for pick in range(top_k)] for token in range(experts)]
    ranks = statistics.fmean(len({expert * ep // experts for expert in picks}) for picks in dealt)
    assert ep * Routing(experts, top_k, round_robin=True).reaches(1 / ep) == pytest.approx(ranks)


def test_round_robin_routing_is_warned_of_and_an_even_load_of_1_avoids_it():
    job = {"stack__name": "torchtitan", "stack__dispatcher": "deepep", "layout__ep": 8}
    dealt, scattered = (run(training__routing=routing, **job) for routing in ("balanced", 1))
    assert [any("neighbouring experts" in one for one in each.warnings) for each in (dealt, scattered)] == [True, False]
    sent = [each.step.communication["ep dispatch"].sent_bytes_per_gpu for each in (dealt, scattered)]
    assert sent[0] < sent[1] / 3


def test_dropout_saves_two_masks_in_a_layer():
    plain, dropped = (kept_bytes(small(DENSE, stack__habits__hidden_dropout=on), "none") for on in (False, True))
    assert dropped - plain == LAYERS * 2 * TOKENS * HIDDEN


@pytest.mark.parametrize(("loss", "cached_bytes"), [("full", 4), ("fused", 0)])
def test_a_loss_in_fp32_leaves_its_bf16_logits_in_the_cache(loss, cached_bytes):
    memory = run(DENSE, stack__loss=loss).memory
    assert memory.peak_gib - memory.needed_gib == pytest.approx(cached_bytes * TOKENS * DENSE["vocab"] / GIB, abs=0.01)
