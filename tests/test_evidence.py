"""What a result says of the runs that it rests on, and how its interval widens."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import DENSE, MOE, run, small

import planner
from planner.sim.diagnostics import evidence, interval
from planner.studies.accuracy.data.training_runs import SHIPPED_RUNS, WORKLOAD_RUNS, read_runs
from planner.views.figures.headline import evidence_panel
from planner.views.report.pages import step_headline
from planner.workload.legality import legal_job

ROOT = Path(__file__).parents[1]
LINES = [line for path in (SHIPPED_RUNS, WORKLOAD_RUNS) for line in (ROOT / path).read_text().splitlines()]
SHIPPED = {line["id"]: line for line in map(json.loads, LINES)}


def unmeasured(model, **changes):
    return evidence.evidence(legal_job(small(model, **changes))).unmeasured


def half_width(result):
    return math.log(result.step.time_high_s / result.step.time_s)


@pytest.mark.parametrize(
    ("model", "changes", "words"),
    [
        (MOE, {"layout__ep": 1, "layout__sharding": "zero1"}, "ep = 1"),
        (DENSE, {"cluster__network": "tcp"}, "tcp"),
        (DENSE, {"cluster__bf16_tflops": 1000}, "bf16_tflops = 1000"),
        (DENSE, {"cluster__nic_gbps": 25}, "nic_gbps = 25"),
        (MOE, {"layout__ep": 8, "training__routing": 1.5}, "routing"),
        (DENSE, {"cluster__gpus": 8192, "training__global_batch": 8192}, "dense shard group"),
        (MOE, {"layout__ep": 8, "cluster__gpus": 2048, "training__global_batch": 2048}, "expert shard group"),
        (MOE | {"experts": 256}, {"layout__ep": 256, "cluster__gpus": 256, "training__global_batch": 256}, "EP group"),
    ],
)
def test_what_no_run_has_is_named(model, changes, words):
    (found,) = unmeasured(model, **changes)
    assert words in found


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        (DENSE, {}),
        (MOE, {"layout__ep": 8}),
        (DENSE, {"cluster__system": "b300"}),  # a new combination of measured things
        (DENSE, {"cluster__gpus": 8, "cluster__network": "tcp"}),  # one node does not use it
        (DENSE, {"cluster__memory_gib": 60, "cluster__usd_per_gpu_hour": 1}),
    ],
)
def test_an_ordinary_job_has_nothing_unmeasured(model, changes):
    assert unmeasured(model, **changes) == []


def test_a_made_up_gpu_gets_a_warning(tmp_path):
    (tmp_path / "gpu.toml").write_text('base = "b200"\nbf16_tflops = 2500\nsms = 256\nmemory_gib = 268\n')
    result = run(DENSE, cluster__system=str(tmp_path / "gpu.toml"))
    words = "a GPU like B200 with bf16_tflops = 2500, sms = 256"
    assert result.evidence.unmeasured == [words]
    assert f"No published run has {words}, so the interval is 1.5 times as wide." in result.warnings
    assert evidence_panel(result).notes == [("Unmeasured", words)]


def test_the_interval_widens_outside_what_was_measured():
    inside = run(DENSE)
    outside = run(DENSE, cluster__fp8_tflops=2500)  # which a BF16 job does not use
    assert outside.step.time_s == inside.step.time_s
    assert half_width(outside) == pytest.approx(1.5 * half_width(inside))


def test_the_interval_widens_with_reliance_on_the_network():
    fast, slow = (
        run(DENSE, cluster__nic_gbps=rate, training__seq_len=512, stack__cuda_graphs="full") for rate in (800, 200)
    )
    assert fast.evidence.unmeasured == slow.evidence.unmeasured == []
    assert half_width(slow) > half_width(fast)


@pytest.mark.parametrize(
    ("exposed_s", "busy_s", "network"), [(0, 1, 0.01), (0, 9, 0.81), (3, 2, 0.3), (2, 5, 0.35), (0, 12, 1)]
)
def test_hidden_communication_counts_by_how_full_its_link_is(exposed_s, busy_s, network):
    breakdown_s = dict.fromkeys(interval.COMMUNICATION_ACCOUNTS, 0) | {"dp": exposed_s, "host": 1}
    assert interval.reliance(10, breakdown_s, {"nvlink": 0, "nic": busy_s}) == pytest.approx((network, 0.1))


@pytest.mark.thorough
def test_a_timed_run_has_nothing_unmeasured_and_is_nearest_its_own_family():
    for measured in [each for each in read_runs() if "time" in each.score][::7]:
        found = evidence.evidence(legal_job(measured.scenario))
        families = [SHIPPED[near.id]["family"] for near in found.nearest]
        assert found.unmeasured == []
        assert measured.family in families[:2] and len(set(families)) == 3
        assert all(near.source == SHIPPED[near.id]["source"] for near in found.nearest)


def test_the_json_the_screen_and_the_page_show_the_nearest_runs(cli):
    printed = json.loads(cli("run", "one-node", "--json")[1])["evidence"]
    assert list(printed) == ["nearest", "unmeasured", "thin"]
    first = printed["nearest"][0]
    assert list(first) == ["id", "source", "error"]
    words = f"{first['error']:+.0%} on {first['id']}"
    assert words in " ".join(cli("run", "one-node")[1].split())
    assert words in dict(step_headline(planner.simulate(planner.load("one-node"))).notes)["Evidence"]


def test_the_evidence_imports_no_numpy():
    program = "import sys, planner; planner.simulate(planner.load('one-node')); print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT).strip() == "False"


@pytest.mark.parametrize(("ep", "is_flagged"), [(2, True), (8, False)])
def test_a_large_moe_that_gathers_nearly_all_its_experts_is_unmeasured(ep, is_flagged):
    result = run("qwen3-235b-a22b", cluster__gpus=64, layout__ep=ep)
    assert any("over 100B parameters" in trait for trait in result.evidence.unmeasured) == is_flagged


@pytest.mark.parametrize(
    ("changes", "what", "is_like"),
    [
        ({"training__lora_rank": 16, "training__lora_targets": ["attention"]}, "LoRA", "lora_rank"),
        ({"training__offload": ["optimizer"]}, "offload of the optimizer", '"offload": ["optimizer"]'),
        ({"cluster__system": "mi355x"}, "MI355X", "mi355x"),
    ],
)
def test_thin_support_is_counted_and_shown(changes, what, is_like):
    result = run(DENSE, **changes)
    timed = [row for row in SHIPPED.values() if "time" in row["score"] and is_like in json.dumps(row["scenario"])]
    (support,) = (each for each in result.evidence.thin if each.what == what)
    assert support.runs == len(timed)
    assert f"{what} ({support.runs} runs of" in dict(evidence_panel(result).notes)["Thinly measured"]


def test_the_interval_on_amd_holds_most_of_its_few_runs():
    inside = []
    for row in SHIPPED.values():
        if "amd" in row.get("needs", ()):
            step = planner.simulate(planner.load(row["scenario"])).step
            inside.append(step.time_low_s <= row["measured"]["step_time_s"] <= step.time_high_s)
    assert len(inside) == 10 and sum(inside) >= 6
