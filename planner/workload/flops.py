"""Model FLOPs: the work that the mathematics asks for, whatever the layout and the kernels add."""

from planner.spec.scenario import Scenario
from planner.workload import params
from planner.workload.layers.attention import attended_keys, causal_keys, document_span


def model_flops_per_token(scenario: Scenario) -> float:
    """Forward and backward, with causal attention, and without recompute or Newton-Schulz."""
    model, mtp = scenario.model, scenario.training.mtp_layers
    kinds = [(model.is_moe(layer), model.is_windowed(layer)) for layer in range(model.layers)]
    kinds += kinds[-1:] * mtp
    layers = sum(kinds.count(kind) * _layer(scenario, *kind) for kind in sorted(set(kinds)))
    joins = mtp * sum(p.elements for p in params.mtp_params(model) if p.matrix)
    return layers + 6 * ((1 + mtp) * model.vocab * model.hidden + joins)


def _layer(scenario: Scenario, moe: bool, windowed: bool) -> float:
    model, keys = scenario.model, attended_keys(scenario, windowed)
    matrices = [p for p in params.layer_params(model, moe) if p.matrix]
    weights = sum(p.elements * model.top_k // model.experts if p.routed else p.elements for p in matrices)
    attention = model.heads * keys * (model.qk_dim + model.v_dim)
    indexer = model.index_heads * model.index_dim * (2 * causal_keys(document_span(scenario)) + 4 * keys)
    return 6 * (weights + attention) + indexer
