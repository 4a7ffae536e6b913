"""What every framework's launch script has in common: its record, the launcher, and some notes."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from planner.mesh.job import Job
from planner.spec.loading import profiles
from planner.studies.frameworks.keys import with_values


class ExportTarget(NamedTuple):
    """How to write one framework's launch script. Each framework's `script.py` defines one, as `TARGET`."""

    name: str
    version: str
    filename: str
    text: Callable[[Job, str], str]
    """The file, from a job that the framework can express and the comments to put at its top."""
    notes: Callable[[Job], Iterator[str]]
    """What the file leaves to the user, a sentence or two at a time."""

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}"


def _ranks_per_node(job: Job) -> int:
    """torchrun starts the same number of ranks on every node, so a job that ends in a part of a node uses fewer."""
    gpus_per_node = job.scenario.system.gpus_per_node
    if job.mesh.gpus <= gpus_per_node:
        return job.mesh.gpus
    return math.gcd(job.mesh.gpus, gpus_per_node)


def torchrun_lines(job: Job) -> list[str]:
    """The launcher's command. It passes node ranks, since the plan's groups depend on the order of the nodes."""
    ranks_per_node = _ranks_per_node(job)
    nodes = job.mesh.gpus // ranks_per_node
    if nodes == 1:
        return [f"torchrun --standalone --nproc-per-node {ranks_per_node}"]
    return [
        f'torchrun --nnodes {nodes} --nproc-per-node {ranks_per_node} --node-rank "$NODE_RANK"',
        '--master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}"',
    ]


def how_to_launch(job: Job, filename: str) -> str:
    """Comments for the top of a Python file."""
    command = " \\\n#     ".join([*torchrun_lines(job), filename])
    return f"#\n# Launch on every node, under the name that you gave this file:\n#   {command}\n"


def chunk_layers(job: Job) -> list[range]:
    """The layers of each pipeline chunk, in model order."""
    counts = job.scenario.layout.stage_layers or (job.scenario.model.layers,)
    chunks = []
    first = 0
    for count in counts:
        chunks.append(range(first, first + count))
        first += count
    return chunks


def common_notes(job: Job, how_to_force_balance: str) -> Iterator[str]:
    """Notes on nodes, network and routing. `how_to_force_balance` is the framework's way to balance the experts."""
    gpus_per_node = job.scenario.system.gpus_per_node
    ranks_per_node = _ranks_per_node(job)
    if ranks_per_node < min(gpus_per_node, job.mesh.gpus):
        yield f"The plan fills nodes of {gpus_per_node} GPUs, but torchrun starts {ranks_per_node} ranks on each node."
    if job.scenario.system.network != "infiniband" and job.mesh.gpus > job.scenario.system.gpus_per_domain:
        yield f'cluster.network = "{job.scenario.system.network}": NCCL\'s plugin and settings for it are yours.'

    if job.scenario.system.vendor == "amd":
        yield "On AMD, install the ROCm builds of the framework and its libraries. This file is untried with them."

    if job.scenario.training.document_sigma:
        yield f"{with_values(job, 'training.document_sigma')} describes your data, and needs no setting."
    if job.scenario.training.offload:
        yield "training.offload: bind each rank to the cores and the memory nearest to its GPU."

    routing = job.scenario.training.routing
    if routing == "balanced" and job.scenario.model.experts:
        yield f'training.routing = "balanced": forcing it spoils training. For a benchmark, {how_to_force_balance}.'
    if routing == "untrained" and job.scenario.model.experts:
        yield 'training.routing = "untrained" describes the first steps from scratch, and needs no setting.'
    if isinstance(routing, float):
        yield f"{with_values(job, 'training.routing')} describes your data."


def profile_notes(job: Job) -> Iterator[str]:
    """What the estimate assumes of the framework and the cluster, and no launch can set."""
    scenario = job.scenario
    stack = scenario.stack
    if stack.like:
        shipped = profiles.shipped_stack(stack.like)["habits"]
        keys = [f"stack.habits.{name}" for name, value in stack.habits if value != shipped[name]]
        if keys:
            yield f"{with_values(job, *keys)}: the estimate takes your framework to differ so from the shipped profile."
    if any(value for _, value in scenario.simulation):
        yield "The [simulation] table describes your cluster's faults."
