"""A script's variables, and how two branches of a condition that cannot be decided are joined."""

import re
from collections.abc import Mapping

from planner.files.errors import ScenarioError
from planner.studies.importing.unresolved import NAMELESS, holes, names_in

Value = str | dict[str, str]
"""A string, or an array by index or key. An array without items is a variable that the script has unset."""
MAX_VALUE_CHARACTERS = 2**18


def array(items: list[str]) -> dict[str, str]:
    return {str(index): item for index, item in enumerate(items)}


def is_by_index(table: dict[str, str]) -> bool:
    return bool(table) and all(key.isascii() and key.isdigit() and len(key) < 10 for key in table)


def items_of(value: Value) -> list[str]:
    if not isinstance(value, dict):
        return [value]
    return [value[key] for key in (sorted(value, key=int) if is_by_index(value) else value)]


def either_of(first: list[str], second: list[str], names: list[str]) -> list[str]:
    """The words that both lists start with, and then all the others, each with a hole for `names`."""
    shared = 0
    while shared < min(len(first), len(second)) and first[shared] == second[shared]:
        shared += 1
    doubtful = dict.fromkeys([" ".join(first[shared:]), " ".join(second[shared:])])
    words = " ".join(doubtful).split()
    return first[:shared] + [word + holes(name for name in names if name not in names_in(word)) for word in words]


class Variables:
    """`given` is what the user passed with `--env`. The planner's own environment is never read."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self.given = given
        self.values: dict[str, Value] = dict(given)
        self.used: set[str] = set()
        """The given names that had an effect."""
        self.replaced: set[str] = set()
        self.taken_as_unset: dict[str, str] = {}
        """The names that the environment might have set, with the default that stood in for each."""

    @property
    def arguments(self) -> list[str]:
        """`$1` and those after it."""
        arguments: list[str] = []
        while str(len(arguments) + 1) in self.values:
            arguments.append(self.text(str(len(arguments) + 1)))
        return arguments

    def restore(self, hidden: Mapping[str, Value | None]) -> None:
        """Put back some variables' earlier values. None is no value."""
        for name, value in hidden.items():
            if value is None:
                self.values.pop(name, None)
            else:
                self.values[name] = value

    def get(self, name: str) -> Value | None:
        if name in self.given and name not in self.replaced:
            self.used.add(name)
        return self.values.get(name)

    def text(self, name: str) -> str:
        value = self.get(name)
        if value is None:
            return holes([name])
        return value.get("0", "") if isinstance(value, dict) else value

    def set(self, name: str, value: Value) -> None:
        """`--env` answers for a variable whose value the script would have to run something to get."""
        if sum(len(item) + 1 for item in items_of(value)) > MAX_VALUE_CHARACTERS:
            raise ScenarioError(f"the variable {name} grows past the limit of {MAX_VALUE_CHARACTERS:,} characters.")
        if name in self.given and names_in(items_of(value)):
            self.used.add(name)
            self.values[name] = array(self.given[name].split()) if isinstance(value, dict) else self.given[name]
            return
        self.replaced.add(name)
        if isinstance(value, str) and re.fullmatch(holes(["[0-9]+"]), value):  # `SIZE=$1` is asked for as SIZE
            value = holes([NAMELESS])
        nameless, named = holes([NAMELESS]), holes([name])
        if isinstance(value, dict):
            self.values[name] = {key: item.replace(nameless, named) for key, item in value.items()}
        else:
            self.values[name] = value.replace(nameless, named)

    def join(self, other: dict[str, Value], names: list[str]) -> None:
        """Put holes for `names` wherever another branch left other values."""
        for name in {**self.values, **other}:
            ours, theirs = self.values.get(name, ""), other.get(name, "")
            if ours == theirs:
                self.values[name] = ours
                continue
            ours, theirs = ours or "", theirs or ""
            if isinstance(ours, dict) or isinstance(theirs, dict):
                self.set(name, array(either_of(items_of(ours or {}), items_of(theirs or {}), names)))
            else:
                self.set(name, " ".join(either_of(ours.split(), theirs.split(), names)))
