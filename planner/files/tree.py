"""Nested tables, as TOML, JSON and YAML files hold them, and their dotted keys."""

from typing import Any

from planner.files.errors import ScenarioError, shown

Tree = dict[str, Any]

MAX_DEPTH = 32
TOO_DEEP = f"nested more than {MAX_DEPTH} deep"


def merged(base: Tree, over: Tree) -> Tree:
    """`over` laid on `base`, table by table."""
    result = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result


def nested(key: str, value: object) -> Tree:
    """`nested("a.b", 1)` is `{"a": {"b": 1}}`."""
    if key.count(".") > MAX_DEPTH:
        raise ScenarioError(f"{shown(key)}: {TOO_DEEP}.")
    head, dot, rest = key.partition(".")
    return {head: nested(rest, value) if dot else value}


def flattened(tree: Tree, prefix: str = "") -> Tree:
    """The values of a tree under their dotted keys."""
    flat: Tree = {}
    for key, value in tree.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
