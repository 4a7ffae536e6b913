"""The embedding table, and what a multi-token-prediction (MTP) block adds before its own decoder block."""

from planner.spec.dtypes import BF16
from planner.workload.builder import OpBuilder
from planner.workload.layers.base import Layer
from planner.workload.ops import Instructions, MemoryBoundKernel, Op
from planner.workload.params import COLUMN, Param, linear_params
from planner.workload.tensor_parallel import tp_collective


class Embedding(Layer):
    """The table of token embeddings, whose vocabulary TP cuts."""

    def params(self) -> list[Param]:
        return [Param("embedding", (self.model.vocab, self.model.hidden), COLUMN)]

    def ops(self, build: OpBuilder) -> list[Op]:
        return [_lookup(build)]


class EmbeddingCopy(Embedding):
    """The last pipeline stage's own table, in which its MTP blocks look tokens up."""

    def ops(self, build: OpBuilder) -> list[Op]:
        return []


class MtpProjection(Layer):
    """Joins the next token's embedding to the hidden state. MTP shares the model's embedding and head."""

    def params(self) -> list[Param]:
        hidden = self.model.hidden
        norms = [Param(f"mtp norm {index}", (hidden,)) for index in range(3)]
        return linear_params("mtp projection", hidden, 2 * hidden, COLUMN) + norms

    def ops(self, build: OpBuilder) -> list[Op]:
        hidden = self.model.hidden
        norm = build.residual_norm(build.input_element_bytes)
        projection = build.linear("mtp projection", build.tokens, 2 * hidden, build.per_rank(hidden), "column")
        return [_lookup(build), norm, norm, projection]


def _lookup(build: OpBuilder) -> Op:
    """Under TP each rank looks up its own part of the vocabulary, and the parts are added."""
    model = build.model
    size = build.tokens * model.hidden * BF16
    table_bytes = build.per_rank(model.vocab) * model.hidden * BF16
    forward: Instructions = (MemoryBoundKernel("embedding", 2 * size, "copy"),)
    backward: Instructions = (MemoryBoundKernel("embedding", 2 * size + table_bytes, "copy", launches=4),)
    if build.tp > 1 and build.layout.sequence_parallel:
        forward = (*forward, tp_collective("reduce_scatter", size))
        backward = (tp_collective("all_gather", size), *backward)
    elif build.tp > 1:
        forward = (*forward, tp_collective("all_reduce", size))
    return Op(forward, backward, output_bytes=build.residual_bytes)
