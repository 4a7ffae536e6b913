"""A saved scenario, in any of its forms, answers a later change as its original does."""

import json
import tomllib
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import MOE, scenarios

import planner
from planner.files.tree import flattened, merged, nested
from planner.spec.loading import catalog
from planner.spec.loading.scenario import changed, phases_of, read_scenario
from planner.spec.loading.serving import read_served
from planner.workload.legality import legal_job

CHANGES = {
    "cluster.system": ["b300", "gb200", "h200"],
    "cluster.gpus": [32, 64, 128],
    "cluster.usd_per_gpu_hour": [3],
    "cluster.nic_gbps": [100],
    "model.layers": [12],
    "model.hidden": [4096],
    "training.global_batch": [1536],
    "layout.pp": [1, 2],
    "layout.ep": [1, 8],
    "layout.sharding": ["fsdp", "zero1"],
    "layout.schedule": ["gpipe", "dualpipe-v"],
    "optimizer.name": ["muon", "adamw"],
    "optimizer.ns_steps": [3],
    "stack.name": ["megatron", "torchtitan"],
    "stack.loss": ["full"],
    "simulation.slow_gpus.1": [0.5],
}
changes = st.lists(st.sampled_from([(key, value) for key in CHANGES for value in CHANGES[key]]), min_size=1, max_size=3)
PHASES = [{"name": "short"}, {"name": "wide", "cluster": {"gpus": 192}, "layout": {"pp": 2}}]


def saved_forms(scenario):
    """The echo of `--json`, a report's copy of it, and the file of `-o` and of the dashboard."""
    yield json.loads(json.dumps(scenario.to_dict()))
    yield tomllib.loads(tomli_w.dumps(scenario.to_dict()))
    yield tomllib.loads(tomli_w.dumps(scenario.as_given()))
    yield tomllib.loads(tomli_w.dumps(scenario.to_file()))


def meaning(source, overrides=None):
    """All that a simulation reads, for the base and for each phase, or else why it is refused."""
    scenario = read_scenario(source, overrides)
    found = []
    for one in (scenario, *phases_of(scenario).values()):
        try:
            legal = legal_job(one).scenario
        except planner.ScenarioError as error:
            found.append(str(error))
        else:
            tables = (legal.cluster, legal.system, legal.training, legal.layout, legal.optimizer, legal.stack)
            shape = legal.model.model_dump(exclude={"name", "description", "source", "head_dim"}), legal.model.nope_dim
            found.append((shape, *tables, legal.simulation, legal.price_is_assumed))
    return found


@settings(max_examples=30)
@given(scenarios(), changes, st.booleans(), st.sets(st.sampled_from(["layout", "optimizer", "stack"]), max_size=2))
def test_any_saved_scenario_takes_any_change_as_its_original_does(scenario, picked, has_phases, left_out):
    original = {section: table for section, table in scenario.written.items() if section not in left_out}
    original["training"] = original["training"] | {"global_batch": 1536}
    if has_phases:
        original["phase"] = PHASES
    expected = meaning(original, dict(picked))
    for saved in saved_forms(planner.load(original)):
        assert meaning(saved, dict(picked)) == expected


@pytest.mark.parametrize("model", ["qwen3-30b-a3b", {"base": "qwen3-30b-a3b", "layers": 8}, "model.json"], ids=str)
def test_a_saved_model_takes_a_change_as_its_original_does(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.json").write_text(json.dumps(MOE))
    original = {"extends": "one-node", "model": model}
    for change in ({"model.hidden": 4096}, {"model.layers": 4}, {"model": "mixtral-8x7b"}):
        for saved in saved_forms(planner.load(original)):
            assert meaning(saved, change) == meaning(original, change)


@pytest.mark.parametrize("key", ["cluster.usd_per_gpu_hour", "layout.tp", "optimizer.ns_steps"])
def test_an_edit_in_a_saved_programme_reaches_every_phase(key):
    expected = meaning("composer-2.5-programme", {key: 2})
    for saved in saved_forms(planner.load("composer-2.5-programme")):
        edited = meaning(merged(saved, nested(key, 2)))
        assert edited == expected != meaning(saved)


def test_a_file_of_lengths_is_cut_again_at_a_new_sequence_length(tmp_path):
    (tmp_path / "lengths.json").write_text(json.dumps([100, 900, 3000, 7000, 20_000, 50_000]))
    original = {"extends": "one-node", "training": {"document_lengths": str(tmp_path / "lengths.json")}}
    for saved in saved_forms(planner.load(original)):
        assert meaning(saved, {"training.seq_len": 2048}) == meaning(original, {"training.seq_len": 2048})


def test_a_schedules_own_chunks_are_not_saved_as_the_users():
    original = {"extends": "one-node", "layout": {"pp": 2, "vpp": 1, "ep": 4, "schedule": "dualpipe-v"}}
    for saved in saved_forms(planner.load(original)):
        assert planner.load(saved, {"layout.schedule": "gpipe"}).layout.vpp == 1


def test_the_echo_of_serving_takes_a_change_as_its_original_does():
    original = {"model": "qwen3-30b-a3b", "cluster": {"system": "h100"}, "inference": {"gpus": 2}}
    echo = json.loads(json.dumps(planner.inference(original).to_dict()["scenario"]))
    change = {"cluster.system": "b300", "inference.gpus": 4}
    assert planner.inference(echo, change).to_dict() == planner.inference(original, change).to_dict()


def test_a_programme_that_the_first_release_saved_opens_with_its_phases_resets():
    saved = {"extends": "one-node", "phase": [{"name": "only", "layout": {"dense_shard": "auto"}}]}
    scenario = changed(read_scenario(saved), {"layout.dense_shard": 2})
    assert phases_of(scenario)["only"].layout.dense_shard is None


def test_marks_that_are_not_a_table_of_dotted_keys_are_refused():
    for marks in (["layout.tp"], {"layout": {"tp": 1}}):
        with pytest.raises(planner.ScenarioError, match=r"about\.defaults = .*dotted keys in quotes"):
            planner.load({"extends": "one-node", "about": {"defaults": marks}})


@pytest.mark.parametrize("command", [pytest.param("search", marks=pytest.mark.thorough), "size"])
def test_a_winners_file_keeps_the_pins_and_not_the_effort(cli, command):
    Path("job.json").write_text(json.dumps({"extends": "one-node", "model": MOE}))
    pins = [word for axis in ("pp", "tp", "cp") for word in ("--set", f"search.{axis}=1")]
    assert cli(command, "job.json", *pins, "--budget", 1, "--gap", 0.4, "-o", "won.toml")[0] == 0
    assert tomllib.loads(Path("won.toml").read_text())["search"] == {"pp": 1, "tp": 1, "cp": 1}


@pytest.mark.parametrize("name", catalog.names("scenario"))
def test_a_saved_file_has_no_key_that_was_not_given(name):
    """A new default that `planner.load` works out has to be listed in `WORKED_OUT`."""
    scenario = read_served(name)[0] if "serving" in name else planner.load(name)
    assert flattened(scenario.as_given()).keys() - flattened(scenario.written).keys() == {"format"}
    assert scenario.to_file()["layout"] == scenario.to_dict()["layout"]
    assert "nic_gbps" not in scenario.to_file()["cluster"]
