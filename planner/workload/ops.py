"""The instructions that a pass is made of, and the `Op` that groups them into a forward and a backward pass."""

import math
from dataclasses import replace
from typing import ClassVar, Literal

from planner.mesh.mesh import Axis
from planner.workload.value import value

MemoryTraffic = Literal["copy", "elementwise", "cast", "routing", "score", "loss", "bias", "layout"]
"""The families of memory-bound kernels. A stack says how far each is from the least traffic possible."""

CollectiveKind = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send", "dispatch"]
"""NCCL's collectives, and `dispatch` for DeepEP's and HybridEP's."""

AttentionFamily = Literal["dense", "banded", "picked", "indexer"]
"""The stack's own kernel; the sparse one, on runs of keys or on those that an indexer picked; or the indexer's."""

ScanKind = Literal["deltanet", "kda", "mamba2"]


@value
class Gemm:
    """`groups` products of an m×k and a k×n matrix."""

    name: str
    m: float
    n: float
    k: float
    dtype: str
    groups: int = 1
    out_bytes: float = 2  # moved for each element of the result
    routed: bool = False  # whether the router decides its size
    weight_grad: bool = False
    sliced: bool = False  # each group is a kernel of its own, which starts when its rows have arrived

    @property
    def flops(self) -> float:
        return 2 * self.groups * self.m * self.n * self.k


@value
class FusedAttention:
    """A fused attention kernel over `queries` rows (tokens times heads), each of which sees `keys` keys."""

    name: str
    queries: float
    keys: float
    qk_dim: int
    v_dim: int
    dtype: str
    backward: bool = False
    cache_bytes: float = 0  # of the KV cache that it reads, when serving
    decoding: bool = False
    kernel: AttentionFamily = "dense"
    heads: int = 1  # of the sparse kernel: the rows that belong to one token, and so share its keys

    @property
    def flops(self) -> float:
        """The backward kernel also computes the scores again."""
        width = 3 * self.qk_dim + 2 * self.v_dim if self.backward else self.qk_dim + self.v_dim
        return 2 * self.queries * self.keys * width


@value
class Scan:
    """The chunked kernels of a linear layer, over `rows` (tokens times heads). A head's state is key_dim×value_dim."""

    name: ScanKind
    rows: float
    length: float  # the tokens that one state has to pass through in order
    key_dim: int
    value_dim: int
    backward: bool = False
    routed: ClassVar[bool] = False

    @property
    def flops(self) -> float:
        """As Megatron counts them."""
        forward = (7 if self.name == "mamba2" else 8) * self.rows * self.key_dim * self.value_dim
        return 2 * forward if self.backward else forward


@value
class MemoryBoundKernel:
    """One or more kernels that, at their best, read and write `bytes` in all."""

    name: str
    bytes: float
    traffic: MemoryTraffic = "elementwise"
    launches: float = 1
    routed: bool = False  # whether the router decides its size
    broadcasts: bool = False  # or mixes dtypes: then PyTorch's eager kernels load one element at a time


@value
class Routing:
    """Group-limited routing: a token picks `top_groups` of `groups` equal groups, then `top_k` experts among them."""

    experts: int
    top_k: int
    groups: int = 1
    top_groups: int = 1
    imbalance: float = 1.0  # the busiest rank's load over the mean
    token_bytes: float = math.inf  # of one token on its way
    exchanges_counts: bool = True  # before the tokens; decoding's kernels have room for the worst case instead
    round_robin: bool = False  # each token takes the `top_k` experts that follow the last token's

    def reaches(self, share: float) -> float:
        """The chance that a token goes to at least one of a run of consecutive experts that is `share` of them all."""
        group_size = self.experts // self.groups
        run = max(1, round(share * self.experts))
        if self.round_robin:  # a token's experts start at a multiple of gcd(top_k, experts)
            return min(1.0, (run + self.top_k - math.gcd(run, self.top_k, self.experts)) / self.experts)
        if run <= group_size:
            return self.top_groups / self.groups * self._picks_any_of(run)
        # How many of the token's groups lie inside the run is hypergeometric.
        inside = round(run / group_size)
        outside = self.groups - inside
        ways = [math.comb(inside, n) * math.comb(outside, self.top_groups - n) for n in range(self.top_groups + 1)]
        total = sum(ways)
        return sum(count / total * self._picks_any_of(n * group_size) for n, count in enumerate(ways))

    def _picks_any_of(self, experts: int) -> float:
        """The chance that a token picks at least one of some `experts` that lie in the groups that it chose."""
        candidates = self.experts // self.groups * self.top_groups
        misses = (max(0, candidates - experts - pick) / (candidates - pick) for pick in range(self.top_k))
        return 1 - math.prod(misses)


@value
class Collective:
    """A collective that blocks the compute stream. `bytes` is the whole buffer on one rank, as nccl-tests counts it.

    A dispatch sends each token once to each place that `routing` takes it, and `bytes` is one copy of the tokens.
    """

    name: str
    kind: CollectiveKind
    axes: tuple[Axis, ...]
    bytes: float
    routing: Routing | None = None
    bucket_share: float = 1.0  # its share of the bucket that it travels in, and so of that bucket's latency


@value
class HostCopy:
    """A copy between the GPU's memory and its host's."""

    name: str
    bytes: float
    to_host: bool
    added_elements: float = 0  # that the CPU then adds to those that it has


@value
class Start:
    """Put a collective or a copy on a side stream, and go on computing."""

    stream: str
    collective: Collective | HostCopy


@value
class Wait:
    """Wait for the oldest collective on a side stream that has not been waited for."""

    stream: str


@value
class Alloc:
    """Allocate activation memory, or free it if `bytes` is negative."""

    bytes: float


@value
class Sync:
    """The host reads a value from the GPU, and so loses its lead in launching kernels."""


Kernel = Gemm | FusedAttention | Scan | MemoryBoundKernel
Instruction = Kernel | Collective | Start | Wait | Alloc | Sync
Instructions = tuple[Instruction, ...]

OpRole = Literal["plain", "always saved", "ep collective", "shared expert"]
"""Per-op activation checkpointing never recomputes the second or the third. EP overlap moves the last two."""


@value
class Op:
    """One operation of a layer, in both directions. Sizes are for one microbatch on one rank."""

    forward: Instructions
    backward: Instructions = ()
    output_bytes: float = 0
    saved_bytes: float = 0  # what it keeps for the backward pass, unless it is recomputed
    modules: tuple[str, ...] = ()  # the modules of `training.recompute` that recompute it
    role: OpRole = "plain"
    workspace_bytes: float = 0  # held only while it runs
    shared_saved_bytes: float = (
        0  # of `saved_bytes`, what a later op saves too, so recomputing this op does not free it
    )
    handed_on_bytes: float = 0  # of its output, what later blocks read, and so their checkpoints keep
    kept_share: float = 1.0  # of `output_bytes`, that a checkpoint keeps in the mean layer if it saves the output
    matmul_widths: tuple[float, ...] = ()  # the output widths of the linear layers that it fuses


def token_slice(instruction: Instruction, slices: float) -> Instruction:
    """One of `slices` equal parts of an instruction, cut along its tokens. Mixers, waits and syncs stay whole."""
    match instruction:  # the common kinds are built directly, since `replace` is slow
        case Gemm(name, m, n, k, dtype, groups, out_bytes, routed, weight_grad, sliced):
            if weight_grad:
                return Gemm(name, m, n, k / slices, dtype, groups, out_bytes, routed, weight_grad, sliced)
            return Gemm(name, m / slices, n, k, dtype, groups, out_bytes, routed, weight_grad, sliced)
        case Alloc(size):
            return Alloc(size / slices)
        case MemoryBoundKernel(name, size, traffic, launches, routed, broadcasts):
            return MemoryBoundKernel(name, size / slices, traffic, launches, routed, broadcasts)
        case Collective():
            return replace(instruction, bytes=instruction.bytes / slices)
        case Start(stream, collective):
            return Start(stream, replace(collective, bytes=collective.bytes / slices))
        case FusedAttention() | Scan() | Wait() | Sync():
            return instruction
    raise TypeError(f"{instruction!r} is not an instruction")
