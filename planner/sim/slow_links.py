"""What a transfer costs among given ranks, some of whose links may be slow."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from planner.machine.collectives import Placement, Transfer, between, transfer
from planner.machine.fabric import Fabric
from planner.machine.links import LINKS, NIC, NVLINK
from planner.sim.pricing import Costs
from planner.workload.ops import Collective

Speeds = tuple[float, float]
"""Of NVLink and of the NIC, from 0 to 1."""


class TransferCost(NamedTuple):
    seconds: float  # when nothing else runs
    shares: dict[tuple[Hashable, int], float]  # of the capacity of each sender's links, by kind and rank


class SlowLinks:
    """A transfer is as slow as the slowest link of its ends."""

    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.mesh = costs.job.mesh
        self.stage_gpus = self.mesh.gpus // self.mesh.size("pp")
        settings = costs.job.scenario.simulation
        self.speeds: dict[Hashable, dict[int, float]] = {
            link.name: getattr(settings, link.slowed_by) for link in LINKS if link.slowed_by
        }
        self.ranks = sorted({rank for speeds in self.speeds.values() for rank in speeds})
        self._fabrics: dict[Speeds, Fabric] = {(1.0, 1.0): costs.fabric}
        self._transfers: dict[tuple[Collective, Placement, Speeds], Transfer] = {}

    def speed(self, link: Hashable, ranks: Sequence[int]) -> float:
        """The speed, from 0 to 1, of the slowest of these ranks' links of one kind."""
        speeds = self.speeds.get(link, {})
        return min((speeds.get(rank, 1.0) for rank in ranks), default=1.0)

    def send(self, seconds: float, load: Sequence[tuple[Hashable, float]], rank: int, stage: int) -> TransferCost:
        """From a rank to its peer in another stage, given the time and the load between healthy ranks."""
        ends = [rank, stage * self.stage_gpus + rank % self.stage_gpus]
        stretch = max(1.0, *(share / self.speed(link, ends) for link, share in load))
        shares = {(link, rank): share / stretch / self.speed(link, [rank]) for link, share in load}
        return TransferCost(seconds * stretch, shares)

    def collective(self, collective: Collective, rank: int, senders: Sequence[int]) -> TransferCost:
        """In the group that `rank` is in, with the load on those of its members that are `senders`."""
        group = self.mesh.group(collective.axes)
        if collective.kind == "send":  # a ring, each of whose hops uses the links of its own two ends
            members = group.members(rank)
            hops = zip(members, [*members[1:], members[0]], strict=True)
            wanted = set(senders)
            legs = [([a] if a in wanted else [], [a, b], between(self.costs.fabric, a, b)) for a, b in hops]
        else:
            slow = [other for other in self.ranks if group.first(other) == group.first(rank)]
            legs = [(list(senders), slow, self.costs.placement(collective.axes))]

        buckets = [self._bucket(collective, where, ends) for _, ends, where in legs]
        seconds = max(bucket.seconds for bucket in buckets)
        shares: dict[tuple[Hashable, int], float] = defaultdict(float)
        for (leg_senders, ends, _), bucket in zip(legs, buckets, strict=True):
            for link, busy_s in bucket.link_s.items():
                share_if_healthy = busy_s / seconds * self.speed(link, ends)
                for sender in leg_senders:
                    shares[link, sender] += share_if_healthy / self.speed(link, [sender])
        return TransferCost(seconds * collective.bucket_share, shares)

    def _bucket(self, collective: Collective, where: Placement, ends: Sequence[int]) -> Transfer:
        speeds = self.speed(NVLINK.name, ends), self.speed(NIC.name, ends)
        if (collective, where, speeds) not in self._transfers:
            size_bytes = collective.bytes / collective.bucket_share
            self._transfers[collective, where, speeds] = transfer(
                self.costs.system.curves, self._fabric(speeds), collective.kind, size_bytes, where, collective.routing
            )
        return self._transfers[collective, where, speeds]

    def _fabric(self, speeds: Speeds) -> Fabric:
        """The fabric with every GPU's own links this slow. The spine stays as fast as it was."""
        if speeds not in self._fabrics:
            nvlink, nic = speeds
            healthy = self.costs.fabric
            self._fabrics[speeds] = replace(
                healthy,
                nvlink_gb_per_s=healthy.nvlink_gb_per_s * nvlink,
                nic_gb_per_s=healthy.nic_gb_per_s * nic,
                oversubscription=healthy.oversubscription * nic,
            )
        return self._fabrics[speeds]
