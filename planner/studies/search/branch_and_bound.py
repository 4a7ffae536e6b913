"""Best-first branch and bound: take the most promising open node, and tighten its bounds or simulate it.

The incumbents are the best layouts simulated so far. Only bounds rule a layout out. How far each level's bounds
usually fall short decides no more than the order of the work, and which of the runners-up are looked at.
"""

import math
from collections.abc import Hashable, Iterable
from functools import cache
from itertools import islice

from planner.mesh.job import Job
from planner.sim.diagnostics.evidence import unmeasured
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.spec.loading.scenario import changed
from planner.spec.scenario import Scenario
from planner.spec.search import PROVEN_GAP
from planner.studies.common.budget import simulation_cost
from planner.studies.common.progress import StatusCallback
from planner.studies.search.frontier import Frontier, Place, Priority, Query
from planner.studies.search.limits import MEMORY, NO_LIMITS, TIME, Limits, needs, time_then_memory, within
from planner.studies.search.space import Branch, Family
from planner.studies.search.tree import FamilyNode, LayoutNode, Level, SearchTree, Siblings, WidthsNode
from planner.workload.legality import legal_job

# By level: a good layout's step time over its bound. A dive takes bounds for looser, and so goes down sooner.
USUAL_EXCESS = (1, 1.05, 1.04, 1.012, 1.01)
DIVE_EXCESS = (math.inf, 1.25, 1.15, 1.012, 1.01)
EXCESS_PER_STAGE = 0.001  # of the pipeline, whose stages also make a layout dearer to simulate
DEEP_PIPELINE = 40  # stages, beyond which the excess grows no more

MAX_BUDGET = 3000  # where the user gives none
NODES_BETWEEN_REPORTS = 200
NODES_PER_DIVE = 80
NODES_PER_RUNNER_UP = 60
NODES_FOR_THE_SMALLEST = 400
NODES_TO_SIFT = 400  # for those that are better measured
BUDGET_FOR_WIDTHS = 8  # to try other shard widths for the winner, once it is proven
WORTH_A_DIVE = 0.03  # the share of a step that a dive has to hope to save
BEYOND_DOUBT = 0.2  # a layout that takes this much longer than the winner would not be recommended in its place
ROUNDING = 1e-9


def _family_of(scenario: Scenario) -> Hashable:
    """What the layouts have in common that differ only in their shard widths."""
    layout, training = dict(scenario.layout), scenario.training
    for key in ("dense_shard", "expert_shard", "expert_split"):
        del layout[key]
    return *layout.values(), training.micro_batch, training.recompute, training.recompute_layers


def _key_of(scenario: Scenario) -> tuple[Hashable, Hashable]:
    layout = scenario.layout
    return _family_of(scenario), (layout.dense_shard, layout.expert_shard, layout.expert_split)


def _family_at(siblings: Siblings, index: int) -> Family:
    node = siblings.nodes[index]
    assert isinstance(node, FamilyNode | WidthsNode | LayoutNode), "a branch or a shape has many families"
    return node.family


def _by_excess(excess: tuple[float, ...]) -> Priority:
    return lambda siblings, bound: bound * excess[siblings.level] * _depth_excess(siblings)


def _depth_excess(siblings: Siblings) -> float:
    return 1 + EXCESS_PER_STAGE * min(siblings.pp, DEEP_PIPELINE)


def _shallow_first(siblings: Siblings, bound: float) -> float:
    return bound * DIVE_EXCESS[siblings.level] * _depth_excess(siblings) ** 2


def _deepest_first(siblings: Siblings, bound: float) -> float:
    """By level, and within a level by bound."""
    return math.atan(bound) - 2 * siblings.level


class BranchAndBound:
    """The simulations of one tree, which several queries share. An answer has at most one layout of each family.

    The `budget` is in simulations, as `simulation_cost` counts them. It does not bind before some layout will do.
    """

    def __init__(self, scenario: Scenario, tree: SearchTree, progress: StatusCallback) -> None:
        self.scenario = scenario
        self.tree = tree
        self.frontier = Frontier(tree)
        self.budget = scenario.search.budget or MAX_BUDGET
        self.target_gap = scenario.search.target_gap
        self.spent = 0
        self._results: dict[tuple[Hashable, Hashable], Result] = {}  # by family and shard widths
        self._progress = progress
        self._excesses: dict[bool, list[float]] = {False: [], True: []}  # over their bounds: without PP, and with it
        self._ranked: dict[Limits, list[Result]] = {}

    # What is known so far

    @property
    def results(self) -> list[Result]:
        return list(self._results.values())

    def incumbents(self, limits: Limits, top: int = 1) -> list[Result]:
        """The `top` fastest layouts within the limits that have been simulated."""
        if limits not in self._ranked:
            best_of_family: dict[Hashable, Result] = {}
            for result in sorted(self._results.values(), key=time_then_memory):
                if within(result, limits):
                    best_of_family.setdefault(_family_of(result.scenario), result)
            self._ranked[limits] = list(best_of_family.values())
        return self._ranked[limits][:top]

    def gap(self, limits: Limits, to_beat_s: float = math.inf) -> float:
        """The most by which a layout within the limits could be quicker, as a share of the best step or `to_beat_s`."""
        best_s = min(to_beat_s, self.time_of(limits, place=1))
        if math.isinf(best_s):
            return 0.0
        return max(0.0, 1 - self.frontier.least_time_s(limits) / best_s)

    def unexplored(self, limits: Limits) -> int:
        """The layouts that were not simulated, and whose bounds leave room for them to win."""
        return self.frontier.layouts_within(limits._replace(time_s=min(limits.time_s, self.time_of(limits, place=1))))

    def time_of(self, limits: Limits, place: int) -> float:
        """The step time of the incumbent in a place, from 1 on. It is infinite while there is none."""
        incumbents = self.incumbents(limits, place)
        return incumbents[-1].step.time_s if len(incumbents) == place else math.inf

    # Queries

    def start_from(self, branches: Iterable[Branch], limits: Limits) -> None:
        """Find a first incumbent among some branches."""
        wanted = set(branches)
        for siblings in [one for one in self.frontier.groups if one.level == Level.BRANCH]:
            for index, branch in enumerate(siblings.nodes):
                if siblings.is_open[index] and branch in wanted:
                    self.frontier.expand(siblings, index)
        self.dive(limits, from_level=Level.SHAPE)

    def dive(self, limits: Limits, from_level: Level = Level.FAMILY) -> None:
        """Look briefly for a good layout within the limits, among the open nodes of a level and those below it."""
        feasible_before = self.incumbents(limits)

        def cutoff(siblings: Siblings) -> float:
            if siblings.level < from_level or self.incumbents(limits) != feasible_before:
                return 0
            return self.time_of(limits, place=1) / max(DIVE_EXCESS[siblings.level], 1 + WORTH_A_DIVE)

        self._take(Query(limits, TIME, _shallow_first, cutoff), NODES_PER_DIVE)

    def dive_for_evidence(self, limits: Limits) -> None:
        """Look briefly for the best layout that has less about it than the winner that no run has measured."""
        (winner,) = self.incumbents(limits)
        doubts = len(winner.evidence.unmeasured)

        @cache
        def is_better_measured(family: Family) -> bool:
            return len(unmeasured(self.tree.space.job_of(family))) < doubts

        def cutoff(siblings: Siblings) -> float:
            ranked = self.incumbents(limits, top=len(self._results))
            found_s = [result.step.time_s for result in ranked if len(result.evidence.unmeasured) < doubts]
            to_beat_s = min([(1 + BEYOND_DOUBT) * winner.step.time_s, *found_s])
            return to_beat_s / max(USUAL_EXCESS[siblings.level], 1 + WORTH_A_DIVE) * (siblings.level >= Level.FAMILY)

        if doubts:
            nodes = islice(self.frontier.in_order(Query(limits, TIME, _shallow_first, cutoff)), NODES_TO_SIFT)
            wanted = (at for at in nodes if is_better_measured(_family_at(*at)))
            self._work_through(islice(wanted, NODES_PER_DIVE), limits)

    def find_fastest(self, limits: Limits, to_beat_s: float = math.inf) -> None:
        """All the work for a single winner, or to show that there is none that takes less than `to_beat_s`."""
        self.prove(limits, to_beat_s)
        self.improve(limits, top=1, to_beat_s=to_beat_s)
        self.spend_the_rest(limits, to_beat_s)

    def prove(self, limits: Limits, to_beat_s: float = math.inf) -> None:
        """Search until no layout can be quicker than the best so far, or than `to_beat_s`, by more than the gap."""
        self._close_gap(limits, max(PROVEN_GAP, self.target_gap), to_beat_s)

    def spend_the_rest(self, limits: Limits, to_beat_s: float = math.inf) -> None:
        """Go on to a smaller gap, if the user wants one."""
        if self.target_gap < PROVEN_GAP:
            self._close_gap(limits, self.target_gap, to_beat_s)

    def _close_gap(self, limits: Limits, gap: float, to_beat_s: float) -> None:
        def cutoff(_: Siblings) -> float:
            return (1 - gap) * (1 + ROUNDING) * min(to_beat_s, self.time_of(limits, place=1))

        self._take(Query(limits, TIME, _by_excess(USUAL_EXCESS), cutoff), needs_incumbent=math.isinf(to_beat_s))

    def improve(self, limits: Limits, top: int, to_beat_s: float = math.inf) -> None:
        """Look briefly at the nodes that are expected to be among the `top` fastest.

        Other shard widths of a layout that is listed already are tried only if they may well make it the winner.
        """
        stop_widths_at = self.spent + BUDGET_FOR_WIDTHS

        def cutoff(siblings: Siblings) -> float:
            to_enter_s = self.time_of(limits, place=top)
            if siblings.level >= Level.WIDTHS and self._is_listed(_family_at(siblings, 0), limits):
                to_enter_s = self.time_of(limits, place=1) * (top == 1 and self.spent < stop_widths_at)
            least_seen = min(self._excesses[siblings.pp > 1], default=1)
            return min(to_enter_s, to_beat_s) / max(least_seen, excess[siblings.level] * _depth_excess(siblings))

        for excess in (DIVE_EXCESS, USUAL_EXCESS):
            self._take(Query(limits, TIME, _by_excess(excess), cutoff), NODES_PER_RUNNER_UP * top)

    def find_feasible(self, limits: Limits) -> bool:
        """Search until some layout is within the limits, and say whether one is."""

        def cutoff(_: Siblings) -> float:
            return 0 if self.incumbents(limits) else math.inf

        if math.isfinite(limits.time_s):
            query = Query(limits, TIME, _by_excess((1, *DIVE_EXCESS[1:])), cutoff)
        else:
            query = Query(limits, MEMORY, _deepest_first, cutoff)
        self._take(query, needs_incumbent=True)
        return bool(self.incumbents(limits))

    def find_smallest(self) -> Result | None:
        """Search for the layout that needs least memory, whether or not it fits."""

        def cutoff(_: Siblings) -> float:
            return min((result.memory.needed_gib for result in self._results.values()), default=math.inf)

        self.find_feasible(NO_LIMITS)
        self._take(Query(NO_LIMITS, MEMORY, _by_excess((1.3, 1.2, 1.05, 1, 1)), cutoff), NODES_FOR_THE_SMALLEST)
        return min(self.results, key=needs, default=None)

    def _is_listed(self, family: Family, limits: Limits) -> bool:
        key = _family_of(self.tree.space.job_of(family).scenario)
        return any(ours == key and within(result, limits) for (ours, _), result in self._results.items())

    # The work

    def _take(self, query: Query, most_nodes: int | None = None, needs_incumbent: bool = False) -> None:
        self._work_through(islice(self.frontier.in_order(query), most_nodes), query.limits, needs_incumbent)

    def _work_through(self, nodes: Iterable[Place], limits: Limits, needs_incumbent: bool = False) -> None:
        """With `needs_incumbent`, the user's budget does not end the work while no layout is within the limits."""
        for taken, (siblings, index) in enumerate(nodes, start=1):
            may_overspend = needs_incumbent and not self.incumbents(limits)
            if self.spent >= (max(self.budget, MAX_BUDGET) if may_overspend else self.budget):
                return
            node = siblings.nodes[index]
            if isinstance(node, LayoutNode):
                result = self.offer(self.job_of(node))
                self._excesses[siblings.pp > 1].append(result.step.time_s / siblings.bounds[TIME, index])
                siblings.is_open[index] = False
            else:
                self.frontier.expand(siblings, index)
            if isinstance(node, LayoutNode) or taken % NODES_BETWEEN_REPORTS == 0:
                self._report()

    def job_of(self, node: LayoutNode) -> Job:
        """With the layout written into its scenario, so that it can be saved."""
        scenario = changed(self.scenario, node.family.overrides(node.widths))
        return self.tree.space.as_launched(legal_job(scenario))

    def offer(self, job: Job, is_free: bool = False) -> Result:
        """Simulate a layout, from the tree or not, unless that has been done. It then competes."""
        key = _key_of(job.scenario)
        if key not in self._results:
            self.add(simulate(job.scenario))
            self.spent += 0 if is_free else simulation_cost(self._results[key])
        return self._results[key]

    def add(self, result: Result) -> None:
        """A layout that was simulated elsewhere competes too."""
        self._results.setdefault(_key_of(result.scenario), result)
        self._ranked.clear()

    def adopt(self, other: "BranchAndBound") -> None:
        """Count what another tree of the same space has screened and simulated."""
        for result in other.results:
            self.add(result)
        self.tree.screened = max(self.tree.screened, other.tree.screened)

    def _report(self) -> None:
        limits = self.tree.limits
        status = f"{self.scenario.cluster.gpus:,} GPUs: {len(self._results):,} simulated"
        if self.incumbents(limits):
            status += f", best so far {self.time_of(limits, place=1):.3g} s, gap {self.gap(limits):.1%}"
        self._progress(status)
