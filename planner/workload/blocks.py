"""A model as a row of blocks (embedding, layers, head), each with its weights and its passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

from planner.mesh.job import Job
from planner.mesh.mesh import weight_axes
from planner.spec.dtypes import BF16
from planner.spec.scenario import Scenario
from planner.workload import params
from planner.workload.builder import OpBuilder
from planner.workload.layers.attention import AttentionOps
from planner.workload.layers.moe import ExpertOps
from planner.workload.ops import Instructions, MemoryBoundKernel, Op, piece
from planner.workload.params import Param
from planner.workload.recompute import BlockPasses, RecomputePolicy, lay_out

Part = Literal["lookup", "join", "attention", "windowed", "mlp", "moe", "loss"]


@dataclass(frozen=True, slots=True)
class WeightGroup:
    """The weights of a block that share a mesh, and so are gathered and reduced together. Sizes are elements."""

    routed: bool
    stored: int  # one rank's shard, with padding
    padded: int  # the shards of the whole group
    used: int  # what the rank computes with


@dataclass(frozen=True, eq=False)
class Block:
    """Like layers are one object, so identity says which blocks cost the same."""

    name: str
    params: tuple[Param, ...]
    units: tuple[WeightGroup, ...]
    passes: BlockPasses
    stays_gathered: bool = False  # from its forward pass to its backward pass, since it is needed again at once


class BlockKind(NamedTuple):
    """What a block is, whatever the layout."""

    role: Literal["embedding", "layer", "mtp table", "mtp", "head"]
    moe: bool = False
    windowed: bool = False

    @property
    def name(self) -> str:
        return {"layer": "moe layer" if self.moe else "dense layer", "mtp": "mtp layer"}.get(self.role, self.role)

    @property
    def parts(self) -> tuple[Part, ...]:
        layer: tuple[Part, ...] = ("windowed" if self.windowed else "attention", "moe" if self.moe else "mlp")
        ends: dict[str, tuple[Part, ...]] = {"embedding": ("lookup",), "head": ("loss",), "mtp": ("join", *layer)}
        return () if self.role == "mtp table" else ends.get(self.role, layer)

    def policy(self, recompute: RecomputePolicy) -> RecomputePolicy:
        return recompute if self.role in ("layer", "mtp") else "none"


def chunk_kinds(scenario: Scenario, counts: Sequence[int], ends_share_a_stage: bool = True) -> list[list[BlockKind]]:
    """The blocks of each pipeline chunk, in model order, when the chunks hold `counts` layers.

    MTP looks tokens up, so the last stage needs its own embedding table unless tying or DualPipe puts one there.
    """
    model = scenario.model
    layers = [BlockKind("layer", model.is_moe(layer), model.is_windowed(layer)) for layer in range(model.layers)]
    chunks = [layers[end - count : end] for count, end in zip(counts, accumulate(counts), strict=True)]
    chunks[0].insert(0, BlockKind("embedding"))
    if scenario.training.mtp_layers and not model.tied_embeddings and not ends_share_a_stage:
        chunks[-1].append(BlockKind("mtp table"))
    chunks[-1] += [*[layers[-1]._replace(role="mtp")] * scenario.training.mtp_layers, BlockKind("head")]
    return chunks


def bare_block(kind: BlockKind, job: Job, meshes: tuple[bool, ...] = (False, True)) -> Block:
    """A block's weights, without its passes. `meshes` says which: the non-expert ones, the routed ones, or both."""
    model, unpiped = job.scenario.model, job.scenario.layout.pp == 1
    one_table = model.tied_embeddings and unpiped  # a pipeline puts the two ends on different ranks
    if kind.role in ("embedding", "mtp table"):
        weights, stays = params.embedding_params(model), one_table
    elif kind.role == "head":
        weights, stays = params.head_params(model, own_copy=not one_table), unpiped
    else:
        joins = params.mtp_params(model) if kind.role == "mtp" else ()
        weights, stays = (*joins, *params.layer_params(model, kind.moe)), False
    weights, units = tuple(p for p in weights if p.routed in meshes), []
    for routed in meshes:
        if some := [p for p in weights if p.routed == routed]:
            stored = sum(params.stored_elements(p, job) for p in some)
            ranks = job.mesh.size(weight_axes(routed).shard)
            units.append(WeightGroup(routed, stored, stored * ranks, sum(params.local(p, job).elements for p in some)))
    return Block(kind.name, weights, tuple(units), BlockPasses((), (), ()), stays)


class Blocks:
    """The blocks of each pipeline chunk, in model order."""

    def __init__(self, job: Job) -> None:
        self.job, self.scenario, self.b = job, job.scenario, OpBuilder(job)
        self._made: dict[tuple[BlockKind, RecomputePolicy], Block] = {}

    @cached_property
    def chunks(self) -> list[tuple[Block, ...]]:
        layout, training = self.scenario.layout, self.scenario.training
        again = [training.recompute_layers or 0] * layout.pp

        def block(kind: BlockKind, stage: int) -> Block:
            used_up = kind.role == "layer" and training.recompute_layers is not None and again[stage] <= 0
            spared = used_up or training.recompute_layers == 0
            again[stage] -= kind.role == "layer"
            return self._block(kind, "none" if spared else kind.policy(training.recompute))

        kinds = chunk_kinds(
            self.scenario, layout.stage_layers or (self.scenario.model.layers,), self.job.schedule.ends_share_a_stage
        )
        return [
            tuple(block(kind, self.job.schedule.stage_of(index, 0)) for kind in chunk)
            for index, chunk in enumerate(kinds)
        ]

    def _block(self, kind: BlockKind, policy: RecomputePolicy) -> Block:
        if (kind, policy) not in self._made:
            ops = [op for part in kind.parts for op in self.ops(part)]
            passes = lay_out(ops, policy, self.scenario, self.input_bytes(kind))
            self._made[kind, policy] = replace(bare_block(kind, self.job), passes=passes)
        return self._made[kind, policy]

    def input_bytes(self, kind: BlockKind) -> float:
        return 0 if kind.role in ("embedding", "mtp table") else self.b.residual

    def ops(self, part: Part) -> list[Op]:
        b, model = self.b, self.scenario.model
        match part:
            case "lookup":
                return [self._lookup()]
            case "loss":
                return self._loss_ops() * (1 + self.scenario.training.mtp_layers)  # each MTP block has its own loss
            case "join":
                join = b.linear("mtp projection", b.tokens, 2 * model.hidden, b.per_rank(model.hidden), "column")
                return [self._lookup(), b.layer_norm(b.saved), b.layer_norm(b.saved), join]
            case "attention" | "windowed":
                attention = AttentionOps(b, self.scenario, part == "windowed").ops()
                return [b.layer_norm(b.saved), *self._normed(attention, 3), b.add(True)]
        mlp = ExpertOps(b, self.scenario).ops() if part == "moe" else b.mlp("mlp", model.ffn, ("mlp",))
        router_input = BF16 if part == "moe" and b.saved < BF16 else 0
        return [b.layer_norm(b.saved + router_input), *self._normed(mlp, 4), b.add(False)]

    def _normed(self, ops: list[Op], norms: int) -> list[Op]:
        """A layer with this many norms has one after these ops, which needs their output."""
        if self.scenario.model.norms_per_layer < norms:
            return ops
        return [*ops[:-1], replace(ops[-1], keeps=self.b.residual), self.b.layer_norm(0)]

    def _lookup(self) -> Op:
        b, model = self.b, self.scenario.model
        size, table = b.tokens * model.hidden * BF16, b.per_rank(model.vocab) * model.hidden * BF16
        forward: Instructions = (MemoryBoundKernel("embedding", 2 * size, "copy"),)
        backward: Instructions = (MemoryBoundKernel("embedding", 2 * size + table, "copy", launches=4),)
        if b.tp > 1 and b.layout.sequence_parallel:
            forward, backward = (
                (*forward, b.tp_exchange("reduce_scatter", size)),
                (b.tp_exchange("all_gather", size), *backward),
            )
        elif b.tp > 1:
            forward = (*forward, b.tp_exchange("all_reduce", size))
        return Op(forward, backward, b.residual)

    def _loss_ops(self) -> list[Op]:
        """The head stays in BF16. A chunked loss makes and drops its logits a slice at a time."""
        b, model, stack = self.b, self.scenario.model, self.scenario.stack
        vocab = b.per_rank(model.vocab)
        logits = b.tokens * vocab
        head = b.linear("head", b.tokens, model.hidden, vocab, "column", keep=False, dtype="bf16")
        forward = MemoryBoundKernel("loss", logits * BF16, "loss", launches=4)
        backward = replace(forward, bytes=2 * forward.bytes)
        live = logits * (stack.tuning.fused_loss_bytes if stack.loss == "fused" else stack.tuning.full_loss_bytes)
        ahead, back = (*head.forward, forward), (backward, *head.backward)
        norm = b.norm("norm", b.residual / BF16, BF16)
        if stack.loss == "chunked":
            chunks = min(stack.habits.most_loss_chunks, math.ceil(b.tokens / stack.habits.loss_chunk_tokens))
            summed = 4 * vocab * model.hidden * b.fsdp  # the head's gradient, added up in FP32 over the chunks
            add = MemoryBoundKernel("head gradient", 2.5 * summed, "copy")
            both = (*(piece(step, chunks) for step in (*ahead, *back)), add) * chunks
            return [norm, Op(both, (), 0, b.residual, workspace=live / chunks + summed)]
        return [norm, Op(ahead, back, 0, live / 2, workspace=live / 2)]
