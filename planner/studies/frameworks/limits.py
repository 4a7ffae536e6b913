"""What each framework cannot run of a legal job."""

from collections.abc import Callable

from planner.files.errors import either, refuse
from planner.mesh.job import Job
from planner.studies.frameworks.megatron import limits as megatron
from planner.studies.frameworks.pytorch import limits as pytorch
from planner.studies.frameworks.torchtitan import limits as torchtitan
from planner.studies.frameworks.unsupported import Unsupported, UnsupportedParts

RULES: dict[str, Callable[[Job], UnsupportedParts]] = {
    "torchtitan": torchtitan.gaps,
    "megatron": megatron.gaps,
    "pytorch": pytorch.gaps,
}


def gaps(job: Job, to: str) -> list[Unsupported]:
    """The parts of a legal job that a target cannot express. Nothing is simulated."""
    if to not in RULES:
        raise refuse("to", to, f"must be {either(RULES)}")
    return list(RULES[to](job))
