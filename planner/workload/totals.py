"""A whole model's parameters and FLOPs, as sums over its layers."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from planner.spec.model import Model
from planner.spec.scenario import Scenario
from planner.workload import lora
from planner.workload.blocks import model_blocks
from planner.workload.layers.base import Layer


class ParamCounts(NamedTuple):
    total: int
    routed_experts: int
    active: int  # that one token uses, with both embeddings


@lru_cache(maxsize=256)
def layer_counts(model: Model, mtp_layers: int = 0) -> Counter[Layer]:
    """How many the model has of each layer, from the embedding to the head."""
    return Counter(layer for block in model_blocks(model, mtp_layers) for layer in block.layers)


@lru_cache(maxsize=256)
def count_params(model: Model) -> ParamCounts:
    """The text model's parameters, without MTP."""
    total = routed = active = 0
    for layer, count in layer_counts(model).items():
        params = [param for param in layer.params() if not param.tied]
        total += count * sum(param.elements for param in params)
        routed += count * sum(param.elements for param in params if param.routed)
        active += count * sum(layer.active_elements(param) for param in params)
    return ParamCounts(total, routed, active)


def count_trained_params(scenario: Scenario) -> int:
    """All of the model's parameters or, with LoRA, those of its adapters. MTP is left out."""
    if not scenario.training.lora_rank:
        return count_params(scenario.model).total
    layers = layer_counts(scenario.model).items()
    return sum(count * param.elements for layer, count in layers for param in lora.adapters(layer, scenario.training))


def model_flops_per_token(scenario: Scenario) -> float:
    """The work that the mathematics asks for: forward and backward, causal, without recompute or Newton-Schulz."""
    layers = layer_counts(scenario.model, scenario.training.mtp_layers)
    return sum(count * lora.flops_per_token(layer, scenario.training) for layer, count in layers.items())
