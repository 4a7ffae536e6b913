"""Merging the layers of a scenario: a file over what it extends, overrides over the file, and a phase over all."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planner.files.errors import refuse
from planner.files.read import plain, read_table
from planner.files.tree import Tree, flattened, merged, nested, without
from planner.spec import model
from planner.spec.loading import catalog, lengths_file, phases, profiles
from planner.spec.loading.aliases import resolve_aliases, resolve_override_aliases
from planner.spec.loading.defaults import without_defaults
from planner.spec.loading.keys import REFERENCES, is_key, read_about
from planner.spec.loading.origins import ANY_KEY, Origins, errors_from, given_by


class Written(dict[str, Any]):
    """A scenario's keys as the user wrote them, merged from any number of files, with the origin of each."""

    def __init__(self, tree: Tree, origins: Origins) -> None:
        super().__init__(tree)
        self.origins = origins

    def overridden_by(self, layer: Tree, folder: Path, place: str = "") -> "Written":
        """These keys, overridden by `layer`. It came from the file `place`, and its paths are relative to `folder`."""
        with errors_from(place):
            layer, written_as = resolve_aliases(layer)
            tree = laid_over(self, _with_absolute_paths(layer, folder))

        origins = {**self.origins, **given_by(place, layer)}
        for key, alias in written_as.items():
            origins[key] = f"{place}, at {alias}" if place else alias
        if isinstance(self.get("model"), str):  # a table over a model's name makes that name its base
            origins.setdefault("model.base", self.origins.get("model", ""))
        if isinstance(layer.get("phase"), dict):  # the layer changes some phases, and the rest keep their origin
            origins["phase"] = self.origins.get("phase", "")
        return Written(tree, origins)


def gather(source: object, folder: Path, place: str = "") -> Written:
    """The keys of a source (a shipped name, a path or a mapping), merged over those of everything that it extends.

    Paths are relative to `folder`. `place` is the file that a mapping was read from, if any.
    """
    if isinstance(source, Written):
        return source
    if isinstance(source, Mapping):
        return _gather_table(plain(source), folder, place=place, top_file=place, chain=())
    return _gather_file(plain(source), folder, key="scenario", named_in="", top_file="", chain=())


def _gather_file(
    reference: object, folder: Path, *, key: str, named_in: str, top_file: str, chain: tuple[Path, ...]
) -> Written:
    """`gather` for the file that is named by `key = reference` in the place `named_in`.

    `chain` is the files that led here through `extends`, and `top_file` the first of them that is the user's own.
    """
    reference = catalog.anchored("scenario", reference, folder)
    with errors_from(named_in):
        path = catalog.locate("scenario", reference, key)
        profiles.check_chain(key, path, chain)

    if top_file:
        place = f"{reference}, which {Path(top_file).name} extends"
    elif reference in catalog.shipped("scenario"):
        place = ""
    else:
        place = top_file = str(path)
    return _gather_table(read_table(path), path.parent, place=place, top_file=top_file, chain=(*chain, path))


def _gather_table(table: Tree, folder: Path, *, place: str, top_file: str, chain: tuple[Path, ...]) -> Written:
    with errors_from(place):
        table = without_defaults(lengths_file.without_lost_file(profiles.check_format(table)))
    if "extends" in table:
        reference = table.pop("extends")
        parent = _gather_file(reference, folder, key="extends", named_in=place, top_file=top_file, chain=chain)
    else:
        parent = Written({}, {ANY_KEY: top_file})
    return parent.overridden_by(table, folder, place)


def overridden(written: Written, overrides: Mapping[str, Any] | None) -> Written:
    """The keys after dotted overrides, in their order, and without those that "auto" resets."""
    if not isinstance(overrides, Mapping | None):
        raise refuse("overrides", overrides, "must map dotted keys to values")
    folder = Path.cwd()
    changes = resolve_override_aliases(plain(overrides or {}))
    for key in _order_of_overrides(changes):
        if key in ("extends", "format"):
            raise refuse(key, changes[key], "belongs in a scenario file, and cannot be overridden")
        written = written.overridden_by(nested(key, changes[key]), folder)
    return Written(without_auto(written), written.origins)


def _order_of_overrides(changes: Tree) -> list[str]:
    """Where `phase=NAME` picks a phase, changes to phases come before it, and the rest apply to the picked phase."""
    if not phases.is_name(changes.get("phase")):
        return list(changes)
    first = [key for key in changes if key.startswith("phase.")]
    first.append("phase")
    return first + [key for key in changes if key not in first]


def _with_absolute_paths(tree: Tree, folder: Path) -> Tree:
    """The tree with each reference to another file anchored, in its phases too."""

    def anchor_phase(phase: Tree) -> Tree:
        under_our_names, _ = resolve_aliases(phase)
        return _with_absolute_paths(under_our_names, folder)

    tree = dict(lengths_file.anchored(tree, folder))
    if "model" in tree:
        tree["model"] = catalog.anchored("model", tree["model"], folder)
    for (section, key), kind in REFERENCES.items():
        table = tree.get(section)
        if isinstance(table, dict) and key in table:
            tree[section] = table | {key: catalog.anchored(kind, table[key], folder)}
    if "phase" in tree:
        tree["phase"] = phases.each(tree["phase"], anchor_phase)
    return tree


def laid_over(base: Tree, over: Tree) -> Tree:
    """`over` merged onto `base`, with the special rules of `phase`, `model`, `about` and a file of lengths."""
    phase = over.get("phase")
    if phases.is_name(phase):
        picked = phases.pick(base.get("phase"), str(phase))
        base = laid_over(without_phases(base), picked)
        over = without_phases(over)
    elif isinstance(phase, dict):
        over = over | {"phase": phases.amended(base.get("phase"), phase, laid_over)}

    if isinstance(over.get("model"), dict) and "model" in base:
        base = base | {"model": _inherited_model(base["model"], over["model"])}

    result = merged(lengths_file.without_replaced_figures(base, over), over)
    if isinstance(base.get("about"), dict) and isinstance(result["about"], dict):
        result["about"] = result["about"] | _published_and_assumed(base, over, result)
    return result


def _inherited_model(inherited: object, table: Tree) -> Tree:
    """What a `[model]` table is merged onto. A complete model replaces the inherited one, and any other changes it."""
    is_complete = all(key in table for key in model.REQUIRED)
    if is_complete and "base" not in table:
        return {}
    if isinstance(inherited, dict):
        return inherited
    return {"base": inherited}


def _published_and_assumed(base: Tree, over: Tree, result: Tree) -> Tree:
    """The two lists of `[about]` after a merge. A key leaves the base's lists if `over` changes it or lists it."""
    old = read_about(without_auto(base["about"], "about."))
    new = read_about(without_auto(over.get("about", {}), "about."))
    after = flattened(result)
    dropped = {*new.published, *new.assumed}
    for key, value in flattened(base).items():
        if value != after.get(key):
            dropped.add(key)

    published = [key for key in old.published if key not in dropped]
    assumed = [key for key in old.assumed if key not in dropped]
    return {"published": [*published, *new.published], "assumed": [*assumed, *new.assumed]}


def without_auto(tree: Tree, prefix: str = "") -> Tree:
    """The tree without the keys whose value is "auto". An unknown key stays, so that it is still refused."""
    kept: Tree = {}
    for key, value in tree.items():
        is_auto = isinstance(value, str) and value.lower() == "auto"
        if is_auto and is_key(prefix + key):
            continue
        if isinstance(value, dict):
            kept[key] = without_auto(value, f"{prefix}{key}.")
        else:
            kept[key] = value
    return kept


def without_phases(tree: Tree) -> Tree:
    """The base scenario of a programme."""
    return without(tree, "phase")
