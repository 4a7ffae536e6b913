"""Single blocks, replayed on the simulator's engine, and the time of a row of them.

A block's replay does not depend on the pipeline or the shard widths, so very many layouts share it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import simpy

from planner.engine.rank import Rank, Task
from planner.sim.lowering import SideTask, play
from planner.sim.pass_runner import PairPrograms
from planner.studies.search.bounds.schedule_graph import Timing


class Clocks(NamedTuple):
    """When the GPU and the host are done."""

    gpu_s: float
    host_s: float


class BlockReplay(NamedTuple):
    """A block's pass, or two blocks' passes that take turns."""

    cold: Clocks
    """From when the host starts, if it is not ahead of the GPU."""
    warm: Clocks
    """If the host is far ahead. Its own time means something only if the pass `syncs`."""
    syncs: bool


PaddedReplay = tuple[float, BlockReplay, float, float]
"""A replay, between the seconds that data parallelism adds before it and after it.

Last come the seconds of a reduce-scatter that starts at its end, and that the next block waits for at its own.
"""


def replay(programs: PairPrograms) -> BlockReplay:
    cold = warm = _run(programs, host_lead_s=0)
    syncs = cold.stall_before_sync_s is not None
    if cold.stall_before_sync_s if syncs else cold.tally["time", "host"]:
        warm = _run(programs, host_lead_s=cold.host_s)
    late_s = 0.0
    if _begins_with_a_transfer(programs):  # which does not wait for the host, and so is no later if the host is
        late_s = cold.env.now
        cold = _run(programs, host_lead_s=-late_s)
    return BlockReplay(Clocks(cold.env.now - late_s, cold.host_s - late_s), Clocks(warm.env.now, warm.host_s), syncs)


def _begins_with_a_transfer(programs: PairPrograms) -> bool:
    for item in programs.recompute + programs.passes:
        if isinstance(item, SideTask) or (isinstance(item, Task) and item.launch_s):
            return isinstance(item, SideTask)
    return False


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
    syncs = starts_with_sync or any(block.syncs for _, block, _, _ in blocks)
    return Timing(warm.gpu_s, cold.gpu_s, cold.host_s, warm.gpu_s - warm.host_s if syncs else None)


def _clocks_after(blocks: Iterable[PaddedReplay], host_s: float) -> Clocks:
    gpu_s = scattered_s = 0.0
    for before_s, (cold, warm, syncs), after_s, scatter_s in blocks:
        gpu_s += before_s
        launched_s = host_s + cold.host_s
        if syncs:
            launched_s = max(launched_s, gpu_s + warm.host_s)
        computed_s = max(gpu_s + warm.gpu_s, host_s + cold.gpu_s)
        gpu_s = max(computed_s + after_s, scattered_s)
        scattered_s = scatter_s and max(computed_s, scattered_s) + scatter_s
        host_s = launched_s
    return Clocks(gpu_s, host_s)
