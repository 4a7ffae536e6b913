"""What `planner list` and `planner show` print: everything that ships, and one item with its sources."""

import re
from pathlib import Path
from typing import Any, Literal

import tomli_w
from rich.console import Group, RenderableType
from rich.text import Text

from planner.files.errors import ScenarioError, did_you_mean
from planner.files.read import read_table
from planner.spec.loading import catalog, profiles
from planner.spec.loading.catalog import CatalogKind
from planner.spec.values import canonical
from planner.views.format.text import count, labelled
from planner.workload.totals import count_params

GPU_NAME = r"(nvidia-|amd-)?[a-z]{1,3}-?\d{1,4}[a-z]?(-\w+)*"  # such as l40s or h100-pcie
LIST_HINT = "`planner show NAME` prints one of these with its sources.\n`planner compare NAME` runs a study."


def listing() -> dict[str, dict[str, str]]:
    """For each kind of item, in the plural, the description of each name."""
    everything = {}
    for kind in catalog.FOLDERS:
        everything[f"{kind}s"] = {name: _description(kind, name) for name in catalog.names(kind)}
    studies = catalog.shipped_studies()
    everything["studies"] = {name: read_table(path)["about"]["description"] for name, path in studies.items()}
    return everything


def _description(kind: CatalogKind, name: str) -> str:
    table = read_table(catalog.shipped(kind)[name])
    if kind != "model":
        return str(table.get("about", table)["description"])
    params = count_params(profiles.load_model(name))
    size = count(params.total)
    if params.routed_experts:
        size += f", {count(params.active)} active"
    return f"{size}; {table['description']}"


def list_screen(everything: dict[str, dict[str, str]]) -> RenderableType:
    parts: list[RenderableType] = []
    for kind, descriptions in everything.items():
        parts.append(Text(kind.capitalize(), style="bold underline"))
        parts.append(labelled(descriptions.items()))
        parts.append("")
    return Group(*parts, LIST_HINT)


def item(reference: str) -> dict[str, Any]:
    """A shipped item: its kind, its name, all its keys and, for a model, its parameter counts."""
    name = _shipped_name(reference)
    kind = _kind_of(name, reference)
    found: dict[str, Any] = {"kind": kind, "name": name}
    if kind == "study" or kind == "scenario":
        found["keys"] = read_table(_file_of(kind, name))
    else:
        found["keys"] = profiles.profile(kind, name, kind, profiles.shipped_fit())
    if kind == "model":
        found["params"] = count_params(profiles.load_model(name))._asdict()
    return found


def _shipped_name(reference: str) -> str:
    """The name that a reference stands for, which may be an alias or another spelling."""
    for kind in catalog.FOLDERS:
        name = catalog.shipped_name(kind, reference)
        if name:
            return name
    return str(canonical(reference))


def _kind_of(name: str, reference: str) -> CatalogKind | Literal["study"]:
    if name in catalog.shipped_studies():
        return "study"
    known = list(catalog.shipped_studies())
    for kind in catalog.FOLDERS:
        if name in catalog.names(kind):
            return kind
        known += catalog.names(kind)
    others = [other for other in known if other not in catalog.names("system")]
    hint = did_you_mean(name, others) or " `planner list` shows what does."
    if re.fullmatch(GPU_NAME, name):
        hint = catalog.unknown_name_hint("system", name)
    raise ScenarioError(f"{reference}: nothing ships under that name.{hint}")


def _file_of(kind: CatalogKind | Literal["study"], name: str) -> Path:
    if kind == "study":
        return catalog.shipped_studies()[name]
    return catalog.shipped(kind)[name]


def item_toml(found: dict[str, Any]) -> str:
    """An `item` as TOML that can be saved and edited.

    A study or a scenario is shown as written, since its comments give the reasons.
    """
    kind = found["kind"]
    name = found["name"]
    if kind in ("study", "scenario"):
        return _file_of(kind, name).read_text(encoding="utf-8")
    header = f"# the {kind} {name}\n"
    for part, size in found.get("params", {}).items():
        header += f"# {part.replace('_', ' ')} parameters: {size:,}\n"
    return header + tomli_w.dumps(found["keys"])
