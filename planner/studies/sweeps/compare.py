"""Alternatives side by side, with their differences."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from planner.files.errors import ScenarioError, shown
from planner.files.read import plain
from planner.files.tree import Tree, flattened
from planner.spec.loading.scenario import Source
from planner.spec.scenario import Scenario
from planner.studies.common.metrics import figures, is_searched
from planner.studies.common.progress import CountCallback
from planner.studies.sweeps import grid
from planner.studies.sweeps.compare_result import Alternative, Case, Comparison
from planner.studies.sweeps.study_file import MAX_ALTERNATIVES, Study, read_study
from planner.studies.sweeps.tasks import Answer, Query, Question
from planner.workload import kv_cache

Cells = dict[tuple[str, str], Scenario | str]
"""For a case's name and an alternative's, the scenario or why there is none."""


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

    The points of `over` are the alternatives of a single scenario, and otherwise cases in which to compare. With
    `search`, each alternative gets its own best layout; with `size`, also the fewest GPUs on which it fits.
    `progress` is called with the simulations and searches finished, and their total.
    """
    study = read_study([sources] if isinstance(sources, str | os.PathLike | Mapping) else list(sources))
    study = replace(study, search=search or study.search, size=size or study.size)
    cells = _cells(study, {} if over is None else over, plain(overrides or {}))
    questions: list[Question] = ["search" if study.search else "run"]
    answers = _answers(cells, ["size", *questions] if study.size else questions, progress)
    cases = [
        _case(case, {name: (cells[c, name], answers[c, name]) for c, name in cells if c == case})
        for case in dict.fromkeys(case for case, _ in cells)
    ]
    if not any(one.figures for case in cases for one in case.alternatives):
        raise ScenarioError(f"no alternative is legal. {cases[0].alternatives[0].error}")
    marked = (key for scenario in cells.values() if not isinstance(scenario, str) for key in scenario.about.assumed)
    assumed = [key for key in dict.fromkeys(marked) if not (study.search and is_searched(key))]
    return Comparison(study.description, study.search, study.size, cases, assumed, list(study.notes))


def _cells(study: Study, over: grid.Over, overrides: Tree) -> Cells:
    sources = {(case, name): source for case, named in study.cases.items() for name, source in named.items()}
    count = len(sources) * grid.size(over)
    if count < 2:
        raise ScenarioError("nothing to compare with. Name another scenario, or add --over, such as layout.ep=8,16.")
    if count > MAX_ALTERNATIVES:
        rule = f"the limit is {MAX_ALTERNATIVES}. `planner sweep` takes more"
        raise ScenarioError(f"the comparison has {count:,} alternatives, and {rule}.")
    axes = grid.checked_axes(over, overrides, study.search, study.size)
    grid.check_effect(study.varied, study.search, study.size)
    for key in study.varied:
        if key in axes or key in grid.leaves(overrides):
            raise ScenarioError(f"{key}: the study varies it. To change it, edit a copy of the study's file.")
    cells: Cells = {}
    for (case, name), source in sources.items():
        for point, scenario in zip(grid.points(axes), list(grid.read_points(source, axes, overrides)), strict=True):
            if len(sources) == 1:
                cells["", _label(point, keyed=False)] = scenario
            else:
                cells[", ".join(filter(None, (case, _label(point, keyed=True)))), name] = scenario
    return cells


def _label(point: Tree, keyed: bool) -> str:
    """A name speaks for itself; a number needs its key."""
    words = [
        value if isinstance(value, str) and value[:1].isalpha() and not keyed else f"{_short(key)}={_text(value)}"
        for key, value in point.items()
    ]
    return " ".join(words)


def _short(key: str) -> str:
    return key.rpartition(".")[2]


def _text(value: object) -> str:
    return value if isinstance(value, str) else shown(value)


def _answers(
    cells: Cells, questions: list[Question], progress: CountCallback | None
) -> dict[tuple[str, str], dict[Question, Answer]]:
    from planner.studies.sweeps.executors import on_cores

    asked = [(cell, Query(q, found)) for q in questions for cell, found in cells.items() if not isinstance(found, str)]
    answers: dict[tuple[str, str], dict[Question, Answer]] = {cell: {} for cell in cells}
    report = progress or (lambda done, total: None)
    report(0, len(asked))
    with closing(on_cores({number: task for number, (_, task) in enumerate(asked)})) as finished:
        for done, (number, answer) in enumerate(finished, 1):
            cell, task = asked[number]
            answers[cell][task.question] = answer
            report(done, len(asked))
    return answers


def _case(name: str, found: dict[str, tuple[Scenario | str, dict[Question, Answer]]]) -> Case:
    whole = [_alternative(label, *parts) for label, parts in found.items()]
    baseline = next((one for one in whole if one.result), None)
    first = baseline.figures if baseline else {}
    settings = [one.settings for one in whole if one.result]
    keys = dict.fromkeys(key for one in whole for key in one.settings)
    # An alternative with no result has no defaults filled in, so only the keys that it does have can differ.
    differing = [
        key
        for key in keys
        if len({repr(s.get(key)) for s in (*settings, *(one.settings for one in whole if key in one.settings))}) > 1
    ]
    alternatives = [
        replace(
            one,
            settings={key: one.settings.get(key) for key in differing},
            ratios={key: value / first[key] for key, value in one.figures.items() if first.get(key)},
        )
        for one in whole
    ]
    return Case(name, baseline.name if baseline else None, alternatives)


def _alternative(name: str, scenario: Scenario | str, answers: dict[Question, Answer]) -> Alternative:
    """With all its settings, and no ratios yet."""
    if isinstance(scenario, str):
        return Alternative(name, None, scenario, {}, {}, {})
    answer, smallest = answers.get("search") or answers["run"], answers.get("size", "")
    fewest = {} if isinstance(smallest, str) else {"fewest_gpus": smallest.scenario.cluster.gpus}
    if isinstance(answer, str):
        given = {k: v for k, v in _settings(scenario).items() if "run" in answers or not is_searched(k)}
        return Alternative(name, None, answer, given, dict(fewest), {})
    tokens = scenario.training.seq_len
    cache = {
        "kv_bytes_per_token": kv_cache.bytes_per_token(scenario.model, "fp8", tokens),
        "kv_bytes_per_sequence": kv_cache.sequence_bytes(scenario.model, tokens, "fp8"),
    }
    return Alternative(name, answer, None, _settings(answer.scenario), fewest | figures(answer.to_dict()) | cache, {})


def _settings(scenario: Scenario) -> Tree:
    """A model is as it was written, so that one changed key of a preset is one difference."""
    model = scenario.written["model"]
    if isinstance(model, dict) and "base" in model:
        shape = {"model": model["base"]} | {f"model.{key}": value for key, value in model.items() if key != "base"}
    else:
        shape = flattened({"model": model})
    rest = {key: value for key, value in scenario.to_dict().items() if key not in ("about", "model", "format")}
    return shape | flattened(rest)
