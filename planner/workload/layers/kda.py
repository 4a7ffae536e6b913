"""Kimi Delta Attention (KDA): Gated DeltaNet with a decay for each channel of a key, from a low-rank projection."""

from planner.workload.builder import OpBuilder
from planner.workload.layers.deltanet import GatedDeltaNet
from planner.workload.ops import Op
from planner.workload.params import COLUMN, Param, linear_params


class Kda(GatedDeltaNet):
    kind = "kda"

    @property
    def decays_per_head(self) -> int:
        return self.model.linear_key_dim

    def gate_params(self) -> list[Param]:
        model = self.model
        params = []
        for name, rank, width in self._low_rank_gates():
            params += linear_params(f"{name} down", rank, model.hidden)
            params += linear_params(f"{name} up", width, rank, COLUMN, heads=model.linear_heads)
        if not model.linear_gate_rank:
            params += linear_params("z", self.value_width, model.hidden, COLUMN, heads=model.linear_heads)
        return params

    def projections(self, build: OpBuilder) -> list[Op]:
        full_rank_gates = [] if self.model.linear_gate_rank else [self.value_width]
        ops = [self.fused_projection(build, *full_rank_gates)]
        for name, rank, width in self._low_rank_gates():
            ops.append(build.linear(f"{name} down", build.residual_tokens, self.model.hidden, rank))
            ops.append(build.linear(f"{name} up", build.tokens, rank, build.per_rank(width), "column"))
        return ops

    def _low_rank_gates(self) -> list[tuple[str, int, int]]:
        """The name, rank and width of each."""
        model = self.model
        gates = [("decay", model.linear_key_dim, model.linear_heads * model.linear_key_dim)]
        if model.linear_gate_rank:
            gates.append(("z", model.linear_gate_rank, self.value_width))
        return gates
