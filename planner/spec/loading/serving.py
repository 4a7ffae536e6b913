"""A scenario that is only served, and so needs neither `[training]` nor a count of GPUs."""

from collections.abc import Mapping
from typing import Any

from planner.files.tree import Tree, flattened, merged
from planner.spec.loading.aliases import resolve_override_aliases
from planner.spec.loading.overlay import Written
from planner.spec.loading.scenario import Source, read_keys, read_scenario
from planner.spec.scenario import Scenario

PLACEHOLDERS = {"cluster": {"gpus": 1}, "training": {"seq_len": 1, "global_batch": 1}}
"""Placeholders for the keys that training requires and serving does not read."""

SERVING_SECTIONS = ("model", "cluster", "inference", "about", "phase")


def bears_on_serving(key: str) -> bool:
    """Whether a dotted key can change the answer of `planner inference`."""
    section = key.partition(".")[0]
    return section in SERVING_SECTIONS and key != "cluster.gpus"


def read_served(source: Source, overrides: Mapping[str, Any] | None = None) -> tuple[Scenario, list[str]]:
    """The scenario, and the keys to warn about, which seem meant for serving but have no effect on it.

    A scenario that also trains has good reason for such keys, so there only the overrides are looked at.
    """
    written = read_keys(source, overrides)
    scenario = read_scenario(Written(merged(PLACEHOLDERS, written), written.origins))
    trains = "phase" in written or "seq_len" in written.get("training", {})
    meant_for_serving: Tree = written
    if trains:
        meant_for_serving = resolve_override_aliases(overrides or {})
    return scenario, [key for key in flattened(meant_for_serving) if not bears_on_serving(key)]
