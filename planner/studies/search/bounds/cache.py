"""All that the bounds work out once for a scenario, and use at each of its GPU counts."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache

import numpy as np

from planner.mesh.job import Job
from planner.mesh.mesh import weight_axes
from planner.mesh.schedules import schedule_named
from planner.sim.pricing import Costs
from planner.sim.result import GIB
from planner.spec.cached import cached_property
from planner.spec.dtypes import DTYPE_BYTES
from planner.spec.scenario import Cluster, Layout
from planner.studies.search.bounds import closed_form, columns
from planner.studies.search.bounds.block_cache import BlockCache
from planner.studies.search.bounds.columns import Array
from planner.studies.search.bounds.op_cache import LARGE_BATCH, OpCache
from planner.studies.search.bounds.owner_padding import OwnerPadding
from planner.studies.search.bounds.sharding_loads import traffic_loads, update_loads
from planner.studies.search.bounds.stages import PipelineCut, StageTable
from planner.studies.search.limits import Limits
from planner.studies.search.space import Branch, PipelineChoice, Space, Widths
from planner.workload.blocks import Block, bare_block, checked_ops, chunk_kinds
from planner.workload.builder import OpBuilder
from planner.workload.finetuning_rules import offload_allows
from planner.workload.legality import legal_job
from planner.workload.ops import FusedAttention, Gemm
from planner.workload.overlap import pairs_microbatches

NO_PIPELINE = PipelineChoice("1f1b", 1)


class LoadCache:
    """The keys here are degrees of a layout. What a layer's cost depends on, the layer itself says."""

    def __init__(self, space: Space) -> None:
        self.scenario = space.scenario
        model, mtp_layers = self.scenario.model, self.scenario.training.mtp_layers
        (every_block,) = chunk_kinds(model, mtp_layers, [model.layers], ends_share_a_stage=False)
        self.kinds = list(dict.fromkeys(every_block))
        self._counts = np.array([every_block.count(kind) for kind in self.kinds], float)
        self.ops = OpCache(self.kinds, space.policies)
        self.blocks = BlockCache(self.ops)
        self.owner_padding = OwnerPadding(self.kinds, self.scenario.training)
        self.cut = cache(self._cut)
        self.binding_stages = cache(self._binding_stages)
        self.every_stage = cache(self._every_stage)
        self.pairs = cache(self._pairs_microbatches)
        self._unsharded = cache(self._on_one_gpu)
        self._least_state = cache(self._least_state_afresh)
        self._meshes: dict[Hashable, Array] = {}
        self._updates: dict[Hashable, Array] = {}

    # Pipelines

    def _cut(self, pp: int, pipeline: PipelineChoice) -> PipelineCut:
        return PipelineCut(self.scenario, self.kinds, schedule_named(pipeline.schedule, pp, pipeline.vpp))

    def _binding_stages(self, pp: int, pipelines: tuple[PipelineChoice, ...]) -> StageTable:
        return StageTable([self.cut(pp, pipeline) for pipeline in pipelines])

    def _every_stage(self, pp: int, pipeline: PipelineChoice) -> StageTable:
        return StageTable([self.cut(pp, pipeline)], every_stage=True)

    def _pairs_microbatches(self, ep: int, schedule: str) -> bool:
        layout = self.scenario.layout.model_copy(update={"ep": ep, "schedule": schedule})
        return pairs_microbatches(replace(self.scenario, layout=layout))

    # Weights

    def sharding(self, space: Space, branch: Branch, widths: list[Widths]) -> Array:
        """By kind of block, column and pair of shard widths."""
        by_mesh = []
        for routed in (False, True) if self.scenario.model.experts else (False,):
            one_pair_each = {pair[routed]: pair for pair in widths}
            loads = np.stack([self._mesh(space, branch, pair, routed) for pair in one_pair_each.values()], axis=-1)
            place = {width: index for index, width in enumerate(one_pair_each)}
            by_mesh.append(loads.take([place[pair[routed]] for pair in widths], axis=-1))
        return np.asarray(sum(by_mesh))

    def _mesh(self, space: Space, branch: Branch, widths: Widths, routed: bool) -> Array:
        """The loads of one mesh's weights."""
        degrees: Hashable = branch.tp, widths.dense_shard
        if routed:
            ep_stride = branch.tp * branch.shapes[0].cp if branch.shared else None
            degrees = branch.etp, branch.ep, ep_stride, widths.expert_shard
        weights = branch.variant, branch.sharding, degrees
        key = weights, space.gpus, branch.pp
        if key not in self._meshes:
            job = space.as_launched(space.job(branch, branch.shapes[0], **widths._asdict()))
            blocks = [bare_block(kind, job, (routed,)) for kind in self.kinds]
            traffic = traffic_loads(job, blocks, self._counts, routed)
            self._meshes[key] = traffic + self._update(job, blocks, routed, weights)
        return self._meshes[key]

    def _update(self, job: Job, blocks: list[Block], routed: bool, weights: Hashable) -> Array:
        """The replicas matter only where they split Muon's work, or where groups cut across NVLink domains."""
        layout, axes = job.scenario.layout, weight_axes(routed)
        replicas_matter = (
            layout.sharding == "ddp"
            or self.scenario.optimizer.share_across_replicas
            or not job.mesh.group((axes.tensor, axes.shard)).aligns(self.scenario.system.gpus_per_domain)
        )
        may_tie_embeddings = layout.pp == 1 and not routed
        key = weights, may_tie_embeddings, (job.mesh.gpus, layout.pp) if replicas_matter else None
        if key not in self._updates:
            self._updates[key] = update_loads(job, blocks)
        return self._updates[key]

    def least_state(self, branch: Branch, gpus: int) -> Array:
        """As `sharding`, but only what is stored, and as if every weight were cut as finely as it might be."""
        dense, experts = (
            self._least_state(branch.sharding, routed, cuts, gpus // branch.pp, branch.pp > 1)
            for routed, cuts in ((False, branch.tp), (True, branch.ep * branch.etp))
        )
        return dense + experts

    def _least_state_afresh(self, sharding: str, routed: bool, cuts: int, stage_gpus: int, pipelined: bool) -> Array:
        whole = self._unsharded(sharding, routed)[..., None]
        loads = np.zeros_like(whole)
        loads[:, columns.HELD] = whole[:, columns.HELD] / (stage_gpus if sharding == "fsdp" else cuts)
        for column in (columns.OWNED, columns.HOST_STATE):
            loads[:, column] = whole[:, column] / (cuts if sharding == "ddp" else stage_gpus)
        if sharding == "fsdp" and pipelined:
            loads[:, columns.GRADIENTS] = whole[:, columns.GRADIENTS] / cuts
        return loads

    # The whole job

    def _one_gpu(self, sharding: str) -> Job:
        one_batch = {"global_batch": LARGE_BATCH, "micro_batch": LARGE_BATCH, "routing": "balanced"}
        return legal_job(
            replace(
                self.scenario,
                cluster=Cluster.model_construct(system=self.scenario.cluster.system, gpus=1),
                training=self.scenario.training.model_copy(update=one_batch),
                layout=Layout().model_copy(update={"sharding": sharding}),
            )
        )

    def _on_one_gpu(self, sharding: str, routed: bool) -> Array:
        """What is stored, and in `GRADIENTS` the whole gradients that FSDP keeps under a pipeline."""
        job = self._one_gpu(sharding)
        blocks = [bare_block(kind, job, (routed,)) for kind in self.kinds]
        loads = update_loads(job, blocks)
        trained = np.array([sum(group.stored for group in block.weight_groups) for block in blocks])
        loads[:, columns.GRADIENTS] = trained * DTYPE_BYTES[self.scenario.stack.grad_dtype]
        return loads

    @cached_property
    def totals(self) -> Limits:
        """GiB, step seconds and update seconds that no layout can bring its GPUs' sum under.

        They are those of one GPU that holds everything, with its kernels as efficient as a large batch makes them.
        Only GEMMs and attention count, since a layout with EP may need fewer of the other kernels.
        """
        whole_model = self.every_stage(1, NO_PIPELINE)
        stored = (self._unsharded("fsdp", False) + self._unsharded("fsdp", True))[..., None]
        update_s = closed_form.update_s(whole_model, stored).item()
        if "optimizer" in self.scenario.training.offload and offload_allows(self.scenario, "zero2"):
            narrower = (self._unsharded("zero2", False) + self._unsharded("zero2", True))[..., None]
            update_s = min(update_s, closed_form.update_s(whole_model, narrower).item())  # its weights return in BF16
        job = self._one_gpu("fsdp")
        costs, build = Costs(job), OpBuilder(job.scenario)
        batch_s = 0.0
        for kind, count in zip(self.kinds, whole_model.work[0], strict=True):
            ops = [op for layer in kind.layers for op in checked_ops(layer, build)]
            kernels = [
                one for op in ops for one in (*op.forward, *op.backward) if isinstance(one, Gemm | FusedAttention)
            ]
            batch_s += count * sum(costs.kernel(kernel).seconds for kernel in kernels)
        return Limits(
            memory_gib=closed_form.state_bytes(whole_model, stored).item() / GIB,
            time_s=batch_s * self.scenario.training.global_batch / LARGE_BATCH,
            update_s=update_s,
        )
