"""A plan as plain PyTorch: its device meshes, and `fully_shard` for the user's own model."""

from collections.abc import Iterator

from planner.mesh.job import Job
from planner.studies.frameworks.keys import value_of, with_values
from planner.studies.frameworks.pytorch import template
from planner.studies.frameworks.pytorch.limits import torch_schedule
from planner.studies.frameworks.script import ExportTarget, chunk_layers, common_notes, how_to_launch

FILENAME = "launch_pytorch.py"
TORCH_DTYPES = {"fp32": "torch.float32", "bf16": "torch.bfloat16", "fp16": "torch.float16"}
EXPERT_SPLIT_DIMS = {"experts": 0, "rows": 1}


def _text(job: Job, comments: str) -> str:
    constants = [*_mesh_constants(job), *_model_constants(job), "", *_loop_constants(job)]
    if job.scenario.layout.pp > 1:
        constants += ["", *_pipeline_constants(job)]
    training = job.scenario.training
    offloads = "weights" in training.offload
    return template.SCRIPT.format(
        comments=comments + how_to_launch(job, FILENAME),
        constants="\n".join(constants),
        shared=template.SHARED_MESH if job.scenario.layout.mesh == "shared" else "",
        offload_import="CPUOffloadPolicy, " if offloads else "",
        offload=template.OFFLOAD_OPTION if offloads else "",
        cast=template.CAST_WITH_LORA if training.lora_rank else template.CAST,
    )


def _mesh_constants(job: Job) -> list[str]:
    layout = job.scenario.layout
    mesh = job.mesh
    split_dim = EXPERT_SPLIT_DIMS[str(layout.expert_split)]
    return [
        f"GPUS = {mesh.gpus}",
        f"PP, DP, CP, TP = {layout.pp}, {mesh.size('dp')}, {layout.cp}, {layout.tp}",
        f"EP, ETP = {layout.ep}, {layout.etp}",
        f"DENSE_REPLICAS, DENSE_SHARD = {mesh.size('dense_replicas')}, {mesh.size('dense_shard')}",
        f"EXPERT_REPLICAS, EXPERT_SHARD = {mesh.size('expert_replicas')}, {mesh.size('expert_shard')}",
        f"EXPERT_SPLIT_DIM = {split_dim}  # 0 deals out whole experts, 1 cuts their rows",
        f"RESHARD_AFTER_FORWARD = {layout.reshard_after_forward}",
    ]


def _model_constants(job: Job) -> list[str]:
    model = job.scenario.model
    stack = job.scenario.stack
    gather_dtype = stack.gather_dtype
    if job.scenario.training.precision == "fp16":
        gather_dtype = "fp16"
    training = job.scenario.training
    return [
        f"MASTER_DTYPE = {TORCH_DTYPES[job.scenario.optimizer.master_dtype]}",
        *([f"FROZEN_DTYPE = {TORCH_DTYPES[training.frozen_dtype]}"] if training.lora_rank else []),
        f"GATHER_DTYPE = {TORCH_DTYPES[gather_dtype]}",
        f"GRAD_DTYPE = {TORCH_DTYPES[stack.grad_dtype]}",
        f"RECOMPUTE_LAYERS = {_checkpointed_layers(job)}",
        f"COMPILE = {stack.compile}",
        f"HIDDEN, EXPERTS, EXPERT_FFN = {model.hidden}, {model.experts}, {model.expert_ffn}",
    ]


def _checkpointed_layers(job: Job) -> int:
    """How many of a rank's layers get full activation checkpointing. Other policies are left to the user's code."""
    training = job.scenario.training
    if training.recompute != "full":
        return 0
    if training.recompute_layers is None:
        return job.scenario.model.layers
    return training.recompute_layers


def _loop_constants(job: Job) -> list[str]:
    training = job.scenario.training
    lines = [
        "# For your loop: set_requires_all_reduce(True) only on the last microbatch.",
        f"SEQ_LEN, MICRO_BATCH, MICROBATCHES = {training.seq_len}, {training.micro_batch}, {job.microbatches}",
    ]
    if training.tokens:
        lines.append(f"STEPS = {training.steps}")
    return lines


def _pipeline_constants(job: Job) -> list[str]:
    schedule = job.schedule
    chunk_stages = [schedule.stage_of(chunk, microbatch=0) for chunk in range(schedule.chunks)]
    round_robin = [chunk % schedule.pp for chunk in range(schedule.chunks)]
    if chunk_stages == round_robin:
        lines = ["# For torch.distributed.pipelining. Chunk i runs on stage i % PP."]
    else:
        lines = [
            "# For torch.distributed.pipelining. Chunk i runs on stage CHUNK_STAGES[i].",
            f"CHUNK_STAGES = {chunk_stages}",
        ]
    lines.append(f'SCHEDULE, MICROBATCHES_PER_FLUSH = "{torch_schedule(job)}", {job.flush}')
    lines.append("CHUNK_LAYERS = [")
    for layers in chunk_layers(job):
        lines.append(f"    {layers},")
    lines.append("]")
    return lines


def _notes(job: Job) -> Iterator[str]:
    """Everything that the estimate assumes of the user's own code."""
    keys_by_part = {
        "model's kernels": _kernel_keys(job),
        "MoE layer": _moe_keys(job),
        "attention and TP plan": _cp_and_tp_keys(job),
        "adapters": ["training.lora_rank", "training.lora_targets"] if job.scenario.training.lora_rank else [],
        "optimizer": _optimizer_keys(job),
    }
    for part, keys in keys_by_part.items():
        if keys:
            yield f"Your {part}: {with_values(job, *keys)}."
    offload = job.scenario.training.offload
    share = with_values(job, "training.offload_fraction")
    if "activations" in offload:
        yield f"Your offload of activations, as with torch.autograd.graph.save_on_cpu: {share}."
    if "optimizer" in offload and "weights" not in offload:
        yield f"Your optimizer on the CPU, since the weights stay on the GPU: {share}."
    yield from common_notes(job, "deal tokens to the experts in turn")


def _kernel_keys(job: Job) -> list[str]:
    training = job.scenario.training
    keys = ["training.precision", "stack.attention", "stack.fp8_attention", "stack.loss", "stack.cuda_graphs"]
    if training.recompute not in ("none", "full"):
        keys.append("training.recompute")
    if training.document_len:
        keys.append("training.document_len")
    if training.document_sigma:
        keys.append("training.document_sigma")
    if training.mtp_layers:
        keys.append("training.mtp_layers")
    if job.scenario.model.index_heads:
        keys.append("training.indexer_loss")
    return keys


def _moe_keys(job: Job) -> list[str]:
    if not job.scenario.model.experts:
        return []
    keys = ["stack.fused_moe"]
    if job.scenario.layout.ep > 1:
        keys += ["stack.dispatcher", "stack.ep_overlap"]
    optional = (
        "training.expert_forward_precision",
        "training.capacity_factor",
        "stack.fp8_swiglu_input",
        "stack.paged_stash",
    )
    keys += [key for key in optional if value_of(job, key)]
    return keys


def _cp_and_tp_keys(job: Job) -> list[str]:
    layout = job.scenario.layout
    keys = []
    if layout.cp > 1:
        keys.append("layout.cp_mode")
    if layout.tp > 1:
        keys += ["layout.sequence_parallel", "stack.tp_overlap"]
    return keys


def _optimizer_keys(job: Job) -> list[str]:
    """The script sets `master_dtype` itself."""
    optimizer = job.scenario.optimizer
    if optimizer.name != "muon":
        return ["optimizer.name", "optimizer.state_dtype"]
    return [f"optimizer.{name}" for name in type(optimizer).model_fields if name != "master_dtype"]


TARGET = ExportTarget(name="PyTorch", version="2.13", filename=FILENAME, text=_text, notes=_notes)
