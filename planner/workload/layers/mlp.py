"""The dense MLP, plain or gated. An MoE layer's shared and routed experts have the same shape."""

from dataclasses import replace

from planner.spec.model import Model
from planner.workload.builder import OpBuilder
from planner.workload.layers.base import FeedForward
from planner.workload.ops import Op
from planner.workload.params import COLUMN, ROW, Param, linear_params


class Mlp(FeedForward):
    recompute_modules = ("layernorm", "mlp")

    def body_params(self) -> list[Param]:
        return mlp_params(self.model, "mlp", self.model.ffn, self.model.mlp_bias)

    def body_ops(self, build: OpBuilder) -> list[Op]:
        return mlp_ops(build, "mlp", self.model.ffn, modules=("mlp",))


def input_projections(model: Model) -> tuple[str, ...]:
    """The matrices before the activation, which run as one GEMM."""
    return ("gate", "up") if model.gated else ("up",)


def mlp_params(model: Model, name: str, width: int, bias: bool, hidden: int = 0) -> list[Param]:
    """`hidden` is the width of its input and output, where that is not the model's."""
    hidden = hidden or model.hidden
    params = []
    for projection in input_projections(model):
        params += linear_params(f"{name} {projection}", width, hidden, COLUMN, bias)
    return params + linear_params(f"{name} down", hidden, width, ROW, bias)


def mlp_ops(build: OpBuilder, name: str, width: int, modules: tuple[str, ...]) -> list[Op]:
    hidden = build.model.hidden
    own_width = build.per_rank(width)
    fused_widths = (own_width,) * len(input_projections(build.model))
    up = build.linear(f"{name} up", build.tokens, hidden, sum(fused_widths), "column", modules=modules)
    return [
        replace(up, matmul_widths=fused_widths),
        build.activation(build.tokens * own_width, modules),
        build.linear(f"{name} down", build.tokens, own_width, hidden, "row", modules=modules, saves_output=False),
    ]
