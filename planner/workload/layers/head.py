"""The final norm and the output head, with the loss in training and sampling in serving. The head stays in BF16."""

import math
from dataclasses import replace

from planner.spec.dtypes import BF16, FP32
from planner.spec.scenario import Training
from planner.workload.builder import OpBuilder
from planner.workload.layers.base import FLOPS_PER_WEIGHT, Layer
from planner.workload.layers.residual import residual_of
from planner.workload.ops import Instructions, MemoryBoundKernel, Op, token_slice
from planner.workload.params import COLUMN, Param
from planner.workload.serving_builder import ServingOpBuilder
from planner.workload.tensor_parallel import tp_collective


class Head(Layer):
    """In training it runs once for the model, and once more for each MTP block."""

    def params(self) -> list[Param]:
        model = self.model
        matrix = Param("head", (model.vocab, model.hidden), COLUMN, tied=model.tied_embeddings)
        return [Param("final norm", (model.hidden,)), matrix, *residual_of(model).params(writes=False)]

    def ops(self, build: OpBuilder) -> list[Op]:
        norm = build.norm("norm", build.residual_bytes / BF16, BF16)
        read = residual_of(self.model).read(build, writes=False)
        return [*read, norm, self._loss(build)] * (1 + build.training.mtp_layers)

    def serve_ops(self, build: ServingOpBuilder) -> list[Op]:
        model, rows = self.model, build.batch.logits
        head = build.linear("head", rows, model.hidden, build.per_rank(model.vocab), dtype="bf16")
        logit_bytes = rows * model.vocab * BF16
        sample = MemoryBoundKernel("sample", logit_bytes, "loss", launches=4)
        read = residual_of(model).read(build, writes=False)
        return [*read, build.residual_norm(0), head, Op((tp_collective("all_gather", logit_bytes), sample))]

    def flops_per_token(self, training: Training) -> float:
        return FLOPS_PER_WEIGHT * (1 + training.mtp_layers) * self.model.vocab * self.model.hidden

    def _loss(self, build: OpBuilder) -> Op:
        """The head's GEMM and the cross-entropy."""
        stack = build.stack
        vocab = build.per_rank(self.model.vocab)
        logits = build.tokens * vocab
        head = build.linear("head", build.tokens, self.model.hidden, vocab, "column", saves_output=False, dtype="bf16")
        loss = MemoryBoundKernel("loss", logits * BF16, "loss", launches=4)
        forward = (*head.forward, loss)
        backward = (replace(loss, bytes=2 * loss.bytes), *head.backward)
        bytes_per_logit = stack.tuning.fused_loss_bytes if stack.loss == "fused" else stack.tuning.full_loss_bytes
        peak_bytes = logits * bytes_per_logit
        if stack.loss == "chunked":
            return self._in_chunks(build, (*forward, *backward), peak_bytes)
        return Op(forward, backward, saved_bytes=peak_bytes / 2, workspace_bytes=peak_bytes / 2)

    def _in_chunks(self, build: OpBuilder, both_passes: Instructions, peak_bytes: float) -> Op:
        """A chunked loss runs forward and backward on a slice of the tokens at a time, and drops those logits."""
        chunks = _loss_chunks(build)
        # Under FSDP there is no gradient buffer yet, so the head's gradient is added up over the chunks in FP32.
        adds_up = build.fsdp and not build.frozen
        gradient_bytes = FP32 * build.per_rank(self.model.vocab) * self.model.hidden if adds_up else 0
        accumulate = MemoryBoundKernel("head gradient", 2.5 * gradient_bytes, "copy")
        one_chunk = (*(token_slice(instruction, chunks) for instruction in both_passes), accumulate)
        return Op(
            forward=one_chunk * chunks,
            saved_bytes=build.residual_bytes,
            workspace_bytes=peak_bytes / chunks + gradient_bytes,
        )


def _loss_chunks(build: OpBuilder) -> int:
    if build.stack.loss != "chunked":
        return 1
    habits = build.stack.habits
    return min(habits.most_loss_chunks, math.ceil(build.tokens / habits.loss_chunk_tokens))


def upcast_logits(build: OpBuilder) -> float:
    """How many logits the loss copies to FP32 at a time. A fused loss copies none."""
    if build.stack.loss == "fused":
        return 0.0
    return build.tokens * build.per_rank(build.model.vocab) / _loss_chunks(build)
