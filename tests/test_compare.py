import json
from pathlib import Path

import pytest

import planner
from planner.spec.loading import catalog
from planner.spec.loading.profiles import load_model
from planner.spec.loading.scenario import read_scenario
from planner.studies.sweeps import study_file
from planner.workload import kv_cache

SMALL = {
    "model": {"base": "moonlight-16b-a3b", "layers": 3},
    "cluster": {"system": "b300", "gpus": 8},
    "training": {"seq_len": 2048, "global_batch": 16},
}
STUDY = """
extends = "job.json"

[about]
description = "Ours [bold]against[/] theirs"
assumed = ["cluster.gpus"]

[study]
notes = ["A note."]

[[study.alternatives]]
name = "stock"

[[study.alternatives]]
name = "slow"
cluster.system = "slow.toml"
about.assumed = ["cluster.system"]

[[study.cases]]
name = "short"
training.seq_len = "1k"

[[study.cases]]
name = "long"
training.seq_len = "4k"
"""


@pytest.fixture
def folder(tmp_path):
    """Not the working one, so that paths have to start from the study's file."""
    folder = tmp_path / "ours"
    folder.mkdir()
    (folder / "job.json").write_text(json.dumps(SMALL))
    (folder / "slow.toml").write_text('base = "b300"\nhbm_tb_per_s = 2')
    (folder / "study.toml").write_text(STUDY)
    return folder


def run(overrides):
    return planner.simulate(planner.load(SMALL, overrides))


@pytest.mark.parametrize(
    ("model", "dtype", "size"),
    [
        ("kimi-k2.5", "fp8", 35_136),
        ("deepseek-v3", "bf16", 70_272),  # 61 layers of a 512-wide latent and a 64-wide rotary key
        ("deepseek-v3.2", "fp8", 35_136 + 61 * 128),  # and an indexer key
        ("glm-5", "fp8", 78 * 704),
        ("llama-3.1-8b", "bf16", 128 * 1024),  # 32 layers, 8 KV heads of 128
        ("llama-2-7b", "bf16", 512 * 1024),  # 32 KV heads
    ],
)
def test_kv_bytes_per_token(model, dtype, size):
    assert kv_cache.bytes_per_token(load_model(model), dtype) == size
    assert kv_cache.bytes_per_token(load_model(model), dtype, 2**18) == size


def test_windowed_layers_keep_only_their_window():
    model, layer = load_model("gpt-oss-20b"), 2 * 8 * 64 * 2  # half of its 24 layers see 128 tokens
    assert kv_cache.sequence_bytes(model, 100, "bf16") == 24 * 100 * layer
    assert kv_cache.sequence_bytes(model, 1000, "bf16") == (12 * 1000 + 12 * 128) * layer


def test_scenarios_show_only_what_differs_and_each_figure_against_the_first():
    dearer = SMALL | {"cluster": SMALL["cluster"] | {"usd_per_gpu_hour": 11.4}}
    deeper = SMALL | {"model": SMALL["model"] | {"layers": 6}}
    found = planner.compare([SMALL, dearer, deeper], overrides={"layout.ep": 2})
    first, second, third = found.cases[0].alternatives
    assert first.result == run({"layout.ep": 2})
    assert second.settings.items() >= {"model.layers": 3, "cluster.usd_per_gpu_hour": 11.4}.items()
    assert not {"model", "layout.ep", "cluster.gpus"} & second.settings.keys()
    assert (second.ratios["time_s"], second.ratios["usd_per_billion_tokens"]) == (1, pytest.approx(2))
    assert third.ratios["time_s"] == run({"layout.ep": 2, "model.layers": 6}).step.time_s / first.result.step.time_s
    assert third.ratios["kv_bytes_per_token"] == 2


def test_an_illegal_alternative_keeps_its_place_and_is_not_the_baseline(cli, folder):
    words = ["compare", folder / "job.json", "--over", "layout.ep=3,1,2,4,8"]
    found = json.loads(cli(*words, "--json")[1])
    assert found["results"] == [None, *(run({"layout.ep": ep}).to_dict() for ep in (1, 2, 4, 8))]
    assert (found["format"], found["cases"][0]["baseline"]) == (1, "ep=1")
    out = cli(*words)[1]
    assert "ep=3: layout.ep = 3: must divide" in out and "ep=8" in out and max(map(len, out.splitlines())) <= 80


def test_over_makes_cases_for_several_scenarios():
    found = planner.compare([SMALL, SMALL | {"optimizer": {"name": "muon"}}], {"training.seq_len": ["1k", 512]})
    assert [case.name for case in found.cases] == ["seq_len=1k", "seq_len=512"]
    order = [(result.scenario.training.seq_len, result.optimizer.name) for result in found.results]
    assert order == [(1024, "adamw"), (1024, "muon"), (512, "adamw"), (512, "muon")]


def test_a_users_study_runs_each_alternative_in_each_case(cli, folder):
    found = planner.compare(folder / "study.toml", overrides={"layout.ep": 2})
    assert [result.step for result in found.results] == [
        run({"layout.ep": 2, "training.seq_len": tokens, "cluster.hbm_tb_per_s": rate}).step
        for tokens in (1024, 4096)
        for rate in (7.7, 2)
    ]
    assert found.assumed == ["cluster.gpus", "cluster.system"]
    out = cli("compare", folder / "study.toml")[1]
    assert all(words in out for words in ("Ours [bold]against[/] theirs", "short", "long", "A note.", "ours/slow.toml"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("notes =", "note =", "Did you mean study.notes"),
        ('name = "slow"', 'name = "stock"', "a name of its own"),
        ('name = "slow"', "", "a name of its own"),
        ("cluster.system =", "cluster.sytem =", "Did you mean cluster.system"),
        ("slow.toml", "gone.toml", "no such file"),
        ('name = "stock"', 'name = "stock"\ntraining.seq_len = 512', "in both"),
        ('name = "stock"', 'name = "stock"\nsearch.ep = 2', "no effect"),
        ("extends", "format = 2\nextends", "newer moe-planner"),
    ],
)
def test_a_faulty_study_is_refused(cli, folder, old, new, message):
    (folder / "study.toml").write_text(STUDY.replace(old, new))
    status, out, err = cli("compare", folder / "study.toml")
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("one-node", "nothing to compare with"),
        ("base-model", "Did you mean base-models"),
        ("one-node missing.toml", "no such file"),
        ("one-node base-models", "the only thing"),
        ("one-node --over cluster.gpu=8,16", "Did you mean cluster.gpus"),
        ("one-node --over layout.ep=3,5", "no alternative is legal"),
        ("base-models --set model=glm-5", "the study varies it"),
        ("base-models --set layout.ep=8", "use search.ep"),
        ("one-node --over cluster.gpus=" + ",".join(map(str, range(65))), "65 alternatives, and the limit is 64"),
    ],
)
def test_bad_input_is_refused_in_one_line(cli, words, message):
    status, out, err = cli("compare", *words.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


@pytest.mark.thorough
def test_a_shared_mesh_needs_16_gpus_where_independent_ones_need_8():
    pins = {"search": {"tp": 1, "pp": 1, "cp": 2, "ep": 8}}
    found = planner.compare(SMALL | pins, {"search.mesh": ["independent", "shared"]}, search=True, size=True)
    independent, shared = found.cases[0].alternatives
    assert (independent.figures["fewest_gpus"], shared.figures["fewest_gpus"]) == (8, 16)
    assert independent.result.scenario.layout.ep == 8 and shared.result is None


def test_the_shipped_studies_are_listed_and_load(cli):
    assert list(json.loads(cli("list", "--json")[1])["studies"]) == ["base-models", "decision", "meshes", "systems"]
    for name in catalog.shipped_studies():
        Path("copy.toml").write_text(cli("show", name)[1])
        found = study_file.read_study([name])
        assert found == study_file.read_study(["copy.toml"])
        assert found.of == "decision" or (found.search and found.size)
        for source in (source for case in found.cases.values() for source in case.values()):
            assert {"cluster.gpus", "training.global_batch"} & set(read_scenario(source).about.assumed)


def test_a_study_that_is_named_as_a_scenario_is_told_apart(cli):
    status, _, error = cli("plan", "decision")
    assert status == 2 and "planner compare decision" in " ".join(error.split())


def test_a_tally_counts_many_losers_together(cli, tmp_path):
    systems = ("b300", "a100-80gb", "a800", "h20")
    (tmp_path / "study.toml").write_text(
        'extends = "one-node"\n'
        + "".join(f'[[study.alternatives]]\nname = "{name}"\ncluster.system = "{name}"\n' for name in systems)
        + "".join(f'[[study.cases]]\nname = "{length}"\ntraining.seq_len = "{length}"\n' for length in ("2k", "4k"))
    )
    assert "Of 2 cases, b300 wins 2, and the other 3 win none." in cli("compare", "study.toml")[1]
