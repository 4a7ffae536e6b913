"""Models read from a `config.json`, against what transformers builds from the same file on the meta device."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers

import planner
from planner.spec.loading.huggingface import FAMILIES

# 64 heads, so that every class's default number of key heads divides them.
PLAIN = {
    "num_hidden_layers": 7,
    "hidden_size": 384,
    "num_attention_heads": 64,
    "num_key_value_heads": 2,
    "intermediate_size": 88,
    "vocab_size": 1009,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXTRAL = PLAIN | {"num_local_experts": 6, "num_experts_per_tok": 2}
QWEN_MOE = PLAIN | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
GROUPED = PLAIN | {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "n_shared_experts": 1,
    "first_k_dense_replace": 2,
    "n_group": 2,
    "topk_group": 1,
}
LATENT = GROUPED | {
    "num_key_value_heads": 64,
    "q_lora_rank": 40,
    "kv_lora_rank": 28,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 4,
    "v_head_dim": 10,
}
INDEXED = LATENT | {"index_n_heads": 3, "index_head_dim": 14, "index_topk": 16}

# Every family gets these, since one that ignores a key must be read as ignoring it.
TOGGLES = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "untied": {"tie_word_embeddings": False},
    "attention bias": {"attention_bias": True},
    "no attention bias": {"attention_bias": False},
    "mlp bias": {"mlp_bias": True},
}
HEADS = {"head_dim": {"head_dim": 10}, "default kv heads": {"num_key_value_heads": ...}}
WINDOW = {"window": {"sliding_window": 32}}
NO_WINDOW = {"no window": {"sliding_window": None}}
QWEN_WINDOW = {
    "window": {"use_sliding_window": True, "sliding_window": 32, "max_window_layers": 3},
    "default window": {"use_sliding_window": True},
    "window switched off": {"sliding_window": 32, "max_window_layers": 3},
}
LISTED_WINDOW = {"listed windows": {"layer_types": ["full_attention"] * 2 + ["sliding_attention"] * 5}}
GEMMA = HEADS | {"default vocab": {"vocab_size": ...}}
QWEN_LAYERS = {"sparse step": {"decoder_sparse_step": 2}, "dense layers": {"mlp_only_layers": [0, 4]}}
SHARED = {
    "no dense layer": {"first_k_dense_replace": 0},
    "two shared": {"n_shared_experts": 2},
    "none shared": {"n_shared_experts": 0},
}
DEFAULT_Q = {"default q rank": {"q_lora_rank": ...}}
DEEPSEEK = SHARED | DEFAULT_Q | {"no q rank": {"q_lora_rank": None}}
SPARSE = SHARED | DEFAULT_Q | {"listed layers": {"mlp_layer_types": ["dense", "sparse"] * 3 + ["sparse"]}}
LLAMA4 = {
    "interleaved": {"interleave_moe_layer_step": 2},
    "listed layers": {"moe_layers": [1, 2, 5]},
    "chunks": {"attention_chunk_size": 32, "no_rope_layer_interval": 3},
    "listed chunks": {"no_rope_layers": [1, 0, 0, 1, 1, 0, 1]},
}
GEMMA3 = {"window period": {"sliding_window_pattern": 3}, "default heads": {"num_attention_heads": ...}}
SHARED_INDEXERS = {
    "indexer period": {"index_topk_freq": 3},
    "indexer offset": {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    "indexer pattern": {"index_topk_pattern": "FSSFFSF"},
    "listed indexers": {"indexer_types": ["full"] + ["shared"] * 6},
}
LISTED_MIXERS = {"listed mixers": {"layer_types": ["full_attention"] * 2 + ["linear_attention"] * 5}}
DELTA_SHAPE = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 10}
DELTA_SHAPE |= {"linear_value_head_dim": 14, "linear_conv_kernel_dim": 5}
DELTANET = HEADS | LISTED_MIXERS | {"shape": DELTA_SHAPE, "interval": {"full_attention_interval": 3}}
QWEN_SHARED = QWEN_MOE | {"shared_expert_intermediate_size": 56}
KDA_SHAPE = {"head_dim": 10, "num_heads": 3, "short_conv_kernel_size": 5}
KDA_SHAPE |= {"kda_layers": [1, 2, 4, 5, 6], "full_attn_layers": [3, 7]}
KIMI = {key: value for key, value in LATENT.items() if key != "n_routed_experts"} | {"num_experts": 8}
NEMOTRON = GROUPED | {"hybrid_override_pattern": "ME*-MEM", "moe_shared_expert_intermediate_size": 56}
MAMBA = {
    "shape": {"mamba_num_heads": 6, "mamba_head_dim": 10, "n_groups": 3, "ssm_state_size": 14, "conv_kernel": 5},
    "dense": {"hybrid_override_pattern": "M-M*-M-"},
    "listed layers": {"layers_block_type": ["mamba", "moe", "attention", "moe", "mamba", "mlp", "moe"]},
    "latent": {"moe_latent_size": 40},
    "latent with bias": {"moe_latent_size": 40, "mlp_bias": True},
}
V4 = {key: value for key, value in GROUPED.items() if key != "intermediate_size"} | {"num_key_value_heads": 1}
COMPRESSION = {
    "ratios": {"compress_ratios": [0, 4, 128, 4, 0, 128, 4, 0]},
    "rates": {"compress_rate_csa": 8, "compress_rate_hca": 64},
    "shape": {"head_dim": 64, "q_lora_rank": 40, "o_groups": 4, "o_lora_rank": 12, "hc_mult": 3},
    "indexer": {"index_n_heads": 3, "index_head_dim": 14},
}

# A family's keys, and its own variants of them. `...` leaves a key out.
CONFIGS = {
    "deepseek_v2": (LATENT, DEEPSEEK),
    "deepseek_v3": (LATENT, DEEPSEEK),
    "deepseek_v32": (INDEXED, SPARSE),
    "deepseek_v4": (V4, COMPRESSION | WINDOW),
    "gemma": (PLAIN, GEMMA),
    "gemma2": (PLAIN, GEMMA | WINDOW | LISTED_WINDOW),
    "gemma3_text": (PLAIN, GEMMA | WINDOW | LISTED_WINDOW | GEMMA3),
    "glm4_moe": (GROUPED, HEADS | SHARED | {"qk norm": {"use_qk_norm": True}}),
    "glm_moe_dsa": (INDEXED, SPARSE | SHARED_INDEXERS),
    "gpt_oss": (MIXTRAL, HEADS | WINDOW | LISTED_WINDOW),
    "granite": (PLAIN, HEADS),
    "kimi_k2": (LATENT, DEEPSEEK),
    "kimi_linear": (KIMI, DEEPSEEK | LISTED_MIXERS | {"shape": {"linear_attn_config": KDA_SHAPE}}),
    "llama": (PLAIN, HEADS),
    "llama4_text": (MIXTRAL | {"intermediate_size_mlp": 120}, HEADS | LLAMA4),
    "minimax_m2": (MIXTRAL, HEADS),
    "mistral": (PLAIN, HEADS | WINDOW | NO_WINDOW),
    "mixtral": (MIXTRAL, HEADS | WINDOW),
    "nemotron_h": (NEMOTRON, HEADS | MAMBA),
    "olmo2": (PLAIN, HEADS),
    "olmoe": (PLAIN | {"num_experts": 6, "num_experts_per_tok": 2}, {"default kv heads": HEADS["default kv heads"]}),
    "phi3": (PLAIN, HEADS | WINDOW),
    "qwen2": (PLAIN, HEADS | QWEN_WINDOW),
    "qwen2_moe": (
        QWEN_MOE | {"shared_expert_intermediate_size": 56},
        HEADS | QWEN_WINDOW | QWEN_LAYERS | {"no qkv bias": {"qkv_bias": False}},
    ),
    "qwen3": (PLAIN, HEADS | QWEN_WINDOW),
    "qwen3_5_moe_text": (QWEN_SHARED, DELTANET),
    "qwen3_5_text": (PLAIN, DELTANET),
    "qwen3_next": (QWEN_SHARED, DELTANET | QWEN_LAYERS),
    "qwen3_moe": (QWEN_MOE, HEADS | QWEN_WINDOW | QWEN_LAYERS),
    "qwen3_vl_moe_text": (QWEN_MOE, HEADS | QWEN_LAYERS),
    "qwen3_vl_text": (PLAIN, HEADS),
}
CASES = [(family, variant) for family, (_, variants) in CONFIGS.items() for variant in TOGGLES | variants]


def config_for(family, variant):
    base, variants = CONFIGS[family]
    keys = {key: value for key, value in (base | (TOGGLES | variants)[variant]).items() if value is not ...}
    if not family.startswith("qwen3_vl"):
        return {"model_type": family} | keys
    # These text models have a head only inside their multimodal class, whose config says whether it is tied.
    outer = {"tie_word_embeddings": keys.pop("tie_word_embeddings")} if "tie_word_embeddings" in keys else {}
    parts = {"text_config": {"model_type": family} | keys, "vision_config": {"depth": 1}}
    return {"model_type": family.removesuffix("_text")} | outer | parts


def build(keys):
    """Kimi K2 has no class of its own: its checkpoints name DeepSeek V3's."""
    keys = json.loads(json.dumps(keys))
    kind = keys.pop("model_type").replace("kimi_k2", "deepseek_v3")
    auto = transformers.AutoModelForImageTextToText if "text_config" in keys else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return auto.from_config(transformers.AutoConfig.for_model(kind, **keys))


WINDOWED = ("sliding_attention", "chunked_attention", "compressed_sparse_attention", "heavily_compressed_attention")


def built_figures(model):
    weights = {name: p.numel() for name, p in model.named_parameters() if ".visual." not in name}
    config = model.config.get_text_config()
    window = getattr(config, "attention_chunk_size", None) or getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return {
        "total_params": sum(weights.values()),
        "routed_expert_params": sum(size for name, size in weights.items() if ".experts." in name),
        "windows": [window if kind in WINDOWED else 0 for kind in kinds],
    }


def planned_figures(folder):
    training = {"seq_len": 64, "global_batch": 1}
    scenario = planner.load({"model": str(folder), "cluster": {"system": "h100", "gpus": 1}, "training": training})
    model, size = scenario.model, planner.simulate(scenario).model
    return {
        "total_params": size.total_params,
        "routed_expert_params": size.routed_expert_params,
        "windows": [model.window if model.is_windowed(layer) else 0 for layer in range(model.layers)],
    }


def test_every_family_has_a_config():
    assert CONFIGS.keys() == FAMILIES.keys()


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(("family", "variant"), CASES)
def test_a_config_that_leans_on_class_defaults(family, variant, tmp_path):
    keys = config_for(family, variant)
    (tmp_path / "config.json").write_text(json.dumps(keys))
    assert planned_figures(tmp_path) == built_figures(build(keys))


@pytest.mark.parametrize("family", CONFIGS)
def test_a_config_as_transformers_saves_it(family, tmp_path):
    model = build(config_for(family, "plain"))
    model.config.save_pretrained(tmp_path)
    assert planned_figures(tmp_path) == built_figures(model)


# The presets whose published counts are in no table.
UNLISTED = """qwen3.5-27b qwen3.5-122b-a10b qwen3.5-397b-a17b nemotron-3-super-120b-a12b nemotron-3-ultra-550b-a55b
nemotron-3.5-lightning-30b-a3b deepseek-v4-pro glm-5.2"""


def real_config(name):
    path = Path(os.environ.get("PLANNER_TEST_DATA", ""), "hf-configs", f"{name}.json")
    if not path.exists():
        pytest.skip("PLANNER_TEST_DATA has no such config")
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", UNLISTED.split())
def test_a_preset_has_the_parameters_of_its_real_config(name):
    assert planned_figures(name) == built_figures(build(real_config(name)))


def test_kimi_k3_without_the_parts_that_transformers_lacks(tmp_path):
    keys = real_config("moonshotai--Kimi-K3")["text_config"]
    for key in ("attn_res_block_size", "mla_use_output_gate", "routed_expert_hidden_size", "auto_map"):
        del keys[key]
    del keys["linear_attn_config"]["use_full_rank_gate"]
    (tmp_path / "config.json").write_text(json.dumps(keys))
    assert planned_figures(tmp_path) == built_figures(build(keys | {"hidden_act": "silu"}))
