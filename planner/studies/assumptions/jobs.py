"""Reading the job and the one that it is set against, and what to tell of the two before any assumption is varied."""

from collections.abc import Iterator, Mapping
from typing import Any

from planner.files.errors import ScenarioError, refuse, shown
from planner.files.read import plain
from planner.files.tree import Tree, flattened
from planner.sim.result import Result
from planner.spec.loading.scenario import Source, read_keys, read_scenario
from planner.spec.scenario import Cluster, Scenario
from planner.studies.assumptions.result import SIDES
from planner.studies.common.repair import repair
from planner.studies.step.advice import advice_on
from planner.studies.step.no_effect import PRICE
from planner.studies.step.settings import differing_keys, step_settings
from planner.workload.legality import legal_job

Overrides = Mapping[str, Any]


def read_first(source: Source | Scenario, overrides: Overrides | None) -> Scenario:
    return _legal(read_scenario(_keys_of(source), overrides))


def read_second(first: Scenario, versus: Source | Scenario, overrides: Overrides | None) -> Scenario:
    """Another scenario with the same `overrides`, or the first with the changes in a mapping."""
    try:
        if isinstance(versus, Mapping) and not _is_whole_scenario(versus):
            return _changed_job(first, versus)
        return read_first(versus, overrides)
    except ScenarioError as error:
        raise ScenarioError(f"--versus: {error}") from None


def _keys_of(source: Source | Scenario) -> Source:
    return source.written if isinstance(source, Scenario) else source


def _is_whole_scenario(tree: Mapping[str, Any]) -> bool:
    return "extends" in tree or all(table in tree for table in ("model", "cluster", "training"))


def _legal(scenario: Scenario) -> Scenario:
    if scenario.system.usd_per_gpu_hour == 0:
        raise refuse(PRICE, 0, "effects are shares of a token's cost, so the price must be above 0")
    return legal_job(scenario).scenario


def _changed_job(first: Scenario, changes: Overrides) -> Scenario:
    """An error also gives the further changes with which the job would be legal."""
    scenario = read_scenario(first.written, changes)
    try:
        return _legal(scenario)
    except ScenarioError as error:
        further = repair(scenario, keep=next(iter(changes), ""))
        if not further or not further.keys().isdisjoint(changes):
            raise
        settings = ",".join(_setting(key, value) for key, value in {**changes, **further}.items())
        raise ScenarioError(f"{error} This is legal: --versus {settings}") from None


def _setting(key: str, value: object) -> str:
    if value is None:
        return f"{key}=auto"
    return f"{key}={value if isinstance(value, str) else shown(value)}"


def differences(first: Scenario, second: Scenario) -> dict[str, list[Any]]:
    """Both values of each key that the two set differently. What follows from those, by a default, is left out."""
    found: dict[str, list[Any]] = {}
    differing = differing_keys(first, second)
    if "model.name" in differing:
        found["model"] = [first.model.name, second.model.name]
    written = flattened(first.written) | flattened(second.written)
    ours, theirs = step_settings(first), step_settings(second)
    for key in differing:
        in_whole_model = key.startswith("model.") and not (_has_base(first) or _has_base(second)) and "model" in found
        if key in written and key != "model.name" and not in_whole_model:
            found[key] = [ours.get(key), theirs.get(key)]
    return found


def _has_base(scenario: Scenario) -> bool:
    return "model.base" in flattened(scenario.written)


def warnings(results: tuple[Result, ...]) -> Iterator[str]:
    """What limits the answer: a job that does not fit, a figure of one system on another, and the jobs' own."""
    names = ["The job"] if len(results) == 1 else [f"The {side}" for side in SIDES]
    for name, result in zip(names, results, strict=True):
        if not result.fits:
            yield _does_not_fit(name, result)
    if len(results) > 1 and (carried := _carried_over(*(result.scenario for result in results))):
        yield f"The systems differ, but both have the {', '.join(carried)} that you set. Give the second its own."

    for warning in dict.fromkeys(warning for result in results for warning in result.warnings):
        warned = [name for name, result in zip(names, results, strict=True) if warning in result.warnings]
        yield warning if len(warned) == len(results) else f"{warned[0]}: {warning}"


def _does_not_fit(name: str, result: Result) -> str:
    memory = result.memory
    text = f"{name} does not fit: it needs {memory.needs_text}. Its figures are as if it had the memory."
    if advice := advice_on(result):
        return f"{text} It fits with {advice[0].text}."
    return f"{text} `planner search` looks for a layout that fits."


def _carried_over(first: Scenario, second: Scenario) -> list[str]:
    """The figures of a system that were written once, and so replace those of two different systems."""
    if first.cluster.system == second.cluster.system:
        return []
    ours, theirs = first.written["cluster"], second.written["cluster"]
    return [f"cluster.{key}" for key in ours if key not in Cluster.model_fields and ours[key] == theirs.get(key)]


def replaced_keys(versus: Source | Scenario, second: Scenario) -> list[str]:
    """The keys of another scenario that the overrides, which both jobs take, have changed."""
    if isinstance(versus, Mapping) and not _is_whole_scenario(versus):
        return []
    own: Tree = flattened(plain(read_keys(_keys_of(versus))))
    now = flattened(second.written)
    return [key for key, value in own.items() if value != now.get(key) and not key.startswith(("about.", "phase"))]
