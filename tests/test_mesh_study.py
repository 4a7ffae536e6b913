"""Independent meshes against a shared one: the verdict of a comparison, the shipped study, and the dashboard's grid."""

import json
from itertools import product
from pathlib import Path

import pytest
from jobs import with_step_time

import planner
from planner.spec.loading.scenario import read_scenario
from planner.studies.step import mesh_study
from planner.studies.step.difference import PART_NAMES, difference, merit
from planner.studies.step.mesh_study_result import BestWidths, GridPoint, MeshCell, MeshGrid
from planner.studies.sweeps import study_file
from planner.views.dashboard import deferred
from planner.views.dashboard.pages import Pages
from planner.views.dashboard.state import State
from planner.views.figures import mesh_grid

JOB = {
    "model": {"base": "moonlight-16b-a3b", "layers": 3},
    "cluster": {"system": "b300", "gpus": 32},
    "training": {"seq_len": 2048, "global_batch": 32},
    "layout": {"cp": 2, "ep": 8, "sharding": "fsdp"},
}
OWN_POINT = GridPoint(gpus=32, micro_batch=1, global_batch=32)


def run(overrides):
    return planner.simulate(planner.load(JOB, overrides))


def test_a_slower_nic_is_blamed_on_the_gathers_that_cross_it(cli):
    Path("job.json").write_text(json.dumps(JOB))
    words = ["compare", "job.json", "--over", "cluster.nic_gbps=25,800"]
    found = json.loads(cli(*words, "--json")[1])
    case, (slow, fast) = found["cases"][0], (result["step"] for result in found["results"])
    gap = case["verdict"]["difference"]
    assert (case["winner"], gap["part"]) == ("nic_gbps=800", "dp")
    assert gap["speedup"] == pytest.approx(slow["time_s"] / fast["time_s"])
    assert sum(gap["saved_s"].values()) == pytest.approx(slow["time_s"] - fast["time_s"], rel=0.02)
    assert gap["saved_s"].keys() == PART_NAMES.keys()
    assert f"nic_gbps=800 wins by {gap['speedup'] - 1:.1%}. It saves on exposed gathers" in " ".join(
        cli(*words)[1].split()
    )


def test_steps_of_different_sizes_are_compared_for_as_many_tokens():
    large, small = run({"training.global_batch": 128}), run({})
    gap = difference(large, small)
    assert gap.saved_s["optimizer"] == pytest.approx(4 * small.optimizer.time_s - large.optimizer.time_s)
    assert "for as many tokens a GPU" in gap.reason


def test_an_alternative_that_does_not_fit_cannot_win_and_equals_have_no_winner():
    lean, fast = (run({"training.recompute": policy, "training.seq_len": "32k"}) for policy in ("full", "none"))
    between_gib = (lean.memory.peak_gib + fast.memory.needed_gib) / 2
    settings = {"training.seq_len": "32k", "cluster.memory_gib": between_gib}
    case = planner.compare(JOB, {"training.recompute": ["none", "full"]}, settings).cases[0]
    assert (case.winner, case.verdict.difference.part) == ("full", "memory")
    assert case.verdict.difference.speedup < 1 and "activations" in case.verdict.difference.reason
    case = planner.compare(JOB, {"cluster.usd_per_gpu_hour": [1, 2]}).cases[0]
    assert (case.winner, case.verdict.too_close, case.verdict.difference.part) == (None, True, None)


def test_brief_cases_get_a_verdict_but_no_table_and_no_sizing(cli):
    study = {
        "size": True,
        "alternatives": [{"name": "slow", "cluster.nic_gbps": 25}, {"name": "fast", "cluster.nic_gbps": 800}],
        "brief_cases": [{"name": f"{tokens} tokens", "training.seq_len": tokens} for tokens in (512, 1024)],
    }
    Path("study.json").write_text(json.dumps(JOB | {"study": study}))
    out = cli("compare", "study.json")[1]
    assert "Of 2 cases, slow wins none, and fast wins 2." in out and "MFU" not in out
    assert max(map(len, out.splitlines())) <= 80
    assert not any("fewest_gpus" in one.figures for one in planner.compare("study.json").cases[0].alternatives)


def test_the_shipped_study_has_the_dashboards_points_and_marks_the_assumed_one():
    study, composer = study_file.read_study(["meshes"]), planner.simulate(planner.load("composer-2.5"))
    points = {}
    for name in study.brief_cases:
        scenario = read_scenario(study.cases[name]["Shared"])
        points[name] = GridPoint(scenario.cluster.gpus, *scenario.search.micro_batch, scenario.training.global_batch)
        assert f"{points[name].gpus:,} GPUs, micro-batch {points[name].micro_batch}" in name
        assert scenario.search.recompute == (composer.scenario.training.recompute,)
    grid = mesh_study.empty_grid(composer)
    assert sorted(points.values()) == sorted(grid.points)
    assert [point for name, point in points.items() if "as assumed" in name] == grid.points[:1]


def test_the_best_widths_match_trying_every_pair_with_and_without_a_memory_limit():
    pairs = {"independent": product((1, 2, 4, 8, 16, 32), (1, 2, 4)), "shared": [(8, 1), (16, 2), (32, 4)]}
    every = {
        mesh: [run({"layout": {"mesh": mesh, "dense_shard": dense, "expert_shard": expert}}) for dense, expert in each]
        for mesh, each in pairs.items()
    }
    tight_gib = 1.001 * max(results[-1].memory.needed_gib for results in every.values())
    for limit_gib in (1000, tight_gib):
        cell = mesh_study.mesh_cell(planner.load(JOB), OWN_POINT, limit_gib)
        for mesh, results in every.items():
            best_s = min(result.step.time_s for result in results if result.memory.needed_gib <= limit_gib)
            assert getattr(cell, mesh).result.step.time_s == pytest.approx(best_s, rel=0.002)


def test_the_grid_says_when_memory_forces_a_wider_shard():
    slow_network = {"cluster.nic_gbps": 25, "training.global_batch": 128}
    widest = run(slow_network)
    cell = mesh_study.mesh_cell(widest.scenario, GridPoint(32, 1, 128), 1.001 * widest.memory.needed_gib)
    best, faster = cell.independent.result, cell.independent.too_large
    assert faster.step.time_s < best.step.time_s and faster.memory.needed_gib > best.memory.needed_gib
    assert "Memory keeps independent from" in mesh_grid.grid_panel(MeshGrid([cell.point], [cell], 0)).table.rows[0][-1]


@pytest.mark.parametrize(
    ("shared_s", "words"), [(1.5, "win: +50.0%"), (1.02, "do not clearly win: +2.0%"), (0.6, "lose: −40.0%")]
)
def test_the_verdict_follows_the_step_times(shared_s, words):
    independent, shared = (run({"training.seq_len": 65536, "layout.ep": ep}) for ep in (8, 4))
    sides = [independent, with_step_time(shared, shared_s * independent.step.time_s)]
    gap = difference(*sorted(sides, key=merit, reverse=True))
    assert words in mesh_grid.verdict(MeshCell(OWN_POINT, *map(BestWidths, sides), gap, width_speedup=1))


def test_a_mesh_that_cannot_run_says_why():
    cell = mesh_study.mesh_cell(planner.load(JOB), GridPoint(8, 1, 8), limit_gib=1000)
    assert mesh_grid.outcome(cell) == "independent wins" and "multiple of 16" in mesh_grid.verdict(cell)
    cell = mesh_study.mesh_cell(planner.load(JOB), OWN_POINT, limit_gib=1)
    assert mesh_grid.outcome(cell) == "neither runs" and "at the widest shards" in mesh_grid.verdict(cell)


def test_the_dashboard_answers_for_the_scenario_first_and_then_fills_the_grid():
    pages = Pages({})
    state = State("one-node").changed({"model.layers": 2, "training.global_batch": 16, "layout.sharding": "fsdp"})
    replies = [deferred.mesh_part(pages, state)]
    assert replies[0].progress and "8 GPUs and micro-batch of" in replies[0].html
    while replies[-1].progress:
        replies.append(deferred.mesh_part(pages, state))
    assert replies[-1].html.count("<tr>") == 1 + 6  # 8 and 32 GPUs, since 4 are fewer than the smallest mesh


@pytest.mark.parametrize(
    ("changes", "why"),
    [({"model": "qwen3-0.6b", "layout.ep": 1}, "model is dense"), ({"layout.sharding": "zero1"}, "sharding = zero1")],
)
def test_the_dashboard_says_when_the_grid_does_not_apply(changes, why):
    reply = deferred.mesh_part(Pages({}), State("one-node").changed(changes))
    assert not reply.progress and "does not apply" in reply.html and why in reply.html
