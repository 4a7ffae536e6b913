"""Advice beside what the same change gained in a published job."""

import json
from pathlib import Path

import pytest

import planner
from planner.studies.accuracy.data.training_runs import read_runs
from planner.studies.accuracy.pairs import single_change_pairs
from planner.studies.assumptions.ranges import assumptions_of
from planner.studies.step.measured_changes import measured_change, published_pairs
from planner.views.figures.headline import advice_panel

RUNS_FILE = Path(__file__).parent.parent / "scenarios/measured/runs.jsonl"
RUNS = {run["id"]: run for run in map(json.loads, RUNS_FILE.read_text().splitlines())}
OVERLAP = {"stack.ep_overlap": True}


def published(run_id, overrides=None):
    return planner.load(RUNS[run_id]["scenario"], overrides)


def measured_gain(before, after):
    return RUNS[before]["measured"]["step_time_s"] / RUNS[after]["measured"]["step_time_s"] - 1


def test_a_published_change_is_found_both_ways_round():
    off, on = published("modelzoo-01"), published("modelzoo-01", OVERLAP)
    assert measured_change(off, on).gain == pytest.approx(19.7 / 17.6 - 1, abs=1e-4)
    assert measured_change(on, off).gain == pytest.approx(17.6 / 19.7 - 1, abs=1e-4)
    simulated = planner.simulate(off).step.time_s / planner.simulate(on).step.time_s - 1
    assert measured_change(off, on).predicted_gain == pytest.approx(simulated, abs=0.04)


def test_a_job_of_twice_the_size_is_still_like_the_pair():
    twice = {"cluster.gpus": 512, "training.global_batch": 4096}
    found = measured_change(published("modelzoo-01", twice), published("modelzoo-01", twice | OVERLAP))
    assert (found.run_before, found.run_after) == ("modelzoo-01", "modelzoo-02")


@pytest.mark.parametrize(
    "unlike",
    [
        {"cluster.network": "efa"},
        {"cluster.system": "b200"},
        {"cluster.nic_gbps": 50},
        {"stack.dispatcher": "all-to-all"},
        {"training.precision": "fp8"},
        {"cluster.gpus": 4096, "training.global_batch": 32768},
    ],
)
def test_no_pair_speaks_for_an_unlike_job(unlike):
    assert measured_change(published("modelzoo-01", unlike), published("modelzoo-01", unlike | OVERLAP)) is None


def test_no_pair_speaks_for_two_changes_at_once():
    both = OVERLAP | {"stack.dispatcher": "hybridep"}
    assert measured_change(published("modelzoo-01"), published("modelzoo-01", both)) is None


def test_the_screen_the_json_and_the_page_show_the_measured_gain(cli, tmp_path):
    path = tmp_path / "job.json"
    path.write_text(json.dumps(RUNS["modelzoo-01"]["scenario"]))
    advice = planner.advise(planner.load(path))
    by_text = {one.text: one.to_dict()["measured"] for one in advice}
    assert by_text.pop("stack.ep_overlap=true")["source"] == RUNS["modelzoo-01"]["source"]
    assert set(by_text.values()) == {None}
    ((_, note),) = advice_panel(advice).notes
    assert note.startswith("stack.ep_overlap=true gave +11.9% in a similar published job (modelzoo-02)")
    assert note in " ".join(cli("run", str(path))[1].split())


def test_runs_of_one_page_and_release_are_a_pair_without_a_sweep():
    before, after = "torchtitan-asynctp-2025-01", "torchtitan-asynctp-2025-02"
    found = measured_change(published(before), published(after))
    assert found.gain == pytest.approx(measured_gain(before, after), abs=1e-4)


def test_runs_of_two_benchmarks_are_no_pair_though_their_scenarios_differ_in_one_key():
    """One is an RL step and the other SFT."""
    assert measured_change(published("prime-rl-2026-01"), published("prime-rl-2026-03")) is None


def test_the_advice_leaves_deepep_where_all_to_all_was_measured_to_win():
    advice = planner.advise(published("aws-qwen3-235b-a22b-uccl-02"))
    (plain,) = (one for one in advice if one.changes == {"stack.dispatcher": "all-to-all"})
    assert plain.gain > 0.1 and plain.measured.run_after == "aws-qwen3-235b-a22b-02"


@pytest.mark.thorough
def test_the_shipped_pairs_are_those_of_the_runs():
    assert published_pairs() == list(single_change_pairs(read_runs()))


@pytest.mark.parametrize("first", [1, 3, 5, 7])
def test_the_range_of_the_routing_reaches_what_it_was_measured_to_cost(first):
    balanced, natural = f"modelzoo-longctx-0{first}", f"modelzoo-longctx-0{first + 1}"
    key = "stack.tuning.routing_spread"
    widest = max(assumptions_of(published(natural), [])[0][key].others)
    times = [planner.simulate(job).step.time_s for job in (published(balanced), published(natural, {key: widest}))]
    assert times[0] / times[1] - 1 == pytest.approx(measured_gain(balanced, natural), abs=0.015)


def test_a_spread_of_the_users_own_is_only_halved_and_doubled():
    key = "stack.tuning.routing_spread"
    assert assumptions_of(published("modelzoo-01", {key: 0.1}), [])[0][key].others == (0.05, 0.2)
