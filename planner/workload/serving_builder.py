"""The op builder of a serving step: one batch on the busiest rank of an instance, with weights that stay put."""

from dataclasses import replace
from typing import Literal, NamedTuple

from planner.mesh.serving_instance import Instance
from planner.spec.dtypes import BF16, ELEMENT_BYTES, FP32
from planner.spec.scenario import Scenario
from planner.workload.builder import OpBuilder
from planner.workload.params import Param

WEIGHT_ONLY = "int4"  # widened as it is read, and multiplied in BF16
# A block of FP8 weights is 128 by 128, with an FP32 scale. INT4 has a BF16 scale for every 32.
WEIGHT_BYTES = ELEMENT_BYTES | {"fp8-block": 1 + FP32 / 128**2, WEIGHT_ONLY: 1 / 2 + BF16 / 32}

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
        return self._replace(tokens=self.tokens / 2, sequences=self.sequences / 2, logits=self.logits / 2)


class ServingOpBuilder(OpBuilder):
    """Only the forward instructions of its ops are run."""

    def __init__(self, scenario: Scenario, instance: Instance, precisions: Precisions, batch: Batch) -> None:
        as_one_microbatch = {
            "seq_len": batch.tokens,
            "precision": _arithmetic_dtype(precisions.weights),
            "expert_forward_precision": _arithmetic_dtype(precisions.experts),
        }
        super().__init__(replace(scenario, training=scenario.training.model_copy(update=as_one_microbatch)))
        self.instance = instance
        self.batch = batch
        self.cache_dtype = precisions.cache
        self.weight_dtype = precisions.weights
        self.expert_weight_dtype = precisions.experts
        self.cast_layouts = 1  # by rows only, since there is no backward pass


def _arithmetic_dtype(weight_dtype: str) -> str:
    return "bf16" if weight_dtype == WEIGHT_ONLY else weight_dtype
