"""Making a scenario legal again after a change, with as few further changes as possible."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any

from planner.files.errors import ScenarioError
from planner.files.tree import Tree, flattened
from planner.mesh.job import Job
from planner.spec.loading.scenario import changed
from planner.spec.scenario import Scenario
from planner.workload.legality import legal_job

Setting = tuple[str, Any]
"""A dotted key and its value."""

# The defaults of these keys are derived from the parallel degrees and the GPU count, so an explicit value is the first
# thing that a change to those makes illegal.
DERIVED_KEYS = ("layout.expert_shard", "layout.dense_shard", "layout.stage_layers", "layout.schedule")
MAX_CHANGES = 5


def derived_key_defaults(scenario: Scenario, keys: Iterable[str] = DERIVED_KEYS) -> list[Setting]:
    """A setting that restores the default, for each of `keys` that the scenario sets explicitly."""
    written = flattened(scenario.written)
    return [(key, "auto") for key in keys if key in written]


def subsets_by_size(settings: Sequence[Setting]) -> list[Tree]:
    """Every subset of at most `MAX_CHANGES` settings, as overrides, from the empty one to the largest."""
    subsets: list[Tree] = []
    for size in range(MAX_CHANGES + 1):
        subsets.extend(map(dict, combinations(settings, size)))
    return subsets


def legal_overrides(scenario: Scenario, ways: Iterable[Tree]) -> Iterator[tuple[Tree, Job]]:
    """Those sets of overrides in `ways` under which the scenario is legal, each with its job."""
    for overrides in ways:
        try:
            job = legal_job(changed(scenario, overrides))
        except ScenarioError:
            continue
        yield overrides, job


def repair(scenario: Scenario, keep: str) -> dict[str, Any]:
    """The fewest changes that make the scenario legal without changing the key `keep`.

    A value of None means the key's default. The answer is empty if more than `MAX_CHANGES` would be needed.
    """
    written = flattened(scenario.written)
    candidates = []
    for key, value in _candidate_changes(scenario):
        if key != keep and value != written.get(key):
            candidates.append((key, value))

    for changes, _ in legal_overrides(scenario, subsets_by_size(candidates)):
        return {key: None if value == "auto" else value for key, value in changes.items()}
    return {}


def _candidate_changes(scenario: Scenario) -> list[Setting]:
    """The changes that a repair may make, in order of preference."""
    layout = scenario.layout
    training = scenario.training
    gpus_per_replica = layout.tp * layout.cp * layout.pp
    dp = max(1, scenario.cluster.gpus // gpus_per_replica)

    changes = derived_key_defaults(scenario, (*DERIVED_KEYS, "layout.vpp"))

    sequences_per_replica = max(1, training.global_batch // dp)
    changes.append(("training.micro_batch", math.gcd(training.micro_batch, sequences_per_replica)))

    supported = scenario.system.precisions
    if training.precision not in supported:
        fallback = "fp8" if "fp8" in supported else "bf16"
        changes.append(("training.precision", fallback))

    for axis in ("etp", "ep", "cp", "tp", "pp"):
        if getattr(layout, axis) > 1:
            changes.append((f"layout.{axis}", "auto"))

    changes.append(("training.global_batch", math.lcm(training.global_batch, dp)))
    return changes
