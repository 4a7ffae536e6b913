"""Uploaded measurements, which are too large for an address and so stay in the server, and their diagnoses."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from planner.files.errors import ScenarioError
from planner.files.read import parse_json, plain, read_table, read_text
from planner.files.write import write_text
from planner.spec.loading.scenario import changed, parse_settings
from planner.studies.diagnosis.diagnose import diagnose_inputs
from planner.studies.diagnosis.inputs import Inputs, file_kind, is_measurement, read_inputs
from planner.studies.diagnosis.result import Diagnosis
from planner.studies.importing.draft import OpenQuestions
from planner.views.dashboard.launch_uploads import SYSTEM_KEY
from planner.views.dashboard.shelf import Shelf
from planner.views.dashboard.state import LocalScenarios, State, Upload, shipped_only, shipped_overrides
from planner.views.dashboard.uploaded_file import saved
from planner.views.dashboard.uploads import with_uploads
from planner.workload.legality import legal_job

NOTHING_UPLOADED = (
    "Upload a run's script and log, or a file of measured runs, together with any nccl-tests logs and profiler traces."
)
GONE = "The server no longer has these measurements. Upload the files again."
SYSTEM_ASSUMED = "The files do not name the GPU, so it is the one under System. Choose the one that ran them."


class Diagnoses:
    def __init__(self, offered: LocalScenarios, shelf: Shelf | None = None) -> None:
        self.offered = offered
        self._shelf = shelf or Shelf()

    def of(self, state: State) -> Diagnosis:
        """Of the page's changes, only those to the hardware apply: any other would make a job that was not run."""
        inputs = self._shelf.get(f"measured {state.measured}")
        if inputs is None:
            raise ScenarioError(GONE if state.measured else NOTHING_UPLOADED)
        keys = [key for key in state.changes if key.startswith("cluster.") and key != "cluster.gpus"]
        settings = [f"{key}={state.changes[key]}" for key in keys]
        return self._shelf.kept(f"diagnosis {state.measured} {settings}", lambda: self._diagnose(inputs, settings))

    def _diagnose(self, inputs: Inputs, settings: Sequence[str]) -> Diagnosis:
        overrides = shipped_overrides(parse_settings(settings))
        runs = [run._replace(scenario=legal_job(changed(run.scenario, overrides)).scenario) for run in inputs.runs]
        meant = inputs.meant and legal_job(changed(inputs.meant, overrides)).scenario
        return diagnose_inputs(replace(inputs, runs=runs, meant=meant), overrides)

    def with_uploads(self, state: State, files: Sequence[tuple[str, str]]) -> State:
        """The state after an upload of any `files`, each a name and a data URL. Measurements open their diagnosis."""
        inputs = self._read(state, files)
        if inputs is None or not inputs.has_measurements:
            return with_uploads(state, files, self.offered)
        if job := (inputs.runs[0].scenario if inputs.runs else inputs.meant):
            tables = {section: keys for section, keys in job.written.items() if keys}
            state = replace(state, uploads={"scenario": Upload(files[0][0], plain(tables))})
        key = hashlib.sha256(json.dumps([files, state.job.query]).encode()).hexdigest()[:16]
        self._shelf.put(f"measured {key}", inputs)
        return replace(state, changes={}, measured=key, view="diagnosis")

    def _read(self, state: State, files: Sequence[tuple[str, str]]) -> Inputs | None:
        """None if no file is a measurement."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                paths = [saved(Path(folder), name, data_url) for name, data_url in files]
                if not any(map(is_measurement, paths)):
                    return None
                return self._on_some_system(state, [_without_references(path) for path in paths])
            except OpenQuestions as error:
                raise ScenarioError(f"{error}\nGive those to `planner import --runs`, and upload its file.") from None
            except ScenarioError as error:
                raise ScenarioError(str(error).replace(f"{folder}/", "")) from None

    def _on_some_system(self, state: State, paths: Sequence[Path]) -> Inputs:
        try:
            return read_inputs(paths, {})
        except OpenQuestions as error:
            if error.options != (f"--set {SYSTEM_KEY}=...",):
                raise
        inputs = read_inputs(paths, {SYSTEM_KEY: state.read_for_view(self.offered).system.like})
        inputs.notes.insert(0, SYSTEM_ASSUMED)
        return inputs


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
