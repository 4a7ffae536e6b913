"""The op builder of a serving step: one batch on the busiest rank of an instance, with weights that stay put."""

import copy
import math
from dataclasses import replace
from typing import Literal, NamedTuple

from planner.mesh.serving_instance import Instance
from planner.spec.dtypes import BF16, ELEMENT_BYTES, FP32
from planner.spec.scenario import Scenario
from planner.spec.system import System
from planner.workload.builder import OpBuilder
from planner.workload.imbalance import expected_maximum
from planner.workload.params import Param

WEIGHT_ONLY = ("int4", "mxfp4")  # formats of weights alone: the activations are wider
FP8_BLOCK = 128  # the side of a square of FP8 weights that share an FP32 scale
# For every 32, INT4 has a BF16 scale and MXFP4 a byte.
WEIGHT_BYTES = ELEMENT_BYTES | {
    "fp8-block": 1 + FP32 / FP8_BLOCK**2,
    "int4": 1 / 2 + BF16 / 32,
    "mxfp4": 1 / 2 + 1 / 32,
}

QUERY_TILE = 64  # the fewest rows that a tensor-core instruction of an attention kernel takes

CacheDtype = Literal["bf16", "fp8"]


class Precisions(NamedTuple):
    """The dtypes of a served model's linear layers, routed experts and KV cache."""

    weights: str
    experts: str
    cache: CacheDtype

    def stored_bytes(self, param: Param) -> float:
        """Embeddings, the head, routers, norms and biases stay in BF16."""
        if not param.matrix or param.name == "router":
            return param.elements * BF16
        return param.elements * WEIGHT_BYTES[self.experts if param.routed else self.weights]


class Batch(NamedTuple):
    """What one attention group does in one step. Its tokens lie evenly from position `start` to `end`."""

    tokens: float
    sequences: float
    start: float
    end: float
    context: float  # the mean length of a sequence's cache when this step has added to it
    logits: float  # tokens that go through the head
    decoding: bool
    groups: float  # how many such batches meet at the experts

    def half(self) -> "Batch":
        return self.share(1 / 2)

    def share(self, share: float) -> "Batch":
        return self._replace(tokens=self.tokens * share, sequences=self.sequences * share, logits=self.logits * share)

    def joined(self, other: "Batch") -> "Batch":
        """Both batches as one, for the layers that take each token alone. It takes the kernels of the larger."""
        larger = max(self, other, key=lambda batch: batch.tokens)
        return larger._replace(tokens=self.tokens + other.tokens, logits=self.logits + other.logits)


class ServingOpBuilder(OpBuilder):
    """Only the forward instructions of its ops are run."""

    def __init__(
        self, scenario: Scenario, instance: Instance, precisions: Precisions, popularity_spread: float, batch: Batch
    ) -> None:
        as_one_microbatch = {
            "seq_len": batch.tokens,
            "precision": arithmetic_dtype(precisions.weights, scenario.system),
            "expert_forward_precision": arithmetic_dtype(precisions.experts, scenario.system),
        }
        super().__init__(replace(scenario, training=scenario.training.model_copy(update=as_one_microbatch)))
        self.instance = instance
        self.batch = batch
        self.cache_dtype = precisions.cache
        self.weight_dtype = precisions.weights
        self.expert_weight_dtype = precisions.experts
        self.cast_layouts = 1  # by rows only, since there is no backward pass
        self.popularity_spread = popularity_spread

    def experts_read(self, slots: int, tokens: float) -> int:
        """How many of the busiest rank's experts some token chose, of the `tokens` that meet at the experts.

        The tokens of a step favour some experts: their popularity follows a gamma distribution.
        """
        ep = self.instance.ep
        chance = self.model.top_k / (slots * ep)
        shape = self.popularity_spread**-2
        idle_share = (1 - chance) * (1 + chance * max(0.0, tokens - 1) / shape) ** -shape
        mean = slots * (1 - idle_share)
        busiest = mean + expected_maximum(ep) * math.sqrt(mean * idle_share)
        return max(1, min(slots, round(busiest)))

    def query_rows(self, heads: int, shares_keys: bool) -> float:
        """The rows that attention computes. Where a sequence's heads share their keys, they are padded to one tile."""
        rows = self.tokens * heads
        return max(rows, self.batch.sequences * QUERY_TILE) if shares_keys else rows

    def replicated(self) -> "ServingOpBuilder":
        """For work that an engine repeats on every TP rank, as it does sparse attention's indexer."""
        alone = copy.copy(self)
        alone.tp = 1
        return alone


def arithmetic_dtype(weight_dtype: str, system: System) -> str:
    """What weights are multiplied in. Tensor cores that take MXFP8 take MXFP4 weights beside it as they are."""
    if weight_dtype == "mxfp4" and "mxfp8" in system.precisions:
        return "mxfp8"
    return "bf16" if weight_dtype in WEIGHT_ONLY else weight_dtype
