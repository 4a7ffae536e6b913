"""One action of a schedule, at op level: each block's program, inside the hooks of data parallelism."""

from collections import defaultdict, deque
from itertools import zip_longest
from typing import Literal, NamedTuple

import simpy

from planner.engine.rank import Process, Rank, Task
from planner.engine.steady_state import repeat
from planner.sim.data_parallel import DataParallel, DataParallelCosts, Fsdp, Turn
from planner.sim.pricing import Costs, Program, SideTask
from planner.spec.dtypes import BF16
from planner.workload.blocks import Block
from planner.workload.ops import Wait
from planner.workload.recompute import interleave, split_backward

BackwardPart = Literal["whole", "inputs", "weights"]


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
        back = {"whole": "backward", "inputs": "backward (inputs)", "weights": "backward (weights)"}[self.part]
        return " + ".join(name for name, blocks in (("forward", self.forward), (back, self.backward)) if blocks)


def play(rank: Rank, program: Program) -> Process:
    started: dict[str, deque[tuple[simpy.Event, str]]] = defaultdict(deque)
    for item in program:
        if isinstance(item, Task):
            yield from rank.run(item)
        elif isinstance(item, SideTask):
            started[item.stream].append((rank.launch(item.stream, item.task), item.task.account))
        elif isinstance(item, Wait):
            if started[item.stream]:
                yield from rank.wait(*started[item.stream].popleft())
        else:
            rank.sync()


class PassRunner:
    """Runs actions on any rank of one job."""

    def __init__(self, costs: Costs, skip: bool) -> None:
        self.costs, self.skip, self.traffic = costs, skip, DataParallelCosts(costs)
        self.fsdp = costs.job.scenario.layout.sharding == "fsdp"
        self._programs: dict[tuple[Block | None, Block | None, BackwardPart], tuple[Program, Program]] = {}

    def sharding(self, rank: Rank) -> DataParallel:
        return (Fsdp if self.fsdp else DataParallel)(rank, self.traffic)

    def _program(self, ahead: Block | None, back: Block | None, part: BackwardPart) -> tuple[Program, Program]:
        """The recompute, and then the forward and backward steps, taking turns if there are both."""
        if (ahead, back, part) not in self._programs:
            forward, backward = ahead.passes.forward if ahead else (), back.passes.backward if back else ()
            if part != "whole":
                backward = split_backward(backward)[part == "weights"]
            again = back.passes.recompute if back and part != "weights" else ()
            steps = interleave(forward, backward) if ahead and back else forward or backward
            self._programs[ahead, back, part] = self.costs.program(again, "recompute"), self.costs.program(steps)
        return self._programs[ahead, back, part]

    def run(self, rank: Rank, dp: DataParallel, work: Work) -> Process:
        slots: list[tuple[Block | None, Block | None]] = list(zip_longest(work.forward, work.backward[::-1]))
        edged = [(None, None), *slots, (None, None)]
        needs_weights, makes_gradients = work.part != "weights", work.part != "inputs"

        def slot(i: int) -> Process:
            (ahead, back), (next_ahead, next_back) = slots[i], edged[i + 2]
            if ahead:
                yield from dp.before("forward", ahead, next_ahead, work.forward_turn)
            if back and needs_weights:
                yield from dp.before("backward", back, next_back, work.backward_turn)
            recompute, main = self._program(ahead, back, work.part)
            yield from play(rank, recompute)
            if back and makes_gradients and self.fsdp:
                rank.hold((("buffers", sum(unit.used for unit in back.units) * BF16),))
            yield from play(rank, main)
            if ahead:
                dp.after("forward", ahead, work.forward_turn)
            if back and needs_weights:
                dp.after("backward", back, work.backward_turn)
            if back and makes_gradients:
                yield from dp.gradients(back, work.gradient_turn)

        rank.sync()
        rank.host_s += self.costs.pass_overhead_s
        dp.prefetch("forward", edged[1][0], work.forward_turn)
        dp.prefetch("backward", edged[1][1] if needs_weights else None, work.backward_turn)
        # A slot depends on its neighbours too: it prefetches the next, and waits for the last one's reduction.
        yield from repeat(rank, list(zip(edged, edged[1:], edged[2:], strict=False)), slot, self.skip)
        if work.backward and makes_gradients:
            yield from dp.end_of_backward()
