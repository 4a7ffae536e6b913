"""The files that a user gives to `planner diagnose`, told apart by their contents."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from planner.files.errors import ScenarioError
from planner.files.read import MAX_TABLE_BYTES, read_table, read_text
from planner.spec.loading.scenario import changed, read_scenario
from planner.spec.scenario import Scenario
from planner.studies.accuracy.data import nccl_log
from planner.studies.accuracy.data.training_runs import read_runs
from planner.studies.diagnosis import kineto
from planner.studies.diagnosis.launches import Launched, merged_notes, read_launches
from planner.studies.diagnosis.result import Trace
from planner.studies.diagnosis.trace import read_trace
from planner.studies.importing.files import is_training_log, log_lines
from planner.workload.legality import legal_job

MAX_FILES = 256
MAX_RUNS = 24  # each takes about 50 simulations

FileKind = Literal["trace", "nccl-tests", "runs", "scenario", "launch"]


class TimedRun(NamedTuple):
    id: str
    scenario: Scenario
    measured_s: float


@dataclass
class Inputs:
    """What the files hold. `meant` is the job as the user intended it, if a file says."""

    runs: list[TimedRun] = field(default_factory=list)
    meant: Scenario | None = None
    arguments_are_logged: bool = False
    collectives: list[nccl_log.CollectiveRow] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def has_measurements(self) -> bool:
        return bool(self.runs or self.collectives or self.traces)


def file_kind(path: Path) -> FileKind:
    """Whatever is none of the other kinds is taken for a launch script, a framework's config or a training log."""
    start = kineto.head(path)
    if not start.strip():
        raise ScenarioError("the file is empty.").at(path)
    if kineto.is_trace(start):
        return "trace"
    if nccl_log.is_log(start):
        return "launch" if is_training_log(path) else "nccl-tests"
    if path.suffix.lower() == ".jsonl" or (start.lstrip().startswith("{") and '"measured"' in start):
        return "runs"
    return "scenario" if _is_scenario(path) else "launch"


def is_measurement(path: Path) -> bool:
    """Whether the file says what happened, and not only what to run."""
    kind = file_kind(path)
    if kind == "launch":
        return is_training_log(path)
    return kind != "scenario"


def _is_scenario(path: Path) -> bool:
    if path.suffix.lower() not in MAX_TABLE_BYTES:
        return False
    try:
        return not {"cluster", "extends"}.isdisjoint(read_table(path))
    except ScenarioError:
        return False


def read_inputs(paths: Sequence[Path], overrides: Mapping[str, Any], env: Mapping[str, object] | None = None) -> Inputs:
    """`overrides` apply to every scenario that the files give, and `env` to every script."""
    if len(paths) > MAX_FILES:
        raise ScenarioError(f"A diagnosis is limited to {MAX_FILES} files. A few ranks' traces are enough.")
    of_kind: dict[FileKind, list[Path]] = defaultdict(list)
    for path in dict.fromkeys(paths):
        of_kind[file_kind(path)].append(path)

    inputs = Inputs()
    for path in of_kind["runs"]:
        _add_runs(inputs, path, overrides)
    if of_kind["launch"]:
        _add_launches(inputs, read_launches(of_kind["launch"], overrides, env or {}))
    elif env:
        raise ScenarioError("--env gives a launch script's variables, and no launch script is given.")
    if len(inputs.runs) > MAX_RUNS:
        raise ScenarioError(f"A diagnosis is limited to {MAX_RUNS} runs, and there are {len(inputs.runs)}.")
    if len(of_kind["scenario"]) > 1:
        raise ScenarioError("give one scenario, the job as you meant it.").at(of_kind["scenario"][1])
    for path in of_kind["scenario"]:
        inputs.meant = legal_job(read_scenario(path, overrides)).scenario
    for path in of_kind["nccl-tests"]:
        rows, notes = nccl_log.read_log(path, read_text(path))
        inputs.collectives += rows
        inputs.notes += notes
    for path in of_kind["launch"]:
        _add_tests_before_training(inputs, path)
    inputs.traces = [read_trace(path, inputs.notes) for path in of_kind["trace"]]
    if not inputs.runs:
        _time_by_traces(inputs)
    return inputs


def _add_runs(inputs: Inputs, path: Path, overrides: Mapping[str, Any]) -> None:
    taken = {run.id for run in inputs.runs}
    untimed = 0
    for run in read_runs(path):
        if run.measured.step_time_s is None or "time" not in run.score:
            untimed += 1
            continue
        name = f"{path.name}:{run.id}" if run.id in taken else run.id  # an id is unique only within its file
        scenario = legal_job(changed(run.scenario, overrides)).scenario
        inputs.runs.append(TimedRun(name, scenario, run.measured.step_time_s))
    if untimed:
        inputs.notes.append(f"{path.name}: left out the runs without a scored step time, {untimed} in all.")


def _add_launches(inputs: Inputs, launches: Sequence[Launched]) -> None:
    inputs.notes += merged_notes(launches)
    for launch in launches:
        if step_s := launch.run.measured.get("step_time_s"):
            inputs.runs.append(TimedRun(launch.name, launch.run.scenario, step_s))
            inputs.arguments_are_logged = True
            inputs.meant = inputs.meant or launch.meant
        elif len(launches) == 1:
            inputs.meant = launch.run.scenario
        else:
            inputs.notes.append(f"{launch.name}: left out, since it gives no step time.")


def _add_tests_before_training(inputs: Inputs, path: Path) -> None:
    """A job may check its links with nccl-tests before it trains, and both then write to one log."""
    if not nccl_log.is_log(kineto.head(path)):
        return
    lines = (line[: nccl_log.MAX_LINE_LENGTH] for line in islice(log_lines(path), nccl_log.MAX_LINES))
    try:
        rows, notes = nccl_log.read_log(path, "\n".join(lines))
    except ScenarioError as error:
        rows, notes = [], [f"Left out the output of nccl-tests in {error}"]
    inputs.collectives += rows
    inputs.notes += notes


def _time_by_traces(inputs: Inputs) -> None:
    """With a job and no other step time, the first trace of a job of its size gives one."""
    if inputs.meant is None:
        return
    for trace in inputs.traces:
        if trace.steps and trace.gpus in (None, inputs.meant.cluster.gpus):
            inputs.runs.append(TimedRun(trace.file, inputs.meant, trace.step_s))
            inputs.notes.append(f"The step time is that of {trace.file}, and a profiler slows the host.")
            return
