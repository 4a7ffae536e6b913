"""What the three exports have in common."""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from planner.files.errors import shown
from planner.mesh.job import Job
from planner.studies.frameworks.unsupported import value_of


class ExportTarget(NamedTuple):
    """`text` takes a job that has no gaps, and the comments to put at the top."""

    name: str
    version: str
    filename: str
    text: Callable[[Job, str], str]
    notes: Callable[[Job], Iterator[str]]

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}"


def torchrun(job: Job) -> list[str]:
    """The launcher, a line at a time. Node ranks are given, since the plan's groups rest on the order of nodes."""
    gpus, most = job.mesh.gpus, job.scenario.system.gpus_per_node
    if gpus <= most:
        return [f"torchrun --standalone --nproc-per-node {gpus}"]
    each = math.gcd(gpus, most)
    return [
        f'torchrun --nnodes {gpus // each} --nproc-per-node {each} --node-rank "$NODE_RANK"',
        '--master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}"',
    ]


def how_to_launch(job: Job, filename: str) -> str:
    """Comments for the top of a Python file."""
    command = " \\\n#     ".join([*torchrun(job), filename])
    return f"#\n# Launch on every node, under the name that you gave this file:\n#   {command}\n"


def stages(job: Job) -> list[range]:
    """The layers of each pipeline chunk, in model order."""
    counts = job.scenario.layout.stage_layers or (job.scenario.model.layers,)
    return [range(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]


def named(job: Job, keys: str) -> str:
    """Each of these dotted keys with its value."""
    return ", ".join(f"{key} = {shown(value_of(job, key))}" for key in keys.split())


def common_notes(job: Job, force_balance: str) -> Iterator[str]:
    gpus, most = job.mesh.gpus, job.scenario.system.gpus_per_node
    if gpus > most and gpus % most:
        yield f"The plan fills nodes of {most} GPUs, but torchrun starts {math.gcd(gpus, most)} ranks on each node."
    if job.scenario.training.routing == "balanced" and job.scenario.model.experts:
        yield f'training.routing = "balanced": forcing it spoils training. For a benchmark, {force_balance}.'
    if isinstance(job.scenario.training.routing, float):
        yield f"{named(job, 'training.routing')} describes your data."
