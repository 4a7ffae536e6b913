"""What a stack can run, of all that is legal."""

from planner.mesh.job import Job
from planner.spec.scenario import RECOMPUTE_MODULES, Scenario
from planner.studies.frameworks import limits
from planner.studies.frameworks.unsupported import Unsupported, two_replica_counts
from planner.workload.recompute import RecomputePolicy


def runs_policy(scenario: Scenario, policy: RecomputePolicy) -> bool:
    return (policy if isinstance(policy, str) else "modules") in scenario.stack.supports.recompute


def runs_sharding(scenario: Scenario, sharding: str, pp: int) -> bool:
    supports, muon = scenario.stack.supports, scenario.optimizer.name == "muon"
    barred = sharding == "fsdp" and ((pp > 1 and not supports.pipelined_fsdp) or (muon and not supports.muon_with_fsdp))
    return sharding in supports.sharding and not barred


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
    """What the stack's framework cannot express, if its limits are known."""
    framework = job.scenario.stack.supports.limits_of
    return limits.gaps(job, framework) if framework else []


def obstacles(job: Job) -> list[Unsupported]:
    """The gaps that lie in the layout. The framework chooses `expert_split` for itself."""
    return [gap for gap in gaps(job) if gap.key.startswith("layout.") and gap.key != "layout.expert_split"]


def is_supported(job: Job) -> bool:
    scenario = job.scenario
    layout, supports = scenario.layout, scenario.stack.supports
    return (
        runs_policy(scenario, scenario.training.recompute)
        and runs_sharding(scenario, layout.sharding, layout.pp)
        and (layout.pp == 1 or layout.schedule in supports.schedule)
        and job.schedule.frameworks_run(job.microbatches)
        and (supports.two_replica_counts or layout.sharding == "ddp" or not two_replica_counts(job))
        and not obstacles(job)
    )
