"""A whole model's parameters."""

from typing import NamedTuple

from planner.spec.model import Model
from planner.workload.params import embedding_params, head_params, layer_params


class ParamCounts(NamedTuple):
    total: int
    routed_experts: int
    active: int


def count_params(model: Model) -> ParamCounts:
    """The text model's parameters, without MTP. The active ones include both embeddings."""
    moe_layers = sum(model.is_moe(layer) for layer in range(model.layers))
    total = sum(p.elements for p in (*embedding_params(model), *head_params(model, not model.tied_embeddings)))
    routed = 0
    for moe, layers in ((True, moe_layers), (False, model.layers - moe_layers)):
        total += layers * sum(p.elements for p in layer_params(model, moe))
        routed += layers * sum(p.elements for p in layer_params(model, moe) if p.routed)
    return ParamCounts(total, routed, total - routed + routed * model.top_k // (model.experts or 1))
