"""Candidate changes for the advice: single keys that might save time or memory, the likeliest first.

Each comes with a rough estimate of what it could save, taken from the step's breakdown. The estimate only orders the
candidates, and is never shown. Some candidates may be illegal.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from planner.mesh.schedules import SCHEDULES, schedule_named, schedule_of
from planner.mesh.schedules.base import Schedule
from planner.mesh.shards import ceil_div
from planner.sim.diagnostics.warnings import TIGHT
from planner.sim.result import GIB, Result
from planner.spec.scenario import OFFLOADS, Scenario
from planner.studies.frameworks.support import recompute_policies
from planner.studies.step.advice_result import Changes
from planner.workload.blocks import Blocks
from planner.workload.legality import legal_job
from planner.workload.ops import Alloc
from planner.workload.recompute import RecomputePolicy

POLICIES_TRIED = 2  # of the activation checkpointing policies that would do
# The share of compute time that a degree of parallelism costs by making kernels smaller.
SPLIT_COSTS = {"tp": 0.05, "cp": 0.03, "ep": 0.02}
FUSED_IN_MEGATRON = ("mxfp8", "nvfp4")  # the precisions in which Transformer Engine has fused kernels for experts


class CandidateChange(NamedTuple):
    saving: float
    """In seconds or in GiB."""
    key: str
    value: Any


def for_speed(result: Result, limit_gib: float) -> list[Changes]:
    """The changes that might speed a job up, if it may use `limit_gib` of memory."""
    spare_gib = (limit_gib - result.memory.needed_gib) / (1 + result.scenario.stack.tuning.slack)
    candidates = [
        *_less_recompute(result, spare_gib),
        *_other_micro_batches(result, spare_gib),
        *_faster_kernels(result),
        *_less_exposed_communication(result),
        *_smaller_bubble(result),
        *_cheaper_data_parallelism(result),
        *_faster_muon(result),
        *_less_offload(result),
    ]
    return _ranked(result.scenario, candidates)


def for_memory(result: Result, limit_gib: float, change_layout: bool) -> list[Changes]:
    """The changes that might save at least a twentieth of the memory over `limit_gib`.

    Without `change_layout`, only those that a search does not make.
    """
    over_gib = result.memory.needed_gib - limit_gib
    candidates = [*_leaner_stack(result), *_other_offload(result)]
    if change_layout:
        candidates += _more_recompute(result, over_gib)
        candidates += _fewer_activations(result)
        candidates += _less_state(result)
    return _ranked(result.scenario, [candidate for candidate in candidates if candidate.saving > over_gib / 20])


def _ranked(scenario: Scenario, candidates: Iterable[CandidateChange]) -> list[Changes]:
    """The candidates as overrides, largest saving first, without repeats and those that change or save nothing."""
    ranked = []
    for saving, key, value in sorted(candidates, key=lambda candidate: -candidate.saving):
        table, name = key.split(".")
        present_value = getattr(getattr(scenario, table), name)
        if saving <= 0 or value == present_value:
            continue
        if not value:  # half of a degree of 1
            continue
        if isinstance(value, tuple):
            value = list(value)
        changes = {key: value}
        if name == "recompute" and scenario.training.recompute_layers is not None:
            changes["training.recompute_layers"] = "auto"
        if changes not in ranked:
            ranked.append(changes)
    return ranked


# Activation checkpointing


def _saved_activation_bytes(scenario: Scenario, policy: RecomputePolicy, layers: int | None = None) -> float:
    """What one microbatch's forward pass through the whole model keeps for the backward pass, under a policy."""
    training = scenario.training.model_copy(update={"recompute": policy, "recompute_layers": layers})
    job = legal_job(replace(scenario, training=training))
    blocks = [block for chunk in Blocks(job).chunks for block in chunk]
    bytes_of = {}
    for block in set(blocks):
        bytes_of[block] = sum(op.bytes for op in block.passes.forward if isinstance(op, Alloc))
    return sum(bytes_of[block] for block in blocks)


def _extra_activations_gib(result: Result) -> dict[RecomputePolicy, float]:
    """Roughly how much more memory each recompute policy would take than the present one."""
    scenario = result.scenario
    training = scenario.training
    present_bytes = _saved_activation_bytes(scenario, training.recompute, training.recompute_layers)
    gib_per_byte = result.memory.breakdown_gib["activations"] / present_bytes
    if scenario.layout.pp == 1:  # only one microbatch is in flight
        gib_per_byte = min(gib_per_byte, 1 / GIB)
    return {
        policy: (_saved_activation_bytes(scenario, policy) - present_bytes) * gib_per_byte
        for policy in recompute_policies(scenario)
    }


def _less_recompute(result: Result, spare_gib: float) -> Iterator[CandidateChange]:
    recompute_s = result.step.breakdown_s["recompute"]
    if not recompute_s:
        return
    extra_gib = _extra_activations_gib(result)
    affordable = [policy for policy, gib in extra_gib.items() if 0 < gib < spare_gib]
    for policy in affordable[:POLICIES_TRIED]:
        yield CandidateChange(recompute_s, "training.recompute", policy)

    # If not every layer's activations can be kept, some layers' can.
    scenario = result.scenario
    if scenario.training.recompute == "full" and 0 < spare_gib < extra_gib.get("none", 0):
        stage_layers = ceil_div(scenario.model.layers, scenario.layout.pp)
        recomputed = min(scenario.training.recompute_layers or scenario.model.layers, stage_layers)
        kept = int(recomputed * spare_gib / extra_gib["none"])
        yield CandidateChange(recompute_s * kept / recomputed, "training.recompute_layers", recomputed - kept)


def _more_recompute(result: Result, over_gib: float) -> Iterator[CandidateChange]:
    if result.memory.breakdown_gib["activations"] <= 0:
        return
    saved_gib = {policy: -gib for policy, gib in _extra_activations_gib(result).items()}
    sufficient = [policy for policy, gib in saved_gib.items() if gib > over_gib]
    for policy in sufficient[:POLICIES_TRIED]:
        yield CandidateChange(saved_gib[policy], "training.recompute", policy)
    full_gib = saved_gib.get("full", 0)
    yield CandidateChange(full_gib, "training.recompute", "full")
    if result.scenario.training.recompute_layers is not None:
        yield CandidateChange(full_gib, "training.recompute_layers", "auto")


# Changes that save time


def _other_micro_batches(result: Result, spare_gib: float) -> Iterator[CandidateChange]:
    time_s = result.step.breakdown_s
    micro_batch = result.scenario.training.micro_batch
    if result.memory.breakdown_gib["activations"] < spare_gib and result.mesh.microbatches > 1:
        overhead_s = time_s["host"] + time_s["dp"] + 0.05 * time_s["compute"]
        yield CandidateChange(overhead_s, "training.micro_batch", 2 * micro_batch)
    yield CandidateChange(time_s["bubble"] / 2, "training.micro_batch", micro_batch // 2)


def _faster_kernels(result: Result) -> Iterator[CandidateChange]:
    scenario = result.scenario
    kernels_s = result.step.kernels_s
    has_dynamic_shapes = scenario.model.experts and scenario.training.routing != "balanced"
    cuda_graphs = "partial" if has_dynamic_shapes else "full"
    yield CandidateChange(result.step.breakdown_s["host"], "stack.cuda_graphs", cuda_graphs)
    if not scenario.stack.fused:
        yield CandidateChange(kernels_s["memory_bound"], "stack.compile", True)
    if scenario.stack.supports.limits_of != "megatron" or scenario.training.precision in FUSED_IN_MEGATRON:
        yield CandidateChange(0.3 * kernels_s["experts"], "stack.fused_moe", True)
    yield CandidateChange(kernels_s["attention"] / 2, "stack.attention", "cudnn")
    yield CandidateChange(0.1 * kernels_s["memory_bound"], "stack.loss", "fused")


def _less_exposed_communication(result: Result) -> Iterator[CandidateChange]:
    layout = result.scenario.layout
    time_s = result.step.breakdown_s
    kernels_s = result.step.kernels_s
    for axis in ("tp", "ep", "dp"):
        yield CandidateChange(time_s[axis], f"stack.{axis}_overlap", True)
    if layout.ep > 1:
        dispatch_s = time_s["ep"] + 0.1 * kernels_s["memory_bound"]
        for dispatcher in ("deepep", "hybridep"):
            yield CandidateChange(dispatch_s, "stack.dispatcher", dispatcher)
        yield CandidateChange(time_s["ep"] / 2, "stack.dispatcher", "all-to-all")  # it often wins on EFA
    for axis, split_cost in SPLIT_COSTS.items():
        degree = getattr(layout, axis)
        if degree > 1:
            yield CandidateChange(time_s[axis] + split_cost * time_s["compute"], f"layout.{axis}", degree // 2)
    if result.scenario.model.experts:
        yield CandidateChange(time_s["dp"] + 0.1 * kernels_s["experts"], "layout.ep", 2 * layout.ep)
    if layout.cp > 1:
        context_s = time_s["cp"] + 0.02 * time_s["compute"]
        for mode in ("all-gather", "ring", "all-to-all"):
            yield CandidateChange(context_s, "layout.cp_mode", mode)


def _smaller_bubble(result: Result) -> Iterator[CandidateChange]:
    layout = result.scenario.layout
    bubble_s = result.step.breakdown_s["bubble"]
    yield CandidateChange(0.7 * bubble_s, "layout.vpp", 2 * layout.vpp)
    yield CandidateChange(bubble_s / 2 + result.step.breakdown_s["pp"], "layout.pp", layout.pp // 2)
    for name, kind in SCHEDULES.items():
        schedule = schedule_named(name, layout.pp, kind.fixed_vpp or layout.vpp)
        if schedule.splits_backward:
            yield CandidateChange(bubble_s / 2, "layout.schedule", name)


def _cheaper_data_parallelism(result: Result) -> Iterator[CandidateChange]:
    dp_s = result.step.breakdown_s["dp"]
    optimizer_s = result.step.breakdown_s["optimizer"]
    yield CandidateChange(dp_s, "layout.sharding", "zero1")
    yield CandidateChange(dp_s / 2, "stack.grad_dtype", "bf16")
    for key, width, _ in _shard_groups(result):
        yield CandidateChange(dp_s / 2, key, width // 2)
        yield CandidateChange(optimizer_s / 2, key, width * 2)


def _shard_groups(result: Result) -> Iterator[tuple[str, int, int]]:
    """For the dense weights and any experts: the key of their shard width, that width, and their replicas."""
    mesh = result.mesh
    yield "layout.dense_shard", mesh.dense_shard, mesh.dense_replicas
    if result.scenario.model.experts:
        yield "layout.expert_shard", mesh.expert_shard, mesh.expert_replicas


def _faster_muon(result: Result) -> Iterator[CandidateChange]:
    optimizer = result.scenario.optimizer
    if optimizer.name != "muon":
        return
    optimizer_s = result.step.breakdown_s["optimizer"]
    yield CandidateChange(optimizer_s / 2, "optimizer.share_across_replicas", True)
    yield CandidateChange(optimizer_s / 3, "optimizer.ns_variant", "gram")
    if optimizer.distribution == "redundant":
        yield CandidateChange(optimizer_s, "optimizer.distribution", "all-to-all")
    if optimizer.in_flight < 3:
        yield CandidateChange(optimizer_s / 2, "optimizer.in_flight", 3)


def _less_offload(result: Result) -> Iterator[CandidateChange]:
    offload, time_s = result.scenario.training.offload, result.step.breakdown_s
    for part in offload:
        others = tuple(other for other in offload if other != part)
        yield CandidateChange(
            time_s["optimizer" if part == "optimizer" else "offload"], "training.offload", others or "none"
        )


# Changes that save memory


def _other_offload(result: Result) -> Iterator[CandidateChange]:
    """More of it, or less if it is the host that is full."""
    training, memory, gib = result.scenario.training, result.memory, result.memory.breakdown_gib
    if not memory.fits_host:
        share = training.offload_fraction * TIGHT * memory.host_capacity_gib / memory.host_gib
        yield CandidateChange(memory.host_gib, "training.offload_fraction", math.floor(100 * share) / 100)
        for candidate in _less_offload(result):
            yield candidate._replace(saving=memory.host_gib / len(training.offload))
        return
    state_gib = gib["weights"] + gib["gradients"] + gib["optimizer"]
    savings: dict[tuple[str, ...], float] = {("optimizer",): gib["optimizer"], ("activations",): gib["activations"]}
    savings[("weights",) if training.lora_rank else ("optimizer", "weights")] = state_gib
    for parts, saved_gib in savings.items():
        more = tuple(part for part in OFFLOADS if part in parts or part in training.offload)
        yield CandidateChange(saved_gib, "training.offload", more)
    if training.offload:
        yield CandidateChange(memory.host_gib, "training.offload_fraction", 1.0)


def _leaner_stack(result: Result) -> Iterator[CandidateChange]:
    gib = result.memory.breakdown_gib
    stack = result.scenario.stack
    yield CandidateChange(gib["activations"] / 2, "stack.loss", "chunked")
    if stack.attention == "unfused":
        yield CandidateChange(gib["activations"], "stack.attention", "cudnn")
    if not stack.fused:
        yield CandidateChange(gib["activations"] / 4, "stack.compile", True)
    yield CandidateChange(gib["optimizer"] / 3, "optimizer.state_dtype", "bf16")
    yield CandidateChange((gib["gradients"] + gib["buffers"]) / 2, "stack.grad_dtype", "bf16")
    training = result.scenario.training
    if training.lora_rank:
        narrower = "bf16" if training.frozen_dtype == "fp32" else "fp8"
        yield CandidateChange(gib["weights"] / 2, "training.frozen_dtype", narrower)


def _fewer_activations(result: Result) -> Iterator[CandidateChange]:
    scenario = result.scenario
    layout = scenario.layout
    half_gib = result.memory.breakdown_gib["activations"] / 2
    yield CandidateChange(half_gib, "training.micro_batch", scenario.training.micro_batch // 2)
    yield CandidateChange(half_gib, "training.micro_batch", 1)
    if _keeps_every_microbatch(schedule_of(layout)):
        default_schedule = schedule_of(layout.model_copy(update={"schedule": None}))
        yield CandidateChange(half_gib, "layout.schedule", default_schedule.name)
    yield CandidateChange(half_gib, "layout.cp", 2 * layout.cp)
    if 2 * layout.tp <= scenario.system.gpus_per_domain:
        yield CandidateChange(half_gib, "layout.tp", 2 * layout.tp)


def _keeps_every_microbatch(schedule: Schedule) -> bool:
    """Whether all forward passes come before any backward pass, even in a step that is longer than a warm-up."""
    warmup, period = schedule.steady_state(paired=False)
    microbatches = warmup + period
    return min(schedule.in_flight(0, microbatches, paired=False)) == microbatches


def _less_state(result: Result) -> Iterator[CandidateChange]:
    """Changes that spread the weights, gradients and optimizer state over more GPUs."""
    scenario = result.scenario
    layout = scenario.layout
    gib = result.memory.breakdown_gib
    state_gib = gib["weights"] + gib["gradients"] + gib["optimizer"]
    if not result.memory.fits_host:
        state_gib += result.memory.host_gib
    if scenario.model.experts:
        unsharded_gib = gib["gathered"] + gib["buffers"]
        if layout.sharding != "fsdp":
            unsharded_gib += state_gib
        yield CandidateChange(unsharded_gib / 2, "layout.ep", 2 * layout.ep)
        if layout.ep == 1:
            yield CandidateChange(unsharded_gib / 2, "layout.ep", scenario.system.gpus_per_node)

    if layout.sharding == "fsdp":
        yield CandidateChange(gib["gathered"], "layout.reshard_after_forward", True)
    else:
        yield CandidateChange(state_gib / 2, "layout.pp", 2 * layout.pp)
        yield CandidateChange(state_gib / 2, "layout.sharding", "fsdp")

    if layout.sharding == "zero1":
        yield CandidateChange(gib["gradients"] / 2, "layout.sharding", "zero2")
    if layout.sharding == "ddp":
        yield CandidateChange(gib["optimizer"], "layout.sharding", "zero1")
    else:
        for key, width, replicas in _shard_groups(result):
            if replicas > 1:
                yield CandidateChange(state_gib, key, width * replicas)
    yield CandidateChange(state_gib / 2, "cluster.gpus", 2 * scenario.cluster.gpus)
