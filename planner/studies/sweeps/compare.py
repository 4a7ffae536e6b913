"""A comparison: alternatives side by side, with the settings that differ and the ratios of their metrics."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from planner.files.errors import ScenarioError
from planner.files.read import plain
from planner.files.tree import Tree, flattened, without
from planner.sim.result import Result
from planner.spec.loading import phases
from planner.spec.loading.scenario import Source
from planner.spec.loading.serving import bears_on_serving
from planner.spec.scenario import Scenario
from planner.studies.common.metrics import headline_metrics, is_searched
from planner.studies.common.progress import CountCallback, ignore_count
from planner.studies.step.difference import difference, merit
from planner.studies.step.lead import lead, lead_per_token
from planner.studies.step.no_effect import why_no_effect
from planner.studies.sweeps import cost_case, executors, grid, headlines
from planner.studies.sweeps.cells import Cell, checked_axes, question_of, read_cells
from planner.studies.sweeps.compare_result import Alternative, Case, Comparison, Verdict
from planner.studies.sweeps.questions import Of
from planner.studies.sweeps.study_file import Study, read_study
from planner.studies.sweeps.tasks import Query, Question, question_for
from planner.workload import kv_cache


def compare(
    sources: Source | Sequence[Source],
    over: grid.Over | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    of: str | None = None,
    search: bool = False,
    size: bool = False,
    progress: CountCallback | None = None,
) -> Comparison:
    """Set scenarios side by side, or the alternatives of one study.

    With a single scenario, the points of `over` are the alternatives. Otherwise each point is a case, in which all the
    alternatives are compared. With `search`, each alternative gets its own best layout; with `size`, also the fewest
    GPUs on which it fits. `progress` is called with the simulations and searches finished, and their total.
    `of` is "run", "plan" or "inference", and by default the one that reads the keys in which the alternatives differ.
    """
    if isinstance(sources, str | os.PathLike | Mapping):
        sources = [sources]
    if over is None:
        over = {}
    study = read_study(list(sources))
    study = replace(study, of=study.of if of is None else of, search=search or study.search, size=size or study.size)
    if size:
        study = replace(study, brief_cases=())  # the fewest GPUs were asked for, and need the whole table
    settings = plain(overrides or {})
    axes = checked_axes(study, over, settings)
    question = question_of(study, axes, settings)

    cells = read_cells(study, axes, settings, question)
    _answer_questions(cells, _questions(study, question), progress or ignore_count)
    cases = _cases(cells, study.search, question)
    if not any(alternative.figures for case in cases for alternative in case.alternatives):
        first = cases[0].alternatives[0]
        raise ScenarioError(f"no alternative is legal. {first.error}")

    return Comparison(
        description=study.description,
        search=study.search,
        size=study.size,
        cases=cases,
        assumed=_assumed_keys(cells, study.search, question),
        notes=list(study.notes),
        of=question,
    )


def _questions(study: Study, of: Of) -> list[Question]:
    questions: list[Question] = []
    if study.size:
        questions.append("size")
    questions.append(question_for(of, study.search))
    return questions


def _answer_questions(cells: list[Cell], questions: list[Question], report_progress: CountCallback) -> None:
    """Fill in the `replies` of every cell that has a scenario."""
    queries = []
    askers = []
    for question in questions:
        for cell in cells:
            is_wanted = not (cell.brief and question == "size")
            if is_wanted and not isinstance(cell.scenario, str):
                queries.append(Query(question, cell.scenario, cell.overrides))
                askers.append(cell)

    report_progress(0, len(queries))
    with closing(executors.on_cores(dict(enumerate(queries)))) as replies:
        for finished, (number, reply) in enumerate(replies, 1):
            askers[number].replies[queries[number].question] = reply
            report_progress(finished, len(queries))


def _cases(cells: list[Cell], search: bool, of: Of) -> list[Case]:
    by_case: dict[str, list[Alternative]] = {}
    for cell in cells:
        by_case.setdefault(cell.case, []).append(_alternative(cell, search, of))
    brief = {cell.case for cell in cells if cell.brief}
    finish = _case if of == "run" else cost_case.case
    return [finish(name, _with_differences(alternatives), name in brief) for name, alternatives in by_case.items()]


def _alternative(cell: Cell, search: bool, of: Of) -> Alternative:
    """The cell as an `Alternative`, with all of its settings and no ratios. `_case` finishes it."""
    scenario = cell.scenario
    if isinstance(scenario, str):
        return Alternative(cell.name, result=None, error=scenario, settings={}, figures={}, ratios={})

    metrics: dict[str, float] = {}
    smallest = cell.replies.get("size")
    size_proven = smallest.proven if smallest else None
    if smallest and isinstance(smallest.answer, Result):
        metrics["fewest_gpus"] = smallest.answer.scenario.cluster.gpus

    answer, gap, proven = cell.replies[question_for(of, search)]
    if isinstance(answer, str):
        settings = _settings(scenario, of)
        if search:
            settings = {key: value for key, value in settings.items() if not is_searched(key)}
        return Alternative(
            cell.name, result=None, error=answer, settings=settings, figures=metrics, ratios={}, size_proven=size_proven
        )

    if not isinstance(answer, Result):
        tree = answer.to_dict()
        figures, obstacle = headlines.figures(of, tree), headlines.obstacle(of, tree)
        return Alternative(
            cell.name, None, None, _settings(scenario, of), figures, {}, answer=answer, obstacle=obstacle
        )

    metrics |= headline_metrics(answer.to_dict())
    metrics |= _kv_cache_metrics(scenario)
    settings = _settings(answer.scenario, of)
    return Alternative(
        cell.name,
        result=answer,
        error=None,
        settings=settings,
        figures=metrics,
        ratios={},
        gap=gap,
        proven=proven,
        size_proven=size_proven,
    )


def _kv_cache_metrics(scenario: Scenario) -> dict[str, float]:
    seq_len = scenario.training.seq_len
    return {
        "kv_bytes_per_token": kv_cache.bytes_per_token(scenario.model, "fp8", seq_len),
        "kv_bytes_per_sequence": kv_cache.sequence_bytes(scenario.model, seq_len, "fp8"),
    }


def _settings(scenario: Scenario, of: Of) -> Tree:
    """The scenario's values under their dotted keys. A plan's include what each of its phases sets."""
    tables = scenario.to_dict()
    others = {name: table for name, table in tables.items() if name not in ("about", "model", "format")}
    settings = _model_settings(scenario.written["model"]) | flattened(others)
    if of == "inference":
        return {key: value for key, value in settings.items() if bears_on_serving(key) and key != "phase"}
    if of == "plan":
        for name, phase in phases.named(scenario.written.get("phase")).items():
            settings |= flattened(without(phase, "about"), f"phase.{name}.")
        return without(settings, "phase")
    return settings


def _model_settings(written_model: Any) -> Tree:
    """The model as it was written, not expanded, so that one changed key of a preset shows as one difference."""
    if not isinstance(written_model, dict) or "base" not in written_model:
        return flattened({"model": written_model})
    settings = {"model": written_model["base"]}
    for key, value in written_model.items():
        if key != "base":
            settings[f"model.{key}"] = value
    return settings


def _with_differences(alternatives: list[Alternative]) -> list[Alternative]:
    """Keep only the settings that differ."""
    keys = _differing_keys(alternatives)
    return [replace(one, settings={key: one.settings.get(key) for key in keys}) for one in alternatives]


def _case(name: str, alternatives: list[Alternative], brief: bool) -> Case:
    """Add each metric's ratio to that of the first legal alternative."""
    baseline = next((alternative for alternative in alternatives if alternative.result), None)
    compared = []
    for alternative in alternatives:
        finished = alternative
        if baseline:
            finished = replace(finished, ratios=headlines.ratios(alternative.figures, baseline.figures))
            if baseline.result and alternative.result:
                finished = replace(finished, lead=lead(baseline.result, alternative.result))
                if alternative is not baseline:
                    finished = replace(finished, why_no_effect=why_no_effect(baseline.result, alternative.result))
        compared.append(finished)
    return Case(name, baseline.name if baseline else None, compared, _verdict(alternatives), brief)


def _verdict(alternatives: list[Alternative]) -> Verdict | None:
    results = {alternative.name: alternative.result for alternative in alternatives if alternative.result}
    gaps = {alternative.name: alternative.gap or 0.0 for alternative in alternatives}
    ranked = sorted(results, key=lambda name: merit(results[name]), reverse=True)
    if len(ranked) < 2 or not results[ranked[0]].fits:
        return None
    leader, runner_up = ranked[:2]

    within_doubt = []
    within_gap = []
    for name in ranked[1:]:
        if not results[name].fits:
            continue
        behind = lead_per_token(results[leader], results[name])
        if behind.too_close:
            within_doubt.append(name)
        elif behind.low * (1 - gaps[name]) < 1:
            within_gap.append(name)
    return Verdict(
        leader,
        runner_up,
        too_close=bool(within_doubt or within_gap),
        difference=difference(results[leader], results[runner_up]),
        lead=lead_per_token(results[runner_up], results[leader]),
        within_doubt=within_doubt,
        within_gap=within_gap,
    )


def _differing_keys(alternatives: list[Alternative]) -> list[str]:
    differing = []
    for key in _union(alternative.settings for alternative in alternatives):
        values = set()
        for alternative in alternatives:
            # An alternative with no result has no defaults filled in, so a key that it lacks is not a difference.
            if alternative.result or alternative.answer or key in alternative.settings:
                values.add(repr(alternative.settings.get(key)))
        if len(values) > 1:
            differing.append(key)
    return differing


def _assumed_keys(cells: list[Cell], search: bool, of: Of) -> list[str]:
    """The keys that any scenario marks as assumed, apart from those that the search chose."""
    scenarios = [cell.scenario for cell in cells if not isinstance(cell.scenario, str)]
    assumed = _union(scenario.about.assumed for scenario in scenarios)
    if of != "run":
        answers = [reply.answer for cell in cells for reply in cell.replies.values()]
        return _union(cost_case.assumed_keys(answer) for answer in answers)
    if search:
        return [key for key in assumed if not is_searched(key)]
    return assumed


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    """The keys in any of the groups, in order of first appearance."""
    return list(dict.fromkeys(key for group in groups for key in group))
