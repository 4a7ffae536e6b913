"""The op builder: the linear layers, norms and activations that layers are made of, for one microbatch on one rank."""

import copy
from dataclasses import replace
from typing import Literal

from planner.mesh.shards import ceil_div
from planner.spec.dtypes import BF16, DTYPE_BYTES, ELEMENT_BYTES, FP32
from planner.spec.scenario import Scenario
from planner.workload.ops import Gemm, Instructions, MemoryBoundKernel, Op
from planner.workload.tensor_parallel import LinearGemms, TensorParallel

TRAINING_LAYOUTS = 2  # a linear layer's three GEMMs need a quantised tensor by rows and by columns


def cast_bytes(elements: float, dtype: str, layouts: int = TRAINING_LAYOUTS) -> float:
    """Quantising reads a BF16 tensor once, and writes it in each layout."""
    return elements * (BF16 + layouts * ELEMENT_BYTES[dtype])


class OpBuilder:
    """Makes ops for a scenario's layout, precision and stack."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.model = scenario.model
        self.training = scenario.training
        self.layout = scenario.layout
        self.stack = scenario.stack
        self.tp = self.layout.tp
        self.fsdp = self.layout.sharding == "fsdp"
        self._tensor_parallel = TensorParallel(self.layout, self.stack)

        self.tokens = self.training.micro_batch * self.training.seq_len / self.layout.cp
        """The tokens that a TP group computes on."""
        self.residual_tokens = self.tokens / self.tp if self.layout.sequence_parallel else self.tokens
        """The tokens of the residual stream on one rank."""
        self.residual_bytes = self.residual_tokens * self.model.hidden * BF16
        self.boundary_bytes = self.tokens / self.tp * self.model.hidden * BF16 * self.model.carried_streams
        """What a rank sends to the next pipeline stage."""

        self.dtype: str = self.training.precision
        self.expert_dtype: str = self.training.expert_forward_precision or self.dtype
        """The precision of the routed experts' forward GEMMs."""
        self.weight_dtype: str = self.dtype
        self.expert_weight_dtype: str = self.expert_dtype
        """What forward GEMMs read their weights in. Only weight-only quantisation, in serving, makes these differ."""
        self.frozen = self.training.lora_rank is not None
        """Whether only LoRA's adapters are trained. `lora.py` then rewrites the ops."""
        self.cast_layouts = 1 if self.frozen else TRAINING_LAYOUTS
        self.input_element_bytes = BF16 if self.frozen else ELEMENT_BYTES[self.dtype]
        """A GEMM saves its input in its own precision, and an adapter in BF16."""
        self.grad_element_bytes = BF16 if self.fsdp else 2 * DTYPE_BYTES[self.stack.grad_dtype]
        """Without FSDP, a weight's gradient is added into a buffer that stays: a read and a write."""

    def without_saved_inputs(self) -> "OpBuilder":
        """The builder for matrices that are frozen and have no adapter, so that nothing needs their input again."""
        build = copy.copy(self)
        build.input_element_bytes = 0
        return build

    def per_rank(self, width: int) -> int:
        """One TP rank's share of a width, with padding."""
        return ceil_div(width, self.tp)

    def cast(self, elements: float, dtype: str, routed: bool = False) -> Instructions:
        """Quantise a tensor, if the dtype needs that."""
        if ELEMENT_BYTES[dtype] == BF16:
            return ()
        return (MemoryBoundKernel("quantise", cast_bytes(elements, dtype, self.cast_layouts), "cast", routed=routed),)

    def cast_weight(self, elements: float, dtype: str) -> Instructions:
        """FSDP gathers a weight afresh for each pass, which reads it in one layout.

        One that stays is quantised once, by the optimizer.
        """
        arrives_in_fp8 = self.stack.gather_dtype == "fp8" or (self.frozen and self.training.frozen_dtype == "fp8")
        if not self.fsdp or arrives_in_fp8 or ELEMENT_BYTES[dtype] == BF16:
            return ()
        return (MemoryBoundKernel("quantise", cast_bytes(elements, dtype, layouts=1), "cast"),)

    def linear(
        self,
        name: str,
        tokens: float,
        in_width: int,
        out_width: int,
        parallel: Literal["column", "row"] | None = None,
        *,
        modules: tuple[str, ...] = (),
        saves_output: bool = True,
        dtype: str | None = None,
    ) -> Op:
        """A linear layer, given one rank's widths. With `parallel`, the op includes its TP collectives.

        Its input is saved by the op before it. `saves_output` is for the op after it, if that needs its input.
        """
        weight_dtype = dtype or self.weight_dtype
        dtype = dtype or self.dtype
        gemms = LinearGemms(
            Gemm(name, tokens, out_width, in_width, weight_dtype),
            Gemm(name, tokens, in_width, out_width, dtype),
            Gemm(name, out_width, in_width, tokens, dtype, out_bytes=self.grad_element_bytes, weight_grad=True),
        )
        if self.tp == 1:
            parallel = None
        inputs = tokens * in_width
        outputs = tokens * out_width
        own_share = self.residual_tokens / self.tokens
        saved_bytes = 0.0
        forward: Instructions = (gemms.forward,)
        backward: Instructions = (gemms.input_grad, gemms.weight_grad)
        if parallel == "column":
            forward, backward = self._tensor_parallel.column(gemms, inputs * BF16, self.input_element_bytes > 0)
            if not self.stack.habits.tp_regathers:  # it saves the other ranks' tokens too
                element_bytes = self.input_element_bytes if self.frozen else ELEMENT_BYTES[dtype]
                saved_bytes = inputs * element_bytes * (1 - own_share)
            inputs *= own_share
        elif parallel == "row":
            forward, backward = self._tensor_parallel.row(gemms, outputs * BF16)
            outputs *= own_share
        if saves_output:
            saved_bytes += outputs * BF16
        cast_weight = self.cast_weight(in_width * out_width, dtype)
        return Op(
            forward=(*self.cast(inputs, dtype), *cast_weight, *forward),
            backward=(*self.cast(outputs, dtype), *cast_weight, *backward),
            output_bytes=outputs * BF16,
            saved_bytes=saved_bytes,
            modules=modules,
            role="always saved" if parallel == "row" else "plain",
            matmul_widths=(out_width,),
        )

    def norm(self, name: str, elements: float, saved_element_bytes: float, modules: tuple[str, ...] = ()) -> Op:
        """A norm whose output is saved in `saved_element_bytes`. An unfused norm also saves its input in FP32."""
        size = elements * BF16
        saved_bytes = elements * saved_element_bytes
        if not self.stack.fused:
            saved_bytes += elements * FP32
        return Op(
            forward=(MemoryBoundKernel(name, 2 * size),),
            backward=(MemoryBoundKernel(name, 3 * size, launches=2),),
            output_bytes=size,
            saved_bytes=saved_bytes,
            modules=modules,
        )

    def residual_norm(self, saved_element_bytes: float) -> Op:
        """A norm of the residual stream, whose output only GEMMs read."""
        if not self.input_element_bytes:
            saved_element_bytes = 0
        return self.norm("norm", self.residual_bytes / BF16, saved_element_bytes, ("layernorm",))

    def dropout(self) -> list[Op]:
        """Dropout of what is added to the residual stream, if there is any. It saves a byte for each element."""
        if not self.stack.habits.hidden_dropout:
            return []
        mask_bytes = self.residual_bytes / BF16
        kernel = MemoryBoundKernel("dropout", 2 * self.residual_bytes + mask_bytes)
        forward = replace(kernel, bytes=mask_bytes, launches=0) if self.stack.fused else kernel  # fused into the add
        return [Op((forward,), (kernel,), output_bytes=self.residual_bytes, saved_bytes=mask_bytes)]

    def residual_add(self, saves_output: bool) -> Op:
        """A residual connection, whose two gradients are added in the backward pass."""
        add = (MemoryBoundKernel("residual", 3 * self.residual_bytes),)
        return Op(add, add, output_bytes=self.residual_bytes, saved_bytes=self.residual_bytes if saves_output else 0)

    def activation(self, elements: float, modules: tuple[str, ...], routed: bool = False) -> Op:
        """An MLP's activation, with `elements` outputs. An unfused gated one also saves the activated gate."""
        size = elements * BF16
        inputs = 2 if self.model.gated else 1
        saved_bytes = elements * self.input_element_bytes
        if self.model.gated and not self.stack.fused:
            saved_bytes += size
        forward = MemoryBoundKernel("activation", (inputs + 1) * size, routed=routed)
        backward = replace(forward, bytes=(2 * inputs + 1) * size)
        return Op((forward,), (backward,), output_bytes=size, saved_bytes=saved_bytes, modules=modules)
