"""A stage folded onto its slowest rank, which every collective waits for and which waits for no other."""

from collections.abc import Hashable
from dataclasses import replace

import simpy

from planner.engine.rank import Rank, Task, held_up
from planner.sim.pricing import Costs, Destination
from planner.sim.replay import is_replay
from planner.sim.slow_links import SlowLinks, TransferCost
from planner.workload.ops import Collective


class SlowestRanks:
    """The ranks of a pipeline that is nowhere quicker than any other. See `mesh/stragglers.py`."""

    def __init__(self, costs: Costs, pipeline: int) -> None:
        self.links = SlowLinks(costs)
        self.pipeline = pipeline
        self.slow_gpus = costs.job.scenario.simulation.slow_gpus
        self.slow_stages = {rank // self.links.stage_gpus for rank in (*self.slow_gpus, *self.links.ranks)}
        self._slowed: dict[tuple[Task, int], Task] = {}

    def rank(self, env: simpy.Environment, stage: int, record: bool) -> Rank:
        """A stage needs a rank of its own kind if it is slow, or may send to a slow link."""
        if stage in self.slow_stages or self.links.ranks:
            return _SlowestRank(env, stage, record, self)
        return Rank(env, stage, record)

    def slowed(self, task: Task, stage: int) -> Task:
        """A task with the time and the load that it has on a stage's slowest rank."""
        if (task, stage) not in self._slowed:
            self._slowed[task, stage] = self._slow(task, stage)
        return self._slowed[task, stage]

    def _slow(self, task: Task, stage: int) -> Task:
        links = self.links
        rank = stage * links.stage_gpus + self.pipeline
        if isinstance(task.detail, Destination):
            return _costing(task, links.send(task.seconds, task.load, rank, task.detail.stage))
        if isinstance(task.detail, Collective):
            slow = [other for other in links.ranks if other // links.stage_gpus == stage]
            return _costing(task, self._worst_group(task.detail, slow)) if slow else task
        if is_replay(task):  # it was simulated on this rank, but its load counts healthy links' seconds
            load = tuple((link, min(1.0, share / links.speed(link, [rank]))) for link, share in task.load)
            return replace(task, load=load)
        if task.load or task.on_cpu:  # a copy to or from the host, or its work
            return task
        return replace(task, seconds=task.seconds / self.slow_gpus.get(rank, 1.0))

    def _worst_group(self, collective: Collective, slow: list[int]) -> TransferCost:
        """Slow ranks differ even at one speed: a ring uses the NICs of only those at the edge of a node."""
        group = self.links.mesh.group(collective.axes)
        costs = []
        for first, rank in {group.first(rank): rank for rank in slow}.items():
            senders = group.members(rank) if collective.kind == "send" else [r for r in slow if group.first(r) == first]
            costs.append(self.links.collective(collective, rank, senders))
        return max(costs, key=lambda cost: cost.seconds)


def _costing(task: Task, cost: TransferCost) -> Task:
    """The task at this cost, with the load of the busiest link of each kind."""
    load: dict[Hashable, float] = {}
    for (link, _), share in cost.shares.items():
        load[link] = max(share, load.get(link, 0.0))
    return held_up(replace(task, seconds=cost.seconds, load=tuple(load.items())), task.held_s)


class _SlowestRank(Rank):
    def __init__(self, env: simpy.Environment, stage: int, record: bool, ranks: SlowestRanks) -> None:
        super().__init__(env, stage, record)
        self.ranks = ranks

    def begin(self, task: Task, stream: str) -> simpy.Event:
        return super().begin(self.ranks.slowed(task, self.stage), stream)
