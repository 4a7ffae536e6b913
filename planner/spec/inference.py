"""The `[inference]` table: a deployment that serves the scenario's model."""

from typing import Annotated, Literal

from pydantic import Field

from planner.spec.values import BINARY, NAME, Flag, Length, Table, real, whole

MAX_INSTANCE_GPUS = 4096

InstanceGpus = Annotated[int, whole(1, MAX_INSTANCE_GPUS)]
Weights = Annotated[Literal["bf16", "fp8", "fp8-block", "mxfp8", "nvfp4", "mxfp4", "int4"], NAME]
TokenRate = Annotated[float, real(1e-3, 1e9)]
Price = Annotated[float, real(0, 1e6)]


class Inference(Table):
    """A serving deployment and its load. None means a default that depends on the model and the system."""

    input_len: Length = Field(8192, description="Input (prompt) tokens of a request.")
    output_len: Length = Field(1024, description="Output tokens of a request.")
    prefix_cache_hits: Annotated[float, real(0, 1)] = Field(
        0.0, description="The share of input tokens that hit the prefix cache."
    )

    gpus: InstanceGpus | None = Field(
        None,
        description="GPUs of one instance. By default `tp` and `ep` times the smallest power of two at which the "
        "weights fill at most 2/3 of usable memory.",
    )
    tp: InstanceGpus | None = Field(
        None,
        description="The tensor-parallel degree of attention and dense layers. By default `gpus` for a dense model, "
        "and `gpus / ep` for an MoE.",
    )
    ep: InstanceGpus | None = Field(
        None,
        description="The expert-parallel degree. Spare slots hold redundant experts. By default `gpus`, or 1 if `tp = "
        "gpus`.",
    )
    ep_overlap: Flag | None = Field(
        None,
        description="Two-batch overlap: whether one half of the batch computes while the other communicates. By "
        "default whichever is quicker.",
    )
    pools: Annotated[Literal["together", "separate"], NAME] = Field(
        "together", description="`separate` is disaggregated serving, in which prefill has instances of its own."
    )
    prefill_gpus: InstanceGpus | None = Field(
        None,
        description="GPUs of a separate prefill instance. By default `gpus`.",
    )
    prefill_tp: InstanceGpus | None = Field(None, description="`tp` in a separate prefill instance. By default `tp`.")
    prefill_ep: InstanceGpus | None = Field(
        None,
        description="`ep` in a separate prefill instance. By default `ep`, or its default if the instances differ in "
        "GPUs or TP.",
    )
    prefill_chunk: Annotated[int, whole(16, 2**20, BINARY)] = Field(
        8192, description="Chunked prefill: prompt tokens in one step of an attention group."
    )
    mixed_steps: Flag | None = Field(
        None,
        description="Where one pool does both: whether sequences go on decoding in a step that prefills, as in vLLM "
        "and TensorRT-LLM, or wait, as in SGLang. By default they go on.",
    )

    precision: Weights | None = Field(
        None,
        description="The precision of linear layers. `int4` multiplies in BF16, and so does `mxfp4` on a GPU without "
        "MXFP8. By default `fp8-block`, or `bf16` on a GPU without it.",
    )
    expert_precision: Weights | None = Field(
        None, description="The precision of the routed experts. By default `precision`."
    )
    kv_precision: Annotated[Literal["bf16", "fp8"], NAME] | None = Field(
        None, description="The precision of the KV cache. By default `fp8`, or `bf16` on a GPU without it."
    )
    trims_windows: Flag | None = Field(
        None,
        description="Whether the engine frees the cache of tokens that have left a sliding window. By default it does.",
    )
    memory_fraction: Annotated[float, real(0.01, 1)] = Field(
        0.9, description="The share of GPU memory that is usable. The rest is the runtime's reserve."
    )

    batch: Annotated[int, whole(1, 2**30, BINARY)] | None = Field(
        None,
        description="Sequences that decode at once in an instance. By default the most that fit and meet "
        "`min_tokens_per_s_per_user`.",
    )
    min_tokens_per_s_per_user: TokenRate | None = Field(
        None, description="The lowest output rate that a user may get, counting any stalls for prefill."
    )
    accepted_len: Annotated[float, real(1, 16)] = Field(
        1.0, description="The mean tokens that a sequence gains in a decode step. Above 1, decoding is speculative."
    )
    draft_tokens: Annotated[int, whole(0, 32)] | None = Field(
        None,
        description="Draft tokens in a step of speculative decoding. By default `accepted_len` rounded down, or 0 if "
        "that is 1.",
    )

    utilisation: Annotated[float, real(0.001, 1)] = Field(
        1.0, description="The share of paid GPU time that is spent at this load."
    )
    list_usd_per_million_input: Price | None = Field(
        None, description="The list price of input tokens. Give that of output tokens with it."
    )
    list_usd_per_million_cached: Price | None = Field(
        None, description="The list price of input tokens that hit the cache. By default that of other input."
    )
    list_usd_per_million_output: Price | None = Field(None, description="The list price of output tokens.")

    measured_prefill_tokens_per_s_per_gpu: TokenRate | None = Field(
        None, description="Your measured prefill rate, not counting cache hits. It replaces the estimate."
    )
    measured_decode_tokens_per_s_per_gpu: TokenRate | None = Field(
        None, description="Your measured output rate on a GPU that only decodes. Give `batch` with it."
    )

    @property
    def computed_len(self) -> float:
        """Input tokens that miss the prefix cache. The last is always computed, since it gives the first logits."""
        return max(1.0, self.input_len * (1 - self.prefix_cache_hits))
