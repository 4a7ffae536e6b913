"""DeepSeek V4's attention. All heads share one tensor as key and value, and each query sees a short window of it.

Most layers also see a compressed cache, in which each entry is a learned, weighted mean of a run of tokens.
"""

from dataclasses import replace
from typing import ClassVar

from planner.mesh.shards import ceil_div
from planner.spec.dtypes import BF16, DTYPE_BYTES, FP32
from planner.spec.scenario import Training
from planner.workload.builder import OpBuilder
from planner.workload.documents import mean_over_tokens
from planner.workload.layers.attention import Attention, causal_keys
from planner.workload.layers.attention_core import (
    AttentionCore,
    KernelShape,
    cp_mode,
    gathered_beside,
    rotary,
)
from planner.workload.layers.base import EvenSplit
from planner.workload.layers.indexer import Indexer
from planner.workload.layers.mla import UP_PROJECTION
from planner.workload.ops import AttentionFamily, MemoryBoundKernel, Op
from planner.workload.params import COLUMN, ROW, Param, linear_params
from planner.workload.serving_builder import Batch, CacheDtype, ServingOpBuilder
from planner.workload.tensor_parallel import tp_collective

ROTATED_SHARE = 1 / 8  # of a head: 64 of 512 in both of DeepSeek's models


class WindowOnly(Attention):
    """A layer that compresses nothing."""

    curve = "mla"
    windowed = True
    kernel: ClassVar[AttentionFamily] = "banded"
    recompute_modules = (*Attention.recompute_modules, *UP_PROJECTION)

    @property
    def entries_per_token(self) -> float:
        """Of the compressed cache."""
        return 0

    def body_params(self) -> list[Param]:
        model = self.model
        groups_width = model.out_groups * model.out_rank
        params = [
            *linear_params("q down", model.q_rank, model.hidden),
            Param("q norm", (model.q_rank,)),
            *linear_params("q", model.heads * model.qk_dim, model.q_rank, COLUMN, heads=model.heads),
            *linear_params("kv down", model.qk_dim, model.hidden),
            Param("kv norm", (model.qk_dim,)),
            *linear_params("group out", groups_width, self._group_width, COLUMN, heads=model.out_groups),
            *linear_params("out", model.hidden, groups_width, ROW),
        ]
        return [*params, Param("sinks", (model.heads,), COLUMN)] if model.attention_sinks else params

    def even_splits(self) -> list[EvenSplit]:
        return [EvenSplit(("tp",), self.model.out_groups, "groups of heads")]

    def cached_width(self, tp: int) -> int:
        return self.model.qk_dim

    def body_ops(self, build: OpBuilder) -> list[Op]:
        shape = self._shape(build)
        queries = self._queries(build)
        if cp_mode(build) == "all-gather":
            queries = gathered_beside(build, build.tokens * shape.kv_width, beside=queries, saved=True)
        core = AttentionCore(build, shape, mean_over_tokens(build.training, self.mean_keys), regathers_kv=False)
        return [*self._keys(build), *queries, *self.selection_ops(build, shape), *core.ops(), *self._output(build)]

    def body_serve_ops(self, build: ServingOpBuilder) -> list[Op]:
        attention = self.cached_attention(build, self._shape(build))
        return [
            *self._keys(build),
            *self._queries(build),
            *self.selection_serve_ops(build.replicated()),
            attention,
            *self._output(build),
        ]

    def compressor_ops(self, build: OpBuilder) -> list[Op]:
        return []

    @property
    def _group_width(self) -> int:
        return self.model.heads * self.model.qk_dim // self.model.out_groups

    def _shape(self, build: OpBuilder) -> KernelShape:
        """Assumed of CP: it moves the compressed entries, and a window before each of a rank's two pieces.

        All-to-all CP has to bring every token.
        """
        model = self.model
        window_share = 1.0
        if cp_mode(build) in ("all-gather", "ring"):
            window_share = min(1.0, 2 * model.window * build.layout.cp / build.training.seq_len)
        moved_width = max(1, round(model.qk_dim * (window_share + self.entries_per_token)))
        heads = build.per_rank(model.heads)
        return KernelShape(heads, 1, model.qk_dim, model.qk_dim, moved_width, absorbed=True, kernel=self.kernel)

    def _keys(self, build: OpBuilder) -> list[Op]:
        """With sequence parallelism, each TP rank makes those of its own tokens, and gathers the rest."""
        width, tokens = self.model.qk_dim, build.residual_tokens
        ops = [
            build.linear("kv down", tokens, self.model.hidden, width),
            build.norm("kv norm", tokens * width, 0),
            rotary(build, tokens * width),
            *self.compressor_ops(build),
        ]
        if tokens < build.tokens:
            size = build.tokens * (1 + self.entries_per_token) * width * BF16
            gather, scatter = tp_collective("all_gather", size), tp_collective("reduce_scatter", size)
            ops.append(Op((gather,), (scatter,), output_bytes=size, saved_bytes=size * (1 - tokens / build.tokens)))
        return ops

    def _queries(self, build: OpBuilder) -> list[Op]:
        model = self.model
        width = build.per_rank(model.heads) * model.qk_dim
        return [
            build.linear("q down", build.residual_tokens, model.hidden, model.q_rank),
            build.norm("q norm", build.residual_tokens * model.q_rank, build.input_element_bytes),
            build.linear("q up", build.tokens, model.q_rank, width, "column", modules=UP_PROJECTION),
            build.norm("head norm", build.tokens * width, 0, UP_PROJECTION),
            rotary(build, build.tokens * width, UP_PROJECTION, _rotated_share(build)),
        ]

    def _output(self, build: OpBuilder) -> list[Op]:
        """The values were rotated with the keys, so the output is rotated back. The groups run as one GEMM."""
        model = self.model
        groups = build.per_rank(model.out_groups)
        width = groups * model.out_rank
        rotate_back = rotary(build, build.tokens * groups * self._group_width, moved_share=_rotated_share(build))
        by_group = build.linear("group out", build.tokens, self._group_width, width)
        other_groups = build.cast(build.tokens * (groups - 1) * self._group_width, build.dtype) if groups > 1 else ()
        return [
            replace(rotate_back, saved_bytes=0),  # the kernel has counted this copy
            replace(by_group, forward=(*other_groups, *by_group.forward)),
            build.linear("attention out", build.tokens, width, model.hidden, "row", saves_output=False),
        ]


def _rotated_share(build: OpBuilder) -> float:
    return ROTATED_SHARE if build.stack.habits.fused_kernels else 1.0


class Compressed(WindowOnly):
    """Each query also reads all of a heavily compressed cache."""

    overlap: ClassVar[int] = 1
    """How many entries each token goes into."""

    @property
    def compression(self) -> int:
        return self.model.heavy_compression

    @property
    def entries_per_token(self) -> float:
        return 1 / self.compression

    def entries_seen(self, span: float) -> float:
        """By the mean query of a causal span."""
        return causal_keys(span / self.compression)

    def mean_keys(self, span: float) -> float:
        return super().mean_keys(span) + self.entries_seen(span)

    def body_params(self) -> list[Param]:
        return [*super().body_params(), *self.compressor_params("compress", self.model.qk_dim)]

    def compressor_params(self, name: str, entry_width: int) -> list[Param]:
        width = self.overlap * entry_width
        return [
            *linear_params(f"{name} values", width, self.model.hidden),
            *linear_params(f"{name} scores", width, self.model.hidden),
            Param(f"{name} position bias", (self.compression, width)),
            Param(f"{name} norm", (entry_width,)),
        ]

    def compressor_ops(self, build: OpBuilder) -> list[Op]:
        tokens, width = build.residual_tokens, self.model.qk_dim
        project = build.linear("compress", tokens, self.model.hidden, 2 * self.overlap * width)
        return [project, self.pooling(tokens, width)]

    def pooling(self, tokens: float, entry_width: int) -> Op:
        """A softmax over each run's scores, the weighted mean of its values, and that entry's norm and rotation."""
        read_bytes = tokens * 2 * self.overlap * entry_width * BF16
        entry_bytes = tokens / self.compression * entry_width * BF16
        forward = MemoryBoundKernel("compress", read_bytes + 3 * entry_bytes, launches=3)
        backward = replace(forward, bytes=2 * read_bytes + 3 * entry_bytes)
        return Op((forward,), (backward,), output_bytes=entry_bytes, saved_bytes=2 * entry_bytes)

    def cache_bytes(self, tokens: int, dtype: CacheDtype, tp: int) -> int:
        return super().cache_bytes(tokens, dtype, tp) + self.compressed_bytes(tokens, self.model.qk_dim, dtype)

    def compressed_bytes(self, tokens: int, entry_width: int, dtype: CacheDtype) -> int:
        """The entries, and in FP32 the values and scores of the tokens that wait to be compressed."""
        waiting_bytes = self.overlap * self.compression * 2 * self.overlap * entry_width * FP32
        return ceil_div(tokens, self.compression) * entry_width * DTYPE_BYTES[dtype] + waiting_bytes

    def tokens_read(self, batch: Batch) -> float:
        new_tokens = batch.tokens / batch.sequences
        window = min(batch.context, self.model.window + new_tokens)
        entries = min(batch.context / self.compression, self.most_entries_read(new_tokens))
        return batch.sequences * (window + entries)

    def most_entries_read(self, queries: float) -> float:
        return float("inf")


class SparseCompressed(Compressed):
    """An indexer, which has a compressed cache of its own, picks the entries that a query reads."""

    kernel = "picked"
    overlap = 2

    @property
    def compression(self) -> int:
        return self.model.sparse_compression

    @property
    def indexer(self) -> Indexer:
        return Indexer(self.model, self.compression)

    def entries_seen(self, span: float) -> float:
        return causal_keys(span / self.compression, self.model.index_top_k)

    def most_entries_read(self, queries: float) -> float:
        return queries * self.model.index_top_k

    def body_params(self) -> list[Param]:
        model = self.model
        return [
            *super().body_params(),
            *self.compressor_params("index", model.index_dim),
            *linear_params("index q", model.index_heads * model.index_dim, model.q_rank),
            *linear_params("index weights", model.index_heads, model.hidden),
        ]

    def flops_per_token(self, training: Training) -> float:
        return super().flops_per_token(training) + self.indexer.flops_per_token(training)

    def cache_bytes(self, tokens: int, dtype: CacheDtype, tp: int) -> int:
        return super().cache_bytes(tokens, dtype, tp) + self.compressed_bytes(tokens, self.model.index_dim, dtype)

    def selection_ops(self, build: OpBuilder, shape: KernelShape) -> list[Op]:
        return [*self._indexer_inputs(build), self.indexer.pick(build, shape)]

    def selection_serve_ops(self, build: ServingOpBuilder) -> list[Op]:
        return [*self._indexer_inputs(build), self.indexer.serve_pick(build)]

    def _indexer_inputs(self, build: OpBuilder) -> list[Op]:
        width = self.model.index_dim
        return [
            *self.indexer.projections(build, 2 * self.overlap * width),
            self.pooling(build.tokens / build.tp, width),
        ]
