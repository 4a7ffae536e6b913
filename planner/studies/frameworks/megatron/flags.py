"""The Megatron-LM flags that stand for one scenario key each, as tables that can be read in either direction.

`arguments.py` and `model_arguments.py` say when each flag applies, and add those that are worked out from
several keys.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from planner.mesh.job import Job
from planner.spec.scenario import MEGATRON_ATTENTION
from planner.studies.frameworks.keys import resolved_model, value_of

Flags = dict[str, object]
"""Values by flag, without its dashes. None or False leaves the flag out, and True writes it with no value."""


class DirectFlag(NamedTuple):
    """The scenario key that a flag stands for."""

    key: str
    values: Mapping[Any, object] | None = None
    """The flag's value for each of the key's values, where they are not the same. No two are equal."""
    omit_zero: bool = False
    """Whether Megatron wants no flag where the key is 0."""


NEGATED = {True: False, False: True}
INDEXER_LOSS_WEIGHT = 0.001  # a placeholder: any weight above 0 costs the same

DIRECT_FLAGS = {
    # The model
    "num-layers": DirectFlag("model.layers"),
    "hidden-size": DirectFlag("model.hidden"),
    "vocab-size": DirectFlag("model.vocab"),
    "swiglu": DirectFlag("model.gated"),
    "untie-embeddings-and-output-weights": DirectFlag("model.tied_embeddings", NEGATED),
    "add-qkv-bias": DirectFlag("model.qkv_bias"),
    "mtp-num-layers": DirectFlag("training.mtp_layers", omit_zero=True),
    # Attention
    "num-attention-heads": DirectFlag("model.heads"),
    "num-query-groups": DirectFlag("model.kv_heads"),
    "kv-channels": DirectFlag("model.head_dim"),
    "softmax-type": DirectFlag("model.attention_sinks", {True: "learnable", False: None}),
    "attention-output-gate": DirectFlag("model.attention_gate"),
    # Multi-head latent attention
    "q-lora-rank": DirectFlag("model.q_rank", omit_zero=True),
    "kv-lora-rank": DirectFlag("model.kv_rank"),
    "qk-head-dim": DirectFlag("model.head_dim"),
    "qk-pos-emb-head-dim": DirectFlag("model.rope_dim"),
    "v-head-dim": DirectFlag("model.v_head_dim"),
    # Sparse attention
    "dsa-indexer-n-heads": DirectFlag("model.index_heads"),
    "dsa-indexer-head-dim": DirectFlag("model.index_dim"),
    "dsa-indexer-topk": DirectFlag("model.index_top_k"),
    # Compressed attention
    "csa-window-size": DirectFlag("model.window"),
    "output-projection-groups": DirectFlag("model.out_groups"),
    "output-projection-lora-rank": DirectFlag("model.out_rank"),
    "mhc-num-residual-streams": DirectFlag("model.residual_streams"),
    # Gated DeltaNet
    "linear-num-value-heads": DirectFlag("model.linear_heads"),
    "linear-num-key-heads": DirectFlag("model.linear_key_heads"),
    "linear-key-head-dim": DirectFlag("model.linear_key_dim"),
    "linear-value-head-dim": DirectFlag("model.linear_value_dim"),
    "linear-conv-kernel-dim": DirectFlag("model.linear_conv"),
    # Mamba-2
    "mamba-num-heads": DirectFlag("model.linear_heads"),
    "mamba-num-groups": DirectFlag("model.linear_key_heads"),
    "mamba-state-dim": DirectFlag("model.linear_key_dim"),
    "mamba-head-dim": DirectFlag("model.linear_value_dim"),
    # Experts
    "num-experts": DirectFlag("model.experts"),
    "moe-ffn-hidden-size": DirectFlag("model.expert_ffn"),
    "moe-shared-expert-intermediate-size": DirectFlag("model.shared_ffn", omit_zero=True),
    "moe-shared-expert-gate": DirectFlag("model.shared_gate"),
    "moe-latent-size": DirectFlag("model.expert_latent", omit_zero=True),
    "moe-use-norm-before-up-proj": DirectFlag("model.latent_norm"),
    "moe-router-topk": DirectFlag("model.top_k"),
    "moe-router-num-groups": DirectFlag("model.expert_groups"),
    "moe-router-group-topk": DirectFlag("model.top_groups"),
    "moe-expert-capacity-factor": DirectFlag("training.capacity_factor"),
    # Parallelism
    "tensor-model-parallel-size": DirectFlag("layout.tp"),
    "sequence-parallel": DirectFlag("layout.sequence_parallel"),
    "context-parallel-size": DirectFlag("layout.cp"),
    "cp-comm-type": DirectFlag("layout.cp_mode", {"all-gather": "all_gather", "ring": "p2p", "all-to-all": "a2a"}),
    "expert-model-parallel-size": DirectFlag("layout.ep"),
    "expert-tensor-parallel-size": DirectFlag("layout.etp"),
    "pipeline-model-parallel-size": DirectFlag("layout.pp"),
    # Sharding
    "overlap-grad-reduce": DirectFlag("stack.dp_overlap"),
    "overlap-param-gather": DirectFlag("stack.dp_overlap"),
    "data-parallel-sharding-strategy": DirectFlag(
        "layout.reshard_after_forward", {True: "optim_grads_params", False: "optim_grads"}
    ),
    "megatron-fsdp-main-params-dtype": DirectFlag("optimizer.master_dtype"),
    "megatron-fsdp-main-grads-dtype": DirectFlag("optimizer.master_dtype"),
    "megatron-fsdp-grad-comm-dtype": DirectFlag("stack.grad_dtype"),
    # The batch
    "seq-length": DirectFlag("training.seq_len"),
    "micro-batch-size": DirectFlag("training.micro_batch"),
    "global-batch-size": DirectFlag("training.global_batch"),
    # The optimizer
    "optimizer": DirectFlag("optimizer.name", {"adamw": "adam", "muon": "muon"}),
    "main-params-dtype": DirectFlag("optimizer.master_dtype"),
    "exp-avg-dtype": DirectFlag("optimizer.state_dtype"),
    "exp-avg-sq-dtype": DirectFlag("optimizer.state_dtype"),
    "optimizer-offload-fraction": DirectFlag("training.offload_fraction"),
    "muon-num-ns-steps": DirectFlag("optimizer.ns_steps"),
    "muon-split-qkv-per-head": DirectFlag("optimizer.per_head"),
    # Kernels and overlap
    "tp-comm-overlap": DirectFlag("stack.tp_overlap"),
    "moe-flex-dispatcher-backend": DirectFlag("stack.dispatcher"),
    "moe-flex-dispatcher-num-sms": DirectFlag("stack.habits.dispatch_sms", omit_zero=True),
    "use-transformer-engine-op-fuser": DirectFlag("stack.fused_moe"),
    "overlap-moe-expert-parallel-comm": DirectFlag("stack.ep_overlap"),
    "moe-paged-stash": DirectFlag("stack.paged_stash"),
    "moe-paged-stash-buffer-size-factor-cuda": DirectFlag("stack.habits.paged_stash_factor"),
    "cuda-graph-impl": DirectFlag(
        "stack.cuda_graphs", {"none": None, "partial": "transformer_engine", "full": "full_iteration"}
    ),
}

# Keys whose values each take several flags: by key, and then by value.
FLAG_SETS: dict[str, dict[str, Flags]] = {
    "training.precision": {
        "bf16": {"bf16": True},
        "fp16": {"fp16": True},
        "fp8": {"bf16": True, "fp8-format": "hybrid", "fp8-recipe": "tensorwise"},
        "fp8-block": {"bf16": True, "fp8-format": "e4m3", "fp8-recipe": "blockwise"},
        "mxfp8": {"bf16": True, "fp8-format": "e4m3", "fp8-recipe": "mxfp8"},
        "nvfp4": {"bf16": True, "fp4-format": "e2m1", "fp4-recipe": "nvfp4"},
    },
    "training.indexer_loss": {
        "sparse": {"dsa-indexer-loss-coeff": INDEXER_LOSS_WEIGHT, "dsa-indexer-use-sparse-loss": True},
        "dense": {"dsa-indexer-loss-coeff": INDEXER_LOSS_WEIGHT},
        "none": {"dsa-indexer-loss-coeff": 0},
    },
    "stack.attention": {
        "cudnn": {"attention-backend": "fused"},
        "flash2": {"attention-backend": "flash", "flash-attention-version": 2},
        "flash3": {"attention-backend": "flash", "flash-attention-version": 3},
        "unfused": {"attention-backend": "unfused"},
    },
}

# The words of `--recompute-modules`, by the modules of `training.recompute`.
MODULE_NAMES = {
    "attention": MEGATRON_ATTENTION,
    "mla_up_proj": "mla_up_proj",
    "layernorm": "layernorm",
    "moe_act": "moe_act",
    "moe": "moe",
    "mlp": "mlp",
}


def direct(job: Job, *names: str) -> Flags:
    """The job's values for some of `DIRECT_FLAGS`, in the order given."""
    return {name: _flag_value(job, DIRECT_FLAGS[name]) for name in names}


def flag_set(job: Job, key: str) -> Flags:
    """The flags for the job's value of one of the keys of `FLAG_SETS`."""
    return dict(FLAG_SETS[key][value_of(job, key)])


def _flag_value(job: Job, flag: DirectFlag) -> object:
    section, _, name = flag.key.partition(".")
    value = value_of(job, flag.key)
    if section == "model":
        value = resolved_model(job.scenario.model)[name]
    if flag.values is not None:
        return flag.values[value]
    if flag.omit_zero and value == 0:
        return None
    return value
