"""Reading TOML, JSON and YAML into plain dictionaries and lists, within limits on their size and depth."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planner.files.errors import ScenarioError, unseen_character
from planner.files.tree import MAX_DEPTH, TOO_DEEP, Tree

KIB = 2**10
MIB = 2**20

MAX_BYTES = 16 * MIB
# About what each format's parser reads in a second.
MAX_TABLE_BYTES = {".toml": 256 * KIB, ".json": 4 * MIB, ".yaml": 256 * KIB, ".yml": 256 * KIB}
MAX_VALUES = 200_000
MAX_YAML_VALUES = 5_000
MAX_CHAIN = 32  # files, each of which extends the next

# One part of a dotted TOML key, bare or quoted, with the dot after it.
_TOML_KEY_PART = r"""[ \t]*+(?:[\w-]++|"[^"\n]{0,200}"|'[^'\n]{0,200}')[ \t]*+\."""
_TOO_DEEP_TOML_KEY = rf"(?:^|[\n\[{{,])(?:{_TOML_KEY_PART}){{{MAX_DEPTH + 1}}}"


def read_bytes(path: Path, limit: int) -> bytes:
    """The contents of a file of at most `limit` bytes."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= limit:
                content = file.read(limit + 1)  # a pipe or a device reports no size
                size = len(content)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ScenarioError(f"cannot be read: {reason}.").at(path) from None
    if size > limit:
        raise ScenarioError(f"larger than the limit of {_size_in_words(limit)}.").at(path)
    return content


def _size_in_words(size_bytes: int) -> str:
    if size_bytes >= MIB:
        return f"{size_bytes // MIB} MiB"
    return f"{size_bytes // KIB} KiB"


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """The text of a UTF-8 or UTF-16 file, with Unix line endings."""
    content = read_bytes(path, limit)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ScenarioError(f"line {line} is not UTF-8 text. Save the file as UTF-8.").at(path) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_table(path: Path) -> Tree:
    """The table in a TOML, JSON or YAML file. The file's extension decides the format."""
    extension = path.suffix.lower()
    text = read_text(path, MAX_TABLE_BYTES.get(extension, MAX_BYTES))
    try:
        return _parse_table(text, extension)
    except RecursionError:
        reason = TOO_DEEP
    except ValueError as error:
        reason = " ".join(str(error).split()).rstrip(".")  # a parser's message may have several lines
    raise ScenarioError(f"{reason}.{_unseen_near(text, reason)}").at(path)


def _unseen_near(text: str, reason: str) -> str:
    """The cause, if a line that the parser's message names has an unseen character. YAML may notice a line late."""
    lines = text.split("\n")
    for named in re.findall(r"\bline (\d{1,9})", reason):
        for number in (int(named), int(named) - 1):
            if 0 < number <= len(lines) and (unseen := unseen_character(lines[number - 1])):
                return unseen.replace("It", f"Line {number}", 1)
    return ""


def _parse_table(text: str, extension: str) -> Tree:
    parsers = {".toml": parse_toml, ".json": parse_json, ".yaml": _parse_yaml, ".yml": _parse_yaml}
    if extension not in parsers:
        raise ValueError("the name must end in .toml, .json or .yaml")
    if not text.strip():
        raise ValueError("the file is empty")
    table = plain(parsers[extension](text))
    if not isinstance(table, dict):
        raise ValueError(f"must hold a table of keys and values.{unseen_character(text)}")
    return table


def plain(value: object) -> Any:
    """A deep copy made of lists and of dictionaries with string keys, in which paths are strings.

    Raises `ScenarioError` if the value is past `MAX_VALUES` or `MAX_DEPTH`.
    """
    copied = 0

    def copy(node: object, depth: int) -> Any:
        nonlocal copied
        copied += 1
        if copied > MAX_VALUES:
            raise ScenarioError(f"more than {MAX_VALUES:,} values.")
        if depth > MAX_DEPTH:
            raise ScenarioError(f"{TOO_DEEP}.")
        if isinstance(node, Mapping):
            pairs = [(str(key), copy(item, depth + 1)) for key, item in node.items()]
            return _table_without_duplicates(pairs)
        if isinstance(node, list | tuple):
            return [copy(item, depth + 1) for item in node]
        if isinstance(node, os.PathLike):
            return os.fspath(node)
        return node

    return copy(value, depth=0)


def _table_without_duplicates(pairs: list[tuple[Any, Any]]) -> Tree:
    table: Tree = {}
    for key, value in pairs:
        if key in table:
            first_key = next(iter(table))
            raise ScenarioError(f"the key {key} appears twice, in the table whose first key is {first_key}.")
        table[key] = value
    return table


def parse_json(text: str) -> Any:
    """Parse JSON, and refuse a key that appears twice."""
    return json.loads(text, object_pairs_hook=_table_without_duplicates)


def parse_toml(text: str) -> Tree:
    """Parse TOML. A key with too many dots is refused first, since tomllib's time grows with their square."""
    if re.search(_TOO_DEEP_TOML_KEY, text):
        raise ScenarioError(f"{TOO_DEEP}.")
    return tomllib.loads(text)


def _parse_yaml(text: str) -> Any:
    from planner.files import strict_yaml  # so that only a YAML file pays for importing PyYAML

    return strict_yaml.parse(text, max_values=MAX_YAML_VALUES, max_depth=MAX_DEPTH)
