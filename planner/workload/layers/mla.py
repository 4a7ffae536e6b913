"""Multi-head latent attention (MLA): keys and values are expanded from one narrow latent for each token."""

from typing import ClassVar

from planner.workload.builder import OpBuilder
from planner.workload.documents import mean_over_tokens
from planner.workload.layers.attention import Attention
from planner.workload.layers.attention_core import (
    AttentionCore,
    KernelShape,
    cp_mode,
    gathered_beside,
    gathered_kv,
    regathers_kv,
    rotary,
)
from planner.workload.ops import Op
from planner.workload.params import COLUMN, Param, linear_params
from planner.workload.serving_builder import ServingOpBuilder

UP_PROJECTION = ("mla_up_proj",)


class Mla(Attention):
    curve = "mla"
    recompute_modules = (*Attention.recompute_modules, *UP_PROJECTION)
    always_absorbed: ClassVar[bool] = False
    """Whether the heads attend to the latent itself even in training and prefill."""

    @property
    def latent_width(self) -> int:
        """The latent, with the rotary part of the key that all heads share."""
        return self.model.kv_rank + self.model.rope_dim

    @property
    def expanded_head_width(self) -> int:
        """What the up-projection makes of the latent for one head: a key without its rotary part, and a value."""
        return self.model.nope_dim + self.model.v_dim

    def body_params(self) -> list[Param]:
        model = self.model
        params = []
        if model.q_rank:
            params += linear_params("q down", model.q_rank, model.hidden, bias=model.qkv_bias)
            params.append(Param("q norm", (model.q_rank,)))
        params += linear_params(
            "q", model.heads * model.qk_dim, model.q_rank or model.hidden, COLUMN, heads=model.heads
        )
        params += linear_params("kv down", self.latent_width, model.hidden, bias=model.qkv_bias)
        params.append(Param("kv norm", (model.kv_rank,)))
        params += linear_params(
            "kv up", model.heads * self.expanded_head_width, model.kv_rank, COLUMN, heads=model.heads
        )
        return params + self.output_params()

    def body_ops(self, build: OpBuilder) -> list[Op]:
        shape = self._shape(build, self.always_absorbed)
        gathers_latents = _gathers_latents(build, shape)
        keys = mean_over_tokens(build.training, self.mean_keys)
        core = AttentionCore(build, shape, keys, regathers_kv(build) and not gathers_latents)
        return [
            *self._projections(build, shape),
            *([] if gathers_latents else gathered_kv(build, shape)),
            *self.selection_ops(build, shape),
            *core.ops(),
            *self.output_ops(build),
        ]

    def body_serve_ops(self, build: ServingOpBuilder) -> list[Op]:
        """It either expands the cached latents for every head, or absorbs that into the queries: whichever is less."""
        batch = build.batch
        earlier_tokens = max(0.0, self.tokens_read(batch) - batch.tokens)
        absorbed = self.always_absorbed or batch.decoding or self._absorbing_is_cheaper(build, earlier_tokens)
        shape = self._shape(build, absorbed)
        ops = [*self._projections(build, shape), *self.selection_serve_ops(build.replicated())]
        if not absorbed and earlier_tokens >= 1:
            ops.append(
                build.linear("kv up", earlier_tokens, self.model.kv_rank, shape.heads * self.expanded_head_width)
            )
        return [*ops, self.cached_attention(build, shape), *self.output_ops(build)]

    def cached_width(self, tp: int) -> int:
        """Every head reads the latent, so every TP rank keeps all of it."""
        return self.latent_width

    def _absorbing_is_cheaper(self, build: ServingOpBuilder, earlier_tokens: float) -> bool:
        """Compare, for one head, the wider kernel with the expansion of the tokens that were cached earlier."""
        model, batch = self.model, build.batch
        extra_width = self.latent_width + model.kv_rank - model.qk_dim - model.v_dim
        absorbing = batch.tokens * self.served_keys(batch) * extra_width
        expanding = earlier_tokens * model.kv_rank * self.expanded_head_width
        return absorbing < expanding

    def _shape(self, build: OpBuilder, absorbed: bool) -> KernelShape:
        model = self.model
        heads = build.per_rank(model.heads)
        if absorbed:
            width = self.latent_width
            return KernelShape(heads, heads, width, model.kv_rank, width, absorbed=True, kernel=self.kernel)
        return KernelShape(heads, heads, model.qk_dim, model.v_dim, kv_width=heads * (model.qk_dim + model.v_dim))

    def _projections(self, build: OpBuilder, shape: KernelShape) -> list[Op]:
        """Latents that CP gathers travel behind the query's projections, and every rank expands them all."""
        model = self.model
        ops = [
            build.linear("kv down", build.residual_tokens, model.hidden, self.latent_width),
            build.norm("kv norm", build.residual_tokens * model.kv_rank, build.input_element_bytes),
        ]
        key_tokens = build.tokens
        if _gathers_latents(build, shape):
            latents = build.residual_tokens * self.latent_width
            ops += gathered_beside(build, latents, beside=self._query_projections(build), saved=True)
            if not shape.absorbed:
                key_tokens *= build.layout.cp
        else:
            ops += self._query_projections(build)
        up_width = shape.heads * self.expanded_head_width
        made_width = shape.kv_width
        if shape.absorbed:  # the queries are made again, as wide as the latent
            made_width += shape.heads * shape.qk_dim
        return [
            *ops,
            build.linear(
                "kv up", key_tokens, model.kv_rank, up_width, "column", modules=UP_PROJECTION, saves_output=False
            ),
            rotary(build, key_tokens * made_width, UP_PROJECTION),
        ]

    def _query_projections(self, build: OpBuilder) -> list[Op]:
        model = self.model
        ops = []
        if model.attention_gate:
            ops.append(build.linear("z", build.tokens, model.hidden, self.gate_width(build), "column"))
        if model.q_rank:
            ops.append(build.linear("q down", build.residual_tokens, model.hidden, model.q_rank))
            ops.append(build.norm("q norm", build.residual_tokens * model.q_rank, build.input_element_bytes))
        in_width = model.q_rank or model.hidden
        q_width = build.per_rank(model.heads) * model.qk_dim
        in_place = build.stack.habits.fused_kernels
        return [
            *ops,
            build.linear("q up", build.tokens, in_width, q_width, "column", modules=UP_PROJECTION, saves_output=False),
            rotary(build, build.tokens * q_width, UP_PROJECTION, model.rope_dim / model.qk_dim if in_place else 1.0),
        ]


def _gathers_latents(build: OpBuilder, shape: KernelShape) -> bool:
    """Whether CP all-gathers the latents. For an absorbed kernel they are the keys and values, in any framework."""
    return cp_mode(build) == "all-gather" and (shape.absorbed or build.stack.habits.gathers_mla_latents)


class WindowedMla(Mla):
    windowed = True
