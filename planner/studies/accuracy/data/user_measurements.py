"""The files that a user gives to `planner calibrate`, and which system and stack they were measured on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from planner.files.errors import ScenarioError, either
from planner.files.read import read_text
from planner.files.tree import Tree
from planner.spec.loading import catalog
from planner.studies.accuracy.data.gemm_csv import GemmRow, read_gemms
from planner.studies.accuracy.data.nccl_log import MAX_LINES, CollectiveRow, is_log, read_log
from planner.studies.accuracy.data.training_runs import ADD_AS_A_RUN, MeasuredRun, read_runs, training_log_error
from planner.studies.importing.files import is_training_log, log_lines

# Cards with these words in their name share a shipped GPU's name, but not its clocks or its links.
OTHER_FORM_FACTORS = {"pcie", "nvl"}
NON_HARDWARE_KEYS = ("system", "gpus", "usd_per_gpu_hour")  # of `[cluster]`


@dataclass
class UserMeasurements:
    """The contents of all of the files. `notes` says what was left out of the logs, or looks wrong in them."""

    runs: list[MeasuredRun] = field(default_factory=list)
    collectives: list[CollectiveRow] = field(default_factory=list)
    gemms: list[GemmRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def base_system(self, requested: str | None) -> str:
        """The profile to start from: the runs' own, else the one requested, else the one that the other files name."""
        names = set()
        if requested:
            names.add(str(catalog.anchored("system", requested, Path.cwd())))

        if self.runs:
            names |= {run.scenario.cluster.system for run in self.runs}
            shipped_name = self.runs[0].scenario.system.like
            if shipped_name and not requested:
                # A log names only the chip, so `h100` agrees with runs on `h100-hbm2e`.
                names |= {name for name in self._logged_systems() if name not in shipped_name}
            return _only_name(names, "system", "Give the measurements of one system at a time.")

        if not requested:
            names = {row.system for row in self.gemms if row.system}
            if not self._device_words() & OTHER_FORM_FACTORS:
                names |= self._logged_systems()
        return _only_name(names, "system", "Choose with --system.")

    def network(self, requested: str | None) -> str | None:
        """The kind of network that is requested or that the runs state, if any is."""
        if not requested and not any("network" in run.scenario.written["cluster"] for run in self.runs):
            return None
        names = {requested.lower()} if requested else set()
        for run in self.runs:
            system, cluster = run.scenario.system, run.scenario.written["cluster"]
            if "network" in cluster or run.scenario.cluster.gpus > system.gpus_per_domain:
                names.add(system.network)
        return _only_name(names, "network", "Set cluster.network in each run, and give one cluster's at a time.")

    def base_stack(self) -> str:
        """The stack that all of the runs name."""
        names = {run.scenario.written["stack"]["name"] for run in self.runs}
        return _only_name(names, "stack", "Give the runs of one stack at a time.")

    def hardware_overrides(self) -> Tree:
        """The hardware figures that the runs override, such as `nic_gbps`, if there are also curves to fit.

        A curve is a share of such a figure, so a profile that has fitted curves must carry the figure too.
        """
        if not self.runs or not (self.collectives or self.gemms):
            return {}
        first, *others = [_hardware_overrides(run) for run in self.runs]
        differing: set[str] = set()
        for other in others:
            differing |= {key for key in first | other if first.get(key) != other.get(key)}
        if differing:
            raise ScenarioError(
                f"The runs differ in cluster.{min(differing)}, so it is not known which cluster the other files are "
                "of. Give the runs of one cluster at a time."
            )
        return first

    def _device_words(self) -> set[str]:
        """The words of the GPU names in the logs, in lower case."""
        words: set[str] = set()
        for row in self.collectives:
            words.update(re.findall(r"\w+", row.device.lower()))
        return words

    def _logged_systems(self) -> set[str]:
        """The shipped systems whose GPU the logs name."""
        words = self._device_words()
        return {name for name in catalog.names("system") if words.issuperset(name.split("-"))}


def read_measurements(paths: Sequence[Path]) -> UserMeasurements:
    """Read runs, nccl-tests logs and GEMM timings, telling the files apart by their contents."""
    measurements = UserMeasurements()
    for number, path in enumerate(paths, 1):
        if is_training_log(path):
            if not is_log("\n".join(islice(log_lines(path), MAX_LINES))):
                raise training_log_error(path)
            measurements.notes.append(f"{path.name}: only nccl-tests' output is read. {ADD_AS_A_RUN}")
        text = read_text(path)
        if not text.strip():
            raise ScenarioError(f"{path}: the file is empty.")
        if is_log(text):
            rows, notes = read_log(path, text)
            measurements.collectives += rows
            measurements.notes += notes
        elif text.lstrip().startswith("{") or path.suffix.lower() in (".jsonl", ".json"):
            taken = {run.id for run in measurements.runs}  # an id is unique only within its file
            for run in read_runs(path):
                measurements.runs.append(replace(run, id=f"{run.id} of file {number}") if run.id in taken else run)
        else:
            measurements.gemms += read_gemms(path, text)
    return measurements


def _hardware_overrides(run: MeasuredRun) -> Tree:
    cluster = run.scenario.written["cluster"]
    return {key: value for key, value in cluster.items() if key not in NON_HARDWARE_KEYS}


def _only_name(names: set[str], what: str, remedy: str) -> str:
    """The one name in the set. None, or several, is an error that ends with `remedy`."""
    if len(names) == 1:
        return names.pop()
    problem = f"do not name a shipped {what}"
    if names:
        problem = f"are of several {what}s ({either(sorted(names))})"
    raise ScenarioError(f"The measurements {problem}, and a profile is for one. {remedy}")
