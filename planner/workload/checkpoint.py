"""What a checkpoint holds, and the fewest GPUs that hold all of it."""

import math

from planner.mesh.job import Job
from planner.spec.dtypes import DTYPE_BYTES
from planner.workload.blocks import Blocks
from planner.workload.muon import orthogonalised


def checkpoint_bytes(job: Job) -> int:
    """One copy of the master weights and their moments: Muon has one, AdamW two. No padding, and no second copy."""
    optimizer, tied = job.scenario.optimizer, job.scenario.model.tied_embeddings
    blocks = [block for chunk in Blocks(job).chunks for block in chunk if block.name != "mtp table"]
    weights = [param for block in blocks for param in block.params if not (tied and param.name == "head")]
    elements, by_muon = (sum(p.elements for p in some) for some in (weights, orthogonalised(weights, optimizer)))
    moments = 2 * elements - by_muon
    return elements * DTYPE_BYTES[optimizer.master_dtype] + moments * DTYPE_BYTES[optimizer.state_dtype]


def replica_gpus(job: Job) -> int:
    """The fewest GPUs that hold all the state and whole CP and EP groups, so that the rest can go on without them."""
    layout, size = job.scenario.layout, job.mesh.size
    experts = layout.etp * layout.ep * size("expert_shard") if job.scenario.model.experts else 1
    return math.lcm(layout.pp * math.lcm(layout.tp * size("dense_shard"), experts), job.mesh.min_gpus)
