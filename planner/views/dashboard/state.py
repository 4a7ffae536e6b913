"""What an address says: a scenario, uploads, changes to its keys, a tab and a baseline."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, quote, urlencode

from planner.files.errors import ScenarioError, did_you_mean, refuse, shown
from planner.files.read import plain
from planner.files.tree import Tree, merged, nested
from planner.spec.loading import catalog, phases
from planner.spec.loading.catalog import CatalogKind
from planner.spec.loading.keys import REFERENCES
from planner.spec.loading.scenario import parse_settings, read_scenario
from planner.spec.scenario import FORMAT, Scenario
from planner.spec.values import canonical

DEFAULT = "composer-2.5"
NAMING: dict[str, CatalogKind] = {
    "extends": "scenario",
    "model": "model",
    **{".".join(k): v for k, v in REFERENCES.items()},
}
PROFILES: dict[CatalogKind, tuple[str, str]] = {"system": ("cluster", "system"), "stack": ("stack", "name")}

Offered = Mapping[str, Tree]
"""Scenarios from the command line, by name. They alone may hold paths."""


class Upload(NamedTuple):
    name: str
    table: Tree


def plain_name(kind: CatalogKind, value: object) -> str | None:
    """The shipped name that a value means, if any. No file of the user's is looked at, whatever its name."""
    if not isinstance(value, str):
        return None
    exact = (name for name in (value, str(canonical(value))) if name in catalog.shipped(kind))
    return next(exact, None) or catalog.shipped_name(kind, value)


def is_shipped(kind: CatalogKind, value: object) -> bool:
    return plain_name(kind, value) is not None


def shipped_only(tree: Tree) -> Tree:
    """The tree with each reference as a plain shipped name, which the loader never takes for a path.

    Any other reference is refused, in the same words whether or not such a file exists.
    """
    for key, kind in NAMING.items():
        section, _, name = key.rpartition(".")
        table = tree.get(section) if section else tree
        value = table.get(name, "auto") if isinstance(table, dict) else "auto"
        if found := plain_name(kind, value):
            tree = merged(tree, nested(key, found))
        elif not (value == "auto" or (key == "model" and isinstance(value, dict))):
            hint = did_you_mean(str(value)[:80], catalog.names(kind))
            rule = f"not a shipped {kind}, and this page reads no paths. Use a shipped name, or upload the file"
            raise ScenarioError(f"{key} = {shown(value)}: {rule}.{hint}")
    return tree | {"phase": phases.each(tree["phase"], shipped_only)} if "phase" in tree else tree


def _shipped_only_at(key: str, value: object) -> Any:
    """The same, for the value of one dotted key."""
    return reduce(getitem, key.split("."), shipped_only(plain(nested(key, value))))


def spelt(value: object) -> str:
    """A value as `--set` takes it."""
    if isinstance(value, str) and parse_settings([f"key={value or 0}"])["key"] == value:
        return value
    return "auto" if value is None else json.dumps(value, separators=(", ", " = "), default=str)  # a table as TOML


@dataclass(frozen=True)
class State:
    """An uploaded scenario takes the place of `scenario`. `baseline` is the query of another state."""

    scenario: str = DEFAULT
    uploads: Mapping[CatalogKind, Upload] = field(default_factory=dict)
    changes: Mapping[str, str] = field(default_factory=dict)
    view: str = "overview"
    baseline: str = ""

    @classmethod
    def parse(cls, query: str) -> Self:
        keys = dict(parse_qsl(query.removeprefix("?"), keep_blank_values=True))
        if (version := keys.pop("format", str(FORMAT))) != str(FORMAT):
            raise refuse("format", version, f"this release reads addresses of format {FORMAT}")
        uploads = {kind: _upload(keys.pop(f"upload.{kind}")) for kind in catalog.FOLDERS if f"upload.{kind}" in keys}
        own = {name: keys.pop(name) for name in ("scenario", "view", "baseline") if name in keys}
        return cls(uploads=uploads, changes=keys, **own)

    @property
    def query(self) -> str:
        keys = {"format": str(FORMAT), **({} if "scenario" in self.uploads else {"scenario": self.scenario})}
        keys |= self.changes
        keys |= {"view": self.view} if self.view != State.view else {}
        for kind, upload in self.uploads.items():
            keys[f"upload.{kind}"] = json.dumps(upload, separators=(",", ":"), default=str)
        keys |= {"baseline": self.baseline} if self.baseline else {}
        return "?" + urlencode(keys, quote_via=quote, errors="replace")

    @property
    def job(self) -> Self:
        """Without what does not change the answer."""
        return replace(self, view=State.view, baseline="")

    def changed(self, changes: Mapping[str, Any], without: Iterable[str] = ()) -> Self:
        """A later change comes last, so that it wins."""
        dropped = {*changes, *without}
        kept = {key: text for key, text in self.changes.items() if key not in dropped}
        return replace(self, changes=kept | {key: spelt(value) for key, value in changes.items()})

    def read(self, offered: Offered) -> Scenario:
        """The scenario, with each value valid alone. This is the only way from the browser to the loader."""
        asked = parse_settings(f"{key}={text}" for key, text in self.changes.items())
        overrides = {key: _shipped_only_at(key, value) for key, value in asked.items()}
        scenario = read_scenario(self._source(offered), overrides)
        tree = scenario.written
        for kind, (section, key) in PROFILES.items():
            if kind in self.uploads and f"{section}.{key}" not in overrides:
                figures = {name: value for name, value in self.uploads[kind].table.items() if name != "base"}
                tree = merged({section: figures}, tree)
        return scenario if tree is scenario.written else read_scenario(tree)

    def _source(self, offered: Offered) -> Tree:
        """An uploaded model or profile takes the place of the one that the scenario names."""
        named: Tree = {"model": self.uploads["model"].table} if "model" in self.uploads else {}
        for kind, (section, key) in PROFILES.items():
            named |= {section: {key: self.uploads[kind].table.get("base")}} if kind in self.uploads else {}
        named = shipped_only(named)
        trusted = "scenario" not in self.uploads and self.scenario in offered
        if "scenario" in self.uploads:
            tree = self.uploads["scenario"].table
        elif trusted or is_shipped("scenario", self.scenario):
            tree = offered.get(self.scenario, {"extends": self.scenario})
        else:
            raise refuse("scenario", self.scenario, "no such scenario", [*offered, *catalog.names("scenario")])
        tree = merged(tree | {"model": {}} if "model" in named else tree, named)
        return tree if trusted else shipped_only(tree)


def _upload(text: str) -> Upload:
    try:
        name, table = plain(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        name = table = None
    if not (isinstance(name, str) and isinstance(table, dict)):
        raise ScenarioError("The upload in this address is damaged; it may have been cut short. Upload the file again.")
    return Upload(name, table)
