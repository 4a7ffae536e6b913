"""Where a search starts: the layouts of the nearest measured runs, and two that practitioners try first."""

import json
import math
from collections.abc import Iterator
from functools import cache

from planner.files.read import read_text
from planner.files.tree import Tree, flattened
from planner.spec.loading.catalog import data_path
from planner.spec.scenario import Scenario
from planner.spec.search import is_chosen_by_search
from planner.studies.search.limits import MEMORY
from planner.studies.search.space import Branch
from planner.studies.search.tree import SearchTree

RUNS_FILE = "scenarios/measured/runs.jsonl"
NEAREST_RUNS = 2
STATE_SHARE = 0.6  # of the memory: a rule of thumb leaves the rest to activations
# Two runs of a model are of the same job if they agree on these.
JOB_KEYS = (
    "cluster.system",
    "cluster.gpus",
    "training.seq_len",
    "training.global_batch",
    "training.precision",
    "stack.name",
)


@cache
def _measured_scenarios() -> list[Tree]:
    return [json.loads(line)["scenario"] for line in read_text(data_path(RUNS_FILE)).splitlines()]


def _runs_of_the_model(scenario: Scenario) -> list[Tree]:
    """Their scenarios, by dotted key."""
    return [flattened(run) for run in _measured_scenarios() if run["model"] == scenario.written["model"]]


def published_layouts(scenario: Scenario) -> Iterator[Tree]:
    """The layout of each measured run of this very job, as overrides."""
    ours = flattened(scenario.written)
    for run in _runs_of_the_model(scenario):
        if all(run.get(key) == ours.get(key) for key in JOB_KEYS):
            yield {key: value for key, value in run.items() if is_chosen_by_search(key)}


def first_branches(tree: SearchTree) -> list[Branch]:
    """The branches in which to look for a first incumbent."""
    scenario = tree.space.scenario
    state_gib = {branch: tree.bounds.of_branch(branch)[MEMORY] for branch in tree.space.branches()}
    limit_gib = min(tree.limits.memory_gib, scenario.system.memory_gib)
    roomy = [branch for branch in state_gib if state_gib[branch] <= STATE_SHARE * limit_gib] or list(state_gib)
    if not roomy:
        return []
    wanted = [*_rules_of_thumb(scenario), *_nearest_runs(scenario)]
    return [min(roomy, key=lambda branch: _distance(branch, degrees)) for degrees in wanted]


def _rules_of_thumb(scenario: Scenario) -> Iterator[Tree]:
    """EP stays inside the NVLink domain. Then either FSDP alone, or ZeRO-1 with as little PP and TP as will fit."""
    ep = math.gcd(scenario.model.experts or 1, scenario.system.gpus_per_domain)
    for sharding in ("fsdp", "zero1"):
        yield {"layout.sharding": sharding, "layout.ep": ep}


def _nearest_runs(scenario: Scenario) -> list[Tree]:
    def distance(run: Tree) -> tuple[bool, float]:
        gpus = abs(math.log(run["cluster.gpus"] / scenario.cluster.gpus))
        seq_len = abs(math.log(run["training.seq_len"] / scenario.training.seq_len))
        return run["cluster.system"] != scenario.cluster.system, gpus + seq_len

    return sorted(_runs_of_the_model(scenario), key=distance)[:NEAREST_RUNS]


def _distance(branch: Branch, layout: Tree) -> tuple[bool, float]:
    doublings = sum(
        abs(math.log2(getattr(branch, axis) / layout.get(f"layout.{axis}", 1))) for axis in ("tp", "etp", "ep", "pp")
    )
    return branch.sharding != layout.get("layout.sharding", "fsdp"), doublings
