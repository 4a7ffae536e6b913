"""One pipeline stage on one rank: it follows its schedule, waits for its inputs, and sends its results on."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from planner.engine.completion import Completion
from planner.engine.rank import Process, Rank, Task
from planner.engine.record import Span
from planner.mesh.schedules.base import Pass
from planner.sim.chunk_sync import ChunkGathers, gathers_whole, reduces_whole
from planner.sim.data_parallel import DataParallel, Turn
from planner.sim.lanes import PASS_STREAM
from planner.sim.pass_runner import BackwardPart, PassRunner, Work
from planner.sim.replay import Replays
from planner.sim.span_labels import BlockName, block_names, label_action
from planner.spec.cached import cached_property
from planner.workload.blocks import Blocks, is_bucketed
from planner.workload.ops import Collective
from planner.workload.overlap import pairs_microbatches

FORWARD, BACKWARD = 1, -1  # the way in which a pass's result goes along the chunks

Receives = dict[Hashable, Completion]
"""By flush, pass and way, the arrival of that pass's input. An event's value is the transfer's seconds."""

ChunkTurn = tuple[int, bool, bool]
"""A pass's chunk, and whether it is that chunk's first and its last pass of its kind."""


class ActionPlan(NamedTuple):
    """How to run an action: as its `replay`, or at op level if it has none."""

    work: Work
    replay: Task | None
    first_forward_of: int | None  # a chunk
    then_reduces: int | None  # a chunk, as a whole


class StageRunner:
    """Runs the stages of one job. Without `replays`, every action is simulated at op level."""

    def __init__(self, runner: PassRunner, blocks: Blocks, replays: Replays | None) -> None:
        job = runner.costs.job
        self.runner = runner
        self.replays = replays
        self.chunks = blocks.chunks
        self.scenario = job.scenario
        self.schedule = job.schedule
        self.paired = pairs_microbatches(job.scenario)
        self.blocks_on_sends = self.schedule.blocks_on_sends and not self.paired
        self.boundary = Collective("pp send", "send", ("pp",), blocks.build.boundary_bytes)
        self._sends: dict[tuple[int, int], Task] = {}
        self._plans: dict[Hashable, ActionPlan] = {}

    @cached_property
    def _block_names(self) -> list[list[BlockName]]:
        return block_names(self.chunks)

    def run(self, rank: Rank, dp: DataParallel, flushes: int, microbatches: int, receives: Receives) -> Process:
        """All of a stage's passes, for `flushes` runs of the schedule over `microbatches` each."""
        last_chunk = len(self.chunks) - 1
        passes_per_chunk = flushes * microbatches // self.schedule.copies
        forwards, backwards, weight_gradients = ([0] * len(self.chunks) for _ in range(3))  # so far, by chunk
        gathers = ChunkGathers(self.scenario, dp, self.chunks, self._in_order_of_use(rank.stage, microbatches))

        def turn(done: list[int], chunk: int) -> ChunkTurn:
            count = done[chunk] = done[chunk] + 1
            return chunk, count == 1, count == passes_per_chunk

        for flush in range(flushes):
            for action in self.schedule.actions(rank.stage, microbatches, self.paired):
                forward, backward, weights, split = action
                gradients = None if split else backward or weights
                turns = (
                    forward and turn(forwards, forward.chunk),
                    backward and turn(backwards, backward.chunk),
                    gradients and turn(weight_gradients, gradients.chunk),
                )
                plan = self._plans.get(turns)
                if plan is None:
                    plan = self._plans[turns] = self._plan(*turns)
                if forward and forward.chunk > 0:
                    yield from _receive(rank, receives, (flush, forward, FORWARD))
                if backward and backward.chunk < last_chunk:
                    yield from _receive(rank, receives, (flush, backward, BACKWARD))
                if plan.first_forward_of is not None:
                    yield from gathers.before_first_forward(plan.first_forward_of)
                first_span = len(rank.record.spans) if rank.record else 0
                yield from self._compute(rank, dp, plan)
                if rank.record:
                    label_action(rank.record, first_span, action, flush * microbatches, self._block_names)
                if plan.first_forward_of is not None:
                    gathers.after_first_forward(plan.first_forward_of)
                if forward and forward.chunk < last_chunk:
                    yield from self._send(rank, receives, flush, forward, FORWARD)
                if backward and backward.chunk > 0:
                    yield from self._send(rank, receives, flush, backward, BACKWARD)
                if (chunk := plan.then_reduces) is not None:
                    yield from dp.reduce_chunk(self.chunks[chunk], is_bucketed(self.scenario, chunk))

    def _in_order_of_use(self, stage: int, microbatches: int) -> list[int]:
        """A stage's chunks, in the order of their first forward passes."""
        held = len(self.schedule.held_chunks(stage))
        used: list[int] = []
        for action in self.schedule.order(stage, microbatches, self.paired):
            if action.forward and action.forward.chunk not in used:
                used.append(action.forward.chunk)
                if len(used) == held:
                    break
        return used

    def _plan(self, forward: ChunkTurn | None, backward: ChunkTurn | None, gradients: ChunkTurn | None) -> ActionPlan:
        """A turn is passed on only where data parallelism acts on it, so that more actions share a replay."""
        fsdp = self.scenario.layout.sharding == "fsdp"
        overlaps = fsdp or self.scenario.stack.dp_overlap
        work = Work()
        first_forward_of = then_reduces = None
        if forward:
            chunk, first, _ = forward
            always_gathers = fsdp and self.schedule.pp == 1
            by_block = overlaps and not always_gathers and not gathers_whole(self.scenario, chunk)
            work = Work(self.chunks[chunk], Turn(first=first and by_block))
            first_forward_of = chunk if first else None
        if backward:
            chunk, _, last = backward
            work = work._replace(backward=self.chunks[chunk], backward_turn=Turn(last=last and fsdp), part="inputs")
        if gradients:
            chunk, first, last = gradients
            if last and reduces_whole(self.scenario, chunk):
                then_reduces, last = chunk, False
            part: BackwardPart = "whole" if backward else "weights"
            reduces = last and (overlaps or self.scenario.layout.sharding == "zero2")
            work = work._replace(backward=self.chunks[chunk], part=part, gradient_turn=Turn(first and fsdp, reduces))
        # The last gradients' reductions outlive their pass, so that pass is not replayed but runs beside what follows.
        replay = self.replays.task(work) if self.replays and not work.gradient_turn.last else None
        return ActionPlan(work, replay, first_forward_of, then_reduces)

    def _compute(self, rank: Rank, dp: DataParallel, plan: ActionPlan) -> Process:
        if plan.replay is None:
            return self._at_op_level(rank, dp, plan.work)
        if self.replays and rank.record:
            return self.replays.traced(rank, rank.record, plan.replay)
        return rank.run(plan.replay)

    def _at_op_level(self, rank: Rank, dp: DataParallel, work: Work) -> Process:
        start_s = rank.env.now
        yield from self.runner.run(rank, dp, work)
        if rank.record:
            rank.record.spans.append(Span(PASS_STREAM, work.name, "compute", start_s, rank.env.now - start_s))

    def _send(self, rank: Rank, receives: Receives, flush: int, done: Pass, way: int) -> Process:
        """Hand a pass's result to the chunk that needs it."""
        chunk = done.chunk + way
        arrival = receives[flush, (chunk, done.microbatch), way]
        target = self.schedule.stage_of(chunk, done.microbatch)
        if target == rank.stage:
            arrival.succeed(0.0)
        elif self.blocks_on_sends:
            start_s = rank.env.now
            yield from rank.run(self._send_task(rank.stage, target))
            arrival.succeed(rank.env.now - start_s)
        else:
            stream = "pp forward" if way == FORWARD else "pp backward"
            rank.launch(stream, self._send_task(rank.stage, target), done=arrival)

    def _send_task(self, source: int, target: int) -> Task:
        task = self._sends.get((source, target))
        if task is None:
            task = self.runner.costs.send(self.boundary, source, target)
            assert task, "two stages are two ranks"
            task = self._sends[source, target] = replace(task, sms=0, launch_s=0)
        return task


def _receive(rank: Rank, receives: Receives, key: Hashable) -> Process:
    """Of the wait for an input, the transfer's own time is exposed communication, and the rest is bubble."""
    arrival = receives[key]
    if not arrival.triggered:
        start_s = rank.env.now
        transfer_s = yield arrival
        waited_s = rank.env.now - start_s
        idle_s = max(0.0, waited_s - transfer_s)
        rank.count_stall("bubble", start_s, idle_s)
        rank.count_stall("pp", start_s + idle_s, waited_s - idle_s)
    del receives[key]  # or the garbage collector would scan every past arrival, again and again
