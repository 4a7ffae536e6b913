"""The values that one key can take while the other keys stay fixed. `legal_job` alone decides what is legal."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, get_args

from planner.files.errors import ScenarioError
from planner.spec.loading import catalog
from planner.spec.loading.profiles import load_model
from planner.spec.loading.scenario import read_scenario
from planner.spec.model import Model
from planner.spec.scenario import RECOMPUTE_POLICIES, Layout, Scenario
from planner.spec.values import divisors
from planner.workload.legality import legal_job

POWERS_OF_TWO = [2**exponent for exponent in range(22)]
ROUND_COUNTS = sorted(POWERS_OF_TWO + [3 * power for power in POWERS_OF_TWO[3:15]])
SMALL_COUNTS = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64]
GPU_COUNTS = [count for count in ROUND_COUNTS if count <= 2**20]
SEQUENCE_LENGTHS = POWERS_OF_TWO[10:21]
TOKEN_BUDGETS = [billions * 10**9 for billions in (10, 100, 500, 1000, 2000, 5000, 10_000, 15_000, 30_000)]

# The usual values of each key. Any other key takes the words that its type allows.
USUAL_VALUES: dict[str, Callable[[Scenario], Iterable[Any]]] = {
    "model": lambda _: catalog.names("model"),
    "cluster.system": lambda _: catalog.names("system"),
    "cluster.gpus": lambda _: GPU_COUNTS,
    "training.seq_len": lambda _: SEQUENCE_LENGTHS,
    "training.global_batch": lambda _: ROUND_COUNTS,
    "training.micro_batch": lambda _: SMALL_COUNTS,
    "training.tokens": lambda _: [None, *TOKEN_BUDGETS],
    "training.recompute": lambda _: RECOMPUTE_POLICIES,
    "layout.tp": lambda _: SMALL_COUNTS,
    "layout.cp": lambda _: SMALL_COUNTS,
    "layout.pp": lambda _: SMALL_COUNTS,
    "layout.vpp": lambda _: SMALL_COUNTS,
    "layout.ep": lambda scenario: divisors(scenario.model.experts or 1),
    "layout.dense_shard": lambda scenario: [None, *divisors(scenario.cluster.gpus)],
    "layout.expert_shard": lambda scenario: [None, *divisors(scenario.cluster.gpus)],
}
# Every value of these keys is offered, since the rest of a scenario can be changed to suit it.
ALWAYS_OFFERED = ("model", "cluster.system", "cluster.gpus")


class Choice(NamedTuple):
    """A value to offer for a key, where None means "auto". If not `legal`, it needs a change to another key too."""

    value: Any
    legal: bool


def choices(scenario: Scenario, key: str) -> list[Choice]:
    """The usual values of a key, without those that no layout allows. The scenario's defaults must not be filled in."""
    simplest = _without_parallelism(scenario)
    offered = []
    for value in _usual_values(scenario, key):
        if _is_legal(scenario, key, value):
            offered.append(Choice(value, legal=True))
        elif key in ALWAYS_OFFERED or _is_legal(simplest, key, value):
            offered.append(Choice(value, legal=False))
    return offered


def _usual_values(scenario: Scenario, key: str) -> Iterable[Any]:
    if key in USUAL_VALUES:
        return USUAL_VALUES[key](scenario)
    section, name = key.split(".")
    table = getattr(scenario, section)
    field = type(table).model_fields[name]
    words = string_literals(field.annotation)
    if field.default is None:
        return [None, *words]
    return words


def string_literals(annotation: Any) -> list[str]:
    """The strings in a type such as `Literal["a", "b"] | None`."""
    if isinstance(annotation, str):
        return [annotation]
    words = []
    for argument in get_args(annotation):
        words += string_literals(argument)
    return words


def _without_parallelism(scenario: Scenario) -> Scenario:
    """The same model and cluster, with the default layout and the training settings that constrain it least."""
    least_constraining = {
        "micro_batch": 1,
        "global_batch": scenario.cluster.gpus,
        "precision": "bf16",
        "routing": "natural",
    }
    training = scenario.training.model_copy(update=least_constraining)
    return replace(scenario, layout=Layout(), training=training)


def _is_legal(scenario: Scenario, key: str, value: object) -> bool:
    try:
        legal_job(_with_value(scenario, key, value))
    except ScenarioError:
        return False
    return True


def _with_value(scenario: Scenario, key: str, value: object) -> Scenario:
    """The scenario with one key changed. It is read again only for another system, whose profile must be loaded."""
    if key == "cluster.system":
        return read_scenario(scenario.written, {key: value})
    if key == "model":
        return replace(scenario, model=_cached_model(str(value)))
    section, name = key.split(".")
    table = getattr(scenario, section).model_copy(update={name: value})
    return replace(scenario, **{section: table})


@cache
def _cached_model(name: str) -> Model:
    return load_model(name)
