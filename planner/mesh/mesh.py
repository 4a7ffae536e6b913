"""The two meshes: one object owns every degree, checks them when built, and derives the rest."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from planner.files.errors import ScenarioError, either, nearest, refuse
from planner.mesh.groups import Group
from planner.spec.scenario import MESH_DEGREES, Layout, split_by
from planner.spec.values import divisors

Axis = Literal[
    "tp", "cp", "dp", "pp", "ep", "etp", "dense_shard", "dense_replicas", "expert_shard", "expert_replicas", "world"
]


class WeightAxes(NamedTuple):
    """The axes along which one mesh cuts a weight, shards what is left, and copies it."""

    name: str
    tensor: Axis
    shard: Axis
    replicas: Axis


DENSE = WeightAxes("dense", "tp", "dense_shard", "dense_replicas")
EXPERT = WeightAxes("expert", "etp", "expert_shard", "expert_replicas")


def weight_axes(routed: bool) -> WeightAxes:
    return EXPERT if routed else DENSE


def min_gpus(layout: Layout) -> int:
    """The smallest mesh with these degrees. It says nothing about memory."""
    if layout.mesh == "shared":
        return layout.pp * layout.tp * layout.cp * layout.ep
    return layout.pp * math.lcm(layout.tp * layout.cp, layout.etp * layout.ep)


@dataclass(frozen=True)
class Mesh:
    """The same ranks seen twice: once for non-expert weights, once for routed experts."""

    gpus: int
    min_gpus: int
    groups: dict[Axis, Group]

    def size(self, axis: Axis) -> int:
        return self.groups[axis].size

    def group(self, axes: tuple[Axis, ...]) -> Group:
        """The groups that span several axes at once."""
        return Group.of(*(part for axis in axes for part in self.groups[axis].axes))

    def pool(self, axes: WeightAxes) -> Group:
        """The ranks that compute with the same weights, which a shard width divides into shards and replicas."""
        return self.group((axes.shard, axes.replicas))

    @property
    def replicas_differ(self) -> bool:
        return self.size("dense_replicas") != self.size("expert_replicas")

    @classmethod
    def build(cls, layout: Layout, gpus: int) -> Self:
        """The mesh, or a `ScenarioError` if a product does not come out whole.

        From the innermost axis out, the dense mesh is tp, cp, dp, pp, and the expert mesh is etp, ep, the rest, pp.
        In a shared mesh, EP lies outside tp and cp instead.
        """
        check_gpus(layout, gpus)
        tp, cp, ep, etp = layout.tp, layout.cp, layout.ep, layout.etp
        stage = gpus // layout.pp
        ep_stride = tp * cp if layout.mesh == "shared" else etp
        pools = {
            "dense_shard": Group.of((stage // tp, tp)),
            "expert_shard": Group.of((ep_stride // etp, etp), (stage // (ep_stride * ep), ep_stride * ep)),
        }
        (dense_shard, dense_replicas), (expert_shard, expert_replicas) = _shards_and_replicas(layout, gpus, pools)
        groups: dict[Axis, Group] = {
            "tp": Group.of((tp, 1)),
            "cp": Group.of((cp, tp)),
            "dp": Group.of((stage // (tp * cp), tp * cp)),
            "dense_shard": dense_shard,
            "dense_replicas": dense_replicas,
            "etp": Group.of((etp, 1)),
            "ep": Group.of((ep, ep_stride)),
            "expert_shard": expert_shard,
            "expert_replicas": expert_replicas,
            "pp": Group.of((layout.pp, stage)),
            "world": Group.of((gpus, 1)),
        }
        return cls(gpus, min_gpus(layout), groups)


def check_gpus(layout: Layout, gpus: int, workable: Iterable[int] = ()) -> None:
    """A refusal suggests the nearest of the `workable` counts, or else the nearest multiples."""
    dense_inner = layout.tp * layout.cp
    if layout.mesh == "shared" and dense_inner % layout.etp:
        rule = f"in a shared mesh it must divide tp·cp = {dense_inner}"
        raise refuse("layout.etp", layout.etp, rule, nearest(layout.etp, divisors(dense_inner)))
    least = min_gpus(layout)
    if gpus % least:
        degrees = ", ".join(f"{axis}={degree}" for axis, degree in split_by(dict(layout), MESH_DEGREES).items())
        rule = f"must be a multiple of {least}, the smallest {layout.mesh} mesh for {degrees}"
        below = gpus // least * least
        multiples = [count for count in (below, below + least) if count]
        raise refuse("cluster.gpus", gpus, rule, nearest(gpus, workable) or multiples)


def widths(pool: Group) -> list[int]:
    """The shard widths into which a pool of data-parallel ranks can be cut."""
    return [width for width in divisors(pool.size) if pool.split(width)]


def _shards_and_replicas(layout: Layout, gpus: int, pools: dict[str, Group]) -> list[tuple[Group, Group]]:
    """Cut the data-parallel ranks of each mesh into a shard group and a replica group. `pools` is by width key."""
    given = {key: getattr(layout, key) for key in pools if getattr(layout, key)}
    if layout.sharding == "ddp":
        for key, width in given.items():
            if width > 1:
                raise refuse(f"layout.{key}", width, 'layout.sharding = "ddp" shards nothing', [1, '"auto"'])
        given = dict.fromkeys(pools, 1)
    _check_widths(given, pools, gpus)
    if layout.mesh == "shared" and layout.sharding != "ddp" and given:
        given = _with_one_replica_count(given, pools["dense_shard"], pools["expert_shard"])
    splits = (pool.split(given.get(key, pool.size)) for key, pool in pools.items())
    return [split for split in splits if split]


def _check_widths(given: dict[str, int], pools: dict[str, Group], gpus: int) -> None:
    """Both widths often break together, when the GPU count changes, so one message covers both."""
    wrong = {key: width for key, width in given.items() if not pools[key].split(width)}
    if not wrong:
        return
    sizes = " and ".join(str(pools[key].size) for key in wrong)
    options = " with ".join(f"{key} = {either(nearest(width, widths(pools[key])))}" for key, width in wrong.items())
    raise ScenarioError(
        f"{_named(wrong)}: must divide the ranks that hold the same weights, {sizes} on {gpus} GPUs. "
        f'Try {options}, or "auto".'
    )


def _with_one_replica_count(given: dict[str, int], dense: Group, expert: Group) -> dict[str, int]:
    """Both widths of a shared mesh, from the one or two that are given."""
    pairs = []
    for width in widths(expert):
        replicas = expert.size // width
        if dense.size % replicas == 0:
            pairs.append({"dense_shard": dense.size // replicas, "expert_shard": width})
    for pair in pairs:
        if given.items() <= pair.items():
            return pair
    closest = [min(pairs, key=lambda pair: abs(math.log(pair[key] / width))) for key, width in given.items()]
    options = dict.fromkeys(" with ".join(f"{key} = {width}" for key, width in pair.items()) for pair in closest)
    raise ScenarioError(f"{_named(given)}: a shared mesh has one replica count for all weights. Try {either(options)}.")


def _named(given: dict[str, int]) -> str:
    return " and ".join(f"layout.{key} = {width}" for key, width in given.items())
