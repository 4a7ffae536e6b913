"""A training framework: its switches, its habits, and the constants that say how well it runs."""

from typing import Annotated, Literal

from planner.spec.system import Amount, AttentionKernel, Factor
from planner.spec.values import NAME, Flag, Table, real, whole

ScheduleName = Literal["1f1b", "interleaved", "gpipe", "zero-bubble", "dualpipe", "dualpipe-v"]
"""The values of `layout.schedule`. Each has a file in `planner/mesh/schedules/`."""


class FrameworkBehaviour(Table):
    """What a framework does that no switch controls."""

    fused_kernels: Flag
    """Norms, rotary embeddings and activations are fused even without `compile`."""
    recompute_stops_early: Flag
    """A checkpoint skips the last ops, whose results the backward pass does not need."""
    keeps_expert_output: Flag
    """Routing weights are applied after the experts, so their output is saved."""
    looped_experts: Flag
    """Without `fused_moe`, each expert's GEMM is a launch of its own."""
    fsdp_copies: Flag
    """FSDP copies weights out of the gather's buffer, and gradients into the reduction's."""
    tp_regathers: Flag
    """TP gathers a layer's input again for the backward pass. Otherwise it saves a gathered copy."""
    sequence_first: Flag
    """Tensors have the sequence outermost, so FlashAttention's output is saved in two layouts."""
    keeps_receives: Flag
    """A stage has a receive buffer for every microbatch and direction, as in torch.distributed.pipelining."""
    ep_overlap_by: Annotated[Literal["chunks", "microbatches"], NAME]
    """Whether `ep_overlap` pipelines chunks of tokens, or pairs two microbatches."""
    ep_chunks: Annotated[int, whole(2, 16)]
    """The chunks of tokens that `ep_overlap` pipelines."""
    loss_chunk_tokens: Annotated[int, whole(1, 2**24)]
    """Tokens in a chunk of a chunked loss."""
    most_loss_chunks: Annotated[int, whole(1, 256)]
    """Past this many chunks, a chunked loss makes them longer."""
    bucket_params: Annotated[int, whole(1, 2**32)]
    """Parameters in a bucket of ZeRO-1 or DDP, for each data-parallel rank."""
    collective_sms: Annotated[int, whole(0, 32)]
    """The SMs that NCCL takes while a collective runs."""
    dispatch_sms: Annotated[int, whole(0, 32)]
    """The SMs that DeepEP or HybridEP takes."""


class Tuning(Table):
    """How a framework's kernels and host compare with the hardware curves."""

    launch_us: Amount
    """Host time for each kernel, with the framework's work around it."""
    expert_launch_us: Amount
    """Host time for each further expert of a looped GEMM."""
    pass_overhead_us: Amount
    """Host time for each microbatch's pass through a chunk, outside its layers."""
    step_overhead_us: Amount
    """Host time in each step for data, logging and the scheduler."""
    router_launches: Amount
    """Kernels that a fused router takes, from scores to token counts."""
    cast_launches: Amount
    """Kernels that quantising one tensor takes."""
    arrival_skew_us: Amount
    """How much later than the average the last rank reaches a collective that blocks compute."""
    elementwise_passes: Factor
    """Memory traffic of fused norms, rotary embeddings and activations, over the least possible."""
    eager_passes: Factor
    """How much more those move when they are not fused."""
    cast_passes: Factor
    """Memory traffic of quantising, with its search for scales, over the least possible."""
    routing_passes: Factor
    """Memory traffic of routing and permuting tokens, over the least possible."""
    score_passes: Factor
    """Memory traffic of unfused attention's score matrix, over the least possible."""
    full_loss_passes: Factor
    """Memory traffic of logits that are widened to FP32, over the least possible."""
    fused_loss_passes: Factor
    """Memory traffic of a fused cross-entropy, over the least possible."""
    layout_passes: Factor
    """Memory traffic of reordering and converting around an attention kernel, over its output's size."""
    in_flight_sort_share: Factor
    """What is left of permuting with HybridEP, which sorts tokens as it moves them."""
    dispatch_drag: Annotated[float, real(0, 4)]
    """How much DeepEP or HybridEP slows the kernels beside it, over the share of SMs that it takes."""
    chunked_loss_passes: Factor
    """Memory traffic of a chunked loss, over the least possible."""
    bias_passes: Factor
    """Memory traffic of the experts' biases, over the size of the GEMM's result."""
    gemm_efficiency: Factor
    """The rate of GEMMs in a training run, against their curves."""
    attention_efficiency: Factor
    """Attention's rate in a training run, against its curve."""
    softmax_width: Amount
    """A score's softmax costs as much as this much more head width, so narrow heads are slow."""
    expert_efficiency: Factor
    """The rate of the experts' GEMMs in a training run, against their curve."""
    looped_efficiency: Factor
    """What is left of that rate when each expert is a launch of its own."""
    routing_spread: Annotated[float, real(0, 10)]
    """The standard deviation of an expert's load over the mean, under natural routing."""
    full_loss_bytes: Amount
    """Live bytes for each logit at the peak of a full loss."""
    fused_loss_bytes: Amount
    """Live bytes for each logit at the peak of a fused loss."""
    score_bytes: Amount
    """Saved bytes for each score of unfused attention: softmax, dropout and its mask."""
    ragged_cache: Amount
    """Freed blocks that natural routing leaves in the cache, in copies of a layer's routed tokens."""
    slack: Annotated[float, real(0, 10)]
    """What the allocator reserves but does not use, over the memory that comes and goes."""
    workspace_gib: Amount
    """Library workspaces, rotary tables and input batches."""


class Supports(Table):
    """The layouts that a framework can run, which is all that a search offers."""

    sharding: tuple[Literal["fsdp", "zero1", "ddp"], ...]
    """The kinds of sharding that it has."""
    schedule: tuple[ScheduleName, ...]
    """The pipeline schedules that it has."""
    recompute: tuple[Literal["none", "modules", "per-op", "full"], ...]
    """The recompute policies that it has. `modules` is a list of Megatron's modules."""
    two_replica_counts: Flag
    """Whether dense and expert weights may have different replica counts."""
    pipelined_fsdp: Flag
    """Whether FSDP works with a pipeline."""
    muon_with_fsdp: Flag
    """Whether Muon works with FSDP."""
    limits_of: Literal["", "megatron", "torchtitan"]
    """Offer only the layouts that `planner export` can give to this framework."""


class Switches(Table):
    """The keys of `[stack]` that a launch script would set."""

    dispatcher: Annotated[Literal["all-to-all", "deepep", "hybridep"], NAME]
    """What carries tokens to their experts."""
    attention: AttentionKernel
    """The attention kernel."""
    loss: Annotated[Literal["fused", "chunked", "full"], NAME]
    """How cross-entropy is computed: fused or compiled, in chunks, or on the full logits."""
    cuda_graphs: Annotated[Literal["none", "partial", "full"], NAME]
    """What CUDA graphs capture. `partial` is all but the work whose shape the router decides."""
    ep_overlap: Flag
    """Whether EP's traffic runs beside compute."""
    tp_overlap: Flag
    """Whether TP's traffic runs beside compute."""
    dp_overlap: Flag
    """Whether the gathering of weights and the reduction of gradients run beside compute."""
    compile: Flag
    """Whether the model is compiled, which fuses norms, rotary embeddings and activations."""
    fused_moe: Flag
    """Whether the experts run as fused kernels."""
    fp8_attention: Flag
    """Whether attention runs in FP8."""
    grad_dtype: Annotated[Literal["fp32", "bf16", "fp16"], NAME]
    """The dtype on the wire when gradients are reduced."""
    gather_dtype: Annotated[Literal["bf16", "fp16", "fp32", "fp8"], NAME]
    """The dtype on the wire when weights are gathered."""


class Stack(Switches):
    """A stack profile with a scenario's switches laid over it."""

    description: str = ""
    """What the stack is, for the reader."""
    like: str = ""
    """The shipped profile that this one is, or starts from."""
    habits: FrameworkBehaviour
    """What the framework does that no switch controls."""
    supports: Supports
    """What the stack can run, and so what a search or the advice may offer."""
    tuning: Tuning
    """How the framework's kernels and host compare with the hardware's curves."""

    @property
    def fused(self) -> bool:
        """Whether norms, rotary embeddings and activations each run as one kernel."""
        return self.compile or self.habits.fused_kernels
