"""How Megatron-Core 0.21.0 builds linear, compressed and shared-index layers, and which of them it cannot.

In each reason, "it" is Megatron.
"""

import math

from planner.mesh.job import Job
from planner.spec.model import Model
from planner.spec.scenario import Scenario
from planner.studies.frameworks.mesh_limits import WIDTH_MULTIPLES
from planner.studies.frameworks.unsupported import UnsupportedParts, require, unsupported
from planner.studies.frameworks.ways_out import with_degrees

SYMBOLS = {"mamba2": "M", "deltanet": "G", "gqa": "*", "mla": "+", "mlp": "-", "moe": "E", "latent moe": "E"}
"""The letters of `--hybrid-layer-pattern`, by kind of layer."""
COMPRESSION_RATIOS = {"W": 0, "S": 4, "H": 128}
"""The numbers of `--csa-compress-ratios`, by the letters of `model.compress_pattern`."""
MAMBA_CONV = 4
_OF_GPT_MODEL = ("gqa", "mla", "sparse", "shared-index sparse", "compressed", "deltanet", "mlp", "moe", "latent moe")
_TRAITS = ("gated attention", "hyper-connected")


def is_hybrid(model: Model) -> bool:
    """Whether it takes `pretrain_hybrid.py`, whose every layer is a mixer or an MLP, and not both."""
    return model.mixers_alone


def shares_picks(layer: int, frequency: int, offset: int) -> bool:
    """What `--dsa-indexer-topk-freq` and `--dsa-indexer-skip-topk-offset` make of a layer, counted from 0."""
    return max(layer + 1 - max(offset, 1), 0) % frequency != 0


def index_sharing(model: Model) -> tuple[int, int] | None:
    """The frequency and the offset that give the model's shared indexers, if any do."""
    shares = [model.shares_indexer(layer) for layer in range(model.layers)]
    if not any(shares):
        return 1, 0
    offset = shares.index(True)
    frequency = [*shares[offset:], False].index(False) + 1
    is_regular = all(shares_picks(layer, frequency, offset) == does for layer, does in enumerate(shares))
    return (frequency, offset) if is_regular else None


def sparse_kernel(scenario: Scenario) -> str:
    """The `--dsa-kernel-backend`. cuDNN's needs Hopper or newer, and compressed attention has no other fused one."""
    if scenario.system.vendor == "nvidia" and "fp8" in scenario.system.precisions:
        return "cudnn"
    return "none" if scenario.model.compress_pattern else "tilelang"


def missing_layers(scenario: Scenario) -> UnsupportedParts:
    """None of these has a way out."""
    model = scenario.model
    kinds = model.layer_kinds
    writable = (*SYMBOLS, "mixer-only", "mlp-only") if is_hybrid(model) else _OF_GPT_MODEL
    for name in kinds:
        if name in writable or name in _TRAITS:
            continue
        where = " among layers that are only a mixer" if name in _OF_GPT_MODEL else ""
        where = " that have an MLP too" if name == "mamba2" else where
        yield unsupported(scenario, "model", f"the script cannot write {name} layers{where}")
    if "deltanet" in kinds and model.has_sparse_kernel:
        yield unsupported(scenario, "model", "it has one attention variant for a model, linear or sparse")
    if model.attention_gate and model.is_mla:
        yield unsupported(scenario, "model.attention_gate", "its MLA has no output gate")
    if model.compress_pattern and sparse_kernel(scenario) == "none":
        yield unsupported(scenario, "cluster.system", "its fused compressed attention needs Hopper or newer")
    if index_sharing(model) is None:
        yield unsupported(scenario, "model.index_pattern", "it shares indexers only at a fixed interval")


def fixed_shapes(scenario: Scenario) -> UnsupportedParts:
    """The sizes for which it has no argument. The way out is a model with its own."""
    model = scenario.model
    if "mamba2" in model.layer_kinds:
        yield from require(scenario, "model.linear_conv", MAMBA_CONV, reason="no argument sets it for Mamba")
    if model.compress_pattern:
        reason = "its compressed attention has only that"
        yield from require(scenario, "model.sparse_compression", COMPRESSION_RATIOS["S"], reason=reason)
        yield from require(scenario, "model.heavy_compression", COMPRESSION_RATIOS["H"], reason=reason)
        yield from require(scenario, "model.attention_sinks", True, reason="its compressed attention has them")


def setting_limits(scenario: Scenario) -> UnsupportedParts:
    model, stack = scenario.model, scenario.stack
    if is_hybrid(model) and scenario.layout.ep > 1:
        yield from require(scenario, "stack.ep_overlap", False, reason="its hybrid model has no schedule for it")
    is_hopper = sparse_kernel(scenario) == "cudnn" and "mxfp8" not in scenario.system.precisions
    if "S" in model.compress_pattern and scenario.training.indexer_loss == "dense" and is_hopper:
        yield unsupported(scenario, "training.indexer_loss", "its fused kernel for that needs Blackwell", "sparse")
    if model.residual_streams == 1:
        return
    if model.experts and stack.cuda_graphs == "partial":
        yield unsupported(scenario, "stack.cuda_graphs", "it cannot capture a router inside hyper-connections", "none")
    overlaps = stack.ep_overlap and scenario.layout.ep > 1
    if overlaps and (stack.cuda_graphs != "none" or scenario.training.mtp_layers > 1):
        reason = "with hyper-connections it allows no CUDA graph, and one MTP layer"
        yield unsupported(scenario, "stack.ep_overlap", reason, False)


def layout_limits(job: Job) -> UnsupportedParts:
    model, layout = job.scenario.model, job.scenario.layout
    if model.linear_heads and layout.cp > 1:
        yield from _linear_cp(job)
    if model.linear_heads:
        yield from _quantisable_projection(job)
    if model.compress_pattern and layout.tp > 1:
        yield unsupported(job, "layout.tp", "its compressed attention has no TP", with_degrees(job, tp=1))
    if model.compress_pattern and layout.cp > 1:
        reason = "its compressed attention has CP only in a contiguous layout, which the script does not set up"
        yield unsupported(job, "layout.cp", reason, with_degrees(job, cp=1))
    if model.residual_streams > 1 and layout.pp > 1 and layout.ep > 1:
        yield from require(job, "stack.ep_overlap", False, reason="with hyper-connections it has no PP")
    first = 0
    for layers in layout.stage_layers or ():
        if layers and model.shares_indexer(first):
            reason = f"layer {first} would need an indexer's picks from another chunk"
            yield unsupported(job, "layout.stage_layers", reason, "auto", with_degrees(job, pp=1))
            return
        first += layers


def _quantisable_projection(job: Job) -> UnsupportedParts:
    """A linear layer has one GEMM for all its inputs, whose gates for each head make its width an odd one."""
    model, layout, precision = job.scenario.model, job.scenario.layout, job.scenario.training.precision
    gates = model.linear_heads * (1 if model.linear_kind == "mamba2" else 2)
    width = 2 * (model.linear_groups * model.linear_key_dim + model.linear_heads * model.linear_value_dim) + gates
    multiple = WIDTH_MULTIPLES.get(precision)
    if multiple and width % multiple == 0 and width % (multiple * layout.tp):
        reason = f"it cuts a projection of width {width:,}, and {precision} needs multiples of {multiple}"
        yield unsupported(job, "layout.tp", reason, with_degrees(job, tp=math.gcd(layout.tp, width // multiple)))


def _linear_cp(job: Job) -> UnsupportedParts:
    """CP deals out a TP rank's heads. Mamba may repeat a group on several ranks, and the delta rule may not."""
    model, layout = job.scenario.model, job.scenario.layout
    heads, groups = model.linear_heads // layout.tp, model.linear_groups // layout.tp
    repeats_groups = model.linear_kind == "mamba2" and layout.cp % groups == 0 and heads % layout.cp == 0
    if groups % layout.cp and not repeats_groups:
        reason = f"it must divide a rank's {groups} key heads or groups of a linear layer"
        yield unsupported(job, "layout.cp", reason, with_degrees(job, cp=math.gcd(layout.cp, groups)))
