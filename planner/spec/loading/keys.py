"""Which keys a scenario has, and the table that each belongs in."""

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
from planner.spec.table_errors import type_at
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
"""The tables at the top level of a scenario."""

REFERENCES: dict[tuple[str, str], CatalogKind] = {
    ("model", "base"): "model",
    ("cluster", "system"): "system",
    ("stack", "name"): "stack",
}
"""The keys whose value is a shipped name or a path, as (table, key), and the kind of file that each names."""


def _homes() -> dict[str, str]:
    # Where two tables have a key of one name, such as `tp`, the later table is the likelier one, and wins.
    names_by_section = {
        "rl": Rl.model_fields,
        "inference": Inference.model_fields,
        "checkpoints": Checkpoints.model_fields,
        "failures": Failures.model_fields,
        "search": Search.model_fields,
        "simulation": SimulationSettings.model_fields,
        "model": Model.model_fields,
        "stack": Switches.model_fields,
        "optimizer": Optimizer.model_fields,
        "layout": Layout.model_fields,
        "training": Training.model_fields,
        "cluster": (*Cluster.model_fields, *CLUSTER_KEYS),
    }
    homes = dict(SPELLINGS)
    for section, names in names_by_section.items():
        for name in names:
            homes[name] = f"{section}.{name}"
    return homes


HOMES = _homes()
"""For a key's bare name or its alias, the dotted key. It gives the hint for a key that is in the wrong table."""


def is_key(dotted: str) -> bool:
    """Whether a scenario can have this dotted key. A whole table counts, and an alias does not."""
    section, *path = dotted.split(".")
    keys_without_a_field = (*REFERENCES, ("cluster", "gpus"), ("phase", ""))
    if (section, ".".join(path)) in keys_without_a_field:
        return True
    return type_at(SECTIONS.get(section), path) is not None


def read_about(table: Tree) -> About:
    """The `[about]` table, whose lists of published and assumed keys must name real ones."""
    about = validate(About, table, "about")
    for key in (*about.published, *about.assumed):
        if not is_key(key):
            hint = did_you_mean(key, set(HOMES.values()))
            raise ScenarioError(f"about marks {key}, which is not a key.{hint}")
    return about
