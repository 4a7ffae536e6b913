"""Measured training runs: a JSON object on each line, with a scenario and what was measured."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from planner.files.errors import ScenarioError, refuse
from planner.files.read import parse_json, plain, read_table, read_text
from planner.files.tree import Tree
from planner.mesh.job import legal_job
from planner.spec.loading import profiles
from planner.spec.loading.catalog import CatalogKind, data_path
from planner.spec.loading.scenario import read_scenario
from planner.spec.scenario import Scenario
from planner.spec.values import NAME, Flag, Table, real, validate

SHIPPED_RUNS = "scenarios/measured/runs.jsonl"
FOLDS = 5
MAX_RUNS = 10_000

Positive = Annotated[float, real(1e-6, 1e9)]
Score = Literal["time", "memory", "fit"]


class Measured(Table):
    fits: Flag = True
    step_time_s: Positive | None = None
    allocated_gib: Positive | None = None
    reserved_gib: Positive | None = None

    @property
    def memory(self) -> dict[str, float]:
        return self.model_dump(include={"allocated_gib", "reserved_gib"}, exclude_none=True)


class RunLine(Table):
    id: str = ""
    family: str = ""
    sweep: str | None = None
    score: tuple[Annotated[Score, NAME], ...] | None = None
    scenario: Any
    measured: Measured
    assumed: tuple[str, ...] = ()
    software: str = ""
    source: str = ""
    notes: str = ""


@dataclass(frozen=True)
class MeasuredRun:
    """Runs of one `family` are near copies. Those of one `sweep` are the same job in different layouts."""

    id: str
    family: str
    sweep: str | None
    score: tuple[Score, ...]
    scenario: Scenario
    measured: Measured
    source: str

    @property
    def kind(self) -> str:
        return self.scenario.model.kind


def fold_of(family: str) -> int:
    return int(hashlib.sha256(family.encode()).hexdigest(), 16) % FOLDS


def read_runs(path: Path | None = None, fit: Tree | None = None, profile: Path | None = None) -> list[MeasuredRun]:
    """The runs in a file, or those that ship.

    `fit` replaces the shipped fitted constants. A `profile` replaces the system and the stack that it starts from.
    """
    path = path or data_path(SHIPPED_RUNS)
    runs: dict[str, MeasuredRun] = {}
    swaps = _swaps(profile) if profile else {}
    lines = read_text(path).split("\n")
    if len(lines) - lines.count("") > MAX_RUNS:
        raise ScenarioError(f"{path}: a file of runs is limited to {MAX_RUNS:,} lines.")
    for number, text in enumerate(lines, 1):
        if text.strip():
            try:
                run = _run(plain(parse_json(text)), f"{path.name}:{number}", path.absolute().parent, fit, swaps)
                if runs.setdefault(run.id, run) is not run:
                    raise refuse("run.id", run.id, "an earlier line has it too")
            except ScenarioError as error:
                raise ScenarioError(f"{path}, line {number}: {error}") from None
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise ScenarioError(f"{path}, line {number}: each line must be one JSON object: {reason}.") from None
    if not runs:
        raise ScenarioError(f"{path}: the file has no runs.")
    if swaps and not any(
        set(swaps.values()) & {r.scenario.cluster.system, r.scenario.written["stack"]["name"]} for r in runs.values()
    ):
        starts = " and ".join(name for _, name in swaps)
        raise ScenarioError(f"{profile}: it starts from {starts}, which no run in {path.name} uses.")
    return list(runs.values())


def _swaps(path: Path) -> dict[tuple[str, str], str]:
    """For a key and the shipped name that a profile starts from, the profile to use there."""
    table, where = read_table(path), str(path.absolute())
    kinds: dict[CatalogKind, str] = {"system": "cluster.system", "stack": "stack.name"}
    swaps = {
        (key, profiles.profile(kind, where, key, {}).get("like", "")): where
        for kind, key in kinds.items()
        if kind in table
    }
    if not swaps:
        raise ScenarioError(f"{path}: a profile has a [system] or a [stack] table, as `planner calibrate` writes it.")
    return swaps


def _run(table: object, place: str, folder: Path, fit: Tree | None, swaps: dict[tuple[str, str], str]) -> MeasuredRun:
    if not isinstance(table, dict):
        raise ScenarioError("each line must be one JSON object.")
    line = validate(RunLine, table, "run")
    scenario = read_scenario(line.scenario, fit=fit, folder=folder)
    likes = (("cluster.system", scenario.system.like), ("stack.name", scenario.stack.like))
    if overrides := {key: swaps[key, name] for key, name in likes if (key, name) in swaps}:
        scenario = read_scenario(line.scenario, overrides, fit, folder)
    measured, scenario = line.measured, legal_job(scenario).scenario
    present: dict[Score, object] = {"time": measured.step_time_s, "memory": measured.memory, "fit": True}
    if not measured.fits and (measured.step_time_s or measured.memory):
        raise refuse("run.measured.fits", False, "a run that did not fit has no step time or peak memory")
    if missing := [name for name in line.score or () if not present[name]]:
        raise refuse("run.score", line.score, f"run.measured has no {missing[0]}")
    score = tuple(name for name, value in present.items() if value) if line.score is None else line.score
    family = line.family or f"{scenario.model.name}/{scenario.system.like}/{scenario.stack.like}"
    return MeasuredRun(line.id or place, family, line.sweep, score, scenario, measured, line.source)
