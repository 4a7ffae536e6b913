"""Reading TOML, JSON and YAML into plain tables."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planner.files.errors import ScenarioError
from planner.files.tree import MAX_DEPTH, TOO_DEEP, Tree

MAX_BYTES = 16 * 2**20
MAX_TABLE_BYTES = {".toml": 2**18, ".json": 2**22, ".yaml": 2**18, ".yml": 2**18}  # what each parser reads in a second
MAX_VALUES = 200_000
MAX_YAML_VALUES = 5_000
MAX_CHAIN = 32  # files that each start from the next


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            raw = None if os.fstat(file.fileno()).st_size > limit else file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise ScenarioError(f"cannot be read: {getattr(error, 'strerror', error)}.").at(path) from None
    if raw is None or len(raw) > limit:
        size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise ScenarioError(f"larger than the limit of {size}.").at(path)
    return raw


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """The text of a UTF-8 or UTF-16 file."""
    raw = read_bytes(path, limit)
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ScenarioError(f"line {line} is not UTF-8 text. Save the file as UTF-8.").at(path) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_table(path: Path) -> Tree:
    """The table in a file, whose ending names its format."""
    ending = path.suffix.lower()
    text = read_text(path, MAX_TABLE_BYTES.get(ending, MAX_BYTES))
    try:
        if ending not in MAX_TABLE_BYTES:
            raise ValueError("the name must end in .toml, .json or .yaml")
        if not text.strip():
            raise ValueError("the file is empty")
        table = plain({".toml": parse_toml, ".json": parse_json}.get(ending, _parse_yaml)(text))
        if not isinstance(table, dict):
            raise ValueError("must hold a table of keys and values")
    except (ValueError, RecursionError) as error:
        reason = TOO_DEEP if isinstance(error, RecursionError) else " ".join(str(error).split()).rstrip(".")
        raise ScenarioError(f"{reason}.").at(path) from None
    return table


def plain(value: object) -> Any:
    """A copy made of dictionaries with text keys and lists, within the limits on its size and depth."""
    left = MAX_VALUES

    def copy(node: object, depth: int) -> Any:
        nonlocal left
        left -= 1
        if left < 0 or depth > MAX_DEPTH:
            raise ScenarioError(f"more than {MAX_VALUES:,} values." if left < 0 else f"{TOO_DEEP}.")
        if isinstance(node, Mapping):
            return _unique([(str(key), copy(item, depth + 1)) for key, item in node.items()])
        if isinstance(node, list | tuple):
            return [copy(item, depth + 1) for item in node]
        return os.fspath(node) if isinstance(node, os.PathLike) else node

    return copy(value, 0)


def _unique(pairs: list[tuple[Any, Any]]) -> Tree:
    table: Tree = {}
    for key, value in pairs:
        if key in table:
            raise ScenarioError(f"the key {key} appears twice, in the table whose first key is {pairs[0][0]}.")
        table[key] = value
    return table


def parse_json(text: str) -> Any:
    """JSON in which no key appears twice."""
    return json.loads(text, object_pairs_hook=_unique)


def parse_toml(text: str) -> Tree:
    """The parser's time grows with the square of a key's dots, so those are counted first."""
    part = r"""[ \t]*+(?:[\w-]++|"[^"\n]{0,200}"|'[^'\n]{0,200}')[ \t]*+\."""
    if re.search(rf"(?:^|[\n\[{{,])(?:{part}){{{MAX_DEPTH + 1}}}", text):
        raise ScenarioError(f"{TOO_DEEP}.")
    return tomllib.loads(text)


def _parse_yaml(text: str) -> Any:
    from planner.files.strict_yaml import parse

    return parse(text, MAX_YAML_VALUES, MAX_DEPTH)
