"""What ships: a list of everything, and one item with its sources."""

from typing import Any

import tomli_w
from rich.console import Group, RenderableType
from rich.text import Text

from planner.files.errors import ScenarioError, did_you_mean
from planner.files.read import read_table
from planner.spec.loading import catalog, profiles
from planner.spec.loading.catalog import CatalogKind
from planner.spec.values import canonical
from planner.studies.sweeps import study_file
from planner.views.format.text import count, labelled
from planner.workload.totals import count_params


def _describe(kind: CatalogKind, name: str) -> str:
    table = read_table(catalog.shipped(kind)[name])
    if kind != "model":
        return str(table.get("about", table)["description"])
    sizes = count_params(profiles.load_model(name))
    active = f", {count(sizes.active)} active" if sizes.routed_experts else ""
    return f"{count(sizes.total)}{active}; {table['description']}"


def listing() -> dict[str, dict[str, str]]:
    kinds = {f"{kind}s": {name: _describe(kind, name) for name in catalog.names(kind)} for kind in catalog.FOLDERS}
    studies = {name: read_table(path)["about"]["description"] for name, path in study_file.shipped().items()}
    return kinds | {"studies": studies}


def list_screen(everything: dict[str, dict[str, str]]) -> RenderableType:
    parts: list[RenderableType] = []
    for kind, items in everything.items():
        parts += [Text(kind.capitalize(), style="bold underline"), labelled(items.items()), ""]
    return Group(
        *parts, "`planner show NAME` prints one of these with its sources.\n`planner compare NAME` runs a study."
    )


def item(reference: str) -> dict[str, Any]:
    """A shipped item: its kind, its name and all its keys."""
    meant = (catalog.shipped_name(kind, reference) for kind in catalog.FOLDERS)
    name = next(filter(None, meant), str(canonical(reference)))
    if name in study_file.shipped():
        return {"kind": "study", "name": name, "keys": read_table(study_file.shipped()[name])}
    kind = next((kind for kind in catalog.FOLDERS if name in catalog.names(kind)), None)
    if kind is None:
        known = [name for kind in catalog.FOLDERS for name in catalog.names(kind)] + list(study_file.shipped())
        hint = did_you_mean(name, known) or " `planner list` shows what does."
        raise ScenarioError(f"{reference}: nothing ships under that name.{hint}")
    if kind == "scenario":
        return {"kind": kind, "name": name, "keys": read_table(catalog.shipped(kind)[name])}
    keys = profiles.profile(kind, name, kind, profiles.shipped_fit())
    sizes = {"params": count_params(profiles.load_model(name))._asdict()} if kind == "model" else {}
    return {"kind": kind, "name": name, "keys": keys, **sizes}


def item_toml(found: dict[str, Any]) -> str:
    """TOML that can be saved and edited. A scenario is shown as written, since its comments give the reasons."""
    if found["kind"] == "study":
        return study_file.shipped()[found["name"]].read_text(encoding="utf-8")
    if found["kind"] == "scenario":
        return catalog.shipped("scenario")[found["name"]].read_text(encoding="utf-8")
    sizes = "".join(
        f"# {name.replace('_', ' ')} parameters: {size:,}\n" for name, size in found.get("params", {}).items()
    )
    return f"# the {found['kind']} {found['name']}\n{sizes}{tomli_w.dumps(found['keys'])}"
