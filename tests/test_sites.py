"""Learning a site from a run or two, and the intervals near those runs."""

import base64
import json
import math
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate, stats

import planner
from planner.sim.diagnostics.anchors import SITES_FILE, Narrowing
from planner.spec.loading.profiles import shipped_table
from planner.studies.accuracy.data.training_runs import Measured, MeasuredRun, read_runs
from planner.studies.accuracy.fit.parameters import run_with_values
from planner.studies.accuracy.folds import shipped_folds
from planner.studies.accuracy.prediction import predict_training
from planner.studies.accuracy.scoring import Prediction
from planner.studies.accuracy.site import spread, trials
from planner.studies.accuracy.site.factors import FACTORS, at_site, response
from planner.studies.accuracy.site.posterior import Observation, shipped_prior
from planner.studies.accuracy.site.update import update
from planner.studies.step.leaning import leaning

PROFILE = {"cluster.system": "ours.toml", "stack.name": "ours.toml"}
ALL_KERNELS = {"kernels": [math.exp(at) for at in FACTORS["kernels"].probes]}  # a step that is nothing else


def job(gpus=8, seq_len=8192, layers=8):
    return {
        "model": {"base": "llama-3.1-8b", "layers": layers},
        "cluster": {"system": "h100", "gpus": gpus},
        "training": {"seq_len": seq_len, "global_batch": max(gpus, 16), "micro_batch": 1},
    }


SCENARIO = planner.load(job(layers=1))


def simulate(table, overrides=None):
    return planner.simulate(planner.load(table, overrides))


def half_width(result):
    return math.log(result.step.time_high_s / result.step.time_s)


@pytest.fixture
def calibrate(cli):
    """Calibrates to jobs as they would run with some overrides, and some times slower. Returns what it prints."""

    def run(jobs, truth=None, slower=1.0, flags=("--json",)):
        times_s = [simulate(each, truth).step.time_s * slower for each in jobs]
        lines = [{"scenario": each, "measured": {"step_time_s": s}} for each, s in zip(jobs, times_s, strict=True)]
        Path("runs.jsonl").write_text("\n".join(map(json.dumps, lines)))
        status, out, _ = cli("calibrate", "runs.jsonl", "-o", "ours.toml", "--force", *flags)
        assert status == 0
        return json.loads(out) if flags else " ".join(out.split())

    return run


def by_name(calibration):
    return {each["name"]: each for each in calibration["site"]}


def test_a_slow_network_is_put_down_to_the_network(calibrate):
    truth = {"cluster.networks.infiniband.ring_rate": 0.6}
    site = by_name(calibrate([job(), job(64, 2048), job(128, 2048)], truth))
    assert site["network"]["factor"] > 1.25 and site["network"]["learnt"] != "no"
    assert site["kernels"]["factor"] == pytest.approx(1, abs=0.04)
    unseen = job(32, 1024)
    real_s, before_s, after_s = (simulate(unseen, each).step.time_s for each in (truth, None, PROFILE))
    assert abs(after_s - real_s) < 0.5 * abs(before_s - real_s)


def test_what_no_run_depends_on_is_not_learnt_and_not_changed(calibrate):
    calibration = calibrate([job()], slower=1.1)
    site = by_name(calibration)
    assert site["kernels"]["low"] < site["kernels"]["factor"] < 1.1 < site["kernels"]["high"]
    for name in ("network", "routing"):
        assert (site[name]["factor"], site[name]["learnt"], site[name]["high"]) == (1, "no", site[name]["prior_high"])
    assert set(calibration["moved"]) <= {
        "system.sustained_clock",
        "system.curves.memory_efficiency",
        "system.host_speed",
        "stack.tuning.arrival_skew_us",
    }
    assert "To learn about the network, add a run that waits" in calibrate([job()], slower=1.1, flags=())


def test_uneven_routing_is_learnt_from_a_pair_of_runs(calibrate):
    def moe(routing):
        training = {"seq_len": 8192, "global_batch": 32, "micro_batch": 2, "routing": routing}
        return job(16) | {"model": {"base": "mixtral-8x7b", "layers": 2}, "training": training, "layout": {"ep": 8}}

    site = by_name(calibrate([moe("balanced"), moe("natural")], {"stack.tuning.routing_spread": 0.9}))
    assert site["routing"]["low"] < 3 < site["routing"]["high"] and site["routing"]["factor"] > 1.8
    assert site["kernels"]["factor"] == pytest.approx(1, abs=0.04)


def test_one_run_that_is_far_off_is_doubted_and_two_that_agree_are_believed(calibrate):
    assert "still off by" in calibrate([job()], slower=2.0, flags=())
    measured_s = 2 * simulate(job()).step.time_s
    doubted = simulate(job(), PROFILE).step
    assert doubted.time_s < 0.85 * measured_s < measured_s < doubted.time_high_s
    assert calibrate([job(), job(16, 16384)], slower=2.0)["notes"] == []
    assert simulate(job(), PROFILE).step.time_s == pytest.approx(measured_s, rel=0.08)


def test_the_interval_narrows_near_the_runs_and_for_no_other_model(calibrate):
    calibrate([job()])
    jobs = [job(), job(16), job(512, 65536)]
    shares = [half_width(simulate(each, PROFILE)) / half_width(simulate(each)) for each in jobs]
    assert shares[0] < 0.6 and shares[0] < shares[1] < shares[2] < 1
    near, other = simulate(job(), PROFILE), simulate(job(layers=16), PROFILE)
    assert half_width(other) == pytest.approx(half_width(simulate(job(layers=16))), rel=0.01)
    assert [any("runs of another model" in text for text in each.warnings) for each in (near, other)] == [False, True]
    assert leaning(near).half_width == pytest.approx(half_width(simulate(job())), rel=0.01)  # so a lead's is as it was


def test_a_constant_that_a_run_sets_is_left_alone(calibrate):
    stated = job() | {"cluster": job()["cluster"] | {"sustained_clock": 0.8}}
    assert "system.sustained_clock" not in calibrate([stated], slower=1.1)["moved"]


def test_a_misspelt_key_of_an_anchor_is_named():
    with pytest.raises(planner.ScenarioError, match=r"Did you mean cluster\.anchors\.error"):
        planner.load(job(), {"cluster.anchors": [{"id": "a", "eror": 0, "labels": {}, "sizes": {}}]})


def test_new_curves_drop_the_anchors_of_the_profile_that_they_start_from(cli, calibrate):
    calibrate([job()])
    Path("g.csv").write_text("m,n,k,time_us\n4096,4096,4096,250\n")
    assert cli("calibrate", "g.csv", "--system", "ours.toml", "-o", "next.toml")[0] == 0
    counts = [len(planner.load(job(), {"cluster.system": name}).system.anchors) for name in ("ours.toml", "next.toml")]
    assert counts == [1, 0]


@pytest.mark.thorough
def test_the_dashboard_takes_a_profile_of_many_runs(calibrate):
    from planner.views.dashboard.state import State
    from planner.views.dashboard.uploads import with_uploads

    assert "near only 12" in calibrate([job(seq_len=4096 + 256 * n, layers=1) for n in range(24)])["notes"][0]
    upload = "data:;base64," + base64.b64encode(Path("ours.toml").read_bytes()).decode()
    state = with_uploads(State.parse(""), [("ours.toml", upload)], offered={})
    assert len(state.read(offered={}).system.anchors) == 12


def test_a_profile_of_the_last_release_keeps_its_interval_and_can_be_calibrated_further(calibrate):
    shutil.copy(Path(__file__).parent / "releases/08a2825/stored/profile.toml", "old.toml")
    stored = tomllib.loads(Path("old.toml").read_text())
    on_old = job() | {"cluster": {"system": "old.toml", "gpus": 8}, "stack": {"name": "old.toml"}}
    old = simulate(on_old)
    assert half_width(old) == pytest.approx(leaning(old).half_width)
    assert not [text for text in old.warnings if "calibrated" in text]
    calibrate([on_old], slower=1.1)
    new = simulate(job(), PROFILE)
    assert new.scenario.stack.tuning.launch_us == stored["stack"]["tuning"]["launch_us"]
    assert 1.05 < new.step.time_s / old.step.time_s < 1.1


def observation(log_gap, family="a", source="a", answers=ALL_KERNELS):
    measured = Measured(step_time_s=math.exp(log_gap))
    run = MeasuredRun(f"{family} {source} {log_gap}", family, None, ("time",), SCENARIO, measured, source)
    return Observation(Prediction(run, 1.0, 1 / 1.2, 1.2, {}, True), answers)


@pytest.mark.parametrize("log_gaps", [(0.1,), (-0.05, 0.2), (0.6, 0.65)])
def test_the_posterior_mean_is_that_of_a_numerical_integral(log_gaps):
    prior = shipped_prior()
    at = np.linspace(-1.5, 1.5, 3001)
    density = stats.t.pdf(at, 4, scale=prior.kernels)
    for gap in log_gaps:
        density *= stats.t.pdf(gap - at, 3, scale=prior.run)
    expected = integrate.simpson(at * density) / integrate.simpson(density)
    assert update(list(map(observation, log_gaps))).log_factors == pytest.approx({"kernels": expected}, abs=0.005)


def made_up_sites(count, kernels, run, source=None):
    random = np.random.default_rng(0)
    levels = kernels * random.standard_t(4, count)
    return [
        observation(level + run * noise, f"{source} {number}", source or str(number))
        for number, level in enumerate(levels)
        for noise in random.standard_t(3, 4)
    ]


@pytest.mark.thorough
def test_the_fit_recovers_a_planted_spread():
    prior = spread.fit_prior(trials.families(made_up_sites(120, kernels=0.15, run=0.03)))
    assert (prior.kernels, prior.run) == pytest.approx((0.15, 0.03), rel=0.25)


def test_a_source_has_no_part_in_its_own_prior():
    calm, wild = made_up_sites(8, 0.02, 0.02, "calm"), made_up_sites(8, 0.3, 0.02, "wild")
    _, without = spread.fit_sites(trials.families(calm + wild))
    assert without["wild"].prior == spread.fit_prior(trials.families(calm))
    assert without["calm"].prior.kernels > 3 * without["wild"].prior.kernels


def test_a_run_that_is_given_is_not_scored():
    (family,) = trials.families([observation(gap) for gap in (0.0, 0.001, 0.3)])
    sharp = trials.SiteFit(shipped_prior()._replace(run=0.01), Narrowing(near=0.5, miss=0.0, reach=1.0))
    one, _ = trials.anchored_scores([family], {"a": sharp})
    assert one.mean == pytest.approx((2 * -math.expm1(-0.3) + 2 * math.expm1(0.3)) / 6, abs=0.01)
    assert (one.interval_coverage, one.width) == pytest.approx((1 / 3, 0.5))


def test_a_family_of_two_sources_is_predicted_without_the_whole_family():
    by_source = [observation(0, *names).prediction for names in (("a", "x"), ("a", "y"), ("b", "x"))]
    by_family = [each._replace(time_s=2.0) for each in by_source]
    assert [each.time_s for each in trials.unseen_predictions(by_source, by_family)] == [2, 2, 1]


@pytest.mark.thorough
def test_the_stored_responses_are_current_and_agree_with_simulations():
    timed = [run for run in read_runs() if "time" in run.score and not run.is_workload_run]
    stored, folds = trials.shipped_responses(), shipped_folds("source")
    assert set(stored) == {run.id for run in timed}
    everyone = trials.families([Observation(Prediction(run, 1, 1, 1, {}, True), {}) for run in timed])
    assert {family.fold for family in everyone} == set(shipped_table(SITES_FILE)["without"])

    differences = []
    for family in [each for each in everyone if len(each.runs) > 2 and len(each.sources) == 1][::3]:
        runs = [run_with_values(seen.prediction.run, folds[family.fold]) for seen in family.runs[:3]]
        *given, other = (Observation(predict_training(run), stored[run.id]) for run in runs)
        assert response(runs[0].scenario) == {
            name: pytest.approx(each, abs=0.002) for name, each in given[0][1].items()
        }
        learnt = update(given).log_factors
        (on_curves,) = other.log_errors(np.array([[learnt.get(name, 0) for name in FACTORS]]))
        (simulated,) = predict_training(replace(runs[2], scenario=at_site(runs[2].scenario, learnt))).time_errors
        differences.append(abs(on_curves - math.log1p(simulated)))
    assert len(differences) > 10 and np.mean(differences) < 0.015
