"""The Megatron-LM arguments that build a job's model."""

from itertools import groupby

from planner.mesh.job import Job
from planner.studies.frameworks.megatron.flags import Flags, direct, flag_set
from planner.studies.frameworks.megatron.layers import (
    COMPRESSION_RATIOS,
    SYMBOLS,
    index_sharing,
    is_hybrid,
)
from planner.studies.frameworks.megatron.settings import has_every_bias
from planner.studies.frameworks.script import chunk_layers
from planner.workload.graph_capacity import graphs_experts

MAX_PATTERN_RUNS = 4  # a pattern of layers with more runs than this is written out in full
HYBRID_SPEC = ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"]
COMPRESSED_ROPE_DIM = 64  # of a head's width, in DeepSeek V4. It changes no size


def model_flags(job: Job) -> Flags:
    return _model(job) | _attention(job) | _linear_layers(job) | _experts(job)


def _model(job: Job) -> Flags:
    model = job.scenario.model
    streams = {"enable-mhc-connections": True, "use-fused-mhc": True, **direct(job, "mhc-num-residual-streams")}
    return {
        **(_hybrid_layers(job) if is_hybrid(model) else direct(job, "num-layers")),
        **direct(job, "hidden-size"),
        **(streams if model.residual_streams > 1 else {}),
        "ffn-hidden-size": model.ffn or model.expert_ffn,
        **direct(job, "vocab-size"),
        "max-position-embeddings": max(model.context_len, job.scenario.training.seq_len),
        "position-embedding-type": "none" if "mamba2" in model.layer_kinds else "rope",
        "normalization": "RMSNorm",
        **direct(job, "swiglu", "untie-embeddings-and-output-weights"),
        "disable-bias-linear": not has_every_bias(model),
        **direct(job, "add-qkv-bias"),
        "attention-dropout": 0,
        "hidden-dropout": 0,
        **direct(job, "mtp-num-layers"),
    }


def _hybrid_layers(job: Job) -> Flags:
    """A letter for each layer, a bar between the pipeline's chunks, and a slash before each MTP layer."""
    model = job.scenario.model

    def letters(kinds: tuple[str, ...]) -> str:
        return "".join(SYMBOLS[kind.removeprefix("windowed ")] for kind in kinds)

    layers = list(map(letters, model.layer_types))
    pattern = "|".join("".join(layers[chunk.start : chunk.stop]) for chunk in chunk_layers(job))
    pattern += f"/{letters(model.mtp_layer_types)}" * job.scenario.training.mtp_layers
    return {"hybrid-layer-pattern": pattern, "spec": HYBRID_SPEC}


def _linear_layers(job: Job) -> Flags:
    model = job.scenario.model
    if not model.linear_heads:
        return {}
    if model.linear_kind == "mamba2":
        return direct(job, "mamba-num-heads", "mamba-head-dim", "mamba-num-groups", "mamba-state-dim")
    is_linear = [model.mixer_letter(layer) == "L" for layer in range(model.layers)]
    return {
        "experimental-attention-variant": "gdn",
        "linear-attention-freq": _layer_pattern(is_linear),
        **direct(job, "linear-num-value-heads", "linear-value-head-dim", "linear-num-key-heads"),
        **direct(job, "linear-key-head-dim", "linear-conv-kernel-dim"),
    }


def _compressed_attention(job: Job) -> Flags:
    """An MTP layer reads only its window."""
    model = job.scenario.model
    letters = (model.compress_pattern * model.layers)[: model.layers] + "W" * job.scenario.training.mtp_layers
    return {
        **direct(job, "num-attention-heads"),
        "qk-layernorm": True,
        "multi-latent-attention": True,
        "experimental-attention-variant": "dsv4_hybrid",
        **direct(job, "q-lora-rank", "v-head-dim"),
        "qk-pos-emb-head-dim": min(COMPRESSED_ROPE_DIM, model.v_dim // 2),
        "csa-compress-ratios": f"[{','.join(str(COMPRESSION_RATIOS[letter]) for letter in letters)}]",
        **direct(job, "csa-window-size", "output-projection-groups", "output-projection-lora-rank"),
        **(_indexer(job) if model.index_heads else {}),
    }


def _indexer(job: Job) -> Flags:
    flags = direct(job, "dsa-indexer-n-heads", "dsa-indexer-head-dim", "dsa-indexer-topk")
    frequency, offset = index_sharing(job.scenario.model) or (1, 0)
    if frequency > 1:
        flags |= {"dsa-indexer-topk-freq": frequency, "dsa-indexer-skip-topk-offset": offset}
    return flags | flag_set(job, "training.indexer_loss")


def _attention(job: Job) -> Flags:
    model = job.scenario.model
    if model.compress_pattern:
        return _compressed_attention(job)
    flags = direct(job, "num-attention-heads", "attention-output-gate")
    flags["qk-layernorm"] = model.is_mla or model.qk_norm == "head"
    if model.is_mla:
        flags["multi-latent-attention"] = True
        flags |= direct(job, "q-lora-rank", "kv-lora-rank", "qk-head-dim", "qk-pos-emb-head-dim", "v-head-dim")
    else:
        flags |= direct(job, "kv-channels")
    if model.key_heads < model.heads:
        flags["group-query-attention"] = True
        flags |= direct(job, "num-query-groups")
    if model.window and model.window_kind == "sliding":
        windowed = [model.is_windowed(layer) for layer in range(model.layers)]
        flags["window-size"] = f"{model.window - 1},0"
        flags["window-attn-skip-freq"] = _layer_pattern(windowed)
    if model.index_heads:
        flags["experimental-attention-variant"] = "dsa"
        flags |= _indexer(job)
        flags["no-rope-fusion"] = True
    return flags | direct(job, "softmax-type")


def _experts(job: Job) -> Flags:
    model = job.scenario.model
    if not model.experts:
        return {}
    is_moe = [model.is_moe(layer) for layer in range(model.layers)]
    flags = direct(job, "num-experts")
    if not is_hybrid(model):
        flags["moe-layer-freq"] = _layer_pattern(is_moe)
    flags |= direct(job, "moe-ffn-hidden-size", "moe-shared-expert-intermediate-size", "moe-shared-expert-gate")
    flags |= direct(job, "moe-latent-size", "moe-use-norm-before-up-proj", "moe-router-topk")
    flags["moe-router-pre-softmax"] = model.top_k == 1
    if model.expert_groups > 1:
        flags |= direct(job, "moe-router-num-groups", "moe-router-group-topk")
    if not graphs_experts(job.scenario):  # a graph takes the capacity of a whole rank instead
        flags |= direct(job, "moe-expert-capacity-factor")
    return flags


def _layer_pattern(layers: list[bool]) -> str:
    """One bit for each layer, in the notation that Megatron reads: "[0]*1+[1]*60", or "[0,1,0,1,0]"."""
    bits = [str(int(layer)) for layer in layers]
    runs = [f"[{bit}]*{len(list(run))}" for bit, run in groupby(bits)]
    if len(runs) <= MAX_PATTERN_RUNS:
        return "+".join(runs)
    return f"[{','.join(bits)}]"
