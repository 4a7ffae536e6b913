"""Linear, compressed and sparse layers: published kernel timings, closed forms, and the search's bounds."""

import random
from itertools import accumulate, combinations, pairwise

import pytest
from hybrids import COMPRESSED, DELTANET, HYBRIDS, KDA, MAMBA, SHARED_INDEX
from jobs import MLA, keys, run, small
from search_trees import random_layouts, shares_of_simulated, solver_for

import planner
from planner.machine.kernels import Kernels
from planner.machine.mixers import scan_s, sparse_attention_s
from planner.spec.loading.profiles import load_model
from planner.workload import kv_cache
from planner.workload.builder import OpBuilder
from planner.workload.layers import distinct_layers
from planner.workload.layers.compressed import Compressed, SparseCompressed, WindowOnly
from planner.workload.ops import FusedAttention, Scan
from planner.workload.recompute_cost import kept_bytes
from planner.workload.stage_layers import even_cuts, usual_stage_layers
from planner.workload.totals import count_params, model_flops_per_token

MIB = 2**20


def burst(system):
    return Kernels(small(cluster__system=system).system, sustained=False)


def picked(heads):
    return FusedAttention("attention", 4096 * heads, 2048, 576, 512, "bf16", kernel="picked", heads=heads)


# The kernels' constants were taken from these timings, so the tests show that the curves' forms can follow them.


@pytest.mark.parametrize(
    ("system", "kind", "tokens", "heads", "backward", "ms"),
    [
        ("h200", "deltanet", 8192, 32, False, 0.47),  # FLA's kernels, as FlashQLA timed them
        ("h200", "deltanet", 8192, 32, True, 1.44),
        ("h200", "deltanet", 32768, 32, False, 1.89),
        ("h200", "deltanet", 32768, 32, True, 5.70),
        ("h200", "deltanet", 32768, 8, False, 0.90),
        ("gb200", "deltanet", 32768, 32, False, 1.84),
        ("gb200", "deltanet", 32768, 32, True, 6.17),
        ("gb200", "deltanet", 8192, 96, False, 1.27),  # as FLA did
        ("gb200", "deltanet", 8192, 96, True, 3.47),
        ("gb200", "kda", 8192, 96, False, 2.33),  # as FlashKDA did
    ],
)
def test_a_scan_takes_its_published_time(system, kind, tokens, heads, backward, ms):
    scan = Scan(kind, tokens * heads, tokens, 128, 128, backward)
    assert scan_s(burst(system), scan) * 1e3 == pytest.approx(ms, rel=0.12)


@pytest.mark.parametrize(("system", "tflops"), [("h800", 640), ("b200", 1450)])
def test_sparse_attention_reaches_flashmlas_rate(system, tflops):
    kernel = picked(heads=128)
    assert kernel.flops / sparse_attention_s(burst(system), kernel) / 1e12 == pytest.approx(tflops, rel=0.02)


@pytest.mark.parametrize(
    ("kind", "ms"), [(WindowOnly, [0.20, 0.67]), (SparseCompressed, [0.53, 2.55]), (Compressed, [0.22, 0.78])]
)
def test_compressed_attention_takes_the_times_that_primus_measured(kind, ms):
    scenario = small("deepseek-v4-flash", cluster__system="mi355x")
    (core,) = [op for op in kind(scenario.model).ops(OpBuilder(scenario)) if op.modules == ("attention",)]
    kernels = [one for one in (*core.forward, *core.backward) if isinstance(one, FusedAttention)]
    assert [sparse_attention_s(burst("mi355x"), one) * 1e3 for one in kernels] == pytest.approx(ms, rel=0.08)


def attention_s(model, **changes):
    return run(model, **changes).step.kernels_s["attention"]


def test_sparse_attention_follows_its_own_rate_and_not_the_dense_kernels():
    usual = attention_s(SHARED_INDEX)
    assert attention_s(SHARED_INDEX, stack__attention="flash2") == usual
    assert attention_s(SHARED_INDEX, stack__tuning__sparse_attention_efficiency=0.5) == pytest.approx(2 * usual, 0.02)
    assert attention_s(MLA, stack__tuning__sparse_attention_efficiency=0.5) == attention_s(MLA)


def test_tp_does_not_speed_sparse_attention_up_once_a_tokens_heads_do_not_fill_a_tile():
    seconds = [sparse_attention_s(burst("h100"), picked(heads)) for heads in (128, 64, 16)]
    assert seconds[0] == pytest.approx(2 * seconds[1], rel=0.01) and seconds[1] == seconds[2]


@pytest.mark.parametrize(
    ("layout", "padded"),
    [({"tp": 2}, False), ({"tp": 4}, True), ({"cp": 4}, False), ({"cp": 4, "cp_mode": "all-to-all"}, True)],
)
def test_a_split_that_leaves_sparse_attention_too_few_heads_is_warned_of(layout, padded):
    warnings = run(SHARED_INDEX | {"heads": 128}, layout=layout).warnings
    assert any("pads a rank's 32 heads to 64" in warning for warning in warnings) == padded


@pytest.mark.parametrize(
    ("model", "loss", "idle"),
    [
        (SHARED_INDEX, "sparse", True),
        (COMPRESSED, "sparse", True),
        (SHARED_INDEX, "dense", False),
        (MLA, "sparse", False),
    ],
)
def test_a_dense_kernel_that_nothing_runs_on_is_warned_of(model, loss, idle):
    usual, other = (run(model, training__indexer_loss=loss, stack__attention=name) for name in ("auto", "flash2"))
    warned = [any("stack.attention: no effect" in warning for warning in one.warnings) for one in (usual, other)]
    assert warned == [False, idle] and (usual.step.time_s == other.step.time_s) == idle


# Closed forms


def test_qwen_has_the_flops_that_megatron_bridge_reports():
    scenario = small("qwen3.5-35b-a3b", training__mtp_layers=1)
    assert model_flops_per_token(scenario) == pytest.approx(22.47e9, rel=0.01)


def test_kimi_k3_is_the_sum_of_its_tensors():
    """The shapes are those of SGLang 1.0.1's model."""
    h, width, latent = 7168, 96 * 128, 3584
    kda = 5 * h * width + 128 * (h + width) + 96 * h + 3 * width * 4 + width + 96 + 128
    mla = 1536 * (h + 1 + 96 * 192) + 576 * h + 512 * (1 + 96 * 256) + 2 * h * width
    moe = 896 * (h + 3 * latent * 3072) + 3 * h * 6144 + 2 * h * latent + latent
    norms_and_residuals = 93 * 6 * h + 3 * h
    total = 69 * kda + 24 * mla + 92 * moe + 3 * h * 33792 + norms_and_residuals + 2 * 163840 * h
    assert count_params(load_model("kimi-k3")).total == total


@pytest.mark.parametrize(
    ("name", "state_bytes", "token_bytes"),
    [
        ("qwen3.5-35b-a3b", 30 * (2 * MIB + 3 * 8192 * 2), 10 * 2 * 2 * 256),
        ("nemotron-3-nano-30b-a3b", 23 * (2 * MIB + 3 * 6144 * 2), 6 * 2 * 2 * 128),
        ("kimi-k3", 69 * (6 * MIB + 3 * 36864 * 2), 24 * 576),
        ("glm-5.2", 0, 78 * 576 + 21 * 128),
    ],
)
def test_a_served_sequence_has_a_state_beside_its_cache(name, state_bytes, token_bytes):
    model = load_model(name)
    for tokens in (1024, 65536):
        assert kv_cache.sequence_bytes(model, tokens, "fp8") == state_bytes + tokens * token_bytes


def test_a_compressed_cache_grows_only_by_its_entries():
    short, long = (kv_cache.sequence_bytes(load_model("deepseek-v4-flash"), tokens, "fp8") for tokens in (1024, 2048))
    assert (long - short) / 1024 == 21 * (512 + 128) / 4 + 20 * 512 / 128


def test_decoding_reads_and_writes_every_state():
    job = {"model": "nemotron-3-nano-30b-a3b", "cluster": {"system": "h200"}, "inference": {"batch": 1000}}
    served = planner.inference(job)
    assert served.decode.breakdown_s["memory_bound"] > 2 * 1000 * 23 * 2 * MIB / 4.8e12


def test_a_serving_answer_has_the_state_its_copies_for_drafts_and_the_vision_warning():
    job = {"model": "qwen3.5-35b-a3b", "cluster": {"system": "h200"}, "inference": {"batch": 8, "gpus": 1}}
    plain = planner.inference(job)
    drafting = planner.inference(job, {"inference.draft_tokens": 2, "inference.accepted_len": 2})
    state_bytes = 30 * (2 * MIB + 3 * 8192 * 2)
    assert plain.kv_cache.state_bytes_per_sequence == state_bytes
    added_gib = drafting.decode.memory_gib["kv_cache"] - plain.decode.memory_gib["kv_cache"]
    assert added_gib * 2**30 == pytest.approx(8 * (2 * state_bytes + (8192 + 1024) * 2 * 2 * 256))
    assert "Only the text model" in " ".join(plain.warnings)


def test_a_linear_layer_costs_the_same_for_each_token_at_any_length():
    linear = DELTANET | {"mixer_pattern": "L"}
    short, long = (attention_s(linear, training__seq_len=tokens) for tokens in (32768, 262144))
    assert long == pytest.approx(8 * short, rel=0.04)


def test_cp_sends_states_of_a_fixed_size_or_else_every_token():
    def sent(name, tokens, **changes):
        step = run(DELTANET, layout__cp=4, training__seq_len=tokens, **changes).step
        return step.communication[name].sent_bytes_per_gpu / step.communication[name].calls

    assert sent("cp state", 4096) == sent("cp state", 8192) == 3 * 16 * 128 * 256 * 4
    width_in, width_out = 2 * 8 * 128 + 16 * 128 + 2 * 16, 16 * 128
    assert sent("cp all-to-all", 4096, stack__name="megatron") == 3 / 4 * 1024 * (width_in + width_out) / 2 * 2


@pytest.mark.parametrize("document_len", ["auto", 128])
def test_full_recompute_keeps_the_picks_that_later_layers_share(document_len):
    job = {"training__recompute": "full", "training__document_len": document_len}
    own, shared = (kept_bytes(small(SHARED_INDEX | {"index_pattern": one}, **job), "full") for one in ("F", "FSSS"))
    assert own == 0 and shared == 2 * 4096 * 512 * 4  # indexers · tokens · picks · INT32


def test_latent_experts_are_sent_narrow_tokens():
    wide, narrow = (run(MAMBA | {"expert_latent": width}, layout__ep=8).step.communication for width in (0, 512))
    assert wide["ep dispatch"].sent_bytes_per_gpu == pytest.approx(4 * narrow["ep dispatch"].sent_bytes_per_gpu)


def test_an_mtp_block_has_attention_and_experts_whatever_the_last_layer_has():
    names = ("nemotron-3-super-120b-a12b", "deepseek-v4-flash", "glm-5.2")
    assert [load_model(name).mtp_layer_types for name in names] == [
        ("gqa", "latent moe"),
        ("windowed compressed", "moe"),
        ("sparse", "moe"),
    ]


# Stages


def test_even_cuts_are_the_best_of_all():
    rng = random.Random(0)
    for _ in range(200):
        weights = [rng.randrange(10) for _ in range(rng.randint(1, 8))]
        parts = rng.randint(1, len(weights))
        every = ([0, *cuts, len(weights)] for cuts in combinations(range(1, len(weights)), parts - 1))
        cuts = even_cuts(weights, parts)
        assert len(set(cuts)) == parts + 1
        assert unevenness(weights, cuts) == min(unevenness(weights, other) for other in every)


def unevenness(weights, cuts):
    runs = [sum(weights[start:end]) for start, end in pairwise(cuts)]
    return max(runs), sum(weight**2 for weight in runs)


@pytest.mark.parametrize("chunks", [2, 3, 6, 11, 16, 21])
def test_stages_keep_shared_indexers_together(chunks):
    scenario = small("glm-5.2")
    *cuts, total = accumulate(usual_stage_layers(scenario, chunks))
    assert total == 78 and not any(scenario.model.shares_indexer(cut) for cut in cuts if cut < total)


def test_a_stage_with_costlier_layers_gets_fewer():
    model = MAMBA | {"mixer_pattern": "LLLLLL-AAAA", "layers": 11}
    changes = {"layout__pp": 2, "training__seq_len": 65536}
    usual, by_count = run(model, **changes), run(model, **changes, layout__stage_layers=[6, 5])
    assert usual.scenario.layout.stage_layers == (9, 2) and usual.step.time_s < 0.8 * by_count.step.time_s


def test_an_even_split_of_unequal_layers_is_kept_and_a_better_one_is_named():
    model = MAMBA | {"mixer_pattern": "LLLLLLL-AAAA", "layers": 12}
    changes = {"layout__pp": 2, "training__seq_len": 65536}
    usual, better = run(model, **changes), run(model, **changes, layout__stage_layers=[10, 2])
    assert usual.scenario.layout.stage_layers == (6, 6) and better.step.time_s < 0.8 * usual.step.time_s
    assert "layout.stage_layers = [10, 2]" in " ".join(usual.warnings)
    assert "stage_layers" not in " ".join(better.warnings)


def test_a_cut_between_layers_that_share_an_indexer_is_warned_of():
    def warned(**layout):
        return any("shares an indexer" in warning for warning in run(SHARED_INDEX, layout=layout).warnings)

    assert warned(pp=2, stage_layers=[3, 5]) and not warned(pp=2) and not warned(pp=4)


# Bad input


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (MLA | {"mixer_pattern": "LA"}, "model.linear_heads is required"),
        (DELTANET | {"mixer_pattern": "A"}, "linear_heads = 16: has no meaning without an L"),
        (DELTANET | {"linear_key_heads": 5}, "must divide model.linear_heads = 16"),
        (DELTANET | {"linear_gate_rank": 8}, "unless model.linear_kind is kda"),
        (DELTANET | {"mixers_alone": True}, "no layer has an MLP"),
        (SHARED_INDEX | {"index_pattern": "SF"}, "no picks to share"),
        (COMPRESSED | {"kv_heads": 2}, "all heads share one key"),
        (COMPRESSED | {"qk_norm": "head"}, "compressed attention does not have it"),
        (COMPRESSED | {"compress_pattern": "WH"}, "without an S"),
        (KDA | {"residual_streams": 2}, "cannot go with"),
    ],
)
def test_keys_that_disagree_are_refused(model, message):
    with pytest.raises(planner.ScenarioError, match=message):
        small(model)


def test_tp_has_to_divide_the_groups_of_a_layer():
    for model, message in ((MAMBA, "4 key heads or groups"), (COMPRESSED, "4 groups of heads")):
        with pytest.raises(planner.ScenarioError, match=message):
            small(model, layout__tp=8)


# Everything together


@pytest.mark.parametrize("name", HYBRIDS)
def test_tp_cuts_every_layers_activations(name):
    whole, cut = (small(HYBRIDS[name], layout__tp=tp, stack__name="megatron") for tp in (1, 2))
    for layer in distinct_layers(whole.model):
        saved = [sum(op.saved_bytes for op in layer.ops(OpBuilder(scenario))) for scenario in (whole, cut)]
        assert saved[1] == pytest.approx(saved[0] / 2, rel=0.1), layer


def random_solver(model, seed):
    pick = random.Random(seed).choice
    changes = keys(
        cluster__system=pick(["h100", "gb200"]),
        training__precision=pick(["bf16", "fp8"]),
        training__mtp_layers=pick([0, 1]),
        optimizer__name=pick(["adamw", "muon"]),
        stack__name=pick(["custom", "megatron", "torchtitan"]),
        stack__dispatcher=pick(["all-to-all", "deepep"]),
        stack__ep_overlap=pick([False, True]),
        stack__cuda_graphs=pick(["none", "partial", "full"]),
        **pick([{}, {}, {"training__lora_rank": 16, "training__lora_targets": "attention,experts"}]),
        search={"cp_mode": pick(["all-gather", "ring", "all-to-all"]), "tp": [1, 2], "ep": [1, 4], "cp": [1, 2]},
    )
    job = {"model": model, "cluster": {"system": "h100", "gpus": 8}, "training": {"seq_len": 4096, "global_batch": 32}}
    return solver_for(job, changes)


@pytest.mark.thorough
@pytest.mark.parametrize("name", HYBRIDS)
def test_no_bound_exceeds_the_simulation(name):
    solvers = [random_solver(HYBRIDS[name], f"{name} {seed}") for seed in range(3)]
    assert sum(len(shares_of_simulated(solver, random_layouts(solver, 5))) for solver in solvers) > 12
