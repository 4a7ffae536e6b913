"""The defaults and the rules of legality for LoRA and offload."""

from planner.files.errors import refuse
from planner.spec.scenario import LORA_TARGETS, Scenario, Training
from planner.workload.layers import distinct_layers
from planner.workload.lora import target_of


def lora_targets_of(scenario: Scenario) -> list[str]:
    """The values of `training.lora_targets` for which the model has matrices."""
    layers = distinct_layers(scenario.model)
    found = {target_of(layer, one.name, one.routed) for layer in layers for one in layer.params() if one.matrix}
    return [target for target in LORA_TARGETS if target in found]


def resolved_training(scenario: Scenario) -> Training:
    """Unless told, LoRA adapts all the matrices that it can."""
    training = scenario.training
    if training.lora_rank and not training.lora_targets:
        return training.model_copy(update={"lora_targets": tuple(lora_targets_of(scenario))})
    return training


def check_lora(scenario: Scenario) -> None:
    training = scenario.training
    if not training.lora_rank or not training.lora_targets:
        return
    possible = lora_targets_of(scenario)
    if not any(target in possible for target in training.lora_targets):
        rule = f"{scenario.model.name} has no such matrices, so nothing would be trained"
        raise refuse("training.lora_targets", list(training.lora_targets), rule, [",".join(possible)])


def check_offload(scenario: Scenario) -> None:
    """The rules that hold whatever the layout."""
    training = scenario.training
    offload = list(training.offload)
    if "optimizer" in offload and scenario.optimizer.name != "adamw":
        rule = "an offloaded optimizer runs on the CPU, which does AdamW but not Muon"
        raise refuse("training.offload", offload, rule, ["optimizer.name = adamw"])
    if "weights" in offload and "optimizer" not in offload and not training.lora_rank:
        rule = "trained weights are updated where they are stored, so the optimizer has to go too"
        raise refuse("training.offload", offload, rule, [",".join(["optimizer", *offload])])


def offload_allows(scenario: Scenario, sharding: str) -> bool:
    """Only FSDP fetches a block's weights when it needs them."""
    return sharding == "fsdp" or "weights" not in scenario.training.offload


def check_offloaded_layout(scenario: Scenario) -> None:
    sharding = scenario.layout.sharding
    if not offload_allows(scenario, sharding):
        rule = "it keeps whole weights on the GPU, and training.offload has weights"
        raise refuse("layout.sharding", sharding, rule, ["fsdp"])
