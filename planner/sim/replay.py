"""Replays: an action is simulated once at op level, and from then on runs as a single task."""

from collections.abc import Callable

import simpy

from planner.engine.rank import Process, Rank, Task
from planner.engine.record import Record
from planner.machine.links import LINKS
from planner.sim.lanes import PASS_STREAM
from planner.sim.pass_runner import PassRunner, Work

NEGLIGIBLE_STALL = 0.002  # of a pass


def is_replay(task: Task) -> bool:
    return task.account == "pp" and task.detail is None


class Replays:
    """A replay keeps its action's duration, its tally, its memory, its host time and its mean load on the network."""

    def __init__(self, runner: PassRunner, record: bool, make_rank: Callable[..., Rank] = Rank) -> None:
        self.runner = runner
        self.record = record
        self.make_rank = make_rank
        self._tasks: dict[Work, Task] = {}
        self._records: dict[Task, Record] = {}
        self._traced: set[tuple[int, Task]] = set()

    def task(self, work: Work) -> Task:
        task = self._tasks.get(work)
        if task is None:
            task = self._tasks[work] = self._simulate(work)
        return task

    def _simulate(self, work: Work) -> Task:
        """A host that has run ahead hides its first launches. So where those stall the pass, it is run both ways."""
        cold = rank = self._run(work, host_lead_s=0.0)
        syncs = cold.stall_before_sync_s is not None
        hideable_s = cold.tally["time", "host"] if cold.stall_before_sync_s is None else cold.stall_before_sync_s
        if hideable_s > NEGLIGIBLE_STALL * cold.env.now:
            rank = self._run(work, host_lead_s=cold.env.now)
        seconds, totals, ledger = rank.env.now, rank.totals(), rank.ledger
        totals["time", "pp"] -= seconds  # a replay is charged to pp, so only what the sends add to it stays there
        busy_s = {link.name: totals["link", link.name] for link in LINKS if link.contended_by_sends}
        task = Task(
            work.name,
            "pp",
            seconds,
            load=tuple((link, min(1.0, link_s / seconds)) for link, link_s in busy_s.items() if link_s),
            launch_s=cold.host_s,
            launch_to_end_s=cold.env.now,
            host_lead_at_end_s=seconds - rank.host_s if syncs else None,
            memory_at_start=tuple(ledger.at_peak.items()),
            memory_at_end=tuple((name, size - ledger.at_peak.get(name, 0)) for name, size in ledger.now.items()),
            category_rises=tuple(ledger.category_peaks.items()),
            counts=tuple(totals.items()),
        )
        if rank.record:
            self._records[task] = rank.record
        return task

    def _run(self, work: Work, host_lead_s: float) -> Rank:
        env = simpy.Environment()
        rank = self.make_rank(env, record=self.record)
        rank.host_s = -host_lead_s
        env.run(env.process(self.runner.run(rank, self.runner.data_parallel(rank), work)))
        return rank

    def traced(self, rank: Rank, record: Record, task: Task) -> Process:
        """Run a replay for a trace, which shows its ops the first time that a stage runs it."""
        memory_before = dict(rank.ledger.now)
        first_moment = len(record.memory)
        yield from rank.run(task)
        if not task.seconds:
            return
        record.spans[-1] = record.spans[-1]._replace(stream=PASS_STREAM, account="compute")
        if (rank.stage, task) in self._traced:
            return
        self._traced.add((rank.stage, task))
        ops = self._records[task]
        start_s = record.spans[-1].start_s  # after any wait for the host
        stretch = (rank.env.now - start_s) / task.seconds
        for span in ops.spans:
            record.spans.append(span._replace(start_s=start_s + span.start_s * stretch, seconds=span.seconds * stretch))
        del record.memory[first_moment:]
        for at_s, added in ops.memory:
            sizes = {name: memory_before.get(name, 0) + added.get(name, 0) for name in memory_before | added}
            record.memory.append((start_s + at_s * stretch, sizes))
