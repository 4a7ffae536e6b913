"""A Hugging Face `config.json` as a model table. It is read as data: no code of the checkpoint runs.

A config does not say where a model has norms and biases; its `model_type` does. So each type has a function here that
states what its class in `transformers` builds, with that class's defaults. Any other type is refused by name.
"""

from collections.abc import Callable

from planner.files.errors import ScenarioError, refuse
from planner.files.tree import Tree
from planner.spec.loading.huggingface_config import (
    Config,
    attention_bias_keys,
    deepseek_expert_keys,
    expert_keys,
    indexer_keys,
    left_out_keys,
    mla_keys,
    moe_layer_keys,
    qwen_expert_keys,
    repeating,
    shape_keys,
    window_keys,
)
from planner.spec.loading.huggingface_hybrids import HYBRID_FAMILIES


def _llama(config: Config) -> Tree:
    return {
        **shape_keys(config),
        **attention_bias_keys(config),
        "mlp_bias": config.flag("mlp_bias"),
    }


def _llama4(config: Config) -> Tree:
    moe_step = config.count("interleave_moe_layer_step", default=1) or 1
    no_rope_interval = config.count("no_rope_layer_interval", default=4) or 4
    moe_layers = config.listed("moe_layers") or config.layers[moe_step - 1 :: moe_step]
    rope_flags = config.listed("no_rope_layers")  # despite the name, 1 is a layer with RoPE

    def has_rope(layer: int) -> bool:
        if rope_flags:
            return bool(rope_flags[layer % len(rope_flags)])
        return (layer + 1) % no_rope_interval != 0

    window = window_keys(config, config.count("attention_chunk_size", default=8192), has_rope)
    if window:
        window["window_kind"] = "chunked"
    return {
        **shape_keys(config, kv_heads=8, head_dim=128),
        **attention_bias_keys(config),
        **expert_keys(config, "intermediate_size"),
        **moe_layer_keys([layer in moe_layers for layer in config.layers]),
        "ffn": config.count("intermediate_size_mlp"),
        "shared_ffn": config.count("intermediate_size"),
        **window,
    }


def _mistral(config: Config) -> Tree:
    return shape_keys(config, kv_heads=8) | window_keys(config, config.count("sliding_window", default=4096))


def _mixtral(config: Config) -> Tree:
    return {
        **shape_keys(config, kv_heads=8),
        **window_keys(config, config.count("sliding_window", default=0)),
        **expert_keys(config, "intermediate_size"),
        "ffn": 0,
    }


def _minimax_m2(config: Config) -> Tree:
    config.require(shared_intermediate_size=0, use_qk_norm=True, qk_norm_type="per_layer")
    if any(kind != 1 for kind in config.listed("attn_type_list")):
        raise ScenarioError("attn_type_list: only 1, full attention, is supported. 0 is linear attention.")
    return _mixtral(config) | shape_keys(config, kv_heads=8, head_dim=128) | {"qk_norm": "layer"}


def _phi3(config: Config) -> Tree:
    return shape_keys(config) | window_keys(config, config.count("sliding_window", default=0))


def _qwen_window_size(config: Config) -> int:
    if config.flag("use_sliding_window"):
        return config.count("sliding_window", default=4096)
    return 0


def _qwen2(config: Config, head_dim: int = 0) -> Tree:
    first_windowed = config.count("max_window_layers", default=28)
    return {
        **shape_keys(config, kv_heads=32, head_dim=head_dim),
        **window_keys(config, _qwen_window_size(config), lambda layer: layer >= first_windowed),
        "qkv_bias": True,
    }


def _qwen3(config: Config) -> Tree:
    return _qwen2(config, head_dim=128) | attention_bias_keys(config) | {"qk_norm": "head"}


def _qwen2_moe(config: Config) -> Tree:
    window_layers = config.count("max_window_layers", default=28)
    shared_ffn = config.count("shared_expert_intermediate_size")
    return {
        **shape_keys(config, kv_heads=16),
        **window_keys(config, _qwen_window_size(config), lambda layer: layer % 2 == 0 and layer < window_layers),
        **qwen_expert_keys(config),
        "qkv_bias": config.flag("qkv_bias", default=True),
        "shared_ffn": shared_ffn,
        "shared_gate": shared_ffn > 0,
    }


def _qwen3_moe(config: Config) -> Tree:
    config.require(shared_expert_intermediate_size=0, use_qk_norm=True, qkv_bias=config.flag("attention_bias"))
    return {
        **shape_keys(config, kv_heads=4),
        **window_keys(config, _qwen_window_size(config)),
        **attention_bias_keys(config),
        **qwen_expert_keys(config),
        "qk_norm": "head",
    }


def _gemma(config: Config) -> Tree:
    return shape_keys(config, kv_heads=16, head_dim=256, tied=True, vocab=256_000) | attention_bias_keys(config)


def _gemma2(config: Config, full_attention_every: int = 2, vocab: int = 256_000) -> Tree:
    window_size = config.count("sliding_window", default=4096)
    return {
        **shape_keys(config, kv_heads=4, head_dim=256, tied=True, vocab=vocab),
        **attention_bias_keys(config),
        **window_keys(config, window_size, lambda layer: (layer + 1) % full_attention_every != 0),
        "norms_per_layer": 4,
    }


def _gemma3(config: Config) -> Tree:
    period = config.count("sliding_window_pattern", "_sliding_window_pattern", default=6) or 6
    config = config.with_defaults(num_attention_heads=8, max_position_embeddings=131_072)
    return _gemma2(config, full_attention_every=period, vocab=262_208) | {"qk_norm": "head"}


def _gpt_oss(config: Config) -> Tree:
    return {
        **shape_keys(config, kv_heads=8, head_dim=64),
        **attention_bias_keys(config, default=True),
        **expert_keys(config, "intermediate_size"),
        **window_keys(config, config.count("sliding_window", default=128), lambda layer: layer % 2 == 0),
        "ffn": 0,
        "expert_bias": True,
        "router_bias": True,
        "attention_sinks": True,
    }


def _deepseek_v3(config: Config) -> Tree:
    return (
        shape_keys(config) | attention_bias_keys(config) | deepseek_expert_keys(config) | mla_keys(config, q_rank=1536)
    )


def _deepseek_v2(config: Config) -> Tree:
    return _deepseek_v3(config) | {"mlp_bias": config.flag("mlp_bias")}


def _indexer_pattern(config: Config) -> str:
    """Which layers reuse an earlier layer's picks. The first of the keys that is given decides."""
    key = "indexer_types" if config.listed("indexer_types") else "index_topk_pattern"
    given = config.keys.get(key)
    if given:
        letters = {"F": "F", "full": "F", "S": "S", "shared": "S"}
        return config.pattern(key, list(given) if isinstance(given, str) else config.listed(key), letters)
    period = config.count("index_topk_freq", default=1) or 1
    offset = config.count("index_skip_topk_offset", default=2)
    return repeating("".join("S" if max(layer - offset + 1, 0) % period else "F" for layer in config.layers))


def _deepseek_v32(config: Config) -> Tree:
    """DeepSeek-V3 with sparse attention, whose indexer picks the keys for each query."""
    pattern = _indexer_pattern(config)
    return _deepseek_v3(config) | indexer_keys(config) | ({"index_pattern": pattern} if "S" in pattern else {})


def _glm4_moe(config: Config) -> Tree:
    return {
        **shape_keys(config, kv_heads=8),
        **deepseek_expert_keys(config),
        "qkv_bias": config.flag("attention_bias"),
        "qk_norm": "head" if config.flag("use_qk_norm") else "none",
    }


def _olmo2(config: Config) -> Tree:
    return shape_keys(config) | attention_bias_keys(config) | {"qk_norm": "layer"}


def _olmoe(config: Config) -> Tree:
    return _olmo2(config) | expert_keys(config, "intermediate_size") | {"ffn": 0}


FAMILIES: dict[str, Callable[[Config], Tree]] = {
    "deepseek_v2": _deepseek_v2,
    "deepseek_v3": _deepseek_v3,
    "deepseek_v32": _deepseek_v32,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "glm4_moe": _glm4_moe,
    "glm_moe_dsa": lambda config: _deepseek_v32(config.with_defaults(q_lora_rank=2048)),
    "gpt_oss": _gpt_oss,
    "granite": _llama,
    "kimi_k2": _deepseek_v3,
    "llama": _llama,
    "llama4_text": _llama4,
    "minimax_m2": _minimax_m2,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "olmo2": _olmo2,
    "olmoe": _olmoe,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen2_moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "qwen3_vl_moe_text": lambda config: _qwen3_moe(config.with_defaults(num_key_value_heads=16)),
    "qwen3_vl_text": _qwen3,
    **HYBRID_FAMILIES,
}
"""For each supported `model_type`, the function that turns its config into a model table."""

SUPPORTED_LAYER_TYPES = (
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "deepseek_sparse_attention",
    "indexed_attention",
)

# Keys that show that a model has a part which only the types in `HYBRID_FAMILIES` are read with, and that part.
HYBRID_PARTS = {
    "linear_attn_config": "linear attention",
    "linear_num_key_heads": "linear attention (gated DeltaNet)",
    "hybrid_override_pattern": "Mamba layers",
    "ssm_state_size": "Mamba layers",
    "compress_ratios": "compressed attention",
    "hc_mult": "hyper-connections",
    "routed_expert_hidden_size": "latent experts",
}
# Keys that show that a model has a part for which there is no cost model, and that part.
UNSUPPORTED = {
    "type_vocab_size": "an encoder's bidirectional attention",
    "use_bidirectional_attention": "an encoder's bidirectional attention",
    "add_cross_attention": "cross-attention",
    "pruned_heads": "pruned heads",
    "is_encoder_decoder": "an encoder",
}


def is_config(table: Tree) -> bool:
    """Whether a table is a Hugging Face config rather than a model file."""
    return not table.keys().isdisjoint({"model_type", "architectures", "num_hidden_layers", "text_config"})


def _unsupported_parts(config: Config) -> list[str]:
    parts = {part for key, part in UNSUPPORTED.items() if config.keys.get(key)}
    if config.keys.get("model_type") in tuple(HYBRID_FAMILIES):  # which check their own kinds of layer
        return sorted(parts)
    parts |= {part for key, part in HYBRID_PARTS.items() if config.keys.get(key)}
    if not parts:
        parts = {f"{kind} layers" for kind in config.listed("layer_types") if kind not in SUPPORTED_LAYER_TYPES}
    return sorted(parts)


def from_config(config: Tree) -> Tree:
    """The model table for a config. Of a multimodal model, only the text model is read."""
    keys = config
    if isinstance(config.get("text_config"), dict):
        keys = dict(config["text_config"])
        if "tie_word_embeddings" in config:
            keys["tie_word_embeddings"] = config["tie_word_embeddings"]
    text_model = Config(keys)

    model_type = keys.get("model_type")
    unsupported = _unsupported_parts(text_model)
    if unsupported:
        raise refuse("model_type", model_type, f"not supported, because it has {' and '.join(unsupported)}")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        rule = f"not supported. Describe the model in a [model] table, or use one of: {', '.join(sorted(FAMILIES))}"
        raise refuse("model_type", model_type, rule)
    return FAMILIES[model_type](text_model) | left_out_keys(text_model, config)
