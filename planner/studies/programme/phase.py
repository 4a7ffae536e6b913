"""One phase of a programme: its steps, the days that they take with failures, and their cost and power."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.files.errors import ScenarioError
from planner.files.tree import flattened
from planner.sim.result import Result
from planner.sim.simulate import simulate
from planner.sim.summary import DAY_S, footprint
from planner.spec.scenario import Scenario
from planner.studies.programme.exposure import Exposure
from planner.studies.programme.failure_model import FailureModel, failure_model
from planner.studies.programme.failures import run_distribution
from planner.studies.programme.result import Checkpointing, Phase, Recovery
from planner.studies.programme.rl.plan import plan_rl
from planner.studies.programme.rl.result import RlPhase
from planner.studies.programme.warnings import phase_warnings
from planner.workload.legality import legal_job

ASSUMED_UNLESS_GIVEN = (
    "cluster.usd_per_gpu_hour",
    "failures.per_thousand_node_days",
    "failures.restart_s",
    "failures.repair_hours",
    "checkpoints.storage_gb_per_s",
)


class PlannedPhase(NamedTuple):
    """A phase's answer, with the distribution of its length that the plan needs to add the phases up."""

    phase: Phase
    quantiles_days: NDArray[np.float64] | None  # None if it never finishes


class IdealRun(NamedTuple):
    """A phase without failures or checkpoints."""

    trainer: Result
    rl: RlPhase | None
    fits: bool
    steps: int
    step_s: float
    step_low_s: float
    step_high_s: float
    work_s: float
    headroom: float  # the trainer's top speed over the phase's pace


def plan_phase(name: str, scenario: Scenario, position: int, rl_modes: bool = False) -> PlannedPhase:
    """Plan one phase. Its `position` in the programme is added to the seed, so that phases fail independently."""
    ideal = _ideal_run(scenario, rl_modes)
    exposure = Exposure.of(legal_job(ideal.trainer.scenario), ideal.step_s, ideal.work_s, ideal.headroom)
    model = failure_model(exposure)
    runs = run_distribution(model, ideal.work_s, scenario.failures.trials, scenario.failures.seed + position)

    quantiles_days = stops = p10 = p50 = p90 = None
    if runs.quantiles_s is not None:
        quantiles_days = runs.quantiles_s / DAY_S
        p10, p50, p90 = p10_p50_p90(quantiles_days)
        stops = runs.stops_per_s * ideal.work_s / runs.goodput

    hardware = footprint(scenario)
    paid_gpus = scenario.cluster.gpus + model.spare_nodes * scenario.system.node_gpus
    gpu_hours_per_day = 24 * paid_gpus
    usd_per_day = gpu_hours_per_day * scenario.system.usd_per_gpu_hour
    phase = Phase(
        name=name,
        fits=ideal.fits,
        finishes=quantiles_days is not None,
        days_ideal=ideal.work_s / DAY_S,
        days_p10=p10,
        days_p50=p50,
        days_p90=p90,
        days_low=_scaled(p50, ideal.step_low_s / ideal.step_s),
        days_high=_scaled(p50, ideal.step_high_s / ideal.step_s),
        goodput=runs.goodput,
        stops=stops,
        gpu_hours=_scaled(p50, gpu_hours_per_day),
        cost_usd=_scaled(p50, usd_per_day),
        cost_low_usd=_scaled(p50, usd_per_day * ideal.step_low_s / ideal.step_s),
        cost_high_usd=_scaled(p50, usd_per_day * ideal.step_high_s / ideal.step_s),
        cost_p90_usd=_scaled(p90, usd_per_day),
        energy_mwh=_scaled(p50, 24 * hardware.power_kw / 1000),
        peak_power_kw=hardware.power_kw,
        gpus=scenario.cluster.gpus,
        nodes=hardware.nodes,
        racks=hardware.racks,
        spare_nodes=model.spare_nodes,
        steps=ideal.steps,
        step_s=ideal.step_s,
        tokens=ideal.steps * (ideal.rl.step_tokens if ideal.rl else ideal.trainer.step.tokens),
        time_shares=runs.time_shares,
        recovery=_recovery(exposure, model),
        checkpoint=_checkpointing(exposure, model),
        assumed=_assumed_keys(scenario),
        warnings=list(phase_warnings(scenario, ideal.trainer, ideal.rl, exposure, model, runs)),
        scenario=scenario,
        result=ideal.trainer,
        rl=ideal.rl,
        exposure=exposure,
    )
    return PlannedPhase(phase, quantiles_days)


def p10_p50_p90(values: NDArray[np.float64]) -> tuple[float, float, float]:
    p10, p50, p90 = np.quantile(values, (0.1, 0.5, 0.9)).tolist()
    return p10, p50, p90


def _scaled(days: float | None, factor: float) -> float | None:
    if days is None:
        return None
    return days * factor


def _ideal_run(scenario: Scenario, rl_modes: bool) -> IdealRun:
    if scenario.rl:
        return _ideal_rl_run(plan_rl(scenario, scenario.rl, rl_modes))
    steps = scenario.training.steps
    if not steps:
        raise ScenarioError("training.tokens is required for a plan: add --set training.tokens=1T, or an [rl] table.")
    result = simulate(scenario)
    return IdealRun(
        trainer=result,
        rl=None,
        fits=result.fits,
        steps=steps,
        step_s=result.step.time_s,
        step_low_s=result.step.time_low_s,
        step_high_s=result.step.time_high_s,
        work_s=steps * result.step.time_s,
        headroom=1.0,
    )


def _ideal_rl_run(rl: RlPhase) -> IdealRun:
    return IdealRun(
        trainer=rl.trainer,
        rl=rl,
        fits=rl.trainer.fits and rl.rollouts.fits,
        steps=rl.steps,
        step_s=rl.chosen.step_s,
        step_low_s=rl.step_low_s,
        step_high_s=rl.step_high_s,
        work_s=rl.work_s,
        headroom=1.0 if rl.chosen.takes_turns else rl.chosen.step_s / rl.chosen.trainer_s,
    )


def _recovery(exposure: Exposure, model: FailureModel) -> Recovery:
    stops_per_day = DAY_S * model.replicas / model.replica_mtbf_s
    if model.replicas > 1:
        return Recovery("replica", exposure.replica_gpus, stops_per_day, restart_s=model.rejoin_s)
    return Recovery("restart", exposure.replica_gpus, stops_per_day, restart_s=model.restart_s)


def _checkpointing(exposure: Exposure, model: FailureModel) -> Checkpointing:
    return Checkpointing(
        bytes=exposure.checkpoint_bytes,
        storage_gb_per_s=exposure.storage_gb_per_s,
        interval_s=model.interval_s,
        stall_s=model.stall_s,
        write_s=model.write_s,
    )


def _assumed_keys(scenario: Scenario) -> list[str]:
    """The keys that the scenario marks as assumed, and those that it leaves at an assumed default."""
    written = flattened(scenario.written)
    defaults = [key for key in ASSUMED_UNLESS_GIVEN if key not in written]
    return list(dict.fromkeys([*scenario.about.assumed, *defaults]))
