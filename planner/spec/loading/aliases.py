"""The names that Megatron, torchtitan and Hugging Face have for our keys.

An alias is accepted only if it means exactly what our key does. It brings none of its framework's defaults with it.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from planner.files.errors import ScenarioError, refuse
from planner.files.tree import Tree, flattened, merged, nested

_ALIASES_OF_KEY = {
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
SPELLINGS = {alias: key for key, aliases in _ALIASES_OF_KEY.items() for alias in aliases.split()}
"""For each alias, our dotted key."""

# For these aliases, the framework's values that we write differently, and ours for them.
VALUES: dict[str, dict[str | None, Any]] = {
    "virtual_pipeline_model_parallel_size": {None: 1},
    "fsdp_reshard_after_forward": {"default": "auto", "always": True, "never": False},
    "recompute_granularity": {"selective": ["attention"]},
}

_REFUSED_NAMES = {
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
DIFFERENT = {name: reason for names, reason in _REFUSED_NAMES.items() for name in names.split()}
"""For a name that looks like an alias but means something else, why it is refused and what to write."""

TITAN_TABLE = "parallelism"
"""torchtitan's name for `[layout]`."""

_TABLES_WITH_ALIASES = (
    "model",
    "cluster",
    "training",
    "layout",
    "optimizer",
    "stack",
    "search",
    "inference",
    TITAN_TABLE,
)
_NOT_A_SERVING_DEGREE = (
    "an instance is split by inference.gpus, inference.tp and inference.ep alone, and its dp is gpus / tp"
)


class _Entry(NamedTuple):
    """A key as the user wrote it. `table` is empty for one at the top level."""

    table: str
    name: str
    value: Any

    @property
    def dotted(self) -> str:
        if self.table:
            return f"{self.table}.{self.name}"
        return self.name


def our_key(table: str, name: str) -> str | None:
    """Our dotted key for an alias that is written in `table`, or None if it is no alias there.

    An alias works in its key's own table, at the top level (`table` is ""), and under `[search]`. Under `[inference]`,
    those of TP and EP mean the instance's degrees.
    """
    key = SPELLINGS.get(name.replace("-", "_"))
    if key is None:
        return None
    our_table, our_name = key.split(".")
    if table == "search" and (our_table == "layout" or our_name in ("micro_batch", "recompute")):
        return f"search.{our_name}"
    if table == "inference" and our_name in ("tp", "ep"):
        return f"inference.{our_name}"
    if table == TITAN_TABLE:
        table = "layout"
    if table in ("", our_table):
        return key
    return None


def _why_refused(table: str, name: str) -> str | None:
    """Why a name that looks like one of our keys is not accepted in `table`. None for any other name."""
    if table != "inference":
        return DIFFERENT.get(name.replace("-", "_"))
    is_degree = "parallel" in name or name in ("dp", "pp", "cp", "etp")
    if is_degree and not our_key(table, name):
        return _NOT_A_SERVING_DEGREE
    return None


def _entries(tree: Tree) -> Iterator[_Entry]:
    """Every key that stands where an alias could."""
    for key, value in tree.items():
        if isinstance(value, dict) and key in _TABLES_WITH_ALIASES:
            for name, item in value.items():
                yield _Entry(key, name, item)
        else:
            yield _Entry("", key, value)


def _our_value(alias: str, value: object) -> object:
    if not isinstance(value, str | None):
        return value
    translations = VALUES.get(alias.replace("-", "_"), {})
    return translations.get(value, value)


def duplicate_key_error(first: str, second: str) -> ScenarioError:
    """The error for one key that is given under two names."""
    return ScenarioError(f"{first} and {second} are two spellings of one key. Keep one.")


def _remove(tree: Tree, entry: _Entry) -> None:
    """Take an entry out of `tree`, along with its table if that becomes empty. The table itself is not mutated."""
    if not entry.table:
        del tree[entry.name]
        return
    rest = dict(tree[entry.table])
    del rest[entry.name]
    if rest:
        tree[entry.table] = rest
    else:
        del tree[entry.table]


def _table_to_add_to(tree: Tree, name: str) -> Tree:
    """One of the tree's tables. A model that is given by name becomes a table with that `base`."""
    table = tree.get(name, {})
    if name == "model" and isinstance(table, str):
        return {"base": table}
    if not isinstance(table, dict):
        raise refuse(name, table, "must be a table")
    return table


def resolve_aliases(tree: Tree) -> tuple[Tree, dict[str, str]]:
    """Replace the aliases in one file or one override by our keys.

    Returns the new tree, and for each dotted key that replaced an alias, what the user wrote.
    """
    result = dict(tree)
    written_as: dict[str, str] = {}
    for entry in _entries(tree):
        reason = _why_refused(entry.table, entry.name)
        if reason:
            raise refuse(entry.dotted, entry.value, reason)
        key = our_key(entry.table, entry.name)
        if key is None:
            continue

        _remove(result, entry)
        our_table, our_name = key.split(".")
        table = _table_to_add_to(result, our_table)
        if our_name in table:
            raise duplicate_key_error(written_as.get(key, key), entry.dotted)
        if entry.table == "search" and isinstance(entry.value, list):
            value: object = [_our_value(entry.name, choice) for choice in entry.value]
        else:
            value = _our_value(entry.name, entry.value)
        result[our_table] = table | {our_name: value}
        written_as[key] = entry.dotted
    return result, written_as


def resolve_override_alias(key: str, value: object) -> Tree:
    """One override under our names, as a mapping from dotted keys to values.

    A value that is a table can become several overrides, if its aliases belong in other tables.
    """
    if key.startswith("phase.") and key.count(".") > 1:
        _, phase, key_in_phase = key.split(".", 2)
        overrides = resolve_override_alias(key_in_phase, value)
        return {f"phase.{phase}.{ours}": item for ours, item in overrides.items()}

    tree, written_as = resolve_aliases(nested(key, value))
    if not written_as:
        return {key: value}
    if not isinstance(value, dict):
        return flattened(tree)
    if list(tree) == [key]:
        return tree
    overrides = {}
    for table, keys in tree.items():
        for name, item in keys.items():
            overrides[f"{table}.{name}"] = item
    return overrides


def resolve_override_aliases(overrides: Mapping[str, Any]) -> Tree:
    """Overrides under our names, in their order. One key under two names is an error."""
    result: Tree = {}
    written_as: dict[str, str] = {}
    for key, value in overrides.items():
        ours = resolve_override_alias(key, value)
        written_keys = flattened({key: value})
        for dotted in flattened(ours):
            spelling = dotted if dotted in written_keys else key
            first_spelling = written_as.setdefault(dotted, spelling)
            if first_spelling != spelling:
                raise duplicate_key_error(first_spelling, spelling)
        result = merged(result, ours)
    return result
