"""Overrides that move a layout off a framework's limit, with the keys that must follow for it to stay legal."""

import math

from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.mesh.mesh import DENSE, EXPERT
from planner.spec.scenario import Scenario
from planner.spec.values import divisors

PLAIN_1F1B: Tree = {"layout.schedule": "1f1b", "layout.vpp": 1, "layout.stage_layers": "auto"}
ZERO1: Tree = {"layout.sharding": "zero1", "layout.dense_shard": "auto", "layout.expert_shard": "auto"}


def without_offload(scenario: Scenario, *parts: str) -> Tree:
    """Overrides that keep some of `training.offload` on the GPU."""
    kept = [part for part in scenario.training.offload if part not in parts]
    if kept or scenario.training.offload_fraction == 1:
        return {"training.offload": kept}
    return {"training.offload": [], "training.offload_fraction": 1.0}


def with_degrees(job: Job, **degrees: int) -> Tree:
    """Overrides for new parallel degrees, with the shard widths and the micro-batch cut to what still divides."""
    layout = job.scenario.layout.model_copy(update=degrees)
    training = job.scenario.training
    stage_gpus = job.mesh.gpus // layout.pp
    dp = max(1, stage_gpus // (layout.tp * layout.cp))

    overrides: Tree = {f"layout.{axis}": degree for axis, degree in degrees.items()}
    overrides["training.micro_batch"] = math.gcd(training.micro_batch, training.global_batch // dp)
    overrides["layout.microbatches_per_flush"] = "auto"
    if layout.sharding != "ddp":
        dense_ranks = stage_gpus // layout.tp
        expert_ranks = max(1, stage_gpus // (layout.etp * layout.ep))
        overrides["layout.dense_shard"] = _shard_width(dense_ranks, job.mesh.size("dense_replicas"))
        overrides["layout.expert_shard"] = _shard_width(expert_ranks, job.mesh.size("expert_replicas"))
    if layout.pp == 1:
        overrides |= PLAIN_1F1B
        overrides["layout.reshard_after_forward"] = "auto"
    return overrides


def _shard_width(ranks: int, replicas: int) -> int:
    """The shard width that keeps as many of the replicas as divide the ranks."""
    return ranks // math.gcd(ranks, replicas)


def with_one_replica_count(job: Job, multiple_of_cp: bool = False) -> list[Tree]:
    """Ways to give dense and expert weights the same replica count: near the experts', near the dense one, and 1.

    With `multiple_of_cp`, `dense_shard` stays a multiple of cp.
    """
    mesh = job.mesh
    must_divide = mesh.pool(DENSE).size
    if multiple_of_cp:
        must_divide = mesh.size("dp")
    limits = [mesh.size("dense_replicas"), 1]
    if job.scenario.model.experts:
        must_divide = math.gcd(must_divide, mesh.pool(EXPERT).size)
        limits.insert(0, mesh.size("expert_replicas"))

    ways: list[Tree] = []
    for limit in limits:
        replicas = max(count for count in divisors(must_divide) if count <= limit)
        way = with_replicas(job, replicas)
        if way not in ways:
            ways.append(way)
    return ways


def with_replicas(job: Job, replicas: int) -> Tree:
    """The shard widths that make this many replicas of both the dense and the expert weights."""
    overrides: Tree = {
        "layout.dense_shard": job.mesh.pool(DENSE).size // replicas,
        "layout.expert_shard": "auto",
    }
    if job.scenario.model.experts:
        overrides["layout.expert_shard"] = job.mesh.pool(EXPERT).size // replicas
    return overrides
