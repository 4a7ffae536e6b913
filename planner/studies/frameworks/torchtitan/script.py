"""A plan as a torchtitan recipe. Precision, dispatcher, loss and Muon have no flags, so the recipe is Python."""

import json
from collections.abc import Iterator

from planner.mesh.job import Job
from planner.studies.frameworks.script import ExportTarget, common_notes, how_to_launch, named, stages
from planner.studies.frameworks.torchtitan.limits import KIMI, Flavor, flavor
from planner.studies.frameworks.unsupported import torch_schedule

FILENAME = "launch_torchtitan.py"
CHECKPOINTS = {"full": "checkpointing.FullAC.Config()", "per-op": "checkpointing.SelectiveAC.Config()"}
QUANTISED = '["attention", "feed_forward", "shared_experts"]'
CONVERTERS = {
    "fp8": [("Float8Linear", 'filter_fqns=["lm_head", "router.gate"]'), ("Float8GroupedExperts", "")],
    "mxfp8": [("MXFP8Linear", f"fqns={QUANTISED}"), ("MXFP8GroupedExperts", "pad_multiple=128")],
    "nvfp4": [("NVFP4Linear", f"fqns={QUANTISED}")],
}
UNKNOWN = Flavor("llama3", "", "llama3_8b")

RECIPE = """\
{comments}
import sys
from dataclasses import replace

from torchtitan.components import loss, optimizer, quantization
from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
from torchtitan.distributed import activation_checkpoint as checkpointing
from torchtitan.models import {packages}
from torchtitan.models.{package} import config_registry


def model():
{model}
    return spec


def plan():
    # The shipped config lends its data, tokenizer and learning rate.
    config = config_registry.{config}()
{plan}
    return config


if __name__ == "__main__":
    from torchtitan.train import main

    sys.argv[1:1] = ["--module", "__main__", "--config", "plan"]
    main()
"""

TEXT_MODEL = """\
# The plan is for the text model, which is DeepSeek V3's with no vision tower.
parts = "dim vocab_size tok_embeddings layers norm lm_head".split()
text = {part: getattr(spec.model, part) for part in parts}
text = deepseek_v3.DeepSeekV3Model.Config(**text)
spec = replace(deepseek_v3.model_registry("debugmodel"), model=text)
spec.flavor = %s"""


def _call(name: str, arguments: dict[str, object], first: str = "") -> list[str]:
    """Text values are code; None leaves an argument out."""
    given = [first] * bool(first) + [f"{key}={value}" for key, value in arguments.items() if value is not None]
    return [f"{name}(", *(f"    {line}" for argument in given for line in f"{argument},".split("\n")), ")"]


def _converters(job: Job) -> str | None:
    kinds = CONVERTERS.get(job.scenario.training.precision, [])[: 2 if job.scenario.model.experts else 1]
    compiled = f"model_compile_enabled={job.scenario.stack.compile}"
    lines = [
        f"    {line}"
        for kind, argument in kinds
        for line in (
            f"quantization.{kind}Converter.Config(",
            *(f"    {word}," for word in (argument, compiled) if word),
            "),",
        )
    ]
    return "\n".join(["[", *lines, "]"]) if lines else None


def _model(job: Job, found: Flavor) -> list[str]:
    layout, training, stack = job.scenario.layout, job.scenario.training, job.scenario.stack
    dispatcher = "standard" if layout.ep == 1 or stack.dispatcher == "all-to-all" else stack.dispatcher
    arguments: dict[str, object] = {
        "attn_backend": '"flex"' if stack.attention == "flex" else '"varlen"',
        "moe_comm_backend": json.dumps(dispatcher) if job.scenario.model.experts else None,
        "num_mtp_layers": training.mtp_layers or None,
        "converters": _converters(job),
    }
    if not found.name:
        lines = ['raise NotImplementedError("Name your own model below, and delete this line.")']
        lines += _call("spec = your_package.model_registry", arguments, '"your flavor"')
    else:
        lines = _call(f"spec = {found.package}.model_registry", arguments, json.dumps(found.name))
    if found.package == KIMI:
        lines += (TEXT_MODEL % json.dumps(found.name)).split("\n")
    lines += [
        f"for layer in {'spec.model.layers + spec.model.mtp_layers' if training.mtp_layers else 'spec.model.layers'}:",
        f"    layer.attention.rope = replace(layer.attention.rope, max_seq_len={training.seq_len})",
    ]
    if stack.cuda_graphs == "full" and layout.ep > 1:
        lines += [
            "    if layer.moe:  # a CUDA graph needs buffers of the worst-case size",
            "        layer.moe.routed_experts.token_dispatcher.non_blocking_capacity_factor = 1.0",
        ]
    return lines


def _stages(job: Job) -> str:
    parts = [[f'*(f"layers.{{n}}" for n in range({r.start}, {r.stop}))'] * bool(r) for r in stages(job)]
    parts[0].insert(0, '"tok_embeddings"')
    parts[-1] += ['"norm"', '"lm_head"']
    return "\n".join(["[", *(f"    [{', '.join(part)}]," for part in parts), "]"])


def _parallelism(job: Job) -> list[str]:
    layout, piped = job.scenario.layout, job.scenario.layout.pp > 1
    usual = layout.reshard_after_forward != piped
    reshard = "default" if usual else "always" if layout.reshard_after_forward else "never"
    arguments: dict[str, object] = {
        "data_parallel_replicate_degree": job.mesh.size("dense_replicas"),
        "data_parallel_shard_degree": job.mesh.size("dense_shard") // layout.cp,
        "context_parallel_degree": layout.cp,
        "tensor_parallel_degree": layout.tp,
        "expert_parallel_degree": layout.ep,
        "pipeline_parallel_degree": layout.pp,
        "enable_sequence_parallel": layout.sequence_parallel,
        "fsdp_reshard_after_forward": json.dumps(reshard),
    }
    if piped:
        arguments["pipeline_parallel_schedule"] = json.dumps(torch_schedule(job))
        arguments["pipeline_parallel_microbatch_size"] = job.scenario.training.micro_batch
        arguments["module_fqns_per_model_part"] = _stages(job)
    return _call("config.parallelism = ParallelismConfig", arguments)


def _training(job: Job) -> list[str]:
    layout, training, stack = job.scenario.layout, job.scenario.training, job.scenario.stack
    batches: dict[str, object] = {
        "seq_len": training.seq_len,
        "local_batch_size": training.micro_batch * (job.flush if layout.pp > 1 else 1),
        "global_batch_size": training.global_batch,
        "steps": training.steps or "config.training.steps",
        "dtype": '"float32"' if job.scenario.optimizer.master_dtype == "fp32" else '"bfloat16"',
        "mixed_precision_param": '"bfloat16"',
        "mixed_precision_reduce": '"float32"',
        "disable_cuda_graphs": stack.cuda_graphs == "none",
    }
    components = ["model"] * stack.compile + ["loss"] * (stack.loss == "fused" or stack.compile)
    compiling: dict[str, object] = {
        "enable": bool(components),
        "components": json.dumps(components[: 1 if stack.loss == "full" else 2]),
        "enable_async_tensor_parallel": stack.tp_overlap and layout.tp > 1 and layout.sequence_parallel,
    }
    checkpoint = CHECKPOINTS.get(training.recompute) if training.recompute_layers != 0 else None
    return [
        *_call("config.training = TrainingConfig", batches),
        *_call("config.compile = CompileConfig", compiling),
        f"config.activation_checkpoint = {checkpoint}",
    ]


def _loss(job: Job) -> list[str]:
    kind = "deepseek_v3.mtp.MTPLoss" if job.scenario.training.mtp_layers else "loss.CrossEntropyLoss"
    lines = ["vocab = config.model_spec.model.vocab_size", f"config.loss = {kind}.Config(global_vocab_size=vocab)"]
    if job.scenario.stack.loss == "chunked":
        lines.append("config.loss = loss.ChunkedLossWrapper.Config(loss_fn=config.loss)")
    return lines


def _optimizer(job: Job, found: Flavor) -> list[str]:
    settings, first = job.scenario.optimizer, "config.optimizer.param_groups[0].optimizer_kwargs"
    if settings.name == "muon":
        return [f'{first}["ns_steps"] = {settings.ns_steps}  # Muon']
    lines = [f'lr = {first}["lr"]', "config.optimizer = optimizer.default_adamw(lr=lr)"]
    if settings.state_dtype == "bf16" and settings.master_dtype == "fp32":
        lines.append('config.optimizer.implementation = "fused_opt_states_bf16"')
    if found.package == KIMI:
        lines.append("# Kimi's own config class refuses TP and PP, which only its Muon cannot take.")
        lines.append("config = Trainer.Config(**{f.name: getattr(config, f.name) for f in fields(config)})")
    return lines


def _text(job: Job, comments: str) -> str:
    found = flavor(job.scenario.model) or UNKNOWN
    plan = [*_optimizer(job, found), "config.model_spec = model()", *_parallelism(job), *_training(job), *_loss(job)]
    text = RECIPE.format(
        comments=comments + how_to_launch(job, FILENAME),
        packages=f"deepseek_v3, {KIMI}" if found.package == KIMI else found.package,
        package=found.package,
        config=found.config,
        model="\n".join(f"    {line}" for line in _model(job, found)),
        plan="\n".join(f"    {line}" for line in plan),
    )
    if found.package == KIMI and job.scenario.optimizer.name != "muon":
        text = text.replace("\nfrom dataclasses import replace", "\nfrom dataclasses import fields, replace")
        text = text.replace(
            "import config_registry\n", "import config_registry\nfrom torchtitan.trainer import Trainer\n"
        )
    return text


def _notes(job: Job) -> Iterator[str]:
    model, layout, training = job.scenario.model, job.scenario.layout, job.scenario.training
    found = flavor(model) or UNKNOWN
    lent = "Data, tokenizer, learning rate" + (" and checkpoints" if training.tokens else ", steps and checkpoints")
    yield f"{lent} are those of torchtitan's {found.config}. Flags after the file's name override them."
    yield "Use PyTorch 2.14: on 2.13, torchtitan's default spmd_backend cannot shard the model."
    yield "RoPE tables are sized for this sequence length; their base and scaling stay torchtitan's."
    yield from common_notes(job, "add --debug.moe_force_load_balance")
    if training.document_len:
        yield f"{named(job, 'training.document_len')} describes your data: torchtitan always masks by document."
    if job.scenario.optimizer.name == "muon":
        yield f"{named(job, 'optimizer.in_flight optimizer.layers_per_task')}: its Muon has its own buckets."
    if job.scenario.stack.attention == "flex" and "fp8" in job.scenario.system.precisions:
        yield 'attn_backend="flex_flash" may be much faster on this GPU; the planner has no curve for it.'
    if model.latent and layout.cp > 1:
        yield "Its CP gathers whole keys and values, where the estimate gathers MLA's smaller latents."


TARGET = ExportTarget("torchtitan", "0.3.0", FILENAME, _text, _notes)
