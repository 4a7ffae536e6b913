"""Setting candidates side by side over their whole lives: each is trained and served as well as the planner can."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from planner.files.errors import ScenarioError
from planner.files.read import plain
from planner.files.tree import Tree
from planner.spec.loading.scenario import Source
from planner.spec.scenario import Scenario
from planner.studies.assumptions.ranges import assumptions_of
from planner.studies.common.metrics import is_searched
from planner.studies.common.progress import CountCallback, ignore_count
from planner.studies.common.workers import parallel_map
from planner.studies.decision import service, training, turning_points
from planner.studies.decision.caveats import caveats
from planner.studies.decision.result import Candidate, Decision, Service, Training
from planner.studies.serving.cost import check_list_prices
from planner.studies.step.lead import Lead
from planner.studies.step.no_effect import PRICE
from planner.studies.sweeps import grid
from planner.studies.sweeps.cells import Cell, checked_axes, read_cells
from planner.studies.sweeps.cost_lead import plan_cost_lead
from planner.studies.sweeps.study_file import Study, read_study


class Task(NamedTuple):
    """To train a candidate, or to serve it."""

    serves: bool
    scenario: Scenario
    overrides: Tree


def decide(
    sources: Source | Sequence[Source],
    over: grid.Over | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    progress: CountCallback | None = None,
) -> Decision:
    """For each candidate, its programme in the best launchable layouts, and its cheapest deployment.

    The candidates are the alternatives of `compare`: those of a study, several scenarios, or the points of `over`.
    `progress` is called with the programmes and deployments finished, and their total.
    """
    if isinstance(sources, str | os.PathLike | Mapping):
        sources = [sources]
    study = read_study(list(sources))
    cells = _read_candidates(study, over or {}, plain(overrides or {}))
    answers = _answer(cells, progress or ignore_count)

    candidates = [_candidate(cell, answers) for cell in cells]
    if not any(one.training for one in candidates):
        raise ScenarioError(f"no candidate is legal. {candidates[0].caveats[0].text}")
    candidates = _ranked(candidates)
    trainable = [one for one in candidates if one.cost_usd is not None]
    return Decision(
        description=study.description,
        candidates=candidates,
        turning_points=turning_points.turning_points(trainable),
        paybacks=turning_points.paybacks(trainable),
        prices_usd_per_gpu_hour=_price_range(trainable),
        assumed=_assumed_keys(candidates),
        notes=list(study.notes),
    )


def _read_candidates(study: Study, over: grid.Over, overrides: Tree) -> list[Cell]:
    """Everything that can be refused is refused here, before the first search."""
    if study.size:
        raise ScenarioError("study.size: a decision does not search for the fewest GPUs. Remove it.")
    axes = checked_axes(replace(study, search=True), over, overrides)
    given = [*study.varied, *grid.varied_keys(axes), *grid.leaf_keys(overrides)]
    grid.check_keys_have_effect(map(grid.without_phase, given), search=True, sized=False)
    cells = read_cells(study, axes, overrides, "plan")
    if any(cell.case for cell in cells):
        raise ScenarioError("a decision has candidates, and no cases. Give one study, scenarios, or one with --over.")
    for cell in cells:
        if not isinstance(cell.scenario, str):
            training.phases_to_plan(cell.scenario)
            check_list_prices(cell.scenario.inference)
    return cells


Answers = dict[tuple[str, bool], Training | Service | str]
"""By a candidate's name, and whether it is served."""


def _answer(cells: list[Cell], report_progress: CountCallback) -> Answers:
    """The programmes go first, since they take longest."""
    answers: Answers = {}
    tasks = {}
    for serves in (False, True):
        for cell in cells:
            if isinstance(cell.scenario, str):
                answers[cell.name, serves] = cell.scenario
            else:
                tasks[cell.name, serves] = Task(serves, cell.scenario, cell.overrides)
    report_progress(0, len(tasks))
    done = parallel_map(_perform, list(tasks.values()), heavy=True)
    for finished, (key, answer) in enumerate(zip(tasks, done, strict=True), 1):
        answers[key] = answer
        report_progress(finished, len(tasks))
    return answers


def _perform(task: Task) -> Training | Service | str:
    try:
        if task.serves:
            return service.serve(task.scenario, grid.leaf_keys(task.overrides))
        return training.train(task.scenario, task.overrides)
    except ScenarioError as error:
        return str(error)


def _candidate(cell: Cell, answers: Answers) -> Candidate:
    trained, served = answers[cell.name, False], answers[cell.name, True]
    assert not isinstance(trained, Service) and not isinstance(served, Training)
    return Candidate(
        cell.name,
        training=None if isinstance(trained, str) else trained,
        service=None if isinstance(served, str) else served,
        caveats=caveats(trained, served),
    )


def _ranked(candidates: list[Candidate]) -> list[Candidate]:
    """Cheapest first, each with its cost over those of the first two."""
    ranked = sorted(candidates, key=lambda one: (one.cost_usd is None, one.cost_usd or 0.0))

    def lead_over(ahead: int, place: int) -> Lead | None:
        if place <= ahead or ranked[place].cost_usd is None:
            return None
        first, second = ranked[ahead].training, ranked[place].training
        return plan_cost_lead(first.plan, second.plan) if first and second else None

    return [
        replace(one, lead=lead_over(0, place), lead_over_second=lead_over(1, place)) for place, one in enumerate(ranked)
    ]


def _price_range(trainable: list[Candidate]) -> tuple[float, float] | None:
    scenarios = [phase.scenario for one in trainable if one.training for phase in one.training.plan.phases]
    prices = {assumptions_of(scenario, [])[0][PRICE] for scenario in scenarios}
    if len(prices) != 1:
        return None
    (price,) = prices
    return min((price.value, *price.others)), max((price.value, *price.others))


def _assumed_keys(candidates: list[Candidate]) -> list[str]:
    keys = [key for one in candidates if one.training for phase in one.training.plan.phases for key in phase.assumed]
    keys += [key for one in candidates if one.service for key in one.service.serving.assumed]
    return [key for key in dict.fromkeys(keys) if not is_searched(key)]
