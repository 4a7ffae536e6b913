"""A training framework: its switches, its habits, and the constants that say how well it runs."""

from typing import Annotated, Literal

from planner.spec.system import Amount, AttentionKernel, Factor
from planner.spec.values import FLAG, NAME, Table, real, whole

Flag = Annotated[bool, FLAG]

DTYPE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1}


class Habits(Table):
    """What a framework does that no switch controls. scenarios/stacks/_common.toml explains each."""

    fused_kernels: Flag
    recompute_stops_early: Flag
    keeps_expert_output: Flag
    looped_experts: Flag
    fsdp_copies: Flag
    tp_regathers: Flag
    sequence_first: Flag
    keeps_receives: Flag
    ep_overlap_by: Annotated[Literal["chunks", "microbatches"], NAME]
    ep_chunks: Annotated[int, whole(2, 16)]
    loss_chunk_tokens: Annotated[int, whole(1, 2**24)]
    most_loss_chunks: Annotated[int, whole(1, 256)]
    bucket_params: Annotated[int, whole(1, 2**32)]
    collective_sms: Annotated[int, whole(0, 32)]
    dispatch_sms: Annotated[int, whole(0, 32)]


class Tuning(Table):
    """How a framework's kernels and host compare with the hardware curves. Explained beside `Habits`."""

    launch_us: Amount
    expert_launch_us: Amount
    pass_overhead_us: Amount
    step_overhead_us: Amount
    router_launches: Amount
    cast_launches: Amount
    arrival_skew_us: Amount
    elementwise_passes: Factor
    eager_passes: Factor
    cast_passes: Factor
    routing_passes: Factor
    score_passes: Factor
    full_loss_passes: Factor
    fused_loss_passes: Factor
    layout_passes: Factor
    in_flight_sort_share: Factor
    dispatch_drag: Annotated[float, real(0, 4)]
    chunked_loss_passes: Factor
    bias_passes: Factor
    gemm_efficiency: Factor
    attention_efficiency: Factor
    softmax_width: Amount
    expert_efficiency: Factor
    looped_efficiency: Factor
    routing_spread: Annotated[float, real(0, 10)]
    full_loss_bytes: Amount
    fused_loss_bytes: Amount
    score_bytes: Amount
    ragged_cache: Amount
    slack: Annotated[float, real(0, 10)]
    workspace_gib: Amount


class Supports(Table):
    """The layouts that a framework can run, which is all that a search offers. Explained beside `Habits`."""

    sharding: tuple[Literal["fsdp", "zero1", "ddp"], ...]
    schedule: tuple[Literal["1f1b", "interleaved", "gpipe", "zero-bubble", "dualpipe"], ...]
    recompute: tuple[Literal["none", "modules", "per-op", "full"], ...]
    two_replica_counts: Flag
    pipelined_fsdp: Flag
    muon_with_fsdp: Flag
    limits_of: Literal["", "megatron", "torchtitan"]


class Switches(Table):
    """The keys of `[stack]` that a launch script would set."""

    dispatcher: Annotated[Literal["all-to-all", "deepep", "hybridep"], NAME]
    attention: AttentionKernel
    loss: Annotated[Literal["fused", "chunked", "full"], NAME]
    cuda_graphs: Annotated[Literal["none", "partial", "full"], NAME]
    ep_overlap: Flag
    tp_overlap: Flag
    dp_overlap: Flag
    compile: Flag
    fused_moe: Flag
    fp8_attention: Flag
    grad_dtype: Annotated[Literal["fp32", "bf16", "fp16"], NAME]
    gather_dtype: Annotated[Literal["bf16", "fp16", "fp32", "fp8"], NAME]


class Stack(Switches):
    """A stack profile with a scenario's switches laid over it."""

    description: str = ""
    like: str = ""  # the shipped profile that this one is, or starts from
    habits: Habits
    supports: Supports
    tuning: Tuning

    @property
    def fused(self) -> bool:
        """Whether norms, rotary embeddings and activations each run as one kernel."""
        return self.compile or self.habits.fused_kernels
