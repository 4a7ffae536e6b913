"""An action simulated once at op level, and from then on run as a single task."""

import simpy

from planner.engine.rank import Process, Rank, Task
from planner.engine.record import Record
from planner.sim.pass_runner import PassRunner, Work

SHARED_LINKS = ("nic", "spine")  # what sends between stages can take from a pass


class Replays:
    """Each keeps its action's duration, its tally, its memory and its mean load on the network."""

    def __init__(self, passes: PassRunner, record: bool) -> None:
        self.passes, self.record = passes, record
        self._tasks: dict[Work, Task] = {}
        self._records: dict[Task, Record] = {}
        self._shown: set[tuple[int, Task]] = set()

    def task(self, work: Work) -> Task:
        if (task := self._tasks.get(work)) is None:
            task = self._tasks[work] = self._rehearse(work)
        return task

    def _rehearse(self, work: Work) -> Task:
        env = simpy.Environment()
        rank = Rank(env, record=self.record)
        env.run(env.process(self.passes.run(rank, self.passes.sharding(rank), work)))
        totals, ledger = rank.totals(), rank.ledger
        totals["time", "pp"] -= env.now  # a replay is charged to pp, so only what the sends add to it stays there
        task = Task(
            work.name,
            "pp",
            env.now,
            load=tuple((link, min(1.0, busy / env.now)) for link in SHARED_LINKS if (busy := totals["link", link])),
            rise=tuple(ledger.at_peak.items()),
            fall=tuple((name, size - ledger.at_peak.get(name, 0)) for name, size in ledger.now.items()),
            highs=tuple(ledger.highs.items()),
            counts=tuple(totals.items()),
        )
        if rank.record:
            self._records[task] = rank.record
        return task

    def traced(self, rank: Rank, task: Task) -> Process:
        """Run a replay for a trace, which shows its ops the first time that a stage runs it."""
        start, before = rank.env.now, dict(rank.ledger.now)
        record, ops = rank.record or Record(), self._records[task]
        earlier = len(record.memory)
        yield from rank.run(task)
        if task.seconds:
            record.spans[-1] = record.spans[-1]._replace(stream="schedule", account="compute")
        if task.seconds and (rank.stage, task) not in self._shown:
            self._shown.add((rank.stage, task))
            stretch = (rank.env.now - start) / task.seconds
            record.spans += [
                s._replace(start_s=start + s.start_s * stretch, seconds=s.seconds * stretch) for s in ops.spans
            ]
            record.memory[earlier:] = [
                (start + at * stretch, {name: before.get(name, 0) + held.get(name, 0) for name in before | held})
                for at, held in ops.memory
            ]
