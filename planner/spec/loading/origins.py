"""Which file gave each key, so that an error about a key can name it."""

import re
from collections.abc import Iterator, Mapping

from planner.files.errors import ScenarioError
from planner.files.tree import Tree

Origins = Mapping[str, str]
"""For a dotted key, the words that go before an error about it. Those of the key "" stand for any other key."""

_SUBJECT = re.compile(r"(.*?)(?: = |: | is |$)")


def given_by(place: str, tree: Tree, prefix: str = "") -> dict[str, str]:
    """Every key of the tree, tables too, as coming from one place."""
    return dict.fromkeys(_keys(tree, prefix), place)


def _keys(tree: Tree, prefix: str) -> Iterator[str]:
    for key, value in tree.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def placed(error: ScenarioError, origins: Origins) -> ScenarioError:
    """The error, after the place of the key that its message starts with. One that has a place keeps it."""
    subject = _SUBJECT.match(str(error))
    place = origins.get(subject[1] if subject else "", origins.get("", ""))
    return error.at(place) if place and not error.place else error
