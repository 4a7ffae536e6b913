"""Limits on the device meshes that several frameworks have in common. Each framework says which ones bind it."""

import math

from planner.mesh.groups import Group
from planner.mesh.job import Job
from planner.studies.frameworks.unsupported import Unsupported, UnsupportedParts, require, unsupported
from planner.studies.frameworks.ways_out import with_degrees, with_one_replica_count

# What a quantised GEMM needs each width of a matrix to be a multiple of, by `training.precision`.
WIDTH_MULTIPLES = {"fp8": 16, "fp8-block": 16, "mxfp8": 32, "nvfp4": 16}


def has_two_replica_counts(job: Job) -> bool:
    """Whether the dense and the expert weights have different numbers of replicas."""
    return job.scenario.model.experts > 0 and job.mesh.replicas_differ


def unsupported_replica_counts(job: Job, rule: str, multiple_of_cp: bool = False) -> Unsupported:
    """Report a job with two replica counts. `rule` says why the framework has only one."""
    dense = job.mesh.size("dense_replicas")
    expert = job.mesh.size("expert_replicas")
    reason = f"this makes {dense} dense and {expert} expert replicas, and {rule}"
    return unsupported(job, "layout.dense_shard", reason, *with_one_replica_count(job, multiple_of_cp))


def require_adjacent_ep_ranks(job: Job) -> UnsupportedParts:
    layout = job.scenario.layout
    adjacent = Group.of((layout.ep, layout.etp))
    if job.mesh.groups["ep"] != adjacent:
        reason = "its EP groups are neighbouring ranks, and cannot stride over CP"
        yield unsupported(job, "layout.mesh", reason, "independent")


def require_no_schedule(job: Job) -> UnsupportedParts:
    """For a job with one stage, where the simulation still follows `layout.schedule`."""
    reason = "without a pipeline, each microbatch's backward pass follows its forward pass"
    yield from require(job, "layout.schedule", "1f1b", reason=reason)


def require_quantisable_cuts(job: Job) -> UnsupportedParts:
    """TP and ETP must not cut an MLP into pieces that the quantised kernels refuse."""
    model, precision = job.scenario.model, job.scenario.training.precision
    multiple = WIDTH_MULTIPLES.get(precision)
    if not multiple:
        return
    for axis, width in (("tp", model.ffn), ("tp", model.shared_ffn), ("etp", model.expert_ffn)):
        degree = getattr(job.scenario.layout, axis)
        if width % multiple == 0 and width % (multiple * degree):
            reason = f"it cuts an MLP of width {width:,}, and {precision} needs pieces that are multiples of {multiple}"
            narrower = with_degrees(job, **{axis: math.gcd(degree, width // multiple)})
            yield unsupported(job, f"layout.{axis}", reason, narrower)
            return
