"""The frameworks by name, and what each cannot express of a legal job. Nothing here simulates."""

from planner.files.errors import either, refuse
from planner.mesh.job import Job
from planner.studies.frameworks.framework import Framework
from planner.studies.frameworks.megatron import limits as megatron
from planner.studies.frameworks.pytorch import limits as pytorch
from planner.studies.frameworks.torchtitan import limits as torchtitan
from planner.studies.frameworks.unsupported import Unsupported

FRAMEWORKS: dict[str, Framework] = {
    "torchtitan": torchtitan.FRAMEWORK,
    "megatron": megatron.FRAMEWORK,
    "pytorch": pytorch.FRAMEWORK,
}


def framework_named(name: str) -> Framework:
    if name not in FRAMEWORKS:
        raise refuse("to", name, f"must be {either(FRAMEWORKS)}")
    return FRAMEWORKS[name]


def unsupported_parts(job: Job, to: str) -> list[Unsupported]:
    """The parts of a legal job that the framework named `to` cannot express."""
    return list(framework_named(to).unsupported_parts(job))
