"""The vocabulary of a pass: kernels, exchanges between ranks, and the waits and memory between them."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from planner.mesh.mesh import Axis

MemoryTraffic = Literal["copy", "elementwise", "cast", "routing", "score", "loss", "bias", "layout"]
CollectiveKind = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send", "dispatch"]


@dataclass(frozen=True, slots=True)
class Gemm:
    """`groups` products of an m×k and a k×n matrix. `routed` marks work whose size the router decides."""

    name: str
    m: float
    n: float
    k: float
    dtype: str
    groups: int = 1
    out_bytes: float = 2  # moved for each element of the result
    routed: bool = False
    weight_grad: bool = False

    @property
    def flops(self) -> float:
        return 2 * self.groups * self.m * self.n * self.k


@dataclass(frozen=True, slots=True)
class FusedAttention:
    """A fused attention kernel over `queries` rows (tokens times heads), each of which sees `keys` keys."""

    name: str
    queries: float
    keys: float
    qk_dim: int
    v_dim: int
    dtype: str
    backward: bool = False

    @property
    def flops(self) -> float:
        """The backward kernel also works the scores out again."""
        width = 3 * self.qk_dim + 2 * self.v_dim if self.backward else self.qk_dim + self.v_dim
        return 2 * self.queries * self.keys * width


@dataclass(frozen=True, slots=True)
class MemoryBoundKernel:
    """Memory-bound kernels that, at their best, read and write `bytes` in all."""

    name: str
    bytes: float
    traffic: MemoryTraffic = "elementwise"
    launches: float = 1
    routed: bool = False


@dataclass(frozen=True, slots=True)
class Routing:
    """A token picks `top_groups` of `groups` equal groups of experts, then `top_k` experts among them."""

    experts: int
    top_k: int
    groups: int = 1
    top_groups: int = 1
    skew: float = 1.0  # the busiest rank's load over the mean

    def reaches(self, share: float) -> float:
        """The chance that a token goes to any of a run of experts that is `share` of them all."""
        size = self.experts // self.groups
        pool, run = size * self.top_groups, max(1, round(share * self.experts))

        def any_of(count: int) -> float:
            return 1 - math.prod(max(0, pool - count - i) / (pool - i) for i in range(self.top_k))

        if run <= size:
            return self.top_groups / self.groups * any_of(run)
        inside = round(run / size)
        ways = [
            math.comb(inside, n) * math.comb(self.groups - inside, self.top_groups - n)
            for n in range(self.top_groups + 1)
        ]
        total = sum(ways)
        return sum(count / total * any_of(chosen * size) for chosen, count in enumerate(ways))


@dataclass(frozen=True, slots=True)
class Collective:
    """A collective. `bytes` is the whole buffer on one rank, as nccl-tests counts it.

    A dispatch sends each token once to each place that `routing` takes it; `bytes` is one copy of the tokens.
    """

    name: str
    collective: CollectiveKind
    axes: tuple[Axis, ...]
    bytes: float
    routing: Routing | None = None
    share: float = 1.0  # of a bucket that travels as one collective, and so of its latency


@dataclass(frozen=True, slots=True)
class Start:
    """Put an exchange on a side stream and go on. A bare `Collective` blocks instead."""

    stream: str
    exchange: Collective


@dataclass(frozen=True, slots=True)
class Wait:
    """Wait for the oldest exchange on a stream that has not been waited for."""

    stream: str


@dataclass(frozen=True, slots=True)
class Alloc:
    """Allocate activation memory, or free it if negative."""

    bytes: float


@dataclass(frozen=True, slots=True)
class Sync:
    """The host reads a value from the GPU, and so loses its lead in launching kernels."""


Kernel = Gemm | FusedAttention | MemoryBoundKernel
Instruction = Kernel | Collective | Start | Wait | Alloc | Sync
Instructions = tuple[Instruction, ...]


@dataclass(frozen=True, slots=True)
class Op:
    """One operation of a layer, in both directions. Sizes are bytes on one rank."""

    forward: Instructions
    backward: Instructions
    output: float = 0
    keeps: float = 0  # of its results, what the backward pass needs
    modules: tuple[str, ...] = ()  # the `training.recompute` modules that run it again
    role: Literal["", "costly", "exchange", "shared"] = ""
    workspace: float = 0
    lends: float = 0  # of what it keeps, what a later op saves too, so that recomputing this one does not free it
    matmuls: tuple[float, ...] = ()  # the widths of the linear layers that this one fuses


def piece(step: Instruction, pieces: float) -> Instruction:
    """One of `pieces` equal parts of a step, cut along its tokens."""
    match step:
        case Gemm():
            m, k = (step.m, step.k / pieces) if step.weight_grad else (step.m / pieces, step.k)
            return Gemm(step.name, m, step.n, k, step.dtype, step.groups, step.out_bytes, step.routed, step.weight_grad)
        case Alloc():
            return Alloc(step.bytes / pieces)
        case MemoryBoundKernel():
            return MemoryBoundKernel(step.name, step.bytes / pieces, step.traffic, step.launches, step.routed)
        case Collective():
            return replace(step, bytes=step.bytes / pieces)
        case Start():
            return Start(step.stream, replace(step.exchange, bytes=step.exchange.bytes / pieces))
    return step
