"""`--versus`: a scenario, or several keys with their values."""

import json
from pathlib import Path

import pytest

import planner
from planner.cli.over import parse_versus
from planner.files.errors import ScenarioError
from planner.spec.loading.scenario import parse_settings


@pytest.mark.parametrize(
    "settings",
    [
        ["layout.pp=8", "training.micro_batch=2"],
        ["layout.pp=8", " training.micro_batch = 2"],
        ["cluster.gpus=1,024"],
        ["cluster.gpus=1,024", "training.seq_len=32,768", "model=kimi-k2"],
        ['training.recompute=["mlp","moe"]', "layout.ep=8"],
        ["training.recompute=mlp,moe", "layout.ep=8"],
        ["layout={pp=2,ep=4}", "cluster.gpus=64"],
        ['about.description="a,layout.pp=2"'],
        ["about.description=small, lr=3e-4 [draft"],
        ["about.description=small", "layout.pp=2"],
        ["phase.long context.training.tokens=1B", "phase.rl.cluster.gpus=8"],
        ["layout.pp=8", "misspelt=2"],
    ],
)
def test_each_setting_is_read_as_set_reads_it(settings):
    assert parse_versus(",".join(settings)) == parse_settings(settings)


def test_a_scenario_and_a_file_keep_their_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pp=2,ep=4.toml").touch()
    assert parse_versus("composer-2.5") is None
    assert parse_versus("pp=2,ep=4.toml") is None
    assert parse_versus("stack.name=pp=2,ep=4.toml") == {"stack.name": "pp=2,ep=4.toml"}


@pytest.mark.parametrize(
    ("word", "message"),
    [("layout.pp=2,layout.pp=4", "layout.pp is given twice"), ("layout.pp=2,layout.ep=", "must be"), ("=2", "must be")],
)
def test_bad_settings_are_refused(word, message):
    with pytest.raises(ScenarioError, match=message):
        parse_versus(word)


def test_a_plan_takes_every_key(cli):
    job = ["--model=llama-3.1-8b", "--system=h100", "--gpus=8", "--seq-len=4096", "--global-batch=32", "--tokens=1B"]
    change = "training.seq_len=2,048,layout.tp=2"
    (other,) = json.loads(cli("plan", *job, "--versus", change, "--json")[1])["versus"].values()
    scenario = planner.load(other["scenario"])
    assert (scenario.layout.tp, scenario.training.seq_len) == (2, 2048)
