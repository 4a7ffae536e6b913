"""A part of a plan that a framework cannot express, and the limits that several frameworks share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from planner.files.tree import Tree
from planner.mesh.groups import Group
from planner.mesh.job import Job
from planner.mesh.mesh import DENSE, EXPERT
from planner.spec.values import divisors

PLAIN_PIPELINE: Tree = {"layout.schedule": "1f1b", "layout.vpp": 1, "layout.stage_layers": "auto"}


@dataclass(frozen=True)
class Unsupported:
    """Each of `ways_out` is a set of overrides that closes the gap. A gap in the model has none."""

    key: str
    value: Any
    reason: str
    ways_out: tuple[Tree, ...]


UnsupportedParts = Iterator[Unsupported]


def value_of(job: Job, key: str) -> Any:
    return job.scenario.model.name if key == "model" else attrgetter(key)(job.scenario)


def gap(job: Job, key: str, reason: str, *ways_out: Any) -> Unsupported:
    """A way out is a table of overrides, or just another value for `key`."""
    return Unsupported(key, value_of(job, key), reason, tuple(w if isinstance(w, dict) else {key: w} for w in ways_out))


def only(job: Job, key: str, reason: str, *values: Any) -> UnsupportedParts:
    """A gap unless `key` has one of `values`, the first of which is the way out."""
    if value_of(job, key) not in values:
        yield gap(job, key, reason, "auto" if values[0] is None else values[0])


def with_degrees(job: Job, **degrees: int) -> Tree:
    """Overrides for new degrees, with the shard widths and micro-batch cut to what still divides."""
    layout, training = job.scenario.layout.model_copy(update=degrees), job.scenario.training
    stage = job.mesh.gpus // layout.pp
    dp, experts = max(1, stage // (layout.tp * layout.cp)), max(1, stage // (layout.etp * layout.ep))
    changes: Tree = {f"layout.{axis}": degree for axis, degree in degrees.items()}
    changes["training.micro_batch"] = math.gcd(training.micro_batch, training.global_batch // dp)
    changes["layout.microbatches_per_flush"] = "auto"
    if layout.sharding != "ddp":
        for axes, pool in ((DENSE, stage // layout.tp), (EXPERT, experts)):
            changes[f"layout.{axes.shard}"] = pool // math.gcd(pool, job.mesh.size(axes.replicas))
    return changes | (PLAIN_PIPELINE | {"layout.reshard_after_forward": "auto"} if layout.pp == 1 else {})


def with_replicas(job: Job, multiple_of_cp: bool = False) -> list[Tree]:
    """Overrides that give both meshes one replica count: near the dense one, near the experts', and one."""
    mesh, moe = job.mesh, job.scenario.model.experts > 0
    dense, experts = mesh.pool(DENSE), mesh.pool(EXPERT)
    common = math.gcd(mesh.size("dp") if multiple_of_cp else dense.size, experts.size if moe else 0)
    wanted = [mesh.size("expert_replicas"), mesh.size("dense_replicas")] if moe else [mesh.size("dense_replicas")]
    counts = [max(count for count in divisors(common) if count <= most) for most in (*wanted, 1)]
    return [
        {"layout.dense_shard": dense.size // count, "layout.expert_shard": experts.size // count if moe else "auto"}
        for count in dict.fromkeys(counts)
    ]


def two_replica_counts(job: Job) -> bool:
    return job.scenario.model.experts > 0 and job.mesh.replicas_differ


def replicas_gap(job: Job, rule: str, multiple_of_cp: bool = False) -> Unsupported:
    counts = f"{job.mesh.size('dense_replicas')} dense and {job.mesh.size('expert_replicas')} expert replicas"
    return gap(job, "layout.dense_shard", f"this makes {counts}, and {rule}", *with_replicas(job, multiple_of_cp))


def adjacent_ep(job: Job) -> UnsupportedParts:
    layout = job.scenario.layout
    if job.mesh.groups["ep"] != Group.of((layout.ep, layout.etp)):
        yield gap(job, "layout.mesh", "its EP groups are neighbouring ranks, and cannot stride over CP", "independent")


def fully_shard_only(job: Job) -> UnsupportedParts:
    """FSDP2 one rank wide stands for DDP, but it stores and casts weights as FSDP does."""
    fsdp = {"layout.sharding": "fsdp", "optimizer.distribution": "auto"}
    if job.scenario.layout.sharding != "fsdp":
        ways = (fsdp | {"layout.reshard_after_forward": reshard} for reshard in (False, True))
        yield gap(job, "layout.sharding", "it keeps all weights under fully_shard", *ways)
    yield from only(job, "stack.dp_overlap", "fully_shard always prefetches", True)


def torch_schedule(job: Job) -> str:
    """The name of the schedule in torch.distributed.pipelining. With one chunk a rank, its zero bubble is ZB-H1."""
    layout = job.scenario.layout
    if layout.schedule == "zero-bubble":
        return "InterleavedZeroBubble"
    if layout.schedule == "gpipe":
        return "LoopedBFS" if layout.vpp > 1 else "GPipe"
    return "Interleaved1F1B" if layout.vpp > 1 else "1F1B"


def torch_pipelining(job: Job) -> UnsupportedParts:
    layout, count, name = job.scenario.layout, job.flush, torch_schedule(job)
    if layout.pp == 1:
        return
    rounds, smaller = max(1, count // layout.pp), {"training.micro_batch": 1, "layout.microbatches_per_flush": "auto"}
    if layout.schedule == "dualpipe":
        yield gap(job, "layout.schedule", "PyTorch has only DualPipeV, with its own stages", "1f1b", "zero-bubble")
    elif layout.schedule not in ("1f1b", "interleaved", "gpipe", "zero-bubble"):
        yield gap(job, "layout.schedule", "the export does not write it", PLAIN_PIPELINE)
    elif name == "1F1B" and count < layout.pp:
        yield gap(job, "layout.schedule", f"1F1B needs {layout.pp} microbatches, not {count}", "gpipe", smaller)
    elif name.startswith("Interleaved") and count % rounds:
        reason = f"{name} cannot cut {count} microbatches into {rounds} equal rounds"
        yield gap(job, "layout.schedule", reason, PLAIN_PIPELINE, smaller)
    elif layout.schedule == "zero-bubble" and job.scenario.stack.compile:
        reason = "a compiled block's backward pass cannot be split in two"
        yield gap(job, "layout.schedule", reason, "1f1b", {"stack.compile": False})
