"""What Megatron-Core 0.21.0 cannot express. In each reason, "it" is Megatron."""

import math

from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.mesh.stages import most_layers
from planner.studies.frameworks import mesh_limits
from planner.studies.frameworks.dispatchers import dispatcher_limits
from planner.studies.frameworks.framework import Framework
from planner.studies.frameworks.megatron import layers, offload
from planner.studies.frameworks.megatron.settings import (
    has_every_bias,
    model_limits,
    required_cp_mode,
    required_layout,
    setting_limits,
)
from planner.studies.frameworks.unsupported import UnsupportedParts, require, unsupported
from planner.studies.frameworks.ways_out import PLAIN_1F1B, ZERO1, with_degrees, with_one_replica_count
from planner.workload.graph_capacity import graphs_experts
from planner.workload.imbalance import drops_tokens

SCHEDULES = ("1f1b", "interleaved")
TWO_CHUNKS: Tree = {"layout.schedule": "interleaved", "layout.vpp": 2, "layout.stage_layers": "auto"}


def needs_fsdp_v2(job: Job) -> bool:
    """Only the second version of Megatron-FSDP has Muon, or a separate replica count for the experts."""
    if job.scenario.layout.sharding != "fsdp":
        return False
    return job.scenario.optimizer.name == "muon" or mesh_limits.has_two_replica_counts(job)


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


def recomputes_some_layers(job: Job) -> bool:
    """Whether full activation checkpointing leaves out a layer of some stage."""
    count = job.scenario.training.recompute_layers
    return count is not None and 0 < count < most_layers(job.scenario)


def overlaps_ep(job: Job) -> bool:
    return job.scenario.stack.ep_overlap and job.scenario.layout.ep > 1


def layout_limits(job: Job) -> UnsupportedParts:
    yield from mesh_limits.require_adjacent_ep_ranks(job)
    yield from dispatcher_limits(job)
    yield from _degrees(job)
    yield from layers.layout_limits(job)
    yield from mesh_limits.require_quantisable_cuts(job)
    if job.scenario.layout.cp > 1:
        yield from _context_parallelism(job)
    yield from offload.layout_limits(job)
    yield from _sharding(job)
    if needs_fsdp_v2(job):
        yield from _fsdp_v2(job)
    if job.scenario.optimizer.name == "muon":
        yield from _muon(job)
    yield from _dtypes(job)
    yield from _pipeline(job)
    yield from _recompute(job)
    yield from _cuda_graphs(job)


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
    tokens = job.scenario.training.seq_len // layout.cp
    if layout.sequence_parallel and tokens % layout.tp:
        reason = f"with sequence parallelism it must divide a rank's {tokens:,} tokens of a sequence"
        yield unsupported(job, "layout.tp", reason, with_degrees(job, tp=math.gcd(layout.tp, tokens)))
    if model.gated and layout.etp > 1:
        yield from require(job, "stack.fused_moe", False, reason="it cannot fuse experts that are cut by etp")


def _context_parallelism(job: Job) -> UnsupportedParts:
    """The limits of Transformer Engine's attention."""
    model = job.scenario.model
    layout = job.scenario.layout
    kv_heads_per_rank = max(1, model.key_heads // layout.tp)
    if job.scenario.stack.attention == "unfused":
        yield unsupported(job, "stack.attention", "its unfused attention has no CP", "cudnn")
    required = required_cp_mode(model)
    if required and layout.cp_mode != required.mode:
        yield unsupported(job, "layout.cp_mode", required.reason, required.mode)
    elif layout.cp_mode == "all-to-all" and kv_heads_per_rank % layout.cp:
        reason = f"all-to-all CP must divide a rank's {kv_heads_per_rank} KV heads"
        if required:
            yield unsupported(job, "layout.cp", reason, with_degrees(job, cp=math.gcd(layout.cp, kv_heads_per_rank)))
        else:
            yield unsupported(job, "layout.cp_mode", reason, "all-gather", "ring")
    elif layout.cp_mode == "ring" and model.window:
        yield unsupported(job, "layout.cp_mode", "its ring attention has no sliding window", "all-gather", "all-to-all")


def _sharding(job: Job) -> UnsupportedParts:
    sharding = job.scenario.layout.sharding
    if sharding == "fsdp":
        yield from require(job, "stack.dp_overlap", True, reason="Megatron-FSDP always overlaps its transfers")
    if sharding == "zero2":
        staying_gathered = {"layout.sharding": "fsdp", "layout.reshard_after_forward": False}
        reason = "its ZeRO-2 is Megatron-FSDP's optim_grads, which is costed as fsdp without resharding"
        yield unsupported(job, "layout.sharding", reason, staying_gathered, ZERO1)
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
    is_fsdp_default = sharding == "fsdp" and job.scenario.optimizer.distribution == "all-to-all"
    if sharding == "ddp":
        yield from require(job, "optimizer.distribution", "redundant", reason="under DDP every rank does all of Muon")
    elif job.scenario.optimizer.distribution == "redundant" or is_fsdp_default:
        yield unsupported(job, "optimizer.distribution", "its Muon gives each matrix an owner", "owner")
    if sharding == "fsdp" and job.scenario.optimizer.per_head:
        yield unsupported(job, "optimizer.per_head", "under FSDP its Muon takes whole projections", False, ZERO1)


def _dtypes(job: Job) -> UnsupportedParts:
    sharding = job.scenario.layout.sharding
    yield from _master_dtype(job)
    if job.scenario.optimizer.name != "muon" and (sharding == "ddp" or needs_fsdp_v2(job)):
        yield from require(job, "optimizer.state_dtype", "fp32", reason="only its distributed Adam has BF16 moments")
    if sharding == "fsdp":
        yield from _quantised_fsdp(job)


def _master_dtype(job: Job) -> UnsupportedParts:
    """FP16 master weights are those of its precision-aware optimizer, which is Transformer Engine's Adam."""
    scenario = job.scenario
    training, sharding = scenario.training, scenario.layout.sharding
    is_distributed_adam = sharding == "zero1" and scenario.optimizer.name == "adamw"
    can_be_fp16 = is_distributed_adam and training.precision in ("bf16", "fp16") and "optimizer" not in training.offload
    if scenario.optimizer.master_dtype == "fp16" and not can_be_fp16:
        reason = "FP16 master weights need zero1, AdamW on the GPU and a 16-bit training.precision"
        yield unsupported(job, "optimizer.master_dtype", reason, "fp32")
    elif scenario.optimizer.master_dtype == "bf16" and sharding != "fsdp":
        reason = 'only Megatron-FSDP stores BF16 master weights. Its distributed Adam has "fp32" and "fp16"'
        yield unsupported(job, "optimizer.master_dtype", reason, "fp32")


def _quantised_fsdp(job: Job) -> UnsupportedParts:
    """Transformer Engine caches what it quantises, whole. `settings.py` has the same limit for the other recipes."""
    precision = job.scenario.training.precision
    reason = "every rank would keep a whole quantised copy of the weights that Megatron-FSDP gathers in 16 bits"
    if precision == "mxfp8":
        yield from require(job, "stack.gather_dtype", "fp8", reason=reason)
    elif precision == "nvfp4":
        yield unsupported(job, "layout.sharding", reason, ZERO1)


def _pipeline(job: Job) -> UnsupportedParts:
    layout = job.scenario.layout
    if job.flush != job.microbatches:
        yield unsupported(job, "layout.microbatches_per_flush", "it flushes once a step", "auto")
    if layout.pp == 1:
        yield from mesh_limits.require_no_schedule(job)
        return
    if layout.schedule not in SCHEDULES:
        reason = "it has 1F1B and interleaved 1F1B"
        if layout.vpp > 1:
            yield unsupported(job, "layout.schedule", reason, "interleaved")
        else:
            yield unsupported(job, "layout.schedule", reason, "1f1b", TWO_CHUNKS)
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
    if recomputes_some_layers(job) and job.scenario.layout.vpp > 1:
        reason = "it counts them in each chunk, not in each stage"
        yield unsupported(job, "training.recompute_layers", reason, "auto", PLAIN_1F1B)
    elif recomputes_some_layers(job) and training.mtp_layers:
        yield unsupported(job, "training.recompute_layers", "it recomputes MTP layers only with all the rest", "auto")
    if not overlaps_ep(job):
        return
    if "moe" in recomputed_modules(job):
        yield unsupported(job, "stack.ep_overlap", "it cannot overlap a recomputed MoE module", False)
    if recomputes_whole_layers(job) and training.mtp_layers > 1:
        yield unsupported(job, "stack.ep_overlap", "with full recompute it allows one MTP layer", False)


def _cuda_graphs(job: Job) -> UnsupportedParts:
    graphs = job.scenario.stack.cuda_graphs
    if graphs == "none":
        return
    if recomputes_whole_layers(job) and (graphs == "partial" or overlaps_ep(job)):
        yield unsupported(job, "stack.cuda_graphs", "it cannot capture this with full recompute", "none")
    elif graphs == "partial" and "moe" in recomputed_modules(job):
        yield unsupported(job, "stack.cuda_graphs", "it cannot capture the router of a recomputed MoE module", "none")
    elif graphs == "full" and job.scenario.model.experts and job.scenario.layout.ep == 1:
        yield unsupported(job, "stack.cuda_graphs", "it captures experts only with EP, through HybridEP", "partial")
    elif graphs_experts(job.scenario) and drops_tokens(job.scenario):
        reason = "when a graph's experts overflow, it runs the step again rather than drop tokens"
        yield unsupported(job, "training.capacity_factor", reason, "auto", {"stack.cuda_graphs": "none"})


FRAMEWORK = Framework(
    layout_limits,
    setting_limits,
    is_described_by=lambda stack: stack.like == "megatron",
    stack_name="megatron",
    model_limits=model_limits,
    required_layout=required_layout,
)
