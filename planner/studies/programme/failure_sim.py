"""A long job on the calendar: it trains and saves while nodes fail, are replaced from spares, and are repaired."""

import math
import random
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import simpy

from planner.engine.rank import Process

ACCOUNTS = ("training", "checkpoints", "lost_work", "recovering", "waiting_for_nodes")
START_UP_EFFORT = 0.25  # to simulate a failure during a start, against one during training


@dataclass(frozen=True)
class Terms:
    """A job of like replicas, which rolls back only when none is left. One that restarts whole has one replica."""

    replicas: int
    replica_mtbf_s: float
    step_s: float
    interval_s: float  # of training, from one checkpoint to the next
    stall_s: float  # for which a checkpoint stops training
    write_s: float  # from then until it is safe
    restart_s: float  # from storage
    rejoin_s: float  # from a replica that still runs
    regroup_s: float  # for which the others stop when one drops out
    spares: int
    repair_s: float
    slack: float = 1.0  # how much faster than the job's pace all the replicas together could go


class CalendarOutcome(NamedTuple):
    """`spent_s` sums to `seconds`: a state counts by the share of the replicas that were in it."""

    finished: bool
    seconds: float
    stops: int
    effort: float
    spent_s: dict[str, float]
    halfway_s: dict[str, float]  # as `spent_s` was when half of the effort allowed had been spent
    marks: list[tuple[float, float]]  # the time and the work done, after each stop


class WorkDone:
    """Work done, in seconds of the whole job, and how much of it would outlive the loss of every replica."""

    def __init__(self, terms: Terms, work_s: float, spent_s: dict[str, float]) -> None:
        self.terms, self.work_s, self.spent_s = terms, work_s, spent_s
        self.done = self.safe = self.cycle_s = self.pause_s = 0.0
        self.writing: deque[tuple[float, float]] = deque()  # when each checkpoint is safe, and the work in it

    @property
    def finished(self) -> bool:
        return self.done >= self.work_s * (1 - 1e-12)

    def advance(self, now: float, seconds: float, share: float) -> float:
        """Train with `share` of the replicas. Returns when it stopped, which is early only if the work is done."""
        terms, period = self.terms, self.terms.interval_s + self.terms.stall_s
        while seconds > 0 and not self.finished:
            needed_s = (self.work_s - self.done) / share
            periods = min(seconds / period, needed_s / terms.interval_s)
            if self.pause_s:
                span = min(seconds, self.pause_s)
                self.pause_s -= span
                self.spent_s["recovering"] += span * share
            elif not self.cycle_s and periods > 3:
                skipped = int(periods) - 2  # the last two are played, to leave the right checkpoint behind
                span = skipped * period
                self._spend(skipped * terms.interval_s * share, skipped * terms.stall_s * share)
            else:
                training = self.cycle_s < terms.interval_s
                end_s = terms.interval_s if training else period
                span = min(seconds, end_s - self.cycle_s, needed_s if training else math.inf)
                self._spend(span * share * training, span * share * (not training))
                self.cycle_s = end_s if span == end_s - self.cycle_s else self.cycle_s + span
                if self.cycle_s >= period:
                    self.cycle_s = 0.0
                    self.writing.append((now + span + terms.write_s, self.done))
            now, seconds = now + span, seconds - span
        while self.writing and self.writing[0][0] <= now:
            self.safe = self.writing.popleft()[1]
        return now

    def _spend(self, training_s: float, saving_s: float) -> None:
        self.done += training_s
        self.spent_s["training"] += training_s
        self.spent_s["checkpoints"] += saving_s

    def lose(self, work_s: float) -> None:
        self.done -= work_s
        self.spent_s["training"] -= work_s
        self.spent_s["lost_work"] += work_s

    def roll_back(self) -> None:
        self.lose(self.done - self.safe)
        self.cycle_s = self.pause_s = 0.0
        self.writing.clear()


class Calendar:
    """One seeded run. A replica can fail while it trains or starts up, but not while it waits for a node."""

    def __init__(self, terms: Terms, work_s: float, most_effort: float, rng: random.Random) -> None:
        self.terms, self.most_effort, self.rng, self.env = terms, most_effort, rng, simpy.Environment()
        self.spent_s, self.halfway_s, self.effort = dict.fromkeys(ACCOUNTS, 0.0), dict[str, float](), 0.0
        self.progress, self.marks = WorkDone(terms, work_s, self.spent_s), list[tuple[float, float]]()
        self.spares = simpy.Container(self.env, init=terms.spares)
        self.up, self.waiting, self.counted_s = terms.replicas, 0, 0.0
        self.over, self.job = self.env.event(), self.env.process(self._run_until_a_failure())

    def outcome(self) -> CalendarOutcome:
        self.env.run(self.over)
        return CalendarOutcome(
            self.progress.finished,
            self.counted_s,
            len(self.marks),
            self.effort,
            self.spent_s,
            self.halfway_s,
            self.marks,
        )

    def _life_s(self, replicas: int) -> float:
        return self.rng.expovariate(1) * self.terms.replica_mtbf_s / replicas

    def _catch_up(self) -> bool:
        """Account for the time since the last change of state. False once the run is over."""
        if self.over.triggered:
            return False
        start, until, replicas = self.counted_s, self.env.now, self.terms.replicas
        share = min(1.0, self.terms.slack * self.up / replicas)
        self.counted_s = self.progress.advance(start, until - start, share) if self.up else until
        each_s = (self.counted_s - start) * (1 - share) / max(1, replicas - self.up)
        self.spent_s["waiting_for_nodes"] += each_s * self.waiting
        self.spent_s["recovering"] += each_s * (replicas - self.up - self.waiting)
        if self.effort >= self.most_effort / 2 and not self.halfway_s:
            self.halfway_s = dict(self.spent_s)
        if self.progress.finished or self.effort >= self.most_effort:
            self.over.succeed()
        return not self.over.triggered

    def _run_until_a_failure(self) -> Process:
        """Failures have no memory, so the next one is drawn afresh whenever a replica rejoins."""
        while True:
            try:
                yield self.env.timeout(self._life_s(self.up)) if self.up else self.env.event()
            except simpy.Interrupt:
                continue
            if not self._catch_up():
                return
            self.up, self.effort = self.up - 1, self.effort + 1
            if self.up:
                in_flight_s = self.rng.random() * self.terms.step_s / self.terms.replicas
                self.progress.lose(min(in_flight_s, self.progress.done - self.progress.safe))
                self.progress.pause_s = self.terms.regroup_s
            else:
                self.progress.roll_back()
            self.env.process(self._recover())

    def _repaired(self, _: simpy.Event) -> None:
        self.spares.put(1)

    def _recover(self) -> Process:
        """Replace the node and start up, as often as it takes to get through a start without another failure."""
        while True:
            self.marks.append((self.env.now, self.progress.done))
            self.env.timeout(self.terms.repair_s).callbacks.append(self._repaired)
            if not (node := self.spares.get(1)).triggered:
                self.waiting += 1
                yield node
                self._catch_up()
                self.waiting -= 1
            start_s, life_s = self.terms.rejoin_s if self.up else self.terms.restart_s, self._life_s(1)
            yield self.env.timeout(min(start_s, life_s))
            if not self._catch_up():
                return
            if start_s <= life_s:
                self.up += 1
                self.job.interrupt()
                return
            self.effort += START_UP_EFFORT


def play(terms: Terms, work_s: float, most_effort: float, rng: random.Random) -> CalendarOutcome:
    """Run until `work_s` seconds of training are done, or `most_effort` failures have been simulated."""
    return Calendar(terms, work_s, most_effort, rng).outcome()
