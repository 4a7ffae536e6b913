"""Which group, replica and stage a GPU belongs to, beside where it stands in the racks."""

from typing import NamedTuple

from planner.machine.fabric import Fabric, fabric_of
from planner.mesh.groups import Group
from planner.mesh.job import legal_job
from planner.mesh.mesh import Axis, Mesh
from planner.spec.scenario import Scenario


class RankPlacement(NamedTuple):
    mesh: Mesh
    fabric: Fabric

    def copy_of(self, replicas: Axis, rank: int) -> tuple[int, int]:
        """The pipeline stage that a rank is in, and its replica of that stage's weights."""
        return _position(self.mesh.groups["pp"], rank), _position(self.mesh.groups[replicas], rank)


def placement(scenario: Scenario) -> RankPlacement:
    return RankPlacement(legal_job(scenario).mesh, fabric_of(scenario.system, scenario.cluster.gpus))


def _position(group: Group, rank: int) -> int:
    position = 0
    for size, stride in reversed(group.axes):
        position = position * size + rank // stride % size
    return position
