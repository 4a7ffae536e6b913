"""Which legal jobs a stack can run. The search and the advice offer no others."""

from planner.mesh.job import Job
from planner.spec.scenario import Scenario
from planner.studies.frameworks import limits
from planner.studies.frameworks.mesh_limits import has_two_replica_counts
from planner.studies.frameworks.unsupported import Unsupported
from planner.workload.blocks import policies_to_try
from planner.workload.recompute import RecomputePolicy


def supports_recompute(scenario: Scenario, policy: RecomputePolicy) -> bool:
    """Whether the stack has this kind of activation checkpointing: a named policy, or a list of modules."""
    supported = scenario.stack.supports.recompute
    if isinstance(policy, str):
        return policy in supported
    return "modules" in supported


def supports_sharding(scenario: Scenario, sharding: str, pp: int) -> bool:
    """Whether the stack has this kind of sharding, with the scenario's optimizer and `pp` pipeline stages."""
    supports = scenario.stack.supports
    if sharding == "fsdp":
        if pp > 1 and not supports.pipelined_fsdp:
            return False
        if scenario.optimizer.name == "muon" and not supports.muon_with_fsdp:
            return False
    return sharding in supports.sharding


def recompute_policies(scenario: Scenario) -> list[RecomputePolicy]:
    """The recompute policies that are worth trying and that the stack has, from least recomputed to most."""
    return [policy for policy in policies_to_try(scenario) if supports_recompute(scenario, policy)]


def unsupported_parts(job: Job) -> list[Unsupported]:
    """The parts of a job that the stack's framework cannot express. A stack that names no framework has none."""
    framework = job.scenario.stack.supports.limits_of
    if not framework:
        return []
    return limits.unsupported_parts(job, framework)


def unsupported_layout_parts(job: Job) -> list[Unsupported]:
    """The unsupported parts of the layout, but for `expert_split`, which the framework chooses for itself."""
    in_layout = [part for part in unsupported_parts(job) if part.key.startswith("layout.")]
    return [part for part in in_layout if part.key != "layout.expert_split"]


def is_supported(job: Job) -> bool:
    """Whether the stack can run the job's layout and activation checkpointing."""
    scenario = job.scenario
    layout = scenario.layout
    supports = scenario.stack.supports
    return (
        supports_recompute(scenario, scenario.training.recompute)
        and supports_sharding(scenario, layout.sharding, layout.pp)
        and (layout.pp == 1 or layout.schedule in supports.schedule)
        and job.schedule.frameworks_run(job.microbatches)
        and (supports.two_replica_counts or layout.sharding == "ddp" or not has_two_replica_counts(job))
        and not unsupported_layout_parts(job)
    )
