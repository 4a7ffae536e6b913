"""Keys that are left blank: `description:` in YAML, or `"notes": null` in JSON."""

from typing import Any

from planner.files.tree import Tree
from planner.spec.loading.keys import SECTIONS

REMARKS = ("description", "title", "notes", "source", "sources", "published", "assumed")
MAY_BE_BLANK = {*REMARKS, *SECTIONS} - {"model"}


def without_blanks(table: Tree) -> Tree:
    """The table without its blank remarks and blank sections, at any depth.

    Any other blank key stays, and is refused unless it is optional: its value may have been forgotten.
    """
    return {key: _cleaned(value) for key, value in table.items() if value is not None or key not in MAY_BE_BLANK}


def _cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        return without_blanks(value)
    if isinstance(value, list):
        return [_cleaned(item) for item in value]
    return value
