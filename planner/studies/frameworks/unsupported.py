"""A part of a plan that a framework cannot express, and two helpers for stating a framework's limits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.spec.scenario import Scenario
from planner.studies.frameworks.keys import value_of


@dataclass(frozen=True)
class Unsupported:
    """A scenario key whose value a framework cannot express, and why.

    Each of `ways_out` is a set of overrides that avoids the limit. An unsupported part of the model has none.
    """

    key: str
    value: Any
    reason: str
    ways_out: tuple[Tree, ...]


UnsupportedParts = Iterator[Unsupported]


class Change(NamedTuple):
    """A scenario key, the value that a framework needs it to have, and why."""

    key: str
    value: Any
    reason: str


def unsupported(plan: Job | Scenario, key: str, reason: str, *ways_out: Any) -> Unsupported:
    """Report the plan's value of `key`. A way out is a table of overrides, or just another value for `key`."""
    overrides = []
    for way in ways_out:
        if isinstance(way, dict):
            overrides.append(way)
        else:
            overrides.append({key: way})
    return Unsupported(key, value_of(plan, key), reason, tuple(overrides))


def require(plan: Job | Scenario, key: str, *allowed: Any, reason: str) -> UnsupportedParts:
    """Report `key` unless it has an `allowed` value. The first of those is the way out. None stands for "auto"."""
    if value_of(plan, key) in allowed:
        return
    way_out = allowed[0]
    if way_out is None:
        way_out = "auto"
    yield unsupported(plan, key, reason, way_out)
