"""What torchtitan 0.3.0 cannot express. In each reason, "it" is torchtitan."""

import math

from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.mesh.mesh import EXPERT
from planner.mesh.stages import most_layers
from planner.spec.values import divisors
from planner.studies.frameworks import mesh_limits
from planner.studies.frameworks.dispatchers import dispatcher_limits
from planner.studies.frameworks.framework import Framework
from planner.studies.frameworks.pytorch.limits import TORCH_SCHEDULES, fsdp_limits, pipeline_limits
from planner.studies.frameworks.torchtitan.flavors import DEEPSEEK_PACKAGE, KIMI_PACKAGE, package_of
from planner.studies.frameworks.torchtitan.settings import attention_kernels, model_limits, setting_limits
from planner.studies.frameworks.unsupported import UnsupportedParts, require, unsupported
from planner.studies.frameworks.ways_out import PLAIN_1F1B, with_degrees, with_one_replica_count, with_replicas
from planner.workload.graph_capacity import graphs_experts
from planner.workload.params import pads_expert_rows

ADAMW: Tree = {"optimizer.name": "adamw"}


def layout_limits(job: Job) -> UnsupportedParts:
    package = package_of(job.scenario.model)
    yield from mesh_limits.require_adjacent_ep_ranks(job)
    yield from dispatcher_limits(job)
    yield from _degrees(job)
    yield from mesh_limits.require_quantisable_cuts(job)
    yield from _sequence_splits(job)
    if job.scenario.optimizer.name == "muon" and package == KIMI_PACKAGE:
        yield from _muon(job)
    if job.scenario.training.mtp_layers and package == DEEPSEEK_PACKAGE:
        yield from _mtp(job)
    yield from fsdp_limits(job)
    yield from _dense_shards(job)
    yield from _expert_shards(job)
    yield from pipeline_limits(job)
    yield from _split_backward(job)
    yield from _recompute(job)
    yield from _kernels(job)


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


def _muon(job: Job) -> UnsupportedParts:
    for axis in ("tp", "cp", "pp"):
        if getattr(job.scenario.layout, axis) > 1:
            reason = f"its Muon does not work with {axis.upper()}"
            yield unsupported(job, f"layout.{axis}", reason, with_degrees(job, tp=1, cp=1, pp=1, etp=1), ADAMW)


def _mtp(job: Job) -> UnsupportedParts:
    if job.scenario.layout.pp > 1 or job.scenario.layout.cp > 1:
        reason = "its MTP works with neither PP nor CP"
        yield unsupported(job, "training.mtp_layers", reason, with_degrees(job, pp=1, cp=1), 0)


def _dense_shards(job: Job) -> UnsupportedParts:
    cp = job.scenario.layout.cp
    if mesh_limits.has_two_replica_counts(job):
        yield mesh_limits.unsupported_replica_counts(job, "it has one replica count for both", multiple_of_cp=True)
    elif job.mesh.size("dense_shard") % cp:
        reason = f"CP ranks always share a shard group, so it must be a multiple of cp = {cp}"
        yield unsupported(job, "layout.dense_shard", reason, *with_one_replica_count(job, multiple_of_cp=True))


def _ranks_that_share_experts(job: Job) -> int:
    layout = job.scenario.layout
    if layout.ep > 1:
        return layout.ep * job.mesh.size("expert_shard")
    return job.mesh.gpus // layout.pp


def derived_layout(job: Job) -> Tree:
    """It has no setting for the dimension along which FSDP cuts the experts."""
    experts = job.scenario.model.experts
    if not experts or job.scenario.layout.sharding != "fsdp" or job.mesh.size("expert_shard") == 1:
        return {}
    return {"expert_split": "rows" if _ranks_that_share_experts(job) > experts else "experts"}


def _expert_shards(job: Job) -> UnsupportedParts:
    model = job.scenario.model
    layout = job.scenario.layout
    if not model.experts or layout.sharding != "fsdp":
        return
    expert_shard = job.mesh.size("expert_shard")
    local_experts = model.experts // layout.ep
    ranks = _ranks_that_share_experts(job)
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


def _split_backward(job: Job) -> UnsupportedParts:
    """torchtitan always compiles FlexAttention, so its own tests (graph_trainer's) rule out these schedules with it."""
    schedule = job.schedule
    if schedule.pp == 1 or not schedule.splits_backward or schedule.name not in TORCH_SCHEDULES:
        return
    other_kernels = []
    if job.scenario.layout.cp == 1:
        other_kernels = [kernel for kernel in attention_kernels(job.scenario) if kernel != "flex"]
    if job.scenario.stack.attention == "flex" or not other_kernels:
        reason = "its FlexAttention is compiled, and a compiled backward pass cannot be split in two"
        same_chunks = "interleaved" if schedule.vpp > 1 else "1f1b"
        with_other_kernel = [{"stack.attention": kernel} for kernel in other_kernels]
        yield unsupported(job, "layout.schedule", reason, same_chunks, *with_other_kernel)


def _recompute(job: Job) -> UnsupportedParts:
    training = job.scenario.training
    if isinstance(training.recompute, tuple):
        yield unsupported(job, "training.recompute", "it has no list of modules", "per-op", "full")
    if training.recompute_layers and training.recompute_layers < most_layers(job.scenario):
        yield unsupported(job, "training.recompute_layers", "it recomputes every layer or none", "auto")


def _kernels(job: Job) -> UnsupportedParts:
    scenario = job.scenario
    stack = scenario.stack
    if scenario.layout.cp > 1 and stack.attention != "flex" and stack.attention in attention_kernels(scenario):
        yield unsupported(job, "stack.attention", "its variable-length attention has no CP", "flex")
    if stack.cuda_graphs != "full":
        return
    if scenario.layout.pp > 1:
        yield unsupported(job, "stack.cuda_graphs", "its graphs do not work with PP", "none")
    if scenario.model.experts and not graphs_experts(scenario):
        reason = "it drops tokens only in HybridEP's fixed buffers, which need EP"
        yield from require(job, "training.capacity_factor", None, reason=reason)


FRAMEWORK = Framework(
    layout_limits,
    setting_limits,
    is_described_by=lambda stack: stack.like == "torchtitan",
    stack_name="torchtitan",
    model_limits=model_limits,
    takes_users_model=True,
    derived_layout=derived_layout,
)
