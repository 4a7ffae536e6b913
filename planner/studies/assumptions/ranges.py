"""The assumptions of one job, each with the values to try for it and where those come from."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, get_args

from planner.files.tree import Tree, flattened
from planner.spec.loading import profiles
from planner.spec.loading.keys import SECTIONS
from planner.spec.scenario import RECOMPUTE_POLICIES, Scenario
from planner.spec.table_errors import type_at
from planner.studies.accuracy.fit.parameters import Constant, all_free_constants
from planner.studies.assumptions.result import Kind
from planner.studies.common.legal_values import string_literals
from planner.studies.step.no_effect import PRICE
from planner.studies.step.settings import step_settings

RANGES_FILE = "scenarios/sensitivity/ranges.toml"
SUPPORT_FILE = "scenarios/fitted/support.toml"
Z_80 = NormalDist().inv_cdf(0.9)  # an 80% interval reaches this many standard deviations each way
PRIOR_STDS_IN_BOUNDS = 4  # as in the fit, whose prior spans a constant's bounds with this many standard deviations
RDMA_NETWORKS = ("infiniband", "roce")
WHOLE_PROFILES = ("model", "model.base", "model.name", "cluster.system", "stack.name")


@dataclass(frozen=True)
class Assumption:
    """A key, its `value` in a job, and the `others` to try. Two jobs share an assumption if theirs are equal.

    `owner` is the system or the stack that it is about, if it is about only one.
    """

    key: str
    kind: Kind
    value: Any
    others: tuple[Any, ...]
    origin: str
    owner: str = ""

    @property
    def is_ordered(self) -> bool:
        """Whether the values are numbers, and so have a low and a high of their own."""
        return all(type(value) in (int, float) for value in (self.value, *self.others))


def rounded(value: float) -> float:
    """To three significant digits, so that the value on the screen is the one that was simulated."""
    return float(f"{value:.3g}")


def assumptions_of(scenario: Scenario, assumed: Iterable[str]) -> tuple[dict[str, Assumption], dict[str, str]]:
    """The assumptions by key, and for each of the `assumed` keys that has no range, why."""
    settings = step_settings(scenario)
    assumed = list(assumed)
    found = [
        _price(scenario, is_assumed=scenario.price_is_assumed or PRICE in assumed),
        _network(scenario),
        *_routing(scenario),
        *_fitted(scenario, assumed),
        *_listed(settings, scenario.stack.like),
    ]
    by_key: dict[str, Assumption] = {}
    for assumption in found:
        if assumption.key in assumed or _can_matter(assumption.key, scenario):
            by_key.setdefault(assumption.key, assumption)

    not_varied = {}
    for key in assumed:
        if key in by_key:
            continue
        if key in WHOLE_PROFILES:
            not_varied[key] = "it is a choice with no low or high value. Try another with --versus"
        elif key.partition(".")[0] not in {name.partition(".")[0] for name in settings} or key == "training.tokens":
            not_varied[key] = "a step and a token's cost do not depend on it. Try it with `planner plan --versus`"
        elif by_rule := _assumed(key, settings.get(key)):
            by_key[key] = by_rule
        else:
            not_varied[key] = "it has no single value to halve or double. Try another with --versus"
    return by_key, not_varied


def _can_matter(key: str, scenario: Scenario) -> bool:
    """False for the constants of a network, a kernel or a router that the job does not have."""
    _, table, name, *_ = [*key.split("."), ""]
    routing = scenario.training.routing if scenario.model.experts else None
    if table == "networks":
        return name == scenario.system.network
    if name == "attention_kernels":
        return key.endswith(f".{scenario.stack.attention}")
    if name == "sparse_attention_efficiency":
        return scenario.model.has_sparse_kernel
    if name == "scan_efficiency":
        return scenario.model.linear_heads > 0
    if table == "cpu_adam_gparams_per_s":
        return "optimizer" in scenario.training.offload
    if table == "host_link_gb_per_s":
        return bool(scenario.training.offload)
    if name == "routing_spread":
        return routing == "natural"
    if name == "untrained_routing_spread":
        return routing == "untrained"
    return True


def _between(key: str, kind: Kind, value: float, ends: Iterable[float], origin: str, owner: str = "") -> Assumption:
    """An end that is on the wrong side of the job's own value is left out."""
    low, high = map(rounded, ends)
    others = [end for end, is_beyond in ((low, low < value), (high, high > value)) if is_beyond]
    return Assumption(key, kind, value, tuple(others), origin, owner)


def _price(scenario: Scenario, is_assumed: bool) -> Assumption:
    ranges = profiles.shipped_table(RANGES_FILE)
    price, system = scenario.system.usd_per_gpu_hour, scenario.cluster.system
    contracts = ranges["contracts"].get(system)
    if is_assumed and contracts and contracts[0] <= price <= contracts[1]:
        return _between(PRICE, "price", price, contracts, "the range of 2026 contracts", system)
    share = ranges["price_share"]["assumed" if is_assumed else "stated"]
    origin = f"±{share:.0%}, as 2026 contracts vary" if is_assumed else f"assumed: ±{share:.0%} on your price"
    return _between(PRICE, "price", price, (price * (1 - share), price * (1 + share)), origin, system)


def _network(scenario: Scenario) -> Assumption:
    network = scenario.system.network
    others = tuple(name for name in RDMA_NETWORKS if name != network)
    return Assumption("cluster.network", "network", network, others, "InfiniBand and RoCE")


def _routing(scenario: Scenario) -> Iterator[Assumption]:
    key, routing = "training.routing", scenario.training.routing
    if not scenario.model.experts:
        return
    if isinstance(routing, float) and routing > 1:
        yield _between(key, "routing", routing, (1, 2 * routing - 1), "assumed: no excess load to double")
    else:
        others = tuple(name for name in ("balanced", "natural") if name != routing)
        yield Assumption(key, "routing", routing, others, "even or trained loads")


def _fitted(scenario: Scenario, assumed: list[str]) -> Iterator[Assumption]:
    """A constant that the scenario sets itself is a fact about the job, unless it is marked as assumed too."""
    unset: Tree = {"cluster": {}, "stack": {}}
    for constant in all_free_constants():
        key = f"{profiles.SECTION_OF_KIND[constant.kind]}.{constant.key}"
        asked = replace(scenario, written=scenario.written | unset) if key in assumed else scenario
        if constant.applies(asked) and _can_matter(key, scenario) and (value := constant.value(scenario)):
            yield _between(key, "constant", value, _interval(constant, value), "80% interval of the fit", constant.name)


def _interval(constant: Constant, value: float) -> tuple[float, float]:
    """The posterior is normal in the constant's log, and ends at the bounds of the fit."""
    support = profiles.shipped_table(SUPPORT_FILE).get(constant.name, {})
    prior_std = math.log(constant.high / constant.low) / PRIOR_STDS_IN_BOUNDS
    factor = math.exp(Z_80 * prior_std * support.get("std_ratio", 1))
    return max(constant.low, value / factor), min(constant.high, value * factor)


def _listed(settings: Tree, stack: str) -> Iterator[Assumption]:
    """The keys that have a range in the data file."""
    ranges = profiles.shipped_table(RANGES_FILE)
    shipped = flattened(profiles.shipped_stack(stack), "stack.")
    for kind in get_args(Kind):
        for key, rule in ranges.get(kind, {}).items():
            value = settings[key]
            if value == shipped.get(key):
                rule = ranges["as_shipped"].get(key, rule)
            ends = rule.get("between") or [max(value * times, rule.get("at_least", 0)) for times in rule["times"]]
            yield _between(key, kind, value, ends, rule["origin"])


def _assumed(key: str, value: Any) -> Assumption | None:
    """A number is halved and doubled, and a switch or a word takes each of its other values."""
    if isinstance(value, bool):
        return Assumption(key, "assumed", value, (not value,), "assumed key: off and on")
    if isinstance(value, int):
        others = (value // 2, value * 2) if value > 1 else (value + 1,)
        return Assumption(key, "assumed", value, others, "assumed key: half to double")
    if isinstance(value, float) and value:
        return _between(key, "assumed", value, (value / 2, value * 2), "assumed key: half to double")

    section, *path = key.split(".")
    words = RECOMPUTE_POLICIES if key == "training.recompute" else string_literals(type_at(SECTIONS[section], path))
    if value is None or not words or (isinstance(value, list) and key != "training.recompute"):
        return None
    return Assumption(key, "assumed", value, tuple(w for w in words if w != value), "assumed key: each value")
