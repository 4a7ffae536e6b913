"""A plan as a shell script of Megatron-LM arguments."""

import shlex
from collections.abc import Iterator
from itertools import groupby

from planner.mesh.job import Job
from planner.spec.model import Model
from planner.studies.frameworks.megatron.limits import all_biased, needs_fsdp_v2, recomputed, recomputes_fully
from planner.studies.frameworks.script import ExportTarget, common_notes, named, stages, torchrun
from planner.studies.frameworks.unsupported import two_replica_counts

Flags = dict[str, object]
"""A flag is left out if its value is None or False, and stands alone if it is True."""

CP_MODES = {"all-gather": "all_gather", "ring": "p2p", "all-to-all": "a2a"}
PRECISIONS: dict[str, Flags] = {
    "fp8": {"fp8-format": "hybrid", "fp8-recipe": "tensorwise"},
    "fp8-block": {"fp8-format": "e4m3", "fp8-recipe": "blockwise"},
    "mxfp8": {"fp8-format": "e4m3", "fp8-recipe": "mxfp8"},
    "nvfp4": {"fp4-format": "e2m1", "fp4-recipe": "nvfp4"},
}
RANK_CAPACITY = 1.5  # assumed: the room for uneven routing in buffers that a CUDA graph must size beforehand


def _pattern(bits: list[bool]) -> str:
    """A list in the notation that Megatron reads: "[0]*1+[1]*60"."""
    runs = [f"[{int(bit)}]*{len(list(run))}" for bit, run in groupby(bits)]
    return "+".join(runs) if len(runs) <= 4 else "[" + ",".join(str(int(bit)) for bit in bits) + "]"


def _model(job: Job) -> Flags:
    model, training = job.scenario.model, job.scenario.training
    flags: Flags = {
        "num-layers": model.layers,
        "hidden-size": model.hidden,
        "ffn-hidden-size": model.ffn or model.expert_ffn,
        "vocab-size": model.vocab,
        "max-position-embeddings": max(model.context_len, training.seq_len),
        "position-embedding-type": "rope",
        "normalization": "RMSNorm",
        "swiglu": model.gated,
        "untie-embeddings-and-output-weights": not model.tied_embeddings,
        "disable-bias-linear": not all_biased(model),
        "add-qkv-bias": model.qkv_bias,
        "attention-dropout": 0,
        "hidden-dropout": 0,
        "mtp-num-layers": training.mtp_layers or None,
    }
    return flags | _attention(model) | (_experts(model) if model.experts else {})


def _attention(model: Model) -> Flags:
    flags: Flags = {"num-attention-heads": model.heads, "qk-layernorm": model.latent or model.qk_norm == "head"}
    if model.latent:
        flags |= {"multi-latent-attention": True, "q-lora-rank": model.q_rank or None, "kv-lora-rank": model.kv_rank}
        flags |= {"qk-head-dim": model.plain_dim, "qk-pos-emb-head-dim": model.rope_dim, "v-head-dim": model.v_dim}
    else:
        flags["kv-channels"] = model.plain_dim
    if model.key_heads < model.heads:
        flags |= {"group-query-attention": True, "num-query-groups": model.key_heads}
    if model.window and model.window_kind == "sliding":
        windowed = _pattern([model.is_windowed(layer) for layer in range(model.layers)])
        flags |= {"window-size": f"{model.window - 1},0", "window-attn-skip-freq": windowed}
    if model.index_heads:
        flags |= {"experimental-attention-variant": "dsa", "dsa-indexer-n-heads": model.index_heads}
        flags |= {"dsa-indexer-head-dim": model.index_dim, "dsa-indexer-topk": model.index_top_k}
        flags["no-rope-fusion"] = True
    return flags | {"softmax-type": "learnable" if model.attention_sinks else None}


def _experts(model: Model) -> Flags:
    grouped = model.expert_groups > 1
    return {
        "num-experts": model.experts,
        "moe-layer-freq": _pattern([model.is_moe(layer) for layer in range(model.layers)]),
        "moe-ffn-hidden-size": model.expert_ffn,
        "moe-shared-expert-intermediate-size": model.shared_ffn or None,
        "moe-shared-expert-gate": model.shared_gate,
        "moe-router-topk": model.top_k,
        "moe-router-pre-softmax": model.top_k == 1,
        "moe-router-num-groups": grouped and model.expert_groups,
        "moe-router-group-topk": grouped and model.top_groups,
    }


def _layout(job: Job) -> Flags:
    layout, moe = job.scenario.layout, job.scenario.model.experts > 0
    chunks = [f"t*{len(layers)}" if layers else "" for layers in stages(job)]
    spare = job.microbatches % layout.pp
    return {
        "tensor-model-parallel-size": layout.tp,
        "sequence-parallel": layout.tp > 1 and layout.sequence_parallel,
        "context-parallel-size": layout.cp,
        "cp-comm-type": layout.cp > 1 and CP_MODES[layout.cp_mode],
        "expert-model-parallel-size": moe and layout.ep,
        "expert-tensor-parallel-size": moe and layout.etp,
        "pipeline-model-parallel-size": layout.pp,
        "pipeline-model-parallel-layout": layout.pp > 1
        and "E" + "|".join(chunks) + "m" * job.scenario.training.mtp_layers + "L",
        "microbatch-group-size-per-virtual-pipeline-stage": layout.vpp > 1 and spare > 0 and _group(job),
    }


def _group(job: Job) -> int:
    """Megatron refuses a last group of microbatches that is shorter than the pipeline."""
    pp, count = job.scenario.layout.pp, job.microbatches
    return next(size for size in range(pp, count + 1) if not 0 < count % size < pp)


def _sharding(job: Job) -> Flags:
    layout, stack, replicas = job.scenario.layout, job.scenario.stack, job.mesh.size("dense_replicas")
    flags: Flags = {"overlap-grad-reduce": stack.dp_overlap}
    if layout.sharding == "ddp":
        return flags
    flags |= {
        "overlap-param-gather": stack.dp_overlap,
        "use-distributed-optimizer": not needs_fsdp_v2(job),
        "num-distributed-optimizer-instances": replicas,
        "expert-num-distributed-optimizer-instances": two_replica_counts(job) and job.mesh.size("expert_replicas"),
        "fp8-param-gather": stack.gather_dtype == "fp8",
    }
    if layout.sharding == "zero1":
        return flags
    return flags | {
        "use-megatron-fsdp": True,
        "megatron-fsdp-version": 2 if needs_fsdp_v2(job) else 1,
        "data-parallel-sharding-strategy": "optim_grads_params" if layout.reshard_after_forward else "optim_grads",
        "megatron-fsdp-main-params-dtype": job.scenario.optimizer.master_dtype,
        "megatron-fsdp-main-grads-dtype": job.scenario.optimizer.master_dtype,
        "megatron-fsdp-grad-comm-dtype": stack.grad_dtype,
        "no-gradient-accumulation-fusion": True,
        "init-model-with-meta-device": True,
        "ckpt-format": "fsdp_dtensor",
    }


def _training(job: Job) -> Flags:
    training = job.scenario.training
    # Megatron-FSDP has a flag for the wire, and takes these two to mean the dtype that it stores.
    fsdp = job.scenario.layout.sharding == "fsdp"
    grad_dtype = job.scenario.optimizer.master_dtype if fsdp else job.scenario.stack.grad_dtype
    flags: Flags = {
        "seq-length": training.seq_len,
        "micro-batch-size": training.micro_batch,
        "global-batch-size": training.global_batch,
        "train-iters": job.scenario.training.steps,
        "dataloader-inter-document-masking": (training.document_len or training.seq_len) < training.seq_len,
        "no-create-attention-mask-in-dataloader": job.scenario.stack.attention != "unfused",
        "fp16" if training.precision == "fp16" else "bf16": True,
        **PRECISIONS.get(training.precision, {}),
        "grad-reduce-in-bf16": grad_dtype == "bf16",
        "accumulate-allreduce-grads-in-fp32": grad_dtype == "fp32",
    }
    if recomputes_fully(job):
        method = "block" if training.recompute_layers else "uniform"
        layers = training.recompute_layers or 1
        flags |= {"recompute-granularity": "full", "recompute-method": method, "recompute-num-layers": layers}
    if modules := ["core_attn" if module == "attention" else module for module in recomputed(job)]:
        flags |= {"recompute-granularity": "selective", "recompute-modules": modules}
    return flags


def _optimizer(job: Job) -> Flags:
    optimizer = job.scenario.optimizer
    if optimizer.name == "muon":
        return {
            "optimizer": "muon",
            "muon-num-ns-steps": optimizer.ns_steps,
            "muon-use-syrk": optimizer.ns_variant == "symmetric",
            "muon-split-qkv-per-head": optimizer.per_head,
            "muon-split-mla-qkv": optimizer.per_head and job.scenario.model.latent,
            "muon-no-split-qkv": job.scenario.layout.sharding == "fsdp",
        }
    narrow = {"use-precision-aware-optimizer": True, "exp-avg-dtype": "bf16", "exp-avg-sq-dtype": "bf16"}
    return {"optimizer": "adam", **(narrow if optimizer.state_dtype == "bf16" else {})}


def _kernels(job: Job) -> Flags:
    layout, stack, moe = job.scenario.layout, job.scenario.stack, job.scenario.model.experts > 0
    flash, flex = stack.attention.startswith("flash"), layout.ep > 1 and stack.dispatcher != "all-to-all"
    flags: Flags = {
        "attention-backend": "flash" if flash else "fused" if stack.attention == "cudnn" else "unfused",
        "flash-attention-version": flash and stack.attention[-1],
        "cross-entropy-loss-fusion": stack.loss == "fused",
        "tp-comm-overlap": stack.tp_overlap and layout.tp > 1 and layout.sequence_parallel,
    }
    if moe:
        flags |= {
            "moe-token-dispatcher-type": "flex" if flex else "alltoall",
            "moe-flex-dispatcher-backend": flex and stack.dispatcher,
            "moe-flex-dispatcher-num-sms": flex and (stack.habits.dispatch_sms or None),
            "moe-router-dtype": "fp32",
            "moe-router-fusion": True,
            "moe-permute-fusion": True,
            "use-transformer-engine-op-fuser": stack.fused_moe,
            "moe-mlp-glu-interleave-size": stack.fused_moe and 32,
            "overlap-moe-expert-parallel-comm": stack.ep_overlap and layout.ep > 1,
        }
    if stack.cuda_graphs == "partial":
        modules = ["attn", "moe_router", "moe_preprocess"] if moe else ["attn", "mlp"]
        flags |= {"cuda-graph-impl": "transformer_engine", "cuda-graph-modules": modules}
    if stack.cuda_graphs == "full":
        flags |= {"cuda-graph-impl": "full_iteration", "no-check-for-nan-in-loss-and-grad": True}
        flags["moe-expert-rank-capacity-factor"] = moe and RANK_CAPACITY
    return flags


def _placeholders(job: Job) -> Flags:
    return {
        "mock-data": True,
        "tokenizer-type": "NullTokenizer",
        "lr": "1e-4",
        "train-iters": not job.scenario.training.steps and 20,
    }


def _array(name: str, flags: Flags) -> str:
    lines = [f"{name}=("]
    for flag, value in flags.items():
        if value is not None and value is not False:
            words = [] if value is True else value if isinstance(value, list) else [value]
            lines.append("  " + shlex.join([f"--{flag}", *map(str, words)]))
    return "\n".join([*lines, ")"])


def _text(job: Job, comments: str) -> str:
    layout, stack = job.scenario.layout, job.scenario.stack
    parts = {"MODEL": _model, "LAYOUT": _layout, "SHARDING": _sharding, "TRAINING": _training}
    parts |= {"OPTIMIZER": _optimizer, "KERNELS": _kernels, "YOURS": _placeholders}
    several_streams = layout.sharding == "fsdp" or (stack.ep_overlap and layout.ep > 1)
    arrays = [f'"${{{name}[@]}}"' for name in parts]
    command = [*torchrun(job), "pretrain_gpt.py", " ".join(arrays[:4]), " ".join([*arrays[4:], '"$@"'])]
    return "\n".join(
        [
            f"#!/usr/bin/env bash\n{comments}#\n# Run this with bash on every node, in a checkout of Megatron-LM.\n",
            f"export CUDA_DEVICE_MAX_CONNECTIONS={32 if several_streams else 1}\n",
            *(_array(name, part(job)) for name, part in parts.items()),
            "",
            " \\\n  ".join(command) + "\n",
        ]
    )


def _notes(job: Job) -> Iterator[str]:
    model, layout, training = job.scenario.model, job.scenario.layout, job.scenario.training
    yield "Data, tokenizer, learning rate and checkpoints: replace the placeholders in YOURS."
    yield "Constants that no plan holds: RoPE base and scaling, norm epsilon, activation, router scoring and balancing."
    yield from common_notes(job, "add --moe-router-force-load-balancing")
    if layout.sharding == "fsdp" and model.experts:
        yield f"{named(job, 'layout.expert_split')}: Megatron-FSDP cuts its own flat buffers."
    if job.scenario.optimizer.name == "muon":
        yield f"{named(job, 'optimizer.in_flight optimizer.layers_per_task')}: its Muon schedules itself."
    if job.scenario.stack.cuda_graphs == "full" and model.experts:
        yield f"The rank capacity factor of {RANK_CAPACITY} is assumed. It must cover the busiest EP rank."
    if job.scenario.stack.fused_moe and model.experts:
        yield "stack.fused_moe: check that your Transformer Engine has its fused grouped MLP turned on."
    if training.recompute_layers and layout.vpp > 1:
        yield f"{named(job, 'training.recompute_layers')}: Megatron counts them in each chunk, not in each stage."


TARGET = ExportTarget("Megatron-Core", "0.21.0", "launch_megatron.sh", _text, _notes)
