"""Uploaded measurements, which are too large for an address and so stay in the server, and their diagnoses."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from planner.files.errors import ScenarioError
from planner.files.read import parse_json, plain, read_table, read_text
from planner.files.tree import Tree
from planner.files.write import write_text
from planner.spec.loading.scenario import parse_settings
from planner.studies.diagnosis.diagnose import diagnose_inputs
from planner.studies.diagnosis.inputs import Inputs, file_kind, is_of_a_real_run, read_inputs
from planner.studies.diagnosis.result import Diagnosis
from planner.views.dashboard.state import State, Upload, shipped_only, shipped_overrides
from planner.views.dashboard.uploads import saved

UPLOADS_KEPT = 8
NOTHING_UPLOADED = (
    "Upload a run's script and log, or a file of measured runs, together with any nccl-tests logs and profiler traces."
)
GONE = "The server no longer has these measurements. Upload the files again."
HOW_TO_SET = "On this page, set a missing key in the sidebar, and upload the files again."


@dataclass
class _Measurements:
    inputs: Inputs
    overrides: Tree

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return diagnose_inputs(self.inputs, self.overrides)


class Diagnoses:
    def __init__(self) -> None:
        self._kept: dict[str, _Measurements] = {}

    def of(self, state: State) -> Diagnosis:
        if state.measured not in self._kept:
            raise ScenarioError(GONE if state.measured else NOTHING_UPLOADED)
        return self._kept[state.measured].diagnosis

    def with_uploads(self, state: State, files: Sequence[tuple[str, str]]) -> State | None:
        """The state that shows a real run's files, each a name and a data URL. None if they are of another kind."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                paths = [saved(Path(folder), name, data_url) for name, data_url in files]
                if not any(map(is_of_a_real_run, paths)):
                    return None
                found = _read(paths, state)
            except ScenarioError as error:
                raise ScenarioError(str(error).replace(f"{folder}/", "")) from None

        inputs = found.inputs
        if job := (inputs.runs[0].scenario if inputs.runs else inputs.meant):
            tables = {section: keys for section, keys in job.written.items() if keys}
            state = replace(state, uploads={"scenario": Upload(paths[0].name, plain(tables))}, changes={})
        if job and not inputs.has_measurements:
            return replace(state, measured="")
        key = hashlib.sha256(json.dumps([files, found.overrides], default=str).encode()).hexdigest()[:16]
        self._kept = dict(list(self._kept.items())[-UPLOADS_KEPT:]) | {key: found}
        return replace(state, measured=key, view="diagnosis")


def _read(paths: Sequence[Path], state: State) -> _Measurements:
    """The page's changes apply only if the files are not enough without them, as when a log names no GPU."""
    paths = [_without_references(path) for path in paths]
    try:
        return _Measurements(read_inputs(paths, {}), {})
    except ScenarioError as error:
        if not state.changes:
            raise ScenarioError(f"{error} {HOW_TO_SET}" if "--set" in str(error) else str(error)) from None
    overrides = shipped_overrides(parse_settings(f"{key}={text}" for key, text in state.changes.items()))
    inputs = read_inputs(paths, overrides)
    inputs.notes.append(
        f"Taken from the sidebar: {', '.join(f'{key} = {text}' for key, text in state.changes.items())}."
    )
    return _Measurements(inputs, overrides)


def _without_references(path: Path) -> Path:
    """The file, or a copy in which every reference is a shipped name. Any other is refused: the page reads no paths."""
    kind = file_kind(path)
    if kind not in ("scenario", "runs"):
        return path
    try:
        if kind == "scenario":
            text = json.dumps(shipped_only(read_table(path)), default=str)
            path = path.with_name(f"{path.name}.json")
        else:
            text = "\n".join(map(_line_without_references, read_text(path).split("\n")))
    except ScenarioError as error:
        raise (error if error.place else error.at(path)) from None
    write_text(path, text)
    return path


def _line_without_references(line: str) -> str:
    try:
        run = plain(parse_json(line))
    except (ValueError, RecursionError):
        return line  # the reader of runs skips it or refuses it
    if not isinstance(run, dict) or "scenario" not in run:
        return line
    scenario = run["scenario"] if isinstance(run["scenario"], dict) else {"extends": run["scenario"]}
    return json.dumps(run | {"scenario": shipped_only(scenario)})
