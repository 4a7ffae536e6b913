"""The work of one serving step: training's forward ops, with a cache behind attention and weights that stay put."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from planner.mesh.job import Job
from planner.mesh.serving_instance import Instance
from planner.spec.dtypes import BF16, ELEMENT_BYTES
from planner.spec.scenario import Scenario
from planner.workload import kv_cache
from planner.workload.blocks import BlockKind, Blocks, Part
from planner.workload.builder import OpBuilder
from planner.workload.layers.attention import AttentionOps, attended_keys
from planner.workload.layers.moe import ExpertOps
from planner.workload.ops import Collective, FusedAttention, Gemm, Instructions, MemoryBoundKernel, Op, Routing
from planner.workload.params import Param
from planner.workload.recompute import interleave

WEIGHT_ONLY = "int4"  # widened as it is read, and multiplied in BF16
# A block of FP8 weights is 128 by 128, with an FP32 scale. INT4 has a BF16 scale for every 32.
WEIGHT_BYTES = ELEMENT_BYTES | {"fp8-block": 1 + 4 / 128**2, WEIGHT_ONLY: 1 / 2 + 2 / 32}


class Precisions(NamedTuple):
    weights: str
    experts: str
    cache: kv_cache.CacheDtype


class Batch(NamedTuple):
    """What one attention group does in one step. Its tokens lie evenly from position `start` to `end`."""

    tokens: float
    sequences: float
    start: float
    end: float
    context: float  # the mean length of a sequence's cache when this step has added to it
    logits: float  # tokens that go through the head
    decoding: bool
    groups: float  # how many such batches meet at the experts

    def part(self, share: float) -> "Batch":
        return self._replace(tokens=self.tokens * share, sequences=self.sequences * share, logits=self.logits * share)


@dataclass(frozen=True, slots=True)
class CachedAttention(FusedAttention):
    """Attention that also has to read `cache_bytes`."""

    cache_bytes: float = 0
    decoding: bool = False


def arithmetic(precision: str) -> str:
    return "bf16" if precision == WEIGHT_ONLY else precision


def param_bytes(param: Param, precisions: Precisions) -> float:
    """Embeddings, the head, routers, norms and biases stay in BF16."""
    if not param.matrix or param.name == "router":
        return param.elements * BF16
    return param.elements * WEIGHT_BYTES[precisions.experts if param.routed else precisions.weights]


def _trained_as(scenario: Scenario, **keys: Any) -> Scenario:
    return replace(scenario, training=scenario.training.model_copy(update=keys))


def _stored_as(op: Op, precision: str) -> Op:
    return replace(op, forward=tuple(replace(s, dtype=precision) if isinstance(s, Gemm) else s for s in op.forward))


class _Basics(OpBuilder):
    def __init__(self, job: Job, precisions: Precisions) -> None:
        super().__init__(job)
        self.precisions = precisions

    def cast(self, elements: float, dtype: str, routed: bool = False) -> Instructions:
        """By rows only, since there is no backward pass."""
        if ELEMENT_BYTES[dtype] == BF16:
            return ()
        return (MemoryBoundKernel("quantise", elements * (BF16 + ELEMENT_BYTES[dtype]), "cast", routed=routed),)

    def linear(self, *shape: Any, **options: Any) -> Op:
        op = super().linear(*shape, **options)
        return _stored_as(op, WEIGHT_ONLY) if self.precisions.weights == WEIGHT_ONLY and "dtype" not in options else op


class _Attention(AttentionOps):
    """MLA either expands the cached latents for every head, or absorbs that into the queries: whichever is less."""

    def __init__(self, b: _Basics, scenario: Scenario, windowed: bool, batch: Batch) -> None:
        super().__init__(b, scenario, windowed)
        model, self.batch, self.cache = self.model, batch, b.precisions.cache
        before, after = (
            n * attended_keys(_trained_as(scenario, seq_len=n), windowed) for n in (batch.start, batch.end)
        )
        self.keys = (after - before) / (batch.end - batch.start)
        self.span = round(batch.start + batch.end)  # the indexer scores half of a span
        each = batch.tokens / batch.sequences
        reach = self.keys * each if model.index_heads else self.keys + each if windowed else math.inf
        self.read = batch.sequences * min(batch.context, reach)
        self.earlier = max(0.0, self.read - batch.tokens)
        if model.latent and not self.absorbed:
            wider = 2 * model.kv_rank + model.rope_dim - self.qk_dim - self.v_dim
            expanding = self.earlier * model.kv_rank * (model.plain_dim + model.v_dim)
            if batch.decoding or batch.tokens * self.keys * wider < expanding:
                self.absorb()
        fp8 = (
            self.cache == "fp8"
            and f"fp8-{'mla' if model.latent else 'gqa'}-forward" in scenario.system.curves.attention
        )
        self.dtype = "fp8" if fp8 else "bf16"

    def absorb(self) -> None:
        self.absorbed, self.v_dim = True, self.model.kv_rank
        self.qk_dim = self.kv_width = self.model.kv_rank + self.model.rope_dim

    def _reading(self, kernel: FusedAttention, elements: float) -> CachedAttention:
        shape = (kernel.name, kernel.queries, kernel.keys, kernel.qk_dim, kernel.v_dim, kernel.dtype)
        size = elements * kv_cache.ELEMENT_BYTES[self.cache]
        return CachedAttention(*shape, cache_bytes=size, decoding=self.batch.decoding)

    def _indexer(self) -> list[Op]:
        keys = self.batch.sequences * self.batch.context * self.model.index_dim
        return [
            replace(
                op, forward=tuple(self._reading(s, keys) if isinstance(s, FusedAttention) else s for s in op.forward)
            )
            for op in super()._indexer()
        ]

    def _core(self) -> list[Op]:
        b, model = self.b, self.model
        width = (kv_cache.layer_elements(model) - model.index_dim) * kv_cache.rank_share(model, b.tp)
        kernel = FusedAttention("attention", b.tokens * self.heads, self.keys, self.qk_dim, self.v_dim, self.dtype)
        core = Op((self._reading(kernel, self.read * width),), ())
        if model.latent and not self.absorbed and self.earlier >= 1:
            return [b.linear("kv up", self.earlier, model.kv_rank, self.heads * (model.plain_dim + model.v_dim)), core]
        return [core]


class _Experts(ExpertOps):
    """Only the experts that some token chose are read."""

    def __init__(self, b: _Basics, scenario: Scenario, instance: Instance, batch: Batch) -> None:
        super().__init__(b, scenario)
        model, self.precision, self.decoding = self.model, b.precisions.experts, batch.decoding
        self.one_group, slots = instance.dp == 1, instance.expert_slots(model)
        missed = (1 - model.top_k / (slots * self.ep)) ** (batch.tokens * batch.groups)
        self.local_experts = max(1, round(slots * (1 - missed)))
        self.rows = max(self.local_experts, batch.tokens * batch.groups * model.top_k * self.skew / self.ep)
        if self.one_group:
            self.tokens = b.tokens

    def ops(self) -> list[Op]:
        """In one attention group every rank has every token, so nothing travels but one sum at the end."""
        if not self.one_group:
            return super().ops()
        local = [
            replace(op, forward=tuple(s for s in op.forward if not isinstance(s, Collective))) for op in super().ops()
        ]
        return [*local, Op((self.b.tp_exchange("all_reduce", self.b.residual),), ())]

    def _received(self) -> float:
        if self.one_group:
            return self.tokens / self.etp
        return super()._received() if self.ep > 1 else self.tokens

    def _across_etp(self, gather: bool) -> list[Op]:
        return [] if self.one_group else super()._across_etp(gather)

    def _exchange(self, name: str, back: str, narrow_forward: bool) -> list[Op]:
        """To save a hop, decoding sends a token to each of its experts apart."""
        ops = super()._exchange(name, back, narrow_forward)
        if not (self.decoding and ops and isinstance(sent := ops[0].forward[0], Collective)):
            return ops
        apart = replace(sent, bytes=sent.bytes * self.model.top_k, routing=Routing(self.ep, 1, skew=self.skew))
        return [replace(ops[0], forward=(apart,))]

    def _grouped(self, name: str, inner: int, out: int, keep: bool) -> Op:
        return _stored_as(super()._grouped(name, inner, out, keep), self.precision)


class ServedBlocks(Blocks):
    """The steps of each kind of block, for one batch on the busiest rank."""

    def __init__(self, job: Job, instance: Instance, precisions: Precisions, batch: Batch) -> None:
        dtypes = {
            "precision": arithmetic(precisions.weights),
            "expert_forward_precision": arithmetic(precisions.experts),
        }
        super().__init__(replace(job, scenario=_trained_as(job.scenario, seq_len=batch.tokens, **dtypes)))
        self.instance, self.batch = instance, batch
        self.b: _Basics = _Basics(self.job, precisions)
        self._ops: dict[Part, list[Op]] = {}

    def ops(self, part: Part) -> list[Op]:
        if part not in self._ops:
            self._ops[part] = self._served(part)
        return self._ops[part]

    def _served(self, part: Part) -> list[Op]:
        b, scenario = self.b, self.scenario
        match part:
            case "attention" | "windowed":
                inner = self._normed(_Attention(b, scenario, part == "windowed", self.batch).ops(), 3)
            case "moe":
                inner = self._normed(_Experts(b, scenario, self.instance, self.batch).ops(), 4)
            case "loss":
                return self._sampling()
            case _:
                return super().ops(part)
        return [b.layer_norm(0), *inner, b.add(False)]

    def _sampling(self) -> list[Op]:
        b, model, rows = self.b, self.scenario.model, self.batch.logits
        head = b.linear("head", rows, model.hidden, b.per_rank(model.vocab), dtype="bf16")
        logits = rows * model.vocab * BF16
        return [
            b.layer_norm(0),
            head,
            Op((b.tp_exchange("all_gather", logits), MemoryBoundKernel("sample", logits, "loss", 4)), ()),
        ]

    def steps(self, kind: BlockKind) -> Instructions:
        return tuple(step for part in kind.parts for op in self.ops(part) for step in op.forward)

    def paired(self, kind: BlockKind) -> Instructions:
        """Two such batches through a block. The second runs half a layer behind, so it starts with its combine."""
        steps = self.steps(kind)
        travels = [i for i, step in enumerate(steps) if isinstance(step, Collective) and step.axes == ("ep",)]
        return interleave(steps, steps[travels[-1] :] + steps[: travels[-1]]) if travels else steps * 2

    def working_bytes(self, kinds: list[BlockKind]) -> float:
        """The residual stream, and the input and output of the widest op of an MLP."""
        parts = {part for kind in kinds for part in kind.parts} & {"mlp", "moe"}
        return self.b.residual + 2 * max(op.output for part in parts for op in self.ops(part))
