"""Laying keys over keys: a file over what it extends, overrides over the file, and a phase over the rest."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planner.files.errors import ScenarioError, refuse
from planner.files.read import plain, read_table
from planner.files.tree import Tree, flattened, merged, nested
from planner.spec.loading import catalog, phases, profiles
from planner.spec.loading.aliases import respelt, respelt_overrides
from planner.spec.loading.keys import REFERENCES, is_key, read_about
from planner.spec.loading.origins import Origins, given_by, placed
from planner.spec.model import REQUIRED


class Written(dict[str, Any]):
    """A scenario's keys, from any number of files, with the file that gave each."""

    def __init__(self, tree: Tree, origins: Origins) -> None:
        super().__init__(tree)
        self.origins = origins

    def under(self, layer: Tree, folder: Path, place: str = "") -> "Written":
        """These keys with a layer over them, which came from `place` and whose paths start at `folder`."""
        try:
            layer, spelt = respelt(layer)
            tree = laid_over(self, _anchored(layer, folder))
        except ScenarioError as error:
            raise placed(error, {"": place}) from None
        aliases = {key: f"{place}, at {name}" if place else name for key, name in spelt.items()}
        origins = {**self.origins, **given_by(place, layer), **aliases}
        if isinstance(self.get("model"), str) and "model.base" not in origins:
            origins["model.base"] = self.origins.get("model", "")
        if isinstance(layer.get("phase"), dict):  # changes to some phases leave the rest where it was
            origins["phase"] = self.origins.get("phase", "")
        return Written(tree, origins)


def gather(source: object, folder: Path, place: str = "") -> Written:
    """The keys of a source over those of what it extends. `place` is the file that a mapping was read from."""
    if isinstance(source, Written):
        return source
    if isinstance(source, Mapping):
        return _extended(plain(source), folder, place, place, ())
    return _from_file(plain(source), "scenario", folder, "", "", ())


def _from_file(reference: object, key: str, folder: Path, holder: str, top: str, chain: tuple[Path, ...]) -> Written:
    """`holder` is the file that names this one, and `top` the first of the user's own."""
    reference = catalog.anchored("scenario", reference, folder)
    try:
        path = catalog.locate("scenario", reference, key)
        profiles.check_chain(key, path, chain)
    except ScenarioError as error:
        raise placed(error, {"": holder}) from None
    own = "" if reference in catalog.shipped("scenario") else str(path)
    place = f"{reference}, which {Path(top).name} extends" if top else own
    return _extended(read_table(path), path.parent, place, top or own, (*chain, path))


def _extended(table: Tree, folder: Path, place: str, top: str, chain: tuple[Path, ...]) -> Written:
    try:
        table = profiles.check_format(table)
    except ScenarioError as error:
        raise placed(error, {"": place}) from None
    if "extends" not in table:
        return Written({}, {"": top}).under(table, folder, place)
    return _from_file(table.pop("extends"), "extends", folder, place, top, chain).under(table, folder, place)


def overridden(written: Written, overrides: Mapping[str, Any] | None) -> Written:
    if not isinstance(overrides, Mapping | None):
        raise refuse("overrides", overrides, "must map dotted keys to values")
    folder, changes = Path.cwd(), respelt_overrides(plain(overrides or {}))
    if phases.is_name(changes.get("phase")):  # the other overrides are for the phase that is picked
        first = [*(key for key in changes if key.startswith("phase.")), "phase"]
        changes = {key: changes[key] for key in (*first, *changes)}
    for key, value in changes.items():
        if key in ("extends", "format"):
            raise refuse(key, value, "belongs in a scenario file, and cannot be overridden")
        written = written.under(nested(key, value), folder)
    return Written(without_auto(written), written.origins)


def _anchored(tree: Tree, folder: Path) -> Tree:
    """The tree with each of its paths made absolute."""
    if "model" in tree:
        tree = tree | {"model": catalog.anchored("model", tree["model"], folder)}
    for (section, key), kind in REFERENCES.items():
        if isinstance(tree.get(section), dict) and key in tree[section]:
            tree = merged(tree, {section: {key: catalog.anchored(kind, tree[section][key], folder)}})
    if "phase" in tree:
        tree = tree | {"phase": phases.each(tree["phase"], lambda phase: _anchored(respelt(phase)[0], folder))}
    return tree


def laid_over(base: Tree, over: Tree) -> Tree:
    """`over` on `base`. A changed key loses its published or assumed mark."""
    if phases.is_name(over.get("phase")):
        base = laid_over(without_phases(base), phases.one(base.get("phase"), str(over["phase"])))
        over = without_phases(over)
    if isinstance(over.get("phase"), dict):
        over = over | {"phase": phases.amended(base.get("phase"), over["phase"], laid_over)}
    model = over.get("model")
    if isinstance(model, dict) and "model" in base:
        if all(key in model for key in REQUIRED) and "base" not in model:
            base = base | {"model": {}}
        elif not isinstance(base["model"], dict):
            base = base | {"model": {"base": base["model"]}}
    result = merged(base, over)
    if isinstance(base.get("about"), dict) and isinstance(result["about"], dict):
        old, new = (read_about(without_auto(tree.get("about", {}), "about.")) for tree in (base, over))
        before, after = flattened(base), flattened(result)
        lost = {key for key in before if before[key] != after.get(key)} | {*new.published, *new.assumed}
        for mark in ("published", "assumed"):
            kept = [key for key in getattr(old, mark) if key not in lost]
            result = merged(result, {"about": {mark: [*kept, *getattr(new, mark)]}})
    return result


def without_auto(tree: Tree, prefix: str = "") -> Tree:
    """The tree without the keys that "auto" resets, each of which must be a real key."""
    kept: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            kept[key] = without_auto(value, f"{prefix}{key}.")
        elif not (isinstance(value, str) and value.lower() == "auto" and is_key(prefix + key)):
            kept[key] = value
    return kept


def without_phases(tree: Tree) -> Tree:
    return {key: value for key, value in tree.items() if key != "phase"}
