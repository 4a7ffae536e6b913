"""Grouped-query attention (GQA). Multi-head attention is the case with a key head for each query head."""

from dataclasses import replace

from planner.mesh.shards import ceil_div
from planner.spec.dtypes import BF16
from planner.workload.builder import OpBuilder
from planner.workload.documents import mean_over_tokens
from planner.workload.layers.attention import Attention
from planner.workload.layers.attention_core import (
    AttentionCore,
    KernelShape,
    gathered_kv,
    regathers_kv,
    rotary,
    saved_qkv_element_bytes,
)
from planner.workload.ops import Op
from planner.workload.params import COLUMN, Param, linear_params
from planner.workload.serving_builder import ServingOpBuilder


class Gqa(Attention):
    curve = "gqa"

    def body_params(self) -> list[Param]:
        model = self.model
        projections = (
            ("q", model.heads, model.qk_dim),
            ("k", model.key_heads, model.qk_dim),
            ("v", model.key_heads, model.v_dim),
        )
        params = []
        for name, heads, head_dim in projections:
            params += linear_params(name, heads * head_dim, model.hidden, COLUMN, model.qkv_bias, heads)
        params += self.output_params()
        if model.qk_norm != "none":
            for name, heads, head_dim in projections[:2]:
                width = heads * head_dim if model.qk_norm == "layer" else head_dim
                params.append(Param(f"{name} norm", (width,)))
        return params

    def body_ops(self, build: OpBuilder) -> list[Op]:
        shape = self._shape(build)
        ops = [*self._projections(build, shape), *gathered_kv(build, shape)]
        core = AttentionCore(build, shape, mean_over_tokens(build.training, self.mean_keys), regathers_kv(build))
        return [*ops, *core.ops(), *self.output_ops(build)]

    def body_serve_ops(self, build: ServingOpBuilder) -> list[Op]:
        shape = self._shape(build)
        return [*self._projections(build, shape), self.cached_attention(build, shape), *self.output_ops(build)]

    def cached_width(self, tp: int) -> int:
        """A key head is never cut, so with more TP ranks than key heads some are kept twice."""
        return ceil_div(self.model.key_heads, tp) * (self.model.qk_dim + self.model.v_dim)

    def _shape(self, build: OpBuilder) -> KernelShape:
        model = self.model
        heads, key_heads = build.per_rank(model.heads), build.per_rank(model.key_heads)
        return KernelShape(heads, key_heads, model.qk_dim, model.v_dim, kv_width=self.cached_width(build.tp))

    def _projections(self, build: OpBuilder, shape: KernelShape) -> list[Op]:
        """One GEMM for queries, keys, values and any gate, and then the norm and rotary embeddings of the first two."""
        q_width = shape.heads * shape.qk_dim
        k_width = shape.key_heads * shape.qk_dim
        v_width = shape.key_heads * shape.v_dim
        qk_elements = build.tokens * (q_width + k_width)
        widths = (q_width + self.gate_width(build), k_width, v_width)
        qkv = build.linear("qkv", build.tokens, self.model.hidden, sum(widths), "column")
        v_spared_bytes = build.tokens * v_width * (BF16 - saved_qkv_element_bytes(build))
        qkv = replace(qkv, saved_bytes=qkv.saved_bytes - v_spared_bytes, matmul_widths=widths)
        if self.model.qk_norm == "none":  # then only the rotated queries and keys are needed later
            return [replace(qkv, saved_bytes=qkv.saved_bytes - qk_elements * BF16), rotary(build, qk_elements)]
        return [qkv, build.norm("qk norm", qk_elements, 0), rotary(build, qk_elements)]


class WindowedGqa(Gqa):
    windowed = True
