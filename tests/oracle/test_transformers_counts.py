"""Models read from a `config.json`, against what transformers builds from the same file on the meta device."""

import json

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

# A family's keys, and its own variants of them. `...` leaves a key out.
CONFIGS = {
    "deepseek_v2": (LATENT, DEEPSEEK),
    "deepseek_v3": (LATENT, DEEPSEEK),
    "deepseek_v32": (INDEXED, SPARSE),
    "gemma": (PLAIN, GEMMA),
    "gemma2": (PLAIN, GEMMA | WINDOW | LISTED_WINDOW),
    "gemma3_text": (PLAIN, GEMMA | WINDOW | LISTED_WINDOW | GEMMA3),
    "glm4_moe": (GROUPED, HEADS | SHARED | {"qk norm": {"use_qk_norm": True}}),
    "glm_moe_dsa": (INDEXED, SPARSE),
    "gpt_oss": (MIXTRAL, HEADS | WINDOW | LISTED_WINDOW),
    "granite": (PLAIN, HEADS),
    "kimi_k2": (LATENT, DEEPSEEK),
    "llama": (PLAIN, HEADS),
    "llama4_text": (MIXTRAL | {"intermediate_size_mlp": 120}, HEADS | LLAMA4),
    "minimax_m2": (MIXTRAL, HEADS),
    "mistral": (PLAIN, HEADS | WINDOW | NO_WINDOW),
    "mixtral": (MIXTRAL, HEADS | WINDOW),
    "olmo2": (PLAIN, HEADS),
    "olmoe": (PLAIN | {"num_experts": 6, "num_experts_per_tok": 2}, {"default kv heads": HEADS["default kv heads"]}),
    "phi3": (PLAIN, HEADS | WINDOW),
    "qwen2": (PLAIN, HEADS | QWEN_WINDOW),
    "qwen2_moe": (
        QWEN_MOE | {"shared_expert_intermediate_size": 56},
        HEADS | QWEN_WINDOW | QWEN_LAYERS | {"no qkv bias": {"qkv_bias": False}},
    ),
    "qwen3": (PLAIN, HEADS | QWEN_WINDOW),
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


def built_figures(model):
    weights = {name: p.numel() for name, p in model.named_parameters() if ".visual." not in name}
    config = model.config.get_text_config()
    window = getattr(config, "attention_chunk_size", None) or getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return {
        "total_params": sum(weights.values()),
        "routed_expert_params": sum(size for name, size in weights.items() if ".experts." in name),
        "windows": [window if kind in ("sliding_attention", "chunked_attention") else 0 for kind in kinds],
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
