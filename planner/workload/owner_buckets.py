"""The padding of ZeRO-1's buffers when each of Muon's matrices has to lie within one rank's shard.

This is Megatron's default, `--layer-wise-param-layout padded`. The shards of a bucket are equal, so a bucket takes
the number of ranks times its fullest shard, and at least that times its largest matrix.
"""

import heapq
import math
from collections.abc import Iterator, Sequence

from planner.mesh.job import Job
from planner.mesh.mesh import weight_axes
from planner.spec.scenario import Scenario
from planner.workload.params import Param, local, with_gate_fused

FULL_ENOUGH = 0.9  # of the least size that its largest matrix gives it: Megatron closes no emptier bucket
QKV = ("q", "k", "v")


def pads_for_owners(scenario: Scenario) -> bool:
    optimizer = scenario.optimizer
    has_owners = optimizer.name == "muon" and optimizer.distribution == "owner"
    return has_owners and scenario.layout.sharding == "zero1" and scenario.stack.habits.pads_muon_owners


def padding_elements(job: Job, blocks: Sequence[tuple[Param, ...]], routed: bool, bucketed: bool) -> int:
    """For one mesh's buffer of a chunk, given each block's weights. Unless it is `bucketed`, it is one bucket."""
    ranks = job.mesh.size(weight_axes(routed).shard)
    if ranks == 1:
        return 0
    by_block = {params: _matrix_sizes(job, params, routed, ranks) for params in dict.fromkeys(blocks)}
    in_backward_order = [size for params in blocks for size in by_block[params]][::-1]
    least = job.scenario.stack.habits.bucket_params * ranks if bucketed else math.inf
    buckets = _buckets(in_backward_order, ranks, least)
    return sum(ranks * _fullest_shard(bucket, ranks) - sum(bucket) for bucket in buckets)


def _matrix_sizes(job: Job, params: Sequence[Param], routed: bool, ranks: int) -> list[int]:
    """As Megatron stores them: q, k and v as one, gate and up as one, and each expert's on its own.

    Whole rounds of experts, one to each rank, need no padding and are left out.
    """
    matrices = [local(param, job) for param in with_gate_fused(params) if param.matrix and param.routed == routed]
    if routed:
        return [math.prod(stack.shape[1:]) for stack in matrices for _ in range(stack.shape[0] % ranks)]
    qkv = sum(matrix.elements for matrix in matrices if matrix.name in QKV)
    others = [matrix.elements for matrix in matrices if matrix.name not in QKV]
    return [qkv, *others] if qkv else others


def _buckets(sizes: list[int], ranks: int, least: float) -> Iterator[list[int]]:
    """A bucket that is large enough closes at the first matrix that does not fit into its padding."""
    bucket: list[int] = []
    shards = [0] * min(ranks, len(sizes))
    total = largest = fullest = 0
    for size in sizes:
        if bucket and total >= max(least, FULL_ENOUGH * ranks * largest) and shards[0] + size > fullest:
            yield bucket
            bucket, shards = [], [0] * len(shards)
            total = largest = fullest = 0
        bucket.append(size)
        total += size
        largest = max(largest, size)
        fullest = max(fullest, shards[0] + size)
        heapq.heapreplace(shards, shards[0] + size)
    if bucket:
        yield bucket


def _fullest_shard(bucket: list[int], ranks: int) -> int:
    """Each matrix, largest first, goes to the emptiest shard."""
    shards = [0] * min(ranks, len(bucket))
    for size in sorted(bucket, reverse=True):
        heapq.heapreplace(shards, shards[0] + size)
    return max(shards)
