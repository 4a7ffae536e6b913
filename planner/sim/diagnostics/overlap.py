"""Warnings for a switch that is meant to hide communication, where it costs more than it hides."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from planner.mesh.job import Job
from planner.sim.data_parallel_costs import DataParallelCosts
from planner.sim.pricing import Costs
from planner.sim.result import Step
from planner.sim.step import Simulation
from planner.workload.blocks import BlockKind, bare_block, chunk_kinds, flat_groups
from planner.workload.builder import OpBuilder
from planner.workload.layers import decoder_blocks
from planner.workload.ops import Collective, Instructions, Kernel, Op
from planner.workload.overlap import is_ep_collective, pairs_microbatches, token_chunks
from planner.workload.recompute import passes_of, recompute_decisions
from planner.workload.totals import model_flops_per_token

NOTICEABLE = 0.05  # of the time that it is compared with


class _BlockSeconds(NamedTuple):
    """A block's forward and backward pass."""

    kernels_s: float
    launches_s: float
    ep_s: float  # the collectives that it blocks on


def warnings(simulation: Simulation, step: Step) -> Iterator[str]:
    of_chunks = list(_about_token_chunks(simulation.job))
    yield from of_chunks or _about_the_host(simulation, step, "ep_overlap")
    yield from _about_the_host(simulation, step, "tp_overlap")
    yield from _about_gathers_in_turn(simulation.job)
    yield from _about_small_buckets(simulation, step)


def _about_token_chunks(job: Job) -> Iterator[str]:
    """Compares an MoE block whose chunks hide all of their traffic with one that has no chunks and hides none."""
    scenario = job.scenario
    chunks = token_chunks(scenario)
    with_experts = (layers for layers in decoder_blocks(scenario.model) if any("ep" in one.axes for one in layers))
    layers = next(with_experts, None) if chunks > 1 and scenario.layout.ep > 1 else None
    if layers is None:
        return
    costs, build = Costs(job), OpBuilder(scenario)
    ops = [op for layer in layers for op in layer.ops(build)]
    whole, chunked = (_block_seconds(costs, ops, count) for count in (1, chunks))
    ratio = max(chunked.kernels_s, chunked.launches_s) / max(whole.kernels_s + whole.ep_s, whole.launches_s)
    if ratio > 1 + NOTICEABLE:
        cause = "the host launches the experts' kernels"
        if chunked.kernels_s > chunked.launches_s:
            cause = "the experts' weights are read, and their gradients written,"
        yield (
            f"stack.ep_overlap makes an MoE layer take about {ratio:.1f} times as long: {cause} again for each of "
            f"{chunks} small chunks of tokens. Turn it off, or use a larger micro-batch."
        )


def _block_seconds(costs: Costs, ops: list[Op], chunks: int) -> _BlockSeconds:
    passes = passes_of(ops, recompute_decisions(ops, "none", costs.stack), chunks, 0)
    instructions: Instructions = (*passes.forward, *passes.backward)
    kernels = [costs.kernel(one) for one in instructions if isinstance(one, Kernel)]
    transfers = [costs.collective(one) for one in instructions if isinstance(one, Collective) and is_ep_collective(one)]
    return _BlockSeconds(
        kernels_s=sum(kernel.seconds for kernel in kernels),
        launches_s=sum(kernel.launch_s for kernel in kernels),
        ep_s=sum(task.seconds for task in transfers if task),
    )


def _about_the_host(simulation: Simulation, step: Step, switch: str) -> Iterator[str]:
    """Where the GPU waits for the host, compares a microbatch in the middle stage with the same without the switch."""
    scenario = simulation.job.scenario
    degree = getattr(scenario.layout, switch.removesuffix("_overlap"))
    if degree == 1 or not getattr(scenario.stack, switch) or step.breakdown_s["host"] < NOTICEABLE * step.time_s:
        return
    if switch == "ep_overlap" and pairs_microbatches(scenario) and simulation.job.flush == 1:
        return
    off = replace(scenario, stack=scenario.stack.model_copy(update={switch: False}))
    without = Simulation(replace(simulation.job, scenario=off))
    stage = scenario.layout.pp // 2
    ratio = simulation.pipeline.pace_s(stage) / without.pipeline.pace_s(stage)
    if ratio > 1 + NOTICEABLE:
        work = "launch each GEMM in slices"
        if switch == "ep_overlap":
            work = "switch between two microbatches" if pairs_microbatches(scenario) else "launch each chunk's kernels"
        yield (
            f"stack.{switch} makes a microbatch take about {ratio:.1f} times as long: the GPU waits for the host, "
            f"which now also has to {work}. Turn it off, or use a larger micro-batch."
        )


def _about_gathers_in_turn(job: Job) -> Iterator[str]:
    """See `ChunkGathers`. Without overlap, all the stages gather at once."""
    scenario = job.scenario
    layout, stack, training = scenario.layout, scenario.stack, scenario.training
    on_demand = stack.dp_overlap and stack.habits.overlaps_only_first_chunk and layout.vpp == 1
    if not on_demand or layout.sharding != "zero1" or layout.pp < 3:
        return
    dp_costs = DataParallelCosts(Costs(job))

    @cache
    def gather_s(kind: BlockKind) -> float:
        tasks = map(dp_costs.gather, flat_groups([bare_block(kind, job)]))
        return sum(task.seconds for task in tasks if task)

    kinds = chunk_kinds(scenario.model, training.mtp_layers, layout.stage_layers or (), ends_share_a_stage=False)
    stages_s = [sum(map(gather_s, chunk)) for chunk in kinds]
    added_s = sum(stages_s[1:]) - max(stages_s)
    flops_per_gpu = model_flops_per_token(scenario) * training.step_tokens / job.mesh.gpus
    if added_s > NOTICEABLE * flops_per_gpu / scenario.system.peak_flops("bf16"):
        yield (
            f"stack.dp_overlap delays the pipeline's start by about {added_s:.2g} s: without interleaving, each stage "
            "gathers its weights only once its first input has arrived. Interleave, or try it off."
        )


def _about_small_buckets(simulation: Simulation, step: Step) -> Iterator[str]:
    """Without overlap, ZeRO-1 and DDP move a stage's weights, and its gradients, in one large collective each."""
    scenario, costs = simulation.job.scenario, simulation.costs
    if scenario.layout.sharding in ("fsdp", "zero2") or not scenario.stack.dp_overlap:
        return
    dp_costs = DataParallelCosts(costs)

    def at_once_s(stage: int) -> float:
        kinds = (dp_costs.gather, dp_costs.reduce_scatter, dp_costs.all_reduce)
        groups = flat_groups(simulation.pipeline.held_blocks(stage))
        return sum(task.seconds for group in groups for kind in kinds if (task := kind(group, alone=True)))

    exposed_s = step.breakdown_s["dp"] - simulation.document_waits_s.dp
    if exposed_s < NOTICEABLE * step.time_s:
        return
    added_s = exposed_s - max(map(at_once_s, simulation.job.schedule.distinct_stages()))
    if added_s > NOTICEABLE * step.time_s:
        yield (
            f"stack.dp_overlap adds about {added_s:.2g} s: each of its many small buckets pays the network's latency "
            "over a wide group. Try it off, or narrower shards."
        )
