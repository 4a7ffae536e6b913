"""From the ledgers' live tensors to what the GPU holds: the allocator's slack and the runtime on top."""

import math

from planner.mesh.job import Job
from planner.mesh.mesh import Axis
from planner.sim.result import GIB, LIVE_MEMORY, Memory
from planner.sim.step import Simulation
from planner.workload.layers.moe import ragged_bytes

DENSE_AXES: tuple[Axis, ...] = ("tp", "cp", "pp", "dense_shard", "dense_replicas")
EXPERT_AXES: tuple[Axis, ...] = ("ep", "etp", "expert_shard", "expert_replicas")


def peak_memory(simulation: Simulation) -> Memory:
    """The ledger's peak on the fullest rank, in the microbatches or in the optimizer step."""
    job, moments = simulation.job, []
    capacity, tuning = job.scenario.system.memory_gib, job.scenario.stack.tuning
    for tally, (rank, _) in zip(simulation.microbatches.tallies, simulation.optimizer, strict=True):
        state = simulation.resident(rank.stage)
        in_passes = {name: tally.get(("peak", name), 0) for name in LIVE_MEMORY}
        in_update = {name: tally.get(("end", name), 0) + rank.ledger.at_peak.get(name, 0) for name in LIVE_MEMORY}
        highs = {name: tally.get(("high", name), 0) for name in LIVE_MEMORY}
        for moving in (in_passes, in_update):
            live = {name: max(0.0, state.get(name, 0) + moving[name]) / GIB for name in LIVE_MEMORY}
            used = max(0.0, sum(moving.values()))
            # Each stream has its own pool, so gradient shards and gathers cannot reuse the activations' space.
            main_pool = max(highs["activations"], moving["activations"] + moving["buffers"])
            stranded = max(0.0, main_pool + highs["gradients"] + highs["gathered"] - used)
            moments.append((live | {"slack": (stranded + tuning.slack * used) / GIB}, rank.stage))
    breakdown, stage = max(moments, key=lambda moment: sum(moment[0].values()))
    breakdown["runtime"] = runtime_gib(job)
    needed = sum(breakdown.values())
    breakdown["slack"] += _cache_gib(tuning.ragged_cache * ragged_bytes(job.scenario) / GIB, capacity - needed)
    peak = min(sum(breakdown.values()), max(needed, capacity))
    reserved = peak - breakdown["runtime"]
    return Memory(reserved - breakdown["slack"], reserved, peak, needed, capacity, breakdown, stage)


def _cache_gib(wanted: float, room: float) -> float:
    """The allocator gives cached blocks back rather than fail, so the less room there is, the less it keeps."""
    return -room * math.expm1(-wanted / room) if room > 0 else 0.0


def runtime_gib(job: Job) -> float:
    """The CUDA context, and NCCL's buffers for each process group."""
    axes = DENSE_AXES + EXPERT_AXES if job.scenario.model.experts else DENSE_AXES
    system = job.scenario.system
    return system.context_gib + system.communicator_gib * sum(job.mesh.size(axis) > 1 for axis in axes)
