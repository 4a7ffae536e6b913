"""A whole programme: its phases, one after another, and what they add up to."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from planner.spec.loading import phases as phase_tables
from planner.spec.loading.scenario import Source, phases_of, read_scenario
from planner.spec.scenario import Scenario
from planner.studies.programme.failures import QUANTILE_LEVELS
from planner.studies.programme.phase import PlannedPhase, p10_p50_p90, plan_phase
from planner.studies.programme.result import Phase, Plan
from planner.studies.programme.warnings import plan_warnings


def plan(
    source: Source | Scenario,
    overrides: Mapping[str, Any] | None = None,
    *,
    progress: Callable[[str], None] = lambda _: None,
    rl_modes: bool = False,
) -> Plan:
    """Days, cost and power for each `[[phase]]` and in all. A scenario without phases is one phase.

    With `rl_modes`, each RL phase is also planned synchronous and asynchronous, on the same GPUs and on separate ones.
    """
    if isinstance(source, Scenario):
        source = source.written
    return plan_scenario(read_scenario(source, overrides), overrides or {}, progress, rl_modes)


def plan_scenario(
    scenario: Scenario,
    overrides: Mapping[str, Any],
    progress: Callable[[str], None] = lambda _: None,
    rl_modes: bool = False,
) -> Plan:
    """The plan of a scenario that has been read already, with these `overrides`."""
    planned = []
    for position, (name, phase_scenario) in enumerate(phases_of(scenario).items()):
        progress(f"planning {name}")
        with phase_tables.inside(name):
            planned.append(plan_phase(name, phase_scenario, position, rl_modes))
    if not planned:
        name = "rl" if scenario.rl else "training"
        planned.append(plan_phase(name, scenario, position=0, rl_modes=rl_modes))

    warnings = list(plan_warnings(scenario, overrides))
    if rl_modes and not any(each.phase.rl for each in planned):
        warnings.append("There are no modes of RL to compare, since no phase has an [rl] table.")
    return add_up(scenario, planned, warnings)


def add_up(scenario: Scenario, planned: list[PlannedPhase], warnings: list[str]) -> Plan:
    phases = [each.phase for each in planned]
    finishes = all(phase.finishes for phase in phases)
    days_ideal = sum(phase.days_ideal for phase in phases)
    mean_days = sum(_mean_days(phase) for phase in phases)

    ends_days, cost_p90_usd = _percentiles_of_sums(planned, scenario.failures.seed)
    p10 = p50 = p90 = None
    if finishes:
        p10, p50, p90 = ends_days[-1]

    return Plan(
        fits=all(phase.fits for phase in phases),
        finishes=finishes,
        days_ideal=days_ideal,
        days_p10=p10,
        days_p50=p50,
        days_p90=p90,
        days_low=_sum_if_known(phase.days_low for phase in phases),
        days_high=_sum_if_known(phase.days_high for phase in phases),
        goodput=days_ideal / mean_days,
        stops=_sum_if_known(phase.stops for phase in phases),
        gpu_hours=_sum_if_known(phase.gpu_hours for phase in phases),
        cost_usd=_sum_if_known(phase.cost_usd for phase in phases),
        cost_p90_usd=cost_p90_usd,
        cost_low_usd=_sum_if_known(phase.cost_low_usd for phase in phases),
        cost_high_usd=_sum_if_known(phase.cost_high_usd for phase in phases),
        energy_mwh=_sum_if_known(phase.energy_mwh for phase in phases),
        peak_power_kw=max(phase.peak_power_kw for phase in phases),
        gpus=max(phase.gpus for phase in phases),
        nodes=max(phase.nodes for phase in phases),
        racks=max(phase.racks for phase in phases),
        spare_nodes=max(phase.spare_nodes for phase in phases),
        phases=phases,
        warnings=warnings,
        scenario=scenario,
        ends_days=ends_days,
    )


def _percentiles_of_sums(
    planned: list[PlannedPhase], seed: int
) -> tuple[list[tuple[float, float, float]], float | None]:
    """The percentiles of the day on which each phase ends, and the 90th percentile of the whole cost.

    The phases fail independently, so each one's quantiles are shuffled into samples before they are added. The ends
    stop at the first phase that never finishes, and there is then no cost.
    """
    rng = np.random.default_rng(seed)
    elapsed_days = np.zeros_like(QUANTILE_LEVELS)
    spent_usd = np.zeros_like(QUANTILE_LEVELS)
    ends_days: list[tuple[float, float, float]] = []
    for phase, quantiles_days in planned:
        if quantiles_days is None or phase.days_p50 is None or phase.cost_usd is None:
            return ends_days, None
        sampled_days = rng.permutation(quantiles_days)
        elapsed_days += sampled_days
        spent_usd += sampled_days * phase.cost_usd / phase.days_p50
        ends_days.append(p10_p50_p90(elapsed_days))
    return ends_days, float(np.quantile(spent_usd, 0.9))


def _mean_days(phase: Phase) -> float:
    if not phase.goodput:
        return math.inf
    return phase.days_ideal / phase.goodput


def _sum_if_known(figures: Iterable[float | None]) -> float | None:
    """The sum of the phases' figures, or None if a phase has none because it never finishes."""
    known = []
    for figure in figures:
        if figure is None:
            return None
        known.append(figure)
    return sum(known)
