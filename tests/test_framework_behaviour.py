"""What each framework sends, saves and recomputes, against closed forms and published measurements."""

import json
import random
import re
from pathlib import Path

import pytest
from jobs import DENSE, MLA, MOE, run, small

import planner
from planner.studies.frameworks.nearest_plan import plan_launch
from planner.studies.frameworks.support import recompute_policies
from planner.studies.step.advice_candidates import for_speed
from planner.views.export import render_export
from planner.workload.dispatch_buffers import dispatch_buffer_bytes
from planner.workload.recompute_cost import kept_bytes, per_op_keeps_more

TOKENS, HIDDEN, HEADS, LAYERS = 4096, MOE["hidden"], MOE["heads"], MOE["layers"]
MOE_LAYERS, ROWS = LAYERS - 1, TOKENS * MOE["top_k"]
STACKS = ("custom", "megatron", "torchtitan", "automodel")
BALANCED = {"layout__ep": 8, "training__routing": "balanced"}
GRAPHED = BALANCED | {"stack__dispatcher": "hybridep", "stack__cuda_graphs": "full"}
ROUTED_BYTES = MOE_LAYERS * ROWS * (HIDDEN + 3 * MOE["expert_ffn"]) * 2  # input, gate, up and their product


def saved(model=MOE, **changes):
    return kept_bytes(small(model, **changes), "none")


def sent(result, name):
    return result.step.communication[name].sent_bytes_per_gpu


def export(scenario, to):
    return render_export(plan_launch(scenario, to))


def measured_run(name):
    lines = (Path(__file__).parents[1] / "scenarios/measured/runs.jsonl").read_text().splitlines()
    return next(json.loads(line) for line in lines if f'"id":"{name}"' in line)


@pytest.mark.parametrize("stack", STACKS)
def test_only_an_in_house_stack_dispatches_in_fp8(stack):
    result = run(stack__name=stack, stack__dispatcher="deepep", training__precision="fp8", **BALANCED)
    assert sent(result, "ep dispatch") / sent(result, "ep combine") == pytest.approx(0.5 if stack == "custom" else 1)


@pytest.mark.parametrize(
    ("stack", "attention", "width", "gathers"),
    [
        ("custom", "cudnn", 512 + 64, 1),
        ("megatron", "cudnn", HEADS * (192 + 128), 2),
        ("automodel", "cudnn", HEADS * (192 + 128), 2),
        ("torchtitan", "flex", HEADS * (192 + 128), 1),
    ],
)
def test_what_cp_gathers_of_mla(stack, attention, width, gathers):
    result = run(MLA, stack__name=stack, stack__attention=attention, layout__cp=4)
    one_gather = 3 / 4 * TOKENS * width * 2
    assert sent(result, "cp gather") == pytest.approx(gathers * one_gather * LAYERS * 16)  # 16 microbatches


@pytest.mark.parametrize(("model", "kv_width"), [(MLA, HEADS * (192 + 128)), (MOE, 8 * 256)])
def test_flex_attention_saves_every_ranks_keys_and_transformer_engine_only_its_own(model, kv_width):
    def beyond_ring(**changes):
        gathered, ring = (saved(model, layout={"cp": 4, "cp_mode": mode}, **changes) for mode in ("all-gather", "ring"))
        return gathered - ring

    assert beyond_ring(stack__name="megatron") == 0
    assert beyond_ring(stack__name="torchtitan", stack__attention="flex") == LAYERS * 3 / 4 * TOKENS * kv_width * 2


def test_eager_torchtitan_recomputes_a_blocks_last_gemm():
    def flops(**changes):
        return run(DENSE, training__recompute="full", **changes).step.executed_flops_per_gpu

    eager = flops(stack__name="torchtitan")
    down_projections = 2 * TOKENS * HIDDEN * DENSE["ffn"] * LAYERS * 4  # 4 microbatches
    assert eager - flops(stack__name="torchtitan", stack__compile=True) == pytest.approx(down_projections)
    assert eager - flops(stack__compile=False) == pytest.approx(down_projections)


@pytest.mark.parametrize(
    ("changes", "more_bytes"), [({}, 2), ({"stack__compile": True}, 0), ({"stack__dispatcher": "deepep"}, 0)]
)
def test_torchtitans_eager_combine_saves_fp32(changes, more_bytes):
    titan = BALANCED | changes | {"stack__name": "torchtitan"}
    in_bf16 = saved(**titan, stack__habits__combines_in_fp32=False)
    assert saved(**titan) - in_bf16 == MOE_LAYERS * ROWS * HIDDEN * more_bytes


def test_megatron_saves_no_quantised_copy_of_attentions_output():
    fp8 = {"stack__name": "megatron", "training__precision": "fp8"}
    assert saved(**fp8, stack__habits__shares_attention_output=False) - saved(**fp8) == LAYERS * TOKENS * HEADS * 128


@pytest.mark.parametrize(
    ("model", "width"),
    [(MOE, (HEADS + 16) * 128), (MOE | {"qk_norm": "head"}, (HEADS + 16) * 128), (MLA, HEADS * (2 * 192 + 128))],
)
def test_fp8_attention_saves_a_byte_less_of_each_query_key_and_value(model, width):
    assert saved(model) - saved(model, stack__fp8_attention=True) == LAYERS * TOKENS * width


def test_swiglus_input_in_fp8_saves_a_byte_less_of_gate_and_up():
    elements = 2 * (ROWS * MOE["expert_ffn"] + TOKENS * MOE["shared_ffn"])
    assert saved() - saved(stack__fp8_swiglu_input=True) == MOE_LAYERS * elements


def test_deepseek_v3_fits_as_its_report_describes_it():
    assert planner.simulate(planner.load(measured_run("deepseek-v3-report-01")["scenario"])).fits


@pytest.mark.parametrize("name", ["report-small-moe-01", "report-small-moe-02"])
def test_megatrons_unfused_loss_holds_bf16_logits_and_one_fp32_copy(name):
    row = measured_run(name)
    memory = planner.simulate(planner.load(row["scenario"], {"stack.tuning.full_loss_bytes": 6})).memory
    assert memory.allocated_gib == pytest.approx(row["measured"]["allocated_gib"], rel=0.05)


@pytest.mark.parametrize(
    ("changes", "load"),
    [
        ({}, 1.5),
        ({"training__capacity_factor": 1.25}, 1.25),
        ({"training__capacity_factor": 100}, 8),
        ({"training__routing": 2.0}, 2),
        ({"stack__paged_stash": True}, 1.1),
        ({"stack__cuda_graphs": "partial"}, 1),
    ],
)
def test_graphed_experts_save_their_whole_capacity(changes, load):
    eager = saved(stack__name="megatron", **GRAPHED | {"stack__cuda_graphs": "none"})
    assert saved(stack__name="megatron", **GRAPHED | changes) - eager == pytest.approx((load - 1) * ROUTED_BYTES)


@pytest.mark.parametrize("capacity", [{}, {"training__capacity_factor": 1.25}])
def test_torchtitans_estimate_is_that_of_the_capacity_in_its_recipe(capacity):
    titan = GRAPHED | capacity | {"stack__name": "torchtitan", "stack__compile": True, "stack__attention": "flex"}
    text = export(small(**titan), "torchtitan").text
    share = float(re.search(r"non_blocking_capacity_factor = (\S+)", text)[1])
    rows = TOKENS * 8 * min(MOE["experts"] // 8, MOE["top_k"]) * share  # as torchtitan sizes HybridEP's output
    row_bytes = (2 * HIDDEN + 3 * MOE["expert_ffn"]) * 2
    eager = saved(**titan | {"stack__cuda_graphs": "none"})
    assert saved(**titan) - eager == pytest.approx(MOE_LAYERS * (rows - ROWS) * row_bytes)


def test_exports_write_a_capacity_or_say_that_they_cannot():
    def megatron(**changes):
        return export(small(stack__name="megatron", stack__fused_moe=True, **changes), "megatron").text

    capped = BALANCED | {"training__capacity_factor": 1.25}
    assert "--moe-expert-capacity-factor 1.25" in megatron(**capped)
    assert "--moe-expert-rank-capacity-factor 1.25" in megatron(**GRAPHED | capped)
    assert "--moe-expert-rank-capacity-factor 1.5" in megatron(**GRAPHED)
    assert "--moe-paged-stash" not in megatron(**GRAPHED)
    assert "--moe-paged-stash\n" in megatron(**GRAPHED, stack__paged_stash=True)
    titan = export(small(**capped, stack__fp8_swiglu_input=True), "torchtitan").to_dict()
    assert {"training.capacity_factor", "stack.fp8_swiglu_input"} <= {gap["key"] for gap in titan["gaps"]}
    assert titan["nearest"]["set"]["training.capacity_factor"] == "auto"


@pytest.mark.parametrize("to", ["megatron", "torchtitan", "pytorch"])
def test_exports_name_the_network_and_an_untrained_router(to):
    scenario = small(layout__ep=8, training__routing="untrained", cluster__network="efa")
    notes = " ".join(export(scenario, to).to_dict()["notes"])
    assert 'training.routing = "untrained"' in notes and 'cluster.network = "efa"' in notes


def test_dispatch_buffers():
    def gib(stack, dispatcher, seq_len=16384):
        job = {"cluster__gpus": 64, "layout__ep": 64, "training__seq_len": seq_len}
        return dispatch_buffer_bytes(small("kimi-k2.5", stack__name=stack, stack__dispatcher=dispatcher, **job)) / 2**30

    assert gib("megatron", "hybridep") == gib("torchtitan", "deepep") == 14  # 64 · 16,384 · 7,168 · 2 bytes
    assert 0 < gib("megatron", "deepep") == gib("megatron", "deepep", seq_len=4096) < 2
    assert gib("megatron", "all-to-all") == 0


@pytest.mark.parametrize("seed", range(4))
def test_no_recompute_policy_of_a_stack_keeps_more_than_none(seed):
    pick = random.Random(seed).choice
    for _ in range(15):
        scenario = small(
            pick(["qwen3-235b-a22b", "deepseek-v3", "gpt-oss-120b", "qwen3-30b-a3b", "mixtral-8x7b"]),
            cluster__system="b300",
            training__precision=pick(["bf16", "fp8-block", "mxfp8"]),
            layout={"ep": pick([1, 4]), "tp": pick([1, 2]), "cp": pick([1, 2])},
            stack={"name": pick(STACKS), "dispatcher": pick(["all-to-all", "deepep"])},
            **{f"stack__{key}": pick([False, True]) for key in ("compile", "fp8_attention", "fp8_swiglu_input")},
        )
        kept = [kept_bytes(scenario, policy) for policy in recompute_policies(scenario)]
        assert max(kept) == kept_bytes(scenario, "none"), scenario.written


def test_a_compiled_per_op_policy_does_not_save_the_combines_output():
    model = {"base": "qwen3-235b-a22b", "layers": 6}
    job = {"training__precision": "fp8-block", "training__micro_batch": 4, "stack__fp8_attention": True}
    none, per_op = (run(model, layout__ep=16, training__recompute=policy, **job) for policy in ("none", "per-op"))
    assert per_op.memory.needed_gib < none.memory.needed_gib


def test_an_eager_per_op_policy_can_keep_more_than_none():
    """It saves 4 bytes for each element of a routed token, where narrow FP8 experts save little more than 1."""
    narrow = MOE | {"top_k": 16, "expert_ffn": 128}
    job = BALANCED | {"training__recompute": "per-op", "training__precision": "fp8", "stack__compile": False}
    job |= {"stack__habits__unpermute_applies_weights": False}
    assert per_op_keeps_more(small(narrow, **job))
    assert not per_op_keeps_more(small(MOE, **job))


def test_megatron_fsdp_with_tp_or_cp_gets_megatrons_own_warning_before_blackwell():
    def warns(**changes):
        return any("CUDA_DEVICE_MAX_CONNECTIONS" in text for text in run(stack__name="megatron", **changes).warnings)

    fsdp = {"layout__sharding": "fsdp"}
    assert warns(**fsdp, layout__tp=2)
    assert warns(**fsdp, layout__cp=2)
    assert not warns(**fsdp)
    assert not warns(**fsdp, layout__tp=2, cluster__system="b200")
    assert not warns(layout__sharding="zero1", layout__tp=2)


@pytest.mark.parametrize(("stack", "share"), [("megatron", 0.5), ("torchtitan", 1)])
def test_only_torchtitan_gathers_bf16_for_fp8_gemms_under_tp(stack, share):
    job = {"stack__name": stack, "layout__tp": 4, "model__vocab": 128}
    bf16, fp8 = (run(DENSE, **job, training__precision=name).step.communication for name in ("bf16", "fp8"))
    ratio = fp8["tp all-gather"].sent_bytes_per_gpu / bf16["tp all-gather"].sent_bytes_per_gpu
    assert ratio == pytest.approx(share, abs=0.06)  # the embedding and the head stay in BF16


@pytest.mark.parametrize("stack", ["custom", "torchtitan", "automodel"])
def test_only_an_in_house_stack_is_advised_to_overlap_chunks_of_tokens(stack):
    job = {"stack__name": stack, "layout__ep": 16, "training__micro_batch": 4}
    advised = any("stack.ep_overlap" in one.changes for one in planner.advise(small(**job)))
    result = run(**job, stack__ep_overlap=True)
    warned = any("cannot overlap EP's traffic" in text for text in result.warnings)
    assert advised == (not warned) == (stack == "custom")
    assert "EP overlap in chunks of tokens" in result.evidence.unmeasured


@pytest.mark.parametrize("vpp", [1, 2])
def test_megatron_pairs_microbatches_in_a_pipeline_only_when_it_interleaves(vpp):
    layout = {"ep": 8, "pp": 2, "vpp": vpp, "sharding": "zero1"}
    warnings = run(stack__name="megatron", stack__ep_overlap=True, layout=layout).warnings
    assert any("only with a layout.vpp above 1" in text for text in warnings) == (vpp == 1)


@pytest.mark.parametrize(("precision", "advised"), [("bf16", False), ("mxfp8", True)])
def test_megatrons_fused_experts_are_advised_only_where_it_has_the_kernels(precision, advised):
    job = small(stack__name="megatron", cluster__system="b200", training__precision=precision, layout__ep=8)
    assert ({"stack.fused_moe": True} in for_speed(planner.simulate(job), limit_gib=170)) == advised


def test_megatrons_padding_for_muon_is_named_with_its_size():
    job = {"stack__name": "megatron", "optimizer__name": "muon", "layout": {"pp": 4, "sharding": "zero1"}}
    job |= {"cluster__gpus": 256, "training__global_batch": 256}
    padded, plain = (run(DENSE, **job, stack__habits__pads_muon_owners=pads) for pads in (True, False))
    (warning,) = (text for text in padded.warnings + plain.warnings if "Megatron pads" in text)
    assert float(re.search(r"([\d.]+) times", warning)[1]) > 2
    assert padded.memory.breakdown_gib["gradients"] > 2 * plain.memory.breakdown_gib["gradients"]


def test_one_microbatch_is_not_blamed_for_pairing():
    job = {"stack__name": "megatron", "layout__ep": 8, "training__global_batch": 16, "training__seq_len": 1024}
    about_overlap = [text for text in run(**job, stack__ep_overlap=True).warnings if "ep_overlap" in text]
    assert about_overlap == ["stack.ep_overlap: no effect with one microbatch, which has none to pair with."]
