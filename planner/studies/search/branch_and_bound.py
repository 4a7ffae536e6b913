"""Simulating the most promising candidates, until the budget is spent or no bound leaves room for a better one."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from planner.mesh.job import legal_job
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.loading.scenario import changed
from planner.spec.scenario import Scenario
from planner.spec.search import KEYS
from planner.studies.common.budget import effort
from planner.studies.common.progress import StatusCallback
from planner.studies.frameworks.support import obstacles
from planner.studies.search.bounds.resource_loads import Array
from planner.studies.search.screen import AXES, MEMORY, TIME, UPDATE, Candidates, Limits
from planner.studies.search.surrogate import Surrogate

POOL, POOL_EACH = 3000, 60  # the candidates that are weighed closely: in all, and of each kind of pipeline
PICKS = 8  # from one pool
WORTHWHILE = 0.003  # of a step's time
SHALLOW = 0.01  # of promise, for each doubling of a pipeline's chunks

Indices = NDArray[np.intp]
Open = Callable[[Indices | None], Indices]


def needs(result: Result) -> Limits:
    return Limits(result.memory.needed_gib, result.step.time_s, result.optimizer.time_s)


def within(result: Result, limits: Limits) -> bool:
    return all(need <= limit for need, limit in zip(needs(result), limits, strict=True))


class BranchAndBound:
    """The simulations of one set of candidates. Layouts that differ only in their shard widths are one family."""

    def __init__(self, scenario: Scenario, candidates: Candidates, progress: StatusCallback) -> None:
        self.scenario, self.all, self.progress = scenario, candidates, progress
        self.gaps, self.spent = Surrogate(candidates.values), 0
        self.results: dict[int, Result] = {}
        self.closed = np.zeros(candidates.codes.shape[1], bool)  # simulated, or found to be beyond the stack
        pp, vpp = (np.log2(candidates.values[axis])[candidates.codes[AXES.index(axis)]] for axis in ("pp", "vpp"))
        self.depth: Array = pp + vpp
        sizes = [max(1, len(candidates.values[axis])) for axis in AXES[:-2]]
        self.families: Indices = np.ravel_multi_index(tuple(candidates.codes[:-2]), sizes)

    def scenario_of(self, index: int) -> Scenario:
        return changed(self.scenario, {KEYS[axis]: value for axis, value in self.all.settings(index).items()})

    def _attempt(self, index: int) -> None:
        """A layout that the stack cannot run takes with it those that differ only where its obstacle does not lie."""
        barred = self.scenario.stack.supports.limits_of and obstacles(legal_job(self.scenario_of(index)))
        if not barred:
            self.simulate(index)
            return
        free = (
            ("schedule", "vpp", "micro_batch") if barred[0].key.endswith("_shard") else ("dense_shard", "expert_shard")
        )
        rows = [row for row, axis in enumerate(AXES) if axis not in (*free, "recompute")]
        self.closed |= (self.all.codes[rows] == self.all.codes[rows, index, None]).all(axis=0)

    def simulate(self, index: int) -> Result:
        result = self.results[index] = simulate(self.scenario_of(index))
        self.closed[index] = True
        self.gaps.learn(self.all.codes[:, index], np.array(needs(result)) / self.all.bounds[:, index])
        self.spent += effort(result)
        self.progress(f"{self.scenario.cluster.gpus:,} GPUs: {len(self.results):,} layouts simulated")
        return result

    def _leaders(self, limits: Limits) -> list[int]:
        """The fastest of each family that is within the limits, best first."""
        good = [index for index, result in self.results.items() if within(result, limits)]
        families: dict[int, int] = {}
        for index in sorted(good, key=lambda i: (self.results[i].step.time_s, self.results[i].memory.needed_gib)):
            families.setdefault(self.families[index], index)
        return list(families.values())

    def best(self, limits: Limits, top: int = 1) -> list[Result]:
        return [self.results[index] for index in self._leaders(limits)[:top]]

    def open(self, limits: Limits, top: int = 1, among: Indices | None = None) -> Indices:
        """The candidates whose bounds leave room for them to enter the top."""
        if len(best := self.best(limits, top)) == top:
            limits = limits._replace(time_s=best[-1].step.time_s)
        among = np.arange(len(self.families)) if among is None else among
        among = among[(self.all.bounds[:, among] <= np.array(limits)[:, None]).all(axis=0)]
        return among[~self.closed[among]]

    def _promise(self, which: Indices, gaps: Array, limits: Limits, aim: int) -> Array:
        """The log of what to hope for, marked up where the layout is likely to be over a limit."""
        hoped = np.log(self.all.bounds[:, which]) + gaps
        over = sum(np.maximum(hoped[i] - math.log(limits[i]), 0) for i in (MEMORY, UPDATE))
        promise: Array = hoped[aim] + 20 * over + 0.05 * np.greater(over, 0)
        return promise

    def _pool(self, which: Indices, limits: Limits, aim: int) -> Indices:
        codes = self.all.codes[:, which]
        order = np.argsort(self._promise(which, self.gaps.rough(codes), limits, aim))
        pp, sharding, schedule = codes[[AXES.index(axis) for axis in ("pp", "sharding", "schedule")]]
        kinds = (pp * 64 + sharding * 8 + schedule)[order]
        by_kind = np.argsort(kinds, kind="stable")
        place = np.arange(len(order)) - np.searchsorted(kinds[by_kind], kinds[by_kind])
        return which[np.union1d(order[:POOL], order[by_kind[place < POOL_EACH]])]

    def _pursue(self, limits: Limits, aim: int, budget: float, open_: Open, more: float = 0) -> None:
        """`more` is spent beyond the budget, on shallow pipelines first, while a layout is likely within the limits."""
        stop, left = self.spent + budget + more, open_(None)
        while self.spent < stop and len(left := open_(left)):
            pool = self._pool(left, limits, aim)
            codes, covariances = self.all.codes[:, pool], list[Array]()
            for _ in range(max(PICKS, len(self.results) // 8)):
                still = np.isin(pool, open_(pool))
                if self.spent >= stop or not still.any():
                    break
                covariances += [self.gaps.covariance(one, codes) for one in self.gaps.seen[len(covariances) :]]
                gaps = self.gaps.hopeful(covariances)
                promise = self._promise(pool, gaps, limits, aim) + bool(more) * SHALLOW * self.depth[pool]
                if self.spent >= stop - more:
                    still &= (self.all.bounds[:, pool] * np.exp(gaps) <= np.array(limits)[:, None]).all(axis=0)
                    if not still.any():
                        return
                if aim == TIME and (leaders := self._leaders(limits)):  # a known family must promise a new winner
                    to_beat = math.log(self.results[leaders[0]].step.time_s) - WORTHWHILE
                    promise[np.isin(self.families[pool], self.families[leaders]) & (promise > to_beat)] += 0.05
                self._attempt(int(pool[np.where(still, promise, np.inf).argmin()]))

    def fastest(self, limits: Limits, budget: float, top: int = 1) -> list[Result]:
        self._pursue(limits, TIME, budget, lambda among: self.open(limits, top, among))
        return self.best(limits, top)

    def any_within(self, limits: Limits, budget: float, more: float = 0) -> bool:
        """Stop at the first layout that is within the limits. With no limit on time, try the smallest first."""
        aim = TIME if math.isfinite(limits.time_s) else UPDATE if math.isfinite(limits.update_s) else MEMORY
        self._pursue(
            limits, aim, budget, lambda among: self.open(limits, 1, among)[: 0 if self.best(limits) else None], more
        )
        return bool(self.best(limits))

    def smallest(self, budget: float) -> Result | None:
        """The layout that needs least memory, whether or not it fits."""

        def smaller(among: Indices | None) -> Indices:
            least = min((result.memory.needed_gib for result in self.results.values()), default=math.inf)
            return self.open(Limits(least), len(self.results) + 1, among)

        self._pursue(Limits(math.inf), MEMORY, budget, smaller)
        return min(self.results.values(), key=needs, default=None)
