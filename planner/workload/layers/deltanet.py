"""Gated DeltaNet, as in Qwen3-Next and Qwen3.5: the delta rule, with a decay for each head."""

from dataclasses import replace
from typing import ClassVar

from planner.spec.dtypes import BF16, FP32
from planner.workload.builder import OpBuilder
from planner.workload.layers.linear import LinearMixer, Share
from planner.workload.ops import MemoryBoundKernel, Op, ScanKind
from planner.workload.params import COLUMN, Param, linear_params

CHUNK = 64  # tokens, in FLA's kernels


class GatedDeltaNet(LinearMixer):
    kind: ClassVar[ScanKind] = "deltanet"

    @property
    def decays_per_head(self) -> int:
        return 1

    def body_params(self) -> list[Param]:
        model = self.model
        heads, key_width = model.linear_heads, model.linear_groups * model.linear_key_dim
        return [
            *linear_params("q", key_width, model.hidden, COLUMN, heads=model.linear_groups),
            *linear_params("k", key_width, model.hidden, COLUMN, heads=model.linear_groups),
            *linear_params("v", self.value_width, model.hidden, COLUMN, heads=heads),
            *linear_params("beta", heads, model.hidden, COLUMN),
            *self.gate_params(),
            Param("decay scale", (heads,), COLUMN),
            Param("decay bias", (heads * self.decays_per_head,), COLUMN),
            Param("head norm", (model.linear_value_dim,)),
            *self.conv_and_output_params(),
        ]

    def gate_params(self) -> list[Param]:
        """The matrices of the decay, and of the output's gate."""
        model = self.model
        decay = linear_params("decay", model.linear_heads, model.hidden, COLUMN)
        return decay + linear_params("z", self.value_width, model.hidden, COLUMN, heads=model.linear_heads)

    def projections(self, build: OpBuilder) -> list[Op]:
        return [self.fused_projection(build, self.model.linear_heads, self.value_width)]

    def fused_projection(self, build: OpBuilder, *gate_widths: int) -> Op:
        """One GEMM for queries, keys, values, beta, and the gates that have full rank."""
        model = self.model
        key_width = model.linear_groups * model.linear_key_dim
        widths = tuple(map(build.per_rank, (key_width, key_width, self.value_width, model.linear_heads, *gate_widths)))
        return replace(build.linear("qkv", build.tokens, model.hidden, sum(widths), "column"), matmul_widths=widths)

    def core_input_width(self, heads: int, key_heads: int) -> int:
        return self.conv_width(heads, key_heads) + heads * (1 + self.decays_per_head)

    def core(self, build: OpBuilder, share: Share) -> list[Op]:
        """Beside queries and keys, the scan saves the values, the gates and one matrix for each chunk."""
        rows = share.tokens * share.heads
        saved_bytes = rows * ((self.model.linear_value_dim + CHUNK) * BF16 + (1 + self.decays_per_head) * FP32)
        chunk_state_bytes = share.tokens / CHUNK * self.state_elements(share.heads) * BF16
        return [
            self.convolution(share),
            *self._queries_and_keys(share),
            self._decay(rows),
            self.scan(share, saved_bytes, chunk_state_bytes),
        ]

    def _queries_and_keys(self, share: Share) -> list[Op]:
        """They are normalised, and then repeated for each value head of their group. Both results are saved."""
        head_bytes = 2 * share.tokens * self.model.linear_key_dim * BF16
        size, repeated = share.key_heads * head_bytes, share.heads * head_bytes
        norm = MemoryBoundKernel("qk norm", 2 * size, launches=2)
        ops = [Op((norm,), (MemoryBoundKernel("qk norm", 3 * size, launches=2),), size, saved_bytes=size)]
        if share.heads > share.key_heads:
            repeat = (MemoryBoundKernel("repeat keys", size + repeated, "copy", launches=2),)
            ops.append(Op(repeat, repeat, repeated, saved_bytes=repeated))
        return ops

    def _decay(self, rows: float) -> Op:
        elements = rows * (1 + self.decays_per_head)
        kernel = (MemoryBoundKernel("decay", elements * (BF16 + FP32), launches=2),)
        return Op(kernel, kernel, output_bytes=elements * FP32)
