"""What a comparison compares: a list of scenarios, or the alternatives and cases of a study file."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from planner.files.errors import ScenarioError, did_you_mean, refuse
from planner.files.read import plain, read_table
from planner.files.tree import Tree, nested
from planner.spec.loading import catalog, profiles
from planner.spec.loading.aliases import resolve_override_aliases
from planner.spec.loading.overlay import Written, gather
from planner.spec.loading.scenario import Source
from planner.spec.values import NAME, Flag, Table, canonical, validate
from planner.studies.sweeps import grid

MAX_ALTERNATIVES = 64


class StudyTable(Table):
    """The `[study]` table. The rest of its file is a scenario, which each alternative and then each case overrides."""

    alternatives: tuple[dict[str, Any], ...]
    cases: tuple[dict[str, Any], ...] = ()
    of: Annotated[Literal["run", "plan", "inference", "decision"], NAME] | None = None
    search: Flag = False
    size: Flag = False
    brief_cases: tuple[dict[str, Any], ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Study:
    """The scenarios of a comparison, and its options.

    `cases[case][alternative]` is a scenario's source. A study without cases has one, named "". `varied` lists the keys
    that its alternatives and cases set. `brief_cases` names the cases that get no table and no search for the fewest
    GPUs.
    """

    cases: dict[str, dict[str, Source]]
    description: str = ""
    search: bool = False
    size: bool = False
    notes: tuple[str, ...] = ()
    varied: tuple[str, ...] = ()
    brief_cases: tuple[str, ...] = ()
    of: str | None = None


def read_study(sources: Sequence[Source]) -> Study:
    """Read a single study, or make one whose alternatives are the given scenarios."""
    files = [_read_source(source) for source in sources]
    if not any("study" in table for table, _ in files):
        alternatives = dict(zip(_distinct_names(sources), sources, strict=True))
        return Study(cases={"": alternatives})
    if len(sources) > 1:
        raise ScenarioError("a study has alternatives of its own, so it must be the only thing to compare.")

    table, path = files[0]
    if path is None:
        return _parse_study(table, Path.cwd(), origin="")
    origin = "" if path in catalog.shipped_studies().values() else str(path)
    with profiles.inside(path):
        return _parse_study(table, path.parent, origin)


def _read_source(source: Source) -> tuple[Tree, Path | None]:
    """The source's top-level table, and its file unless it is a mapping."""
    reference = plain(source)
    if isinstance(reference, dict):
        return reference, None
    path = catalog.shipped_studies().get(str(canonical(reference))) or _locate(reference)
    return read_table(path), path


def _locate(reference: Any) -> Path:
    """The file of a shipped scenario's name or of a path. An unknown name is matched against the studies too."""
    reference = catalog.anchored("scenario", reference, Path.cwd())
    is_name = isinstance(reference, str) and not Path(reference).is_absolute()
    if is_name and reference not in catalog.shipped("scenario"):
        known = [*catalog.names("scenario"), *catalog.shipped_studies()]
        hint = did_you_mean(reference, known) or " `planner list` shows them."
        raise ScenarioError(f"{reference}: no such scenario or study.{hint}")
    return catalog.locate("scenario", reference, "scenario")


def _distinct_names(sources: Sequence[Source]) -> list[str]:
    """A name for each source: its file's stem, or if those clash its name as given, or else a numbered stem."""
    as_given = []
    stems = []
    for source in sources:
        name = "scenario"
        if isinstance(source, str | os.PathLike):
            name = os.fspath(source)
        as_given.append(name)
        if name in catalog.shipped("scenario"):
            stems.append(name)  # whole, since a name such as composer-2.5 has no suffix to remove
        else:
            stems.append(Path(name).stem)

    for names in (stems, as_given):
        if _are_distinct(names):
            return names
    return [f"{stem} {number}" for number, stem in enumerate(stems, 1)]


def _are_distinct(names: Sequence[Any]) -> bool:
    return len(set(names)) == len(names)


def _parse_study(table: Tree, folder: Path, origin: str) -> Study:
    """The study in a file's table. Relative paths start from `folder`, and error messages name `origin`."""
    base = profiles.check_format(table)
    options = validate(StudyTable, base.pop("study"), "study")
    alternatives = _overrides_by_name(options.alternatives, "study.alternatives")
    brief_cases = _overrides_by_name(options.brief_cases, "study.brief_cases")
    cases = _overrides_by_name([*options.cases, *options.brief_cases], "study.cases") or {"": {}}
    if len(alternatives) < 2:
        raise refuse("study.alternatives", list(alternatives), "must be two or more")
    count = len(alternatives) * len(cases)
    if count > MAX_ALTERNATIVES:
        raise ScenarioError(f"study: it has {count:,} alternatives in all, and the limit is {MAX_ALTERNATIVES}.")

    sources: dict[str, dict[str, Source]] = {}
    for case, case_overrides in cases.items():
        sources[case] = {}
        for alternative, overrides in alternatives.items():
            sources[case][alternative] = _overlay(base, [overrides, case_overrides], folder, origin)

    return Study(
        cases=sources,
        description=_description(base),
        search=options.search,
        size=options.size,
        notes=options.notes,
        varied=_varied_keys(alternatives, cases),
        brief_cases=tuple(brief_cases),
        of=options.of,
    )


def _overrides_by_name(tables: Sequence[Tree], key: str) -> dict[str, Tree]:
    """Each alternative's or case's scenario keys, under its `name`."""
    names = [table.get("name") for table in tables]
    all_named = all(isinstance(name, str) and name.strip() for name in names)
    if not all_named or not _are_distinct(names):
        raise refuse(f"{key}.name", names, "each needs a name of its own")

    by_name = {}
    for table in tables:
        overrides = dict(table)
        name = overrides.pop("name")
        by_name[name] = resolve_override_aliases(overrides)
    return by_name


def _overlay(base: Tree, layers: Sequence[Tree], folder: Path, origin: str) -> Written:
    """The base scenario with each layer of overrides applied in turn. A layer's `extends` replaces the base's."""
    for layer in layers:
        if "extends" in layer:
            base = base | {"extends": layer["extends"]}

    written = gather(base, folder, origin)
    for layer in layers:
        for key, value in layer.items():
            if key != "extends":
                written = written.overridden_by(nested(key, value), folder, origin)
    return written


def _varied_keys(alternatives: dict[str, Tree], cases: dict[str, Tree]) -> tuple[str, ...]:
    """The keys that the alternatives or the cases set. Both setting one key is an error, since the case would win."""
    alternative_keys = _keys_set(alternatives.values())
    case_keys = _keys_set(cases.values())
    in_both = alternative_keys & case_keys
    if in_both:
        raise ScenarioError(
            f"{min(in_both)} is in both study.alternatives and study.cases, which would hide it. Remove one."
        )
    return tuple(sorted(alternative_keys | case_keys))


def _keys_set(layers: Iterable[Tree]) -> set[str]:
    """The keys that any of the layers sets, apart from `about.*`, which changes no result."""
    keys: set[str] = set()
    for layer in layers:
        keys.update(grid.leaf_keys(layer))
    return {key for key in keys if not key.startswith("about.")}


def _description(table: Tree) -> str:
    about = table.get("about")
    if not isinstance(about, dict):
        return ""
    return str(about.get("description", ""))
