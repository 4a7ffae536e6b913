"""Warnings for keys that were moved off their defaults where they cannot matter."""

from collections.abc import Iterator
from typing import NamedTuple

from planner.mesh.job import Job
from planner.mesh.schedules.one_f_one_b import OneFOneB
from planner.mesh.stages import most_layers
from planner.sim.diagnostics.unused_constants import unused_constants
from planner.spec.loading import profiles
from planner.spec.scenario import Scenario
from planner.spec.stack import Stack
from planner.spec.system import System
from planner.workload.finetuning_rules import lora_targets_of
from planner.workload.graph_capacity import graphs_experts
from planner.workload.imbalance import caps_each_expert, drops_tokens, offered_load
from planner.workload.legality import usual_distribution, usual_expert_split
from planner.workload.overlap import pairs_microbatches
from planner.workload.params import gather_dtype

MUON_KEYS = (
    "ns_steps",
    "ns_variant",
    "in_flight",
    "fuse_gate_up",
    "share_across_replicas",
    "per_head",
    "layers_per_task",
)


class NoEffect(NamedTuple):
    """Keys, perhaps none, that a circumstance leaves without effect."""

    keys: list[str]
    circumstance: str


def warnings(job: Job) -> Iterator[str]:
    """A resolved scenario gets the same ones as the scenario that it came from."""
    for check in (
        _optimizer,
        _experts,
        _capacity,
        _tp_and_cp,
        _kernels,
        _sharding,
        _finetuning,
        _pipeline,
        _network,
        _curves,
        _constants,
    ):
        for keys, circumstance in check(job):
            if keys:
                yield f"{', '.join(keys)}: no effect with {circumstance}."


def _optimizer(job: Job) -> Iterator[NoEffect]:
    scenario = job.scenario
    optimizer, sharding = scenario.optimizer, scenario.layout.sharding
    if optimizer.name != "muon":
        yield NoEffect(_changed(scenario, "optimizer", *MUON_KEYS), "AdamW")
        if optimizer.distribution != usual_distribution(scenario.layout):
            yield NoEffect(["optimizer.distribution"], "AdamW")
    if not scenario.model.gated:
        yield NoEffect(_changed(scenario, "optimizer", "fuse_gate_up"), "an MLP that has no gate")
    shared = _changed(scenario, "optimizer", "share_across_replicas")
    if job.mesh.size("dense_replicas") == job.mesh.size("expert_replicas") == 1:
        yield NoEffect(shared, "one replica")
    elif optimizer.name == "muon" and sharding == "ddp" and optimizer.distribution == "owner":
        yield NoEffect(shared, "ddp, whose owners are the replicas")


def _experts(job: Job) -> Iterator[NoEffect]:
    scenario = job.scenario
    layout, stack = scenario.layout, scenario.stack
    replicated = job.mesh.size("expert_replicas") > 1 and layout.sharding != "ddp"
    mesh = _changed(scenario, "layout", "mesh")
    if not scenario.model.experts:
        yield NoEffect(_changed(scenario, "training", "expert_forward_precision"), "a dense model")
        if stack.fused_moe:
            yield NoEffect(["stack.fused_moe"], "a dense model")
        if stack.fp8_swiglu_input:
            yield NoEffect(["stack.fp8_swiglu_input"], "a dense model")
        if replicated and layout.mesh != "shared":
            yield NoEffect(["layout.expert_shard"], "a dense model")
    elif replicated:  # a shared mesh still ties the two replica counts together
        mesh = []
    if layout.ep == 1:
        routing = [] if scenario.training.capacity_factor else _changed(scenario, "training", "routing")
        yield NoEffect(routing + mesh, "ep = 1")
        if stack.ep_overlap:
            yield NoEffect(["stack.ep_overlap"], "ep = 1")
        if stack.dispatcher != "all-to-all":
            yield NoEffect(["stack.dispatcher"], "ep = 1")
    elif layout.tp * layout.cp == layout.etp:
        yield NoEffect(mesh, f"tp·cp = {layout.etp}")


def _capacity(job: Job) -> Iterator[NoEffect]:
    scenario = job.scenario
    training, key = scenario.training, ["training.capacity_factor"]
    if scenario.stack.paged_stash and not graphs_experts(scenario):
        yield NoEffect(["stack.paged_stash"], "no experts spread by EP inside a full CUDA graph")
    if training.capacity_factor is None:
        return
    if not scenario.model.experts:
        yield NoEffect(key, "a dense model")
        return
    if drops_tokens(scenario) or graphs_experts(scenario):
        return
    if caps_each_expert(scenario):
        yield NoEffect(key, "experts whose loads hardly ever reach it")
    else:
        yield NoEffect(key, f"a busiest rank whose load is {offered_load(scenario):.3g} times the mean")


def _tp_and_cp(job: Job) -> Iterator[NoEffect]:
    scenario = job.scenario
    layout, stack = scenario.layout, scenario.stack
    if layout.cp == 1:
        yield NoEffect(_changed(scenario, "layout", "cp_mode"), "cp = 1")
    if layout.tp == 1:
        yield NoEffect(_changed(scenario, "layout", "sequence_parallel"), "tp = 1")
        if stack.tp_overlap and not profiles.shipped_stack(stack.like).get("tp_overlap"):
            yield NoEffect(["stack.tp_overlap"], "tp = 1")
    elif stack.tp_overlap and not layout.sequence_parallel:
        yield NoEffect(["stack.tp_overlap"], "sequence_parallel = false")


def _kernels(job: Job) -> Iterator[NoEffect]:
    model, training, stack = job.scenario.model, job.scenario.training, job.scenario.stack
    compiling_saves_memory = training.recompute == "per-op" and stack.habits.recompute_stops_early
    if stack.compile and stack.habits.fused_kernels and not compiling_saves_memory:
        yield NoEffect(["stack.compile"], "kernels that are already fused")
    documents = _changed(job.scenario, "training", "document_sigma")
    if not training.document_len:
        yield NoEffect(documents, "no training.document_len")
    elif stack.attention == "unfused":
        yield NoEffect(documents, "unfused attention, which computes every score")
    elif training.document_len > training.seq_len and not training.document_sigma:
        yield NoEffect(["training.document_len"], "a shorter seq_len")
    modules = training.recompute if isinstance(training.recompute, tuple) else ()
    if training.indexer_loss != "sparse" and (training.lora_rank or not model.index_heads):
        yield NoEffect(["training.indexer_loss"], "no indexer that is trained")
    if stack.fp8_attention and model.has_sparse_kernel:
        yield NoEffect(["stack.fp8_attention"], "sparse attention, whose kernel runs in BF16")
    has_dense_loss = model.index_heads and training.indexer_loss == "dense" and not training.lora_rank
    if model.has_sparse_kernel and not has_dense_loss and stack.attention not in ("unfused", _shipped_attention(stack)):
        yield NoEffect(["stack.attention"], "sparse attention, which has a kernel of its own")
    if "mla_up_proj" in modules and not (model.is_mla or model.compress_pattern):
        yield NoEffect(["recomputing mla_up_proj"], "a model that has no MLA")
    if not model.experts:
        yield NoEffect([f"recomputing {name}" for name in modules if name.startswith("moe")], "a dense model")
    if "mlp" in modules and not model.has_dense_layers:
        yield NoEffect(["recomputing mlp"], "a model that has no dense layer")


def _sharding(job: Job) -> Iterator[NoEffect]:
    scenario, layout = job.scenario, job.scenario.layout
    moe = scenario.model.experts > 0
    whole_experts = job.mesh.size("expert_shard") == 1
    if layout.sharding != "fsdp" and layout.reshard_after_forward != (layout.pp == 1):
        yield NoEffect(["layout.reshard_after_forward"], layout.sharding)
    if layout.expert_split != usual_expert_split(scenario, job.mesh):
        if not moe:
            yield NoEffect(["layout.expert_split"], "a dense model")
        elif layout.sharding != "fsdp":
            yield NoEffect(["layout.expert_split"], layout.sharding)
        elif whole_experts:
            yield NoEffect(["layout.expert_split"], "expert_shard = 1")
    if scenario.stack.gather_dtype != "bf16":
        unsharded = job.mesh.size("dense_shard") == 1 and (whole_experts or not moe)
        if layout.sharding == "ddp":
            yield NoEffect(["stack.gather_dtype"], "ddp")
        elif layout.sharding != "fsdp" and unsharded:
            yield NoEffect(["stack.gather_dtype"], f"{layout.sharding} over one rank")
        elif gather_dtype(scenario) != scenario.stack.gather_dtype:
            yield NoEffect(
                ["stack.gather_dtype"], "MXFP8 weights, which this stack keeps quantised but gathers in BF16"
            )


def _finetuning(job: Job) -> Iterator[NoEffect]:
    scenario, training = job.scenario, job.scenario.training
    if training.lora_rank:
        lacking = [target for target in training.lora_targets if target not in lora_targets_of(scenario)]
        yield NoEffect([f"adapters on {target}" for target in lacking], "a model that has no such matrices")
        if scenario.stack.gather_dtype == "fp8" and scenario.layout.sharding != "fsdp":
            yield NoEffect(["stack.gather_dtype"], "LoRA, whose frozen weights stay. See training.frozen_dtype")
        elif scenario.stack.gather_dtype == training.frozen_dtype == "fp8":
            yield NoEffect(["stack.gather_dtype"], "frozen weights that are stored in FP8")
    else:
        yield NoEffect(_changed(scenario, "training", "lora_targets", "frozen_dtype"), "no training.lora_rank")
    if not training.offload:
        yield NoEffect(_changed(scenario, "training", "offload_fraction"), "no training.offload")
        yield NoEffect(_not_as_shipped(scenario.system, "host_link_gb_per_s", "host_memory_gib"), "no training.offload")
    if "optimizer" not in training.offload:
        yield NoEffect(_not_as_shipped(scenario.system, "cpu_adam_gparams_per_s"), "an optimizer on the GPU")


def _not_as_shipped(system: System, *keys: str) -> list[str]:
    profile = profiles.profile("system", system.like, "cluster.system", {}) if system.like else {}
    return [f"cluster.{key}" for key in keys if getattr(system, key) != profile.get(key, getattr(system, key))]


def _pipeline(job: Job) -> Iterator[NoEffect]:
    scenario, schedule = job.scenario, job.schedule
    if schedule.pp == 1:
        paired = pairs_microbatches(scenario)
        one_in_flight = schedule.in_flight(0, microbatches=2, paired=False) == [1]
        if one_in_flight and not paired and not schedule.splits_backward:  # else a flush decides what is in flight
            yield NoEffect(_changed(scenario, "layout", "microbatches_per_flush"), "pp = 1")
        yield NoEffect(_changed(scenario, "layout", "stage_layers"), "pp = 1")
        if one_in_flight and not schedule.splits_backward and scenario.layout.schedule != OneFOneB.name:
            yield NoEffect(["layout.schedule"], "pp = 1")
        if paired and job.flush == 1:
            yield NoEffect(["stack.ep_overlap"], "one microbatch, which has none to pair with")
    layers = most_layers(scenario)
    if (scenario.training.recompute_layers or 0) > layers:
        yield NoEffect(
            ["training.recompute_layers"], f"stages of at most {layers} layers, since it counts in each stage"
        )


def _network(job: Job) -> Iterator[NoEffect]:
    system, gpus = job.scenario.system, job.mesh.gpus
    if gpus <= system.unit_gpus and system.oversubscription > 1:
        one_unit = f"a job inside one fabric unit of {system.unit_gpus:,} GPUs (cluster.domains_per_unit)"
        yield NoEffect(["cluster.oversubscription"], one_unit)
    if gpus <= system.gpus_per_domain:
        one_domain = f"one {system.scale_up_name} domain"
        yield NoEffect(_changed(job.scenario, "simulation", "slow_nics"), one_domain)
        if system.network != _shipped_network(system):
            yield NoEffect(["cluster.network"], one_domain)


def _shipped_network(system: System) -> str:
    profile = profiles.profile("system", system.like, "cluster.system", {}) if system.like else {}
    return str(profile.get("network", System.model_fields["network"].default))


def _curves(job: Job) -> Iterator[NoEffect]:
    """All link curves have one shape, and two of its constants do not apply to every one."""
    curves = job.scenario.system.curves
    few_peers = [f"cluster.curves.network.{name}.few_peers" for name, curve in curves.network if curve.few_peers]
    yield NoEffect(few_peers, f"a network curve, since it slows {job.scenario.system.scale_up_name} alone")
    sends = {"nvlink": curves.nvlink.send, "network": curves.network.send}
    hops = [f"cluster.curves.{tier}.send.hop_us" for tier, curve in sends.items() if curve.hop_us]
    yield NoEffect(hops, "a send, whose whole fixed time is latency_us")


def _constants(job: Job) -> Iterator[NoEffect]:
    for circumstance, keys in unused_constants(job):
        yield NoEffect(keys, circumstance)


def _shipped_attention(stack: Stack) -> str:
    attention: str = profiles.shipped_stack(stack.like).get("attention", stack.attention)
    return attention


def _changed(scenario: Scenario, section: str, *keys: str) -> list[str]:
    """Those of a section's `keys` that are not at their defaults."""
    table = getattr(scenario, section)
    fields = type(table).model_fields
    return [f"{section}.{key}" for key in keys if getattr(table, key) != fields[key].default]
