"""The layouts that a search has simulated, and the best of them: its incumbents."""

import math
from collections.abc import Hashable

from planner.sim.result import Result
from planner.spec.scenario import Scenario
from planner.studies.search.limits import Limits, time_then_memory, within

WIDTH_KEYS = ("dense_shard", "expert_shard", "expert_split")


def _family_of(scenario: Scenario) -> Hashable:
    """What the layouts have in common that differ only in their shard widths."""
    layout = [value for key, value in scenario.layout if key not in WIDTH_KEYS]
    training = scenario.training
    return *layout, training.micro_batch, training.recompute, training.recompute_layers


def _key_of(scenario: Scenario) -> tuple[Hashable, Hashable]:
    return _family_of(scenario), tuple(getattr(scenario.layout, key) for key in WIDTH_KEYS)


class Simulated:
    """Results of one job. Each scenario that is asked about must be legal, with its defaults filled in."""

    def __init__(self) -> None:
        self._results: dict[tuple[Hashable, Hashable], Result] = {}
        self._best_by_family: dict[Limits, dict[Hashable, Result]] = {}

    def add(self, result: Result) -> None:
        self._results.setdefault(_key_of(result.scenario), result)
        self._best_by_family.clear()

    def find(self, scenario: Scenario) -> Result | None:
        return self._results.get(_key_of(scenario))

    @property
    def results(self) -> list[Result]:
        return list(self._results.values())

    def ranked(self, limits: Limits) -> list[Result]:
        """Those within the limits, fastest first, and only the fastest of each family."""
        return list(self._ranking(limits).values())

    def time_s(self, limits: Limits, place: int = 1) -> float:
        """The step time in a place of that ranking, from 1 on. It is infinite while the place is empty."""
        ranked = self.ranked(limits)
        return ranked[place - 1].step.time_s if len(ranked) >= place else math.inf

    def ranks_family_of(self, scenario: Scenario, limits: Limits) -> bool:
        return _family_of(scenario) in self._ranking(limits)

    def _ranking(self, limits: Limits) -> dict[Hashable, Result]:
        if limits not in self._best_by_family:
            best: dict[Hashable, Result] = {}
            for (family, _), result in sorted(self._results.items(), key=lambda item: time_then_memory(item[1])):
                if within(result, limits):
                    best.setdefault(family, result)
            self._best_by_family[limits] = best
        return self._best_by_family[limits]
