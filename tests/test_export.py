"""`planner export`. tests/frameworks checks the same files against the frameworks themselves."""

import ast
import json
import shlex
import subprocess
from pathlib import Path

import pytest

import planner
from planner.mesh.schedules import SCHEDULES
from planner.spec.loading.scenario import parse_settings
from planner.studies.frameworks.keys import resolved_model, value_of
from planner.studies.frameworks.limits import unsupported_parts
from planner.studies.frameworks.megatron.arguments import argument_groups
from planner.studies.frameworks.megatron.flags import DIRECT_FLAGS
from planner.studies.frameworks.nearest_plan import plan_launch
from planner.studies.frameworks.pytorch.limits import TORCH_SCHEDULES, torch_schedule
from planner.studies.frameworks.targets import TARGETS
from planner.views.export import render_export
from planner.workload.legality import legal_job

SMALL = {
    "model": "moonlight-16b-a3b",
    "cluster": {"system": "h100", "gpus": 32},
    "training": {"seq_len": 1024, "global_batch": 64},
    "layout": {"ep": 4},
}
DUALPIPE_V = "layout.pp=2 layout.schedule=dualpipe-v"
STACKS = {
    "torchtitan": {"stack.name": "torchtitan", "stack.attention": "flex"},
    "megatron": {"stack.name": "megatron"},
    "pytorch": {},
}


def small(to, settings=""):
    return planner.load(SMALL, STACKS[to] | parse_settings(settings.split()))


def export(scenario, to):
    return render_export(plan_launch(scenario, to))


def code(text):
    return "\n".join(line for line in text.splitlines() if not line.startswith("#"))


@pytest.mark.parametrize("to", TARGETS)
def test_a_plan_that_the_target_can_express_is_left_alone(to):
    scenario = small(to)
    tree = export(scenario, to).to_dict()
    assert (tree["gaps"], tree["nearest"]) == ([], None)
    assert tree["result"] == planner.simulate(scenario).to_dict()
    assert TARGETS[to].version in tree["text"].partition("\n\n")[0]


def test_fp16_master_weights_are_a_copy_that_megatrons_distributed_adam_keeps(tmp_path):
    plans = [
        small("megatron", f"layout.sharding=zero1 optimizer.master_dtype={one}") for one in ("bf16", "fp16", "fp32")
    ]
    none, half, whole = (planner.simulate(plan).memory.breakdown_gib["optimizer"] for plan in plans)
    assert none < half == pytest.approx((none + whole) / 2)
    tree = export(plans[1], "megatron").to_dict()
    assert tree["gaps"] == [] and "--use-precision-aware-optimizer" in tree["text"]
    (tmp_path / "launch.sh").write_text(tree["text"])
    imported = planner.import_run(tmp_path / "launch.sh", {"cluster.system": "h100", "cluster.gpus": 32})
    assert imported.scenario.optimizer.master_dtype == "fp16"


@pytest.mark.parametrize(
    ("to", "settings"),
    [
        *((to, "") for to in TARGETS),
        ("megatron", "layout.sharding=ddp"),
        ("megatron", "layout.sharding=zero1 optimizer.name=muon"),
        ("megatron", "layout.sharding=zero1 training.precision=fp8"),
    ],
)
def test_nothing_else_has_fp16_master_weights(to, settings):
    job = legal_job(small(to, f"{settings} optimizer.master_dtype=fp16"))
    assert "optimizer.master_dtype" in [part.key for part in unsupported_parts(job, to)]


@pytest.mark.parametrize(
    ("to", "keys"),
    [
        ("torchtitan", "layout.cp layout.dense_shard layout.expert_split stack.attention stack.ep_overlap"),
        ("megatron", "optimizer.distribution optimizer.per_head stack.gather_dtype optimizer.fuse_gate_up stack.loss"),
    ],
)
def test_composer_gets_a_nearest_plan_that_its_printed_settings_reproduce(to, keys, cli):
    status, out, errors = cli("export", "composer-2.5", "--to", to, "--json")
    tree = json.loads(out)
    assert (status, errors, [part["key"] for part in tree["gaps"]]) == (0, "", keys.split())
    assert all(f"# - {key} = " in tree["text"] for key in keys.split())
    printed = [shlex.split(line[1:])[1] for line in tree["text"].splitlines() if line.startswith("#   --set")]
    nearest = planner.load("composer-2.5", parse_settings(printed))
    assert planner.simulate(nearest).to_dict() == tree["nearest"]["result"]
    assert unsupported_parts(legal_job(nearest), to) == []
    assert (nearest.optimizer.name, nearest.training.global_batch, tree["nearest"]["result"]["fits"]) == (
        "muon",
        1024,
        True,
    )


# Each of these is a change that the planner simulates, on top of the settings before it.
MOVES = [
    ("", "training.seq_len=2048 training.global_batch=128 training.micro_batch=2 training.tokens=1B"),
    ("", "training.precision=fp8 training.precision=fp16 training.recompute=full training.recompute=per-op"),
    ("", "training.recompute=moe_act training.mtp_layers=1 training.document_len=256 training.routing=balanced"),
    ("", "training.routing=1.5 layout.tp=2 layout.cp=2 layout.ep=8 layout.etp=2 layout.sharding=zero1"),
    ("", "layout.dense_shard=16 layout.expert_shard=4 layout.expert_split=rows layout.reshard_after_forward=false"),
    ("", "optimizer.name=muon optimizer.state_dtype=bf16 optimizer.master_dtype=bf16 stack.dispatcher=deepep"),
    ("", "stack.attention=flash3 stack.loss=chunked stack.cuda_graphs=partial stack.ep_overlap=true"),
    ("", "stack.dp_overlap=false stack.fused_moe=true stack.grad_dtype=bf16 stack.gather_dtype=fp32"),
    ("training.recompute=full", "training.recompute_layers=3"),
    ("layout.cp=2", "layout.cp_mode=ring layout.mesh=shared"),
    ("layout.tp=2 stack.tp_overlap=false stack.compile=true", "layout.sequence_parallel=false stack.tp_overlap=true"),
    ("layout.pp=2", "layout.vpp=2 layout.schedule=gpipe layout.stage_layers=[10,17] layout.microbatches_per_flush=2"),
    ("optimizer.name=muon", "optimizer.ns_steps=6 optimizer.ns_variant=symmetric optimizer.in_flight=1"),
    ("optimizer.name=muon", "optimizer.share_across_replicas=true optimizer.layers_per_task=1"),
    ("optimizer.name=muon", "optimizer.per_head=false optimizer.fuse_gate_up=true optimizer.distribution=redundant"),
    ("cluster.system=b300", "training.expert_forward_precision=nvfp4 training.precision=mxfp8"),
    ("stack.attention=cudnn", "stack.fp8_attention=true"),
]


@pytest.mark.parametrize("to", TARGETS)
def test_no_key_is_dropped_in_silence(to):
    """A change reaches the code, or alters what is said of its key."""

    def seen(settings, key):
        job, target = legal_job(small(to, settings)), TARGETS[to]
        said = [(part.key, part.value) for part in unsupported_parts(job, to)] + [
            note for note in target.notes(job) if key in note
        ]
        return code(target.text(job, "")), said

    moves = [(base, move, move.partition("=")[0]) for base, words in MOVES for move in words.split()]
    assert [move for base, move, key in moves if seen(base, key) == seen(f"{base} {move}", key)] == []


@pytest.mark.parametrize(
    ("to", "settings", "key"),
    [
        ("torchtitan", "layout.sharding=zero1", "layout.sharding"),
        ("torchtitan", "layout.pp=2 layout.schedule=dualpipe", "layout.schedule"),
        ("torchtitan", "layout.tp=2 layout.etp=2", "layout.etp"),
        ("megatron", "layout.sharding=zero1 layout.dense_shard=4", "layout.dense_shard"),
        ("megatron", "layout.cp=2 layout.mesh=shared", "layout.mesh"),
        ("megatron", DUALPIPE_V, "layout.schedule"),
        ("torchtitan", DUALPIPE_V, "layout.schedule"),
        ("pytorch", f"{DUALPIPE_V} stack.compile=true stack.ep_overlap=false", "layout.schedule"),
        ("pytorch", f"{DUALPIPE_V} stack.compile=false stack.ep_overlap=true", "stack.ep_overlap"),
        ("pytorch", "cluster.gpus=12 training.global_batch=48 layout.expert_split=rows", "layout.expert_split"),
    ],
)
def test_the_nearest_plan_avoids_the_limit_on_the_same_work(to, settings, key):
    scenario = small(to, settings)
    tree = export(scenario, to).to_dict()
    nearest = planner.load(tree["nearest"]["result"]["scenario"])
    assert key in [part["key"] for part in tree["gaps"]]
    assert unsupported_parts(legal_job(nearest), to) == []
    assert (nearest.model, nearest.cluster) == (scenario.model, scenario.cluster)
    assert nearest.training.global_batch == scenario.training.global_batch


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_way_out_of_a_schedule_is_legal(schedule, to):
    job = legal_job(small(to, f"layout.pp=2 layout.schedule={schedule} stack.compile=true stack.ep_overlap=true"))
    for part in unsupported_parts(job, to):
        assert part.ways_out
        for way in part.ways_out:
            legal_job(planner.load(job.scenario.to_dict() | {"about": {}}, way))


@pytest.mark.parametrize("to", ["torchtitan", "pytorch"])
def test_a_schedule_that_pytorch_lacks_is_reported_and_never_written_as_another(to, monkeypatch):
    monkeypatch.delitem(TORCH_SCHEDULES, "gpipe")
    scenario = small(to, "layout.pp=2 layout.vpp=2 layout.schedule=gpipe")
    launch = plan_launch(scenario, to)
    assert [part.key for part in launch.unsupported] == ["layout.schedule"]
    assert launch.job.schedule.name == "1f1b"
    with pytest.raises(KeyError):
        torch_schedule(legal_job(scenario))


@pytest.mark.parametrize(
    ("to", "settings", "line"),
    [
        ("pytorch", "stack.compile=false stack.ep_overlap=false", "CHUNK_STAGES = [0, 1, 1, 0]"),
        ("torchtitan", "model=qwen3-30b-a3b stack.attention=flash3", 'pipeline_parallel_schedule="DualPipeV"'),
    ],
)
def test_dualpipe_v_is_exported_as_it_is(to, settings, line):
    script = export(small(to, f"{DUALPIPE_V} {settings}"), to)
    assert (script.launch.unsupported, script.launch.settings) == ((), {})
    assert '"DualPipeV"' in script.text
    assert line in script.text


def test_megatron_gets_interleaved_for_dualpipe_v_and_the_settings_keep_two_chunks():
    launch = plan_launch(small("megatron", DUALPIPE_V), "megatron")
    assert (launch.settings["layout.schedule"], launch.settings["layout.vpp"]) == ("interleaved", 2)


@pytest.mark.parametrize("model", ["deepseek-v3.2", "gpt-oss-20b"])
def test_megatrons_flag_table_can_be_read_backwards(model):
    job = legal_job(small("megatron", f"model={model} layout.tp=2 layout.cp=2 stack.cuda_graphs=partial"))
    expected = {f"model.{key}": value for key, value in resolved_model(job.scenario.model).items()}
    for flags in argument_groups(job).values():
        for name in flags.keys() & DIRECT_FLAGS.keys():
            flag, value = DIRECT_FLAGS[name], flags[name]
            if flag.values:
                [value] = [ours for ours, theirs in flag.values.items() if theirs == value]
            if flag.omit_zero and value is None:
                value = 0
            assert value == expected.get(flag.key, value_of(job, flag.key)), name


def test_a_model_that_torchtitan_lacks_is_named_and_never_replaced():
    made = export(small("torchtitan", "model.layers=4"), "torchtitan")
    assert [part["key"] for part in made.to_dict()["gaps"]] == ["model"]
    assert "raise NotImplementedError" in made.text


@pytest.mark.parametrize("to", TARGETS)
def test_a_name_stays_in_its_comment(to):
    plain, named = (
        export(small(to, f"model.layers=2 model.name={name}"), to).text for name in ("a", r'"a\nexit(1)\r$(b)"')
    )
    assert code(plain) == code(named)
    if to == "megatron":
        assert subprocess.run(["bash", "-n"], input=named, text=True, check=False).returncode == 0
    else:
        assert ast.dump(ast.parse(named)) == ast.dump(ast.parse(plain))


@pytest.mark.parametrize("to", ["torchtitan", "pytorch"])
def test_a_name_does_not_choose_the_files_encoding(to):
    text = export(small(to, "model.layers=2 model.name=coding:utf-7+AAo-exit()#"), to).text
    assert ast.dump(ast.parse(text.encode())) == ast.dump(ast.parse(code(text)))


def test_standard_output_holds_only_the_file(cli):
    status, out, errors = cli("export", "one-node", "--to", "pytorch", "--set", "layout.cp=4")
    assert (status, out) == (0, export(planner.load("one-node", {"layout.cp": 4}), "pytorch").text)
    assert "fits" in errors


def test_a_file_is_not_replaced_unasked(cli):
    Path("go.py").write_text("mine")
    words = ("export", "one-node", "--to", "pytorch", "-o", "go.py")
    assert (cli(*words)[0], Path("go.py").read_text()) == (2, "mine")
    assert cli(*words, "--force")[0] == 0
    assert "fully_shard" in Path("go.py").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--to", "deepspeed"], "must be torchtitan, megatron or pytorch"),
        (["--to", "megatron", "-o", "go.py"], "must end in .sh"),
        (["--to", "megatron", "--set", "layout.ep=7"], "must divide"),
    ],
)
def test_bad_input(words, message, cli):
    status, out, errors = cli("export", "one-node", *words)
    assert (status, out) == (2, "")
    assert message in errors
