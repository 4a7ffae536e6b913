"""When activation checkpointing, or LoRA, keeps more activations than a job without it."""

from dataclasses import replace

from planner.spec.dtypes import BF16, ELEMENT_BYTES
from planner.spec.scenario import Scenario
from planner.workload.blocks import checked_ops, model_blocks
from planner.workload.builder import OpBuilder
from planner.workload.recompute import RecomputePolicy, recompute_decisions

MORE = 1.02


def kept_bytes(scenario: Scenario, policy: RecomputePolicy) -> float:
    """What the model's decoder blocks keep of one microbatch for the backward pass, beside their inputs."""
    build = OpBuilder(scenario)
    decoders = [kind for kind in model_blocks(scenario.model) if kind.role == "decoder"]
    total = 0.0
    for kind in dict.fromkeys(decoders):
        ops = [op for layer in kind.layers for op in checked_ops(layer, build)]
        decisions = recompute_decisions(ops, policy, scenario.stack)
        total += decoders.count(kind) * sum(decision.saved_bytes for decision in decisions)
    return total


def per_op_keeps_more(scenario: Scenario) -> bool:
    """The per-op policy saves what EP's collectives deliver, in BF16, where no policy would save a quantised copy."""
    return scenario.training.recompute == "per-op" and kept_bytes(scenario, "per-op") > kept_bytes(scenario, "none")


def lora_keeps_more(scenario: Scenario) -> bool:
    """An adapter saves its input in BF16, where full training in a low precision saves a quantised copy."""
    training = scenario.training
    if not training.lora_rank or ELEMENT_BYTES[training.precision] >= BF16:
        return False
    full = replace(scenario, training=training.model_copy(update={"lora_rank": None}))
    return kept_bytes(scenario, training.recompute) > MORE * kept_bytes(full, training.recompute)
