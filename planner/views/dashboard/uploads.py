"""Files from the browser: a scenario, a config.json or model file, a calibrated profile, or launch files."""

import base64
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

from planner.files.errors import ScenarioError
from planner.files.read import read_table
from planner.files.tree import Tree, flattened
from planner.spec.loading import huggingface, profiles
from planner.spec.loading.catalog import CatalogKind
from planner.spec.loading.keys import SECTIONS
from planner.views.dashboard.launch_uploads import imported_scenario
from planner.views.dashboard.state import (
    PROFILE_KEYS,
    REFERENCE_KEYS,
    LocalScenarios,
    State,
    Upload,
    is_shipped,
    shipped_only,
)

# A model's folder has other JSON files beside config.json. They have no key of ours, unless it is a word of theirs.
OUR_KEYS = {*SECTIONS, "extends", "phase", "base", "layers", "system", "format"}
VOCABULARIES = ("tokenizer.json", "vocab.json")
NOT_A_CONFIG = (
    "this is not a model's config, a scenario or a profile. Of a model's files, upload the one named config.json."
)
MAX_QUERY_CHARACTERS = 20_000  # low enough that an address can hold a baseline of the same length too


def with_uploads(state: State, files: Iterable[tuple[str, str]], offered: LocalScenarios) -> State:
    """The state after an upload of `files`, each a name and a data URL. An error names the file that caused it."""
    files = list(files)
    try:
        return _with_tables(state, files, offered)
    except ScenarioError:
        imported = imported_scenario(files, lambda: state.read_for_view(offered).system.like)
        if imported is None:
            raise
    name = ", ".join(name for name, _ in files)
    return _checked(state, {"scenario": Upload(name, imported)}, offered)


def _with_tables(state: State, files: list[tuple[str, str]], offered: LocalScenarios) -> State:
    new: dict[CatalogKind, Upload] = {}
    for name, data_url in files:
        with profiles.inside(Path(name)):
            if PurePosixPath(name).name in VOCABULARIES:
                raise ScenarioError(NOT_A_CONFIG)
            for kind, table in _tables_by_kind(name, _read_upload(name, data_url)).items():
                new[kind] = Upload(name, table)
    return _checked(state, new, offered)


def _checked(state: State, new: dict[CatalogKind, Upload], offered: LocalScenarios) -> State:
    state = _merge_uploads(state, new)
    names = dict.fromkeys(upload.name for upload in new.values())
    with profiles.inside(Path(", ".join(names))):
        if len(state.job.query) > MAX_QUERY_CHARACTERS:
            raise ScenarioError(f"too large for the page's address, which holds {MAX_QUERY_CHARACTERS:,} characters.")
        state = state.opened(offered)
        state.read_for_view(offered)
    return state


def _merge_uploads(state: State, new: dict[CatalogKind, Upload]) -> State:
    """A new scenario drops all changes, and keeps only those earlier uploads that it names by a path."""
    if "scenario" in new:
        needed = _kinds_named_by_path(new["scenario"].table)
        kept = {kind: upload for kind, upload in state.uploads.items() if kind in needed}
        return replace(state, uploads=kept | new, changes={})
    changes = {key: text for key, text in state.changes.items() if not _is_superseded(key, new)}
    return replace(state, uploads={**state.uploads, **new}, changes=changes)


def _kinds_named_by_path(scenario: Tree) -> set[CatalogKind]:
    settings = flattened(scenario)
    return {kind for key, kind in REFERENCE_KEYS.items() if key in settings and not is_shipped(kind, settings[key])}


def _is_superseded(key: str, new: dict[CatalogKind, Upload]) -> bool:
    """Whether a change to this key was about something that an upload replaces."""
    if "model" in new and key.startswith("model."):
        return True
    return REFERENCE_KEYS.get(key) in new


def _read_upload(name: str, data_url: str) -> Tree:
    """Parse an upload as a file on the command line would be. Of the browser's name, only a known suffix is used."""
    suffix = PurePosixPath(name).suffix.lower()
    if suffix not in (".toml", ".json", ".yaml", ".yml"):
        raise ScenarioError("the name must end in .toml, .json or .yaml.")
    _, _, encoded = data_url.partition(",")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"upload{suffix}"
        try:
            path.write_bytes(base64.b64decode(encoded))
            return read_table(path)
        except ValueError as error:
            raise ScenarioError(str(error).removeprefix(f"{path}: ")) from None


def _tables_by_kind(name: str, table: Tree) -> dict[CatalogKind, Tree]:
    """Tell from its contents what a file is. A calibrated profile may hold both a system and a stack."""
    if huggingface.is_config(table):
        return {"model": _model_table(name, huggingface.from_config(table))}
    if name.lower().endswith(".json") and table.keys().isdisjoint(OUR_KEYS):
        raise ScenarioError(NOT_A_CONFIG)
    table = profiles.check_format(table)

    sections = {kind: table[kind] for kind in PROFILE_KEYS if isinstance(table.get(kind), dict)}
    if sections and len(sections) == len(table):
        for kind, section in sections.items():
            if not is_shipped(kind, section.get("base")):
                raise ScenarioError(f"{kind}.base must name a shipped {kind}, since this page reads no paths.")
        return sections
    for kind in PROFILE_KEYS:
        if is_shipped(kind, table.get("base")):
            return {kind: table}
    if "layers" in table or "base" in table:
        return {"model": _model_table(name, table)}
    return {"scenario": table}


def _model_table(file_name: str, table: Tree) -> Tree:
    """A model named after its file. It is checked, and its defaults are left out to keep the address short."""
    name = PurePosixPath(file_name).stem
    if name == "config":
        name = "uploaded model"
    checked = shipped_only({"model": table | {"name": name}})
    return profiles.load_model(checked["model"]).model_dump(exclude_defaults=True)
