"""One job or two, with one key changed in some of them: the figures that are compared, and the winner."""

from dataclasses import dataclass
from typing import Any

from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.loading.scenario import changed
from planner.studies.assumptions.result import SIDES, TIE, Side, usd_per_billion_tokens


@dataclass(frozen=True)
class Trial:
    """The result of each job, in order. With two, the figures are the second's over the first's."""

    results: tuple[Result, ...]

    def at(self, key: str, value: Any, jobs: tuple[int, ...]) -> "Trial":
        """The same with a key set in the jobs of these numbers. An illegal value raises `ScenarioError`."""
        results = list(self.results)
        for job in jobs:
            results[job] = simulate(changed(results[job].scenario, {key: value}))
        return Trial(tuple(results))

    @property
    def cost(self) -> float:
        return _alone_or_ratio([usd_per_billion_tokens(result) for result in self.results])

    @property
    def step(self) -> float:
        return _alone_or_ratio([result.step.time_s for result in self.results])

    @property
    def winner(self) -> Side | None:
        """Of two jobs, the only one that fits, or else the one whose token costs less. One job has no winner."""
        if len(self.results) == 1:
            return None
        first, second = self.results
        if first.fits != second.fits:
            return SIDES[0] if first.fits else SIDES[1]
        if abs(self.cost - 1) < TIE:
            return None
        return SIDES[0] if self.cost > 1 else SIDES[1]

    def effects_from(self, baseline: "Trial") -> tuple[float, float]:
        """The changes of the cost and of the step: as shares of one job's, or as differences of two jobs' ratios."""
        if len(self.results) == 1:
            return self.cost / baseline.cost - 1, self.step / baseline.step - 1
        return self.cost - baseline.cost, self.step - baseline.step

    def reverses(self, baseline: "Trial") -> bool:
        return None not in (self.winner, baseline.winner) and self.winner != baseline.winner


def _alone_or_ratio(figures: list[float]) -> float:
    if len(figures) == 1:
        return figures[0]
    return figures[1] / figures[0]
