"""The same degrees as independent meshes and as one shared mesh."""

from typing import Any, NamedTuple

from planner.files.errors import ScenarioError
from planner.mesh.mesh import Axis, Mesh, min_gpus
from planner.spec.scenario import Cluster, Layout
from planner.spec.values import validate

AXES: tuple[Axis, ...] = ("tp", "cp", "dense_shard", "etp", "ep", "expert_shard", "pp")
MOST_LISTED = 4096


class MeshOption(NamedTuple):
    """One way to lay the ranks out, or the `problem` that rules it out on the GPUs asked for."""

    min_gpus: int
    mesh: Mesh | None
    problem: str = ""
    possible: bool = True  # on any number of GPUs

    def to_dict(self) -> dict[str, Any]:
        mesh = self.mesh
        if mesh is None:
            return {"min_gpus": self.min_gpus if self.possible else None, "problem": self.problem}
        sizes = {axis: mesh.size(axis) for axis in AXES}
        tree: dict[str, Any] = {"min_gpus": self.min_gpus, "gpus": mesh.gpus, "sizes": sizes}
        if mesh.gpus <= MOST_LISTED:
            tree["groups"] = {axis: _rank_lists(mesh, axis) for axis in AXES}
        return tree


def _rank_lists(mesh: Mesh, axis: Axis) -> list[list[int]]:
    group = mesh.groups[axis]
    return [group.members(rank) for rank in range(mesh.gpus) if group.first(rank) == rank]


def both_ways(degrees: dict[str, object], gpus: object | None) -> dict[str, MeshOption]:
    """Each way on `gpus`, or on its own smallest mesh. It is an error if not even independent meshes work."""
    count = None if gpus is None else validate(Cluster, {"system": "", "gpus": gpus}, "cluster").gpus
    return both_ways_of(validate(Layout, degrees, "layout"), count)


def both_ways_of(layout: Layout, gpus: int | None) -> dict[str, MeshOption]:
    """The same for a whole layout, with its shard widths. It is an error if its own kind of mesh does not work."""
    options = {}
    for kind in ("independent", "shared"):
        as_kind = layout.model_copy(update={"mesh": kind})
        least = min_gpus(as_kind)
        try:
            options[kind] = MeshOption(least, Mesh.build(as_kind, gpus or least))
        except ScenarioError as error:
            if kind == layout.mesh:
                raise
            possible = kind == "independent" or layout.tp * layout.cp % layout.etp == 0
            options[kind] = MeshOption(least, None, str(error), possible)
    return options
