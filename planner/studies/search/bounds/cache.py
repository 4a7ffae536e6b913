"""Loads, worked out once for all the layouts that share them, at every GPU count of one scenario."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cache

import numpy as np

from planner.mesh.job import Job, legal_job
from planner.mesh.mesh import weight_axes
from planner.spec.scenario import Cluster
from planner.studies.search.bounds import resource_loads as c
from planner.studies.search.bounds.pipeline import PipelineBounds
from planner.studies.search.bounds.resource_loads import Array, OpLoads, sharding_loads, update_loads
from planner.studies.search.space import Branch, PipelineChoice, Shape, Space, Widths
from planner.workload.blocks import chunk_kinds
from planner.workload.recompute import pairs_microbatches

LARGE_BATCH = 2**12


class LoadCache:
    def __init__(self, space: Space) -> None:
        self.scenario, self.domain = space.scenario, space.scenario.system.gpus_per_domain
        piped = chunk_kinds(
            self.scenario, [self.scenario.model.layers], ends_share_a_stage=False
        )  # a pipeline has every kind of block
        self.kinds = list(dict.fromkeys(kind for chunk in piped for kind in chunk))
        self.stages = cache(lambda pp, pipe: PipelineBounds(self.scenario, self.kinds, pp, pipe))
        self.whole: PipelineBounds = self.stages(1, PipelineChoice("1f1b", 1))
        self._loads, self._pairs = OpLoads(self.kinds, space.policies), cache(self._pairs_microbatches)
        self._made: dict[Hashable, Array] = {}
        self._latest: tuple[object, Array] = None, np.empty(0)

    def _pairs_microbatches(self, ep: int, schedule: str) -> bool:
        layout = self.scenario.layout.model_copy(update={"ep": ep, "schedule": schedule})
        return pairs_microbatches(replace(self.scenario, layout=layout))

    def paired(self, b: Branch, pipe: PipelineChoice) -> bool:
        return self._pairs(b.ep, pipe.schedule)

    def ops(self, space: Space, b: Branch, shape: Shape, pipe: PipelineChoice) -> Array:
        """By kind, column and policy. Groups that cut across NVLink domains lie differently at each GPU count."""
        spans = b.tp, b.tp * shape.cp, b.etp, b.etp * b.ep, b.tp * shape.cp * b.ep if b.shared else 1
        even = all(math.lcm(span, self.domain) == max(span, self.domain) for span in spans)
        key = b.variant, b.tp, b.etp, b.ep, b.sharding == "fsdp", shape[:2], self.paired(b, pipe), even or -space.gpus
        if key not in self._made:
            self._made[key] = self._loads.of(space.job(b, shape, **pipe._asdict()), b.variant)
        return self._made[key]

    def least_passes_s(self, ops: Array) -> Array:
        """For each shape's ops: one microbatch through the whole model, with the policy that is quickest."""
        serial = ops[:, :, c.FORWARD][:, :, c.SERIAL] + ops[:, :, c.BACKWARD][:, :, c.SERIAL]
        least: Array = (self.whole.counts[0] @ serial).min(axis=1)
        return least

    def _mesh(self, space: Space, b: Branch, routed: bool, dense: int, expert: int | None) -> Array:
        degrees = (b.etp, b.ep, b.shared and b.tp * b.shapes[0].cp, expert) if routed else (b.tp, dense)
        key = space.gpus, b.pp, (weights := (b.variant, b.sharding, degrees))
        if key not in self._made:
            job = space.job(b, b.shapes[0], dense_shard=dense, expert_shard=expert)
            self._made[key] = sharding_loads(job, self.kinds, routed) + self._update(job, routed, weights)
        return self._made[key]

    def _update(self, job: Job, routed: bool, weights: Hashable) -> Array:
        """The replicas matter only where they split Muon's work, or where groups cut across NVLink domains."""
        layout, axes = job.scenario.layout, weight_axes(routed)
        even = job.mesh.group((axes.tensor, axes.shard)).aligns(self.domain)
        alone = even and layout.sharding != "ddp" and not self.scenario.optimizer.share_across_replicas
        key = "update", weights, layout.pp == 1 and not routed, alone or (job.mesh.gpus, layout.pp)
        if key not in self._made:
            self._made[key] = update_loads(job, self.kinds, routed)
        return self._made[key]

    def sharding(self, space: Space, b: Branch, pairs: Widths) -> Array:
        """By kind, column and pair of shard widths."""
        if self._latest[0] is not pairs:
            both = [
                self._mesh(space, b, False, d, e) + (self._mesh(space, b, True, d, e) if e else 0) for d, e in pairs
            ]
            self._latest = pairs, np.stack(both, axis=-1)
        return self._latest[1]

    def least_state_gib(self, space: Space, b: Branch, widest: tuple[int, int | None]) -> float:
        """Some stage stores at least the mean."""
        return float(self.whole.state_gib(self.sharding(space, b, [widest]))[0] / b.pp)

    def totals(self) -> tuple[float, float, float]:
        """GiB, step seconds and update seconds that no layout can bring its GPUs' sum under.

        They are those of one GPU that holds everything, with its kernels as efficient as a large batch makes them.
        """
        sizes = {"global_batch": LARGE_BATCH, "micro_batch": LARGE_BATCH, "routing": "balanced"}
        alone = replace(
            self.scenario,
            cluster=Cluster.model_construct(system=self.scenario.cluster.system, gpus=1),
            training=self.scenario.training.model_copy(update=sizes),
        )
        stored = update_loads(job := legal_job(alone), self.kinds, False) + update_loads(job, self.kinds, True)
        ops = self._loads.of(job, "alone")[None]
        step_s = self.least_passes_s(ops)[0] * self.scenario.training.global_batch / LARGE_BATCH
        return self.whole.state_gib(stored[..., None])[0], step_s, self.whole.update_s(stored[..., None])[0]
