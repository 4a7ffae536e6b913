"""A plan as a torchtitan recipe. Precision, dispatcher, loss and Muon have no flags, so the recipe is Python.

Most functions here return pieces of that Python, as lists of statements.
"""

import json
from collections.abc import Iterator
from textwrap import indent
from typing import NamedTuple

from planner.mesh.job import Job
from planner.studies.frameworks.keys import with_values
from planner.studies.frameworks.pytorch.limits import torch_schedule
from planner.studies.frameworks.script import ExportTarget, chunk_layers, common_notes, how_to_launch
from planner.studies.frameworks.torchtitan import template
from planner.studies.frameworks.torchtitan.finetuning import lora_modules
from planner.studies.frameworks.torchtitan.flavors import DEEPSEEK_PACKAGE, KIMI_PACKAGE, Flavor, flavor_of
from planner.studies.frameworks.torchtitan.settings import uses_async_tp
from planner.workload.graph_capacity import graphs_experts, rank_capacity
from planner.workload.imbalance import max_imbalance


class QuantizationConverter(NamedTuple):
    """A `<kind>Converter` of `torchtitan.components.quantization`, and its own arguments as code."""

    kind: str
    arguments: tuple[str, ...] = ()


FILENAME = "launch_torchtitan.py"
INDENT = "    "
# For a model that torchtitan lacks: the user writes it, and Llama's config lends the rest.
USERS_OWN_MODEL = Flavor(package="llama3", name="", config="llama3_8b")
TORCH_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
DISPATCHERS = {"all-to-all": "standard", "deepep": "deepep", "hybridep": "hybridep"}
CHECKPOINTING = {"full": "checkpointing.FullAC.Config()", "per-op": "checkpointing.SelectiveAC.Config()"}
QUANTIZED_MODULES = 'fqns=["attention", "feed_forward", "shared_experts"]'
LINEAR_CONVERTERS = {
    "fp8": QuantizationConverter("Float8Linear", ('filter_fqns=["lm_head", "router.gate"]',)),
    "mxfp8": QuantizationConverter("MXFP8Linear", (QUANTIZED_MODULES,)),
    "nvfp4": QuantizationConverter("NVFP4Linear", (QUANTIZED_MODULES,)),
}
EXPERT_CONVERTERS = {
    "fp8": QuantizationConverter("Float8GroupedExperts"),
    "mxfp8": QuantizationConverter("MXFP8GroupedExperts", ("pad_multiple=128",)),
}


def _text(job: Job, comments: str) -> str:
    flavor = flavor_of(job.scenario.model) or USERS_OWN_MODEL
    packages = flavor.package
    if flavor.package == KIMI_PACKAGE:
        packages = f"{DEEPSEEK_PACKAGE}, {KIMI_PACKAGE}"

    plan = _optimizer(job)
    from_dataclasses = "replace"
    trainer_import = ""
    if flavor.package == KIMI_PACKAGE and job.scenario.optimizer.name != "muon":
        plan.append(template.PLAIN_TRAINER_CONFIG)
        from_dataclasses = "fields, replace"
        trainer_import = "from torchtitan.trainer import Trainer\n"
    lora_import = "from torchtitan.components.lora import LoRAConverter\n" if job.scenario.training.lora_rank else ""
    plan += [
        "config.model_spec = model()",
        _parallelism(job),
        _training(job),
        _compile(job),
        _activation_checkpointing(job),
        *_loss(job),
    ]
    return template.RECIPE.format(
        comments=comments + how_to_launch(job, FILENAME),
        from_dataclasses=from_dataclasses,
        packages=packages,
        package=flavor.package,
        trainer_import=trainer_import,
        lora_import=lora_import,
        config=flavor.config,
        model=_indented(_model_spec(job, flavor) + _layer_settings(job)),
        plan=_indented(plan),
    )


def _indented(statements: list[str]) -> str:
    return indent("\n".join(statements), INDENT)


def _bracketed(opening: str, items: list[str], closing: str) -> str:
    """A call or a list, with one item to a line."""
    lines = _indented([f"{item}," for item in items])
    return f"{opening}\n{lines}\n{closing}"


def _call(function: str, *positional: str, **keywords: object) -> str:
    """A call as code. A text argument is code too, so `_quoted` makes a string of one."""
    arguments = [*positional, *(f"{name}={value}" for name, value in keywords.items())]
    return _bracketed(f"{function}(", arguments, ")")


def _quoted(value: str | list[str]) -> str:
    return json.dumps(value)


def _model_spec(job: Job, flavor: Flavor) -> list[str]:
    arguments = _model_arguments(job)
    if flavor == USERS_OWN_MODEL:
        return [
            'raise NotImplementedError("Name your own model below, and delete this line.")',
            _call("spec = your_package.model_registry", _quoted("your flavor"), **arguments),
        ]
    statements = [_call(f"spec = {flavor.package}.model_registry", _quoted(flavor.name), **arguments)]
    if flavor.package == KIMI_PACKAGE:
        statements += [template.KIMI_TEXT_MODEL, f"spec.flavor = {_quoted(flavor.name)}"]
    return statements


def _model_arguments(job: Job) -> dict[str, object]:
    scenario = job.scenario
    attention = "flex" if scenario.stack.attention == "flex" else "varlen"
    arguments: dict[str, object] = {"attn_backend": _quoted(attention)}
    if scenario.layout.ep > 1:
        arguments["moe_comm_backend"] = _quoted(DISPATCHERS[scenario.stack.dispatcher])
    elif scenario.model.experts:
        arguments["moe_comm_backend"] = _quoted("standard")
    if scenario.training.mtp_layers:
        arguments["num_mtp_layers"] = scenario.training.mtp_layers
    if scenario.training.precision in LINEAR_CONVERTERS or scenario.training.lora_rank:
        arguments["converters"] = _converters(job)
    return arguments


def _converters(job: Job) -> str:
    """LoRA has to come after the quantisers."""
    precision, rank = job.scenario.training.precision, job.scenario.training.lora_rank
    converters = [LINEAR_CONVERTERS[precision]] if precision in LINEAR_CONVERTERS else []
    if job.scenario.model.experts and precision in EXPERT_CONVERTERS:
        converters.append(EXPERT_CONVERTERS[precision])
    calls = []
    for converter in converters:
        config_class = f"quantization.{converter.kind}Converter.Config"
        calls.append(_call(config_class, *converter.arguments, model_compile_enabled=job.scenario.stack.compile))
    if rank:
        calls.append(_call("LoRAConverter.Config", rank=rank, target_modules=_quoted(lora_modules(job.scenario))))
    return _bracketed("[", calls, "]")


def _layer_settings(job: Job) -> list[str]:
    training = job.scenario.training
    layers = "spec.model.layers"
    if training.mtp_layers:
        layers += " + spec.model.mtp_layers"
    statements = [
        f"for layer in {layers}:",
        f"    layer.attention.rope = replace(layer.attention.rope, max_seq_len={training.seq_len})",
    ]
    if graphs_experts(job.scenario):
        share = rank_capacity(job.scenario) / max_imbalance(job.scenario)
        statements.append(template.FIXED_BUFFERS.format(share=share))
    return statements


def _optimizer(job: Job) -> list[str]:
    optimizer = job.scenario.optimizer
    first_group = "config.optimizer.param_groups[0].optimizer_kwargs"
    if optimizer.name == "muon":
        return [f'{first_group}["ns_steps"] = {optimizer.ns_steps}  # Muon']
    statements = [f'lr = {first_group}["lr"]', "config.optimizer = optimizer.default_adamw(lr=lr)"]
    if optimizer.state_dtype == "bf16" and optimizer.master_dtype == "fp32":
        statements.append('config.optimizer.implementation = "fused_opt_states_bf16"')
    return statements


def _parallelism(job: Job) -> str:
    layout = job.scenario.layout
    arguments: dict[str, object] = {
        "data_parallel_replicate_degree": job.mesh.size("dense_replicas"),
        "data_parallel_shard_degree": job.mesh.size("dense_shard") // layout.cp,
        "context_parallel_degree": layout.cp,
        "tensor_parallel_degree": layout.tp,
        "expert_parallel_degree": layout.ep,
        "pipeline_parallel_degree": layout.pp,
        "enable_sequence_parallel": layout.sequence_parallel,
        "fsdp_reshard_after_forward": _quoted(_reshard_policy(job)),
    }
    if layout.pp > 1:
        arguments["pipeline_parallel_schedule"] = _quoted(torch_schedule(job))
        arguments["pipeline_parallel_microbatch_size"] = job.scenario.training.micro_batch
        arguments["module_fqns_per_model_part"] = _chunk_modules(job)
    return _call("config.parallelism = ParallelismConfig", **arguments)


def _reshard_policy(job: Job) -> str:
    """torchtitan's default is to reshard after the forward pass unless there is a pipeline."""
    layout = job.scenario.layout
    reshards_by_default = layout.pp == 1
    if layout.reshard_after_forward == reshards_by_default:
        return "default"
    if layout.reshard_after_forward:
        return "always"
    return "never"


def _chunk_modules(job: Job) -> str:
    """The modules of each pipeline chunk, in model order. torchtitan places the chunks as the schedule needs."""
    chunks: list[list[str]] = []
    for layers in chunk_layers(job):
        modules = []
        if layers:
            modules.append(f'*(f"layers.{{n}}" for n in range({layers.start}, {layers.stop}))')
        chunks.append(modules)
    chunks[0].insert(0, _quoted("tok_embeddings"))
    chunks[-1] += [_quoted("norm"), _quoted("lm_head")]
    return _bracketed("[", [f"[{', '.join(modules)}]" for modules in chunks], "]")


def _training(job: Job) -> str:
    """torchtitan's local batch is one run of the pipeline's schedule. Gradient accumulation makes up the rest."""
    training = job.scenario.training
    local_batch = training.micro_batch
    if job.scenario.layout.pp > 1:
        local_batch *= job.flush
    return _call(
        "config.training = TrainingConfig",
        seq_len=training.seq_len,
        local_batch_size=local_batch,
        global_batch_size=training.global_batch,
        steps=training.steps or "config.training.steps",
        dtype=_quoted(TORCH_DTYPES[job.scenario.optimizer.master_dtype]),
        mixed_precision_param=_quoted("bfloat16"),
        mixed_precision_reduce=_quoted("float32"),
        disable_cuda_graphs=job.scenario.stack.cuda_graphs == "none",
        **({"enable_cpu_offload": True} if training.offload else {}),
    )


def _compile(job: Job) -> str:
    """torchtitan fuses the loss by compiling it."""
    stack = job.scenario.stack
    components = []
    if stack.compile:
        components.append("model")
    if stack.loss == "fused" or (stack.loss == "chunked" and stack.compile):
        components.append("loss")
    return _call(
        "config.compile = CompileConfig",
        enable=bool(components),
        components=_quoted(components),
        enable_async_tensor_parallel=uses_async_tp(job.scenario),
    )


def _activation_checkpointing(job: Job) -> str:
    training = job.scenario.training
    config = None
    if training.recompute in CHECKPOINTING and training.recompute_layers != 0:
        config = CHECKPOINTING[training.recompute]
    return f"config.activation_checkpoint = {config}"


def _loss(job: Job) -> list[str]:
    loss_class = "loss.CrossEntropyLoss"
    if job.scenario.training.mtp_layers:
        loss_class = "deepseek_v3.mtp.MTPLoss"
    statements = [
        "vocab = config.model_spec.model.vocab_size",
        f"config.loss = {loss_class}.Config(global_vocab_size=vocab)",
    ]
    if job.scenario.stack.loss == "chunked":
        statements.append("config.loss = loss.ChunkedLossWrapper.Config(loss_fn=config.loss)")
    return statements


def _notes(job: Job) -> Iterator[str]:
    scenario = job.scenario
    flavor = flavor_of(scenario.model) or USERS_OWN_MODEL
    borrowed = "Data, tokenizer, learning rate, steps and checkpoints"
    if scenario.training.tokens:
        borrowed = "Data, tokenizer, learning rate and checkpoints"
    yield f"{borrowed} are those of torchtitan's {flavor.config}. Flags after the file's name override them."
    yield "Use PyTorch 2.14: on 2.13, torchtitan's default spmd_backend cannot shard the model."
    yield "RoPE tables are sized for this sequence length; their base and scaling stay torchtitan's."
    yield from common_notes(job, "add --debug.moe_force_load_balance")
    if scenario.training.document_len:
        yield f"{with_values(job, 'training.document_len')} describes your data: torchtitan always masks by document."
    if scenario.training.lora_rank:
        yield "LoRA's alpha is torchtitan's default. Load the base model with --checkpoint.initial_load_path."
    if scenario.training.lora_rank and "wqkv" in lora_modules(scenario):
        yield "q, k and v share one adapter. The estimate gives each its own, and so has a few more weights to train."
    if scenario.training.lora_rank and "wkv_b" in lora_modules(scenario):
        yield "It cannot adapt MLA's down-projections. The estimate does, and so has a few more weights to train."
    if scenario.model.index_heads:
        yield f"{with_values(job, 'training.indexer_loss')} is for your model to compute."
    if scenario.optimizer.name == "muon":
        yield f"{with_values(job, 'optimizer.in_flight', 'optimizer.layers_per_task')}: its Muon has its own buckets."
    if scenario.stack.attention == "flex" and "fp8" in scenario.system.precisions:
        yield 'attn_backend="flex_flash" may be much faster on this GPU; the planner has no curve for it.'
    if graphs_experts(scenario) and not scenario.training.capacity_factor:
        yield (
            f"Graphed experts have room for {rank_capacity(scenario):.3g} times the mean load. For less memory, and "
            "some dropped tokens, set training.capacity_factor."
        )
    if job.schedule.name == "dualpipe-v":
        yield "DualPipeV has the loss on rank 0, not on the last stage: add --metrics.save_for_all_ranks to save it."


TARGET = ExportTarget(name="torchtitan", version="0.3.0", filename=FILENAME, text=_text, notes=_notes)
