"""From the ledgers' live tensors to what the GPU holds: the allocator's fragmentation and cache, and the runtime."""

import math

from planner.engine.ledger import COMPUTE_POOL, Ledger
from planner.engine.rank import Tally
from planner.mesh.job import Job
from planner.mesh.mesh import Axis
from planner.sim.result import GIB, LIVE_MEMORY, Memory
from planner.sim.step import Simulation
from planner.spec.scenario import Scenario
from planner.workload.dispatch_buffers import dispatch_buffer_bytes
from planner.workload.imbalance import ragged_bytes
from planner.workload.layers.head import upcast_logits

POOLS = (COMPUTE_POOL, "gradients", "gathered")
DENSE_AXES: tuple[Axis, ...] = ("tp", "cp", "pp", "dense_shard", "dense_replicas")
EXPERT_AXES: tuple[Axis, ...] = ("ep", "etp", "expert_shard", "expert_replicas")


def peak_memory(simulation: Simulation) -> Memory:
    """The peak on the fullest rank, in the microbatches or in the optimizer step."""
    job = simulation.job
    tuning, capacity_gib = job.scenario.stack.tuning, job.scenario.system.memory_gib
    candidates = []
    peak_gib = 0.0
    for tally, (rank, _) in zip(simulation.microbatches.tallies, simulation.optimizer, strict=True):
        resident = simulation.resident_bytes(rank.stage)
        in_passes = _by_category(tally, "peak")
        in_update = {name: left + rank.ledger.at_peak.get(name, 0) for name, left in _by_category(tally, "end").items()}
        transient = max(in_passes, in_update, key=lambda sizes: sum(sizes.values()))
        breakdown = {name: max(0.0, resident.get(name, 0) + transient[name]) / GIB for name in LIVE_MEMORY}
        reserved_bytes = (1 + tuning.slack) * _pool_bytes(tally, rank.ledger, job.scenario)
        breakdown["slack"] = max(0.0, reserved_bytes - sum(transient.values())) / GIB
        breakdown["runtime"] = runtime_gib(job)
        candidates.append((breakdown, rank.stage))
        needed_gib = sum(breakdown.values())
        cache_gib = _cache_gib(_cached_bytes(simulation, rank.stage) / GIB, capacity_gib - needed_gib)
        peak_gib = max(peak_gib, min(needed_gib + cache_gib, max(needed_gib, capacity_gib)))
    breakdown, stage = max(candidates, key=lambda candidate: sum(candidate[0].values()))

    needed_gib = sum(breakdown.values())
    breakdown["slack"] += peak_gib - needed_gib
    reserved_gib = peak_gib - breakdown["runtime"]
    return Memory(
        allocated_gib=reserved_gib - breakdown["slack"],
        reserved_gib=reserved_gib,
        peak_gib=peak_gib,
        needed_gib=needed_gib,
        capacity_gib=capacity_gib,
        breakdown_gib=breakdown,
        stage=stage,
        host_gib=_host_bytes(simulation) / GIB,
        host_capacity_gib=job.scenario.system.host_memory_gib,
    )


def _host_bytes(simulation: Simulation) -> float:
    """The most that a rank offloads: its state, and the activations of the microbatches that it has in flight."""
    job, pipeline = simulation.job, simulation.pipeline
    if not job.scenario.training.offload:
        return 0.0
    by_chunk = [sum(block.passes.host_bytes for block in chunk) for chunk in pipeline.chunks]
    by_stage = []
    for stage, update in enumerate(simulation.updates):
        in_flight = job.schedule.in_flight(stage, job.flush, pipeline.stages.paired)
        chunks = zip(job.schedule.held_chunks(stage), in_flight, strict=True)
        activation_bytes = sum(by_chunk[chunk] * microbatches for chunk, microbatches in chunks)
        by_stage.append(update.host_bytes(pipeline.held_blocks(stage)) + activation_bytes)
    return max(by_stage)


def _by_category(tally: Tally, moment: str) -> dict[str, float]:
    return {name: tally.get((moment, name), 0) for name in LIVE_MEMORY}


def _pool_bytes(passes: Tally, update: Ledger, scenario: Scenario) -> float:
    """What the allocator's pools have to hold on top of the resident state.

    Each stream has its own pool, which grows to its own peak, in the passes or in the update, and never shrinks. So
    gradient shards and gathers cannot reuse the activations' space. Under a pipeline, FSDP's gradients are whole on the
    compute stream before they are shards on another, so both count.
    """
    pools = sum(
        max(passes.get(("high", pool), 0), passes.get(("end", pool), 0) + update.category_peaks[pool]) for pool in POOLS
    )
    if scenario.layout.sharding == "fsdp" and scenario.layout.pp > 1:
        pools += passes.get(("end", "gradients"), 0)
    return pools


def _cached_bytes(simulation: Simulation, stage: int) -> float:
    """Freed blocks that fit no later tensor: routed tokens of other sizes, and logits that are narrower than FP32."""
    scenario, schedule = simulation.job.scenario, simulation.job.schedule
    cached_bytes = scenario.stack.tuning.ragged_cache * ragged_bytes(scenario)
    if schedule.chunks - 1 in schedule.held_chunks(stage):
        cached_bytes += scenario.stack.tuning.loss_cache_bytes * upcast_logits(simulation.blocks.build)
    return cached_bytes


def _cache_gib(wanted_gib: float, room_gib: float) -> float:
    """The allocator gives cached blocks back rather than fail, so the less room there is, the less it keeps."""
    if room_gib <= 0:
        return 0.0
    return -room_gib * math.expm1(-wanted_gib / room_gib)


def runtime_gib(job: Job) -> float:
    """The CUDA context, NCCL's buffers for each process group, and the dispatcher's."""
    axes = DENSE_AXES + EXPERT_AXES if job.scenario.model.experts else DENSE_AXES
    process_groups = sum(job.mesh.size(axis) > 1 for axis in axes)
    system = job.scenario.system
    return system.context_gib + system.communicator_gib * process_groups + dispatch_buffer_bytes(job.scenario) / GIB
