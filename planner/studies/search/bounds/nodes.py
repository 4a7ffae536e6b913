"""The bounds of each kind of node in the search tree. Each answer has a row for each of the metrics of `Limits`."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from planner.mesh.job import Job
from planner.mesh.mesh import Axis
from planner.sim.memory import runtime_gib
from planner.sim.pricing import Costs
from planner.sim.result import GIB
from planner.studies.search.bounds import closed_form, columns
from planner.studies.search.bounds.activations import activation_bytes
from planner.studies.search.bounds.block_cache import FamilyBlocks
from planner.studies.search.bounds.cache import NO_PIPELINE, LoadCache
from planner.studies.search.bounds.closed_form import Overheads
from planner.studies.search.bounds.columns import Array
from planner.studies.search.bounds.longest_path import LongestPath
from planner.studies.search.bounds.op_cache import Priced
from planner.studies.search.bounds.stages import StageTable
from planner.studies.search.space import Branch, Family, PipelineChoice, Shape, Space
from planner.workload.builder import OpBuilder
from planner.workload.ops import Collective

DATA_PARALLEL_AXES: tuple[Axis, ...] = ("dense_shard", "dense_replicas", "expert_shard", "expert_replicas")


class NodeBounds:
    """For one scenario on one GPU count. An argument `sharding` is by kind of block, column and shard widths."""

    def __init__(self, space: Space, loads: LoadCache) -> None:
        self.space = space
        self.scenario = space.scenario
        self.loads = loads
        self._fixed_gib = self.scenario.stack.tuning.workspace_gib + self.scenario.system.context_gib
        self._overheads_by_dp: dict[int, Overheads] = {}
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
        priced: list[Priced],
    ) -> Array:
        """By metric, pipeline and shape, as if only inputs were saved, nothing recomputed, and no weights moved."""
        table = self.loads.binding_stages(branch.pp, pipelines)
        ops = self.loads.ops.without_recompute(priced)
        state = self.loads.least_state(branch, self.space.gpus)
        microbatches = np.array([float(shape.microbatches) for shape in shapes])
        overheads = Overheads(*np.array([self._overheads(branch, shape) for shape in shapes]).T)
        paired = self.loads.pairs(branch.ep, pipelines[0].schedule)
        chain_s = table.by_pipeline(closed_form.passes_s(table, ops, state, microbatches, paired))

        update_s = self.loads.totals.update_s / self.space.gpus
        time_s = closed_form.step_s(table, chain_s, ops, microbatches, overheads)[..., 0] + update_s
        in_flight = np.array([table.in_flight(shape.microbatches, paired) for shape in shapes])
        inputs = np.einsum("srk,ks->rs", in_flight, ops[:, columns.SAVED])
        memory_gib = table.by_pipeline(closed_form.state_bytes(table, state) + inputs) / GIB + self._fixed_gib
        return np.array(np.broadcast_arrays(memory_gib, time_s, update_s))

    def of_families(
        self, branch: Branch, shape: Shape, pipelines: tuple[PipelineChoice, ...], priced: Priced, sharding: Array
    ) -> Array:
        """By metric, pipeline, recompute policy and widths."""
        table = self.loads.binding_stages(branch.pp, pipelines)
        paired = self.loads.pairs(branch.ep, pipelines[0].schedule)
        job = self.space.job(branch, shape)
        return self._closed_forms(job, table, self.loads.ops.by_policy(priced), sharding, paired)

    def of_widths(self, family: Family, job: Job, priced: Priced, sharding: Array) -> Array:
        """By metric and widths: the closed forms, but with the activations of replayed passes."""
        branch, _, pipeline, _ = family
        table = self.loads.every_stage(branch.pp, pipeline)
        blocks = FamilyBlocks(self.loads.blocks, job, priced)
        activations = activation_bytes(job, table.cuts[0], sharding, cache(blocks.memory))
        paired = self.loads.pairs(branch.ep, pipeline.schedule)
        bounds = self._closed_forms(job, table, self._ops(family, priced), sharding, paired, activations[:, None])
        return bounds[:, 0, 0]

    def longest_path_s(self, family: Family, job: Job, priced: Priced, sharding: Array) -> Array:
        """A bound on step time, by widths."""
        branch, shape, pipeline, _ = family
        table = self.loads.every_stage(branch.pp, pipeline)
        blocks = FamilyBlocks(self.loads.blocks, job, priced)
        ops = self._ops(family, priced)
        path = LongestPath(blocks.costs, table.cuts[0], ops[..., 0], sharding, cache(blocks.replay))
        passes_s = path.passes_s(partial(self._send_s, blocks.costs, OpBuilder(job.scenario).boundary_bytes))
        microbatches = np.array([float(shape.microbatches)])
        overhead_s = closed_form.overhead_s(table, ops, microbatches, self._overheads(branch, shape)).item()
        total_s: Array = passes_s + overhead_s + closed_form.update_s(table, sharding)[0]
        return total_s

    def _closed_forms(
        self, job: Job, table: StageTable, ops: Array, sharding: Array, paired: bool, activations: Array | None = None
    ) -> Array:
        """By metric, pipeline, recompute policy and widths. Under a pipeline, steady passes hardly differ by widths."""
        microbatches = np.array([float(job.microbatches)])
        steady = sharding if job.scenario.layout.pp == 1 else sharding.min(axis=-1, keepdims=True)
        chain_s = table.by_pipeline(closed_form.passes_s(table, ops, steady, microbatches, paired))
        chain_s = chain_s + closed_form.ends_s(table, ops, sharding)
        update_s = closed_form.update_s(table, sharding)[:, None]
        time_s = closed_form.step_s(table, chain_s, ops, microbatches, self._overheads_of(job)) + update_s

        if activations is None:
            activations = closed_form.activation_bytes(table, ops, job.microbatches, paired)
        resident = closed_form.state_bytes(table, sharding)
        if self.scenario.stack.habits.keeps_receives:
            resident = resident + table.receives[:, None] * job.microbatches * OpBuilder(job.scenario).boundary_bytes
        pools = closed_form.pool_bytes(table, sharding, job.microbatches)
        memory_gib = table.by_pipeline(closed_form.memory_gib(self.scenario, resident, activations, pools))
        return np.array(np.broadcast_arrays(memory_gib + self._runtime_gib(job, sharding), time_s, update_s))

    def _runtime_gib(self, job: Job, sharding: Array) -> Array:
        """With the workspace. By widths, each of which has its own process groups in place of the job's."""
        axes = DATA_PARALLEL_AXES if self.scenario.model.experts else DATA_PARALLEL_AXES[:2]
        more_groups = sharding[0, columns.COMMUNICATORS] - sum(job.mesh.size(axis) > 1 for axis in axes)
        workspace_gib = self.scenario.stack.tuning.workspace_gib
        total: Array = workspace_gib + runtime_gib(job) + more_groups * self.scenario.system.communicator_gib
        return total

    def _ops(self, family: Family, priced: Priced) -> Array:
        return self.loads.ops.by_policy(priced)[..., [self.space.policies.index(family.policy)]]

    def _overheads(self, branch: Branch, shape: Shape) -> Overheads:
        dp = self.space.gpus // (branch.tp * branch.pp * shape.cp)
        return self._overheads_by_dp.get(dp) or self._overheads_of(self.space.job(branch, shape))

    def _overheads_of(self, job: Job) -> Overheads:
        dp = job.mesh.size("dp")
        if dp not in self._overheads_by_dp:
            costs = Costs(job)
            self._overheads_by_dp[dp] = Overheads(costs.step_overhead_s, costs.slowest_replica_excess)
        return self._overheads_by_dp[dp]

    def _send_s(self, costs: Costs, size_bytes: float, source: int, target: int) -> float:
        key = costs.job.scenario.layout.pp, size_bytes, source, target
        if key not in self._sends_s:
            task = source != target and costs.send(Collective("pp send", "send", ("pp",), size_bytes), source, target)
            self._sends_s[key] = task.seconds if task else 0.0
        return self._sends_s[key]
