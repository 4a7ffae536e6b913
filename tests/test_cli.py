"""The answers of `run`, `muon`, `mesh`, `list`, `show` and `init`, and what start-up imports."""

import json
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

import planner
from planner.spec.loading import catalog

ON_8_GPUS = ["--set", "cluster.gpus=8", "--set", "layout.dense_shard=auto", "--set", "layout.expert_shard=auto"]


def test_run_answers_on_one_screen(cli):
    status, out, err = cli("run", "composer-2.5")
    lines = out.splitlines()
    assert (status, err) == (0, "")
    assert len(lines) <= 37 and max(map(len, lines)) <= 80
    for words in ("fits: ", "80% interval", "Muon", "Bottleneck", "activations", "recompute", "Assumed"):
        assert words in out
    assert "No published run has the combination of B300, HSDP and Muon" in " ".join(out.split())


def test_json_is_the_librarys_result_and_nothing_else():
    done = subprocess.run(
        [sys.executable, "-m", "planner", "run", "one-node", "--json"], capture_output=True, check=True
    )
    assert json.loads(done.stdout) == planner.simulate(planner.load("one-node")).to_dict()


def test_kimi_on_8_gpus_does_not_fit_and_that_is_an_answer(cli):
    status, out, _ = cli("run", "composer-2.5", *ON_8_GPUS)
    memory = json.loads(cli("run", "composer-2.5", *ON_8_GPUS, "--json")[1])["memory"]
    assert status == 0
    assert memory["peak_gib"] > 1_026_408_209_408 * 12 / 8 / 2**30
    assert "does not fit" in out and f"{memory['peak_gib'] - memory['capacity_gib']:,.1f} GiB over" in out


def test_tokens_give_days_and_cost(cli):
    result = json.loads(cli("run", "composer-2.5", "--set", "training.tokens=1T", "--json")[1])
    steps, hours = 29_803, result["step"]["time_s"] / 3600  # 1e12 / (1024 · 32768), rounded up
    expected = {"steps": steps, "days": steps * hours / 24, "gpu_hours": steps * hours * 512}
    assert result["run"] == pytest.approx(expected | {"cost_usd": steps * hours * 512 * 5.7})
    assert "(assumed)" in cli("run", "composer-2.5", "--set", "training.tokens=1T")[1]
    assert (
        "(assumed)"
        not in cli("run", "composer-2.5", "--set", "training.tokens=1T", "--set", "cluster.usd_per_gpu_hour=3")[1]
    )


def test_mesh_draws_8_against_16(cli):
    _, out, _ = cli("mesh", "--cp", 2, "--ep", 8)
    text = " ".join(out.split())
    assert "8 GPUs with independent meshes, against 16 GPUs" in text
    assert "cp A A B B C C D D dense_shard" in text and "ep A B A B" in text
    assert "not a promise" in text
    both = json.loads(cli("mesh", "--cp", 2, "--ep", 8, "--json")[1])
    assert (both["independent"]["min_gpus"], both["shared"]["min_gpus"]) == (8, 16)
    assert both["shared"]["groups"]["ep"] == [list(range(0, 16, 2)), list(range(1, 16, 2))]


def test_mesh_on_a_count_that_only_independent_meshes_allow(cli):
    both = json.loads(cli("mesh", "--cp", 2, "--ep", 8, "--gpus", 24, "--json")[1])
    assert both["independent"]["sizes"]["expert_shard"] == 3
    assert "multiple of 16" in both["shared"]["problem"]
    assert cli("mesh", "--cp", 2, "--ep", 8, "--gpus", 12)[0] == 2


def test_muon_shows_the_optimizer_of_run(cli):
    assert (
        json.loads(cli("muon", "composer-2.5", "--json")[1])["optimizer"]
        == json.loads(cli("run", "composer-2.5", "--json")[1])["optimizer"]
    )
    assert "47.5 PFLOP" in cli("muon", "composer-2.5")[1]
    assert "uses AdamW" in cli("muon", "one-node", "--set", "optimizer.name=adamw")[1]


@pytest.mark.parametrize(
    "words",
    [
        ["composer-2.5"],
        ["one-node", "--set", "layout={pp=2,vpp=2,ep=4}"],
        ["one-node", "--set", "simulation.slow_gpus.1=0.5", "--set", "model.layers=3"],
    ],
)
def test_the_trace_covers_the_step_and_no_slices_overlap(cli, words):
    result = json.loads(cli("run", *words, "--trace", "t.json", "--json")[1])
    events, threads = json.loads(Path("t.json").read_text())["traceEvents"], defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            threads[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert all(end <= start for slices in threads.values() for (_, end), (start, _) in pairwise(slices))
    assert max(slices[-1][1] for slices in threads.values()) / 1e6 == pytest.approx(result["step"]["time_s"], rel=1e-4)
    held = max(sum(event["args"].values()) for event in events if event["ph"] == "C")
    assert held == pytest.approx(result["memory"]["allocated_gib"], abs=0.01)
    assert {"attention", "ep dispatch", "dense gather", "momentum"} <= {event["name"] for event in events}


def test_everything_listed_can_be_shown_and_used_again_as_a_file(cli):
    listed = json.loads(cli("list", "--json")[1])
    assert [len(listed[f"{kind}s"]) for kind in catalog.FOLDERS] == [9, 39, 15, 4]
    for name in (name for kind in catalog.FOLDERS for name in listed[f"{kind}s"]):
        status, out, _ = cli("show", name)
        assert status == 0
        Path(f"{name}.toml").write_text(out)
    copies = {"model": "kimi-k2.5.toml", "cluster.system": "b300.toml", "stack.name": "custom.toml"}
    assert (
        planner.simulate(planner.load("composer-2.5.toml", copies)).step
        == planner.simulate(planner.load("composer-2.5")).step
    )


def test_init_writes_a_scenario_that_fits_and_replaces_nothing_unasked(cli):
    assert cli("init", "job.toml")[0] == 0
    assert json.loads(cli("run", "job.toml", "--json")[1])["fits"]
    Path("job.toml").write_text("mine")
    assert cli("init", "job.toml")[0] == 2 and Path("job.toml").read_text() == "mine"
    assert cli("init", "job.toml", "--force")[0] == 0 and Path("job.toml").read_text() == cli("init")[1]


@pytest.mark.parametrize(
    "words",
    [
        ["run", "composer"],
        ["run", "missing.toml"],
        ["run", "one-node", "--set", "layout.ep"],
        ["run", "one-node", "--set", "layout.ep=7", "--json"],
        ["run", "one-node", "--trace", "no/folder.json"],
        ["muon", "one-node", "--set", "optimizer.in_flight=0"],
        ["mesh", "--cp", "0"],
        ["show", "b30"],
        ["validate", "missing.jsonl"],
    ],
)
def test_bad_input_exits_with_2_and_one_line(cli, words):
    status, out, err = cli(*words)
    assert (status, out, err.count("\n")) == (2, "", 1)


def test_a_name_that_looks_like_markup_stays_text(cli):
    assert "[bold]x[/nothing]" in cli("run", "one-node", "--set", 'model.name="[bold]x[/nothing]"')[1]


SLOW_IMPORTS = {"dash", "jinja2", "networkx", "numpy", "planner.sim", "plotly", "pydantic", "scipy", "simpy"}
LIST_IMPORTS_AT_EXIT = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from planner.cli import main
main()
"""


@pytest.mark.parametrize("words", ["--version", "--help", "run --help"])
def test_version_and_help_import_nothing_slow(words):
    command = [sys.executable, "-c", LIST_IMPORTS_AT_EXIT, *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(done.stderr.split())
    assert "planner" in done.stdout and "planner.cli" in imported
    assert imported & SLOW_IMPORTS == set()
