"""The time of a collective, and the load that it puts on each link, from the paths between its ranks."""

import math
from collections import defaultdict
from typing import NamedTuple

from planner.machine.fabric import Fabric
from planner.machine.kernels import US, blend
from planner.mesh.groups import Group
from planner.spec.system import Curves, LinkCurve, LinkCurves
from planner.workload.ops import CollectiveKind, Routing


class Placement(NamedTuple):
    """A group's size, and how many of it share an NVLink domain and a fabric unit where it is placed worst."""

    size: int
    in_domain: int
    in_unit: int


class Transfer(NamedTuple):
    seconds: float
    sent_bytes: float  # by one GPU
    link_s: dict[str, float]  # how long it would keep each link busy, at that link's best rate for it


def placement(fabric: Fabric, group: Group) -> Placement:
    in_domain, in_unit = (group.fewest_together(size, fabric.gpus) for size in (fabric.domain, fabric.unit))
    return Placement(group.size, min(in_domain, in_unit), in_unit)


def between(fabric: Fabric, a: int, b: int) -> Placement:
    """Two ranks, as a group of their own."""
    return Placement(2, *(1 + (a // size == b // size) for size in (fabric.domain, fabric.unit)))


def _traffic(
    fabric: Fabric, collective: CollectiveKind, size: float, where: Placement, routing: Routing | None
) -> tuple[float, dict[int, float]]:
    """The bytes that one GPU sends, and their split between the ranks that stand for each way they go."""
    n, m, u = where
    near, far = fabric.neighbour(False, False), fabric.neighbour(True, False)
    to: dict[int, float] = defaultdict(float)
    if collective == "send":  # a ring of sends is as slow as its worst hop
        to[1 if m == n else near if u == n else far] = size
    elif collective == "all_to_all":
        to[1] += size * (m - 1) / n
        same_rail = 1 / min(m, fabric.rails)
        for other_unit, peers in ((False, u - m), (True, n - u)):
            to[fabric.neighbour(other_unit, False)] += size * peers / n * same_rail
            to[fabric.neighbour(other_unit, True)] += size * peers / n * (1 - same_rail)
    elif routing:  # once to each other domain, along the rail, and on from there to each rank over NVLink
        each_domain = size * routing.reaches(m / n) * (1 + (routing.skew - 1) / math.sqrt(m))  # m loads even out
        to[1] += size * routing.reaches(1 / n) * routing.skew * n * (m - 1) / m
        to[near] += each_domain * (u - m) / m
        to[far] += each_domain * (n - u) / m
    else:  # rings, one for each NIC that the group has: one hop in m leaves the domain, and one in u the unit
        sent = size * (n - 1) / n * (2 if collective == "all_reduce" else 1)
        leaves_domain, leaves_unit = (m < n) / m, (u < n) / u
        to[1] += sent * (1 - leaves_domain)
        to[near] += sent * (leaves_domain - leaves_unit)
        to[far] += sent * leaves_unit
    return sum(to.values()), {peer: sent for peer, sent in to.items() if sent > 0}


def link_curve(collective: CollectiveKind) -> str:
    """The name of the curve that a collective follows."""
    return "ring" if collective in ("all_gather", "reduce_scatter") else collective


def _curve(curves: LinkCurves, collective: CollectiveKind) -> LinkCurve:
    curve: LinkCurve = getattr(curves, link_curve(collective))
    return curve


def _hops(collective: CollectiveKind, where: Placement) -> float:
    """Steps that follow one another. NCCL turns to a tree for an all-reduce, or with one rank in each domain."""
    n, m, _ = where
    tree = m - 1 + 2 * math.log2(n / m)
    if collective == "all_reduce":
        return 2 * min(n - 1, tree)
    return 0 if collective == "send" else min(n - 1, tree) if m == 1 and collective != "all_to_all" else n - 1


def link_bytes(
    fabric: Fabric, collective: CollectiveKind, size: float, where: Placement, routing: Routing | None = None
) -> tuple[float, dict[str, float]]:
    """The bytes that one GPU sends, and those on its share of each link when its sibling groups do the same."""
    sent, to = _traffic(fabric, collective, size, where, routing)
    carried: dict[str, float] = defaultdict(float)
    for peer, amount in to.items():
        for link in fabric.route(peer):
            carried[link] += amount
    return sent, dict(carried)


def timed(
    curves: Curves, collective: CollectiveKind, where: Placement, wire_s: dict[str, float]
) -> tuple[float, dict[str, float]]:
    """A collective's seconds, and its busy seconds on each link, from its bytes over each link's line rate."""
    local, remote = _curve(curves.nvlink, collective), _curve(curves.network, collective)
    link_s = {link: s / (local if link == "nvlink" else remote).efficiency for link, s in wire_s.items()}
    nvlink_s = link_s.get("nvlink", 0) / (1 - local.few_peers / max(2, where.size))
    wire = blend(nvlink_s, max(link_s.get("nic", 0), link_s.get("spine", 0)), curves.link_blend)
    curve = local if where.in_domain == where.size else remote
    latency = (curve.latency_us + curve.hop_us * _hops(collective, where)) * US
    return latency + wire + math.sqrt(wire * curve.ramp_us * US), link_s


def transfer(
    curves: Curves,
    fabric: Fabric,
    collective: CollectiveKind,
    size: float,
    where: Placement,
    routing: Routing | None = None,
) -> Transfer:
    """One collective, alone on the fabric but for its sibling groups."""
    sent, carried = link_bytes(fabric, collective, size, where, routing)
    wire_s = {link: amount / fabric.bytes_per_s[link] for link, amount in carried.items()}
    seconds, link_s = timed(curves, collective, where, wire_s)
    return Transfer(seconds, sent, link_s)
