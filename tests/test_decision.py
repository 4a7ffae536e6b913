"""The decision memo, on small models: its figures are those of the other commands, and no caveat gets lost."""

import html
import json
from dataclasses import replace
from pathlib import Path

import pytest

import planner
from planner.spec.loading.scenario import read_scenario
from planner.studies.decision.caveats import caveats
from planner.studies.decision.result import GRAVE, Layout, Service
from planner.studies.decision.rl_phase import launchable_split
from planner.studies.decision.training import phases_to_plan
from planner.studies.decision.turning_points import paybacks, turning_points
from planner.studies.frameworks.launchable import targets_that_run
from planner.studies.sweeps.study_file import read_study
from planner.views.format.memo import key_points, programme_text
from planner.views.format.memo_tables import MISSING, by_phase
from planner.views.format.text import console
from planner.views.report.html import TEMPLATES
from planner.views.report.memo_page import decision_report
from planner.views.terminal.decision import decision_screen
from planner.workload.legality import legal_job

SMALL = {"layers": 2, "hidden": 4096, "heads": 32, "ffn": 8192, "vocab": 4096}
# Attention is cheap here and weights are dear, so this one loses on short sequences and gains on long ones.
WINDOWED = SMALL | {"ffn": 16384, "window": 128}
HUGE = SMALL | {"ffn": 2**22}
JOB = {
    "model": SMALL,
    "cluster": {"system": "h100", "gpus": 2},
    "training": {"seq_len": 4096, "global_batch": 4},
    "search": {"tp": 1, "pp": 1, "cp": 1, "micro_batch": 2, "recompute": "none", "sharding": "fsdp"},
    "failures": {"trials": 10, "per_thousand_node_days": 0},
    "inference": {
        "input_len": 32768,
        "output_len": 256,
        "min_tokens_per_s_per_user": 100,
        "list_usd_per_million_input": 0.01,
        "list_usd_per_million_output": 0.1,
    },
    "phase": [
        {"name": "short", "training": {"tokens": "100B"}},
        {"name": "long", "training": {"tokens": "10B", "seq_len": 65536}},
    ],
}
MODELS = {"windowed": WINDOWED, "huge": HUGE, "<small>": SMALL}
STUDY = JOB | {
    "study": {"of": "decision", "alternatives": [{"name": name, "model": one} for name, one in MODELS.items()]}
}
ONE_INSTANCE = {"inference.gpus": 1, "inference.pools": "together"}


@pytest.fixture(scope="module", autouse=True)
def one_core():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("planner.studies.common.workers.cores", lambda: 1)
        yield


@pytest.fixture(scope="module")
def decision(one_core):
    return planner.decide(STUDY, overrides=ONE_INSTANCE)


def screen_and_page(decision):
    with (terminal := console()).capture() as captured:
        terminal.width = 400
        terminal.print(decision_screen(decision))
    page = TEMPLATES.get_template("report.html").render(
        report=decision_report(decision), version="", format=1, css="", script="", plotly=""
    )
    assert "<small>" not in page
    return " ".join(captured.get().split()), html.unescape(page)


def test_the_figures_are_those_of_search_plan_and_inference(decision):
    assert [one.name for one in decision.candidates] == ["<small>", "windowed", "huge"]
    best = decision.cheapest
    plan = best.training.plan
    assert planner.plan(plan.to_dict()["scenario"]).figures() == plan.figures()
    for phase in plan.phases:
        target = best.training.layouts[phase.name].target
        assert target in targets_that_run(legal_job(phase.result.scenario))
        assert phase.step_s == planner.search(JOB, {"phase": phase.name}, top=1, to=target).best[0].step.time_s
    assert best.service.serving.cost == planner.search_inference(JOB, ONE_INSTANCE, top=1).best[0].cost
    assert json.loads(json.dumps(decision.to_dict(), allow_nan=False))["cheapest"] == "<small>"


def test_a_variation_is_the_plan_with_that_value(decision):
    training = decision.cheapest.training
    variation = max(training.variations, key=lambda one: abs(one.cost_usd - training.plan.cost_usd))
    again = planner.plan(training.plan.to_dict()["scenario"], {variation.key: variation.value})
    assert variation.cost_usd == pytest.approx(again.cost_usd, rel=1e-3)
    assert variation.cost_usd != pytest.approx(training.plan.cost_usd, rel=1e-2)


def test_the_costs_cross_where_the_memo_says(decision):
    (point,) = [one for one in decision.turning_points if one.key == "phase.long" and one.reverses]
    longer = {"phase.long.training.tokens": round(10e9 * point.value)}
    costs = [planner.plan(one.training.plan.to_dict()["scenario"], longer).cost_usd for one in decision.trainable]
    assert point.winner == "windowed" and costs == pytest.approx(list(point.costs_usd.values()), rel=1e-3)

    small, windowed = decision.trainable
    (payback,) = decision.paybacks
    totals = [one.cost_usd + one.usd_per_million_tokens * payback.tokens / 1e6 for one in (small, windowed)]
    assert payback.name == "windowed" and totals[0] == pytest.approx(totals[1])
    assert not paybacks([small]) and not turning_points([small])


def test_a_candidate_that_stops_fitting_loses(decision):
    small, windowed = decision.trainable
    first, *_ = small.training.variations
    squeezed = replace(small, training=replace(small.training, variations=[replace(first, fits=False)]))
    (point,) = [one for one in turning_points([squeezed, windowed]) if (one.key, one.value) == (first.key, first.value)]
    assert point.reverses and point.winner == "windowed"


def test_one_that_does_not_fit_is_ruled_out_and_every_caveat_is_shown(decision):
    huge = decision.candidates[-1]
    assert huge.cost_usd is None and huge.lead is None and huge.caveats[0].kind == "does not fit"
    screen, page = screen_and_page(decision)
    assert "Ruled out huge, does not fit" in screen
    for caveat in (caveat for one in decision.candidates for caveat in one.caveats):
        assert caveat.text in page and (caveat.text in screen or caveat.kind not in GRAVE)


def test_the_winners_caveats_stand_at_the_top(decision):
    best = decision.cheapest
    layouts = {
        "short": replace(best.training.layouts["short"], gap=0.2, proven=False),
        "long": replace(best.training.layouts["long"], target=None),
    }
    training = replace(best.training, layouts=layouts)
    on_a_cliff = Service(planner.inference("kimi-k2.5-serving", {"model": "glm-5"}), {})
    found = caveats(training, on_a_cliff)
    expected = {"not proven": ("short",), "no framework runs it": ("long",), "on a cliff": ("serving",)}
    assert expected.items() <= {one.kind: one.where for one in found}.items()

    doubtful = replace(decision, candidates=[replace(best, training=training, service=on_a_cliff, caveats=found)])
    top = decision_report(doubtful).headline
    assert expected.keys() <= {label.lower() for label, _ in top.notes}
    assert all(kind in top.cards[0].change for kind in expected)


def test_a_close_or_a_losing_deployment_is_named(decision):
    small, windowed = decision.trainable
    assert decision.cheapest_to_serve is windowed and not decision.close_to_serve
    tied = replace(decision, candidates=[small, replace(windowed, service=small.service)])
    assert tied.to_dict()["close_to_serve"] == ["windowed"]
    assert "cannot tell it from windowed" in dict(key_points(tied))["Serving"]

    serving, list_usd = small.service.serving, small.service.list_usd_per_million_tokens
    losing = Service(replace(serving, cost=replace(serving.cost, margin=-0.1)), {75: list_usd / 2, 125: list_usd * 2})
    text = dict(key_points(replace(decision, candidates=[replace(small, service=losing), windowed])))["Serving"]
    assert "<small> would cost more than the list price. With a floor of 75 " in text and "125" not in text


def test_programmes_that_differ_are_not_described_as_one(decision):
    small, windowed = decision.trainable
    assert programme_text(decision).startswith("The programme: short, 100B tokens at 4k on 2 × h100; long")
    shorter = replace(windowed.training, plan=replace(windowed.training.plan, phases=windowed.training.plan.phases[:1]))
    differing = replace(decision, candidates=[small, replace(windowed, training=shorter)])
    assert programme_text(differing).startswith("The programmes differ. For <small>:")
    assert [row[2] == MISSING for row in by_phase(differing).rows] == [False, True]


def test_nothing_is_varied_that_a_candidate_lacks(decision):
    assert not [point for point in decision.turning_points if "expert" in point.key]


def test_an_unproven_rival_leaves_no_clear_lead(decision):
    small, windowed = decision.trainable
    sure = replace(windowed, lead=replace(windowed.lead, low=1.1, chance_faster=0.01))
    layouts = {name: replace(one, gap=0.2, proven=False) for name, one in windowed.training.layouts.items()}
    unproven = replace(sure, training=replace(windowed.training, layouts=layouts))
    assert not replace(decision, candidates=[small, sure]).within_doubt
    assert replace(decision, candidates=[small, unproven]).within_doubt == [unproven]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("compare job.json --of decision", "nothing to compare with"),
        ("compare study.json --over cluster.gpus=2,4", "no cases"),
        ("compare study.json --size", "fewest GPUs"),
        ("compare study.json --set phase.long.layout.cp=2", "use search.cp"),
        ("compare study.json --set phase.long.training.tokens=auto", "phase long: training.tokens is required"),
        ("compare study.json --set inference.list_usd_per_million_input=auto", "needs inference.list_usd"),
        ("compare study.json --of decisoin", "or in `planner compare` decision"),
        ("compare", "planner compare decision --report memo.html"),
        ("sweep job.json --over cluster.gpus=2,4 --of decision", "planner compare"),
    ],
)
def test_bad_input_is_refused_before_any_search(cli, monkeypatch, words, message):
    monkeypatch.delattr("planner.studies.decision.training.train")
    Path("job.json").write_text(json.dumps(JOB))
    Path("study.json").write_text(json.dumps(STUDY))
    status, _, error = cli(*words.split())
    assert status == 2 and message in error


def test_the_shipped_study_has_the_candidates_of_base_models_and_keeps_the_product_out_of_rl():
    study = read_study(["decision"])
    assert study.of == "decision" and list(study.cases[""]) == list(read_study(["base-models"]).cases["At 32k"])
    scenario = read_scenario(study.cases[""]["GLM-5"])
    phases = phases_to_plan(scenario)
    assert [phase.training.seq_len for phase in phases.values()] == [32768, 262144, 81920]
    assert scenario.inference.list_usd_per_million_output and not phases["RL"].inference.list_usd_per_million_output


@pytest.mark.thorough
def test_an_rl_trainer_narrows_its_shards_to_keep_the_fastest_split():
    """On 10 GPUs, FSDP2 cannot cut the experts' rows 10 ways, but it can cut them 2 ways."""
    job = {
        "model": SMALL | {"experts": 8, "top_k": 2, "expert_ffn": 8192},
        "cluster": {"system": "h100", "gpus": 16},
        "stack": {"name": "custom"},
        "training": {"seq_len": 8192, "global_batch": 40, "micro_batch": 1},
        "layout": {"ep": 1, "sharding": "fsdp", "expert_split": "rows"},
        "inference": {"gpus": 1},
        "rl": {"tasks": 1000, "turns": 2, "turn_median_s": 0.1},
    }
    scenario = read_scenario(job)
    layout = Layout(planner.simulate(planner.load(job, {"cluster.gpus": 8})), "pytorch", 0.0, True)
    planned = planner.plan(job).phases[0].rl
    on_ten = replace(planned.chosen, trainer_gpus=10, rollout_gpus=6, step_s=10.0, trainer_s=1.0)
    on_eight = replace(on_ten, trainer_gpus=8, rollout_gpus=8, step_s=12.0)
    changes = launchable_split(scenario, replace(planned, chosen=on_ten, splits=[on_eight, on_ten]), layout)
    assert changes == {"rl.rollout_gpus": 6, "layout.dense_shard": 2, "layout.expert_shard": 2}


@pytest.mark.thorough
def test_an_rl_split_that_is_out_of_balance_is_not_proven(decision):
    training = decision.cheapest.training
    job = JOB | {"phase": [{"name": "short", "rl": {"tasks": 1000, "turns": 2, "turn_median_s": 0.1}}]}
    (phase,) = planner.plan(job, {"inference.gpus": 1}).phases

    def texts(rollouts_idle):
        rl = replace(phase.rl, chosen=replace(phase.rl.chosen, trainer_idle=0.0, rollouts_idle=rollouts_idle))
        found = caveats(replace(training, plan=replace(training.plan, phases=[replace(phase, rl=rl)])), "illegal")
        return " ".join(one.text for one in found if one.kind == "not proven")

    assert "25% of the GPU time is spent idle in the rollouts" in texts(0.5) and "idle" not in texts(0.1)


@pytest.mark.thorough
def test_a_programme_with_rl_from_the_command_line(cli):
    rl = {"name": "rl", "rl": {"tasks": 1000, "turns": 2, "turn_median_s": 0.1}, "cluster": {"gpus": 4}}
    Path("job.json").write_text(json.dumps(JOB | {"phase": [JOB["phase"][0], rl]}))
    words = "compare job.json --over model.layers=2,4,0 --of decision --set inference.gpus=1 --json --report memo.html"
    status, output, _ = cli(*words.split())
    small, large, illegal = json.loads(output)["candidates"]
    assert status == 0 and small["cost_usd"] < large["cost_usd"] and illegal["caveats"][0]["kind"] == "illegal"
    split = small["plan"]["phases"][1]["rl"]
    assert split["trainer_gpus"] + split["rollout_gpus"] == 4
    assert planner.plan(small["plan"]["scenario"]).cost_usd == small["cost_usd"]
    assert "GPUs train" in Path("memo.html").read_text()
