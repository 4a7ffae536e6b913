"""The cheapest deployment that keeps to the floor for each user: `planner inference --search`.

A larger batch is cheaper and slower for each user. So one step can rule a deployment out: the one at the batch that it
would need, at the floor's speed, to beat those already found. Separate pools do not bear on each other's rates, so the
instance that prefills is chosen once.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from planner.files.errors import ScenarioError, refuse
from planner.files.tree import flattened
from planner.mesh.serving_instance import Instance
from planner.spec.inference import Inference
from planner.spec.loading.aliases import resolve_override_aliases
from planner.spec.loading.scenario import Source
from planner.spec.loading.serving import read_served
from planner.spec.scenario import Scenario
from planner.studies.serving.cost import check_list_prices
from planner.studies.serving.deployment import Deployment
from planner.studies.serving.inference import answer_for, batch_curve, with_unused_keys
from planner.studies.serving.operating_point import OperatingPoint, most_sequences_per_group, operating_point
from planner.studies.serving.pricing import shipped_constants
from planner.studies.serving.result import FrontierPoint, ServingSearch
from planner.studies.serving.space import searched_instances

PREFILL_KEYS = ("prefill_gpus", "prefill_tp", "prefill_ep")
SEARCHED_KEYS = ("gpus", "tp", "ep", "pools", *PREFILL_KEYS, "batch")
UNSET = dict.fromkeys(SEARCHED_KEYS) | {"pools": "together"}
PREFILL_GROWTH = 4  # the most GPUs of a prefill instance, over the fewest that fit
SLACK = 1.02  # whole tiles and experts make a step's time slightly ragged in the batch

Pins = dict[str, Any]


def search_inference(
    source: Source | Scenario, overrides: Mapping[str, Any] | None = None, top: int = 5
) -> ServingSearch:
    """The `top` cheapest ways to serve a scenario's model. `source` and `overrides` are as for `inference`.

    It chooses the GPUs, TP, EP, pools and batch afresh, but for those that `overrides` give.
    """
    if isinstance(top, bool) or not isinstance(top, int) or top < 1:
        raise refuse("top", top, "must be a whole number, and at least 1")
    if isinstance(source, Scenario):
        source = source.written
    scenario, unused_keys = read_served(source, overrides)
    found = search_scenario(scenario, flattened(resolve_override_aliases(overrides or {})), top)
    return replace(
        found,
        best=[with_unused_keys(serving, unused_keys) for serving in found.best],
        closest=found.closest and with_unused_keys(found.closest, unused_keys),
    )


def search_scenario(scenario: Scenario, pinned: Collection[str] = (), top: int = 5) -> ServingSearch:
    """The same for a scenario that is loaded. Of the dotted keys in `pinned`, those that it would choose are kept."""
    _check_searchable(scenario.inference)
    pins = _pins(scenario.inference, pinned)
    chosen = {f"inference.{key}" for key in SEARCHED_KEYS if key not in pins}
    assumed = tuple(key for key in scenario.about.assumed if key not in chosen)
    scenario = replace(scenario, about=scenario.about.model_copy(update={"assumed": assumed}))
    own = _own_deployment(scenario, pins)
    candidates = _candidates(own, pins)
    if not candidates:
        given = ", ".join(f"inference.{key} = {value}" for key, value in pins.items())
        raise ScenarioError(f"No deployment of {scenario.model.name} has {given}.")

    fitting = [deployment for deployment in candidates if _fits(deployment)]
    cheapest = _cheapest(fitting, top)
    best = [answer_for(point.deployment) for point in cheapest]
    closest = None
    if not best:
        nearest = max(fitting, key=_top_speed) if fitting else min(candidates, key=_least_bytes)
        closest = answer_for(nearest)
    names_its_own = any(key in scenario.inference.model_fields_set for key in SEARCHED_KEYS if key not in pins)
    return ServingSearch(
        best=best,
        closest=closest,
        own=answer_for(own) if names_its_own and own.settings == scenario.inference else None,
        frontier=_frontier([point.deployment for point in cheapest], fitting),
        deployments=len(candidates),
        pinned={f"inference.{key}": value for key, value in pins.items()},
    )


def _check_searchable(settings: Inference) -> None:
    check_list_prices(settings)
    for key in ("measured_prefill_tokens_per_s_per_gpu", "measured_decode_tokens_per_s_per_gpu"):
        if rate := getattr(settings, key):
            raise refuse(f"inference.{key}", rate, "holds for one deployment, so a search cannot use it", ['"auto"'])


def _pins(settings: Inference, pinned: Collection[str]) -> Pins:
    """A key of the prefill instance implies separate pools."""
    pins = {key: value for key in SEARCHED_KEYS if f"inference.{key}" in pinned and (value := getattr(settings, key))}
    return {"pools": "separate"} | pins if pins.keys() & PREFILL_KEYS else pins


def _own_deployment(scenario: Scenario, pins: Pins) -> Deployment:
    """The scenario's own or, if the pins do not go with its other keys, that of the pins alone. Raises for bad pins."""
    try:
        return Deployment(scenario, shipped_constants())
    except ScenarioError:
        settings = scenario.inference.model_copy(update=UNSET | pins)
        return Deployment(replace(scenario, inference=settings), shipped_constants())


def _candidates(own: Deployment, pins: Pins) -> list[Deployment]:
    """Every deployment of the space. The scenario's own instance is in it, whatever its shape."""
    instances = searched_instances(own.scenario, pins.get("gpus"), pins.get("tp"), pins.get("ep"))
    if own.settings.gpus and own.decode.instance not in instances:
        instances.append(own.decode.instance)
    pools: list[Pins] = []
    if pins.get("pools") != "together" and (prefill := _cheapest_prefill(own, pins)):
        pools.append({"pools": "separate", **_keys(prefill, "prefill_")})
    if pins.get("pools") != "separate":
        pools.append({"pools": "together"})
    return [own.changed(**UNSET | pins | keys | _keys(instance)) for keys in pools for instance in instances]


def _cheapest_prefill(own: Deployment, pins: Pins) -> Instance | None:
    """Of the smallest instances that fit, if any does. A full chunk keeps a GPU busy, so more only add traffic."""
    instances = searched_instances(own.scenario, *(pins.get(key) for key in PREFILL_KEYS))
    if not own.colocated and own.settings.gpus and own.prefill.instance not in instances:
        instances.append(own.prefill.instance)
    alone = [own.changed(**UNSET | {"pools": "separate"} | _keys(instance)) for instance in instances]
    fitting = [deployment for deployment in alone if deployment.prefill.largest_batch]
    if not fitting:
        return min(alone, key=_least_bytes).prefill.instance if alone else None
    most_gpus = PREFILL_GROWTH * min(deployment.prefill.instance.gpus for deployment in fitting)
    small = [deployment for deployment in fitting if deployment.prefill.instance.gpus <= most_gpus]
    return min(small, key=lambda deployment: OperatingPoint(deployment, 1).prefill_gpu_s).prefill.instance


def _keys(instance: Instance, prefix: str = "") -> Pins:
    return {f"{prefix}gpus": instance.gpus, f"{prefix}tp": instance.tp, f"{prefix}ep": instance.ep}


def _fits(deployment: Deployment) -> bool:
    return deployment.decode.largest_batch >= (deployment.settings.batch or 1) and deployment.prefill.largest_batch > 0


def _least_bytes(deployment: Deployment) -> float:
    return sum(deployment.decode.breakdown_bytes(deployment.settings.batch or 1).values())


def _top_speed(deployment: Deployment) -> float:
    """A user's speed at the smallest batch."""
    batch = deployment.settings.batch or deployment.decode.instance.dp
    return OperatingPoint(deployment, batch).served_tokens_per_s_per_user


def _cheapest(deployments: list[Deployment], top: int) -> list[OperatingPoint]:
    """The `top` that keep to the floor with the fewest GPU-seconds for a request, and then with the fewest GPUs."""
    found: list[OperatingPoint] = []
    for deployment in sorted(deployments, key=_promise):
        if len(found) == top and not _may_beat(deployment, found[-1].request_gpu_s * SLACK):
            continue
        point = operating_point(deployment)
        if not point.misses_floor:
            found.append(point)
            found.sort(key=lambda one: (one.request_gpu_s, one.deployment.decode.instance.gpus))
            del found[top:]
    return found


def _promise(deployment: Deployment) -> tuple[bool, float]:
    """The order in which to try them, which bears only on the time: a GPU reads all its weights in most steps."""
    pool = deployment.decode
    return deployment.colocated, pool.weight_bytes * pool.instance.tp


def _may_beat(deployment: Deployment, request_gpu_s: float) -> bool:
    """Whether some batch that keeps to the floor could serve a request in so few GPU-seconds."""
    settings, instance = deployment.settings, deployment.decode.instance
    if settings.batch:
        return True
    left_gpu_s = request_gpu_s - (0 if deployment.colocated else OperatingPoint(deployment, 1).prefill_gpu_s)
    if left_gpu_s <= 0:
        return False
    per_group = most_sequences_per_group(deployment)
    if floor := settings.min_tokens_per_s_per_user:
        per_group = min(per_group, math.ceil(instance.tp * settings.output_len / floor / left_gpu_s))
    point = OperatingPoint(deployment, per_group * instance.dp)
    if point.decode_gpu_s > left_gpu_s:  # which spares a mixed step
        return False
    return point.request_gpu_s <= request_gpu_s


def _frontier(cheapest: list[Deployment], fitting: list[Deployment]) -> list[FrontierPoint]:
    """Cost against a user's speed, slowest first: over the batches of the cheapest, and of those made for speed.

    Those have one attention group, and there is one for each TP.
    """
    drawn = dict.fromkeys(cheapest)
    by_tp: dict[int, list[Deployment]] = {}
    for deployment in fitting:
        instance = deployment.decode.instance
        if deployment.colocated == fitting[0].colocated and instance.dp == 1:
            by_tp.setdefault(instance.tp, []).append(deployment)
    for group in by_tp.values():
        drawn[max(group, key=_top_speed)] = None

    points = []
    for deployment in drawn:
        keys = {key: value for key in SEARCHED_KEYS if (value := getattr(deployment.settings, key))}
        chosen = operating_point(deployment)
        for point in batch_curve(chosen):
            beaten_at_floor = point.batch == chosen.batch and deployment in cheapest[1:]
            if point.batch == (deployment.settings.batch or point.batch) and not beaten_at_floor:
                changes = {f"inference.{key}": value for key, value in (keys | {"batch": point.batch}).items()}
                speed = point.served_tokens_per_s_per_user
                points.append(FrontierPoint(changes, speed, point.usd_per_million_output, point.usd_per_request))
    frontier: list[FrontierPoint] = []
    for one in sorted(points, key=lambda one: (one.usd_per_request, -one.served_tokens_per_s_per_user)):
        if not frontier or one.served_tokens_per_s_per_user > frontier[-1].served_tokens_per_s_per_user:
            frontier.append(one)
    return frontier
