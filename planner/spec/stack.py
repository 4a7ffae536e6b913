"""A training framework: its switches, its fixed behaviour, and the constants that say how well it runs."""

from typing import Annotated, Literal

from pydantic import Field

from planner.spec.system import AttentionKernel
from planner.spec.tuning import Tuning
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
        "not need. A compiled model always does."
    )
    keeps_expert_output: Flag = Field(
        description="Routing weights are applied after the experts, so their output is saved."
    )
    unpermute_applies_weights: Flag = Field(
        False,
        description="With the `all-to-all` dispatcher, the last unpermute applies the routing weights, so the "
        "experts' output is saved even without `keeps_expert_output`.",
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
    quantises_dispatch: Flag = Field(
        True, description="In a low-precision run, DeepEP and HybridEP send tokens to their experts in FP8, not BF16."
    )
    quantises_tp_gathers: Flag = Field(
        True, description="In a low-precision run, TP quantises a GEMM's input before it gathers it, and not after."
    )
    balances_round_robin: Flag = Field(
        False,
        description="`training.routing = balanced` deals experts to tokens in order, not at random. A token's experts "
        "are then on few ranks, so DeepEP and HybridEP send less than in real training.",
    )
    hidden_dropout: Flag = Field(
        False, description="Dropout comes before each residual connection, and saves its mask, as in GPT-3's recipe."
    )
    gathers_mla_latents: Flag = Field(
        True, description="All-gather CP gathers MLA's latents, not the keys and values that are expanded from them."
    )
    scans_whole_sequences: Flag = Field(
        False, description="With any `layout.cp_mode`, a linear layer trades sequence for heads, and passes no states."
    )
    combines_in_fp32: Flag = Field(
        False,
        description="Without DeepEP, HybridEP or `compile`, routing weights multiply an FP32 copy of the experts' "
        "output, which is saved.",
    )
    shares_attention_output: Flag = Field(
        False,
        description="In a low-precision run, the output projection saves the attention kernel's own output, not "
        "a quantised copy.",
    )
    attention_output_bits: Annotated[int, whole(8, 16)] = Field(
        16, description="The bits in which a fused attention kernel's output is saved."
    )
    deepep_queue_tokens: Annotated[int, whole(0, 2**16)] = Field(
        512,
        description="The tokens in each of DeepEP v1's queues. 0 is DeepEP v2, which has room for every token of the "
        "EP group.",
    )
    falls_back_on_deepep_v2: Flag = Field(
        False, description="Where DeepEP v1 has no kernels for the EP group, v2 is used."
    )
    graph_capacity_factor: Annotated[float, real(1, 4096)] = Field(
        1.5,
        description="The room that graphed experts have, over a rank's mean load, unless the busiest rank needs more "
        "or `training.capacity_factor` is set.",
    )
    graphs_hold_worst_case: Flag = Field(
        False,
        description="Unless `training.capacity_factor` is set, graphed experts have room for every token that could "
        "reach them.",
    )
    paged_stash_factor: Annotated[float, real(0.1, 16)] = Field(
        1.1, description="The size of the paged stash, over what the experts' tokens need."
    )
    all_reduces_every_microbatch: Flag = Field(
        False, description="FSDP's replicas all-reduce gradients after every microbatch, not only after the last."
    )
    reduces_after_last_backward: Flag = Field(
        False, description="A pipeline stage reduces its gradients after its last backward pass, not during it."
    )
    overlaps_only_first_chunk: Flag = Field(
        False,
        description="Under ZeRO-1 or DDP, only the first chunk of the first pipeline stage is split into buckets. "
        "Every other chunk is one bucket.",
    )
    gathers_mxfp8_in_bf16: Flag = Field(
        False, description="Under ZeRO-1, MXFP8 weights are all-gathered in BF16 and quantised afterwards."
    )
    caches_quantised_weights: Flag = Field(
        False,
        description="Quantised weights are kept beside the BF16 ones where `--fp8-param-gather` cannot replace those: "
        "under DDP, in NVFP4, and with Muon unless in MXFP8.",
    )
    pads_muon_owners: Flag = Field(
        False, description="Under ZeRO-1 with Muon, buckets are padded so that no matrix spans two ranks' shards."
    )
    stores_master_remainders: Flag = Field(
        False,
        description="The precision-aware optimizer stores only the 16 bits of an FP32 master weight that the BF16 "
        "weight lacks.",
    )
    overlaps_activation_offload: Flag = Field(
        False, description="Activations are copied to the host and back on side streams. Otherwise compute waits."
    )
    offload_keeps_master: Flag = Field(
        False, description="An offloaded optimizer keeps its master weights on the GPU too, and frees only the moments."
    )


class Supports(Table):
    """`[stack.supports]`: the layouts that a framework can run. A search offers no others."""

    sharding: tuple[Literal["fsdp", "zero2", "zero1", "ddp"], ...] = Field(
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
    token_chunks: Flag = Field(True, description="Whether `ep_overlap` can pipeline chunks of tokens.")
    limits_of: Literal["", "megatron", "torchtitan"] = Field(
        description="Offer only the layouts that `planner export` can give to this framework."
    )


class Switches(Table):
    """The keys of `[stack]` that a launch script would set."""

    dispatcher: Annotated[Literal["all-to-all", "deepep", "hybridep"], NAME] = Field(
        description="The MoE token dispatcher, which sends tokens to their experts."
    )
    attention: AttentionKernel = Field(description="The attention kernel. On AMD, `cudnn` stands for AITER's.")
    loss: Annotated[Literal["fused", "chunked", "full"], NAME] = Field(
        description="How cross-entropy is computed: fused or compiled, in chunks, or on the full logits."
    )
    cuda_graphs: Annotated[Literal["none", "partial", "full"], NAME] = Field(
        description="What CUDA graphs capture. `partial` leaves out the work whose shapes depend on routing."
    )
    paged_stash: Flag = Field(
        False,
        description="Whether graphed experts save only the rows that hold tokens, in pages, and not their whole "
        "capacity.",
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
    fp8_swiglu_input: Flag = Field(
        False, description="Whether the input of the experts' activation is saved in FP8 for the backward pass."
    )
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

    @property
    def keeps_expert_output(self) -> bool:
        """Whether the routing weights multiply the experts' output, so that the backward pass needs it."""
        in_unpermute = self.habits.unpermute_applies_weights and self.dispatcher == "all-to-all"
        return self.habits.keeps_expert_output or in_unpermute
