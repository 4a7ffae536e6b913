"""What linear layers share: a short convolution, a scan whose state has a fixed size, and a gated norm after it."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar, NamedTuple

from planner.mesh.shards import ceil_div
from planner.spec.dtypes import BF16, FP32
from planner.spec.scenario import Scenario, Training
from planner.workload.builder import OpBuilder
from planner.workload.documents import document_span
from planner.workload.layers.attention_core import cp_all_to_all
from planner.workload.layers.base import EvenSplit, Mixer
from planner.workload.ops import Collective, Instructions, MemoryBoundKernel, Op, Scan, ScanKind
from planner.workload.params import COLUMN, ROW, Param, linear_params
from planner.workload.serving_builder import CacheDtype, ServingOpBuilder

CONV_PASSES = 1.4  # over the least traffic: causal-conv1d takes 0.075 ms for 8,192 by 6,144 on H200 (aiconfigurator)


class Share(NamedTuple):
    """The part of a layer's core that one rank runs."""

    tokens: float
    length: float  # of a run of those tokens that has one state
    heads: int
    key_heads: int


def trades_sequence_for_heads(scenario: Scenario) -> bool:
    """Whether CP brings whole sequences to the scan. Only the delta rule has a kernel that passes states instead."""
    asked = scenario.layout.cp_mode == "all-to-all" or scenario.stack.habits.scans_whole_sequences
    return asked or scenario.model.linear_kind == "mamba2"


class LinearMixer(Mixer):
    """A subclass states its projections, and its core: the convolution and the scan."""

    axes = ("cp",)
    recompute_modules = ("layernorm",)
    kind: ClassVar[ScanKind]

    @abstractmethod
    def projections(self, build: OpBuilder) -> list[Op]:
        """From the normed input to the core's inputs and the output's gate, all of which are saved."""

    @abstractmethod
    def core(self, build: OpBuilder, share: Share) -> list[Op]:
        """Its ops in training. The last is the scan, which saves its output."""

    def core_input_width(self, heads: int, key_heads: int) -> int:
        """What CP has to bring to the core, for one token."""
        return self.conv_width(heads, key_heads)

    def conv_width(self, heads: int, key_heads: int) -> int:
        """Queries, keys and values."""
        return 2 * key_heads * self.model.linear_key_dim + heads * self.model.linear_value_dim

    @property
    def value_width(self) -> int:
        return self.model.linear_heads * self.model.linear_value_dim

    def conv_and_output_params(self) -> list[Param]:
        model = self.model
        conv = Param("conv", (self.conv_width(model.linear_heads, model.linear_groups), model.linear_conv), COLUMN)
        return [conv, *linear_params("out", model.hidden, self.value_width, ROW)]

    def even_splits(self) -> list[EvenSplit]:
        return [EvenSplit(("tp",), self.model.linear_groups, "key heads or groups of a linear layer")]

    def flops_per_token(self, training: Training) -> float:
        model = self.model
        one_token = self._scan(Share(1, 1, model.linear_heads, model.linear_groups))
        return super().flops_per_token(training) + one_token.flops + replace(one_token, backward=True).flops

    def cache_bytes(self, tokens: int, dtype: CacheDtype, tp: int) -> int:
        """The state in FP32, and the convolution's last inputs, however long the sequence."""
        model = self.model
        heads, key_heads = ceil_div(model.linear_heads, tp), ceil_div(model.linear_groups, tp)
        return self.state_elements(heads) * FP32 + (model.linear_conv - 1) * self.conv_width(heads, key_heads) * BF16

    def state_elements(self, heads: int) -> int:
        return heads * self.model.linear_key_dim * self.model.linear_value_dim

    def body_ops(self, build: OpBuilder) -> list[Op]:
        share = self._tp_share(build, document_span(build.training))
        if build.layout.cp == 1:
            core = self.core(build, share)
        elif trades_sequence_for_heads(build.scenario):
            core = self._core_by_heads(build, share)
        else:
            core = self._core_by_tokens(build, share)
        return [*self.projections(build), *core, *self._output(build)]

    def body_serve_ops(self, build: ServingOpBuilder) -> list[Op]:
        """Decoding reads each sequence's state, and writes one for each token, since a draft may be turned down."""
        batch = build.batch
        share = self._tp_share(build, batch.tokens / max(1.0, batch.sequences))
        states = batch.sequences + (batch.tokens if batch.decoding else batch.sequences)
        update = MemoryBoundKernel("state", states * self.cache_bytes(1, build.cache_dtype, build.tp), "copy")
        core = [self.convolution(share)] if batch.decoding else self.core(build, share)
        return [*self.projections(build), *core, Op((update,)), *self._output(build)]

    def convolution(self, share: Share) -> Op:
        """With its activation. It saves only its input."""
        size = share.tokens * self.conv_width(share.heads, share.key_heads) * BF16
        forward = MemoryBoundKernel("convolution", 2 * size * CONV_PASSES, "copy")
        return Op((forward,), (replace(forward, bytes=3 * size * CONV_PASSES),), output_bytes=size)

    def scan(self, share: Share, saved_bytes: float, chunk_state_bytes: float) -> Op:
        """The chunks' states are not saved. The backward pass makes them again, beside their gradients."""
        scan = self._scan(share)
        output_bytes = scan.rows * scan.value_dim * BF16
        return Op(
            (scan,),
            (replace(scan, backward=True),),
            output_bytes=output_bytes,
            saved_bytes=saved_bytes + output_bytes,
            workspace_bytes=2 * chunk_state_bytes,
        )

    def _scan(self, share: Share) -> Scan:
        model = self.model
        return Scan(self.kind, share.tokens * share.heads, share.length, model.linear_key_dim, model.linear_value_dim)

    def _tp_share(self, build: OpBuilder, length: float) -> Share:
        model = self.model
        return Share(build.tokens, length, build.per_rank(model.linear_heads), build.per_rank(model.linear_groups))

    def _core_by_heads(self, build: OpBuilder, share: Share) -> list[Op]:
        """Each CP rank takes whole sequences for some heads. It saves what arrives, in place of what it sent."""
        cp = build.layout.cp
        own = Share(share.tokens * cp, share.length, ceil_div(share.heads, cp), ceil_div(share.key_heads, cp))
        sent_bytes = share.tokens * self.core_input_width(share.heads, share.key_heads) * BF16
        arrived_bytes = own.tokens * self.core_input_width(own.heads, own.key_heads) * BF16
        *before, scan = self.core(build, own)
        return [
            cp_all_to_all(arrived_bytes, saved_bytes=arrived_bytes - sent_bytes),
            *before,
            scan,
            cp_all_to_all(scan.output_bytes, saved_bytes=0),
        ]

    def _core_by_tokens(self, build: OpBuilder, share: Share) -> list[Op]:
        """FLA's CP: each rank sums its tokens up as a state and a transition matrix, and all gather those.

        That is assumed to cost one more forward scan, in each direction.
        """
        model, cp = self.model, build.layout.cp
        own = share._replace(length=min(share.length, build.training.seq_len / cp))
        summary_elements = share.heads * model.linear_key_dim * (model.linear_key_dim + model.linear_value_dim)
        gather = Collective(
            "cp state", "all_gather", ("cp",), cp * build.training.micro_batch * summary_elements * FP32
        )
        pass_states: Instructions = (self._scan(own), gather)
        *before, scan = self.core(build, own)
        return [*before, replace(scan, forward=(*pass_states, *scan.forward), backward=(*pass_states, *scan.backward))]

    def _output(self, build: OpBuilder) -> list[Op]:
        width = build.per_rank(self.value_width)
        size = build.tokens * width * BF16
        gated_norm = Op(
            forward=(MemoryBoundKernel("gated norm", 3 * size),),
            backward=(MemoryBoundKernel("gated norm", 5 * size, launches=2),),
            output_bytes=size,
            saved_bytes=build.tokens * width * build.input_element_bytes,
        )
        out = build.linear("attention out", build.tokens, width, self.model.hidden, "row", saves_output=False)
        return [gated_norm, out]
