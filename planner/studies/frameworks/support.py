"""Which legal jobs a stack can run. The search and the advice offer no others."""

from planner.mesh.job import Job
from planner.spec.scenario import RECOMPUTE_MODULES, Scenario
from planner.studies.frameworks import limits
from planner.studies.frameworks.mesh_limits import has_two_replica_counts
from planner.studies.frameworks.unsupported import Unsupported
from planner.workload.recompute import RecomputePolicy


def runs_policy(scenario: Scenario, policy: RecomputePolicy) -> bool:
    """Whether the stack has this kind of activation checkpointing: a named policy, or a list of modules."""
    supported = scenario.stack.supports.recompute
    if isinstance(policy, str):
        return policy in supported
    return "modules" in supported


def runs_sharding(scenario: Scenario, sharding: str, pp: int) -> bool:
    """Whether the stack has this kind of sharding, with the scenario's optimizer and `pp` pipeline stages."""
    supports = scenario.stack.supports
    if sharding == "fsdp":
        if pp > 1 and not supports.pipelined_fsdp:
            return False
        if scenario.optimizer.name == "muon" and not supports.muon_with_fsdp:
            return False
    return sharding in supports.sharding


def policies(scenario: Scenario) -> list[RecomputePolicy]:
    """The recompute policies worth trying, from least recomputed to most. Each list holds the one before it."""
    model, stack = scenario.model, scenario.stack
    cheap = {"layernorm", *["moe_act"] * bool(model.experts), *["attention"] * (stack.attention == "unfused")}
    dearer = cheap | set(["mla_up_proj"] * model.latent)
    mlps = {"moe" if model.is_moe(layer) else "mlp" for layer in range(model.layers)}
    lists = (tuple(name for name in RECOMPUTE_MODULES if name in some) for some in (cheap, dearer, dearer | mlps))
    every: list[RecomputePolicy] = ["none", *dict.fromkeys(lists), "per-op", "full"]
    return [policy for policy in every if runs_policy(scenario, policy)]


def gaps(job: Job) -> list[Unsupported]:
    """The parts of a job that the stack's framework cannot express. A stack that names no framework has none."""
    framework = job.scenario.stack.supports.limits_of
    if not framework:
        return []
    return limits.gaps(job, framework)


def obstacles(job: Job) -> list[Unsupported]:
    """The unsupported parts of the layout, but for `expert_split`, which the framework chooses for itself."""
    in_layout = [part for part in gaps(job) if part.key.startswith("layout.")]
    return [part for part in in_layout if part.key != "layout.expert_split"]


def is_supported(job: Job) -> bool:
    """Whether the stack can run the job's layout and activation checkpointing."""
    scenario = job.scenario
    layout = scenario.layout
    supports = scenario.stack.supports
    return (
        runs_policy(scenario, scenario.training.recompute)
        and runs_sharding(scenario, layout.sharding, layout.pp)
        and (layout.pp == 1 or layout.schedule in supports.schedule)
        and job.schedule.frameworks_run(job.microbatches)
        and (supports.two_replica_counts or layout.sharding == "ddp" or not has_two_replica_counts(job))
        and not obstacles(job)
    )
