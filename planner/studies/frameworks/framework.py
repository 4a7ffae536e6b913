"""What the search and the exporter need to know of a framework."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from planner.files.tree import Tree
from planner.mesh.job import Job
from planner.spec.scenario import Scenario
from planner.spec.stack import Stack
from planner.studies.frameworks.unsupported import Change, UnsupportedParts


class Framework(NamedTuple):
    """Each framework's `limits.py` defines one, as `FRAMEWORK`."""

    layout_limits: Callable[[Job], UnsupportedParts]
    """The parts of a legal job that it cannot express, and that another layout would avoid."""
    setting_limits: Callable[[Scenario], UnsupportedParts]
    """The settings that it lacks in every layout that uses them. The layout is read only to see which are in use."""
    is_described_by: Callable[[Stack], bool]
    """Whether a stack profile can stand for this framework in a simulation."""
    stack_name: str
    """The shipped stack profile to simulate it with, where the scenario's own cannot."""
    model_limits: Callable[[Scenario], UnsupportedParts] = lambda _: iter(())
    """The parts of the model that its script cannot write."""
    takes_users_model: bool = False
    """Whether its file, for a model that it lacks, has a place for the user's own."""
    derived_layout: Callable[[Job], Tree] = lambda _: {}
    """The keys of `[layout]` that it works out for itself, by their names in that table."""

    required_layout: Callable[[Scenario], Iterator[Change]] = lambda _: iter(())
    """The keys of `[layout]` whose defaults it cannot run for this model, though a search leaves them there."""

    def unsupported_parts(self, job: Job) -> UnsupportedParts:
        """All that it cannot express of a legal job, in the order in which to resolve it."""
        yield from self.model_limits(job.scenario)
        of_layout = list(self.layout_limits(job))
        yield from of_layout
        yield from (part for part in self.setting_limits(job.scenario) if part not in of_layout)
