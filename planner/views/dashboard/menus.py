"""Which menus the sidebar has, which views show each, and the values that each offers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from planner.files.errors import ScenarioError
from planner.spec.loading import catalog
from planner.spec.loading.scenario import changed
from planner.spec.scenario import Scenario
from planner.studies.common.legal_values import choices, string_literals
from planner.studies.serving.deployment import Deployment
from planner.studies.serving.pricing import shipped_constants
from planner.studies.serving.search import SEARCHED_KEYS
from planner.workload.legality import legal_job

Subject = Literal["step", "plan", "rl", "serving"]
"""What a view is about. A plan with an RL phase is about both "plan" and "rl"."""

TRAINING: set[Subject] = {"step", "plan"}
SERVED: set[Subject] = {"serving", "rl"}
ALL: set[Subject] = {"step", "plan", "serving"}


class Menu(NamedTuple):
    label: str
    subjects: set[Subject]
    values: Sequence[Any] = ()  # beside the current one. Without any, those of `choices`, or the words of its type
    unset: str = "auto"  # the label of None


def _doublings(first: int, last: int) -> list[int]:
    return [first * 2**step for step in range((last // first).bit_length())]


INSTANCE_GPUS = [None, *_doublings(1, 256)]
LORA_TARGETS = [(), ("attention",), ("attention", "mlp"), ("attention", "mlp", "experts")]
OFFLOADS = [(), ("optimizer",), ("activations",), ("optimizer", "weights"), ("optimizer", "weights", "activations")]

GROUPS = {
    "Job": {
        "model": Menu("Model", ALL),
        "cluster.system": Menu("System", ALL),
        "cluster.gpus": Menu("GPUs", TRAINING),
        "training.seq_len": Menu("Sequence length", TRAINING),
        "training.precision": Menu("Precision", TRAINING),
        "training.global_batch": Menu("Global batch", TRAINING),
        "training.micro_batch": Menu("Micro-batch", TRAINING),
        "training.recompute": Menu("Recompute", TRAINING),
        "training.tokens": Menu("Tokens to train", TRAINING, unset="not set"),
        "cluster.usd_per_gpu_hour": Menu("$ a GPU-hour", {"plan", "serving"}, [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10]),
    },
    "Reinforcement learning": {
        "rl.mode": Menu("Mode", {"rl"}),
        "rl.colocated": Menu("Colocated", {"rl"}, [False, True]),
        "rl.software": Menu("Software", {"rl"}),
        "rl.max_staleness": Menu("Most steps stale", {"rl"}, [None, 0, 1, 2, 4, 8], "any"),
        "rl.tasks": Menu("Tasks", {"rl"}, [10**power for power in range(3, 8)]),
        "rl.rollouts_per_task": Menu("Rollouts a task", {"rl"}, _doublings(1, 64)),
        "rl.turns": Menu("Turns", {"rl"}, _doublings(1, 128)),
        "rl.output_tokens": Menu("Tokens a turn", {"rl"}, _doublings(128, 32768)),
        "rl.output_sigma": Menu("Their spread (σ)", {"rl"}, [0, 0.5, 1, 1.5]),
        "rl.logprob_passes": Menu("Log-prob passes", {"rl"}, [0, 1, 2]),
        "rl.turn_median_s": Menu("Wait a turn (s)", {"rl"}, [0, 1, 2, 5, 10, 30, 60]),
        "rl.rollout_gpus": Menu("Rollout GPUs", {"rl"}, [None, *_doublings(8, 8192)]),
    },
    "Serving instance": {
        "inference.gpus": Menu("GPUs", SERVED, INSTANCE_GPUS),
        "inference.pools": Menu("Prefill and decode", {"serving"}),
        "inference.tp": Menu("Tensor (TP)", SERVED, [None, *_doublings(1, 32)]),
        "inference.ep": Menu("Expert (EP)", SERVED, INSTANCE_GPUS),
        "inference.prefill_gpus": Menu("Prefill GPUs", {"serving"}, INSTANCE_GPUS),
        "inference.precision": Menu("Weights", SERVED),
        "inference.expert_precision": Menu("Experts", SERVED),
        "inference.kv_precision": Menu("KV cache", SERVED),
        "inference.accepted_len": Menu("Tokens a step", SERVED, [1, 1.5, 2, 2.5, 3, 4]),
        "inference.min_tokens_per_s_per_user": Menu("Tokens/s a user", SERVED, [None, 10, 20, 30, 50, 100], "any"),
    },
    "Load": {
        "inference.input_len": Menu("Input tokens", {"serving"}, _doublings(256, 2**20)),
        "inference.output_len": Menu("Output tokens", {"serving"}, _doublings(64, 2**16)),
        "inference.prefix_cache_hits": Menu("Cache hits", {"serving"}, [0, 0.25, 0.5, 0.75, 0.9, 0.95]),
        "inference.batch": Menu("Batch", {"serving"}, [None, *_doublings(1, 8192)]),
        "inference.utilisation": Menu("Utilisation", {"serving"}, [0.2, 0.4, 0.6, 0.8, 1]),
    },
    "Failures": {
        "failures.per_thousand_node_days": Menu("In 1,000 node-days", {"plan"}, [None, 0, 1, 2, 4, 8, 16]),
        "failures.recovery": Menu("Recovery", {"plan"}),
        "failures.restart_s": Menu("Restart (s)", {"plan"}, [60, 120, 300, 600, 1200, 1800, 3600]),
        "failures.spare_nodes": Menu("Spare nodes", {"plan"}, [None, 0, *_doublings(1, 64)]),
        "checkpoints.mode": Menu("Checkpoints", {"plan"}),
        "checkpoints.interval_s": Menu("Every (s)", {"plan"}, [None, 300, 600, 1800, 3600, 7200, 14400]),
    },
    "Mesh": {
        "layout.cp": Menu("Context (CP)", TRAINING),
        "layout.ep": Menu("Expert (EP)", TRAINING),
        "layout.tp": Menu("Tensor (TP)", TRAINING),
        "layout.pp": Menu("Pipeline (PP)", TRAINING),
        "layout.dense_shard": Menu("Dense shard", TRAINING),
        "layout.expert_shard": Menu("Expert shard", TRAINING),
        "layout.sharding": Menu("Sharding", TRAINING),
        "layout.mesh": Menu("Meshes", TRAINING),
    },
    "Optimizer": {
        "optimizer.name": Menu("Optimizer", TRAINING),
        "optimizer.ns_variant": Menu("Newton-Schulz", TRAINING),
    },
    "Fine-tuning": {
        "training.lora_rank": Menu("LoRA rank", TRAINING, [None, *_doublings(8, 256)], "none"),
        "training.lora_targets": Menu("LoRA on", TRAINING, LORA_TARGETS),
        "training.offload": Menu("Offload", TRAINING, OFFLOADS),
        "training.document_len": Menu("Document length", TRAINING, [None, *_doublings(512, 65536)], "not packed"),
        "training.document_sigma": Menu("Its spread (σ)", TRAINING, [0, 0.5, 1, 1.5, 2]),
    },
}
MENUS = {key: menu for group in GROUPS.values() for key, menu in group.items()}
# The keys whose values `choices` knows.
KEYS = [key for key, menu in MENUS.items() if "step" in menu.subjects and not menu.values]
# Serving's rules are about these keys.
DEPLOYMENT_KEYS = ("model", "cluster.system", *(f"inference.{key}" for key in SEARCHED_KEYS if key != "batch"))


def value_of(scenario: Scenario, key: str) -> Any:
    if key == "model":
        return scenario.written["model"]
    section, name = key.split(".")
    table = getattr(scenario, section)
    return getattr(table if hasattr(table, name) else scenario.system, name)


def training_values(scenarios: Sequence[Scenario], key: str) -> dict[Any, bool]:
    """The values to offer for the first scenario, and whether each is legal in all: the phases that the key reaches.

    An RL phase's trainer has only some of its GPUs, so only a plan can tell whether that is legal.
    """
    judged = [scenario for scenario in scenarios if not scenario.rl]
    if key not in KEYS:
        values = _usual_values(scenarios[0], key)
        if "step" not in MENUS[key].subjects:
            return dict.fromkeys(values, True)
        return {value: all(_is_legal(scenario, key, value) for scenario in judged) for value in values}
    by_scenario = [dict(choices(scenario, key)) for scenario in judged or scenarios[:1]]
    return {value: not judged or all(one.get(value) for one in by_scenario) for value in by_scenario[0]}


def serving_values(scenario: Scenario, key: str) -> dict[Any, bool]:
    """The values to offer, and whether a deployment can have each. No rule of training applies."""
    values = _usual_values(scenario, key)
    takes_any_model = key == "model" and not (scenario.inference.tp or scenario.inference.ep)
    if takes_any_model or (key not in DEPLOYMENT_KEYS and not key.endswith("precision")):
        return dict.fromkeys(values, True)
    return {value: _is_deployable(scenario, key, value) for value in values}


def _usual_values(scenario: Scenario, key: str) -> Iterable[Any]:
    if key == "model":
        return catalog.names("model")
    if key == "cluster.system":
        return catalog.names("system")
    if MENUS[key].values:
        return MENUS[key].values
    section, name = key.split(".")
    field = type(getattr(scenario, section)).model_fields[name]
    return [None] * (field.default is None) + string_literals(field.annotation)


def _with(scenario: Scenario, key: str, value: object) -> Scenario:
    """Only a model or a system has to be read."""
    if key in ("model", "cluster.system"):
        return changed(scenario, {key: value})
    section, name = key.split(".")
    return replace(scenario, **{section: getattr(scenario, section).model_copy(update={name: value})})


def _is_legal(scenario: Scenario, key: str, value: object) -> bool:
    try:
        legal_job(_with(scenario, key, value))
    except ScenarioError:
        return False
    return True


def _is_deployable(scenario: Scenario, key: str, value: object) -> bool:
    try:
        Deployment(_with(scenario, key, value), shipped_constants())
    except ScenarioError:
        return False
    return True
