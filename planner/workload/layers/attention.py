"""What every kind of softmax attention shares: windows, the output projection, FLOPs and the KV cache."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

from planner.spec.dtypes import BF16, DTYPE_BYTES
from planner.spec.scenario import Training
from planner.workload.builder import OpBuilder
from planner.workload.documents import mean_over_tokens
from planner.workload.layers.attention_core import KernelShape
from planner.workload.layers.base import FLOPS_PER_WEIGHT, EvenSplit, Mixer
from planner.workload.ops import AttentionFamily, FusedAttention, MemoryBoundKernel, Op
from planner.workload.params import COLUMN, ROW, Param, linear_params
from planner.workload.serving_builder import Batch, CacheDtype, ServingOpBuilder


def causal_keys(span: float, limit: float = 0) -> float:
    """The keys that a query sees on average in a causal span, if it may see at most `limit`. 0 is no limit."""
    if 0 < limit < span:
        return limit - limit**2 / (2 * span)
    return span / 2


class Attention(Mixer):
    """A subclass states its projections, and puts them before the kernel and `output_ops`."""

    axes = ("cp",)
    recompute_modules: ClassVar[tuple[str, ...]] = ("layernorm", "attention")
    windowed: ClassVar[bool] = False
    kernel: ClassVar[AttentionFamily] = "dense"
    curve: ClassVar[str]
    """Which of a system's attention curves it follows: `gqa` or `mla`."""

    @abstractmethod
    def cached_width(self, tp: int) -> int:
        """The elements of keys and values that one TP rank caches for a token."""

    def even_splits(self) -> list[EvenSplit]:
        return [EvenSplit(("tp",), self.model.heads, "heads")]

    def flops_per_token(self, training: Training) -> float:
        model = self.model
        keys = mean_over_tokens(training, self.mean_keys)
        return super().flops_per_token(training) + FLOPS_PER_WEIGHT * model.heads * keys * (model.qk_dim + model.v_dim)

    def cache_bytes(self, tokens: int, dtype: CacheDtype, tp: int) -> int:
        return self.cached_tokens(tokens) * self.cached_width(tp) * DTYPE_BYTES[dtype]

    def cached_tokens(self, tokens: int) -> int:
        return min(tokens, self.model.window) if self.windowed else tokens

    def mean_keys(self, span: float) -> float:
        """The keys that a query attends to, on average over a causal span."""
        limits = self.key_limits()
        if self.windowed and self.model.window_kind == "chunked":
            span = min(span, self.model.window)
        elif self.windowed:
            limits.append(self.model.window)
        return causal_keys(span, min(limits, default=0))

    def key_limits(self) -> list[int]:
        """Any caps on the keys that a query sees, beside the window."""
        return []

    def selection_ops(self, build: OpBuilder, shape: KernelShape) -> list[Op]:
        """What picks the keys that a query attends to. Dense attention has nothing to pick."""
        return []

    def selection_serve_ops(self, build: ServingOpBuilder) -> list[Op]:
        return []

    def output_params(self) -> list[Param]:
        model = self.model
        params = linear_params("out", model.hidden, model.heads * model.v_dim, ROW, model.out_bias)
        if model.attention_gate:
            params += linear_params("z", model.heads * model.v_dim, model.hidden, COLUMN, model.qkv_bias, model.heads)
        if model.attention_sinks:
            params.append(Param("sinks", (model.heads,), COLUMN))
        return params

    def gate_width(self, build: OpBuilder) -> int:
        """What one rank has to project from the layer's input to gate the output, if the model does."""
        return build.per_rank(self.model.heads) * self.model.v_dim if self.model.attention_gate else 0

    def output_ops(self, build: OpBuilder) -> list[Op]:
        """The gate, if there is one, and the output projection."""
        width = build.per_rank(self.model.heads) * self.model.v_dim
        projection = build.linear("attention out", build.tokens, width, self.model.hidden, "row", saves_output=False)
        if not self.model.attention_gate:
            return [projection]
        size = build.tokens * width * BF16
        gate = MemoryBoundKernel("attention gate", 3 * size)
        saved_bytes = size if build.input_element_bytes == BF16 else 0  # the kernel counts a quantised copy
        return [Op((gate,), (replace(gate, bytes=5 * size),), size, saved_bytes), projection]

    # Serving

    def served_keys(self, batch: Batch) -> float:
        """The keys that a query attends to, on average over the positions of the batch's tokens."""
        pairs_before = batch.start * self.mean_keys(batch.start)
        pairs_after = batch.end * self.mean_keys(batch.end)
        return (pairs_after - pairs_before) / (batch.end - batch.start)

    def tokens_read(self, batch: Batch) -> float:
        """The cached tokens that a step reads, over all its sequences."""
        if not self.windowed:
            return batch.sequences * batch.context
        new_tokens = batch.tokens / batch.sequences
        return batch.sequences * min(batch.context, self.served_keys(batch) + new_tokens)

    def cached_attention(self, build: ServingOpBuilder, shape: KernelShape) -> Op:
        """The kernel of a serving step. It runs in FP8 if the cache is FP8 and the system has such a kernel."""
        batch = build.batch
        has_fp8_kernel = f"fp8-{self.curve}-forward" in build.scenario.system.curves.attention
        kernel = FusedAttention(
            "attention",
            queries=build.query_rows(shape.heads, shares_keys=shape.absorbed and self.kernel == "dense"),
            keys=self.served_keys(batch),
            qk_dim=shape.qk_dim,
            v_dim=shape.v_dim,
            dtype="fp8" if build.cache_dtype == "fp8" and has_fp8_kernel else "bf16",
            cache_bytes=self.tokens_read(batch) * self.cached_width(build.tp) * DTYPE_BYTES[build.cache_dtype],
            decoding=batch.decoding,
        )
        if self.kernel != "dense":
            kernel = replace(kernel, dtype="bf16", kernel=self.kernel, heads=shape.heads)
        return Op((kernel,))
