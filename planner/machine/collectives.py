"""The time of a collective, and the load that it puts on each link, from the paths between its ranks."""

import math
from collections import defaultdict
from typing import NamedTuple

from planner.machine.fabric import Fabric
from planner.machine.kernels import US, blend
from planner.machine.links import NIC, Tier, link_named
from planner.mesh.groups import Group
from planner.spec.system import Curves, LinkCurve
from planner.workload.ops import CollectiveKind, Routing

SAME_DOMAIN = 1  # a rank that stands for rank 0's peers on NVLink
MOST_RINGS = 32  # NCCL's channels
HOP_BLEND = 2.0  # nccl-tests' gathers and reduce-scatters fit about as well from 1.5 to 3
TREE_SLOWDOWN = 2.0  # assumed


class Placement(NamedTuple):
    """A group's size, and how many of it share an NVLink domain and a fabric unit where it is placed worst."""

    size: int
    in_domain: int
    in_unit: int


class Transfer(NamedTuple):
    """The cost of one collective."""

    seconds: float
    sent_bytes: float  # by one GPU
    link_s: dict[str, float]  # how long it would keep each link busy, at that link's best rate for it
    setup_s: float = 0.0  # of `seconds`, what the host waits for too


def placement(fabric: Fabric, group: Group) -> Placement:
    in_domain = group.fewest_together(fabric.domain, fabric.gpus)
    in_unit = group.fewest_together(fabric.unit, fabric.gpus)
    return Placement(group.size, min(in_domain, in_unit), in_unit)


def between(fabric: Fabric, a: int, b: int) -> Placement:
    """Two ranks, as a group of their own."""
    same_domain = a // fabric.domain == b // fabric.domain
    same_unit = a // fabric.unit == b // fabric.unit
    return Placement(2, in_domain=2 if same_domain else 1, in_unit=2 if same_unit else 1)


def transfer(
    curves: Curves,
    fabric: Fabric,
    kind: CollectiveKind,
    size_bytes: float,
    where: Placement,
    routing: Routing | None = None,
) -> Transfer:
    """One collective, alone on the fabric but for its sibling groups."""
    sent_bytes, carried = link_bytes(fabric, kind, size_bytes, where, routing)
    wire_s = {link: size / fabric.bytes_per_s[link] for link, size in carried.items()}
    setup_s = 0.0
    if routing and NIC.name in carried:  # where a proxy on the host sends for the GPU, it is slow to start and to post
        setup_s = fabric.traits.dispatch_setup_us * US * routing.exchanges_counts
        posting_s = carried[NIC.name] / routing.token_bytes * fabric.traits.dispatch_token_us * US
        wire_s[NIC.name] = max(wire_s[NIC.name], posting_s)
    seconds, link_s = timed(curves, fabric, kind, size_bytes, where, wire_s)
    return Transfer(setup_s + seconds, sent_bytes, link_s, setup_s)


# Where the bytes go. Each algorithm gives the bytes that rank 0 sends, by the rank that stands for their destination.


def link_bytes(
    fabric: Fabric, kind: CollectiveKind, size_bytes: float, where: Placement, routing: Routing | None = None
) -> tuple[float, dict[str, float]]:
    """The bytes that one GPU sends, and those on its share of each link when its sibling groups do the same."""
    if kind == "send":
        to_peers = _send(fabric, size_bytes, where)
    elif kind == "all_to_all":
        to_peers = _all_to_all(fabric, size_bytes, where)
    elif kind == "dispatch" and routing:
        to_peers = _dispatch(fabric, size_bytes, where, routing)
    elif kind in ("all_gather", "reduce_scatter"):
        to_peers = _ring(fabric, size_bytes, where)
    elif kind == "all_reduce":  # a reduce-scatter and an all-gather
        to_peers = _ring(fabric, 2 * size_bytes, where)
    else:
        raise ValueError(f"{kind!r} is not a kind of collective, or is a dispatch without its routing")
    carried: dict[str, float] = defaultdict(float)
    for peer, size in to_peers:
        if size > 0:
            for link in fabric.route(peer):
                carried[link] += size
    return sum(size for _, size in to_peers), dict(carried)


def _send(fabric: Fabric, size_bytes: float, where: Placement) -> list[tuple[int, float]]:
    """A ring of sends is as slow as its worst hop."""
    if where.in_domain == where.size:
        return [(SAME_DOMAIN, size_bytes)]
    return [(fabric.neighbour(other_unit=where.in_unit < where.size, other_rail=False), size_bytes)]


def _all_to_all(fabric: Fabric, size_bytes: float, where: Placement) -> list[tuple[int, float]]:
    """An equal share goes straight to each rank."""
    ranks, in_domain, in_unit = where
    on_this_rail = 1 / min(in_domain, fabric.rails)
    to_peers = [(SAME_DOMAIN, size_bytes * (in_domain - 1) / ranks)]
    for other_unit, peers in ((False, in_unit - in_domain), (True, ranks - in_unit)):
        size = size_bytes * peers / ranks
        to_peers.append((fabric.neighbour(other_unit, other_rail=False), size * on_this_rail))
        to_peers.append((fabric.neighbour(other_unit, other_rail=True), size * (1 - on_this_rail)))
    return to_peers


def _dispatch(fabric: Fabric, size_bytes: float, where: Placement, routing: Routing) -> list[tuple[int, float]]:
    """A token goes once to each other domain that it needs, along its rail, and on to each rank over NVLink."""
    ranks, in_domain, in_unit = where
    domain_imbalance = 1 + (routing.imbalance - 1) / math.sqrt(in_domain)  # its ranks' loads partly even out
    to_each_domain = size_bytes * routing.reaches(in_domain / ranks) * domain_imbalance
    to_each_rank = size_bytes * routing.reaches(1 / ranks) * routing.imbalance
    return [
        (SAME_DOMAIN, to_each_rank * ranks * (in_domain - 1) / in_domain),
        (fabric.neighbour(other_unit=False, other_rail=False), to_each_domain * (in_unit - in_domain) / in_domain),
        (fabric.neighbour(other_unit=True, other_rail=False), to_each_domain * (ranks - in_unit) / in_domain),
    ]


def _ring(fabric: Fabric, size_bytes: float, where: Placement) -> list[tuple[int, float]]:
    """There is a ring for each NIC that the group has, and each leaves every domain, and every unit, once."""
    ranks, in_domain, in_unit = where
    sent = size_bytes * (ranks - 1) / ranks
    leaves_domain = 1 / in_domain if in_domain < ranks else 0.0
    leaves_unit = 1 / in_unit if in_unit < ranks else 0.0
    return [
        (SAME_DOMAIN, sent * (1 - leaves_domain)),
        (fabric.neighbour(other_unit=False, other_rail=False), sent * (leaves_domain - leaves_unit)),
        (fabric.neighbour(other_unit=True, other_rail=False), sent * leaves_unit),
    ]


# How long they take


def link_curve(kind: CollectiveKind) -> str:
    """The name of the curve that a collective follows."""
    return "ring" if kind in ("all_gather", "reduce_scatter") else kind


class _Algorithm(NamedTuple):
    """One way for NCCL to run a collective."""

    hops: float  # steps that follow one another
    network_slowdown: float = 1.0  # its time on the network's links, over that of a ring of large chunks


def timed(
    curves: Curves, fabric: Fabric, kind: CollectiveKind, size_bytes: float, where: Placement, wire_s: dict[str, float]
) -> tuple[float, dict[str, float]]:
    """A collective's seconds, and its busy seconds on each link, from its bytes over each link's line rate.

    Like NCCL, it takes whichever algorithm is quickest for the size and the group. In a full mesh it has only the
    links to its own group, or to the one peer of a send. Transfers that run at once are taken to want the same links.
    """
    name = link_curve(kind)
    nvlink: LinkCurve = getattr(curves.nvlink, name)
    network: LinkCurve = getattr(curves.network, name)
    efficiency: dict[Tier, float] = {"nvlink": nvlink.efficiency, "network": network.efficiency * _rate(fabric, kind)}
    efficiency["nvlink"] *= fabric.scale_up_share(2 if kind == "send" else where.in_domain)
    slowest_s = dict.fromkeys(efficiency, 0.0)
    link_s = {}
    for link, seconds in wire_s.items():
        tier = link_named(link).tier
        link_s[link] = seconds / efficiency[tier]
        slowest_s[tier] = max(slowest_s[tier], link_s[link])
    nvlink_s = slowest_s["nvlink"] / (1 - nvlink.few_peers / max(2, where.size))

    curve = nvlink
    latency_us, hop_us = nvlink.latency_us, nvlink.hop_us
    if where.in_domain < where.size:
        curve = network
        slower = fabric.traits.dispatch_latency if kind == "dispatch" else fabric.traits.latency
        latency_us, hop_us = network.latency_us * slower, network.hop_us * slower
        if where.in_unit < where.size:
            hop_us += fabric.spine_hop_us

    def total_s(algorithm: _Algorithm) -> float:
        bandwidth_s = blend(nvlink_s, slowest_s["network"] * algorithm.network_slowdown, curves.link_blend)
        hops_s = hop_us * algorithm.hops * US
        pipelined = name == "ring" and curve is network  # a step's later slices travel during its first one's hop
        moving_s = blend(hops_s, bandwidth_s, HOP_BLEND) if pipelined else hops_s + bandwidth_s
        return latency_us * US + moving_s + math.sqrt(bandwidth_s * curve.ramp_us * US)

    return min(map(total_s, _algorithms(fabric, kind, size_bytes, where))), link_s


def _rate(fabric: Fabric, kind: CollectiveKind) -> float:
    """The bandwidth that this kind of network gives a collective, relative to InfiniBand's."""
    return fabric.traits.peer_rate if kind in ("all_to_all", "send") else fabric.traits.ring_rate


def _algorithms(fabric: Fabric, kind: CollectiveKind, size_bytes: float, where: Placement) -> list[_Algorithm]:
    """A ring's chunks shrink as its group grows. A tree's do not, but it gets less of the bandwidth.

    NCCL has a tree for any all-reduce, and for a gather or a reduce-scatter with one rank in each domain.
    """
    ring_hops = where.size - 1
    tree_hops = min(ring_hops, where.in_domain - 1 + 2 * math.log2(where.size / where.in_domain))
    if kind == "send":
        return [_Algorithm(0)]
    if kind == "all_to_all":
        return [_Algorithm(ring_hops)]
    if kind == "dispatch":
        return [_Algorithm(tree_hops if where.in_domain == 1 else ring_hops)]
    chunk_bytes = size_bytes / (where.size * min(where.in_domain, MOST_RINGS))
    ring_slowdown = 1 + math.sqrt(fabric.ring_chunk_bytes / chunk_bytes)
    if kind == "all_reduce":
        return [_Algorithm(2 * ring_hops, ring_slowdown), _Algorithm(2 * tree_hops, TREE_SLOWDOWN)]
    if where.in_domain == 1:
        return [_Algorithm(ring_hops, ring_slowdown), _Algorithm(tree_hops, TREE_SLOWDOWN)]
    return [_Algorithm(ring_hops, ring_slowdown)]
