"""One candidate's programme: every phase planned in its best launchable layout."""

from dataclasses import replace

from planner.files.errors import ScenarioError
from planner.files.tree import Tree, without
from planner.spec.loading import phases as phase_tables
from planner.spec.loading.scenario import changed, phases_of
from planner.spec.scenario import Scenario
from planner.studies.decision import layouts, rl_phase
from planner.studies.decision.result import Layout, Training
from planner.studies.decision.variations import variations
from planner.studies.programme.phase import PlannedPhase, plan_phase
from planner.studies.programme.plan import add_up
from planner.studies.programme.warnings import plan_warnings


def phases_to_plan(scenario: Scenario) -> dict[str, Scenario]:
    """By name. Beside phases, `[inference]` describes the product, and the rollouts have only their phase's keys."""
    found = phases_of(_without_product(scenario)) or {"rl" if scenario.rl else "training": scenario}
    for name, phase in found.items():
        if not (phase.rl or phase.training.tokens):
            raise ScenarioError(f"phase {name}: training.tokens is required for a decision, or else an [rl] table.")
    return found


def _without_product(scenario: Scenario) -> Scenario:
    return changed(scenario, {"inference": "auto"})


def train(scenario: Scenario, overrides: Tree) -> Training:
    """The phase with the most tokens chooses the export target. Raises if a phase is illegal in every layout."""
    phases = phases_to_plan(scenario)
    searched = {name: rl_phase.first_trainer(one, one.rl) if one.rl else one for name, one in phases.items()}
    main = max(phases, key=lambda name: 0 if phases[name].rl else phases[name].training.tokens or 0)
    with phase_tables.inside(main):
        first, frameworks = layouts.first_layout(searched[main])

    found: dict[str, Layout] = {}
    planned: list[PlannedPhase] = []
    for position, (name, phase) in enumerate(phases.items()):
        with phase_tables.inside(name):
            layout = first if name == main else layouts.later_layout(searched[name], first.target)
            laid_out = rl_phase.with_found(phase, phase.rl, layout.result) if phase.rl else layout.result.scenario
            planned.append(_plan_launchable(name, changed(laid_out, {"search": "auto"}), position, layout))
        found[name] = layout

    training_overrides = {key: value for key, value in overrides.items() if not key.startswith("inference")}
    warnings = list(plan_warnings(_without_product(scenario), training_overrides))
    plan = add_up(_with_layouts(scenario, planned), planned, warnings)
    return Training(plan, found, frameworks, variations(plan, found))


def _plan_launchable(name: str, scenario: Scenario, position: int, layout: Layout) -> PlannedPhase:
    """At the size that the plan chooses for an RL trainer, the target may no longer run its layout."""
    planned = plan_phase(name, scenario, position)
    if planned.phase.rl and (changes := rl_phase.launchable_split(scenario, planned.phase.rl, layout)):
        return plan_phase(name, changed(scenario, changes), position)
    return planned


def _with_layouts(scenario: Scenario, planned: list[PlannedPhase]) -> Scenario:
    """A programme for which `planner plan` gives the same answer. Each phase has all its own keys."""
    model = scenario.written["model"]
    tables = []
    for phase, _ in planned:
        own = {name: table for name, table in phase.scenario.written.items() if table}
        tables.append({"name": phase.name} | without(own, "about", *(["model"] if own["model"] == model else [])))
    return replace(scenario, written={"model": model, "failures": {"seed": scenario.failures.seed}, "phase": tables})
