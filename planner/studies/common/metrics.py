"""The few figures and settings by which results are set against each other, from `Result.to_dict()`."""

from planner.files.tree import Tree

PATHS = {
    "needed_gib": ("memory", "needed_gib"),
    "peak_gib": ("memory", "peak_gib"),
    "capacity_gib": ("memory", "capacity_gib"),
    "time_s": ("step", "time_s"),
    "time_low_s": ("step", "time_low_s"),
    "time_high_s": ("step", "time_high_s"),
    "tokens_per_s_per_gpu": ("step", "tokens_per_s_per_gpu"),
    "model_tflops_per_gpu": ("step", "model_tflops_per_gpu"),
    "mfu": ("step", "mfu"),
    "optimizer_time_s": ("optimizer", "time_s"),
    "min_gpus": ("mesh", "min_gpus"),
    "power_kw": ("cluster", "power_kw"),
    "days": ("run", "days"),
    "cost_usd": ("run", "cost_usd"),
}
NAMES = (*PATHS, "usd_per_billion_tokens")
LAYOUT_AXES = ("tp", "cp", "ep", "etp", "pp", "vpp", "schedule", "sharding", "dense_shard", "expert_shard", "mesh")
# What a searched row reports of its layout. The search decides more keys than these: see `is_searched`.
REPORTED = (*(f"layout.{axis}" for axis in LAYOUT_AXES), "training.micro_batch", "training.recompute")


def figures(result: Tree) -> dict[str, float]:
    """`days` and `cost_usd` are there only with `training.tokens`."""
    found = {name: result[part][key] for name, (part, key) in PATHS.items() if key in result.get(part, ())}
    usd_per_gpu_s = result["scenario"]["cluster"]["usd_per_gpu_hour"] / 3600
    return found | {"usd_per_billion_tokens": 1e9 * usd_per_gpu_s / found["tokens_per_s_per_gpu"]}


def is_searched(key: str) -> bool:
    """Whether the layout search chooses this key, and so ignores what a scenario says of it."""
    return key.partition(".")[0] == "layout" or key in (*REPORTED, "training.recompute_layers")
