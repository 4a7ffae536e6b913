"""The peak of each stage's activations, from a walk through its schedule with the simulator's own allocations."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from planner.mesh.job import Job
from planner.sim.pass_runner import BackwardPart, PairInstructions
from planner.studies.search.bounds import columns
from planner.studies.search.bounds.columns import Array
from planner.studies.search.bounds.op_loads import allocated
from planner.studies.search.bounds.schedule_graph import ScheduleGraph, weighted_graphs
from planner.studies.search.bounds.stages import Blocks, PipelineCut


class BlockMemory(NamedTuple):
    """What a block's pass allocates, or two blocks' passes that take turns."""

    recompute_peak: float
    peak: float  # after any recomputation
    net: float


MemoryOf = Callable[[int | None, int | None, BackwardPart], BlockMemory]
"""Of a kind of block's forward pass, of another's backward pass, or of both."""


def block_memory(instructions: PairInstructions) -> BlockMemory:
    recompute, passes = map(allocated, instructions)
    return BlockMemory(recompute.peak, recompute.net + passes.peak, recompute.net + passes.net)


def activation_bytes(job: Job, cut: PipelineCut, sharding: Array, memory_of: MemoryOf) -> Array:
    """By stage: the peak of the compute stream's pool, at the best of some shard widths.

    Under FSDP the pool also holds a block's fresh gradients, and the buffer from which the last block's are reduced.
    """
    fresh = sharding[:, columns.FRESH_GRADIENTS].min(axis=-1).tolist()
    scatter = sharding[:, columns.SCATTER_BUFFER].min(axis=-1).tolist()

    @cache
    def rise_and_net(forward: Blocks, backward: Blocks, part: BackwardPart) -> tuple[float, float]:
        level = peak = scattering = 0.0
        for one, other in cut.pairs(forward, backward):
            block = memory_of(one, other, part)
            makes_gradients = other is not None and part != "inputs"
            with_gradients = block.peak + (fresh[other] if makes_gradients else 0)
            peak = max(peak, level + scattering + max(block.recompute_peak, with_gradients))
            level += block.net
            scattering = scatter[other] if makes_gradients else 0
        return peak, level

    def peaks(graph: ScheduleGraph) -> Array:
        rises, nets = np.array([rise_and_net(*cut.blocks_of(kind)) for kind in graph.kinds]).T
        return graph.peak_bytes(rises, nets)

    graphs = weighted_graphs(job)
    if cut.schedule.keeps_every_microbatch:
        return np.asarray(sum(weight * peaks(graph) for weight, graph in graphs))
    return peaks(graphs[-1][1])
