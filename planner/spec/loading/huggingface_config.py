"""Reading a Hugging Face config: its keys one by one, and the groups of them that many model types share.

Each `*_keys` function returns some keys of a `[model]` table.
"""

import json
from collections.abc import Callable
from typing import Any

from planner.files.errors import ScenarioError, refuse
from planner.files.tree import Tree
from planner.spec.model import LAYERS, MAX_LAYERS, LeftOut
from planner.spec.values import check, whole

KEYS_OF_LEFT_OUT_PART: dict[LeftOut, tuple[str, ...]] = {
    "vision": ("vision_config",),
    "audio": ("audio_config",),
    "softcap": ("attn_logit_softcapping", "final_logit_softcapping"),
    "dropout": ("attention_dropout", "resid_pdrop", "embd_pdrop"),
    "quantization": ("quantization_config",),
}


class Config:
    """The keys of a config's text model. Errors name them as the file does."""

    def __init__(self, keys: Tree) -> None:
        self.keys = keys

    def with_defaults(self, **defaults: int) -> "Config":
        """A copy that has these values for the keys that the file leaves out."""
        return Config(defaults | self.keys)

    def count(self, *names: str, default: int | None = None) -> int:
        """The value of the first of `names` that has one.

        Without a `default` it is required. With one, an explicit null is 0, since it switches an optional part off.
        """
        for name in names:
            value = self.keys.get(name)
            if value is not None:
                return int(check(name, value, whole(0, 2**31)))
        if default is None:
            raise ScenarioError(f"{names[0]} is missing.")
        if names[0] in self.keys:
            return 0
        return default

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.keys.get(name)
        if value is None:
            return default
        if not isinstance(value, bool):
            raise refuse(name, value, "must be true or false")
        return value

    def listed(self, name: str) -> list[Any]:
        """A list with an item for each layer, or for some. It is empty if the key is absent."""
        value = self.keys.get(name) or []
        if not isinstance(value, list) or len(value) > MAX_LAYERS:
            raise refuse(name, value, f"must be a list, of at most {MAX_LAYERS:,} layers")
        return value

    def require(self, **supported: object) -> None:
        """Refuse any of these keys that has another value: it would describe a part that is not built here."""
        for name, only_value in supported.items():
            value = self.keys.get(name)
            if value is not None and value != only_value:
                raise refuse(name, value, f"only {json.dumps(only_value)} is supported")

    def pattern(self, name: str, kinds: list[Any], letters: dict[Any, str]) -> str:
        """The kinds of layer that the key `name` lists, as a repeating string of their `letters`."""
        for kind in kinds:
            if not isinstance(kind, str | int) or kind not in letters:
                raise refuse(name, kind, "is not a supported kind of layer", list(letters))
        if len(kinds) < len(self.layers):
            raise ScenarioError(f"{name} lists {len(kinds)} layers, but num_hidden_layers = {len(self.layers)}.")
        return repeating("".join(letters[kind] for kind in kinds[: len(self.layers)]))

    def renamed(self, **old_names: str) -> "Config":
        """A copy in which each keyword has the value of its other name, where the file uses that."""
        return Config({new: self.keys[old] for new, old in old_names.items() if old in self.keys} | self.keys)

    @property
    def layers(self) -> range:
        """The layers' indices."""
        count = self.count("num_hidden_layers")
        return range(check("num_hidden_layers", count, LAYERS))


def shape_keys(
    config: Config, *, kv_heads: int = 0, head_dim: int = 0, tied: bool = False, vocab: int | None = None
) -> Tree:
    """The keys that every model has. The arguments are the defaults of its config class in `transformers`."""
    return {
        "layers": len(config.layers),
        "hidden": config.count("hidden_size"),
        "heads": config.count("num_attention_heads"),
        "kv_heads": config.count("num_key_value_heads", default=kv_heads),
        "head_dim": config.count("head_dim", default=head_dim),
        "ffn": config.count("intermediate_size"),
        "vocab": config.count("vocab_size", default=vocab),
        "tied_embeddings": config.flag("tie_word_embeddings", tied),
        "context_len": config.count("max_position_embeddings", default=0),
    }


def attention_bias_keys(config: Config, default: bool = False) -> Tree:
    """For a model in which `attention_bias` covers all four of attention's projections."""
    has_bias = config.flag("attention_bias", default)
    return {"qkv_bias": has_bias, "out_bias": has_bias}


def window_keys(config: Config, size: int, is_windowed: Callable[[int], bool] = lambda layer: True) -> Tree:
    """Windowed attention of `size` tokens, in the layers of `layer_types`, or else those where `is_windowed`."""
    windowed = [kind != "full_attention" for kind in config.listed("layer_types")]
    if not windowed:
        windowed = [is_windowed(layer) for layer in config.layers]
    if not size or not any(windowed):
        return {}
    return {"window": size, "window_pattern": _repeating_pattern(windowed, yes="W", no="F")}


def expert_keys(config: Config, width_key: str) -> Tree:
    """The routed experts, whose width is under `width_key`."""
    return {
        "experts": config.count("n_routed_experts", "num_local_experts", "num_experts"),
        "top_k": config.count("num_experts_per_tok", "experts_per_token"),
        "expert_ffn": config.count(width_key),
    }


def qwen_expert_keys(config: Config) -> Tree:
    """Qwen's MoE: in every so many layers, but for those listed."""
    moe_step = config.count("decoder_sparse_step", default=1) or 1
    dense_layers = config.listed("mlp_only_layers")
    is_moe = [layer not in dense_layers and (layer + 1) % moe_step == 0 for layer in config.layers]
    return expert_keys(config, "moe_intermediate_size") | moe_layer_keys(is_moe)


def deepseek_expert_keys(config: Config) -> Tree:
    """DeepSeek's MoE: dense first layers, shared experts and group-limited routing."""
    moe_frequency = config.keys.get("moe_layer_freq")
    if moe_frequency not in (None, 1, "1"):
        raise refuse("moe_layer_freq", moe_frequency, "only 1 is supported")
    is_moe = [kind == "sparse" for kind in config.listed("mlp_layer_types")]
    if not is_moe:
        dense_layers = config.count("first_k_dense_replace")
        is_moe = [layer >= dense_layers for layer in config.layers]

    keys = expert_keys(config, "moe_intermediate_size") | moe_layer_keys(is_moe)
    if config.keys.get("topk_method") != "greedy" and config.count("n_group", default=1) > 1:
        keys["expert_groups"] = config.count("n_group")
        keys["top_groups"] = config.count("topk_group")
    keys["shared_ffn"] = config.count("n_shared_experts") * keys["expert_ffn"]
    return keys


def mla_keys(config: Config, q_rank: int) -> Tree:
    """`q_rank` is the default of the config's class."""
    return {
        "kv_heads": 0,
        "head_dim": config.count("qk_nope_head_dim"),
        "rope_dim": config.count("qk_rope_head_dim"),
        "v_head_dim": config.count("v_head_dim"),
        "q_rank": config.count("q_lora_rank", default=q_rank),
        "kv_rank": config.count("kv_lora_rank"),
    }


def indexer_keys(config: Config) -> Tree:
    return {
        "index_heads": config.count("index_n_heads"),
        "index_dim": config.count("index_head_dim"),
        "index_top_k": config.count("index_topk"),
    }


def moe_layer_keys(is_moe: list[bool]) -> Tree:
    """Which layers are MoE: `dense_layers` if every dense layer comes first, and otherwise `moe_pattern`."""
    dense_layers = is_moe.count(False)
    if all(is_moe[dense_layers:]):
        return {"dense_layers": dense_layers}
    return {"moe_pattern": _repeating_pattern(is_moe, yes="M", no="D")}


def left_out_keys(config: Config, whole_file: Tree) -> Tree:
    """What the checkpoint has beyond the model that is costed, so that an answer can say so."""
    keys: Tree = {}
    mtp_layers = config.count("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers", default=0)
    if mtp_layers and config.flag("use_mtp", default=True):
        keys["checkpoint_mtp_layers"] = mtp_layers
    left_out = [
        part
        for part, names in KEYS_OF_LEFT_OUT_PART.items()
        if any(config.keys.get(name) or whole_file.get(name) for name in names)
    ]
    if left_out:
        keys["left_out"] = left_out
    return keys


def _repeating_pattern(flags: list[bool], *, yes: str, no: str) -> str:
    """The shortest string that, repeated, has the letter `yes` or `no` for each layer's flag."""
    return repeating("".join(yes if flag else no for flag in flags))


def repeating(letters: str) -> str:
    """The shortest string that, repeated, starts with these letters."""
    for period in range(1, len(letters)):
        if letters[period:] == letters[:-period]:
            return letters[:period]
    return letters
