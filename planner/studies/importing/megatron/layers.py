"""The linear, compressed and shared-index layers that Megatron's flags build, as keys of `[model]`."""

import re

from planner.files.errors import refuse
from planner.files.tree import Tree
from planner.spec.model import MAX_LAYERS
from planner.studies.frameworks.megatron.layers import COMPRESSION_RATIOS, shares_picks
from planner.studies.importing.megatron.flags import Flags
from planner.studies.importing.megatron.patterns import layer_bits, layer_numbers, repeating

LINEAR_VARIANTS = ("gdn", "gated_delta_net")
VARIANTS = (None, "dsa", "dsv4_hybrid", *LINEAR_VARIANTS)
"""The values of `--experimental-attention-variant` that are modelled."""
_LINEAR_SYMBOLS = {"M": "mamba2", "G": "deltanet", "K": "kda"}
_COMPRESSED_SYMBOLS = {"W": "W", "C": "S", "H": "H"}
_ATTENTION_SYMBOLS = ("*", "+", "D", "WCH")  # one model has one of these


def hybrid_pattern(flags: Flags) -> str:
    """It has a letter for each layer, a bar between chunks, and a slash before each MTP layer. Most runs have none."""
    pattern = str(flags.get("hybrid-layer-pattern") or flags.get("hybrid-override-pattern") or "")
    if not re.fullmatch(r"[MGK*+DWCHE|/-]*", pattern) or len(pattern) > 2 * MAX_LAYERS:
        raise refuse("--hybrid-layer-pattern", pattern, "must be a letter for each layer, such as M, *, - and E")
    attentions = sum(any(symbol in pattern for symbol in symbols) for symbols in _ATTENTION_SYMBOLS)
    if attentions > 1 or len(_LINEAR_SYMBOLS.keys() & set(pattern)) > 1:
        raise refuse("--hybrid-layer-pattern", pattern, "the planner has one kind of attention and one of linear layer")
    return pattern


def hybrid_chunks(flags: Flags) -> list[str]:
    """The decoder's letters in each chunk of the pipeline."""
    pattern = hybrid_pattern(flags)
    return pattern.partition("/")[0].split("|") if pattern else []


def implied_flags(flags: Flags) -> Tree:
    """What Megatron works out from a hybrid pattern, whatever the other flags say."""
    pattern = hybrid_pattern(flags)
    if not pattern:
        return {}
    implied: Tree = {"num-layers": len("".join(hybrid_chunks(flags)))}
    if "/" in pattern:
        implied["mtp-num-layers"] = pattern.count("/")
    if re.search("[+DWCH]", pattern):
        implied["multi-latent-attention"] = True
    if re.search("[DWCH]", pattern):
        implied["experimental-attention-variant"] = "dsa" if "D" in pattern else "dsv4_hybrid"
    return implied


def mixers(flags: Flags, layers: int, hidden: int) -> Tree:
    """Which layers are linear, and their shape."""
    symbols = "".join(hybrid_chunks(flags))
    if symbols:
        letters = "".join("L" if symbol in _LINEAR_SYMBOLS else "-" if symbol in "-E" else "A" for symbol in symbols)
        table: Tree = {"mixer_pattern": repeating(letters), "mixers_alone": True}
        kind = next((_LINEAR_SYMBOLS[symbol] for symbol in symbols if symbol in _LINEAR_SYMBOLS), None)
    elif flags.get("experimental-attention-variant") in LINEAR_VARIANTS:
        frequency = flags.get("linear-attention-freq", "")
        if isinstance(frequency, int) and frequency > 0:
            is_linear = [(layer + 1) % frequency != 0 for layer in range(layers)]
        else:
            is_linear = layer_bits("--linear-attention-freq", frequency, layers)
        table = {"mixer_pattern": repeating("".join("AL"[bit] for bit in is_linear))}
        kind = "deltanet" if any(is_linear) else None
    else:
        return {}
    if kind == "mamba2":
        table |= flags.sizes(mamba_head_dim=64, mamba_state_dim=128, mamba_num_groups=8)
        table |= flags.sizes(mamba_num_heads=2 * hidden // table["linear_value_dim"])
    elif kind:
        table |= flags.sizes(linear_num_value_heads=32, linear_num_key_heads=16, linear_conv_kernel_dim=4)
        table |= flags.sizes(linear_key_head_dim=128, linear_value_head_dim=128)
    return table | ({"linear_kind": kind} if kind else {})


def indexer(flags: Flags) -> Tree:
    return flags.sizes(dsa_indexer_n_heads=0, dsa_indexer_head_dim=0, dsa_indexer_topk=0)


def shared_indexers(flags: Flags, layers: int) -> Tree:
    frequency, offset = flags.whole("dsa-indexer-topk-freq", 1), flags.whole("dsa-indexer-skip-topk-offset")
    return {"index_pattern": repeating("".join("FS"[shares_picks(at, frequency, offset)] for at in range(layers)))}


def compressed_attention(flags: Flags, layers: int) -> Tree:
    if symbols := "".join(hybrid_chunks(flags)):
        letters = "".join(_COMPRESSED_SYMBOLS.get(symbol, "W") for symbol in symbols)
    else:
        by_ratio = {ratio: letter for letter, ratio in COMPRESSION_RATIOS.items()}
        ratios = layer_numbers(flags.get("csa-compress-ratios"))[:layers]
        if len(ratios) < layers or not by_ratio.keys() >= set(ratios):
            rule = f"must be a list of 0, 4 or 128 for each of the {layers} layers"
            raise refuse("--csa-compress-ratios", flags.get("csa-compress-ratios"), rule)
        letters = "".join(by_ratio[ratio] for ratio in ratios)
    table = flags.sizes(q_lora_rank=0, csa_window_size=128, output_projection_groups=8)
    table |= flags.sizes(output_projection_lora_rank=1024) | (indexer(flags) if "S" in letters else {})
    head = {"head_dim": flags.whole("v-head-dim", 128), "kv_heads": 1, "attention_sinks": True}
    return table | head | {"compress_pattern": repeating(letters)}
