"""The interval of a lead, the chance of being fastest, and the layout that is recommended."""

import json
import math
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from jobs import DENSE, composer, run, small, with_step_time
from scipy import stats

import planner
from planner.studies.accuracy.fit.leads import LeadFit, constant_spreads
from planner.studies.accuracy.pairs import TimedStep, score_leads, sweep_pairs
from planner.studies.search import search as search_module
from planner.studies.step.lead import DEGREES_OF_FREEDOM, Lead, chances_fastest, lead, lead_per_token, recommend
from planner.studies.step.leaning import leaning, shipped_error_model
from planner.views.format.leads import lead_cell, lead_phrase


@pytest.fixture(scope="module")
def layouts():
    """Layouts of one job that differ from the first in more and more choices."""
    return [
        run(DENSE),
        run(DENSE, training__micro_batch=2),
        run(DENSE, training__micro_batch=2, layout__tp=2),
        run(DENSE, training__micro_batch=2, layout__tp=2, layout__pp=2, layout__sharding="zero1"),
    ]


def half_width(found):
    return math.log(found.high / found.low) / 2


def timed(layouts, *times_s):
    return [with_step_time(result, time_s) for result, time_s in zip(layouts, times_s, strict=False)]


def unmeasured(result):
    return replace(result, evidence=replace(result.evidence, unmeasured=["a new schedule"]))


@pytest.mark.parametrize("ratio", [0.5, 0.93, 1.01, 1.4])
def test_the_interval_and_the_chance_are_those_of_one_student_t(ratio):
    found = Lead.around(ratio, half_width=0.1)
    log_ratio = stats.t(DEGREES_OF_FREEDOM, math.log(ratio), 0.1 / stats.t.ppf(0.9, DEGREES_OF_FREEDOM))
    assert log_ratio.cdf(np.log([found.low, found.high, 1])) == pytest.approx([0.1, 0.9, found.chance_faster])
    assert found.too_close == (found.low < 1 < found.high)


def test_a_plan_has_no_lead_over_itself_at_another_price(layouts):
    assert lead(layouts[0], run(DENSE, cluster__usd_per_gpu_hour=9)) == Lead(1, 1, 1, 0.5)


def test_a_lead_is_the_same_from_either_side(layouts):
    for first, second in combinations(layouts, 2):
        there, back = lead(first, second), lead(second, first)
        assert there.low < there.ratio == second.step.time_s / first.step.time_s < there.high
        assert (there.low * back.high, there.chance_faster + back.chance_faster) == pytest.approx((1, 1))


def test_the_interval_widens_with_what_differs(layouts):
    baseline = layouts[0]
    near, far = half_width(lead(baseline, layouts[1])), half_width(lead(baseline, layouts[3]))
    assert near < far
    few, many = (run(DENSE, training__seq_len=16384, training__micro_batch=size) for size in (1, 2))
    assert half_width(lead(few, many)) < math.log(few.step.time_high_s / few.step.time_s)
    assert near < half_width(lead(baseline, unmeasured(layouts[1])))
    assert near < half_width(lead(baseline, run(DENSE, training__micro_batch=2, cluster__system="b200")))


def test_exposed_traffic_widens_a_lead_only_where_the_two_send_it_differently(layouts):
    model, idle = shipped_error_model(), leaning(layouts[2])
    idle = idle._replace(traffic=dict.fromkeys(idle.traffic, 0.0))
    busy = idle._replace(traffic=idle.traffic | {"tp": 0.3})

    def squared_width_of_changing(step, choice):
        return model.half_width(step, step._replace(choices=step.choices | {choice: "another"})) ** 2

    assert squared_width_of_changing(busy, "micro_batch") == squared_width_of_changing(idle, "micro_batch")
    added = squared_width_of_changing(busy, "tp") - squared_width_of_changing(idle, "tp")
    assert added == pytest.approx(model.weights.scale**2 * model.weights.traffic * 2 * 0.3**2) and added > 0


def test_recomputing_fewer_layers_is_sure_to_help_and_only_by_how_much_is_in_doubt():
    full, fewer, none = (
        run(DENSE, training__recompute="full"),
        run(DENSE, training__recompute="full", training__recompute_layers=7),
        run(DENSE, training__recompute="none"),
    )
    assert 0 < half_width(lead(full, fewer)) < half_width(lead(full, none)) / 2
    assert lead(full, fewer).chance_faster == lead(full, none).chance_faster == lead(fewer, none).chance_faster == 1
    assert lead(none, full).low >= 1
    assert lead(full, run(DENSE, training__recompute="none", training__micro_batch=2)).chance_faster < 1


def test_a_slower_network_alone_has_no_chance_of_being_faster(layouts):
    slower = run(DENSE, cluster__nic_gbps=200)
    found = lead(layouts[0], slower)
    assert found.chance_faster == 0 and 1 <= found.low < found.ratio < found.high
    assert lead(slower, layouts[0]).chance_faster == 1
    assert lead(layouts[0], run(DENSE, cluster__nic_gbps=200, training__micro_batch=2)).chance_faster > 0


def test_a_thinner_spine_that_is_not_crossed_ties_but_cannot_be_faster(layouts):
    found = lead(layouts[0], run(DENSE, cluster__oversubscription=2))
    assert (found.ratio, found.low, found.chance_faster) == (1, 1, 0) and found.too_close


def test_twice_the_batch_takes_longer_for_a_step_but_not_for_a_token(layouts):
    doubled = run(DENSE, training__global_batch=128)
    step, token = lead(layouts[0], doubled), lead_per_token(layouts[0], doubled)
    assert step.ratio == pytest.approx(2 * token.ratio) and step.chance_faster < 0.5 < token.chance_faster


def test_of_two_the_chance_of_being_fastest_is_that_of_being_faster(layouts):
    for first, second in combinations(timed(layouts, 1, 1.02, 1.05, 1.2), 2):
        chance = lead(first, second).chance_faster
        assert chances_fastest([first, second]) == pytest.approx([1 - chance, chance], abs=0.015)


def test_chances_sum_to_one_and_copies_share_theirs(layouts):
    chances = chances_fastest(layouts)
    assert sum(chances) == pytest.approx(1) and chances == chances_fastest(layouts)
    first, *others, copy = chances_fastest([*layouts, layouts[0]])
    assert first == pytest.approx(copy) and [first + copy, *others] == pytest.approx(chances, abs=0.02)
    assert (chances_fastest([]), chances_fastest(layouts[:1])) == ([], [1])


def test_a_measured_leader_is_recommended_however_small_its_lead(layouts):
    found = recommend(timed(layouts, 1.01, 1, 1.02, 1.03))
    assert found.index == found.trials[0].index == 1 and "3 others are too close" in found.why
    assert len({trial.index for trial in found.trials}) == 3


def test_an_unmeasured_leader_gives_way_only_if_its_lead_is_in_doubt(layouts):
    leader, *others = timed(layouts, 1, 1.03, 1.04, 1.05)
    found = recommend([unmeasured(leader), *others])
    assert found.index == 1 and [trial.index for trial in found.trials[:2]] == [1, 0]
    assert "a new schedule" in found.why and "a new schedule" in found.trials[1].settles
    trials = recommend([unmeasured(leader), unmeasured(others[2]), others[0]]).trials
    assert ["a new schedule" in trial.settles for trial in trials] == [False, True, False]

    assert recommend([unmeasured(each) for each in (leader, *others)]).index == 0
    clear = recommend([unmeasured(with_step_time(leader, 0.3)), *others])
    assert clear.index == 0 and "beyond the doubt" in clear.why


def test_a_trial_is_not_spent_on_a_copy(layouts):
    leader, rival = timed(layouts, 1, 1.03)
    assert [trial.index for trial in recommend([leader, with_step_time(leader, 1.001), rival]).trials] == [0, 2]
    assert [trial.index for trial in recommend([leader]).trials] == [0]


def test_the_fit_finds_the_width_of_errors_that_were_drawn(layouts):
    """Each layout's error is drawn alone with a spread of 4%, so a pair's 80% interval is 1.28 × √2 × 4% either way."""
    generator = np.random.default_rng(0)
    leanings = [leaning(layouts[0])._replace(choices={"micro_batch": size}) for size in range(4)]
    steps = [
        TimedStep(
            SimpleNamespace(id=f"{sweep}-{size}", sweep=f"sweep {sweep}", publisher=f"source {sweep % 5}"),
            log_predicted=0,
            log_measured=generator.normal(0, 0.04) + sweep,
            half_width=each.half_width,
            leaning=each,
            error_model=shipped_error_model(),
        )
        for sweep in range(100)
        for size, each in enumerate(leanings)
    ]
    fit = LeadFit(steps)
    assert fit.error_model.half_width(*leanings[:2]) == pytest.approx(1.28 * math.sqrt(2) * 0.04, rel=0.1)
    held_out = [step._replace(error_model=fit.without(step.run.publisher)) for step in steps]
    assert score_leads(sweep_pairs(held_out)).coverage_pooled == pytest.approx(0.8, abs=0.03)

    spoilt = [step._replace(log_measured=0) if step.run.publisher == "source 0" else step for step in steps]
    refitted = LeadFit(spoilt)
    assert refitted.without("source 0") == fit.without("source 0") and refitted.error_model != fit.error_model


def test_the_shipped_spreads_are_those_of_the_shipped_constants():
    assert shipped_error_model().spreads == constant_spreads()


@pytest.mark.parametrize(
    ("found", "cell", "phrase"),
    [
        (Lead(1, 1, 1, 0.5), "same", "the same time"),
        (
            Lead(0.958, 0.88, 1.041, 0.74),
            "-4.2% (-12% to +4.1%)",
            "4.2% less time (80% interval -12% to +4.1%; chance of being faster 74%)",
        ),
        (
            Lead(2.4, 1.8, 3.2, 0.001),
            "2.4× (+80% to 3.2×)",
            "2.4× the time (80% interval +80% to 3.2×; chance of being faster <1%)",
        ),
    ],
)
def test_a_lead_in_words(found, cell, phrase):
    assert (lead_cell(found), lead_phrase(found)) == (cell, phrase)


# In a comparison


@pytest.fixture
def job_file(tmp_path):
    path = tmp_path / "job.json"
    path.write_text(json.dumps(small(DENSE).written))
    return path


def test_a_comparison_gives_each_lead_over_the_baseline(cli, job_file, layouts):
    words = ["compare", job_file, "--over", "training.micro_batch=1,2,3"]
    baseline, other, illegal = json.loads(cli(*words, "--json")[1])["cases"][0]["alternatives"]
    expected = lead(layouts[0], layouts[1])
    assert other.items() >= expected.to_dict().items() and other["ratios"]["time_s"] == expected.ratio
    assert (baseline["time_ratio_low"], baseline["time_ratio_high"], illegal["chance_faster"]) == (1, 1, None)

    screen = cli(*words, "--report", "report.html")[1]
    for text in (screen, (job_file.parent / "report.html").read_text()):
        assert "chance it is shorter" in text and f"{expected.chance_faster:.0%}" in text and "not proven" not in text


def test_the_summary_of_several_cases_names_a_leader_that_is_in_doubt(cli, job_file):
    for name, micro_batch in (("two", 2), ("four", 4)):
        (job_file.parent / f"{name}.toml").write_text(f'extends = "job.json"\n[training]\nmicro_batch = {micro_batch}')
    screen = cli("compare", "two.toml", "four.toml", "--over", "model.layers=4,8")[1]
    rows = [line.split() for line in screen.partition("Winner")[2].splitlines() if line.startswith("layers=")]
    assert [row[1][-1] for row in rows] == ["?", "?"] and "2 have no clear" in screen


def test_a_verdict_follows_the_doubt_and_not_the_size_of_the_lead():
    job = small(DENSE, training__micro_batch=4).written
    (sure,) = planner.compare(job, {"cluster.nvlink_gb_per_s": [450, 440]}).cases
    (unsure,) = planner.compare(job, {"training.micro_batch": [2, 4]}).cases
    assert sure.verdict.difference.speedup < 1.03 < unsure.verdict.difference.speedup
    assert sure.winner and unsure.winner is None


@pytest.mark.parametrize(("gap", "proven"), [(0.0, True), (0.9, False)])
def test_a_search_that_is_not_proven_says_so_wherever_it_is_compared(cli, job_file, monkeypatch, gap, proven):
    real_search = search_module.best_layout
    monkeypatch.setattr(search_module, "best_layout", lambda *args, **kw: replace(real_search(*args, **kw), gap=gap))
    monkeypatch.setattr("planner.studies.common.workers.cores", lambda: 1)
    pins = [word for pin in ("tp=1", "pp=1", "cp=1", "micro_batch=4") for word in ("--set", f"search.{pin}")]
    words = ["compare", job_file, "--over", "cluster.system=h100,b200", "--search", *pins]

    found = json.loads(cli(*words, "--json")[1])
    (case,) = found["cases"]
    assert found["proven"] is proven
    assert [(one["gap"], one["proven"]) for one in case["alternatives"]] == [(gap, proven)] * 2
    assert case["winner"] == ("b200" if proven else None)
    screen = cli(*words, "--report", "report.html")[1]
    assert ("not proven" in screen.splitlines()[0]) is not proven
    assert ("not proven" in (job_file.parent / "report.html").read_text()) is not proven


def test_replicas_alone_do_not_widen_a_lead_under_muon():
    def width(dense_shard):
        pair = lead(composer(layout__dense_shard=256), composer(layout__dense_shard=dense_shard))
        return math.log(pair.high / pair.low)

    assert width(512) == pytest.approx(width(128), rel=0.1)  # only 512 is one replica
