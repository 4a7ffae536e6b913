"""The exception for bad input, and the pieces that its messages are made of."""

import difflib
import json
from collections.abc import Iterable
from typing import Self


class ScenarioError(ValueError):
    """Bad input. The message names the key, the value, the rule and what would work."""

    place = ""

    def at(self, place: object) -> Self:
        """The same error, after the name of the file that it is about."""
        error = type(self)(f"{place}: {self}")
        error.place = str(place)
        return error


class UnknownKey(ScenarioError):
    """A key that its table does not have, which no other key's value can put right."""


def shown(value: object) -> str:
    """A value as a user would write it, cut short if it is long."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError):
        text = type(value).__name__
    return text if len(text) <= 120 else text[:40] + "..." + text[-77:]


def either(values: Iterable[object]) -> str:
    """`either([1, 2, 4])` is "1, 2 or 4"."""
    *most, last = (str(value) for value in values)
    return f"{', '.join(most)} or {last}" if most else last


def nearest(value: float, legal: Iterable[int]) -> list[int]:
    """The closest legal value below `value` and the closest above it, where they exist."""
    ordered = sorted(set(legal))
    return [v for v in ordered if v < value][-1:] + [v for v in ordered if v > value][:1]


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known words, or nothing if none is close."""
    close = difflib.get_close_matches(word[:80].lower(), list(known), n=2, cutoff=0.6)
    return f" Did you mean {either(close)}?" if close else ""


def refuse(key: str, value: object, rule: str, working: Iterable[object] = ()) -> ScenarioError:
    """The error for one value that breaks one rule."""
    options = list(working)
    return ScenarioError(f"{key} = {shown(value)}: {rule}." + (f" Try {either(options)}." if options else ""))
