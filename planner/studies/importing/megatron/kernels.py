"""The precision, the recomputation, the optimizer and the kernels that Megatron's flags give."""

from planner.spec.loading.profiles import load_model
from planner.studies.frameworks.megatron.flags import FLAG_SETS, MODULE_NAMES
from planner.studies.importing.draft import Draft
from planner.studies.importing.megatron.flags import Flags, as_written
from planner.studies.importing.megatron.layers import VARIANTS
from planner.studies.importing.megatron.layout import has_experts, state_direct

_FP8_RECIPES = {"delayed": "fp8"} | {
    flags["fp8-recipe"]: precision
    for precision, flags in FLAG_SETS["training.precision"].items()
    if "fp8-recipe" in flags
}


def read_precision(flags: Flags, draft: Draft) -> None:
    is_fp16 = flags.on("fp16")
    if flags.get("fp4-format"):
        draft.state("training.precision", "nvfp4")
    elif flags.get("fp8-format") or flags.on("fp8-hybrid") or flags.on("fp8-e4m3"):
        draft.state("training.precision", flags.choice("fp8-recipe", _FP8_RECIPES, "delayed"))
    elif is_fp16 or flags.on("bf16"):
        draft.state("training.precision", "fp16" if is_fp16 else "bf16")
    elif not flags.is_open("bf16") and not flags.is_open("fp16"):
        draft.require("training.precision", "with no --bf16 or --fp16 Megatron trains in FP32, which is not modelled")

    in_bf16 = flags.on("grad-reduce-in-bf16") or flags.get("main-grads-dtype") == "bf16"
    in_fp32 = flags.on("accumulate-allreduce-grads-in-fp32", default=not is_fp16 and not in_bf16)
    draft.state("stack.grad_dtype", "fp32" if in_fp32 else "fp16" if is_fp16 else "bf16")
    is_sharded = draft.keys["layout.sharding"] != "ddp"
    if draft.keys["layout.sharding"] == "fsdp" and flags.on("use-megatron-fsdp"):
        state_direct(flags, draft, "megatron-fsdp-main-params-dtype", "fp32")
        sent = str(flags.get("megatron-fsdp-grad-comm-dtype", "auto")).replace("float16", "fp16")
        if sent != "auto":
            draft.state("stack.grad_dtype", sent)
    if draft.value("training.precision") in _FP8_RECIPES.values() and is_sharded:
        if flags.on("fp8-param-gather"):
            draft.state("stack.gather_dtype", "fp8")
        elif "muon" not in str(flags.get("optimizer")) and not flags.on("optimizer-cpu-offload"):
            draft.unmodelled.append("FP8 without --fp8-param-gather: its second copy of the weights is not counted")


def read_recompute(flags: Flags, draft: Draft) -> None:
    granularity = flags.choice(
        "recompute-granularity", {"none": None, "full": "full", "selective": "selective"}, "none"
    )
    if granularity == "full" or flags.on("checkpoint-activations"):
        draft.state("training.recompute", "full")
        layers = flags.whole("recompute-num-layers") or flags.whole("checkpoint-num-layers", 1)
        if flags.get("recompute-method") == "block":
            layers *= draft.count("layout.vpp")  # it counts them in each chunk
            most = load_model(draft.keys["model"]).layers if "model" in draft.keys else layers
            draft.state("training.recompute_layers", min(layers, most))
        elif layers > 1:
            draft.unmodelled.append(f"--recompute-num-layers {layers}: costed as a checkpoint for each layer")
        return
    modules = ["moe"] if flags.on("moe-layer-recompute") else []
    if granularity or flags.on("recompute-activations"):
        ours = {theirs: name for name, theirs in MODULE_NAMES.items()}
        for word in flags.words("recompute-modules") or [MODULE_NAMES["attention"]]:
            if word in ours:
                modules.append(ours[word])
            else:
                draft.unmodelled.append(as_written("recompute-modules", word))
    draft.state("training.recompute", modules or "none")


def read_optimizer(flags: Flags, draft: Draft) -> None:
    name = flags.get("optimizer", "adam")
    if name not in ("muon", "dist_muon"):
        draft.state("optimizer.name", "adamw")
        if name != "adam":
            draft.unmodelled.append(f"{as_written('optimizer', name)}: costed as AdamW")
        moments = {flags.get(flag, "fp32") for flag in ("exp-avg-dtype", "exp-avg-sq-dtype")}
        if flags.on("use-precision-aware-optimizer") and moments != {"fp32"}:
            draft.state("optimizer.state_dtype", "bf16")
            if moments != {"bf16"}:
                draft.unmodelled.append(f"moments in {' and '.join(sorted(map(str, moments)))}: costed as BF16")
        if flags.on("use-precision-aware-optimizer") and draft.keys["layout.sharding"] != "fsdp":
            state_direct(flags, draft, "main-params-dtype", "fp32")
        return
    draft.state("optimizer.name", "muon")
    draft.state("optimizer.distribution", "redundant" if draft.keys["layout.sharding"] == "ddp" else "owner")
    draft.state("optimizer.ns_variant", "symmetric" if flags.on("muon-use-syrk") else "standard")
    draft.state("optimizer.fuse_gate_up", True)
    state_direct(flags, draft, "muon-num-ns-steps", 5)
    state_direct(flags, draft, "muon-split-qkv-per-head", False)


def read_kernels(flags: Flags, draft: Draft) -> None:
    _read_attention(flags, draft)
    _read_sparse_attention(flags, draft)
    draft.state("stack.loss", "fused" if flags.on("cross-entropy-loss-fusion") else "full")
    state_direct(flags, draft, "tp-comm-overlap", False)
    if flags.whole("mtp-num-layers"):
        state_direct(flags, draft, "mtp-num-layers", 0)
    graphs = flags.get("cuda-graph-impl", "none")
    if graphs != "none" or flags.on("enable-cuda-graph") or flags.on("external-cuda-graph"):
        is_full = "full_iteration" in [graphs, *flags.words("cuda-graph-modules"), *flags.words("cuda-graph-scope")]
        draft.state("stack.cuda_graphs", "full" if is_full else "partial")
    if has_experts(flags, draft):
        _read_moe(flags, draft)

    for name in ("hidden-dropout", "attention-dropout"):
        if flags.get(name, 0.1):
            draft.unmodelled.append(f"{as_written(name, flags.get(name, 0.1))}: dropout is not costed")
    if flags.get("experimental-attention-variant") not in VARIANTS:
        variant = as_written("experimental-attention-variant", flags.get("experimental-attention-variant"))
        draft.unmodelled.append(f"{variant}: costed as full attention")
    if flags.on("enable-mhc-connections") and not flags.on("use-fused-mhc"):
        draft.unmodelled.append("hyper-connections without --use-fused-mhc: costed as fused")
    if flags.get("spec") and flags.words("spec")[-1:] not in (["hybrid_stack_spec"], ["mamba_stack_spec"]):
        draft.unmodelled.append(as_written("spec", flags.get("spec")))
    masks = ("reset-attention-mask", "dataloader-inter-document-masking", "packing")
    if any(map(flags.on, masks)) and draft.value("training.document_len") is None:
        draft.unmodelled.append("attention within documents: set training.document_len to their mean length")


def _read_attention(flags: Flags, draft: Draft) -> None:
    backends = {"fused": "cudnn", "unfused": "unfused", "local": "unfused", "flash": "flash", "auto": None}
    kernel = flags.choice("attention-backend", backends, "auto")
    uses_flash = any(flags.on(f"use-flash-attn{ending}") for ending in ("", "-v1", "-v2", "-triton"))
    is_local = flags.get("transformer-impl", "local" if flags.on("deepspeed") else "") == "local"
    if is_local:
        draft.unmodelled.append("--transformer-impl local: costed with Transformer Engine's norms and GEMMs")
        draft.state("stack.attention", "flash2" if uses_flash else "unfused")
    elif kernel == "flash" and flags.whole("flash-attention-version") in (2, 3):
        draft.state("stack.attention", f"flash{flags.whole('flash-attention-version')}")
    elif kernel == "flash":
        draft.assume("stack.attention", "flash2", "the version of FlashAttention is whichever is installed")
    elif kernel:
        draft.state("stack.attention", kernel)
    else:
        system = draft.system()
        usual = "flash2" if system and "fp8" not in system.precisions else "cudnn"
        draft.assume("stack.attention", usual, "Transformer Engine chooses, and usually takes this on such a GPU")


def _read_sparse_attention(flags: Flags, draft: Draft) -> None:
    model = load_model(draft.keys["model"]) if "model" in draft.keys else None
    if not model or not model.has_sparse_kernel:
        return
    if model.index_heads:
        loss = "sparse" if flags.on("dsa-indexer-use-sparse-loss") else "dense"
        draft.state("training.indexer_loss", loss if flags.get("dsa-indexer-loss-coeff") else "none")
    backend = flags.get("dsa-kernel-backend", "cudnn" if model.compress_pattern else "none")
    if backend not in ("cudnn", "tilelang"):
        draft.unmodelled.append(f"{as_written('dsa-kernel-backend', backend)}: costed as a fused kernel")


def _read_moe(flags: Flags, draft: Draft) -> None:
    dispatcher = flags.get("moe-token-dispatcher-type", "alltoall")
    if dispatcher == "flex":
        backend = flags.get("moe-flex-dispatcher-backend", "deepep")
        draft.state("stack.dispatcher", "hybridep" if backend == "hybridep" else "deepep")
        if backend not in ("deepep", "deepepv2", "hybridep"):
            draft.unmodelled.append(f"{as_written('moe-flex-dispatcher-backend', backend)}: costed as DeepEP")
        sms = flags.whole("moe-flex-dispatcher-num-sms") or flags.whole(f"moe-{draft.keys['stack.dispatcher']}-num-sms")
        if sms:
            draft.state("stack.habits.dispatch_sms", sms)
    elif dispatcher == "allgather" and draft.count("layout.ep") > 1:
        draft.unmodelled.append("--moe-token-dispatcher-type allgather: costed as all-to-all")
    for name in ("use-transformer-engine-op-fuser", "overlap-moe-expert-parallel-comm", "moe-paged-stash"):
        if flags.on(name):
            state_direct(flags, draft, name, False)
    if flags.on("moe-paged-stash"):
        state_direct(flags, draft, "moe-paged-stash-buffer-size-factor-cuda", 1.1)
    if flags.get("moe-expert-capacity-factor"):
        state_direct(flags, draft, "moe-expert-capacity-factor", None)
    elif flags.on("deepspeed") and flags.on("moe-token-dropping", default=True):
        draft.state("training.capacity_factor", flags.get("moe-train-capacity-factor", 1.0))
    if flags.get("moe-expert-rank-capacity-factor"):
        draft.state("stack.habits.graph_capacity_factor", flags.get("moe-expert-rank-capacity-factor"))
    if flags.on("moe-router-force-load-balancing"):
        draft.state("training.routing", "balanced")
