"""Which group, replica and pipeline stage a GPU belongs to, and where it is in the racks."""

from typing import NamedTuple

from planner.machine.fabric import Fabric, fabric_of
from planner.mesh.groups import Group
from planner.mesh.mesh import Axis, Mesh
from planner.spec.scenario import Scenario
from planner.workload.legality import legal_job


class RankPlacement(NamedTuple):
    """A job's device mesh, and the network fabric that its ranks are placed on."""

    mesh: Mesh
    fabric: Fabric

    def stage_of(self, rank: int) -> int:
        return _index_in_group(self.mesh.groups["pp"], rank)

    def replica_of(self, replica_axis: Axis, rank: int) -> int:
        """Which replica of its stage's dense or expert weights a rank belongs to."""
        return _index_in_group(self.mesh.groups[replica_axis], rank)


def rank_placement(scenario: Scenario) -> RankPlacement:
    mesh = legal_job(scenario).mesh
    fabric = fabric_of(scenario.system, scenario.cluster.gpus)
    return RankPlacement(mesh, fabric)


def _index_in_group(group: Group, rank: int) -> int:
    """A rank's index among the members of its group, in which the first axis varies fastest."""
    index = 0
    for size, stride in reversed(group.axes):
        coordinate = rank // stride % size
        index = index * size + coordinate
    return index
