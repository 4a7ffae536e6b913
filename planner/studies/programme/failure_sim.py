"""One seeded run of a long job: it trains and checkpoints while nodes fail, are replaced from spares, and are repaired.

Only failures and recoveries are events. The training and the checkpoints between two of them are worked out
afterwards, by `TrainingProgress`.
"""

import random
from collections import deque
from typing import NamedTuple

import simpy

from planner.engine.rank import Process
from planner.studies.programme.failure_model import FailureModel

ACCOUNTS = ("training", "checkpoints", "lost_work", "recovering", "waiting_for_nodes")
START_UP_FAILURE_COST = 0.25  # of the failure budget, where a failure during training costs 1


class SimulatedRun(NamedTuple):
    """What happened in one run, which ends when its work is done or its failure budget is used up.

    `spent_s` divides `seconds` among `ACCOUNTS`. A state counts by the share of the replicas that were in it.
    """

    finished: bool
    seconds: float
    budget_used: float
    spent_s: dict[str, float]
    spent_at_half_budget_s: dict[str, float]  # empty if the run ended before that
    progress_at_stops: list[tuple[float, float]]  # the time, and the work done, after each failure

    @property
    def stops(self) -> int:
        return len(self.progress_at_stops)


class PendingCheckpoint(NamedTuple):
    """A checkpoint that is still being written to storage."""

    written_at_s: float
    work_s: float


class TrainingProgress:
    """The work done, in seconds of the whole job's training, and how much of it is in a written checkpoint.

    Training goes in cycles: `interval_s` of work, and then a checkpoint's `stall_s`.
    """

    def __init__(self, model: FailureModel, work_s: float) -> None:
        self.model = model
        self.work_s = work_s
        self.cycle_s = model.interval_s + model.stall_s
        self.spent_s = dict.fromkeys(ACCOUNTS, 0.0)
        self.done_s = 0.0
        self.saved_s = 0.0
        self.into_cycle_s = 0.0
        self.regroup_left_s = 0.0
        self.pending: deque[PendingCheckpoint] = deque()

    @property
    def finished(self) -> bool:
        return self.done_s >= self.work_s * (1 - 1e-12)

    @property
    def unsaved_s(self) -> float:
        return self.done_s - self.saved_s

    def advance(self, now_s: float, left_s: float, speed: float) -> float:
        """Run for `left_s` from `now_s`, at a share `speed` of the job's pace.

        Returns the time at which it stopped, which is early only if the work is done.
        """
        while left_s > 0 and not self.finished:
            elapsed_s = self._advance_once(now_s, left_s, speed)
            now_s += elapsed_s
            left_s -= elapsed_s
        while self.pending and self.pending[0].written_at_s <= now_s:
            self.saved_s = self.pending.popleft().work_s
        return now_s

    def drop_replica(self, lost_s: float) -> None:
        """One replica has failed, and the others go on: its part of the step is lost, and they pause to regroup."""
        self._lose(min(lost_s, self.unsaved_s))
        self.regroup_left_s = self.model.regroup_s

    def roll_back(self) -> None:
        """The last replica has failed: return to the last checkpoint that was written."""
        self._lose(self.unsaved_s)
        self.into_cycle_s = 0.0
        self.regroup_left_s = 0.0
        self.pending.clear()

    def _regroup(self, left_s: float, speed: float) -> float:
        elapsed_s = min(left_s, self.regroup_left_s)
        self.regroup_left_s -= elapsed_s
        self.spent_s["recovering"] += elapsed_s * speed
        return elapsed_s

    def _advance_once(self, now_s: float, left_s: float, speed: float) -> float:
        """Run a pause to regroup, many whole cycles, or the rest of an interval or a stall. Returns the time taken."""
        if self.regroup_left_s:
            return self._regroup(left_s, speed)

        interval_s = self.model.interval_s
        to_finish_s = (self.work_s - self.done_s) / speed
        cycles_left = min(left_s / self.cycle_s, to_finish_s / interval_s)
        if self.into_cycle_s == 0 and cycles_left > 3:
            # The last two are run one by one, so that they leave the right checkpoint behind.
            return self._skip_cycles(int(cycles_left) - 2, speed)

        if self.into_cycle_s < interval_s:
            elapsed_s = self._move_towards(interval_s, min(left_s, to_finish_s))
            self._train(elapsed_s * speed)
        else:
            elapsed_s = self._move_towards(self.cycle_s, left_s)
            self.spent_s["checkpoints"] += elapsed_s * speed

        if self.into_cycle_s >= self.cycle_s:
            self.into_cycle_s = 0.0
            written_at_s = now_s + elapsed_s + self.model.write_s
            self.pending.append(PendingCheckpoint(written_at_s, self.done_s))
        return elapsed_s

    def _skip_cycles(self, cycles: int, speed: float) -> float:
        self._train(cycles * self.model.interval_s * speed)
        self.spent_s["checkpoints"] += cycles * self.model.stall_s * speed
        return cycles * self.cycle_s

    def _move_towards(self, target_s: float, limit_s: float) -> float:
        """Move through the cycle towards `target_s`, for at most `limit_s`. Returns the time taken."""
        distance_s = target_s - self.into_cycle_s
        if limit_s < distance_s:
            self.into_cycle_s += limit_s
            return limit_s
        self.into_cycle_s = target_s  # and not a sum, which could round to just short of it
        return distance_s

    def _train(self, work_s: float) -> None:
        self.done_s += work_s
        self.spent_s["training"] += work_s

    def _lose(self, work_s: float) -> None:
        self.done_s -= work_s
        self.spent_s["training"] -= work_s
        self.spent_s["lost_work"] += work_s


class FailureSimulation:
    """The events of one run. A replica can fail while it trains or starts up, but not while it waits for a node."""

    def __init__(self, model: FailureModel, work_s: float, failure_budget: float, rng: random.Random) -> None:
        self.model = model
        self.failure_budget = failure_budget
        self.rng = rng

        self.progress = TrainingProgress(model, work_s)
        self.running = model.replicas
        self.waiting = 0  # replicas that have no node yet; the rest of those that are down are starting up
        self.accounted_until_s = 0.0
        self.budget_used = 0.0
        self.spent_at_half_budget_s: dict[str, float] = {}
        self.progress_at_stops: list[tuple[float, float]] = []

        self.env = simpy.Environment()
        self.spares = simpy.Container(self.env, init=model.spare_nodes)
        self.ended = self.env.event()
        self.failure_process = self.env.process(self._fail_replicas())

    def run(self) -> SimulatedRun:
        self.env.run(self.ended)
        return SimulatedRun(
            finished=self.progress.finished,
            seconds=self.accounted_until_s,
            budget_used=self.budget_used,
            spent_s=self.progress.spent_s,
            spent_at_half_budget_s=self.spent_at_half_budget_s,
            progress_at_stops=self.progress_at_stops,
        )

    def _draw_time_to_failure_s(self, replicas: int) -> float:
        return self.rng.expovariate(1) * self.model.replica_mtbf_s / replicas

    def _next_failure(self) -> simpy.Event:
        if not self.running:
            return self.env.event()  # never happens
        return self.env.timeout(self._draw_time_to_failure_s(self.running))

    def _fail_replicas(self) -> Process:
        """Failures are memoryless, so a replica that rejoins interrupts this, and the next failure is drawn afresh."""
        while True:
            try:
                yield self._next_failure()
            except simpy.Interrupt:
                continue
            self._catch_up()
            if self.ended.triggered:
                return
            self.running -= 1
            self.budget_used += 1
            if self.running:
                into_step_s = self.rng.random() * self.model.step_s
                self.progress.drop_replica(into_step_s / self.model.replicas)
            else:
                self.progress.roll_back()
            self.env.process(self._recover())

    def _recover(self) -> Process:
        """Replace the failed node and start up, again and again until a start-up gets through without a failure."""
        while True:
            self.progress_at_stops.append((self.env.now, self.progress.done_s))
            yield from self._replace_node()

            start_up_s = self.model.rejoin_s if self.running else self.model.restart_s
            to_failure_s = self._draw_time_to_failure_s(1)
            yield self.env.timeout(min(start_up_s, to_failure_s))
            self._catch_up()
            if self.ended.triggered:
                return
            if start_up_s <= to_failure_s:
                self.running += 1
                self.failure_process.interrupt()
                return
            self.budget_used += START_UP_FAILURE_COST

    def _replace_node(self) -> Process:
        """Send the failed node to repair and take a spare, waiting for one if there is none."""
        repair = self.env.timeout(self.model.repair_s)
        repair.callbacks.append(self._return_to_spares)
        spare = self.spares.get(1)
        if not spare.triggered:
            self.waiting += 1
            yield spare
            self._catch_up()
            self.waiting -= 1

    def _return_to_spares(self, _repair: simpy.Event) -> None:
        self.spares.put(1)

    def _catch_up(self) -> None:
        """Account for the time since the last change of state, and end the run if it is finished or out of budget."""
        if self.ended.triggered:
            return
        start_s = self.accounted_until_s
        end_s = self.env.now
        speed = min(1.0, self.model.headroom * self.running / self.model.replicas)
        if self.running:
            end_s = self.progress.advance(start_s, end_s - start_s, speed)
        self.accounted_until_s = end_s
        self._account_downtime((end_s - start_s) * (1 - speed))

        if self.budget_used >= self.failure_budget / 2 and not self.spent_at_half_budget_s:
            self.spent_at_half_budget_s = dict(self.progress.spent_s)
        if self.progress.finished or self.budget_used >= self.failure_budget:
            self.ended.succeed()

    def _account_downtime(self, lost_s: float) -> None:
        """Share the time that the job lost among the replicas that are down."""
        down = self.model.replicas - self.running
        per_replica_s = lost_s / max(1, down)
        spent_s = self.progress.spent_s
        spent_s["waiting_for_nodes"] += per_replica_s * self.waiting
        spent_s["recovering"] += per_replica_s * (down - self.waiting)


def simulate_run(model: FailureModel, work_s: float, failure_budget: float, rng: random.Random) -> SimulatedRun:
    """Run until `work_s` seconds of training are done, or `failure_budget` failures have been simulated."""
    return FailureSimulation(model, work_s, failure_budget, rng).run()
