"""Text with holes in it. A hole stands for a value that a script would get only by running, and has a variable's name.

Holes are characters of Unicode's private area, so they survive whatever a script does to join or split strings.
"""

import re
from collections.abc import Iterable

from planner.files.errors import ScenarioError

OPEN, CLOSE = "\ue000", "\ue001"
NAMELESS = "?"
"""The name of a hole that no variable fills, such as a command's output, until it is assigned to one."""
_HOLE = re.compile(f"{OPEN}([^{OPEN}{CLOSE}]*){CLOSE}")


def holes(names: Iterable[str]) -> str:
    return "".join(f"{OPEN}{name}{CLOSE}" for name in dict.fromkeys(names))


def names_in(value: object) -> list[str]:
    """The names of the holes in a text, or in a list of them."""
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return list(dict.fromkeys(_HOLE.findall(text)))


def without_holes(text: str) -> str:
    return _HOLE.sub("", text)


def readable(text: str) -> str:
    return _HOLE.sub(r"${\1}", text)


def option_for(name: str) -> str:
    return f"--env {name}=..."


def no_value(setting: str) -> ScenarioError:
    return ScenarioError(f"{setting} has no value. If a variable follows it, that is empty: give it a value.")
