"""DeepSeek's sparse attention (DSA): MLA in which a light indexer picks the keys that each query attends to."""

from dataclasses import replace

from planner.spec.dtypes import DTYPE_BYTES, FP32
from planner.spec.scenario import Training
from planner.workload.builder import OpBuilder
from planner.workload.layers.attention import causal_keys, document_span
from planner.workload.layers.attention_core import cp_gather
from planner.workload.layers.mla import Mla
from planner.workload.ops import FusedAttention, MemoryBoundKernel, Op
from planner.workload.params import Param, linear_params
from planner.workload.serving_builder import Batch, CacheDtype, ServingOpBuilder

INDEX_BYTES = 4  # of the position of one chosen key


class SparseMla(Mla):
    """The indexer scores every earlier key to choose some, and learns only from those that it chose."""

    always_absorbed = True  # the heads share the chosen latents

    def body_params(self) -> list[Param]:
        model = self.model
        return [
            *super().body_params(),
            *linear_params("index q", model.index_heads * model.index_dim, model.q_rank),
            *linear_params("index k", model.index_dim, model.hidden),
            *linear_params("index weights", model.index_heads, model.hidden),
            Param("index norm", (model.index_dim,)),
            Param("index norm bias", (model.index_dim,)),
        ]

    def key_limits(self) -> list[int]:
        return [self.model.index_top_k]

    def flops_per_token(self, training: Training) -> float:
        span = document_span(training)
        scored, chosen = causal_keys(span), self.mean_keys(span)
        indexer = self.model.index_heads * self.model.index_dim * (2 * scored + 4 * chosen)
        return super().flops_per_token(training) + indexer

    def cache_bytes(self, tokens: int, dtype: CacheDtype, tp: int) -> int:
        """Any token may be chosen, so all are kept, each with the indexer's key."""
        index_bytes = self.cached_tokens(tokens) * self.model.index_dim * DTYPE_BYTES[dtype]
        return super().cache_bytes(tokens, dtype, tp) + index_bytes

    def tokens_read(self, batch: Batch) -> float:
        """Each query reads the tokens that were chosen for it."""
        new_tokens = batch.tokens / batch.sequences
        return batch.sequences * min(batch.context, self.served_keys(batch) * new_tokens)

    def selection_ops(self, build: OpBuilder) -> list[Op]:
        span = document_span(build.training)
        scores = self._scores(build, causal_keys(span))
        chosen_bytes = INDEX_BYTES * build.tokens * min(self.model.index_top_k, span)
        choose = Op(
            forward=(cp_gather(build, build.tokens * self.model.index_dim), scores, self._top_k(build, scores)),
            backward=(replace(scores, keys=self.mean_keys(span), backward=True),),
            output_bytes=chosen_bytes,
            saved_bytes=chosen_bytes,
            role="always saved",
        )
        return [*self._indexer_projections(build), choose]

    def selection_serve_ops(self, build: ServingOpBuilder) -> list[Op]:
        batch = build.batch
        mean_position = round(batch.start + batch.end) / 2
        cache_bytes = batch.sequences * batch.context * self.model.index_dim * DTYPE_BYTES[build.cache_dtype]
        scores = replace(self._scores(build, mean_position), cache_bytes=cache_bytes, decoding=batch.decoding)
        return [*self._indexer_projections(build), Op((scores, self._top_k(build, scores)))]

    def _indexer_projections(self, build: OpBuilder) -> list[Op]:
        """TP does not cut the indexer's heads: each rank takes a share of the tokens."""
        model, tokens = self.model, build.tokens / build.tp
        return [
            build.linear("indexer q", tokens, model.q_rank, model.index_heads * model.index_dim),
            build.linear("indexer k", tokens, model.hidden, model.index_dim + model.index_heads),
        ]

    def _scores(self, build: OpBuilder, keys: float) -> FusedAttention:
        queries = build.tokens / build.tp * self.model.index_heads
        return FusedAttention("indexer", queries, keys, qk_dim=self.model.index_dim, v_dim=0, dtype="bf16")

    def _top_k(self, build: OpBuilder, scores: FusedAttention) -> MemoryBoundKernel:
        """The scores, summed over the indexer's heads, are written and read in FP32."""
        return MemoryBoundKernel(
            "indexer top-k", 2 * FP32 * (build.tokens / build.tp) * scores.keys, "copy", launches=2
        )


class WindowedSparseMla(SparseMla):
    windowed = True
