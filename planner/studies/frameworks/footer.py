"""The comments that end an export: the keys that no setting of the framework states, for `planner import` to read."""

import json
import re

from planner.files.read import parse_json
from planner.files.tree import Tree, flattened
from planner.mesh.job import Job
from planner.spec.loading.scenario import read_scenario
from planner.spec.scenario import Scenario
from planner.workload.graph_capacity import graphs_experts
from planner.workload.legality import usual_expert_split

HEADING = "# For planner import, what no setting above says:"
_LINE = re.compile(r"^# planner: ([a-z_0-9.]+) = (.+)$", re.MULTILINE)
_UNSTATED = ("cluster.", "stack.habits.", "stack.tuning.", "training.routing", "training.document_")
_UNSTATED_BY_TARGET = {
    "megatron": ("optimizer.in_flight", "optimizer.layers_per_task", "stack.compile"),
    "torchtitan": ("optimizer.in_flight", "optimizer.layers_per_task"),
    "pytorch": ("training.", "layout.", "optimizer.", "stack."),
}
# The PyTorch skeleton has constants for these.
SKELETON_CONSTANTS = {
    "GPUS": "cluster.gpus",
    "PP": "layout.pp",
    "CP": "layout.cp",
    "TP": "layout.tp",
    "EP": "layout.ep",
    "ETP": "layout.etp",
    "DENSE_SHARD": "layout.dense_shard",
    "EXPERT_SHARD": "layout.expert_shard",
    "RESHARD_AFTER_FORWARD": "layout.reshard_after_forward",
    "SEQ_LEN": "training.seq_len",
    "MICRO_BATCH": "training.micro_batch",
}


def footer(job: Job, to: str) -> str:
    scenario = job.scenario
    plain = {
        "model": scenario.to_dict()["model"],
        "cluster": {"system": scenario.system.like or scenario.cluster.system, "gpus": scenario.cluster.gpus},
        "training": {"seq_len": scenario.training.seq_len, "global_batch": scenario.training.global_batch},
        "stack": {"name": scenario.stack.like or "custom"},
    }
    usual = _values(read_scenario(plain)) | {"layout.expert_split": usual_expert_split(scenario, job.mesh)}
    unstated = (*_UNSTATED, *_UNSTATED_BY_TARGET[to], "layout.expert_split")
    if graphs_experts(scenario):
        unstated += ("training.capacity_factor",)
    keys: Tree = {"model": plain["model"], "stack.name": scenario.stack.like or "custom"} if to == "pytorch" else {}
    keys["cluster.system"] = scenario.cluster.system_name
    for key, value in _values(scenario).items():
        if key.startswith(unstated) and value != usual.get(key) and key not in SKELETON_CONSTANTS.values():
            keys.setdefault(key, value)
    lines = [f"# planner: {key} = {json.dumps(value)}" for key, value in keys.items()]
    return "\n".join(["", HEADING, *lines, ""])


def _values(scenario: Scenario) -> Tree:
    """The keys as the scenario gives them, and not those of a profile that it names."""
    tree = scenario.to_dict()
    return flattened({section: tree[section] for section in ("cluster", "training", "layout", "optimizer", "stack")})


def read_footer(text: str) -> Tree:
    """Raises a `ValueError` if a value is not JSON."""
    return {key: parse_json(value) for key, value in _LINE.findall(text)}
