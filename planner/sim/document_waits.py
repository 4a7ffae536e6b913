"""The wait for the rank with the longest documents. A step is simulated with the mean load, and this is added to it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from planner.engine.rank import Tally
from planner.engine.steady_state import PipelineOutcome
from planner.sim.pricing import Costs
from planner.workload.blocks import Block, Blocks
from planner.workload.document_luck import Waits, lockstep, waits
from planner.workload.documents import are_uneven
from planner.workload.ops import FusedAttention

NOTICEABLE = 0.02  # of a step


def waits_s(costs: Costs, blocks: Blocks) -> Waits:
    """In seconds. The stage with the most attention sets them."""
    job = costs.job
    scenario, schedule = job.scenario, job.schedule
    if not are_uneven(scenario.training):
        return Waits(0.0, 0.0, 0.0)
    attention_s = job.microbatches * max(
        _attention_s(costs, (block for chunk in schedule.owned_chunks(stage) for block in blocks.chunks[chunk]))
        for stage in range(schedule.pp)
    )
    return Waits(*(share * attention_s for share in waits(scenario.model, scenario.training, lockstep(job))))


def _attention_s(costs: Costs, blocks: Iterable[Block]) -> float:
    """The part of the fused attention kernels' time that grows with their keys, in one microbatch."""
    total_s = 0.0
    for block, count in Counter(blocks).items():
        for kernel in (*block.passes.forward, *block.passes.recompute, *block.passes.backward):
            if isinstance(kernel, FusedAttention):
                doubled = replace(kernel, keys=2 * kernel.keys)
                total_s += count * (costs.kernel(doubled).seconds - costs.kernel(kernel).seconds)
    return total_s


def with_waits(outcome: PipelineOutcome, wait_s: Waits) -> PipelineOutcome:
    if not any(wait_s):
        return outcome
    tallies: list[Tally] = [defaultdict(float, tally) for tally in outcome.tallies]
    for tally in tallies:
        for account, seconds in wait_s._asdict().items():
            tally["time", account] += seconds
    return PipelineOutcome(outcome.seconds + sum(wait_s), tallies, outcome.records)


def warnings(wait_s: Waits, step_s: float) -> Iterator[str]:
    if sum(wait_s) > NOTICEABLE * step_s:
        parts = ", ".join(account for account, seconds in wait_s._asdict().items() if seconds > 0.01 * sum(wait_s))
        yield (
            f"About {sum(wait_s) / step_s:.0%} of the step ({parts}) is a wait for the rank with the longest "
            "documents. A loader that balances attention's cost across ranks and microbatches would save most of it."
        )
