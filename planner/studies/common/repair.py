"""Making a scenario legal again after a change, with as few further changes as possible."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any

from planner.files.errors import ScenarioError
from planner.files.tree import Tree, flattened
from planner.mesh.job import Job
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.loading.scenario import changed
from planner.spec.scenario import Scenario
from planner.workload.legality import legal_job

Setting = tuple[str, Any]
"""A dotted key and its value."""

# The defaults of these keys are derived from the parallel degrees and the GPU count, so an explicit value is the first
# thing that a change to those makes illegal.
DERIVED_KEYS = ("layout.expert_shard", "layout.dense_shard", "layout.stage_layers", "layout.schedule")
# Keys that suit only some GPUs, models or layouts.
PARTICULAR_KEYS = (
    "training.expert_forward_precision",
    "training.recompute_layers",
    "training.routing",
    "stack.attention",
    "stack.fp8_attention",
    "stack.gather_dtype",
)
MAX_CHANGES = 5
MAX_SIMULATED = 8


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
    for changes, _ in _repairs(scenario, _candidate_changes(scenario), keep):
        return changes
    return {}


def best_repair(scenario: Scenario, keep: str) -> tuple[dict[str, Any], Result | None]:
    """Of the shortest repairs, the first that fits or else the one that comes closest, and its result.

    Those that keep the global batch come first, since another batch is another training run.
    """
    candidates = [*_gentler_changes(scenario), *_candidate_changes(scenario)]
    repairs = sorted(_repairs(scenario, candidates, keep), key=lambda way: "training.global_batch" in way[0])
    tried = []
    for changes, job in repairs[:MAX_SIMULATED]:
        result = simulate(job.scenario)
        if result.fits:
            return changes, result
        tried.append((changes, result))
    if not tried:
        return {}, None
    return min(tried, key=lambda way: way[1].memory.needed_gib)


def _repairs(scenario: Scenario, candidates: Sequence[Setting], keep: str) -> Iterator[tuple[dict[str, Any], Job]]:
    """The legal sets of candidates that have no needless change, up to one change longer than the shortest."""
    written = flattened(scenario.written)
    useful = [(key, value) for key, value in candidates if key != keep and value != written.get(key)]
    found: list[Tree] = []
    for subset in subsets_by_size(list(dict.fromkeys(useful))):
        if found and len(subset) > len(found[0]) + 1:
            return
        if any(shorter.items() <= subset.items() for shorter in found):
            continue
        for changes, job in legal_overrides(scenario, [subset]):
            found.append(changes)
            yield {key: None if value == "auto" else value for key, value in changes.items()}, job


def _gentler_changes(scenario: Scenario) -> list[Setting]:
    """Changes that keep more of the job than a default would, and those that only some scenarios need."""
    layout, gpus, batch = scenario.layout, scenario.cluster.gpus, scenario.training.global_batch
    dp = max(1, gpus // (layout.tp * layout.cp * layout.pp))
    changes = derived_key_defaults(scenario, PARTICULAR_KEYS)
    if batch % dp:  # if the batch cannot spread over the GPUs, its sequences can
        changes.append(("layout.cp", layout.cp * dp // math.gcd(dp, batch)))
    if batch % gpus:
        changes.append(("training.global_batch", gpus * math.ceil(batch / gpus)))
    ep = math.gcd(layout.ep, scenario.model.experts or 1, max(1, gpus // layout.pp))
    if 1 < ep < layout.ep:
        changes.append(("layout.ep", ep))
    if layout.expert_shard:  # a wider expert shard leaves room for fewer EP ranks
        ep = gpus // (layout.pp * layout.etp * layout.expert_shard)
        if 1 < ep < layout.ep:
            changes.append(("layout.ep", ep))
    return changes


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
