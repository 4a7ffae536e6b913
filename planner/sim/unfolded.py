"""Several ranks of a stage, each on its own timeline: collectives wait for their members, and use their own links."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import simpy

from planner.engine.completion import Completion
from planner.engine.contention import ClusterContention, Load
from planner.engine.rank import Rank, Task, held_up
from planner.machine.links import link_named
from planner.sim.pricing import Costs, Destination
from planner.sim.slow_links import SlowLinks, TransferCost
from planner.workload.imbalance import hot_expert_loads
from planner.workload.ops import Collective


class GroupCost(NamedTuple):
    """A collective in one group of ranks."""

    members: list[int]  # those that are simulated
    seconds: float  # when nothing else runs
    load: Load  # on single links, such as ("nic", 3)


class UnfoldedCluster:
    """What the ranks of one simulation have in common: their links, and the collectives at which they meet."""

    def __init__(self, env: simpy.Environment, costs: Costs, pipelines: Sequence[int]) -> None:
        self.env = env
        self.costs = costs
        self.fabric = costs.fabric
        self.mesh = costs.job.mesh
        self.links = SlowLinks(costs)
        self.contention = ClusterContention(env)
        self.stage_gpus = self.links.stage_gpus
        self.ranks = [first + pipeline for first in range(0, self.mesh.gpus, self.stage_gpus) for pipeline in pipelines]
        self._waiting: dict[Hashable, tuple[Completion, int]] = {}  # a collective's end, and the ranks yet to come
        self._group_costs: dict[tuple[Collective, int], GroupCost] = {}

    def join(self, task: Task, rank: int, occasion: Hashable) -> simpy.Event:
        """A rank reaches a collective, which starts when its last member does. Members name the same `occasion`."""
        cost = self._group_cost(task.detail, rank)
        key = cost.members[0], occasion
        if key not in self._waiting:
            self._waiting[key] = Completion(self.env), len(cost.members)
        done, missing = self._waiting.pop(key)
        if missing > 1:
            self._waiting[key] = done, missing - 1
        else:
            here = held_up(Task(task.name, task.account, cost.seconds, cost.load), task.held_s)
            flow = self.contention.transfer(here.seconds, here.load, task.sms, cost.members)
            flow.callbacks.append(done.follow)
        return done

    def send(self, task: Task, rank: int) -> simpy.Event:
        """A rank sends to its peer in another pipeline stage."""
        cost = self.links.send(task.seconds, task.load, rank, task.detail.stage)
        return self.contention.transfer(cost.seconds, self._load(cost), task.sms, [rank])

    def copy(self, task: Task, rank: int) -> simpy.Event:
        """A rank copies to or from its host, over a link of its own."""
        load = tuple(((link, rank), share) for link, share in task.load)
        return self.contention.transfer(task.seconds, load, task.sms, [rank])

    def _load(self, cost: TransferCost) -> Load:
        """A leaf's GPUs share its uplink. Where some are not simulated, each of the others has its own part of it."""
        load: dict[Hashable, float] = defaultdict(float)
        for (link, rank), share in cost.shares.items():
            if link_named(link).per_gpu or len(self.ranks) < self.mesh.gpus:
                load[link, rank] += share
            else:
                place = self.fabric.place(rank)
                load[link, place.unit, place.rail] += share * self.fabric.rails / self.fabric.unit
        return tuple(load.items())

    def _group_cost(self, collective: Collective, rank: int) -> GroupCost:
        """For the group that `rank` is in."""
        group_cost = self._group_costs.get((collective, rank))
        if group_cost is None:
            group = self.mesh.group(collective.axes)
            first = group.first(rank)
            members = [other for other in self.ranks if group.first(other) == first]
            cost = self.links.collective(collective, rank, members)
            group_cost = GroupCost(members, cost.seconds, self._load(cost))
            for member in members:
                self._group_costs[collective, member] = group_cost
        return group_cost


class UnfoldedRank(Rank):
    """A rank that stands only for itself."""

    def __init__(self, cluster: UnfoldedCluster, number: int, record: bool) -> None:
        super().__init__(cluster.env, number // cluster.stage_gpus, record)
        scenario = cluster.costs.job.scenario
        self.cluster = cluster
        self.number = number
        self.pipeline = number % cluster.stage_gpus
        self.speed = scenario.simulation.slow_gpus.get(number, 1.0)
        # Tasks are priced for the rank with the hot expert, which is the first of each EP group.
        loads = hot_expert_loads(scenario)
        has_hot_expert = cluster.mesh.groups["ep"].first(number) == number
        self.routed_share = 1.0 if has_hot_expert else loads.cold / loads.hot
        self._joined: dict[tuple[Task, str], int] = defaultdict(int)

    def begin(self, task: Task, stream: str) -> simpy.Event:
        if isinstance(task.detail, Destination):
            return self.cluster.send(task, self.number)
        if isinstance(task.detail, Collective):
            self._joined[task, stream] += 1
            return self.cluster.join(task, self.number, occasion=(task, stream, self._joined[task, stream]))
        if task.load:
            return self.cluster.copy(task, self.number)
        if task.on_cpu:
            return self.env.timeout(task.seconds, task.seconds)
        routed_s = task.detail or 0.0
        seconds = task.seconds - routed_s * (1 - self.routed_share)
        return self.cluster.contention.kernel(seconds / self.speed, self.number)


def unfolded_ranks(env: simpy.Environment, costs: Costs, pipelines: Sequence[int], record: bool) -> list[Rank]:
    """The ranks of these pipelines in every stage, in order."""
    cluster = UnfoldedCluster(env, costs, pipelines)
    return [UnfoldedRank(cluster, number, record) for number in cluster.ranks]
