"""What data parallelism moves and copies for a group of weights, as tasks. `data_parallel.py` says when they run."""

from typing import NamedTuple

from planner.engine.rank import Task
from planner.mesh.mesh import weight_axes
from planner.sim.host import copy_task
from planner.sim.lowering import kernel_task
from planner.sim.pricing import Costs
from planner.spec.dtypes import BF16, DTYPE_BYTES
from planner.workload.blocks import Block, WeightGroup
from planner.workload.offload import weights_host_share
from planner.workload.ops import Collective, CollectiveKind, HostCopy, MemoryBoundKernel
from planner.workload.params import frozen_bytes, gather_dtype

COPY_LAUNCHES = 4


class GatherSizes(NamedTuple):
    """The bytes that FSDP handles as it gathers one block."""

    buffer: float  # that the gather fills
    unsharded: float  # the block's own tensors, if the buffer is copied out
    cast: float  # read and written on the shard's way in


class DataParallelCosts:
    """The tasks of data parallelism, for any group of weights. Each is None where its group is one rank."""

    def __init__(self, costs: Costs) -> None:
        scenario = costs.job.scenario
        self.costs = costs
        self.layout = scenario.layout
        self.stack = scenario.stack
        self.training = scenario.training
        # The bytes of one element of a master weight and of a reduced gradient.
        self.master_bytes = DTYPE_BYTES[scenario.optimizer.master_dtype]
        self.grad_bytes = DTYPE_BYTES[self.stack.grad_dtype]
        self.gather_dtype = gather_dtype(scenario)
        self._copies: dict[tuple[str, float], Task] = {}
        self._host_copies: dict[HostCopy, Task] = {}
        self._gather_sizes: dict[Block, GatherSizes] = {}

    def stored_bytes(self, group: WeightGroup) -> float:
        """One rank's shard as FSDP keeps it: the master weights, or frozen ones in their own dtype."""
        if group.frozen:
            return frozen_bytes(self.training, group.stored, group.quantisable)
        return group.stored * self.master_bytes

    def host_share(self, group: WeightGroup) -> float:
        """Of a shard of weights and of its gradient, what the host keeps."""
        return weights_host_share(self.training, group.frozen)

    def host_copy(self, copy: HostCopy) -> Task:
        if copy not in self._host_copies:
            self._host_copies[copy] = copy_task(self.costs, copy)
        return self._host_copies[copy]

    def shard_bytes(self, group: WeightGroup) -> float:
        """What one rank puts into a gather."""
        element_bytes = DTYPE_BYTES[self.gather_dtype]
        if group.frozen and self.training.frozen_dtype == "fp8":
            element_bytes = DTYPE_BYTES["fp8"]
        return group.quantisable * element_bytes + (group.stored - group.quantisable) * max(element_bytes, BF16)

    def gathered_bytes(self, group: WeightGroup) -> float:
        return self.shard_bytes(group) * (group.buffer / group.stored)

    def gather_sizes(self, block: Block) -> GatherSizes:
        if block not in self._gather_sizes:
            groups, copies = block.every_group, self.stack.habits.fsdp_copies
            self._gather_sizes[block] = GatherSizes(
                buffer=sum(self.gathered_bytes(one) for one in groups if one.padded > one.stored or not copies),
                unsharded=sum(self.gathered_bytes(one) for one in groups if not self._is_ready_for_use(one)),
                cast=sum(self.stored_bytes(one) + self.shard_bytes(one) for one in groups),
            )
        return self._gather_sizes[block]

    def _is_ready_for_use(self, group: WeightGroup) -> bool:
        """Whether a shard is already whole, on the GPU, and in the right dtype."""
        if group.padded > group.stored or self.host_share(group):
            return False
        if group.frozen:
            return self.stored_bytes(group) == self.shard_bytes(group)
        is_cast = self.costs.job.scenario.optimizer.master_dtype == "fp16" != self.training.precision
        return self.master_bytes == DTYPE_BYTES[self.gather_dtype] and not is_cast

    def gather(self, group: WeightGroup, alone: bool = False) -> Task | None:
        """A group that travels `alone` is a bucket of its own, however small."""
        return self._task(group, "gather", "all_gather", self.gathered_bytes(group), alone)

    def reduce_scatter(self, group: WeightGroup, alone: bool = False) -> Task | None:
        return self._task(group, "reduce-scatter", "reduce_scatter", group.buffer * self.grad_bytes, alone)

    def all_reduce(self, group: WeightGroup, alone: bool = False) -> Task | None:
        shard = group.stored * (group.buffer / group.padded)
        return self._task(group, "all-reduce", "all_reduce", shard * self.grad_bytes, alone)

    def tp_all_reduce(self, group: WeightGroup) -> Task | None:
        """With sequence parallelism, the copies of a weight that TP does not cut see different tokens."""
        if not self.layout.sequence_parallel:
            return None
        axes = weight_axes(group.routed)
        shards = 1 if self.layout.sharding == "fsdp" else group.padded // group.stored
        size_bytes = group.uncut * shards * self.grad_bytes
        return self.costs.collective(Collective(f"{axes.name} tp all-reduce", "all_reduce", (axes.tensor,), size_bytes))

    def copy(self, name: str, size_bytes: float) -> Task:
        if (name, size_bytes) not in self._copies:
            kernel = MemoryBoundKernel(name, size_bytes, "copy", COPY_LAUNCHES)
            self._copies[name, size_bytes] = kernel_task(self.costs, [kernel], "compute")
        return self._copies[name, size_bytes]

    def _task(self, group: WeightGroup, name: str, kind: CollectiveKind, size_bytes: float, alone: bool) -> Task | None:
        """An all-reduce is between replicas, and the others are inside a shard group."""
        mesh, axes = self.costs.job.mesh, weight_axes(group.routed)
        axis = axes.shard
        ranks = mesh.size(axes.shard)
        if kind == "all_reduce":
            axis = axes.replicas
            ranks *= mesh.size(axes.replicas)
        share = 1.0
        if self.layout.sharding != "fsdp" and self.stack.dp_overlap and not alone:  # a small block is part of a bucket
            share = min(1.0, group.buffer / (ranks * self.stack.habits.bucket_params)) or 1.0
        return self.costs.collective(Collective(f"{axes.name} {name}", kind, (axis,), size_bytes, bucket_share=share))
