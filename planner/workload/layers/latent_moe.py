"""Latent experts: tokens are projected down before they travel to their experts, and up after they are combined."""

from dataclasses import replace

from planner.workload.builder import OpBuilder
from planner.workload.layers.moe import MOE, Moe
from planner.workload.ops import Op
from planner.workload.params import Param, linear_params


class LatentMoe(Moe):
    """The router and the shared experts take the whole token. TP does not cut the two projections."""

    def body_params(self) -> list[Param]:
        model = self.model
        params = [
            *super().body_params(),
            *linear_params("latent down", model.expert_latent, model.hidden, bias=model.mlp_bias),
            *linear_params("latent up", model.hidden, model.expert_latent, bias=model.mlp_bias),
        ]
        if model.latent_norm:
            params.append(Param("latent norm", (model.expert_latent,)))
        return params

    def around_experts(self, build: OpBuilder, tokens: float, routed: list[Op]) -> list[Op]:
        hidden, latent = self.model.hidden, self.model.expert_latent
        elements = tokens * latent
        down = build.linear("latent down", tokens, hidden, latent, modules=MOE, saves_output=False)
        up = build.linear("latent up", tokens, latent, hidden, modules=MOE, saves_output=False)
        up = replace(up, saved_bytes=up.saved_bytes + elements * build.input_element_bytes)  # its input
        if not self.model.latent_norm:
            return [down, *routed, up]
        norm = build.norm("latent norm", elements, 0, MOE)
        return [down, *routed, replace(norm, saved_bytes=norm.saved_bytes + norm.output_bytes), up]
