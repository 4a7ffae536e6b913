"""The wait for the rank with the longest documents. A step is simulated with the mean load, and this is added to it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from planner.engine.rank import Tally
from planner.engine.steady_state import PipelineOutcome
from planner.sim.pricing import Costs
from planner.spec.scenario import Scenario
from planner.workload.blocks import Blocks
from planner.workload.document_luck import Waits, lockstep, waits, worst_excess
from planner.workload.documents import are_uneven, document_span
from planner.workload.ops import Kernel

NOTICEABLE = 0.02  # of a step


def waits_s(costs: Costs, blocks: Blocks) -> Waits:
    """In seconds. They are a share of what the step would take more if every sequence were one document."""
    job = costs.job
    scenario = job.scenario
    if not are_uneven(scenario.training):
        return Waits(0.0, 0.0, 0.0)
    shares = waits(scenario.model, scenario.training, lockstep(job))
    if not any(shares):
        return shares
    whole_sequences = scenario.training.model_copy(update={"document_len": None, "document_sigma": 0.0})
    worst = Blocks(replace(job, scenario=replace(scenario, training=whole_sequences)))
    excess_s = job.microbatches * max(
        _kernels_s(costs, worst, stage) - _kernels_s(costs, blocks, stage) for stage in range(job.schedule.pp)
    )
    # A pipeline's fill lengthens too. No rank waits for more than the worst case.
    most = worst_excess(scenario.model, scenario.training)
    most_of_step = most * (1 + lockstep(job).fill / job.microbatches)
    scale = max(0.0, excess_s) / most * min(1.0, most_of_step / sum(shares)) if most > 0 else 0.0
    return Waits(*(share * scale for share in shares))


def _kernels_s(costs: Costs, blocks: Blocks, stage: int) -> float:
    """The time of a stage's kernels in one microbatch."""
    counts = Counter(block for chunk in costs.job.schedule.owned_chunks(stage) for block in blocks.chunks[chunk])
    return sum(
        count * costs.kernel(kernel).seconds
        for block, count in counts.items()
        for kernel in (*block.passes.forward, *block.passes.recompute, *block.passes.backward)
        if isinstance(kernel, Kernel)
    )


def with_waits(outcome: PipelineOutcome, wait_s: Waits) -> PipelineOutcome:
    if not any(wait_s):
        return outcome
    tallies: list[Tally] = [defaultdict(float, tally) for tally in outcome.tallies]
    for tally in tallies:
        for account, seconds in wait_s._asdict().items():
            tally["time", account] += seconds
    return PipelineOutcome(outcome.seconds + sum(wait_s), tallies, outcome.records)


def warnings(wait_s: Waits, step_s: float, scenario: Scenario) -> Iterator[str]:
    if sum(wait_s) > NOTICEABLE * step_s:
        parts = ", ".join(account for account, seconds in wait_s._asdict().items() if seconds > 0.01 * sum(wait_s))
        even = "training.document_sigma = 0"
        if not scenario.written["training"].get("document_lengths"):  # a file supplies the length that goes with it
            even = f"training.document_len = {document_span(scenario.training):.0f} and {even}"
        yield (
            f"About {sum(wait_s) / step_s:.0%} of the step ({parts}) is a wait for the rank with the longest "
            "documents. A loader that gives ranks and microbatches equal sums of squared lengths would save most of "
            f"it. To plan for one, set {even}."
        )
