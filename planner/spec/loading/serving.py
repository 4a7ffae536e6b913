"""A scenario that is only served, and so needs neither `[training]` nor a count of GPUs."""

from collections.abc import Mapping
from typing import Any

from planner.files.tree import flattened, merged
from planner.spec.loading.aliases import respelt_overrides
from planner.spec.loading.overlay import Written
from planner.spec.loading.scenario import Source, read_keys, read_scenario
from planner.spec.scenario import Scenario

STAND_INS = {"cluster": {"gpus": 1}, "training": {"seq_len": 1, "global_batch": 1}}


def bears_on_serving(key: str) -> bool:
    return key.partition(".")[0] in ("model", "cluster", "inference", "about", "phase") and key != "cluster.gpus"


def read_served(source: Source, overrides: Mapping[str, Any] | None = None) -> tuple[Scenario, list[str]]:
    """The scenario, and the keys that look meant for serving and do nothing to it.

    Those are overrides of other tables, and any other table of a scenario that trains nothing.
    """
    tree = read_keys(source, overrides)
    scenario = read_scenario(Written(merged(STAND_INS, tree), tree.origins))
    trains = "phase" in tree or "seq_len" in tree.get("training", {})
    given = flattened(respelt_overrides(overrides or {}) if trains else tree)
    return scenario, [key for key in given if not bears_on_serving(key)]
