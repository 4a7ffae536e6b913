"""The fewest GPUs, in whole nodes, that fit a job and meet its targets."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, product
from typing import Any, NamedTuple

from planner.files.errors import ScenarioError, either
from planner.mesh.mesh import min_gpus
from planner.sim.result import Result
from planner.sim.summary import DAY_S
from planner.spec.loading.scenario import Source
from planner.spec.scenario import MAX_GPUS, MESH_DEGREES, Scenario, split_by
from planner.spec.values import check, divisors, real
from planner.studies.common.progress import StatusCallback
from planner.studies.search.branch_and_bound import BranchAndBound
from planner.studies.search.limits import Limits
from planner.studies.search.notes import answer_notes, offload_notes
from planner.studies.search.problem import SearchProblem
from planner.studies.search.result import Sizing, SizingInterrupted
from planner.studies.search.space import DEFAULT_MAX_PP

CHEAPER_DOUBLINGS = 3  # beyond the answer, in which a cheaper count is looked for


class _Counts(NamedTuple):
    """The layouts that `Sizing` reports, the GPU counts that may be better, and the largest gap."""

    result: Result | None
    smallest_fit: Result | None
    cheapest: Result | None
    doubtful: set[int]
    gap: float


def size(
    source: Source | Scenario,
    overrides: Mapping[str, Any] | None = None,
    *,
    days: float | None = None,
    optimizer_time_s: float | None = None,
    progress: StatusCallback | None = None,
) -> Sizing:
    """Choose `cluster.gpus` and, as `search` does, the layout. `days` is for `training.tokens`, with no failures.

    Ctrl-C raises a `KeyboardInterrupt` whose `found` is the answer so far, once some count fits.
    """
    days = _checked_target("days", days)
    optimizer_time_s = _checked_target("optimizer_time_s", optimizer_time_s)
    problem = SearchProblem(source, overrides, progress, chooses_gpus=True)
    sizers = [_Sizer(one) for one in problem.with_each_offload]
    sizers[0].check_some_count_is_legal()
    targets = Limits(
        memory_gib=problem.limits.memory_gib,
        time_s=_step_limit_s(problem.scenario, days),
        update_s=optimizer_time_s or math.inf,
    )
    try:
        counts = _counts(sizers, problem.limits, targets)
    except KeyboardInterrupt:
        counts = _counts_so_far(sizers, problem.limits, targets)
        if counts.smallest_fit is None:
            raise
        raise SizingInterrupted(_answer(problem, counts, days, optimizer_time_s, interrupted=True)) from None
    return _answer(problem, counts, days, optimizer_time_s, interrupted=False)


def _counts(sizers: list["_Sizer"], memory_only: Limits, targets: Limits) -> _Counts:
    fitting = {sizer: found for sizer in sizers if (found := sizer.fewest(memory_only))}
    meeting = fitting
    if targets != memory_only:
        meeting = {sizer: found for sizer, fit in fitting.items() if (found := sizer.fewest(targets, _gpus(fit)))}
    smallest_fit, result = _on_fewest_gpus(fitting.values()), _on_fewest_gpus(meeting.values())
    doubtful = {count for sizer in sizers for count in sizer.unsettled}
    cheapest = min((sizer.cheapest(found, targets) for sizer, found in meeting.items()), key=_gpu_seconds, default=None)
    return _Counts(result, smallest_fit, cheapest, doubtful, max(sizer.gap for sizer in sizers))


def _counts_so_far(sizers: list["_Sizer"], memory_only: Limits, targets: Limits) -> _Counts:
    """From all that has been simulated."""
    solvers = [solver for sizer in sizers for solver in sizer.solvers]
    fitting = [result for solver in solvers for result in solver.simulated.ranked(memory_only)]
    meeting = [result for solver in solvers for result in solver.simulated.ranked(targets)]
    result, smallest_fit = _on_fewest_gpus(meeting), _on_fewest_gpus(fitting)
    gap = 0.0
    for found, limits in ((result, targets), (smallest_fit, memory_only)):
        if found:
            least_s = min(sizer.least_time_s(_gpus(found), limits) for sizer in sizers)
            gap = max(gap, 1 - least_s / found.step.time_s)
    doubtful = {count for sizer in sizers for count in sizer.worth_trying(targets) if count not in sizer.ruled_out}
    return _Counts(result, smallest_fit, min(meeting, key=_gpu_seconds, default=None), doubtful, gap)


def _answer(
    problem: SearchProblem, counts: _Counts, days: float | None, optimizer_time_s: float | None, interrupted: bool
) -> Sizing:
    result, smallest_fit, cheapest, doubtful, gap = counts
    unsettled = sorted(count for count in doubtful if result is None or count < _gpus(result))
    notes = [] if interrupted else _count_notes(problem, unsettled, result, smallest_fit)
    if problem.changes:
        notes.append(f"Changed for {problem.scenario.stack.supports.limits_of}: {'; '.join(problem.changes)}.")
    if not interrupted:
        notes += offload_notes(problem.with_each_offload)
    notes += answer_notes(problem, result)

    layout = problem.own_layout
    if layout is None and smallest_fit:
        layout = smallest_fit.scenario.layout
    smallest_mesh = None
    mesh_degrees = {}
    if layout:
        smallest_mesh = min_gpus(layout)
        mesh_degrees = split_by(dict(layout), MESH_DEGREES)

    return Sizing(
        scenario=problem.scenario,
        days=days,
        optimizer_time_s=optimizer_time_s,
        result=result,
        smallest_mesh=smallest_mesh,
        mesh_degrees=mesh_degrees,
        smallest_fit=smallest_fit,
        cheapest=cheapest,
        notes=notes,
        gap=gap,
        unsettled=unsettled,
        interrupted=interrupted,
    )


def _checked_target(name: str, value: float | None) -> float | None:
    if value is None:
        return None
    checked: float = check(name, value, real(1e-6, 1e6))
    return checked


def _step_limit_s(scenario: Scenario, days: float | None) -> float:
    """The longest step that finishes the run in `days`."""
    if days is None:
        return math.inf
    steps = scenario.training.steps
    if steps is None:
        raise ScenarioError(f"days = {days:g}: needs training.tokens. Add --tokens 1T, or the run's real total.")
    return days * DAY_S / steps


def _gpus(result: Result) -> int:
    return result.scenario.cluster.gpus


def _gpu_seconds(result: Result) -> float:
    return _gpus(result) * result.step.time_s


def _on_fewest_gpus(results: Iterable[Result]) -> Result | None:
    return min(results, key=lambda result: (_gpus(result), result.step.time_s), default=None)


def _gpu_counts(scenario: Scenario) -> list[int]:
    """Every GPU count that fills whole nodes and is some tp·cp·dp·pp. Not all of them are legal."""
    among = scenario.search.among
    max_stages = scenario.model.layers + 2  # the embedding and the head can each be a stage
    tps = among("tp", divisors(scenario.model.heads))
    cps = among("cp", divisors(max(1, scenario.training.seq_len // 2)))
    dps = divisors(scenario.training.global_batch)
    pps = among("pp", range(1, max_stages + 1), DEFAULT_MAX_PP)
    counts = {1}
    for degrees in (tps, cps, dps, pps):
        counts = {count * degree for count, degree in product(counts, degrees) if count * degree <= MAX_GPUS}
    return sorted(count for count in counts if count % scenario.system.gpus_per_node == 0)


def _power_of_two_factor(count: int) -> int:
    """The largest power of two that divides `count`."""
    return count & -count


class _Sizer:
    """The search over GPU counts.

    A count can fail between two that work, so it cannot bisect. It skips only the counts that the job's total memory
    or work rules out.
    """

    def __init__(self, problem: SearchProblem) -> None:
        self.problem = problem
        self.counts = _gpu_counts(problem.scenario)
        self.totals = problem.loads.totals
        # The counts on which `fewest` last found no layout, though their lower bounds leave room for one.
        self.unsettled: set[int] = set()
        self.gap = 0.0
        """The largest so far, of the searches for a count's best layout."""
        self.ruled_out: set[int] = set()
        self.solvers: list[BranchAndBound] = []
        """Those that have a layout, and the one at work."""

    def check_some_count_is_legal(self) -> None:
        problem = self.problem
        if any(problem.has_layouts(count) for count in self.counts):
            return
        remedy = "Try another training.global_batch"
        if problem.pins:
            remedy = f"Free {either(problem.pins)}"
        model = problem.scenario.model.name
        raise ScenarioError(f"No layout of {model} is legal on any whole number of nodes. {remedy}.")

    def worth_trying(self, limits: Limits) -> list[int]:
        at_least = max(math.floor(total / limit) for total, limit in zip(self.totals, limits, strict=True))
        return [count for count in self.counts if count >= at_least]

    def least_time_s(self, count: int, limits: Limits) -> float:
        """From the work so far, a bound on the step of the layouts on a count that have not been simulated."""
        bounds_s = [self.totals.time_s / count]
        for solver in self.solvers:
            if solver.scenario.cluster.gpus == count and solver.tree.limits.update_s >= limits.update_s:
                bounds_s.append(min(solver.frontier.least_time_s(limits), solver.tree.limits.time_s))
        return max(bounds_s)

    def fewest(self, limits: Limits, at_least: int = 0) -> Result | None:
        """The best layout on the fewest GPUs that meet the limits.

        One count in each doubling is tried until one works, and then every count below that one.
        """
        self.unsettled = set()
        counts = [count for count in self.worth_trying(limits) if count >= at_least]

        solver = self._first_feasible(self._roundest(counts), limits)
        if solver is None:
            return None
        smaller_counts = [count for count in counts if count < solver.scenario.cluster.gpus]
        solver = self._first_feasible(smaller_counts, limits) or solver
        solver.spent = 0  # any layout would do to show that the count works, so the budget is for finding a good one
        solver.find_fastest(limits)
        self.gap = max(self.gap, solver.gap(limits))
        return solver.simulated.ranked(limits)[0]

    def cheapest(self, fewest: Result, limits: Limits) -> Result:
        """The layout with the fewest GPU-hours, on `fewest`'s count or in the next doublings while they save any."""
        max_gpus = _gpus(fewest) * 2**CHEAPER_DOUBLINGS
        larger_counts = [count for count in self.counts if _gpus(fewest) < count <= max_gpus]
        best = fewest
        for count in self._roundest(larger_counts):
            break_even_s = best.step.time_s * _gpus(best) / count
            cheaper = limits._replace(time_s=min(limits.time_s, break_even_s))
            solver = self._solver(count, cheaper)
            solver.find_fastest(cheaper, to_beat_s=break_even_s)
            self.gap = max(self.gap, solver.gap(cheaper, to_beat_s=break_even_s))
            if found := solver.simulated.ranked(cheaper):
                best = found[0]
            elif count >= 2 * _gpus(best):
                break
        return best

    def _roundest(self, counts: Iterable[int]) -> Iterator[int]:
        """In each doubling, the legal count with most factors of two, which has the most layouts."""
        for _, doubling in groupby(counts, key=int.bit_length):
            for count in sorted(doubling, key=_power_of_two_factor, reverse=True):
                if self.problem.has_layouts(count):
                    yield count
                    break

    def _first_feasible(self, counts: Iterable[int], limits: Limits) -> BranchAndBound | None:
        """The solver of the first count on which some layout is found to be within the limits."""
        for count in counts:
            solver = self._solver(count, limits)
            if solver.find_feasible(limits):
                return solver
            (self.unsettled if solver.unexplored(limits) else self.ruled_out).add(count)
        return None

    def _solver(self, count: int, limits: Limits) -> BranchAndBound:
        solver = self.problem.solver(count, limits)
        self.solvers = [*(one for one in self.solvers if one.simulated.ranked(one.tree.limits)), solver]
        return solver


def _count_notes(
    problem: SearchProblem, unsettled: list[int], result: Result | None, smallest_fit: Result | None
) -> list[str]:
    """Notes on the GPU counts: that none will do, and which of those under the answer are unsettled."""
    notes = []
    if result is None:
        outcome = "meets the targets" if smallest_fit else "fits"
        batch = problem.scenario.training.global_batch
        notes.append(f"No GPU count {outcome}, in any doubling over which a batch of {batch:,} sequences can spread.")
    if unsettled:
        counts = either(f"{count:,}" for count in unsettled)
        notes.append(f"No layout was found on {counts} GPUs, but bounds do not rule one out; --budget tries more.")
    return notes
