"""Sharded Muon as a plan: which matrices go together, who orthogonalises them, and what must travel."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from planner.mesh.job import Job
from planner.mesh.mesh import Axis, weight_axes
from planner.mesh.shards import ceil_div
from planner.spec.dtypes import BF16
from planner.spec.scenario import Optimizer
from planner.workload import params
from planner.workload.blocks import Block
from planner.workload.ops import Collective
from planner.workload.params import Param


def ns_flops(rows: int, columns: int, steps: int, variant: str) -> int:
    """Newton-Schulz on one matrix, as Dao AI Lab's Gram Newton-Schulz post counts it."""
    n, m = sorted((rows, columns))
    if variant == "gram":
        return (4 * steps - 6) * n**3 + 6 * m * n**2
    return steps * (3 * m * n**2 + n**3 if variant == "symmetric" else 4 * m * n**2 + 2 * n**3)


@dataclass(frozen=True, slots=True)
class Matrix:
    """A kind of matrix that is assembled as one piece, then orthogonalised in `blocks` blocks of rows."""

    rows: int
    columns: int
    blocks: int
    routed: bool
    shard: float  # the elements of it that one rank stores
    spread: tuple[Axis, ...]  # the axes over which it is cut; none if one rank has it whole

    @property
    def tensor_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.spread if axis == weight_axes(self.routed).tensor)

    @property
    def shard_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.spread if axis == weight_axes(self.routed).shard)

    def flops(self, optimizer: Optimizer) -> int:
        return self.blocks * ns_flops(self.rows // self.blocks, self.columns, optimizer.ns_steps, optimizer.ns_variant)


@dataclass(frozen=True, slots=True)
class MuonTask:
    """Matrices of one shape that are assembled, orthogonalised and returned together."""

    matrix: Matrix
    count: int
    owned: int  # by the busiest rank
    elements: float  # of one rank's stored state
    out: tuple[Collective, ...]
    back: tuple[Collective, ...]


def _with_gate_fused(weights: Sequence[Param]) -> Iterator[Param]:
    gates = {p.name.removesuffix("gate") + "up" for p in weights if p.name.endswith(" gate")}
    for p in weights:
        if p.name in gates:
            yield replace(p, shape=(*p.shape[:-2], 2 * p.shape[-2], p.shape[-1]))
        elif not p.name.endswith(" gate"):
            yield p


def orthogonalised(weights: Iterable[Param], optimizer: Optimizer) -> list[Param]:
    """The weights that Muon updates. Embeddings, the head, norms and biases are left to AdamW."""
    matrices = [p for p in weights if p.matrix and optimizer.name == "muon"]
    return list(_with_gate_fused(matrices)) if optimizer.fuse_gate_up else matrices


def expert_ns_flops(blocks: Iterable[Block], optimizer: Optimizer) -> int:
    """For one copy of the routed experts."""
    return sum(
        count * p.shape[0] * ns_flops(p.shape[1], p.shape[2], optimizer.ns_steps, optimizer.ns_variant)
        for block, count in Counter(blocks).items()
        for p in orthogonalised(block.params, optimizer)
        if p.routed
    )


def _matrices(p: Param, job: Job) -> tuple[Matrix, int]:
    """A weight as matrices of one kind, and how many of them one group of ranks has."""
    optimizer, layout, size = job.scenario.optimizer, job.scenario.layout, job.mesh.size
    _, tensor, shard, _ = weight_axes(p.routed)
    axes: tuple[Axis, ...] = (tensor, shard)
    part, stored = params.local(p, job), params.stored_elements(p, job)
    rows, columns = p.shape[-2:]
    count, heads = part.shape[0] if p.routed else 1, p.heads if optimizer.per_head else 1
    in_place = layout.sharding == "fsdp" and optimizer.distribution != "redundant"
    if p.routed and in_place and layout.expert_split == "experts":
        count, axes = ceil_div(count, size(shard)), (tensor,)
    elif heads > 1 and heads % size(tensor) == 0:  # TP cuts between heads, and FSDP may too
        ways = size(tensor) * size(shard)
        ways, axes = (ways, ()) if in_place and heads % ways == 0 else (size(tensor), (shard,))
        rows, heads = rows // ways, heads // ways
    spread = tuple(axis for axis in axes if size(axis) > 1)
    return Matrix(rows, columns, heads, p.routed, stored / count, spread), count


def plan(job: Job, blocks: Sequence[Block]) -> list[MuonTask]:
    """The tasks of the busiest rank that holds `blocks`: shape after shape, the costliest matrices first."""
    optimizer = job.scenario.optimizer
    kinds: dict[Block, Counter[Matrix]] = {}
    for block in dict.fromkeys(blocks):
        kinds[block] = Counter()
        for matrix, count in (_matrices(p, job) for p in orthogonalised(block.params, optimizer)):
            kinds[block][matrix] += count
    totals: Counter[Matrix] = Counter()
    widest: Counter[Matrix] = Counter()
    for block in blocks:
        totals += kinds[block]
        widest |= kinds[block]
    dealt = _dealt_by_cost(job, totals) if optimizer.distribution == "owner" else {}
    tasks = []
    for matrix, total in sorted(totals.items(), key=lambda kind: -kind[0].flops(optimizer)):
        ranks = owners(job, matrix)
        # A batch is filled with further matrices up to a whole round of owners, so only the last is padded.
        batch = ceil_div(widest[matrix] * optimizer.layers_per_task, ranks) * ranks
        for done in range(0, total, batch):
            count = min(batch, total - done)
            owned = min(ceil_div(count, ranks), max(0, dealt.get(matrix, total) - done // ranks))
            tasks.append(task_of(job, matrix, count, owned))
    return tasks


def _replicas(job: Job, matrix: Matrix) -> tuple[Axis, ...]:
    """The replicas that split the work. With DDP they are the only ranks that there are to deal to."""
    optimizer, sharding = job.scenario.optimizer, job.scenario.layout.sharding
    axis = weight_axes(matrix.routed).replicas
    split = optimizer.share_across_replicas or (sharding == "ddp" and optimizer.distribution == "owner")
    return (axis,) if split and job.mesh.size(axis) > 1 else ()


def _dealt_over(job: Job, matrix: Matrix) -> tuple[Axis, ...]:
    """The axes along which ranks take different matrices. An owner's TP peers repeat its work."""
    distribution = job.scenario.optimizer.distribution
    ways = {"all-to-all": matrix.spread, "owner": matrix.shard_axes}
    return (*ways.get(distribution or "", ()), *_replicas(job, matrix))


def owners(job: Job, matrix: Matrix) -> int:
    return job.mesh.group(_dealt_over(job, matrix)).size


def _dealt_by_cost(job: Job, totals: Counter[Matrix]) -> dict[Matrix, int]:
    """What the busiest rank gets when each matrix, costliest first, goes to the rank with least so far."""
    optimizer, dealt = job.scenario.optimizer, dict[Matrix, int]()
    by_cost = sorted(totals, key=lambda matrix: (_dealt_over(job, matrix), -matrix.flops(optimizer)))
    for _, group in groupby(by_cost, key=lambda matrix: _dealt_over(job, matrix)):
        kinds = list(group)
        hands = [(0, (0,) * len(kinds), owners(job, kinds[0]))]  # load, matrices of each kind, ranks alike
        for index, matrix in enumerate(kinds):
            left, cost = totals[matrix], matrix.flops(optimizer)
            while left:
                load, hand, ranks = heapq.heappop(hands)
                served = min(left, ranks)
                if served < ranks:
                    heapq.heappush(hands, (load, hand, ranks - served))
                heapq.heappush(hands, (load + cost, (*hand[:index], hand[index] + 1, *hand[index + 1 :]), served))
                left -= served
        dealt.update(zip(kinds, max(hands)[1], strict=True))
    return dealt


def task_of(job: Job, matrix: Matrix, count: int, owned: int) -> MuonTask:
    layout, distribution = job.scenario.layout, job.scenario.optimizer.distribution
    name = "muon experts" if matrix.routed else "muon dense"
    replicas, group = _replicas(job, matrix), job.mesh.group
    taken = ceil_div(count, group(replicas).size)

    def all_gather(what: str, axes: tuple[Axis, ...]) -> Collective:
        return Collective(f"{name} {what}", "all_gather", axes, taken * group(axes).size * matrix.shard * BF16)

    def all_to_all(what: str, axes: tuple[Axis, ...]) -> Collective:
        ranks = group(axes).size
        return Collective(f"{name} {what}", "all_to_all", axes, ceil_div(taken, ranks) * ranks * matrix.shard * BF16)

    out: list[Collective] = []
    back: list[Collective] = []
    if distribution == "redundant":
        out.append(all_gather("gather", matrix.spread))
    elif distribution == "all-to-all":
        out.append(all_to_all("all-to-all", matrix.spread))
        back.append(out[0])
    else:
        if layout.sharding == "fsdp":  # under ZeRO-1 an owner is given whole gradients to begin with
            out.append(all_to_all("to owner", matrix.shard_axes))
            back.append(replace(out[0], name=f"{name} from owner"))
        whole = owned * matrix.rows * matrix.columns * BF16
        out.append(Collective(f"{name} gather", "all_gather", matrix.tensor_axes, whole))
    back.append(all_gather("to replicas", replicas))
    out, back = ([e for e in trip if e.axes and e.bytes] for trip in (out, back))
    return MuonTask(matrix, count, owned, count * matrix.shard, tuple(out), tuple(back))
