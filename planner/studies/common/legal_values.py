"""The values that one key can take while the others stay as they are. `legal_job` is the only judge."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, get_args

from planner.files.errors import ScenarioError
from planner.mesh.job import legal_job
from planner.spec.loading import catalog
from planner.spec.loading.profiles import load_model
from planner.spec.loading.scenario import read_scenario
from planner.spec.model import Model
from planner.spec.scenario import RECOMPUTE_POLICIES, Layout, Scenario
from planner.spec.values import divisors

POWERS = [2**n for n in range(22)]
ROUND = sorted(POWERS + [3 * power for power in POWERS[3:15]])
SMALL = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64]
TOKENS = [n * 10**9 for n in (10, 100, 500, 1000, 2000, 5000, 10_000, 15_000, 30_000)]

CANDIDATES: dict[str, Callable[[Scenario], Iterable[Any]]] = {
    "model": lambda _: catalog.names("model"),
    "cluster.system": lambda _: catalog.names("system"),
    "cluster.gpus": lambda _: [gpus for gpus in ROUND if gpus <= 2**20],
    "training.seq_len": lambda _: POWERS[10:21],
    "training.global_batch": lambda _: ROUND,
    "training.micro_batch": lambda _: SMALL,
    "training.tokens": lambda _: [None, *TOKENS],
    "training.recompute": lambda _: RECOMPUTE_POLICIES,
    "layout.ep": lambda s: divisors(s.model.experts or 1),
    "layout.dense_shard": lambda s: [None, *divisors(s.cluster.gpus)],
    "layout.expert_shard": lambda s: [None, *divisors(s.cluster.gpus)],
    **{f"layout.{axis}": lambda _: SMALL for axis in ("tp", "cp", "pp", "vpp")},
}


class Choice(NamedTuple):
    """None stands for "auto". A value that is not `legal` would be, after a change to another key."""

    value: Any
    legal: bool


def choices(scenario: Scenario, key: str) -> list[Choice]:
    """The usual values of a key, less those that no layout allows. The scenario's defaults must not be filled in."""
    found, simplest = [], _simplest(scenario)
    for value in CANDIDATES[key](scenario) if key in CANDIDATES else _names(scenario, key):
        if _legal(scenario, key, value):
            found.append(Choice(value, True))
        elif key in ("model", "cluster.system", "cluster.gpus") or _legal(simplest, key, value):
            found.append(Choice(value, False))
    return found


def _names(scenario: Scenario, key: str) -> list[str | None]:
    def literals(annotation: Any) -> list[str]:
        return [annotation] if isinstance(annotation, str) else [n for a in get_args(annotation) for n in literals(a)]

    section, name = key.split(".")
    field = type(getattr(scenario, section)).model_fields[name]
    return [*([None] if field.default is None else []), *literals(field.annotation)]


def _simplest(scenario: Scenario) -> Scenario:
    """The same model and cluster, with nothing split."""
    plain = {"micro_batch": 1, "global_batch": scenario.cluster.gpus, "precision": "bf16", "routing": "natural"}
    return replace(scenario, layout=Layout(), training=scenario.training.model_copy(update=plain))


@cache
def _model(name: str) -> Model:
    return load_model(name)


def _legal(scenario: Scenario, key: str, value: object) -> bool:
    section, _, name = key.partition(".")
    with suppress(ScenarioError):
        if key == "cluster.system":
            legal_job(read_scenario(scenario.written, {key: value}))
        else:
            part: Any = getattr(scenario, section).model_copy(update={name: value}) if name else _model(str(value))
            legal_job(replace(scenario, **{section: part}))
        return True
    return False
