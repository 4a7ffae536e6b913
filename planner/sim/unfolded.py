"""Every rank on its own timeline: collectives wait for all their members, and use those members' own links."""

from collections import Counter, defaultdict
from collections.abc import Hashable

import simpy

from planner.engine.contention import Contention, Load
from planner.engine.rank import Rank, Task
from planner.machine.collectives import Placement, between, link_bytes, timed
from planner.sim.pricing import Costs, Destination
from planner.workload.layers.moe import hot_and_cold
from planner.workload.ops import Collective


class UnfoldedCluster:
    """What the ranks of one simulation have in common."""

    def __init__(self, env: simpy.Environment, costs: Costs) -> None:
        self.env, self.costs, self.fabric, self.mesh = env, costs, costs.fabric, costs.job.mesh
        self.faults = costs.job.scenario.simulation
        self.sharing = Contention(env)
        self.per_stage = self.mesh.gpus // self.mesh.size("pp")
        self._meetings: dict[Hashable, tuple[simpy.Event, int]] = {}
        self._prices: dict[tuple[Collective, int], tuple[list[int], float, Load]] = {}

    def health(self, link: str, ranks: list[int]) -> float:
        slow = {"nic": self.faults.slow_nics, "nvlink": self.faults.slow_nvlinks}.get(link, {})
        return min(slow.get(rank, 1.0) for rank in ranks)

    def load(self, shares: dict[str, float], ranks: list[int], members: list[int]) -> Load:
        """`shares` is for the slowest of `members`. A leaf's uplink is common to all the GPUs on it."""
        load: dict[Hashable, float] = defaultdict(float)
        for link, share in shares.items():
            for rank in ranks:
                place = self.fabric.place(rank)
                if link == "spine":
                    load[link, place.unit, place.rail] += share * self.fabric.rails / self.fabric.unit
                else:
                    load[link, rank] += share * self.health(link, members) / self.health(link, [rank])
        return tuple(load.items())

    def price(self, exchange: Collective, rank: int) -> tuple[list[int], float, Load]:
        """The members, time alone and load of the group that `rank` is in."""
        if (exchange, rank) not in self._prices:
            members = self.mesh.group(exchange.axes).members(rank)
            parts = [(members, members, self.costs.placement(exchange.axes))]
            if exchange.collective == "send":  # a ring, each of whose hops uses the links of its own two ends
                hops = zip(members, [*members[1:], members[0]], strict=True)
                parts = [([a], [a, b], between(self.fabric, a, b)) for a, b in hops]
            times = [self._timed(exchange, where, ends) for _, ends, where in parts]
            seconds, load = max(alone for alone, _ in times), defaultdict[Hashable, float](float)
            for (senders, ends, _), (_, link_s) in zip(parts, times, strict=True):
                for link, share in self.load({link: s / seconds for link, s in link_s.items()}, senders, ends):
                    load[link] += share
            price = members, seconds * exchange.share, tuple(load.items())
            self._prices |= {(exchange, member): price for member in members}
        return self._prices[exchange, rank]

    def _timed(self, e: Collective, where: Placement, ranks: list[int]) -> tuple[float, dict[str, float]]:
        _, carried = link_bytes(self.fabric, e.collective, e.bytes / e.share, where, e.routing)
        rates = self.fabric.bytes_per_s
        wire_s = {link: size / rates[link] / self.health(link, ranks) for link, size in carried.items()}
        return timed(self.costs.system.curves, e.collective, where, wire_s)

    def join(self, task: Task, rank: int, occasion: Hashable) -> simpy.Event:
        """The collective starts when its last member gets here."""
        members, seconds, load = self.price(task.detail, rank)
        key = members[0], occasion
        done, missing = self._meetings.pop(key) if key in self._meetings else (self.env.event(), len(members))
        if missing > 1:
            self._meetings[key] = done, missing - 1
        else:
            flow = self.sharing.transfer(seconds, load, task.sms, members)
            flow.callbacks.append(done.trigger)
        return done

    def send(self, task: Task, rank: int) -> simpy.Event:
        ends = [rank, task.detail.stage * self.per_stage + rank % self.per_stage]
        shares = {str(link): share / self.health(str(link), ends) for link, share in task.load}
        stretch = max(1.0, *shares.values())
        load = self.load({link: share / stretch for link, share in shares.items()}, [rank], ends)
        return self.sharing.transfer(task.seconds * stretch, load, task.sms, [rank])


class OneRank(Rank):
    """A rank that stands only for itself."""

    def __init__(self, cluster: UnfoldedCluster, number: int, record: bool) -> None:
        super().__init__(cluster.env, number // cluster.per_stage, record)
        self.cluster, self.number, self.peers = cluster, number, number % cluster.per_stage
        self.speed = cluster.faults.slow_gpus.get(number, 1.0)
        hot, cold = hot_and_cold(cluster.costs.job.scenario)
        self.routed_share = 1.0 if cluster.mesh.groups["ep"].first(number) == number else cold / hot
        self._joined: Counter[tuple[Task, str]] = Counter()

    def begin(self, task: Task, stream: str) -> simpy.Event:
        if isinstance(task.detail, Destination):
            return self.cluster.send(task, self.number)
        if task.load:
            self._joined[task, stream] += 1
            return self.cluster.join(task, self.number, (task, stream, self._joined[task, stream]))
        spared = (task.detail or 0.0) * (1 - self.routed_share)
        return self.cluster.sharing.kernel((task.seconds - spared) / self.speed, self.number)


def every_rank(env: simpy.Environment, costs: Costs, record: bool) -> list[Rank]:
    cluster = UnfoldedCluster(env, costs)
    return [OneRank(cluster, number, record) for number in range(cluster.mesh.gpus)]
