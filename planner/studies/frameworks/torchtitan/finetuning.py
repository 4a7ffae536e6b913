"""LoRA and offload in torchtitan 0.3.0. In each reason, "it" is torchtitan."""

from planner.spec.scenario import Scenario
from planner.studies.frameworks.unsupported import UnsupportedParts, require, unsupported
from planner.studies.frameworks.ways_out import without_offload

LORA_MODULES = {
    "attention": ("wq", "wkv", "wk", "wv", "wqkv", "wq_a", "wq_b", "wkv_a", "wkv_b", "wo"),
    "mlp": ("w1", "w2", "w3"),
}
"""The last names of the linear modules, in any of its models, for each of `training.lora_targets` that it has."""
CPU_OFFLOAD = ("optimizer", "weights")
"""The `training.offload` of `enable_cpu_offload`."""


def lora_modules(scenario: Scenario) -> list[str]:
    """Those that the model has. Its GQA fuses q, k and v, and it stops on MLA's down-projections, which TP leaves."""
    model, modules = scenario.model, []
    if "attention" in scenario.training.lora_targets:
        modules += ["wq_b" if model.q_rank else "wq", "wkv_b", "wo"] if model.is_mla else ["wqkv", "wo"]
    if "mlp" in scenario.training.lora_targets and (model.has_dense_layers or model.shared_ffn):
        modules += LORA_MODULES["mlp"]
    return modules


def lora_limits(scenario: Scenario) -> UnsupportedParts:
    training = scenario.training
    if not training.lora_rank:
        return
    if "experts" in training.lora_targets and scenario.model.experts:
        others = ["attention", "mlp"] if "mlp" in training.lora_targets else ["attention"]
        kept = [target for target in training.lora_targets if target != "experts"]
        reason = "it adapts linear modules, and its routed experts are none"
        yield unsupported(scenario, "training.lora_targets", reason, kept if lora_modules(scenario) else others)
    yield from require(scenario, "optimizer.name", "adamw", reason="its Muon takes no adapters")
    master = scenario.optimizer.master_dtype
    if training.frozen_dtype != master:
        reason = "it stores frozen weights in the adapters' optimizer.master_dtype"
        all_in_bf16 = {"training.frozen_dtype": "bf16", "optimizer.master_dtype": "bf16"}
        yield unsupported(scenario, "training.frozen_dtype", reason, master, all_in_bf16)


def offload_limits(scenario: Scenario) -> UnsupportedParts:
    offload = scenario.training.offload
    if "activations" in offload:
        without = without_offload(scenario, "activations")
        yield unsupported(scenario, "training.offload", "it offloads no activations", without)
    state = [part for part in offload if part in CPU_OFFLOAD]
    if not state:
        return
    if len(state) < len(CPU_OFFLOAD):
        ways = [list(CPU_OFFLOAD), without_offload(scenario, *CPU_OFFLOAD)]
        yield unsupported(scenario, "training.offload", "it offloads weights and optimizer together", *ways)
    yield from require(scenario, "training.offload_fraction", 1.0, reason="it offloads all or nothing")
    yield from require(scenario, "stack.cuda_graphs", "none", reason="no graph holds the CPU's part of a pass")
    master = scenario.optimizer.master_dtype
    yield from require(scenario, "optimizer.state_dtype", master, reason="on the CPU, moments have the weights' dtype")
