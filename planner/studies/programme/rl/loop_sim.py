"""The asynchronous RL loop, simulated to find its steady step time and the staleness of its episodes.

The loop is scaled down: each simulated episode stands for `weight` real ones, and one engine for the mean instance of a
fleet that shares its load evenly.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from planner.studies.programme.rl.engine import Engine, Rollout
from planner.studies.programme.rl.episodes import Turn
from planner.studies.programme.rl.loop import Loop, Pace
from planner.studies.programme.rl.workload import Workload

# How far the loop is scaled down. It has at least this many simulated episodes:
MIN_IN_BATCH = 8
MIN_IN_FULL_INSTANCE = 32
MIN_IN_FLIGHT = 128
MAX_IN_BATCH = 128  # unless that would be more than this many in a batch

MIN_MEASURED_EPISODES = 768
MIN_MEASURED_STEPS = 6
STRAGGLERS = 6  # the different slowest episodes that batches have, in turn
OVERLOAD = 1.3  # episodes in flight over a full batch, to keep an instance full


class Reading(NamedTuple):
    """The engine's and the trainer's running totals, at the end of a step."""

    now_s: float
    tokens: float
    held_s: float
    batch_tokens: float
    starved_s: float


class LoopSimulation:
    """One seeded run of the loop.

    Under a cap on staleness, an episode starts only if there is a place for it in a batch within the cap, and the
    trainer waits for any episode that would be too stale for a later step.
    """

    def __init__(self, loop: Loop, workload: Workload) -> None:
        self.loop = loop
        self.workload = workload
        self.engine = Engine(workload.costs)
        self.environments = _simulated_environments(loop, workload)
        self.weight = loop.environments / self.environments
        self.batch = loop.batch / self.weight  # which need not be a whole number
        self.episodes = _endless(workload)

        # A scaled-down batch would miss its slowest episode, which matters to a cap. So that is run besides.
        self.stragglers: set[Rollout] = set()
        self.slowest_episodes: Iterator[list[Turn]] | None = None
        if loop.max_staleness is not None and self.weight > 1:
            batches = workload.typical_batches(loop.batch, STRAGGLERS)
            slowest = [workload.population.turns(rows[workload.alone_s[rows].argmax()]) for rows in batches]
            self.slowest_episodes = cycle(slowest[::2] + slowest[1::2])

        self.version = 0  # of the fleet's weights
        self.arrival: tuple[float, int] | None = None  # of the delta that is on its way: when, and its version
        self.started = 0
        self.taken = 0
        self.in_flight = 0
        self.unfinished: Counter[int] = Counter()  # by the version that they began with
        self.finished: list[int] = []  # the versions of those that wait for the trainer
        self.starved_s = 0.0  # for which the trainer has waited for episodes

    def run(self, generation_s: float) -> Pace:
        """`generation_s` is what a full fleet takes for a batch."""
        loop, sample = self.loop, self.workload.sample
        # The warm-up replaces all that is in flight and queued, twice.
        warm_up_steps = math.ceil(2 * (loop.environments / loop.batch + loop.queue_batches))
        measured_episodes = max(MIN_MEASURED_EPISODES, 2 * self.environments)
        measured_steps = MIN_MEASURED_STEPS * math.ceil(measured_episodes / self.batch / MIN_MEASURED_STEPS)

        self._start_midway()
        for step in range(warm_up_steps):
            self._step(step)
        first = self._reading()
        staleness = [each for step in range(measured_steps) for each in self._step(warm_up_steps + step)]
        window = Reading(*(end - start for start, end in zip(first, self._reading(), strict=True)))

        # Where the trainer waits, counting tokens has less noise than counting steps.
        episodes = window.tokens / sample.mean_output if window.tokens else measured_steps * loop.batch / loop.instances
        step_s = window.now_s / measured_steps
        if window.starved_s > 0.02 * window.now_s and loop.max_staleness is None:
            step_s = window.now_s * loop.batch / (episodes * loop.instances)
        episode_s = window.held_s / episodes + sample.mean_wait_s
        # A short window sees too few of the longest waits end, so Little's law is a floor.
        step_s = max(step_s, loop.batch * episode_s / loop.environments, loop.least_step_s(generation_s))
        return Pace(
            step_s=step_s,
            generation_s=generation_s,
            episode_s=episode_s,
            decode_batch=window.batch_tokens / window.tokens if window.tokens else 1.0,
            staleness_mean=float(np.mean(staleness)),
            staleness_p99=float(np.quantile(staleness, 0.99)),
        )

    def _reading(self) -> Reading:
        engine = self.engine
        return Reading(engine.now_s, engine.tokens, engine.held_s, engine.batch_tokens, self.starved_s)

    # The trainer

    def _step(self, step: int) -> list[int]:
        """Wait for a batch, train on it and send the weights. Returns the staleness of its episodes."""
        loop, engine = self.loop, self.engine
        versions = self._take_batch(step)
        if loop.colocated:  # the trainer needs the memory, so unfinished episodes lose their cache
            engine.drop_cache()
            self._load_weights(step + 1, loop.train_s + loop.fleet_pause_s)
            self._run_until(engine.now_s + loop.train_s + loop.fleet_pause_s)
        elif loop.sync_blocks:
            self._run_until(engine.now_s + loop.train_s)
            self._load_weights(step + 1, loop.fleet_pause_s)
            self._run_until(engine.now_s + loop.sync_s)
        else:
            self._run_until(engine.now_s + loop.train_s)
            if self.arrival:
                self._run_until(self.arrival[0])
            self.arrival = (engine.now_s + loop.sync_s, step + 1)
            self._receive_delta()
        return [step - version for version in versions]

    def _take_batch(self, step: int) -> list[int]:
        """The oldest of the finished episodes. A batch grows if more of them are at the cap than it holds."""
        cap = self.loop.max_staleness
        last_chance = -1 if cap is None else step - cap  # the version that no later step may train on
        due = math.floor((step + 1) * self.batch + 1e-9) - self.taken
        start_s = self.engine.now_s
        while len(self.finished) < due or self.unfinished[last_chance] or self.version < last_chance:
            self._advance(math.inf)
        self.starved_s += self.engine.now_s - start_s

        if cap is not None:
            self.finished.sort()
        count = max(due, self.finished.count(last_chance))
        versions, self.finished = self.finished[:count], self.finished[count:]
        self.taken += count
        return versions

    def _load_weights(self, version: int, pause_s: float) -> None:
        self.version = version
        self.engine.stall(pause_s)

    # The fleet

    def _run_until(self, until_s: float) -> None:
        self._advance(until_s)
        while self.engine.now_s < until_s:
            self._advance(until_s)
        self._receive_delta()

    def _advance(self, until_s: float) -> None:
        """Start what may start, and run until an episode ends, weights arrive, or `until_s`."""
        while self._may_start():
            self._start(next(self.episodes))
        rollout = self.engine.run(min(until_s, self.arrival[0]) if self.arrival else until_s)
        if rollout is None:
            self._receive_delta()
            return
        self.unfinished[rollout.version] -= 1
        if rollout in self.stragglers:
            self.stragglers.remove(rollout)
        else:
            self.in_flight -= 1
            self.finished.append(rollout.version)

    def _receive_delta(self) -> None:
        if self.arrival and self.arrival[0] <= self.engine.now_s:
            self._load_weights(self.arrival[1], self.loop.swap_s)
            self.arrival = None

    def _may_start(self) -> bool:
        """An episode that finds the trainer's queue full blocks its environment."""
        loop = self.loop
        blocked = max(0, len(self.finished) - math.ceil(loop.queue_batches * self.batch))
        if self.in_flight + blocked >= self.environments:
            return False
        if loop.max_staleness is None:
            return True
        return self.started < math.floor((self.version + loop.max_staleness + 1) * self.batch + 1e-9)

    def _start(self, turns: list[Turn]) -> None:
        if self.slowest_episodes and (self.started + self.batch / 2) % self.batch < 1:
            self.stragglers.add(self._submit(next(self.slowest_episodes), weight=1.0))
        self._submit(turns, self.weight)
        self.started += 1
        self.in_flight += 1

    def _submit(self, turns: list[Turn], weight: float) -> Rollout:
        rollout = Rollout(turns, weight / self.loop.instances, self.version)
        self.unfinished[self.version] += 1
        self.engine.submit(rollout)
        return rollout

    def _start_midway(self) -> None:
        """The first episodes are spread evenly over their lengths, as in the steady state."""
        while self._may_start():
            turns = next(self.episodes)
            done, share = divmod(len(turns) * (1 - (self.started + 0.5) / self.environments), 1)
            turn, *later = turns[int(done) :]
            rest = Turn(turn.context + share * turn.output, 0.0, (1 - share) * turn.output, (1 - share) * turn.wait_s)
            self._start([rest, *later])


def steady_pace(loop: Loop, workload: Workload, generation_s: float) -> Pace:
    """The loop's step time and staleness after a warm-up. A full fleet takes `generation_s` for a batch."""
    return LoopSimulation(loop, workload).run(generation_s)


def full_instance_s(workload: Workload) -> float:
    """The time from one finished episode to the next, on an instance that always has turns queued."""
    no_waits = replace(workload.sample, wait_s=np.zeros_like(workload.sample.wait_s))
    environments = math.ceil(OVERLOAD * workload.full_batch) + 2
    loop = Loop(batch=environments, instances=1, environments=environments)
    return steady_pace(loop, replace(workload, sample=no_waits), generation_s=0.0).step_s / loop.batch


def _simulated_environments(loop: Loop, workload: Workload) -> int:
    batches = loop.environments / loop.batch
    full_fleets = loop.environments / (loop.instances * workload.full_batch)
    wanted = max(MIN_IN_FLIGHT, min(MIN_IN_FULL_INSTANCE * full_fleets, 8 * MIN_IN_FLIGHT))
    wanted = max(min(wanted, MAX_IN_BATCH * max(batches, 1 / 4)), MIN_IN_BATCH * batches)
    return min(loop.environments, math.ceil(wanted))


def _endless(workload: Workload) -> Iterator[list[Turn]]:
    """The sample's episodes, shuffled again and again."""
    rng = np.random.default_rng(workload.seed)
    episodes = [workload.sample.turns(index) for index in range(len(workload.sample))]
    while True:
        yield from (episodes[index] for index in rng.permutation(len(episodes)))
