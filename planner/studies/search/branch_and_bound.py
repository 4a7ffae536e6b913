"""Best-first branch and bound: take the most promising open node, and tighten its bounds or simulate it."""

import math
from collections.abc import Iterable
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
from planner.studies.search import order
from planner.studies.search.frontier import Frontier, Place, Query
from planner.studies.search.limits import MEMORY, NO_LIMITS, TIME, Limits, needs
from planner.studies.search.simulated import Simulated
from planner.studies.search.space import Branch, Family
from planner.studies.search.tree import FamilyNode, LayoutNode, Level, SearchTree, Siblings, WidthsNode
from planner.workload.legality import legal_job

MAX_BUDGET = 3000  # where the user gives none
ROUNDING = 1e-9
NODES_BETWEEN_REPORTS = 200
SIMULATIONS_BETWEEN_REPORTS = 5  # unless one is the best so far

# The effort on what need not be proven
NODES_PER_DIVE = 80
NODES_PER_RUNNER_UP = 60
NODES_FOR_THE_SMALLEST = 400
NODES_TO_SIFT = 400  # for those that are better measured
BUDGET_FOR_WIDTHS = 8  # to try other shard widths for the winner
WORTH_A_DIVE = 0.03  # the share of a step that a dive has to hope to save
BEYOND_DOUBT = 0.2  # a layout that takes this much longer than the winner is not worth recommending in its place

NOTHING = 0.0  # as a cutoff


def _family_at(siblings: Siblings, index: int) -> Family:
    node = siblings.nodes[index]
    assert isinstance(node, FamilyNode | WidthsNode | LayoutNode), "a branch or a shape has many families"
    return node.family


class BranchAndBound:
    """The work on one tree, which several queries share.

    The `budget` is in simulations, as `simulation_cost` counts them. It does not bind before some layout will do.
    """

    def __init__(self, scenario: Scenario, tree: SearchTree, progress: StatusCallback) -> None:
        self.scenario = scenario
        self.tree = tree
        self.frontier = Frontier(tree)
        self.simulated = Simulated()
        self.budget = scenario.search.budget or MAX_BUDGET
        self.spent = 0
        self._progress = progress
        self._excesses: dict[bool, list[float]] = {False: [], True: []}  # over their bounds: without PP, and with it
        self._family_excess: dict[Family, float] = {}

    # What is known so far

    def gap(self, limits: Limits, to_beat_s: float = math.inf) -> float:
        """The most by which a layout within the limits could be quicker, as a share of the best step or `to_beat_s`."""
        best_s = min(to_beat_s, self.simulated.time_s(limits))
        if math.isinf(best_s):
            return 0.0
        return max(0.0, 1 - self.frontier.least_time_s(limits) / best_s)

    def unexplored(self, limits: Limits) -> int:
        """The layouts that were not simulated, and whose bounds leave room for them to win."""
        return self.frontier.layouts_within(limits._replace(time_s=min(limits.time_s, self.simulated.time_s(limits))))

    # Queries that prove something

    def find_fastest(self, limits: Limits, to_beat_s: float = math.inf) -> None:
        """All the work for a single winner, or to show that there is none that takes less than `to_beat_s`."""
        self.prove(limits, to_beat_s)
        self.improve(limits, top=1, to_beat_s=to_beat_s)
        self.spend_the_rest(limits, to_beat_s)

    def prove(self, limits: Limits, to_beat_s: float = math.inf) -> None:
        """Search until no layout can be quicker than the best so far, or than `to_beat_s`, by more than the gap."""
        self._close_gap(limits, max(PROVEN_GAP, self.scenario.search.target_gap), to_beat_s)

    def spend_the_rest(self, limits: Limits, to_beat_s: float = math.inf) -> None:
        """Go on to a smaller gap, if the user wants one."""
        if self.scenario.search.target_gap < PROVEN_GAP:
            self._close_gap(limits, self.scenario.search.target_gap, to_beat_s)

    def _close_gap(self, limits: Limits, gap: float, to_beat_s: float) -> None:
        def cutoff(_: Siblings) -> float:
            return (1 - gap + ROUNDING) * min(to_beat_s, self.simulated.time_s(limits))

        self._take(Query(limits, TIME, self._expected_s, cutoff), needs_incumbent=math.isinf(to_beat_s))

    def _expected_s(self, siblings: Siblings, bound_s: float) -> float:
        """The other shard widths of a family that has been simulated are likely to exceed their bounds by as much."""
        if siblings.level == Level.WIDTHS and (excess := self._family_excess.get(_family_at(siblings, 0))):
            return bound_s * excess
        return order.expected_s(siblings, bound_s)

    def find_feasible(self, limits: Limits) -> bool:
        """Search until some layout is within the limits, and say whether one is."""

        def cutoff(_: Siblings) -> float:
            return NOTHING if self.simulated.ranked(limits) else math.inf

        if math.isfinite(limits.time_s):
            query = Query(limits, TIME, order.cautious_s, cutoff)
        else:
            query = Query(limits, MEMORY, order.narrowest_first, cutoff)
        self._take(query, needs_incumbent=True)
        return bool(self.simulated.ranked(limits))

    # Short looks

    def start_from(self, branches: Iterable[Branch], limits: Limits) -> None:
        """Find a first incumbent among some branches."""
        wanted = set(branches)
        for siblings in [one for one in self.frontier.groups if one.level == Level.BRANCH]:
            for index, branch in enumerate(siblings.nodes):
                if siblings.is_open[index] and branch in wanted:
                    self.frontier.expand(siblings, index)
        self.dive(limits)

    def dive(self, limits: Limits) -> None:
        """Look for one good layout within the limits, in the branches that have been expanded."""
        before_s = self.simulated.time_s(limits)

        def cutoff(siblings: Siblings) -> float:
            if siblings.level == Level.BRANCH or self.simulated.time_s(limits) < before_s:
                return NOTHING
            return before_s / max(order.cautious_s(siblings, 1), 1 + WORTH_A_DIVE)

        self._take(Query(limits, TIME, order.cautious_s, cutoff), NODES_PER_DIVE)

    def dive_for_evidence(self, limits: Limits) -> None:
        """Look for the best layout that has less about it than the winner that no run has measured."""
        winner = self.simulated.ranked(limits)[0]
        doubts = len(winner.evidence.unmeasured)
        if not doubts:
            return

        @cache
        def is_better_measured(family: Family) -> bool:
            return len(unmeasured(self.tree.space.job_of(family))) < doubts

        def cutoff(siblings: Siblings) -> float:
            if siblings.level < Level.FAMILY:
                return NOTHING
            found_s = [
                one.step.time_s for one in self.simulated.ranked(limits) if len(one.evidence.unmeasured) < doubts
            ]
            to_beat_s = min([(1 + BEYOND_DOUBT) * winner.step.time_s, *found_s])
            return to_beat_s / max(order.expected_s(siblings, 1), 1 + WORTH_A_DIVE)

        nodes = islice(self.frontier.in_order(Query(limits, TIME, order.cautious_s, cutoff)), NODES_TO_SIFT)
        wanted = (place for place in nodes if is_better_measured(_family_at(*place)))
        self._work_through(islice(wanted, NODES_PER_DIVE), limits)

    def improve(self, limits: Limits, top: int, to_beat_s: float = math.inf) -> None:
        """Look at the nodes that are expected to be among the `top` fastest, which are each of another family.

        For a single winner, a few other shard widths of families that are known are tried too.
        """
        stop_widths_at = self.spent + (BUDGET_FOR_WIDTHS if top == 1 else 0)

        @cache
        def scenario_of(siblings: Siblings) -> Scenario:
            return self.tree.space.job_of(_family_at(siblings, 0)).scenario

        def is_known(siblings: Siblings) -> bool:
            return siblings.level >= Level.WIDTHS and self.simulated.ranks_family_of(scenario_of(siblings), limits)

        def cutoff(siblings: Siblings) -> float:
            if self.spent >= stop_widths_at and is_known(siblings):
                return NOTHING
            excess = max(estimate(siblings, 1), min(self._excesses[siblings.pp > 1], default=1))
            return min(self.simulated.time_s(limits, place=top), to_beat_s) / excess

        for estimate in (order.cautious_s, order.expected_s):
            self._take(Query(limits, TIME, estimate, cutoff), NODES_PER_RUNNER_UP * top)

    def find_smallest(self) -> Result | None:
        """Look for the layout that needs least memory, whether or not it fits."""

        def cutoff(_: Siblings) -> float:
            return min((result.memory.judged_gib for result in self.simulated.results), default=math.inf)

        self.find_feasible(NO_LIMITS)
        self._take(Query(NO_LIMITS, MEMORY, order.expected_gib, cutoff), NODES_FOR_THE_SMALLEST)
        return min(self.simulated.results, key=needs, default=None)

    # The work

    def _take(self, query: Query, most_nodes: int | None = None, needs_incumbent: bool = False) -> None:
        self._work_through(islice(self.frontier.in_order(query), most_nodes), query.limits, needs_incumbent)

    def _work_through(self, nodes: Iterable[Place], limits: Limits, needs_incumbent: bool = False) -> None:
        """With `needs_incumbent`, the user's budget does not end the work while no layout is within the limits."""
        for taken, (siblings, index) in enumerate(nodes, start=1):
            may_overspend = needs_incumbent and not self.simulated.ranked(limits)
            if self.spent >= (max(self.budget, MAX_BUDGET) if may_overspend else self.budget):
                return
            node, is_news = siblings.nodes[index], taken % NODES_BETWEEN_REPORTS == 0
            if isinstance(node, LayoutNode):
                result = self.offer(self.job_of(node))
                siblings.is_open[index] = False
                excess = self._family_excess[node.family] = result.step.time_s / siblings.bounds[TIME, index]
                self._excesses[siblings.pp > 1].append(excess)
                is_news |= result.step.time_s <= self.simulated.time_s(self.tree.limits)
                is_news |= len(self.simulated.results) % SIMULATIONS_BETWEEN_REPORTS == 0
            else:
                self.frontier.expand(siblings, index)
            if is_news:
                self._report()

    def job_of(self, node: LayoutNode) -> Job:
        """With the layout written into its scenario, so that it can be saved."""
        scenario = changed(self.scenario, node.family.overrides(node.widths))
        return self.tree.space.as_launched(legal_job(scenario))

    def offer(self, job: Job, is_free: bool = False) -> Result:
        """Simulate a layout, from the tree or not, unless that has been done. It then competes."""
        result = self.simulated.find(job.scenario)
        if result is None:
            result = simulate(job.scenario)
            self.simulated.add(result)
            self.spent += 0 if is_free else simulation_cost(result)
        return result

    def adopt(self, other: "BranchAndBound") -> None:
        """Count what another tree of the same space has screened and simulated."""
        for result in other.simulated.results:
            self.simulated.add(result)
        self.tree.screened = max(self.tree.screened, other.tree.screened)

    def _report(self) -> None:
        limits = self.tree.limits
        status = f"{self.scenario.cluster.gpus:,} GPUs: {len(self.simulated.results):,} simulated"
        if self.simulated.ranked(limits):
            best_s = self.simulated.time_s(limits)
            shown = f"{best_s:,.0f}" if best_s >= 100 else f"{best_s:.3g}"
            status += f", best so far {shown} s, gap {self.gap(limits):.1%}"
        self._progress(status)
