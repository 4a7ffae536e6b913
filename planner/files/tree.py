"""Nested tables, as TOML, JSON and YAML files hold them, and their dotted keys."""

from typing import Any

from planner.files.errors import ScenarioError, shown

Tree = dict[str, Any]

MAX_DEPTH = 32
TOO_DEEP = f"nested more than {MAX_DEPTH} deep"


def merged(base: Tree, over: Tree) -> Tree:
    """A deep merge in which `over` wins. Neither argument is changed."""
    result = dict(base)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = merged(base[key], value)
        else:
            result[key] = value
    return result


def nested(key: str, value: object) -> Tree:
    """`nested("a.b", 1)` is `{"a": {"b": 1}}`."""
    if key.count(".") > MAX_DEPTH:
        raise ScenarioError(f"{shown(key)}: {TOO_DEEP}.")
    head, dot, rest = key.partition(".")
    if dot:
        return {head: nested(rest, value)}
    return {head: value}


def flattened(tree: Tree, prefix: str = "") -> Tree:
    """`flattened({"a": {"b": 1}})` is `{"a.b": 1}`. An empty table leaves no key."""
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def without(tree: Tree, *keys: str) -> Tree:
    """A shallow copy that lacks these top-level keys."""
    return {key: value for key, value in tree.items() if key not in keys}
