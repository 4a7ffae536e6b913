"""`[stack.tuning]`: the constants that say how well a framework runs."""

from typing import Annotated

from pydantic import Field

from planner.spec.system import Amount, Factor, Rate
from planner.spec.values import Table, real


class Tuning(Table):
    """`[stack.tuning]`: constants for how a framework's kernels and host compare with the hardware's curves."""

    launch_us: Amount = Field(description="Host time to launch a kernel, including the framework's overhead.")
    small_launch_share: Annotated[float, real(0.01, 10)] = Field(
        0.5, description="The host's time for a memory-bound kernel, relative to `launch_us`."
    )
    collective_launches: Amount = Field(3.0, description="The host's time for a collective, relative to `launch_us`.")
    expert_launch_us: Amount = Field(description="Host time for each further expert of a looped GEMM.")
    pass_overhead_us: Amount = Field(
        description="Host time for each microbatch's pass through a chunk, outside its layers."
    )
    step_overhead_us: Amount = Field(description="Host time in each step for data, logging and the scheduler.")
    paired_turn_us: Amount = Field(
        250.0,
        description="Host time to change from one microbatch to the other at each EP collective, where `ep_overlap` "
        "pairs them.",
    )
    router_launches: Amount = Field(description="Kernel launches of a fused router, from scores to token counts.")
    cast_launches: Amount = Field(description="Kernel launches to quantise one tensor.")
    arrival_skew_us: Amount = Field(
        description="How much later than the average the last rank reaches a layer's collective after a GEMM."
    )
    elementwise_passes: Factor = Field(
        description="Memory traffic of fused norms, rotary embeddings and activations, as a multiple of the minimum."
    )
    eager_passes: Factor = Field(
        description="Memory traffic of those ops when they are not fused, as a multiple of the fused traffic."
    )
    cast_passes: Factor = Field(
        description="Memory traffic of quantising, including finding the scales, as a multiple of the minimum."
    )
    routing_passes: Factor = Field(
        description="Memory traffic of routing and permuting tokens, as a multiple of the minimum."
    )
    score_passes: Factor = Field(
        description="Memory traffic of unfused attention's score matrix, as a multiple of the minimum."
    )
    full_loss_passes: Factor = Field(
        description="Memory traffic of logits that are upcast to FP32, as a multiple of the minimum."
    )
    fused_loss_passes: Factor = Field(
        description="Memory traffic of a fused cross-entropy, as a multiple of the minimum."
    )
    layout_passes: Factor = Field(
        description="Memory traffic of transposes and casts around an attention kernel, as a multiple of its output's "
        "size."
    )
    in_flight_sort_share: Factor = Field(
        description="The share of token permutation that remains with HybridEP, which sorts tokens as it moves them."
    )
    collective_drag: Annotated[float, real(0, 4)] = Field(
        1.0, description="How much NCCL slows the kernels beside it, relative to the share of the SMs that it takes."
    )
    dispatch_drag: Annotated[float, real(0, 4)] = Field(
        description="How much DeepEP or HybridEP slows concurrent kernels, as a multiple of the share of SMs that it "
        "takes."
    )
    chunked_loss_passes: Factor = Field(description="Memory traffic of a chunked loss, as a multiple of the minimum.")
    bias_passes: Factor = Field(
        description="Memory traffic of the experts' biases, as a multiple of the size of the GEMM's result."
    )
    broadcast_gb_per_s: Rate = Field(
        15.0,
        description="What one SM moves in an eager kernel that broadcasts or mixes dtypes, as the experts' biases and "
        "FP32 routing weights do. Faster memory does not help such a kernel.",
    )
    gemm_efficiency: Factor = Field(description="The rate of GEMMs in a training run, relative to their curves.")
    attention_efficiency: Factor = Field(description="Attention's rate in a training run, relative to its curve.")
    sparse_attention_efficiency: Factor = Field(
        1.0,
        description="The rate of sparse or compressed attention and its indexer, relative to published kernels.",
    )
    scan_efficiency: Factor = Field(
        1.0, description="The rate of linear layers' scans, relative to FLA's kernels. FlashQLA and FlashKDA reach 2.3."
    )
    softmax_width: Amount = Field(
        description="The cost of the softmax, as extra head width. It makes narrow heads slow."
    )
    expert_efficiency: Factor = Field(
        description="The rate of the experts' GEMMs in a training run, relative to their curve."
    )
    looped_efficiency: Factor = Field(
        description="The share of that rate that remains when each expert is a separate kernel launch."
    )
    looped_idle_waves: Amount = Field(
        0.25,
        description="When each expert, or with `tp_overlap` each slice of a GEMM, is a separate launch: the SM time "
        "that each leaves idle, in waves of tiles.",
    )
    routing_spread: Annotated[float, real(0, 10)] = Field(
        description="Load imbalance under natural routing: the standard deviation of an expert's load, divided by the "
        "mean."
    )
    untrained_routing_spread: Annotated[float, real(0, 10)] = Field(
        1.0, description="The same for a router in its first few hundred steps, with `training.routing = untrained`."
    )
    full_loss_bytes: Amount = Field(description="Live bytes for each logit at the peak of a full loss.")
    fused_loss_bytes: Amount = Field(description="Live bytes for each logit at the peak of a fused loss.")
    loss_cache_bytes: Amount = Field(
        4.0,
        description="Fragmentation from a loss that is not fused: bytes for each logit that stay in the allocator's "
        "cache, in blocks too small for the FP32 copies.",
    )
    score_bytes: Amount = Field(
        description="Saved bytes for each score of unfused attention: softmax, dropout and its mask."
    )
    ragged_cache: Amount = Field(
        description="Fragmentation from natural routing: freed blocks that stay in the allocator's cache, in copies "
        "of a layer's routed tokens."
    )
    slack: Annotated[float, real(0, 10)] = Field(
        description="Fragmentation: memory that the allocator reserves but does not use, as a share of transient "
        "memory."
    )
    workspace_gib: Amount = Field(description="Memory for library workspaces, rotary tables and input batches.")
