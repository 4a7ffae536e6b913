"""DeepSeek's sparse attention (DSA): MLA in which a light indexer picks the keys that each query attends to."""

from planner.spec.dtypes import DTYPE_BYTES
from planner.spec.scenario import Training
from planner.workload.builder import OpBuilder
from planner.workload.layers.attention_core import KernelShape
from planner.workload.layers.indexer import Indexer
from planner.workload.layers.mla import Mla
from planner.workload.ops import Op
from planner.workload.params import Param, linear_params
from planner.workload.serving_builder import Batch, CacheDtype, ServingOpBuilder


class SharedIndexMla(Mla):
    """It attends to the keys that an earlier layer's indexer picked. Any token may be picked, so all are cached."""

    always_absorbed = True  # the heads share the picked latents
    kernel = "picked"

    def key_limits(self) -> list[int]:
        return [self.model.index_top_k]

    def tokens_read(self, batch: Batch) -> float:
        """Each query reads the tokens that were picked for it."""
        new_tokens = batch.tokens / batch.sequences
        return batch.sequences * min(batch.context, self.served_keys(batch) * new_tokens)


class SparseMla(SharedIndexMla):
    """It has an indexer of its own."""

    @property
    def indexer(self) -> Indexer:
        return Indexer(self.model)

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

    def flops_per_token(self, training: Training) -> float:
        return super().flops_per_token(training) + self.indexer.flops_per_token(training)

    def cache_bytes(self, tokens: int, dtype: CacheDtype, tp: int) -> int:
        index_bytes = self.cached_tokens(tokens) * self.model.index_dim * DTYPE_BYTES[dtype]
        return super().cache_bytes(tokens, dtype, tp) + index_bytes

    def selection_ops(self, build: OpBuilder, shape: KernelShape) -> list[Op]:
        return [*self.indexer.projections(build, self.model.index_dim), self.indexer.pick(build, shape)]

    def selection_serve_ops(self, build: ServingOpBuilder) -> list[Op]:
        return [*self.indexer.projections(build, self.model.index_dim), self.indexer.serve_pick(build)]


class WindowedSparseMla(SparseMla):
    windowed = True


class WindowedSharedIndexMla(SharedIndexMla):
    windowed = True
