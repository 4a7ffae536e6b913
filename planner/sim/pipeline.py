"""All the microbatches of a step: every stage follows its schedule, and waits for its neighbours."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import simpy

from planner.engine.rank import Process, Rank, Tally, Task
from planner.engine.record import Record, Span
from planner.mesh.schedules.base import Action, Pass
from planner.sim.data_parallel import DataParallel, Turn, joined
from planner.sim.pass_runner import PassRunner, Work
from planner.sim.pricing import Costs
from planner.sim.replay import Replays
from planner.workload.blocks import Block, Blocks
from planner.workload.ops import Collective
from planner.workload.recompute import pairs_microbatches

CHEAP_PASSES = 64  # so few replayed passes cost less than a second simulation would
SETTLED = 1e-3  # of a step's time

MakeRanks = Callable[[simpy.Environment], list[Rank]]
Mail = dict[Hashable, simpy.Event]


class PipelineOutcome(NamedTuple):
    """What the microbatches took. A rank's tally also has its memory: at the `peak`, at the `end`, and each `high`."""

    seconds: float
    tallies: list[Tally]
    records: list[Record]


def extrapolated(simulate: Callable[[int], PipelineOutcome], count: int, least: int, period: int) -> PipelineOutcome:
    """The outcome for `count`, from two short runs whose difference is one period of the steady state.

    While a stage's bubble still shrinks, it is catching up on its neighbours and will set a slower pace later.
    """
    short = least + (count - least) % period
    while count > 2 * short + period:
        first = simulate(short)
        whole = _continued(first, simulate(short + period), (count - short) // period)
        pairs = zip(first.tallies, whole.tallies, strict=True)
        if max(x["time", "bubble"] - y["time", "bubble"] for x, y in pairs) <= SETTLED * whole.seconds:
            return whole
        short += max(1, short // period) * period
    return simulate(count)


def _continued(a: PipelineOutcome, b: PipelineOutcome, periods: int) -> PipelineOutcome:
    tallies: list[Tally] = [
        defaultdict(float, {key: x.get(key, 0) + periods * (y.get(key, 0) - x.get(key, 0)) for key in x | y})
        for x, y in zip(a.tallies, b.tallies, strict=True)
    ]
    return PipelineOutcome(a.seconds + periods * (b.seconds - a.seconds), tallies, [])


class Pipeline:
    """The stages of one job. Without `replays`, every action is simulated at op level."""

    def __init__(self, passes: PassRunner, blocks: Blocks, make_ranks: MakeRanks, replays: Replays | None) -> None:
        self.passes, self.chunks, self.make_ranks, self.replays = passes, blocks.chunks, make_ranks, replays
        self.costs: Costs = passes.costs
        scenario = self.costs.job.scenario
        self.layout, self.schedule = scenario.layout, self.costs.job.schedule
        self.flush = self.costs.job.flush
        self.paired = pairs_microbatches(scenario)
        size = blocks.b.boundary
        self._boundary, self._send = Collective("pp send", "send", ("pp",), size), cache(self._send_task)
        self._works: dict[Hashable, tuple[Work, Task | None]] = {}

    def _send_task(self, source: int, target: int) -> Task:
        task = self.costs.send(self._boundary, source, target)
        assert task, "only a pipeline has a next chunk"
        return replace(task, sms=0, launch_s=0)

    def blocks_of(self, stage: int) -> list[Block]:
        return [block for chunk in self.schedule.held_chunks(stage) for block in self.chunks[chunk]]

    def owned_chunks(self, stage: int) -> list[tuple[Block, ...]]:
        return [self.chunks[chunk] for chunk in self.schedule.owned_chunks(stage)]

    def receive_bytes(self, stage: int) -> float:
        """The buffers that a stage keeps for its neighbours' sends, if it has them for every microbatch."""
        if not self.costs.stack.habits.keeps_receives:
            return 0.0
        each = self.schedule.receives(stage)
        return each * self.flush * self._boundary.bytes

    def outcome(self, shorten: bool) -> PipelineOutcome:
        """With `shorten`, long runs of microbatches and of flushes are extrapolated."""
        total, flush, pp = self.costs.job.microbatches, self.flush, self.layout.pp
        if not shorten or (self.replays and total * pp * self.layout.vpp <= CHEAP_PASSES):
            return self._simulate(total // flush, flush)
        least, period = self.schedule.steady_state(self.paired)

        def flushes(count: int) -> PipelineOutcome:
            return extrapolated(lambda each: self._simulate(count, each), flush, least, period)

        return extrapolated(flushes, total // flush, 2, 1)

    def _simulate(self, flushes: int, microbatches: int) -> PipelineOutcome:
        env, layout = simpy.Environment(), self.layout
        ranks = self.make_ranks(env)
        mails: dict[int, Mail] = defaultdict(lambda: defaultdict(env.event))
        plans = [list(self.schedule.actions(s, microbatches, self.paired)) for s in range(layout.pp)]
        each = flushes * microbatches // self.schedule.copies
        computed: dict[Rank, tuple[float, float]] = {}

        def stage(rank: Rank) -> Process:
            dp = self.passes.sharding(rank)
            yield from rank.wait(env.timeout(self.costs.step_overhead_s), "host")
            yield from self._follow(rank, dp, plans[rank.stage], flushes, each, mails[rank.peers])
            computed[rank] = env.now, rank.tally["time", "dp"]
            yield from dp.finish(self.blocks_of(rank.stage))
            if twin := self._twin_exchange(rank.stage):
                yield rank.launch("pp twin", twin)

        env.run(env.all_of([env.process(stage(rank)) for rank in ranks]))
        # Until the last pass ends, a stage that is done is idle for the schedule's sake; after that, for gradients'.
        last_pass = max(end for end, _ in computed.values())
        tallies = [rank.totals() for rank in ranks]
        for rank, tally in zip(ranks, tallies, strict=True):
            end, dp_s = computed[rank]
            tally["time", "bubble"] += last_pass - end
            tally["time", "dp"] += dp_s - rank.tally["time", "dp"] + env.now - last_pass
            for moment, sizes in (("peak", rank.ledger.at_peak), ("end", rank.ledger.now), ("high", rank.ledger.highs)):
                tally.update({(moment, name): size for name, size in sizes.items()})
        return PipelineOutcome(env.now, tallies, [rank.record for rank in ranks if rank.record])

    def _follow(
        self, rank: Rank, dp: DataParallel, actions: list[Action], flushes: int, each: int, mail: Mail
    ) -> Process:
        """Each action waits for its inputs, runs, and sends its results on. A chunk has `each` passes of a kind."""
        last, pp = len(self.chunks) - 1, self.layout.pp
        done: dict[tuple[int, int], int] = defaultdict(int)

        def count(kind: int, step: Pass) -> tuple[int, bool, bool]:
            passes = done[kind, step.chunk] = done[kind, step.chunk] + 1
            return step.chunk, passes == 1, passes == each

        for flush in range(flushes):
            for forward, backward, weights, split in actions:
                made = None if split else backward or weights
                key = forward and count(0, forward), backward and count(1, backward), made and count(2, made)
                work, replay = self._works.get(key) or self._work(*key)
                if forward and forward.chunk and not (letter := mail[flush, forward, 1]).triggered:
                    yield from self._receive(rank, letter)
                if backward and backward.chunk < last and not (letter := mail[flush, backward, -1]).triggered:
                    yield from self._receive(rank, letter)
                if replay is None:
                    start = rank.env.now
                    yield from self.passes.run(rank, dp, work)
                    if rank.record and pp > 1:
                        rank.record.spans.append(Span("schedule", work.name, "compute", start, rank.env.now - start))
                else:
                    yield from self.replays.traced(rank, replay) if self.replays and rank.record else rank.run(replay)
                for step, way in ((forward, 1), (backward, -1)):
                    if step and 0 <= (chunk := step.chunk + way) <= last:
                        target = self.schedule.stage_of(chunk, step.microbatch)
                        letter = mail[flush, (chunk, step.microbatch), way]
                        if target == rank.stage:
                            letter.succeed(0.0)
                            continue
                        send = self._send(rank.stage, target)
                        if self.schedule.blocks_on_sends and not self.paired:
                            start = rank.env.now
                            yield from rank.run(send)
                            letter.succeed(rank.env.now - start)
                        else:
                            rank.launch("pp forward" if way > 0 else "pp backward", send, done=letter)

    def _work(self, *counted: tuple[int, bool, bool] | None) -> tuple[Work, Task | None]:
        """From the chunk of each part of an action, and whether this is its first or its last such pass."""
        forward, backward, gradients = (part or (None, False, False) for part in counted)
        back, fsdp = gradients[0] if backward[0] is None else backward[0], self.passes.fsdp
        overlapped = fsdp or self.passes.traffic.stack.dp_overlap
        work = Work(
            () if forward[0] is None else self.chunks[forward[0]],
            Turn(first=forward[1] and overlapped and not (fsdp and self.layout.pp == 1)),
            () if back is None else self.chunks[back],
            Turn(last=backward[2] and fsdp),
            "whole" if backward[0] == gradients[0] else "weights" if backward[0] is None else "inputs",
            Turn(gradients[1] and fsdp, gradients[2] and overlapped),
        )
        # The last gradients' reductions outlive their pass, so that pass is not replayed but runs beside what follows.
        self._works[counted] = work, self.replays.task(work) if self.replays and not work.gradient_turn.last else None
        return self._works[counted]

    def _twin_exchange(self, stage: int) -> Task | None:
        """Weights that two stages both hold, by DualPipe, tied embeddings or MTP, need their gradients added."""
        scenario = self.costs.job.scenario
        tied = (scenario.model.tied_embeddings or scenario.training.mtp_layers) and stage in (0, self.layout.pp - 1)
        tied = tied and not self.schedule.ends_share_a_stage
        twice = self.chunks[stage] if self.schedule.copies > 1 else self.chunks[0][:1] if tied else ()
        size = sum(unit.stored for unit in joined(twice)) * self.passes.traffic.grad
        return self.costs.send(
            Collective("pp twin gradients", "send", ("pp",), size), stage, self.layout.pp - 1 - stage
        )

    def _receive(self, rank: Rank, letter: simpy.Event) -> Process:
        """Of the wait, the transfer's own time is exposed communication, and the rest is bubble."""
        start = rank.env.now
        on_the_wire = yield letter
        waited = rank.env.now - start
        idle = max(0.0, waited - on_the_wire)
        rank.stalled("bubble", start, idle)
        rank.stalled("pp", start + idle, waited - idle)

    def pace_s(self, stage: int) -> float:
        """A stage's time for one microbatch in the steady state, if it never waited for its neighbours."""
        replays, chunks = self.replays or Replays(self.passes, record=False), self.owned_chunks(stage)
        if self.paired:
            works = [Work(forward=f, backward=b) for f, b in zip(chunks, chunks[::-1], strict=True)]
        else:
            works = [work for chunk in chunks for work in (Work(forward=chunk), Work(backward=chunk))]
        return sum(replays.task(work).seconds for work in works)
