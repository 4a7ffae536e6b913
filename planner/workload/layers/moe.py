"""The mixture-of-experts layer: router, dispatch, routed and shared experts, and combine."""

from dataclasses import dataclass, replace

from planner.mesh.shards import ceil_div
from planner.spec.dtypes import BF16, ELEMENT_BYTES, FP32
from planner.workload.builder import OpBuilder
from planner.workload.graph_capacity import allocated_load
from planner.workload.imbalance import busiest_rank_load, is_round_robin
from planner.workload.layers.base import EvenSplit, FeedForward
from planner.workload.layers.mlp import input_projections, mlp_ops, mlp_params
from planner.workload.ops import Collective, Gemm, Instructions, MemoryBoundKernel, Op, Routing, Sync
from planner.workload.params import Param, linear_params
from planner.workload.serving_builder import ServingOpBuilder
from planner.workload.tensor_parallel import tp_collective

MOE = ("moe",)


class Moe(FeedForward):
    axes = ("ep", "etp")
    recompute_modules = ("layernorm", "moe", "moe_act")

    def body_params(self) -> list[Param]:
        model = self.model
        params = linear_params("router", model.experts, model.hidden, bias=model.router_bias)
        if model.shared_ffn:
            params += mlp_params(model, "shared", model.shared_ffn, model.mlp_bias)
        if model.shared_gate:
            params.append(Param("shared scale", (1, model.hidden)))
        for param in mlp_params(model, "expert", model.expert_ffn, model.expert_bias, model.expert_hidden):
            tp_dim = None if param.tp_dim is None else param.tp_dim + 1
            params.append(replace(param, shape=(model.experts, *param.shape), tp_dim=tp_dim, routed=True))
        return params

    def active_elements(self, param: Param) -> int:
        if param.routed:
            return param.elements * self.model.top_k // self.model.experts
        return param.elements

    def even_splits(self) -> list[EvenSplit]:
        return [EvenSplit(("ep",), self.model.experts, "experts")]

    def saved_input_element_bytes(self, build: OpBuilder) -> float:
        """The router runs in BF16, so beside a quantised input it saves one of its own."""
        if build.input_element_bytes < BF16:
            return build.input_element_bytes + BF16
        return build.input_element_bytes

    def body_ops(self, build: OpBuilder) -> list[Op]:
        return MoeOps(build, training_flow(build)).ops(self)

    def around_experts(self, build: OpBuilder, tokens: float, routed: list[Op]) -> list[Op]:
        """The ops from the dispatch to the combine, with anything that a rank does to its `tokens` before and after."""
        return routed

    def body_serve_ops(self, build: ServingOpBuilder) -> list[Op]:
        ops = MoeOps(build, serving_flow(build)).ops(self)
        if build.instance.dp > 1:
            return ops
        # In one attention group every rank has every token, so nothing travels but one sum at the end.
        local_ops = [replace(op, forward=_without_collectives(op.forward)) for op in ops]
        return [*local_ops, Op((tp_collective("all_reduce", build.residual_bytes),))]


def _without_collectives(instructions: Instructions) -> Instructions:
    return tuple(instruction for instruction in instructions if not isinstance(instruction, Collective))


@dataclass(frozen=True)
class TokenFlow:
    """How many tokens pass each point of the layer on the busiest rank."""

    tokens: float  # that it routes
    received: float  # copies that the dispatch brings to it
    expert_rows: float  # (token, expert) pairs that its experts compute
    local_experts: int  # that have any rows
    routing: Routing
    deduplicated: bool  # whether a token goes to a rank once, as with DeepEP and HybridEP, or once for each expert
    saved_share: float = 1.0  # of the busiest rank's activations, that a rank saves in the mean layer
    low_latency: bool = False  # to save a hop, decoding sends a token straight to each of its experts


def training_flow(build: OpBuilder) -> TokenFlow:
    model, layout = build.model, build.layout
    imbalance = busiest_rank_load(build.scenario)
    routing = Routing(model.experts, model.top_k, model.expert_groups, model.top_groups, imbalance)
    routing = replace(routing, round_robin=is_round_robin(build.scenario))
    deduplicated = build.stack.dispatcher != "all-to-all" and layout.ep > 1
    copies = layout.ep * routing.reaches(1 / layout.ep) if deduplicated else model.top_k
    tokens = build.tokens / build.tp
    return TokenFlow(
        tokens=tokens,
        received=tokens * imbalance * copies,
        expert_rows=tokens * model.top_k * imbalance * layout.etp,
        local_experts=model.experts // layout.ep,
        routing=routing,
        deduplicated=deduplicated,
        saved_share=allocated_load(build.scenario) / imbalance,
    )


def serving_flow(build: ServingOpBuilder) -> TokenFlow:
    """Only the experts that some token chose are read."""
    model, instance, batch = build.model, build.instance, build.batch
    flow = training_flow(build)
    if instance.dp == 1:
        flow = replace(flow, tokens=build.tokens, received=build.tokens / instance.etp)
    elif instance.ep == 1:
        flow = replace(flow, received=flow.tokens)
    all_tokens = batch.tokens * batch.groups
    slots = instance.expert_slots(model)
    active_experts = build.experts_read(slots, all_tokens)
    rows = max(active_experts, all_tokens * model.top_k * flow.routing.imbalance / instance.ep)
    return replace(flow, expert_rows=rows, local_experts=active_experts, low_latency=batch.decoding)


class MoeOps:
    """The ops for a flow of tokens, from the normed input to the combined output.

    The all-to-all dispatcher sorts tokens on both sides of the wire, DeepEP on the far side, and HybridEP on the way.
    """

    def __init__(self, build: OpBuilder, flow: TokenFlow) -> None:
        self.build = build
        self.flow = flow
        self.model = build.model
        self.stack = build.stack
        self.ep = build.layout.ep
        self.etp = build.layout.etp
        self.row_bytes = self.model.expert_hidden * BF16
        self.sorts_before_sending = self.ep > 1 and not flow.deduplicated
        self.combines_in_fp32 = self.stack.habits.combines_in_fp32 and not (self.stack.fused or flow.deduplicated)
        self.arrived = flow.received * self.etp if self.ep > 1 else flow.tokens

    def ops(self, layer: Moe) -> list[Op]:
        build, model = self.build, self.model
        ops = self._router()
        if model.shared_ffn:
            up, activation, down = mlp_ops(build, "shared", model.shared_ffn, MOE)
            ops += [replace(op, role="shared expert") for op in (self._before_activation(up), activation, down)]
        share = self.flow.saved_share
        routed = [
            replace(op, saved_bytes=op.saved_bytes * share, kept_share=share)
            for op in (*self._dispatch(), *self._experts(), *self._combine())
        ]
        if self.combines_in_fp32:  # just before a token's top-k outputs are added up
            routed.insert(-1, self._fp32_weighting())
        ops += layer.around_experts(build, self.flow.tokens, routed)
        if build.tp > 1 and not build.layout.sequence_parallel:  # each TP rank routed its own slice of the tokens
            gather = (tp_collective("all_gather", build.residual_bytes),)
            ops.append(Op(gather, gather, output_bytes=build.residual_bytes, modules=MOE))
        return ops

    def _router(self) -> list[Op]:
        """The host has to read the token counts before it can launch what follows."""
        model, tokens = self.model, self.flow.tokens
        scores = self.build.linear("router", tokens, model.hidden, model.experts, modules=MOE, dtype="bf16")
        score_bytes = FP32 * tokens * model.experts
        launches = self.stack.tuning.router_launches  # half of them read and write every score
        top_k = MemoryBoundKernel("top-k", launches * score_bytes, "copy", launches)
        return [scores, Op((top_k, Sync()), (top_k,), output_bytes=score_bytes, saved_bytes=score_bytes, modules=MOE)]

    def _dispatch(self) -> list[Op]:
        flow = self.flow
        ops = []
        if self.sorts_before_sending:
            ops.append(self._permute("permute", flow.tokens, flow.tokens * self.model.top_k, routed=False))
        if self.ep > 1:
            ops.append(self._moving(*self._ep_collectives(), across_ep=True))
        if self.etp > 1:
            ops.append(self._moving(*self._etp_collectives(), across_ep=False))
        by_expert = self._sort_by_expert("permute", self.arrived, flow.expert_rows)
        saved_bytes = flow.expert_rows * self.model.expert_hidden * self.build.input_element_bytes
        return [*ops, replace(by_expert, saved_bytes=saved_bytes)]

    def _combine(self) -> list[Op]:
        """The dispatch in reverse: each of its collectives is the other's gradient."""
        flow = self.flow
        ops = [self._sort_by_expert("unpermute", flow.expert_rows, self.arrived)]
        if self.etp > 1:
            gather, scatter = self._etp_collectives()
            ops.append(self._moving(scatter, gather, across_ep=False))
        if self.ep > 1:
            dispatch, combine = self._ep_collectives()
            ops.append(self._moving(combine, dispatch, across_ep=True))
        if self.sorts_before_sending:
            ops.append(self._permute("unpermute", flow.tokens * self.model.top_k, flow.tokens, routed=False))
        return ops

    def _fp32_weighting(self) -> Op:
        """Widen the experts' outputs, multiply them by the routing weights, and narrow them: a kernel for each."""
        elements = self.flow.tokens * self.model.top_k * self.model.expert_hidden
        cast, scale = elements * (BF16 + FP32), elements * 2 * FP32
        weights_gradient = elements * 4 * FP32  # a product of two tensors, and its sum
        forward = MemoryBoundKernel("routing weights", 2 * cast + scale, "copy", launches=3, broadcasts=True)
        backward = replace(forward, bytes=forward.bytes + weights_gradient, launches=5)
        return Op((forward,), (backward,), output_bytes=elements * BF16, saved_bytes=elements * FP32, modules=MOE)

    def _moving(self, forward: Collective, backward: Collective, across_ep: bool) -> Op:
        if not across_ep:
            return Op((forward,), (backward,), output_bytes=forward.bytes, modules=MOE)
        received_bytes = self.flow.received * self.row_bytes
        return Op((forward,), (backward,), output_bytes=received_bytes, modules=MOE, role="ep collective")

    def _ep_collectives(self) -> tuple[Collective, Collective]:
        """Tokens go to their experts in the GEMMs' precision where the stack can. Sums come back in BF16."""
        bf16_bytes = self.flow.tokens * self.row_bytes
        sent_bytes = bf16_bytes
        if self.flow.deduplicated and self.stack.habits.quantises_dispatch:
            sent_bytes = bf16_bytes * max(1, ELEMENT_BYTES[self.build.dtype]) / BF16  # never narrower than FP8
        return self._ep_collective("ep dispatch", sent_bytes), self._ep_collective("ep combine", bf16_bytes)

    def _ep_collective(self, name: str, one_copy_bytes: float) -> Collective:
        routing = self.flow.routing
        if not self.flow.deduplicated:
            return Collective(name, "all_to_all", ("ep",), one_copy_bytes * routing.top_k * routing.imbalance)
        routing = replace(routing, token_bytes=one_copy_bytes / self.flow.tokens)
        if self.flow.low_latency:  # each of a token's top-k copies goes to one rank
            each_copy = replace(routing, experts=self.ep, top_k=1, groups=1, top_groups=1, exchanges_counts=False)
            return Collective(name, "dispatch", ("ep",), one_copy_bytes * routing.top_k, each_copy)
        return Collective(name, "dispatch", ("ep",), one_copy_bytes, routing)

    def _etp_collectives(self) -> tuple[Collective, Collective]:
        size = self.flow.received * self.etp * self.row_bytes
        return (
            Collective("etp all-gather", "all_gather", ("etp",), size),
            Collective("etp reduce-scatter", "reduce_scatter", ("etp",), size),
        )

    def _sort_by_expert(self, name: str, rows_in: float, rows_out: float) -> Op:
        """A rank with one expert has nothing to sort, if the senders have sorted its rows out."""
        op = self._permute(name, rows_in, rows_out)
        if self.sorts_before_sending and self.model.experts == self.ep:
            return replace(op, forward=(), backward=())
        return op

    def _permute(self, name: str, rows_in: float, rows_out: float, routed: bool = True) -> Op:
        """Gather rows into a new order. Its gradient scatters them back."""
        kernel = MemoryBoundKernel(name, (rows_in + rows_out) * self.row_bytes, "routing", launches=3, routed=routed)
        if self.flow.deduplicated and self.stack.dispatcher == "hybridep":
            kernel = replace(kernel, bytes=kernel.bytes * self.stack.tuning.in_flight_sort_share, launches=1)
        return Op((kernel,), (kernel,), output_bytes=rows_out * self.row_bytes, modules=MOE)

    def _experts(self) -> list[Op]:
        build, model = self.build, self.model
        width = ceil_div(model.expert_ffn, self.etp)
        activation = build.activation(self.flow.expert_rows * width, ("moe", "moe_act"), routed=True)
        if self.stack.fused_moe:  # which does the activation and the quantising as its GEMMs write their results
            activation = replace(activation, forward=(), backward=())
        hidden = model.expert_hidden
        up = self._grouped_linear("expert up", hidden, width * len(input_projections(model)), saves_output=True)
        keeps_output = self.stack.keeps_expert_output and not self.combines_in_fp32
        down = self._grouped_linear("expert down", width, hidden, keeps_output)
        if self.stack.fused_moe and not self.stack.habits.quantises_dispatch:  # no GEMM wrote what arrives in BF16
            arrived = self.flow.expert_rows * hidden
            up = replace(up, forward=(*build.cast(arrived, build.expert_dtype, routed=True), *up.forward))
            down = replace(down, backward=(*build.cast(arrived, build.dtype, routed=True), *down.backward))
        return [self._before_activation(up), activation, down]

    def _before_activation(self, up: Op) -> Op:
        """An expert's first GEMM, whose output the activation may save in FP8."""
        if not self.stack.fp8_swiglu_input:
            return up
        return replace(up, saved_bytes=up.saved_bytes - up.output_bytes * (1 - ELEMENT_BYTES["fp8"] / BF16))

    def _grouped_linear(self, name: str, in_width: int, out_width: int, saves_output: bool) -> Op:
        build, experts = self.build, self.flow.local_experts
        rows = self.flow.expert_rows / experts
        forward = Gemm(name, rows, out_width, in_width, build.expert_weight_dtype, experts, routed=True)
        input_grad = Gemm(name, rows, in_width, out_width, build.dtype, experts, routed=True)
        weight_grad = Gemm(
            name,
            out_width,
            in_width,
            rows,
            build.dtype,
            experts,
            build.grad_element_bytes,
            routed=True,
            weight_grad=True,
        )
        weights = experts * in_width * out_width
        output_bytes = self.flow.expert_rows * out_width * BF16
        bias: Instructions = ()
        if self.model.expert_bias:  # a grouped GEMM has no epilogue, so the bias and its gradient are kernels too
            eager = not self.stack.fused_moe
            bias = (MemoryBoundKernel("expert bias", output_bytes, "bias", routed=True, broadcasts=eager),)
        return Op(
            forward=(*self._casts(in_width, weights, build.expert_dtype), forward, *bias),
            backward=(*bias, *self._casts(out_width, weights, build.dtype), input_grad, weight_grad),
            output_bytes=output_bytes,
            saved_bytes=output_bytes if saves_output else 0,
            modules=MOE,
        )

    def _casts(self, row_width: int, weights: int, dtype: str) -> Instructions:
        """Quantise a grouped GEMM's rows and weights."""
        cast_weights = self.build.cast_weight(weights, dtype)
        if self.stack.fused_moe:
            return cast_weights
        return (*self.build.cast(self.flow.expert_rows * row_width, dtype, routed=True), *cast_weights)
