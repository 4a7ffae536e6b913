"""An export's figures are those of the flags that it writes, and it says what would go wrong at launch."""

import json
import random
from pathlib import Path

import pytest
from random_plans import LAYOUTS, SETTINGS, launchable_job

import planner
from planner.files.errors import ScenarioError
from planner.spec.loading.scenario import changed, parse_settings
from planner.spec.model import Model
from planner.studies.frameworks.launchable import obstacles, targets_that_run
from planner.studies.frameworks.nearest_plan import plan_launch
from planner.studies.frameworks.targets import TARGETS
from planner.views.export import render_export
from planner.workload.legality import legal_job

GIB = 2**30
JOB = {
    "model": "qwen3-30b-a3b",
    "cluster": {"system": "b300", "gpus": 64},
    "training": {"seq_len": 1024, "global_batch": 128},
}
STACKS = {
    "megatron": "stack.name=megatron layout.sharding=zero1",
    "torchtitan": "stack.name=torchtitan stack.attention=flex",
    "pytorch": "",
}
MUON = "optimizer.name=muon optimizer.fuse_gate_up=true"
GRAPHS = "layout.ep=16 stack.dispatcher=hybridep stack.cuda_graphs=full"


def plan(to, settings=""):
    return planner.load(JOB, parse_settings(STACKS[to].split()) | parse_settings(settings.split()))


def export(to, settings=""):
    return render_export(plan_launch(plan(to, settings), to))


def flags(script):
    return [line.strip() for line in script.text.splitlines() if line.startswith("  --")]


def header(script):
    """The file's comments as one line."""
    return " ".join(" ".join(line[1:] for line in script.text.splitlines() if line.startswith("#")).split())


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("seed", range(6))
def test_a_plan_with_no_obstacle_is_exported_as_it_is_with_the_figures_of_run(to, seed, cli):
    Path("job.json").write_text(json.dumps(launchable_job(to, seed).scenario.written))
    run = json.loads(cli("run", "job.json", "--json")[1])
    status, out, _ = cli("export", "job.json", "--to", to, "--json")
    tree = json.loads(out)
    assert (status, tree["gaps"], tree["nearest"]) == (0, [], None)
    assert (tree["result"]["step"], tree["result"]["memory"]) == (run["step"], run["memory"])
    assert (tree["fits"], tree["warnings"]) == (run["fits"], run["warnings"])


@pytest.mark.thorough
@pytest.mark.parametrize("to", ["megatron", "torchtitan"])
def test_two_plans_with_the_same_file_have_the_same_figures(to):
    """The length of documents describes the data, and the header says so."""
    choices = SETTINGS | LAYOUTS | {"layout.microbatches_per_flush": [1, 2], "stack.compile": [True, False]}
    moves = [
        {key: value}
        for key, values in choices.items()
        for value in dict.fromkeys(values)
        if key not in ("model", "cluster.system", "training.document_len")
    ]
    compared = 0
    for seed in range(5):
        job = launchable_job(to, seed)
        text, result = TARGETS[to].text(job, ""), planner.simulate(job.scenario)
        for move in random.Random(seed).sample(moves, 50):
            try:
                other = legal_job(changed(job.scenario, move))
            except ScenarioError:
                continue
            is_new = other.scenario.to_dict() != job.scenario.to_dict()
            if is_new and to in targets_that_run(other) and TARGETS[to].text(other, "") == text:
                moved = planner.simulate(other.scenario)
                assert (moved.step.time_s, moved.memory) == (result.step.time_s, result.memory), (seed, move)
                compared += 1
    assert compared > 5


# Quantised weights


@pytest.mark.parametrize(
    "settings",
    ["training.precision=mxfp8", f"training.precision=mxfp8 {MUON}", "training.precision=fp8 stack.gather_dtype=fp8"],
)
def test_megatron_gets_the_flag_that_the_estimate_of_memory_rests_on(settings):
    script = export("megatron", f"layout.ep=8 {settings}")
    assert "--fp8-param-gather" in flags(script)
    assert script.launch.settings == {}


@pytest.mark.parametrize("settings", ["training.precision=fp8", "training.precision=mxfp8 layout.sharding=fsdp"])
def test_where_that_flag_changes_the_gather_the_file_is_simulated_with_it(settings):
    script = export("megatron", f"layout.ep=8 {settings}")
    assert "--fp8-param-gather" in flags(script)
    assert script.launch.settings == {"stack.gather_dtype": "fp8"}


@pytest.mark.parametrize(
    ("settings", "precision", "copy_bytes"),
    [("layout.sharding=ddp", "fp8", 1), (MUON, "fp8", 1), ("", "nvfp4", 0.5 + 1 / 16)],
)
def test_where_megatron_refuses_that_flag_the_copies_are_counted(settings, precision, copy_bytes):
    def weights_gib(precision):
        script = export("megatron", f"model=llama-3.1-8b training.precision={precision} {settings}")
        assert "--fp8-param-gather" not in flags(script)
        return script.launch.nearest.memory.breakdown_gib["weights"]

    hidden_matrices = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert weights_gib(precision) - weights_gib("bf16") == pytest.approx(2 * copy_bytes * hidden_matrices / GIB)


def test_muons_padding_makes_kimi_too_large_and_the_export_says_so():
    job = "model=kimi-k2.5 cluster.gpus=1024 training.global_batch=1024 layout.pp=4 layout.vpp=4 layout.ep=64"
    script = export("megatron", f"{job} {MUON}")
    assert "WOULD RUN OUT OF MEMORY" in script.summary
    assert planner.simulate(plan("megatron", f"{job} {MUON} stack.habits.pads_muon_owners=false")).fits


# CUDA graphs


def test_torchtitans_room_for_the_worst_case_does_not_fit(cli):
    job = f"{GRAPHS} cluster.system=gb300 training.seq_len=4096 training.micro_batch=2 stack.compile=true"
    Path("job.json").write_text(json.dumps(plan("torchtitan", job).written))
    status, out, _ = cli("export", "job.json", "--to", "torchtitan", "-o", "go.py")
    assert status == 0
    for text in (out, Path("go.py").read_text()):
        assert "THIS FILE WOULD RUN OUT OF MEMORY" in text
        assert "planner search --for torchtitan" in text
    tree = json.loads(cli("export", "job.json", "--to", "torchtitan", "--json")[1])
    rows = 2 * 4096 * 16 * 8  # tokens · ep · min(local experts, top-k)
    assert not tree["fits"]
    assert tree["result"]["memory"]["needed_gib"] > 48 * rows * (2 * 2048 + 3 * 768) * 2 / GIB


def test_a_plan_that_fits_gives_up_its_graphs_rather_than_its_fit():
    """Nothing else is left to save: the plan has a micro-batch of 1 and full recompute."""
    job = f"{GRAPHS} stack.name=custom stack.ep_overlap=false training.seq_len=16384 training.recompute=full"
    needed_gib = planner.simulate(plan("torchtitan", job)).memory.needed_gib
    launch = export("torchtitan", f"{job} cluster.memory_gib={needed_gib + 5:.0f}").launch
    assert launch.original.fits and launch.nearest.fits
    assert launch.settings["stack.cuda_graphs"] == "none"


def test_fused_experts_are_turned_on_in_transformer_engine():
    line = "export NVTE_CUTEDSL_FUSED_GROUPED_MLP=1\n"
    assert line in export("megatron", f"{GRAPHS} training.precision=mxfp8 stack.fused_moe=true").text
    assert line not in export("megatron").text


# What would stop at start-up

DEEPEP = "stack.dispatcher=deepep"


@pytest.mark.parametrize(
    ("settings", "backend"),
    [
        ("layout.ep=64", "deepep"),
        ("layout.ep=4 cluster.system=gb300", "deepep"),
        ("layout.ep=8 cluster.system=a100-80gb", "deepep"),
        ("layout.ep=8 cluster.system=gb300", "deepepv2"),
        ("layout.ep=128 layout.etp=2 cluster.gpus=256 training.global_batch=256", "deepepv2"),
        ("layout.ep=12 model.experts=96 cluster.gpus=48 training.global_batch=48", "deepepv2"),
    ],
)
def test_megatron_gets_the_version_of_deepep_that_takes_the_group_and_its_buffers_are_counted(settings, backend):
    script = export("megatron", f"{DEEPEP} {settings}")
    assert f"--moe-flex-dispatcher-backend {backend}" in flags(script)
    assert script.launch.settings == {}
    layout = script.launch.job.scenario.layout
    plain = planner.simulate(plan("megatron", settings))
    buffers_gib = script.launch.nearest.memory.breakdown_gib["runtime"] - plain.memory.breakdown_gib["runtime"]
    every_token_gib = layout.ep * layout.etp * 1024 * 2048 * 2 / GIB
    assert (buffers_gib == pytest.approx(every_token_gib)) == (backend == "deepepv2")


@pytest.mark.parametrize(
    ("to", "settings", "key"),
    [
        ("megatron", f"{DEEPEP} layout.ep=32 cluster.system=a100-80gb", "stack.dispatcher"),
        ("megatron", f"{DEEPEP} layout.ep=8 cluster.system=gb300 model=gpt-oss-20b", "stack.dispatcher"),
        ("megatron", "stack.dispatcher=hybridep layout.ep=8 cluster.system=a100-80gb", "stack.dispatcher"),
        ("torchtitan", f"{DEEPEP} layout.ep=8 cluster.system=a100-80gb", "stack.dispatcher"),
        ("torchtitan", f"{DEEPEP} layout.ep=8 model=gpt-oss-20b", "stack.dispatcher"),
        ("megatron", "model=gpt-oss-20b layout.cp=2", "layout.cp_mode"),
        ("megatron", "model=gpt-oss-20b layout.cp=16 layout.cp_mode=all-to-all", "layout.cp"),
        ("megatron", "model=gpt-oss-20b stack.attention=flash2", "stack.attention"),
        ("megatron", "model.window=128 layout.cp=2 layout.cp_mode=ring", "layout.cp_mode"),
        ("megatron", "layout.cp=2 stack.attention=unfused", "stack.attention"),
        ("megatron", "layout.tp=4 training.seq_len=1022", "layout.tp"),
        ("megatron", "model=deepseek-v2-lite layout.tp=4 training.precision=mxfp8", "layout.tp"),
        ("megatron", "layout.sharding=fsdp training.precision=nvfp4", "layout.sharding"),
        # These would start, and run another plan than the one that was simulated.
        ("megatron", f"{GRAPHS} stack.fused_moe=true training.capacity_factor=1", "training.capacity_factor"),
        (
            "megatron",
            "layout.pp=2 layout.vpp=2 training.recompute=full training.recompute_layers=4",
            "training.recompute_layers",
        ),
        (
            "megatron",
            "training.mtp_layers=1 training.recompute=full training.recompute_layers=4",
            "training.recompute_layers",
        ),
        ("megatron", "layout.schedule=gpipe", "layout.schedule"),
        ("torchtitan", "layout.ep=8 layout.schedule=zero-bubble", "layout.schedule"),
    ],
)
def test_what_the_target_would_not_run_is_a_gap_with_a_way_out(to, settings, key):
    launch = export(to, settings).launch
    assert [part.key for part in launch.unsupported] == [key]
    assert to in targets_that_run(launch.job)
    assert obstacles(launch.job, to) == []


# What the header says


@pytest.mark.parametrize("to", TARGETS)
def test_the_plans_warnings_are_kept(to):
    script = export(to, "stack.name=custom stack.loss=chunked training.seq_len=65536 stack.paged_stash=true")
    warnings = script.launch.original.warnings + script.launch.nearest.warnings
    assert any("longer than the model's context" in warning for warning in warnings)
    for warning in warnings:
        assert warning in header(script)
        assert warning in " ".join(script.summary.split())
        assert any(kept.endswith(warning) for kept in script.to_dict()["warnings"])


def test_only_a_slower_file_points_to_the_search():
    pointer = "planner search --for megatron"
    assert pointer in export("megatron", f"{DEEPEP} layout.ep=32 cluster.system=a100-80gb").summary
    assert pointer not in export("megatron", "layout.ep=8").summary
    assert pointer not in export("megatron", "layout.ep=8 training.precision=fp8").summary


def test_a_changed_habit_is_named_since_no_flag_sets_it():
    assert "stack.habits.bucket_params = 5" in header(export("megatron", "stack.habits.bucket_params=5"))
    assert "stack.habits" not in header(export("megatron"))


@pytest.mark.parametrize(
    "part", ["model.window=128 model.window_kind=chunked", "model.norms_per_layer=4", "model.out_bias=true"]
)
def test_a_file_that_builds_another_model_says_so_and_has_that_models_figures(part):
    script, without = export("megatron", f"layout.ep=8 {part}"), export("megatron", "layout.ep=8")
    assert flags(script) == flags(without)
    assert script.launch.nearest.step.time_s == without.launch.nearest.step.time_s != script.launch.original.step.time_s
    assert "THIS FILE BUILDS ANOTHER MODEL" in script.summary
    assert "(changes the model)" in script.summary


def test_a_recipe_that_waits_for_the_users_model_says_so():
    assert "THIS FILE DOES NOT RUN until" in export("torchtitan", "model.layers=4").summary


def test_nothing_is_written_for_a_layer_that_the_script_cannot_write(cli, monkeypatch):
    monkeypatch.setattr(Model, "layer_kinds", ["recurrent", "moe"])
    status, out, errors = cli("export", "one-node", "--to", "megatron", "-o", "go.sh")
    assert (status, out, Path("go.sh").exists()) == (2, "", False)
    assert "cannot write recurrent layers" in " ".join(errors.split())
