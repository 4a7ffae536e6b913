"""What people write reaches the search, the dashboard and `show` as it reaches the loader."""

import json
from pathlib import Path

import pytest
from jobs import small

import planner
from planner.cli.over import split_thousands
from planner.views.dashboard.state import State, Upload

PINS = {"search": {"tp": 1, "pp": 1, "cp": 1, "micro_batch": 1, "recompute": "full", "sharding": "fsdp", "budget": 1}}


def test_a_framework_s_name_pins_a_search():
    found = planner.search(small().written | PINS, {"layout.expert_parallel_degree": 4})
    assert found.scenario.search.ep == (4,) and found.best[0].scenario.layout.ep == 4


def test_a_shard_width_that_no_layout_has_gets_a_note():
    widths = {"search.ep": 2, "search.dense_shard": [3, 8], "search.expert_shard": [4, 16]}
    assert [note for note in planner.search(small().written | PINS, widths).notes if note.startswith("No legal")] == [
        "No legal layout on 16 GPUs has search.dense_shard = 3.",
        "No legal layout on 16 GPUs has search.expert_shard = 16.",
    ]


def test_a_phase_gives_the_dashboard_no_path_to_read(tmp_path):
    (path := tmp_path / "mine.toml").write_text('base = "deepseek-v2-lite"')
    uploaded = {"scenario": Upload("a.toml", {"extends": "one-node", "phase": [{"model": str(path)}]})}
    harmless = {"scenario": Upload("a.toml", {"extends": "one-node", "phase": [{"layout": {"ep": 2}}]})}
    assert State(uploads=harmless).read({}).cluster.gpus == 8
    for state in (State(uploads=uploaded), State(uploads=harmless, changes={"phase.1.model": str(path)})):
        with pytest.raises(planner.ScenarioError, match="this page reads no paths"):
            state.read({})


def test_show_takes_the_longer_names(cli):
    assert json.loads(cli("show", "H100-SXM", "--json")[1])["name"] == "h100"


def test_thousands_that_over_splits_get_a_warning():
    assert list(split_thousands(["cluster.gpus=64,128,256,512", 'training.seq_len="8,192",16k'])) == []
    assert [line[-6:] for line in split_thousands(["training.seq_len=8,192,32,768"])] == [" 8192.", "32768."]


def test_a_trace_never_replaces_the_scenario(cli):
    Path("job.json").write_text(text := '{"extends": "one-node"}')
    assert cli("run", "job.json", "--trace", "./job.json")[0] == cli("run", "job.json", "--trace", "base.toml")[0] == 2
    assert Path("job.json").read_text() == text


def test_a_batch_given_in_tokens_is_noticed():
    result = planner.simulate(planner.load("one-node", {"training.global_batch": "64k", "training.tokens": "10M"}))
    assert "training.global_batch counts sequences" in str(result.warnings)
