"""A programme's cost at the ends of the assumptions that bear differently on different models."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from planner.files.errors import ScenarioError
from planner.sim.simulate import simulate
from planner.spec.loading.scenario import changed
from planner.studies.assumptions.ranges import Assumption, assumptions_of
from planner.studies.decision.result import Layout, Variation
from planner.studies.programme.result import Phase, Plan

EXPERTS_KEY = "stack.tuning.expert_efficiency"
VARIED_KEYS = (
    "stack.tuning.sparse_attention_efficiency",
    "stack.tuning.scan_efficiency",
    "stack.tuning.attention_efficiency",
    EXPERTS_KEY,
    "stack.tuning.routing_spread",
    "cluster.nic_gbps",
)


def variations(plan: Plan, layouts: Mapping[str, Layout]) -> list[Variation]:
    """Each at the values that `planner sensitivity` tries. A programme that cannot run has none."""
    if not (plan.fits and plan.cost_usd):
        return []
    assumed_in: dict[Assumption, list[Phase]] = {}
    for phase in plan.phases:
        assumptions, _ = assumptions_of(layouts[phase.name].result.scenario, [])
        for key in VARIED_KEYS:
            if key in assumptions and (key != EXPERTS_KEY or phase.scenario.model.experts):
                assumed_in.setdefault(assumptions[key], []).append(phase)
    return [
        one for assumption, phases in assumed_in.items() for one in _ends(assumption, phases, plan.cost_usd, layouts)
    ]


def _ends(
    assumption: Assumption, phases: list[Phase], cost_usd: float, layouts: Mapping[str, Layout]
) -> Iterator[Variation]:
    for value in assumption.others:
        with suppress(ScenarioError):  # the value is illegal for this candidate
            added_usd, fits = 0.0, True
            for phase in phases:
                before = layouts[phase.name].result
                after = simulate(changed(before.scenario, {assumption.key: value}))
                added_usd += (
                    (phase.cost_usd or 0.0) * _trainer_share(phase) * (after.step.time_s / before.step.time_s - 1)
                )
                fits = fits and after.fits
            yield Variation(assumption.key, value, assumption.origin, cost_usd + added_usd, fits)


def _trainer_share(phase: Phase) -> float:
    """Of the phase's cost. In RL, that is its share of the GPUs, or of the step if the two sides take turns."""
    if phase.rl is None:
        return 1.0
    split = phase.rl.chosen
    return split.trainer_s / split.step_s if split.takes_turns else split.trainer_gpus / phase.gpus
