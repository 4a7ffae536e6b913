"""Input as people write it gives the value of its plain form, or an error that says where it is wrong."""

import json
import re
from pathlib import Path

import pytest
import tomli_w
import yaml
from jobs import DENSE, MLA, MOE, keys, run, small

import planner
from planner.cli.over import parse_over
from planner.files.read import read_table
from planner.files.tree import flattened, nested
from planner.sim.timeline import timeline
from planner.spec.loading import aliases, catalog
from planner.spec.loading.scenario import parse_settings, phases_of, read_scenario
from planner.spec.loading.serving import read_served
from planner.studies.accuracy.data.gemm_csv import read_gemms
from planner.studies.accuracy.data.nccl_log import read_log
from planner.studies.accuracy.data.training_runs import read_runs
from planner.studies.sweeps import grid
from planner.studies.sweeps.journal import read_sweep
from planner.studies.sweeps.study_file import read_study

JOB = {"model": MOE, "cluster": {"system": "h100", "gpus": 16}, "training": {"seq_len": 4096, "global_batch": 64}}
START = 'extends = "one-node"\n'


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Writes files into an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def write(texts):
        for name, text in texts.items():
            Path(name).write_text(text, encoding="utf-8")

    return write


def setting(scenario, key):
    section, name = key.split(".")
    return getattr(getattr(scenario, section), name)


def refusal(call, *arguments):
    with pytest.raises(planner.ScenarioError) as error:
        call(*arguments)
    return str(error.value).replace(f"{Path.cwd()}/", "")


@pytest.mark.parametrize("ending", ["toml", "json", "yaml"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_from_windows_in_a_folder_with_accents(ending, encoding):
    dumps = {"toml": tomli_w.dumps, "json": lambda t: json.dumps(t, indent=1), "yaml": yaml.safe_dump}[ending]
    (folder := Path("mes données")).mkdir()
    for name, table in (("à b", JOB), ("top", {"extends": f"à b.{ending}"})):
        (folder / f"{name}.{ending}").write_bytes(dumps(table).replace("\n", "\r\n").encode(encoding))
    assert planner.load(folder / f"top.{ending}") == planner.load(JOB)


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("training.seq_len=32k", 32_768),
        ("training.seq_len=256K", 262_144),
        ("training.seq_len=1M", 1_048_576),
        ("training.seq_len=4,096", 4096),
        ("training.tokens=15.5T", 15_500_000_000_000),
        ("training.tokens=500B", 500_000_000_000),
        ("training.tokens=1e12", 10**12),
        ("cluster.gpus=8.0", 8),
        ("training.precision=BF16", "bf16"),
        ("training.precision=bfloat16", "bf16"),
        ("training.precision=FP8_block", "fp8-block"),
        ("training.recompute=core_attn, MoE-act", ("attention", "moe_act")),
        ("stack.dispatcher=alltoall", "all-to-all"),
        ("stack.dispatcher=DeepEP", "deepep"),
        ("layout.sharding=ZeRO-1", "zero1"),
        ("layout.schedule=Interleaved1F1B", "interleaved"),
        ("layout.cp_mode=p2p", "ring"),
        *((f"cluster.system={name}", "h100") for name in ("H100-SXM", "H100 SXM5 80GB", "NVIDIA H100 80GB HBM3")),
        ("cluster.system=B300", "b300"),
        ("cluster.system=A100-SXM4-80GB", "a100-80gb"),
        ("cluster.system=GB200 NVL72", "gb200"),
    ],
)
def test_numbers_and_names(word, value):
    read = setting(read_scenario(JOB, parse_settings([word])), word.partition("=")[0])
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize(
    "word",
    [
        *(f"cluster.gpus={text}" for text in ("0", "-8", "nan", "inf", "true", "8.5", '"1e999"', "9" * 5000, "8,00")),
        *(f"cluster.system={name}" for name in ("A100", "A100-PCIE-40GB", "H100 PCIe", "H100 NVL", "B200 NVL72")),
        *(f"model={name}" for name in ("llama-27b", "models/kimi-k2.5", "Qwen/Kimi-K2.5", "kimi-k25")),
        "cluster.usd_per_gpu_hour=0,125",
        "training.seq_len=4.096",
        "training.recompute=selective",
    ],
    ids=lambda word: word[:40],
)
def test_what_could_be_misread_is_refused(word):
    assert refusal(read_scenario, JOB, parse_settings([word])).startswith(word.partition("=")[0] + " = ")


def test_each_model_goes_by_the_name_of_its_repository():
    for name in catalog.names("model"):
        repository = read_table(catalog.shipped("model")[name])["source"].partition("huggingface.co/")[2]
        if repository:
            assert catalog.shipped_name("model", repository) == name
    assert catalog.shipped_name("model", "NVIDIA-Nemotron-3-Super-120B-A12B-BF16") == "nemotron-3-super-120b-a12b"
    assert read_scenario(JOB, {"model": "Kimi K2.5"}).model == read_scenario(JOB, {"model": "kimi-k2.5"}).model
    assert read_scenario(JOB, {"stack.name": "Megatron-LM"}).stack.like == "megatron"


def test_a_folder_with_a_repository_s_name_is_read(files):
    Path("moonshotai/Kimi-K2.5").mkdir(parents=True)
    files({"moonshotai/Kimi-K2.5/config.json": json.dumps(DENSE)})
    assert planner.load(JOB, {"model": "moonshotai/Kimi-K2.5"}).model.layers == 8


def test_yaml_has_no_octal_and_no_base_60(files):
    files({"a.yaml": "extends: one-node\ncluster: {gpus: 0512}", "b.yaml": "extends: one-node\ncluster: {gpus: 1:04}"})
    assert read_scenario("a.yaml").cluster.gpus == 512
    assert refusal(read_scenario, "b.yaml").startswith('b.yaml: cluster.gpus = "1:04": must be a whole number')


THEIRS = {
    "tensor_model_parallel_size": ("layout.tp", 2, 2),
    "expert_parallel_degree": ("layout.ep", 4, 4),
    "context-parallel-size": ("layout.cp", 2, 2),
    "micro_batch_size": ("training.micro_batch", 2, 2),
    "cp_comm_type": ("layout.cp_mode", "a2a", "all-to-all"),
    "fsdp_reshard_after_forward": ("layout.reshard_after_forward", "never", False),
    "recompute_granularity": ("training.recompute", "selective", ("attention",)),
}


@pytest.mark.parametrize("name", THEIRS)
def test_a_framework_s_name_works_wherever_a_key_is_written(files, name):
    key, theirs, ours = THEIRS[name]
    section, axis = key.split(".")
    base, plain = read_scenario(JOB).written, read_scenario(JOB, {key: ours})
    for spelt in (name, f"{section}.{name}", *[f"parallelism.{name}"] * (section == "layout")):
        layer = nested(spelt, theirs)
        files({"base.json": json.dumps(base), "a.toml": tomli_w.dumps({"extends": "base.json"} | layer)})
        assert setting(read_scenario("a.toml"), key) == ours
        assert setting(read_scenario(JOB, {spelt: theirs}), key) == ours
        assert list(parse_settings([f"{spelt}={theirs}"])) == [key]
        assert setting(phases_of(read_scenario(JOB | {"phase": [layer]}))["1"], key) == ours
        assert setting(phases_of(read_scenario(JOB | {"phase": [{}]}, {f"phase.1.{spelt}": theirs}))["1"], key) == ours
        axes = grid.checked_axes(parse_over([f"{spelt}={theirs}"]), {}, search=False)
        assert list(axes) == [key] and [setting(s, key) for s in grid.read_points(JOB, axes, {})] == [ours]
        study = read_study([JOB | {"study": {"alternatives": [{"name": "a"} | layer, {"name": "b"}]}}])
        assert study.varied == (key,) and setting(read_scenario(study.cases[""]["a"]), key) == ours
    assert getattr(read_scenario(JOB | {"search": {name: [theirs]}}).search, axis) == (ours,)
    assert (read_scenario("a.toml").layout, read_scenario("a.toml").training) == (plain.layout, plain.training)


def test_a_framework_s_name_under_inference_is_the_instance_s_and_never_the_layout_s():
    theirs = {"tensor_parallel_size": 2, "expert-parallel-size": 4}
    dotted = {f"inference.{name}": value for name, value in theirs.items()}
    for read in (read_scenario(JOB | {"inference": theirs}), read_scenario(JOB, dotted)):
        assert (read.inference.tp, read.inference.ep, read.layout.tp, read.layout.ep) == (2, 4, 1, 1)
    for name in ("pipeline_parallel_size", "data_parallel_size", "enable_expert_parallel", "dp", "pp"):
        assert "inference.tp and inference.ep alone" in refusal(read_scenario, JOB, {f"inference.{name}": 2})
    assert "two spellings" in refusal(read_scenario, JOB | {"inference": theirs | {"tp": 2}})
    assert read_served(JOB, dotted | {"num_layers": 4, "tensor_parallel_size": 2})[1] == ["layout.tp"]


def test_the_names_in_an_export_mean_what_the_export_meant(cli):
    """The exports are checked against the frameworks themselves, so they say what each name means."""
    layout = {"tp": 2, "cp": 4, "ep": 8, "pp": 3, "sharding": "zero1", "cp_mode": "ring"}
    scenario = small(MLA, layout=layout, cluster__gpus=48, training__micro_batch=2, training__mtp_layers=1)
    Path("job.json").write_text(json.dumps(scenario.written))
    flags = re.findall(r"^ +--([\w-]+) ([^\s\\]+)", cli("export", "job.json", "--to", "megatron")[1], re.MULTILINE)
    known = [f"{name}={value}" for name, value in flags if aliases.our_key("", name)]
    known.remove("max-position-embeddings=4096")
    start = {"model": {"head_dim": 128, "dense_layers": 1}, "cluster": {"system": "h100", "gpus": 48}}
    back = planner.load(start, parse_settings([*known, "layout.sharding=zero1"]))
    assert len(known) > 20
    assert (back.model, back.layout, back.training) == (scenario.model, scenario.layout, scenario.training)


def test_a_later_layer_may_use_either_name_and_a_model_s_name_becomes_its_base(files):
    files({"a.toml": START + "[layout]\nep = 2", "b.toml": 'extends = "a.toml"\nexpert_model_parallel_size = 4'})
    assert [read_scenario("b.toml", more).layout.ep for more in ({}, {"layout.ep": 8})] == [4, 8]
    model = read_scenario(JOB | {"model": "qwen3-8b", "num_layers": 3}).model
    assert (model.layers, model.hidden) == (3, 4096)
    assert read_scenario(JOB, {"search.expert_parallel_degree.max": 4}).search.ep == {"max": 4}


def test_two_names_for_one_key_are_an_error():
    both = {"ep": 2, "expert_parallel_degree": 2}
    for call, *arguments in (
        (read_scenario, JOB | {"layout": both}),
        (read_scenario, JOB | {"search": both}),
        (read_scenario, JOB | {"phase": [{"layout": both}]}),
        (read_scenario, JOB | {"expert_model_parallel_size": 2, "parallelism": {"expert_parallel_degree": 2}}),
        (read_scenario, JOB, {"layout": {"ep": 2}, "expert_parallel_degree": 2}),
        (parse_settings, ["layout.expert_parallel_degree=2", "layout.ep=2"]),
        (grid.checked_axes, {"layout.ep": [2], "expert_parallel_degree": [4]}, {}, False),
    ):
        assert re.search(r"expert_parallel_degree.* two spellings of one key", refusal(call, *arguments))
    assert "given by both" in refusal(grid.checked_axes, {"layout.ep": [2]}, {"expert_parallel_degree": 4}, False)


def test_a_name_that_means_something_else_says_what_to_write():
    assert "dense_shard = this · cp" in refusal(read_scenario, JOB, {"parallelism.data_parallel_shard_degree": 8})
    assert "training.micro_batch" in refusal(read_scenario, JOB, {"training.local_batch_size": 8})
    assert "must be a whole number" in refusal(read_scenario, JOB | {"expert_tensor_parallel_size": None})
    assert "must be a whole number" in refusal(read_scenario, JOB, {"expert_parallel_degree": {}})
    assert "Did you mean training.micro_batch?" in refusal(read_scenario, JOB, {"layout.micro_batch_size": 2})


@pytest.mark.parametrize(
    ("texts", "overrides", "start"),
    [
        ({"a.toml": START + "layout.ep = 0"}, {}, "a.toml: layout.ep = 0: must be a whole"),
        ({"a.toml": START + "layout.ep = 7"}, {}, "a.toml: layout.ep = 7: must divide"),
        ({"a.toml": START + "layout.epp = 1"}, {}, "a.toml: layout.epp: unknown key"),
        ({"a.toml": START + "layout.ep = 4"}, {"layout.ep": 7}, "layout.ep = 7"),
        ({"a.toml": START + "expert_parallel_degree = 7"}, {}, "a.toml, at expert_parallel_degree: layout.ep = 7"),
        ({"a.toml": START + 'model = "qwen3-8b"'}, {}, "one-node, which a.toml extends: layout.ep = 8"),
        ({"a.toml": 'model = "qwen3-8b"'}, {"cluster.gpus": 8}, "a.toml: cluster.system is required"),
        ({"a.toml": 'extends = "b.toml"'}, {}, 'a.toml: extends = "b.toml": no such file'),
        ({"a.toml": 'extends = "b.toml"', "b.toml": "x ="}, {}, "b.toml: Invalid value"),
        (
            {"a.toml": 'extends = "b.toml"\nlayout.cp = 1', "b.toml": START + "layout.tp = 2.5"},
            {},
            "b.toml, which a.toml extends: layout.tp = 2.5",
        ),
        (
            {"a.toml": 'extends = "b.toml"', "b.toml": 'extends = "a.toml"'},
            {},
            "b.toml, which a.toml extends: extends: the files extend each other in a circle: a.toml > b.toml > a.toml",
        ),
        ({"a.toml": START + "[[phase]]\nlayout.ep = 0"}, {}, "phase 1: a.toml: layout.ep = 0"),
        ({"a.toml": START + "[[phase]]\nlayout.ep = 2"}, {"phase.1.layout.ep": 0}, "phase 1: layout.ep = 0"),
        (
            {
                "a.toml": START + 'cluster.system = "b.toml"',
                "b.toml": 'base = "c.toml"',
                "c.toml": 'base = "h100"\nsms = 1',
            },
            {},
            "c.toml: cluster.sms = 1",
        ),
        ({"a.toml": START, "b.toml": 'base = "h100"'}, {"cluster.system": "b.toml", "cluster.sms": 1}, "cluster.sms"),
        (
            {"a.toml": START + 'stack.name = "b.toml"', "b.toml": 'base = "custom"\ntuning = 1'},
            {},
            "b.toml: stack.tuning",
        ),
        (
            {"a.toml": START + 'model = {base = "b.toml", layers = 2}', "b.toml": 'base = "qwen3-8b"\nffn = -1'},
            {},
            "b.toml: model.ffn = -1",
        ),
    ],
    ids=range(17),
)
def test_an_error_starts_with_the_file_that_holds_the_key(files, texts, overrides, start):
    files(texts)
    assert refusal(planner.load, "a.toml", overrides).startswith(start)


def test_a_study_names_the_file_of_a_bad_value(files):
    study = '[[study.alternatives]]\nname = "a"\n[[study.alternatives]]\nname = "b"\nextends = "b.toml"'
    files({"s.toml": START + study, "b.toml": START + "layout.ep = 0"})
    assert refusal(planner.compare, "s.toml").startswith("b.toml, which s.toml extends: layout.ep = 0")


def test_layouts_that_are_easily_got_wrong():
    def mesh(model=MOE, **changes):
        found = run(model, **changes).to_dict()
        assert found["step"]["time_s"] > 0
        return [found["mesh"][key] for key in ("dp", "dense_shard", "expert_shard")]

    assert mesh(layout__ep=8) == [16, 16, 2]
    assert mesh(cluster__gpus=1) == [1, 1, 1]
    assert mesh(layout__ep=16, layout__cp=4, layout__tp=2) == [2, 8, 1]
    assert mesh(cluster__gpus=24, training__global_batch=48, layout__ep=4) == [24, 24, 6]
    assert small(MOE | {"layers": 61}, layout__pp=8).layout.stage_layers == (7, 8, 8, 8, 8, 8, 8, 6)
    assert any("longer than the model's context" in words for words in run(MOE | {"context_len": "2k"}).warnings)


def _aliases(line):
    return "a0: &a0 {x: 1}\n" + "".join(line.format(n=n + 1, last=f"*a{n}") for n in range(60))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "#" * (2**18 + 1), "larger than the limit of 256 KiB"),
        ("a.json", " " * (2**22 + 1), "larger than the limit of 4 MiB"),
        ("a.json", json.dumps({"a": [0] * 200_000}), "more than 200,000 values"),
        ("a.toml", "a" + ".a" * 100_000 + " = 1", "nested more than 32 deep"),
        ("a.toml", "a = " + "[" * 100_000, "nested more than 32 deep"),
        ("a.yaml", "a: " + "[" * 200, "line 1: nested more than 32 deep"),
        ("a.yaml", _aliases("a{n}: &a{n} [{last}, {last}]\n"), "more than 5,000 keys and values"),
        ("a.yaml", _aliases("a{n}: &a{n} {{<<: [{last}, {last}]}}\n"), "more than 5,000 keys and values"),
        ("a.toml", START + "model.layers = 2049", "from 1 to 2,048"),
        ("a.toml", START + "model.experts = 65537", "from 0 to 65,536"),
        ("a.toml", START + "cluster.gpus = 16777217", "from 1 to 16,777,216"),
        ("a.toml", START + 'training.global_batch = "4096M"', "microbatches, and the limit is 1,048,576"),
        ("a.toml", START + f"search.ep = {[1] * 1001}", "at most 1,000 values"),
        ("a.toml", START + "[[phase]]\n" * 33, "1 to 32 tables"),
    ],
    ids=range(14),
)
def test_a_file_past_a_limit_is_refused(files, name, text, message):
    files({name: text})
    assert re.match(f"{name}: .*{message}", refusal(planner.load, name))


def test_the_other_limits(files):
    files({f"{n}.toml": f'extends = "{n + 1}.toml"' for n in range(32)} | {"32.toml": START})
    files({f"h{n}.toml": f'base = "h{n + 1}.toml"' for n in range(40)} | {"r.jsonl": "{}\n" * 10_001})
    with Path("s.json").open("wb") as sparse:
        sparse.truncate(2**28 + 1)
    assert planner.load("2.toml").cluster.gpus == 8
    many = [{"name": str(n)} for n in range(9)]
    for message, call, *arguments in (
        ("limited to 32", planner.load, "1.toml"),
        ("limited to 32", planner.load, JOB, {"cluster.system": "h0.toml"}),
        ("nested more than 32 deep", parse_settings, ["a." * 5000 + "a=1"]),
        ("limited to 10,000 lines", read_runs, Path("r.jsonl")),
        ("limited to 100,000 lines", read_gemms, Path("g.csv"), "\n" * 100_001),
        ("limited to 200,000 lines", read_log, Path("a.log"), "\n" * 200_001),
        ("limit of 256 MiB", read_sweep, Path("s.json")),
        ("81 alternatives in all", read_study, [JOB | {"study": {"alternatives": many, "cases": many}}]),
        ("a trace is limited to 512 layers", timeline, small(MOE | {"layers": 513})),
        ("the limit is 100,000", timeline, small(**keys(training__global_batch=2**21))),
    ):
        assert message in refusal(call, *arguments)


def test_a_stored_sweep_may_be_saved_again_but_not_cut_short():
    stored = Path(__file__).with_name("sweep-format-1.json")
    Path("a.JSON").write_bytes(stored.read_text().encode("utf-16"))
    assert flattened(read_sweep(Path("a.JSON")).to_dict()) == flattened(json.loads(stored.read_text()))
    Path("b.json").write_bytes(stored.read_bytes()[:-99])
    assert re.match(r"b.json: is not whole JSON: .*line 1 column", refusal(read_sweep, Path("b.json")))
