"""A job: what every simulation starts from."""

from dataclasses import dataclass

from planner.mesh.mesh import Mesh
from planner.mesh.schedules import schedule_of
from planner.mesh.schedules.base import Schedule
from planner.spec.scenario import Scenario


@dataclass(frozen=True)
class Job:
    """A legal scenario with every default filled in, and its mesh. `workload.legality.legal_job` makes one."""

    scenario: Scenario
    mesh: Mesh
    microbatches: int  # in a step: the gradient accumulation steps

    @property
    def schedule(self) -> Schedule:
        return schedule_of(self.scenario.layout)

    @property
    def flush(self) -> int:
        """The microbatches in one run of the pipeline's schedule."""
        return self.scenario.layout.microbatches_per_flush or self.microbatches

    @property
    def dispatches_without_rdma(self) -> bool:
        """Whether DeepEP or HybridEP would have to cross a network that has only sockets."""
        system, ep = self.scenario.system, self.mesh.groups["ep"]
        if system.network != "tcp" or self.scenario.stack.dispatcher == "all-to-all":
            return False
        return ep.fewest_together(system.gpus_per_domain, self.mesh.gpus) < ep.size

    @property
    def wants_one_cuda_queue(self) -> bool:
        """Whether Megatron's TP or CP needs CUDA_DEVICE_MAX_CONNECTIONS=1, to start transfers ahead of their kernels.

        Blackwell, the first with MXFP8, has stream priorities do that.
        """
        system, layout = self.scenario.system, self.scenario.layout
        return layout.tp * layout.cp > 1 and system.vendor == "nvidia" and "mxfp8" not in system.precisions
