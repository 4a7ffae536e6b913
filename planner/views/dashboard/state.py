"""The state that an address holds: a scenario, uploads, changes to its keys, a tab and a baseline."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, quote, urlencode

from planner.files.errors import ScenarioError, refuse, shown
from planner.files.read import plain
from planner.files.tree import Tree, merged, nested
from planner.spec.loading import catalog, phases
from planner.spec.loading.catalog import CatalogKind
from planner.spec.loading.keys import REFERENCES
from planner.spec.loading.scenario import parse_settings, read_keys, read_scenario
from planner.spec.loading.serving import read_served
from planner.spec.scenario import FORMAT, Scenario
from planner.spec.values import canonical

DEFAULT_SCENARIO = "composer-2.5"
# Every key whose value the loader may take for a path, and the kind of file that it names.
REFERENCE_KEYS: dict[str, CatalogKind] = {
    "extends": "scenario",
    "model": "model",
    **{".".join(path): kind for path, kind in REFERENCES.items()},
}
# The section and the key at which a scenario names each kind of profile.
PROFILE_KEYS: dict[CatalogKind, tuple[str, str]] = {"system": ("cluster", "system"), "stack": ("stack", "name")}

LocalScenarios = Mapping[str, Tree]
"""The scenarios that the command line offers to the page, by name. They alone may hold paths."""


class Upload(NamedTuple):
    """A file from the browser: its name there, and its parsed contents."""

    name: str
    table: Tree


def plain_name(kind: CatalogKind, value: object) -> str | None:
    """The shipped name that a value means, if any. No file of the user's is looked at, whatever its name."""
    if not isinstance(value, str):
        return None
    for name in (value, str(canonical(value))):
        if name in catalog.shipped(kind):
            return name
    return catalog.shipped_name(kind, value)


def is_shipped(kind: CatalogKind, value: object) -> bool:
    return plain_name(kind, value) is not None


def shipped_only(tree: Tree) -> Tree:
    """The tree with each reference as a plain shipped name, which the loader never takes for a path.

    Any other reference is refused, in the same words whether or not such a file exists.
    """
    for key, kind in REFERENCE_KEYS.items():
        value = _reference_at(tree, key)
        name = plain_name(kind, value)
        is_inline_model = key == "model" and isinstance(value, dict)
        if name:
            tree = merged(tree, nested(key, name))
        elif value != "auto" and not is_inline_model:
            hint = catalog.unknown_name_hint(kind, str(value)[:80])
            rule = f"not a shipped {kind}, and this page reads no paths. Use a shipped name, or upload the file"
            raise ScenarioError(f"{key} = {shown(value)}: {rule}.{hint}")
    lengths = _reference_at(tree, "training.document_lengths")
    if lengths != "auto":
        rule = "this page reads no paths. Name the file on the command line, or set document_len and document_sigma"
        raise refuse("training.document_lengths", lengths, rule)
    if "phase" in tree:
        return tree | {"phase": phases.each(tree["phase"], shipped_only)}
    return tree


def _reference_at(tree: Tree, key: str) -> object:
    """The value of one of `REFERENCE_KEYS`, or "auto" if the tree does not set it."""
    section, _, name = key.rpartition(".")
    table = tree.get(section) if section else tree
    if not isinstance(table, dict):
        return "auto"
    return table.get(name, "auto")


def _shipped_only_at(key: str, value: object) -> Any:
    """`shipped_only`, for the value of one dotted key."""
    node: Any = shipped_only(plain(nested(key, value)))
    for name in key.split("."):
        node = node[name]
    return node


def shipped_overrides(settings: Tree) -> Tree:
    """`shipped_only`, for overrides."""
    return {key: _shipped_only_at(key, value) for key, value in settings.items()}


def setting_text(value: object) -> str:
    """A value as `--set` takes it. A string is quoted only if it would otherwise be read as something else."""
    if value is None:
        return "auto"
    if isinstance(value, str) and value and parse_settings([f"key={value}"])["key"] == value:
        return value
    return json.dumps(value, separators=(", ", " = "), default=str)  # with these separators, a table is TOML


@dataclass(frozen=True)
class State:
    """Everything that decides what the page shows. `parse` reads it from an address's query, and `query` writes it."""

    scenario: str = DEFAULT_SCENARIO  # an uploaded scenario takes its place
    uploads: Mapping[CatalogKind, Upload] = field(default_factory=dict)
    changes: Mapping[str, str] = field(default_factory=dict)  # as `--set` takes them, with the latest last
    view: str = "overview"
    baseline: str = ""  # the query of another state
    measured: str = ""  # the server's name for uploaded measurements
    focus: str = ""  # the phase that the Plan view's controls change; without one, they change the base

    @classmethod
    def parse(cls, query: str) -> Self:
        """Any parameter that is not one of the page's own is a change to the scenario."""
        parameters = dict(parse_qsl(query.removeprefix("?"), keep_blank_values=True))
        version = parameters.pop("format", str(FORMAT))
        if version != str(FORMAT):
            raise refuse("format", version, f"this release reads addresses of format {FORMAT}")
        uploads = {}
        for kind in catalog.FOLDERS:
            if f"upload.{kind}" in parameters:
                uploads[kind] = _parse_upload(parameters.pop(f"upload.{kind}"))
        scenario = parameters.pop("scenario", cls.scenario)
        view = parameters.pop("view", cls.view)
        baseline = parameters.pop("baseline", cls.baseline)
        measured = parameters.pop("measured", cls.measured)
        focus = parameters.pop("focus", cls.focus)
        return cls(scenario, uploads, parameters, view=view, baseline=baseline, measured=measured, focus=focus)

    @property
    def query(self) -> str:
        parameters = {"format": str(FORMAT)}
        if "scenario" not in self.uploads:
            parameters["scenario"] = self.scenario
        parameters |= self.changes
        if self.view != State.view:
            parameters["view"] = self.view
        for kind, upload in self.uploads.items():
            parameters[f"upload.{kind}"] = json.dumps(upload, separators=(",", ":"), default=str)
        if self.baseline:
            parameters["baseline"] = self.baseline
        if self.measured:
            parameters["measured"] = self.measured
        if self.focus:
            parameters["focus"] = self.focus
        return "?" + urlencode(parameters, quote_via=quote, errors="replace")

    @property
    def job(self) -> Self:
        """The state without what does not change the scenario."""
        return replace(self, view=State.view, baseline="", measured="", focus="")

    def with_job(self, other: "State") -> Self:
        return replace(self, scenario=other.scenario, uploads=other.uploads, changes=other.changes)

    def in_view(self, view: str) -> Self:
        return replace(self, view=view)

    def changed(self, changes: Mapping[str, Any], without: Iterable[str] = ()) -> Self:
        """The state with new changes, and without its changes to some keys. The new ones come last, so they win."""
        dropped = {*changes, *without}
        kept = {key: text for key, text in self.changes.items() if key not in dropped}
        added = {key: setting_text(value) for key, value in changes.items()}
        return replace(self, changes=kept | added)

    def inputs(self, offered: LocalScenarios) -> tuple[Tree, Tree]:
        """The source and the overrides, as a command would get them. This is the only way to the loader."""
        settings = parse_settings(f"{key}={text}" for key, text in self.changes.items())
        overrides = shipped_overrides(settings)
        source = self._source(offered)

        # An uploaded profile's figures go under the scenario's own, unless a change names another profile.
        for kind, (section, key) in PROFILE_KEYS.items():
            if kind in self.uploads and f"{section}.{key}" not in overrides:
                figures = {name: value for name, value in self.uploads[kind].table.items() if name != "base"}
                source = merged({section: figures}, read_keys(source))
        return source, overrides

    def read(self, offered: LocalScenarios) -> Scenario:
        """The scenario, whose values are each valid but whose layout may be illegal."""
        return read_scenario(*self.inputs(offered))

    def read_for_view(self, offered: LocalScenarios) -> Scenario:
        """As `read`, but the Serving view needs none of the keys of training."""
        if self.view == "serving":
            return read_served(*self.inputs(offered))[0]
        return self.read(offered)

    def is_only_served(self, offered: LocalScenarios) -> bool:
        """Whether the scenario has an `[inference]` table, and nothing to train."""
        try:
            written = read_keys(*self.inputs(offered))
        except ScenarioError:
            return False
        return bool(written.get("inference")) and not written.get("training") and "phase" not in written

    def opened(self, offered: LocalScenarios) -> Self:
        """The state in a view that its scenario has."""
        return self.in_view("serving") if self.is_only_served(offered) else self

    def _source(self, offered: LocalScenarios) -> Tree:
        """The scenario before the changes. An uploaded model or profile takes the place of the one that it names."""
        references = shipped_only(self._uploaded_references())
        is_offered = "scenario" not in self.uploads and self.scenario in offered
        if "scenario" in self.uploads:
            tree = self.uploads["scenario"].table
        elif is_offered:
            tree = offered[self.scenario]
        elif is_shipped("scenario", self.scenario):
            tree = {"extends": self.scenario}
        else:
            raise refuse("scenario", self.scenario, "no such scenario", [*offered, *catalog.names("scenario")])
        if "model" in references:
            tree = tree | {"model": {}}  # so that no key of the scenario's own model is merged into the upload
        tree = merged(tree, references)
        if is_offered:
            return tree
        return shipped_only(tree)

    def _uploaded_references(self) -> Tree:
        """The uploaded model, and the shipped base of each uploaded profile, at their keys in a scenario."""
        references: Tree = {}
        if "model" in self.uploads:
            references["model"] = self.uploads["model"].table
        for kind, (section, key) in PROFILE_KEYS.items():
            if kind in self.uploads:
                references[section] = {key: self.uploads[kind].table.get("base")}
        return references


def _parse_upload(text: str) -> Upload:
    damaged = ScenarioError("The upload in this address is damaged; it may have been cut short. Upload the file again.")
    try:
        name, table = plain(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise damaged from None
    if not (isinstance(name, str) and isinstance(table, dict)):
        raise damaged
    return Upload(name, table)
