"""The ops of an MoE block: router, dispatch, routed and shared experts, and combine."""

import math
from dataclasses import replace

from planner.mesh.job import most_skew
from planner.mesh.shards import ceil_div
from planner.spec.dtypes import BF16, ELEMENT_BYTES
from planner.spec.scenario import Scenario
from planner.workload.builder import OpBuilder
from planner.workload.ops import Collective, Gemm, Instructions, MemoryBoundKernel, Op, Routing, Sync
from planner.workload.recompute import token_chunks

MOE = ("moe",)


def hot_and_cold(scenario: Scenario) -> tuple[float, float]:
    """With a hot expert, the load over the mean of the rank that holds it, and of the others."""
    experts, hot = scenario.model.experts, scenario.simulation.hot_expert
    if not hot:
        return 1.0, 1.0
    each, cold = experts // scenario.layout.ep, (experts - hot) / (experts - 1)
    return (hot + (each - 1) * cold) / each, cold


def routing_skew(scenario: Scenario) -> float:
    """The busiest EP rank's load over the mean.

    Natural routing gives experts independent loads of relative spread `routing_spread`, and the largest of
    ep means of them lies about sqrt(2 ln ep) standard errors above the rest.
    """
    routing, ep = scenario.training.routing, scenario.layout.ep
    if routing == "balanced" or ep == 1:
        return 1.0
    if routing != "natural":
        return float(routing)
    excess = scenario.stack.tuning.routing_spread * math.sqrt(2 * math.log(ep) * ep / scenario.model.experts)
    return min(1 + excess, most_skew(scenario))


def ragged_bytes(scenario: Scenario) -> float:
    """The largest tensor whose size the router decides afresh in every layer and step."""
    model, layout, training = scenario.model, scenario.layout, scenario.training
    if training.routing != "natural" or layout.ep == 1:
        return 0.0
    tokens = training.micro_batch * training.seq_len / (layout.cp * layout.tp)
    return tokens * model.top_k * layout.etp * model.hidden * BF16 / token_chunks(scenario)


class ExpertOps:
    """The busiest rank's share of one MoE block, from the normed input to the combined output."""

    def __init__(self, basics: OpBuilder, scenario: Scenario) -> None:
        self.b, self.model, self.stack = basics, basics.model, basics.stack
        self.ep, self.etp = basics.layout.ep, basics.layout.etp
        self.skew = min(routing_skew(scenario) * hot_and_cold(scenario)[0], most_skew(scenario))
        # Under natural routing a different rank is busiest in each layer, so what a rank saves evens out.
        self.evened = 1 / routing_skew(scenario) if scenario.training.routing == "natural" else 1.0
        self.tokens = basics.tokens / basics.tp
        self.rows = self.tokens * self.model.top_k * self.skew * self.etp
        self.local_experts = self.model.experts // self.ep
        model = self.model
        self.routing = Routing(model.experts, model.top_k, model.expert_groups, model.top_groups, self.skew)
        self.direct = self.stack.dispatcher != "all-to-all" and self.ep > 1  # a token goes to a rank once

    def ops(self) -> list[Op]:
        model = self.model
        width = ceil_div(model.expert_ffn, self.etp)
        shared = self.b.mlp("shared", model.shared_ffn, MOE) if model.shared_ffn else []
        routed = [
            self._grouped("expert up", model.hidden, width * (1 + model.gated), keep=True),
            self._activation(width),
            self._grouped("expert down", width, model.hidden, keep=self.stack.habits.keeps_expert_output),
        ]
        routed = [replace(op, keeps=op.keeps * self.evened) for op in (*self._dispatch(), *routed, *self._combine())]
        ops = [*self._router(), *(replace(op, role="shared") for op in shared), *routed]
        if self.b.tp > 1 and not self.b.layout.sequence_parallel:  # each TP rank routed its own slice
            whole = (self.b.tp_exchange("all_gather", self.b.residual),)
            ops.append(Op(whole, whole, self.b.residual, 0, MOE))
        return ops

    def _router(self) -> list[Op]:
        model = self.model
        scores = self.b.linear("router", self.tokens, model.hidden, model.experts, modules=MOE, dtype="bf16")
        size = 4 * self.tokens * model.experts
        choose = MemoryBoundKernel("top-k", 4 * size, "routing", self.stack.tuning.router_launches)
        return [scores, Op((choose, Sync()), (choose,), size, size, MOE)]

    def _move(self, name: str, rows_in: float, rows_out: float, keeps: float = 0, routed: bool = True) -> Op:
        """Gather rows into a new order. Its gradient scatters them back."""
        row = self.model.hidden * BF16
        moved = MemoryBoundKernel(name, (rows_in + rows_out) * row, "routing", launches=3, routed=routed)
        in_flight = self.direct and self.stack.dispatcher == "hybridep"
        sweep = (
            replace(moved, bytes=moved.bytes * self.stack.tuning.in_flight_sort_share, launches=1)
            if in_flight
            else moved,
        )
        return Op(sweep, sweep, rows_out * row, keeps, MOE)

    def _exchange(self, name: str, back: str, narrow_forward: bool) -> list[Op]:
        """Tokens go to their experts in the GEMMs' precision where the dispatcher can; sums come back in BF16."""
        if self.ep == 1:
            return []
        wide = self.tokens * self.model.hidden * BF16
        narrow = wide * max(1, ELEMENT_BYTES[self.b.dtype]) / BF16 if self.direct else wide

        def exchange(label: str, size: float) -> Instructions:
            if self.direct:
                return (Collective(label, "dispatch", ("ep",), size, self.routing),)
            return (Collective(label, "all_to_all", ("ep",), size * self.model.top_k * self.skew),)

        sizes = (narrow, wide) if narrow_forward else (wide, narrow)
        output = self._received() * self.model.hidden * BF16
        return [Op(exchange(name, sizes[0]), exchange(back, sizes[1]), output, 0, MOE, "exchange")]

    def _received(self) -> float:
        copies = self.ep * self.routing.reaches(1 / self.ep) if self.direct else self.model.top_k
        return self.tokens * self.skew * copies

    def _across_etp(self, gather: bool) -> list[Op]:
        size = self._received() * self.etp * self.model.hidden * BF16
        both = [
            (Collective("etp all-gather", "all_gather", ("etp",), size),),
            (Collective("etp reduce-scatter", "reduce_scatter", ("etp",), size),),
        ]
        return [Op(both[not gather], both[gather], size, 0, MOE)] if self.etp > 1 else []

    def _dispatch(self) -> list[Op]:
        """All-to-all sorts tokens on both sides of the wire, DeepEP on the far side, HybridEP on the way."""
        ops = []
        if not self.direct and self.ep > 1:
            ops.append(self._move("permute", self.tokens, self.tokens * self.model.top_k, routed=False))
        ops += self._exchange("ep dispatch", "ep combine", narrow_forward=True) + self._across_etp(gather=True)
        arrived = self._received() * self.etp if self.ep > 1 else self.tokens
        return [*ops, self._move("permute", arrived, self.rows, self.rows * self.model.hidden * self.b.saved)]

    def _combine(self) -> list[Op]:
        leaving = self._received() * self.etp if self.ep > 1 else self.tokens
        ops = [self._move("unpermute", self.rows, leaving)]
        ops += self._across_etp(gather=False) + self._exchange("ep combine", "ep dispatch", narrow_forward=False)
        if not self.direct and self.ep > 1:
            ops.append(self._move("unpermute", self.tokens * self.model.top_k, self.tokens, routed=False))
        return ops

    def _grouped(self, name: str, inner: int, out: int, keep: bool) -> Op:
        b, groups = self.b, self.local_experts
        rows, forward_dtype = self.rows / groups, b.training.expert_forward_precision or b.dtype
        forward = Gemm(name, rows, out, inner, forward_dtype, groups, routed=True)
        backward = (
            Gemm(name, rows, inner, out, b.dtype, groups, routed=True),
            Gemm(name, out, inner, rows, b.dtype, groups, b.grad_bytes, routed=True, weight_grad=True),
        )

        def casts(width: int, dtype: str) -> Instructions:
            own = () if self.stack.fused_moe else b.cast(self.rows * width, dtype, routed=True)
            return (*own, *b.cast_weight(groups * inner * out, dtype))

        output = self.rows * out * BF16
        # A grouped GEMM has no epilogue for a bias, so adding it and summing its gradient are passes of their own.
        bias = (MemoryBoundKernel("expert bias", output, "bias", routed=True),) * self.model.expert_bias
        ahead, back = (*casts(inner, forward_dtype), forward, *bias), (*bias, *casts(out, b.dtype), *backward)
        return Op(ahead, back, output, output * keep, MOE)

    def _activation(self, width: int) -> Op:
        """A fused grouped MLP does the activation and the quantising as its GEMMs write their results."""
        op = self.b.activation(self.rows * width, ("moe", "moe_act"), routed=True)
        return replace(op, forward=(), backward=()) if self.stack.fused_moe else op
