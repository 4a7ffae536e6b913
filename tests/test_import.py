"""Importing each framework's settings and logs, and the commands that do it."""

import base64
import csv
import json
import tracemalloc
from pathlib import Path

import pytest
from launch_files import H100, SMALL_GPT, TITAN_TOML, imported, megatron_log, memory_line, step_line, titan_log

import planner
from planner import ScenarioError
from planner.studies.frameworks.keys import value_of
from planner.views.dashboard.state import State
from planner.views.dashboard.uploads import with_uploads

EIGHT = H100 | {"cluster.gpus": 8}
MIXTRAL = (
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --group-query-attention "
    "--num-query-groups 8 --swiglu --disable-bias-linear --untie-embeddings-and-output-weights --num-experts 8 "
    "--seq-length 4096 --micro-batch-size 1 --global-batch-size 256 --bf16"
)


def values(run, *keys):
    return tuple(value_of(run.scenario, key) for key in keys)


def test_megatrons_defaults_and_not_ours(tmp_path):
    run = imported(tmp_path, SMALL_GPT + " --tensor-model-parallel-size 2 --num-query-groups 2", EIGHT)
    assert values(run, "model.ffn", "model.gated", "model.tied_embeddings", "model.key_heads") == (2048, False, True, 8)
    assert values(run, "layout.sharding", "layout.sequence_parallel", "stack.loss") == ("ddp", False, "full")
    assert values(run, "stack.dp_overlap", "stack.tp_overlap", "model.mlp_bias") == (False, False, True)
    assert run.measured == {}
    assert any("dropout" in setting for setting in run.unmodelled)


@pytest.mark.parametrize(
    ("flags", "key", "expected"),
    [
        ("--num-experts 4 --tensor-model-parallel-size 2", "layout.etp", 2),
        ("--num-experts 4 --moe-layer-freq 2", "model.moe_pattern", "MD"),
        ("--swiglu", "model.ffn", 1344),
        ("--fp8-format hybrid", "training.precision", "fp8"),
        ("--recompute-activations", "training.recompute", ("attention",)),
        ("--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1", "layout.vpp", 2),
        ("--pipeline-model-parallel-size 2 --decoder-first-pipeline-num-layers 1", "layout.stage_layers", (1, 3)),
        (
            "--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout 'E|(t|)*2,ttL'",
            "layout.stage_layers",
            (0, 1, 1, 2),
        ),
        (
            "--num-layers 6 --pipeline-model-parallel-size 4 --account-for-loss-in-pipeline-split "
            "--account-for-embedding-in-pipeline-split",
            "layout.stage_layers",
            (1, 2, 2, 1),
        ),
    ],
)
def test_flags(flags, key, expected, tmp_path):
    assert values(imported(tmp_path, f"{SMALL_GPT} {flags}", EIGHT), key) == (expected,)


def test_a_flag_is_harmless_or_listed(tmp_path):
    plain = f"{SMALL_GPT} --hidden-dropout 0 --attention-dropout 0 --lr 1e-4 --no-load-optim --save x"
    assert imported(tmp_path, plain, EIGHT).unmodelled == ()
    run = imported(tmp_path, f"{plain} --delay-wgrad-compute --lr-magic 3", EIGHT)
    assert run.unmodelled == ("--delay-wgrad-compute", "--lr-magic 3: unknown flag")


def test_a_presets_shape_gets_its_name(tmp_path):
    run = imported(tmp_path, MIXTRAL, EIGHT)
    assert run.written["model"] == "mixtral-8x7b" and "model.vocab" in run.assumed
    answered = imported(tmp_path, MIXTRAL, EIGHT | {"model.vocab": 32000})
    assert answered.written["model"] == "mixtral-8x7b" and "model.vocab" not in answered.assumed
    assert imported(tmp_path, MIXTRAL + " --vocab-size 64000", EIGHT).scenario.model.name == "custom"


def test_yaml_with_placeholders(tmp_path):
    flags = "".join(f"  --{flag.replace(' ', ': ')}\n" for flag in SMALL_GPT.removesuffix(" --bf16")[2:].split(" --"))
    text = f"ENV_VARS:\n  A: 1\nMODEL_ARGS:\n{flags}  --bf16: true\n  --disable-bias-linear: false\n"
    files = {"model.yaml": text + "  --tensor-model-parallel-size: ${TP}\n  --save: ${OUT}\n"}
    with pytest.raises(ScenarioError, match=r"Add:\n  --env TP=[^\n]*$"):
        imported(tmp_path, files, EIGHT)
    assert values(imported(tmp_path, files, EIGHT, TP=4), "layout.tp", "model.out_bias") == (4, True)


def test_ms_swift(tmp_path):
    script = """# elapsed time per iteration (ms): 100
    NNODES=2 NPROC_PER_NODE=8 megatron sft --model Qwen/Qwen3-30B-A3B-Base --dataset x --expert_model_parallel_size 8 \\
        --packing true --max_length 8192 --sequence_parallel true --moe_shared_expert_overlap false"""
    run = imported(tmp_path, script)
    assert values(run, "model", "cluster.gpus", "training.seq_len") == ("qwen3-30b-a3b", 16, 8192)
    assert values(run, "layout.sharding", "layout.ep", "training.global_batch") == ("zero1", 8, 16)
    with_tp = imported(tmp_path, script + " --tensor_model_parallel_size 2")
    assert values(with_tp, "layout.tp", "layout.etp", "stack.loss") == (2, 1, "fused")
    assert imported(tmp_path, script + " --cross_entropy_loss_fusion false").scenario.stack.loss == "full"
    assert imported(tmp_path, script + " --use_distributed_optimizer false").scenario.layout.sharding == "ddp"


def test_the_log_wins_over_the_script_and_files_are_told_by_content(tmp_path):
    script = f"torchrun --nproc_per_node $N pretrain_gpt.py {SMALL_GPT} --tensor-model-parallel-size 4"
    run = imported(tmp_path, {"a.log": script, "b.sh": megatron_log()})
    assert values(run, "layout.tp", "cluster.gpus", "model.experts", "model.key_heads") == (2, 8, 0, 8)
    assert run.differences == ("--tensor-model-parallel-size is 4 in the script, but 2 in the log",)
    assert run.measured == {"step_time_s": 0.5}


def test_the_step_time_is_a_late_median(tmp_path):
    times_ms = [9000, *[520] * 10, 420, 421, 1300, 419, 420, 422, 418, 420, 420, 420]
    run = imported(tmp_path, {"log": megatron_log(times_ms)})
    assert run.timing.median_s == 0.42 and run.timing.low_s < 0.42 < run.timing.high_s < 1.3


@pytest.mark.parametrize(
    ("log", "overrides", "reason"),
    [
        (megatron_log([9000, 500, 500]), {}, "fewer than 3"),
        (megatron_log([9000, 3000, 1000, 500]), {}, "not steady"),
        (megatron_log([]) + "".join(step_line(step, 100, batch=16) for step in range(9)), {}, "global batch of 64"),
        (megatron_log([]) + "".join(step_line(step, 100, skipped=1) for step in range(9)), {}, "fewer than 3"),
        (megatron_log(), {"layout.tp": 4}, "a run with layout.tp = 2"),
        (megatron_log() + megatron_log([]), {}, "holds 2 runs"),
    ],
    ids=range(6),
)
def test_a_step_time_that_the_log_cannot_support_is_declined(log, overrides, reason, tmp_path):
    run = imported(tmp_path, {"log": log}, H100 | overrides)
    assert run.measured == {} and reason in " ".join(run.notes)


def test_memory_counts_only_where_it_is_the_peak(tmp_path):
    def measured(lines, **changes):
        return imported(tmp_path, {"log": megatron_log([], **changes) + lines}).measured

    assert measured(memory_line(0, 1, 1024)) == {}
    assert measured(memory_line(0, 2, 1024) + memory_line(1, 2, 2048)) == {"allocated_gib": 2, "reserved_gib": 4}
    assert measured(memory_line(4, 2, 1024), pipeline_model_parallel_size=2) == {}
    assert (
        measured(memory_line(4, 2, 1024) + memory_line(0, 2, 3072), pipeline_model_parallel_size=2)["allocated_gib"]
        == 3
    )
    assert measured("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate") == {"fits": False}


def test_logs_of_one_run_are_joined_and_those_of_two_are_refused(tmp_path):
    last_node = "".join(step_line(step, 250) for step in range(1, 9))
    assert imported(tmp_path, {"0": megatron_log([]), "1": last_node}).measured == {"step_time_s": 0.25}
    for other in (megatron_log(hidden_size=1024), last_node):
        with pytest.raises(ScenarioError, match="another run"):
            imported(tmp_path, {"0": megatron_log(), "1": other})


def test_torchtitans_command_line_wins_over_its_config_and_its_log_over_both(tmp_path):
    files = {
        "job.toml": TITAN_TOML + "[float8]\nenable_fsdp_float8_all_gather = true\n[experimental]\nmagic = 1\n",
        "run.sh": "NGPU=16 CONFIG_FILE=job.toml ./run_train.sh --parallelism.tensor-parallel-degree 2 --compile.enable",
    }
    keys = ("model", "cluster.gpus", "layout.tp", "training.global_batch", "training.recompute", "stack.compile")
    run = imported(tmp_path, files)
    assert values(run, *keys, "training.precision") == ("llama-3.1-8b", 16, 2, 16, "full", True, "bf16")
    assert run.unmodelled == ("experimental.magic = 1",)
    run = imported(tmp_path, files | {"log": titan_log()}, {})
    assert values(run, *keys, "cluster.system") == ("llama-3.1-8b", 8, 1, 16, "none", False, "h200")
    assert run.measured == {"step_time_s": 2.0, "reserved_gib": 50.0}
    assert len(run.differences) == 2


def test_deepspeed_with_a_config_json(tmp_path):
    model = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 512, "num_attention_heads": 4}
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "none"}}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}
    files = {
        "config.json": json.dumps(model | {"intermediate_size": 1024, "vocab_size": 4096}),
        "ds.json": json.dumps(config | {"bf16": {"enabled": True}, "train_batch_size": "auto"}),
    }
    run = imported(tmp_path, files, EIGHT | {"training.seq_len": "1k"})
    assert values(run, "model.ffn", "training.global_batch", "layout.sharding") == (1024, 64, "zero2")
    assert (run.scenario.training.offload, run.unmodelled) == (("optimizer",), ())


def test_a_long_log_takes_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("planner.studies.importing.log.MAX_REPORTS", 100)
    monkeypatch.setattr("planner.studies.importing.files.SNIFFED_CHARACTERS", 2**14)
    imported(tmp_path, {"log": megatron_log()})
    (tmp_path / "log").write_text(megatron_log([500] * 6000) + "x" * 2**23)
    tracemalloc.start()
    run = planner.import_run(tmp_path / "log", H100)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert run.timing.last_step == 6000 and peak < 2**20


def test_wrong_files_are_refused(tmp_path):
    wrong = {"": "empty", "binary\0\1": "not a text file", "Dear all,": "not a Megatron", "a\n" * 2**18: "256 KiB"}
    for text, message in (wrong | {'[cluster]\nsystem = "h100"': "a scenario already"}).items():
        with pytest.raises(ScenarioError, match=message):
            imported(tmp_path, text)
    with (tmp_path / "long").open("wb") as file:
        file.truncate(2**30 + 1)
    for name, message in {"long": "limit of 1 GiB", ".": "plain file", "absent": "cannot be read"}.items():
        with pytest.raises(ScenarioError, match=message):
            planner.import_run(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding, tmp_path):
    files = {"log": megatron_log(), "train.sh": "python pretrain_gpt.py " + SMALL_GPT.replace(" --", " \\\n --")}
    for name, text in files.items():
        clean = imported(tmp_path, {name: text}, EIGHT)
        (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
        assert planner.import_run(tmp_path / name, EIGHT) == clean


def test_the_command_writes_a_scenario_and_adds_a_run_once(cli):
    Path("train.log").write_text(megatron_log())
    words = ["import", "train.log", "--set", "cluster.system=h100", "--runs", "runs.jsonl"]
    status, out, _ = cli(*words, "-o", "job.toml", "--json")
    answer = json.loads(out)
    assert status == 0 and answer["measured"] == {"step_time_s": 0.5} and "stack.attention" in answer["assumed"]
    assert planner.load("job.toml").to_dict() == planner.load(answer["scenario"]).to_dict()
    assert "already" in cli(*words)[2]
    assert len(Path("runs.jsonl").read_text().splitlines()) == 1
    assert cli("validate", "runs.jsonl")[0] == 0


def test_run_and_search_take_launch_files(cli):
    Path("train.sh").write_text(f"torchrun --nproc_per_node $N pretrain_gpt.py {SMALL_GPT} --magic")
    Path("train.log").write_text(megatron_log())
    status, out, err = cli("run", "train.sh", "--system", "h100", "--env", "N=2", "--json")
    assert status == 0 and json.loads(out)["scenario"]["cluster"]["gpus"] == 2 and "--magic" in err
    narrow = "--budget 2 --set search.pp=1 --set search.tp=1 --set search.cp=1 --json"
    status, out, err = cli("search", "train.sh", "train.log", "--system", "h100", *narrow.split())
    assert status == 0 and json.loads(out)["best"] and "Measured" in err
    assert cli("run", "train.log", "--system", "h100", "--trace", "train.log")[0] == 2
    assert cli("run", "one-node", "--env", "N=2")[0] == 2


# The keys of index.csv's columns, and what a user would answer where a file leaves them open.
COLUMNS = {
    **{name: f"model.{name}" for name in ("layers", "hidden", "experts", "top_k")},
    **{name: f"layout.{name}" for name in ("tp", "pp", "vpp", "cp", "ep")},
    **{name: f"training.{name}" for name in ("seq_len", "micro_batch", "global_batch", "precision")},
    "gpus": "cluster.gpus",
}
ANSWERS = EIGHT | {"model": "deepseek-v2-lite", "model.vocab": 128256, "training.precision": "bf16"}
ANSWERS |= {"training.seq_len": 2048, "training.micro_batch": 1, "training.global_batch": 64}
RECOMPUTE = {
    "selective (attention)": ("attention",),
    "selective": "per-op",
    "selective (op or layer not logged)": "per-op",
}
SETTLED_STEP_S = {"megatron-moe64-ep4-excerpt.log": 0.42}  # the index has the median of all its steps
NOT_THE_PEAK = ("fter iteration 1", "Last stage only", "Host prefix")


@pytest.mark.thorough
def test_real_files_agree_with_their_index(data):
    with (data / "launches" / "index.csv").open() as index:
        rows = [row for row in csv.DictReader(index) if row["kind"] != "kineto-trace"]
    assert rows
    for row in rows:
        path = data / "launches" / row["file"]
        try:
            run = planner.import_run(path)
        except ScenarioError as error:
            run = planner.import_run(path, {key: ANSWERS[key] for key in ANSWERS if f"--set {key}=" in str(error)})
        for column, key in COLUMNS.items():
            truth = row[column]
            if truth.endswith(" x dp"):
                truth = str(int(truth.split()[0]) * 8 // int(row["tp"]))
            assert truth in ("", "auto", str(value_of(run.scenario, key))), (path.name, column)
        assert RECOMPUTE.get(row["recompute"], row["recompute"]) in ("", run.scenario.training.recompute), path.name

        step_s = SETTLED_STEP_S.get(path.name, float(row["step_time_s"] or 0))
        assert run.measured.get("step_time_s", 0) == pytest.approx(step_s, rel=0.04), path.name
        is_peak = not any(words in row["notes"] for words in NOT_THE_PEAK)
        is_peak &= "debug" not in path.name  # no preset is its model, so the answer contradicts the log
        for kind in ("allocated", "reserved"):
            assert run.measured.get(f"{kind}_gib", 0) == float(row[f"peak_{kind}_gib"] or 0) * is_peak, path.name


def test_the_dashboard_takes_launch_files():
    def uploaded(**texts):
        files = [(name, "data:," + base64.b64encode(text.encode()).decode()) for name, text in texts.items()]
        return State.parse(with_uploads(State(), files, {}).query).read({})

    scenario = uploaded(log=megatron_log(), script=f"python pretrain_gpt.py {SMALL_GPT}")
    assert (scenario.layout.tp, scenario.about.assumed[0]) == (2, "cluster.system")
    assert "0.500 s a step" in scenario.about.description
    assert uploaded(log=titan_log()).cluster.system == "h200"
    with pytest.raises(ScenarioError, match="--env N="):
        uploaded(script=f"torchrun --nproc_per_node $N pretrain_gpt.py {SMALL_GPT}")


@pytest.mark.parametrize(
    ("overrides", "contradiction"),
    [
        ({"cluster.system": "h100-hbm2e", "model.vocab": 4096, "optimizer.name": "adamw"}, None),
        ({"cluster.nic_gbps": 100, "stack.attention": "flash2"}, None),
        ({"cluster.system": "b200"}, "H100 GPUs"),
        ({"model.layers": 8}, "model.layers = 4"),
        ({"model.ffn": 4096}, "parameters"),
        ({"model.vocab": 65536}, "parameters"),
        ({"model": "qwen3-0.6b"}, "model.layers = 4"),
        ({"optimizer.name": "muon"}, 'optimizer.name = "adamw"'),
    ],
)
def test_a_log_measures_no_job_that_contradicts_it(overrides, contradiction, tmp_path):
    run = imported(tmp_path, {"log": "NVIDIA H100\n" + megatron_log()}, overrides)
    assert bool(run.measured) == (contradiction is None)
    assert contradiction is None or contradiction in run.notes[-1]


def test_an_override_may_say_what_torchtitans_log_does_not(tmp_path):
    files = {"log": titan_log()}
    assert imported(tmp_path, files, {"model": "llama-3.1-8b", "optimizer.name": "muon"}).measured
    assert not imported(tmp_path, files, {"model": "qwen3-8b"}).measured
    assert not imported(tmp_path, files | {"job.toml": TITAN_TOML}, {"optimizer.name": "muon"}).measured


def test_a_run_keeps_its_notes(tmp_path):
    assert "holds 2 runs" in imported(tmp_path, {"log": megatron_log() * 2}).run_line()["notes"]


def test_torchtitans_log_says_whether_fp8_was_applied(tmp_path):
    config = {"job.toml": TITAN_TOML.replace("[model]", '[model]\nconverters = ["float8"]')}
    run = imported(tmp_path, config | {"log": titan_log()}, {})
    assert run.scenario.training.precision == "bf16" and "fp8 in the config, but bf16" in run.differences[-1]
    run = imported(tmp_path, config | {"log": "Swapped to Float8Linear layers\n" + titan_log()}, {})
    assert run.scenario.training.precision == "fp8" and "fp8" not in str(run.differences)


@pytest.mark.parametrize(
    "command",
    ["CONFIG_FILE=a/{}.toml ./run_train.sh", "torchrun -m torchtitan.train --job.config_file $DIR/{}.toml", None],
)
def test_a_config_that_is_not_the_one_named_gets_a_note(command, tmp_path):
    files = {"job.toml": TITAN_TOML}
    if command is None:
        command = f"python pretrain_gpt.py {SMALL_GPT} --deepspeed --deepspeed_config {{}}.json"
        files = {"job.json": '{"zero_optimization": {"stage": 1}}'}
    for name in ("job", "other"):
        notes = imported(tmp_path, files | {"run.sh": command.format(name)}, EIGHT).notes
        assert any("The command names other." in note for note in notes) == (name == "other")


def test_commands_that_take_runs_say_how_to_make_one_of_a_log(cli):
    Path("train.log").write_text(megatron_log())
    for words in (["calibrate", "train.log", "-o", "ours.toml"], ["validate", "train.log"]):
        status, _, errors = cli(*words)
        assert status == 2 and "planner import LOG --runs" in " ".join(errors.split())
