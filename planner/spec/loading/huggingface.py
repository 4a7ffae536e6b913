"""A Hugging Face `config.json` as a model table. It is read as data: no code of the checkpoint runs.

A config does not say where a model has norms and biases; its `model_type` does. So each type is listed
here with what its class builds, and any other is refused by name.
"""

from collections.abc import Callable
from typing import Any

from planner.files.errors import ScenarioError, refuse
from planner.files.tree import Tree
from planner.spec.model import LAYERS, MAX_LAYERS
from planner.spec.values import check, whole


class Config:
    """The keys of a text model, with errors that name them as the file does."""

    def __init__(self, keys: Tree) -> None:
        self.keys = keys

    def with_defaults(self, **defaults: int) -> "Config":
        return Config(defaults | self.keys)

    def count(self, *names: str, default: int | None = None) -> int:
        """The first of `names` that is present. A null switches an optional part off."""
        for name in names:
            value = self.keys.get(name)
            if value is not None:
                return int(check(name, value, whole(0, 2**31)))
        if default is None:
            raise ScenarioError(f"{names[0]} is missing.")
        return 0 if names[0] in self.keys else default

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.keys.get(name)
        if value is not None and not isinstance(value, bool):
            raise refuse(name, value, "must be true or false")
        return default if value is None else value

    def listed(self, name: str) -> list[Any]:
        value = self.keys.get(name) or []
        if not isinstance(value, list) or len(value) > MAX_LAYERS:
            raise refuse(name, value, f"must be a list, of at most {MAX_LAYERS:,} layers")
        return value

    @property
    def layers(self) -> range:
        count = self.count("num_hidden_layers")
        return range(check("num_hidden_layers", count, LAYERS))


def _pattern(letters: list[str]) -> str:
    """The shortest string that, repeated, spells `letters`."""
    text = "".join(letters)
    return next((text[:n] for n in range(1, len(text)) if text[n:] == text[:-n]), text)


def _window(c: Config, size: int, windowed: Callable[[int], bool] = lambda layer: True) -> Tree:
    kinds = c.listed("layer_types")
    letters = ["F" if kind == "full_attention" else "W" for kind in kinds]
    letters = letters or ["W" if windowed(layer) else "F" for layer in c.layers]
    return {"window": size, "window_pattern": _pattern(letters)} if size and "W" in letters else {}


def _sparse(sparse: list[bool]) -> Tree:
    """Which layers are MoE, as dense first layers where that says it all."""
    dense = sparse.index(True) if True in sparse else len(sparse)
    return {"dense_layers": dense} if all(sparse[dense:]) else {"moe_pattern": _pattern(["DM"[s] for s in sparse])}


def _plain(c: Config, *, kv_heads: int = 0, head_dim: int = 0, tied: bool = False, vocab: int | None = None) -> Tree:
    return {
        "layers": len(c.layers),
        "hidden": c.count("hidden_size"),
        "heads": c.count("num_attention_heads"),
        "kv_heads": c.count("num_key_value_heads", default=kv_heads),
        "head_dim": c.count("head_dim", default=head_dim),
        "ffn": c.count("intermediate_size"),
        "vocab": c.count("vocab_size", default=vocab),
        "tied_embeddings": c.flag("tie_word_embeddings", tied),
        "context_len": c.count("max_position_embeddings", default=0),
    }


def _biases(c: Config, default: bool = False) -> Tree:
    return dict.fromkeys(("qkv_bias", "out_bias"), c.flag("attention_bias", default))


def _experts(c: Config, width: str) -> Tree:
    return {
        "experts": c.count("n_routed_experts", "num_local_experts", "num_experts"),
        "top_k": c.count("num_experts_per_tok", "experts_per_token"),
        "expert_ffn": c.count(width),
    }


def _llama(c: Config) -> Tree:
    return _plain(c) | _biases(c) | {"mlp_bias": c.flag("mlp_bias")}


def _mistral(c: Config) -> Tree:
    return _plain(c, kv_heads=8) | _window(c, c.count("sliding_window", default=4096))


def _phi3(c: Config) -> Tree:
    return _plain(c) | _window(c, c.count("sliding_window", default=0))


def _mixtral(c: Config) -> Tree:
    return _phi3(c) | _plain(c, kv_heads=8) | _experts(c, "intermediate_size") | {"ffn": 0}


def _qwen_window(c: Config, windowed: Callable[[int], bool]) -> Tree:
    return _window(c, c.count("sliding_window", default=4096) if c.flag("use_sliding_window") else 0, windowed)


def _qwen2(c: Config) -> Tree:
    first = c.count("max_window_layers", default=28)
    return _plain(c, kv_heads=32) | _qwen_window(c, lambda layer: layer >= first) | {"qkv_bias": True}


def _qwen3(c: Config) -> Tree:
    return _qwen2(c) | _plain(c, kv_heads=32, head_dim=128) | _biases(c) | {"qk_norm": "head"}


def _qwen_experts(c: Config) -> Tree:
    step, dense = c.count("decoder_sparse_step", default=1) or 1, c.listed("mlp_only_layers")
    return _experts(c, "moe_intermediate_size") | _sparse([i not in dense and (i + 1) % step == 0 for i in c.layers])


def _qwen2_moe(c: Config) -> Tree:
    last = c.count("max_window_layers", default=28)
    shared = c.count("shared_expert_intermediate_size")
    extras = {"qkv_bias": c.flag("qkv_bias", True), "shared_ffn": shared, "shared_gate": shared > 0}
    window = _qwen_window(c, lambda layer: layer % 2 == 0 and layer < last)
    return _plain(c, kv_heads=16) | window | _qwen_experts(c) | extras


def _qwen3_moe(c: Config) -> Tree:
    window = _qwen_window(c, lambda layer: True)
    return _plain(c, kv_heads=4) | window | _biases(c) | _qwen_experts(c) | {"qk_norm": "head"}


def _gemma(c: Config) -> Tree:
    return _plain(c, kv_heads=16, head_dim=256, tied=True, vocab=256_000) | _biases(c)


def _gemma2(c: Config, period: int = 2, vocab: int = 256_000) -> Tree:
    window = _window(c, c.count("sliding_window", default=4096), lambda layer: (layer + 1) % period > 0)
    return _plain(c, kv_heads=4, head_dim=256, tied=True, vocab=vocab) | _biases(c) | window | {"norms_per_layer": 4}


def _gemma3(c: Config) -> Tree:
    period = c.count("sliding_window_pattern", "_sliding_window_pattern", default=6) or 6
    c = c.with_defaults(num_attention_heads=8, max_position_embeddings=131_072)
    return _gemma2(c, period, 262_208) | {"qk_norm": "head"}


def _llama4(c: Config) -> Tree:
    step, interval = c.count("interleave_moe_layer_step", default=1) or 1, c.count("no_rope_layer_interval", default=4)
    moe_layers, rope = c.listed("moe_layers") or c.layers[step - 1 :: step], c.listed("no_rope_layers")
    window = _window(
        c,
        c.count("attention_chunk_size", default=8192),
        lambda layer: bool(rope[layer % len(rope)] if rope else (layer + 1) % (interval or 4)),
    )
    widths = {"ffn": c.count("intermediate_size_mlp"), "shared_ffn": c.count("intermediate_size")}
    experts = _experts(c, "intermediate_size") | _sparse([layer in moe_layers for layer in c.layers])
    chunks = window | {"window_kind": "chunked"} if window else {}
    return _plain(c, kv_heads=8, head_dim=128) | _biases(c) | experts | widths | chunks


def _gpt_oss(c: Config) -> Tree:
    window = _window(c, c.count("sliding_window", default=128), lambda layer: layer % 2 == 0)
    extras = {"ffn": 0, "expert_bias": True, "router_bias": True, "attention_sinks": True}
    return _plain(c, kv_heads=8, head_dim=64) | _biases(c, True) | _experts(c, "intermediate_size") | window | extras


def _grouped_experts(c: Config) -> Tree:
    """Routing as DeepSeek has it: dense first layers, shared experts, and a limit on groups."""
    if c.keys.get("moe_layer_freq") not in (None, 1, "1"):
        raise refuse("moe_layer_freq", c.keys["moe_layer_freq"], "only 1 is supported")
    kinds = c.listed("mlp_layer_types")
    sparse = [kind == "sparse" for kind in kinds] or [i >= c.count("first_k_dense_replace") for i in c.layers]
    limited = c.keys.get("topk_method") != "greedy" and c.count("n_group", default=1) > 1
    groups = {"expert_groups": c.count("n_group"), "top_groups": c.count("topk_group")} if limited else {}
    shared = c.count("n_shared_experts") * c.count("moe_intermediate_size")
    return _experts(c, "moe_intermediate_size") | _sparse(sparse) | groups | {"shared_ffn": shared}


def _deepseek(c: Config) -> Tree:
    latent = {
        "kv_heads": 0,
        "head_dim": c.count("qk_nope_head_dim"),
        "rope_dim": c.count("qk_rope_head_dim"),
        "v_head_dim": c.count("v_head_dim"),
        "q_rank": c.count("q_lora_rank", default=1536),
        "kv_rank": c.count("kv_lora_rank"),
    }
    return _plain(c) | _biases(c) | _grouped_experts(c) | latent


def _indexed(c: Config) -> Tree:
    if set(map(str, c.listed("indexer_types"))) - {"full"} or c.count("index_topk_freq", default=1) > 1:
        raise ScenarioError("layers that share one sparse-attention indexer are not supported.")
    keys = {"index_heads": "index_n_heads", "index_dim": "index_head_dim", "index_top_k": "index_topk"}
    return _deepseek(c) | {ours: c.count(theirs) for ours, theirs in keys.items()}


def _glm4_moe(c: Config) -> Tree:
    extras = {"qkv_bias": c.flag("attention_bias"), "qk_norm": "head" if c.flag("use_qk_norm") else "none"}
    return _plain(c, kv_heads=8) | _grouped_experts(c) | extras


def _olmo2(c: Config) -> Tree:
    return _plain(c) | _biases(c) | {"qk_norm": "layer"}


FAMILIES: dict[str, Callable[[Config], Tree]] = {
    **dict.fromkeys(("llama", "granite"), _llama),
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), _deepseek),
    "deepseek_v2": lambda c: _deepseek(c) | {"mlp_bias": c.flag("mlp_bias")},
    "deepseek_v32": _indexed,
    "glm_moe_dsa": lambda c: _indexed(c.with_defaults(q_lora_rank=2048)),
    **dict.fromkeys(("qwen3", "qwen3_vl_text"), _qwen3),
    "qwen3_moe": _qwen3_moe,
    "qwen3_vl_moe_text": lambda c: _qwen3_moe(c.with_defaults(num_key_value_heads=16)),
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "glm4_moe": _glm4_moe,
    "gpt_oss": _gpt_oss,
    "llama4_text": _llama4,
    "minimax_m2": lambda c: _mixtral(c) | _plain(c, kv_heads=8, head_dim=128) | {"qk_norm": "layer"},
    "mistral": _mistral,
    "mixtral": _mixtral,
    "olmo2": _olmo2,
    "olmoe": lambda c: _olmo2(c) | _experts(c, "intermediate_size") | {"ffn": 0},
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen2_moe": _qwen2_moe,
}

# Keys that betray a part for which there is no cost model.
UNSUPPORTED = {
    "linear_attn_config": "linear attention",
    "linear_num_key_heads": "linear attention (gated DeltaNet)",
    "hybrid_override_pattern": "Mamba layers",
    "ssm_state_size": "Mamba layers",
    "compress_ratios": "compressed attention",
    "hc_mult": "hyper-connections",
    "routed_expert_hidden_size": "latent experts",
    "type_vocab_size": "an encoder's bidirectional attention",
    "is_encoder_decoder": "an encoder",
}


def is_config(table: Tree) -> bool:
    """Whether a table is a Hugging Face config rather than a model file."""
    return not table.keys().isdisjoint({"model_type", "architectures", "num_hidden_layers", "text_config"})


def from_config(config: Tree) -> Tree:
    """The model table for the text model of a config."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    kind = text.get("model_type")
    parts = sorted({part for key, part in UNSUPPORTED.items() if text.get(key)})
    known = (
        "full_attention",
        "sliding_attention",
        "chunked_attention",
        "deepseek_sparse_attention",
        "indexed_attention",
    )
    parts = parts or sorted({f"{k} layers" for k in Config(text).listed("layer_types") if k not in known})
    if parts:
        raise refuse("model_type", kind, f"not supported, because it has {' and '.join(parts)}")
    if not isinstance(kind, str) or kind not in FAMILIES:
        rule = f"not supported. Describe the model in a [model] table, or use one of: {', '.join(sorted(FAMILIES))}"
        raise refuse("model_type", kind, rule)
    outer = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
    return FAMILIES[kind](Config(text | outer))
