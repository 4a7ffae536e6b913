"""All the microbatches of a step: every stage follows its schedule, and waits for its neighbours."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import simpy

from planner.sim import schedules
from planner.sim.costs import Costs, Destination
from planner.sim.engine import Process, Rank, Record, Tally, Task
from planner.sim.passes import Passes, Work
from planner.sim.schedules import Action, Pass
from planner.sim.sharding import Turn, joined
from planner.workload.basics import BF16
from planner.workload.blocks import Block, Blocks
from planner.workload.passes import pairs_microbatches
from planner.workload.steps import Exchange

CHEAP_PASSES = 256  # so few replayed passes cost less than a second simulation would

MakeRanks = Callable[[simpy.Environment], list[Rank]]


class Outcome(NamedTuple):
    """What the microbatches took. Each rank's tally has its memory at the `peak` and at the `end` too."""

    seconds: float
    tallies: list[Tally]
    records: list[Record]


def extrapolated(simulate: Callable[[int], Outcome], count: int, least: int, period: int) -> Outcome:
    """The outcome for `count`, from two short runs whose difference is one period of the steady state."""
    short = least + (count - least) % period
    if count <= 2 * short + period:
        return simulate(count)
    a, b, periods = simulate(short), simulate(short + period), (count - short) // period
    tallies: list[Tally] = [
        defaultdict(float, {key: x.get(key, 0) + periods * (y.get(key, 0) - x.get(key, 0)) for key in x | y})
        for x, y in zip(a.tallies, b.tallies, strict=True)
    ]
    return Outcome(a.seconds + periods * (b.seconds - a.seconds), tallies, [])


class Pipeline:
    """With `replay`, each distinct action is simulated once at op level, and from then on is a single task."""

    def __init__(self, costs: Costs, blocks: Blocks, make_ranks: MakeRanks, replay: bool, skip: bool) -> None:
        scenario = costs.job.scenario
        self.costs, self.chunks, self.make_ranks, self.replay = costs, blocks.chunks, make_ranks, replay
        self.layout, self.schedule = scenario.layout, scenario.layout.schedule or "1f1b"
        self.passes, self.paired = Passes(costs, skip), pairs_microbatches(scenario)
        size = blocks.b.tokens * scenario.model.hidden * BF16 / self.layout.tp
        send = costs.exchange(Exchange("pp send", "send", ("pp",), size))
        self.sends = [replace(send, detail=Destination(stage)) for stage in range(self.layout.pp)] if send else []
        self._replays: dict[Work, tuple[Task, Record | None]] = {}

    def blocks_of(self, stage: int) -> list[Block]:
        held = schedules.chunks_of(self.schedule, stage, self.layout.pp, self.layout.vpp)
        return [block for chunk in held for block in self.chunks[chunk]]

    def outcome(self, shorten: bool) -> Outcome:
        """With `shorten`, long runs of microbatches and flushes are extrapolated."""
        total, pp = self.costs.job.microbatches, self.layout.pp
        flush = self.layout.microbatches_per_flush or total
        if not shorten or (self.replay and total * pp * self.layout.vpp <= CHEAP_PASSES):
            return self._simulate(total // flush, flush)

        def flushes(count: int) -> Outcome:
            return extrapolated(lambda each: self._simulate(count, each), flush, 2 * pp + self.paired * pp, pp)

        return extrapolated(flushes, total // flush, 2, 1)

    def _simulate(self, flushes: int, microbatches: int) -> Outcome:
        env = simpy.Environment()
        ranks = self.make_ranks(env)
        mail: dict[Hashable, simpy.Event] = defaultdict(env.event)
        plans = [self._plan(stage, flushes, microbatches) for stage in range(self.layout.pp)]
        computed: dict[Rank, tuple[float, float]] = {}
        env.run(env.all_of([env.process(self._stage(rank, plans[rank.stage], mail, computed)) for rank in ranks]))
        # Until the last pass ends, a stage that is done is idle for the schedule's sake; after that, for gradients'.
        last_pass = max(end for end, _ in computed.values())
        tallies = []
        for rank, (end, dp_s) in ((rank, computed[rank]) for rank in ranks):
            tally = rank.totals()
            tally["time", "bubble"] += last_pass - end
            tally["time", "dp"] += dp_s - rank.tally["time", "dp"] + env.now - last_pass
            tally |= {("peak", name): size for name, size in rank.ledger.at_peak.items()}
            tallies.append(tally | {("end", name): size for name, size in rank.ledger.now.items()})
        return Outcome(env.now, tallies, [rank.record for rank in ranks if rank.record])

    def _plan(self, stage: int, flushes: int, microbatches: int) -> list[tuple[int, Action, Work]]:
        layout = self.layout
        actions = schedules.actions(self.schedule, stage, layout.pp, layout.vpp, microbatches, self.paired)
        each = flushes * microbatches // (2 if self.schedule == "dualpipe" else 1)
        done: Counter[tuple[str, int]] = Counter()

        def turn(kind: str, step: Pass | None) -> Turn:
            if step is None:
                return Turn()
            count = done[kind, step.chunk] = done[kind, step.chunk] + 1
            return Turn(count == 1, count == each)

        plan = []
        for flush in range(flushes):
            for action in actions:
                back = action.backward or action.weights
                forward, backward = turn("forward", action.forward), turn("backward", action.backward)
                gradients = turn("gradients", None if action.split else back)
                work = Work(
                    self.chunks[action.forward.chunk] if action.forward else (),
                    Turn(first=forward.first),
                    self.chunks[back.chunk] if back else (),
                    Turn(last=backward.last and self.passes.fsdp),
                    "weights" if action.weights else "inputs" if action.split else "whole",
                    Turn(gradients.first and self.passes.fsdp, gradients.last),
                )
                plan.append((flush, action, work))
        return plan

    def _stage(
        self,
        rank: Rank,
        plan: list[tuple[int, Action, Work]],
        mail: dict[Hashable, simpy.Event],
        computed: dict[Rank, tuple[float, float]],
    ) -> Process:
        dp, last = self.passes.sharding(rank), len(self.chunks) - 1
        shown: set[Work] = set()
        yield from rank.wait(rank.env.timeout(self.costs.step_overhead_s), "host")
        for flush, action, work in plan:
            ends = [(step, way) for step, way in ((action.forward, 1), (action.backward, -1)) if step]
            for step, way in ends:
                if 0 <= step.chunk - way <= last:
                    yield from self._receive(rank, mail[rank.peers, flush, step, way])
            # The last gradients' reductions outlive their pass, so that pass runs here, beside what follows it.
            if self.replay and not (work.gradient_turn.last and (dp.overlap or self.passes.fsdp)):
                yield from self._replayed(rank, work, shown)
            else:
                yield from self.passes.run(rank, dp, work)
            for step, way in ends:
                if 0 <= step.chunk + way <= last:
                    onward = Pass(step.chunk + way, step.microbatch)
                    send = self.sends[schedules.stage_of(self.schedule, onward, self.layout.pp)]
                    yield from self._send(rank, send, mail[rank.peers, flush, onward, way], way)
        computed[rank] = rank.env.now, rank.tally["time", "dp"]
        yield from dp.finish(self.blocks_of(rank.stage))
        if twin := self._twin_exchange(rank.stage):
            yield rank.launch("pp twin", twin)

    def _twin_exchange(self, stage: int) -> Task | None:
        """Weights that two stages both hold, by DualPipe or by tied embeddings, need their gradients added."""
        tied = self.costs.job.scenario.model.tied_embeddings and stage in (0, self.layout.pp - 1)
        twice = self.chunks[stage] if self.schedule == "dualpipe" else self.chunks[0][:1] if tied else ()
        size = sum(unit.stored for unit in joined(twice)) * self.passes.traffic.grad
        task = self.costs.exchange(Exchange("pp twin gradients", "send", ("pp",), size))
        return task and replace(task, detail=Destination(self.layout.pp - 1 - stage))

    def _send(self, rank: Rank, send: Task, letter: simpy.Event, way: int) -> Process:
        """Plain 1F1B exchanges between passes. The other schedules send beside the next pass."""
        if self.schedule == "1f1b" and not self.paired:
            rank.sync()
            yield from rank.run(send)
            letter.succeed(send.seconds)
        else:
            sent = rank.launch("pp forward" if way > 0 else "pp backward", send)
            sent.callbacks.append(letter.trigger)

    def _receive(self, rank: Rank, letter: simpy.Event) -> Process:
        """Of the wait, the transfer's own time is exposed communication, and the rest is bubble."""
        if not letter.triggered:
            start = rank.env.now
            on_the_wire = yield letter
            waited = rank.env.now - start
            idle = max(0.0, waited - on_the_wire)
            rank.stalled("bubble", start, idle)
            rank.stalled("pp", start + idle, waited - idle)

    def _replayed(self, rank: Rank, work: Work, shown: set[Work]) -> Process:
        if work not in self._replays:
            self._replays[work] = self._rehearse(work, record=rank.record is not None)
        task, record = self._replays[work]
        start, before = rank.env.now, dict(rank.ledger.now) if record else {}
        yield from rank.run(task)
        if rank.record and record and work not in shown:  # a trace shows the ops of each action once
            shown.add(work)
            stretch = (rank.env.now - start) / task.seconds if task.seconds else 0
            rank.record.spans += [
                s._replace(start_s=start + s.start_s * stretch, seconds=s.seconds * stretch) for s in record.spans
            ]
            rank.record.memory = [(at, held) for at, held in rank.record.memory if at < start] + [
                (start + at * stretch, {name: before.get(name, 0) + held.get(name, 0) for name in before | held})
                for at, held in record.memory
            ]

    def _rehearse(self, work: Work, record: bool) -> tuple[Task, Record | None]:
        """An action alone on a rank, as one task with its time, its memory and its mean load on each link."""
        env = simpy.Environment()
        rank = Rank(env, record=record)
        env.run(env.process(self.passes.run(rank, self.passes.sharding(rank), work)))
        totals, ledger = rank.totals(), rank.ledger
        totals["time", "pp"] -= env.now  # a replay is charged to pp, so only what the sends add to it stays there
        load = tuple(
            (link, min(1.0, totals["link", link] / env.now)) for link in ("nic", "spine") if totals["link", link]
        )
        fall = tuple((name, size - ledger.at_peak.get(name, 0)) for name, size in ledger.now.items())
        task = Task(work.name, "pp", env.now, load, counts=tuple(totals.items()))
        return replace(task, rise=tuple(ledger.at_peak.items()), fall=fall), rank.record
