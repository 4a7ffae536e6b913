"""A whole programme: each phase's steps, laid on a calendar with failures, and what they add up to."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from planner.files.errors import ScenarioError
from planner.files.tree import flattened
from planner.mesh.job import legal_job
from planner.sim.diagnostics import warnings as remarks
from planner.sim.simulate import simulate
from planner.sim.summary import DAY_S, footprint
from planner.spec.loading import phases
from planner.spec.loading.scenario import Source, phases_of, read_scenario
from planner.spec.scenario import Scenario
from planner.studies.programme.failure_sim import Terms
from planner.studies.programme.failures import Exposure, Spread, spread
from planner.studies.programme.result import Phase, Plan, Recovery, Saving
from planner.studies.programme.rl.split import reinforce

Days = NDArray[np.float64]
SUMMED = ("days_low", "days_high", "stops", "gpu_hours", "cost_usd", "cost_low_usd", "cost_high_usd", "energy_mwh")
LARGEST = ("peak_power_kw", "gpus", "nodes", "racks", "spare_nodes")
ASSUMED_UNLESS_GIVEN = (
    "cluster.usd_per_gpu_hour",
    "failures.per_thousand_node_days",
    "failures.restart_s",
    "failures.repair_hours",
    "checkpoints.storage_gb_per_s",
)
POOR_GOODPUT = 0.5


def plan(
    source: Source | Scenario,
    overrides: Mapping[str, Any] | None = None,
    *,
    progress: Callable[[str], None] = lambda _: None,
) -> Plan:
    """Days, cost and power for each `[[phase]]` and in all. A scenario without phases is one phase."""
    scenario = read_scenario(source.written if isinstance(source, Scenario) else source, overrides)
    planned: list[tuple[Phase, Days | None]] = []
    for name, each in phases_of(scenario).items():
        progress(f"planning {name}")
        with phases.inside(name):
            planned.append(_phase(name, each, len(planned)))
    planned = planned or [_phase("rl" if scenario.rl else "training", scenario, 0)]
    return _total(scenario, planned, list(_overruled(scenario, overrides or {})))


def _phase(name: str, scenario: Scenario, number: int) -> tuple[Phase, Days | None]:
    if not (scenario.rl or scenario.training.tokens):
        raise ScenarioError("training.tokens is required for a plan, as in --tokens 1T, or else an [rl] table.")
    rl = reinforce(scenario, scenario.rl) if scenario.rl else None
    result = rl.trainer if rl else simulate(scenario)
    steps = rl.steps if rl else scenario.training.steps or 0
    step_s = rl.chosen.step_s if rl else result.step.time_s
    work_s, slack = (rl.work_s, step_s / rl.chosen.trainer_s) if rl else (steps * step_s, 1.0)
    exposure = Exposure.of(legal_job(result.scenario), step_s, work_s, slack)
    terms, failures = exposure.terms(), scenario.failures
    runs = spread(terms, work_s, failures.trials, failures.seed + number)
    days = None if runs.seconds is None else runs.seconds / DAY_S
    gpus, system = scenario.cluster.gpus, scenario.system
    room, paid_gpus = footprint(scenario), gpus + terms.spares * system.node_gpus
    p10, p50, p90 = _percentiles(days)
    low_s, high_s = (rl.step_low_s, rl.step_high_s) if rl else (result.step.time_low_s, result.step.time_high_s)
    usd_per_day, silent = 24 * paid_gpus * system.usd_per_gpu_hour, set(remarks.for_other_commands(scenario))
    phase = Phase(
        name=name,
        fits=result.fits and (rl is None or rl.rollouts.fits),
        finishes=days is not None,
        days_ideal=work_s / DAY_S,
        days_p10=p10,
        days_p50=p50,
        days_p90=p90,
        days_low=_times(p50, low_s / step_s),
        days_high=_times(p50, high_s / step_s),
        goodput=runs.shares["training"],
        stops=None if days is None else runs.stops_per_s * work_s / runs.shares["training"],
        gpu_hours=_times(p50, 24 * paid_gpus),
        cost_usd=_times(p50, usd_per_day),
        cost_low_usd=_times(p50, usd_per_day * low_s / step_s),
        cost_high_usd=_times(p50, usd_per_day * high_s / step_s),
        cost_p90_usd=_times(p90, usd_per_day),
        energy_mwh=_times(p50, 24 * room.power_kw / 1000),
        peak_power_kw=room.power_kw,
        gpus=gpus,
        nodes=room.nodes,
        racks=room.racks,
        spare_nodes=terms.spares,
        steps=steps,
        step_s=step_s,
        tokens=steps * result.step.tokens,
        time_shares=runs.shares,
        recovery=Recovery(
            "replica" if terms.replicas > 1 else "restart",
            exposure.replica_gpus,
            DAY_S * terms.replicas / terms.replica_mtbf_s,
            terms.rejoin_s if terms.replicas > 1 else terms.restart_s,
        ),
        checkpoint=Saving(
            exposure.state_bytes, exposure.storage_gb_per_s, terms.interval_s, terms.stall_s, terms.write_s
        ),
        assumed=_assumed(scenario),
        warnings=[
            *([] if result.fits else [f"{result.bottleneck} Its days are as if it had the memory."]),
            *_about_failures(exposure, terms, runs),
            *_without_effect(scenario, terms),
            *(rl.warnings if rl else ()),
            *(warning for warning in result.warnings if warning not in silent),
        ],
        scenario=scenario,
        result=result,
        rl=rl,
        exposure=exposure,
    )
    return phase, days


def _times(days: float | None, factor: float) -> float | None:
    return None if days is None else days * factor


def _percentiles(values: Days | None) -> list[Any]:
    return [None] * 3 if values is None else list(np.quantile(values, (0.1, 0.5, 0.9)).tolist())


def _total(scenario: Scenario, planned: list[tuple[Phase, Days | None]], warnings: list[str]) -> Plan:
    """The phases fail independently, so their spreads are added in a shuffled order."""
    each, rng = [phase for phase, _ in planned], np.random.default_rng(scenario.failures.seed)
    finishes, ends = all(phase.finishes for phase in each), list[Any]()
    elapsed: Any = 0.0
    spent: Any = 0.0
    for phase, days in planned:
        if days is None or not phase.days_p50:
            break
        shuffled = rng.permutation(days)
        elapsed, spent = elapsed + shuffled, spent + shuffled * (phase.cost_usd or 0) / phase.days_p50
        ends.append(tuple(_percentiles(elapsed)))
    p10, p50, p90 = _percentiles(elapsed if finishes else None)
    ideal = sum(phase.days_ideal for phase in each)
    sums: dict[str, Any] = {key: sum(getattr(p, key) for p in each) if finishes else None for key in SUMMED}
    return Plan(
        fits=all(phase.fits for phase in each),
        finishes=finishes,
        days_ideal=ideal,
        days_p10=p10,
        days_p50=p50,
        days_p90=p90,
        goodput=ideal / sum(phase.days_ideal / phase.goodput if phase.goodput else math.inf for phase in each),
        cost_p90_usd=_percentiles(spent if finishes else None)[2],
        **sums,
        **{key: max(getattr(phase, key) for phase in each) for key in LARGEST},
        phases=each,
        warnings=warnings,
        scenario=scenario,
        ends_days=ends,
    )


def _assumed(scenario: Scenario) -> list[str]:
    written = flattened(scenario.written)
    defaults = [key for key in ASSUMED_UNLESS_GIVEN if key not in written]
    return list(dict.fromkeys([*scenario.about.assumed, *defaults]))


def _overruled(scenario: Scenario, overrides: Mapping[str, Any]) -> Iterator[str]:
    own = {name: flattened(phase) for name, phase in phases.named(scenario.written.get("phase")).items()}
    for key in flattened(dict(overrides)):
        if names := [name for name, keys in own.items() if key in keys]:
            yield f"{key} does not reach {', '.join(names)}, where the phase sets it. Set phase.{names[0]}.{key}."
    if (
        scenario.written["inference"]
        and not scenario.rl
        and not any(k.startswith("rl.") for p in own.values() for k in p)
    ):
        yield "[inference]: no effect without an RL phase. `planner inference` reads it."


def _about_failures(exposure: Exposure, terms: Terms, runs: Spread) -> Iterator[str]:
    asked, shares = exposure.scenario.failures.recovery, runs.shares
    if runs.seconds is None or shares["training"] < POOR_GOODPUT:
        worst = max((name for name in shares if name != "training"), key=shares.__getitem__)
        whole = exposure.replica_gpus < exposure.gpus
        remedy = {
            "waiting_for_nodes": "more failures.spare_nodes",
            "checkpoints": "faster checkpoints, or a longer checkpoints.interval_s",
        }.get(worst, 'failures.recovery = "replica"' if asked == "restart" and whole else "smaller replicas")
        verdict = "It never finishes" if runs.seconds is None else f"Only {shares['training']:.1%} of the time counts"
        every = f"a node fails every {terms.replica_mtbf_s / terms.replicas:,.3g} s"
        yield f"{verdict}: {every}, and {shares[worst]:.0%} goes to {worst.replace('_', ' ')}. Try {remedy}."
    if asked == "replica" and terms.replicas == 1:
        yield f"A failure takes out every replica, of {exposure.replica_gpus:,} GPUs each, so the job restarts."
    if (given := exposure.scenario.checkpoints.interval_s) and terms.interval_s > 1.1 * given:
        yield f"checkpoints.interval_s became {terms.interval_s:,.4g}: whole steps, and no less than one write takes."
    if (given := exposure.scenario.checkpoints.storage_gb_per_s) and given > exposure.storage_gb_per_s:
        yield f"checkpoints.storage_gb_per_s became {exposure.storage_gb_per_s:,.4g}: all that the job's NICs carry."


def _without_effect(scenario: Scenario, terms: Terms) -> Iterator[str]:
    saving, no_failures = scenario.checkpoints, math.isinf(terms.replica_mtbf_s)
    measured = saving.save_s is not None
    of_recovery = ["recovery", "restart_s", "regroup_s", "repair_hours", "trials", "seed"]
    idle = [
        (no_failures, "no failures", [*(f"failures.{key}" for key in of_recovery), "checkpoints.load_s"]),
        (terms.replicas == 1 and not no_failures, "a job that restarts whole", ["failures.regroup_s"]),
        (measured, "checkpoints.save_s", ["checkpoints.copy_gb_per_s"]),
        (
            measured and saving.load_s is not None and saving.mode == "blocking",
            "blocking saves and loads of given lengths",
            ["checkpoints.storage_gb_per_s"],
        ),
    ]
    if scenario.written["search"]:
        yield "[search]: no effect on a plan, which keeps the scenario's own layout."
    written = flattened(scenario.written)
    for applies, reason, keys in idle:
        if applies and (given := [key for key in keys if key in written]):
            yield f"{', '.join(given)}: no effect with {reason}."
