"""One candidate as a product: its cheapest deployment at the speed floor, and at a lower and a higher one."""

from collections.abc import Collection

from planner.spec.loading.scenario import changed
from planner.spec.scenario import Scenario
from planner.studies.decision.result import Service
from planner.studies.serving.edge import FLOOR_KEY, LARGER_FLOOR_CHANGE
from planner.studies.serving.search import search_scenario


def serve(scenario: Scenario, held: Collection[str]) -> Service:
    """The search keeps those of its keys that are in `held`."""
    at_floors: dict[float, float | None] = {}
    if floor := scenario.inference.min_tokens_per_s_per_user:
        for other in (floor * (1 - LARGER_FLOOR_CHANGE), floor * (1 + LARGER_FLOOR_CHANGE)):
            best = search_scenario(changed(scenario, {FLOOR_KEY: other}), held, top=1).best
            at_floors[other] = Service(best[0], {}).usd_per_million_tokens if best else None
    return Service(search_scenario(scenario, held, top=1).featured, at_floors)
