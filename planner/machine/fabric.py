"""The cluster as a graph, and the place of each rank in it."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import networkx as nx

from planner.mesh.shards import ceil_div
from planner.spec.system import System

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
    """GPUs on NVLink switches, each with a NIC on its rail's leaf, and a spine that joins each rail's leaves.

    `domain`, `rack` and `unit` are sizes in GPUs.
    """

    gpus: int
    rails: int
    domain: int
    rack: int
    unit: int
    nvlink_gb_per_s: float
    nic_gb_per_s: float
    oversubscription: float
    _routes: dict[int, list[str]] = field(default_factory=dict, compare=False)

    def place(self, rank: int) -> Place:
        return Place(rank // self.unit, rank // self.rack, rank // self.domain, rank // self.rails, rank % self.rails)

    def neighbour(self, other_unit: bool, other_rail: bool) -> int:
        """A rank that stands for all those that lie this way from rank 0, in another NVLink domain."""
        return (self.unit if other_unit else self.domain) + other_rail

    @cached_property
    def graph(self) -> "nx.Graph[Vertex]":
        """Like domains appear once, with a `count`: rank 0's, the rest of its unit, and all of the other units.

        An edge's `gb_per_s` is for each direction, and is shared by `gpus` GPUs. Its `cost` makes the
        shortest path change rail over NVLink, as NCCL does.
        """
        graph: nx.Graph[Vertex] = nx.Graph()
        domains, in_unit, on_leaf = ceil_div(self.gpus, self.domain), self.unit // self.domain, self.unit // self.rails
        counts = {0: 1, self.domain: min(domains, in_unit) - 1} | {self.unit: domains - in_unit}
        uplink = self.nic_gb_per_s * on_leaf / self.oversubscription
        for first, count in counts.items():
            for rank in range(first, first + self.domain) if count > 0 else ():
                place = self.place(rank)
                gpu, leaf = ("gpu", rank), ("leaf", place.unit * self.rails + place.rail)
                graph.add_node(gpu, count=count)
                graph.add_edge(
                    gpu, ("switch", place.domain), link="nvlink", gb_per_s=self.nvlink_gb_per_s, gpus=1, cost=1
                )
                graph.add_edge(gpu, leaf, link="nic", gb_per_s=self.nic_gb_per_s, gpus=1, cost=10)
                graph.add_edge(leaf, ("spine", place.rail), link="spine", gb_per_s=uplink, gpus=on_leaf, cost=100)
        return graph

    @cached_property
    def bytes_per_s(self) -> dict[str, float]:
        """One GPU's share of each kind of link."""
        return {edge["link"]: edge["gb_per_s"] * 1e9 / edge["gpus"] for _, _, edge in self.graph.edges(data=True)}

    def route(self, peer: int) -> list[str]:
        """The kinds of link on the way from rank 0 to `peer`. Each is full duplex, so out and in count once."""
        if peer not in self._routes:
            path = nx.shortest_path(self.graph, ("gpu", 0), ("gpu", peer), weight="cost")
            self._routes[peer] = list(dict.fromkeys(self.graph.edges[edge]["link"] for edge in pairwise(path)))
        return self._routes[peer]


_fabric = lru_cache(maxsize=64)(Fabric)


def fabric_of(system: System, gpus: int) -> Fabric:
    """The fabric of a job. Its graph is built once for all the jobs that have the same one."""
    domain = system.gpus_per_domain
    sizes = system.node_gpus, domain, domain * system.domains_per_rack, system.unit_gpus
    return _fabric(gpus, *sizes, system.nvlink_gb_per_s, system.nic_gbps / 8, system.oversubscription)
