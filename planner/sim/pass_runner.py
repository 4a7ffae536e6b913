"""One action of a schedule, at op level: each block's program, inside the hooks of data parallelism."""

from operator import attrgetter
from typing import Literal, NamedTuple

from planner.engine.rank import Process, Rank
from planner.engine.record import Record, Span
from planner.engine.steady_state import repeat
from planner.mesh.schedules.base import Schedule
from planner.sim.data_parallel import SHARDINGS, DataParallel, Turn
from planner.sim.data_parallel_costs import DataParallelCosts
from planner.sim.lanes import LAYER_STREAM
from planner.sim.lowering import Program, lower, play
from planner.sim.pricing import Costs
from planner.workload.blocks import Block
from planner.workload.ops import Instructions
from planner.workload.overlap import interleave, split_backward
from planner.workload.pairing import in_pairs
from planner.workload.recompute import BlockPasses

BackwardPart = Literal["whole", "inputs", "weights"]
"""Which gradients a backward pass computes."""

BlockPair = tuple[Block | None, Block | None]
"""The block that runs forward and the one that runs backward beside it. Without pairing, one is None."""
NO_BLOCKS: BlockPair = (None, None)


class Work(NamedTuple):
    """An action without its microbatch numbers, so that like actions compare equal."""

    forward: tuple[Block, ...] = ()
    forward_turn: Turn = Turn()
    backward: tuple[Block, ...] = ()  # in model order
    backward_turn: Turn = Turn()
    part: BackwardPart = "whole"
    gradient_turn: Turn = Turn()

    @property
    def name(self) -> str:
        names = []
        if self.forward:
            names.append("forward")
        if self.backward:
            names.append("backward" if self.part == "whole" else f"backward ({self.part})")
        return " + ".join(names)


class PairPrograms(NamedTuple):
    recompute: Program
    passes: Program  # forward, backward, or the two taking turns


class PairInstructions(NamedTuple):
    recompute: Instructions
    passes: Instructions

    def lowered(self, costs: Costs) -> PairPrograms:
        return PairPrograms(lower(costs, self.recompute, "recompute"), lower(costs, self.passes))


class PassRunner:
    """Runs actions on any rank of one job. With `skip`, like blocks are skipped once the rank's state repeats."""

    def __init__(self, costs: Costs, skip: bool) -> None:
        self.costs = costs
        self.skip = skip
        self.dp_costs = DataParallelCosts(costs)
        self._syncs_between_passes = syncs_between_passes(costs.job.schedule)
        self._programs: dict[tuple[BlockPair, BackwardPart], PairPrograms] = {}

    def data_parallel(self, rank: Rank) -> DataParallel:
        return SHARDINGS[self.costs.job.scenario.layout.sharding](rank, self.dp_costs)

    def run(self, rank: Rank, dp: DataParallel, work: Work) -> Process:
        pairs: list[BlockPair] = in_pairs(work.forward, work.backward[::-1], attrgetter("role"))
        padded = [NO_BLOCKS, *pairs, NO_BLOCKS]
        first_forward, first_backward = padded[1]
        if self._syncs_between_passes:
            rank.sync()
        rank.host_s += self.costs.pass_overhead_s
        dp.prefetch("forward", first_forward, work.forward_turn)
        if work.part != "weights":
            dp.prefetch("backward", first_backward, work.backward_turn)

        def run_pair(index: int) -> Process:
            process = self._run_pair(rank, dp, work, pairs[index], following=padded[index + 2])
            return _recorded(rank, rank.record, process, index) if rank.record else process

        # A pair depends on its neighbours too: it prefetches the next, and waits for the last one's reduction.
        with_neighbours = list(zip(padded, padded[1:], padded[2:], strict=False))
        yield from repeat(rank, with_neighbours, run_pair, self.skip)
        if work.backward and work.part != "inputs":
            yield from dp.end_of_backward()

    def _run_pair(self, rank: Rank, dp: DataParallel, work: Work, pair: BlockPair, following: BlockPair) -> Process:
        forward, backward = pair
        needs_weights = work.part != "weights"
        makes_gradients = work.part != "inputs"
        programs = self._programs_of(pair, work.part)
        if forward:
            yield from dp.before("forward", forward, following[0], work.forward_turn)
        if backward and needs_weights:
            yield from dp.before("backward", backward, following[1], work.backward_turn)
        yield from play(rank, programs.recompute)
        if backward and makes_gradients:
            dp.before_gradients(backward)
        yield from play(rank, programs.passes)
        if forward:
            dp.after("forward", forward, work.forward_turn)
        if backward and needs_weights:
            dp.after("backward", backward, work.backward_turn)
        if backward and makes_gradients:
            yield from dp.after_gradients(backward, work.gradient_turn)

    def _programs_of(self, pair: BlockPair, part: BackwardPart) -> PairPrograms:
        programs = self._programs.get((pair, part))
        if programs is None:
            forward, backward = (block.passes if block else None for block in pair)
            programs = self._programs[pair, part] = pair_instructions(forward, backward, part).lowered(self.costs)
        return programs


def _recorded(rank: Rank, record: Record, pair: Process, place: int) -> Process:
    """Run a pair of blocks, and record it under its place in the pass. `span_labels.py` names it."""
    start_s = rank.env.now
    yield from pair
    record.spans.append(Span(LAYER_STREAM, str(place), "compute", start_s, rank.env.now - start_s))


def syncs_between_passes(schedule: Schedule) -> bool:
    """Whether the host waits for the GPU before each pass, as it does for sends that block."""
    return schedule.pp > 1 and schedule.blocks_on_sends


def pair_instructions(
    forward: BlockPasses | None, backward: BlockPasses | None, part: BackwardPart
) -> PairInstructions:
    """One block's forward pass, another's backward pass, or the two taking turns."""
    recompute = backward.recompute if backward and part != "weights" else ()
    passes = _backward_instructions(backward, part) if backward else ()
    if forward:
        passes = interleave(forward.forward, passes) if backward else forward.forward
    return PairInstructions(recompute, passes)


def _backward_instructions(passes: BlockPasses, part: BackwardPart) -> Instructions:
    if part == "whole":
        return passes.backward
    split = split_backward(passes.backward)
    return split.inputs if part == "inputs" else split.weights
