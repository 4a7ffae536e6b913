import itertools
import json
from collections import Counter

import pytest
from jobs import MOE, composer, small

import planner
from planner.mesh.groups import Group
from planner.mesh.mesh import Mesh, min_gpus
from planner.spec.scenario import Layout


@pytest.mark.parametrize("kind", ["independent", "shared"])
def test_the_smallest_mesh_is_the_first_that_builds(kind):
    def builds(layout, gpus):
        try:
            return Mesh.build(layout, gpus).gpus == gpus
        except planner.ScenarioError:
            return False

    for tp, cp, ep, pp in itertools.product((1, 2), (1, 2, 3), (1, 4, 6), (1, 3)):
        layout = Layout(tp=tp, cp=cp, ep=ep, pp=pp, mesh=kind)
        divisible = (n for n in itertools.count(1) if n % (pp * tp * cp) == n % (pp * ep) == 0)
        assert min_gpus(layout) == (next(divisible) if kind == "independent" else pp * tp * cp * ep)
        assert next(n for n in itertools.count(1) if builds(layout, n)) == min_gpus(layout)


def test_composers_two_meshes_have_different_replica_counts():
    assert vars(composer().mesh) == {
        "min_gpus": 8,
        "dp": 256,
        "dense_shard": 32,
        "dense_replicas": 16,
        "expert_shard": 32,
        "expert_replicas": 2,
        "microbatches": 1,
    }


def test_a_shared_mesh_derives_one_width_from_the_other():
    mesh = composer(layout__mesh="shared", layout__dense_shard="auto").mesh
    assert (mesh.min_gpus, mesh.dense_shard, mesh.dense_replicas, mesh.expert_replicas) == (16, 256, 2, 2)


@pytest.mark.parametrize("axes", [[(6, 1)], [(4, 3)], [(2, 1), (3, 16)], [(16, 2)], [(3, 8)], [(12, 4)]])
@pytest.mark.parametrize("enclosure", [4, 8, 12, 64])
def test_the_worst_placed_group_is_the_one_that_counting_finds(axes, enclosure):
    group = Group.of(*axes)
    counted = min(min(Counter(member // enclosure for member in group.members(rank)).values()) for rank in range(96))
    assert group.fewest_together(enclosure, 96) == counted


@pytest.mark.parametrize(
    ("layers", "pp", "expected"),
    [
        (8, 4, (2, 2, 2, 2)),
        (61, 8, (7, 8, 8, 8, 8, 8, 8, 6)),
        (126, 8, (15, 16, 16, 16, 16, 16, 16, 15)),
        (6, 8, (0, *[1] * 6, 0)),
    ],
)
def test_stages_are_balanced_counting_the_embedding_and_the_head(layers, pp, expected):
    assert small(MOE | {"layers": layers}, layout__pp=pp).layout.stage_layers == expected


def test_whole_experts_are_cut_until_there_are_too_few():
    splits = [small(cluster__gpus=gpus, layout__ep=8).layout.expert_split for gpus in (32, 64)]
    assert splits == ["experts", "rows"]


def test_a_wrong_gpu_count_is_answered_with_counts_at_which_the_whole_scenario_works():
    with pytest.raises(planner.ScenarioError, match="Try 256 or 512"):
        composer(cluster__gpus=500)


def test_degrees_that_no_shared_mesh_has_get_no_smallest_shared_mesh(cli):
    assert "no shared mesh" in cli("mesh", "--ep", 8, "--etp", 2)[1]
    assert json.loads(cli("mesh", "--ep", 8, "--etp", 2, "--json")[1])["shared"]["min_gpus"] is None


def test_the_mesh_command_takes_a_scenario_and_its_flags_override_it(cli):
    def mesh(*words):
        return json.loads(cli("mesh", *words, "--json")[1])

    assert mesh("one-node") == mesh("--cp", 2, "--ep", 8, "--gpus", 8)
    assert mesh("one-node", "--ep", 4, "--cp", 1, "--gpus", 16) == mesh("--ep", 4, "--gpus", 16)
    assert mesh("one-node", "--set", "layout.ep=2") == mesh("one-node", "--ep", 2)
    sizes = mesh("composer-2.5")["independent"]["sizes"]
    assert (sizes["dense_shard"], sizes["expert_shard"]) == (32, 32)
    assert "One shared mesh (the scenario's)" in cli("mesh", "one-node", "--ep", 4, "--set", "layout.mesh=shared")[1]
    assert cli("mesh", "one-node", "--set", "layout.mesh=shared")[0] == 2
    status, _, errors = cli("mesh", "one-node", "--ep", 3, "--gpus", 6)
    assert status == 0 and "would not run on it. layout.ep = 3" in errors
    assert "Keep one" in cli("mesh", "one-node", "--ep", 4, "--set", "layout.ep=2")[2]
    assert "none is given" in cli("mesh", "--set", "layout.ep=2")[2]
