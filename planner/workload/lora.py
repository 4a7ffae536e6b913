"""LoRA: every weight of the model is frozen, and some of its matrices get a pair of thin ones that are trained.

A layer states its weights and ops as for full training, and this module rewrites them. So a new layer needs no code
for LoRA, if it marks its weights' gradient GEMMs, and saves a GEMM's input in `OpBuilder.input_element_bytes`.
"""

from collections.abc import Iterator
from dataclasses import replace

from planner.spec.dtypes import BF16, DTYPE_BYTES, ELEMENT_BYTES
from planner.spec.scenario import LORA_TARGETS, Training
from planner.workload.builder import OpBuilder
from planner.workload.layers.base import FLOPS_PER_WEIGHT, FeedForward, Layer, Mixer
from planner.workload.layers.embedding import Embedding
from planner.workload.layers.head import Head
from planner.workload.layers.residual import STREAM_WEIGHTS
from planner.workload.ops import Gemm, Instruction, Instructions, MemoryBoundKernel, Op
from planner.workload.params import Param

GRADIENT_SHARE = 1 / 3  # of a matrix's FLOPs in training, for its own gradient and for its input's
ROUTER = "router"
INDEXER = "index"  # how the names of a sparse indexer's weights and kernels start


def target_of(layer: Layer, name: str, routed: bool) -> str | None:
    """The word in `training.lora_targets` for one of a layer's matrices, or for its GEMM. Some have none."""
    if name in (ROUTER, STREAM_WEIGHTS) or name.startswith(INDEXER):
        return None
    if isinstance(layer, Mixer):
        return "attention"
    if isinstance(layer, FeedForward):
        return "experts" if routed else "mlp"
    return None


def _is_adapted(layer: Layer, matrix: Param | Gemm, training: Training) -> bool:
    return target_of(layer, matrix.name, matrix.routed) in (training.lora_targets or LORA_TARGETS)


# Weights


def adapters(layer: Layer, training: Training) -> list[Param]:
    """A is (rank, in) and B is (out, rank). TP cuts the one that has the dimension that it cuts in their matrix."""
    rank = training.lora_rank or 0
    found = []
    for param in layer.params():
        if param.matrix and _is_adapted(layer, param, training):
            *stack, out_width, in_width = param.shape
            for name, shape, wide_dim in (("A", (rank, in_width), 1), ("B", (out_width, rank), 0)):
                tp_dim = param.tp_dim if param.tp_dim == len(stack) + wide_dim else None
                adapter = Param(f"{param.name} {name}", (*stack, *shape), tp_dim, matrix=True, routed=param.routed)
                found.append(replace(adapter, adapter=True))
    return found


def trained_params(layer: Layer, training: Training) -> list[Param]:
    """The weights that have gradients and optimizer state."""
    return adapters(layer, training) if training.lora_rank else layer.params()


def flops_per_token(layer: Layer, training: Training) -> float:
    """A layer's model FLOPs, less its frozen weights' gradients, and with its adapters."""
    flops = layer.flops_per_token(training)
    if not training.lora_rank:
        return flops
    if isinstance(layer, Head):
        return flops * (1 - GRADIENT_SHARE)
    for param in layer.params():
        if param.matrix:  # an indexer's input is detached, so it has no gradient either
            gradients = 2 if param.name.startswith(INDEXER) else 1
            flops -= gradients * GRADIENT_SHARE * FLOPS_PER_WEIGHT * layer.active_elements(param)
    return flops + FLOPS_PER_WEIGHT * sum(map(layer.active_elements, adapters(layer, training)))


# Ops


def training_ops(layer: Layer, build: OpBuilder) -> list[Op]:
    """A layer's ops, with or without LoRA.

    A GEMM's input is saved only for its weight's gradient. An adapter needs it for its own, in BF16, so only a frozen
    matrix without one saves less.
    """
    if not build.training.lora_rank:
        return layer.ops(build)
    if isinstance(layer, Embedding):
        return [replace(op, backward=()) for op in layer.ops(build)]
    saving, sparing = layer.ops(build), layer.ops(build.without_saved_inputs())
    adapted = [[gemm for gemm in _weight_gradients(op) if _is_adapted(layer, gemm, build.training)] for op in saving]
    ops = []
    feeds_an_adapter = False
    for index in reversed(range(len(saving))):
        if _weight_gradients(saving[index]):
            feeds_an_adapter = bool(adapted[index])
        if index == 0:  # the norm, which also feeds the matrices after a router
            feeds_an_adapter = any(not gemm.routed for gemms in adapted for gemm in gemms)
        op = saving[index] if feeds_an_adapter else sparing[index]
        ops.append(_frozen(op, adapted[index], build))
    return ops[::-1]


def _weight_gradients(op: Op) -> list[Gemm]:
    """One for each matrix that the op multiplies by: m is its outputs, n its inputs, and k the tokens."""
    return [one for one in op.backward if isinstance(one, Gemm) and one.weight_grad]


def _frozen(op: Op, adapted: list[Gemm], build: OpBuilder) -> Op:
    """An op without its own weights' gradients, and with the adapters of the `adapted` matrices."""
    pairs = {gemm: list(_adapters_of(op, gemm, build)) for gemm in adapted}
    added = [pair for of_gemm in pairs.values() for pair in of_gemm]
    converted = [gemm for gemm in _weight_gradients(op) if _is_converted(gemm, build)]
    conversions = tuple(_conversion(gemm, build) for gemm in converted)

    forward: list[Instruction] = [*conversions]
    forward += [one for one in op.forward if not (isinstance(one, Gemm) and one.weight_grad)]  # a chunked loss has some
    forward += [kernel for pair in added for kernel in pair.forward()]
    backward: list[Instruction] = [kernel for pair in added for kernel in pair.input_gradient()]
    for one in (*conversions, *op.backward):
        if isinstance(one, Gemm) and one.weight_grad:
            backward += [gemm for pair in pairs.get(one, ()) for gemm in pair.weight_gradients()]
        elif not (isinstance(one, MemoryBoundKernel) and one.traffic == "bias"):  # a bias's gradient
            backward.append(one)

    # B needs A's narrow output. To get it back, a checkpoint runs the frozen GEMM again too, unless it is compiled.
    narrow_bytes = 0 if build.stack.compile else sum(pair.narrow_bytes for pair in added)
    summand_bytes = max((pair.summand_bytes for pair in added), default=0)
    converted_bytes = max((_elements(gemm) * BF16 for gemm in converted), default=0)
    return replace(
        op,
        forward=tuple(forward),
        backward=tuple(backward),
        saved_bytes=op.saved_bytes + narrow_bytes,
        workspace_bytes=op.workspace_bytes + summand_bytes + converted_bytes,
    )


def _is_converted(weight_gradient: Gemm, build: OpBuilder) -> bool:
    """A matrix that is not stored as its GEMM reads it is converted in each pass. FSDP narrows FP32 as it gathers."""
    gemm, stored = weight_gradient, build.training.frozen_dtype
    widened = stored == "fp8" and ELEMENT_BYTES[gemm.dtype] == BF16 and gemm.name not in (ROUTER, "head")
    narrowed = stored == "fp32" and not build.fsdp
    return widened or narrowed


def _conversion(weight_gradient: Gemm, build: OpBuilder) -> MemoryBoundKernel:
    size_bytes = _elements(weight_gradient) * (DTYPE_BYTES[build.training.frozen_dtype] + BF16)
    return MemoryBoundKernel(f"{weight_gradient.name} convert", size_bytes, "copy")


def _elements(weight_gradient: Gemm) -> float:
    return weight_gradient.groups * weight_gradient.m * weight_gradient.n


def _adapters_of(op: Op, weight_gradient: Gemm, build: OpBuilder) -> Iterator["_AdapterPair"]:
    """Matrices that run as one GEMM, such as q, k and v, each have their own."""
    gemm = weight_gradient
    widths = op.matmul_widths
    if sum(widths) != gemm.m:
        fused = 2 if gemm.routed and gemm.name.endswith(" up") and build.model.gated else 1
        widths = (gemm.m / fused,) * fused
    for width in widths:
        yield _AdapterPair(replace(gemm, m=width), build)


class _AdapterPair:
    """The kernels of y += s·B·A·x, beside the matrix that would have had this weight gradient."""

    def __init__(self, weight_gradient: Gemm, build: OpBuilder) -> None:
        self.like = replace(weight_gradient, name=f"{weight_gradient.name} adapter", dtype="bf16")
        self.out_width, self.in_width, self.tokens = weight_gradient.m, weight_gradient.n, weight_gradient.k
        self.rank = build.training.lora_rank or 0
        self.narrow_bytes = self._bytes(self.rank)
        self.summand_bytes = self._bytes(max(self.in_width, self.out_width))  # held until it is added, in either pass
        # Compiled, the scaling is a part of the kernel beside it.
        self.scaling = () if build.stack.compile else (self._elementwise(self.out_width, tensors=2),)

    def forward(self) -> Instructions:
        down, up = self._product(self.in_width, self.rank), self._product(self.rank, self.out_width)
        return (down, up, *self.scaling, self._elementwise(self.out_width, tensors=3))

    def input_gradient(self) -> Instructions:
        down, up = self._product(self.out_width, self.rank), self._product(self.rank, self.in_width)
        return (*self.scaling, down, up, self._elementwise(self.in_width, tensors=3))

    def weight_gradients(self) -> Instructions:
        return (replace(self.like, n=self.rank), replace(self.like, m=self.rank))

    def _product(self, in_width: float, out_width: float) -> Gemm:
        return replace(self.like, m=self.tokens, n=out_width, k=in_width, out_bytes=BF16, weight_grad=False)

    def _elementwise(self, width: float, tensors: int) -> MemoryBoundKernel:
        return MemoryBoundKernel(self.like.name, tensors * self._bytes(width), "copy", routed=self.like.routed)

    def _bytes(self, width: float) -> float:
        return self.like.groups * self.tokens * width * BF16
