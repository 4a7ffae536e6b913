import csv
import json

import pytest
from jobs import DENSE, MOE, run, small

import planner
from planner.spec.loading import catalog
from planner.spec.loading.profiles import load_model
from planner.workload.layers import decoder_blocks
from planner.workload.totals import count_params, model_flops_per_token

PRESETS = """kimi-k2.5 kimi-k2 deepseek-v3 deepseek-v3.2 deepseek-v2 deepseek-v2-lite moonlight-16b-a3b glm-5 glm-4.5
qwen3-235b-a22b qwen3-30b-a3b qwen3-32b qwen3-8b qwen3-0.6b qwen2.5-7b mixtral-8x7b mixtral-8x22b gpt-oss-20b
gpt-oss-120b llama-3.1-8b llama-3.1-70b llama-3.1-405b llama-2-7b llama-2-13b llama-2-70b
qwen3-next-80b-a3b qwen3.5-27b qwen3.5-35b-a3b qwen3.5-122b-a10b qwen3.5-397b-a17b nemotron-h-56b
nemotron-3-nano-30b-a3b nemotron-3-super-120b-a12b nemotron-3-ultra-550b-a55b nemotron-3.5-lightning-30b-a3b
deepseek-v4-flash deepseek-v4-pro glm-5.2 kimi-k3"""
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 100,
    "vocab_size": 10,
}


def test_real_configs_match_transformers_to_the_parameter_or_are_refused_by_name(data):
    rows = list(csv.DictReader((data / "param-counts.csv").read_text().splitlines()))
    assert len(rows) > 40
    for row in rows:
        path = data / "hf-configs" / row["file"]
        if not row["total_params"]:  # transformers cannot build it
            continue
        if not row["file"].startswith("BAAI"):  # an encoder
            size = run(str(path)).model
            assert [getattr(size, key) for key in list(row)[2:5]] == [
                int(value) for value in list(row.values())[2:5]
            ], path.name
        else:
            with pytest.raises(planner.ScenarioError, match=r'model_type = "\w+": not supported, because it has \w+'):
                small(str(path))


@pytest.mark.parametrize("name", PRESETS.split())
def test_each_preset_is_its_published_config(name, data):
    preset = load_model(name)
    config = data / "hf-configs" / (preset.source.partition("huggingface.co/")[2].replace("/", "--") + ".json")
    if not config.exists():
        config = config.with_name(f"{name}.json")
    labels = {"name", "description", "source", "checkpoint_mtp_layers", "left_out"}
    assert preset.model_dump(exclude=labels) == load_model(str(config)).model_dump(exclude=labels)


def test_the_presets_are_the_documented_ones_and_kimi_has_its_published_size():
    assert sorted(PRESETS.split()) == catalog.names("model")
    assert count_params(load_model("kimi-k2.5")) == (1_026_408_209_408, 1_014_686_023_680, 32_861_477_888)


def test_a_config_is_found_by_its_folder_and_its_code_is_never_run(tmp_path):
    (tmp_path / "modeling.py").write_text("raise SystemExit('ran')")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"auto_map": {"AutoModel": "modeling.Model"}}))
    assert run(str(tmp_path)).model.total_params == 2 * (4 * 64 * 64 + 3 * 64 * 100 + 2 * 64) + 2 * 10 * 64 + 64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "novel"}, 'model_type = "novel": not supported'),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "wide"}, 'hidden_size = "wide": must be a whole number'),
        ({"layer_types": ["linear_attention"]}, "because it has linear_attention layers"),
    ],
)
def test_a_bad_config_names_its_file_and_key(tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(planner.ScenarioError, match=f"config.json: .*{message}"):
        small(str(tmp_path))


def test_overriding_the_width_keeps_the_bases_heads():
    assert small({"base": "llama-3.1-8b", "hidden": 2048}).model.qk_dim == 128
    assert small(DENSE | {"hidden": 1024}).model.qk_dim == 64


@pytest.mark.parametrize(
    ("model", "training", "visible"),
    [
        ({}, {}, lambda q, k: True),
        ({"window": 64}, {}, lambda q, k: q - k < 64),
        ({"window": 64, "window_kind": "chunked"}, {}, lambda q, k: q // 64 == k // 64),
        ({}, {"document_len": 128}, lambda q, k: q // 128 == k // 128),
    ],
)
def test_model_flops_count_the_pairs_that_attend(model, training, visible):
    pairs = sum(visible(q, k) for q in range(512) for k in range(q)) + 512 / 2  # the diagonal counts for half
    weights = 8 * (2 * 2048 * 2048 + 2 * 2048 * 1024 + 3 * 2048 * 8192) + 2048 * 32768
    attention = model_flops_per_token(small(DENSE | model, training={"seq_len": 512} | training)) - 6 * weights
    assert attention == pytest.approx(8 * 6 * 16 * 256 * pairs / 512, rel=0.01)


def test_sparse_attention_costs_less_than_dense_at_long_context():
    long = {"training": {"seq_len": 262_144, "global_batch": 16}, "model__layers": 4}
    sparse, dense = (run(name, **long).step.kernels_s["attention"] for name in ("deepseek-v3.2", "deepseek-v3"))
    assert sparse < dense / 3


def test_mtp_adds_a_layer_and_a_loss_but_not_to_the_models_count():
    plain, extra = run(MOE), run(MOE, training__mtp_layers=1)
    assert extra.model == plain.model
    layer = sum(p.elements for one in decoder_blocks(plain.scenario.model)[-1] for p in one.params())
    added = extra.memory.breakdown_gib["weights"] - plain.memory.breakdown_gib["weights"]
    assert added * 2**30 == pytest.approx((layer + 2 * 2048 * 2048 + 3 * 2048) * 4 / 16)
