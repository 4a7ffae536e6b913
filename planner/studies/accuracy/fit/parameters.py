"""The constants that may be fitted to whole runs, and scenarios with other values of them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, Literal, NamedTuple

from planner.files.tree import Tree, flattened, merged, nested
from planner.spec.loading import catalog, profiles
from planner.spec.scenario import Scenario

FitTarget = Literal["time", "memory"]
REGISTER = "scenarios/measured/free-constants.toml"


class Constant(NamedTuple):
    """The dotted `key` of the shipped system or stack `owner`, and of every profile that inherits it from there."""

    kind: Literal["system", "stack"]
    owner: str
    key: str
    low: float
    high: float

    def applies(self, scenario: Scenario) -> bool:
        """A value that the scenario itself gives is a fact about that run, and is left alone."""
        own = flattened(scenario.written["cluster" if self.kind == "system" else "stack"])
        return self.key not in own and _inherits(self, getattr(scenario, self.kind).like)

    def value(self, scenario: Scenario) -> float:
        node = getattr(scenario, self.kind)
        for part in self.key.split("."):
            node = node[part] if isinstance(node, dict) else getattr(node, part)
        return float(node)


Values = Mapping[Constant, float]


@cache
def register(target: FitTarget) -> list[Constant]:
    lines = profiles.shipped_table(REGISTER)[target].items()
    return [Constant(*address.split(".", 2), *bounds) for address, bounds in lines]


@cache
def _inherits(constant: Constant, name: str) -> bool:
    marked = name in catalog.shipped(constant.kind) and profiles.profile(
        constant.kind, name, "", as_tree({constant: -1})
    )
    return flattened(marked or {}).get(constant.key) == -1


def as_tree(values: Values) -> Tree:
    """Values in the shape of a file of fitted constants."""
    tree: Tree = {}
    for constant, value in values.items():
        tree = merged(tree, {constant.kind: {constant.owner: nested(constant.key, value)}})
    return tree


def from_tree(tree: Tree) -> dict[Constant, float]:
    flat = flattened(tree)
    return {c: flat[key] for c in (*register("time"), *register("memory")) if (key := ".".join(c[:3])) in flat}


def _with(node: Any, path: list[str], value: float) -> Any:
    if not path:
        return value
    if isinstance(node, dict):
        return node | {path[0]: _with(node[path[0]], path[1:], value)}
    return node.model_copy(update={path[0]: _with(getattr(node, path[0]), path[1:], value)})


def with_values(scenario: Scenario, values: Values) -> Scenario:
    for constant, value in values.items():
        if constant.applies(scenario):
            changed = _with(getattr(scenario, constant.kind), constant.key.split("."), value)
            scenario = replace(scenario, **{constant.kind: changed})
    return scenario
