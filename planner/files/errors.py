"""The exception for bad input, and the pieces that its messages are made of."""

import difflib
import json
import unicodedata
from collections.abc import Iterable
from typing import Self

MAX_SHOWN_CHARACTERS = 120
MAX_COMPARED_CHARACTERS = 80  # of a misspelt word, since difflib is slow on long ones


class ScenarioError(ValueError):
    """Bad input. The message names the key, the value, the rule and what would work."""

    place = ""
    """The file that the message starts with, if it names one."""

    def at(self, place: object) -> Self:
        """A copy of this error whose message starts with `place`, the file that it is about."""
        error = type(self)(f"{place}: {self}")
        error.place = str(place)
        return error


class UnknownKey(ScenarioError):
    """A key that its table does not have. Unlike an illegal value, no change to another key can make it valid."""


def shown(value: object) -> str:
    """A value as a user would write it. A long one loses its middle."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError):
        text = type(value).__name__
    if len(text) > MAX_SHOWN_CHARACTERS:
        return f"{text[:40]}...{text[-77:]}"
    return text


def unseen_character(text: str) -> str:
    """A sentence to append to a message, which names the first character that passes for a space or for nothing.

    They come with text that is pasted from a web page or a chat. It is empty if there is none.
    """
    for character in "" if text.isascii() else text:
        if character != " " and unicodedata.category(character) in ("Zs", "Cf"):
            name = unicodedata.name(character, "invisible character").lower()
            return f" It has a {name} (U+{ord(character):04X}): retype that part."
    return ""


def either(values: Iterable[object]) -> str:
    """`either([1, 2, 4])` is "1, 2 or 4"."""
    *others, last = map(str, values)
    if not others:
        return last
    return f"{', '.join(others)} or {last}"


def nearest(value: float, legal: Iterable[int]) -> list[int]:
    """The closest legal value below `value` and the closest above it, where they exist."""
    ordered = sorted(set(legal))
    below = [number for number in ordered if number < value]
    above = [number for number in ordered if number > value]
    return below[-1:] + above[:1]


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, which offers the closest known words. It is empty if none is close."""
    if unseen := unseen_character(word):
        return unseen
    word = word[:MAX_COMPARED_CHARACTERS].lower()
    close = difflib.get_close_matches(word, list(known), n=2, cutoff=0.6)
    if not close:
        return ""
    return f" Did you mean {either(close)}?"


def refuse(key: str, value: object, rule: str, working: Iterable[object] = ()) -> ScenarioError:
    """The error for one value that breaks one rule. It suggests the values in `working`."""
    message = f"{key} = {shown(value)}: {rule}.{unseen_character(shown(value))}"
    suggestions = list(working)
    if suggestions:
        message += f" Try {either(suggestions)}."
    return ScenarioError(message)
