"""Sharded Muon as a plan: which matrices go together, which rank orthogonalises them, and what has to travel."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from planner.mesh.job import Job
from planner.mesh.mesh import Axis, weight_axes
from planner.mesh.shards import ceil_div
from planner.spec.dtypes import BF16
from planner.spec.scenario import Optimizer
from planner.workload.blocks import Block
from planner.workload.ops import Collective
from planner.workload.params import Param, local, stored_elements, with_gate_fused


def ns_flops(rows: int, columns: int, steps: int, variant: str) -> int:
    """Newton-Schulz on one matrix, as Dao AI Lab's Gram Newton-Schulz post counts it."""
    n, m = sorted((rows, columns))
    if variant == "standard":
        return steps * (4 * m * n**2 + 2 * n**3)
    if variant == "symmetric":
        return steps * (3 * m * n**2 + n**3)
    if variant == "gram":
        return (4 * steps - 6) * n**3 + 6 * m * n**2
    raise ValueError(f"{variant!r} is not a variant of Newton-Schulz")


@dataclass(frozen=True, slots=True)
class Matrix:
    """A kind of matrix that is assembled as one piece, then orthogonalised in `blocks` blocks of rows."""

    rows: int
    columns: int
    blocks: int
    routed: bool
    shard: float  # the elements of it that one rank stores
    cut_over: tuple[Axis, ...]  # none if one rank has it whole

    @property
    def tensor_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.cut_over if axis == weight_axes(self.routed).tensor)

    @property
    def shard_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.cut_over if axis == weight_axes(self.routed).shard)

    def flops(self, optimizer: Optimizer) -> int:
        return self.blocks * ns_flops(self.rows // self.blocks, self.columns, optimizer.ns_steps, optimizer.ns_variant)


@dataclass(frozen=True, slots=True)
class MuonTask:
    """Matrices of one shape that are assembled, orthogonalised and returned together."""

    matrix: Matrix
    count: int
    owned: int  # the matrices that the busiest rank orthogonalises
    elements: float  # of one rank's stored state
    out: tuple[Collective, ...]  # what brings the momenta to their owners
    back: tuple[Collective, ...]  # what returns the updates


def orthogonalised(params: Iterable[Param], optimizer: Optimizer) -> list[Param]:
    """The weights that Muon updates. Embeddings, the head, norms and biases are left to AdamW."""
    if optimizer.name != "muon":
        return []
    matrices = [param for param in params if param.matrix]
    return list(with_gate_fused(matrices)) if optimizer.fuse_gate_up else matrices


def expert_ns_flops(blocks: Iterable[Block], optimizer: Optimizer) -> int:
    """For one copy of the routed experts."""
    flops = 0
    for block, count in Counter(blocks).items():
        for param in orthogonalised(block.params, optimizer):
            if param.routed:
                experts, rows, columns = param.shape
                flops += count * experts * ns_flops(rows, columns, optimizer.ns_steps, optimizer.ns_variant)
    return flops


def plan(job: Job, blocks: Sequence[Block]) -> list[MuonTask]:
    """The tasks of the busiest rank that holds `blocks`: shape after shape, the costliest matrices first."""
    optimizer = job.scenario.optimizer
    totals: Counter[Matrix] = Counter()
    most_in_a_block: Counter[Matrix] = Counter()
    for block, copies in Counter(blocks).items():
        matrices = _matrices_of(block, job)
        totals += Counter({matrix: copies * count for matrix, count in matrices.items()})
        most_in_a_block |= matrices
    most_owned = _assigned_by_cost(job, totals) if optimizer.distribution == "owner" else totals
    like_task = cache(partial(task_of, job))  # most layers have the same tasks
    tasks = []
    for matrix in sorted(totals, key=lambda matrix: -matrix.flops(optimizer)):
        ranks = owners(job, matrix)
        # A batch is filled with further matrices up to a whole round of owners, so only the last is padded.
        batch = ceil_div(most_in_a_block[matrix] * optimizer.layers_per_task, ranks) * ranks
        for done in range(0, totals[matrix], batch):
            count = min(batch, totals[matrix] - done)
            left_to_own = max(0, most_owned[matrix] - done // ranks)
            owned = min(ceil_div(count, ranks), left_to_own)
            if optimizer.distribution == "owner" and done + count == totals[matrix]:
                owned = left_to_own  # dealt by cost, a rank can get more than its share of one shape
            tasks.append(like_task(matrix, count, owned))
    return tasks


def _matrices_of(block: Block, job: Job) -> Counter[Matrix]:
    matrices: Counter[Matrix] = Counter()
    for param in orthogonalised(block.params, job.scenario.optimizer):
        matrix, count = _as_matrices(param, job)
        matrices[matrix] += count
    return matrices


def _as_matrices(param: Param, job: Job) -> tuple[Matrix, int]:
    """A weight as matrices of one kind, and how many of them one group of ranks has.

    A cut that falls between experts, or between heads with per-head Muon, leaves whole matrices on a rank.
    """
    optimizer, layout, mesh = job.scenario.optimizer, job.scenario.layout, job.mesh
    axes = weight_axes(param.routed)
    tensor_ranks, shard_ranks = mesh.size(axes.tensor), mesh.size(axes.shard)
    rows, columns = param.shape[-2:]
    count = local(param, job).shape[0] if param.routed else 1
    heads = param.heads if optimizer.per_head else 1
    cut_over: tuple[Axis, ...] = (axes.tensor, axes.shard)
    updates_own_shard = layout.sharding == "fsdp" and optimizer.distribution != "redundant"
    if param.routed and updates_own_shard and layout.expert_split == "experts":
        count = ceil_div(count, shard_ranks)
        cut_over = (axes.tensor,)
    elif heads > 1 and heads % tensor_ranks == 0:
        parts = tensor_ranks
        cut_over = (axes.shard,)
        if updates_own_shard and heads % (tensor_ranks * shard_ranks) == 0:
            parts *= shard_ranks
            cut_over = ()
        rows //= parts
        heads //= parts
    cut_over = tuple(axis for axis in cut_over if mesh.size(axis) > 1)
    return Matrix(rows, columns, heads, param.routed, stored_elements(param, job) / count, cut_over), count


def owners(job: Job, matrix: Matrix) -> int:
    """The ranks among which matrices of this kind are shared out."""
    return job.mesh.group(_owner_axes(job, matrix)).size


def _owner_axes(job: Job, matrix: Matrix) -> tuple[Axis, ...]:
    """The axes along which ranks take different matrices. With `owner`, an owner's TP peers repeat its work."""
    by_distribution = {"all-to-all": matrix.cut_over, "owner": matrix.shard_axes, "redundant": ()}
    return (*by_distribution[str(job.scenario.optimizer.distribution)], *_replica_axes(job, matrix))


def _replica_axes(job: Job, matrix: Matrix) -> tuple[Axis, ...]:
    """The replicas, if they split the work. With DDP they are the only ranks that can be owners."""
    optimizer = job.scenario.optimizer
    axis = weight_axes(matrix.routed).replicas
    ddp_owners = job.scenario.layout.sharding == "ddp" and optimizer.distribution == "owner"
    if (optimizer.share_across_replicas or ddp_owners) and job.mesh.size(axis) > 1:
        return (axis,)
    return ()


class _LikeOwners(NamedTuple):
    """Ranks that have been assigned the same matrices so far."""

    flops: int
    counts: tuple[int, ...]  # of each kind of matrix
    ranks: int


def _assigned_by_cost(job: Job, totals: Counter[Matrix]) -> dict[Matrix, int]:
    """What the busiest rank gets when each matrix, costliest first, goes to the rank with least so far."""
    optimizer = job.scenario.optimizer
    by_owner_axes: dict[tuple[Axis, ...], list[Matrix]] = {}
    for matrix in sorted(totals, key=lambda matrix: -matrix.flops(optimizer)):
        by_owner_axes.setdefault(_owner_axes(job, matrix), []).append(matrix)
    assigned: dict[Matrix, int] = {}
    for kinds in by_owner_axes.values():
        heap = [_LikeOwners(0, (0,) * len(kinds), owners(job, kinds[0]))]
        for index, matrix in enumerate(kinds):
            left, flops = totals[matrix], matrix.flops(optimizer)
            while left:
                idlest = heapq.heappop(heap)
                served = min(left, idlest.ranks)
                if served < idlest.ranks:
                    heapq.heappush(heap, idlest._replace(ranks=idlest.ranks - served))
                counts = list(idlest.counts)
                counts[index] += 1
                heapq.heappush(heap, _LikeOwners(idlest.flops + flops, tuple(counts), served))
                left -= served
        assigned.update(zip(kinds, max(heap).counts, strict=True))
    return assigned


def task_of(job: Job, matrix: Matrix, count: int, owned: int) -> MuonTask:
    """A batch of `count` matrices, with the collectives that `optimizer.distribution` gives it."""
    distribution = job.scenario.optimizer.distribution
    name = "muon experts" if matrix.routed else "muon dense"
    replicas = _replica_axes(job, matrix)
    per_replica = ceil_div(count, job.mesh.group(replicas).size)

    def all_gather(what: str, axes: tuple[Axis, ...]) -> Collective:
        shards = per_replica * job.mesh.group(axes).size
        return Collective(f"{name} {what}", "all_gather", axes, shards * matrix.shard * BF16)

    def all_to_all(what: str, axes: tuple[Axis, ...]) -> Collective:
        ranks = job.mesh.group(axes).size
        shards = ceil_div(per_replica, ranks) * ranks
        return Collective(f"{name} {what}", "all_to_all", axes, shards * matrix.shard * BF16)

    out: list[Collective] = []
    back: list[Collective] = []
    if distribution == "redundant":
        out.append(all_gather("gather", matrix.cut_over))
    elif distribution == "all-to-all":
        out.append(all_to_all("all-to-all", matrix.cut_over))
        back.append(out[0])
    else:
        if job.scenario.layout.sharding == "fsdp":  # under ZeRO-1 an owner is given whole gradients to begin with
            out.append(all_to_all("to owner", matrix.shard_axes))
            back.append(all_to_all("from owner", matrix.shard_axes))
        whole_bytes = owned * matrix.rows * matrix.columns * BF16
        out.append(Collective(f"{name} gather", "all_gather", matrix.tensor_axes, whole_bytes))
    back.append(all_gather("to replicas", replicas))
    return MuonTask(matrix, count, owned, count * matrix.shard, _that_travel(out), _that_travel(back))


def _that_travel(collectives: list[Collective]) -> tuple[Collective, ...]:
    return tuple(collective for collective in collectives if collective.axes and collective.bytes)
