"""What `import_run` answers."""

from dataclasses import asdict, dataclass
from typing import Any

from planner.files.tree import Tree
from planner.spec.scenario import Scenario

IMPORTED = "Imported: "
"""The start of the description of a scenario that was imported on a page, which shows the rest of it."""


@dataclass(frozen=True)
class Timing:
    """The late steps of a log. A report is one line of it, which may be the mean of several steps."""

    median_s: float
    low_s: float
    """The 10th percentile of the reports."""
    high_s: float
    """The 90th."""
    reports: int
    first_step: int
    last_step: int


@dataclass(frozen=True)
class ImportedRun:
    """A scenario that launch files describe, and what their log measured."""

    scenario: Scenario
    framework: str
    files: dict[str, str]
    """What each file turned out to be, by its name."""
    measured: dict[str, Any]
    """The keys of a measured run's `measured` that the files show. It is empty without a log."""
    timing: Timing | None
    assumed: dict[str, str]
    """The reason for each scenario key whose value the files do not show."""
    unmodelled: tuple[str, ...]
    """The settings that may change the step or its memory, and that the scenario leaves out."""
    differences: tuple[str, ...]
    """The settings that the log shows to be other than the script or the config asks for."""
    notes: tuple[str, ...]

    @property
    def written(self) -> Tree:
        """The scenario's keys without our defaults, as a file would hold them."""
        tree = {section: keys for section, keys in self.scenario.written.items() if keys}
        if "about" in tree:
            tree["about"] = {name: value for name, value in tree["about"].items() if value}
        return tree

    def run_line(self) -> Tree:
        """The run as one line of a file of measured runs."""
        return {
            "scenario": self.written,
            "measured": self.measured,
            "assumed": list(self.assumed),
            "software": self.framework,
            "source": ", ".join(self.files),
            "notes": " ".join([*(f"Not modelled: {setting}." for setting in self.unmodelled), *self.notes]),
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "scenario": self.scenario.to_dict(),
            "framework": self.framework,
            "files": self.files,
            "measured": self.measured,
            "timing": asdict(self.timing) if self.timing else None,
            "assumed": list(self.assumed),
            "why_assumed": self.assumed,
            "unmodelled": list(self.unmodelled),
            "differences": list(self.differences),
            "notes": list(self.notes),
        }
