"""The cluster as a graph, and the place of each rank in it."""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import networkx as nx

from planner.machine.links import NIC, NVLINK, SPINE
from planner.mesh.shards import ceil_div
from planner.spec.cached import cached_property
from planner.spec.system import NetworkTraits, System

Vertex = tuple[str, int]


class Place(NamedTuple):
    """Where a rank is. Ranks fill nodes, NVLink domains, racks and fabric units in order."""

    unit: int
    rack: int
    domain: int
    node: int
    rail: int


@dataclass(frozen=True)
class Fabric:
    """A rail-optimised network: GPUs on NVLink switches, each with a NIC on its rail's leaf, and a spine for each rail.

    A fabric unit is the GPUs that share leaves. `domain`, `rack` and `unit` are sizes in GPUs. In a full mesh,
    the graph's switch stands for all of a GPU's `mesh_links`, and `scale_up_share` says what a group gets of them.
    """

    gpus: int
    rails: int
    domain: int
    rack: int
    unit: int
    nvlink_gb_per_s: float
    nic_gb_per_s: float
    oversubscription: float
    traits: NetworkTraits = NetworkTraits()  # noqa: RUF009  (frozen)
    ring_chunk_bytes: float = 0.0
    spine_hop_us: float = 0.0
    mesh_links: int = 0  # of one GPU, one to each peer. With a switch there are none
    _routes: dict[int, list[str]] = field(default_factory=dict, compare=False)

    def place(self, rank: int) -> Place:
        return Place(rank // self.unit, rank // self.rack, rank // self.domain, rank // self.rails, rank % self.rails)

    def scale_up_share(self, together: int) -> float:
        """The share of a GPU's bandwidth inside its domain that it has to a group with this many members there."""
        if not self.mesh_links:
            return 1.0
        return max(1, together - 1) / self.mesh_links

    def neighbour(self, other_unit: bool, other_rail: bool) -> int:
        """A rank that stands for all those that lie this way from rank 0, in another NVLink domain."""
        same_rail = self.unit if other_unit else self.domain
        return same_rail + 1 if other_rail else same_rail

    @cached_property
    def graph(self) -> "nx.Graph[Vertex]":
        """Like domains appear once, with a `count`: rank 0's, the rest of its unit, and all of the other units."""
        domains = ceil_div(self.gpus, self.domain)
        domains_in_unit = self.unit // self.domain
        count_by_first_rank = {0: 1, self.domain: min(domains, domains_in_unit) - 1}
        count_by_first_rank[self.unit] = domains - domains_in_unit
        graph: nx.Graph[Vertex] = nx.Graph()
        for first_rank, count in count_by_first_rank.items():
            if count > 0:
                for rank in range(first_rank, first_rank + self.domain):
                    self._add_gpu(graph, rank, count)
        return graph

    def _add_gpu(self, graph: "nx.Graph[Vertex]", rank: int, count: int) -> None:
        """An edge's `gb_per_s` is for each direction, and is shared by `gpus` GPUs.

        Its `cost` makes the shortest path change rail over NVLink, as NCCL does.
        """
        place = self.place(rank)
        gpu = ("gpu", rank)
        leaf = ("leaf", place.unit * self.rails + place.rail)
        gpus_on_leaf = self.unit // self.rails
        uplink_gb_per_s = self.nic_gb_per_s * gpus_on_leaf / self.oversubscription
        graph.add_node(gpu, count=count)
        graph.add_edge(gpu, ("switch", place.domain), link=NVLINK.name, gb_per_s=self.nvlink_gb_per_s, gpus=1, cost=1)
        graph.add_edge(gpu, leaf, link=NIC.name, gb_per_s=self.nic_gb_per_s, gpus=1, cost=10)
        graph.add_edge(
            leaf, ("spine", place.rail), link=SPINE.name, gb_per_s=uplink_gb_per_s, gpus=gpus_on_leaf, cost=100
        )

    @cached_property
    def bytes_per_s(self) -> dict[str, float]:
        """One GPU's share of each kind of link."""
        return {edge["link"]: edge["gb_per_s"] * 1e9 / edge["gpus"] for _, _, edge in self.graph.edges(data=True)}

    def route(self, peer: int) -> list[str]:
        """The kinds of link on the way from rank 0 to `peer`. Each is full duplex, so out and in count once."""
        if peer not in self._routes:
            path = nx.shortest_path(self.graph, ("gpu", 0), ("gpu", peer), weight="cost")
            links = (self.graph.edges[edge]["link"] for edge in pairwise(path))
            self._routes[peer] = list(dict.fromkeys(links))
        return self._routes[peer]


_shared_fabric = lru_cache(maxsize=64)(Fabric)


def fabric_of(system: System, gpus: int) -> Fabric:
    """The fabric of a job. Its graph is built once for all the jobs that have the same one."""
    return _shared_fabric(
        gpus=gpus,
        rails=system.node_gpus,
        domain=system.gpus_per_domain,
        rack=system.gpus_per_domain * system.domains_per_rack,
        unit=system.unit_gpus,
        nvlink_gb_per_s=system.nvlink_gb_per_s,
        nic_gb_per_s=system.nic_gbps / 8,
        oversubscription=system.oversubscription,
        traits=getattr(system.networks, system.network),
        ring_chunk_bytes=system.ring_chunk_kib * 1024,
        spine_hop_us=system.spine_hop_us,
        mesh_links=system.nvlink_gpus - 1 if system.scale_up == "mesh" else 0,
    )
