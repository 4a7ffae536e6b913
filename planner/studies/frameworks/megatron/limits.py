"""What Megatron-Core 0.21.0 cannot express. In each reason, "it" is Megatron."""

import math

from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.spec.model import Model
from planner.studies.frameworks import mesh_limits
from planner.studies.frameworks.framework import Framework
from planner.studies.frameworks.unsupported import UnsupportedParts, require, unsupported
from planner.studies.frameworks.ways_out import PLAIN_1F1B, with_degrees, with_one_replica_count

SCHEDULES = ("1f1b", "interleaved")
LAYER_TYPES = ("gqa", "mla", "sparse", "mlp", "moe")
"""The kinds of layer that the script writes, with or without a window."""
TWO_CHUNKS: Tree = {"layout.schedule": "interleaved", "layout.vpp": 2, "layout.stage_layers": "auto"}
ZERO1: Tree = {"layout.sharding": "zero1", "layout.dense_shard": "auto", "layout.expert_shard": "auto"}


def needs_fsdp_v2(job: Job) -> bool:
    """Only the second version of Megatron-FSDP has Muon, or a separate replica count for the experts."""
    if job.scenario.layout.sharding != "fsdp":
        return False
    return job.scenario.optimizer.name == "muon" or mesh_limits.has_two_replica_counts(job)


def has_every_bias(model: Model) -> bool:
    """Whether every linear layer has a bias. Megatron has one switch for them all, and one more for QKV alone."""
    biases = [model.qkv_bias, model.out_bias]
    if model.shared_ffn or model.has_dense_layers:
        biases.append(model.mlp_bias)
    if model.experts:
        biases += [model.expert_bias, model.router_bias]
    return all(biases)


def recomputed_modules(job: Job) -> list[str]:
    """The modules under selective activation checkpointing, less those that the model does not have."""
    model = job.scenario.model
    policy = job.scenario.training.recompute
    if not isinstance(policy, tuple):
        return []
    absent = []
    if not model.is_mla:
        absent.append("mla_up_proj")
    if not model.experts:
        absent += ["moe", "moe_act"]
    return [module for module in policy if module not in absent]


def recomputes_whole_layers(job: Job) -> bool:
    training = job.scenario.training
    return training.recompute == "full" and training.recompute_layers != 0


def overlaps_ep(job: Job) -> bool:
    return job.scenario.stack.ep_overlap and job.scenario.layout.ep > 1


def unsupported_parts(job: Job) -> UnsupportedParts:
    yield from _model(job)
    yield from mesh_limits.require_adjacent_ep_ranks(job)
    yield from mesh_limits.require_rdma_for_deepep(job)
    yield from _degrees(job)
    yield from _sharding(job)
    if needs_fsdp_v2(job):
        yield from _fsdp_v2(job)
    if job.scenario.optimizer.name == "muon":
        yield from _muon(job)
    yield from _dtypes(job)
    if job.scenario.layout.pp > 1:
        yield from _pipeline(job)
    yield from _recompute(job)
    yield from _kernels(job)
    yield from _cuda_graphs(job)


def _model(job: Job) -> UnsupportedParts:
    model = job.scenario.model
    for name in model.layer_kinds:
        if name not in LAYER_TYPES:
            yield unsupported(job, "model", f"the script cannot write {name} layers, so the model below is another one")
    keys = []
    if model.norms_per_layer > 2:
        keys.append("norms_per_layer")
    if model.qk_norm == "layer":
        keys.append("qk_norm")
    if model.window_kind == "chunked":
        keys.append("window_kind")
    if not has_every_bias(model):
        biases = ("out_bias", "mlp_bias", "expert_bias", "router_bias")
        keys += [bias for bias in biases if getattr(model, bias)]
    for key in keys:
        yield unsupported(job, f"model.{key}", "no argument builds this, so the model below lacks it")


def _degrees(job: Job) -> UnsupportedParts:
    model = job.scenario.model
    layout = job.scenario.layout
    if model.key_heads % layout.tp and layout.tp % model.key_heads:
        reason = f"it must divide the {model.key_heads} KV heads, or be a multiple"
        narrower = with_degrees(job, tp=math.gcd(layout.tp, model.key_heads))
        yield unsupported(job, "layout.tp", reason, narrower)
    if layout.etp > 1 and has_every_bias(model):
        yield unsupported(job, "layout.etp", "it cannot cut experts that have biases", with_degrees(job, etp=1))
    if model.experts and layout.tp > 1:
        yield from require(job, "layout.sequence_parallel", True, reason="its MoE layers need it under TP")

    kv_heads_per_rank = max(1, model.key_heads // layout.tp)
    if layout.cp > 1 and model.index_heads:
        yield from require(job, "layout.cp_mode", "all-gather", reason="its sparse attention always gathers")
    elif layout.cp_mode == "all-to-all" and kv_heads_per_rank % layout.cp:
        yield unsupported(job, "layout.cp_mode", "cp must divide a rank's KV heads", "all-gather", "ring")


def _sharding(job: Job) -> UnsupportedParts:
    sharding = job.scenario.layout.sharding
    if sharding == "fsdp":
        yield from require(job, "stack.dp_overlap", True, reason="Megatron-FSDP always overlaps its transfers")
    if sharding != "zero1":
        return
    if job.scenario.optimizer.name == "muon" and job.mesh.size("dense_replicas") > 1:
        yield unsupported(job, "layout.dense_shard", "its Muon deals matrices to all data-parallel ranks", ZERO1)
    elif mesh_limits.has_two_replica_counts(job):
        yield mesh_limits.unsupported_replica_counts(job, "its distributed optimizer has one replica count for both")


def _fsdp_v2(job: Job) -> UnsupportedParts:
    """Each limit has two kinds of way out: stop needing version 2, or give up what it lacks."""
    layout = job.scenario.layout
    uses_muon = job.scenario.optimizer.name == "muon"
    if uses_muon:
        rule = "only Megatron-FSDP 2 has Muon, and it"
        without_v2 = [ZERO1]
    else:
        rule = "only Megatron-FSDP 2 has two replica counts, and it"
        without_v2 = with_one_replica_count(job)

    if layout.tp > 1:
        yield unsupported(job, "layout.tp", f"{rule} has no TP", *without_v2, with_degrees(job, tp=1))
    if layout.etp > 1 and uses_muon:
        yield unsupported(job, "layout.etp", f"{rule} cannot cut experts", *without_v2, with_degrees(job, etp=1))
    if job.scenario.training.precision in ("fp8", "fp8-block", "nvfp4"):
        if "mxfp8" in job.scenario.system.precisions:
            other_precision = {"training.precision": "mxfp8"}
        else:
            other_precision = {"training.precision": "bf16", "stack.gather_dtype": "bf16"}
        reason = f"{rule} has no 8-bit or 4-bit recipe but MXFP8"
        yield unsupported(job, "training.precision", reason, *without_v2, other_precision)


def _muon(job: Job) -> UnsupportedParts:
    sharding = job.scenario.layout.sharding
    if sharding == "ddp":
        yield from require(job, "optimizer.distribution", "redundant", reason="under DDP every rank does all of Muon")
    else:
        yield from require(job, "optimizer.distribution", "owner", reason="its Muon gives each matrix an owner")
    if sharding == "fsdp" and job.scenario.optimizer.per_head:
        yield unsupported(job, "optimizer.per_head", "under FSDP its Muon takes whole projections", False, ZERO1)
    if job.scenario.model.gated:
        yield from require(job, "optimizer.fuse_gate_up", True, reason="it stores gate and up as one matrix")
    if job.scenario.training.precision == "fp16":
        yield unsupported(job, "training.precision", "its Muon has no FP16", "bf16")
    yield from require(job, "optimizer.ns_variant", "symmetric", "standard", reason="it has no Gram iteration")
    yield from require(job, "optimizer.share_across_replicas", False, reason="each replica repeats the work")


def _dtypes(job: Job) -> UnsupportedParts:
    scenario = job.scenario
    sharding = scenario.layout.sharding
    precision = scenario.training.precision
    uses_muon = scenario.optimizer.name == "muon"
    weight_dtype = "fp16" if precision == "fp16" else "bf16"

    if sharding != "fsdp":
        reason = "only Megatron-FSDP stores BF16 master weights"
        yield from require(job, "optimizer.master_dtype", "fp32", reason=reason)
    if uses_muon or sharding == "ddp" or needs_fsdp_v2(job):
        yield from require(job, "optimizer.state_dtype", "fp32", reason="only its distributed Adam has BF16 moments")
    if scenario.model.experts:
        yield from require(job, "training.expert_forward_precision", None, reason="one recipe covers both passes")
    if scenario.stack.grad_dtype != "fp32":
        yield from require(job, "stack.grad_dtype", weight_dtype, reason="16-bit gradients have the weights' dtype")
    if sharding != "ddp":
        # The two 16-bit dtypes cost the same, and the default is BF16 even for an FP16 run.
        gather_dtypes = [weight_dtype, "bf16"]
        if precision != "nvfp4" and (not uses_muon or precision == "mxfp8"):
            gather_dtypes.append("fp8")
        reason = "it gathers weights in the dtype that it computes in"
        yield from require(job, "stack.gather_dtype", *gather_dtypes, reason=reason)


def _pipeline(job: Job) -> UnsupportedParts:
    layout = job.scenario.layout
    if layout.schedule not in SCHEDULES:
        reason = "it has 1F1B and interleaved 1F1B"
        if layout.vpp > 1:
            yield unsupported(job, "layout.schedule", reason, "interleaved")
        else:
            yield unsupported(job, "layout.schedule", reason, "1f1b", TWO_CHUNKS)
    if job.flush != job.microbatches:
        yield unsupported(job, "layout.microbatches_per_flush", "it flushes once a step", "auto")
    if layout.vpp > 1 and job.microbatches < layout.pp:
        reason = f"interleaving needs {layout.pp} microbatches, not {job.microbatches}"
        yield unsupported(job, "layout.vpp", reason, PLAIN_1F1B, {"training.micro_batch": 1})
    if layout.vpp == 1 and overlaps_ep(job):
        yield unsupported(job, "stack.ep_overlap", "with PP it needs layout.vpp above 1", False, TWO_CHUNKS)


def _recompute(job: Job) -> UnsupportedParts:
    training = job.scenario.training
    if training.recompute == "per-op":
        cheap_modules = ["mla_up_proj", "layernorm", "moe_act", "mlp"]
        yield unsupported(job, "training.recompute", "it recomputes modules, not operators", cheap_modules, "full")
    if not overlaps_ep(job):
        return
    if "moe" in recomputed_modules(job):
        yield unsupported(job, "stack.ep_overlap", "it cannot overlap a recomputed MoE module", False)
    if recomputes_whole_layers(job) and training.mtp_layers > 1:
        yield unsupported(job, "stack.ep_overlap", "with full recompute it allows one MTP layer", False)


def _kernels(job: Job) -> UnsupportedParts:
    model = job.scenario.model
    yield from require(job, "stack.loss", "fused", "full", reason="it has no chunked loss")
    yield from require(job, "stack.fp8_attention", False, reason="no argument turns it on")
    if model.experts:
        yield from require(job, "stack.fp8_swiglu_input", False, reason="no argument turns it on")
    if model.experts and (job.scenario.layout.etp > 1 or not model.gated):
        yield from require(job, "stack.fused_moe", False, reason="it fuses only gated experts that are not cut by etp")
    if job.scenario.stack.attention == "flex":
        yield unsupported(job, "stack.attention", "it has no FlexAttention", "cudnn")


def _cuda_graphs(job: Job) -> UnsupportedParts:
    stack = job.scenario.stack
    graphs = stack.cuda_graphs
    if graphs == "none":
        return
    free_of_host_syncs = job.scenario.layout.ep > 1 and stack.dispatcher == "hybridep" and stack.fused_moe
    if recomputes_whole_layers(job) and (graphs == "partial" or overlaps_ep(job)):
        yield unsupported(job, "stack.cuda_graphs", "it cannot capture this with full recompute", "none")
    elif graphs == "partial" and "moe" in recomputed_modules(job):
        yield unsupported(job, "stack.cuda_graphs", "it cannot capture the router of a recomputed MoE module", "none")
    elif graphs == "full" and job.scenario.model.experts and not free_of_host_syncs:
        reason = "to capture experts it needs HybridEP and stack.fused_moe"
        yield unsupported(job, "stack.cuda_graphs", reason, "partial")


FRAMEWORK = Framework(
    unsupported_parts,
    is_described_by=lambda stack: stack.like == "megatron",
    stack_name="megatron",
)
