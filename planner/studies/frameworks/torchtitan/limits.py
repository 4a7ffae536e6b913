"""What torchtitan 0.3.0 cannot express. In each reason, "it" is torchtitan."""

import math

from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.mesh.mesh import EXPERT
from planner.mesh.stages import most_layers
from planner.spec.values import divisors
from planner.studies.frameworks import mesh_limits
from planner.studies.frameworks.framework import Framework
from planner.studies.frameworks.pytorch.limits import fsdp_limits, pipeline_limits
from planner.studies.frameworks.torchtitan.flavors import DEEPSEEK_PACKAGE, KIMI_PACKAGE, flavor_of
from planner.studies.frameworks.unsupported import UnsupportedParts, require, unsupported
from planner.studies.frameworks.ways_out import PLAIN_1F1B, with_degrees, with_one_replica_count, with_replicas
from planner.workload.graph_capacity import graphs_experts
from planner.workload.params import pads_expert_rows

ADAMW: Tree = {"optimizer.name": "adamw"}
# The precisions that it lacks, and the nearest that it has.
NEAREST_PRECISION = {"fp16": "bf16", "fp8-block": "fp8"}


def unsupported_parts(job: Job) -> UnsupportedParts:
    flavor = flavor_of(job.scenario.model)
    package = None
    if flavor:
        package = flavor.package
    else:
        reason = "it defines no model of this shape, so `model()` in the recipe is yours to write"
        yield unsupported(job, "model", reason)
    yield from mesh_limits.require_adjacent_ep_ranks(job)
    yield from mesh_limits.require_rdma_for_deepep(job)
    yield from _degrees(job)
    yield from _sequence_splits(job)
    yield from _optimizer(job, package)
    yield from _mtp(job, package)
    yield from fsdp_limits(job)
    yield from _dense_shards(job)
    yield from _expert_shards(job)
    yield from pipeline_limits(job)
    yield from _dualpipe_v(job)
    yield from _training(job)
    yield from _attention(job)
    yield from _switches(job)


def _degrees(job: Job) -> UnsupportedParts:
    model = job.scenario.model
    layout = job.scenario.layout
    if model.key_heads % layout.tp:
        narrower = with_degrees(job, tp=math.gcd(layout.tp, model.key_heads))
        yield unsupported(job, "layout.tp", f"it must divide the {model.key_heads} KV heads", narrower)

    its_etp = layout.tp if layout.ep == 1 else 1
    if model.experts and layout.etp != its_etp:
        reason = "it cuts experts by TP only when ep = 1, and then always"
        yield unsupported(job, "layout.etp", reason, with_degrees(job, etp=its_etp))

    if model.tied_embeddings and layout.pp > 1:
        yield unsupported(job, "layout.pp", "it cannot pipeline a model with tied embeddings", with_degrees(job, pp=1))
    # The first and the last chunk hold the embedding and the head, so they need no layer.
    inner_chunks = (layout.stage_layers or ())[1:-1]
    if 0 in inner_chunks:
        yield unsupported(job, "layout.stage_layers", "every stage must hold a module", "auto", PLAIN_1F1B)


def _sequence_splits(job: Job) -> UnsupportedParts:
    layout = job.scenario.layout
    pieces = layout.tp
    if layout.cp > 1:
        pieces *= 2 * layout.cp  # CP balances the causal mask by giving each rank two pieces
    if layout.sequence_parallel and job.scenario.training.seq_len % pieces:
        yield unsupported(job, "layout.sequence_parallel", "tp must divide each piece of a sequence", False)
    if layout.cp > 1:
        yield from require(job, "layout.cp_mode", "all-gather", reason="its CP always gathers keys and values")


def _optimizer(job: Job, package: str | None) -> UnsupportedParts:
    optimizer = job.scenario.optimizer
    if optimizer.master_dtype == "bf16":
        yield from require(job, "optimizer.state_dtype", "bf16", reason="with BF16 weights its moments are BF16 too")
    if optimizer.name != "muon":
        return
    if package == KIMI_PACKAGE:
        yield from _muon(job)
    else:
        yield unsupported(job, "optimizer.name", "it sets up Muon only for Kimi K2 and Moonlight", "adamw")


def _muon(job: Job) -> UnsupportedParts:
    for axis in ("tp", "cp", "pp"):
        if getattr(job.scenario.layout, axis) > 1:
            reason = f"its Muon does not work with {axis.upper()}"
            yield unsupported(job, f"layout.{axis}", reason, with_degrees(job, tp=1, cp=1, pp=1, etp=1), ADAMW)
    yield from require(job, "optimizer.distribution", "all-to-all", reason="its Muon always exchanges shards")
    yield from require(job, "optimizer.ns_variant", "standard", reason="it has only the standard iteration")
    yield from require(job, "optimizer.per_head", True, reason="its Muon takes the up-projections by head")
    yield from require(job, "optimizer.fuse_gate_up", False, reason="its Muon takes gate and up apart")
    yield from require(job, "optimizer.share_across_replicas", False, reason="each replica repeats the work")
    if job.scenario.optimizer.master_dtype == "fp32":
        yield from require(job, "optimizer.state_dtype", "fp32", reason="Muon's momentum has the weights' dtype")


def _mtp(job: Job, package: str | None) -> UnsupportedParts:
    layout = job.scenario.layout
    if not job.scenario.training.mtp_layers:
        return
    if package != DEEPSEEK_PACKAGE:
        yield unsupported(job, "training.mtp_layers", "only its DeepSeek models have MTP", 0)
    elif layout.pp > 1 or layout.cp > 1:
        reason = "its MTP works with neither PP nor CP"
        yield unsupported(job, "training.mtp_layers", reason, with_degrees(job, pp=1, cp=1), 0)
    else:
        yield from require(job, "stack.loss", "fused", "full", reason="its MTP loss is not chunked")


def _dense_shards(job: Job) -> UnsupportedParts:
    cp = job.scenario.layout.cp
    if mesh_limits.has_two_replica_counts(job):
        yield mesh_limits.unsupported_replica_counts(job, "it has one replica count for both", multiple_of_cp=True)
    elif job.mesh.size("dense_shard") % cp:
        reason = f"CP ranks always share a shard group, so it must be a multiple of cp = {cp}"
        yield unsupported(job, "layout.dense_shard", reason, *with_one_replica_count(job, multiple_of_cp=True))


def _expert_shards(job: Job) -> UnsupportedParts:
    model = job.scenario.model
    layout = job.scenario.layout
    if not model.experts or layout.sharding != "fsdp":
        return
    expert_shard = job.mesh.size("expert_shard")
    local_experts = model.experts // layout.ep
    ranks = job.mesh.gpus // layout.pp
    if layout.ep > 1:
        ranks = layout.ep * expert_shard
    its_split = "rows" if ranks > model.experts else "experts"

    if its_split == "rows" and layout.ep > 1 and job.scenario.optimizer.name == "muon":
        reason = f"{ranks} ranks would cut the rows of {model.experts} experts, and its Muon needs whole experts"
        yield unsupported(job, "layout.expert_shard", reason, *_with_expert_shard_up_to(job, local_experts), ADAMW)
    if expert_shard > 1:
        reason = f"it cuts rows if and only if the ranks that share them ({ranks}) outnumber the experts"
        yield from require(job, "layout.expert_split", its_split, reason=reason)
    if pads_expert_rows(job):
        divides_rows = math.gcd(expert_shard, model.hidden, model.expert_ffn // layout.etp)
        ways = _with_expert_shard_up_to(job, divides_rows) + _with_expert_shard_up_to(job, local_experts)
        yield unsupported(job, "layout.expert_shard", "FSDP2 cannot pad the experts' rows", *ways)


def _with_expert_shard_up_to(job: Job, limit: int) -> list[Tree]:
    """The widest shards that have one replica count and an `expert_shard` within the limit: one way out, or none."""
    expert_ranks = job.mesh.pool(EXPERT).size
    for replicas in divisors(math.gcd(job.mesh.size("dp"), expert_ranks)):
        if expert_ranks // replicas <= limit:
            return [with_replicas(job, replicas)]
    return []


def _dualpipe_v(job: Job) -> UnsupportedParts:
    """torchtitan always compiles FlexAttention, so its own tests (graph_trainer's) rule out DualPipeV with it."""
    if job.schedule.name != "dualpipe-v":
        return
    other_kernels = [kernel for kernel in _attention_kernels(job) if kernel != "flex"]
    if job.scenario.stack.attention == "flex" or not other_kernels:
        reason = "its FlexAttention is compiled, and a compiled backward pass cannot be split in two"
        with_other_kernel = [{"stack.attention": kernel} for kernel in other_kernels]
        yield unsupported(job, "layout.schedule", reason, "interleaved", *with_other_kernel)


def _training(job: Job) -> UnsupportedParts:
    training = job.scenario.training
    if isinstance(training.recompute, tuple):
        yield unsupported(job, "training.recompute", "it has no list of modules", "per-op", "full")
    if training.recompute_layers and training.recompute_layers < most_layers(job.scenario):
        yield unsupported(job, "training.recompute_layers", "it recomputes every layer or none", "auto")
    if training.precision in NEAREST_PRECISION:
        reason = "it has BF16, row-wise FP8, MXFP8 and NVFP4"
        yield unsupported(job, "training.precision", reason, NEAREST_PRECISION[training.precision])
    if job.scenario.model.experts:
        if training.precision == "nvfp4":
            yield unsupported(job, "training.precision", "it has no NVFP4 experts", "mxfp8")
        yield from require(job, "training.expert_forward_precision", None, reason="it has no NVFP4 experts")


def _attention_kernels(job: Job) -> list[str]:
    """The kernels that it can run for this job, of those that the planner has a curve for.

    Its variable-length attention has neither CP nor MLA, and takes the newest FlashAttention that the GPU has.
    On Blackwell, that is one with no curve.
    """
    system = job.scenario.system
    if job.scenario.layout.cp > 1 or job.scenario.model.is_mla:
        return ["flex"]
    if "flash3" in system.curves.attention_kernels:
        return ["flex", "flash3"]
    is_blackwell = "mxfp8" in system.precisions
    if is_blackwell:
        return ["flex"]
    return ["flex", "flash2"]


def _attention(job: Job) -> UnsupportedParts:
    yield from require(job, "stack.fp8_attention", False, reason="it has no FP8 attention")
    kernels = _attention_kernels(job)
    if job.scenario.stack.attention not in kernels:
        reason = f"of the kernels with a curve, it can run {' or '.join(kernels)} here"
        yield unsupported(job, "stack.attention", reason, *kernels)


def _switches(job: Job) -> UnsupportedParts:
    layout = job.scenario.layout
    stack = job.scenario.stack
    yield from require(job, "stack.grad_dtype", "fp32", reason="it reduces gradients in FP32")
    yield from require(job, "stack.gather_dtype", "bf16", reason="it gathers weights in the dtype that it computes in")
    if job.scenario.model.experts:
        yield from require(job, "stack.fused_moe", False, reason="it has no fused grouped MLP")
        yield from require(job, "stack.fp8_swiglu_input", False, reason="it saves the activation's input in BF16")
    if graphs_experts(job.scenario):
        yield from require(job, "stack.paged_stash", False, reason="it has no paged stash")
    elif job.scenario.model.experts:
        reason = "it drops tokens only in HybridEP's fixed buffers, which are for full CUDA graphs"
        yield from require(job, "training.capacity_factor", None, reason=reason)
    if layout.ep > 1:
        yield from require(job, "stack.ep_overlap", False, reason="it does not overlap dispatch with the experts' work")
    if uses_async_tp(job) and not stack.compile:
        yield unsupported(job, "stack.tp_overlap", "its asynchronous TP needs stack.compile", False)

    can_capture = layout.pp == 1 and (layout.ep == 1 or stack.dispatcher == "hybridep")
    if stack.cuda_graphs == "partial":
        yield unsupported(job, "stack.cuda_graphs", "it captures the whole pass or nothing", "none")
    elif stack.cuda_graphs == "full" and not can_capture:
        reason = "its graphs work without PP, and with EP only through HybridEP"
        yield unsupported(job, "stack.cuda_graphs", reason, "none")


def uses_async_tp(job: Job) -> bool:
    layout = job.scenario.layout
    return job.scenario.stack.tp_overlap and layout.tp > 1 and layout.sequence_parallel


FRAMEWORK = Framework(
    unsupported_parts,
    is_described_by=lambda stack: stack.like == "torchtitan",
    stack_name="torchtitan",
)
