"""Making a scenario legal again after a change, with as few further changes as will do."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

from planner.files.errors import ScenarioError
from planner.files.tree import Tree, flattened
from planner.mesh.job import Job, legal_job
from planner.spec.loading.scenario import changed
from planner.spec.scenario import Scenario

Setting = tuple[str, Any]
# Their defaults follow the degrees and the GPU count, so a written value is the first thing that a change breaks.
FOLLOWERS = ("layout.expert_shard", "layout.dense_shard", "layout.stage_layers", "layout.schedule")
MOST_SETTINGS = 5


def resets(scenario: Scenario, keys: Iterable[str] = FOLLOWERS) -> list[Setting]:
    """Those of the keys that the scenario gives a value, each set back to its default."""
    written = flattened(scenario.written)
    return [(key, "auto") for key in keys if key in written]


def fewest_first(settings: Sequence[Setting]) -> list[Tree]:
    """Each way to pick at most `MOST_SETTINGS` of them."""
    return [dict(some) for size in range(MOST_SETTINGS + 1) for some in combinations(settings, size)]


def legal_ways(scenario: Scenario, ways: Iterable[Tree]) -> Iterator[tuple[Tree, Job]]:
    """The sets of overrides under which the scenario is legal, each with its job."""
    for overrides in ways:
        with suppress(ScenarioError):
            yield overrides, legal_job(changed(scenario, overrides))


def repair(scenario: Scenario, keep: str) -> dict[str, Any]:
    """The fewest further changes that make a scenario legal, or none if it takes more than five. `keep` stays."""
    layout, training, written = scenario.layout, scenario.training, flattened(scenario.written)
    ways = resets(scenario, (*FOLLOWERS, "layout.vpp"))
    spread = max(1, scenario.cluster.gpus // (layout.tp * layout.cp * layout.pp))
    ways += [("training.micro_batch", math.gcd(training.micro_batch, max(1, training.global_batch // spread)))]
    if training.precision not in (have := scenario.system.precisions):
        ways += [("training.precision", "fp8" if "fp8" in have else "bf16")]
    ways += [(f"layout.{axis}", "auto") for axis in ("etp", "ep", "cp", "tp", "pp") if getattr(layout, axis) > 1]
    ways += [("training.global_batch", math.lcm(training.global_batch, spread))]
    ways = [(key, value) for key, value in ways if key != keep and value != written.get(key)]
    found = next((changes for changes, _ in legal_ways(scenario, fewest_first(ways))), {})
    return {key: None if value == "auto" else value for key, value in found.items()}
