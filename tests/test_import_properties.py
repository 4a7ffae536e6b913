"""An export imports as the plan that it launches, and no damaged file gets anything but a `ScenarioError`."""

import json
import random
import re
from contextlib import suppress

import pytest
from launch_files import H100, SMALL_GPT, TITAN_TOML, imported, megatron_log, memory_line, titan_log
from random_plans import NEWER_MODELS, launchable_job, newer_settings
from test_import_scripts import SNIPPETS

import planner
from planner.studies.frameworks.footer import footer
from planner.studies.frameworks.nearest_plan import plan_launch
from planner.studies.frameworks.targets import TARGETS
from planner.views.export import render_export

thorough = pytest.mark.thorough


def export_of(job, to):
    scenario = job.scenario
    header = f"# moe-planner: {scenario.model.name} on {scenario.cluster.gpus} x {scenario.cluster.system}, for it.\n"
    return TARGETS[to].text(job, header) + footer(job, to)


def assert_same_step(ours, theirs):
    first, second = planner.simulate(ours), planner.simulate(theirs)
    assert first.step.time_s == pytest.approx(second.step.time_s, rel=1e-9)
    assert first.memory.needed_gib == pytest.approx(second.memory.needed_gib, rel=1e-3)


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=thorough) for seed in range(1, 9))])
def test_export_then_import_gives_the_same_step(to, seed, tmp_path):
    job = launchable_job(to, seed)
    run = imported(tmp_path, {TARGETS[to].filename: export_of(job, to)}, {})
    assert run.scenario.model.name == job.scenario.model.name
    assert not [setting for setting in run.unmodelled if "unknown" in setting or "line" in setting]
    assert_same_step(run.scenario, job.scenario)


@thorough
@pytest.mark.parametrize(("to", "seed"), [(to, seed) for to in TARGETS for seed in range(8 if to == "megatron" else 3)])
def test_so_it_does_with_lora_offload_and_the_newer_layers(to, seed, tmp_path):
    job = launchable_job(to, seed, newer_settings(to, NEWER_MODELS[seed]))
    run = imported(tmp_path, {TARGETS[to].filename: export_of(job, to)}, {})
    assert (run.scenario.model.name, run.unmodelled) == (job.scenario.model.name, ())
    assert_same_step(run.scenario, job.scenario)


def test_an_export_keeps_the_cluster_and_the_routing_and_takes_edits(tmp_path):
    changes = {
        "cluster.gpus": 16,
        "cluster.nic_gbps": 100,
        "training.routing": "balanced",
        "training.document_len": 512,
    }
    launch = plan_launch(planner.load("one-node", changes), "megatron")
    text = render_export(launch).text
    assert_same_step(imported(tmp_path, text, {}).scenario, launch.job.scenario)
    edited = re.sub(r"--seq-length \d+", "--seq-length 1024", text)
    assert imported(tmp_path, edited, {}).scenario.training.seq_len == 1024


def test_an_edit_of_a_recipe_that_is_not_understood_is_listed(tmp_path):
    text = export_of(launchable_job("torchtitan", 0), "torchtitan")
    edited = text.replace("    return config", "    config.training.seq_len = 64\n    return config")
    assert "config.training.seq_len = 64" in imported(tmp_path, {"plan.py": edited}, {}).unmodelled[-1]


MOE = (
    " --num-experts 4 --moe-layer-freq '([0]*1+[1]*3)' --pipeline-model-parallel-size 2 --window-size 63,0 "
    "--pipeline-model-parallel-layout 'E(t|)*3tL' --recompute-granularity full --recompute-method block "
    "--recompute-num-layers 1 --use-distributed-optimizer true --num-distributed-optimizer-instances 2 --optimizer adam"
)
SAMPLES = {
    "train.sh": f"#SBATCH -N 2\ntorchrun --nnodes $SLURM_NNODES --nproc_per_node 4 pretrain_gpt.py {SMALL_GPT}{MOE}",
    "hybrid.sh": f"python pretrain_hybrid.py {SMALL_GPT} --hybrid-layer-pattern 'M*|E-/*E' --mamba-num-groups 2 "
    "--pipeline-model-parallel-size 2 --num-experts 4 --moe-latent-size 64 --optimizer-cpu-offload true "
    "--optimizer-offload-fraction 0.5 --tuner-type lora --lora-rank 4 --target-modules all-linear",
    "compressed.sh": f"python pretrain_gpt.py {SMALL_GPT} --experimental-attention-variant dsv4_hybrid "
    "--q-lora-rank 64 --disable-bias-linear "
    "--csa-compress-ratios '[0,4]+[128]*2' --dsa-indexer-n-heads 2 --dsa-indexer-head-dim 8 --dsa-indexer-topk 8",
    "shell.sh": "\n".join(SNIPPETS) + f"\npython pretrain_gpt.py {SMALL_GPT}",
    "train.log": megatron_log(deepspeed=True, zero_stage=1.0, fp8=None) + memory_line(0, 2, 1024),
    "titan.log": titan_log(mesh="2-D device mesh with ['pp', 'dp_shard'], [2, 4]"),
    "titan.toml": TITAN_TOML + "[parallelism]\ndata_parallel_shard_degree = 4\npipeline_parallel_degree = 2\n",
    "flags.yaml": "".join(f"--{flag.replace(' ', ': ', 1)}\n" for flag in f"{SMALL_GPT} true{MOE}"[2:].split(" --")),
    "ds.json": json.dumps({"zero_optimization": {"stage": 3}, "train_batch_size": 64, "optimizer": {"type": "Adam"}}),
}
OPEN_IN_DEEPSPEED = {"model": "qwen3-0.6b", "seq_length": 512, "micro_batch_size": 1, "training.precision": "bf16"}
DAMAGE = [
    *[
        "0",
        "-1",
        "1.5",
        "1e99",
        "99999999999999",
        "[]",
        "{}",
        "[[1]]",
        "true",
        "None",
        "''",
        '"',
        "'",
        "(",
        ")",
        "$",
        "${",
        "$((",
        "`",
        "\\",
        "*",
        "|",
        ";",
        "<",
        "=",
        ".",
        ",",
        "#",
        "²",
        "\ue000",
    ],
    "\n",
    "",
]


def damaged(text, generator):
    pieces = re.findall(r"\w+|\W", text)
    values = [index for index, piece in enumerate(pieces) if piece.isalnum()]
    for _ in range(generator.randint(1, 3)):
        index = generator.choice(values) if generator.random() < 0.7 else generator.randrange(len(pieces))
        pieces[index] = generator.choice([generator.choice(DAMAGE), generator.choice(pieces)])
    return "".join(pieces)


@pytest.mark.parametrize("rounds", [6, pytest.param(60, marks=thorough)])
def test_damaged_files_import_or_are_refused(rounds, tmp_path):
    generator = random.Random(rounds)
    samples = SAMPLES | {TARGETS[to].filename: export_of(launchable_job(to, 0), to) for to in TARGETS}
    accepted = 0
    for name, text in samples.items():
        overrides = (
            (H100 if name in SAMPLES else {}) | {"cluster.gpus": 32} | (OPEN_IN_DEEPSPEED if name == "ds.json" else {})
        )
        imported(tmp_path, {name: text}, overrides)
        for _ in range(rounds):
            with suppress(planner.ScenarioError):
                run = imported(tmp_path, {name: damaged(text, generator)}, overrides)
                accepted += bool(json.dumps(run.to_dict(), allow_nan=False))
    assert 0 < accepted < rounds * len(samples)
