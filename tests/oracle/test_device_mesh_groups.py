"""The planner's rank groups, against those of `DeviceMesh`."""

import pytest
import torch.distributed as dist
from oracle_scenarios import small_scenario
from oracle_sharding import device_mesh, fake_world

from planner.workload.legality import legal_job

GPUS = 96
RANKS = [0, 29, 58, 95]


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize(
    "layout",
    [
        {"cp": 2, "ep": 4, "dense_shard": 8, "expert_shard": 12},
        {"tp": 2, "cp": 2, "pp": 2, "ep": 3, "etp": 2, "dense_shard": 6, "expert_shard": 4},
        {"tp": 4, "pp": 3, "ep": 2, "dense_shard": 2, "expert_shard": 8},
    ],
)
def test_independent_meshes(layout, rank):
    scenario = small_scenario("gqa", GPUS, layout)
    given = scenario.layout
    with fake_world(GPUS, rank):
        meshes = [
            device_mesh(pp=given.pp, dp=-1, cp=given.cp, tp=given.tp),
            device_mesh(pp=given.pp, dense_replicas=-1, dense_shard=given.dense_shard, tp=given.tp),
            device_mesh(pp=given.pp, expert_replicas=-1, expert_shard=given.expert_shard, ep=given.ep, etp=given.etp),
            device_mesh(world=-1),
        ]
        real = {axis: dist.get_process_group_ranks(m.get_group(axis)) for m in meshes for axis in m.mesh_dim_names}
    assert {axis: group.members(rank) for axis, group in legal_job(scenario).mesh.groups.items()} == real


@pytest.mark.parametrize("rank", RANKS)
def test_shared_mesh(rank):
    layout = {"mesh": "shared", "pp": 2, "ep": 2, "cp": 2, "tp": 2, "dense_shard": 12}
    spans = {
        "pp": ("pp",),
        "tp": ("tp",),
        "cp": ("cp",),
        "ep": ("ep",),
        "dp": ("replicas", "shard", "ep"),
        "dense_shard": ("shard", "ep", "cp"),
        "dense_replicas": ("replicas",),
        "expert_shard": ("shard", "cp", "tp"),
        "expert_replicas": ("replicas",),
    }
    with fake_world(GPUS, rank):
        mesh = device_mesh(pp=2, replicas=2, shard=3, ep=2, cp=2, tp=2)
        real = {axis: mesh[names].mesh.flatten().tolist() for axis, names in spans.items()}
    groups = legal_job(small_scenario("gqa", GPUS, layout)).mesh.groups
    assert {axis: groups[axis].members(rank) for axis in spans} == real
