"""What Megatron-Core 0.21.0 cannot express."""

import math

from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.spec.model import Model
from planner.studies.frameworks import unsupported as shared
from planner.studies.frameworks.unsupported import UnsupportedParts, gap, only, with_degrees

TWO_CHUNKS = {"layout.schedule": "interleaved", "layout.vpp": 2, "layout.stage_layers": "auto"}
ZERO1: Tree = {"layout.sharding": "zero1", "layout.dense_shard": "auto", "layout.expert_shard": "auto"}


def needs_fsdp_v2(job: Job) -> bool:
    """Only the second version of Megatron-FSDP has Muon, or a replica count of the experts' own."""
    beyond_v1 = job.scenario.optimizer.name == "muon" or shared.two_replica_counts(job)
    return job.scenario.layout.sharding == "fsdp" and beyond_v1


def all_biased(model: Model) -> bool:
    """One switch gives every linear layer a bias."""
    return not _unbiased(model)


def _unbiased(model: Model) -> list[str]:
    dense = model.shared_ffn or model.has_dense_layers
    keys = ["qkv_bias", "out_bias"] + ["mlp_bias"] * bool(dense) + ["expert_bias", "router_bias"] * bool(model.experts)
    return [key for key in keys if not getattr(model, key)]


def recomputed(job: Job) -> list[str]:
    """The modules of a selective recompute that the model has."""
    model, asked = job.scenario.model, job.scenario.training.recompute
    absent = ["mla_up_proj"] * (not model.latent) + ["moe", "moe_act"] * (not model.experts)
    return [module for module in asked if module not in absent] if isinstance(asked, tuple) else []


def recomputes_fully(job: Job) -> bool:
    return job.scenario.training.recompute == "full" and job.scenario.training.recompute_layers != 0


def gaps(job: Job) -> UnsupportedParts:
    yield from _model(job)
    yield from shared.adjacent_ep(job)
    yield from _degrees(job)
    yield from _sharding(job)
    yield from _muon(job) if job.scenario.optimizer.name == "muon" else ()
    yield from _dtypes(job)
    yield from _pipeline(job) if job.scenario.layout.pp > 1 else ()
    yield from _switches(job)


def _model(job: Job) -> UnsupportedParts:
    model = job.scenario.model
    lacking = {
        "norms_per_layer": model.norms_per_layer > 2,
        "qk_norm": model.qk_norm == "layer",
        "window_kind": model.window_kind == "chunked",
        **{
            key: getattr(model, key) and not all_biased(model)
            for key in ("out_bias", "mlp_bias", "expert_bias", "router_bias")
        },
    }
    for key in (key for key, lacks in lacking.items() if lacks):
        yield gap(job, f"model.{key}", "no argument builds this, so the model below lacks it")


def _degrees(job: Job) -> UnsupportedParts:
    model, layout = job.scenario.model, job.scenario.layout
    if model.key_heads % layout.tp and layout.tp % model.key_heads:
        narrower = with_degrees(job, tp=math.gcd(layout.tp, model.key_heads))
        yield gap(job, "layout.tp", f"it must divide the {model.key_heads} KV heads, or be a multiple", narrower)
    if layout.etp > 1 and all_biased(model):
        yield gap(job, "layout.etp", "it cannot cut experts that have biases", with_degrees(job, etp=1))
    if model.experts and layout.tp > 1:
        yield from only(job, "layout.sequence_parallel", "its MoE layers need it under TP", True)
    if layout.cp > 1 and model.index_heads:
        yield from only(job, "layout.cp_mode", "its sparse attention always gathers", "all-gather")
    elif layout.cp_mode == "all-to-all" and max(1, model.key_heads // layout.tp) % layout.cp:
        yield gap(job, "layout.cp_mode", "cp must divide a rank's KV heads", "all-gather", "ring")


def _sharding(job: Job) -> UnsupportedParts:
    layout, muon = job.scenario.layout, job.scenario.optimizer.name == "muon"
    if layout.sharding == "zero1" and muon and job.mesh.size("dense_replicas") > 1:
        yield gap(job, "layout.dense_shard", "its Muon deals matrices to all data-parallel ranks", ZERO1)
    elif layout.sharding == "zero1" and shared.two_replica_counts(job):
        yield shared.replicas_gap(job, "its distributed optimizer has one replica count for both")
    if layout.sharding == "fsdp":
        yield from only(job, "stack.dp_overlap", "Megatron-FSDP always overlaps its transfers", True)
    if needs_fsdp_v2(job):
        what, ways = ("Muon", [ZERO1]) if muon else ("two replica counts", shared.with_replicas(job))
        rule = f"only Megatron-FSDP 2 has {what}, and it"
        if layout.tp > 1:
            yield gap(job, "layout.tp", f"{rule} has no TP", *ways, with_degrees(job, tp=1))
        if layout.etp > 1 and muon:
            yield gap(job, "layout.etp", f"{rule} cannot cut experts", *ways, with_degrees(job, etp=1))
        if job.scenario.training.precision in ("fp8", "fp8-block", "nvfp4"):
            mx = "mxfp8" in job.scenario.system.precisions
            other = "mxfp8" if mx else {"training.precision": "bf16", "stack.gather_dtype": "bf16"}
            yield gap(job, "training.precision", f"{rule} has no 8-bit or 4-bit recipe but MXFP8", *ways, other)


def _muon(job: Job) -> UnsupportedParts:
    sharding = job.scenario.layout.sharding
    if sharding == "ddp":
        yield from only(job, "optimizer.distribution", "under DDP every rank does all of Muon", "redundant")
    else:
        yield from only(job, "optimizer.distribution", "its Muon gives each matrix an owner", "owner")
    if sharding == "fsdp" and job.scenario.optimizer.per_head:
        yield gap(job, "optimizer.per_head", "under FSDP its Muon takes whole projections", False, ZERO1)
    if job.scenario.model.gated:
        yield from only(job, "optimizer.fuse_gate_up", "it stores gate and up as one matrix", True)
    if job.scenario.training.precision == "fp16":
        yield gap(job, "training.precision", "its Muon has no FP16", "bf16")
    yield from only(job, "optimizer.ns_variant", "it has no Gram iteration", "symmetric", "standard")
    yield from only(job, "optimizer.share_across_replicas", "each replica repeats the work", False)


def _dtypes(job: Job) -> UnsupportedParts:
    scenario = job.scenario
    sharding, precision = scenario.layout.sharding, scenario.training.precision
    half = "fp16" if precision == "fp16" else "bf16"
    if sharding != "fsdp":
        yield from only(job, "optimizer.master_dtype", "only Megatron-FSDP stores BF16 master weights", "fp32")
    if scenario.optimizer.name == "muon" or sharding == "ddp" or needs_fsdp_v2(job):
        yield from only(job, "optimizer.state_dtype", "only its distributed Adam has BF16 moments", "fp32")
    if scenario.model.experts:
        yield from only(job, "training.expert_forward_precision", "one recipe covers both passes", None)
    if scenario.stack.grad_dtype != "fp32":
        yield from only(job, "stack.grad_dtype", "16-bit gradients have the weights' dtype", half)
    if sharding != "ddp":
        # The two 16-bit dtypes cost the same, and the default is BF16 even for an FP16 run.
        quantised = precision != "nvfp4" and (scenario.optimizer.name != "muon" or precision == "mxfp8")
        dtypes = [half, "bf16", *["fp8"] * quantised]
        yield from only(job, "stack.gather_dtype", "it gathers weights in the dtype that it computes in", *dtypes)


def _pipeline(job: Job) -> UnsupportedParts:
    layout = job.scenario.layout
    if layout.schedule not in ("1f1b", "interleaved"):
        ways = ["interleaved"] if layout.vpp > 1 else ["1f1b", TWO_CHUNKS]
        yield gap(job, "layout.schedule", "it has 1F1B and interleaved 1F1B", *ways)
    if job.flush != job.microbatches:
        yield gap(job, "layout.microbatches_per_flush", "it flushes once a step", "auto")
    if layout.vpp > 1 and job.microbatches < layout.pp:
        reason = f"interleaving needs {layout.pp} microbatches, not {job.microbatches}"
        yield gap(job, "layout.vpp", reason, shared.PLAIN_PIPELINE, {"training.micro_batch": 1})
    if layout.ep > 1 and layout.vpp == 1 and job.scenario.stack.ep_overlap:
        yield gap(job, "stack.ep_overlap", "with PP it needs layout.vpp above 1", False, TWO_CHUNKS)


def _switches(job: Job) -> UnsupportedParts:
    model, layout, training, stack = job.scenario.model, job.scenario.layout, job.scenario.training, job.scenario.stack
    free_of_syncs = layout.ep > 1 and stack.dispatcher == "hybridep" and stack.fused_moe
    overlaps = stack.ep_overlap and layout.ep > 1
    if training.recompute == "per-op":
        cheap = ["mla_up_proj", "layernorm", "moe_act", "mlp"]
        yield gap(job, "training.recompute", "it recomputes modules, not operators", cheap, "full")
    if overlaps and "moe" in recomputed(job):
        yield gap(job, "stack.ep_overlap", "it cannot overlap a recomputed MoE module", False)
    if overlaps and recomputes_fully(job) and training.mtp_layers > 1:
        yield gap(job, "stack.ep_overlap", "with full recompute it allows one MTP layer", False)
    yield from only(job, "stack.loss", "it has no chunked loss", "fused", "full")
    yield from only(job, "stack.fp8_attention", "no argument turns it on", False)
    if model.experts and (layout.etp > 1 or not model.gated):
        yield from only(job, "stack.fused_moe", "it fuses only gated experts that are not cut by etp", False)
    if stack.attention == "flex":
        yield gap(job, "stack.attention", "it has no FlexAttention", "cudnn")
    if stack.cuda_graphs != "none" and recomputes_fully(job) and (overlaps or stack.cuda_graphs == "partial"):
        yield gap(job, "stack.cuda_graphs", "it cannot capture this with full recompute", "none")
    elif stack.cuda_graphs == "partial" and "moe" in recomputed(job):
        yield gap(job, "stack.cuda_graphs", "it cannot capture the router of a recomputed MoE module", "none")
    elif stack.cuda_graphs == "full" and model.experts and not free_of_syncs:
        yield gap(job, "stack.cuda_graphs", "to capture experts it needs HybridEP and stack.fused_moe", "partial")
