"""Every weight of a model by shape, and what one rank holds of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from planner.mesh.job import Job
from planner.mesh.mesh import weight_axes
from planner.mesh.shards import shard_elements, shard_shape
from planner.spec.model import Model


@dataclass(frozen=True, slots=True)
class Param:
    """One tensor, shaped as PyTorch has it: (out, in), or (experts, out, in)."""

    name: str
    shape: tuple[int, ...]
    tp_dim: int | None = None
    matrix: bool = False  # a hidden linear layer, which Muon updates
    heads: int = 1  # the blocks of rows that per-head Muon takes one at a time
    routed: bool = False

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def _linear(name: str, out: int, inner: int, tp_dim: int | None, bias: bool = False, heads: int = 1) -> Iterator[Param]:
    yield Param(name, (out, inner), tp_dim, matrix=True, heads=heads)
    if bias:
        yield Param(f"{name} bias", (out,), 0 if tp_dim == 0 else None)


def _attention(m: Model) -> Iterator[Param]:
    if m.q_rank:
        yield from _linear("q down", m.q_rank, m.hidden, None, m.qkv_bias)
        yield Param("q norm", (m.q_rank,))
    yield from _linear("q", m.heads * m.qk_dim, m.q_rank or m.hidden, 0, m.qkv_bias and not m.latent, m.heads)
    if m.latent:
        yield from _linear("kv down", m.kv_rank + m.rope_dim, m.hidden, None, m.qkv_bias)
        yield Param("kv norm", (m.kv_rank,))
        yield from _linear("kv up", m.heads * (m.plain_dim + m.v_dim), m.kv_rank, 0, heads=m.heads)
    else:
        yield from _linear("k", m.key_heads * m.qk_dim, m.hidden, 0, m.qkv_bias, m.key_heads)
        yield from _linear("v", m.key_heads * m.v_dim, m.hidden, 0, m.qkv_bias, m.key_heads)
    yield from _linear("out", m.hidden, m.heads * m.v_dim, 1, m.out_bias)
    if m.qk_norm != "none":
        for name, heads in (("q norm", m.heads), ("k norm", m.key_heads)):
            yield Param(name, (m.qk_dim * (heads if m.qk_norm == "layer" else 1),))
    if m.attention_sinks:
        yield Param("sinks", (m.heads,), 0)
    if m.index_heads:
        yield from _linear("index q", m.index_heads * m.index_dim, m.q_rank, None)
        yield from _linear("index k", m.index_dim, m.hidden, None)
        yield from _linear("index weights", m.index_heads, m.hidden, None)
        yield Param("index norm", (m.index_dim,))
        yield Param("index norm bias", (m.index_dim,))


def _mlp(m: Model, name: str, width: int, bias: bool) -> Iterator[Param]:
    for part in ("gate", "up") if m.gated else ("up",):
        yield from _linear(f"{name} {part}", width, m.hidden, 0, bias)
    yield from _linear(f"{name} down", m.hidden, width, 1, bias)


def _moe(m: Model) -> Iterator[Param]:
    yield from _linear("router", m.experts, m.hidden, None, m.router_bias)
    if m.shared_ffn:
        yield from _mlp(m, "shared", m.shared_ffn, m.mlp_bias)
    if m.shared_gate:
        yield Param("shared scale", (1, m.hidden))
    for p in _mlp(m, "expert", m.expert_ffn, m.expert_bias):
        yield Param(p.name, (m.experts, *p.shape), None if p.tp_dim is None else p.tp_dim + 1, p.matrix, routed=True)


def layer_params(model: Model, moe: bool) -> tuple[Param, ...]:
    norms = (Param(f"norm {i}", (model.hidden,)) for i in range(model.norms_per_layer))
    return (*_attention(model), *(_moe(model) if moe else _mlp(model, "mlp", model.ffn, model.mlp_bias)), *norms)


def embedding_params(model: Model) -> tuple[Param, ...]:
    return (Param("embedding", (model.vocab, model.hidden), 0),)


def head_params(model: Model, own_copy: bool) -> tuple[Param, ...]:
    """The final norm and, unless it is the embedding's own tensor, the output matrix."""
    norm = Param("final norm", (model.hidden,))
    return (norm, Param("head", (model.vocab, model.hidden), 0)) if own_copy else (norm,)


def mtp_params(model: Model) -> tuple[Param, ...]:
    """What a multi-token-prediction block adds to a layer. It shares the embedding and the head."""
    norms = (Param(f"mtp norm {i}", (model.hidden,)) for i in range(3))
    return (*_linear("mtp projection", model.hidden, 2 * model.hidden, 0), *norms)


def local(param: Param, job: Job) -> Param:
    """The part of a weight that one rank computes with, after expert and tensor parallelism."""
    shape = shard_shape(param.shape, 0, job.scenario.layout.ep) if param.routed else param.shape
    if param.tp_dim is not None:
        shape = shard_shape(shape, param.tp_dim, job.mesh.size(weight_axes(param.routed).tensor))
    return replace(param, shape=shape)


def shard_dim(param: Param, job: Job) -> int:
    """The dimension that FSDP cuts."""
    return int(param.routed and job.scenario.layout.expert_split == "rows")


def pads_expert_rows(job: Job) -> bool:
    """FSDP2 refuses this: it pads only dimension 0."""
    model, layout, width = job.scenario.model, job.scenario.layout, job.mesh.size("expert_shard")
    cut = model.experts and layout.sharding == "fsdp" and layout.expert_split == "rows"
    return bool(cut and (model.hidden % width or model.expert_ffn % (width * layout.etp)))


def stored_elements(param: Param, job: Job) -> int:
    """The elements of one rank's shard, with padding. ZeRO-1 cuts a flat buffer, so it pads next to nothing."""
    part, ranks = local(param, job), job.mesh.size(weight_axes(param.routed).shard)
    if job.scenario.layout.sharding == "fsdp":
        return shard_elements(part.shape, shard_dim(param, job), ranks)
    return shard_elements((part.elements,), 0, ranks)
