"""Several ranks of a stage, each on its own timeline: collectives wait for their members, and use their own links."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import simpy

from planner.engine.completion import Completion
from planner.engine.contention import ClusterContention, Load
from planner.engine.rank import Rank, Task, held_up
from planner.engine.record import MAIN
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


@dataclass(slots=True)
class Meeting:
    """Where a group's ranks meet, each time that they run one task on one stream.

    A stream runs its tasks in turn, so no rank comes again before all have come.
    """

    members: list[int]
    seconds: float
    load: Load
    done: Completion  # the end of the next collective
    arrived: int = 0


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
        self._meetings: dict[tuple[Task, str, int], Meeting] = {}  # by task, stream and rank
        self._group_costs: dict[tuple[Collective, int], GroupCost] = {}
        self._send_costs: dict[tuple[Task, int], tuple[float, Load]] = {}

    def join(self, task: Task, stream: str, rank: int) -> simpy.Event:
        """A rank reaches a collective, which starts when its last member does."""
        meeting = self._meetings.get((task, stream, rank)) or self._new_meeting(task, stream, rank)
        done = meeting.done
        meeting.arrived += 1
        if meeting.arrived == len(meeting.members):
            flow = self.contention.transfer(meeting.seconds, meeting.load, task.sms, meeting.members)
            flow.callbacks.append(done.follow)
            meeting.done, meeting.arrived = Completion(self.env), 0
        return done

    def _new_meeting(self, task: Task, stream: str, rank: int) -> Meeting:
        cost = self._group_cost(task.detail, rank)
        here = held_up(Task(task.name, task.account, cost.seconds, cost.load), task.held_s)
        meeting = Meeting(cost.members, here.seconds, here.load, Completion(self.env))
        for member in cost.members:
            self._meetings[task, stream, member] = meeting
        return meeting

    def send(self, task: Task, rank: int) -> simpy.Event:
        """A rank sends to its peer in another pipeline stage."""
        if (task, rank) not in self._send_costs:
            cost = self.links.send(task.seconds, task.load, rank, task.detail.stage)
            self._send_costs[task, rank] = cost.seconds, self._load(cost)
        seconds, load = self._send_costs[task, rank]
        return self.contention.transfer(seconds, load, task.sms, [rank])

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

    def begin(self, task: Task, stream: str) -> simpy.Event:
        if isinstance(task.detail, Destination):
            return self.cluster.send(task, self.number)
        if isinstance(task.detail, Collective):
            return self.cluster.join(task, stream, self.number)
        if task.load:
            return self.cluster.copy(task, self.number)
        if task.on_cpu:
            return self.env.timeout(task.seconds, task.seconds)
        routed_s = task.detail or 0.0
        seconds = task.seconds - routed_s * (1 - self.routed_share)
        seconds /= self.speed
        if stream == MAIN and not self._is_contended(task):
            return simpy.Timeout(self.env, seconds, seconds)
        return self.cluster.contention.kernel(seconds, self.number)


def unfolded_ranks(env: simpy.Environment, costs: Costs, pipelines: Sequence[int], record: bool) -> list[Rank]:
    """The ranks of these pipelines in every stage, in order."""
    cluster = UnfoldedCluster(env, costs, pipelines)
    return [UnfoldedRank(cluster, number, record) for number in cluster.ranks]
