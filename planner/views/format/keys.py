"""A scenario's keys in words, read off the JSON Schema, for the manual and for `planner schema KEY`."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from planner.files.tree import Tree
from planner.spec.loading.keys import SECTIONS
from planner.spec.schema import json_schema

ANY_NAME = "*"  # in a dotted key, an entry of a dictionary or a list
MAX_CHOICES_LISTED = 12


class Key(NamedTuple):
    """What there is to say of one key."""

    path: tuple[str, ...]
    meaning: str
    values: str
    choices: list[str]  # the names among its values, if they are few
    default: str  # empty unless it is a single value


def all_keys() -> list[Key]:
    """The keys of every table in order, each followed by those inside it."""
    definitions = json_schema()["definitions"]
    return [key for section in SECTIONS for key in _keys(definitions[section]["properties"], (section,))]


def _keys(table: Tree, parent: tuple[str, ...]) -> Iterator[Key]:
    for name, key in table.items():
        path = (*parent, name)
        default = json.dumps(key["default"]).strip('"') if "default" in key else ""
        yield Key(path, key["description"], _describe_values(key), _choices(key), default)

        has_entries = "properties" not in key["anyOf"][0]
        yield from _keys(_nested_keys(key), (*path, ANY_NAME) if has_entries else path)


def _choices(key: Tree) -> list[str]:
    choices = []
    for form in key["anyOf"]:
        if "items" in form:
            choices += _choices(form["items"])
        elif len(form.get("enum", ())) <= MAX_CHOICES_LISTED:
            choices += form.get("enum", ())
    return choices


def code_list(words: Iterable[str]) -> str:
    """The words in backticks, with commas between them."""
    visible = [word or '""' for word in words]
    return ", ".join(f"`{word}`" for word in visible)


def _bound(number: float) -> str:
    """One end of a range, exactly. A large power of ten or of two is written as one."""
    if number != int(number):
        return f"{number:,}"
    whole = int(number)
    digits = str(whole)
    if whole >= 10**6 and digits.rstrip("0") == "1":
        return f"1e{len(digits) - 1}"
    if whole > 2**16 and whole.bit_count() == 1:
        return f"2^{whole.bit_length() - 1}"
    return f"{whole:,}"


def _describe_values(key: Tree) -> str:
    """What a key takes, in a few words. Of its other spellings, only a number's suffixes are mentioned."""
    phrases: list[str] = []
    for form in key["anyOf"]:
        is_other_spelling = "$comment" in form
        is_auto = "$ref" in form
        if not is_other_spelling and not is_auto:
            phrases.append(_describe_form(form))
        elif "description" in form:
            base = "binary" if "1,024" in form["description"] else "decimal"
            phrases[-1] += f" ({base} suffixes)"
    return "; or ".join(phrases)


def _describe_form(form: Tree) -> str:
    """One alternative of an `anyOf`, in words."""
    match form:
        case {"enum": choices} if len(choices) > MAX_CHOICES_LISTED:
            return "a name from `planner list`"
        case {"enum": choices}:
            return code_list(choices)
        case {"type": "integer", "minimum": low, "maximum": high}:
            return f"{_bound(low)} to {_bound(high)}"
        case {"type": "number", "minimum": low, "maximum": high}:
            return f"a number, {_bound(low)} to {_bound(high)}"
        case {"type": "array", "items": item}:
            return f"a list of {_describe_values(item)}"
        case {"type": "object", "additionalProperties": item} if item and not _nested_keys(item):
            return f"a table, each {_describe_values(item)}"
        case {"type": "object"}:
            return "a table"
        case {"type": "string", "minLength": _}:
            return "a path"
        case {"type": "string"}:
            return "text"
        case {"type": str(json_type)}:
            return json_type
    raise ValueError(f"no words for {form}")


def _nested_keys(key: Tree) -> Tree:
    """The keys inside a key that is a table, or a dictionary or a list of tables. Any other key has none."""
    form = key["anyOf"][0]
    if "properties" in form:
        return dict(form["properties"])
    entry = form.get("additionalProperties") or form.get("items")
    return _nested_keys(entry) if entry else {}
