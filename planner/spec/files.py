"""Reading TOML, JSON and YAML into plain tables."""

import codecs
import json
import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from planner.spec.errors import ScenarioError

Tree = dict[str, Any]

MAX_BYTES = 16 * 2**20
MAX_VALUES = 200_000


def read_text(path: Path) -> str:
    """The text of a UTF-8 or UTF-16 file."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ScenarioError(f"{path}: cannot be read: {getattr(error, 'strerror', error)}.") from None
    if len(raw) > MAX_BYTES:
        raise ScenarioError(f"{path}: larger than the limit of {MAX_BYTES // 2**20} MiB.")
    try:
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ScenarioError(f"{path}: byte {error.start} is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_table(path: Path) -> Tree:
    """The table in a file, whose ending names its format."""
    text = read_text(path)
    parsers: dict[str, Callable[[str], Any]] = {".toml": tomllib.loads, ".json": parse_json}
    parsers |= dict.fromkeys((".yaml", ".yml"), _parse_yaml)
    if path.suffix.lower() not in parsers:
        raise ScenarioError(f"{path}: the name must end in .toml, .json or .yaml.")
    if not text.strip():
        raise ScenarioError(f"{path}: the file is empty.")
    try:
        table = plain(parsers[path.suffix.lower()](text))
    except RecursionError:
        raise ScenarioError(f"{path}: nested too deeply.") from None
    except ValueError as error:
        raise ScenarioError(f"{path}: {' '.join(str(error).split()).rstrip('.')}.") from None
    if not isinstance(table, dict):
        raise ScenarioError(f"{path}: must hold a table of keys and values.")
    return table


def plain(value: object) -> Any:
    """A copy made of dictionaries with text keys and lists. Bounded, since YAML aliases can multiply."""
    left = MAX_VALUES

    def copy(node: object, depth: int) -> Any:
        nonlocal left
        left -= 1
        if left < 0 or depth > 32:
            raise ScenarioError(f"more than {MAX_VALUES:,} values, or nested more than 32 deep.")
        if isinstance(node, Mapping):
            return {str(key): copy(item, depth + 1) for key, item in node.items()}
        if isinstance(node, list | tuple):
            return [copy(item, depth + 1) for item in node]
        return os.fspath(node) if isinstance(node, os.PathLike) else node

    return copy(value, 0)


def merged(base: Tree, over: Tree) -> Tree:
    """`over` laid on `base`, table by table."""
    result = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result


def nested(key: str, value: object) -> Tree:
    """`nested("a.b", 1)` is `{"a": {"b": 1}}`."""
    head, dot, rest = key.partition(".")
    return {head: nested(rest, value) if dot else value}


def flattened(tree: Tree, prefix: str = "") -> Tree:
    """The values of a tree under their dotted keys."""
    flat: Tree = {}
    for key, value in tree.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _unique(pairs: list[tuple[Any, Any]]) -> Tree:
    table: Tree = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key} appears twice")
        table[key] = value
    return table


def parse_json(text: str) -> Any:
    """JSON in which no key appears twice."""
    return json.loads(text, object_pairs_hook=_unique)


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error).replace('in "<unicode string>", ', "at ")) from None
