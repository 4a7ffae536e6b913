"""A comparison: alternatives side by side, with the settings that differ and the ratios of their metrics."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from planner.files.errors import ScenarioError, shown
from planner.files.read import plain
from planner.files.tree import Tree, flattened
from planner.sim.result import Result
from planner.spec.loading.scenario import Source
from planner.spec.scenario import Scenario
from planner.studies.common.metrics import headline_metrics, is_searched
from planner.studies.common.progress import CountCallback, ignore_count
from planner.studies.step.difference import difference, merit
from planner.studies.step.lead import lead, lead_per_token
from planner.studies.sweeps import executors, grid
from planner.studies.sweeps.compare_result import Alternative, Case, Comparison, Verdict
from planner.studies.sweeps.study_file import MAX_ALTERNATIVES, Study, read_study
from planner.studies.sweeps.tasks import Query, Question, Reply
from planner.workload import kv_cache


@dataclass
class _Cell:
    """One alternative in one case of the comparison, with the answers found for it so far."""

    case: str
    name: str
    scenario: grid.ScenarioOrError
    brief: bool = False
    replies: dict[Question, Reply] = field(default_factory=dict)


def compare(
    sources: Source | Sequence[Source],
    over: grid.Over | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    search: bool = False,
    size: bool = False,
    progress: CountCallback | None = None,
) -> Comparison:
    """Set scenarios side by side, or the alternatives of one study.

    With a single scenario, the points of `over` are the alternatives. Otherwise each point is a case, in which all the
    alternatives are compared. With `search`, each alternative gets its own best layout; with `size`, also the fewest
    GPUs on which it fits. `progress` is called with the simulations and searches finished, and their total.
    """
    if isinstance(sources, str | os.PathLike | Mapping):
        sources = [sources]
    if over is None:
        over = {}
    study = read_study(list(sources))
    study = replace(study, search=search or study.search, size=size or study.size)
    if size:
        study = replace(study, brief_cases=())  # the fewest GPUs were asked for, and need the whole table
    settings = plain(overrides or {})
    axes = _checked_axes(study, over, settings)

    cells = _read_cells(study, axes, settings)
    _answer_questions(cells, _questions(study), progress or ignore_count)
    cases = _cases(cells, study.search)
    if not any(alternative.figures for case in cases for alternative in case.alternatives):
        first = cases[0].alternatives[0]
        raise ScenarioError(f"no alternative is legal. {first.error}")

    return Comparison(
        description=study.description,
        search=study.search,
        size=study.size,
        cases=cases,
        assumed=_assumed_keys(cells, study.search),
        notes=list(study.notes),
    )


def _checked_axes(study: Study, over: grid.Over, overrides: Tree) -> grid.Axes:
    """The axes of `over`, after checking the comparison's size and that every key that is set has an effect."""
    count = _source_count(study) * grid.size(over)
    if count < 2:
        raise ScenarioError("nothing to compare with. Name another scenario, or add --over, such as layout.ep=8,16.")
    if count > MAX_ALTERNATIVES:
        raise ScenarioError(
            f"the comparison has {count:,} alternatives, and the limit is {MAX_ALTERNATIVES}. "
            "`planner sweep` takes more."
        )
    axes = grid.checked_axes(over, overrides, study.search, study.size)
    grid.check_keys_have_effect(study.varied, study.search, study.size)
    for key in study.varied:
        if key in axes or key in grid.leaf_keys(overrides):
            raise ScenarioError(f"{key}: the study varies it. To change it, edit a copy of the study's file.")
    return axes


def _source_count(study: Study) -> int:
    return sum(len(alternatives) for alternatives in study.cases.values())


def _read_cells(study: Study, axes: grid.Axes, overrides: Tree) -> list[_Cell]:
    """Read each of the study's scenarios at each point of the axes."""
    points = grid.points(axes)
    points_are_alternatives = _source_count(study) == 1
    cells = {}  # by case and name, so that no two share a heading
    for case, alternatives in study.cases.items():
        for name, source in alternatives.items():
            scenarios = list(grid.read_points(source, axes, overrides))
            for point, scenario in zip(points, scenarios, strict=True):
                if points_are_alternatives:
                    cell = _Cell(case="", name=_label(point, always_keyed=False), scenario=scenario)
                else:
                    cell = _Cell(case=_case_name(case, point), name=name, scenario=scenario)
                    cell.brief = case in study.brief_cases
                cells[cell.case, cell.name] = cell
    return list(cells.values())


def _case_name(study_case: str, point: Tree) -> str:
    parts = [study_case, _label(point, always_keyed=True)]
    return ", ".join(part for part in parts if part)


def _label(point: Tree, always_keyed: bool) -> str:
    """A point as text, such as "b300 ep=8". A value that is a name goes without its key, unless `always_keyed`."""
    words = []
    for key, value in point.items():
        short_key = key.rpartition(".")[2]
        if not isinstance(value, str):
            words.append(f"{short_key}={shown(value)}")
        elif value[:1].isalpha() and not always_keyed:
            words.append(value)
        else:
            words.append(f"{short_key}={value}")
    return " ".join(words)


def _questions(study: Study) -> list[Question]:
    questions: list[Question] = []
    if study.size:
        questions.append("size")
    questions.append(_main_question(study.search))
    return questions


def _main_question(search: bool) -> Question:
    """The question whose answer is an alternative's result."""
    return "search" if search else "run"


def _answer_questions(cells: list[_Cell], questions: list[Question], report_progress: CountCallback) -> None:
    """Fill in the `replies` of every cell that has a scenario."""
    queries = []
    askers = []
    for question in questions:
        for cell in cells:
            is_wanted = not (cell.brief and question == "size")
            if is_wanted and not isinstance(cell.scenario, str):
                queries.append(Query(question, cell.scenario))
                askers.append(cell)

    report_progress(0, len(queries))
    with closing(executors.on_cores(dict(enumerate(queries)))) as replies:
        for finished, (number, reply) in enumerate(replies, 1):
            askers[number].replies[queries[number].question] = reply
            report_progress(finished, len(queries))


def _cases(cells: list[_Cell], search: bool) -> list[Case]:
    by_case: dict[str, list[Alternative]] = {}
    for cell in cells:
        by_case.setdefault(cell.case, []).append(_alternative(cell, search))
    brief = {cell.case for cell in cells if cell.brief}
    return [_case(name, alternatives, name in brief) for name, alternatives in by_case.items()]


def _alternative(cell: _Cell, search: bool) -> Alternative:
    """The cell as an `Alternative`, with all of its settings and no ratios. `_case` finishes it."""
    scenario = cell.scenario
    if isinstance(scenario, str):
        return Alternative(cell.name, result=None, error=scenario, settings={}, figures={}, ratios={})

    metrics: dict[str, float] = {}
    smallest = cell.replies.get("size")
    size_proven = smallest.proven if smallest else None
    if smallest and isinstance(smallest.answer, Result):
        metrics["fewest_gpus"] = smallest.answer.scenario.cluster.gpus

    answer, gap, proven = cell.replies[_main_question(search)]
    if isinstance(answer, str):
        settings = _settings(scenario)
        if search:
            settings = {key: value for key, value in settings.items() if not is_searched(key)}
        return Alternative(
            cell.name, result=None, error=answer, settings=settings, figures=metrics, ratios={}, size_proven=size_proven
        )

    metrics |= headline_metrics(answer.to_dict())
    metrics |= _kv_cache_metrics(scenario)
    settings = _settings(answer.scenario)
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


def _settings(scenario: Scenario) -> Tree:
    """The scenario's values under their dotted keys."""
    tables = scenario.to_dict()
    others = {name: table for name, table in tables.items() if name not in ("about", "model", "format")}
    return _model_settings(scenario.written["model"]) | flattened(others)


def _model_settings(written_model: Any) -> Tree:
    """The model as it was written, not expanded, so that one changed key of a preset shows as one difference."""
    if not isinstance(written_model, dict) or "base" not in written_model:
        return flattened({"model": written_model})
    settings = {"model": written_model["base"]}
    for key, value in written_model.items():
        if key != "base":
            settings[f"model.{key}"] = value
    return settings


def _case(name: str, alternatives: list[Alternative], brief: bool) -> Case:
    """Keep only the settings that differ, and add each metric's ratio to that of the first legal alternative."""
    baseline = next((alternative for alternative in alternatives if alternative.result), None)
    differing_keys = _differing_keys(alternatives)
    compared = []
    for alternative in alternatives:
        finished = replace(alternative, settings={key: alternative.settings.get(key) for key in differing_keys})
        if baseline:
            finished = replace(finished, ratios=_ratios(alternative.figures, baseline.figures))
            if baseline.result and alternative.result:
                finished = replace(finished, lead=lead(baseline.result, alternative.result))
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


def _ratios(metrics: dict[str, float], baseline: dict[str, float]) -> dict[str, float]:
    """Each metric over the baseline's, where the baseline has it and it is not zero."""
    return {name: value / baseline[name] for name, value in metrics.items() if baseline.get(name)}


def _differing_keys(alternatives: list[Alternative]) -> list[str]:
    differing = []
    for key in _union(alternative.settings for alternative in alternatives):
        values = set()
        for alternative in alternatives:
            # An alternative with no result has no defaults filled in, so a key that it lacks is not a difference.
            if alternative.result or key in alternative.settings:
                values.add(repr(alternative.settings.get(key)))
        if len(values) > 1:
            differing.append(key)
    return differing


def _assumed_keys(cells: list[_Cell], search: bool) -> list[str]:
    """The keys that any scenario marks as assumed, apart from those that the search chose."""
    scenarios = [cell.scenario for cell in cells if not isinstance(cell.scenario, str)]
    assumed = _union(scenario.about.assumed for scenario in scenarios)
    if search:
        return [key for key in assumed if not is_searched(key)]
    return assumed


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    """The keys in any of the groups, in order of first appearance."""
    return list(dict.fromkeys(key for group in groups for key in group))
