"""Limits on the device meshes that several frameworks have in common. Each framework says which ones bind it."""

from planner.mesh.groups import Group
from planner.mesh.job import Job
from planner.studies.frameworks.unsupported import Unsupported, UnsupportedParts, unsupported
from planner.studies.frameworks.ways_out import with_one_replica_count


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


def require_rdma_for_deepep(job: Job) -> UnsupportedParts:
    if job.dispatches_without_rdma:
        yield unsupported(
            job, "stack.dispatcher", "it needs RDMA between NVLink domains, and tcp has none", "all-to-all"
        )
