"""LoRA, offload, ZeRO-2 and the newer layers: each target writes them or names the gap, and the importer reads them."""

import json

import pytest
from launch_files import H100, SMALL_GPT, TITAN_TOML, imported, megatron_log, titan_log
from test_import_properties import assert_same_step, export_of

import planner
from planner import ScenarioError
from planner.spec.loading.scenario import parse_settings
from planner.studies.frameworks.keys import value_of
from planner.studies.frameworks.launchable import base_for
from planner.studies.frameworks.limits import FRAMEWORKS, unsupported_parts
from planner.studies.frameworks.nearest_plan import plan_launch
from planner.studies.frameworks.targets import TARGETS
from planner.workload.legality import legal_job

EIGHT = H100 | {"cluster.gpus": 8}
ON_ITS_STACK = {
    "megatron": "stack.name=megatron layout.sharding=zero1",
    "torchtitan": "stack.name=torchtitan stack.attention=flex",
    "pytorch": "",
}
LORA = "training.lora_rank=8 training.lora_targets=attention"
SWIFT = "NPROC_PER_NODE=8 megatron sft --model Qwen/Qwen3-30B-A3B --dataset x --max_length 512 --lora_dropout 0"


def job_of(to, settings, model="qwen3-0.6b"):
    base = {"model": model, "cluster": {"system": "h100", "gpus": 8}, "training": {"seq_len": 512, "global_batch": 8}}
    words = f"{ON_ITS_STACK[to]} training.recompute=none {settings}".split()
    return legal_job(planner.load(base, parse_settings(words)))


def values(run, *keys):
    return tuple(value_of(run.scenario, key) for key in keys)


@pytest.mark.parametrize(
    ("settings", "gaps"),  # on torchtitan, Megatron and PyTorch
    [
        (LORA, ["training.frozen_dtype", "training.lora_rank", None]),
        (f"{LORA} training.frozen_dtype=fp32", [None, "training.lora_rank", None]),
        (f"{LORA} training.frozen_dtype=fp8", ["training.frozen_dtype", "training.lora_rank", "training.frozen_dtype"]),
        ("training.offload=optimizer training.offload_fraction=0.3", ["training.offload", None, None]),
        ("training.offload=optimizer,weights layout.sharding=fsdp", [None, "layout.sharding", None]),
        ("training.offload=activations", ["training.offload", "training.offload_fraction", None]),
        ("training.offload=activations training.offload_fraction=0.25", ["training.offload", None, None]),
        ("layout.sharding=zero2", ["layout.sharding"] * 3),
        ("training.document_len=128 training.document_sigma=1", [None] * 3),
    ],
)
def test_a_setting_comes_back_from_the_export_or_is_a_gap(settings, gaps, tmp_path):
    for to, gap in zip(FRAMEWORKS, gaps, strict=True):
        job = job_of(to, settings)
        assert [part.key for part in unsupported_parts(job, to)][:1] == ([gap] if gap else []), to
        if not gap:
            run = imported(tmp_path, {TARGETS[to].filename: export_of(job, to)}, {})
            for key, value in parse_settings(settings.split()).items():
                assert value_of(run.scenario, key) == value_of(job, key), (to, key, value)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("to", "settings"),
    [
        ("megatron", "training.offload=optimizer,weights,activations layout.sharding=fsdp"),
        ("megatron", "layout.sharding=zero2"),
        ("torchtitan", f"{LORA} training.offload=optimizer,activations training.offload_fraction=0.5"),
        ("pytorch", f"{LORA} training.offload=weights training.frozen_dtype=fp8"),
    ],
)
def test_the_nearest_plan_is_what_the_file_launches(to, settings, tmp_path):
    launch = plan_launch(job_of(to, settings).scenario, to)
    assert launch.settings and not unsupported_parts(launch.job, to)
    run = imported(tmp_path, {TARGETS[to].filename: export_of(launch.job, to)}, {})
    assert_same_step(run.scenario, launch.job.scenario)


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        ("qwen3-0.6b", LORA, "no LoRA"),
        ("kimi-k3", "", "cannot write kda layers"),
        ("nemotron-h-56b", "model.mixers_alone=false", "mamba2 layers that have an MLP too"),
        ("glm-5.2", "model.index_pattern=FSFSS", "fixed interval"),
        ("deepseek-v4-flash", "cluster.system=mi300x", "Hopper or newer"),
    ],
)
def test_neither_the_export_nor_a_search_takes_what_megatron_lacks(model, settings, reason):
    scenario = job_of("megatron", settings, model).scenario
    for attempt in (plan_launch, base_for):
        with pytest.raises(ScenarioError, match=reason):
            attempt(scenario, "megatron")


@pytest.mark.parametrize(
    ("model", "settings", "key"),
    [
        ("glm-5.2", "layout.pp=2 layout.stage_layers=[39,39]", "layout.stage_layers"),
        ("nemotron-3-nano-30b-a3b", "layout.ep=8 stack.ep_overlap=true", "stack.ep_overlap"),
        ("deepseek-v4-flash", "layout.cp=2", "layout.cp"),
    ],
)
def test_limits_of_the_newer_layers(model, settings, key):
    assert [part.key for part in unsupported_parts(job_of("megatron", settings, model), "megatron")] == [key]


def test_ms_swifts_lora(tmp_path):
    keys = ("training.lora_rank", "training.lora_targets")
    run = imported(tmp_path, f"{SWIFT} --train_type lora")
    assert (*values(run, *keys), run.unmodelled) == (8, ("attention", "experts"), ())
    run = imported(tmp_path, f"{SWIFT} --tuner_type lora --lora_rank 32 --target_modules linear_qkv all-router")
    assert values(run, *keys) == (32, ("attention",))
    assert "all-router" in run.unmodelled[0] and "no adapters on linear_proj" in run.unmodelled[1]
    assert values(imported(tmp_path, f"{SWIFT} --lora_rank 32"), *keys) == (None, ())


def test_megatrons_offload_with_two_shares(tmp_path):
    flags = f"{SMALL_GPT} --use-distributed-optimizer --optimizer-cpu-offload --cpu-offloading-num-layers 1"
    run = imported(tmp_path, flags, EIGHT)
    assert values(run, "training.offload", "training.offload_fraction") == (("optimizer", "activations"), 1)
    assert "25% of the activations: costed as 100%" in run.unmodelled[0]


def test_a_hybrid_pattern_gives_the_layers_the_stages_and_mtp(tmp_path):
    flags = "--hybrid-override-pattern 'M*E|M-/*E' --pipeline-model-parallel-size 2 --num-experts 4"
    scenario = imported(tmp_path, f"{SMALL_GPT} {flags}", EIGHT).scenario
    assert scenario.model.layer_types == [("mamba2",), ("gqa",), ("moe",), ("mamba2",), ("mlp",)]
    assert (scenario.layout.stage_layers, scenario.training.mtp_layers, scenario.model.linear_heads) == ((3, 2), 1, 16)


@pytest.mark.parametrize(
    ("zero", "offload", "listed"),
    [
        ({"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}, 2, ""),
        ({"stage": 2, "cpu_offload": True, "offload_param": {"device": "cpu"}}, 1, ""),
        ({"stage": 3, "offload_optimizer": {"device": "nvme"}}, 1, "host's memory"),
        ({"stage": 3, "offload_param": {"device": "cpu"}}, 0, "counted on the GPU"),
    ],
)
def test_deepspeeds_offload(zero, offload, listed, tmp_path):
    script = f"python pretrain_gpt.py {SMALL_GPT} --deepspeed --hidden-dropout 0 --attention-dropout 0"
    files = {"ds.json": json.dumps({"zero_optimization": zero}), "run.sh": script + " --transformer-impl te"}
    run = imported(tmp_path, files, EIGHT)
    assert run.scenario.training.offload == ("optimizer", "weights")[:offload]
    assert listed in "".join(run.unmodelled) and bool(listed) == bool(run.unmodelled)


def test_logs_show_offload_and_lora(tmp_path):
    printed = " zero_config ..... stage=2 offload_param=None offload_optimizer=Config(device='{}', ratio=0.5) x=1\n"
    for device, offload in (("cpu", ("optimizer",)), ("none", ())):
        run = imported(tmp_path, {"log": megatron_log(deepspeed=True) + printed.format(device)})
        assert values(run, "layout.sharding", "training.offload") == ("zero2", offload)
    start = "LoRA training active with rank=4, alpha=16.0, target_modules=['wo', 'wqkv']\nApplied CPU Offloading\n"
    run = imported(tmp_path, {"log": start + titan_log()}, {})
    assert values(run, "training.lora_rank", "training.lora_targets") == (4, ("attention",))
    assert values(run, "training.frozen_dtype", "training.offload") == ("fp32", ("optimizer", "weights"))
    assert not imported(tmp_path, {"log": titan_log()}, {"training.offload": "optimizer"}).measured


def test_torchtitans_qwen35_is_imported_but_not_exported(tmp_path):
    run = imported(tmp_path, {"job.toml": TITAN_TOML.replace("llama3", "qwen3_5").replace("8B", "27B")}, EIGHT)
    assert run.scenario.model.name == "qwen3.5-27b" and "vision encoder" in run.unmodelled[0]
    assert "vision encoder" in unsupported_parts(legal_job(run.scenario), "torchtitan")[0].reason


def test_torchtitan_gets_bf16_master_weights_where_a_frozen_model_fits_no_other_way():
    job = {"model": "llama-3.1-70b", "cluster": {"system": "h100", "gpus": 4}, "stack": {"name": "torchtitan"}}
    job["training"] = {"seq_len": 4096, "global_batch": 32, "lora_rank": 16, "recompute": "full"}
    small_cluster, large_cluster = (plan_launch(planner.load(job, {"cluster.gpus": n}), "torchtitan") for n in (4, 16))
    assert small_cluster.nearest.fits and small_cluster.settings["optimizer.master_dtype"] == "bf16"
    assert "optimizer.master_dtype" not in large_cluster.settings


@pytest.mark.parametrize(
    ("model", "precision", "widest_tp"),  # whose projections are 16,480 and 10,304 wide
    [("qwen3.5-27b", "mxfp8", 1), ("qwen3.5-27b", "fp8", 2), ("nemotron-3-nano-30b-a3b", "mxfp8", 2)],
)
def test_tp_must_leave_a_linear_layers_projection_quantisable(model, precision, widest_tp):
    def refused(tp):
        job = job_of("megatron", f"cluster.system=b200 training.precision={precision} layout.tp={tp}", model)
        return any("cuts a projection" in part.reason for part in unsupported_parts(job, "megatron"))

    assert not refused(widest_tp) and refused(2 * widest_tp)
