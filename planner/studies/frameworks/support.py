"""Which legal jobs a stack can run. The search and the advice offer no others."""

from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.spec.scenario import Scenario
from planner.studies.frameworks import launchable, limits
from planner.studies.frameworks.mesh_limits import has_two_replica_counts
from planner.studies.frameworks.unsupported import Unsupported
from planner.workload.blocks import policies_to_try
from planner.workload.overlap import lacks_token_chunks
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
    """What the stack's framework cannot run of the job, and could with another layout. Their keys are of any table."""
    framework = job.scenario.stack.supports.limits_of
    if not framework:
        return []
    return launchable.obstacles(job, framework)


def required_layout(scenario: Scenario) -> Tree:
    """Overrides for a scenario without a layout, where the stack's framework cannot run a key's default."""
    framework = scenario.stack.supports.limits_of
    if not framework:
        return {}
    return {change.key: change.value for change in limits.framework_named(framework).required_layout(scenario)}


def stays_supported(before: Job, after: Job) -> bool:
    """Whether a change asks nothing of the stack that it lacks, beyond what the job asked of it already."""
    if is_supported(before) and not is_supported(after):
        return False
    if lacks_token_chunks(after.scenario) and not lacks_token_chunks(before.scenario):
        return False
    return _obstacles(after) <= _obstacles(before)


def _obstacles(job: Job) -> set[tuple[str, str]]:
    """The keys that the framework cannot express, with their values. It chooses `expert_split` for itself."""
    return {(part.key, repr(part.value)) for part in unsupported_parts(job) if part.key != "layout.expert_split"}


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
