"""A weight tensor, and what one rank holds of it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from planner.mesh.job import Job
from planner.mesh.mesh import weight_axes
from planner.mesh.shards import shard_elements, shard_shape
from planner.spec.dtypes import BF16, DTYPE_BYTES, ELEMENT_BYTES
from planner.spec.scenario import Scenario, Training
from planner.workload.value import value

COLUMN, ROW = 0, 1  # the dimension of (out, in) that column and row parallelism cut


@value
class Param:
    """One tensor, shaped as PyTorch has it: (out, in), or (experts, out, in)."""

    name: str
    shape: tuple[int, ...]
    tp_dim: int | None = None  # the dimension that TP or ETP cuts, if any
    matrix: bool = False  # a hidden linear layer: Muon updates it, it counts in the FLOPs, and serving quantises it
    heads: int = 1  # the blocks of rows that per-head Muon takes one at a time
    routed: bool = False  # a stack of routed experts, which lives on the expert mesh
    tied: bool = False  # the embedding's own tensor, unless a pipeline gives each end a copy
    adapter: bool = False  # one of LoRA's thin matrices

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def quantisable(self) -> bool:
        """Embeddings, the head, norms, biases, routers and adapters stay in BF16 whatever the run's precision."""
        return self.matrix and self.name != "router" and not self.adapter


def linear_params(
    name: str, out_width: int, in_width: int, tp_dim: int | None = None, bias: bool = False, heads: int = 1
) -> list[Param]:
    """A linear layer's matrix, and its bias if it has one. Only column parallelism cuts a bias."""
    params = [Param(name, (out_width, in_width), tp_dim, matrix=True, heads=heads)]
    if bias:
        params.append(Param(f"{name} bias", (out_width,), COLUMN if tp_dim == COLUMN else None))
    return params


def with_gate_fused(params: Sequence[Param]) -> Iterator[Param]:
    """Each MLP's gate and up matrices as one of twice the rows."""
    gated_ups = {param.name.removesuffix("gate") + "up" for param in params if param.name.endswith(" gate")}
    for param in params:
        if param.name in gated_ups:
            *stack, rows, columns = param.shape
            yield replace(param, shape=(*stack, 2 * rows, columns))
        elif not param.name.endswith(" gate"):
            yield param


def local(param: Param, job: Job) -> Param:
    """The part of a weight that one rank computes with, after expert and tensor parallelism."""
    shape = param.shape
    if param.routed:
        shape = shard_shape(shape, 0, job.scenario.layout.ep)
    if param.tp_dim is not None:
        shape = shard_shape(shape, param.tp_dim, job.mesh.size(weight_axes(param.routed).tensor))
    return param if shape == param.shape else replace(param, shape=shape)


def gather_dtype(scenario: Scenario) -> str:
    """The dtype in which the hidden matrices really travel."""
    stack = scenario.stack
    resident_mxfp8 = scenario.layout.sharding != "fsdp" and scenario.training.precision == "mxfp8"
    if stack.gather_dtype == "fp8" and resident_mxfp8 and stack.habits.gathers_mxfp8_in_bf16:
        return "bf16"
    return stack.gather_dtype


def frozen_bytes(training: Training, elements: float, quantisable: float) -> float:
    """What frozen weights take as they are stored. FP8 is only for those of them that are `quantisable`."""
    element_bytes = DTYPE_BYTES[training.frozen_dtype]
    return quantisable * element_bytes + (elements - quantisable) * max(element_bytes, BF16)


def allows_fp8_param_gather(scenario: Scenario) -> bool:
    """Whether Megatron's `--fp8-param-gather` can put quantised weights in the place of the BF16 ones."""
    training = scenario.training
    precision = training.precision
    if scenario.layout.sharding == "ddp" or ("optimizer" in training.offload and not training.lora_rank):
        return False
    return precision == "mxfp8" or (precision in ("fp8", "fp8-block") and scenario.optimizer.name != "muon")


def cached_weight_bytes(scenario: Scenario) -> float:
    """For one element of a hidden matrix that stays on every rank, the copies beside it: by rows and by columns."""
    element_bytes = ELEMENT_BYTES[scenario.training.precision]
    caches = scenario.stack.habits.caches_quantised_weights and not allows_fp8_param_gather(scenario)
    return 2 * element_bytes if caches and element_bytes < BF16 else 0.0


def shard_dim(param: Param, job: Job) -> int:
    """The dimension that FSDP cuts."""
    return 1 if param.routed and job.scenario.layout.expert_split == "rows" else 0


def pads_expert_rows(job: Job) -> bool:
    """Whether FSDP would have to pad the experts' rows. FSDP2 refuses to: it pads only dimension 0."""
    model, layout = job.scenario.model, job.scenario.layout
    if not model.experts or layout.sharding != "fsdp" or layout.expert_split != "rows":
        return False
    width = job.mesh.size("expert_shard")
    return model.expert_hidden % width != 0 or model.expert_ffn % (width * layout.etp) != 0


def stored_elements(param: Param, job: Job) -> int:
    """The elements of one rank's shard, with padding. ZeRO-1 cuts a flat buffer, so it pads next to nothing."""
    part = local(param, job)
    ranks = job.mesh.size(weight_axes(param.routed).shard)
    if job.scenario.layout.sharding == "fsdp":
        return shard_elements(part.shape, shard_dim(param, job), ranks)
    return shard_elements((part.elements,), 0, ranks)
