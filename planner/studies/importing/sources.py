"""The files of one run, sorted by what they are, with their logs read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from planner.files.errors import ScenarioError
from planner.files.tree import Tree
from planner.spec.loading import huggingface, profiles
from planner.studies.importing.files import Kind, LaunchFile, identify, log_lines
from planner.studies.importing.log import Log
from planner.studies.importing.megatron import log as megatron_log
from planner.studies.importing.megatron.flags import names_of
from planner.studies.importing.torchtitan import log as torchtitan_log

MAX_FILES = 256


@dataclass
class Sources:
    files: list[LaunchFile]

    @classmethod
    def of(cls, paths: Sequence[Path]) -> "Sources":
        if not 0 < len(paths) <= MAX_FILES:
            raise ScenarioError(f"Give 1 to {MAX_FILES} files of one run, such as its launch script and its log.")
        return cls([identify(path) for path in dict.fromkeys(paths)])

    def all(self, *kinds: Kind) -> list[LaunchFile]:
        return [file for file in self.files if file.kind in kinds]

    def one(self, *kinds: Kind) -> LaunchFile | None:
        first, second, *_ = [*self.all(*kinds), None, None]
        if first and second:
            raise ScenarioError(f"{first.path} and {second.path} are each a {first.kind}. Import one run at a time.")
        return first

    def model(self) -> Tree | None:
        """The model table of a config.json."""
        file = self.one("model config")
        if not file:
            return None
        with profiles.inside(file.path):
            return huggingface.from_config(file.table)

    def log(self) -> Log:
        """The logs as one. Each node may have written its own, with the settings in one and the steps in another."""
        whole = Log()
        for file in self.all("Megatron log", "torchtitan log"):
            reader = megatron_log if file.kind == "Megatron log" else torchtitan_log
            part = reader.read_log(log_lines(file.path))
            if not _is_same_run(whole, part):
                raise ScenarioError("it is of another run than the log before it. Import one at a time.").at(file.path)
            whole = Log(
                settings=whole.settings | part.settings,
                is_complete=whole.is_complete or part.is_complete,
                echoed=whole.echoed or part.echoed,
                reports=whole.reports or part.reports,
                peaks=whole.peaks | part.peaks,
                gpu=whole.gpu or part.gpu,
                gpu_gib=whole.gpu_gib or part.gpu_gib,
                network=whole.network or part.network,
                out_of_memory=whole.out_of_memory or part.out_of_memory,
                earlier_runs=max(whole.earlier_runs, part.earlier_runs),
            )
        return whole


def _is_same_run(first: Log, second: Log) -> bool:
    for name in first.settings.keys() & second.settings.keys():
        if first.settings[name] != second.settings[name] and ("." in name or name in names_of("mapped")):
            return False
    if not first.reports or not second.reports:
        return True
    shared = first.reports.keys() & second.reports.keys()
    pairs = [(first.reports[step].seconds, second.reports[step].seconds) for step in sorted(shared)[-3:]]
    return bool(pairs) and all(abs(ours - theirs) <= 0.02 * ours for ours, theirs in pairs)  # ranks agree on a step
