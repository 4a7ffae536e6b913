"""Which keys a scenario has, and the table that each belongs in."""

from typing import Any

from planner.files.errors import ScenarioError, did_you_mean
from planner.files.tree import Tree
from planner.spec.inference import Inference
from planner.spec.loading.aliases import SPELLINGS
from planner.spec.loading.catalog import CatalogKind
from planner.spec.model import Model
from planner.spec.programme import Checkpoints, Failures, Rl
from planner.spec.scenario import CLUSTER_KEYS, About, Cluster, Layout, Optimizer, SimulationSettings, Training
from planner.spec.search import Search
from planner.spec.stack import Stack, Switches
from planner.spec.system import System
from planner.spec.values import Table, validate

SECTIONS: dict[str, type[Table]] = {
    "about": About,
    "model": Model,
    "cluster": System,
    "training": Training,
    "layout": Layout,
    "optimizer": Optimizer,
    "stack": Stack,
    "simulation": SimulationSettings,
    "search": Search,
    "failures": Failures,
    "checkpoints": Checkpoints,
    "inference": Inference,
    "rl": Rl,
}
REFERENCES: dict[tuple[str, str], CatalogKind] = {
    ("model", "base"): "model",
    ("cluster", "system"): "system",
    ("stack", "name"): "stack",
}
HOMES = SPELLINGS | {
    key: f"{section}.{key}"
    for section, keys in {
        **{section: SECTIONS[section].model_fields for section in ("rl", "inference", "checkpoints", "failures")},
        "search": Search.model_fields,
        "simulation": SimulationSettings.model_fields,
        "model": Model.model_fields,
        "stack": Switches.model_fields,
        "optimizer": Optimizer.model_fields,
        "layout": Layout.model_fields,
        "training": Training.model_fields,
        "cluster": (*Cluster.model_fields, *CLUSTER_KEYS),
    }.items()
    for key in keys
}


def is_key(dotted: str) -> bool:
    section, *path = dotted.split(".")
    table: Any = SECTIONS.get(section)
    if (section, ".".join(path)) in (*REFERENCES, ("cluster", "gpus"), ("phase", "")):
        return True
    for part in path:
        if hasattr(table, "model_fields"):
            table = table.model_fields[part].annotation if part in table.model_fields else None
        else:
            table = getattr(table, "__args__", [None])[-1]
    return table is not None


def read_about(table: Tree) -> About:
    about = validate(About, table, "about")
    for key in (*about.published, *about.assumed):
        if not is_key(key):
            raise ScenarioError(f"about marks {key}, which is not a key.{did_you_mean(key, set(HOMES.values()))}")
    return about
