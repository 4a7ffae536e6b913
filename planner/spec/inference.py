"""The `[inference]` table: a deployment that serves the scenario's model."""

from typing import Annotated, Literal

from planner.spec.values import BINARY, FLAG, NAME, Table, real, whole

MAX_INSTANCE_GPUS = 4096

Length = Annotated[int, whole(1, 2**26, BINARY)]
Gpus = Annotated[int, whole(1, MAX_INSTANCE_GPUS)]
Weights = Annotated[Literal["bf16", "fp8", "fp8-block", "mxfp8", "nvfp4", "int4"], NAME]
Rate = Annotated[float, real(1e-3, 1e9)]
Price = Annotated[float, real(0, 1e6)]


class Inference(Table):
    """None stands for a value that is worked out from the model and the system. docs/inference.md explains each key."""

    input_len: Length = 8192
    output_len: Length = 1024
    prefix_cache_hits: Annotated[float, real(0, 1)] = 0.0

    gpus: Gpus | None = None
    tp: Gpus | None = None
    ep: Gpus | None = None
    ep_overlap: Annotated[bool, FLAG] | None = None
    pools: Annotated[Literal["together", "separate"], NAME] = "together"
    prefill_gpus: Gpus | None = None
    prefill_chunk: Annotated[int, whole(16, 2**20, BINARY)] = 8192

    precision: Weights | None = None
    expert_precision: Weights | None = None
    kv_precision: Annotated[Literal["bf16", "fp8"], NAME] | None = None
    memory_fraction: Annotated[float, real(0.01, 1)] = 0.9

    batch: Annotated[int, whole(1, 2**30, BINARY)] | None = None
    min_tokens_per_s_per_user: Rate | None = None
    accepted_len: Annotated[float, real(1, 16)] = 1.0
    draft_tokens: Annotated[int, whole(0, 32)] | None = None

    utilisation: Annotated[float, real(0.001, 1)] = 1.0
    list_usd_per_million_input: Price | None = None
    list_usd_per_million_cached: Price | None = None
    list_usd_per_million_output: Price | None = None

    measured_prefill_tokens_per_s_per_gpu: Rate | None = None
    measured_decode_tokens_per_s_per_gpu: Rate | None = None

    @property
    def computed_len(self) -> float:
        """The input tokens that prefill works on. The last one is always among them, since it gives the logits."""
        return max(1.0, self.input_len * (1 - self.prefix_cache_hits))
