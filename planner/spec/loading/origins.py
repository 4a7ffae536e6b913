"""Which file each key came from, so that an error about a key can name the file."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from planner.files.errors import ScenarioError
from planner.files.tree import Tree

Origins = Mapping[str, str]
"""For a dotted key, the place to name before an error about it, such as "base.toml, which job.toml extends".

An empty place, as an override has, names nothing. The place of `ANY_KEY` is for every key that is not listed.
"""

ANY_KEY = ""

# A message starts with its key, as in "layout.ep = 7: ...", "layout.epp: unknown key" or "model is required".
_LEADING_KEY = re.compile(r"(.*?)(?: = |: | is |$)")


def given_by(place: str, tree: Tree, prefix: str = "") -> dict[str, str]:
    """Origins that say that every key of `tree`, and every table in it, came from `place`."""
    return dict.fromkeys(_dotted_keys(tree, prefix), place)


def _dotted_keys(tree: Tree, prefix: str) -> Iterator[str]:
    for key, value in tree.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _dotted_keys(value, f"{prefix}{key}.")


def placed(error: ScenarioError, origins: Origins) -> ScenarioError:
    """The error, prefixed with the origin of the key that it is about. One that already names a file is unchanged."""
    place = origins.get(ANY_KEY, "")
    match = _LEADING_KEY.match(str(error))
    if match:
        place = origins.get(match[1], place)
    if error.place or not place:
        return error
    return error.at(place)


@contextmanager
def errors_from(place: str) -> Iterator[None]:
    """Prefix `place` to any error in the block that does not already name a file."""
    try:
        yield
    except ScenarioError as error:
        raise placed(error, {ANY_KEY: place}) from None
