"""Files, `extends`, overrides, and the message for each kind of bad input."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import DENSE, keys

import planner
from planner.files.errors import UnknownKey
from planner.files.read import read_table
from planner.files.tree import flattened, merged, nested
from planner.spec.loading import catalog, profiles
from planner.spec.loading.keys import HOMES
from planner.spec.loading.scenario import parse_settings, phases_of, read_scenario
from planner.spec.system import curve_name

TOML = 'model = "qwen3-8b"\n[cluster]\nsystem = "h100"\ngpus = 8\n[training]\nseq_len = 4096\nglobal_batch = 8\n'
TABLE = {
    "model": "qwen3-8b",
    "cluster": {"system": "h100", "gpus": 8},
    "training": {"seq_len": 4096, "global_batch": 8},
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.toml", TOML.encode()),
        ("a.json", json.dumps(TABLE).encode()),
        ("é b.YML", yaml.safe_dump(TABLE).encode()),
        ("bom.toml", TOML.replace("\n", "\r\n").encode("utf-8-sig")),
        ("wide.toml", TOML.encode("utf-16")),
        ("spelt.toml", TOML.replace("4096", '"4k"').replace("h100", "H100").replace("= 8", "= 8.0").encode()),
    ],
)
def test_every_form_of_a_scenario_is_the_same_scenario(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert planner.load(tmp_path / name).to_dict() == planner.load(TABLE).to_dict()


def test_overrides_beat_the_file_which_beats_its_parent_which_beats_the_stack(tmp_path):
    (tmp_path / "parent.toml").write_text(
        TOML + '[stack]\nname = "megatron"\nloss = "full"\ncompile = true\ngrad_dtype = "bf16"'
    )
    (tmp_path / "child.toml").write_text('extends = "parent.toml"\n[stack]\nloss = "chunked"\ncompile = false')
    stack = planner.load(tmp_path / "child.toml", {"stack.compile": True}).stack
    assert (stack.compile, stack.loss, stack.grad_dtype, stack.tp_overlap) == (True, "chunked", "bf16", True)
    assert planner.load(tmp_path / "child.toml", {"stack.loss": "auto"}).stack.loss == "fused"


def test_paths_start_from_the_file_that_holds_them(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "mine.toml").write_text('base = "qwen3-8b"\nlayers = 2')
    (tmp_path / "parts" / "lab.toml").write_text('base = "h100"\nmemory_gib = 40')
    (tmp_path / "parts" / "job.toml").write_text(TOML.replace("qwen3-8b", "mine.toml").replace("h100", "lab.toml"))
    (tmp_path / "top.toml").write_text('extends = "parts/job.toml"')
    scenario = planner.load(tmp_path / "top.toml")
    assert (scenario.model.layers, scenario.system.memory_gib, scenario.system.sms) == (2, 40, 132)
    assert planner.simulate(planner.load(scenario.to_dict())).to_dict() == planner.simulate(scenario).to_dict()


def test_a_model_table_changes_the_inherited_model_unless_it_is_whole():
    assert planner.load("one-node", {"model.layers": 3}).model.experts == 64
    assert planner.load({"extends": "one-node", "model": DENSE, "layout": {"ep": 1}}).model.experts == 0


def test_settings_are_toml_where_they_can_be():
    words = ["a=1", "b=true", "c=fp8-block", 'd=["x", "y"]', "e = 32k", "f=False", "a=2"]
    assert parse_settings(words) == {"a": 2, "b": True, "c": "fp8-block", "d": ["x", "y"], "e": "32k", "f": False}
    assert planner.load(TABLE, {"training.tokens": "15.5T"}).training.tokens == 15_500_000_000_000


@pytest.mark.parametrize("name", catalog.names("scenario"))
def test_each_shipped_scenario_fits_and_marks_every_setting(name):
    scenario = planner.load(name)
    assert planner.simulate(scenario).fits
    for one in (scenario, *phases_of(scenario).values()):
        written = flattened({key: value for key, value in one.written.items() if key not in ("about", "phase")})
        assert {*one.about.published, *one.about.assumed} == set(written)
        assert not set(one.about.published) & set(one.about.assumed)


def test_a_changed_key_loses_its_mark():
    about = planner.load("composer-2.5", {"layout.cp": 4, "training.micro_batch": 2}).about
    assert "layout.cp" not in about.published and "training.micro_batch" not in about.assumed
    assert "layout.ep" in about.published


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (keys(layout__ep=7), "layout.ep = 7: must divide the model's 384 experts. Try 6 or 8."),
        (keys(layout__tp=3), "layout.tp = 3: must divide the model's 64 heads. Try 2 or 4."),
        (keys(layout__cp=3), "layout.cp = 3: 2·cp = 6 must divide training.seq_len = 32768. Try cp = 2 or 4, or"),
        (keys(cluster__gpus=500), "cluster.gpus = 500: must be a multiple of 8, the smallest independent mesh"),
        (keys(cluster__gpus=8), 'Try dense_shard = 8 with expert_shard = 1, or "auto".'),
        (
            keys(layout__expert_shard=48),
            "layout.expert_shard = 48: must divide the ranks that hold the same weights, 64",
        ),
        (
            keys(layout__mesh="shared"),
            "one replica count for all weights. Try dense_shard = 32 with expert_shard = 4 or",
        ),
        (keys(layout__sharding="ddp"), 'layout.dense_shard = 32: layout.sharding = "ddp" shards nothing.'),
        (keys(training__global_batch=1500), "multiple of dp·micro_batch = 256·4 = 1024. Try 1024 or 2048."),
        (keys(cluster__system="h100"), 'training.precision = "mxfp8": h100 does not have it. Try bf16, fp16, fp8 or'),
        (keys(cluster__system="b3000"), 'cluster.system = "b3000": no such system. `planner list` shows'),
        (keys(model="kimi"), 'model = "kimi": no such model. Did you mean kimi-k3 or kimi-k2'),
        (keys(layout__expert_shards=8), "layout.expert_shards: unknown key. Did you mean layout.expert_shard?"),
        (keys(layout__expert_shards="auto"), "layout.expert_shards: unknown key."),
        (keys(layout__micro_batch=1), "layout.micro_batch: unknown key. Did you mean training.micro_batch?"),
        (keys(ep=8), "ep: unknown key. Did you mean layout.ep?"),
        (keys(cluster__curves__gemm__bf16__ramp=1), "Did you mean cluster.curves.gemm.bf16.ramp_k?"),
        (keys(cluster__gpus=0), "cluster.gpus = 0: must be a whole number from 1 to 16,777,216. Try 1."),
        (keys(layout__cp=2.5), "layout.cp = 2.5: must be a whole number from 1 to 4,096. Try 2 or 3."),
        (keys(layout__cp=True), "layout.cp = true: must be a whole number"),
        (keys(cluster__nic_gbps=float("nan")), "cluster.nic_gbps = NaN: must be a number"),
        (keys(optimizer__name="moun"), 'optimizer.name = "moun": must be adamw or muon. Try muon.'),
        (keys(stack__ep_overlap=1), "stack.ep_overlap = 1: must be true or false."),
        (keys(stack__attention="flash3"), 'stack.attention = "flash3": it does not run on b300.'),
        (keys(training__routing=9), "with ep = 8, one rank can get at most 8 times the mean. Try 8."),
        (keys(training__recompute=["norm"]), "must be none, full, per-op, or a list of attention, mla_up_proj"),
        (keys(training__seq_len="auto"), "training.seq_len is required."),
        (keys(layout__vpp=2), "layout.vpp = 2: needs layout.pp above 1. Try 1."),
        (keys(layout__pp=2, layout__stage_layers=[30, 30]), "must be pp·vpp = 2 numbers that sum to the model's 61"),
        (keys(layout__pp=2, layout__schedule="dualpipe"), "at least 2·pp = 4, and has 2. Try 2048."),
        (keys(simulation__unfolded=True), "stops at 256 GPUs"),
        (keys(phase__name="a"), "phase: there are no phases to change."),
        (keys(layout=3), "layout = 3: must be a table."),
    ],
)
def test_bad_input_names_the_key_the_value_the_rule_and_a_way_out(changes, message):
    with pytest.raises(planner.ScenarioError) as error:
        planner.load("composer-2.5", changes)
    assert message in str(error.value)
    assert len(str(error.value)) < 220


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", b"", "the file is empty"),
        ("a.toml", b"model = ", "Invalid value"),
        ("a.toml", b"\xe9", "line 1 is not UTF-8"),
        ("a.toml", b'extends = "a.toml"', "extend each other in a circle"),
        ("a.toml", b"format = 2", "this release reads format 1"),
        ("a.json", b'{"model": 1, "model": 2}', "the key model appears twice"),
        ("a.json", b"[" * 100_000, "nested more than 32 deep"),
        ("a.yaml", b"model: a\nmodel: b", "the key model appears twice"),
        ("a.yaml", b"a: &a [*a]", "line 1: an alias stands inside"),
        ("a.yaml", b"- 1", "must hold a table"),
        ("a.txt", b"model", "must end in .toml, .json or .yaml"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(planner.ScenarioError, match=f"{name}.*{message}"):
        planner.load(tmp_path / name)


@pytest.mark.parametrize("value", [20, "auto"])
def test_an_unknown_tuning_key_is_refused_in_a_scenario(value):
    typo = nested("stack.tuning.lauch_us", value)
    for source, overrides in ((TABLE | typo, {}), (TABLE, flattened(typo)), (TABLE | {"phase": [typo]}, {})):
        with pytest.raises(UnknownKey, match=r"lauch_us: unknown key\. Did you mean stack\.tuning\.launch_us"):
            planner.load(source, overrides)


@pytest.mark.parametrize("name", ["lab.toml", "based-on-lab.toml", "calibrated.toml"])
def test_an_unknown_tuning_key_is_refused_in_a_stack_profile(tmp_path, name):
    (tmp_path / "lab.toml").write_text('base = "megatron"\ntuning.lauch_us = 20')
    (tmp_path / "based-on-lab.toml").write_text('base = "lab.toml"')
    (tmp_path / "calibrated.toml").write_text(
        '[system]\nbase = "h100"\n[stack]\nbase = "megatron"\ntuning.lauch_us = 20'
    )
    holder = name.removeprefix("based-on-")
    with pytest.raises(UnknownKey, match=rf"/{holder}: stack\.tuning\.lauch_us: unknown key"):
        planner.load(TABLE, {"stack.name": tmp_path / name})


@pytest.mark.parametrize(
    ("key", "unknown"),
    [
        ("stack.megatron.tuning.lauch_us", "stack.megatron.tuning.lauch_us"),
        ("stack.megatron.launch_us", "stack.megatron.launch_us"),
        ("stack.megatorn.tuning.launch_us", "stack.megatorn"),
        ("stacks.megatron.tuning.launch_us", "stacks"),
        ("system.h100.curves.gemm.bf16.ramp", "system.h100.curves.gemm.bf16.ramp"),
    ],
)
def test_an_unknown_key_is_refused_in_a_file_of_fitted_constants(tmp_path, key, unknown):
    (tmp_path / "constants.toml").write_text(f"{key} = 20")
    with pytest.raises(UnknownKey, match=f"constants.toml: {unknown}: unknown key"):
        profiles.read_fit(tmp_path / "constants.toml")


def test_an_unknown_tuning_key_is_refused_in_constants_that_are_being_fitted():
    fit = merged(profiles.shipped_fit(), nested("stack._common.tuning.lauch_us", 20))
    with pytest.raises(UnknownKey, match=r"stack\.tuning\.lauch_us: unknown key"):
        read_scenario(TABLE, fit=fit)


def test_an_unknown_precision_has_no_peak_and_no_curve():
    with pytest.raises(KeyError):
        planner.load(TABLE).system.peak_flops("fp6")
    with pytest.raises(KeyError):
        curve_name("fp6")


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 70)
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from(["auto", "8k"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["base", "name", "0", ""]), inner, max_size=2)
    ),
    max_leaves=4,
)
KEYS = sorted(
    {*HOMES.values(), *(key.partition(".")[0] for key in HOMES.values()), "about", "about.assumed", "stack.name"}
)


@pytest.mark.thorough
@settings(max_examples=600)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1, max_size=2))
def test_any_value_gives_an_answer_or_a_scenario_error(overrides):
    try:
        scenario = planner.load("one-node", {"model.layers": 2, "training.global_batch": 16} | overrides)
    except planner.ScenarioError as error:
        assert "\n" not in str(error)
    else:
        assert 0 < planner.simulate(scenario).step.time_s < float("inf")


def test_each_system_has_its_sources():
    assert catalog.names("system") == [
        "a100-40gb",
        "a100-80gb",
        "a800",
        "b200",
        "b300",
        "gb200",
        "gb300",
        "h100",
        "h100-hbm2e",
        "h20",
        "h200",
        "h800",
        "mi300x",
        "mi325x",
        "mi355x",
    ]
    for name in catalog.names("system"):
        assert {"rates", "memory_gib", "fabric"} <= planner.load(TABLE, {"cluster.system": name}).system.sources.keys()
        assert read_table(catalog.shipped("system")[name])["description"]


def test_a_saved_scenario_moves_to_another_system_and_one_with_a_systems_figures_warns_that_it_does_not():
    scenario, moved = planner.load("one-node"), {"cluster.system": "gb200"}
    sources = ("one-node", scenario.to_dict(), scenario.to_dict() | {"about": {}})
    direct, saved, resolved = (planner.simulate(planner.load(source, moved)) for source in sources)
    assert (saved.scenario.system, saved.warnings) == (direct.scenario.system, direct.warnings)
    assert "[cluster] overrides gb200 with the NVLink domain, NIC and price of b300." in resolved.warnings
