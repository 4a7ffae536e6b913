"""The same degrees as independent meshes and as one shared mesh."""

from typing import Any, NamedTuple

from planner.files.errors import ScenarioError
from planner.mesh.mesh import Axis, Mesh, min_gpus
from planner.spec.scenario import Cluster, Layout
from planner.spec.values import validate

AXES: tuple[Axis, ...] = ("tp", "cp", "dense_shard", "etp", "ep", "expert_shard", "pp")
MOST_LISTED = 4096


class Side(NamedTuple):
    """One way to lay the ranks out, or the `problem` that rules it out on the GPUs asked for."""

    min_gpus: int
    mesh: Mesh | None
    problem: str = ""
    possible: bool = True  # on any number of GPUs

    def to_dict(self) -> dict[str, Any]:
        if self.mesh is None:
            return {"min_gpus": self.min_gpus if self.possible else None, "problem": self.problem}
        sizes = {
            "min_gpus": self.min_gpus,
            "gpus": self.mesh.gpus,
            "sizes": {axis: self.mesh.size(axis) for axis in AXES},
        }
        if self.mesh.gpus > MOST_LISTED:
            return sizes
        ranks, groups = range(self.mesh.gpus), {axis: self.mesh.groups[axis] for axis in AXES}
        return sizes | {
            "groups": {axis: [g.members(r) for r in ranks if g.first(r) == r] for axis, g in groups.items()}
        }


def both_ways(degrees: dict[str, object], gpus: object | None) -> dict[str, Side]:
    """Each way on `gpus`, or on its own smallest mesh. It is an error if not even independent meshes work."""
    count = None if gpus is None else validate(Cluster, {"system": "", "gpus": gpus}, "cluster").gpus
    sides = {}
    for kind in ("independent", "shared"):
        layout = validate(Layout, degrees | {"mesh": kind}, "layout")
        try:
            sides[kind] = Side(min_gpus(layout), Mesh.build(layout, count or min_gpus(layout)))
        except ScenarioError as error:
            if kind == "independent":
                raise
            sides[kind] = Side(min_gpus(layout), None, str(error), layout.tp * layout.cp % layout.etp == 0)
    return sides
