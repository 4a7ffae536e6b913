"""Whatever is done to a good file, its reader gives an answer or a ScenarioError, and no other exception.

PLANNER_FUZZ_EXAMPLES=1000 makes a longer run.
"""

import copy
import json
import math
import os
from contextlib import suppress
from pathlib import Path

import pytest
import tomli_w
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import MOE
from test_calibration import log

import planner
from planner.cli.over import parse_over
from planner.spec.loading import aliases, huggingface
from planner.spec.loading.keys import HOMES, SECTIONS
from planner.spec.loading.profiles import load_model
from planner.spec.loading.scenario import parse_settings, read_scenario
from planner.studies.accuracy.data.gemm_csv import read_gemms
from planner.studies.accuracy.data.nccl_log import read_log
from planner.studies.accuracy.data.training_runs import read_runs
from planner.studies.sweeps import grid
from planner.studies.sweeps.journal import read_sweep
from planner.studies.sweeps.study_file import read_study
from planner.views.terminal.sweep import sweep_csv, sweep_screen

quickly = settings(max_examples=int(os.environ.get("PLANNER_FUZZ_EXAMPLES", 30)))

JOB = {
    "format": 1,
    "about": {"assumed": ["cluster.gpus"]},
    "model": MOE,
    "cluster": {"system": "h100", "gpus": 16, "nic_gbps": 200},
    "training": {"seq_len": "4k", "global_batch_size": 64, "recompute": ["moe"]},
    "layout": {"ep": 2},
    "simulation": {"slow_gpus": {"1": 0.5}},
    "search": {"tp": [1, 2], "pp": {"max": 4}},
    "phase": [{"name": "a", "training": {"tokens": "1B"}}],
}
PROFILE = {
    "system": {"base": "h100", "precisions": ["bf16"], "curves": {"gemm": {"bf16": {"efficiency": 0.7}}}},
    "stack": {"base": "megatron", "tuning": {"launch_us": 20}, "supports": {"sharding": ["zero1"]}},
}
MODEL = {"base": "deepseek-v3", "layers": 4, "moe_pattern": "DM"}
COUNTS = "num_hidden_layers num_attention_heads num_key_value_heads n_routed_experts n_shared_experts n_group "
COUNTS += "topk_group num_experts_per_tok first_k_dense_replace index_n_heads sliding_window decoder_sparse_step"
WIDTHS = "hidden_size intermediate_size intermediate_size_mlp moe_intermediate_size vocab_size kv_lora_rank v_head_dim "
WIDTHS += "qk_nope_head_dim qk_rope_head_dim index_head_dim index_topk shared_expert_intermediate_size"
LISTS = "layer_types mlp_only_layers moe_layers no_rope_layers mlp_layer_types indexer_types"
CONFIG = dict.fromkeys(COUNTS.split(), 4) | dict.fromkeys(WIDTHS.split(), 64) | {key: [] for key in LISTS.split()}
STUDY = {
    "extends": "one-node",
    "about": {"description": "two"},
    "study": {"alternatives": [{"name": "a", "layout": {"ep": 2}}, {"name": "b"}], "cases": [{"name": "c"}]},
}
RUN = {"id": "a", "score": ["time"], "scenario": JOB, "measured": {"step_time_s": 1.5, "fits": True}}
SWEEP = json.loads(Path(__file__).with_name("sweep-format-1.json").read_text())

NAMES = [*SECTIONS, "phase", "extends", "base", "name", "system", "min", "study", "parallelism", "text_config"]
NAMES += ["", ".", "0", "a\nb", "\ud800", "num_layers", "recompute_granularity", "expert_parallel_degree"]
WORDS = ["auto", "", "8k", "1e999", "h100", "one-node", "qwen3-8b", "a.json", ".", "/", "~\0", "\ud800", "x" * 300]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 1, 3, 2.5, 1e308, 10**400, math.nan, math.inf, *WORDS]) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=2),
    max_leaves=3,
)
PIECES = st.text(max_size=2) | st.sampled_from(
    [
        *"\"'[]{},;:.=#-\n\r\t\0²٣",
        *("&a ", "*a", "<<: ", "? ", "---\n", "!!int ", "!!bool ", "!!set ", "!!binary ", "!!timestamp ", "!!map "),
        *("2025-13-45", "0x_", "nan", "e999", "9" * 400, "\\ud800", "\\UFFFFFFFF", "%YAML 9.9\n"),
    ]
)


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


@st.composite
def altered(draw, tree):
    """The tree with a value or two replaced, removed or added."""
    tree = copy.deepcopy(tree)
    for _ in range(draw(st.integers(1, 2))):
        places = list(_places(tree))
        node, key = places[draw(st.integers(0, len(places) - 1))]
        action = draw(st.sampled_from(["replace", "replace", "remove", "add"]))
        if action == "remove" and len(places) > 1 and (node is not tree or len(tree) > 1):
            del node[key]
        else:
            node[draw(st.sampled_from(NAMES)) if action == "add" and isinstance(node, dict) else key] = draw(VALUES)
    return tree


@st.composite
def damaged(draw, text):
    """The text with a few stretches overwritten, and perhaps cut short."""
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(PIECES) + text[at + draw(st.sampled_from([0, 0, 1, 5, 10**6])) :]
    return text


def spoilt(tree):
    return altered(tree).map(json.dumps) | damaged(json.dumps(tree))


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")

    def write(name, text):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode(errors="surrogatepass"))
        return folder / name

    return write


def answer_or_refusal(read, path):
    """A refusal names the file."""
    try:
        return read(path)
    except planner.ScenarioError as error:
        assert path.name in str(error)
        return None


def test_the_files_are_good_until_they_are_spoilt(write):
    assert planner.load(JOB, dict.fromkeys(("cluster.system", "stack.name"), write("a.json", json.dumps(PROFILE))))
    assert load_model(str(write("a.json", json.dumps(MODEL)))).layers == 4
    for family in huggingface.FAMILIES:
        config = CONFIG | {"model_type": family, "first_k_dense_replace": 1, "decoder_sparse_step": 1}
        if family.startswith("qwen3"):
            config["shared_expert_intermediate_size"] = 0
        if family == "deepseek_v4":
            config |= {"n_shared_experts": 1, "num_key_value_heads": 1, "o_groups": 2}
        if family == "nemotron_h":
            config |= {"hybrid_override_pattern": "ME*-", "moe_shared_expert_intermediate_size": 64}
        assert load_model(str(write("config.json", json.dumps(config)))).layers == 4
    assert read_study([STUDY]).cases and read_runs(write("a.jsonl", json.dumps(RUN)))


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("a.toml", damaged(tomli_w.dumps(JOB)) | st.binary(max_size=12)),
        ("a.yaml", damaged(yaml.safe_dump(JOB))),
        ("a.json", altered(JOB).map(json.dumps)),
    ],
    ids=["toml", "yaml", "json"],
)
@quickly
@given(st.data())
def test_scenario_files(write, name, texts, data):
    if scenario := answer_or_refusal(planner.load, write(name, data.draw(texts))):
        assert planner.load(scenario.to_dict()).layout == scenario.layout


KEYS = st.sampled_from([*HOMES.values(), *aliases.SPELLINGS]) | st.lists(
    st.sampled_from([*NAMES, "a"]), min_size=1, max_size=4
).map(".".join)


@quickly
@given(st.lists(st.tuples(KEYS, VALUES.map(json.dumps) | damaged("[1, 2],{a = 1},4k")).map("=".join), max_size=2))
def test_set_and_over(words):
    with suppress(planner.ScenarioError):
        assert planner.load(JOB, parse_settings(words)).cluster.gpus >= 1
    with suppress(planner.ScenarioError):
        axes = grid.checked_axes(parse_over(words), {}, search=False)
        assert len(list(grid.read_points(JOB, axes, {}))) == grid.size(axes)


@quickly
@given(spoilt(PROFILE), spoilt(MODEL))
def test_profiles_and_model_files(write, profile, model):
    job = {key: JOB[key] for key in ("model", "training")} | {"cluster": {"system": "h100", "gpus": 8}}
    for key, text in (("cluster.system", profile), ("stack.name", profile), ("model", model)):
        answer_or_refusal(lambda path, key=key: read_scenario(job, {key: path}), write("a.json", text))


@quickly
@given(st.sampled_from(sorted(huggingface.FAMILIES)).flatmap(lambda family: spoilt(CONFIG | {"model_type": family})))
def test_configs(write, text):
    model = answer_or_refusal(lambda path: load_model(str(path)), write("config.json", text))
    assert model is None or min(model.layers, model.heads, model.nope_dim) >= 1


@quickly
@given(spoilt(STUDY))
def test_studies(write, text):
    def read(path):
        return [read_scenario(source) for case in read_study([path]).cases.values() for source in case.values()]

    answer_or_refusal(read, write("a.json", text))


@quickly
@given(spoilt(RUN))
def test_measured_runs(write, text):
    assert answer_or_refusal(read_runs, write("a.jsonl", text)) != []


@quickly
@given(st.sampled_from([",", ";", "\t"]).flatmap(lambda d: damaged("m,n,k,time_us\n4.096,8,8,1.250\n".replace(",", d))))
def test_gemm_tables(text):
    for row in answer_or_refusal(lambda path: read_gemms(path, text), Path("a.csv")) or ():
        assert min(row.m, row.n, row.k) >= 1 and 0 < row.time_us < math.inf


@quickly
@given(damaged(log(hosts=1)))
def test_logs(text):
    found, _ = answer_or_refusal(lambda path: read_log(path, text), Path("all_gather.log")) or ([], [])
    assert all(0 < row.seconds < math.inf and row.bytes >= 1 and 1 <= row.per_host <= row.gpus for row in found)


@quickly
@given(st.booleans(), spoilt(SWEEP | {"search": True, "rows": SWEEP["rows"][:1]}))
def test_stored_sweeps(write, is_journal, text):
    if found := answer_or_refusal(read_sweep, write("a.partial" if is_journal else "a.json", text)):
        assert sweep_screen(found, 80) and sweep_csv(found) and json.dumps(found.to_dict(), allow_nan=False)
