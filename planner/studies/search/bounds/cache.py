"""Loads, worked out once for all the layouts that share them, at every GPU count of one scenario."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cache

import numpy as np

from planner.mesh.job import Job
from planner.mesh.mesh import weight_axes
from planner.mesh.schedules import schedule_named
from planner.spec.scenario import Cluster
from planner.studies.search.bounds import columns
from planner.studies.search.bounds.columns import Array
from planner.studies.search.bounds.pipeline import PipelineBounds
from planner.studies.search.bounds.resource_loads import OpLoads, sharding_loads, update_loads
from planner.studies.search.space import Branch, PipelineChoice, Shape, Space, Widths
from planner.workload.blocks import chunk_kinds
from planner.workload.legality import legal_job
from planner.workload.overlap import pairs_microbatches

LARGE_BATCH = 2**12  # sequences: so many that every kernel is as efficient as it can be
NO_PIPELINE = PipelineChoice("1f1b", 1)


class LoadCache:
    """The keys here are degrees of a layout. What a layer's cost depends on, the layer itself says."""

    def __init__(self, space: Space) -> None:
        self.scenario = space.scenario
        self.domain = space.scenario.system.gpus_per_domain
        model, mtp_layers = self.scenario.model, self.scenario.training.mtp_layers
        (every_block,) = chunk_kinds(model, mtp_layers, [model.layers], ends_share_a_stage=False)
        self.kinds = list(dict.fromkeys(every_block))
        self.stages = cache(self._pipeline_bounds)
        self.whole_model = self.stages(1, NO_PIPELINE)
        self._op_loads = OpLoads(self.kinds, space.policies)
        self._pairs = cache(self._pairs_microbatches)
        self._ops: dict[Hashable, Array] = {}
        self._meshes: dict[Hashable, Array] = {}
        self._updates: dict[Hashable, Array] = {}
        self._latest_widths: Widths | None = None
        self._latest_sharding: Array = np.empty(0)

    def _pipeline_bounds(self, pp: int, pipeline: PipelineChoice) -> PipelineBounds:
        return PipelineBounds(self.scenario, self.kinds, schedule_named(pipeline.schedule, pp, pipeline.vpp))

    def _pairs_microbatches(self, ep: int, schedule: str) -> bool:
        layout = self.scenario.layout.model_copy(update={"ep": ep, "schedule": schedule})
        return pairs_microbatches(replace(self.scenario, layout=layout))

    def paired(self, branch: Branch, pipeline: PipelineChoice) -> bool:
        return self._pairs(branch.ep, pipeline.schedule)

    def ops(self, space: Space, branch: Branch, shape: Shape, pipeline: PipelineChoice) -> Array:
        """By kind of block, column and recompute policy."""
        degrees = branch.tp, branch.etp, branch.ep, shape.cp, shape.micro_batch
        gpus = None if self._tiles_domains(branch, shape.cp) else space.gpus
        key = branch.variant, degrees, branch.sharding == "fsdp", self.paired(branch, pipeline), gpus
        if key not in self._ops:
            self._ops[key] = self._op_loads.of(space.job(branch, shape, **pipeline._asdict()), branch.variant)
        return self._ops[key]

    def _tiles_domains(self, branch: Branch, cp: int) -> bool:
        """Groups that cut across NVLink domains lie differently at each GPU count."""
        spans = [branch.tp, branch.tp * cp, branch.etp, branch.etp * branch.ep]
        if branch.shared:
            spans.append(branch.tp * cp * branch.ep)
        return all(math.lcm(span, self.domain) == max(span, self.domain) for span in spans)

    def least_passes_s(self, ops: Array) -> Array:
        """For each shape's `ops`: one microbatch through the whole model, with the policy that is quickest."""
        forward_s = ops[:, :, columns.FORWARD][:, :, columns.SERIAL]
        backward_s = ops[:, :, columns.BACKWARD][:, :, columns.SERIAL]
        least_s: Array = (self.whole_model.counts[0] @ (forward_s + backward_s)).min(axis=1)
        return least_s

    def sharding(self, space: Space, branch: Branch, widths: Widths) -> Array:
        """By kind of block, column and pair of shard widths. A branch asks again for each of its pipelines."""
        if self._latest_widths is not widths:
            by_pair = []
            for dense, expert in widths:
                loads = self._mesh(space, branch, dense, expert, routed=False)
                if expert:
                    loads = loads + self._mesh(space, branch, dense, expert, routed=True)
                by_pair.append(loads)
            self._latest_widths = widths
            self._latest_sharding = np.stack(by_pair, axis=-1)
        return self._latest_sharding

    def _mesh(self, space: Space, branch: Branch, dense: int, expert: int | None, routed: bool) -> Array:
        """The loads of one mesh's weights."""
        degrees: Hashable = branch.tp, dense
        if routed:
            ep_stride = branch.tp * branch.shapes[0].cp if branch.shared else None
            degrees = branch.etp, branch.ep, ep_stride, expert
        weights = branch.variant, branch.sharding, degrees
        key = weights, space.gpus, branch.pp
        if key not in self._meshes:
            job = space.job(branch, branch.shapes[0], dense_shard=dense, expert_shard=expert)
            self._meshes[key] = sharding_loads(job, self.kinds, routed) + self._update(job, routed, weights)
        return self._meshes[key]

    def _update(self, job: Job, routed: bool, weights: Hashable) -> Array:
        """The replicas matter only where they split Muon's work, or where groups cut across NVLink domains."""
        layout, axes = job.scenario.layout, weight_axes(routed)
        replicas_matter = (
            layout.sharding == "ddp"
            or self.scenario.optimizer.share_across_replicas
            or not job.mesh.group((axes.tensor, axes.shard)).aligns(self.domain)
        )
        may_tie_embeddings = layout.pp == 1 and not routed
        key = weights, may_tie_embeddings, (job.mesh.gpus, layout.pp) if replicas_matter else None
        if key not in self._updates:
            self._updates[key] = update_loads(job, self.kinds, routed)
        return self._updates[key]

    def least_state_gib(self, space: Space, branch: Branch, widest: tuple[int, int | None]) -> float:
        """Some stage stores at least the mean."""
        return float(self.whole_model.state_gib(self.sharding(space, branch, [widest]))[0] / branch.pp)

    def totals(self) -> tuple[float, float, float]:
        """GiB, step seconds and update seconds that no layout can bring its GPUs' sum under.

        They are those of one GPU that holds everything, with its kernels as efficient as a large batch makes them.
        """
        one_batch = {"global_batch": LARGE_BATCH, "micro_batch": LARGE_BATCH, "routing": "balanced"}
        job = legal_job(
            replace(
                self.scenario,
                cluster=Cluster.model_construct(system=self.scenario.cluster.system, gpus=1),
                training=self.scenario.training.model_copy(update=one_batch),
            )
        )
        both_meshes = update_loads(job, self.kinds, routed=False) + update_loads(job, self.kinds, routed=True)
        stored = both_meshes[..., None]
        ops = self._op_loads.of(job, variant="one GPU")[None]
        step_s = self.least_passes_s(ops)[0] * self.scenario.training.global_batch / LARGE_BATCH
        return self.whole_model.state_gib(stored)[0], step_s, self.whole_model.update_s(stored)[0]
