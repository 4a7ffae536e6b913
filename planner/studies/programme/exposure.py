"""The facts about a job that decide what failures and checkpoints cost it."""

import math
from dataclasses import dataclass
from typing import Self

from planner.mesh.job import Job
from planner.mesh.shards import ceil_div
from planner.spec.dtypes import DTYPE_BYTES
from planner.spec.scenario import Scenario
from planner.workload.checkpoint import checkpoint_bytes, replica_gpus
from planner.workload.totals import count_params

# Assumed, where the scenario gives no bandwidth for its storage.
STORAGE_GB_PER_S_PER_NODE = 1.0
MIN_STORAGE_GB_PER_S = 4.0
MAX_STORAGE_GB_PER_S = 2000.0


@dataclass(frozen=True)
class Exposure:
    """A job's exposure to failures: how much hardware it runs on, for how long, and how much state it must save."""

    scenario: Scenario
    gpus: int
    replica_gpus: int  # the fewest GPUs that hold all of the state
    checkpoint_bytes: int
    step_s: float
    work_s: float = math.inf  # the run's length without failures or checkpoints
    headroom: float = 1.0  # the trainer's top speed over the job's pace; above 1 where RL rollouts set the pace
    frozen_bytes: int = 0  # of LoRA's base model, which is never saved, but is read again at a restart

    @classmethod
    def of(cls, job: Job, step_s: float, work_s: float, headroom: float = 1.0) -> Self:
        model, training = job.scenario.model, job.scenario.training
        return cls(
            scenario=job.scenario,
            gpus=job.mesh.gpus,
            replica_gpus=replica_gpus(job),
            checkpoint_bytes=checkpoint_bytes(job),
            step_s=step_s,
            work_s=work_s,
            headroom=headroom,
            frozen_bytes=count_params(model).total * DTYPE_BYTES[training.frozen_dtype] if training.lora_rank else 0,
        )

    @property
    def nodes(self) -> int:
        return ceil_div(self.gpus, self.scenario.system.node_gpus)

    @property
    def replicas(self) -> int:
        """The parts of the job that fail independently.

        Replicas that share a node go down together, and count as one. So does a job that restarts whole.
        """
        if self.scenario.failures.recovery == "restart":
            return 1
        gpus_lost_together = math.lcm(self.replica_gpus, self.scenario.system.node_gpus)
        return max(1, self.gpus // gpus_lost_together)

    @property
    def storage_gb_per_s(self) -> float:
        """The whole job's bandwidth to storage, as given or assumed, and at most what its NICs carry."""
        assumed = STORAGE_GB_PER_S_PER_NODE * self.nodes
        assumed = min(max(assumed, MIN_STORAGE_GB_PER_S), MAX_STORAGE_GB_PER_S)
        nics_gb_per_s = self.gpus * self.scenario.system.nic_gbps / 8
        return min(self.scenario.checkpoints.storage_gb_per_s or assumed, nics_gb_per_s)
