"""The headline metrics and the layout settings by which results are compared."""

from planner.files.tree import Tree
from planner.spec.search import KEYS, VARIANTS

# Each metric's section and key in `Result.to_dict()`.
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

# The settings that a sweep reports for a searched layout. The search chooses more keys than these: see `is_searched`.
REPORTED = (
    "layout.tp",
    "layout.cp",
    "layout.ep",
    "layout.etp",
    "layout.pp",
    "layout.vpp",
    "layout.schedule",
    "layout.sharding",
    "layout.dense_shard",
    "layout.expert_shard",
    "layout.mesh",
    "training.micro_batch",
    "training.recompute",
)
# A search sets these only where a framework needs it, or where `[search]` asks.
SOMETIMES_CHOSEN = (
    *(KEYS[axis] for axis in VARIANTS if KEYS[axis] not in REPORTED),
    "stack.gather_dtype",
    "training.offload",
)


def headline_metrics(result: Tree) -> dict[str, float]:
    """The metrics in `NAMES`, read from a `Result.to_dict()`. `days` and `cost_usd` need `training.tokens`."""
    metrics = {}
    for name, (section, key) in PATHS.items():
        if key in result.get(section, ()):
            metrics[name] = result[section][key]
    usd_per_gpu_s = result["scenario"]["cluster"]["usd_per_gpu_hour"] / 3600
    metrics["usd_per_billion_tokens"] = 1e9 * usd_per_gpu_s / metrics["tokens_per_s_per_gpu"]
    return metrics


def is_searched(key: str) -> bool:
    """Whether the layout search chooses this key, and so ignores the scenario's own value."""
    section = key.partition(".")[0]
    return section == "layout" or key in REPORTED or key == "training.recompute_layers"
