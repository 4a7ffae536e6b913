"""The fewest GPUs, in whole nodes, that fit a job and meet its targets."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from planner.files.errors import ScenarioError, either
from planner.mesh.mesh import min_gpus
from planner.sim.result import Result
from planner.sim.summary import DAY_S
from planner.spec.loading.scenario import Source
from planner.spec.scenario import MAX_GPUS, MESH_DEGREES, Scenario, split_by
from planner.spec.values import check, divisors, real
from planner.studies.common.progress import StatusCallback
from planner.studies.search.branch_and_bound import BranchAndBound
from planner.studies.search.problem import SearchProblem
from planner.studies.search.result import Sizing
from planner.studies.search.screen import Limits
from planner.studies.search.space import MOST_PP

PROBE_SHARE, FINAL_SHARE = 0.15, 0.4  # of the budget: to see whether a count will do, and to lay it out well
CHEAPER_DOUBLINGS = 3  # beyond the answer, in which a cheaper count is looked for


def _counts(scenario: Scenario) -> list[int]:
    """Every whole number of nodes that is some tp·cp·dp·pp. Not all of them are legal."""
    training, among, counts = scenario.training, scenario.search.among, {1}
    for factors in (
        among("tp", divisors(scenario.model.heads)),
        among("cp", divisors(max(1, training.seq_len // 2))),
        divisors(training.global_batch),
        among("pp", range(1, scenario.model.layers + 3), MOST_PP),
    ):
        counts = {count * factor for count in counts for factor in factors if count * factor <= MAX_GPUS}
    return sorted(count for count in counts if count % scenario.system.gpus_per_node == 0)


class _Sizer:
    """A count can fail between two that work, so none is skipped that the totals do not rule out."""

    def __init__(self, explorer: SearchProblem) -> None:
        self.explorer, self.budget = explorer, explorer.scenario.search.budget
        self.counts, self.totals = _counts(explorer.scenario), explorer.tables.totals()
        self.unsettled: set[int] = set()  # no layout was found on them, but their bounds leave room for one

    def _roundest(self, counts: Iterable[int]) -> Iterable[int]:
        """In each doubling, the legal count with most factors of two, which has the most layouts."""
        for _, octave in groupby(counts, key=int.bit_length):
            with suppress(StopIteration):
                yield next(filter(self.explorer.is_legal, sorted(octave, key=lambda count: -(count & -count))))

    def _first(self, counts: Iterable[int], limits: Limits) -> BranchAndBound | None:
        for count in counts:
            if (hunt := self.explorer.hunt(count, limits)).any_within(limits, self.budget * PROBE_SHARE, self.budget):
                return hunt
            if len(hunt.open(limits)):
                self.unsettled.add(count)
        return None

    def fewest(self, limits: Limits, least: int = 0) -> Result | None:
        least = max(least, *(math.floor(total / limit) for total, limit in zip(self.totals, limits, strict=True)))
        counts, self.unsettled = [count for count in self.counts if count >= least], set()
        enough = self._first(self._roundest(counts), limits)
        if enough is None:
            return None
        hunt = self._first((count for count in counts if count < enough.scenario.cluster.gpus), limits) or enough
        return hunt.fastest(limits, self.budget * FINAL_SHARE)[0]

    def cheapest(self, best: Result, limits: Limits) -> Result:
        gpus = best.scenario.cluster.gpus
        for count in self._roundest(count for count in self.counts if gpus < count <= gpus << CHEAPER_DOUBLINGS):
            cheaper = limits._replace(time_s=min(limits.time_s, best.step.time_s * best.scenario.cluster.gpus / count))
            found = self.explorer.hunt(count, cheaper).fastest(cheaper, self.budget * FINAL_SHARE)
            if not found and count >= 2 * best.scenario.cluster.gpus:
                break
            best = [*found, best][0]
        return best


def _step_limit_s(scenario: Scenario, days: float) -> float:
    if (steps := scenario.training.steps) is None:
        raise ScenarioError(f"days = {days:g}: needs training.tokens. Add --tokens 1T, or the run's real total.")
    return days * DAY_S / steps


def size(
    source: Source | Scenario,
    overrides: Mapping[str, Any] | None = None,
    *,
    days: float | None = None,
    optimizer_time_s: float | None = None,
    progress: StatusCallback | None = None,
) -> Sizing:
    """Choose `cluster.gpus` and, as `search` does, the layout. `days` is for `training.tokens`, with no failures."""
    days, optimizer_time_s = (
        None if value is None else check(key, value, real(1e-6, 1e6))
        for key, value in (("days", days), ("optimizer_time_s", optimizer_time_s))
    )
    explorer = SearchProblem(source, overrides, progress, any_count=True)
    scenario, sizer = explorer.scenario, _Sizer(explorer)
    if not any(map(explorer.is_legal, sizer.counts)):
        remedy = f"Free {either(explorer.pins)}" if explorer.pins else "Try another training.global_batch"
        raise ScenarioError(f"No layout of {scenario.model.name} is legal on any whole number of nodes. {remedy}.")
    fitting = Limits(explorer.memory_gib)
    targets = Limits(
        explorer.memory_gib, _step_limit_s(scenario, days) if days else math.inf, optimizer_time_s or math.inf
    )
    result = smallest = sizer.fewest(fitting)
    if smallest and targets != fitting:
        result = sizer.fewest(targets, smallest.scenario.cluster.gpus)
    notes = list(explorer.notes(result))
    if unsettled := sorted(n for n in sizer.unsettled if not result or n < result.scenario.cluster.gpus):
        counts = either(f"{count:,}" for count in unsettled)
        notes.insert(0, f"No layout was found on {counts} GPUs, but bounds do not rule one out; --budget tries more.")
    if result is None:
        what, batch = "meets the targets" if smallest else "fits", scenario.training.global_batch
        notes.insert(0, f"No GPU count {what}, in any doubling over which a batch of {batch:,} sequences can spread.")
    degrees = explorer.own_layout or (smallest and smallest.scenario.layout)
    return Sizing(
        scenario=scenario,
        days=days,
        optimizer_time_s=optimizer_time_s,
        result=result,
        smallest_mesh=min_gpus(degrees) if degrees else None,
        mesh_degrees=split_by(dict(degrees), MESH_DEGREES) if degrees else {},
        smallest_fit=smallest,
        cheapest=result and sizer.cheapest(result, targets),
        notes=notes,
    )
