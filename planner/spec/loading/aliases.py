"""The names that Megatron, torchtitan and Hugging Face have for our keys.

A name is taken only where it means exactly what our key does. It brings none of its framework's defaults with it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from planner.files.errors import ScenarioError, refuse
from planner.files.tree import Tree, flattened, merged, nested

_NAMES = {
    "layout.tp": "tensor_model_parallel_size tensor_parallel_degree tensor_parallel_size",
    "layout.pp": "pipeline_model_parallel_size pipeline_parallel_degree pipeline_parallel_size",
    "layout.vpp": "virtual_pipeline_model_parallel_size num_virtual_stages_per_pipeline_rank",
    "layout.cp": "context_parallel_size context_parallel_degree",
    "layout.ep": "expert_model_parallel_size expert_parallel_degree expert_parallel_size",
    "layout.etp": "expert_tensor_parallel_size expert_tensor_parallel_degree",
    "layout.schedule": "pipeline_parallel_schedule",
    "layout.cp_mode": "cp_comm_type",
    "layout.sequence_parallel": "enable_sequence_parallel",
    "layout.reshard_after_forward": "fsdp_reshard_after_forward",
    "training.seq_len": "seq_length",
    "training.global_batch": "global_batch_size",
    "training.micro_batch": "micro_batch_size",
    "training.recompute": "recompute_granularity recompute_modules",
    "training.mtp_layers": "mtp_num_layers",
    "cluster.gpus": "world_size",
    "optimizer.ns_steps": "muon_num_ns_steps",
    "stack.dispatcher": "moe_token_dispatcher_type",
    "stack.tp_overlap": "tp_comm_overlap",
    "stack.ep_overlap": "overlap_moe_expert_parallel_comm",
    "model.layers": "num_layers num_hidden_layers",
    "model.hidden": "hidden_size",
    "model.heads": "num_attention_heads",
    "model.kv_heads": "num_query_groups num_key_value_heads",
    "model.head_dim": "kv_channels qk_nope_head_dim",
    "model.ffn": "ffn_hidden_size",
    "model.vocab": "vocab_size",
    "model.context_len": "max_position_embeddings",
    "model.experts": "num_experts num_moe_experts n_routed_experts num_local_experts",
    "model.top_k": "moe_router_topk num_experts_per_tok",
    "model.expert_ffn": "moe_ffn_hidden_size moe_intermediate_size",
    "model.shared_ffn": "moe_shared_expert_intermediate_size",
    "model.expert_groups": "moe_router_num_groups",
    "model.top_groups": "moe_router_group_topk",
    "model.q_rank": "q_lora_rank",
    "model.kv_rank": "kv_lora_rank",
    "model.rope_dim": "qk_pos_emb_head_dim qk_rope_head_dim",
}
SPELLINGS = {name: key for key, names in _NAMES.items() for name in names.split()}

# Under these names, some values are spelt otherwise too.
VALUES: dict[str, dict[str | None, Any]] = {
    "virtual_pipeline_model_parallel_size": {None: 1},
    "fsdp_reshard_after_forward": {"default": "auto", "always": True, "never": False},
    "recompute_granularity": {"selective": ["attention"]},
}

_DIFFERENT = {
    "data_parallel_shard_degree": "it leaves out CP, and sets the experts' width too. Write layout.dense_shard = "
    "this · cp, and layout.expert_shard = this · cp · tp / (ep · etp); for -1, leave both out",
    "data_parallel_replicate_degree num_distributed_optimizer_instances": "replicas follow from the GPUs and the "
    "shards' widths. Write layout.dense_shard = dp · cp / this, and layout.expert_shard likewise",
    "data_parallel_size data_parallel_degree dp": "dp follows from cluster.gpus = tp · cp · dp · pp",
    "local_batch_size pipeline_parallel_microbatch_size": "torchtitan's microbatch is local_batch_size without a "
    "pipeline, and pipeline_parallel_microbatch_size with one. Write that as training.micro_batch",
    "num_layers_per_virtual_pipeline_stage pipeline_parallel_layers_per_stage": "it counts layers, and not chunks. "
    "Write layout.vpp = layers / (pp · this), or list layout.stage_layers",
    "recompute_num_layers": "its meaning depends on recompute_method. For block, write training.recompute_layers; "
    "for uniform, leave it out",
    "qk_head_dim": "it has the rotary part in Hugging Face, and not in Megatron. Write model.head_dim without that "
    "part, and model.rope_dim",
    "intermediate_size": "it is a dense MLP's width in some models, and an expert's in others. Write model.ffn or "
    "model.expert_ffn",
}
DIFFERENT = {name: reason for names, reason in _DIFFERENT.items() for name in names.split()}

TITAN_TABLE = "parallelism"
_TABLES = {*(key.partition(".")[0] for key in _NAMES), "search", "inference", TITAN_TABLE}
_NOT_SERVED = "an instance is split by inference.gpus, inference.tp and inference.ep alone, and its dp is gpus / tp"


def our_key(table: str, name: str) -> str | None:
    """What a framework's name stands for in a table.

    It may be in our key's own, at the top, or under `[search]`. Under `[inference]`, TP and EP are the instance's.
    """
    key = SPELLINGS.get(name.replace("-", "_"), "")
    home, _, own = key.partition(".")
    if table == "search" and (home == "layout" or own in ("micro_batch", "recompute")):
        return f"search.{own}"
    if table == "inference" and own in ("tp", "ep"):
        return f"inference.{own}"
    return key if key and (table in ("", home) or (table, home) == (TITAN_TABLE, "layout")) else None


def _why_refused(table: str, name: str) -> str | None:
    """The reason, for a name that looks like one of our keys and is not."""
    if table != "inference":
        return DIFFERENT.get(name.replace("-", "_"))
    is_degree = "parallel" in name or name in ("dp", "pp", "cp", "etp")
    return _NOT_SERVED if is_degree and not our_key(table, name) else None


def _entries(tree: Tree) -> Iterator[tuple[str, str, Any]]:
    """The table, name and value of each key that could be a framework's."""
    for key, value in tree.items():
        if isinstance(value, dict) and key in _TABLES:
            yield from ((key, name, item) for name, item in value.items())
        else:
            yield "", key, value


def _value(table: str, name: str, value: object) -> object:
    if table == "search" and isinstance(value, list):
        return [_value("", name, item) for item in value]
    return VALUES.get(name.replace("-", "_"), {}).get(value, value) if isinstance(value, str | None) else value


def twice(first: str, second: str) -> ScenarioError:
    return ScenarioError(f"{first} and {second} are two spellings of one key. Keep one.")


def respelt(tree: Tree) -> tuple[Tree, dict[str, str]]:
    """One file's or one override's keys under our names, and how each one that changed was written."""
    result, written = dict(tree), dict[str, str]()
    for table, name, value in _entries(tree):
        spelt = f"{table}.{name}" if table else name
        if reason := _why_refused(table, name):
            raise refuse(spelt, value, reason)
        if not (key := our_key(table, name)):
            continue
        if rest := table and {other: item for other, item in result[table].items() if other != name}:
            result[table] = rest
        else:
            del result[table or name]
        home, _, own = key.partition(".")
        section = result.get(home, {})
        section = {"base": section} if home == "model" and isinstance(section, str) else section
        if not isinstance(section, dict):
            raise refuse(home, section, "must be a table")
        if own in section:
            raise twice(written.get(key, key), spelt)
        result[home], written[key] = section | {own: _value(table, name, value)}, spelt
    return result, written


def respelt_override(key: str, value: object) -> Tree:
    """One dotted key and its value under our names: the same pair, unless the key is another's or its keys move."""
    if key.startswith("phase.") and key.count(".") > 1:
        _, name, rest = key.split(".", 2)
        return {f"phase.{name}.{own}": item for own, item in respelt_override(rest, value).items()}
    tree, written = respelt(nested(key, value))
    if not written:
        return {key: value}
    if not isinstance(value, dict):
        return flattened(tree)
    if list(tree) == [key]:
        return tree
    return {f"{table}.{name}": item for table, keys in tree.items() for name, item in keys.items()}


def respelt_overrides(overrides: Mapping[str, Any]) -> Tree:
    """Dotted keys under our names, in their order. One key under two names is an error."""
    result: Tree = {}
    spelt: dict[str, str] = {}
    for key, value in overrides.items():
        pairs = respelt_override(key, value)
        renamed = flattened(pairs).keys() - flattened({key: value}).keys()
        for leaf in flattened(pairs):
            name = key if leaf in renamed else leaf
            if spelt.setdefault(leaf, name) != name:
                raise twice(spelt[leaf], name)
        result = merged(result, pairs)
    return result
