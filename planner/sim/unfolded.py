"""Every rank on its own timeline: collectives wait for all their members, and use those members' own links."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import simpy

from planner.engine.contention import Contention, Load
from planner.engine.rank import Rank, Task
from planner.machine.collectives import Placement, between, link_bytes, timed
from planner.machine.links import link_named
from planner.sim.pricing import Costs, Destination
from planner.workload.imbalance import hot_expert_loads
from planner.workload.ops import Collective, HostCopy


class GroupCost(NamedTuple):
    """A collective in one group of ranks."""

    members: list[int]
    seconds: float  # when nothing else runs
    load: Load  # on single links, such as ("nic", 3)


class _Leg(NamedTuple):
    """A part of a collective that has a speed of its own, which is that of its slowest end."""

    senders: list[int]
    ends: list[int]
    where: Placement


class UnfoldedCluster:
    """What the ranks of one simulation have in common: their links, and the collectives at which they meet."""

    def __init__(self, env: simpy.Environment, costs: Costs) -> None:
        self.env = env
        self.costs = costs
        self.fabric = costs.fabric
        self.mesh = costs.job.mesh
        self.faults = costs.job.scenario.simulation
        self.contention = Contention(env)
        self.stage_gpus = self.mesh.gpus // self.mesh.size("pp")
        self._waiting: dict[Hashable, tuple[simpy.Event, int]] = {}  # a collective's end, and the ranks yet to come
        self._group_costs: dict[tuple[Collective, int], GroupCost] = {}

    def join(self, task: Task, rank: int, occasion: Hashable) -> simpy.Event:
        """A rank reaches a collective, which starts when its last member does. Members name the same `occasion`."""
        cost = self._group_cost(task.detail, rank)
        key = cost.members[0], occasion
        if key not in self._waiting:
            self._waiting[key] = self.env.event(), len(cost.members)
        done, missing = self._waiting.pop(key)
        if missing > 1:
            self._waiting[key] = done, missing - 1
        else:
            flow = self.contention.transfer(cost.seconds, cost.load, task.sms, cost.members)
            flow.callbacks.append(done.trigger)
        return done

    def send(self, task: Task, rank: int) -> simpy.Event:
        """A rank sends to its peer in another pipeline stage."""
        ends = [rank, task.detail.stage * self.stage_gpus + rank % self.stage_gpus]
        shares = {str(link): share / self._speed(str(link), ends) for link, share in task.load}
        stretch = max(1.0, *shares.values())
        load = self._load({link: share / stretch for link, share in shares.items()}, [rank], ends)
        return self.contention.transfer(task.seconds * stretch, tuple(load.items()), task.sms, [rank])

    def _speed(self, link: str, ranks: list[int]) -> float:
        """The speed, from 0 to 1, of the slowest of these ranks' links of one kind."""
        key = link_named(link).slowed_by
        speeds: dict[int, float] = getattr(self.faults, key) if key else {}
        return min(speeds.get(rank, 1.0) for rank in ranks)

    def _load(self, shares: dict[str, float], senders: list[int], ends: list[int]) -> dict[Hashable, float]:
        """The load on each sender's own links, when `shares` is that on the slowest of `ends`."""
        load: dict[Hashable, float] = defaultdict(float)
        for link, share in shares.items():
            for rank in senders:
                if link_named(link).per_gpu:
                    load[link, rank] += share * self._speed(link, ends) / self._speed(link, [rank])
                else:
                    place = self.fabric.place(rank)
                    load[link, place.unit, place.rail] += share * self.fabric.rails / self.fabric.unit
        return load

    def _group_cost(self, collective: Collective, rank: int) -> GroupCost:
        """For the group that `rank` is in."""
        if (collective, rank) not in self._group_costs:
            cost = self._price(collective, self.mesh.group(collective.axes).members(rank))
            for member in cost.members:
                self._group_costs[collective, member] = cost
        return self._group_costs[collective, rank]

    def _price(self, collective: Collective, members: list[int]) -> GroupCost:
        if collective.kind == "send":  # a ring, each of whose hops uses the links of its own two ends
            hops = zip(members, [*members[1:], members[0]], strict=True)
            legs = [_Leg([a], [a, b], between(self.fabric, a, b)) for a, b in hops]
        else:
            legs = [_Leg(members, members, self.costs.placement(collective.axes))]
        times = [self._timed(collective, leg) for leg in legs]
        seconds = max(leg_s for leg_s, _ in times)
        load: dict[Hashable, float] = defaultdict(float)
        for leg, (_, link_s) in zip(legs, times, strict=True):
            shares = {link: busy_s / seconds for link, busy_s in link_s.items()}
            for link, share in self._load(shares, leg.senders, leg.ends).items():
                load[link] += share
        return GroupCost(members, seconds * collective.bucket_share, tuple(load.items()))

    def _timed(self, collective: Collective, leg: _Leg) -> tuple[float, dict[str, float]]:
        bucket_bytes = collective.bytes / collective.bucket_share
        _, carried = link_bytes(self.fabric, collective.kind, bucket_bytes, leg.where, collective.routing)
        rates = self.fabric.bytes_per_s
        wire_s = {link: size / rates[link] / self._speed(link, leg.ends) for link, size in carried.items()}
        return timed(self.costs.system.curves, self.fabric, collective.kind, bucket_bytes, leg.where, wire_s)


class UnfoldedRank(Rank):
    """A rank that stands only for itself."""

    def __init__(self, cluster: UnfoldedCluster, number: int, record: bool) -> None:
        super().__init__(cluster.env, number // cluster.stage_gpus, record)
        self.cluster = cluster
        self.number = number
        self.pipeline = number % cluster.stage_gpus
        self.speed = cluster.faults.slow_gpus.get(number, 1.0)
        # Tasks are priced for the rank with the hot expert, which is the first of each EP group.
        loads = hot_expert_loads(cluster.costs.job.scenario)
        has_hot_expert = cluster.mesh.groups["ep"].first(number) == number
        self.routed_share = 1.0 if has_hot_expert else loads.cold / loads.hot
        self._joined: Counter[tuple[Task, str]] = Counter()

    def begin(self, task: Task, stream: str) -> simpy.Event:
        if isinstance(task.detail, Destination):
            return self.cluster.send(task, self.number)
        if isinstance(task.detail, HostCopy):
            load = tuple(((link, self.number), share) for link, share in task.load)
            return self.cluster.contention.transfer(task.seconds, load, task.sms, [self.number])
        if task.load:
            self._joined[task, stream] += 1
            return self.cluster.join(task, self.number, occasion=(task, stream, self._joined[task, stream]))
        routed_s = task.detail or 0.0
        seconds = task.seconds - routed_s * (1 - self.routed_share)
        return self.cluster.contention.kernel(seconds / self.speed, self.number)


def every_rank(env: simpy.Environment, costs: Costs, record: bool) -> list[Rank]:
    cluster = UnfoldedCluster(env, costs)
    return [UnfoldedRank(cluster, number, record) for number in range(cluster.mesh.gpus)]
