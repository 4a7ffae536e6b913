"""The runs in launch scripts, configs and training logs, by way of the importer."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from planner.files.errors import ScenarioError
from planner.files.tree import flattened
from planner.spec.loading.scenario import changed
from planner.spec.scenario import Scenario
from planner.studies.diagnosis.settings import CHOSEN
from planner.studies.importing.draft import OpenQuestions
from planner.studies.importing.files import is_training_log
from planner.studies.importing.import_run import import_run
from planner.studies.importing.result import ImportedRun
from planner.workload.legality import legal_job

OF_MEMORY = "No peak memory"  # how the notes start that do not bear on a step's time


class Launched(NamedTuple):
    """`meant` is the run as its script asks for it, if its log shows something else."""

    name: str
    run: ImportedRun
    meant: Scenario | None = None

    @property
    def notes(self) -> list[str]:
        notes = [note for note in self.run.notes if not note.startswith(OF_MEMORY)]
        notes += [f"{difference}." for difference in self.run.differences]
        if self.run.assumed:
            notes.append(f"Assumed, since the files do not say: {', '.join(self.run.assumed)}.")
        if self.run.unmodelled:
            notes.append(f"Not modelled, and so perhaps a part of the gap: {'; '.join(self.run.unmodelled)}.")
        return notes


def merged_notes(launches: Sequence[Launched]) -> list[str]:
    """Each note once, with the names of its runs unless it is of all."""
    names = defaultdict(list)
    for launch in launches:
        for note in launch.notes:
            names[note].append(launch.name)
    return [note if len(runs) >= len(launches) else f"{', '.join(runs)}: {note}" for note, runs in names.items()]


def read_launches(paths: Sequence[Path], overrides: Mapping[str, Any], env: Mapping[str, object]) -> list[Launched]:
    """One run if the logs are of one, as those of its nodes are. Otherwise a run for each log.

    A script or a config that is named as one of the logs goes with that log alone, and any other with all.
    """
    logs = [path for path in paths if is_training_log(path)]
    others = [path for path in paths if path not in logs]
    try:
        return [_launched(logs[0].name if logs else others[0].name, logs, others, overrides, env)]
    except ScenarioError:
        if len(logs) < 2:
            raise

    launches = []
    names_differ = len({log.name for log in logs}) == len(logs)
    for log in logs:
        elsewhere = {other.with_suffix("") for other in logs} - {log.with_suffix("")}
        its_own = [path for path in others if path.with_suffix("") not in elsewhere]
        try:
            launches.append(_launched(log.name if names_differ else str(log), [log], its_own, overrides, env))
        except ScenarioError as error:
            if error.place or isinstance(error, OpenQuestions):
                raise
            raise error.at(log) from None
    return launches


def _launched(
    name: str, logs: list[Path], others: list[Path], overrides: Mapping[str, Any], env: Mapping[str, object]
) -> Launched:
    run = import_run([*others, *logs], overrides, env=env)
    if not run.differences:
        return Launched(name, run)
    cluster = run.scenario.cluster
    on_cluster = {"cluster.system": cluster.system, "cluster.gpus": cluster.gpus, **overrides}
    try:
        script = import_run(others, on_cluster, env=env)
        stated = {key: value for key, value in flattened(script.written).items() if key not in script.assumed}
        meant = legal_job(changed(run.scenario, {key: stated[key] for key in stated if key.startswith(CHOSEN)}))
    except ScenarioError:  # the script alone is not a whole job, and the notes still list the differences
        return Launched(name, run)
    return Launched(name, run, meant.scenario)
