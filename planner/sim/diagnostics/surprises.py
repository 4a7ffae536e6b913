"""Warnings that name a large cost which the breakdowns show under a wider heading."""

from collections.abc import Iterator

from planner.sim.result import Step
from planner.sim.step import Simulation
from planner.workload.blocks import flat_groups
from planner.workload.owner_buckets import pads_for_owners

NOTICEABLE = 0.1  # of the step
MUCH_PADDING = 0.25  # of the weights


def warnings(simulation: Simulation, step: Step) -> Iterator[str]:
    yield from _about_padding_for_muon(simulation)
    yield from _about_sums_on_the_cpu(simulation, step)
    if simulation.job.scenario.training.lora_rank and step.breakdown_s["host"] > NOTICEABLE * step.time_s:
        yield (
            "The GPU waits for the host, and each adapter adds six small GEMMs to launch, so LoRA may be slower than "
            "full training. A larger micro-batch or CUDA graphs would help."
        )


def _about_padding_for_muon(simulation: Simulation) -> Iterator[str]:
    if not pads_for_owners(simulation.job.scenario):
        return
    stages = map(simulation.pipeline.owned_blocks, range(simulation.job.schedule.pp))
    ratio = 1.0
    for groups in map(flat_groups, set(stages)):
        if weights := sum(group.padded for group in groups):
            ratio = max(ratio, sum(group.buffer for group in groups) / weights)
    if ratio > 1 + MUCH_PADDING:
        yield (
            f"Megatron pads ZeRO-1's buffers so that no matrix of Muon's spans two ranks. Here that makes a stage's "
            f"weights, gradients and their traffic {ratio:.1f} times as large. Its "
            "--layer-wise-param-layout compact has no padding but all-reduces gradients, and is not modelled."
        )


def _about_sums_on_the_cpu(simulation: Simulation, step: Step) -> Iterator[str]:
    """What offloaded gradients take beyond their time on the link is the CPU's."""
    copies = step.communication.get("offload gradients")
    if not copies or step.breakdown_s["offload"] < NOTICEABLE * step.time_s:
        return
    link_s = copies.sent_bytes_per_gpu / (simulation.job.scenario.system.host_link_gb_per_s * 1e9)
    if copies.alone_s > 2 * link_s:
        yield (
            f"The CPU takes {copies.alone_s - link_s:.3g} s a step to add up the microbatches' gradients, and their "
            f"copies only {link_s:.3g} s. So cluster.cpu_adam_gparams_per_s matters more than the link, and fewer, "
            "larger microbatches would help."
        )
