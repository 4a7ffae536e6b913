"""The bounds of each kind of node in the search tree. Each answer has a row for each of the metrics of `Limits`."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from planner.mesh.job import Job
from planner.mesh.mesh import Axis
from planner.sim import document_waits
from planner.sim.memory import runtime_gib
from planner.sim.pricing import Costs
from planner.sim.result import GIB
from planner.studies.search.bounds import closed_form, columns
from planner.studies.search.bounds.activations import activation_bytes
from planner.studies.search.bounds.block_cache import FamilyBlocks
from planner.studies.search.bounds.cache import NO_PIPELINE, LoadCache
from planner.studies.search.bounds.closed_form import Batches, Overheads
from planner.studies.search.bounds.columns import Array
from planner.studies.search.bounds.longest_path import LongestPath
from planner.studies.search.bounds.op_cache import Priced
from planner.studies.search.bounds.stages import StageTable
from planner.studies.search.limits import MEMORY, TIME, Limits
from planner.studies.search.space import Branch, Family, PipelineChoice, Shape, Space
from planner.workload.blocks import Blocks
from planner.workload.builder import OpBuilder
from planner.workload.documents import are_uneven
from planner.workload.ops import Collective
from planner.workload.owner_buckets import pads_for_owners

DATA_PARALLEL_AXES: tuple[Axis, ...] = ("dense_shard", "dense_replicas", "expert_shard", "expert_replicas")


class NodeBounds:
    """For one scenario on one GPU count. An argument `sharding` is by kind of block, column and shard widths."""

    def __init__(self, space: Space, loads: LoadCache) -> None:
        self.space = space
        self.scenario = space.scenario
        self.loads = loads
        self._fixed_gib = self.scenario.stack.tuning.workspace_gib + self.scenario.system.context_gib
        self._overheads: Overheads | None = None
        self._sends_s: dict[tuple[int, float, int, int], float] = {}

    def of_branch(self, branch: Branch) -> Array:
        """Some stage stores at least the mean."""
        whole_model = self.loads.every_stage(1, NO_PIPELINE)
        state_bytes = closed_form.state_bytes(whole_model, self.loads.least_state(branch, self.space.gpus)).item()
        _, step_s, update_s = self.loads.totals
        gpus = self.space.gpus
        return np.array([state_bytes / branch.pp / GIB + self._fixed_gib, (step_s + update_s) / gpus, update_s / gpus])

    def of_shapes(
        self,
        branch: Branch,
        pipelines: tuple[PipelineChoice, ...],
        shapes: Sequence[Shape],
        ops: Array,
        limit_gib: float,
    ) -> Array:
        """By metric, pipeline, shape and recompute policy, as if no weights moved and all were cut finely.

        If all need more than `limit_gib`, the passes are left out of the time.
        """
        table = self.loads.binding_stages(branch.pp, pipelines)
        policies = len(self.space.policies)
        state = self.loads.least_state(branch, self.space.gpus)
        paired = self.loads.pairs(branch.ep, pipelines[0].schedule)
        batches = Batches.of(table, [shape.microbatches for shape in shapes], policies, paired)
        activations = closed_form.activation_bytes(table, ops, batches)
        by_stage = closed_form.memory_gib(self.scenario, table, state, batches.microbatches, activations)
        host_gib = closed_form.overfull_host_gib(self.scenario, table, ops, state, batches)
        memory_gib = table.by_pipeline(by_stage) + self._fixed_gib + host_gib

        bounds = np.full((len(Limits._fields), *memory_gib.shape), self.loads.totals.update_s / self.space.gpus)
        bounds[MEMORY] = memory_gib
        if memory_gib.min() <= limit_gib:
            overheads = self._overheads or self._overheads_of(self.space.job(branch, shapes[0]))
            chain_s = table.by_pipeline(closed_form.passes_s(table, ops, state, batches))
            bounds[TIME] += closed_form.step_s(table, chain_s, ops, batches, overheads)
        return np.reshape(bounds, (len(bounds), len(pipelines), len(shapes), policies))

    def of_families(
        self, branch: Branch, shape: Shape, pipelines: tuple[PipelineChoice, ...], priced: Priced, sharding: Array
    ) -> Array:
        """By metric, pipeline, recompute policy and widths."""
        table = self.loads.binding_stages(branch.pp, pipelines)
        ops = self.loads.ops.by_policy(priced)
        batches = Batches.of(table, [shape.microbatches], 1, self.loads.pairs(branch.ep, pipelines[0].schedule))
        job = self.space.job(branch, shape)
        time_s, update_s = self._times_s(job, table, ops, sharding, batches)
        by_stage = self._memory_gib(branch, job, table, sharding, closed_form.activation_bytes(table, ops, batches))
        host_gib = closed_form.overfull_host_gib(self.scenario, table, ops, sharding, batches)
        return np.array(np.broadcast_arrays(table.by_pipeline(by_stage) + host_gib, time_s, update_s))

    def of_widths(self, family: Family, job: Job, priced: Priced, sharding: Array) -> Array:
        """By metric and widths: the closed forms for time, and for memory a walk through every stage's actions."""
        branch, shape, pipeline, _ = family
        table = self.loads.binding_stages(branch.pp, (pipeline,))
        batches = Batches.of(table, [shape.microbatches], 1, self.loads.pairs(branch.ep, pipeline.schedule))
        ops = self._ops(family, priced)
        time_s, update_s = self._times_s(job, table, ops, sharding, batches)
        host_gib = closed_form.overfull_host_gib(self.scenario, table, ops, sharding, batches)[0, 0]

        table = self.loads.every_stage(branch.pp, pipeline)
        (cut,) = table.cuts
        activations = activation_bytes(job, cut, sharding, cache(FamilyBlocks(self.loads.blocks, job, priced).memory))
        by_stage = self._memory_gib(branch, job, table, sharding, activations[:, None])[:, 0]
        return np.array([by_stage.max(axis=0) + host_gib, time_s[0, 0], update_s[0, 0]])

    def longest_path_s(self, family: Family, job: Job, priced: Priced, sharding: Array) -> Array:
        """A bound on step time, by widths."""
        branch, shape, pipeline, _ = family
        table = self.loads.every_stage(branch.pp, pipeline)
        blocks = FamilyBlocks(self.loads.blocks, job, priced)
        ops = self._ops(family, priced)
        path = LongestPath(blocks.costs, table.cuts[0], ops[..., 0], sharding, cache(blocks.replay))
        passes_s = path.passes_s(partial(self._send_s, blocks.costs, OpBuilder(job.scenario).boundary_bytes))
        microbatches = np.array([float(shape.microbatches)])
        overhead_s = closed_form.overhead_s(table, ops, microbatches, self._overheads_of(job)).item()
        total_s: Array = passes_s + overhead_s + closed_form.update_s(table, sharding)[0]
        return total_s

    def document_wait_s(self, job: Job) -> float:
        """What uneven documents add to every other bound on the step time of one layout."""
        if not are_uneven(job.scenario.training):
            return 0.0
        return sum(document_waits.waits_s(self.loads.ops.costs_of(job), Blocks(job)))

    def _times_s(
        self, job: Job, table: StageTable, ops: Array, sharding: Array, batches: Batches
    ) -> tuple[Array, Array]:
        """Of the step and the update, by pipeline, row and widths. Under a pipeline, the widths hardly move a pass."""
        steady = sharding if job.scenario.layout.pp == 1 else sharding.min(axis=-1, keepdims=True)
        chain_s = table.by_pipeline(closed_form.passes_s(table, ops, steady, batches))
        chain_s = chain_s + closed_form.ends_s(table, ops, sharding)
        update_s = closed_form.update_s(table, sharding)[:, None]
        passes_s = closed_form.step_s(table, chain_s, ops, batches, self._overheads_of(job))
        return passes_s + update_s, update_s

    def _memory_gib(self, branch: Branch, job: Job, table: StageTable, sharding: Array, activations: Array) -> Array:
        """By stage, row and widths."""
        microbatches = np.array([float(job.microbatches)])
        by_stage = closed_form.memory_gib(self.scenario, table, sharding, microbatches, activations)
        if self.scenario.stack.habits.keeps_receives:
            by_stage += table.receives[:, None, None] * job.microbatches * OpBuilder(job.scenario).boundary_bytes / GIB
        if pads_for_owners(job.scenario):
            by_stage += self.loads.owner_padding.by_stage(self.space, branch, table)[:, None] / GIB
        total: Array = by_stage + self._runtime_gib(job, sharding)
        return total

    def _runtime_gib(self, job: Job, sharding: Array) -> Array:
        """With the workspace. By widths, each of which has its own process groups in place of the job's."""
        axes = DATA_PARALLEL_AXES if self.scenario.model.experts else DATA_PARALLEL_AXES[:2]
        more_groups = sharding[0, columns.COMMUNICATORS] - sum(job.mesh.size(axis) > 1 for axis in axes)
        workspace_gib = self.scenario.stack.tuning.workspace_gib
        total: Array = workspace_gib + runtime_gib(job) + more_groups * self.scenario.system.communicator_gib
        return total

    def _ops(self, family: Family, priced: Priced) -> Array:
        return self.loads.ops.by_policy(priced)[..., [self.space.policies.index(family.policy)]]

    def _overheads_of(self, job: Job) -> Overheads:
        """They are the same in every layout on so many GPUs."""
        if self._overheads is None:
            costs = Costs(job)
            self._overheads = Overheads(costs.step_overhead_s, costs.slowest_replica_excess)
        return self._overheads

    def _send_s(self, costs: Costs, size_bytes: float, source: int, target: int) -> float:
        key = costs.job.scenario.layout.pp, size_bytes, source, target
        if key not in self._sends_s:
            task = source != target and costs.send(Collective("pp send", "send", ("pp",), size_bytes), source, target)
            self._sends_s[key] = task.seconds if task else 0.0
        return self._sends_s[key]
