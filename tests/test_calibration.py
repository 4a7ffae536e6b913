"""A user's measurements: reading them, and fitting a profile to them."""

import json
import shlex
import tomllib
from pathlib import Path

import pytest
from jobs import DENSE

import planner
from planner.machine.kernels import Kernels
from planner.studies.accuracy.data.gemm_csv import read_gemms
from planner.studies.accuracy.data.nccl_log import read_log

JOB = {"model": DENSE, "cluster": {"system": "h100", "gpus": 16}, "training": {"seq_len": 8192, "global_batch": 64}}
PROFILE = {"cluster.system": "ours.toml", "stack.name": "ours.toml"}
CSV = "m,n,k,time_us\n4096,4096,4096,200.5\n"


def simulate(job=JOB, overrides=None):
    return planner.simulate(planner.load(job, overrides))


def write_runs(*lines):
    Path("runs.jsonl").write_text("\n".join(map(json.dumps, lines)))


def log(name="all_gather", hosts=2, gb_per_s=100, named=True):
    """The output of an nccl-tests program on hosts of eight H100s, at one bandwidth for every size."""
    lines = []
    if named:
        lines.append(f"# Collective test starting: {name}_perf")
    lines.append("# nThread 1 nGpus 1 minBytes 1")
    for rank in range(8 * hosts):
        host, device = divmod(rank, 8)
        lines.append(f"#  Rank {rank} Group 0 Pid 1 on host{host} device {device} [0x1b] NVIDIA H100 80GB HBM3")
    for size in (2**power for power in range(26, 34)):
        timing = f"{size / gb_per_s / 1000:.1f} {gb_per_s:.2f} {gb_per_s:.2f} 0"
        lines.append(f"  {size} {size // 4} float none -1 {timing} {timing}")
    return "\n".join(lines)


def test_one_run_moves_the_prediction_part_of_the_way_and_no_link_constant(cli):
    shipped = simulate()
    write_runs(
        {
            "scenario": JOB,
            "measured": {"step_time_s": shipped.step.time_s * 1.2, "reserved_gib": shipped.memory.reserved_gib * 1.1},
        }
    )
    status, out, _ = cli("calibrate", "runs.jsonl", "-o", "ours.toml")
    assert status == 0 and "16.7%" in out
    ours = simulate(JOB, PROFILE)
    assert 1.07 < ours.step.time_s / shipped.step.time_s < 1.2 < ours.step.time_high_s / shipped.step.time_s
    assert 1.06 < ours.memory.reserved_gib / shipped.memory.reserved_gib <= 1.1
    assert ours.scenario.system.curves.network == shipped.scenario.system.curves.network
    assert ours.scenario.system.curves.nvlink == shipped.scenario.system.curves.nvlink
    checked = json.loads(cli("validate", "runs.jsonl", "--profile", "ours.toml", "--json")[1])
    assert checked["runs"][0]["predicted"]["step_time_s"] == ours.step.time_s


def test_a_calibration_carries_over_to_a_job_that_it_has_not_seen(cli):
    truth = {"cluster.sustained_clock": 0.85 * planner.load(JOB).system.sustained_clock}
    jobs = [JOB | {"training": {"seq_len": seq_len, "global_batch": 64}} for seq_len in (8192, 32768)]
    write_runs(*({"scenario": job, "measured": {"step_time_s": simulate(job, truth).step.time_s}} for job in jobs))
    cli("calibrate", "runs.jsonl", "-o", "ours.toml")
    unseen = JOB | {"model": "qwen3-32b"}
    real = simulate(unseen, truth).step.time_s
    assert abs(simulate(unseen, PROFILE).step.time_s - real) < 0.6 * abs(simulate(unseen).step.time_s - real)


def test_logs_and_gemm_timings_recover_the_rates_that_made_them(cli):
    slow = Kernels(planner.load(JOB, {"cluster.curves.gemm.bf16.efficiency": 0.6}).system, sustained=False)
    shapes = [(m, n, k) for m in (2048, 16384) for n in (1024, 8192) for k in (512, 8192)]
    Path("g.csv").write_text(
        "m,n,k,time_us\n" + "".join(f"{m},{n},{k},{slow.gemm_s(m, n, k, 'bf16') * 1e6}\n" for m, n, k in shapes)
    )
    Path("n.log").write_text(log(gb_per_s=100))
    calibration = json.loads(cli("calibrate", "g.csv", "n.log", "-o", "ours.toml", "--json")[1])
    assert calibration["profile"] == tomllib.loads(Path("ours.toml").read_text())
    assert all(change["after"] < 0.1 < change["before"] for change in calibration["errors"])
    curves = planner.load(JOB, {"cluster.system": "ours.toml"}).system.curves
    assert curves.gemm["bf16"].efficiency == pytest.approx(0.6, rel=0.02)
    assert curves.network.ring.efficiency == pytest.approx(100 * 15 / 16 / 400, rel=0.05)


def test_logs_of_another_network_are_not_charged_its_slowness_twice(cli):
    Path("gather.log").write_text(log())
    assert "fit again with --network" in " ".join(cli("calibrate", "gather.log", "-o", "plain.toml")[1].split())
    assert cli("calibrate", "gather.log", "--network", "EFA", "-o", "efa.toml")[0] == 0
    efa = simulate(JOB, {"cluster.system": "efa.toml"})
    assert efa.scenario.system.network == "efa"
    twice = simulate(JOB, {"cluster.system": "plain.toml", "cluster.network": "efa"})
    assert efa.step.communication["dense gather"].alone_s < 0.95 * twice.step.communication["dense gather"].alone_s
    assert cli("calibrate", "gather.log", "--network", "myrinet", "-o", "other.toml")[0] != 0


def test_a_profile_keeps_the_network_of_its_runs(cli):
    on_efa = JOB | {"cluster": JOB["cluster"] | {"network": "efa"}}
    write_runs({"scenario": on_efa, "measured": {"step_time_s": simulate(on_efa).step.time_s * 1.1}})
    assert cli("calibrate", "runs.jsonl", "-o", "ours.toml")[0] == 0
    assert simulate(JOB, PROFILE).step.time_s == simulate(on_efa, PROFILE).step.time_s
    assert "several networks" in cli("calibrate", "runs.jsonl", "--network", "roce", "-o", "other.toml")[2]


def test_real_logs_are_read_whole(cli, data):
    logs = sorted((data / "nccl-logs").glob("*.log"))
    assert [len(read_log(path, path.read_text())[0]) for path in logs] == [50, 50]
    errors = json.loads(cli("calibrate", *logs, "-o", "ours.toml", "--json")[1])["errors"]
    assert len(errors) == 8 and all(change["after"] < change["before"] + 0.005 for change in errors)
    assert sum(change["after"] for change in errors) < 0.6 * sum(change["before"] for change in errors)


def test_the_line_that_uses_a_profile_can_be_pasted_into_a_shell(cli):
    Path("n.log").write_text(log())
    line = cli("calibrate", "n.log", "-o", "it's a.toml")[1].partition("Use it with:")[2]
    assert shlex.split(line) == ["--set", "cluster.system=it's a.toml"]


def test_a_profile_is_never_replaced_unasked(cli):
    Path("n.log").write_text(log())
    Path("ours.toml").write_text("mine")
    status, _, err = cli("calibrate", "n.log", "-o", "ours.toml")
    assert (status, Path("ours.toml").read_text()) == (2, "mine") and "--force" in err
    assert cli("calibrate", "n.log", "-o", "ours.toml", "--force")[0] == 0


def test_a_log_may_be_prefixed_interrupted_and_cut_short():
    clean = read_log(Path("a.log"), log())[0]
    noisy = "\n".join(f"0: {line}\nhost0:1:1 [0] NCCL INFO Channel 00 : 0 1 2 3" for line in log().split("\n"))
    assert read_log(Path("a.log"), noisy)[0] == clean
    assert read_log(Path("a.log"), log()[:-30])[0] == clean[:-1]
    assert read_log(Path("all_gather.out"), log(named=False))[0] == clean
    with pytest.raises(planner.ScenarioError, match="does not name its collective"):
        read_log(Path("a.log"), log(named=False))


@pytest.mark.parametrize(
    "text",
    [
        "GEMMs on our nodes\n\nM;N;K;Time_US\n;;;\n4.096;4096;4096;200,5\n",
        'time us,k,n,m\n200.5,"4,096",4096,4096.0',
        CSV.replace(",", "\t"),
        "Date,m,n,k,time_us,TFLOPS\nMay 1,4096,4096,4096,200.5,685\n",
        "sep=;\nm;n;k;Time (µs)\n4 096;4'096;4096,000;200,500\n",
        "m,n,k,time_us\n4096.000,4096.0,4.096e3,2.005E+02\n",
    ],
)
def test_gemm_timings_as_spreadsheets_save_them(text):
    assert read_gemms(Path("g.csv"), text) == read_gemms(Path("g.csv"), CSV)


@pytest.mark.parametrize(
    ("delimiter", "cells", "times"),
    [
        (";", ["1.234", "20,5"], [1234, 20.5]),
        (";", ["1.234", "20.5"], [1.234, 20.5]),
        (";", ["1 234,567", "20.5"], [1234.567, 20.5]),
        (";", ["1,234", "1,234.5"], [1234, 1234.5]),
        (",", ['"1,234"', '"20,5"'], [1.234, 20.5]),
        (",", ["1.234"], [1.234]),
        (";", ["4.096e3", "20,5"], [4096, 20.5]),
        (";", ["1.234"], None),
        (",", ['"1,234"'], None),
        ("\t", ["1,234"], None),
    ],
)
def test_the_other_times_show_which_mark_is_the_decimal_one(delimiter, cells, times):
    rows = [("m", "n", "k", "time_us")] + [("8", "8", "8", cell) for cell in cells]
    text = "\n".join(delimiter.join(row) for row in rows)
    if times:
        assert [row.time_us for row in read_gemms(Path("g.csv"), text)] == times
    else:
        with pytest.raises(planner.ScenarioError, match=r"line 2: time_us = .* Try 1234 or 1.2340"):
            read_gemms(Path("g.csv"), text)


def test_what_is_left_out_of_a_log_is_listed():
    lines = log().split("\n")
    lines[20] = lines[20].replace("-1 ", "-1 host0:1:1 [0] NCCL INFO Connected\n")
    found, notes = read_log(Path("a.log"), "\n".join(lines) + "\n" + log("all_reduce")[:200])
    assert [row.bytes for row in found] == [2**power for power in range(26, 34) if power != 28]
    assert notes == [
        "a.log: left out line 21: cut short, or broken by other output.",
        "a.log: the test at line 28 has no timings.",
    ]
    assert read_log(Path("a.log"), log().replace("\n", "\x1b[0m\n\x1b[32m")) == (
        read_log(Path("a.log"), log())[0],
        [],
    )
    assert "algbw is not size over time" in read_log(Path("a.log"), log().replace("100.00", "50.00"))[1][0]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.csv", CSV, "do not name a shipped system"),
        ("g.csv", CSV.replace("200.5", "-1"), "line 2: gemm.time_us"),
        ("g.csv", CSV.replace("us\n", "us,dtpye\n").replace(".5", ".5,fp8"), "Did you mean gemm.dtype?"),
        ("g.csv", "hello", "not measured runs"),
        ("g.csv", CSV.replace("_us", "_ms"), "has no column time_us"),
        ("r.jsonl", "{", "line 1: each line must be one JSON object"),
        (
            "r.jsonl",
            json.dumps({"scenario": JOB, "measured": {"step_time": 1}}),
            "Did you mean run.measured.step_time_s?",
        ),
        ("r.jsonl", json.dumps({"scenario": JOB, "measured": {}, "score": ["time"]}), "run.measured has no time"),
        (
            "r.jsonl",
            "\n".join(json.dumps({"scenario": s, "measured": {}}) for s in (JOB, "one-node")),
            "several systems",
        ),
    ],
    ids=range(9),
)
def test_bad_measurements_are_named_and_nothing_is_written(cli, name, text, message):
    Path(name).write_text(text)
    status, _, err = cli("calibrate", name, "-o", "ours.toml")
    assert status == 2 and message in err
    assert not Path("ours.toml").exists()


def test_curves_are_shares_of_the_runs_own_link_speeds(cli):
    job = JOB | {"cluster": JOB["cluster"] | {"nic_gbps": 200}}
    write_runs({"scenario": job, "measured": {"fits": True}})
    Path("ag.log").write_text(log(gb_per_s=100))
    assert cli("calibrate", "runs.jsonl", "ag.log", "-o", "ours.toml")[0] == 0
    assert cli("calibrate", "ag.log", "-o", "alone.toml")[0] == 0
    with_runs, alone = simulate(job, PROFILE), simulate(JOB, {"cluster.system": "alone.toml"})
    gathers = [each.step.communication["dense gather"].alone_s for each in (with_runs, alone)]
    assert gathers[0] == pytest.approx(gathers[1], rel=0.1)


def test_large_messages_leave_latencies_alone_and_the_prior_limits_what_one_run_moves(cli):
    write_runs({"scenario": JOB, "measured": {"step_time_s": simulate().step.time_s * 1.15}})
    Path("sr.log").write_text(log("sendrecv", hosts=1))
    moved = json.loads(cli("calibrate", "runs.jsonl", "sr.log", "-o", "ours.toml", "--json")[1])["moved"]
    assert not [key for key in moved if "latency_us" in key]
    assert all(1 / 1.15 < new / old < 1.15 for key, (old, new) in moved.items() if "nvlink" not in key)


def test_measurements_that_do_not_belong_together_are_refused(cli):
    write_runs({"scenario": JOB, "measured": {"fits": True}})
    Path("b.log").write_text(log().replace("H100", "B200"))
    Path("p.log").write_text(log().replace("80GB HBM3", "PCIe"))
    Path("ms.csv").write_text(CSV.replace("200.5", "0.2"))
    Path("b.toml").write_text('[system]\nbase = "b200"')
    for words, message in (
        (("calibrate", "runs.jsonl", "b.log", "-o", "x.toml"), "several systems"),
        (("calibrate", "p.log", "-o", "x.toml"), "--system"),
        (("calibrate", "ms.csv", "--system", "h100", "-o", "x.toml"), "unit of time_us"),
        (("validate", "runs.jsonl", "--profile", "b.toml"), "no run"),
    ):
        status, _, error = cli(*words)
        assert status == 2 and message in " ".join(error.split())


@pytest.mark.parametrize("date", ["2025-13", "2025-4", "April 2025", "2025-04-01"])
def test_a_date_is_a_year_and_a_month(cli, date):
    line = {"scenario": "one-node", "measured": {"step_time_s": 3}, "date": date}
    Path("dated.jsonl").write_text(json.dumps(line))
    status, _, error = cli("validate", "dated.jsonl")
    assert status == 2 and "run.date" in error
