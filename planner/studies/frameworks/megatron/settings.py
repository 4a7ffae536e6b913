"""Models and settings that Megatron-Core 0.21.0 lacks, whatever the layout. In each reason, "it" is Megatron."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from planner.spec.model import Model
from planner.spec.scenario import Scenario
from planner.studies.frameworks.dispatchers import dispatcher_settings
from planner.studies.frameworks.megatron import layers, offload
from planner.studies.frameworks.unsupported import Change, UnsupportedParts, require, unsupported
from planner.workload.params import allows_fp8_param_gather


class RequiredCpMode(NamedTuple):
    """The only `layout.cp_mode` that a model's attention has."""

    mode: str
    reason: str


def required_cp_mode(model: Model) -> RequiredCpMode | None:
    if model.has_sparse_kernel:
        return RequiredCpMode("all-gather", "its sparse attention always gathers")
    if model.attention_sinks:
        return RequiredCpMode("all-to-all", "its attention sinks work only with all-to-all CP")
    return None


def required_layout(scenario: Scenario) -> Iterator[Change]:
    required = required_cp_mode(scenario.model)
    if required and required.mode != scenario.layout.cp_mode and not scenario.search.cp_mode:
        yield Change("layout.cp_mode", required.mode, required.reason)


def has_every_bias(model: Model) -> bool:
    """Whether every linear layer has a bias. Megatron has one switch for them all, and one more for QKV alone."""
    biases = [model.qkv_bias, model.out_bias]
    if model.shared_ffn or model.has_dense_layers:
        biases.append(model.mlp_bias)
    if model.experts:
        biases += [model.expert_bias, model.router_bias]
    return all(biases)


def model_limits(scenario: Scenario) -> UnsupportedParts:
    """Neither LoRA nor a kind of layer has a way out. For a small part, the way out is the model without it."""
    model = scenario.model
    if scenario.training.lora_rank:
        reason = "Megatron-LM has no LoRA: Megatron-Bridge and ms-swift add it"
        yield unsupported(scenario, "training.lora_rank", reason)
    yield from layers.missing_layers(scenario)
    yield from layers.fixed_shapes(scenario)
    without: dict[str, Any] = {}
    if model.norms_per_layer > 2:
        without["norms_per_layer"] = 2
    if model.qk_norm == "layer":
        without["qk_norm"] = "none"
    if model.window_kind == "chunked":
        without["window_kind"] = {"model.window": 0, "model.window_kind": "sliding", "model.window_pattern": "W"}
    if not model.is_mla and model.v_dim != model.nope_dim:
        without["v_head_dim"] = 0
    if not has_every_bias(model):
        biases = ("out_bias", "mlp_bias", "expert_bias", "router_bias")
        without |= {bias: False for bias in biases if getattr(model, bias)}
    for key, way_out in without.items():
        yield unsupported(scenario, f"model.{key}", "no argument builds this", way_out)


def setting_limits(scenario: Scenario) -> UnsupportedParts:
    if scenario.optimizer.name == "muon":
        yield from _muon(scenario)
    yield from offload.setting_limits(scenario)
    yield from layers.setting_limits(scenario)
    yield from _dtypes(scenario)
    yield from _kernels(scenario)


def _muon(scenario: Scenario) -> UnsupportedParts:
    if scenario.optimizer.distribution == "all-to-all" and scenario.layout.sharding != "ddp":
        yield unsupported(scenario, "optimizer.distribution", "its Muon gives each matrix an owner", "owner")
    if scenario.model.gated:
        yield from require(scenario, "optimizer.fuse_gate_up", True, reason="it stores gate and up as one matrix")
    if scenario.training.precision == "fp16":
        yield unsupported(scenario, "training.precision", "its Muon has no FP16", "bf16")
    yield from require(scenario, "optimizer.ns_variant", "symmetric", "standard", reason="it has no Gram iteration")
    yield from require(scenario, "optimizer.share_across_replicas", False, reason="each replica repeats the work")
    yield from require(scenario, "optimizer.state_dtype", "fp32", reason="only its distributed Adam has BF16 moments")


def _dtypes(scenario: Scenario) -> UnsupportedParts:
    precision = scenario.training.precision
    weight_dtype = "fp16" if precision == "fp16" else "bf16"
    if scenario.model.experts:
        yield from require(scenario, "training.expert_forward_precision", None, reason="one recipe covers both passes")
    if scenario.stack.grad_dtype != "fp32":
        yield from require(
            scenario, "stack.grad_dtype", weight_dtype, reason="16-bit gradients have the weights' dtype"
        )
    if scenario.layout.sharding != "ddp":
        yield from _gather_dtype(scenario, weight_dtype)


def _gather_dtype(scenario: Scenario, weight_dtype: str) -> UnsupportedParts:
    """The script has `--fp8-param-gather` wherever it is allowed, since the estimate of memory rests on it."""
    allows_fp8 = allows_fp8_param_gather(scenario)
    if allows_fp8 and scenario.training.precision != "mxfp8":
        reason = "the estimate has FP8 weights replace the BF16 ones, and --fp8-param-gather then gathers them in FP8"
        yield from require(scenario, "stack.gather_dtype", "fp8", reason=reason)
        return
    # The two 16-bit dtypes cost the same, and the default is BF16 even for an FP16 run.
    gather_dtypes = [weight_dtype, "bf16", "fp8"] if allows_fp8 else [weight_dtype, "bf16"]
    reason = "it gathers weights in the dtype that it stores them in"
    yield from require(scenario, "stack.gather_dtype", *gather_dtypes, reason=reason)


def _kernels(scenario: Scenario) -> UnsupportedParts:
    model = scenario.model
    stack = scenario.stack
    yield from require(scenario, "stack.loss", "fused", "full", reason="it has no chunked loss")
    yield from require(scenario, "stack.fp8_attention", False, reason="no argument turns it on")
    if stack.attention == "flex":
        yield unsupported(scenario, "stack.attention", "it has no FlexAttention", "cudnn")
    elif stack.attention in ("flash2", "flash3") and model.attention_sinks and not model.compress_pattern:
        yield unsupported(scenario, "stack.attention", "its FlashAttention has no attention sinks", "cudnn")
    if not model.experts:
        return
    yield from require(scenario, "stack.fp8_swiglu_input", False, reason="no argument turns it on")
    if not model.gated:
        yield from require(scenario, "stack.fused_moe", False, reason="it fuses only gated experts")
    yield from dispatcher_settings(scenario)
    free_of_host_syncs = stack.dispatcher == "hybridep" and stack.fused_moe
    if stack.cuda_graphs == "full" and scenario.layout.ep > 1 and not free_of_host_syncs:
        reason = "to capture experts it needs HybridEP and stack.fused_moe"
        yield unsupported(scenario, "stack.cuda_graphs", reason, "partial")
