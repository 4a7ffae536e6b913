"""Mamba-2, as in Nemotron. Its C, B and x are a linear layer's queries, keys and values."""

from dataclasses import replace

from planner.spec.dtypes import FP32
from planner.workload.builder import OpBuilder
from planner.workload.layers.linear import LinearMixer, Share
from planner.workload.ops import Op
from planner.workload.params import COLUMN, Param, linear_params

CHUNK = 128  # tokens, in every Nemotron


class Mamba2(LinearMixer):
    kind = "mamba2"

    @property
    def projected_width(self) -> int:
        """The core's inputs, and the output's gate."""
        return self.core_input_width(self.model.linear_heads, self.model.linear_groups) + self.value_width

    def core_input_width(self, heads: int, key_heads: int) -> int:
        """Each head has a time step too."""
        return self.conv_width(heads, key_heads) + heads

    def body_params(self) -> list[Param]:
        model = self.model
        return [
            *linear_params("in", self.projected_width, model.hidden, COLUMN),
            Param("conv bias", (self.conv_width(model.linear_heads, model.linear_groups),), COLUMN),
            *(Param(name, (model.linear_heads,), COLUMN) for name in ("decay scale", "decay bias", "skip")),
            Param("group norm", (self.value_width,), COLUMN),
            *self.conv_and_output_params(),
        ]

    def projections(self, build: OpBuilder) -> list[Op]:
        return [build.linear("in", build.tokens, self.model.hidden, build.per_rank(self.projected_width), "column")]

    def core(self, build: OpBuilder, share: Share) -> list[Op]:
        """The fused kernel does not save the convolution's output, and so runs it again in the backward pass."""
        convolution = self.convolution(share)
        chunk_state_bytes = share.tokens / CHUNK * self.state_elements(share.heads) * FP32
        scan = self.scan(share, saved_bytes=0, chunk_state_bytes=chunk_state_bytes)
        return [convolution, replace(scan, backward=(*convolution.forward, *scan.backward))]
