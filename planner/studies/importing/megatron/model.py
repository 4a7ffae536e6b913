"""The model that Megatron's flags build."""

import re
from pathlib import PurePosixPath

from planner.files.errors import refuse
from planner.files.tree import Tree
from planner.spec.loading import catalog
from planner.spec.loading.profiles import load_model
from planner.spec.model import MAX_LAYERS
from planner.studies.frameworks.megatron.flags import DIRECT_FLAGS
from planner.studies.importing.draft import Draft
from planner.studies.importing.megatron import layers
from planner.studies.importing.megatron.flags import Flags, as_written
from planner.studies.importing.megatron.log import TOKENIZER_VOCAB
from planner.studies.importing.megatron.patterns import layer_bits, repeating
from planner.studies.importing.presets import presets_like, shape_of, state_model

REQUIRED = ("num-layers", "hidden-size", "num-attention-heads")
GPT2_VOCAB = 50257
NOTICEABLE_PADDING = 1.02


def read_model(flags: Flags, config: Tree | None, draft: Draft, hint: str) -> None:
    """`config` is the model of a config.json. Flags that give a shape win over it, since they are what runs."""
    if "model" in draft.overrides:
        return
    if not any(flags.get(name) or flags.is_open(name) for name in REQUIRED):
        _read_named_model(flags, config, draft)
        return
    for name in REQUIRED:
        if not flags.whole(name) and not flags.is_open(name):
            draft.ask(DIRECT_FLAGS[name].key, f"the files have no --{name}")
    if not all(map(flags.whole, REQUIRED)):
        return
    if flags.whole("num-layers") > MAX_LAYERS:
        raise refuse("--num-layers", flags.get("num-layers"), f"the limit is {MAX_LAYERS:,}")
    table = _dense(flags)
    table |= _attention(flags, table) | _experts(flags, table, draft)
    table |= layers.mixers(flags, table["layers"], table["hidden"])
    if flags.on("enable-mhc-connections"):
        table |= flags.sizes(mhc_num_residual_streams=4)
    if table.get("linear_kind") == "kda" and "model.linear_gate_rank" not in draft.overrides:
        draft.assumed["model.linear_gate_rank"] = "KDA's output gate is taken to have full rank"
    vocab, padded = _vocab(flags, table, config, draft)
    if not vocab:
        return
    table["vocab"] = padded if padded > NOTICEABLE_PADDING * vocab else vocab
    state_model(draft, table, padded, hint)
    if config:
        ours, theirs = shape_of(load_model(table)), shape_of(load_model(config))
        for key in ours:
            if ours[key] != theirs[key] and key not in ("vocab", "layer_types"):
                draft.differences.append(f"model.{key} is {theirs[key]} in config.json, but the flags give {ours[key]}")


def _read_named_model(flags: Flags, config: Tree | None, draft: Draft) -> None:
    name = flags.get("model") or flags.get("load")
    if config:
        state_model(draft, config)
    elif preset := _preset_named(name):
        draft.assume("model", preset, f"by its name alone, {name}; give its config.json to be sure")
    else:
        draft.ask("model", "the files give no shape: name a preset, or give the model's config.json too")


def _preset_named(reference: object) -> str | None:
    return catalog.shipped_name("model", PurePosixPath(str(reference)).name.removesuffix("-mcore"))


def _dense(flags: Flags) -> Tree:
    table = flags.sizes(num_layers=0, hidden_size=0, num_attention_heads=0)
    has_biases = flags.on("add-bias-linear", default=True)
    usual_ffn = int(4 * table["hidden"] * 2 / 3 / 64) * 64 if flags.on("swiglu") else 4 * table["hidden"]
    return table | {
        "ffn": flags.whole("ffn-hidden-size", usual_ffn),
        "gated": flags.on("swiglu") or flags.on("quick-geglu"),
        "tied_embeddings": not flags.on("untie-embeddings-and-output-weights"),
        "context_len": flags.whole("max-position-embeddings"),
        "qkv_bias": has_biases or flags.on("add-qkv-bias"),
        "out_bias": has_biases,
        "mlp_bias": has_biases,
    }


def _attention(flags: Flags, dense: Tree) -> Tree:
    variant = flags.get("experimental-attention-variant")
    if variant == "dsv4_hybrid":
        return layers.compressed_attention(flags, dense["layers"])
    table: Tree = {"attention_sinks": flags.get("softmax-type") == "learnable"}
    table["attention_gate"] = flags.on("attention-output-gate")
    if flags.on("multi-latent-attention"):
        table |= flags.sizes(q_lora_rank=0, kv_lora_rank=32, qk_head_dim=128, qk_pos_emb_head_dim=64, v_head_dim=128)
        if variant == "dsa":
            table |= layers.indexer(flags) | layers.shared_indexers(flags, dense["layers"])
    else:
        table |= flags.sizes(kv_channels=0) | {"qk_norm": "head" if flags.on("qk-layernorm") else "none"}
        table["kv_heads"] = flags.whole("num-key-value-heads")
        if flags.on("group-query-attention"):
            table |= flags.sizes(num_query_groups=1)
    if window := re.match(r"[(\[]?([0-9]{1,9})\b", str(flags.get("window-size"))):
        skip = flags.get("window-attn-skip-freq", 0)
        if isinstance(skip, int):
            windowed = [not skip or (layer + 1) % skip != 0 for layer in range(dense["layers"])]
        else:
            windowed = layer_bits("--window-attn-skip-freq", skip, dense["layers"])
        table |= {"window": int(window[1]) + 1, "window_pattern": _repeating(windowed, "FW")}
    return table


def _experts(flags: Flags, dense: Tree, draft: Draft) -> Tree:
    if flags.whole("num-experts") <= 1:
        return {}
    table = flags.sizes(num_experts=0, moe_ffn_hidden_size=dense["ffn"], moe_shared_expert_intermediate_size=0)
    table |= flags.sizes(moe_router_num_groups=1, moe_router_group_topk=1)
    table |= flags.sizes(moe_latent_size=0)
    count = dense["layers"]
    frequency = flags.get("moe-layer-freq", 1)
    symbols = "".join(layers.hybrid_chunks(flags))
    table |= {"top_k": flags.whole("topk", 1)} if flags.on("deepspeed") else flags.sizes(moe_router_topk=2)
    if symbols:  # the pattern has no say over a layer that is only a mixer
        is_moe = ["E" in symbols and symbol != "-" for symbol in symbols]
    elif flags.on("deepspeed"):
        is_moe = [(layer + 1) % flags.whole("expert-interval", 2) == 0 for layer in range(count)]
    elif isinstance(frequency, int):
        is_moe = [layer % max(1, frequency) == 0 for layer in range(count)]
    else:
        is_moe = layer_bits("--moe-layer-freq", frequency, count)
    if not any(is_moe):
        draft.unmodelled.append(f"{as_written('num-experts', table['experts'])}: no layer has experts")
        return {}
    first = is_moe.index(True)
    table |= {"dense_layers": first} if all(is_moe[first:]) else {"moe_pattern": _repeating(is_moe, "DM")}
    return table | {
        "ffn": 0 if all(is_moe) else dense["ffn"],
        "shared_gate": table["shared_ffn"] > 0 and flags.on("moe-shared-expert-gate"),
        "latent_norm": table["expert_latent"] > 0 and flags.on("moe-use-norm-before-up-proj"),
        "expert_bias": dense["mlp_bias"],
        "router_bias": dense["mlp_bias"] and not flags.on("deepspeed"),
    }


def _repeating(bits: list[bool], letters: str) -> str:
    return repeating("".join(letters[bit] for bit in bits))


def _vocab(flags: Flags, table: Tree, config: Tree | None, draft: Draft) -> tuple[int, int]:
    """The tokenizer's size and the padded one. Either is 0 if it is not known."""
    padded = flags.whole("padded-vocab-size")
    vocab = flags.whole(TOKENIZER_VOCAB) or padded or flags.whole("vocab-size") or (config or {}).get("vocab", 0)
    if vocab or flags.is_open("vocab-size") or flags.is_open("padded-vocab-size"):
        return vocab, padded
    presets = presets_like(table)
    named = _preset_named(flags.get("tokenizer-model"))
    if named in presets or (table.get("experts") and len(set(presets.values())) == 1):
        name = named if named in presets else next(iter(presets))
        draft.assumed["model.vocab"] = f"the files have only a tokenizer; the rest is the shape of {name}"
        return presets[str(name)], 0
    if flags.get("tokenizer-type", "GPT2BPETokenizer") == "GPT2BPETokenizer" and flags.values.get("merge-file"):
        draft.assumed["model.vocab"] = "the size of GPT-2's tokenizer"
        return GPT2_VOCAB, 0
    like = "".join(f"; {name} has this shape and {size}" for name, size in presets.items())
    draft.ask("model.vocab", f"only the tokenizer knows it{like}")
    return 0, 0
