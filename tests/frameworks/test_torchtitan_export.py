"""The torchtitan recipe, through its own parser, mesh class, model definitions and sharding."""

import ast
import runpy
import sys
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from framework_plans import exported, plan
from oracle_sharding import fake_world
from random_plans import launchable_job, newer_settings
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan import train
from torchtitan.components import metrics, quantization
from torchtitan.config import ConfigManager
from torchtitan.distributed import ParallelDims, parallel_dims
from torchtitan.distributed import utils as distributed
from torchtitan.distributed.flex_shard import dist_muon

import planner
from planner.studies.frameworks.limits import unsupported_parts
from planner.studies.frameworks.script import chunk_layers
from planner.studies.frameworks.torchtitan.flavors import shipped_flavors
from planner.studies.frameworks.torchtitan.script import TARGET
from planner.workload.blocks import Blocks
from planner.workload.graph_capacity import allocated_load
from planner.workload.legality import legal_job

TITAN = "stack.name=torchtitan stack.attention=flex "
DUALPIPE_V = "stack.name=torchtitan stack.attention=flash3 layout.schedule=dualpipe-v "
PLANS = [
    ("composer-2.5", ""),
    ("one-node", "layout.mesh=shared cluster.gpus=16 optimizer.name=adamw"),
    ("deepseek-v2-lite", TITAN + "layout.ep=8 training.mtp_layers=1 stack.dispatcher=hybridep stack.cuda_graphs=full"),
    ("qwen3-30b-a3b", TITAN + "layout.tp=2 layout.cp=2 layout.ep=4 layout.pp=2 layout.vpp=2 layout.dense_shard=4"),
    ("gpt-oss-20b", TITAN + "layout.tp=2 layout.etp=2 training.recompute=per-op optimizer.state_dtype=bf16"),
    (
        "llama-3.1-8b",
        TITAN + "layout.pp=4 layout.schedule=zero-bubble layout.stage_layers=[0,12,11,9] training.precision=fp8",
    ),
    ("qwen3-30b-a3b", DUALPIPE_V + "layout.pp=2 layout.ep=4"),
]


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    """Meshes go on the CPU. DeepEP, the quantisers and Muon's buffers need a GPU, so stand-ins take them."""
    monkeypatch.setattr(parallel_dims, "device_type", "cpu")
    for module in ("deepep", "deepep.deepep", "deepep.hybridep"):
        monkeypatch.setitem(sys.modules, f"torchtitan.distributed.{module}", MagicMock())
    for needs_gpus in ("_validate_parameter_storage", "_validate_plan_across_ranks"):
        monkeypatch.setattr(dist_muon.DistMuon, needs_gpus, MagicMock())
    monkeypatch.setattr(dist_muon, "_BucketedRedistributionRuntime", MagicMock())
    skipped = SimpleNamespace(convert=lambda model: model)
    monkeypatch.setattr(quantization.QuantizationConverter.Config, "build", lambda _: skipped)


@pytest.fixture
def parse(monkeypatch, tmp_path):
    """Runs a recipe as torchrun would, up to the config that torchtitan's parser gives its trainer."""

    def run(text, *flags):
        found, recipe = [], tmp_path / "recipe.py"
        recipe.write_text(text)
        monkeypatch.setattr(train, "main", lambda: found.append(ConfigManager().parse_args()))
        monkeypatch.setattr(sys, "argv", [str(recipe), *flags])
        runpy.run_path(str(recipe), run_name="__main__")
        return found[0]

    return run


def meta_model(config):
    config.model_spec.model.update_from_config(config=config)
    with torch.device("meta"):
        return config.model_spec.model.build()


@contextmanager
def sharded(config, gpus, rank=0):
    """The steps of torchtitan's trainer, as far as a sharded model: (its parts on this rank, the mesh class)."""
    _clear_sharding_prop_cache()  # it holds the meshes of earlier worlds
    if torch.__version__ < "2.14":  # its default backend needs a newer FSDP
        config.parallelism.spmd_backend = "full_dtensor"
    with fake_world(gpus, rank):
        dims, spec = ParallelDims.from_config(config.parallelism, gpus), config.model_spec
        dims.build_mesh()
        distributed.set_spmd_backend(config.parallelism.spmd_backend)
        given = {"parallel_dims": dims, "training": config.training, "parallelism": config.parallelism}
        given |= {"compile_config": config.compile, "ac_config": config.activation_checkpoint, "dump_folder": ""}
        if dims.pp_enabled:
            given |= {"device": torch.device("cpu"), "model_config": spec.model, "parallelize_fn": spec.parallelize_fn}
            yield spec.pipelining_fn(meta_model(config), loss_fn=None, **given)[1], dims
        else:
            yield [spec.parallelize_fn(meta_model(config), **given)], dims


def hybridep_function(name):
    """One function of torchtitan's HybridEP module, which as a whole needs PyTorch 2.14."""
    module = ast.parse((Path(distributed.__file__).parent / "deepep/hybridep.py").read_text())
    [function] = [node for node in module.body if getattr(node, "name", None) == name]
    names = {}
    exec(ast.unparse(function), names)
    return names[name]


def test_the_version_is_the_one_named():
    assert version("torchtitan") == TARGET.version


@pytest.mark.parametrize("model", shipped_flavors())
def test_each_flavor_has_our_parameter_count(model, parse):
    scenario = plan(model, TITAN)
    built = meta_model(parse(TARGET.text(legal_job(scenario), "")))
    assert sum(weight.numel() for weight in built.parameters()) == planner.simulate(scenario).model.total_params


@pytest.mark.parametrize(("source", "settings"), PLANS)
def test_its_mesh_class_builds_our_groups(source, settings, parse):
    text, job = exported(plan(source, settings), "torchtitan")
    config, gpus = parse(text), job.mesh.gpus
    axes = {"pp": "pp", "tp": "tp", "cp": "cp", "dp": "batch", "dense_replicas": "dp_replicate"}
    if job.scenario.layout.ep > 1:
        axes |= {"ep": "ep", "expert_shard": "efsdp", "expert_replicas": "dp_replicate"}
    for rank in (0, gpus // 3, gpus - 1):
        with fake_world(gpus, rank):
            dims = ParallelDims.from_config(config.parallelism, gpus)
            dims.build_mesh()
            theirs = {axis: dims._single_axis_meshes[name].mesh.tolist() for axis, name in axes.items()}
            theirs["dense_shard"] = dims._global_meshes["dense"]["dp_shard", "cp"].mesh.flatten().tolist()
        assert theirs == {axis: job.mesh.groups[axis].members(rank) for axis in theirs}
    training, passes = config.training, config.training.global_batch_size // job.mesh.size("dp")
    micro_batch = config.parallelism.pipeline_parallel_microbatch_size if dims.pp_enabled else training.local_batch_size
    assert (training.seq_len, passes // micro_batch) == (job.scenario.training.seq_len, job.microbatches)


@pytest.mark.parametrize(("source", "settings"), PLANS)
def test_its_first_rank_stores_what_we_count(source, settings, parse):
    text, job = exported(plan(source, settings), "torchtitan")
    config = parse(text)
    with sharded(config, job.mesh.gpus) as (parts, _):
        theirs = sum(weight.to_local().numel() for part in parts for weight in part.parameters())
        if source != "composer-2.5":  # planning its Muon takes minutes; a smaller model tests that below
            config.optimizer.build(model_parts=parts)
    chunks = [Blocks(job).chunks[chunk] for chunk in job.schedule.owned_chunks(0)]
    assert theirs == sum(unit.stored for chunk in chunks for block in chunk for unit in block.weight_groups)


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_it_lays_dualpipe_vs_chunks_in_our_v(stage, parse):
    text, job = exported(plan("llama-3.1-8b", DUALPIPE_V + "layout.pp=4"), "torchtitan")
    assert job.schedule.name == "dualpipe-v"
    with sharded(parse(text), job.mesh.gpus, rank=8 * stage) as (parts, _):
        theirs = [[int(layer) for layer in part.layers] for part in parts]
    assert theirs == [list(chunk_layers(job)[chunk]) for chunk in job.schedule.owned_chunks(stage)]


def test_it_saves_dualpipe_vs_metrics_from_a_stage_with_no_loss_and_the_export_says_so():
    job = legal_job(plan("llama-3.1-8b", DUALPIPE_V + "layout.pp=4"))
    dims = SimpleNamespace(pp_enabled=True, world_size=32, pp=4)
    assert metrics._get_metrics_rank(parallel_dims=dims, pp_schedule="DualPipeV") == 24
    assert any("loss on rank 0" in note for note in TARGET.notes(job))


def test_flags_override_the_recipe(parse):
    text, _ = exported(plan("qwen3-0.6b", TITAN + "training.tokens=1B"), "torchtitan")
    assert parse(text).training.steps == 1908  # 1e9 / (128 · 4096), rounded up
    assert parse(text, "--training.steps", "7").training.steps == 7


@pytest.mark.parametrize(
    ("key", "model", "settings", "refusal"),
    [
        ("layout.tp", "qwen3-30b-a3b", "layout.tp=8 layout.ep=8", "n_kv_heads"),
        ("layout.pp", "qwen3-0.6b", "layout.pp=2", "tying"),
        ("layout.schedule", "llama-3.1-8b", "layout.pp=8 training.global_batch=16", "number of stages"),
        ("layout.schedule", "llama-3.1-8b", "layout.pp=2 layout.vpp=2 training.global_batch=80", "rounds"),
        ("training.mtp_layers", "deepseek-v2-lite", "layout.cp=2 training.mtp_layers=1", "context parallelism"),
        ("stack.cuda_graphs", "deepseek-v2-lite", "layout.ep=8 stack.cuda_graphs=full", "CUDA graphs|capacity"),
        ("layout.cp", "moonlight-16b-a3b", "layout.ep=8 layout.cp=2 optimizer.name=muon", "declares no axis"),
        (
            "layout.expert_shard",
            "moonlight-16b-a3b",
            "cluster.gpus=128 layout.ep=8 optimizer.name=muon",
            "cannot redistribute",
        ),
    ],
)
def test_torchtitan_refuses_what_we_say_it_cannot_express(key, model, settings, refusal, parse):
    job = legal_job(plan(model, TITAN + settings))
    assert [part.key for part in unsupported_parts(job, "torchtitan")] == [key]
    with pytest.raises(Exception, match=refusal):
        config = parse(TARGET.text(job, ""))
        with sharded(config, job.mesh.gpus) as (parts, _):
            config.optimizer.build(model_parts=parts)


def test_its_muon_takes_the_sharded_model(parse):
    text, job = exported(
        plan("one-node", "optimizer.ns_steps=7 cluster.gpus=128 training.global_batch=512"), "torchtitan"
    )
    config = parse(text)
    with sharded(config, job.mesh.gpus) as (parts, _):
        muon = config.optimizer.build(model_parts=parts).optimizers[0]
    assert (type(muon).__name__, muon.param_groups[0]["ns_steps"]) == ("DistMuon", 7)


@pytest.mark.parametrize("seed", range(8))
def test_torchtitan_shards_a_random_plan_that_has_no_obstacle(seed, parse):
    job = launchable_job("torchtitan", seed)
    config = parse(TARGET.text(job, ""))
    with sharded(config, job.mesh.gpus) as (parts, _):
        if job.scenario.model.tied_embeddings:  # as torchtitan does when it fills the weights
            parts[0].tok_embeddings.weight = parts[0].lm_head.weight
        theirs = sum(weight.to_local().numel() for part in parts for weight in part.parameters())
        config.optimizer.build(model_parts=parts)
    chunks = [Blocks(job).chunks[chunk] for chunk in job.schedule.owned_chunks(0)]
    assert theirs == sum(unit.stored for chunk in chunks for block in chunk for unit in block.weight_groups)


@pytest.mark.parametrize("settings", ["layout.ep=4", "layout.ep=32", "layout.ep=16 training.capacity_factor=1.25"])
def test_its_graphed_experts_have_the_rows_that_we_count(settings, parse):
    job = legal_job(plan("qwen3-30b-a3b", f"{TITAN} stack.dispatcher=hybridep stack.cuda_graphs=full {settings}"))
    dispatcher = parse(TARGET.text(job, "")).model_spec.model.layers[0].moe.routed_experts.token_dispatcher
    tokens, ep, top_k = 4096, job.scenario.layout.ep, 8
    rows_of = hybridep_function("_num_permuted_tokens_for_non_blocking")
    rows = rows_of(tokens, ep, 128 // ep, top_k, dispatcher.non_blocking_capacity_factor)
    assert rows == allocated_load(job.scenario) * tokens * top_k


@pytest.mark.parametrize(
    ("model", "targets", "fewer"),
    [
        ("deepseek-v2-lite", "attention,mlp", 27 * (2048 + 576)),  # the latent's down-projection has none
        ("moonlight-16b-a3b", "mlp", 0),
        ("llama-3.1-8b", "attention,mlp", 32 * 2 * 4096),  # k and v use the A matrix of q
        ("gpt-oss-20b", "attention", 24 * 2 * 2880),
    ],
)
def test_its_lora_trains_our_adapters_and_nothing_else(model, targets, fewer, parse):
    settings = (
        f"{TITAN} cluster.gpus=1 training.lora_rank=16 training.lora_targets={targets} training.frozen_dtype=fp32"
    )
    job = legal_job(plan(model, settings))
    assert not unsupported_parts(job, "torchtitan")
    built = meta_model(parse(TARGET.text(job, "")))
    theirs = sum(weight.numel() for weight in built.parameters() if weight.requires_grad)
    ours = sum(unit.stored for block in Blocks(job).chunks[0] for unit in block.weight_groups)
    assert theirs == ours - 16 * fewer


@pytest.mark.parametrize("seed", range(8))
def test_torchtitan_shards_a_random_plan_with_lora_or_offload(seed, parse):
    job = launchable_job("torchtitan", seed, newer_settings("torchtitan"))
    training, config = job.scenario.training, parse(TARGET.text(job, ""))
    assert config.training.enable_cpu_offload == bool(training.offload)
    with sharded(config, job.mesh.gpus) as (parts, _):
        trained = [name for part in parts for name, weight in part.named_parameters() if weight.requires_grad]
        config.optimizer.build(model_parts=parts)
    assert {"lora_" in name for name in trained} == {bool(training.lora_rank)}
