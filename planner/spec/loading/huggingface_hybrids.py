"""The Hugging Face model types that have linear layers or compressed attention. See `huggingface.py`."""

from collections.abc import Callable

from planner.files.errors import ScenarioError, refuse
from planner.files.tree import Tree
from planner.spec.loading.huggingface_config import (
    Config,
    attention_bias_keys,
    deepseek_expert_keys,
    expert_keys,
    indexer_keys,
    mla_keys,
    moe_layer_keys,
    qwen_expert_keys,
    repeating,
    shape_keys,
)

MIXER_LETTERS = {"full_attention": "A", "linear_attention": "L"}
NEMOTRON_LETTERS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "L"),
    **dict.fromkeys(("*", "attention", "full_attention"), "A"),
    **dict.fromkeys(("E", "moe"), "E"),
    **dict.fromkeys(("-", "mlp"), "-"),
}
COMPRESSION_LETTERS = {
    "sliding_attention": "W",
    "compressed_sparse_attention": "S",
    "heavily_compressed_attention": "H",
}


def _linear_keys(pattern: str, keys: Tree) -> Tree:
    """A model that is cut short may have no linear layer left."""
    return {"mixer_pattern": pattern} | (keys if "L" in pattern else {})


def _inner(config: Config, name: str) -> Config:
    """The keys of a table inside the config."""
    table = config.keys.get(name) or {}
    if not isinstance(table, dict):
        raise refuse(name, table, "must be a table")
    return Config(table)


# Qwen


def _qwen3_5(config: Config, kv_heads: int = 4) -> Tree:
    """Gated DeltaNet, with gated attention in every few layers."""
    config.require(attn_output_gate=True)
    period = config.count("full_attention_interval", default=4) or 1
    pattern = repeating("".join("L" if (layer + 1) % period else "A" for layer in config.layers))
    if kinds := config.listed("layer_types"):
        pattern = config.pattern("layer_types", kinds, MIXER_LETTERS)
    linear = {
        "linear_heads": config.count("linear_num_value_heads", default=32),
        "linear_key_heads": config.count("linear_num_key_heads", default=16),
        "linear_key_dim": config.count("linear_key_head_dim", default=128),
        "linear_value_dim": config.count("linear_value_head_dim", default=128),
        "linear_conv": config.count("linear_conv_kernel_dim", default=4),
    }
    return {
        **shape_keys(config, kv_heads=kv_heads, head_dim=256),
        **attention_bias_keys(config),
        **_linear_keys(pattern, linear),
        "qk_norm": "head",
        "attention_gate": True,
    }


def _qwen_shared_expert_keys(config: Config) -> Tree:
    width = config.count("shared_expert_intermediate_size")
    return {"shared_ffn": width, "shared_gate": width > 0}


def _qwen3_5_moe(config: Config) -> Tree:
    dense = _qwen3_5(config.with_defaults(intermediate_size=0), kv_heads=2)
    return dense | expert_keys(config, "moe_intermediate_size") | _qwen_shared_expert_keys(config) | {"ffn": 0}


def _qwen3_next(config: Config) -> Tree:
    return _qwen3_5(config, kv_heads=2) | qwen_expert_keys(config) | _qwen_shared_expert_keys(config)


# Kimi


def _kimi_mixer_pattern(config: Config, linear: Config) -> str:
    """`linear_attn_config` numbers the layers from 1."""
    if kinds := config.listed("layer_types"):
        return config.pattern("layer_types", kinds, MIXER_LETTERS)
    kda, full = linear.listed("kda_layers"), linear.listed("full_attn_layers")
    if not kda and not full:
        return repeating("".join("A" if layer and layer % 4 == 0 else "L" for layer in config.layers))
    for layer in config.layers:
        if layer + 1 not in kda and layer + 1 not in full:
            raise ScenarioError(f"linear_attn_config: layer {layer + 1} is in neither kda_layers nor full_attn_layers.")
    return repeating("".join("L" if layer + 1 in kda else "A" for layer in config.layers))


def _kimi_linear(config: Config) -> Tree:
    """KDA and MLA. Kimi K3 adds gates, latent experts and attention residuals, which transformers does not build."""
    config = config.renamed(
        num_experts_per_tok="num_experts_per_token",
        n_shared_experts="num_shared_experts",
        n_group="num_expert_group",
        max_position_embeddings="model_max_length",
    ).with_defaults(first_k_dense_replace=1, n_shared_experts=1)
    inner = _inner(config, "linear_attn_config")
    head_dim = inner.count("head_dim", default=config.count("linear_head_dim", default=128))
    linear = {
        "linear_kind": "kda",
        "linear_heads": inner.count("num_heads", default=config.count("linear_num_heads", default=32)),
        "linear_key_dim": head_dim,
        "linear_value_dim": head_dim,
        "linear_conv": inner.count("short_conv_kernel_size", default=config.count("linear_conv_kernel_dim", default=4)),
        "linear_gate_rank": 0 if inner.flag("use_full_rank_gate") else head_dim,
    }
    latent = config.count("routed_expert_hidden_size", default=0)
    return {
        **shape_keys(config),
        **attention_bias_keys(config),
        **deepseek_expert_keys(config),
        **mla_keys(config, q_rank=0),
        **_linear_keys(_kimi_mixer_pattern(config, inner), linear),
        "tied_embeddings": False,  # whatever the config says
        "attention_gate": config.flag("mla_use_output_gate"),
        "expert_latent": latent,
        "latent_norm": latent > 0 and config.flag("latent_moe_use_norm"),
        "residual_block": config.count("attn_res_block_size", default=0),
    }


# Nemotron


def _nemotron_h(config: Config) -> Tree:
    """Each layer is one of Mamba-2, attention, an MoE or an MLP. Their list says how many there are."""
    config = config.renamed(head_dim="attention_head_dim", n_groups="mamba_n_groups", conv_kernel="mamba_d_conv")
    config.require(use_bias=False, use_conv_bias=True)
    key = next(filter(config.keys.get, ("layers_block_type", "layer_types")), "hybrid_override_pattern")
    given = config.keys.get(key)
    if not given:
        raise ScenarioError("hybrid_override_pattern or layers_block_type is missing.")
    kinds = list(given) if isinstance(given, str) else config.listed(key)
    config = Config(config.keys | {"num_hidden_layers": len(kinds)})
    pattern = config.pattern(key, kinds, NEMOTRON_LETTERS)
    linear = {
        "linear_kind": "mamba2",
        "linear_heads": config.count("mamba_num_heads", default=128),
        "linear_key_heads": config.count("n_groups", default=8),
        "linear_key_dim": config.count("ssm_state_size", default=128),
        "linear_value_dim": config.count("mamba_head_dim", default=64),
        "linear_conv": config.count("conv_kernel", default=4),
    }
    keys = shape_keys(config, kv_heads=8, head_dim=128) | _linear_keys(pattern.replace("E", "-"), linear)
    keys |= {"mixers_alone": True, "gated": False, "mlp_bias": config.flag("mlp_bias")}
    keys["tied_embeddings"] = False  # whatever the config says
    if "E" not in pattern:
        return keys
    keys |= expert_keys(config, "moe_intermediate_size")
    if "-" in pattern:
        keys |= moe_layer_keys([NEMOTRON_LETTERS[kind] != "-" for kind in kinds])
    else:
        keys["ffn"] = 0
    if config.count("n_group", default=1) > 1:
        keys |= {"expert_groups": config.count("n_group"), "top_groups": config.count("topk_group")}
    return keys | {
        "shared_ffn": config.count("moe_shared_expert_intermediate_size"),
        "expert_latent": config.count("moe_latent_size", default=0),
    }


# DeepSeek V4


def _compress_pattern(config: Config) -> str:
    if kinds := config.listed("layer_types"):
        return config.pattern("layer_types", kinds, COMPRESSION_LETTERS)
    if ratios := config.listed("compress_ratios"):
        return config.pattern("compress_ratios", ratios, {0: "W", 4: "S", 128: "H"})
    return repeating("".join("S" if layer > 2 and layer % 2 else "H" for layer in config.layers))


def _deepseek_v4(config: Config) -> Tree:
    """The layers that route by a hash of the token still have a router, and are costed like the rest."""
    config.require(n_shared_experts=1, num_key_value_heads=1)
    config = config.with_defaults(intermediate_size=0, index_n_heads=64, index_head_dim=128, index_topk=512)
    pattern, rates = _compress_pattern(config), _inner(config, "compress_rates")
    sparse = config.count("compress_rate_csa", default=rates.count("compressed_sparse_attention", default=4))
    heavy = config.count("compress_rate_hca", default=rates.count("heavily_compressed_attention", default=128))
    return {
        **shape_keys(config, kv_heads=1, head_dim=512),
        **expert_keys(config, "moe_intermediate_size"),
        **(indexer_keys(config) if "S" in pattern else {}),
        "ffn": 0,
        "shared_ffn": config.count("moe_intermediate_size"),
        "mlp_bias": config.flag("mlp_bias"),
        "q_rank": config.count("q_lora_rank", default=1024),
        "window": config.count("sliding_window", default=128),
        "compress_pattern": pattern,
        "sparse_compression": sparse,
        "heavy_compression": heavy,
        "out_groups": config.count("o_groups", default=8),
        "out_rank": config.count("o_lora_rank", default=1024),
        "attention_sinks": True,
        "residual_streams": config.count("hc_mult", default=4),
    }


HYBRID_FAMILIES: dict[str, Callable[[Config], Tree]] = {
    "deepseek_v4": _deepseek_v4,
    "kimi_linear": _kimi_linear,
    "nemotron_h": _nemotron_h,
    "qwen3_5_moe_text": _qwen3_5_moe,
    "qwen3_5_text": _qwen3_5,
    "qwen3_next": _qwen3_next,
}
