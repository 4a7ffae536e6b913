"""Files from the browser: a scenario, a config.json or model file, or a calibrated profile."""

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
from planner.views.dashboard.state import NAMING, PROFILES, Offered, State, Upload, is_shipped, shipped_only

MOST_CHARACTERS = 20_000  # of an address, which may then hold a baseline too


def with_uploads(state: State, files: Iterable[tuple[str, str]], offered: Offered) -> State:
    """`files` are names and data URLs. A new scenario keeps only those earlier uploads that it names by path."""
    new: dict[CatalogKind, Upload] = {}
    for name, contents in files:
        with profiles.inside(Path(name)):
            new |= {kind: Upload(name, table) for kind, table in _parts(name, _table(name, contents)).items()}
    kept = dict(state.uploads)
    changes = {key: text for key, text in state.changes.items() if not _replaced(key, new)}
    if "scenario" in new:
        named = flattened(new["scenario"].table)
        paths = {kind for key, kind in NAMING.items() if key in named and not is_shipped(kind, named[key])}
        kept, changes = {kind: upload for kind, upload in kept.items() if kind in paths}, {}
    state, names = replace(state, uploads=kept | new, changes=changes), ", ".join({u.name: 0 for u in new.values()})
    with profiles.inside(Path(names)):
        if len(state.job.query) > MOST_CHARACTERS:
            raise ScenarioError(f"too large for the page's address, which holds {MOST_CHARACTERS:,} characters.")
        state.read(offered)
    return state


def _replaced(key: str, new: dict[CatalogKind, Upload]) -> bool:
    return NAMING.get(key) in new or ("model" in new and key.startswith("model."))


def _table(name: str, contents: str) -> Tree:
    """Read as a file of the command line would be. Of the browser's name, only a known ending is used."""
    ending = PurePosixPath(name).suffix.lower()
    if ending not in (".toml", ".json", ".yaml", ".yml"):
        raise ScenarioError("the name must end in .toml, .json or .yaml.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"upload{ending}"
        try:
            path.write_bytes(base64.b64decode(contents.partition(",")[2]))
            return read_table(path)
        except ValueError as error:
            raise ScenarioError(str(error).removeprefix(f"{path}: ")) from None


def _parts(name: str, table: Tree) -> dict[CatalogKind, Tree]:
    if huggingface.is_config(table):
        return {"model": _model(name, huggingface.from_config(table))}
    table = profiles.check_format(table)
    parts = {kind: table[kind] for kind in PROFILES if isinstance(table.get(kind), dict)}
    if len(parts) == len(table) and parts:
        for kind, part in parts.items():
            if not is_shipped(kind, part.get("base")):
                raise ScenarioError(f"{kind}.base must name a shipped {kind}, since this page reads no paths.")
        return parts
    for kind in PROFILES:
        if is_shipped(kind, table.get("base")):
            return {kind: table}
    return {"model": _model(name, table)} if table.keys() & {"layers", "base"} else {"scenario": table}


def _model(name: str, table: Tree) -> Tree:
    stem = PurePosixPath(name).stem
    named = table | {"name": "uploaded model" if stem == "config" else stem}
    return profiles.load_model(shipped_only({"model": named})["model"]).model_dump(exclude_defaults=True)
