"""Single blocks, replayed on the simulator's engine, and the time of a row of them.

A block's replay does not depend on the pipeline or the shard widths, so very many layouts share it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import simpy

from planner.engine.rank import Rank
from planner.sim.lowering import play
from planner.sim.pass_runner import PairPrograms
from planner.studies.search.bounds.schedule_graph import Timing


class Clocks(NamedTuple):
    """When the GPU and the host are done."""

    gpu_s: float
    host_s: float


class BlockReplay(NamedTuple):
    """A block's pass, or two blocks' passes that take turns."""

    cold: Clocks
    """If the host starts with the GPU."""
    warm: Clocks
    """If the host is far ahead. Its own time means something only if the pass `syncs`."""
    syncs: bool


PaddedReplay = tuple[float, BlockReplay, float]
"""A replay, between the seconds that data parallelism adds before it and after it."""


def replay(programs: PairPrograms) -> BlockReplay:
    cold = warm = _run(programs, host_lead_s=0)
    syncs = cold.stall_before_sync_s is not None
    if cold.stall_before_sync_s if syncs else cold.tally["time", "host"]:
        warm = _run(programs, host_lead_s=cold.host_s)
    return BlockReplay(Clocks(cold.env.now, cold.host_s), Clocks(warm.env.now, warm.host_s), syncs)


def _run(programs: PairPrograms, host_lead_s: float) -> Rank:
    rank = Rank(simpy.Environment())
    rank.host_s = -host_lead_s
    rank.env.run(rank.env.process(play(rank, programs.recompute + programs.passes)))
    return rank


def timing_of(blocks: Sequence[PaddedReplay], overhead_s: float, starts_with_sync: bool) -> Timing:
    """An action of some blocks, which the host begins with `overhead_s` of work."""
    cold = warm = _clocks_after(blocks, overhead_s)
    if not starts_with_sync:
        warm = _clocks_after(blocks, overhead_s - cold.gpu_s)
    syncs = starts_with_sync or any(block.syncs for _, block, _ in blocks)
    return Timing(warm.gpu_s, cold.gpu_s, cold.host_s, warm.gpu_s - warm.host_s if syncs else None)


def _clocks_after(blocks: Iterable[PaddedReplay], host_s: float) -> Clocks:
    gpu_s = 0.0
    for before_s, (cold, warm, syncs), after_s in blocks:
        gpu_s += before_s
        launched_s = host_s + cold.host_s
        if syncs:
            launched_s = max(launched_s, gpu_s + warm.host_s)
        gpu_s = max(gpu_s + warm.gpu_s, host_s + cold.gpu_s) + after_s
        host_s = launched_s
    return Clocks(gpu_s, host_s)
