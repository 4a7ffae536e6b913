"""`planner diagnose`, on faults that are planted by overrides, and on published runs."""

import base64
import json
import shlex
from pathlib import Path

import numpy as np
import planted_faults
import pytest
from launch_files import SMALL_GPT, megatron_log
from planted_faults import JOBS, simulated

import planner
from planner.spec.loading.scenario import parse_settings
from planner.studies.diagnosis.inputs import read_inputs
from planner.studies.diagnosis.likelihood import TIMING_NOISE, OwnError
from planner.views.dashboard.diagnoses import Diagnoses
from planner.views.dashboard.state import State
from planner.views.format.diagnosis import separation, set_options

DENSE = "dense, Megatron"
BASE, LAYOUTS = JOBS[DENSE]


def write_runs(fault, job=DENSE, layouts=(0, 1, 2), times=1.0):
    base, keys = JOBS[job]
    results = simulated(job, fault)
    lines = []
    for i in layouts:
        measured = {"step_time_s": results[i].step.time_s * times}
        scenario = planner.load(base, keys[i]).written
        lines.append(json.dumps({"id": f"layout-{i}", "scenario": scenario, "measured": measured}))
    Path("runs.jsonl").write_text("\n".join(lines))
    return "runs.jsonl"


def write_nccl_log(bus_gb_per_s):
    """An all-reduce on two hosts of four GPUs."""
    lines = ["# Collective test starting: all_reduce_perf"]
    lines += [f"#  Rank {r} Group 0 Pid 1 on host{r // 4} device {r % 4} [0x1] NVIDIA H100 80GB HBM3" for r in range(8)]
    for size in (2**28, 2**29, 2**30):
        rate = bus_gb_per_s / (2 * 7 / 8)
        timing = f"{size / rate / 1000:.1f} {rate:.2f} {bus_gb_per_s:.2f} 0"
        lines.append(f"{size} {size // 4} float sum -1 {timing} {timing}")
    Path("nccl.log").write_text("\n".join(lines))
    return "nccl.log"


def chances(found):
    return {cause.cause: cause.chance for cause in found.causes}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_three_layouts_find_a_slow_network_and_its_size(cli):
    status, out, _ = cli("diagnose", write_runs({"cluster.nic_gbps": 90}), "--json")
    answer = json.loads(out)
    first = answer["causes"][0]
    assert (status, answer["verdict"], first["cause"]) == (0, "slower", "network") and "nccl-tests" in first["check"]
    assert first["changes"] == {"cluster.nic_gbps": pytest.approx(90, rel=0.05)}
    for run in answer["runs"]:
        assert planner.simulate(planner.load(run["scenario"])).step.time_s == run["predicted_s"]
        again = planner.simulate(planner.load(run["scenario"], first["changes"]))
        assert again.step.time_s == pytest.approx(run["measured_s"], rel=0.04)
    worst = answer["runs"][0]
    assert first["gain"] == pytest.approx(worst["measured_s"] / worst["predicted_s"] - 1, rel=0.06)


def test_one_step_time_separates_nothing_and_each_cause_reproduces_it():
    runs = write_runs({}, layouts=[0], times=1.8)
    found = planner.diagnose(runs)
    assert "One step time cannot separate the causes" in separation(found)
    assert {"network", "host", "clock", "straggler"} <= set(chances(found)) and found.causes[0].chance < 0.5
    assert len({cause.check for cause in found.causes}) == len(found.causes)
    for cause in found.causes:
        if cause.cause != "settings":  # which have no size to choose
            typed = parse_settings(shlex.split(set_options(cause.changes))[1::2])
            again = planner.simulate(planner.load(BASE, LAYOUTS[0] | typed))
            assert again.step.time_s == pytest.approx(found.runs[0].measured_s, rel=0.04), cause.cause


@pytest.mark.parametrize(
    ("times", "verdict"), [(1.15, "as predicted"), pytest.param(0.6, "faster", marks=pytest.mark.thorough)]
)
def test_a_run_that_is_not_slow_gets_no_cause(times, verdict):
    found = planner.diagnose(write_runs({}, layouts=[2], times=times))
    assert (found.verdict, found.causes) == (verdict, [])


@pytest.mark.thorough
def test_nccl_tests_convict_or_clear_the_network():
    runs = write_runs({"cluster.nic_gbps": 120}, layouts=[0])
    slow = planner.diagnose([runs, write_nccl_log(4 * 120 / 8)])  # four NICs, at their line rate
    assert slow.causes[0].cause == "network" and slow.causes[0].chance > 0.9
    sound = planner.diagnose([runs, write_nccl_log(4 * 400 / 8 * 0.95)])
    assert sound.causes[0].cause != "network"
    assert slow.links[0].speed / sound.links[0].speed == pytest.approx(120 / 380, rel=0.01)


def test_no_mix_of_our_errors_is_taken_to_be_known_exactly():
    """These layouts' pair intervals are as wide as their steps' own together, which no joint error can have."""
    scatter = OwnError(planted_faults.healthy(DENSE)).scatter
    assert np.linalg.eigvalsh(scatter).min() > (3 * TIMING_NOISE) ** 2


def test_a_setting_that_is_not_the_intended_one_is_stated():
    Path("meant.json").write_text(json.dumps(planner.load(BASE, LAYOUTS[2]).written))
    ran = planner.simulate(planner.load(BASE, LAYOUTS[2] | {"training.recompute": "full"}))
    line = {"scenario": ran.scenario.written, "measured": {"step_time_s": ran.step.time_s}}
    Path("runs.jsonl").write_text(json.dumps(line))
    (cause,) = planner.diagnose(["meant.json", "runs.jsonl"]).causes
    assert (cause.cause, cause.changes, cause.is_stated) == ("settings", {"training.recompute": "full"}, True)
    assert cause.gain == pytest.approx(ran.step.time_s / simulated(DENSE)[2].step.time_s - 1)


def test_a_log_is_held_against_its_script(cli):
    flags = f"{SMALL_GPT} --tensor-model-parallel-size 1"
    Path("train.sh").write_text(f"torchrun --nproc_per_node $N pretrain_gpt.py {flags}")
    Path("train.log").write_text(megatron_log())
    status, out, _ = cli("diagnose", "train.log", "train.sh", "--env", "N=8", "--set", "cluster.system=h100", "--json")
    answer = json.loads(out)
    stated = answer["causes"][0]
    assert (status, answer["runs"][0]["measured_s"], stated["is_stated"]) == (0, 0.5, True)
    assert stated["changes"]["layout.tp"] == 2 and stated["gain"] > 0


def test_a_log_that_starts_with_nccl_tests_gives_both():
    tests = Path(write_nccl_log(100)).read_text()
    for head, timings in ((tests, 3), ("# nThread 1 nGpus 1", 0)):
        Path("train.log").write_text(f"{head}\n{megatron_log()}")
        inputs = read_inputs([Path("train.log")], {"cluster.system": "h100"})
        assert ([run.measured_s for run in inputs.runs], len(inputs.collectives)) == ([0.5], timings)
    assert "Left out the output of nccl-tests" in inputs.notes[-1]


def test_an_uploaded_log_is_diagnosed_on_the_system_that_the_page_shows():
    diagnoses = Diagnoses({})
    files = [("train.log", "data:;base64," + base64.b64encode(megatron_log().encode()).decode())]
    state = State.parse(diagnoses.with_uploads(State("one-node"), files).query).changed({"cluster.system": "h200"})
    (run,) = diagnoses.of(state).runs
    assert state.view == "diagnosis" and run.measured_s == 0.5
    assert run.predicted_s == planner.simulate(state.read({})).step.time_s


@pytest.mark.thorough
def test_each_real_log_is_a_run_and_sockets_point_to_the_network(data):
    logs = [data / "launches" / f"megatron-{name}.log" for name in ("llama3-8b-tp4", "mistral-7b-misnamed")]
    cluster = {"cluster.system": "a100-80gb", "cluster.gpus_per_domain": 4}
    found = planner.diagnose(logs, cluster)
    assert [run.measured_s for run in found.runs] == pytest.approx([8.0694, 8.5687], rel=0.05)
    assert found.causes[0].cause == "network" and any("TCP sockets" in note for note in found.notes)


def test_real_nccl_logs_of_a_sound_cluster_are_as_expected(data):
    found = planner.diagnose(sorted((data / "nccl-logs").glob("*.log")))
    assert {link.link for link in found.links} == {"nvlink", "network"} and not found.causes
    assert all(0.8 < link.speed < 1.25 for link in found.links)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("empty.log", "\n", "empty.log: the file is empty"),
        ("job.json", json.dumps(BASE), "no step time to diagnose"),
        ("oom.jsonl", json.dumps({"scenario": BASE, "measured": {"fits": False}}), "without a scored step time"),
        ("many.jsonl", (json.dumps({"scenario": BASE, "measured": {"step_time_s": 1}}) + "\n") * 25, "24 runs"),
        ("missing.log", None, "missing.log: cannot be read"),
    ],
    ids=range(5),
)
def test_bad_input_is_named(cli, name, text, message):
    if text:
        Path(name).write_text(text)
    status, _, errors = cli("diagnose", name)
    assert status == 2 and message in " ".join(errors.split())


@pytest.mark.thorough
def test_planted_faults_come_first_and_healthy_runs_get_none():
    """A slow GPU and low clocks look alike, so with our real errors on pairs the first place is only near 80%."""
    timed = planted_faults.rates(planted_faults.timing_noise, draws=3)
    assert timed["first"] >= 0.8 and timed["healthy"] == 1
    real = planted_faults.rates(planted_faults.pair_errors, draws=4)
    assert real["first"] >= 0.7 and real["first two"] >= 0.85 and real["healthy"] >= 0.9


@pytest.mark.thorough
def test_published_sweeps_mostly_get_no_cause():
    """A few that are quick to simulate. `python tests/planted_faults.py` tries all."""
    names = [name for name in planted_faults.published_sweeps() if name.startswith("modalities-leonardo")]
    without_cause = [name for name in names if not planted_faults.diagnosed_sweep(name).causes]
    assert len(without_cause) >= len(names) - 1 >= 3
