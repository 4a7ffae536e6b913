"""Single changes to a scenario that might help, the likeliest first. Some may be illegal."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from planner.mesh.job import legal_job
from planner.mesh.shards import ceil_div
from planner.sim.result import Result
from planner.studies.frameworks.support import policies
from planner.studies.step.advice_result import Changes
from planner.workload.blocks import Blocks
from planner.workload.ops import Alloc
from planner.workload.recompute import RecomputePolicy

Move = tuple[float, str, Any]  # a rough size of what it could save, to order moves by; a key; a value


def _ordered(result: Result, moves: Iterator[Move]) -> list[Changes]:
    scenario, ordered = result.scenario, []
    for size, key, value in sorted(moves, key=lambda move: -move[0]):
        section, name = key.split(".")
        changes = {key: list(value) if isinstance(value, tuple) else value}
        if name == "recompute" and scenario.training.recompute_layers is not None:
            changes["training.recompute_layers"] = "auto"
        if size > 0 and value and getattr(getattr(scenario, section), name) != value and changes not in ordered:
            ordered.append(changes)
    return ordered


def _activations_gib(result: Result) -> dict[RecomputePolicy, float]:
    """Roughly how much more each recompute policy would keep than the present one."""

    def kept(policy: RecomputePolicy, layers: int | None = None) -> float:
        training = result.scenario.training.model_copy(update={"recompute": policy, "recompute_layers": layers})
        blocks = Blocks(legal_job(replace(result.scenario, training=training)))
        every = [block for chunk in blocks.chunks for block in chunk]
        sizes = {block: sum(s.bytes for s in block.passes.forward if isinstance(s, Alloc)) for block in set(every)}
        return sum(sizes[block] for block in every)

    training = result.scenario.training
    now = kept(training.recompute, training.recompute_layers)
    scale = result.memory.breakdown_gib["activations"] / now
    scale = min(scale, 2**-30) if result.scenario.layout.pp == 1 else scale
    return {policy: (kept(policy) - now) * scale for policy in policies(result.scenario)}


def faster(result: Result, room_gib: float) -> list[Changes]:
    return _ordered(result, _faster(result, room_gib))


def _faster(result: Result, room_gib: float) -> Iterator[Move]:
    scenario, mesh, s, kernels = result.scenario, result.mesh, result.step.breakdown_s, result.step.kernels_s
    layout, training, stack, model = scenario.layout, scenario.training, scenario.stack, scenario.model
    spare = (room_gib - result.memory.needed_gib) / (1 + stack.tuning.slack)
    if s["recompute"]:
        more = _activations_gib(result)
        for policy in [policy for policy, gib in more.items() if 0 < gib < spare][:2]:
            yield s["recompute"], "training.recompute", policy
        if training.recompute == "full" and more.get("none", 0) > spare > 0:
            layers = min(training.recompute_layers or model.layers, ceil_div(model.layers, layout.pp))
            fewer = int(layers * spare / more["none"])
            yield s["recompute"] * fewer / layers, "training.recompute_layers", layers - fewer
    overheads = s["host"] + s["dp"] + 0.05 * s["compute"]
    if result.memory.breakdown_gib["activations"] < spare and mesh.microbatches > 1:
        yield overheads, "training.micro_batch", 2 * training.micro_batch
    yield s["bubble"] / 2, "training.micro_batch", training.micro_batch // 2
    yield s["host"], "stack.cuda_graphs", "partial" if model.experts and training.routing != "balanced" else "full"
    yield kernels["memory_bound"] * (not stack.fused), "stack.compile", True
    yield 0.3 * kernels["experts"], "stack.fused_moe", True
    yield kernels["attention"] / 2, "stack.attention", "cudnn"
    yield 0.1 * kernels["memory_bound"], "stack.loss", "fused"
    for axis in ("tp", "ep", "dp"):
        yield s[axis], f"stack.{axis}_overlap", True
    for dispatcher in ("deepep", "hybridep"):
        yield (s["ep"] + 0.1 * kernels["memory_bound"]) * (layout.ep > 1), "stack.dispatcher", dispatcher
    for axis, split in (("tp", 0.05), ("cp", 0.03), ("ep", 0.02)):
        yield (
            (s[axis] + split * s["compute"]) * (getattr(layout, axis) > 1),
            f"layout.{axis}",
            getattr(layout, axis) // 2,
        )
    yield (s["dp"] + 0.1 * kernels["experts"]) * bool(model.experts), "layout.ep", 2 * layout.ep
    for mode in ("all-gather", "ring", "all-to-all"):
        yield (s["cp"] + 0.02 * s["compute"]) * (layout.cp > 1), "layout.cp_mode", mode
    yield 0.7 * s["bubble"], "layout.vpp", 2 * layout.vpp
    yield s["bubble"] / 2 + s["pp"], "layout.pp", layout.pp // 2
    for schedule in ("zero-bubble", "dualpipe"):
        yield s["bubble"] / 2, "layout.schedule", schedule
    yield s["dp"], "layout.sharding", "zero1"
    yield s["dp"] / 2, "stack.grad_dtype", "bf16"
    for key in ("dense_shard", *["expert_shard"] * bool(model.experts)):
        yield s["dp"] / 2, f"layout.{key}", getattr(mesh, key) // 2
        yield s["optimizer"] / 2, f"layout.{key}", getattr(mesh, key) * 2
    if scenario.optimizer.name == "muon":
        yield s["optimizer"] / 2, "optimizer.share_across_replicas", True
        yield s["optimizer"] / 3, "optimizer.ns_variant", "gram"
        yield s["optimizer"] * (scenario.optimizer.distribution == "redundant"), "optimizer.distribution", "all-to-all"
        yield s["optimizer"] / 2 * (scenario.optimizer.in_flight < 3), "optimizer.in_flight", 3


def smaller(result: Result, limit_gib: float, layout: bool) -> list[Changes]:
    """Without `layout`, only the changes that a search does not make."""
    over = result.memory.needed_gib - limit_gib
    moves = (*_smaller_switches(result), *(_smaller_layouts(result, over) if layout else ()))
    return _ordered(result, (move for move in moves if move[0] > over / 20))


def _smaller_switches(result: Result) -> Iterator[Move]:
    gib, stack = result.memory.breakdown_gib, result.scenario.stack
    yield gib["activations"] / 2, "stack.loss", "chunked"
    yield gib["activations"] * (stack.attention == "unfused"), "stack.attention", "cudnn"
    yield gib["activations"] / 4 * (not stack.fused), "stack.compile", True
    yield gib["optimizer"] / 3, "optimizer.state_dtype", "bf16"
    yield (gib["gradients"] + gib["buffers"]) / 2, "stack.grad_dtype", "bf16"


def _smaller_layouts(result: Result, over_gib: float) -> Iterator[Move]:
    scenario, mesh, gib = result.scenario, result.mesh, result.memory.breakdown_gib
    layout, training, model = scenario.layout, scenario.training, scenario.model
    state, activations = gib["weights"] + gib["gradients"] + gib["optimizer"], gib["activations"]
    less = {policy: -more for policy, more in _activations_gib(result).items()} if activations > 0 else {}
    for policy in [*[policy for policy, saved in less.items() if saved > over_gib][:2], "full"]:
        yield less.get(policy, 0), "training.recompute", policy
    if training.recompute_layers is not None:
        yield less.get("full", 0), "training.recompute_layers", "auto"
    for micro_batch in (training.micro_batch // 2, 1):
        yield activations / 2, "training.micro_batch", micro_batch
    yield activations / 2 * (layout.schedule == "gpipe"), "layout.schedule", "interleaved" if layout.vpp > 1 else "1f1b"
    yield activations / 2, "layout.cp", 2 * layout.cp
    yield activations / 2 * (2 * layout.tp <= scenario.system.gpus_per_domain), "layout.tp", 2 * layout.tp
    unsharded = gib["gathered"] + gib["buffers"] + state * (layout.sharding != "fsdp")
    yield unsharded / 2 * bool(model.experts), "layout.ep", 2 * layout.ep
    yield unsharded / 2 * bool(model.experts) * (layout.ep == 1), "layout.ep", scenario.system.gpus_per_node
    yield state / 2 * (layout.sharding != "fsdp"), "layout.pp", 2 * layout.pp
    yield state / 2, "layout.sharding", "fsdp"
    yield gib["optimizer"] * (layout.sharding == "ddp"), "layout.sharding", "zero1"
    yield gib["gathered"] * (layout.sharding == "fsdp"), "layout.reshard_after_forward", True
    for key in ("dense", *["expert"] * bool(model.experts)):
        replicas = getattr(mesh, f"{key}_replicas") * (layout.sharding != "ddp")
        yield state * (replicas > 1), f"layout.{key}_shard", getattr(mesh, f"{key}_shard") * replicas
    yield state / 2, "cluster.gpus", 2 * scenario.cluster.gpus
