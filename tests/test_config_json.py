"""What a Hugging Face config says beyond the model's shape is reported or refused."""

import json

import pytest

import planner
from planner.spec.loading.huggingface import from_config
from planner.spec.loading.profiles import load_model


def real_config(data, name):
    (path,) = (data / "hf-configs").glob(f"*--{name}.json")
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("DeepSeek-V3", {}, ["training.mtp_layers = 1", "quantised"]),
        ("MiniMax-M2", {"quantization_config": None}, ["training.mtp_layers = 3"]),
        ("MiniMax-M2", {"quantization_config": None, "use_mtp": False}, []),
        ("Kimi-K2.5", {}, ["vision encoder", "quantised"]),
        ("Qwen3.5-35B-A3B", {}, ["training.mtp_layers = 1", "vision encoder"]),
        ("Qwen3-0.6B", {}, []),
        ("Qwen3-0.6B", {"attention_dropout": 0.1, "attn_logit_softcapping": 50.0}, ["soft-caps", "dropout"]),
    ],
)
def test_what_is_not_counted_gets_a_warning(data, name, changes, expected):
    model = load_model(from_config(real_config(data, name) | changes))
    for words, warning in zip(expected, model.left_out_warnings(trained_mtp_layers=0), strict=True):
        assert words in warning
    assert not any("MTP" in warning for warning in model.left_out_warnings(trained_mtp_layers=1))


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("GLM-5", "index_topk_pattern", "FSSF", "index_topk_pattern lists 4 layers, but num_hidden_layers = 78"),
        ("GLM-5", "indexer_types", ["full", "borrowed"], 'indexer_types = "borrowed": is not a supported kind'),
        ("DeepSeek-V4-Flash", "compress_ratios", [8] * 43, "compress_ratios = 8: is not a supported kind"),
        ("Nemotron-H-56B-Base-8K", "hybrid_override_pattern", "M-G-", 'hybrid_override_pattern = "G"'),
        ("Nemotron-H-56B-Base-8K", "use_bias", True, "use_bias = true"),
        ("Qwen3-Next-80B-A3B-Instruct", "attn_output_gate", False, "attn_output_gate = false"),
        ("Qwen3-0.6B", "hc_mult", 4, "hyper-connections"),
        ("MiniMax-M2", "attn_type_list", [0, 1], "linear attention"),
        ("MiniMax-M2", "shared_intermediate_size", 1024, "shared_intermediate_size = 1024"),
        ("Qwen3-30B-A3B", "shared_expert_intermediate_size", 768, "shared_expert_intermediate_size = 768"),
        ("Qwen3-30B-A3B", "qkv_bias", True, "qkv_bias = true"),
        ("Qwen3-0.6B", "add_cross_attention", True, "cross-attention"),
    ],
)
def test_a_key_that_describes_another_model_is_refused(data, name, key, value, message):
    with pytest.raises(planner.ScenarioError, match=message):
        from_config(real_config(data, name) | {key: value})


def test_a_pattern_in_which_every_layer_has_its_own_indexer_is_the_plain_model(data):
    config = real_config(data, "GLM-5")
    assert from_config(config | {"index_topk_pattern": "F" * 78, "index_topk_freq": 4}) == from_config(config)
