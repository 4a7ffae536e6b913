"""Measured training runs, read from JSON Lines: each line has a scenario and what was measured."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from planner.files.errors import ScenarioError, refuse, unseen_character
from planner.files.read import parse_json, plain, read_table, read_text
from planner.files.tree import Tree
from planner.spec.loading import profiles
from planner.spec.loading.catalog import CatalogKind, data_path
from planner.spec.loading.scenario import read_scenario
from planner.spec.scenario import Scenario
from planner.spec.values import NAME, Flag, Table, real, validate
from planner.studies.importing.files import is_training_log
from planner.workload.legality import legal_job

SHIPPED_RUNS = "scenarios/measured/runs.jsonl"
WORKLOAD_RUNS = "scenarios/measured/workload-runs.jsonl"  # hybrid layers, LoRA, offload and AMD
FOLDS = 5  # of the cross-validation
ADD_AS_A_RUN = "`planner import LOG --runs runs.jsonl` adds its steps to a file of runs: give that file."
MAX_RUNS = 10_000
# The scenario key that selects each kind of profile.
PROFILE_KEYS: dict[CatalogKind, str] = {"system": "cluster.system", "stack": "stack.name"}

Positive = Annotated[float, real(1e-6, 1e9)]
ScoredQuantity = Literal["time", "memory", "fit"]


class Measured(Table):
    """What was measured of a run. `fits` is false if it ran out of memory."""

    fits: Flag = True
    step_time_s: Positive | None = None
    allocated_gib: Positive | None = None
    reserved_gib: Positive | None = None

    @property
    def memory(self) -> dict[str, float]:
        """The peaks that were measured, in GiB, by key."""
        return self.model_dump(include={"allocated_gib", "reserved_gib"}, exclude_none=True)


def _checked_month(text: str) -> str:
    if text and not re.fullmatch(r"[0-9]{4}-(0[1-9]|1[0-2])", text):
        raise refuse("run.date", text, "must be a year and a month, such as 2025-04")
    return text


class RunLine(Table):
    """One line of a file of runs, as it is written. docs/calibration.md explains the keys."""

    id: str = ""
    family: str = ""
    sweep: str | None = None
    score: tuple[Annotated[ScoredQuantity, NAME], ...] | None = None
    scenario: Any
    measured: Measured
    assumed: tuple[str, ...] = ()
    date: Annotated[str, AfterValidator(_checked_month)] = ""
    needs: tuple[str, ...] = ()
    software: str = ""
    source: str = ""
    notes: str = ""


@dataclass(frozen=True)
class MeasuredRun:
    """A scenario that someone ran, and what they measured.

    Runs of one `family` are near copies. Those of one `sweep` are the same job in different layouts. `score` lists the
    quantities that count in errors and in fits.
    """

    id: str
    family: str
    sweep: str | None
    score: tuple[ScoredQuantity, ...]
    scenario: Scenario
    measured: Measured
    source: str
    date: str = ""
    needs: tuple[str, ...] = ()
    software: str = ""
    is_workload_run: bool = False  # it ships in `WORKLOAD_RUNS`

    @property
    def is_field_run(self) -> bool:
        """Whether it is one of the field runs: other labs' runs, which are dated, and users' reports."""
        return not self.is_workload_run and (bool(self.date) or self.id.startswith("report-"))

    @property
    def publisher(self) -> str:
        """The repository or the paper that `source` points into, such as `github.com/pytorch/torchtitan`."""
        address = self.source.removeprefix("https://").removeprefix("http://").partition(" ")[0]
        return "/".join(address.split("/")[:3])

    @property
    def model_shape(self) -> str:
        """The model's kind, width and MLP or expert width. Its depth, vocabulary and expert count do not matter."""
        model = self.scenario.model
        return f"{self.kind} {model.hidden}x{model.expert_ffn if model.experts else model.ffn}"

    @property
    def kind(self) -> str:
        """`dense` or `moe`."""
        return self.scenario.model.kind

    @property
    def tokens_per_gpu(self) -> float:
        """In one step."""
        return self.scenario.training.step_tokens / self.scenario.cluster.gpus

    @property
    def fold(self) -> int:
        """The cross-validation fold that holds this run out. It is a hash of the family, so it never changes."""
        digest = hashlib.sha256(self.family.encode()).hexdigest()
        return int(digest, 16) % FOLDS

    @property
    def scored_memory_gib(self) -> dict[str, float]:
        """The measured peaks, or none if this run's memory is not scored."""
        if "memory" not in self.score:
            return {}
        return self.measured.memory


class _CalibratedProfile:
    """A user's profile, which takes the place of the shipped system and the shipped stack that it starts from."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.reference = str(path.absolute())
        self.bases: dict[CatalogKind, str] = {}
        table = read_table(path)
        for kind, key in PROFILE_KEYS.items():
            if kind in table:
                self.bases[kind] = profiles.profile(kind, self.reference, key, {}).get("like", "")
        if not self.bases:
            raise ScenarioError(
                f"{path}: a profile has a [system] or a [stack] table, as `planner calibrate` writes it."
            )

    def overrides(self, scenario: Scenario) -> dict[str, str]:
        """The keys to set so that a scenario uses this profile wherever it uses one of the bases."""
        used = {"system": scenario.system.like, "stack": scenario.stack.like}
        return {PROFILE_KEYS[kind]: self.reference for kind, base in self.bases.items() if used[kind] == base}

    def check_used(self, runs: Iterable[MeasuredRun], runs_path: Path) -> None:
        """Refuse a profile that changes none of the runs."""
        for run in runs:
            if self.reference in (run.scenario.cluster.system, run.scenario.written["stack"]["name"]):
                return
        bases = " and ".join(self.bases.values())
        raise ScenarioError(f"{self.path}: it starts from {bases}, which no run in {runs_path.name} uses.")


def training_log_error(path: Path) -> ScenarioError:
    return ScenarioError(f"{path}: this is a training log. {ADD_AS_A_RUN}")


def read_runs(path: Path | None = None, fit: Tree | None = None, profile: Path | None = None) -> list[MeasuredRun]:
    """The runs in a file, or those that ship.

    `fit` replaces the shipped fitted constants. A `profile` replaces the system and the stack that it starts from.
    """
    if path and path.suffix != ".jsonl" and is_training_log(path):
        raise training_log_error(path)
    calibrated = _CalibratedProfile(profile) if profile else None
    runs = _read_file(path or data_path(SHIPPED_RUNS), fit, calibrated)
    if not path:
        runs += [replace(run, is_workload_run=True) for run in _read_file(data_path(WORKLOAD_RUNS), fit, calibrated)]
    if calibrated:
        calibrated.check_used(runs, path or data_path(SHIPPED_RUNS))
    return runs


def _read_file(path: Path, fit: Tree | None, calibrated: _CalibratedProfile | None) -> list[MeasuredRun]:
    lines = read_text(path).split("\n")
    if len(lines) - lines.count("") > MAX_RUNS:
        raise ScenarioError(f"{path}: a file of runs is limited to {MAX_RUNS:,} lines.")

    runs: dict[str, MeasuredRun] = {}
    for number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            line = _parse_line(text)
            scenario = _load_scenario(line, path.absolute().parent, fit, calibrated)
            run = _measured_run(line, scenario, default_id=f"{path.name}:{number}")
            if run.id in runs:
                raise refuse("run.id", run.id, "an earlier line has it too")
        except ScenarioError as error:
            raise ScenarioError(f"{path}, line {number}: {error}") from None
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            rule = f"each line must be one JSON object: {reason}.{unseen_character(text)}"
            raise ScenarioError(f"{path}, line {number}: {rule}") from None
        runs[run.id] = run

    if not runs:
        raise ScenarioError(f"{path}: the file has no runs.")
    return list(runs.values())


def _parse_line(text: str) -> RunLine:
    table = plain(parse_json(text))
    if not isinstance(table, dict):
        raise ScenarioError("each line must be one JSON object.")
    given = {key: value for key, value in table.items() if value is not None or key not in RunLine.model_fields}
    return validate(RunLine, given, "run")


def _load_scenario(line: RunLine, folder: Path, fit: Tree | None, calibrated: _CalibratedProfile | None) -> Scenario:
    """The line's scenario, checked to be a legal job. Paths in it are relative to `folder`."""
    scenario = read_scenario(line.scenario, fit=fit, folder=folder)
    if calibrated:
        overrides = calibrated.overrides(scenario)
        if overrides:
            scenario = read_scenario(line.scenario, overrides, fit, folder)
    return legal_job(scenario).scenario


def _measured_run(line: RunLine, scenario: Scenario, default_id: str) -> MeasuredRun:
    measured = line.measured
    if not measured.fits and (measured.step_time_s or measured.memory):
        raise refuse("run.measured.fits", False, "a run that did not fit has no step time or peak memory")
    return MeasuredRun(
        id=line.id or default_id,
        family=line.family or f"{scenario.model.name}/{scenario.system.like}/{scenario.stack.like}",
        sweep=line.sweep,
        score=_scored_quantities(line),
        scenario=scenario,
        measured=measured,
        source=line.source,
        date=line.date,
        needs=line.needs,
        software=line.software,
    )


def _scored_quantities(line: RunLine) -> tuple[ScoredQuantity, ...]:
    """Those that the line lists, each of which must have been measured; by default, all that were measured."""
    available: list[ScoredQuantity] = []
    if line.measured.step_time_s:
        available.append("time")
    if line.measured.memory:
        available.append("memory")
    available.append("fit")

    if line.score is None:
        return tuple(available)
    for quantity in line.score:
        if quantity not in available:
            raise refuse("run.score", line.score, f"run.measured has no {quantity}")
    return line.score
