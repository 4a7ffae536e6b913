"""The models and the settings that torchtitan 0.3.0 lacks, whatever the layout. In each reason, "it" is torchtitan."""

from planner.spec.scenario import Scenario
from planner.studies.frameworks.dispatchers import dispatcher_settings
from planner.studies.frameworks.torchtitan.finetuning import lora_limits, offload_limits
from planner.studies.frameworks.torchtitan.flavors import (
    DEEPSEEK_PACKAGE,
    KIMI_PACKAGE,
    flavor_of,
    is_only_multimodal,
    package_of,
)
from planner.studies.frameworks.unsupported import UnsupportedParts, require, unsupported
from planner.workload.graph_capacity import graphs_experts

# The precisions that it lacks, and the nearest that it has.
NEAREST_PRECISION = {"fp16": "bf16", "fp8-block": "fp8"}


def attention_kernels(scenario: Scenario) -> list[str]:
    """The kernels that it can run for this model, of those that the planner has a curve for, the fastest first.

    Its variable-length attention has no MLA, and takes the newest FlashAttention that the GPU has. On Blackwell,
    that is one with no curve.
    """
    system = scenario.system
    if scenario.model.is_mla:
        return ["flex"]
    if "flash3" in system.curves.attention_kernels:
        return ["flash3", "flex"]
    is_blackwell = system.vendor == "nvidia" and "mxfp8" in system.precisions
    if is_blackwell:
        return ["flex"]
    return ["flash2", "flex"]


def uses_async_tp(scenario: Scenario) -> bool:
    return scenario.stack.tp_overlap and scenario.layout.tp > 1 and scenario.layout.sequence_parallel


def model_limits(scenario: Scenario) -> UnsupportedParts:
    if is_only_multimodal(scenario.model):
        reason = "it has this model only with a vision encoder and image data, which the plan does not count"
        yield unsupported(scenario, "model", reason)
    elif not flavor_of(scenario.model):
        yield unsupported(scenario, "model", "it defines no model of this shape")


def setting_limits(scenario: Scenario) -> UnsupportedParts:
    yield from lora_limits(scenario)
    yield from offload_limits(scenario)
    yield from _optimizer(scenario)
    yield from _training(scenario)
    yield from _attention(scenario)
    yield from _switches(scenario)
    yield from dispatcher_settings(scenario)
    yield from _cuda_graphs(scenario)


def _optimizer(scenario: Scenario) -> UnsupportedParts:
    optimizer = scenario.optimizer
    yield from require(scenario, "optimizer.master_dtype", "fp32", "bf16", reason="it stores no weights in FP16")
    if optimizer.master_dtype == "bf16":
        reason = "with BF16 weights its moments are BF16 too"
        yield from require(scenario, "optimizer.state_dtype", "bf16", reason=reason)
    if optimizer.name != "muon":
        return
    if package_of(scenario.model) != KIMI_PACKAGE:
        yield unsupported(scenario, "optimizer.name", "it sets up Muon only for Kimi K2 and Moonlight", "adamw")
        return
    reason = "its Muon always exchanges shards"
    yield from require(scenario, "optimizer.distribution", "all-to-all", None, reason=reason)
    yield from require(scenario, "optimizer.ns_variant", "standard", reason="it has only the standard iteration")
    yield from require(scenario, "optimizer.per_head", True, reason="its Muon takes the up-projections by head")
    yield from require(scenario, "optimizer.fuse_gate_up", False, reason="its Muon takes gate and up apart")
    yield from require(scenario, "optimizer.share_across_replicas", False, reason="each replica repeats the work")
    if optimizer.master_dtype == "fp32":
        yield from require(scenario, "optimizer.state_dtype", "fp32", reason="Muon's momentum has the weights' dtype")


def _training(scenario: Scenario) -> UnsupportedParts:
    training = scenario.training
    if training.mtp_layers and package_of(scenario.model) != DEEPSEEK_PACKAGE:
        yield unsupported(scenario, "training.mtp_layers", "only its DeepSeek models have MTP", 0)
    elif training.mtp_layers:
        yield from require(scenario, "stack.loss", "fused", "full", reason="its MTP loss is not chunked")
    if training.precision in NEAREST_PRECISION:
        reason = "it has BF16, row-wise FP8, MXFP8 and NVFP4"
        yield unsupported(scenario, "training.precision", reason, NEAREST_PRECISION[training.precision])
    if scenario.model.experts:
        if training.precision == "nvfp4":
            yield unsupported(scenario, "training.precision", "it has no NVFP4 experts", "mxfp8")
        yield from require(scenario, "training.expert_forward_precision", None, reason="it has no NVFP4 experts")


def _attention(scenario: Scenario) -> UnsupportedParts:
    yield from require(scenario, "stack.fp8_attention", False, reason="it has no FP8 attention")
    kernels = attention_kernels(scenario)
    if scenario.stack.attention not in kernels:
        reason = f"of the kernels with a curve, it can run {' or '.join(kernels)} here"
        yield unsupported(scenario, "stack.attention", reason, *kernels)


def _switches(scenario: Scenario) -> UnsupportedParts:
    yield from require(scenario, "stack.dp_overlap", True, reason="fully_shard always prefetches")
    yield from require(scenario, "stack.grad_dtype", "fp32", reason="it reduces gradients in FP32")
    yield from require(scenario, "stack.gather_dtype", "bf16", reason="it gathers weights in BF16")
    if scenario.model.experts:
        yield from require(scenario, "stack.fused_moe", False, reason="it has no fused grouped MLP")
        yield from require(scenario, "stack.fp8_swiglu_input", False, reason="it saves the activation's input in BF16")
    if scenario.layout.ep > 1:
        reason = "it does not overlap dispatch with the experts' work"
        yield from require(scenario, "stack.ep_overlap", False, reason=reason)
    if uses_async_tp(scenario) and not scenario.stack.compile:
        yield unsupported(scenario, "stack.tp_overlap", "its asynchronous TP needs stack.compile", False)


def _cuda_graphs(scenario: Scenario) -> UnsupportedParts:
    stack = scenario.stack
    if stack.cuda_graphs == "partial":
        yield unsupported(scenario, "stack.cuda_graphs", "it captures the whole pass or nothing", "none")
    elif graphs_experts(scenario) and stack.dispatcher != "hybridep":
        yield unsupported(scenario, "stack.cuda_graphs", "with EP its graphs work only through HybridEP", "none")
    elif graphs_experts(scenario):
        yield from require(scenario, "stack.paged_stash", False, reason="it has no paged stash")
    if scenario.model.experts and stack.cuda_graphs != "full":
        reason = "it drops tokens only in HybridEP's fixed buffers, which are for full CUDA graphs"
        yield from require(scenario, "training.capacity_factor", None, reason=reason)
