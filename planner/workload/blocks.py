"""A model as a row of blocks (embedding, layers, head), each with its weights and its passes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from planner.mesh.rules import Job
from planner.workload import params
from planner.workload.attention import AttentionOps
from planner.workload.basics import BF16, Basics
from planner.workload.experts import ExpertOps
from planner.workload.params import Param
from planner.workload.passes import Passes, Policy, lay_out
from planner.workload.steps import Op, Steps, Sweep, piece


@dataclass(frozen=True, slots=True)
class Unit:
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
    units: tuple[Unit, ...]
    passes: Passes
    stays_gathered: bool = False  # from its forward pass to its backward pass, since it is needed again at once


class Blocks:
    """The blocks of each pipeline chunk, in model order."""

    def __init__(self, job: Job) -> None:
        self.job, self.scenario, self.b = job, job.scenario, Basics(job)
        self._layers: dict[tuple[bool, bool, Policy], Block] = {}

    @cached_property
    def chunks(self) -> list[tuple[Block, ...]]:
        model, layout, training = self.scenario.model, self.scenario.layout, self.scenario.training
        counts = layout.stage_layers or (model.layers,)
        chunks: list[list[Block]] = []
        again = [training.recompute_layers or 0] * layout.pp
        for index, (count, end) in enumerate(zip(counts, accumulate(counts), strict=True)):
            chunks.append([])
            for layer in range(end - count, end):
                spared = training.recompute_layers is not None and again[index % layout.pp] <= 0
                again[index % layout.pp] -= 1
                chunks[-1].append(self._layer(layer, "none" if spared else training.recompute))
        chunks[0].insert(0, self._embedding())
        if training.mtp_layers:
            chunks[-1] += [self._mtp()] * training.mtp_layers
        chunks[-1].append(self._head())
        return [tuple(chunk) for chunk in chunks]

    def _block(
        self, name: str, weights: tuple[Param, ...], ops: list[Op], policy: Policy, stays: bool = False
    ) -> Block:
        units = []
        for routed in (False, True):
            if some := [p for p in weights if p.routed == routed]:
                stored = sum(params.stored_elements(p, self.job) for p in some)
                ranks = self.job.mesh.size("expert_shard" if routed else "dense_shard")
                units.append(
                    Unit(routed, stored, stored * ranks, sum(params.local(p, self.job).elements for p in some))
                )
        input_bytes = 0 if name == "embedding" else self.b.residual
        return Block(name, weights, tuple(units), lay_out(ops, policy, self.scenario, input_bytes), stays)

    def _layer(self, layer: int, policy: Policy) -> Block:
        model = self.scenario.model
        moe = model.is_moe(layer)
        key = moe, model.is_windowed(layer), policy
        if key not in self._layers:
            name = "moe layer" if moe else "dense layer"
            self._layers[key] = self._block(name, params.layer_params(model, moe), self._layer_ops(layer), policy)
        return self._layers[key]

    def _layer_ops(self, layer: int) -> list[Op]:
        b, model = self.b, self.scenario.model
        moe = model.is_moe(layer)
        attention = AttentionOps(b, self.scenario, model.is_windowed(layer)).ops()
        mlp = ExpertOps(b, self.scenario).ops() if moe else b.mlp("mlp", model.ffn, ("mlp",))
        for part in (attention, mlp)[: model.norms_per_layer - 2]:  # a norm after a part needs the part's output
            part[-1] = replace(part[-1], keeps=b.residual)
            part.append(b.layer_norm(0))
        router_input = BF16 if moe and b.saved < BF16 else 0
        return [
            b.layer_norm(b.saved),
            *attention,
            b.add(True),
            b.layer_norm(b.saved + router_input),
            *mlp,
            b.add(False),
        ]

    def _lookup(self) -> Op:
        b, model = self.b, self.scenario.model
        size, table = b.tokens * model.hidden * BF16, b.per_rank(model.vocab) * model.hidden * BF16
        forward: Steps = (Sweep("embedding", 2 * size, "copy"),)
        backward: Steps = (Sweep("embedding", 2 * size + table, "copy", launches=4),)
        if b.tp > 1 and b.layout.sequence_parallel:
            forward, backward = (
                (*forward, b.tp_exchange("reduce_scatter", size)),
                (b.tp_exchange("all_gather", size), *backward),
            )
        elif b.tp > 1:
            forward = (*forward, b.tp_exchange("all_reduce", size))
        return Op(forward, backward, b.residual)

    def _embedding(self) -> Block:
        model = self.scenario.model
        return self._block("embedding", params.embedding_params(model), [self._lookup()], "none", self._one_table)

    @property
    def _one_table(self) -> bool:
        """Tied embeddings are one tensor, unless a pipeline puts the two ends on different ranks."""
        return self.scenario.model.tied_embeddings and self.scenario.layout.pp == 1

    def _loss_ops(self) -> list[Op]:
        """The head stays in BF16. A chunked loss makes and drops its logits a slice at a time."""
        b, model, stack = self.b, self.scenario.model, self.scenario.stack
        vocab = b.per_rank(model.vocab)
        logits = b.tokens * vocab
        head = b.linear("head", b.tokens, model.hidden, vocab, "column", keep=False, dtype="bf16")
        forward = Sweep("loss", logits * BF16, "loss", launches=4)
        backward = replace(forward, bytes=2 * forward.bytes)
        live = logits * (stack.tuning.fused_loss_bytes if stack.loss == "fused" else stack.tuning.full_loss_bytes)
        ahead, back = (*head.forward, forward), (backward, *head.backward)
        if stack.loss == "chunked":
            chunks = min(stack.habits.most_loss_chunks, math.ceil(b.tokens / stack.habits.loss_chunk_tokens))
            summed = 4 * vocab * model.hidden * b.fsdp  # the head's gradient, added up in FP32 over the chunks
            add = Sweep("head gradient", 2.5 * summed, "copy")
            both = (*(piece(step, chunks) for step in (*ahead, *back)), add) * chunks
            return [
                b.norm("norm", b.residual / BF16, BF16),
                Op(both, (), 0, b.residual, workspace=live / chunks + summed),
            ]
        return [b.norm("norm", b.residual / BF16, BF16), Op(ahead, back, 0, live / 2, workspace=live / 2)]

    def _head(self) -> Block:
        weights = params.head_params(self.scenario.model, own_copy=not self._one_table)
        heads = self._loss_ops() * (1 + self.scenario.training.mtp_layers)  # each MTP block has its own loss
        return self._block("head", weights, heads, "none", stays=self.scenario.layout.pp == 1)

    def _mtp(self) -> Block:
        b, model = self.b, self.scenario.model
        last = model.layers - 1
        join = b.linear("mtp projection", b.tokens, 2 * model.hidden, b.per_rank(model.hidden), "column")
        ops = [self._lookup(), b.layer_norm(b.saved), b.layer_norm(b.saved), join, *self._layer_ops(last)]
        weights = (*params.mtp_params(model), *params.layer_params(model, model.is_moe(last)))
        return self._block("mtp layer", weights, ops, self.scenario.training.recompute)
