"""Random legal plans on a framework's own stack, for the tests of its limits and of its export."""

import random

from planner.files.errors import ScenarioError
from planner.spec.loading.scenario import changed, read_scenario
from planner.studies.frameworks.launchable import as_launched, base_for
from planner.studies.frameworks.limits import FRAMEWORKS
from planner.workload.legality import legal_job

NO_LAYOUT = {
    "model": "qwen3-30b-a3b",
    "cluster": {"system": "h100", "gpus": 32},
    "training": {"seq_len": 1024, "global_batch": 96},
}
SETTINGS = {
    "model": ["moonlight-16b-a3b", "deepseek-v2-lite", "qwen3-30b-a3b", "gpt-oss-20b", "llama-3.1-8b", "qwen3-0.6b"],
    "cluster.system": ["a100-80gb", "h100", "b300", "gb300"],
    "training.precision": ["bf16", "bf16", "fp16", "fp8", "fp8-block", "mxfp8", "nvfp4"],
    "training.mtp_layers": [0, 0, 0, 1, 2],
    "training.capacity_factor": ["auto", "auto", "auto", 1.0, 2.0],
    "training.document_len": ["auto", "auto", 256],
    "optimizer.name": ["adamw", "adamw", "muon"],
    "optimizer.state_dtype": ["fp32", "fp32", "bf16"],
    "optimizer.master_dtype": ["fp32", "fp32", "fp32", "bf16"],
    "optimizer.per_head": [True, False],
    "stack.name": ["custom", "megatron", "torchtitan"],
    "stack.attention": ["cudnn", "cudnn", "flash2", "unfused"],
    "stack.dispatcher": ["all-to-all", "deepep", "hybridep"],
    "stack.loss": ["fused", "chunked", "full"],
    "stack.cuda_graphs": ["none", "none", "partial", "full"],
    "stack.ep_overlap": [False, True],
    "stack.tp_overlap": [False, True],
    "stack.dp_overlap": [True, True, False],
    "stack.fused_moe": [False, True],
    "stack.paged_stash": [False, False, True],
    "stack.grad_dtype": ["fp32", "bf16"],
    "stack.gather_dtype": ["bf16", "bf16", "fp8"],
}
LAYOUTS = {
    "layout.tp": [1, 1, 2, 8],
    "layout.cp": [1, 1, 2],
    "layout.pp": [1, 1, 2, 4],
    "layout.vpp": ["auto", "auto", 2],
    "layout.ep": [1, 1, 4, 8],
    "layout.etp": [1, 1, 1, 2],
    "layout.sharding": ["fsdp", "fsdp", "zero1", "zero1", "ddp", "zero2"],
    "layout.schedule": ["auto", "auto", "auto", "gpipe", "zero-bubble"],
    "layout.dense_shard": ["auto", "auto", "auto", 4],
    "layout.cp_mode": ["all-gather", "all-gather", "ring", "all-to-all"],
    "layout.sequence_parallel": [True, True, True, False],
    "layout.reshard_after_forward": ["auto", "auto", True, False],
    "training.micro_batch": [1, 1, 3],
    "training.recompute": ["none", "full", "full", "per-op", "attention,mlp", "moe", "layernorm,moe_act,mla_up_proj"],
    "training.recompute_layers": ["auto", "auto", "auto", 2],
}
LAYOUTS_FOR_A_BASE = 40
# Laid over the two tables above, for fine-tuning, offload, AMD and the layers beyond plain attention.
NEWER_SETTINGS = {
    "cluster.system": ["h100", "b300", "mi300x", "mi355x"],
    "training.precision": ["bf16", "bf16", "fp8"],
    "optimizer.name": ["adamw", "adamw", "adamw", "muon"],
    "training.document_len": [256],
    "training.document_sigma": [0, 1],
    "training.indexer_loss": ["sparse", "dense", "none"],
    "training.offload": ["none", "none", "optimizer", "activations", "optimizer,weights", "optimizer,activations"],
    "training.offload_fraction": [1, 0.5],
}
NEWER_MODELS = [
    *("qwen3-30b-a3b", "qwen3-next-80b-a3b", "qwen3.5-27b", "nemotron-h-56b", "nemotron-3-nano-30b-a3b"),
    *("nemotron-3-super-120b-a12b", "deepseek-v4-flash", "glm-5.2"),
]
LORA = {
    "training.lora_rank": ["auto", 16, 16],
    "training.lora_targets": ["attention", "attention,mlp", "attention,mlp,experts"],
    "training.frozen_dtype": ["bf16", "fp32", "fp8"],
}


def newer_settings(to, model=None):
    """Megatron has those layers and no LoRA, and torchtitan the reverse."""
    models = {} if to == "torchtitan" else {"model": [model] if model else NEWER_MODELS}
    return NEWER_SETTINGS | models | ({} if to == "megatron" else LORA)


def pick(choices, generator):
    return {key: generator.choice(values) for key, values in choices.items()}


def random_base(to, generator, more=None):
    while True:
        settings = pick(SETTINGS | (more or {}), generator)
        try:
            legal_job(read_scenario(NO_LAYOUT, settings))
        except ScenarioError:
            continue
        scenario = read_scenario(NO_LAYOUT, settings)
        if not list(FRAMEWORKS[to].model_limits(scenario)):
            return base_for(scenario, to).scenario


def random_jobs(scenario, generator, tries=LAYOUTS_FOR_A_BASE):
    for _ in range(tries):
        try:
            yield legal_job(changed(scenario, pick(LAYOUTS, generator)))
        except ScenarioError:
            continue


def launchable_job(to, seed, more=None):
    """A job for which the planner knows no obstacle on the target `to`."""
    generator = random.Random(seed)
    while True:
        for job in random_jobs(random_base(to, generator, more), generator):
            if launched := as_launched(job, to):
                return launched
