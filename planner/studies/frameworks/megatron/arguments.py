"""A job's Megatron-LM arguments, in the groups and the order in which the launch script lists them."""

from planner.mesh.job import Job
from planner.studies.frameworks.megatron.flags import MODULE_NAMES, Flags, direct, flag_set
from planner.studies.frameworks.megatron.layers import (
    is_hybrid,
    sparse_kernel,
)
from planner.studies.frameworks.megatron.limits import (
    needs_fsdp_v2,
    recomputed_modules,
    recomputes_some_layers,
    recomputes_whole_layers,
)
from planner.studies.frameworks.megatron.model_arguments import model_flags
from planner.studies.frameworks.megatron.offload import offloaded_layers
from planner.studies.frameworks.mesh_limits import has_two_replica_counts
from planner.studies.frameworks.script import chunk_layers
from planner.workload.dispatch_buffers import uses_deepep_v2
from planner.workload.documents import document_span
from planner.workload.graph_capacity import graphs_experts, rank_capacity
from planner.workload.params import allows_fp8_param_gather


def argument_groups(job: Job) -> dict[str, Flags]:
    """The flags by the name of their bash array. `YOURS` holds placeholders for what no plan says."""
    return {
        "MODEL": model_flags(job),
        "LAYOUT": _degrees(job) | _pipeline(job),
        "SHARDING": _sharding(job),
        "TRAINING": _training(job) | _recompute(job) | _offload(job),
        "OPTIMIZER": _optimizer(job),
        "KERNELS": _kernels(job) | _moe_kernels(job) | _cuda_graphs(job),
        "YOURS": _placeholders(job),
    }


def _degrees(job: Job) -> Flags:
    layout = job.scenario.layout
    flags = direct(job, "tensor-model-parallel-size")
    if layout.tp > 1:
        flags |= direct(job, "sequence-parallel")
    flags |= direct(job, "context-parallel-size")
    if layout.cp > 1:
        flags |= direct(job, "cp-comm-type")
    if job.scenario.model.experts:
        flags |= direct(job, "expert-model-parallel-size", "expert-tensor-parallel-size")
    return flags


def _pipeline(job: Job) -> Flags:
    layout = job.scenario.layout
    flags = direct(job, "pipeline-model-parallel-size")
    if layout.pp > 1 and not is_hybrid(job.scenario.model):
        flags["pipeline-model-parallel-layout"] = _pipeline_layout(job)
    if layout.vpp > 1 and job.microbatches % layout.pp:
        flags["microbatch-group-size-per-virtual-pipeline-stage"] = _microbatch_group_size(job)
    return flags


def _pipeline_layout(job: Job) -> str:
    """Megatron's notation: E is the embedding, t a layer, m an MTP layer and L the loss. A bar ends a chunk."""
    chunks = [f"t*{len(layers)}" if layers else "" for layers in chunk_layers(job)]
    mtp_layers = "m" * job.scenario.training.mtp_layers
    return f"E{'|'.join(chunks)}{mtp_layers}L"


def _microbatch_group_size(job: Job) -> int:
    """The smallest size that leaves no last group shorter than the pipeline, which Megatron would refuse."""
    pp = job.scenario.layout.pp
    for size in range(pp, job.microbatches + 1):
        last_group = job.microbatches % size
        if last_group == 0 or last_group >= pp:
            return size
    raise ValueError(f"interleaving needs {pp} microbatches, not {job.microbatches}")


def _sharding(job: Job) -> Flags:
    sharding = job.scenario.layout.sharding
    flags = direct(job, "overlap-grad-reduce")
    if sharding == "ddp":
        return flags

    flags |= direct(job, "overlap-param-gather")
    flags["use-distributed-optimizer"] = not needs_fsdp_v2(job)
    flags["num-distributed-optimizer-instances"] = job.mesh.size("dense_replicas")
    if has_two_replica_counts(job):
        flags["expert-num-distributed-optimizer-instances"] = job.mesh.size("expert_replicas")
    flags["fp8-param-gather"] = allows_fp8_param_gather(job.scenario)
    if sharding == "zero1":
        return flags

    return flags | {
        "use-megatron-fsdp": True,
        "megatron-fsdp-version": 2 if needs_fsdp_v2(job) else 1,
        **direct(job, "data-parallel-sharding-strategy", "megatron-fsdp-main-params-dtype"),
        **direct(job, "megatron-fsdp-main-grads-dtype", "megatron-fsdp-grad-comm-dtype"),
        "no-gradient-accumulation-fusion": True,
        "init-model-with-meta-device": True,
        "ckpt-format": "fsdp_dtensor",
    }


def _training(job: Job) -> Flags:
    training = job.scenario.training
    packs_documents = document_span(training) < training.seq_len
    grad_dtype = job.scenario.stack.grad_dtype
    if job.scenario.layout.sharding == "fsdp":
        # Megatron-FSDP has its own flags for the stored and the sent dtype, and allows FP32 below only if both are.
        grad_dtype = "fp32" if grad_dtype == job.scenario.optimizer.master_dtype == "fp32" else "bf16"
    return {
        **direct(job, "seq-length", "micro-batch-size", "global-batch-size"),
        "train-iters": training.steps,
        "dataloader-inter-document-masking": packs_documents,
        "no-create-attention-mask-in-dataloader": job.scenario.stack.attention != "unfused",
        **flag_set(job, "training.precision"),
        "grad-reduce-in-bf16": grad_dtype == "bf16",
        "accumulate-allreduce-grads-in-fp32": grad_dtype == "fp32",
    }


def _recompute(job: Job) -> Flags:
    """Activation checkpointing: of every layer, of the first few, or of some modules."""
    if recomputes_whole_layers(job):
        if not recomputes_some_layers(job):
            return {"recompute-granularity": "full", "recompute-method": "uniform", "recompute-num-layers": 1}
        layers = job.scenario.training.recompute_layers
        return {"recompute-granularity": "full", "recompute-method": "block", "recompute-num-layers": layers}
    modules = [MODULE_NAMES[module] for module in recomputed_modules(job)]
    if modules:
        return {"recompute-granularity": "selective", "recompute-modules": modules}
    return {}


def _offload(job: Job) -> Flags:
    offload = job.scenario.training.offload
    flags: Flags = {}
    if "optimizer" in offload:
        flags |= {"optimizer-cpu-offload": True, **direct(job, "optimizer-offload-fraction")}
        flags["use-precision-aware-optimizer"] = True
    if "activations" in offload:
        flags["cpu-offloading-num-layers"] = offloaded_layers(job.scenario)
    return flags


def _optimizer(job: Job) -> Flags:
    optimizer = job.scenario.optimizer
    flags = direct(job, "optimizer")
    if optimizer.name == "muon":
        flags |= direct(job, "muon-num-ns-steps")
        flags["muon-use-syrk"] = optimizer.ns_variant == "symmetric"
        flags |= direct(job, "muon-split-qkv-per-head")
        flags["muon-split-mla-qkv"] = optimizer.per_head and job.scenario.model.is_mla
        flags["muon-no-split-qkv"] = job.scenario.layout.sharding == "fsdp"
    elif optimizer.state_dtype == "bf16":
        flags["use-precision-aware-optimizer"] = True
        flags |= direct(job, "exp-avg-dtype", "exp-avg-sq-dtype")
    if optimizer.master_dtype == "fp16":
        flags |= {"use-precision-aware-optimizer": True, **direct(job, "main-params-dtype")}
    return flags


def _kernels(job: Job) -> Flags:
    layout = job.scenario.layout
    flags = flag_set(job, "stack.attention")
    if job.scenario.model.has_sparse_kernel:
        flags["dsa-kernel-backend"] = sparse_kernel(job.scenario)
    flags["cross-entropy-loss-fusion"] = job.scenario.stack.loss == "fused"
    if layout.tp > 1 and layout.sequence_parallel:
        flags |= direct(job, "tp-comm-overlap")
    return flags


def _moe_kernels(job: Job) -> Flags:
    if not job.scenario.model.experts:
        return {}
    stack = job.scenario.stack
    uses_ep = job.scenario.layout.ep > 1
    flags: Flags = {"moe-token-dispatcher-type": "alltoall"}
    if uses_ep and stack.dispatcher != "all-to-all":
        flags["moe-token-dispatcher-type"] = "flex"
        flags |= direct(job, "moe-flex-dispatcher-backend", "moe-flex-dispatcher-num-sms")
        if uses_deepep_v2(job.scenario):
            flags["moe-flex-dispatcher-backend"] = "deepepv2"
    flags |= {"moe-router-dtype": "fp32", "moe-router-fusion": True, "moe-permute-fusion": True}
    flags |= direct(job, "use-transformer-engine-op-fuser")
    if stack.fused_moe:
        flags["moe-mlp-glu-interleave-size"] = 32
    if uses_ep:
        flags |= direct(job, "overlap-moe-expert-parallel-comm")
    return flags


def _cuda_graphs(job: Job) -> Flags:
    graphs = job.scenario.stack.cuda_graphs
    has_experts = job.scenario.model.experts > 0
    flags = direct(job, "cuda-graph-impl")
    mixers = ["attn", "mamba"] if "mamba2" in job.scenario.model.layer_kinds else ["attn"]
    if graphs == "partial" and has_experts:
        # With a capacity, the dispatcher's first step waits for the host, which no graph can hold.
        preprocess = [] if job.scenario.training.capacity_factor else ["moe_preprocess"]
        flags["cuda-graph-modules"] = [*mixers, "moe_router", *preprocess]
    elif graphs == "partial":
        flags["cuda-graph-modules"] = [*mixers, "mlp"]
    elif graphs == "full":
        flags["no-check-for-nan-in-loss-and-grad"] = True
    if graphs_experts(job.scenario):
        flags["moe-expert-rank-capacity-factor"] = round(rank_capacity(job.scenario), 3)
        flags |= direct(job, "moe-paged-stash")
        if job.scenario.stack.paged_stash:
            flags |= direct(job, "moe-paged-stash-buffer-size-factor-cuda")
    return flags


def _placeholders(job: Job) -> Flags:
    flags: Flags = {"mock-data": True, "tokenizer-type": "NullTokenizer", "lr": "1e-4"}
    if not job.scenario.training.steps:
        flags["train-iters"] = 20
    return flags
