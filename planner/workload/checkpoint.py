"""What a checkpoint holds, and the fewest GPUs that hold all of it."""

import math

from planner.mesh.job import Job
from planner.spec.dtypes import DTYPE_BYTES
from planner.workload.blocks import model_blocks
from planner.workload.muon import orthogonalised


def checkpoint_bytes(job: Job) -> int:
    """One copy of the master weights and their moments, without padding. Muon has one moment, and AdamW two.

    Frozen weights are left out: they stay in the files that they came from.
    """
    scenario, optimizer = job.scenario, job.scenario.optimizer
    blocks = model_blocks(scenario.model, scenario.training.mtp_layers)
    params = [param for block in blocks for param in block.trained_params(scenario.training) if not param.tied]
    weights = sum(param.elements for param in params)
    muon_weights = sum(param.elements for param in orthogonalised(params, optimizer))
    moments = 2 * weights - muon_weights
    return weights * DTYPE_BYTES[optimizer.master_dtype] + moments * DTYPE_BYTES[optimizer.state_dtype]


def replica_gpus(job: Job) -> int:
    """The fewest GPUs that hold all the state and whole CP and EP groups, so that the rest can go on without them."""
    layout, mesh = job.scenario.layout, job.mesh
    stage_gpus = layout.tp * mesh.size("dense_shard")
    if job.scenario.model.experts:
        stage_gpus = math.lcm(stage_gpus, layout.etp * layout.ep * mesh.size("expert_shard"))
    return math.lcm(layout.pp * stage_gpus, mesh.min_gpus)
