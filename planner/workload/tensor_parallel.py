"""Tensor parallelism: the collectives around the GEMMs of a column-parallel or a row-parallel linear layer."""

from dataclasses import replace
from typing import NamedTuple

from planner.spec.dtypes import BF16, ELEMENT_BYTES
from planner.spec.scenario import Layout
from planner.spec.stack import Stack
from planner.workload.ops import Collective, CollectiveKind, Gemm, Instructions, MemoryBoundKernel, Start, Wait


class LinearGemms(NamedTuple):
    """The three GEMMs of a linear layer."""

    forward: Gemm
    input_grad: Gemm
    weight_grad: Gemm


def tp_collective(kind: CollectiveKind, size_bytes: float) -> Collective:
    return Collective(f"tp {kind.replace('_', '-')}", kind, ("tp",), size_bytes)


class TensorParallel:
    """Each public method returns a linear layer's forward and backward instructions."""

    def __init__(self, layout: Layout, stack: Stack) -> None:
        self.degree = layout.tp
        self.sequence_parallel = layout.sequence_parallel
        self.overlap = stack.tp_overlap
        self.regathers = stack.habits.tp_regathers
        self.quantises_gathers = stack.habits.quantises_tp_gathers

    def column(self, gemms: LinearGemms, input_bytes: float, needs_input: bool) -> tuple[Instructions, Instructions]:
        """Megatron reduces the input's gradient beside the weight's GEMM, with or without `tp_overlap`.

        The backward pass `needs_input` unless the matrix is frozen and has no adapter.
        """
        if not self.sequence_parallel:
            reduce = tp_collective("all_reduce", input_bytes)
            if not self.regathers:  # DTensor reduces it only once the layer's backward pass is over
                return (gemms.forward,), (gemms.input_grad, gemms.weight_grad, reduce)
            return (gemms.forward,), (gemms.input_grad, Start("tp", reduce), gemms.weight_grad, Wait("tp"))
        gather = self._gather(input_bytes, gemms.forward.dtype)
        scatter = tp_collective("reduce_scatter", input_bytes)
        forward = self._gather_into(gather, gemms.forward)
        if not self.regathers or not needs_input:
            return forward, (*self._scatter_from(gemms.input_grad, scatter), gemms.weight_grad)
        input_grad = (Start("tp", gather), gemms.input_grad, Wait("tp"))
        weight_grad = (Start("tp", scatter), gemms.weight_grad, Wait("tp"))
        return forward, (*input_grad, *weight_grad)

    def row(self, gemms: LinearGemms, output_bytes: float) -> tuple[Instructions, Instructions]:
        if not self.sequence_parallel:
            return (gemms.forward, tp_collective("all_reduce", output_bytes)), (gemms.input_grad, gemms.weight_grad)
        forward = self._scatter_from(gemms.forward, tp_collective("reduce_scatter", output_bytes))
        input_grad = self._gather_into(self._gather(output_bytes, gemms.forward.dtype), gemms.input_grad)
        return forward, (*input_grad, gemms.weight_grad)

    def _gather_into(self, gather: Collective, gemm: Gemm) -> Instructions:
        if not self.overlap:
            return (*self._reorder(gather), gather, gemm)
        exposed, hidden = self._slices(gemm)
        return (*self._reorder(gather), Start("tp", gather), hidden, Wait("tp"), exposed)

    def _scatter_from(self, gemm: Gemm, scatter: Collective) -> Instructions:
        if not self.overlap:
            return (gemm, scatter, *self._reorder(scatter))
        exposed, hidden = self._slices(gemm)
        add_up = MemoryBoundKernel("tp sum", scatter.bytes * (1 + 1 / self.degree), "copy")  # the slices that arrived
        return (exposed, Start("tp", scatter), hidden, Wait("tp"), add_up, *self._reorder(scatter))

    def _reorder(self, collective: Collective) -> Instructions:
        """DTensor cuts along the sequence, which is not the outermost dimension, so each collective needs a copy."""
        if self.regathers:
            return ()
        return (MemoryBoundKernel("tp reorder", 2 * collective.bytes, "copy"),)

    def _slices(self, gemm: Gemm) -> tuple[Gemm, Gemm]:
        """Overlap cuts a GEMM into a slice for each rank: one runs alone, and the rest beside the collective."""
        one = replace(gemm, m=gemm.m / self.degree)
        return one, replace(one, groups=self.degree - 1, sliced=True)

    def _gather(self, bf16_bytes: float, dtype: str) -> Collective:
        element_bytes = ELEMENT_BYTES[dtype] if self.quantises_gathers else BF16
        return tp_collective("all_gather", bf16_bytes * element_bytes / BF16)
