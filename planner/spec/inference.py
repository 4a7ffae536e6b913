"""The `[inference]` table: a deployment that serves the scenario's model."""

from typing import Annotated, Literal

from planner.spec.values import BINARY, NAME, Flag, Length, Table, real, whole

MAX_INSTANCE_GPUS = 4096

InstanceGpus = Annotated[int, whole(1, MAX_INSTANCE_GPUS)]
Weights = Annotated[Literal["bf16", "fp8", "fp8-block", "mxfp8", "nvfp4", "int4"], NAME]
TokenRate = Annotated[float, real(1e-3, 1e9)]
Price = Annotated[float, real(0, 1e6)]


class Inference(Table):
    """None stands for a value that is worked out from the model and the system."""

    input_len: Length = 8192
    """Tokens that a request reads."""
    output_len: Length = 1024
    """Tokens that a request writes."""
    prefix_cache_hits: Annotated[float, real(0, 1)] = 0.0
    """The share of the input whose cache is already there."""

    gpus: InstanceGpus | None = None
    """Of one instance. By default the least power of two, times `tp` and `ep`, that the weights fill to 2/3 at most."""
    tp: InstanceGpus | None = None
    """Cuts attention and dense layers. By default `gpus` for a dense model, and `gpus / ep` for an MoE."""
    ep: InstanceGpus | None = None
    """Shares out the experts, with copies in any spare slots. By default `gpus`, or 1 if `tp = gpus`."""
    ep_overlap: Flag | None = None
    """Whether two half batches take turns to compute and to travel. By default whichever is quicker."""
    pools: Annotated[Literal["together", "separate"], NAME] = "together"
    """Whether prefill has instances of its own."""
    prefill_gpus: InstanceGpus | None = None
    """Of a separate prefill instance; by default `gpus`. With another count, `ep` takes its default there."""
    prefill_chunk: Annotated[int, whole(16, 2**20, BINARY)] = 8192
    """Prompt tokens in one step of an attention group."""

    precision: Weights | None = None
    """Of linear layers; `int4` is weight-only. By default `fp8-block`, or `bf16` on a GPU without it."""
    expert_precision: Weights | None = None
    """Of the routed experts. By default `precision`."""
    kv_precision: Annotated[Literal["bf16", "fp8"], NAME] | None = None
    """Of the cache. By default `fp8`, or `bf16` on a GPU without it."""
    memory_fraction: Annotated[float, real(0.01, 1)] = 0.9
    """The usable memory. The rest is the runtime's reserve."""

    batch: Annotated[int, whole(1, 2**30, BINARY)] | None = None
    """Sequences that decode at once in an instance. By default the most that fit and keep to the floor."""
    min_tokens_per_s_per_user: TokenRate | None = None
    """The floor on a user's rate, with any stops for prefill counted."""
    accepted_len: Annotated[float, real(1, 16)] = 1.0
    """The mean tokens that a sequence gains in a step. Above 1, decoding is speculative."""
    draft_tokens: Annotated[int, whole(0, 32)] | None = None
    """Drafts in a step. By default `accepted_len` rounded down, or 0 if that is 1."""

    utilisation: Annotated[float, real(0.001, 1)] = 1.0
    """The share of paid GPU time that is at this load."""
    list_usd_per_million_input: Price | None = None
    """The list price of input. It needs that of output."""
    list_usd_per_million_cached: Price | None = None
    """The list price of a cache hit. By default that of input."""
    list_usd_per_million_output: Price | None = None
    """The list price of output."""

    measured_prefill_tokens_per_s_per_gpu: TokenRate | None = None
    """Your rate of computed tokens, without hits, in place of the estimate."""
    measured_decode_tokens_per_s_per_gpu: TokenRate | None = None
    """Your rate of output tokens on a GPU that only decodes. Give `batch` with it."""

    @property
    def computed_len(self) -> float:
        """The input tokens that prefill works on. The last one is always among them, since it gives the logits."""
        return max(1.0, self.input_len * (1 - self.prefix_cache_hits))
