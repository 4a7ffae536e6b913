"""A plan's warnings: poor goodput, settings that had to be adjusted, and settings that have no effect."""

from collections.abc import Iterator, Mapping
from typing import Any

from planner.files.tree import flattened
from planner.sim.diagnostics.warnings import for_other_commands
from planner.sim.result import Result
from planner.spec.loading import phases
from planner.spec.scenario import Scenario
from planner.studies.programme.exposure import Exposure
from planner.studies.programme.failure_model import FailureModel
from planner.studies.programme.failures import RunDistribution
from planner.studies.programme.rl.result import RlPhase

POOR_GOODPUT = 0.5
KEYS_THAT_NEED_FAILURES = (
    "failures.recovery",
    "failures.restart_s",
    "failures.regroup_s",
    "failures.repair_hours",
    "failures.trials",
    "failures.seed",
    "checkpoints.load_s",
)


def plan_warnings(scenario: Scenario, overrides: Mapping[str, Any]) -> Iterator[str]:
    """Overrides of the base that a phase overrides again, and an `[inference]` table that no phase reads."""
    tables = phases.named(scenario.written.get("phase"))
    keys_by_phase = {name: flattened(table) for name, table in tables.items()}
    for key in flattened(dict(overrides)):
        names = [name for name, keys in keys_by_phase.items() if key in keys]
        if names:
            yield f"{key} does not reach {', '.join(names)}, where the phase sets it. Set phase.{names[0]}.{key}."

    phase_keys = set[str]().union(*keys_by_phase.values())
    has_rl = scenario.rl or any(key.startswith("rl.") for key in phase_keys)
    if scenario.written["inference"] and not has_rl:
        yield "[inference]: no effect without an RL phase. `planner inference` reads it."


def phase_warnings(
    scenario: Scenario,
    trainer: Result,
    rl: RlPhase | None,
    exposure: Exposure,
    model: FailureModel,
    runs: RunDistribution,
) -> Iterator[str]:
    """All of one phase's warnings, the gravest first."""
    if not trainer.fits:
        yield f"{trainer.bottleneck} Its days are as if it had the memory."
    if runs.quantiles_s is None or runs.goodput < POOR_GOODPUT:
        yield _poor_goodput(exposure, model, runs)
    yield from _adjusted_settings(exposure, model)
    yield from _unused_settings(scenario, model)
    if rl:
        yield from rl.warnings

    # One step warns that it does not read a plan's tables, which is untrue of the plan.
    only_for_one_step = set(for_other_commands(scenario))
    for warning in trainer.warnings:
        if warning not in only_for_one_step:
            yield warning


def _poor_goodput(exposure: Exposure, model: FailureModel, runs: RunDistribution) -> str:
    verdict = f"Only {runs.goodput:.1%} of the time counts"
    if runs.quantiles_s is None:
        verdict = "It never finishes"
    losses = {account: share for account, share in runs.time_shares.items() if account != "training"}
    largest = max(losses, key=lambda account: losses[account])
    job_mtbf_s = model.replica_mtbf_s / model.replicas
    return (
        f"{verdict}: a node fails every {job_mtbf_s:,.3g} s, "
        f"and {losses[largest]:.0%} goes to {largest.replace('_', ' ')}. Try {_remedy(largest, exposure)}."
    )


def _remedy(largest_loss: str, exposure: Exposure) -> str:
    if largest_loss == "waiting_for_nodes":
        return "more failures.spare_nodes"
    if largest_loss == "checkpoints":
        return "faster checkpoints, or a longer checkpoints.interval_s"
    has_several_replicas = exposure.replica_gpus < exposure.gpus
    if exposure.scenario.failures.recovery == "restart" and has_several_replicas:
        return 'failures.recovery = "replica"'
    return "smaller replicas"


def _adjusted_settings(exposure: Exposure, model: FailureModel) -> Iterator[str]:
    checkpoints = exposure.scenario.checkpoints
    if exposure.scenario.failures.recovery == "replica" and model.replicas == 1:
        yield f"A failure takes out every replica, of {exposure.replica_gpus:,} GPUs each, so the job restarts."
    if checkpoints.interval_s and model.interval_s > 1.1 * checkpoints.interval_s:
        yield f"checkpoints.interval_s became {model.interval_s:,.4g}: whole steps, and no less than one write takes."
    if checkpoints.storage_gb_per_s and checkpoints.storage_gb_per_s > exposure.storage_gb_per_s:
        yield f"checkpoints.storage_gb_per_s became {exposure.storage_gb_per_s:,.4g}: all that the job's NICs carry."


def _unused_settings(scenario: Scenario, model: FailureModel) -> Iterator[str]:
    checkpoints = scenario.checkpoints
    if scenario.written["search"]:
        yield "[search]: no effect on a plan, which keeps the scenario's own layout."
    if model.never_fails:
        yield from _no_effect(scenario, *KEYS_THAT_NEED_FAILURES, reason="no failures")
    elif model.replicas == 1:
        yield from _no_effect(scenario, "failures.regroup_s", reason="a job that restarts whole")
    if checkpoints.save_s is not None:
        yield from _no_effect(scenario, "checkpoints.copy_gb_per_s", reason="checkpoints.save_s")
        if checkpoints.load_s is not None and checkpoints.mode == "blocking":
            reason = "blocking saves and loads of given lengths"
            yield from _no_effect(scenario, "checkpoints.storage_gb_per_s", reason=reason)


def _no_effect(scenario: Scenario, *keys: str, reason: str) -> Iterator[str]:
    """One warning for those of `keys` that the scenario sets, if it sets any."""
    written = flattened(scenario.written)
    given = [key for key in keys if key in written]
    if given:
        yield f"{', '.join(given)}: no effect with {reason}."
