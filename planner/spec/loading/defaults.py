"""The defaults in an echoed scenario, which are shown to its reader and are still defaults when it is loaded.

`about.defaults` repeats each of them under its dotted key. A key that still has that value is left out on loading, so
it follows a later change, as it would in the original. A key that has been edited is the user's own.
"""

from collections.abc import Mapping
from typing import Any

from planner.files.errors import refuse
from planner.files.read import plain
from planner.files.tree import Tree, flattened, without
from planner.spec.values import Table

KEY = "defaults"


def defaults_of(section: str, table: Table, resolved: Tree, written: Tree) -> Tree:
    """By dotted key, the `resolved` values of a table's keys that the user has left to their defaults."""
    changed = {*written[section], *table.model_dump(exclude_defaults=True)}
    return flattened(plain(without(resolved, *changed)), f"{section}.")


def marked(tree: Tree, defaults: Mapping[str, Any]) -> Tree:
    """The scenario with its `about.defaults`, which comes last, out of the reader's way."""
    if not defaults:
        return tree
    return without(tree, "about") | {"about": tree.get("about", {}) | {KEY: dict(defaults)}}


def marks(tree: Tree) -> Tree:
    """A scenario's `about.defaults`, which is empty if it has none."""
    about = tree.get("about")
    defaults = about.get(KEY, {}) if isinstance(about, dict) else {}
    if not isinstance(defaults, dict) or any(isinstance(value, dict) for value in defaults.values()):
        raise refuse(f"about.{KEY}", defaults, 'must map dotted keys in quotes to values, as in "layout.tp" = 1')
    return defaults


def without_defaults(tree: Tree) -> Tree:
    """The keys that the user gave: the scenario without `about.defaults`, and without the values that it lists."""
    defaults = marks(tree)
    if not isinstance(tree.get("about"), dict) or KEY not in tree["about"]:
        return tree
    about = without(tree["about"], KEY)
    return _without_values(tree | {"about": about} if about else without(tree, "about"), defaults, prefix="")


def pinned(tree: Tree) -> Tree:
    """The scenario with its defaults as keys of its own, which no change to another key moves."""
    return tree | {"about": without(tree.get("about", {}), KEY)}


def _without_values(table: Tree, defaults: Tree, prefix: str) -> Tree:
    """A table that held nothing else goes too."""
    kept: Tree = {}
    for name, value in table.items():
        key = prefix + name
        if isinstance(value, dict) and value:
            if rest := _without_values(value, defaults, f"{key}."):
                kept[name] = rest
        elif key not in defaults or not _same(value, defaults[key]):
            kept[name] = value
    return kept


def _same(value: object, default: object) -> bool:
    """Stricter than `==`, to which `true` is 1."""
    return value == default and isinstance(value, bool) == isinstance(default, bool)
