"""Sweeps and comparisons of plans and of serving: each point is what the command of that name gives."""

import csv
import json
from pathlib import Path

import pytest

import planner
from planner.studies.sweeps.cost_lead import plan_cost_lead
from planner.studies.sweeps.journal import Journal, read_sweep
from planner.studies.sweeps.sweep import SweepPlan

JOB = {
    "model": {"layers": 2, "hidden": 512, "heads": 4, "ffn": 1024, "vocab": 4096},
    "cluster": {"system": "h100", "gpus": 2},
    "training": {"seq_len": 512, "global_batch": 4, "tokens": "1T"},
    "failures": {"trials": 10},
}
PROGRAMME = JOB | {"phase": [{"name": "short"}, {"name": "long", "training": {"seq_len": 1024}}]}
WITH_RL = JOB | {"rl": {"tasks": 10}}
SERVED = {"model": JOB["model"], "cluster": {"system": "h100"}, "inference": {"input_len": 512, "output_len": 64}}


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr("planner.studies.common.workers.cores", lambda: 1)


@pytest.fixture
def files(cli):
    for name, scenario in {"job": JOB, "programme": PROGRAMME, "served": SERVED}.items():
        Path(f"{name}.json").write_text(json.dumps(scenario))


@pytest.mark.parametrize(
    ("source", "over", "of"),
    [
        (JOB, {"layout.tp": [1, 2]}, "run"),
        (JOB, {"training.tokens": ["1B"]}, "run"),
        (PROGRAMME, {"phase": ["short", "long"]}, "run"),
        (JOB, {"inference.tp": [1, 2], "cluster.system": ["h100"]}, "inference"),
        (JOB, {"inference": [{"tp": 1}]}, "inference"),
        (SERVED, {"model.layers": [1, 2]}, "inference"),
        (JOB, {"failures.restart_s": [1, 2], "layout.tp": [1]}, "plan"),
        (JOB, {"checkpoints.mode": ["async"]}, "plan"),
        (PROGRAMME, {"phase.long.training.tokens": ["1B"]}, "plan"),
        (WITH_RL, {"inference.tp": [1, 2]}, "plan"),
    ],
)
def test_the_keys_choose_the_question(source, over, of):
    assert SweepPlan.read(source, over, None, search=False).of == of


def test_each_point_is_the_answer_of_its_own_command():
    served = planner.sweep(JOB, {"inference.tp": [1, 2]})
    assert [row.result for row in served.rows] == [
        planner.inference(JOB, {"inference.tp": tp}).to_dict() for tp in (1, 2)
    ]
    assert served.rows[0].figures != served.rows[1].figures

    planned = planner.sweep(PROGRAMME, {"phase.long.training.tokens": ["2T"], "training.seq_len": [256]})
    alone = planner.plan(PROGRAMME, {"phase.long.training.tokens": "2T", "training.seq_len": 256})
    assert planned.rows[0].result == alone.to_dict() and planned.over["phase.long.training.tokens"] == [2e12]
    assert any("does not reach long" in warning for warning in planned.rows[0].warnings)


def test_a_search_of_deployments_holds_the_swept_key():
    (row,) = planner.sweep(SERVED, {"inference.tp": [2]}, search=True).rows
    assert row.result == planner.search_inference(SERVED, {"inference.tp": 2}, top=1).best[0].to_dict()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sweep job.json --over inference.tp=1,2 --of run", "give --of inference"),
        ("sweep job.json --over layout.tp=1,2 --of inference", "layout.tp: has no effect on serving"),
        ("sweep job.json --over inference.tp=1,2 --of plan", "has no effect on a plan"),
        ("sweep job.json --over inference.tp=1,2 --set layout.tp=2", "layout.tp: has no effect on serving"),
        ("compare job.json --over inference.tp=1,2 --over layout.tp=1,2", "is for serving, and layout.tp for training"),
        ("sweep job.json --over layout.tp=1,2 --of serve", "must be"),
        ("sweep job.json --over failures.seed=1,2 --search", "keeps its layouts"),
        ("compare job.json --over inference.tp=1,2 --size", "--size"),
        ("sweep job.json --over inference.tpp=1,2", "Did you mean"),
        ("sweep programme.json --over phase.lung.training.tokens=1B,2B", "long"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(cli, files, words, message):
    status, _, error = cli(*words.split())
    assert status == 2 and message in error


@pytest.mark.parametrize(
    ("words", "of", "column"),
    [
        ("served.json --over inference.tp=1,2,3 --over inference.batch=4,8", "inference", "usd_per_million_output"),
        ("job.json --over layout.tp=1,2,3 --of plan", "plan", "days_p50"),
    ],
)
def test_a_stored_sweep_opens_as_it_was_shown(cli, files, words, of, column):
    status, screen, _ = cli("sweep", *words.split(), "-o", "rows.json")
    assert status == 0 and f"--of {of}" in screen and "illegal" in screen
    assert cli("sweep", "rows.json", "-o", "rows.csv", "--report", "rows.html")[1] == screen
    assert "The cheapest is" in Path("rows.html").read_text()
    first, *_ = csv.DictReader(Path("rows.csv").read_text().splitlines())
    assert float(first[column]) == read_sweep(Path("rows.json")).rows[0].figures[column]
    assert cli("sweep", "rows.json", "--of", "run")[0] == 2

    stored = json.loads(Path("rows.json").read_text())
    del stored["rows"][0]["result"]["fits"]
    Path("rows.json").write_text(json.dumps(stored))
    assert "is not a sweep" in cli("sweep", "rows.json")[2]


def test_a_journal_keeps_its_question(tmp_path):
    plans = {of: SweepPlan.read(JOB, {"model.layers": [1, 2]}, None, False, of) for of in ("run", "plan")}
    assert plans["run"].digest() != plans["plan"].digest()
    with Journal(tmp_path, plans["plan"].digest()) as journal:
        whole = plans["plan"].run(journal, None, None)
        assert list(journal.rows().values()) == whole.rows
    assert read_sweep(journal.path) == whole


def test_a_point_that_misses_the_floor_is_not_the_cheapest(cli, files):
    words = ["served.json", "--over", "inference.batch=1,4096", "--set", "inference.min_tokens_per_s_per_user=200"]
    one, many = json.loads(cli("compare", *words, "--json")[1])["cases"][0]["alternatives"]
    assert many["ratios"]["usd_per_million_tokens"] < 1 and (one["obstacle"], many["obstacle"]) == (
        None,
        "misses the speed floor",
    )
    assert "Only batch=1 is feasible" in cli("compare", *words)[1]
    assert "Cheapest  batch=1:" in cli("sweep", *words)[1]


def test_plans_that_differ_only_in_length_are_compared_exactly(cli, files):
    Path("longer.toml").write_text('extends = "programme.json"\nphase.long.training.tokens = "3T"')
    found = json.loads(cli("compare", "programme.json", "longer.toml", "--json", "--report", "both.html")[1])
    (case,) = found["cases"]
    longer = case["alternatives"][1]
    assert found["of"] == "plan" and case["winner"] == "programme"
    assert longer["settings"] == {"phase.long.training.tokens": "3T"}
    assert longer["ratios"]["cost_usd"] == found["results"][1]["cost_usd"] / found["results"][0]["cost_usd"]
    assert (
        longer["cost_ratio_high"] / longer["cost_ratio_low"]
        < found["results"][1]["cost_high_usd"] / found["results"][1]["cost_low_usd"]
    )


def test_the_doubt_about_one_phase_is_that_about_its_step():
    first, second = (planner.plan(JOB, {"layout.tp": tp}) for tp in (1, 2))
    steps = planner.compare(JOB, {"layout.tp": [1, 2]}).cases[0].alternatives[1]
    cost = plan_cost_lead(first, second)
    assert cost.high / cost.low == pytest.approx(steps.time_ratio_high / steps.time_ratio_low)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("job.json --over cluster.nic_gbps=200,400", "No traffic crosses a NIC"),
        ("job.json --over layout.cp_mode=ring,all-gather", "no effect with cp = 1"),
        ("job.json --over failures.regroup_s=1,100", "a job that restarts whole"),
        ("served.json --over inference.expert_precision=bf16,fp8", "the model has no experts"),
    ],
)
def test_a_comparison_says_why_a_change_has_no_effect(cli, files, words, reason):
    screen = " ".join(cli("compare", *words.split())[1].split())
    assert reason in screen.partition("No effect")[2].partition("Warning")[0]
