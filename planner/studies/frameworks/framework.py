"""What the search and the exporter need to know of a framework."""

from collections.abc import Callable
from typing import NamedTuple

from planner.mesh.job import Job
from planner.spec.stack import Stack
from planner.studies.frameworks.unsupported import UnsupportedParts


class Framework(NamedTuple):
    """Each framework's `limits.py` defines one, as `FRAMEWORK`."""

    unsupported_parts: Callable[[Job], UnsupportedParts]
    """The parts of a legal job that it cannot express, in the order in which to resolve them."""
    is_described_by: Callable[[Stack], bool]
    """Whether a stack profile can stand for this framework in a simulation."""
    stack_name: str
    """The shipped stack profile to simulate it with, where the scenario's own cannot."""
