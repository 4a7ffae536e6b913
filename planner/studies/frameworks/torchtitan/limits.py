"""What torchtitan 0.3.0 cannot express."""

import math
from functools import cache
from typing import NamedTuple

from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.mesh.mesh import DENSE, EXPERT
from planner.mesh.stages import most_layers
from planner.spec.loading.profiles import load_model
from planner.spec.model import Model
from planner.spec.values import divisors
from planner.studies.frameworks import unsupported as shared
from planner.studies.frameworks.unsupported import UnsupportedParts, gap, only, with_degrees
from planner.workload.params import pads_expert_rows


class Flavor(NamedTuple):
    """A model in `torchtitan.models`, and the shipped config that lends it data, tokenizer and learning rate."""

    package: str
    name: str
    config: str


ADAMW = {"optimizer.name": "adamw"}
KIMI = "kimi_k2_7"
FLAVORS = {
    "kimi-k2.5": Flavor(KIMI, "Kimi-K2.5", "kimi_k2_5"),
    "moonlight-16b-a3b": Flavor(KIMI, "moonlight-16B-A3B", "moonlight_16b_a3b"),
    "deepseek-v3": Flavor("deepseek_v3", "671B", "deepseek_v3_671b"),
    "deepseek-v2": Flavor("deepseek_v3", "236B", "deepseek_v3_671b"),
    "deepseek-v2-lite": Flavor("deepseek_v3", "16B", "deepseek_v3_16b"),
    "gpt-oss-20b": Flavor("gpt_oss", "20b", "gpt_oss_20b"),
    "gpt-oss-120b": Flavor("gpt_oss", "120b", "gpt_oss_120b"),
    "llama-3.1-8b": Flavor("llama3", "8B", "llama3_8b"),
    "llama-3.1-70b": Flavor("llama3", "70B", "llama3_70b"),
    "llama-3.1-405b": Flavor("llama3", "405B", "llama3_70b"),
    "qwen3-0.6b": Flavor("qwen3", "0.6B", "qwen3_0_6b"),
    "qwen3-8b": Flavor("qwen3", "8B", "qwen3_14b"),
    "qwen3-32b": Flavor("qwen3", "32B", "qwen3_32b"),
    "qwen3-30b-a3b": Flavor("qwen3", "30B-A3B", "qwen3_30b_a3b"),
    "qwen3-235b-a22b": Flavor("qwen3", "235B-A22B", "qwen3_30b_a3b"),
}


def _shape(model: Model) -> tuple[object, ...]:
    sizes = {"kv_heads": model.key_heads, "head_dim": model.plain_dim, "v_head_dim": model.v_dim}
    unused = {"name", "description", "source", "context_len"}
    return tuple(sizes.get(key, value) for key, value in model if key not in unused)


@cache
def _flavors() -> dict[tuple[object, ...], Flavor]:
    return {_shape(load_model(name)): found for name, found in FLAVORS.items()}


def flavor(model: Model) -> Flavor | None:
    """The definition with this model's shape, whatever it is called."""
    return _flavors().get(_shape(model))


def gaps(job: Job) -> UnsupportedParts:
    found = flavor(job.scenario.model)
    package = found.package if found else ""
    if not found:
        yield gap(job, "model", "it defines no model of this shape, so `model()` in the recipe is yours to write")
    yield from shared.adjacent_ep(job)
    yield from _degrees(job)
    yield from _optimizer(job, package)
    yield from _mtp(job, package)
    yield from shared.fully_shard_only(job)
    yield from _shards(job)
    yield from shared.torch_pipelining(job)
    yield from _training(job)
    yield from _switches(job)


def _degrees(job: Job) -> UnsupportedParts:
    model, layout = job.scenario.model, job.scenario.layout
    etp = layout.tp if layout.ep == 1 else 1
    if model.key_heads % layout.tp:
        narrower = with_degrees(job, tp=math.gcd(layout.tp, model.key_heads))
        yield gap(job, "layout.tp", f"it must divide the {model.key_heads} KV heads", narrower)
    if model.experts and layout.etp != etp:
        yield gap(
            job, "layout.etp", "it cuts experts by TP only when ep = 1, and then always", with_degrees(job, etp=etp)
        )
    if model.tied_embeddings and layout.pp > 1:
        yield gap(job, "layout.pp", "it cannot pipeline a model with tied embeddings", with_degrees(job, pp=1))
    if 0 in (layout.stage_layers or ())[1:-1]:
        yield gap(job, "layout.stage_layers", "every stage must hold a module", "auto", shared.PLAIN_PIPELINE)
    if layout.sequence_parallel and job.scenario.training.seq_len % (
        layout.tp * (2 * layout.cp if layout.cp > 1 else 1)
    ):
        yield gap(job, "layout.sequence_parallel", "tp must divide each piece of a sequence", False)
    if layout.cp > 1:
        yield from only(job, "layout.cp_mode", "its CP always gathers keys and values", "all-gather")


def _optimizer(job: Job, package: str) -> UnsupportedParts:
    layout, optimizer = job.scenario.layout, job.scenario.optimizer
    if optimizer.master_dtype == "bf16":
        yield from only(job, "optimizer.state_dtype", "with BF16 weights its moments are BF16 too", "bf16")
    if optimizer.name != "muon":
        return
    if package != KIMI:
        yield gap(job, "optimizer.name", "it sets up Muon only for Kimi K2 and Moonlight", "adamw")
        return
    for axis in ("tp", "cp", "pp"):
        if getattr(layout, axis) > 1:
            ways = with_degrees(job, tp=1, cp=1, pp=1, etp=1), ADAMW
            yield gap(job, f"layout.{axis}", f"its Muon does not work with {axis.upper()}", *ways)
    yield from only(job, "optimizer.distribution", "its Muon always exchanges shards", "all-to-all")
    yield from only(job, "optimizer.ns_variant", "it has only the standard iteration", "standard")
    yield from only(job, "optimizer.per_head", "its Muon takes the up-projections by head", True)
    yield from only(job, "optimizer.fuse_gate_up", "its Muon takes gate and up apart", False)
    yield from only(job, "optimizer.share_across_replicas", "each replica repeats the work", False)
    if optimizer.master_dtype == "fp32":
        yield from only(job, "optimizer.state_dtype", "Muon's momentum has the weights' dtype", "fp32")


def _mtp(job: Job, package: str) -> UnsupportedParts:
    layout = job.scenario.layout
    if not job.scenario.training.mtp_layers:
        return
    if package != "deepseek_v3":
        yield gap(job, "training.mtp_layers", "only its DeepSeek models have MTP", 0)
    elif layout.pp > 1 or layout.cp > 1:
        yield gap(job, "training.mtp_layers", "its MTP works with neither PP nor CP", with_degrees(job, pp=1, cp=1), 0)
    else:
        yield from only(job, "stack.loss", "its MTP loss is not chunked", "fused", "full")


def _shards(job: Job) -> UnsupportedParts:
    model, layout, mesh = job.scenario.model, job.scenario.layout, job.mesh
    if shared.two_replica_counts(job):
        yield shared.replicas_gap(job, "it has one replica count for both", multiple_of_cp=True)
    elif mesh.size("dense_shard") % layout.cp:
        reason = f"CP ranks always share a shard group, so it must be a multiple of cp = {layout.cp}"
        yield gap(job, "layout.dense_shard", reason, *shared.with_replicas(job, multiple_of_cp=True))
    if not model.experts or layout.sharding != "fsdp":
        return
    ranks = layout.ep * mesh.size("expert_shard") if layout.ep > 1 else mesh.gpus // layout.pp
    split = "rows" if ranks > model.experts else "experts"
    if split == "rows" and layout.ep > 1 and job.scenario.optimizer.name == "muon":
        reason = f"{ranks} ranks would cut the rows of {model.experts} experts, and its Muon needs whole experts"
        yield gap(job, "layout.expert_shard", reason, *_narrowed(job, model.experts // layout.ep), ADAMW)
    if mesh.size("expert_shard") > 1:
        reason = f"it cuts rows if and only if the ranks that share them ({ranks}) outnumber the experts"
        yield from only(job, "layout.expert_split", reason, split)
    if pads_expert_rows(job):
        even = math.gcd(mesh.size("expert_shard"), model.hidden, model.expert_ffn // layout.etp)
        ways = _narrowed(job, even) + _narrowed(job, model.experts // layout.ep)
        yield gap(job, "layout.expert_shard", "FSDP2 cannot pad the experts' rows", *ways)


def _narrowed(job: Job, most: int) -> list[Tree]:
    """The widest shards, with one replica count, that cut the experts at most `most` ways."""
    dense, experts = job.mesh.pool(DENSE).size, job.mesh.pool(EXPERT).size
    counts = [count for count in divisors(math.gcd(job.mesh.size("dp"), experts)) if experts // count <= most]
    return [{"layout.dense_shard": dense // count, "layout.expert_shard": experts // count} for count in counts[:1]]


def _training(job: Job) -> UnsupportedParts:
    model, training = job.scenario.model, job.scenario.training
    if isinstance(training.recompute, tuple):
        yield gap(job, "training.recompute", "it has no list of modules", "per-op", "full")
    if 0 < (training.recompute_layers or 0) < most_layers(job.scenario):
        yield gap(job, "training.recompute_layers", "it recomputes every layer or none", "auto")
    if training.precision in ("fp16", "fp8-block"):
        nearest = "bf16" if training.precision == "fp16" else "fp8"
        yield gap(job, "training.precision", "it has BF16, row-wise FP8, MXFP8 and NVFP4", nearest)
    if model.experts and training.precision == "nvfp4":
        yield gap(job, "training.precision", "it has no NVFP4 experts", "mxfp8")
    if model.experts:
        yield from only(job, "training.expert_forward_precision", "it has no NVFP4 experts", None)


def _switches(job: Job) -> UnsupportedParts:
    model, layout, stack = job.scenario.model, job.scenario.layout, job.scenario.stack
    kernels = job.scenario.system.curves.attention_kernels
    # Its variable-length attention takes the newest FlashAttention that the GPU has: on Blackwell, not one of ours.
    flash = "flash3" if "flash3" in kernels else "" if "mxfp8" in job.scenario.system.precisions else "flash2"
    usable = ["flex"] + [flash] * bool(flash and layout.cp == 1 and not model.latent)
    yield from only(job, "stack.fp8_attention", "it has no FP8 attention", False)
    if stack.attention not in usable:
        yield gap(
            job, "stack.attention", f"of the kernels with a curve, it can run {' or '.join(usable)} here", *usable
        )
    yield from only(job, "stack.grad_dtype", "it reduces gradients in FP32", "fp32")
    yield from only(job, "stack.gather_dtype", "it gathers weights in the dtype that it computes in", "bf16")
    if model.experts:
        yield from only(job, "stack.fused_moe", "it has no fused grouped MLP", False)
    if layout.ep > 1:
        yield from only(job, "stack.ep_overlap", "it does not overlap dispatch with the experts' work", False)
    if layout.tp > 1 and layout.sequence_parallel and stack.tp_overlap and not stack.compile:
        yield gap(job, "stack.tp_overlap", "its asynchronous TP needs stack.compile", False)
    if stack.cuda_graphs == "partial":
        yield gap(job, "stack.cuda_graphs", "it captures the whole pass or nothing", "none")
    if stack.cuda_graphs == "full" and (layout.pp > 1 or (layout.ep > 1 and stack.dispatcher != "hybridep")):
        yield gap(job, "stack.cuda_graphs", "its graphs work without PP, and with EP only through HybridEP", "none")
