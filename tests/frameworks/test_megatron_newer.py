"""Offload and the layers beyond plain attention, through Megatron's own parser and checks, and back from its dump."""

import pytest
import torch
from framework_plans import exported, plan
from launch_files import imported
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.models.hybrid import hybrid_layer_allocation
from megatron.core.transformer.experimental_attention_variant.dsa import is_dsa_skip_topk_layer
from megatron.training import arguments
from random_plans import NEWER_MODELS, launchable_job, newer_settings
from test_megatron_export import MEGATRON, ZERO1, gpu_libraries, parsed  # noqa: F401 - a fixture

from planner.studies.frameworks.limits import unsupported_parts
from planner.studies.frameworks.megatron.script import TARGET
from planner.studies.frameworks.script import chunk_layers
from planner.workload.legality import legal_job

SYMBOLS = {"mamba2": "M", "gqa": "*", "mlp": "-", "moe": "E", "latent moe": "E"}


@pytest.mark.parametrize("seed", range(24))
def test_megatron_builds_the_layers_of_a_random_plan_and_its_dump_imports(seed, monkeypatch, capsys, tmp_path):
    job = launchable_job("megatron", seed, newer_settings("megatron", NEWER_MODELS[seed % len(NEWER_MODELS)]))
    model, training, layout = job.scenario.model, job.scenario.training, job.scenario.layout
    if "mxfp8" in job.scenario.system.precisions:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (10, 0))
    args, config = parsed(TARGET.text(job, ""), monkeypatch)
    built, layers = config.model.transformer, range(model.layers)
    assert (built.num_layers, built.virtual_pipeline_model_parallel_size or 1) == (model.layers, layout.vpp)
    if model.mixers_alone:
        pattern = hybrid_layer_allocation.parse_hybrid_pattern(args.hybrid_layer_pattern)
        chunks = ["".join(SYMBOLS[model.layer_types[at][0]] for at in chunk) for chunk in chunk_layers(job)]
        assert (pattern.main_pattern.split("|"), pattern.mtp_num_depths) == (chunks, training.mtp_layers)
    elif model.linear_heads:
        assert variants.get_linear_attention_pattern(built) == [model.mixer_letter(at) == "L" for at in layers]
    sharing = (built.dsa_indexer_skip_topk_offset, built.dsa_indexer_topk_freq)
    assert [is_dsa_skip_topk_layer(at + 1, *sharing) for at in layers] == list(map(model.shares_indexer, layers))

    capsys.readouterr()
    arguments._print_args("arguments", args)
    run = imported(tmp_path, {"log": capsys.readouterr().out}, {"cluster.system": job.scenario.cluster.system})
    ours = run.scenario
    assert (ours.model.layer_types, ours.model.name) == (model.layer_types, model.name)
    assert (ours.layout.stage_layers, ours.training.offload) == (layout.stage_layers, training.offload)
    assert not training.offload or ours.training.offload_fraction == training.offload_fraction
    assert not model.index_heads or ours.training.indexer_loss == training.indexer_loss


def test_it_offloads_the_plans_shares(monkeypatch):
    settings = ZERO1 + "training.offload=optimizer,activations training.offload_fraction=0.25 training.precision=fp8"
    script, job = exported(plan("llama-3.1-8b", settings + " training.recompute=none"), "megatron")
    config = parsed(script, monkeypatch)[1]
    assert job.scenario.training.offload == ("optimizer", "activations")
    assert (config.optimizer.optimizer_cpu_offload, config.optimizer.optimizer_offload_fraction) == (True, 0.25)
    assert (config.model.transformer.cpu_offloading, config.model.transformer.cpu_offloading_num_layers) == (True, 8)


ACTIVATIONS = ZERO1 + "training.offload=activations training.offload_fraction=0.5 training.recompute=none "


@pytest.mark.parametrize(
    ("key", "model", "settings", "refusal"),
    [
        ("layout.pp", "llama-3.1-8b", ACTIVATIONS + "layout.pp=2", "Pipeline parallelism with CPU offloading"),
        ("training.recompute", "llama-3.1-8b", ACTIVATIONS + "training.recompute=full", "recomputation is enabled"),
        ("stack.cuda_graphs", "llama-3.1-8b", ACTIVATIONS + "stack.cuda_graphs=partial", "CPU offloading"),
        ("layout.cp", "qwen3.5-27b", ZERO1 + "layout.tp=4 layout.cp=8", "linear_num_key_heads"),
        ("layout.tp", "deepseek-v4-flash", ZERO1 + "layout.tp=2", "TP size 1"),
        ("training.indexer_loss", "deepseek-v4-flash", ZERO1 + "training.indexer_loss=dense", "SM90"),
        (
            "stack.ep_overlap",
            "deepseek-v4-flash",
            ZERO1 + "layout.pp=2 layout.vpp=2 layout.ep=8 stack.ep_overlap=true",
            "mHC pipeline",
        ),
        ("model.attention_gate", "deepseek-v2-lite", MEGATRON + "model.attention_gate=true", "not supported for MLA"),
    ],
)
def test_megatron_refuses_what_we_say_it_cannot_express(key, model, settings, refusal, monkeypatch):
    job = legal_job(plan(model, settings))
    assert [part.key for part in unsupported_parts(job, "megatron")] == [key]
    with pytest.raises((AssertionError, ValueError, NotImplementedError), match=refusal):
        parsed(TARGET.text(job, ""), monkeypatch)
