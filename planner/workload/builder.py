"""The ops that every part of a layer is made of: linear layers, norms and MLPs, under tensor parallelism."""

from dataclasses import replace
from typing import Literal

from planner.mesh.job import Job
from planner.mesh.shards import ceil_div
from planner.spec.dtypes import BF16, DTYPE_BYTES, ELEMENT_BYTES
from planner.workload.ops import Collective, CollectiveKind, Gemm, Instructions, MemoryBoundKernel, Op, Start, Wait


def cast_bytes(elements: float, dtype: str) -> float:
    """Quantising reads a tensor once, and writes it by rows and by columns, as a linear layer's three GEMMs need."""
    return elements * (BF16 + 2 * ELEMENT_BYTES[dtype])


class OpBuilder:
    """Builds ops for one microbatch on one rank."""

    def __init__(self, job: Job) -> None:
        scenario = job.scenario
        self.model, self.training = scenario.model, scenario.training
        self.layout, self.stack = scenario.layout, scenario.stack
        self.tp = self.layout.tp
        self.tokens = self.training.micro_batch * self.training.seq_len / self.layout.cp
        self.own_tokens = self.tokens / self.tp if self.layout.sequence_parallel else self.tokens
        self.residual = self.own_tokens * self.model.hidden * BF16
        self.boundary = self.tokens / self.tp * self.model.hidden * BF16  # what a rank sends to the next stage
        self.dtype = self.training.precision
        self.saved = ELEMENT_BYTES[self.dtype]  # a GEMM keeps its input in its own precision
        self.fsdp = self.layout.sharding == "fsdp"
        # Without FSDP, a weight's gradient is added into a buffer that stays.
        self.grad_bytes = BF16 if self.fsdp else 2 * DTYPE_BYTES[self.stack.grad_dtype]

    def per_rank(self, width: int) -> int:
        return ceil_div(width, self.tp)

    def cast(self, elements: float, dtype: str, routed: bool = False) -> Instructions:
        if ELEMENT_BYTES[dtype] == BF16:
            return ()
        return (MemoryBoundKernel("quantise", cast_bytes(elements, dtype), "cast", routed=routed),)

    def cast_weight(self, elements: float, dtype: str) -> Instructions:
        """FSDP gathers a weight afresh for each pass. One that stays is quantised once, by the optimizer."""
        return self.cast(elements, dtype) if self.fsdp and self.stack.gather_dtype != "fp8" else ()

    def linear(
        self,
        name: str,
        tokens: float,
        inner: int,
        out: int,
        parallel: Literal["column", "row", ""] = "",
        *,
        modules: tuple[str, ...] = (),
        keep: bool = True,
        dtype: str | None = None,
    ) -> Op:
        """`inner` and `out` are one rank's widths. With `parallel`, the op includes its TP exchanges."""
        dtype = dtype or self.dtype
        forward = Gemm(name, tokens, out, inner, dtype)
        input_grad = Gemm(name, tokens, inner, out, dtype)
        weight_grad = Gemm(name, out, inner, tokens, dtype, out_bytes=self.grad_bytes, weight_grad=True)
        ahead: Instructions = (forward,)
        back: Instructions = (input_grad, weight_grad)
        inputs, outputs, gathered = tokens * inner, tokens * out, 0.0
        if self.tp > 1 and parallel == "column":
            ahead, back = self._column(forward, input_grad, weight_grad, inputs * BF16)
            gathered = inputs * ELEMENT_BYTES[dtype] * (1 - self.own_tokens / self.tokens)
            inputs *= self.own_tokens / self.tokens
        elif self.tp > 1 and parallel == "row":
            ahead, back = self._row(forward, input_grad, weight_grad, outputs * BF16)
            outputs *= self.own_tokens / self.tokens
        weight = self.cast_weight(inner * out, dtype)
        return Op(
            (*self.cast(inputs, dtype), *weight, *ahead),
            (*self.cast(outputs, dtype), *weight, *back),
            output=outputs * BF16,
            keeps=outputs * BF16 * keep + (0 if self.stack.habits.tp_regathers else gathered),
            modules=modules,
            role="costly" if self.tp > 1 and parallel == "row" else "",
            matmuls=(out,),
        )

    def tp_exchange(self, collective: CollectiveKind, size: float) -> Collective:
        return Collective(f"tp {collective.replace('_', '-')}", collective, ("tp",), size)

    def _column(
        self, forward: Gemm, input_grad: Gemm, weight_grad: Gemm, size: float
    ) -> tuple[Instructions, Instructions]:
        """Megatron reduces the input's gradient beside the weight's GEMM, with or without `tp_overlap`."""
        if not self.layout.sequence_parallel:
            return (forward,), (input_grad, Start("tp", self.tp_exchange("all_reduce", size)), weight_grad, Wait("tp"))
        gather, scatter = self._gather(size, forward.dtype), self.tp_exchange("reduce_scatter", size)
        back = (Start("tp", gather), input_grad, Wait("tp"), Start("tp", scatter), weight_grad, Wait("tp"))
        if self.stack.habits.tp_regathers:
            return self._gather_into(gather, forward), back
        return self._gather_into(gather, forward), (*self._scatter_from(input_grad, scatter), weight_grad)

    def _row(
        self, forward: Gemm, input_grad: Gemm, weight_grad: Gemm, size: float
    ) -> tuple[Instructions, Instructions]:
        if not self.layout.sequence_parallel:
            return (forward, self.tp_exchange("all_reduce", size)), (input_grad, weight_grad)
        ahead = self._scatter_from(forward, self.tp_exchange("reduce_scatter", size))
        return ahead, (*self._gather_into(self._gather(size, forward.dtype), input_grad), weight_grad)

    def _gather(self, size: float, dtype: str) -> Collective:
        return self.tp_exchange("all_gather", size * ELEMENT_BYTES[dtype] / BF16)

    def _gather_into(self, gather: Collective, gemm: Gemm) -> Instructions:
        one, rest = self._slices(gemm)
        steps = (Start("tp", gather), rest, Wait("tp"), one) if self.stack.tp_overlap else (gather, gemm)
        return (*self._reorder(gather), *steps)

    def _scatter_from(self, gemm: Gemm, scatter: Collective) -> Instructions:
        one, rest = self._slices(gemm)
        steps = (one, Start("tp", scatter), rest, Wait("tp")) if self.stack.tp_overlap else (gemm, scatter)
        return (*steps, *self._reorder(scatter))

    def _reorder(self, exchange: Collective) -> Instructions:
        """DTensor cuts along the sequence, which is not the outermost dimension, so each exchange needs a copy."""
        return () if self.stack.habits.tp_regathers else (MemoryBoundKernel("tp reorder", 2 * exchange.bytes, "copy"),)

    def _slices(self, gemm: Gemm) -> tuple[Gemm, Gemm]:
        """Overlap cuts a GEMM into one slice for each rank; all but one run beside the exchange."""
        one = replace(gemm, m=gemm.m / self.tp)
        return one, replace(one, groups=self.tp - 1)

    def norm(self, name: str, elements: float, saved: float, modules: tuple[str, ...] = ()) -> Op:
        """An unfused norm also keeps its input in FP32."""
        size = elements * BF16
        keeps = elements * saved + (0 if self.stack.fused else 2 * size)
        return Op(
            (MemoryBoundKernel(name, 2 * size),), (MemoryBoundKernel(name, 3 * size, launches=2),), size, keeps, modules
        )

    def layer_norm(self, saved: float) -> Op:
        return self.norm("norm", self.residual / BF16, saved, ("layernorm",))

    def add(self, keep: bool) -> Op:
        """A residual connection, whose two gradients are added in the backward pass."""
        sweep = (MemoryBoundKernel("residual", 3 * self.residual),)
        return Op(sweep, sweep, self.residual, self.residual * keep)

    def activation(self, elements: float, modules: tuple[str, ...], routed: bool = False) -> Op:
        """An unfused gated activation also keeps the activated gate."""
        size, inputs = elements * BF16, 1 + self.model.gated
        keeps = elements * self.saved + (size if self.model.gated and not self.stack.fused else 0)
        forward = MemoryBoundKernel("activation", (inputs + 1) * size, routed=routed)
        return Op((forward,), (replace(forward, bytes=(2 * inputs + 1) * size),), size, keeps, modules)

    def mlp(self, name: str, width: int, modules: tuple[str, ...]) -> list[Op]:
        hidden, width = self.model.hidden, self.per_rank(width)
        parts = (width,) * (1 + self.model.gated)
        up = self.linear(f"{name} up", self.tokens, hidden, sum(parts), "column", modules=modules)
        return [
            replace(up, matmuls=parts),
            self.activation(self.tokens * width, modules),
            self.linear(f"{name} down", self.tokens, width, hidden, "row", modules=modules, keep=False),
        ]
