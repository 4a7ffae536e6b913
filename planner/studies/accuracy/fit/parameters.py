"""The free constants, which are those that may be fitted to whole runs, and scenarios with other values of them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, Literal, NamedTuple, get_args

from planner.files.tree import Tree, flattened, merged, nested
from planner.spec.loading import catalog, profiles
from planner.spec.scenario import Scenario
from planner.studies.accuracy.data.training_runs import MeasuredRun

FitTarget = Literal["time", "memory"]
FREE_CONSTANTS_FILE = "scenarios/measured/free-constants.toml"


class Constant(NamedTuple):
    """A free constant and its bounds.

    It is the dotted `key` of the shipped system or stack named `owner`, and of every profile that inherits the key from
    there.
    """

    kind: Literal["system", "stack"]
    owner: str
    key: str
    low: float
    high: float

    @property
    def name(self) -> str:
        """Its name in the data files, such as `stack.megatron.tuning.launch_us`."""
        return f"{self.kind}.{self.owner}.{self.key}"

    def is_on_bound(self, value: float) -> bool:
        """Whether a value is within 1% of the range, in log, from either bound."""
        position = math.log(value / self.low) / math.log(self.high / self.low)
        return not 0.01 < position < 0.99

    def applies(self, scenario: Scenario) -> bool:
        """Whether the scenario inherits this constant. A value that it sets itself is a fact about that run."""
        table = profiles.SECTION_OF_KIND[self.kind]
        if self.key in flattened(scenario.written[table]):
            return False
        shipped_name = getattr(scenario, self.kind).like
        return _is_inherited_by(self, shipped_name)

    def value(self, scenario: Scenario) -> float:
        node = getattr(scenario, self.kind)
        for part in self.key.split("."):
            node = _child(node, part)
        return float(node)


Values = Mapping[Constant, float]


def free_constants(target: FitTarget) -> list[Constant]:
    """The constants that are fitted to step times, or to memory."""
    return _shipped_free_constants()[target]


def all_free_constants() -> list[Constant]:
    return free_constants("time") + free_constants("memory")


@cache
def _shipped_free_constants() -> dict[str, list[Constant]]:
    return parse_free_constants(profiles.shipped_table(FREE_CONSTANTS_FILE))


def parse_free_constants(tables: Tree) -> dict[str, list[Constant]]:
    """The constants of each target, from the contents of free-constants.toml. An unknown name raises ValueError."""
    constants: dict[str, list[Constant]] = {}
    for target, bounds_by_name in tables.items():
        if target not in get_args(FitTarget):
            raise ValueError(f"Unknown table [{target}]: constants are fitted to time or to memory.")
        constants[target] = []
        for name, (low, high) in bounds_by_name.items():
            kind, _, rest = name.partition(".")
            owner, _, key = rest.partition(".")
            constant = Constant(kind, owner, key, low, high)
            _check_exists(constant)
            constants[target].append(constant)
    return constants


@cache
def _check_exists(constant: Constant) -> None:
    """Raise unless the owner is a shipped profile that has the key. A misspelt constant would never be fitted."""
    if constant.kind not in ("system", "stack") or constant.owner not in catalog.shipped(constant.kind):
        raise ValueError(f"Unknown constant {constant.name}: it names no shipped system or stack.")
    owner = profiles.profile(constant.kind, constant.owner, "", {})
    if constant.key not in flattened(owner):
        raise ValueError(f"Unknown constant {constant.name}: {constant.owner} has no key {constant.key}.")


@cache
def _is_inherited_by(constant: Constant, profile_name: str) -> bool:
    """Whether a shipped profile takes the constant from its owner: a marker that is set there must show in it.

    A free constant of the same key in a profile between the two takes its place.
    """
    if profile_name not in catalog.shipped(constant.kind):
        return False
    marker = -1
    profile = profiles.profile(
        constant.kind, profile_name, "", as_tree(dict.fromkeys(all_free_constants(), 0) | {constant: marker})
    )
    return flattened(profile).get(constant.key) == marker


def value_in_runs(constant: Constant, runs: Iterable[MeasuredRun]) -> float:
    """The constant's value in the first run that it applies to."""
    for run in runs:
        if constant.applies(run.scenario):
            return constant.value(run.scenario)
    raise ValueError(f"{constant.name} applies to none of the runs.")


def as_tree(values: Values) -> Tree:
    """The values as a file of fitted constants nests them: by kind, owner and key."""
    tree: Tree = {}
    for constant, value in values.items():
        tree = merged(tree, nested(constant.name, value))
    return tree


def from_tree(tree: Tree) -> dict[Constant, float]:
    """The inverse of `as_tree`, in the order of free-constants.toml. A name that is not listed there raises."""
    value_by_name = flattened(tree)
    constants = {constant.name: constant for constant in all_free_constants()}
    for name in value_by_name:
        if name not in constants:
            raise ValueError(f"Unknown constant {name}: {FREE_CONSTANTS_FILE} does not list it.")
    return {constant: value_by_name[name] for name, constant in constants.items() if name in value_by_name}


def with_values(scenario: Scenario, values: Values) -> Scenario:
    """A copy of the scenario with new values of the constants that apply to it. An unknown constant raises."""
    for constant, value in values.items():
        _check_exists(constant)
        if constant.applies(scenario):
            profile = _with_value(getattr(scenario, constant.kind), constant.key.split("."), value)
            scenario = replace(scenario, **{constant.kind: profile})
    return scenario


def run_with_values(run: MeasuredRun, values: Values) -> MeasuredRun:
    return replace(run, scenario=with_values(run.scenario, values))


def _child(node: Any, name: str) -> Any:
    """An item of a dict, or a field of a Pydantic model. A profile nests both."""
    if isinstance(node, dict):
        return node[name]
    return getattr(node, name)


def _with_value(node: Any, path: list[str], value: float) -> Any:
    """A copy of `node` that has `value` at the end of `path`."""
    if not path:
        return value
    name, *rest = path
    update = {name: _with_value(_child(node, name), rest, value)}
    if isinstance(node, dict):
        return node | update
    return node.model_copy(update=update)
