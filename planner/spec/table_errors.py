"""Pydantic's validation errors, reworded as one sentence that names the key, the value and what would work."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from planner.files.errors import (
    MAX_COMPARED_CHARACTERS,
    ScenarioError,
    UnknownKey,
    either,
    refuse,
    shown,
    unseen_character,
)


def explain(error: ValidationError, table: type[BaseModel], prefix: str, elsewhere: Mapping[str, str]) -> ScenarioError:
    """The error to show for a table that failed validation. The other arguments are those of `values.validate`."""
    details = _root_cause(error)
    path = _key_path(details)
    key = ".".join([prefix, *path])
    value = details["input"]
    match details["type"]:
        case "extra_forbidden":
            *parents, name = path
            parent = type_at(table, parents)
            if get_origin(parent) is tuple:  # a list of tables
                parent = get_args(parent)[0]
            known = list(getattr(parent, "model_fields", ()))
            return unknown_key(".".join([prefix, *parents]), name, known, elsewhere)
        case "missing":
            return ScenarioError(f"{key} is required.")
        case "literal_error":
            return _not_a_choice(key, value, details["ctx"]["expected"])
        case "value_error":
            reason = details["ctx"]["error"]
            if isinstance(reason, ScenarioError):
                return reason
            return refuse(key, value, str(reason))
        case "model_type" | "dict_type":
            return refuse(key, value, "must be a table")
        case "tuple_type":
            return refuse(key, value, "must be a list, in square brackets")
        case _:
            return refuse(key, value, details["msg"].lower())


def _root_cause(error: ValidationError) -> ErrorDetails:
    """The first unknown key, or else the first error. A misspelt key also makes the intended one missing."""
    problems = error.errors()
    for details in problems:
        if details["type"] == "extra_forbidden":
            return details
    return problems[0]


def _key_path(details: ErrorDetails) -> list[str]:
    """The error's location, without list indices and Pydantic's marker for a dictionary's key."""
    return [part for part in details["loc"] if isinstance(part, str) and part != "[key]"]


def _not_a_choice(key: str, value: object, expected: str) -> ScenarioError:
    """`expected` is Pydantic's list of the choices, such as "'adamw' or 'muon'"."""
    choices = re.findall(r"'([^']*)'", expected)
    if choices:
        expected = either(choices)
    close = difflib.get_close_matches(shown(value).strip('"'), choices, n=1)
    return refuse(key, value, f"must be {expected}", close)


def type_at(table: Any, path: Iterable[str]) -> Any:
    """The type of the key at `path` inside a table, or None if it has no such key.

    A dictionary takes any name, so `["curves", "gemm", "bf16"]` leads from `System` to `GemmCurve`.
    """
    annotation = table
    for name in path:
        fields = getattr(annotation, "model_fields", {})
        if name in fields:
            annotation = fields[name].annotation
        elif get_args(annotation):
            annotation = get_args(annotation)[-1]
        else:
            return None
    return annotation


def unknown_key(prefix: str, word: str, known: list[str], elsewhere: Mapping[str, str]) -> UnknownKey:
    """The error for the key `word`, which is not among those `known` in the table `prefix`."""
    if prefix:
        prefix += "."
    own_keys = {name: prefix + name for name in known}
    dotted_keys = {}
    for name, dotted in elsewhere.items():
        our_name = dotted.rpartition(".")[2]
        dotted_keys[name] = own_keys.get(our_name, dotted)  # this table's key of that name is the likelier one
    dotted_keys |= own_keys

    if unseen := unseen_character(word):
        hint = unseen.strip()
    elif "." in word and word in dotted_keys.values():
        hint = "In a file, a dotted key is a key inside a table."
    elif closest := _closest_name(word, known, dotted_keys):
        hint = f"Did you mean {dotted_keys[closest]}?"
    else:
        hint = f"Known keys: {', '.join(known)}."
    if not word.isprintable():
        word = shown(word)
    return UnknownKey(f"{prefix}{word}: unknown key. {hint}")


def _closest_name(word: str, in_table: list[str], anywhere: Iterable[str]) -> str | None:
    """A near match in any table, or else a looser one in this table, or else a key of this table that contains it."""
    word = word[:MAX_COMPARED_CHARACTERS].lower()
    matches = (
        difflib.get_close_matches(word, anywhere, n=1, cutoff=0.75)
        or difflib.get_close_matches(word, in_table, n=1)
        or [name for name in in_table if word in name]
    )
    return next(iter(matches), None)
