"""What a comparison sets side by side: from scenarios and `--over`, or from a study file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from planner.files.errors import ScenarioError, did_you_mean, refuse
from planner.files.read import plain, read_table
from planner.files.tree import Tree, nested
from planner.spec.loading import catalog, profiles
from planner.spec.loading.aliases import respelt_overrides
from planner.spec.loading.overlay import Written, gather
from planner.spec.loading.scenario import Source
from planner.spec.values import Flag, Table, canonical, validate
from planner.studies.sweeps import grid

MAX_ALTERNATIVES = 64


class StudyTable(Table):
    """The `[study]` table. The rest of its file is a scenario, on which each alternative and then each case is laid."""

    alternatives: tuple[dict[str, Any], ...]
    cases: tuple[dict[str, Any], ...] = ()
    search: Flag = False
    size: Flag = False
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Study:
    """`cases` maps each case's name to its alternatives' names and sources."""

    cases: dict[str, dict[str, Source]]
    description: str = ""
    search: bool = False
    size: bool = False
    notes: tuple[str, ...] = ()
    varied: tuple[str, ...] = ()


@cache
def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(catalog.data_path("scenarios/studies").glob("*.toml"))}


def read_study(sources: Sequence[Source]) -> Study:
    """The study that is the only source, or one whose alternatives are the sources."""
    tables = [_table(source) for source in sources]
    if not any("study" in table for table, _ in tables):
        return Study({"": dict(zip(_names(sources), sources, strict=True))})
    if len(sources) > 1:
        raise ScenarioError("a study has alternatives of its own, so it must be the only thing to compare.")
    ((table, path),) = tables
    if path is None:
        return _study(table, Path.cwd(), "")
    with profiles.inside(path):
        return _study(table, path.parent, "" if path in shipped().values() else str(path))


def _table(source: Source) -> tuple[Tree, Path | None]:
    reference = plain(source)
    if isinstance(reference, dict):
        return reference, None
    path = shipped().get(str(canonical(reference)))
    if path is None:
        reference = catalog.anchored("scenario", reference, Path.cwd())
        if isinstance(reference, str) and not os.path.isabs(reference) and reference not in catalog.shipped("scenario"):  # noqa: PTH117
            hint = did_you_mean(reference, [*catalog.names("scenario"), *shipped()]) or " `planner list` shows them."
            raise ScenarioError(f"{reference}: no such scenario or study.{hint}")
        path = catalog.locate("scenario", reference, "scenario")
    return read_table(path), path


def _names(sources: Sequence[Source]) -> list[str]:
    """File names without their endings; failing that, as they were given; failing that, numbered."""
    given = [os.fspath(source) if isinstance(source, str | os.PathLike) else "scenario" for source in sources]
    short = [name if name in catalog.shipped("scenario") else Path(name).stem for name in given]
    numbered = [f"{name} {number}" for number, name in enumerate(short, 1)]
    return next(names for names in (short, given, numbered) if len(set(names)) == len(names))


def _study(table: Tree, folder: Path, place: str) -> Study:
    table = profiles.check_format(table)
    study = validate(StudyTable, table.pop("study"), "study")
    alternatives, cases = _named(study.alternatives, "study.alternatives"), _named(study.cases, "study.cases")
    if len(alternatives) < 2:
        raise refuse("study.alternatives", list(alternatives), "must be two or more")
    if (count := len(alternatives) * max(1, len(cases))) > MAX_ALTERNATIVES:
        raise ScenarioError(f"study: it has {count:,} alternatives in all, and the limit is {MAX_ALTERNATIVES}.")
    sources: dict[str, dict[str, Source]] = {
        case: {name: _layered(table, (keys, conditions), folder, place) for name, keys in alternatives.items()}
        for case, conditions in (cases or {"": {}}).items()
    }
    of_alternatives, of_cases = ({k for keys in t.values() for k in grid.leaves(keys)} for t in (alternatives, cases))
    varied = sorted(key for key in of_alternatives | of_cases if not key.startswith("about."))
    for key in set(varied) & of_alternatives & of_cases:
        raise ScenarioError(f"{key} is in both study.alternatives and study.cases, which would hide it. Remove one.")
    about = table.get("about")
    description = str(about.get("description", "")) if isinstance(about, dict) else ""
    return Study(sources, description, study.search, study.size, study.notes, tuple(varied))


def _named(tables: Sequence[Tree], key: str) -> dict[str, Tree]:
    names = [table.get("name") for table in tables]
    if not all(isinstance(name, str) and name.strip() for name in names) or len(set(names)) < len(names):
        raise refuse(f"{key}.name", names, "each needs a name of its own")
    return {table["name"]: respelt_overrides({k: v for k, v in table.items() if k != "name"}) for table in tables}


def _layered(table: Tree, layers: Sequence[Tree], folder: Path, place: str) -> Written:
    """One scenario. A layer's `extends` takes the place of the file's."""
    parents = [layer["extends"] for layer in layers if "extends" in layer]
    written = gather(table | ({"extends": parents[-1]} if parents else {}), folder, place)
    for key, value in (item for layer in layers for item in layer.items() if item[0] != "extends"):
        written = written.under(nested(key, value), folder, place)
    return written
