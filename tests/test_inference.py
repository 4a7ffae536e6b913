"""Serving against closed forms, and its error against what the answer says of it."""

import json
from dataclasses import replace
from functools import cache, reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import DENSE, MLA, MOE

import planner
from planner.engine.steady_state import repeat
from planner.spec.inference import Inference
from planner.spec.loading.profiles import shipped_table
from planner.spec.loading.serving import read_served
from planner.studies.serving import step as simulated
from planner.studies.serving.deployment import Deployment
from planner.studies.serving.inference import inference, serve
from planner.studies.serving.pricing import FITTED_FILE, shipped_constants

GIB = 2**30
PRICES = {"list_usd_per_million_input": 0.5, "list_usd_per_million_output": 2.5}


@pytest.fixture(autouse=True)
def short_curves(monkeypatch):
    monkeypatch.setattr("planner.studies.serving.inference.CURVE_POINTS", 2)


def source(model=MLA, system="h100", **keys):
    return {"model": model, "cluster": {"system": system}, "inference": keys}


def served(model=MLA, system="h100", **keys):
    return inference(source(model, system, **keys))


def deployed(model=MLA, system="h100", **keys):
    return Deployment(read_served(source(model, system, **keys))[0], shipped_constants())


def decode_step(model=MLA, **keys):
    return deployed(model, **keys).decode.decode_step(keys["batch"])


def prefill_step(model=MLA, **keys):
    return deployed(model, **keys).prefill.prefill_step(8192)


def test_kimis_cache_is_exact_and_whole_on_every_tp_rank():
    kv = served("kimi-k2.5", "b300", tp=8, gpus=8, batch=1).kv_cache
    assert kv.bytes_per_token == kv.bytes_per_token_per_gpu == 61 * (512 + 64) == 35_136
    assert (kv.gqa_bytes_per_token, kv.gqa_bytes_per_token_per_gpu) == (61 * 2 * 8 * 128, 61 * 2 * 128)


@pytest.mark.parametrize(("tp", "kv_heads"), [(1, 8), (4, 2), (16, 1)])
def test_gqa_shares_out_whole_heads(tp, kv_heads):
    pool = deployed("llama-3.1-8b", tp=tp, kv_precision="bf16").decode
    assert pool.sequence_bytes == (8192 + 1024) * 32 * 2 * kv_heads * 128 * 2


def test_weights_by_hand():
    total, experts = 1_026_408_209_408, 60 * 384 * 3 * 7168 * 2048
    server = deployed("kimi-k2.5", "b300", gpus=8, precision="bf16", expert_precision="int4").decode.server
    rest, packed = 2 * (total - experts), experts * (1 / 2 + 2 / 32)
    assert server.weight_bytes(whole=True) == pytest.approx(rest + packed, rel=1e-7)
    assert server.weight_bytes() == pytest.approx(rest + packed / 8, rel=1e-6)
    uneven = deployed("kimi-k2.5", "b300", gpus=72, precision="bf16", expert_precision="int4").decode
    assert uneven.weight_bytes == pytest.approx(rest + packed * 6 / 384, rel=1e-5)


def test_the_largest_batch_fills_the_memory_and_one_more_does_not_fit():
    full = served(gpus=4)
    held, sequence = full.decode.memory_gib, 8 * 576 * (8192 + 1024) / GIB
    assert held["kv_cache"] == pytest.approx(full.batch / 4 * sequence)
    assert 0 <= 0.9 * 79.2 - held["weights"] - held["kv_cache"] - held["activations"] < 1.01 * sequence
    assert (full.fits, served(gpus=4, batch=full.batch + 1).fits) == (True, False)


def test_the_floor_gives_the_largest_batch_that_keeps_to_it():
    chosen = served(DENSE, min_tokens_per_s_per_user=100)
    assert 1 < chosen.batch < chosen.largest_batch
    assert (
        chosen.served_tokens_per_s_per_user >= 100 > served(DENSE, batch=chosen.batch + 1).served_tokens_per_s_per_user
    )
    assert any("is missed" in warning for warning in served(DENSE, min_tokens_per_s_per_user=1e6).warnings)


def test_one_sequence_decodes_at_about_the_speed_of_reading_the_weights():
    read_s = 2 * (70.55e9 - 128256 * 8192) / 3.35e12
    assert 1 < decode_step("llama-3.1-70b", gpus=1, precision="bf16", batch=1, input_len=16).seconds / read_s < 1.35


def test_a_long_context_decodes_at_about_the_speed_of_reading_the_cache():
    step = decode_step("llama-3.1-8b", gpus=1, batch=8, input_len=100_000, output_len=2, kv_precision="bf16")
    assert 1 < step.breakdown_s["attention"] / (8 * 100_000 * 131_072 / 3.35e12) < 1.4


def test_prefill_runs_at_a_plausible_share_of_the_peak():
    flops = 2 * 68.45e9 + 80 * 64 * 2 * 256 * 4096
    rate = deployed("llama-3.1-70b", gpus=1, precision="bf16", kv_precision="bf16").prefill_rate()
    assert 0.55 < rate * flops / 989e12 < 0.8


def test_only_the_chosen_experts_are_read():
    wide = MOE | {"hidden": 8192, "expert_ffn": 8192}
    one, many = (decode_step(wide, gpus=1, batch=n, precision="bf16").breakdown_s["experts"] for n in (1, 128))
    assert many / one == pytest.approx(32 / 4, rel=0.1)


def test_cached_tokens_are_attended_to_but_not_computed():
    cold, warm = (prefill_step(DENSE, input_len=2**16, prefix_cache_hits=hits).breakdown_s for hits in (0, 0.5))
    assert warm["attention"] / cold["attention"] == pytest.approx(1.5, rel=0.02)
    assert warm["gemm"] == pytest.approx(cold["gemm"], rel=0.01)


def test_a_window_bounds_the_cache_and_sparse_attention_only_the_reading():
    windowed, sparse = DENSE | {"window": 512}, MLA | {"index_heads": 8, "index_dim": 64, "index_top_k": 512}
    short, long = (decode_step(windowed, batch=64, input_len=n).seconds for n in (2**12, 2**16))
    assert short == pytest.approx(long)
    assert deployed(windowed).decode.sequence_bytes == 512 * 8 * 2 * 8 * 128
    assert deployed(windowed, trims_windows=False).decode.sequence_bytes == deployed(DENSE).decode.sequence_bytes
    assert deployed(sparse).decode.sequence_bytes == (8192 + 1024) * 8 * (576 + 64)
    whole, chosen = (decode_step(one, batch=64, input_len=2**16).breakdown_s["attention"] for one in (MLA, sparse))
    assert chosen / whole == pytest.approx(64 / 576, rel=0.3)


def test_overlap_hides_the_dispatch_and_skipping_layers_changes_nothing(monkeypatch):
    apart, paired = (prefill_step(gpus=16, ep_overlap=way) for way in (False, True))
    assert paired.breakdown_s.get("ep", 0) < apart.breakdown_s["ep"]
    assert paired.seconds < apart.seconds
    assert sum(paired.breakdown_s.values()) == pytest.approx(paired.seconds)
    monkeypatch.setattr(simulated, "repeat", lambda *words: repeat(*words, skip=False))
    assert prefill_step(gpus=16, ep_overlap=True).seconds == pytest.approx(paired.seconds)


def test_a_mixed_step_reads_the_weights_once():
    server = deployed("llama-3.1-70b", gpus=1, precision="bf16", input_len=16).decode.server
    prompts, decoding = server.prefill_batch(16), server.decode_batch(16)
    apart = [server.step(batch).breakdown_s for batch in (prompts, decoding)]
    mixed = server.step(prompts, beside=decoding).breakdown_s
    assert mixed["gemm"] == pytest.approx(apart[0]["gemm"], rel=0.02)
    assert mixed["attention"] == pytest.approx(apart[0]["attention"] + apart[1]["attention"])


@pytest.mark.parametrize(("batch", "mixed_steps"), [(1, True), (8, True), (8, False)])
def test_a_shared_pool_against_counting_its_steps(batch, mixed_steps):
    """Requests that are evenly staggered, for one round: each step either has one new prompt or none."""
    keys = {"gpus": 1, "batch": batch, "input_len": 2048, "output_len": 63, "mixed_steps": mixed_steps}
    server = deployed(DENSE, **keys).decode.server
    prompt, everyone = server.prefill_batch(2048), server.decode_batch(batch)
    others = server.decode_batch(batch - 1) if mixed_steps and batch > 1 else None
    decode_steps = 63 - (batch - 1 if others else 0)
    round_s = batch * server.step(prompt, others).seconds + decode_steps * server.step(everyone).seconds
    assert served(DENSE, **keys).served_tokens_per_s_per_user == pytest.approx(63 / round_s, rel=1e-6)


def test_both_ends_hold_a_cache_in_transit_and_the_link_bounds_prefill():
    prompt_gib = 2048 * 8 * 576 / GIB
    apart = served(gpus=1, pools="separate", input_len=2048)
    assert apart.decode.memory_gib["kv_transfer"] == prompt_gib
    assert apart.prefill.memory_gib["kv_transfer"] == 8192 / 2048 * prompt_gib
    assert served(gpus=1).decode.memory_gib["kv_transfer"] == 0
    cached = served(DENSE, gpus=1, pools="separate", input_len=2**16, prefix_cache_hits=0.999, batch=1)
    prefill_s = cached.prefill_share * (2**16 + 1024) / cached.total_tokens_per_s_per_gpu
    assert 1 < prefill_s / (2**16 * cached.kv_cache.bytes_per_token / 50e9) < 2.5  # a NIC of 400 Gb/s


@pytest.mark.parametrize(("tokens", "ep"), [(1, 1), (16, 1), (64, 1), (4, 8), (32, 8)])
def test_the_experts_that_are_read_against_drawing_them(tokens, ep):
    build = deployed("qwen3-235b-a22b", gpus=8, tp=8, ep=ep).decode.server
    build = build._blocks(build.decode_batch(tokens)).build
    random, shape = np.random.default_rng(0), build.popularity_spread**-2
    busiest = []
    for _ in range(200):
        ranked = np.log(random.gamma(shape, size=128)) + random.gumbel(size=(tokens, 128))
        chosen = np.unique(np.argsort(-ranked)[:, :8])
        busiest.append(np.bincount(chosen // (128 // ep)).max())
    assert build.experts_read(128 // ep, tokens) == pytest.approx(np.mean(busiest), rel=0.1)


def test_mxfp4_is_multiplied_in_fp8_where_the_gpu_can():
    def experts_s(system, precision):
        return prefill_step(MOE, system=system, gpus=1, expert_precision=precision).breakdown_s["experts"]

    assert experts_s("h100", "mxfp4") == pytest.approx(experts_s("h100", "int4"), rel=0.01)
    assert experts_s("b200", "mxfp4") == pytest.approx(experts_s("b200", "mxfp8"), rel=0.1)


def test_measured_rates_give_the_cost_by_hand():
    rates = {"measured_prefill_tokens_per_s_per_gpu": 10_000, "measured_decode_tokens_per_s_per_gpu": 1000}
    keys = {"gpus": 2, "batch": 50, "input_len": 10_000, "output_len": 500, "prefix_cache_hits": 0.75}
    keys |= PRICES | {"list_usd_per_million_cached": 0.1, "utilisation": 0.5}
    found = inference(source(DENSE, **rates, **keys), {"cluster.usd_per_gpu_hour": 3.6})
    assert (found.cost.usd_per_million_input, found.cost.usd_per_million_output) == pytest.approx((0.05, 2))
    assert found.cost.margin == pytest.approx(1 - 0.0015 / (0.00125 + 0.00075 + 0.00125))
    assert (found.tokens_per_s_per_user, found.served_tokens_per_s_per_user) == pytest.approx((40, 40 / 1.5))
    assert (found.total_tokens_per_s_per_gpu, found.prefill_share) == pytest.approx((10_500 / 0.75, 1 / 3))
    assert (found.assumed, found.accuracy) == ([], "Both rates are your own measurements.")


PREFILL, DECODE = "prefill_tokens_per_s_per_gpu", "decode_tokens_per_s_per_gpu"
SEPARATE = {"pools": "separate"}
# key: its value, the other keys that let it matter, a figure that must fall, and one that must rise
EFFECTS = {
    "input_len": (32768, {}, DECODE, "first_token_s"),
    "output_len": (8192, {}, "largest_batch", None),
    "prefix_cache_hits": (0.9, {}, "cost.usd_per_million_input", "total_tokens_per_s_per_gpu"),
    "gpus": (8, {}, "decode.memory_gib.weights", "largest_batch"),
    "tp": (2, {}, "largest_batch", None),
    "ep": (2, {"tp": 1}, None, "decode.etp"),
    "ep_overlap": (True, {}, DECODE, None),
    "pools": ("separate", {}, "decode.memory_gib.activations", "served_tokens_per_s_per_user"),
    "prefill_gpus": (2, SEPARATE, None, "prefill.memory_gib.weights"),
    "prefill_tp": (2, SEPARATE, "prefill.memory_gib.weights", "prefill.tp"),
    "prefill_ep": (2, SEPARATE, None, "prefill.etp"),
    "mixed_steps": (False, {}, "total_tokens_per_s_per_gpu", "cost.usd_per_million_input"),
    "prefill_chunk": (512, {}, PREFILL, "largest_batch"),
    "precision": ("bf16", {}, None, "weight_bytes"),
    "expert_precision": ("int4", {}, "weight_bytes", "largest_batch"),
    "kv_precision": ("bf16", {}, DECODE, "kv_cache.bytes_per_token"),
    "trims_windows": (False, {"model": "gpt-oss-20b"}, "largest_batch", "kv_cache.bytes_per_token"),
    "memory_fraction": (0.5, {}, "largest_batch", None),
    "batch": (256, {}, "tokens_per_s_per_user", DECODE),
    "min_tokens_per_s_per_user": (50, {"batch": "auto"}, "batch", "tokens_per_s_per_user"),
    "accepted_len": (2.5, {}, "largest_batch", "tokens_per_s_per_user"),
    "draft_tokens": (4, {"accepted_len": 2.5}, "tokens_per_s_per_user", None),
    "utilisation": (0.5, {}, None, "cost.usd_per_request"),
    "list_usd_per_million_input": (1, PRICES, None, "cost.margin"),
    "list_usd_per_million_cached": (0, PRICES | {"prefix_cache_hits": 0.9}, "cost.margin", None),
    "list_usd_per_million_output": (5, PRICES, None, "cost.margin"),
    "measured_prefill_tokens_per_s_per_gpu": (10, {}, PREFILL, "first_token_s"),
    "measured_decode_tokens_per_s_per_gpu": (10, {}, "tokens_per_s_per_user", "cost.usd_per_million_output"),
}


@cache
def figures(*keys):
    return served(**{"gpus": 4, "batch": 64} | dict(keys)).to_dict()


@pytest.mark.parametrize("key", Inference.model_fields)
def test_every_key_has_its_effect(key):
    value, others, falls, rises = EFFECTS[key]
    before, after = figures(*others.items()), figures(*others.items(), (key, value))
    for path, sign in ((falls, -1), (rises, 1)):
        if path:
            old, new = (reduce(dict.get, path.split("."), tree) for tree in (before, after))
            assert sign * (new - old) > 0


def test_a_key_with_no_effect_says_so():
    idle = {"expert_precision": "int4", "ep_overlap": True, "min_tokens_per_s_per_user": 1}
    idle |= {"list_usd_per_million_cached": 0, "trims_windows": True, "mixed_steps": True}
    found = inference(source(DENSE, batch=1, **SEPARATE, **PRICES, **idle) | {"layout": {"tp": 2}}, {"cluster.gpus": 8})
    for key in (*(f"inference.{key}" for key in idle), "layout.tp", "cluster.gpus"):
        assert key in " ".join(found.warnings)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tp": 3}, "inference.tp = 3: must divide the model's 16 heads"),
        ({"ep": 64}, "has 32 experts"),
        ({"gpus": 6, "tp": 4}, "inference.gpus = 6: must be a multiple of tp = 4"),
        ({"precision": "nvfp4"}, "h100 does not have it"),
        ({"accepted_len": 3, "draft_tokens": 1}, "inference.draft_tokens = 1"),
        ({"prefill_gpus": 2}, "needs inference.pools"),
        ({"list_usd_per_million_input": 1}, "needs inference.list_usd_per_million_output"),
    ],
)
def test_bad_input_names_its_cause(keys, message):
    with pytest.raises(planner.ScenarioError, match=message):
        served(**keys)


@settings(max_examples=10)
@given(st.data())
def test_any_deployment_has_finite_figures_that_add_up_and_load_again(data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    model = pick(DENSE, MOE | {"window": 512, "window_pattern": "WF"}, MLA)
    keys = {"gpus": pick(2, 6, 24), "tp": pick("auto", 1, 2), "ep": pick("auto", 1, 2) if "experts" in model else 1}
    keys |= {"input_len": pick(1, 5000, 2**22), "prefix_cache_hits": pick(0, 0.94, 1), "batch": pick("auto", 1, 7)}
    keys |= {"pools": pick("together", "separate"), "accepted_len": pick(1, 2.2), "precision": pick("auto", "int4")}
    found = served(model, pick("a100-80gb", "gb200"), **keys)
    json.dumps(found.to_dict(), allow_nan=False)
    for pool in (found.prefill, found.decode):
        assert sum(pool.breakdown_s.values()) == pytest.approx(pool.step_s)
        assert pool.fits == (pool.needed_gib <= pool.capacity_gib)
    again = Deployment(read_served(found.scenario)[0], shipped_constants())
    assert again.decode_rate(found.batch) == found.decode_tokens_per_s_per_gpu


def test_training_has_no_bearing_on_serving():
    illegal = inference("composer-2.5", {"cluster.system": "h100", "layout.tp": 7, "inference.batch": 32})
    alone = serve(read_served(source("kimi-k2.5", batch=32))[0])
    assert (alone.fits, alone.gpus) == (True, 32)
    assert replace(illegal, scenario={}, warnings=[]) == replace(alone, scenario={}, warnings=[])


def test_the_command_shows_the_error_and_the_assumptions(cli, monkeypatch, tmp_path):
    status, screen, _ = cli("inference", "kimi-k2.5-serving", "--report", "out.html")
    assert status == 0
    assert max(map(len, screen.splitlines())) <= 80
    median = f"a median of {shipped_table(FITTED_FILE)['error']['median']:.0%}"
    for text in (" ".join(screen.split()), (tmp_path / "out.html").read_text()):
        assert all(words in text for words in ("35,136", "$2.50", median, "prefix_cache_hits", "usd_per_gpu_hour"))
    flags = json.loads(cli("inference", "--model", "qwen3-8b", "--system", "h100", "--gpus", 2, "--json")[1])
    assert (flags["format"], flags["gpus"], flags["decode"]["tp"]) == (1, 2, 2)
