"""Attention's kernel in training, fused or unfused, and the three ways in which context parallelism feeds it."""

from dataclasses import replace
from typing import NamedTuple

from planner.mesh.shards import ceil_div
from planner.spec.dtypes import BF16, ELEMENT_BYTES, FP32
from planner.workload.builder import OpBuilder
from planner.workload.ops import (
    AttentionFamily,
    Collective,
    FusedAttention,
    Gemm,
    Instructions,
    MemoryBoundKernel,
    Op,
    Start,
    Wait,
)


class KernelShape(NamedTuple):
    """One TP rank's heads, as the kernel sees them."""

    heads: int
    key_heads: int
    qk_dim: int
    v_dim: int
    kv_width: int  # the elements of keys and values for one token
    absorbed: bool = False  # all heads share MLA's latent: its up-projection is folded into queries and output
    kernel: AttentionFamily = "dense"


def cp_mode(build: OpBuilder) -> str | None:
    """`layout.cp_mode`, or None without context parallelism."""
    return build.layout.cp_mode if build.layout.cp > 1 else None


def cp_gather(build: OpBuilder, elements: float) -> Collective:
    """All-gather a tensor of which each CP rank has `elements`."""
    return Collective("cp gather", "all_gather", ("cp",), elements * BF16 * build.layout.cp)


def gathered_beside(build: OpBuilder, elements: float, beside: list[Op], saved: bool) -> list[Op]:
    """All-gather CP: a tensor is gathered while the ops `beside` run, and its gradient is reduce-scattered so."""
    gather = cp_gather(build, elements)
    scatter = Collective("cp reduce-scatter", "reduce_scatter", ("cp",), gather.bytes)
    start = Op(forward=(Start("cp", gather),), backward=(Wait("cp"),))
    finish = Op(
        forward=(Wait("cp"),),
        backward=(Start("cp", scatter),),
        output_bytes=gather.bytes,
        saved_bytes=gather.bytes if saved else 0,
    )
    return [start, *beside, finish]


def regathers_kv(build: OpBuilder) -> bool:
    """Whether all-gather CP gathers keys and values again in the backward pass. FlexAttention saves them instead."""
    return build.stack.attention != "flex"


def gathered_kv(build: OpBuilder, shape: KernelShape) -> list[Op]:
    """With all-gather CP, gather every rank's keys and values just before the kernel."""
    if cp_mode(build) != "all-gather":
        return []
    elements = build.tokens * shape.kv_width
    start, finish = gathered_beside(build, elements, beside=[], saved=False)
    if not regathers_kv(build):  # the projections have counted the rank's own
        finish = replace(finish, saved_bytes=(build.layout.cp - 1) * elements * saved_qkv_element_bytes(build))
    return [start, finish]


def saved_qkv_element_bytes(build: OpBuilder) -> float:
    """The kernel saves queries, keys and values in the precision that it runs in."""
    in_fp8 = build.stack.fp8_attention and build.stack.attention != "unfused" and not build.model.has_sparse_kernel
    return ELEMENT_BYTES["fp8"] if in_fp8 else BF16


def rotary(build: OpBuilder, elements: float, modules: tuple[str, ...] = (), moved_share: float = 1.0) -> Op:
    """Rotary embeddings, whose output the kernel saves. In place, they move only the share that they rotate."""
    size = elements * BF16
    kernel = (MemoryBoundKernel("rotary", 2 * size * moved_share, launches=2),)
    return Op(kernel, kernel, output_bytes=size, saved_bytes=elements * saved_qkv_element_bytes(build), modules=modules)


class AttentionCore:
    """From queries, keys and values to the heads' outputs, when a query attends to `keys` keys on average.

    With `regathers_kv`, all-gather CP saves only a rank's own keys and values, and gathers again in the backward pass.
    """

    def __init__(self, build: OpBuilder, shape: KernelShape, keys: float, regathers_kv: bool) -> None:
        self.build = build
        self.shape = shape
        self.keys = keys
        self.regathers_kv = regathers_kv
        self.cp = build.layout.cp
        self.mode = cp_mode(build)
        self.output_bytes = build.tokens * shape.heads * shape.v_dim * BF16

    def ops(self) -> list[Op]:
        tokens, shape = self.build.tokens, self.shape
        if self.mode != "all-to-all":
            return [self._kernel(queries=tokens * shape.heads)]
        # Ulysses: each rank takes whole sequences for some of the heads.
        queries = tokens * self.cp * ceil_div(shape.heads, self.cp)
        kv_width = shape.kv_width
        if not shape.absorbed:
            kv_width = ceil_div(shape.key_heads, self.cp) * (shape.qk_dim + shape.v_dim)
        input_bytes = (queries * shape.qk_dim + tokens * self.cp * kv_width) * BF16
        return [
            cp_all_to_all(input_bytes, saved_bytes=0),
            self._kernel(queries),
            cp_all_to_all(self.output_bytes, saved_bytes=self.output_bytes),
        ]

    def _kernel(self, queries: float) -> Op:
        build = self.build
        key_blocks = self.cp if self.mode == "ring" else 1
        scores = 0.0
        if build.stack.attention == "unfused":
            scores = queries * build.training.seq_len
            forward, backward = self._unfused(queries, keys=build.training.seq_len / key_blocks)
        else:
            forward, backward = self._fused(queries, key_blocks)
        kv_elements = build.tokens * self.shape.kv_width
        if self.mode == "ring":  # the backward pass sends the gradients round with the keys and values
            kv_bytes = kv_elements * BF16
            forward = self._ring(forward, sent_bytes=kv_bytes, merged_bytes=self.output_bytes)
            backward = self._ring(backward, sent_bytes=2 * kv_bytes, merged_bytes=self.output_bytes + kv_bytes)
        if self.mode == "all-gather" and self.regathers_kv:
            backward = (cp_gather(build, kv_elements), *backward)

        copy_bytes = self._output_copy_bytes()
        own_bytes = self.output_bytes
        if build.stack.attention != "unfused":
            own_bytes *= build.stack.habits.attention_output_bits / 16
        log_sum_exp_bytes = FP32 * queries
        return Op(
            forward,
            backward,
            output_bytes=self.output_bytes,
            saved_bytes=own_bytes + copy_bytes + log_sum_exp_bytes + scores * build.stack.tuning.score_bytes,
            modules=("attention",),
            role="always saved",
            workspace_bytes=scores * BF16,
            shared_saved_bytes=copy_bytes or (0 if self.mode == "all-to-all" else own_bytes),
        )

    def _output_copy_bytes(self) -> float:
        """What the output projection saves as its input, where that is not the kernel's own output tensor."""
        build = self.build
        transposed = build.stack.habits.sequence_first and build.stack.attention in ("flash2", "flash3")
        elements = build.tokens * self.shape.heads * build.model.v_dim
        if build.input_element_bytes < BF16 and not build.stack.habits.shares_attention_output:
            return elements * build.input_element_bytes
        return elements * BF16 if transposed or self.shape.absorbed else 0

    def _fused(self, queries: float, key_blocks: int) -> tuple[Instructions, Instructions]:
        """The forward and backward instructions for one of `key_blocks` blocks of keys."""
        build, shape = self.build, self.shape
        dtype = "fp8" if build.stack.fp8_attention and shape.kernel == "dense" else "bf16"
        kernel = FusedAttention("attention", queries, self.keys / key_blocks, shape.qk_dim, shape.v_dim, dtype)
        if shape.kernel != "dense":
            heads = ceil_div(shape.heads, self.cp) if self.mode == "all-to-all" else shape.heads
            kernel = replace(kernel, kernel=shape.kernel, heads=heads)
        relayout = MemoryBoundKernel("attention layout", self.output_bytes / key_blocks, "layout")
        cast_inputs = build.cast(build.tokens * (shape.heads * shape.qk_dim + shape.kv_width) / key_blocks, dtype)
        cast_gradient = build.cast(self.output_bytes / BF16 / key_blocks, dtype)
        return (*cast_inputs, kernel, relayout), (*cast_gradient, relayout, replace(kernel, backward=True), relayout)

    def _unfused(self, queries: float, keys: float) -> tuple[Instructions, Instructions]:
        """Batched GEMMs over the whole square of scores, which goes through memory."""
        model = self.build.model
        groups = round(queries / keys) or 1
        score = Gemm("attention", queries / groups, keys, model.qk_dim, "bf16", groups)
        value = Gemm("attention", queries / groups, model.v_dim, keys, "bf16", groups)
        softmax = MemoryBoundKernel("softmax", 2 * queries * keys * BF16, "score", launches=2)
        softmax_grad = replace(softmax, bytes=1.5 * softmax.bytes)
        return (score, softmax, value), (score, value, softmax_grad, value, score)

    def _ring(self, one_block: Instructions, sent_bytes: float, merged_bytes: float) -> Instructions:
        """Ring attention: each block of keys travels to the next rank while it is in use here."""
        send = Start("cp", Collective("cp ring", "send", ("cp",), sent_bytes))
        merge = MemoryBoundKernel("cp merge", 3 * merged_bytes, launches=2)
        return (send, *one_block, Wait("cp"), merge) * (self.cp - 1) + one_block


def cp_all_to_all(size_bytes: float, saved_bytes: float) -> Op:
    """Trade a split by tokens for a split by heads, or back."""
    reorder = MemoryBoundKernel("cp reorder", 2 * size_bytes)
    instructions = (reorder, Collective("cp all-to-all", "all_to_all", ("cp",), size_bytes))
    return Op(instructions, instructions, output_bytes=size_bytes, saved_bytes=saved_bytes)
