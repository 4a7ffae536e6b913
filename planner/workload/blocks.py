"""A model as a row of blocks (embedding, decoder blocks, head), each with its weights and its passes.

A block is what FSDP wraps, what activation checkpointing recomputes, and what a pipeline deals out to its chunks.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, NamedTuple

from planner.mesh.job import Job
from planner.mesh.mesh import weight_axes
from planner.spec.cached import cached_property
from planner.spec.model import Model
from planner.spec.scenario import RECOMPUTE_MODULES, Scenario, Training
from planner.workload import lora
from planner.workload.builder import OpBuilder
from planner.workload.layers import decoder_blocks, distinct_layers, mtp_block
from planner.workload.layers.base import Layer
from planner.workload.layers.embedding import Embedding, EmbeddingCopy, MtpProjection
from planner.workload.layers.head import Head
from planner.workload.offload import with_activations_offloaded
from planner.workload.ops import Alloc, Collective, Op, Start
from planner.workload.overlap import token_chunks
from planner.workload.owner_buckets import padding_elements, pads_for_owners
from planner.workload.params import Param, local, stored_elements
from planner.workload.recompute import BlockPasses, RecomputePolicy, passes_of, recompute_decisions

BlockRole = Literal["embedding", "decoder", "mtp table", "mtp", "head"]
DECODER_ROLES: tuple[BlockRole, ...] = ("decoder", "mtp")


class BlockKind(NamedTuple):
    """What a block is, whatever the layout."""

    role: BlockRole
    layers: tuple[Layer, ...]

    def params(self) -> list[Param]:
        return [param for layer in self.layers for param in layer.params()]

    def trained_params(self, training: Training) -> list[Param]:
        """All of its weights or, with LoRA, its adapters."""
        return [param for layer in self.layers for param in lora.trained_params(layer, training)]

    @property
    def is_decoder(self) -> bool:
        """Whether its activations can be recomputed or offloaded. The embedding's and the head's never are."""
        return self.role in DECODER_ROLES

    def policy(self, recompute: RecomputePolicy) -> RecomputePolicy:
        return recompute if self.is_decoder else "none"

    def input_bytes(self, build: OpBuilder) -> float:
        """The activations that it takes, and saves under every policy."""
        return 0 if self.role in ("embedding", "mtp table") else build.residual_bytes * build.model.residual_streams


@dataclass(frozen=True, slots=True)
class WeightGroup:
    """The weights of a block that share a mesh, and so are gathered and reduced together. Sizes are elements."""

    routed: bool
    stored: int  # one rank's shard, with padding
    padded: int  # the shards of the whole group
    used: int  # what the rank computes with
    quantisable: int  # the part of `stored` that can be gathered in FP8
    uncut: int  # the part of `stored` of which each TP rank has its own copy
    owner_padding: int = 0  # what keeps Muon's matrices whole. A chunk's is all in its first block on this mesh
    frozen: bool = False

    @property
    def buffer(self) -> int:
        """What ZeRO-1 allocates, gathers and reduces."""
        return self.padded + self.owner_padding


@dataclass(frozen=True, eq=False)
class Block:
    """A block in one job. Like blocks are one object, so identity says which cost the same."""

    role: BlockRole
    params: tuple[Param, ...]  # that are trained
    weight_groups: tuple[WeightGroup, ...]  # of those
    frozen_groups: tuple[WeightGroup, ...]
    stays_gathered: bool  # from its forward pass to its backward pass, since it is needed again at once
    passes: BlockPasses = BlockPasses()  # noqa: RUF009  (a tuple)

    @property
    def every_group(self) -> tuple[WeightGroup, ...]:
        return self.frozen_groups + self.weight_groups


def model_blocks(model: Model, mtp_layers: int = 0) -> list[BlockKind]:
    """The whole model's blocks, in order."""
    (blocks,) = chunk_kinds(model, mtp_layers, [model.layers], ends_share_a_stage=True)
    return blocks


def chunk_kinds(
    model: Model, mtp_layers: int, counts: Sequence[int], ends_share_a_stage: bool
) -> list[list[BlockKind]]:
    """The blocks of each pipeline chunk, in model order, when the chunks hold `counts` decoder blocks.

    MTP looks tokens up, so the last stage needs its own embedding table, unless tying or the schedule puts one there.
    """
    left = (BlockKind("decoder", layers) for layers in decoder_blocks(model))
    chunks = [list(islice(left, count)) for count in counts]
    chunks[0].insert(0, BlockKind("embedding", (Embedding(model),)))
    if mtp_layers and not model.tied_embeddings and not ends_share_a_stage:
        chunks[-1].append(BlockKind("mtp table", (EmbeddingCopy(model),)))
    chunks[-1] += [BlockKind("mtp", (MtpProjection(model), *mtp_block(model)))] * mtp_layers
    chunks[-1].append(BlockKind("head", (Head(model),)))
    return chunks


def policies_to_try(scenario: Scenario) -> list[RecomputePolicy]:
    """The recompute policies worth trying, from least recomputed to most. Each list of modules holds the one before."""
    modules = {module for layer in distinct_layers(scenario.model) for module in layer.recompute_modules}
    if scenario.stack.attention != "unfused":  # a fused kernel saves next to nothing that recomputing would free
        modules.discard("attention")
    lists = []
    for leaving_out in (("mla_up_proj", "moe", "mlp"), ("moe", "mlp"), ()):
        lists.append(tuple(name for name in RECOMPUTE_MODULES if name in modules and name not in leaving_out))
    return ["none", *dict.fromkeys(lists), "per-op", "full"]


def bare_block(kind: BlockKind, job: Job, meshes: tuple[bool, ...] = (False, True)) -> Block:
    """A block's weights, without its passes. `meshes` says which: the non-expert ones, the routed ones, or both."""
    no_pipeline = job.scenario.layout.pp == 1
    one_table = job.scenario.model.tied_embeddings and no_pipeline  # a pipeline gives each end a copy
    training = job.scenario.training

    def stored(params: list[Param]) -> tuple[Param, ...]:
        return tuple(param for param in params if param.routed in meshes and not (param.tied and one_table))

    trained = stored(kind.trained_params(training))
    frozen = stored(kind.params()) if training.lora_rank else ()
    stays_gathered = (kind.role == "head" and no_pipeline) or (kind.role == "embedding" and one_table)
    groups = _weight_groups(trained, job, frozen=False), _weight_groups(frozen, job, frozen=True)
    return Block(kind.role, trained, *groups, stays_gathered)


def _weight_groups(params: Sequence[Param], job: Job, frozen: bool) -> tuple[WeightGroup, ...]:
    by_mesh = {routed: [param for param in params if param.routed == routed] for routed in (False, True)}
    return tuple(_weight_group(members, job, routed, frozen) for routed, members in by_mesh.items() if members)


def _weight_group(params: list[Param], job: Job, routed: bool, frozen: bool) -> WeightGroup:
    shards = [(param, stored_elements(param, job)) for param in params]
    stored = sum(elements for _, elements in shards)
    return WeightGroup(
        routed,
        stored,
        padded=stored * job.mesh.size(weight_axes(routed).shard),
        used=sum(local(param, job).elements for param in params),
        quantisable=sum(elements for param, elements in shards if param.quantisable),
        uncut=sum(elements for param, elements in shards if param.tp_dim is None),
        frozen=frozen,
    )


def flat_groups(blocks: Iterable[Block]) -> list[WeightGroup]:
    """The trained weights of several blocks as one flat buffer for each mesh."""
    by_mesh: dict[bool, list[WeightGroup]] = {}
    for block in blocks:
        for group in block.weight_groups:
            by_mesh.setdefault(group.routed, []).append(group)
    return [
        WeightGroup(
            routed,
            stored=sum(group.stored for group in groups),
            padded=sum(group.padded for group in groups),
            used=sum(group.used for group in groups),
            quantisable=sum(group.quantisable for group in groups),
            uncut=sum(group.uncut for group in groups),
            owner_padding=sum(group.owner_padding for group in groups),
        )
        for routed, groups in by_mesh.items()
    ]


def is_bucketed(scenario: Scenario, chunk: int) -> bool:
    """Whether ZeRO-1 or DDP cuts a pipeline chunk's buffer into buckets, which only overlap calls for."""
    return scenario.stack.dp_overlap and (chunk == 0 or not scenario.stack.habits.overlaps_only_first_chunk)


def checked_ops(layer: Layer, build: OpBuilder) -> list[Op]:
    """A layer's training ops. The search would misprice a collective on an axis that the layer did not declare."""
    ops = lora.training_ops(layer, build)
    declared = {"tp", *layer.axes}
    for op in ops:
        for instruction in (*op.forward, *op.backward):
            collective = instruction.collective if isinstance(instruction, Start) else instruction
            if isinstance(collective, Collective) and not declared.issuperset(collective.axes):
                raise ValueError(f"{type(layer).__name__}.axes lacks {collective.axes}, which {collective.name} uses")
    return ops


def block_passes(kind: BlockKind, ops: Sequence[Op], policy: RecomputePolicy, build: OpBuilder) -> BlockPasses:
    """The passes of a block with these ops, which keeps its input from the first to the last."""
    input_bytes = kind.input_bytes(build)
    passes = passes_of(ops, recompute_decisions(ops, policy, build.stack), token_chunks(build.scenario), input_bytes)
    passes = BlockPasses(
        forward=(Alloc(input_bytes), *passes.forward),
        recompute=passes.recompute,
        backward=(*passes.backward, Alloc(-input_bytes)),
    )
    if kind.is_decoder and "activations" in build.training.offload:
        return with_activations_offloaded(passes, build.scenario)
    return passes


class Blocks:
    """The blocks of one job."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.build = OpBuilder(job.scenario)
        self._made: dict[tuple[BlockKind, RecomputePolicy], Block] = {}
        self._padded: dict[tuple[Block, bool, int], Block] = {}

    @cached_property
    def chunks(self) -> list[tuple[Block, ...]]:
        """The blocks of each pipeline chunk, in model order."""
        scenario, schedule = self.job.scenario, self.job.schedule
        counts = scenario.layout.stage_layers or (scenario.model.layers,)
        kinds = chunk_kinds(scenario.model, scenario.training.mtp_layers, counts, schedule.ends_share_a_stage)
        decoders_so_far: Counter[int] = Counter()
        chunks = []
        for chunk, kinds_of_chunk in enumerate(kinds):
            stage = schedule.stage_of(chunk, 0)
            blocks = []
            for kind in kinds_of_chunk:
                blocks.append(self._block(kind, self._policy(kind, decoders_so_far[stage])))
                if kind.role == "decoder":
                    decoders_so_far[stage] += 1
            if pads_for_owners(scenario):
                self._pad_for_owners(blocks, is_bucketed(scenario, chunk))
            chunks.append(tuple(blocks))
        return chunks

    def _pad_for_owners(self, blocks: list[Block], bucketed: bool) -> None:
        """The last bucket has most of the padding, and it holds the chunk's first blocks."""
        for routed in (False, True):
            padding = padding_elements(self.job, [block.params for block in blocks], routed, bucketed)
            if not padding:
                continue
            has_mesh = (any(group.routed == routed for group in block.weight_groups) for block in blocks)
            index = list(has_mesh).index(True)
            first = blocks[index]
            if (first, routed, padding) not in self._padded:
                groups = tuple(
                    replace(group, owner_padding=padding) if group.routed == routed else group
                    for group in first.weight_groups
                )
                self._padded[first, routed, padding] = replace(first, weight_groups=groups)
            blocks[index] = self._padded[first, routed, padding]

    def _policy(self, kind: BlockKind, earlier_decoders: int) -> RecomputePolicy:
        """`recompute_layers` takes the first decoder blocks of each stage. MTP is recomputed if any of them is."""
        training = self.job.scenario.training
        limit = training.recompute_layers
        if limit == 0 or (limit is not None and kind.role == "decoder" and earlier_decoders >= limit):
            return "none"
        return kind.policy(training.recompute)

    def _block(self, kind: BlockKind, policy: RecomputePolicy) -> Block:
        block = self._made.get((kind, policy))
        if block is None:
            block = self._made[kind, policy] = replace(bare_block(kind, self.job), passes=self._passes(kind, policy))
        return block

    def _passes(self, kind: BlockKind, policy: RecomputePolicy) -> BlockPasses:
        ops = [op for layer in kind.layers for op in checked_ops(layer, self.build)]
        return block_passes(kind, ops, policy, self.build)
