"""A training framework: its switches, its fixed behaviour, and the constants that say how well it runs."""

from typing import Annotated, Literal

from pydantic import Field

from planner.spec.system import Amount, AttentionKernel, Factor
from planner.spec.values import NAME, Flag, Table, real, whole

ScheduleName = Literal["1f1b", "interleaved", "gpipe", "zero-bubble", "dualpipe", "dualpipe-v"]
"""The values of `layout.schedule`. Each has a file in `planner/mesh/schedules/`."""


class FrameworkBehaviour(Table):
    """`[stack.habits]`: what a framework does that no switch controls."""

    fused_kernels: Flag = Field(
        description="Norms, rotary embeddings and activations are fused even without `compile`."
    )
    recompute_stops_early: Flag = Field(
        description="Activation checkpointing skips the last ops of a region, whose results the backward pass does "
        "not need."
    )
    keeps_expert_output: Flag = Field(
        description="Routing weights are applied after the experts, so their output is saved."
    )
    looped_experts: Flag = Field(description="Without `fused_moe`, each expert's GEMM is a separate kernel launch.")
    fsdp_copies: Flag = Field(
        description="FSDP copies weights out of the all-gather's buffer, and gradients into the reduce-scatter's."
    )
    tp_regathers: Flag = Field(
        description="TP all-gathers a layer's input again for the backward pass. Otherwise it saves a gathered copy."
    )
    sequence_first: Flag = Field(
        description="Tensors have the sequence outermost, so FlashAttention's output is saved in two layouts."
    )
    keeps_receives: Flag = Field(
        description="A stage has a receive buffer for every microbatch and direction, as in "
        "torch.distributed.pipelining."
    )
    ep_overlap_by: Annotated[Literal["chunks", "microbatches"], NAME] = Field(
        description="Whether `ep_overlap` pipelines chunks of tokens, or pairs two microbatches."
    )
    ep_chunks: Annotated[int, whole(2, 16)] = Field(description="The chunks of tokens that `ep_overlap` pipelines.")
    loss_chunk_tokens: Annotated[int, whole(1, 2**24)] = Field(description="Tokens in a chunk of a chunked loss.")
    most_loss_chunks: Annotated[int, whole(1, 256)] = Field(
        description="The most chunks that a chunked loss makes. With more tokens, the chunks get longer."
    )
    bucket_params: Annotated[int, whole(1, 2**32)] = Field(
        description="Parameters in a bucket of ZeRO-1 or DDP, for each data-parallel rank."
    )
    collective_sms: Annotated[int, whole(0, 32)] = Field(description="The SMs that NCCL takes while a collective runs.")
    dispatch_sms: Annotated[int, whole(0, 32)] = Field(description="The SMs that DeepEP or HybridEP takes.")


class Tuning(Table):
    """`[stack.tuning]`: constants for how a framework's kernels and host compare with the hardware's curves."""

    launch_us: Amount = Field(description="Host time to launch a kernel, including the framework's overhead.")
    expert_launch_us: Amount = Field(description="Host time for each further expert of a looped GEMM.")
    pass_overhead_us: Amount = Field(
        description="Host time for each microbatch's pass through a chunk, outside its layers."
    )
    step_overhead_us: Amount = Field(description="Host time in each step for data, logging and the scheduler.")
    router_launches: Amount = Field(description="Kernel launches of a fused router, from scores to token counts.")
    cast_launches: Amount = Field(description="Kernel launches to quantise one tensor.")
    arrival_skew_us: Amount = Field(
        description="How much later than the average the last rank reaches a collective that blocks compute."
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
    dispatch_drag: Annotated[float, real(0, 4)] = Field(
        description="How much DeepEP or HybridEP slows concurrent kernels, as a multiple of the share of SMs that it "
        "takes."
    )
    chunked_loss_passes: Factor = Field(description="Memory traffic of a chunked loss, as a multiple of the minimum.")
    bias_passes: Factor = Field(
        description="Memory traffic of the experts' biases, as a multiple of the size of the GEMM's result."
    )
    gemm_efficiency: Factor = Field(description="The rate of GEMMs in a training run, relative to their curves.")
    attention_efficiency: Factor = Field(description="Attention's rate in a training run, relative to its curve.")
    softmax_width: Amount = Field(
        description="The cost of the softmax, as extra head width. It makes narrow heads slow."
    )
    expert_efficiency: Factor = Field(
        description="The rate of the experts' GEMMs in a training run, relative to their curve."
    )
    looped_efficiency: Factor = Field(
        description="The share of that rate that remains when each expert is a separate kernel launch."
    )
    routing_spread: Annotated[float, real(0, 10)] = Field(
        description="Load imbalance under natural routing: the standard deviation of an expert's load, divided by the "
        "mean."
    )
    full_loss_bytes: Amount = Field(description="Live bytes for each logit at the peak of a full loss.")
    fused_loss_bytes: Amount = Field(description="Live bytes for each logit at the peak of a fused loss.")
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


class Supports(Table):
    """`[stack.supports]`: the layouts that a framework can run. A search offers no others."""

    sharding: tuple[Literal["fsdp", "zero1", "ddp"], ...] = Field(
        description="The kinds of sharding that the framework has."
    )
    schedule: tuple[ScheduleName, ...] = Field(description="The pipeline schedules that the framework has.")
    recompute: tuple[Literal["none", "modules", "per-op", "full"], ...] = Field(
        description="The activation checkpointing policies that the framework has. `modules` is a list of Megatron's "
        "modules."
    )
    two_replica_counts: Flag = Field(description="Whether dense and expert weights may have different replica counts.")
    pipelined_fsdp: Flag = Field(description="Whether FSDP works with a pipeline.")
    muon_with_fsdp: Flag = Field(description="Whether Muon works with FSDP.")
    limits_of: Literal["", "megatron", "torchtitan"] = Field(
        description="Offer only the layouts that `planner export` can give to this framework."
    )


class Switches(Table):
    """The keys of `[stack]` that a launch script would set."""

    dispatcher: Annotated[Literal["all-to-all", "deepep", "hybridep"], NAME] = Field(
        description="The MoE token dispatcher, which sends tokens to their experts."
    )
    attention: AttentionKernel = Field(description="The attention kernel.")
    loss: Annotated[Literal["fused", "chunked", "full"], NAME] = Field(
        description="How cross-entropy is computed: fused or compiled, in chunks, or on the full logits."
    )
    cuda_graphs: Annotated[Literal["none", "partial", "full"], NAME] = Field(
        description="What CUDA graphs capture. `partial` leaves out the work whose shapes depend on routing."
    )
    ep_overlap: Flag = Field(description="Whether EP communication overlaps with compute.")
    tp_overlap: Flag = Field(description="Whether TP communication overlaps with compute.")
    dp_overlap: Flag = Field(
        description="Whether the all-gather of weights and the reduction of gradients overlap with compute."
    )
    compile: Flag = Field(
        description="Whether the model is compiled, which fuses norms, rotary embeddings and activations."
    )
    fused_moe: Flag = Field(description="Whether the experts run as fused kernels.")
    fp8_attention: Flag = Field(description="Whether attention runs in FP8.")
    grad_dtype: Annotated[Literal["fp32", "bf16", "fp16"], NAME] = Field(
        description="The dtype in which gradients are reduced."
    )
    gather_dtype: Annotated[Literal["bf16", "fp16", "fp32", "fp8"], NAME] = Field(
        description="The dtype in which weights are all-gathered."
    )


class Stack(Switches):
    """`[stack]`: a stack profile, with the scenario's own keys overriding it."""

    description: str = Field("", description="What the stack is, for the reader.")
    like: str = Field("", description="The shipped profile that this one is, or is based on.")
    habits: FrameworkBehaviour = Field(description="Framework behaviour that no switch controls.")
    supports: Supports = Field(description="What the stack can run, and so what a search or the advice may offer.")
    tuning: Tuning = Field(
        description="Constants for how the framework's kernels and host compare with the hardware's curves."
    )

    @property
    def fused(self) -> bool:
        """Whether norms, rotary embeddings and activations each run as one kernel."""
        return self.compile or self.habits.fused_kernels
