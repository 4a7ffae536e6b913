"""The indexer of sparse attention, which scores every earlier key to pick some, and the loss that it learns from."""

from dataclasses import dataclass, replace

from planner.spec.dtypes import DTYPE_BYTES, FP32
from planner.spec.model import Model
from planner.spec.scenario import Training
from planner.workload.builder import OpBuilder
from planner.workload.documents import document_span, mean_over_tokens
from planner.workload.layers.attention import causal_keys
from planner.workload.layers.attention_core import KernelShape, cp_gather
from planner.workload.ops import FusedAttention, Instructions, MemoryBoundKernel, Op
from planner.workload.serving_builder import ServingOpBuilder
from planner.workload.tensor_parallel import tp_collective

INDEX_BYTES = 4  # of the position of one picked key


@dataclass(frozen=True)
class Indexer:
    """TP does not cut its heads: each rank takes a share of the tokens."""

    model: Model
    compression: int = 1  # tokens for each key

    def flops_per_token(self, training: Training) -> float:
        """Its scores, and their gradients. Making the loss's target repeats attention's work, so it is not counted."""
        width = self.model.index_heads * self.model.index_dim
        return width * (2 * self._scored_keys(training) + 4 * self._keys_in_loss(training))

    def projections(self, build: OpBuilder, key_width: int) -> list[Op]:
        """Its queries; and `key_width` for its keys, with a weight for each head."""
        model, tokens = self.model, build.tokens / build.tp
        ops = [
            build.linear("indexer q", tokens, model.q_rank, model.index_heads * model.index_dim),
            build.linear("indexer k", tokens, model.hidden, key_width + model.index_heads),
        ]
        if self._keys_in_loss(build.training):
            return ops
        return [replace(op, backward=(), saved_bytes=0) for op in ops]

    def pick(self, build: OpBuilder, attention: KernelShape) -> Op:
        model, training = self.model, build.training
        scores = self._scores(build, self._scored_keys(training))
        gather = cp_gather(build, build.tokens / self.compression * model.index_dim)
        # Every token has as many slots, however short its document.
        picked_bytes = INDEX_BYTES * build.tokens * min(model.index_top_k, training.seq_len / self.compression)
        keys = self._keys_in_loss(training)
        return Op(
            forward=(gather, scores, self._top_k(build, scores)),
            backward=self._loss(build, attention, keys) if keys else (),
            output_bytes=picked_bytes,
            saved_bytes=picked_bytes,
            role="always saved",
            workspace_bytes=FP32 * build.tokens * keys,
            handed_on_bytes=picked_bytes if "S" in model.index_pattern else 0,
        )

    def serve_pick(self, build: ServingOpBuilder) -> Op:
        batch = build.batch
        keys = round(batch.start + batch.end) / 2 / self.compression
        cached_keys = batch.sequences * batch.context / self.compression
        cache_bytes = cached_keys * self.model.index_dim * DTYPE_BYTES[build.cache_dtype]
        scores = replace(self._scores(build, keys), cache_bytes=cache_bytes, decoding=batch.decoding)
        return Op((scores, self._top_k(build, scores)))

    def _loss(self, build: OpBuilder, attention: KernelShape, keys: float) -> Instructions:
        """The indexer learns attention's own weights, summed over all heads, which a fused kernel does not keep.

        So attention's scores are made again, and TP's ranks add theirs up.
        """
        queries = build.tokens * attention.heads
        target = FusedAttention("indexer loss", queries, keys, attention.qk_dim, v_dim=0, dtype="bf16")
        if build.training.indexer_loss == "sparse":
            target = replace(target, kernel="picked", heads=attention.heads)
        target_bytes = FP32 * build.tokens * keys
        divergence = MemoryBoundKernel("indexer loss", 3 * target_bytes / build.tp, launches=2)
        gradient = replace(self._scores(build, keys), backward=True)
        return (target, tp_collective("reduce_scatter", target_bytes), divergence, gradient)

    def _scored_keys(self, training: Training) -> float:
        return causal_keys(document_span(training) / self.compression)

    def _keys_in_loss(self, training: Training) -> float:
        """With LoRA the indexer is frozen."""
        if training.indexer_loss == "none" or training.lora_rank:
            return 0
        limit = self.model.index_top_k if training.indexer_loss == "sparse" else 0
        return mean_over_tokens(training, lambda length: causal_keys(length / self.compression, limit))

    def _scores(self, build: OpBuilder, keys: float) -> FusedAttention:
        queries = build.tokens / build.tp * self.model.index_heads
        return FusedAttention("indexer", queries, keys, self.model.index_dim, v_dim=0, dtype="bf16", kernel="indexer")

    def _top_k(self, build: OpBuilder, scores: FusedAttention) -> MemoryBoundKernel:
        """The scores, summed over the indexer's heads, are written and read in FP32."""
        return MemoryBoundKernel("indexer top-k", 2 * FP32 * build.tokens / build.tp * scores.keys, "copy", launches=2)
